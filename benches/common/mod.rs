//! What the benchmarks on the live kernel share. They need root, and touch only their own cgroups.
#![allow(dead_code)]

#[path = "../../tests/support/mod.rs"]
mod support;

pub use support::*;

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The words after `cargo bench --bench NAME --`.
pub fn arguments() -> Vec<String> {
    std::env::args().skip(1).filter(|argument| argument != "--bench").collect()
}

/// The number after `flag`.
pub fn option(flag: &str, default: u64) -> u64 {
    arguments()
        .iter()
        .skip_while(|argument| *argument != flag)
        .nth(1)
        .map_or(default, |value| value.parse().expect("a number"))
}

/// The flags of the packaged unit, with a store in the current folder.
pub fn service_flags() -> String {
    let unit = include_str!("../../packaging/nsrecord.service");
    let line =
        unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/nsrecord ")).unwrap();
    line.replace("/var/lib/nsrecord", "store").replace("$NSRECORD_OPTIONS", "")
}

pub fn cpus() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

/// Runs `count` containers, spread evenly over `duration`. Each has a cgroup and namespaces of its own, a file as
/// Docker writes it under `docker`, an exec and 2 ms of work, and is removed at once. Its file goes 20 containers later.
pub fn churn(scene: &Scene, top: &Cgroup, count: u64, duration: Duration) {
    let (next, began) = (AtomicU64::new(0), Instant::now());
    let id_of = |index: u64| -> String {
        let mut rng = nsrecord::testing::synthetic::Rng(index);
        (0..8).map(|_| format!("{:08x}", rng.below(1 << 32))).collect()
    };
    let run = |index: u64| {
        std::thread::sleep(
            duration.mul_f64(index as f64 / count as f64).saturating_sub(began.elapsed()),
        );
        let id = id_of(index);
        let config =
            serde_json::json!({"Name": format!("/job-{index}"), "Config": {"Image": "shop/job:1"}});
        scene.write(&format!("docker/containers/{id}/config.v2.json"), config.to_string());
        let folder = top.child(&format!("docker-{id}.scope"));
        let steps = ["join", &folder, "unshare", "uipmc", "fork", "(", "exec", "burn", "2", ")"];
        assert!(Command::new(workload()).args(steps).status().unwrap().success());
        wait_until("the cgroup is empty", || fs::remove_dir(&folder).is_ok());
        if let Some(earlier) = index.checked_sub(20) {
            let _ =
                fs::remove_dir_all(scene.path(&format!("docker/containers/{}", id_of(earlier))));
        }
    };
    // A move between cgroups waits for the kernel's RCU, so several run at once.
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|&index| index < count)
                    .for_each(run)
            });
        }
    });
}

pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// The lowest and the highest.
pub fn range(values: &[f64]) -> (f64, f64) {
    values
        .iter()
        .fold((f64::MAX, f64::MIN), |(low, high), &value| (low.min(value), high.max(value)))
}
