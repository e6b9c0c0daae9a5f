//! Each way to say what is sampled selects exactly that.

use crate::common::*;
use crate::live::*;
use nsrecord::{Key, Missing, RecordOptions, Recording};
use std::os::unix::fs::MetadataExt;

live_tests! {
    a_command_with_its_children_and_its_status: [Root],
    a_process_with_its_threads_and_children: [Root],
    a_cgroup_with_its_descendants: [Root],
    some_cpus: [Root],
    a_period_weighs_each_sample: [Root],
    idle_samples_are_left_out_unless_asked_for: [Root],
    a_recording_goes_through_a_pipe: [Root],
    the_library_records_and_reads: [Root],
    a_cgroup_that_is_made_anew_leaves_a_gap: [Root],
    an_exec_that_the_kernel_reports_as_an_exit_is_none: [Root, Program("setpriv")],
}

fn a_command_with_its_children_and_its_status() {
    let dir = TestDir::new();
    let _bystander =
        dir.start_workload("name bystander spawn (repeat 10000 (emit 1 sleep 1)) pause");
    dir.write(
        "command",
        "workload name a emit 3
         workload name b emit 4 sleep 50
         exit 7",
    );
    let output = dir.try_run(&format!("nsrecord -e {MARKER_TRACEPOINT} -- sh command"));

    assert_eq!(output.status, 7);
    assert_eq!(dir.rows("comm", ""), counts([("a", 3), ("b", 4)]));
    assert!(!dir.run("nsrecord dump").stdout.contains("bystander"));
}

fn a_process_with_its_threads_and_children() {
    let dir = TestDir::new();
    let target = dir.start_workload(
        "spawn (name child sleep 1500 emit 2)
         thread (name thread pause emit 3)
         fork (name later emit 4)
         name main emit 5",
    );
    let recorder = dir.start_marker_recorder(&format!("-p {}", target.pid()));
    dir.run_workload("name bystander emit 9");
    target.finish();
    recorder.finish();

    let expected = counts([("child", 2), ("thread", 3), ("later", 4), ("main", 5)]);
    assert_eq!(dir.rows("comm", ""), expected);
}

fn a_cgroup_with_its_descendants() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let [target, descendant, sibling] = ["in", "in/deep", "inside"].map(|name| cgroup.child(name));
    let steps =
        format!("emit 1 join {target} emit 2 join {descendant} emit 3 join {sibling} emit 4");
    let path = format!("{}/in", cgroup.path);
    for target_args in [
        format!("-G {}", path.trim_start_matches('/')),
        format!("-a -G {path}/ -G {path}/deep"),
        format!("-G {target}"),
    ] {
        dir.record_markers(&format!("{target_args} -- workload {steps}"));
        let expected = counts([(path.clone(), 2), (format!("{path}/deep"), 3)]);
        assert_eq!(dir.rows("cgroup", ""), expected, "{target_args}");
    }
}

fn some_cpus() {
    let dir = TestDir::new();
    dir.record_markers("-C 1 -- workload cpu 0 name moved emit 5 cpu 1 emit 6");
    assert_eq!(dir.rows("cpu,comm", ""), counts([("1|moved", 6)]));
}

fn a_period_weighs_each_sample() {
    let dir = TestDir::new();
    dir.record_markers("-a -c 100 --call-graph none -- workload cpu 0 emit 2000");
    assert_eq!(
        dir.run("nsrecord report -s dso --format csv").stdout,
        format!(
            "event,dso,samples,period,percent,cores,cpu_seconds\n\
             {MARKER_TRACEPOINT},workload,20,2000,100.0,,\n"
        )
    );
}

fn idle_samples_are_left_out_unless_asked_for() {
    let dir = TestDir::new();
    dir.run("nsrecord -a -F 999 --duration 0.3s");
    assert!(!dir.rows("comm", "").contains_key("swapper"));
    wait_until("a CPU has been idle", || {
        dir.run("nsrecord -a -F 999 --idle --duration 0.3s");
        dir.rows("comm,pid", "").contains_key("swapper|0")
    });
}

/// The workload prints a line, which must not get into the recording.
fn a_recording_goes_through_a_pipe() {
    let output = TestDir::new().run(&format!(
        "nsrecord -e {MARKER_TRACEPOINT} -o - -- workload emit_logged 8 |
             nsrecord report -i - -s comm --format json"
    ));
    assert_eq!(event_rows(&output.json()["events"][0], "comm"), counts([("workload", 8)]));
}

fn the_library_records_and_reads() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = RecordOptions::new()
        .event(MARKER_TRACEPOINT)
        .cgroup(&cgroup.path)
        .start(dir.path("out.bin"))
        .unwrap();
    dir.run_workload(&format!("join {} emit 12", cgroup.dir));
    let summary = recorder.stop().unwrap();
    assert_eq!(summary.samples, 12);
    assert_eq!(summary.lost, 0);

    let mut count = 0;
    let missing = Recording::open(dir.path("out.bin")).unwrap().for_each_sample(|sample| {
        assert_eq!(sample.event(), MARKER_TRACEPOINT);
        assert_eq!(sample.get(Key::Cgroup), Some(cgroup.path.clone()));
        assert_eq!(sample.period(), 1);
        count += 1;
    });
    assert_eq!(missing.unwrap(), Missing::default());
    assert_eq!(count, 12);
}

fn a_cgroup_that_is_made_anew_leaves_a_gap() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let unit = cgroup.child("unit");
    dir.write("command", format!("rmdir {unit}\n mkdir {unit}\n sleep 0.1"));
    let summary = dir.record_markers(&format!("-G {unit} -- sh command")).stderr;

    assert_contains(&summary, &["warning: Gaps of"]);
    assert_contains(&dir.run("nsrecord report").stdout, &["# Gap of", "made anew"]);
}

/// The kernel treats a program that its user may run but not read as it treats a setuid one.
fn an_exec_that_the_kernel_reports_as_an_exit_is_none() {
    let dir = TestDir::new();
    dir.run("chmod 755 .; install -m 711 $(which workload) guarded");
    let guarded = "setpriv --reuid=65534 env ./guarded";

    dir.record_markers(&format!("-a -- {guarded} sleep 2500 name renamed emit 5"));
    let netns = std::fs::metadata("/proc/self/ns/net").unwrap().ino();
    assert_eq!(dir.rows("comm,dso,netns", ""), counts([(format!("renamed|guarded|{netns}"), 5)]));

    // Events that follow a command are detached by such an exec, and the summary says so.
    let summary = dir.record_markers(&format!("-- {guarded} sleep 100 name renamed emit 5")).stderr;
    assert_contains(&summary, &["setuid"]);
}
