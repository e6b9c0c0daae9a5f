//! perf.data in and out, compared with perf itself.

use crate::common::*;
use crate::live::*;
use crate::runner::public_perf_data_dir;
use nix::sys::signal::SIGKILL;
use nsrecord::testing::synthetic::Rng;
use std::collections::{BTreeMap, BTreeSet};

live_tests! {
    a_file_of_one_event_has_perfs_counts: [Root, Program("perf")],
    a_file_of_two_events_has_perfs_counts_namespaces_and_fields: [Root, Program("perf")],
    a_compressed_file_has_perfs_counts: [Root, Program("perf")],
    a_directory_of_threads_has_perfs_counts: [Root, Program("perf")],
    a_pipe_has_perfs_counts: [Root, Program("perf")],
    a_compressed_pipe_has_perfs_counts: [Root, Program("perf")],
    the_file_of_a_killed_perf_reads: [Root, Program("perf")],
    names_come_only_from_a_binary_with_the_recorded_build_id: [Root, Program("perf")],
    the_hosts_build_id_is_not_taken_for_a_containers_binary: [Root, Program("perf")],
    what_is_left_out_is_named: [Root, Program("perf")],
    a_cut_file_is_unfinished_or_refused: [Root, Program("perf")],
    damage_to_a_real_file_is_survived: [Root, Program("perf")],
    perf_reads_an_export_with_our_counts_stacks_and_fields: [Root, Program("perf")],
    leaf_names_agree_with_perfs_on_real_programs: [
        Root, Program("perf"), Program("node"), Program("go"), Program("rustc"), Program("gzip"),
        Program("python3")
    ],
    public_files_have_their_counts: [PublicPerfData],
}

/// With `HOME` set, perf keeps its cache of binaries in the test's directory.
const PERF_RECORD: &str = "HOME=$PWD perf record -q -a --namespaces --all-cgroups";

/// Returns the rows of `perf report`, summed over its events and labelled as [`row_label`] does.
fn perfs_rows(dir: &TestDir, keys: &str, args: &str) -> Counts {
    let flat_table = "--stdio -q --no-children -g none -t '|'";
    let report =
        dir.run(&format!("HOME=$PWD perf report {flat_table} -F sample,{keys} -s {keys} {args}"));
    let mut rows = Counts::new();
    for (count, cells) in report.stdout.lines().filter_map(|line| line.split_once('|')) {
        let values: Vec<&str> = cells
            .split('|')
            .map(|cell| cell.trim().trim_start_matches("[.] ").trim_start_matches("[k] "))
            .collect();
        // perf's name for a task without a pid is `:-1`.
        let label = values.join("|").replace(":-1", "-");
        *rows.entry(label).or_default() += count.trim().parse::<u64>().unwrap();
    }
    rows
}

/// Returns the rows of `nsrecord report`, summed over its events.
fn our_rows(dir: &TestDir, keys: &str, args: &str) -> Counts {
    let report =
        dir.run(&format!("HOME=$PWD nsrecord report --format json -s {keys} {args}")).json();
    count_by(array(&report["events"]).iter().flat_map(|event| array(&event["rows"])), keys)
}

/// Returns nsrecord's rows with each sample counted once. perf now and then writes one twice.
fn distinct_rows(dir: &TestDir, keys: &str, args: &str) -> Counts {
    let mut samples = dir.dump_samples(args);
    let mut seen = BTreeSet::new();
    samples.retain(|sample| seen.insert([&sample["tid"], &sample["monotonic_ns"]].map(number)));
    count_by(&samples, keys)
}

/// The number of marker hits that [`busy_workload`] emits.
const BUSY_HITS: usize = 11 + 22_000 + 120;

/// Returns a command whose tasks fork, exec, rename themselves and change namespaces on every CPU.
/// They run in the children `a` and `b` of `cgroup`.
fn busy_workload(cgroup: &Cgroup) -> String {
    let [a, b] = ["a", "b"].map(|name| cgroup.child(name));
    format!(
        r"workload join {a} name first emit 11 \
              spawn \( join {b} unshare c exec name second emit 22000 burn 60 \) \
              repeat 40 \( fork \( name brief emit 3 \) \) burn 60"
    )
}

