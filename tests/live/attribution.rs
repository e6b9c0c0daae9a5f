//! Every sample belongs to the cgroup, namespaces and command that its thread had.

use crate::support::*;
use std::collections::BTreeMap;

crate::tests![Kernel;
    three_cgroups_split_three_two_one,
    kmalloc_counts_match_perf: "perf",
    hits_between_moves_are_counted_exactly,
    the_time_namespace_follows_fork_and_exec,
    two_thousand_short_processes_all_have_cgroup_and_command,
    a_cgroup_removed_before_the_rings_are_drained_keeps_its_name,
    threads_that_existed_before_have_their_own_namespaces,
    a_dump_is_in_time_order_and_decodes_tracepoints,
    hostile_names_stay_text,
];

const SPACES: &str = "comm,netns,utsns,ipcns,pidns,userns,mntns,cgroupns";

/// /proc knows nothing of generations.
fn without_generations(rows: BTreeMap<String, u64>) -> BTreeMap<String, u64> {
    counts(rows.into_iter().map(|(label, count)| {
        (
            label
                .split('|')
                .map(|value| value.split('#').next().unwrap())
                .collect::<Vec<_>>()
                .join("|"),
            count,
        )
    }))
}

fn three_cgroups_split_three_two_one() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let older = scene.work_until_pause(&format!("join {} pause burn 3000", top.child("a")));
    let recorder = scene.record("-a -o out.bin");
    older.wait().ok();
    scene.work(&format!(
        "spawn (join {} burn 2000) spawn (join {} burn 1000)",
        top.child("b"),
        top.child("c")
    ));
    scene.sh(&format!("rmdir {}/[abc]", top.folder)).ok();
    assert_has(&recorder.stop().err, &["samples, 0 lost", &format!("{}/a", top.path)]);
    let rows = top.own(scene.rows("cgroup", ""));
    let total = rows.values().sum::<u64>() as f64;
    println!("{rows:?}");
    for (name, share) in [("/a", 50.0), ("/b", 33.3), ("/c", 16.7)] {
        assert!((rows[name] as f64 * 100.0 / total - share).abs() < 5.0, "{rows:?}");
    }
}

fn kmalloc_counts_match_perf() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record("-a -e kmem:kmalloc");
    let containers = [("a", 3000), ("b", 2000), ("c", 1000)].map(|(name, pipes)| {
        format!("spawn '(' join {} unshare cnu fire 0 alloc {pipes} sleep 300 ')'", top.child(name))
    });
    let perf = "mount -t tracefs none /sys/kernel/tracing || true; perf record -a --namespaces --all-cgroups -m 8M -e kmem:kmalloc -o perf.data -- workload";
    let fired =
        scene.sh(&format!("unshare -m sh -c \"{perf} {}\"", containers.join(" "))).json_lines();
    recorder.stop();
    let (ours, theirs) = (
        scene.sh("nsrecord report -s cgroup_id,sample --stdio").ok().out,
        scene.sh("perf report -i perf.data -s cgroup_id,sample --stdio").ok().out,
    );
    assert_eq!(fired.len(), 3);
    for container in fired {
        let id = format!("/{:#x}", container["cgroupns"].as_str().unwrap().parse::<u64>().unwrap());
        let row = |report: &str| {
            let mut words: Vec<String> = report
                .lines()
                .find(|line| line.contains(&id))
                .unwrap()
                .split_whitespace()
                .skip(1)
                .map(|word| word.split('#').next().unwrap().to_owned())
                .collect();
            words.sort();
            words
        };
        println!("{:?}", row(&ours));
        assert_eq!(row(&ours), row(&theirs));
    }
}

fn hits_between_moves_are_counted_exactly() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let (a, b) = (top.child("a"), top.child("b"));
    let recorder = scene.record(&format!("-a -e {RARE}"));
    let fired = scene.work(&format!(
        "join {a} name a1 fire 101 save uts unshare u name a2 fire 102 cpu 1 fire 1 cpu 0 back name a3 fire 103
         thread (unshare n name a4 fire 104 thread (name a5 fire 105)) fire 1
         join {b} name b1 fire 106 unshare cim fire 107 fork (name b2 fire 108 unshare p fire 1 fork (name b3 fire 109))
         repeat 50 (cpu 0 unshare i name b4 fire 2 cpu 1 fire 1) exec name b5 fire 110
         thread (unshare u name b6 fire 111 exec name b7 fire 112)"
    ));
    recorder.stop();
    let mut found = BTreeMap::new();
    for (label, count) in top.own(scene.rows(&format!("cgroup,{SPACES}"), "")) {
        let (label, count) = without_generations(counts([(label, count)])).pop_first().unwrap();
        *found.entry(label).or_default() += count;
    }
    assert_eq!(
        found,
        counts(
            tally(&fired, SPACES)
                .into_iter()
                .map(|(label, count)| (format!("/{}|{label}", &label[..1]), count))
        )
    );
}

