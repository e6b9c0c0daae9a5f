//! A name is given only to the code that ran at that instant, however that code came and went.
//!
//! `CodeLab` fails on any wrong name. Each test adds which samples must have the right one.

use crate::common::*;
use crate::live::*;

live_tests! {
    a_reloaded_library_has_the_names_of_each_version: [Root],
    a_library_that_runs_right_after_it_was_written_has_its_names: [Root],
    a_library_that_is_reloaded_faster_than_it_is_read_lends_no_name: [Root],
    a_library_that_is_replaced_during_a_stall_lends_no_name: [Root],
    a_library_that_is_overwritten_while_it_is_mapped_lends_no_name: [Root],
    code_that_is_moved_to_where_a_library_was_does_not_take_its_name: [Root],
    code_that_is_mapped_where_a_library_was_leaves_it_its_names: [Root],
    a_perf_map_names_only_the_program_that_wrote_it: [Root],
    code_that_is_replaced_just_before_an_exec_does_not_keep_the_old_name: [Root],
    a_perf_map_that_is_written_anew_names_only_later_samples: [Root],
    a_perf_map_that_is_read_after_a_stall_names_only_what_it_proves: [Root],
    containers_that_share_a_perf_map_get_only_their_own_lines: [Root],
    samples_inside_execve_have_no_frame_of_the_new_program: [Root],
    a_reaped_task_never_gets_the_name_of_another: [Root],
    an_orphan_of_the_recorded_command_has_its_names: [Root],
    a_file_on_overlayfs_is_named_although_three_devices_disagree: [Root],
}

/// The result of one step `call`, if it has its name.
const NAMED: Naming = Naming { right: 3, unknown: 0 };
const UNKNOWN: Naming = Naming { right: 0, unknown: 3 };
const WAYS_TO_REPLACE: [&str; 3] = ["overwrite", "recreate", "rename"];
/// Steps that outlast the recorder's next reading of symbols.
const UNTIL_READ: &str = "sleep 2200";

fn a_reloaded_library_has_the_names_of_each_version() {
    let lab = CodeLab::new();
    let mut steps = String::new();
    for (replace, id) in ["recreate"].into_iter().chain(WAYS_TO_REPLACE).zip(LIBRARY_IDS) {
        steps += &format!("{replace} lib{id} x sleep 50 load 0 x call 0 {UNTIL_READ} unload 0 ");
    }
    assert!(lab.record(&steps).into_values().eq([NAMED; 4]));
}

fn a_library_that_runs_right_after_it_was_written_has_its_names() {
    assert_eq!(CodeLab::new().record("recreate lib1 x load 0 x call 0 sleep 500")[&1], NAMED);
}

fn a_library_that_is_reloaded_faster_than_it_is_read_lends_no_name() {
    let lab = CodeLab::new();
    for replace in WAYS_TO_REPLACE {
        let round = |id| format!("{replace} lib{id} x load 0 x call 0 sleep 5 call 0 unload 0 ");
        let rounds = [round(1), round(2)].concat().repeat(100);
        let namings =
            lab.record(&format!("{rounds} {replace} lib3 x sleep 50 load 0 x call 0 sleep 200"));
        assert_eq!(namings[&3], NAMED, "{replace}");
    }
}

fn a_library_that_is_replaced_during_a_stall_lends_no_name() {
    let lab = CodeLab::new();
    for replace in WAYS_TO_REPLACE {
        let namings = lab.record(&format!(
            "stop recreate lib1 x sleep 50 load 0 x call 0 unload 0 sleep 50
             {replace} lib2 x sleep 50 load 0 x call 0 continue sleep 500"
        ));
        assert_eq!([namings[&1], namings[&2]], [UNKNOWN, NAMED], "{replace}");
    }
}

fn a_library_that_is_overwritten_while_it_is_mapped_lends_no_name() {
    let namings = CodeLab::new().record(&format!(
        "recreate lib1 x sleep 50 load 0 x call 0 {UNTIL_READ} patch lib2 x sleep 50 call 0"
    ));
    assert_eq!([namings[&1], namings[&2]], [NAMED, UNKNOWN]);
}

fn code_that_is_moved_to_where_a_library_was_does_not_take_its_name() {
    let namings = CodeLab::new().record(&format!(
        "allocate 1 hide 1 100 load 0 lib1 load 2 lib2 sleep 200 unload 0 move 1 0 call 0 call 2
         {UNTIL_READ}"
    ));
    assert_eq!([namings[&100], namings[&2]], [UNKNOWN, NAMED]);
}

fn code_that_is_mapped_where_a_library_was_leaves_it_its_names() {
    let namings = CodeLab::new().record(&format!(
        "allocate 1 load 0 lib1 sleep 200 call 0 unload 0 allocate 0 hide 0 100 call 0 {UNTIL_READ}"
    ));
    assert_eq!([namings[&1], namings[&100]], [NAMED, UNKNOWN]);
}

fn a_perf_map_names_only_the_program_that_wrote_it() {
    let namings = CodeLab::new().record(&format!(
        "allocate 0 compile 0 100 call 0 {UNTIL_READ}
         exec program9 allocate 0 allocate 1 sleep 200 hide 0 101 call 0 compile 1 102 call 1"
    ));
    assert_eq!([namings[&100], namings[&101], namings[&102]], [NAMED, UNKNOWN, NAMED]);
}

