//! Measures the CPU time, the wall time and the peak memory of whole processes.

use crate::common::TestDir;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::process::Stdio;
use std::time::{Duration, Instant};

/// What a process that has ended used, with all its threads.
#[derive(Clone, Copy)]
pub struct Cost {
    pub cpu_ms: f64,
    pub wall_ms: f64,
    pub peak_mib: f64,
}

/// A running process that is being measured. Dropping it kills the process.
pub struct MeasuredProcess {
    pid: Pid,
    start: Instant,
}

fn millis(time: libc::timeval) -> f64 {
    time.tv_sec as f64 * 1e3 + time.tv_usec as f64 / 1e3
}

impl MeasuredProcess {
    /// Starts `command` in `dir`, and discards its output.
    pub fn start(dir: &TestDir, command: &str) -> Self {
        let mut command = dir.command(&format!("exec {command}"));
        command.env("HOME", dir.path("")).stdout(Stdio::null()).stderr(Stdio::null());
        let start = Instant::now();
        let pid = command.spawn().map(|child| Pid::from_raw(child.id() as i32)).unwrap();
        Self { pid, start }
    }

    /// Returns the CPU time that it has used so far, that of threads which have ended included.
    pub fn cpu_ms(&self) -> f64 {
        let clock = nix::time::clock_getcpuclockid(self.pid).unwrap();
        Duration::from(clock.now().unwrap()).as_secs_f64() * 1e3
    }

    /// Waits for it to end, and returns its cost.
    pub fn wait(self) -> Cost {
        let mut status = 0;
        // SAFETY: `rusage` holds only integers, so all zeros are a valid value.
        let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
        // SAFETY: both pointers are to locals of the right type, which outlive the call.
        unsafe { libc::wait4(self.pid.as_raw(), &raw mut status, 0, &raw mut usage) };
        let wall_ms = self.start.elapsed().as_secs_f64() * 1e3;
        // The process has been reaped, so its pid must not be killed any more.
        std::mem::forget(self);
        // perf ends by the signal that stopped it.
        assert!(status == 0 || status == libc::SIGINT, "a program ended with status {status:#x}");
        Cost {
            cpu_ms: millis(usage.ru_utime) + millis(usage.ru_stime),
            wall_ms,
            peak_mib: usage.ru_maxrss as f64 / 1024.0,
        }
    }

    /// Interrupts it as Ctrl-C does, and returns its cost.
    pub fn stop(self) -> Cost {
        kill(self.pid, Signal::SIGINT).unwrap();
        self.wait()
    }
}

impl Drop for MeasuredProcess {
    fn drop(&mut self) {
        let _ = kill(self.pid, Signal::SIGKILL);
        let _ = nix::sys::wait::waitpid(self.pid, None);
    }
}

/// Runs `command` in `dir` to its end, and returns its cost.
pub fn cost_of(dir: &TestDir, command: &str) -> Cost {
    MeasuredProcess::start(dir, command).wait()
}

/// Returns the size in KiB of the file at `path`, or of all files below it.
pub fn size_kib(dir: &TestDir, path: &str) -> f64 {
    let sizes = dir.run(&format!(r"find {path} -type f -printf '%s\n'")).stdout;
    let bytes: f64 = sizes.lines().map(|size| size.parse::<f64>().unwrap()).sum();
    bytes / 1024.0
}
