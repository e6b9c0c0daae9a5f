//! perf.data in and out, with perf itself as the judge.

use crate::support::*;
use nix::sys::signal::Signal;
use std::collections::BTreeMap;

crate::tests![Kernel;
    each_kind_of_perf_data_gives_perfs_own_counts: "perf",
    the_file_of_a_killed_perf_reads: "perf",
    names_come_only_from_a_binary_with_the_recorded_build_id: "perf",
    what_is_unsupported_is_named: "perf",
    perf_reads_an_export_with_our_counts_stacks_and_fields: "perf",
    leaf_names_agree_with_perfs_on_real_programs: "perf" "node" "go" "rustc" "gzip" "python3",
];

const RECORD: &str = "HOME=$PWD perf record -q -a --namespaces --all-cgroups";

/// `perf report` as rows like [`Scene::rows`], summed over its events.
fn perfs_rows(scene: &Scene, keys: &str, more: &str) -> BTreeMap<String, u64> {
    let report = scene
        .sh(&format!("HOME=$PWD perf report --stdio -q --no-children -g none -t '|' -F sample,{keys} -s {keys} {more}"))
        .ok()
        .out;
    let mut rows = BTreeMap::new();
    for (count, values) in report.lines().filter_map(|line| line.split_once('|')) {
        let values: Vec<&str> = values
            .split('|')
            .map(|value| value.trim().trim_start_matches("[.] ").trim_start_matches("[k] "))
            .collect();
        *rows.entry(values.join("|").replace(":-1", "-")).or_default() +=
            count.trim().parse::<u64>().unwrap();
    }
    rows
}

fn our_rows(scene: &Scene, keys: &str, more: &str) -> BTreeMap<String, u64> {
    let report =
        scene.sh(&format!("HOME=$PWD nsrecord report --format json -s {keys} {more}")).json();
    tally(
        report["events"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|event| event["rows"].as_array().unwrap()),
        keys,
    )
}

/// The hits of the rare tracepoint, each once. perf now and then writes a sample twice, and then counts it twice too.
fn distinct_hits(scene: &Scene, keys: &str, more: &str) -> BTreeMap<String, u64> {
    let records = scene.sh(&format!("nsrecord dump --format jsonl {more}")).json_lines();
    let samples = records.iter().filter(|record| record["type"] == "sample");
    let distinct: BTreeMap<_, _> = samples
        .map(|sample| ((sample["tid"].as_u64(), sample["monotonic_ns"].as_u64()), sample))
        .collect();
    tally(distinct.into_values(), keys)
}

/// Two cgroups, in which tasks fork, exec, rename and change namespaces on every CPU.
fn busy(top: &Cgroup) -> String {
    let (a, b) = (top.child("a"), top.child("b"));
    format!(
        "workload join {a} name first storm 11 spawn \\( join {b} unshare c exec name second storm 22000 burn 60 \\) repeat 40 \\( fork \\( name brief storm 3 \\) \\) burn 60"
    )
}

fn each_kind_of_perf_data_gives_perfs_own_counts() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let both = format!("-e cpu-clock -e {RARE} -g");
    for (name, flags) in [
        ("file", "-e cpu-clock -o file"),
        ("events", &format!("{both} -k mono -o events")),
        ("packed", &format!("{both} -z -o packed")),
        ("threads", &format!("{both} -z --threads -o threads")),
        ("pipe", &format!("{both} -o - >pipe")),
        ("both", &format!("{both} -z -o - >both")),
    ] {
        scene.sh(&format!("{RECORD} -m 8M {flags} -- {}", busy(&top))).ok();
        let input = format!("-i {name}");
        let ours = top.own(our_rows(&scene, "cgroup,comm", &input));
        assert_eq!(ours, top.own(perfs_rows(&scene, "cgroup,comm", &input)), "{name}");
        assert!(ours["/b|second"] > if name == "file" { 100 } else { 22_000 }, "{name}: {ours:?}");
        scene.sh(&format!("nsrecord info --verify {input}")).ok();
        if name != "file" {
            assert_eq!(
                distinct_hits(&scene, "comm", &format!("{input} --event {RARE}")),
                counts([("first", 11), ("second", 22_000), ("brief", 120)]),
                "{name}"
            );
        }
    }
    assert_eq!(our_rows(&scene, "comm", "-i - <pipe"), our_rows(&scene, "comm", "-i pipe"));
    let moved = |rows: BTreeMap<String, u64>| {
        rows.into_iter().filter(|(row, _)| row.starts_with("second|")).collect::<Vec<_>>()
    };
    assert_eq!(
        moved(our_rows(&scene, "comm,cgroup_id", "-i events")),
        moved(perfs_rows(&scene, "comm,cgroup_id", "-i events"))
    );
    assert_has(
        &scene.sh("nsrecord dump -i events --since -1m --comm first").ok().out,
        &["pid=", "fields={"],
    );

    // Later perfs wrap the same stream in records that are padded.
    let (pipe, mut padded, mut at) = (std::fs::read(scene.path("both")).unwrap(), Vec::new(), 16);
    padded.extend(&pipe[..at]);
    while at < pipe.len() {
        let number = |from: usize, size: usize| {
            pipe[at + from..][..size].iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte))
        };
        let record =
            &pipe[at..][..number(6, 2) + if number(0, 4) == 66 { number(8, 4) } else { 0 }];
        for part in record[8..].chunks(30_000).filter(|_| number(0, 4) == 81) {
            let size = 16 + part.len().next_multiple_of(8);
            padded.extend(
                [83 | (size as u64) << 48, part.len() as u64]
                    .map(u64::to_le_bytes)
                    .as_flattened()
                    .iter()
                    .chain(part),
            );
            padded.resize(padded.len() + size - 16 - part.len(), 0);
        }
        padded.extend(record.iter().filter(|_| number(0, 4) != 81));
        at += record.len();
    }
    scene.write("padded", padded);
    assert_eq!(
        our_rows(&scene, "cgroup,comm", "-i padded"),
        our_rows(&scene, "cgroup,comm", "-i both")
    );
}

