//! The estimates of waits, against the waiting thread's own clock.
//!
//! These runs are short, so their bounds are wide. `benches/waits.rs` measures the accuracy.

use crate::common::*;
use crate::live::waits::{Trial, trials};
use crate::live::*;

live_tests! {
    each_kind_of_wait_has_its_state_and_its_function: [Root],
    a_wait_on_a_socket_names_the_workload_that_ends_it: [Root],
    idle_threads_are_set_apart: [Root],
    waits_change_no_other_report: [Root],
}

fn each_kind_of_wait_has_its_state_and_its_function() {
    let dir = TestDir::new();
    dir.compile_waits();
    for trial in trials() {
        let Trial { name, .. } = trial;
        // These two give few draws. In 8 s, chance alone moves the throttled share by about 0.12.
        let seconds = match name {
            "10% quota" => 32,
            "2 s stalls" => 20,
            _ => 8,
        };
        let found = trial.run(&dir, seconds, 0);
        for share in found.by_state.iter().chain(&found.by_function) {
            let part = &share.name;
            assert!((share.estimate - share.truth).abs() < 0.2, "{name}, {part}: {share:?}");
        }
    }
}

fn a_wait_on_a_socket_names_the_workload_that_ends_it() {
    let (dir, cgroup) = (TestDir::new(), Cgroup::new());
    let recorder = dir.start_recorder(&format!("-G {} --waits", cgroup.path));
    let (client, server) = (cgroup.child("client"), cgroup.child("server"));
    dir.run(&format!(
        "workload join {server} run python3 -c \
             'import os, time\nfor _ in range(2000): time.sleep(0.002); os.write(1, b\"x\")' |
         workload join {client} run cat >/dev/null"
    ));
    recorder.stop();
    let mut wakers = dir.wait_seconds("state,waker", "--comm cat");
    wakers.retain(|label, _| label.starts_with("io|") && label != "io|-");
    assert_eq!(Vec::from_iter(wakers.keys()), [&format!("io|{}/server", cgroup.path)]);
}

fn idle_threads_are_set_apart() {
    let dir = TestDir::new();
    dir.compile_waits();
    dir.run(
        "nsrecord --waits --call-graph dwarf -- sh -c './waits idle 7 40 & ./waits receive 8 3000'",
    );
    let report = dir.report("--waits -s state,sym");
    let rows = array(&report["events"][0]["rows"]);
    assert_eq!(row_label(&rows[0], "state,sym"), "io|await_reply", "{report}");
    let pool = rows.iter().find(|row| row["sym"] == "await_work").unwrap();
    let seconds = pool["seconds"].as_f64().unwrap();
    assert!((200.0..400.0).contains(&seconds), "40 threads waited for 7.5 s: {pool}");
    let flame_graph = dir.run("nsrecord export --waits --format flamegraph -o -").stdout;
    assert!(flame_graph.contains("await_reply") && !flame_graph.contains("await_work"));
}

fn waits_change_no_other_report() {
    let dir = TestDir::new();
    dir.record_markers("--waits -- workload name marked emit 7 sleep 1000");
    assert_eq!(array(&dir.report("")["events"]).len(), 1);
    assert_eq!(dir.rows("comm", ""), counts([("marked", 7)]));
    assert!(dir.wait_seconds("state", "")["sleep"] > 0.4);
}
