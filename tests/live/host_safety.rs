//! The host is never worse off for the recorder, and no process can cost another its names.

use crate::common::*;
use crate::live::*;
use nix::sys::signal::Signal;

live_tests! {
    an_unloaded_file_is_let_go_while_its_process_lives: [Root],
    a_mount_in_another_namespace_is_not_kept_busy: [Root],
    a_recorder_in_its_own_namespace_keeps_no_mount_of_the_host_busy: [Root],
    nothing_is_pinned_for_tasks_outside_the_target: [Root],
    a_process_that_maps_thousands_of_files_costs_others_no_name: [Root],
    a_hung_filesystem_does_not_keep_the_store_locked_after_sigkill: [Root],
    a_blocked_log_does_not_stop_the_recording: [Root],
}

fn holds(recorder: &Process, name: &str) -> bool {
    recorder.open_files().iter().any(|file| file.contains(name))
}

fn an_unloaded_file_is_let_go_while_its_process_lives() {
    let lab = CodeLab::new();
    let recorder = lab.start_recorder();
    let steps = "recreate lib1 plugin sleep 50 load 0 plugin load 1 lib2 call 0 pause
                 unload 0 recreate lib3 plugin pause call 1";
    let mut workload = lab.start(&recorder, "", steps);
    workload.wait_for_pause();
    wait_until("the file is pinned", || holds(&recorder, "plugin"));
    workload.resume();
    workload.wait_for_pause();
    wait_until("the file is let go", || !holds(&recorder, "plugin"));
    assert!(holds(&recorder, "lib2"));
    workload.finish();
    recorder.stop();
    assert!(lab.namings().into_values().eq([Naming { right: 3, unknown: 0 }; 2]));
}

/// A script that runs a program from a new mount, three times, and unmounts that at once.
const RUN_FROM_MOUNTS: &str = "
    for round in 1 2 3; do
        mount -t tmpfs none volume
        cp x volume
        sleep 0.05
        workload join $1 run volume/x burn 200
        umount volume
    done";

fn dir_with_volume() -> TestDir {
    let dir = TestDir::new();
    dir.compile_workload("x", "own_x", "-static");
    dir.write("run-from-mounts", RUN_FROM_MOUNTS);
    dir.run("mkdir volume");
    dir
}

fn a_mount_in_another_namespace_is_not_kept_busy() {
    let dir = dir_with_volume();
    let cgroup = Cgroup::new();
    let recorder = dir.start_recorder(&format!("-G {} -F 999", cgroup.path));
    dir.run(&format!("unshare -m sh -e run-from-mounts {}", cgroup.dir));
    recorder.stop();
    assert_named(&dir, &["x"], 0.9);
}

/// The service and the DaemonSet run so. Here, a namespace of the test's stands for the host's.
fn a_recorder_in_its_own_namespace_keeps_no_mount_of_the_host_busy() {
    let dir = dir_with_volume();
    let cgroup = Cgroup::new();
    let recorder =
        dir.start_recorder_command(&format!("unshare -m nsrecord -G {} -F 999", cgroup.path));
    dir.run(&format!("unshare -m sh -e run-from-mounts {}", cgroup.dir));
    recorder.stop();
    assert_named(&dir, &["x"], 0.9);
}

fn nothing_is_pinned_for_tasks_outside_the_target() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    dir.run("for name in older newer inside; do cp $(which workload) $name; done");
    let _older = dir.spawn_until_pause("./older pause");
    let recorder = dir.start_recorder(&format!("-G {}", cgroup.path));
    let _newer = dir.spawn_until_pause("./newer pause");
    let _inside = dir.start_workload(&format!("join {} run ./inside pause", cgroup.dir));
    wait_until("the target's binary is pinned", || holds(&recorder, "/inside"));
    assert!(
        !holds(&recorder, "/older") && !holds(&recorder, "/newer"),
        "{:?}",
        recorder.open_files()
    );
    recorder.stop();
}

fn a_process_that_maps_thousands_of_files_costs_others_no_name() {
    const FILE_COUNT: u32 = 2000;
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    dir.compile_workload("x", "own_x", "-static");
    let mut maps = String::new();
    for index in 0..FILE_COUNT {
        dir.write(&format!("files/{index}"), "code");
        maps += &format!("map files/{index} ");
    }
    let recorder = dir.start_recorder_command(&format!(
        "prlimit --nofile=600:600 nsrecord -G {} -F 999",
        cgroup.path
    ));
    let _greedy =
        dir.start_workload(&format!("join {} {maps} sleep 500 pause", cgroup.child("greedy")));
    wait_until("its share is pinned", || holds(&recorder, "/files/"));
    dir.run_workload(&format!("join {} run ./x burn 200", cgroup.child("modest")));
    dir.run("rm x");
    recorder.stop();
    assert_named(&dir, &["x"], 0.9);
}

fn a_hung_filesystem_does_not_keep_the_store_locked_after_sigkill() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    dir.run("mkdir mount; cc -o hung_fuse $PROJECT/tests/workloads/hung_fuse.c");
    let recorder = dir.start_recorder(&format!("-G {} --dir store", cgroup.path));
    let mut filesystem =
        dir.spawn(&format!("unshare -m ./hung_fuse mount $(which workload) {}", recorder.pid()));
    filesystem.wait_for_line("mounted");
    let _workload = dir.start_workload(&format!(
        "join {} run /proc/{}/cwd/mount/x burn 300 pause",
        cgroup.dir,
        filesystem.pid()
    ));
    filesystem.wait_for_line("hanging");
    recorder.signal(Signal::SIGKILL);

    let second = dir.try_run(&format!(
        "timeout 20 nsrecord -e {MARKER_TRACEPOINT} --dir store -- workload name next emit 7"
    ));
    // The first recorder can be waited for only once the filesystem has gone.
    drop(filesystem);
    second.assert_success();
    assert_eq!(dir.rows("comm", "-i store --comm next --event syscalls:*"), counts([("next", 7)]));
}

fn a_blocked_log_does_not_stop_the_recording() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    // The pipe is full from the start, and nobody reads it.
    dir.write(
        "record",
        format!(
            "mkfifo log
             exec 3<>log
             dd if=/dev/zero of=log oflag=nonblock 2>/dev/null || true
             exec nsrecord -q -v -e {MARKER_TRACEPOINT} -G {} --dir store 2>&3",
            cgroup.path
        ),
    );
    let _recorder = dir.start_recorder_command("sh -e record");
    wait_until("the store has a file", || dir.try_run("ls store/*").status == 0);
    // A store that is removed is worth a warning.
    dir.run("rm -r store");
    wait_until("the store is there again", || {
        dir.run_workload(&format!("join {} name during emit 1", cgroup.dir));
        dir.try_run("nsrecord info -i store").status == 0
    });
    dir.run_workload(&format!("join {} name after emit 7", cgroup.dir));
    wait_until("later samples are written", || {
        dir.rows("comm", "-i store").get("after") == Some(&7)
    });
}