fn code_that_is_replaced_just_before_an_exec_does_not_keep_the_old_name() {
    let namings = CodeLab::new().record(&format!(
        "allocate 0 allocate 1 compile 0 100 compile 1 101 call 0 call 1 {UNTIL_READ}
         compile 0 102 call 0 exec program9 self"
    ));
    assert_eq!([namings[&101], namings[&102]], [NAMED, UNKNOWN]);
}

fn a_perf_map_that_is_written_anew_names_only_later_samples() {
    let namings = CodeLab::new().record(
        "allocate 0 compile 0 100 allocate 1 sleep 200 call 0 hide 0 101 dump
         sleep 1500 call 0 sleep 1500 call 0",
    );
    assert_eq!(namings[&100].right + namings[&100].unknown, 3);
    assert!(namings[&101].right >= 3, "{namings:?}");
}

fn a_perf_map_that_is_read_after_a_stall_names_only_what_it_proves() {
    let namings = CodeLab::new().record(
        "allocate 0 allocate 1 sleep 200 stop compile 0 100 compile 1 101 call 0 call 1
         sleep 3000 compile 0 102 sleep 3000 continue sleep 300",
    );
    assert_eq!([namings[&100], namings[&101]], [UNKNOWN, NAMED]);
}

/// Both are pid 1, and have one `/tmp`, as in a pod with a shared volume.
fn containers_that_share_a_perf_map_get_only_their_own_lines() {
    let lab = CodeLab::new();
    let recorder = lab.start_recorder();
    let mut silent =
        lab.start(&recorder, "unshare -pf", "allocate 0 hide 0 100 pause call 0 sleep 200");
    silent.wait_for_pause();
    let mut writing = lab.start(
        &recorder,
        "unshare -pf",
        "allocate 0 allocate 4 sleep 200 compile 0 101 compile 4 102 call 0 call 4 pause",
    );
    writing.wait_for_pause();
    silent.finish();
    writing.finish();
    recorder.stop();
    let namings = lab.namings();
    assert_eq!([namings[&100], namings[&102]], [UNKNOWN, NAMED]);
}

/// Two static programs exec each other. One has a large function where the other calls `execve`.
fn samples_inside_execve_have_no_frame_of_the_new_program() {
    let dir = TestDir::new();
    dir.write("padding.c", r#"void never_called(void) { asm volatile(".skip 600000"); }"#);
    dir.compile_workload("a", "own_a", "-static");
    dir.compile_workload("b", "own_b", "-static padding.c");
    let execs = "run ./a run ./b ".repeat(500);
    for call_graph in ["fp", "dwarf"] {
        dir.run(&format!("nsrecord -F 19999 --call-graph {call_graph} -- ./a {execs} burn 1"));
        let stacks = dir.stacks("");
        let has = |name: &'static str| {
            move |stack: &Vec<String>| stack.iter().any(|frame| frame.starts_with(name))
        };
        assert_eq!(samples_where(&stacks, has("never_called")), 0, "{stacks:?}");
        assert!(samples_where(&stacks, has("load_elf_binary")) > 10, "{stacks:?}");
        // Before that point, the old program's frames are kept.
        let user_frames = dir.run("nsrecord report --children -s dso,sym --format csv").stdout;
        assert!(user_frames.lines().any(|row| row.contains("execve") && !row.contains("kernel")));
    }
}

fn a_reaped_task_never_gets_the_name_of_another() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = dir.start_recorder(&format!("-G {} -F 9999", cgroup.path));
    let workloads = ["a", "b", "a", "b"].map(|name| {
        let mut workload = dir.start_workload(&format!(
            "name {name} join {} pause repeat 4000 (thread () fork ())",
            cgroup.child(name)
        ));
        workload.resume();
        workload
    });
    for workload in workloads {
        workload.finish();
    }
    recorder.stop();

    let rows = cgroup.select(dir.rows("cgroup,comm", ""));
    let is_right = |row: &String| ["/a|a", "/b|b"].contains(&&**row);
    assert!(rows.keys().all(|row| is_right(row) || row.ends_with("|-")), "{rows:?}");
    assert!(share(&rows, is_right) > 0.8, "{rows:?}");
}

fn an_orphan_of_the_recorded_command_has_its_names() {
    let dir = TestDir::new();
    dir.compile_workload("x", "own_x", "-static");
    dir.write(
        "script",
        "setsid -f sh -c 'sleep 0.05; ./x burn 100; rm x'; while [ -e x ]; do sleep 0.05; done",
    );
    dir.run("nsrecord -F 999 -- sh script");
    assert_named(&dir, &["x"], 0.9);
}

/// Linux 6.8 to 6.17 report one device in MMAP2, another in `maps` and a third in `statx`. Layers
/// on two filesystems make `statx` differ on any kernel, and a preloaded library changes `maps`.
fn a_file_on_overlayfs_is_named_although_three_devices_disagree() {
    let dir = TestDir::new();
    dir.compile_workload("lower/x", "own_x", "-static");
    dir.write(
        "container",
        "cc -shared -fPIC -o other_device.so $PROJECT/tests/workloads/other_device.c
         mkdir top overlay
         mount -t tmpfs none top
         mkdir top/upper top/work
         layers=lowerdir=lower,upperdir=top/upper,workdir=top/work
         mount -t overlay -o $layers,xino=off none overlay
         LD_PRELOAD=$PWD/other_device.so nsrecord -F 999 -- overlay/x burn 300",
    );
    dir.run("unshare -m bash -e container");
    assert_named(&dir, &["x"], 0.9);
}
