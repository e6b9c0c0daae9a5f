//! Every sample belongs to the cgroup, namespaces and command that its thread had.

use crate::common::*;
use crate::live::*;
use nix::sys::signal::SIGSTOP;

live_tests! {
    three_cgroups_split_three_two_one: [Root],
    kmalloc_counts_match_perf: [Root, Program("perf")],
    hits_between_moves_are_counted_exactly: [Root],
    the_time_namespace_follows_fork_and_exec: [Root],
    two_thousand_short_processes_all_have_cgroup_and_command: [Root],
    a_cgroup_removed_before_the_rings_are_drained_keeps_its_name: [Root],
    threads_that_existed_before_have_their_own_namespaces: [Root],
    a_dump_is_in_time_order_and_decodes_tracepoints: [Root],
    hostile_names_stay_text: [Root],
}

const COMM_AND_NAMESPACES: &str = "comm,netns,utsns,ipcns,pidns,userns,mntns,cgroupns";

/// Returns `value` without the `#2` of a reused namespace inode, which only nsrecord adds.
fn without_generation(value: &str) -> &str {
    value.split('#').next().unwrap()
}

/// Returns `rows` with the generations of each namespace inode summed.
fn merge_generations(rows: Counts) -> Counts {
    let mut merged = Counts::new();
    for (label, count) in rows {
        let values: Vec<&str> = label.split('|').map(without_generation).collect();
        *merged.entry(values.join("|")).or_default() += count;
    }
    merged
}

fn three_cgroups_split_three_two_one() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| cgroup.child(name));
    let older = dir.start_workload(&format!("join {a} pause burn 3000"));
    let recorder = dir.start_recorder("-a -o out.bin");
    older.finish();
    dir.run_workload(&format!("spawn (join {b} burn 2000) spawn (join {c} burn 1000)"));
    dir.run(&format!("rmdir {a} {b} {c}"));
    let summary = recorder.stop().stderr;

    assert_contains(&summary, &["samples, 0 lost", &format!("{}/a", cgroup.path)]);
    let rows = cgroup.select(dir.rows("cgroup", ""));
    for (name, expected_percent) in [("/a", 50.0), ("/b", 33.3), ("/c", 16.7)] {
        let percent = 100.0 * share(&rows, |label| label == name);
        assert!((percent - expected_percent).abs() < 5.0, "{rows:?}");
    }
}

/// Returns the sorted cells, without the percentage, of the row of `report` that contains `text`.
fn cells_of_row<'a>(report: &'a str, text: &str) -> Vec<&'a str> {
    let row = report.lines().find(|line| line.contains(text)).unwrap();
    let mut cells: Vec<&str> = row.split_whitespace().skip(1).map(without_generation).collect();
    cells.sort_unstable();
    cells
}

fn kmalloc_counts_match_perf() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let mut steps = String::new();
    for (name, pipes) in [("a", 3000), ("b", 2000), ("c", 1000)] {
        let child = cgroup.child(name);
        steps += &format!(
            "spawn '(' join {child} unshare cnu emit_logged 0 alloc {pipes} sleep 300 ')' "
        );
    }
    dir.write(
        "with-perf",
        r#"mount -t tracefs none /sys/kernel/tracing || true
           perf record -a --namespaces --all-cgroups -m 8M -e kmem:kmalloc -o perf.data -- "$@""#,
    );
    let recorder = dir.start_recorder("-a -e kmem:kmalloc");
    let containers = dir.run(&format!("unshare -m sh with-perf workload {steps}")).json_lines();
    recorder.stop();

    let ours = dir.run("nsrecord report -s cgroup_id,sample --stdio").stdout;
    let perfs = dir.run("perf report -i perf.data -s cgroup_id,sample --stdio").stdout;
    assert_eq!(containers.len(), 3);
    for container in containers {
        let inode: u64 = container["cgroupns"].as_str().unwrap().parse().unwrap();
        let id = format!("/{inode:#x}");
        assert_eq!(cells_of_row(&ours, &id), cells_of_row(&perfs, &id));
    }
}

fn hits_between_moves_are_counted_exactly() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let [a, b] = ["a", "b"].map(|name| cgroup.child(name));
    let recorder = dir.start_marker_recorder("-a");
    // Each comm starts with the name of the cgroup that its thread is in.
    let emitted = dir.run_workload(&format!(
        "join {a} name a1 emit_logged 101
         save uts unshare u name a2 emit_logged 102
         cpu 1 emit_logged 1
         cpu 0 back name a3 emit_logged 103
         thread (unshare n name a4 emit_logged 104 thread (name a5 emit_logged 105))
         emit_logged 1
         join {b} name b1 emit_logged 106
         unshare cim emit_logged 107
         fork (name b2 emit_logged 108 unshare p emit_logged 1 fork (name b3 emit_logged 109))
         repeat 50 (cpu 0 unshare i name b4 emit_logged 2 cpu 1 emit_logged 1)
         exec name b5 emit_logged 110
         thread (unshare u name b6 emit_logged 111 exec name b7 emit_logged 112)"
    ));
    recorder.stop();

    let mut expected = Counts::new();
    for (label, count) in count_by(&emitted, COMM_AND_NAMESPACES) {
        expected.insert(format!("/{}|{label}", &label[..1]), count);
    }
    let rows = cgroup.select(dir.rows(&format!("cgroup,{COMM_AND_NAMESPACES}"), ""));
    assert_eq!(merge_generations(rows), expected);
}

