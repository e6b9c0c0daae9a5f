//! Names of JIT code from a jitdump or from a parent's perf map, and rows for code without any.
//!
//! `CodeLab` fails on any wrong name. Each test adds which samples must have the right one.

use crate::common::*;
use crate::live::*;

live_tests! {
    a_jitdump_names_each_function_that_an_address_has_held: [Root],
    a_jitdump_from_another_time_namespace_keeps_its_times: [Root],
    a_jitdump_that_is_written_late_lends_no_name: [Root],
    node_is_named_by_its_jitdump: [Root, Program("node")],
    a_child_has_the_names_of_the_code_that_it_inherits: [Root],
    a_child_that_replaces_inherited_code_does_not_keep_its_name: [Root],
    a_childs_own_line_does_not_name_the_code_that_it_has_just_replaced: [Root],
    a_child_that_is_older_than_the_recording_has_inherited_names: [Root],
    a_child_has_the_names_of_its_parents_jitdump: [Root],
    jit_code_without_names_is_one_row_for_each_process: [Root],
}

/// The result of one step `call`, if it has its name.
const NAMED: Naming = Naming { right: 3, unknown: 0 };
const UNKNOWN: Naming = Naming { right: 0, unknown: 3 };
/// Steps that outlast the recorder's next reading of symbols.
const UNTIL_READ: &str = "sleep 2200";

fn a_jitdump_names_each_function_that_an_address_has_held() {
    let round = |id: u64| format!("hide 0 {id} log 0 flush call 0 sleep {} ", id % 4 * 50);
    let rounds: String = (100..120).map(round).collect();
    let namings = CodeLab::new().record(&format!("allocate 0 jitdump sleep 100 {rounds}"));
    assert!(namings.values().eq(&[NAMED; 20]), "{namings:?}");
}

fn a_jitdump_from_another_time_namespace_keeps_its_times() {
    let lab = CodeLab::new();
    let recorder = lab.start_recorder();
    let steps = "allocate 0 jitdump sleep 100 hide 0 100 log 0 flush call 0 sleep 1200
                 hide 0 101 log 0 flush call 0 sleep 1200";
    lab.start(&recorder, "unshare --time --monotonic 1 --fork", steps).finish();
    recorder.stop();
    assert!(lab.namings().into_values().eq([NAMED; 2]));
}

/// The record of the second function stays in a buffer, of which only a part has been written.
fn a_jitdump_that_is_written_late_lends_no_name() {
    let namings = CodeLab::new().record(&format!(
        "allocate 0 allocate 1 jitdump sleep 100 hide 1 102 log 1 call 1 hide 0 100 log 0 flush
         hide 0 101 log 0 spill call 0 {UNTIL_READ} flush"
    ));
    assert_eq!([namings[&101], namings[&102]], [NAMED, NAMED]);
}

fn node_is_named_by_its_jitdump() {
    let dir = TestDir::new();
    dir.run("nsrecord -F 999 -- node --perf-prof $PROJECT/tests/workloads/spin.js 1500");
    let rows = dir.rows("dso,sym", "");
    let in_jit_code = samples_where(&rows, |row| row.starts_with("[jit]|"));
    assert!(samples_where(&rows, |row| row.contains("churn")) > in_jit_code / 2, "{rows:?}");
    assert!(samples_where(&rows, |row| row == "[jit]|-") <= in_jit_code / 20, "{rows:?}");
}

fn a_child_has_the_names_of_the_code_that_it_inherits() {
    let namings = CodeLab::new().record(
        "allocate 0 allocate 1 allocate 2 compile 0 100 compile 1 101
         fork call 0 sleep 100 compile 2 102 fork call 1 call 2 sleep 100 exit exit
         compile 0 103 compile 1 104",
    );
    assert!(namings.values().eq(&[NAMED; 3]), "{namings:?}");
}

fn a_child_that_replaces_inherited_code_does_not_keep_its_name() {
    let namings = CodeLab::new().record(&format!(
        "allocate 0 allocate 1 allocate 2 allocate 3
         compile 0 100 compile 1 101 compile 2 102 hide 3 103 sleep 100
         fork call 0 sleep 100 compile 0 110 call 0 exit
         fork call 1 {UNTIL_READ} compile 1 111 call 1 exit
         fork allocate 2 hide 2 112 call 2 sleep 100 exit
         fork call 3 sleep 100 exit compile 3 113"
    ));
    assert_eq!([namings[&112], namings[&103]], [UNKNOWN, UNKNOWN]);
}

fn a_childs_own_line_does_not_name_the_code_that_it_has_just_replaced() {
    let child = "allocate 0 compile 0 101 sleep 100 fork call 0 compile 0 102 sleep 100 exit";
    // After an exec, the parent's map also has the earlier program's lines, and names nothing.
    for before in ["", "allocate 0 compile 0 100 sleep 100 exec program8 sleep 100"] {
        assert_eq!(CodeLab::new().record(&format!("{before} {child}"))[&101], UNKNOWN);
    }
}

fn a_child_that_is_older_than_the_recording_has_inherited_names() {
    let lab = CodeLab::new();
    let earlier_recorder = lab.start_recorder();
    let steps = "allocate 0 compile 0 100 fork pause call 0 sleep 200 exit";
    let mut workload = lab.start(&earlier_recorder, "", steps);
    workload.wait_for_pause();
    earlier_recorder.stop();
    let recorder = lab.start_recorder();
    workload.finish();
    recorder.stop();
    assert_eq!(lab.namings()[&100], NAMED);
}

fn a_child_has_the_names_of_its_parents_jitdump() {
    let namings = CodeLab::new().record(
        "allocate 0 jitdump hide 0 100 log 0 flush sleep 100 fork call 0 sleep 100 exit
         hide 0 101 log 0 flush call 0",
    );
    assert!(namings.values().eq(&[NAMED; 2]), "{namings:?}");
}

fn jit_code_without_names_is_one_row_for_each_process() {
    let lab = CodeLab::new();
    let calls = "call 0 call 1";
    lab.record(&format!("allocate 0 allocate 1 hide 0 100 hide 1 101 {calls} fork {calls} exit"));
    let rows = lab.dir.rows("pid,address", "");
    let is_of_its_process = |row: &String| {
        let (pid, address) = row.split_once('|').unwrap();
        address == format!("[jit] pid {pid}")
    };
    assert!(rows.values().eq(&[6, 6]) && rows.keys().all(is_of_its_process), "{rows:?}");
}