/// Asserts that nsrecord has the same rows for the file `data` as perf has, and returns them.
#[track_caller]
fn assert_rows_match_perfs(dir: &TestDir, cgroup: &Cgroup) -> Counts {
    let ours = cgroup.select(our_rows(dir, "cgroup,comm", "-i data"));
    assert_eq!(ours, cgroup.select(perfs_rows(dir, "cgroup,comm", "-i data")));
    dir.run("nsrecord info --verify -i data");
    ours
}

/// Returns the number of distinct marker hits that perf itself finds in the file `data`.
fn hits_according_to_perf(dir: &TestDir) -> usize {
    let script = dir.run("HOME=$PWD perf script -i data --ns -F tid,time,event").stdout;
    let hits = script.lines().filter(|line| line.contains(MARKER_TRACEPOINT));
    hits.collect::<BTreeSet<_>>().len()
}

/// Records [`busy_workload`] with perf, with a clock and the marker as events, and checks the
/// counts. `output_args` must leave the recording at `data`.
///
/// perf now and then leaves hits out of its own file. nsrecord must agree with perf on that file
/// too, and the recording is repeated until perf finds all hits, so that the counts are known.
fn record_and_check_two_events(output_args: &str) -> TestDir {
    const MAX_ATTEMPTS: usize = 5;
    for _ in 0..MAX_ATTEMPTS {
        let dir = TestDir::new();
        let cgroup = Cgroup::new();
        let events = format!("-e cpu-clock -e {MARKER_TRACEPOINT} -g");
        let workload = busy_workload(&cgroup);
        dir.run(&format!("{PERF_RECORD} -m 8M {events} {output_args} -- {workload}"));

        let rows = assert_rows_match_perfs(&dir, &cgroup);
        let hits = distinct_rows(&dir, "comm", &format!("-i data --event {MARKER_TRACEPOINT}"));
        let perfs_hits = hits_according_to_perf(&dir);
        assert_eq!(hits.values().sum::<u64>(), perfs_hits as u64);
        if perfs_hits >= BUSY_HITS {
            assert_eq!(hits, counts([("first", 11), ("second", 22_000), ("brief", 120)]));
            assert!(rows["/b|second"] > 22_000, "{rows:?}");
            return dir;
        }
    }
    panic!("perf left hits out of {MAX_ATTEMPTS} recordings in a row")
}

fn a_file_of_one_event_has_perfs_counts() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    dir.run(&format!("{PERF_RECORD} -m 8M -e cpu-clock -o data -- {}", busy_workload(&cgroup)));
    let rows = assert_rows_match_perfs(&dir, &cgroup);
    assert!(rows["/b|second"] > 100, "{rows:?}");
}

fn a_file_of_two_events_has_perfs_counts_namespaces_and_fields() {
    let dir = record_and_check_two_events("-k mono -o data");

    // `second` is the task that has a cgroup namespace of its own.
    let mut ours = our_rows(&dir, "comm,cgroup_id", "-i data");
    let mut perfs = perfs_rows(&dir, "comm,cgroup_id", "-i data");
    ours.retain(|label, _| label.starts_with("second|"));
    perfs.retain(|label, _| label.starts_with("second|"));
    assert_eq!(ours, perfs);

    let dump = dir.run("nsrecord dump -i data --since -1m --comm first").stdout;
    assert_contains(&dump, &["pid=", "fields={"]);
}

fn a_compressed_file_has_perfs_counts() {
    record_and_check_two_events("-z -o data");
}

fn a_directory_of_threads_has_perfs_counts() {
    record_and_check_two_events("-z --threads -o data");
}

fn a_pipe_has_perfs_counts() {
    let dir = record_and_check_two_events("-o - >data");
    assert_eq!(our_rows(&dir, "comm", "-i - <data"), our_rows(&dir, "comm", "-i data"));
}

