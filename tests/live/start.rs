//! Starting the recorder. A refusal names its cause and its remedy, and leaves the output alone.

use crate::common::*;
use crate::live::*;

live_tests! {
    a_bad_output_is_refused: [Root],
    missing_privileges_and_low_limits_are_refused: [Root, Program("setpriv")],
    a_bad_event_or_target_is_refused: [Root],
    a_missing_hardware_counter_is_no_permission_error: [Root],
    cycles_are_refused_without_hardware_counters: [Root, NoPmu],
    cycles_are_recorded_with_hardware_counters: [Root, Pmu],
    low_limits_mean_smaller_rings_and_a_raised_soft_limit: [Root, Program("setpriv")],
    the_output_is_private_and_the_old_one_is_kept: [Root],
    tracepoints_work_without_a_mounted_tracefs: [Root],
    inside_cgroup_and_time_namespaces_it_records_the_hosts_paths_and_times: [Root],
    inside_a_pid_namespace_it_says_what_it_cannot_see: [Root],
    thousands_of_processes_and_a_huge_binary_fit_under_a_memory_cap: [Root],
    a_terminal_gets_a_status_line_and_no_recording: [Root, Program("script")],
}

/// Asserts that `script` fails with `status` and `phrases`, and leaves an earlier `out.bin` alone.
#[track_caller]
fn assert_refused(script: &str, status: i32, phrases: &[&str]) {
    let dir = TestDir::new();
    dir.write("out.bin", "earlier\n");
    dir.run("chmod 777 .; chmod 666 out.bin");
    dir.try_run(script).assert_failure(status, phrases);
    assert_eq!(dir.run("cat out.bin*").stdout, "earlier\n", "{script}");
}

fn a_bad_output_is_refused() {
    assert_refused("ln -s out.bin link; nsrecord -a -o link", 1, &["symbolic link"]);
    assert_refused("mkfifo fifo; nsrecord -a -o fifo", 1, &["nothing has opened the FIFO"]);
    assert_refused("nsrecord -a -o .", 1, &["directory"]);
    assert_refused(
        "nsrecord -a -o missing/out.bin",
        1,
        &["cannot write to missing/out.bin", "folder"],
    );
}

fn missing_privileges_and_low_limits_are_refused() {
    assert_refused(
        "cp $(which nsrecord) .
         setpriv --reuid=65534 --regid=65534 --clear-groups ./nsrecord -a",
        1,
        &["perf_event_paranoid", "CAP_PERFMON", "sudo"],
    );
    assert_refused(
        "ulimit -l 64; setpriv --bounding-set -ipc_lock nsrecord -a -m 512M",
        1,
        &["RLIMIT_MEMLOCK, 64.0 KiB", "CAP_IPC_LOCK"],
    );
    assert_refused(
        "ulimit -n 60; nsrecord -a -e 'syscalls:*'",
        1,
        &["RLIMIT_NOFILE, 60", "ulimit -n"],
    );
}

fn a_bad_event_or_target_is_refused() {
    assert_refused("nsrecord -a -e sched:sched_swich", 2, &["unknown event", "sched:sched_switch"]);
    assert_refused("nsrecord -a -F 99999999", 1, &["perf_event_max_sample_rate"]);
    assert_refused("nsrecord -G no/such/cgroup", 1, &["/no/such/cgroup", "hierarchy"]);
    assert_refused("nsrecord -p 4194999", 1, &["no process 4194999"]);
    assert_refused("nsrecord -C 4000", 2, &["CPU 4000 is not online"]);
    assert_refused("nsrecord -- no-such-program", 1, &["no-such-program", "PATH"]);
    assert_refused("nsrecord -F 99", 2, &["-a for the whole host"]);
}

#[track_caller]
fn assert_no_hardware_counter(output: Output) {
    assert!(!output.stderr.contains("allowed"), "{}", output.stderr);
    output.assert_failure(1, &["no hardware counter", "cpu-clock"]);
}

/// A mock sysfs lists a PMU that no kernel has. The kernel refuses its events on every host, with
/// the error that it has for `cycles` on a host without counters.
fn a_missing_hardware_counter_is_no_permission_error() {
    let dir = TestDir::new();
    dir.write("devices/absent/type", "1000000\n");
    dir.write(
        "script",
        "mount --bind devices /sys/bus/event_source/devices
         nsrecord -a -e absent/config=1/ --duration 0.1s",
    );
    assert_no_hardware_counter(dir.try_run("unshare -m bash -e script"));
}

fn cycles_are_refused_without_hardware_counters() {
    assert_no_hardware_counter(TestDir::new().try_run("nsrecord -a -e cycles --duration 0.1s"));
}

fn cycles_are_recorded_with_hardware_counters() {
    let output = TestDir::new().run("nsrecord -a -e cycles --duration 0.1s");
    assert_contains(&output.stderr, &["recorded"]);
}