fn the_file_of_a_killed_perf_reads() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    for flags in ["", "-z"] {
        let perf = scene.spawn(&format!(
            "env {RECORD} {flags} -e {RARE} -m 8M --no-buffering -o killed{flags}"
        ));
        let rows = || scene.sh(&format!("nsrecord report -s comm -i killed{flags}")).out;
        wait_until("perf records", || {
            scene.work("name probe storm 1").is_empty() && rows().contains("probe")
        });
        scene.sh(&format!("{}; workload name last storm 1", busy(&top))).ok();
        wait_until("perf has written all", || rows().contains("last"));
        perf.signal(Signal::SIGKILL);
        perf.wait();
        assert_eq!(
            top.own(distinct_hits(&scene, "cgroup,comm", &format!("-i killed{flags}"))),
            counts([("/a|first", 11), ("/a|brief", 120), ("/b|second", 22_000)])
        );
        assert_has(&rows(), &["perf did not finish this file"]);
    }
}

fn names_come_only_from_a_binary_with_the_recorded_build_id() {
    let scene = Scene::new();
    scene.compile("x", "own_x", "");
    scene.sh("perf record -q -N -e cpu-clock -g -o data -- ./x burn 100 storm 200000").ok();
    let own = |more: &str| {
        scene
            .rows("sym", &format!("-i data {more}"))
            .into_keys()
            .filter(|sym| sym.starts_with("own_"))
            .collect::<Vec<_>>()
    };
    assert_eq!(own(""), ["own_x"]);
    assert!(share(&scene.rows("dso,sym", "-i data"), |row| row == "[kernel.kallsyms]|-") < 0.01);
    scene.sh("mkdir kept; mv x kept").ok();
    scene.compile("x", "own_other", "");
    assert_eq!((own(""), own("--debug-dir kept")), (vec![], vec!["own_x".to_owned()]));

    // perf lists the id of the host's file for a container's at the same path.
    scene.write("contained", "mount --bind kept/x x; ./x burn 100");
    scene
        .sh("perf record -q -N --namespaces -e cpu-clock -o data -- unshare -m sh -e contained; mkdir host; mv x host")
        .ok();
    assert!(!own("--debug-dir host").contains(&"own_other".into()));
}

fn what_is_unsupported_is_named() {
    let scene = Scene::new();
    scene
        .sh("perf record -q -N -e cpu-clock --call-graph dwarf -o data -- workload burn 50; head -c 300000 data >cut")
        .ok();
    assert_has(
        &scene.sh("nsrecord report -i data").ok().out,
        &["not unwound", "no wall clock", "burn_cycles"],
    );
    assert_has(&scene.sh("nsrecord report -i cut").ok().err, &["cut is unfinished"]);
    assert_eq!(scene.sh("nsrecord info --verify -i cut").status, 1);
    scene.sh("nsrecord export --format parquet -o fleet -i cut").fails(1, &["unfinished or cut"]);
    assert_has(
        &scene
            .sh("perf record -q -z -e cpu-clock,cpu-clock -o twice -- workload burn 20; nsrecord report -i twice")
            .ok()
            .out,
        &["cpu-clock#2", "--buildid-mmap"],
    );
    scene
        .sh("printf 2ELIFREP00000000 >swapped; nsrecord report -i swapped")
        .fails(1, &["big-endian"]);
    scene.sh("head -c 60 data >stub; nsrecord report -i stub").fails(1, &["cut or damaged"]);
    let whole = std::fs::read(scene.path("data")).unwrap();
    let mut rng = nsrecord::testing::synthetic::Rng(7);
    for _ in 0..200 {
        let mut bytes = whole[..20_000].to_vec();
        (0..8).for_each(|_| bytes[8 + rng.below(2000) as usize] = rng.below(256) as u8);
        nsrecord::testing::fuzz::perf_data(&bytes);
    }
}