/// Returns a pipe of perf's with each COMPRESSED record rewritten as the padded COMPRESSED2
/// records that later versions of perf write.
fn with_padded_compressed_records(pipe: &[u8]) -> Vec<u8> {
    const PIPE_HEADER_BYTES: usize = 16;
    const TRACING_DATA: u32 = 66;
    const COMPRESSED: u32 = 81;
    const COMPRESSED2: u32 = 83;
    let u32_at =
        |bytes: &[u8], at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());

    let (header, mut rest) = pipe.split_at(PIPE_HEADER_BYTES);
    let mut rewritten = header.to_vec();
    while !rest.is_empty() {
        let kind = u32_at(rest, 0);
        let mut size = usize::from(u16::from_le_bytes([rest[6], rest[7]]));
        if kind == TRACING_DATA {
            // The data follows the record, which states its size.
            size += u32_at(rest, 8) as usize;
        }
        let record = rest.split_off(..size).unwrap();
        if kind != COMPRESSED {
            rewritten.extend(record);
            continue;
        }
        for data in record[8..].chunks(30_000) {
            let padded_size = 16 + data.len().next_multiple_of(8);
            let end = rewritten.len() + padded_size;
            rewritten.extend(COMPRESSED2.to_le_bytes());
            rewritten.extend(0_u16.to_le_bytes());
            rewritten.extend((padded_size as u16).to_le_bytes());
            rewritten.extend((data.len() as u64).to_le_bytes());
            rewritten.extend(data);
            rewritten.resize(end, 0);
        }
    }
    rewritten
}

fn a_compressed_pipe_has_perfs_counts() {
    let dir = record_and_check_two_events("-z -o - >data");
    dir.write("padded", with_padded_compressed_records(&dir.read("data")));
    assert_ne!(dir.read("padded"), dir.read("data"));
    assert_eq!(
        our_rows(&dir, "cgroup,comm", "-i padded"),
        our_rows(&dir, "cgroup,comm", "-i data")
    );
}

fn the_file_of_a_killed_perf_reads() {
    for compression in ["", "-z"] {
        let dir = TestDir::new();
        let cgroup = Cgroup::new();
        let perf = dir.spawn(&format!(
            "env {PERF_RECORD} {compression} -e {MARKER_TRACEPOINT} -m 8M --no-buffering -o data"
        ));
        let report = || dir.try_run("nsrecord report -s comm -i data").stdout;
        wait_until("perf records", || {
            dir.run_workload("name probe emit 1");
            report().contains("probe")
        });
        dir.run(&busy_workload(&cgroup));
        dir.run_workload("name last emit 1");
        wait_until("perf has written everything", || report().contains("last"));
        perf.signal(SIGKILL);
        perf.wait();

        assert_eq!(
            cgroup.select(distinct_rows(&dir, "cgroup,comm", "-i data")),
            counts([("/a|first", 11), ("/a|brief", 120), ("/b|second", 22_000)])
        );
        assert_contains(&report(), &["perf did not finish this file"]);
    }
}

/// Returns the functions in the file `data` whose names start with `own_`.
fn burner_names(dir: &TestDir, args: &str) -> Vec<String> {
    let functions = dir.rows("sym", &format!("-i data {args}")).into_keys();
    functions.filter(|sym| sym.starts_with("own_")).collect()
}

fn names_come_only_from_a_binary_with_the_recorded_build_id() {
    let dir = TestDir::new();
    dir.compile_workload("x", "own_x", "");
    dir.run("perf record -q -N -e cpu-clock -g -o data -- ./x burn 100 emit 200000");
    assert_eq!(burner_names(&dir, ""), ["own_x"]);
    let rows = dir.rows("dso,sym", "-i data");
    assert!(share(&rows, |row| row == "[kernel.kallsyms]|-") < 0.01, "{rows:?}");

    dir.run("mkdir kept; mv x kept");
    dir.compile_workload("x", "own_other", "");
    assert_eq!(burner_names(&dir, ""), [""; 0]);
    assert_eq!(burner_names(&dir, "--debug-dir kept"), ["own_x"]);
}

