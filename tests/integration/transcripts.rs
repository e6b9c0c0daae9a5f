//! The released interface: the exact output and exit status of the reading commands.
//!
//! Each file in `transcripts/` is a shell session. A line that starts with `$ ` is a command, and
//! the lines after it are its standard output, its standard error behind `2> `, and `[exit N]`
//! unless N is 0. A line that starts with `//` is a comment.
//!
//! To add a command, write its `$ ` line, run the test with `NSRECORD_UPDATE_TRANSCRIPTS=1`, and
//! check the difference. Scripts rely on these lines, so an existing one may only gain a field.

use crate::common::*;
use crate::fixtures::perf_data::every_kind_of_record;
use crate::fixtures::recording::Origin;
use crate::fixtures::{GOLDEN_V1, SECOND, TWO_PM, shop};
use std::fs;

/// A shell function that runs a command on a terminal of 80 by 16, and prints what that shows.
const SCREEN_FUNCTION: &str =
    r#"screen() { NO_COLOR=1 script -qec "stty cols 80 rows 16; $*" /dev/null | tr -d '\r'; }"#;

/// Returns a directory with the inputs that the transcripts use.
fn dir_with_inputs() -> TestDir {
    let dir = shop::dir();
    dir.write("golden.bin", fs::read(GOLDEN_V1).unwrap());
    dir.write("waits.bin", fs::read(format!("{PROJECT_DIR}/tests/golden/v1-waits.bin")).unwrap());
    dir.write("perf.data", every_kind_of_record().file());

    let mut file = shop::recording();
    let mut timeline = chunks::split(&file);
    timeline.retain(|chunk| chunk.kind == chunks::TIMELINE);
    dir.write("cut.bin", &file[..timeline[1].range.end + 9]);
    dir.write("unfinished.bin", &file[..timeline[1].range.end]);
    file[timeline[1].range.end - 1] ^= 1;
    dir.write("damaged.bin", file);

    let restarted =
        Origin { segment_id: 0x900, run: 2, unix_start: TWO_PM + 10 * SECOND, ..shop::ORIGIN };
    dir.write("store/a.bin", shop::recording());
    dir.write("store/b.bin", shop::recording_of(restarted));
    dir
}

/// Runs the commands of `transcript`, and returns it with the output that they have now.
fn replay(transcript: &str) -> String {
    let dir = dir_with_inputs();
    let mut replayed = String::new();
    for line in transcript.lines() {
        if line.starts_with("//") {
            replayed += &format!("{line}\n");
        }
        let Some(command) = line.strip_prefix("$ ") else { continue };
        let output = dir.try_run(&format!("{SCREEN_FUNCTION}\n{command}"));
        replayed += &format!("{line}\n{}", output.stdout);
        for line in output.stderr.lines() {
            replayed += &format!("2> {line}\n");
        }
        if output.status != 0 {
            replayed += &format!("[exit {}]\n", output.status);
        }
    }
    replayed
}

fn check(name: &str) {
    let path = format!("{PROJECT_DIR}/tests/integration/transcripts/{name}.txt");
    let expected = fs::read_to_string(&path).unwrap();
    assert!(expected.contains("\n$ nsrecord"), "{path} has no commands");
    let actual = replay(&expected);
    if std::env::var_os("NSRECORD_UPDATE_TRANSCRIPTS").is_some() {
        fs::write(&path, &actual).unwrap();
    } else if actual != expected {
        let dir = TestDir::new();
        dir.write("actual", actual);
        panic!(
            "the output has changed:\n{}",
            dir.try_run(&format!("diff -u {path} actual")).stdout
        );
    }
}

#[test]
fn report() {
    check("report");
}

#[test]
fn report_with_children_and_call_trees() {
    check("report-stacks");
}

#[test]
fn report_with_a_timeline() {
    check("report-timeline");
}

#[test]
fn reports_on_a_terminal_and_later_flags() {
    check("terminal");
}

#[test]
fn diff() {
    check("diff");
}

#[test]
fn info() {
    check("info");
}

#[test]
fn containers() {
    check("containers");
}

#[test]
fn stats_waits_and_why() {
    check("why");
}

#[test]
fn dump() {
    check("dump");
}

#[test]
fn export() {
    check("export");
}

#[test]
fn errors_and_exit_statuses() {
    check("errors");
}
