//! Writes a month of a busy host with 64 CPUs through the real store, and asks questions of it.
//!
//! `cargo bench --bench month -- [--days 30] [--keep DIR]`. `docs/performance.md` has the method.

#[path = "../tests/support/common/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod common;
#[path = "../tests/support/live/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod live;
#[path = "versus/measure.rs"]
#[allow(dead_code, reason = "`versus` uses the rest")]
mod measure;
#[path = "shared/mod.rs"]
#[allow(dead_code, reason = "other benchmarks use the rest")]
mod shared;

use common::TestDir;
use measure::{cost_of, size_kib};
use nsrecord::testing::busy_host::{BusyHost, BusyStore, Incidents};
use serde_json::Value;
use shared::{arguments, median, numeric_option};
use std::collections::BTreeMap;

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
/// 2026-11-01 00:00:00 UTC.
const START: u64 = 1_793_491_200;
const INCIDENTS: Incidents = Incidents { slow_hour: 14 * HOUR, spike: 9 * HOUR + 120 };

fn window(from: u64, to: u64) -> String {
    format!("--time @{},@{}", START + from, START + to)
}

/// Writes the store, and returns each container's CPU seconds up to `oldest_end`.
///
/// Thinning keeps a fixed number of stacks for each step, so the older days are sampled only as often
/// as it takes to fill that number. They then take the same room as at the full rate.
fn write_store(dir: &TestDir, end: u64, oldest_end: u64) -> BTreeMap<String, f64> {
    let host = BusyHost::new(64, 200, START, INCIDENTS);
    let mut store = BusyStore::open(&dir.path("store"), host, 1 << 30, true);
    store.record_until(oldest_end, 60, 40);
    let truth = store.host.cpu_seconds();
    store.record_until(end - 30 * HOUR, 60, 40);
    store.record_until(end - 4 * HOUR, 10, 24);
    store.record_until(end, 1, 49);
    println!("Most MiB at any time: {:.0}", store.peak_bytes as f64 / 1024.0 / 1024.0);
    store.finish();
    truth
}

fn rows(dir: &TestDir, flags: &str) -> Vec<Value> {
    dir.report(&format!("-i store {flags}"))["events"][0]["rows"].as_array().unwrap().clone()
}

fn check_oldest_days(dir: &TestDir, end: u64, truth: &BTreeMap<String, f64>) {
    let found = rows(dir, &format!("-s workload {}", window(0, end)));
    let error_of = |row: &Value| {
        (row["cpu_seconds"].as_f64().unwrap() / truth[row["workload"].as_str().unwrap()] - 1.0)
            .abs()
    };
    let worst = found.iter().map(error_of).fold(0.0, f64::max);
    println!("Workloads: {} of {}, largest error {:.4}%", found.len(), truth.len(), 100.0 * worst);

    let hour = window(INCIDENTS.slow_hour, INCIDENTS.slow_hour + HOUR);
    let functions = rows(dir, &format!("--children -s sym --container app-1 {hour}"));
    let planted = functions.iter().find(|row| row["sym"] == "rebuild_index").unwrap();
    let cores = planted["total_period"].as_f64().unwrap() / 1e9 / HOUR as f64;
    println!("A function with 0.5 cores in its callees: {cores:.3}");
}

fn main() {
    let end = numeric_option("--days", 30) * DAY;
    let oldest_end = (7 * DAY).min(end - 2 * DAY);
    let dir = TestDir::new();
    let truth = write_store(&dir, end, oldest_end);
    println!("MiB at the end: {:.0}", size_kib(&dir, "store") / 1024.0);
    print!("{}", dir.run("nsrecord info store | grep -A3 '^Time\\|^Reach'").stdout);
    check_oldest_days(&dir, oldest_end, &truth);

    let last_week = window(end.saturating_sub(7 * DAY), end);
    let commands = [
        "report -s workload --timeline".into(),
        "report -s workload --timeline --json".into(),
        format!("report -s sym --container app-1 {}", window(0, 7 * DAY)),
        format!("report -s sym --container app-1 {last_week}"),
        format!("why {}", window(14 * HOUR, 15 * HOUR)),
        format!("why {}", window(end - 12 * HOUR, end - 11 * HOUR)),
        format!("why {}", window(end - HOUR, end)),
        format!("export -o page.html {}", window(end - HOUR, end)),
    ];
    println!("| Command | Seconds | Peak MiB |\n|---|---|---|");
    for command in commands {
        let runs = if command.starts_with("export") { 1 } else { 3 };
        let costs = Vec::from_iter(
            (0..runs).map(|_| cost_of(&dir, &format!("nsrecord {command} -i store"))),
        );
        let seconds = median(&Vec::from_iter(costs.iter().map(|cost| cost.wall_ms / 1000.0)));
        println!(
            "| `{command}` | {seconds:.2} | {:.0} |",
            median(&Vec::from_iter(costs.iter().map(|cost| cost.peak_mib)))
        );
    }
    if let Some([_, kept]) = arguments().array_windows().find(|[flag, _]| flag == "--keep") {
        dir.run(&format!("mv store page.html {kept}"));
    }
}