fn low_limits_mean_smaller_rings_and_a_raised_soft_limit() {
    let dir = TestDir::new();
    dir.write("command", "ulimit -Sn; workload emit 50");
    let output = dir.run(&format!(
        "ulimit -l 64
         ulimit -Sn 16
         setpriv --bounding-set -ipc_lock nsrecord -a -e {MARKER_TRACEPOINT} -- bash command"
    ));

    assert_contains(&output.stderr, &["locked memory"]);
    assert_eq!(output.stdout, "16\n", "the command keeps the limit that the user set");
    assert_eq!(dir.rows("comm", ""), counts([("workload", 50)]));
}

fn the_output_is_private_and_the_old_one_is_kept() {
    let dir = TestDir::new();
    dir.write("out.bin", "earlier");
    let output = dir.run("umask 0; nsrecord -a --namespaces --all-cgroups -g --duration 0.1s");

    assert_eq!(output.stdout, "");
    assert_eq!(dir.run("stat -c %a out.bin").stdout, "600\n");
    assert_eq!(dir.read_text("out.bin.old"), "earlier");
    dir.run("nsrecord info --verify");
}

fn tracepoints_work_without_a_mounted_tracefs() {
    let dir = TestDir::new();
    dir.write("command", "workload emit 4; cat /proc/$PPID/mountinfo >mounts-during");
    dir.write(
        "script",
        "mount -t tmpfs none /sys/kernel/tracing
         cat /proc/self/mountinfo >mounts-before
         nsrecord -e 'syscalls:sys_*_sched_rr_get_interval' -- sh command
         cmp mounts-before mounts-during",
    );
    dir.run("unshare -m bash -e script");

    assert_eq!(
        count_by(array(&dir.report("")["events"]), "event"),
        counts([(MARKER_TRACEPOINT, 4), (MARKER_EXIT_TRACEPOINT, 4)])
    );
}

/// A recording that was made inside new namespaces, of six hits of a process outside them.
struct RecordedInNamespaces {
    /// The process was in its child `work`, and the recorder in its child `recorder`.
    cgroup: Cgroup,
    dir: TestDir,
    summary: String,
    /// The time of the first hit, in nanoseconds of Unix time.
    emitted_at: u64,
}

fn record_in_namespaces(unshare_flags: &str) -> RecordedInNamespaces {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let older = dir
        .start_workload(&format!("join {} name older pause emit_logged 6", cgroup.child("work")));
    let enter = format!("workload join {} run unshare {unshare_flags}", cgroup.child("recorder"));
    let recorder = dir.spawn_until_pause(&format!(
        "{enter} nsrecord -a -e {MARKER_TRACEPOINT} -- workload pause"
    ));
    let emitted_at = number(&older.finish().json_lines()[0]["from"]);
    let summary = recorder.finish().stderr;
    RecordedInNamespaces { cgroup, dir, summary, emitted_at }
}

fn inside_cgroup_and_time_namespaces_it_records_the_hosts_paths_and_times() {
    let flags = "--cgroup --mount --uts --time --monotonic 86400 --boottime 86400 --fork";
    let RecordedInNamespaces { dir, cgroup, emitted_at, .. } = record_in_namespaces(flags);
    assert_eq!(cgroup.select(dir.rows("cgroup,comm", "")), counts([("/work|older", 6)]));
    let sampled_at = unix_nanos(&dir.dump_samples("")[0]["time"]);
    assert!(sampled_at.abs_diff(emitted_at) < 1_000_000_000, "{sampled_at} for {emitted_at}");
}

fn inside_a_pid_namespace_it_says_what_it_cannot_see() {
    let flags = "--pid --fork --mount-proc";
    let RecordedInNamespaces { dir, cgroup, summary, .. } = record_in_namespaces(flags);
    assert_contains(&summary, &["inside a pid namespace"]);
    assert_eq!(cgroup.select(dir.rows("cgroup,comm,pid", "")), counts([("/work|-|-", 6)]));
    assert_contains(&dir.run("nsrecord report").stdout, &["inside a pid namespace"]);
}

fn thousands_of_processes_and_a_huge_binary_fit_under_a_memory_cap() {
    const MAX_DATA_BYTES: u64 = 96 << 20;
    let dir = TestDir::new();
    dir.run("cp $(which workload) huge; truncate -s 1G huge");
    let _sleepers = dir.start_workload("repeat 2000 (spawn (sleep 100000)) pause");
    let huge = dir.spawn_until_pause("./huge map huge pause emit 3");
    let recorder = dir.start_recorder_command(&format!(
        "prlimit --data={MAX_DATA_BYTES} nsrecord -a -e {MARKER_TRACEPOINT}"
    ));
    huge.finish();
    recorder.stop();
    assert_eq!(dir.rows("comm,dso", ""), counts([("huge|huge", 3)]));
}

fn a_terminal_gets_a_status_line_and_no_recording() {
    let dir = TestDir::new();
    let screen = dir.run("TERM=xterm script -qec 'nsrecord -a --duration 1.2s' /dev/null").stdout;
    assert_contains(&screen, &["\rRecording for 1 s", "Ctrl-C stops", "recorded 1."]);
    let screen = dir.try_run("script -qec 'nsrecord -a -o -' /dev/null").stdout;
    assert_contains(&screen, &["garble the terminal"]);
}
