//! Runs scripts on another kernel, in QEMU.

use super::{MARKER_TRACEPOINT, workload_path};
use crate::common::{Output, TestDir};

impl TestDir {
    /// Runs `script` as root in a small virtual machine, and asserts that it succeeds.
    ///
    /// `options` are those of `tests/lab/vm-run`. The guest has `nsrecord`, `workload` and busybox,
    /// and `$MARKER` is [`MARKER_TRACEPOINT`]. What the script leaves in its working directory
    /// arrives in this one.
    #[track_caller]
    pub fn run_in_vm(&self, options: &str, script: &str) -> Output {
        self.write("guest", format!("set -e\nMARKER={MARKER_TRACEPOINT}\ncd /out\n{script}"));
        let programs = format!("-f $(which nsrecord) -f {}", workload_path());
        let command = format!("$PROJECT/tests/lab/vm-run -t 150 {options} {programs} -o . guest");
        self.try_run_lab(&command).assert_success()
    }

    /// Runs a script that starts a virtual machine, and does so again if QEMU itself was at fault.
    pub fn try_run_lab(&self, script: &str) -> Output {
        const QEMU_FAULT: i32 = 123;
        let output = self.try_run(script);
        if output.status == QEMU_FAULT { self.try_run(script) } else { output }
    }
}
