//! Measures whole processes, and prints medians, spread and ratios.

use crate::common::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::process::Stdio;
use std::time::Instant;

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub cpu_ms: f64,
    pub wall_ms: f64,
    pub peak_mib: f64,
}

pub struct Measured {
    pid: i32,
    began: Instant,
}

impl Measured {
    pub fn start(scene: &Scene, program: &str) -> Self {
        let mut command = scene.command(&format!("exec {program}"));
        let quiet = command.env("HOME", scene.path("")).stdout(Stdio::null()).stderr(Stdio::null());
        Self { began: Instant::now(), pid: quiet.spawn().map(|child| child.id() as i32).unwrap() }
    }

    /// What all its threads have used so far, also those that have ended.
    pub fn cpu_ms(&self) -> f64 {
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.pid)).unwrap();
        std::time::Duration::from(clock.now().unwrap()).as_secs_f64() * 1e3
    }

    pub fn wait(self) -> Cost {
        let mut status = 0;
        // SAFETY: all zeroes are a valid `rusage`, and both pointers outlive the call.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::wait4(self.pid, &raw mut status, 0, &raw mut usage);
            usage
        };
        // perf ends by the signal that stopped it.
        assert!(
            status == 0 || status == libc::SIGINT,
            "a measured program failed with status {status:#x}"
        );
        let millis = |time: libc::timeval| time.tv_sec as f64 * 1e3 + time.tv_usec as f64 / 1e3;
        let cost = Cost {
            cpu_ms: millis(usage.ru_utime) + millis(usage.ru_stime),
            wall_ms: self.began.elapsed().as_secs_f64() * 1e3,
            peak_mib: usage.ru_maxrss as f64 / 1024.0,
        };
        std::mem::forget(self);
        cost
    }

    pub fn stop(self) -> Cost {
        kill(Pid::from_raw(self.pid), Signal::SIGINT).unwrap();
        self.wait()
    }
}

impl Drop for Measured {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.pid), Signal::SIGKILL);
        let _ = nix::sys::wait::waitpid(Pid::from_raw(self.pid), None);
    }
}

pub fn kib(scene: &Scene, path: &str) -> f64 {
    scene
        .sh(&format!("find {path} -type f -printf '%s\\n'"))
        .ok()
        .out
        .lines()
        .map(|size| size.parse::<f64>().unwrap())
        .sum::<f64>()
        / 1024.0
}

struct Line {
    what: String,
    limit: Option<f64>,
    ours: Vec<f64>,
    theirs: Vec<f64>,
}

/// The values of all runs of one benchmark.
#[derive(Default)]
pub struct Results(Vec<Line>);

fn spread(values: &[f64]) -> String {
    let ((low, high), middle) = (range(values), median(values));
    let digits = [100.0, 10.0, 1.0].into_iter().filter(|&step| middle < step && high > 0.0).count();
    format!("{middle:.digits$} ({low:.digits$}–{high:.digits$})")
}

impl Results {
    /// `limit` is for the ratio if there is another value, and otherwise for ours.
    pub fn add(&mut self, what: &str, ours: f64, theirs: Option<f64>, limit: Option<f64>) {
        let at = self.0.iter().position(|line| line.what == what).unwrap_or_else(|| {
            self.0.push(Line { what: what.into(), limit, ours: Vec::new(), theirs: Vec::new() });
            self.0.len() - 1
        });
        self.0[at].ours.push(ours);
        self.0[at].theirs.extend(theirs);
    }

    pub fn print_head() {
        println!(
            "| Work | Measure | nsrecord | Other | Ratio | Target |\n|---|---|---|---|---|---|"
        );
    }

    pub fn print(&self, work: &str) {
        for Line { what, limit, ours, theirs } in &self.0 {
            let ratios: Vec<f64> =
                ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect();
            let [other, ratio] = [theirs, &ratios]
                .map(|values| if values.is_empty() { String::new() } else { spread(values) });
            let reached = median(if ratios.is_empty() { ours } else { &ratios });
            let target = limit.map(|limit| {
                format!("≤ {limit}: {}", if reached <= limit { "met" } else { "**missed**" })
            });
            println!(
                "| {work} | {what} | {} | {other} | {ratio} | {} |",
                spread(ours),
                target.unwrap_or_default()
            );
        }
    }
}