fn perf_reads_an_export_with_our_counts_stacks_and_fields() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    scene
        .sh(&format!(
            "nsrecord -G {} -F 999 -e cpu-clock,{RARE} --dir store --rotate 50ms -- {}",
            top.path,
            busy(&top)
        ))
        .ok();
    let keys = "cgroup,cgroup_id,comm,sym";
    let named = |rows: BTreeMap<String, u64>| -> BTreeMap<String, u64> {
        rows.into_iter()
            .filter(|(row, _)| {
                ["|burn_cycles", "|syscall", "|do_syscall_64", "|do_user_addr_fault"]
                    .iter()
                    .any(|sym| row.ends_with(sym))
            })
            .collect()
    };
    let start = scene
        .sh("nsrecord dump -i store --comm second --format jsonl")
        .json_lines()
        .iter()
        .filter(|record| record["type"] == "sample")
        .nth(500)
        .unwrap()["time"]
        .to_string();
    for (filter, output) in [
        ("", "-o data"),
        ("", "-o - | cat >data"),
        (&*format!("--comm second --since {start}"), "-o data"),
    ] {
        scene.sh(&format!("nsrecord export -i store --format perf {filter} {output}")).ok();
        let input = format!("-i store {filter}");
        assert_eq!(
            perfs_rows(&scene, "cgroup,cgroup_id,comm", "-i data"),
            our_rows(&scene, "cgroup,cgroup_id,comm", &input),
            "{filter} {output}"
        );
        assert_eq!(
            named(perfs_rows(&scene, keys, "-i data")),
            named(our_rows(&scene, keys, &input)),
            "{filter} {output}"
        );
        assert_eq!(
            named(our_rows(&scene, keys, "-i data")),
            named(our_rows(&scene, keys, &input)),
            "{filter} {output}"
        );
        let script = scene
            .sh("perf script -i data --show-namespace-events --show-cgroup-events --comms second")
            .ok();
        assert_has(&script.out, &[RARE, "pid: 0xfffffa86", " burn+0x", "PERF_RECORD_NAMESPACES"]);
        assert_eq!(script.err, "");
    }
}

/// perf reads our export, so both name the very same addresses.
fn leaf_names_agree_with_perfs_on_real_programs() {
    let scene = Scene::new();
    scene
        .sh(&format!(
            "GOCACHE={}/go go build -o spin $PROJECT/tests/workloads/spin.go; strip -o stripped spin",
            env!("CARGO_TARGET_TMPDIR")
        ))
        .ok();
    let programs = [
        "timeout 1 $PROJECT/benches/load.sh python",
        "timeout 0.5 $PROJECT/benches/load.sh gzip",
        "rustc -O --emit obj --edition 2024 --crate-type lib $PROJECT/src/records/cursor.rs",
        "./stripped 500ms",
        "node $PROJECT/tests/workloads/spin.js 500",
    ];
    scene.write("all", programs.join("\n") + "\ntrue");
    // perf cannot name stripped Go, so it gets the same build with its symbols.
    scene
        .sh("nsrecord -F 1999 --call-graph none -- sh all; nsrecord export --format perf -o data; cp spin stripped")
        .ok();
    let ours = scene.sh("nsrecord dump --format jsonl").json_lines();
    let theirs = scene.sh("HOME=$PWD perf script -i data -F ip,sym,dso").ok().out;
    let mut places = BTreeMap::new();
    for (sample, line) in
        ours.iter().filter(|record| record["type"] == "sample").zip(theirs.lines())
    {
        let (leaf, name) = (
            &sample["stack"][0],
            line.trim().split_once(' ').unwrap().1.rsplit_once(" (").unwrap().0,
        );
        if name != "[unknown]" {
            places.insert(
                (label(leaf, "dso"), label(leaf, "offset")),
                (label(leaf, "sym"), name.to_owned()),
            );
        }
    }
    let bare =
        |name: &str| name.split(['@', '<']).next().unwrap().trim_end_matches(".abi0").to_owned();
    let differing: Vec<_> = places
        .iter()
        .filter(|(_, (ours, theirs))| bare(ours) != bare(theirs) && !theirs.starts_with("_R"))
        .collect();
    assert!(
        places.len() > 1000 && differing.len() * 100 <= places.len(),
        "{} of {}: {differing:?}",
        differing.len(),
        places.len()
    );
}

/// Public perf.data files of other hosts and ages, with an `expected.tsv` of their names and counts of samples.
pub fn public_folder() -> std::path::PathBuf {
    std::env::var_os("NSRECORD_PERF_DATA")
        .unwrap_or(format!("{PROJECT}/../shared/perf-data").into())
        .into()
}

pub fn public_files() -> crate::Test {
    let run = || {
        let expected = std::fs::read_to_string(public_folder().join("expected.tsv")).unwrap();
        assert!(expected.lines().count() > 1);
        for fields in expected.lines().skip(1).map(|line| line.split('\t').collect::<Vec<_>>()) {
            let rows = our_rows(
                &Scene::new(),
                "comm",
                &format!("-i {}", public_folder().join(fields[0]).display()),
            );
            assert_eq!(rows.values().sum::<u64>().to_string(), fields[1], "{}", fields[0]);
            assert!(!rows.contains_key("-"), "{}: {rows:?}", fields[0]);
        }
    };
    crate::Test {
        name: "perf::public_files_give_their_counts".into(),
        needs: vec![crate::Need::PublicFiles],
        run,
    }
}