/// perf reads build ids by path when it ends, and so lists the host's file for a container's.
fn the_hosts_build_id_is_not_taken_for_a_containers_binary() {
    let dir = TestDir::new();
    dir.compile_workload("image/x", "own_x", "");
    dir.compile_workload("host/x", "own_other", "");
    dir.write("container", "mount --bind image/x x\n ./x burn 100");
    let record = |perf_args: &str| {
        dir.run(&format!(
            "cp host/x x
             perf record -q -N --namespaces {perf_args} -e cpu-clock -o data -- \
                 unshare -m sh -e container
             rm x"
        ));
    };
    let with_both_binaries = "-i data --debug-dir host --debug-dir image";

    record("");
    let hosts_id = dir.run("readelf -n host/x | sed -n 's/.*Build ID: //p'").stdout;
    assert_contains(&dir.run("perf buildid-list -i data").stdout, &[hosts_id.trim()]);
    assert_no_wrong_name(&dir, "x", with_both_binaries);
    let rows = dir.rows("dso,sym", &format!("--comm x {with_both_binaries}"));
    assert!(share(&rows, |row| row == "x|-") > 0.8, "{rows:?}");

    // With the id in each mapping's own record, the same samples get the container's name.
    record("--buildid-mmap");
    let rows = assert_no_wrong_name(&dir, "x", with_both_binaries);
    assert!(share(&rows, |sym| sym == "own_x") > 0.8, "{rows:?}");
}

/// Returns a directory with a perf.data named `data`, whose samples have copies of the stack.
fn record_with_stack_copies() -> TestDir {
    let dir = TestDir::new();
    dir.run("perf record -q -N -e cpu-clock --call-graph dwarf -o data -- workload burn 50");
    dir
}

fn what_is_left_out_is_named() {
    let dir = record_with_stack_copies();
    let report = dir.run("nsrecord report -i data").stdout;
    assert_contains(&report, &["not unwound", "no wall clock", "burn_cycles"]);

    dir.run("perf record -q -z -e cpu-clock,cpu-clock -o twice -- workload burn 20");
    let report = dir.run("nsrecord report -i twice").stdout;
    assert_contains(&report, &["cpu-clock#2", "without a recorded build id", "burn_cycles"]);

    dir.run(
        "cp $(command -v workload) gone; perf record -q -z -e cpu-clock:u -o ids -- ./gone burn 20",
    );
    let report = dir.run("rm gone; nsrecord report -i ids").stdout;
    assert_contains(&report, &["--buildid-mmap"]);
}

fn a_cut_file_is_unfinished_or_refused() {
    let dir = record_with_stack_copies();
    let data = dir.read("data");
    dir.write("cut", &data[..300_000]);
    assert_contains(&dir.run("nsrecord report -i cut").stderr, &["cut is unfinished"]);
    assert_eq!(dir.try_run("nsrecord info --verify -i cut").status, 1);
    dir.try_run("nsrecord export --format parquet -o fleet -i cut")
        .assert_failure(1, &["unfinished or cut"]);

    dir.write("stub", &data[..60]);
    dir.try_run("nsrecord report -i stub").assert_failure(1, &["cut or damaged"]);
}

fn damage_to_a_real_file_is_survived() {
    let data = record_with_stack_copies().read("data");
    let mut rng = Rng(7);
    for _ in 0..200 {
        let mut damaged = data[..20_000].to_vec();
        for _ in 0..8 {
            // The magic stays, so that the rest is read.
            damaged[8 + rng.below(2000) as usize] = rng.below(256) as u8;
        }
        nsrecord::testing::fuzz::perf_data(&damaged);
    }
}

/// Returns the rows of a few functions that have no alias which perf might prefer.
fn rows_without_aliases(mut rows: Counts) -> Counts {
    let functions = ["|burn_cycles", "|syscall", "|do_syscall_64", "|do_user_addr_fault"];
    rows.retain(|label, _| functions.iter().any(|function| label.ends_with(function)));
    rows
}

/// Exports what `filter` selects of `store` to `data`, and checks what both programs read there.
fn check_export(dir: &TestDir, filter: &str, output_args: &str) {
    dir.run(&format!("nsrecord export -i store --format perf {filter} {output_args}"));
    let original = format!("-i store {filter}");
    let case = format!("{filter} {output_args}");

    let keys = "cgroup,cgroup_id,comm";
    assert_eq!(perfs_rows(dir, keys, "-i data"), our_rows(dir, keys, &original), "{case}");

    let keys = "cgroup,cgroup_id,comm,sym";
    let expected = rows_without_aliases(our_rows(dir, keys, &original));
    assert_eq!(rows_without_aliases(perfs_rows(dir, keys, "-i data")), expected, "{case}");
    assert_eq!(rows_without_aliases(our_rows(dir, keys, "-i data")), expected, "{case}");

    let script =
        dir.run("perf script -i data --show-namespace-events --show-cgroup-events --comms second");
    assert_contains(
        &script.stdout,
        &[MARKER_TRACEPOINT, "pid: 0xfffffa86", " burn+0x", "PERF_RECORD_NAMESPACES"],
    );
    assert_eq!(script.stderr, "");
}

