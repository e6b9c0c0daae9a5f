//! What the benchmarks on the running kernel share. They need root, and touch only their own
//! cgroups.

use crate::common::TestDir;
use crate::live::{Cgroup, wait_until, workload_path};
use nsrecord::testing::synthetic::Rng;
use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Returns the arguments after `cargo bench --bench NAME --`.
pub fn arguments() -> Vec<String> {
    std::env::args().skip(1).filter(|argument| argument != "--bench").collect()
}

/// Returns the number after `flag` in the arguments, or `default`.
pub fn numeric_option(flag: &str, default: u64) -> u64 {
    let value = arguments().into_iter().skip_while(|argument| argument != flag).nth(1);
    value.map_or(default, |value| value.parse().expect("a number"))
}

/// Returns the recorder's flags in the packaged unit, with a store in the working directory.
pub fn service_flags() -> String {
    let unit = include_str!("../../packaging/nsrecord.service");
    let flags = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/nsrecord "));
    flags.unwrap().replace("/var/lib/nsrecord", "store").replace("$NSRECORD_OPTIONS", "")
}

pub fn cpu_count() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// Returns 64 random hexadecimal digits, which compress as badly as a real container's id.
fn random_container_id(index: u64) -> String {
    let mut rng = Rng(index);
    (0..8).map(|_| format!("{:08x}", rng.below(1 << 32))).collect()
}

/// Runs one container, and removes its cgroup. Its Docker file goes 20 containers later.
///
/// It has a cgroup and five namespaces of its own, one exec and 2 ms of work.
fn run_container(dir: &TestDir, parent: &Cgroup, index: u64) {
    let id = random_container_id(index);
    let config =
        serde_json::json!({"Name": format!("/job-{index}"), "Config": {"Image": "shop/job:1"}});
    dir.write(&format!("docker/containers/{id}/config.v2.json"), config.to_string());
    let cgroup_dir = parent.child(&format!("docker-{id}.scope"));
    let steps = ["join", &cgroup_dir, "unshare", "uipmc", "fork", "(", "exec", "burn", "2", ")"];
    assert!(Command::new(workload_path()).args(steps).status().unwrap().success());
    wait_until("the cgroup is empty", || fs::remove_dir(&cgroup_dir).is_ok());
    if let Some(earlier) = index.checked_sub(20) {
        let earlier_dir = format!("docker/containers/{}", random_container_id(earlier));
        let _ = fs::remove_dir_all(dir.path(&earlier_dir));
    }
}

/// Runs `count` short containers below `parent`, spread evenly over `duration`.
///
/// The recorder finds their names with `--docker-root $PWD/docker`.
pub fn run_containers(dir: &TestDir, parent: &Cgroup, count: u64, duration: Duration) {
    // A move between cgroups waits for the kernel's RCU, so several containers start at once.
    const THREADS: usize = 6;
    let next_index = AtomicU64::new(0);
    let start = Instant::now();
    let run_until_done = || {
        loop {
            let index = next_index.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                return;
            }
            let due = duration.mul_f64(index as f64 / count as f64);
            std::thread::sleep(due.saturating_sub(start.elapsed()));
            run_container(dir, parent, index);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(run_until_done);
        }
    });
}
