//! A failure to start names its cause and remedy, and leaves the output alone.

use crate::support::*;

crate::tests![Kernel;
    refusals_name_cause_and_remedy_and_keep_the_old_file: "setpriv",
    a_missing_hardware_counter_is_no_permission_error,
    low_limits_give_smaller_rings_and_a_raised_soft_limit: "setpriv",
    the_output_is_private_and_the_old_one_is_kept,
    tracepoints_work_without_a_mounted_tracefs,
    inside_namespaces_it_resolves_by_id_or_says_what_it_cannot_see,
    thousands_of_processes_and_a_huge_binary_fit_under_a_memory_cap,
    a_terminal_gets_a_status_line: "script",
];

fn refusals_name_cause_and_remedy_and_keep_the_old_file() {
    let scene = Scene::new();
    scene.sh("chmod 777 .; cp $(which nsrecord) .; echo precious >out.bin; chmod 666 out.bin").ok();
    let cases: [(&str, i32, &[&str]); 14] = [
        ("ln -s out.bin link; nsrecord -a -o link", 1, &["symbolic link"]),
        ("mkfifo fifo; nsrecord -a -o fifo", 1, &["nothing has opened the FIFO"]),
        (
            "setpriv --reuid=65534 --regid=65534 --clear-groups ./nsrecord -a",
            1,
            &["perf_event_paranoid", "CAP_PERFMON", "sudo"],
        ),
        (
            "ulimit -l 64; setpriv --bounding-set -ipc_lock nsrecord -a -m 512M",
            1,
            &["RLIMIT_MEMLOCK, 64.0 KiB", "CAP_IPC_LOCK"],
        ),
        ("ulimit -n 60; nsrecord -a -e 'syscalls:*'", 1, &["RLIMIT_NOFILE, 60", "ulimit -n"]),
        ("nsrecord -a -e sched:sched_swich", 2, &["unknown event", "sched:sched_switch"]),
        ("nsrecord -a -F 99999999", 1, &["perf_event_max_sample_rate"]),
        ("nsrecord -a -o missing/out.bin", 1, &["cannot write to missing/out.bin", "folder"]),
        ("nsrecord -a -o .", 1, &["directory"]),
        ("nsrecord -G no/such/cgroup", 1, &["/no/such/cgroup", "hierarchy"]),
        ("nsrecord -p 4194999", 1, &["no process 4194999"]),
        ("nsrecord -C 4000", 2, &["CPU 4000 is not online"]),
        ("nsrecord -- no-such-program", 1, &["no-such-program", "PATH"]),
        ("nsrecord -F 99", 2, &["-a for the whole host"]),
    ];
    for (command, status, words) in cases {
        scene.sh(command).fails(status, words);
        assert_eq!(scene.sh("cat out.bin*").out, "precious\n", "{command}");
    }
}

fn a_missing_hardware_counter_is_no_permission_error() {
    let outcome = Scene::new().sh("nsrecord -a -e cycles --duration 0.1s");
    if std::fs::read_dir("/sys/bus/event_source/devices").unwrap().flatten().any(|pmu| {
        ["cpu", "armv"].iter().any(|name| pmu.file_name().to_string_lossy().starts_with(name))
    }) {
        assert_has(&outcome.ok().err, &["recorded"]);
    } else {
        assert!(!outcome.err.contains("allowed"));
        outcome.fails(1, &["no hardware counter", "cpu-clock"]);
    }
}

fn low_limits_give_smaller_rings_and_a_raised_soft_limit() {
    let scene = Scene::new();
    let outcome = scene.sh(&format!("ulimit -l 64; ulimit -Sn 16; setpriv --bounding-set -ipc_lock nsrecord -a -e {RARE} -- bash -c 'ulimit -Sn; workload storm 50'")).ok();
    assert_has(&outcome.err, &["locked memory"]);
    assert_eq!((outcome.out.trim(), scene.rows("comm", "")), ("16", counts([("workload", 50)])));
}

fn the_output_is_private_and_the_old_one_is_kept() {
    let outcome = Scene::new().sh("umask 0; echo precious >out.bin; nsrecord -a --namespaces --all-cgroups -g --duration 0.1s; stat -c %a out.bin; cat out.bin.old; nsrecord info --verify >&2");
    assert_eq!(outcome.ok().out, "600\nprecious\n");
}

fn tracepoints_work_without_a_mounted_tracefs() {
    let scene = Scene::new();
    scene.write("script", "mount -t tmpfs none /sys/kernel/tracing; cat /proc/self/mountinfo >before
        nsrecord -e 'syscalls:sys_*_sched_rr_get_interval' -- sh -c 'workload storm 4; cat /proc/$PPID/mountinfo >during'; cmp before during");
    scene.sh("unshare -m bash -e script").ok();
    let report = scene.sh("nsrecord report --format json").json();
    assert_eq!(
        tally(report["events"].as_array().unwrap(), "event"),
        counts([(RARE.into(), 4), (RARE.replace("enter", "exit"), 4)])
    );
}

fn inside_namespaces_it_resolves_by_id_or_says_what_it_cannot_see() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let (agent, work) = (top.child("agent"), top.child("work"));
    let record_in = |namespaces: &str| {
        let older = scene.work_until_pause(&format!("join {work} name older pause fire 6"));
        let mut recorder = scene.spawn(&format!(
            "workload join {agent} run unshare {namespaces} nsrecord -a -e {RARE} -- workload pause"
        ));
        recorder.await_line("paused");
        let fired = older.wait().json_lines();
        (recorder.wait().ok().err, fired[0]["from"].as_i64().unwrap())
    };
    let (_, fired_at) =
        record_in("--cgroup --mount --uts --time --monotonic 86400 --boottime 86400 --fork");
    assert_eq!(top.own(scene.rows("cgroup,comm", "")), counts([("/work|older", 6)]));
    let first = scene
        .sh("nsrecord dump --format jsonl")
        .json_lines()
        .into_iter()
        .find(|record| record["type"] == "sample")
        .unwrap();
    assert!(
        (first["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_nanosecond()
            as i64
            - fired_at)
            .abs()
            < 1_000_000_000
    );

    assert_has(&record_in("--pid --fork --mount-proc").0, &["inside a pid namespace"]);
    assert_eq!(top.own(scene.rows("cgroup,comm,pid", "")), counts([("/work|-|-", 6)]));
    assert_has(&scene.sh("nsrecord report").out, &["inside a pid namespace"]);
}

fn thousands_of_processes_and_a_huge_binary_fit_under_a_memory_cap() {
    let scene = Scene::new();
    scene.sh("cp $(which workload) huge; truncate -s 1G huge").ok();
    let _crowd = scene.work_until_pause("repeat 2000 (spawn (sleep 100000)) pause");
    let mut huge = scene.spawn("./huge map huge pause fire 3");
    huge.await_line("paused");
    let recorder =
        scene.start_recorder(&format!("prlimit --data={} nsrecord -a -e {RARE}", 96 << 20));
    huge.wait().ok();
    recorder.stop();
    assert_eq!(scene.rows("comm,dso", ""), counts([("huge|huge", 3)]));
}

fn a_terminal_gets_a_status_line() {
    let scene = Scene::new();
    assert_has(
        &scene.sh("TERM=xterm script -qec 'nsrecord -a --duration 1.2s' /dev/null").ok().out,
        &["\rRecording for 1 s", "Ctrl-C stops", "recorded 1."],
    );
    assert_has(&scene.sh("script -qec 'nsrecord -a -o -' /dev/null").out, &["garble the terminal"]);
}