fn perf_reads_an_export_with_our_counts_stacks_and_fields() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    dir.run(&format!(
        "nsrecord -G {} -F 999 -e cpu-clock,{MARKER_TRACEPOINT} --dir store --rotate 50ms -- {}",
        cgroup.path,
        busy_workload(&cgroup)
    ));
    check_export(&dir, "", "-o data");
    check_export(&dir, "", "-o - | cat >data");
    // This window leaves out the records of the task and its mappings.
    let start = &dir.dump_samples("-i store --comm second")[500]["time"];
    check_export(&dir, &format!("--comm second --since {start}"), "-o data");
}

/// Returns a function's name without a symbol version, template arguments or Go's ABI suffix.
fn bare_name(name: &str) -> &str {
    name.split(['@', '<']).next().unwrap().trim_end_matches(".abi0")
}

/// perf reads our export, so that both name the very same addresses.
fn leaf_names_agree_with_perfs_on_real_programs() {
    let dir = TestDir::new();
    dir.run(&format!("{GO_BUILD} -o spin $PROJECT/tests/workloads/spin.go"));
    dir.write(
        "programs",
        "timeout 1 $PROJECT/benches/load.sh python
         timeout 0.5 $PROJECT/benches/load.sh gzip
         rustc -O --emit obj --edition 2024 --crate-type lib $PROJECT/tests/support/common/chunks.rs
         ./stripped 500ms
         node $PROJECT/tests/workloads/spin.js 500
         true",
    );
    // perf cannot name stripped Go, so it finds the same build with its symbols at that path.
    dir.run(
        "strip -o stripped spin
         nsrecord -F 1999 --call-graph none -- sh programs
         nsrecord export --format perf -o data
         cp spin stripped",
    );

    let script = dir.run("HOME=$PWD perf script -i data -F ip,sym,dso").stdout;
    let mut compared = BTreeSet::new();
    let mut differing = BTreeMap::new();
    for (sample, line) in dir.dump_samples("").iter().zip(script.lines()) {
        // A line is `ADDRESS FUNCTION (BINARY)`.
        let (_, function_and_binary) = line.trim().split_once(' ').unwrap();
        let (perfs_name, _) = function_and_binary.rsplit_once(" (").unwrap();
        if perfs_name == "[unknown]" {
            continue;
        }
        let location = row_label(&sample["stack"][0], "dso,offset");
        let our_name = row_label(&sample["stack"][0], "sym");
        compared.insert(location.clone());
        // perf does not demangle Rust's names that start with `_R`.
        if bare_name(&our_name) != bare_name(perfs_name) && !perfs_name.starts_with("_R") {
            differing.insert(location, format!("{our_name} for {perfs_name}"));
        }
    }
    assert!(compared.len() > 1000, "{}", compared.len());
    assert!(differing.len() * 100 <= compared.len(), "of {}: {differing:?}", compared.len());
}

fn public_files_have_their_counts() {
    let public_dir = public_perf_data_dir();
    let expected = std::fs::read_to_string(public_dir.join("expected.tsv")).unwrap();
    assert!(expected.lines().count() > 1);
    for line in expected.lines().skip(1) {
        let fields: Vec<&str> = line.split('\t').collect();
        let [name, samples, ..] = fields[..] else { panic!("{line:?} has too few fields") };
        let input = format!("-i {}", public_dir.join(name).display());
        let rows = our_rows(&TestDir::new(), "comm", &input);
        assert_eq!(rows.values().sum::<u64>().to_string(), samples, "{name}");
        assert!(!rows.contains_key("-"), "{name}: {rows:?}");
    }
}
