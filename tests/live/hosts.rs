//! What real hosts have and small tests lack: short tasks, many threads, hybrid CPUs and lld.

use crate::common::*;
use crate::live::*;
use serde_json::json;

live_tests! {
    the_samples_that_short_tasks_miss_are_counted: [Root],
    long_tasks_miss_no_samples: [Root],
    what_a_clock_cannot_see_is_stated: [Root],
    a_threads_id_stands_for_its_process: [Root],
    a_lack_of_descriptors_is_never_called_anything_else: [Root],
    many_threads_beyond_the_limit_on_files_are_pointed_to_a_cgroup: [Root],
    an_event_of_one_kind_of_core_is_sampled_there: [Root],
    a_stripped_go_program_that_lld_has_linked_has_names: [Root, Program("go"), Program("ld.lld")],
}

fn the_samples_that_short_tasks_miss_are_counted() {
    let dir = TestDir::new();
    let output = dir.run("nsrecord -- workload repeat 500 '(' fork '(' burn 2 ')' ')'");
    assert_contains(&output.stderr, &["warning: Lost", "less than the period", "-a, -G"]);

    // The children burn for a second, and forking them takes a little more.
    let event = &dir.report("")["events"][0];
    let missed = number(&event["losses"]["short_tasks"]);
    let total = missed + number(&event["samples"]);
    assert!(missed > 40 && (90..250).contains(&total), "{event}");
}

fn long_tasks_miss_no_samples() {
    let dir = TestDir::new();
    dir.run("nsrecord -F 999 -- workload fork '(' burn 700 ')' burn 700");
    let event = &dir.report("")["events"][0];
    assert_eq!(event["losses"], json!({}));
    assert!(number(&event["samples"]) > 1000, "{event}");
}

fn what_a_clock_cannot_see_is_stated() {
    let dir = TestDir::new();
    for (args, phrase) in [
        ("-a", "idle CPUs are not sampled; --idle includes them"),
        ("-e cpu-clock:u", "less than a period get no samples"),
    ] {
        assert_contains(&dir.run(&format!("nsrecord {args} -- true")).stderr, &[phrase]);
        assert_contains(&dir.info("")["notices"].to_string(), &[phrase]);
    }
    for args in ["-a --idle", "-a -e page-faults", ""] {
        dir.run(&format!("nsrecord {args} -- true"));
        assert_eq!(dir.info("")["notices"], json!([]), "{args}");
    }
}

fn a_threads_id_stands_for_its_process() {
    let dir = TestDir::new();
    let workload = dir.start_workload("thread (name worker pause emit 3) emit 4");
    let thread = workload.find_thread("worker").unwrap();
    let pid = workload.pid();
    let mut recorder = dir.start_marker_recorder(&format!("-p {thread}"));
    workload.finish();
    wait_until("the recorder has ended with its target", || recorder.has_exited());
    assert_eq!(dir.rows("comm", ""), counts([("worker", 3), ("workload", 4)]));
    assert_eq!(dir.info("")["runs"][0]["target"], format!("process {pid}"));
}

fn a_lack_of_descriptors_is_never_called_anything_else() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    for target in ["", &format!("-G {}", cgroup.path), "-a -e software/config=0/"] {
        for limit in (10..).step_by(3) {
            let output = dir.try_run(&format!("ulimit -n {limit}; nsrecord {target} -- true"));
            if output.status == 0 {
                assert!(limit > 30 && !output.stderr.contains("warning"), "{}", output.stderr);
                break;
            }
            output.assert_failure(1, &[&format!("(RLIMIT_NOFILE, {limit})"), "ulimit -n"]);
        }
    }
}

fn many_threads_beyond_the_limit_on_files_are_pointed_to_a_cgroup() {
    let dir = TestDir::new();
    let workload =
        dir.start_workload(&format!("{} pause {}", "thread (".repeat(99), ")".repeat(99)));
    let output = dir.try_run(&format!("ulimit -n 100; nsrecord -p {}", workload.pid()));
    output.assert_failure(1, &["RLIMIT_NOFILE, 100", "100 threads", "-G"]);
}

/// The mock's PMUs have the type of software events, so that this kernel can count their events.
fn an_event_of_one_kind_of_core_is_sampled_there() {
    let dir = TestDir::new();
    for (pmu, cpu) in [("cpu_core", "0"), ("cpu_atom", "1")] {
        dir.write(&format!("pmus/{pmu}/type"), "1\n");
        dir.write(&format!("pmus/{pmu}/cpus"), format!("{cpu}\n"));
        dir.write(&format!("pmus/{pmu}/events/cpu-cycles"), "config=0\n");
    }
    dir.write("hybrid", r#"mount --bind pmus /sys/bus/event_source/devices; exec nsrecord "$@""#);
    let record = |args: &str| {
        let workload = "workload cpu 0 burn 200 cpu 1 burn 200";
        dir.try_run(&format!("unshare -m sh -e hybrid {args} -- {workload}"))
    };
    let cpus_of = |event: &str| -> Vec<String> {
        dir.rows("cpu", &format!("--event {event}")).into_keys().collect()
    };

    let output = record("-e cpu_atom/cycles/").assert_success();
    assert_contains(&output.stderr, &["cpu_atom/cycles/ is not sampled on CPU 0"]);
    assert_eq!(cpus_of("cpu_atom/cycles/"), ["1"]);

    record("-e cpu/cycles/").assert_success();
    assert_eq!([cpus_of("cpu_core/cycles/"), cpus_of("cpu_atom/cycles/")], [["0"], ["1"]]);

    record("-C 0 -e cpu_atom/cycles/").assert_failure(1, &["its PMU has: 1"]);
}

fn a_stripped_go_program_that_lld_has_linked_has_names() {
    let dir = TestDir::new();
    dir.run(&format!(
        "{GO_BUILD} -buildmode=pie -ldflags '-s -w -linkmode=external -extldflags=-fuse-ld=lld' \
             -o spin $PROJECT/tests/workloads/spin.go
         nsrecord -F 499 -- ./spin 500ms"
    ));
    let stacks = dir.stacks("");
    let in_spin = share(&stacks, |stack| passes_through(stack, &["main.main", "main.spin"]));
    assert!(in_spin > 0.5, "{stacks:?}");
    let rows = dir.rows("sym", "");
    assert!(rows.keys().any(|sym| sym.starts_with("sort.")), "{rows:?}");
    assert!(rows.get("-").unwrap_or(&0) * 10 < rows.values().sum(), "{rows:?}");
}