fn the_time_namespace_follows_fork_and_exec() {
    let dir = TestDir::new();
    let recorder = dir.start_marker_recorder("-a");
    let emitted = dir.run_workload(
        "name t1 emit_logged 1
         save time unshare t sleep 300 name t2 emit_logged 2
         fork (name t3 emit_logged 3 back sleep 300 name t4 emit_logged 4)
         exec name t5 emit_logged 5",
    );
    recorder.stop();

    assert_ne!(emitted[0]["timens"], emitted[2]["timens"]);
    assert_eq!(merge_generations(dir.rows("comm,timens", "")), count_by(&emitted, "comm,timens"));
}

fn two_thousand_short_processes_all_have_cgroup_and_command() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = dir.start_recorder("-a -F 999");
    let thousand = "repeat 1000 (fork (exec name short burn 20))";
    dir.run_workload(&format!("spawn (join {} name short {thousand})", cgroup.dir).repeat(2));
    recorder.stop();

    let rows = dir.rows("cgroup,comm", "");
    for label in rows.keys() {
        assert!(!label.starts_with("-|"), "a sample has no cgroup: {rows:?}");
        assert!(!label.ends_with("|short") || label.starts_with(&cgroup.path), "{rows:?}");
    }
    let rows = cgroup.select(rows);
    assert!(rows["|short"] > 35_000, "{rows:?}");
    for label in rows.keys() {
        assert!(["|short", "|exe", "|workload"].contains(&label.as_str()), "{rows:?}");
    }
}

fn a_cgroup_removed_before_the_rings_are_drained_keeps_its_name() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = dir.start_marker_recorder("-a");
    recorder.signal(SIGSTOP);
    let gone = cgroup.child("gone");
    dir.run_workload(&format!("join {gone} name brief emit_logged 200 burn 200"));
    std::fs::remove_dir(gone).unwrap();
    recorder.stop();

    let rows = cgroup.select(dir.rows("cgroup,comm,dso", ""));
    assert_eq!(rows, counts([("/gone|brief|workload", 200)]));
}

fn threads_that_existed_before_have_their_own_namespaces() {
    let dir = TestDir::new();
    let older = dir.start_workload(
        "unshare i name leader thread (unshare nu name other pause emit_logged 7) emit_logged 3",
    );
    let recorder = dir.start_marker_recorder("-a");
    let emitted = older.finish().json_lines();
    recorder.stop();

    let keys = format!("{COMM_AND_NAMESPACES},timens");
    assert_eq!(dir.rows(&keys, ""), count_by(&emitted, &keys));
    assert_eq!(dir.rows("dso", ""), counts([("workload", 10)]));
}

fn a_dump_is_in_time_order_and_decodes_tracepoints() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = dir.start_marker_recorder("-a -e cpu-clock -F 999");
    let emitted = dir.run_workload(&format!(
        "join {} spawn (burn 1200) unshare u emit_logged 5 burn 1200",
        cgroup.child("a")
    ));
    recorder.stop();

    let records = dir.dump("");
    assert!(records.is_sorted_by_key(|record| number(&record["monotonic_ns"])));
    let types = count_by(&records, "type");
    for name in ["sample", "fork", "exit", "comm", "mmap", "namespaces", "cgroup", "task"] {
        assert!(types.contains_key(name), "no {name} in {types:?}");
    }

    let hits: Vec<_> =
        records.iter().filter(|record| record["event"] == MARKER_TRACEPOINT).collect();
    assert_eq!(hits.len(), 5);
    let emitted_during = number(&emitted[0]["from"]) - 2000..number(&emitted[0]["to"]) + 2000;
    for hit in hits {
        assert_eq!(hit["fields"]["interval"], "0x0");
        // The workload passes -1402. The kernel's format decides between hexadecimal and decimal.
        let pid = &hit["fields"]["pid"];
        assert_contains(&pid.to_string(), &[if pid.is_string() { "fa86" } else { "4294965894" }]);
        assert!(emitted_during.contains(&unix_nanos(&hit["time"])), "{hit} {emitted:?}");
    }
}

fn hostile_names_stay_text() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = dir.start_marker_recorder("-a");
    dir.run(&format!(
        r#"child={}/$'\e[2J\xff<b>'
           mkdir "$child"
           workload join "$child" name $'=1+1,\e]0;x\a' emit 3"#,
        cgroup.dir
    ));
    let summary = recorder.stop().stderr;

    let views = dir.run(
        "for format in text csv json; do nsrecord report -s cgroup,comm --format $format; done
         for format in text jsonl; do nsrecord dump --format $format; done",
    );
    assert!(!(summary + &views.stdout).contains(|c: char| c.is_control() && c != '\n'));
    assert_contains(&views.stdout, &[r"/\x1b[2J\xff<b>", r#""'=1+1,\x1b]0;x\x07""#]);
}
