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
        self.run(&format!("$PROJECT/tests/lab/vm-run -t 150 {options} {programs} -o . guest"))
    }
}
