//! Nothing is lost silently.

use crate::common::*;
use crate::live::*;
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use serde_json::Value;
use std::time::Duration;

live_tests! {
    kept_plus_lost_equals_emitted: [Root],
    kept_plus_lost_equals_emitted_without_the_kernels_counters: [Root],
    each_event_accounts_for_its_own_losses: [Root],
    state_is_read_again_after_lost_metadata: [Root],
    a_file_reads_while_it_grows_and_sigkill_loses_at_most_two_seconds: [Root],
}

fn kept_plus_lost(event: &Value) -> u64 {
    number(&event["samples"]) + number(&event["lost"])
}

/// Emits 100,000 hits into rings of one page while the recorder is stopped, and checks the counts.
fn check_ring_overflow(recorder_args: &str) {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = dir.start_marker_recorder(&format!("-G {} -m 1 {recorder_args}", cgroup.path));
    recorder.signal(SIGSTOP);
    dir.run_workload(&format!("join {} cpu 0 emit 60000 cpu 1 emit 40000", cgroup.dir));
    assert_contains(&recorder.stop().stderr, &["ring was full"]);

    let event = &dir.report("")["events"][0];
    assert!(number(&event["samples"]) > 0 && number(&event["lost"]) > 0, "{event}");
    assert_eq!(kept_plus_lost(event), 100_000, "{event}");
    for view in ["report", "info", "report --format csv 2>&1", "dump 2>&1"] {
        let printed = dir.run(&format!("nsrecord {view}")).stdout;
        assert_contains(&printed, &["Lost 99,", "ring was full"]);
    }
}

fn kept_plus_lost_equals_emitted() {
    check_ring_overflow("");
}

fn kept_plus_lost_equals_emitted_without_the_kernels_counters() {
    check_ring_overflow("--without-lost-counters");
}

fn each_event_accounts_for_its_own_losses() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let events = format!("{MARKER_TRACEPOINT},{MARKER_EXIT_TRACEPOINT},cpu-clock");
    let recorder = dir.start_recorder(&format!("-G {} -e {events} -F 999 -m 2", cgroup.path));
    recorder.signal(SIGSTOP);
    dir.run_workload(&format!("join {} emit 5000 burn 1000", cgroup.dir));
    recorder.signal(SIGCONT);
    dir.run_workload(&format!("join {} emit 100000", cgroup.dir));
    recorder.stop();

    let report = dir.report("");
    let [enter, exit, clock] = array(&report["events"]) else { panic!("{report}") };
    assert_eq!(kept_plus_lost(enter), 105_000);
    assert_eq!(kept_plus_lost(exit), 105_000);
    assert!(number(&clock["lost"]) > 900, "{clock}");
}

fn state_is_read_again_after_lost_metadata() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    // The threads overflow the sideband ring, so the changes after them have no records.
    let mut workload = dir.start_workload(&format!(
        "cpu 0 name before pause
         repeat 15000 (thread (sleep 0))
         unshare u name unseen emit 5 join {}/late pause
         name after emit_logged 9",
        cgroup.dir
    ));
    let recorder = dir.start_marker_recorder("-a");
    recorder.signal(SIGSTOP);
    workload.resume();
    std::thread::sleep(Duration::from_millis(10));
    cgroup.child("late");
    workload.wait_for_pause();
    recorder.signal(SIGCONT);
    wait_until("the task is found again", || {
        let dump = dir.try_run("nsrecord dump").stdout;
        dump.lines().any(|line| line.contains(" task ") && line.contains("comm=unseen"))
    });
    let emitted = workload.finish().json_lines();
    recorder.stop();

    let found_again = row_label(&emitted[0], "comm,utsns");
    assert_eq!(dir.rows("comm,utsns", ""), counts([("-|-", 5), (&found_again, 9)]));
    assert_eq!(cgroup.select(dir.rows("cgroup", "")), counts([("/late", 9)]));
    assert_contains(&dir.run("nsrecord report").stdout, &["about tasks and cgroups", "Gap of"]);
}

fn a_file_reads_while_it_grows_and_sigkill_loses_at_most_two_seconds() {
    let dir = TestDir::new();
    let recorder = dir.start_marker_recorder("-a");
    for total in [10, 20] {
        dir.run_workload("name early emit 10");
        wait_until("the hits can be read", || dir.rows("comm", "") == counts([("early", total)]));
    }
    dir.run_workload("name late emit 7 sleep 2000");
    recorder.signal(SIGKILL);
    recorder.wait();

    assert_eq!(dir.rows("comm", ""), counts([("early", 20), ("late", 7)]));
    assert_contains(&dir.run("nsrecord info").stdout, &["its recorder was killed"]);
}