fn the_time_namespace_follows_fork_and_exec() {
    let scene = Scene::new();
    let recorder = scene.record(&format!("-a -e {RARE}"));
    let fired = scene.work("name t1 fire 1 save time unshare t sleep 300 name t2 fire 2 fork (name t3 fire 3 back sleep 300 name t4 fire 4) exec name t5 fire 5");
    recorder.stop();
    assert_ne!(fired[0]["timens"], fired[2]["timens"]);
    assert_eq!(without_generations(scene.rows("comm,timens", "")), tally(&fired, "comm,timens"));
}

fn two_thousand_short_processes_all_have_cgroup_and_command() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record("-a -F 999");
    let lane = format!(
        "spawn (join {} name short repeat 1000 (fork (exec name short burn 20)))",
        top.folder
    );
    scene.work(&lane.repeat(2));
    recorder.stop();
    let rows = scene.rows("cgroup,comm", "");
    assert!(
        !rows.keys().any(|label| label.starts_with("-|")
            || (label.ends_with("|short") && !label.starts_with(&top.path))),
        "{rows:?}"
    );
    let own = top.own(rows);
    assert!(
        own["|short"] > 35_000
            && own.keys().all(|comm| ["|short", "|exe", "|workload"].contains(&&**comm)),
        "{own:?}"
    );
}

fn a_cgroup_removed_before_the_rings_are_drained_keeps_its_name() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-a -e {RARE}"));
    recorder.signal(nix::sys::signal::SIGSTOP);
    scene.work(&format!("join {} name brief fire 200 burn 200", top.child("gone")));
    scene.sh(&format!("rmdir {}/gone", top.folder)).ok();
    recorder.stop();
    assert_eq!(top.own(scene.rows("cgroup,comm,dso", "")), counts([("/gone|brief|workload", 200)]));
}

fn threads_that_existed_before_have_their_own_namespaces() {
    let scene = Scene::new();
    let older = scene.work_until_pause(
        "unshare i name leader thread (unshare nu name other pause fire 7) fire 3",
    );
    let recorder = scene.record(&format!("-a -e {RARE}"));
    let fired = older.wait().json_lines();
    recorder.stop();
    let keys = format!("{SPACES},timens");
    assert_eq!(scene.rows(&keys, ""), tally(&fired, &keys));
    assert_eq!(scene.rows("dso", ""), counts([("workload", 10)]));
}

fn a_dump_is_in_time_order_and_decodes_tracepoints() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-a -e {RARE} -e cpu-clock -F 999"));
    let fired = scene
        .work(&format!("join {} spawn (burn 1200) unshare u fire 5 burn 1200", top.child("a")));
    recorder.stop();
    let records = scene.sh("nsrecord dump --format jsonl").json_lines();
    assert!(records.is_sorted_by_key(|record| record["monotonic_ns"].as_u64()));
    let kinds = tally(&records, "type");
    assert!(
        ["sample", "fork", "exit", "comm", "mmap", "namespaces", "cgroup", "task"]
            .iter()
            .all(|kind| kinds.contains_key(*kind)),
        "{kinds:?}"
    );
    let hits: Vec<_> = records.iter().filter(|record| record["event"] == RARE).collect();
    assert_eq!(hits.len(), 5);
    for hit in hits {
        assert_eq!(hit["fields"]["interval"], "0x0");
        assert_has(
            &hit["fields"]["pid"].to_string(),
            &[if hit["fields"]["pid"].is_string() { "fa86" } else { "4294965894" }],
        );
        let time = hit["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_nanosecond()
            as i64;
        assert!(
            (fired[0]["from"].as_i64().unwrap() - 2000..fired[0]["to"].as_i64().unwrap() + 2000)
                .contains(&time),
            "{hit} {fired:?}"
        );
    }
}

fn hostile_names_stay_text() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-a -e {RARE}"));
    scene
        .sh(&format!(
            "name={}/$'\\e[2J\\xff<b>'; mkdir \"$name\"; workload join \"$name\" name $'=1+1,\\e]0;x\\a' storm 3",
            top.folder
        ))
        .ok();
    let summary = recorder.stop().err;
    let views = scene.sh("for format in text csv json; do nsrecord report -s cgroup,comm --format $format; done; nsrecord dump; nsrecord dump --format jsonl").ok().out;
    assert!(!(summary + &views).contains(|c: char| c.is_control() && c != '\n'));
    assert_has(&views, &["/\\x1b[2J\\xff<b>", "\"'=1+1,\\x1b]0;x\\x07\""]);
}
