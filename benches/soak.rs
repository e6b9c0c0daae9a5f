//! The service's flags while containers come and go: `cargo bench --bench soak -- [--minutes 30] [--containers N]`.
//!
//! Fails unless memory, open files and threads are flat after the first minute, and nothing is lost.

mod common;

use common::*;
use std::time::Duration;

/// The most that the median of a later minute may be above that of the second: MiB, open files and threads.
const GROWTH: [f64; 3] = [4.0, 16.0, 2.0];

fn main() {
    let minutes = option("--minutes", 30);
    let containers = option("--containers", 3400 * minutes);
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder =
        scene.record(&format!("{} -G {} --docker-root $PWD/docker", service_flags(), top.path));
    println!("minute  resident MiB  open files  threads");
    let minute = |number: u64| {
        let look = |_: u8| {
            std::thread::sleep(Duration::from_secs(1));
            [
                recorder.status("VmRSS") as f64 / 1024.0,
                recorder.open_files().len() as f64,
                recorder.status("Threads") as f64,
            ]
        };
        let looks: Vec<[f64; 3]> = (0..60).map(look).collect();
        let medians = [0, 1, 2]
            .map(|column| median(&looks.iter().map(|look| look[column]).collect::<Vec<_>>()));
        println!("{number:6}  {:12.1}  {:10}  {:7}", medians[0], medians[1], medians[2]);
        medians
    };
    let medians: Vec<[f64; 3]> = std::thread::scope(|scope| {
        scope.spawn(|| churn(&scene, &top, containers, Duration::from_secs(60 * minutes)));
        (1..=minutes).map(minute).collect()
    });
    let peak = recorder.status("VmHWM") as f64 / 1024.0;
    recorder.stop();

    let info = scene.sh("nsrecord info --verify -i store --format json").json();
    let named = share(&scene.rows("image", "-i store"), |image| image == "shop/job:1");
    println!(
        "{containers} containers, peak {peak:.1} MiB, {} samples, {} lost, {:.2}% with their container's name, {} bytes",
        info["events"][0]["samples"],
        info["events"][0]["lost"],
        named * 100.0,
        info["bytes"]
    );
    let is_flat = |later: &[f64; 3]| {
        (0..3).all(|column| later[column] <= medians[1][column] + GROWTH[column])
    };
    assert!(medians.iter().skip(2).all(is_flat), "something grew");
    assert!(peak < 64.0 || cpus() > 2, "memory passed 64 MiB");
    assert!(info["events"][0]["lost"] == 0 && info["gaps"] == serde_json::json!([]), "{info}");
}
