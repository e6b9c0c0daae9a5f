//! Runs the recorder with the service's flags while containers come and go.
//!
//! `cargo bench --bench soak -- [--minutes 30] [--containers N]`, as root. It fails unless memory,
//! open files and threads stay flat after the first minute, and nothing is lost.

#[path = "../tests/support/common/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod common;
#[path = "../tests/support/live/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod live;
mod shared;

use common::TestDir;
use live::{Cgroup, Process, share};
use shared::{cpu_count, median, numeric_option, run_containers, service_flags};
use std::time::Duration;

/// What the recorder holds.
struct Usage {
    resident_mib: f64,
    open_files: f64,
    threads: f64,
}

/// How far the median of a later minute may be above that of the second.
const MAX_GROWTH: Usage = Usage { resident_mib: 4.0, open_files: 16.0, threads: 2.0 };
/// The limit of the peak memory, on a host of at most two CPUs.
const MAX_PEAK_MIB: f64 = 64.0;

/// Returns the number in a line of `/proc/PID/status`. Sizes are in KiB.
fn status_field(process: &Process, name: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

impl Usage {
    /// Measures `recorder` once a second for a minute, and returns the medians.
    fn median_of_next_minute(recorder: &Process) -> Self {
        let mut resident_mib = Vec::new();
        let mut open_files = Vec::new();
        let mut threads = Vec::new();
        for _ in 0..60 {
            std::thread::sleep(Duration::from_secs(1));
            resident_mib.push(status_field(recorder, "VmRSS") / 1024.0);
            open_files.push(recorder.open_files().len() as f64);
            threads.push(status_field(recorder, "Threads"));
        }
        Self {
            resident_mib: median(&resident_mib),
            open_files: median(&open_files),
            threads: median(&threads),
        }
    }

    fn is_flat_since(&self, earlier: &Self) -> bool {
        self.resident_mib <= earlier.resident_mib + MAX_GROWTH.resident_mib
            && self.open_files <= earlier.open_files + MAX_GROWTH.open_files
            && self.threads <= earlier.threads + MAX_GROWTH.threads
    }
}

fn main() {
    let minutes = numeric_option("--minutes", 30);
    let containers = numeric_option("--containers", 3400 * minutes);
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let flags = format!("{} -G {} --docker-root $PWD/docker", service_flags(), cgroup.path);
    let recorder = dir.start_recorder(&flags);

    println!("minute  resident MiB  open files  threads");
    let mut usages = Vec::new();
    std::thread::scope(|scope| {
        scope
            .spawn(|| run_containers(&dir, &cgroup, containers, Duration::from_secs(60 * minutes)));
        for minute in 1..=minutes {
            let usage = Usage::median_of_next_minute(&recorder);
            let Usage { resident_mib, open_files, threads } = usage;
            println!("{minute:6}  {resident_mib:12.1}  {open_files:10}  {threads:7}");
            usages.push(usage);
        }
    });
    let peak_mib = status_field(&recorder, "VmHWM") / 1024.0;
    recorder.stop();

    let info = dir.info("--verify -i store");
    let event = &info["events"][0];
    let named_percent =
        100.0 * share(&dir.rows("image", "-i store"), |image| image == "shop/job:1");
    println!(
        "{containers} containers, peak {peak_mib:.1} MiB, {} samples, {} lost, \
         {named_percent:.2}% with their container's name, {} bytes",
        event["samples"], event["lost"], info["bytes"]
    );
    if let [_first_minute, second_minute, later @ ..] = &usages[..] {
        assert!(later.iter().all(|usage| usage.is_flat_since(second_minute)), "something grew");
    }
    assert!(peak_mib < MAX_PEAK_MIB || cpu_count() > 2, "memory passed {MAX_PEAK_MIB} MiB");
    assert_eq!(event["lost"], 0, "{info}");
    assert_eq!(info["gaps"], serde_json::json!([]), "{info}");
}
