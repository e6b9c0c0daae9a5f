//! Starts the recorder.

use super::{Process, wait_until};
use crate::common::{Output, TestDir};
use serde_json::Value;

/// The tracepoint that the workload's `emit` steps hit. Nothing else on a host does, so a test
/// knows exactly how many samples it has.
pub const MARKER_TRACEPOINT: &str = "syscalls:sys_enter_sched_rr_get_interval";
/// The tracepoint that follows each hit of [`MARKER_TRACEPOINT`].
pub const MARKER_EXIT_TRACEPOINT: &str = "syscalls:sys_exit_sched_rr_get_interval";

impl TestDir {
    /// Starts `command`, which execs the recorder, and returns once sampling has begun.
    pub fn start_recorder_command(&self, command: &str) -> Process {
        let mut recorder = self.spawn(command);
        // The supervisor is the recorder's last thread, and starts when sampling has begun.
        wait_until("the recorder has started", || {
            recorder.has_exited() || recorder.find_thread("nsr-supervisor").is_some()
        });
        assert!(!recorder.has_exited(), "{}", recorder.wait().stderr);
        recorder
    }

    /// Starts `nsrecord args` in place of any earlier `out.bin`, and returns once it samples.
    pub fn start_recorder(&self, args: &str) -> Process {
        let _ = std::fs::remove_file(self.path("out.bin"));
        self.start_recorder_command(&format!("nsrecord {args}"))
    }

    /// Does what [`Self::start_recorder`] does, with [`MARKER_TRACEPOINT`] as the first event.
    pub fn start_marker_recorder(&self, args: &str) -> Process {
        self.start_recorder(&format!("-e {MARKER_TRACEPOINT} {args}"))
    }

    /// Runs `nsrecord args` to its end, with [`MARKER_TRACEPOINT`] as the first event.
    #[track_caller]
    pub fn record_markers(&self, args: &str) -> Output {
        self.run(&format!("nsrecord -e {MARKER_TRACEPOINT} {args}"))
    }
}

/// Returns a time in nsrecord's JSON as nanoseconds of Unix time, the unit that the workload logs.
#[track_caller]
pub fn unix_nanos(time: &Value) -> u64 {
    time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_nanosecond() as u64
}
