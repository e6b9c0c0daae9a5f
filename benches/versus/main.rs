//! nsrecord beside perf on the same work: `cargo bench --bench versus -- [--runs 3] [WORK...]`, as root on a quiet host.

#[path = "../common/mod.rs"]
mod common;
mod day;
mod measure;

use common::*;
use measure::{Measured, Results, kib};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// `-N` spares perf the copying of binaries into its cache.
const PERF: &str = "perf record -q -N -a --namespaces --all-cgroups -g";
/// Both recorders are sampling by then.
const STARTUP: Duration = Duration::from_millis(1500);

type Work = fn(&Scene, &mut Results, u64);

const WORKS: [(&str, Work); 9] = [
    ("mixed", mixed),
    ("storm", storm),
    ("service", service),
    ("idle", idle),
    ("containers", containers),
    ("fork", fork),
    ("start", start),
    ("report", report),
    ("day", one_minute_of_a_day),
];

/// Python, Node, gcc and gzip, each in a cgroup of its own and once for every four CPUs.
fn mixed_load(scene: &Scene) -> (Vec<Running>, Cgroup) {
    let top = Cgroup::new();
    let start = |part: &str| {
        scene.spawn(&format!(
            "workload join {} run $PROJECT/benches/load.sh {part}",
            top.child(part)
        ))
    };
    let parts = (0..cpus().div_ceil(4))
        .flat_map(|_| ["python", "node", "gcc", "gzip"])
        .map(start)
        .collect();
    sleep(Duration::from_secs(1));
    (parts, top)
}

fn storm_steps(hits: u64) -> String {
    (0..cpus()).map(|cpu| format!("spawn ( cpu {cpu} storm {hits} ) ")).collect()
}

/// The samples and the losses of a recording.
fn counts_in(scene: &Scene, path: &str) -> (f64, f64) {
    let info = scene.sh(&format!("nsrecord info --verify --format json -i {path}")).json();
    let others: f64 = info["other_losses"]
        .as_object()
        .unwrap()
        .values()
        .map(|count| count.as_f64().unwrap())
        .sum();
    (
        info["events"][0]["samples"].as_f64().unwrap(),
        info["events"][0]["lost"].as_f64().unwrap() + others,
    )
}

/// The three record at once, so they see the very same work.
fn mixed(scene: &Scene, results: &mut Results, _: u64) {
    let _load = mixed_load(scene);
    let clock = "-e cpu-clock -F 999";
    let recorders = [
        format!("nsrecord -a -g {clock}"),
        format!("{PERF} {clock} -o plain"),
        format!("{PERF} {clock} -z -o packed"),
    ];
    let [ours, plain, packed] = recorders
        .map(|line| Measured::start(scene, &format!("{line} -- sleep 40")))
        .map(Measured::wait);
    let size = kib(scene, "out.bin");
    results.add("KiB, to `perf`", size, Some(kib(scene, "plain")), Some(0.1));
    results.add("KiB, to `perf -z`", size, Some(kib(scene, "packed")), Some(0.7));
    results.add("CPU ms, to `perf -z`", ours.cpu_ms, Some(packed.cpu_ms), Some(1.0));
    results.add("CPU ms, to `perf`", ours.cpu_ms, Some(plain.cpu_ms), None);
    results.add("Peak MiB, to `perf -z`", ours.peak_mib, Some(packed.peak_mib), None);
    results.add("Bytes a sample", size * 1024.0 / counts_in(scene, "out.bin").0, None, None);
}

fn storm(scene: &Scene, results: &mut Results, _: u64) {
    let record = |line: &str| {
        let recorder = Measured::start(scene, &format!("{line} -e {RARE}"));
        sleep(STARTUP);
        scene.work(&storm_steps(1_000_000));
        recorder.stop()
    };
    scene.sh("rm -rf threads*").ok();
    let (ours, theirs) =
        (record("nsrecord -a -g"), record(&format!("{PERF} -z --threads -m 4M -o threads")));
    results.add(
        "Hits missing",
        cpus() as f64 * 1e6 - counts_in(scene, "out.bin").0,
        None,
        Some(0.0),
    );
    results.add(
        "CPU ms, to `perf -z --threads -m 4M`",
        ours.cpu_ms,
        Some(theirs.cpu_ms),
        Some(0.5),
    );
    results.add("KiB, to the same", kib(scene, "out.bin"), Some(kib(scene, "threads")), Some(0.4));
    results.add("Peak MiB, to the same", ours.peak_mib, Some(theirs.peak_mib), None);
}

fn service(scene: &Scene, results: &mut Results, _: u64) {
    scene.sh("rm -rf store").ok();
    let (_load, top) = mixed_load(scene);
    let recorder = Measured::start(scene, &format!("nsrecord {} -G {}", service_flags(), top.path));
    sleep(Duration::from_secs(10));
    let at_start = recorder.cpu_ms();
    sleep(Duration::from_secs(50));
    results.add(
        "% of the host's CPU, after 10 s",
        (recorder.cpu_ms() - at_start) / 500.0 / cpus() as f64,
        None,
        Some(0.3),
    );
    results.add("CPU ms in those first 10 s", at_start, None, None);
    let cost = recorder.stop();
    results.add("Peak MiB", cost.peak_mib, None, Some(64.0));
    results.add(
        "MiB a busy CPU-day",
        kib(scene, "store") / 1024.0 * 1440.0 / cpus() as f64,
        None,
        None,
    );
}

fn idle(scene: &Scene, results: &mut Results, _: u64) {
    // One at a time, since each would sample the other.
    let percent = |line: &str| {
        let recorder = Measured::start(scene, line);
        sleep(Duration::from_secs(11));
        let before = recorder.cpu_ms();
        sleep(Duration::from_secs(20));
        (recorder.cpu_ms() - before) / 200.0
    };
    results.add("% of one CPU", percent("nsrecord -a"), None, Some(0.05));
    results.add(
        "% of one CPU that `perf -z` takes",
        percent(&format!("{PERF} -e cpu-clock -F 99 -z -o packed")),
        None,
        None,
    );
}

fn containers(scene: &Scene, results: &mut Results, _: u64) {
    let top = Cgroup::new();
    let recorders = [
        "nsrecord -a -g --docker-root $PWD/docker".into(),
        format!("{PERF} -e cpu-clock -F 99 -z -o packed"),
    ];
    let recorders = recorders.map(|line: String| Measured::start(scene, &line));
    sleep(STARTUP);
    churn(scene, &top, 2000, Duration::from_secs(10));
    let [ours, theirs] = recorders.map(Measured::stop);
    let listed =
        scene.sh(&format!("nsrecord containers --cgroup {} --format json", top.path)).json();
    let listed = listed["containers"].as_array().unwrap();
    results.add(
        "Records lost, and containers missing",
        counts_in(scene, "out.bin").1 + 2000.0 - listed.len() as f64,
        None,
        Some(0.0),
    );
    results.add(
        "Gone before their names were read",
        listed.iter().filter(|entry| entry["image"].is_null()).count() as f64,
        None,
        None,
    );
    results.add("KiB, to `perf -z`", kib(scene, "out.bin"), Some(kib(scene, "packed")), Some(0.33));
    results.add("CPU ms, to `perf -z`", ours.cpu_ms, Some(theirs.cpu_ms), None);
}

fn fork(scene: &Scene, results: &mut Results, _: u64) {
    const FORKS: u32 = 20_000;
    let micros = |recorder: Option<&str>| {
        let recorder = recorder.map(|line| Measured::start(scene, line));
        sleep(STARTUP);
        let began = Instant::now();
        scene.work(&format!("cpu 0 repeat {FORKS} ( fork ( ) )"));
        let micros = (began.elapsed() / FORKS).as_secs_f64() * 1e6;
        recorder.map(Measured::stop);
        micros
    };
    let [alone, ours, theirs] =
        [None, Some("nsrecord -a"), Some(&*format!("{PERF} -e cpu-clock -F 99 -z -o packed"))]
            .map(micros);
    results.add("µs to fork, exit and wait, to no recorder", ours, Some(alone), None);
    results.add("The same, to `perf -z`", ours, Some(theirs), None);
}

fn start(scene: &Scene, results: &mut Results, _: u64) {
    let top = Cgroup::new();
    let sleeper =
        |index: u32| format!("workload join {} run sleep 1000 &\n", top.child(&index.to_string()));
    scene.write("sleepers", (0..2000).map(sleeper).collect::<String>() + "wait");
    let _sleepers = scene.spawn("sh sleepers");
    let is_there = |index: u32| {
        std::fs::read(format!("{}/{index}/cgroup.procs", top.folder))
            .is_ok_and(|pids| !pids.is_empty())
    };
    wait_until("all have joined", || (0..2000).all(is_there));
    sleep(STARTUP);
    let [ours, theirs] = ["nsrecord -a", &format!("{PERF} -e cpu-clock -F 99 -o plain")]
        .map(|line| Measured::start(scene, &format!("{line} -- true")).wait());
    results.add("CPU ms, to `perf`", ours.cpu_ms, Some(theirs.cpu_ms), Some(0.6));
}

/// Each recorder makes about two million samples of each kind once, and all runs read those.
fn report(scene: &Scene, results: &mut Results, run: u64) {
    let recorders = [("ours", "nsrecord -a -g".to_owned()), ("theirs", format!("{PERF} -m 32M"))];
    for (name, line) in recorders.iter().filter(|_| run == 0) {
        let recorder = Measured::start(scene, &format!("{line} -e {RARE} -o {name}.storm"));
        sleep(STARTUP);
        scene.work(&storm_steps(2_000_000 / cpus() as u64));
        recorder.stop();
        let _load = mixed_load(scene);
        Measured::start(
            scene,
            &format!("{line} -e cpu-clock -F {} -o {name}.mixed -- sleep 50", 40_000 / cpus()),
        )
        .wait();
    }
    for kind in ["storm", "mixed"] {
        let ours =
            Measured::start(scene, &format!("nsrecord report -s cgroup,comm,sym -i ours.{kind}"))
                .wait();
        let theirs = Measured::start(
            scene,
            &format!(
                "perf report --stdio --no-children -g none -s cgroup,comm,sym -i theirs.{kind}"
            ),
        )
        .wait();
        results.add(
            &format!("{kind}: million samples"),
            counts_in(scene, &format!("ours.{kind}")).0 / 1e6,
            None,
            None,
        );
        results.add(
            &format!("{kind}: ms, to `perf report`"),
            ours.wall_ms,
            Some(theirs.wall_ms),
            Some(0.2),
        );
        results.add(
            &format!("{kind}: peak MiB, to the same"),
            ours.peak_mib,
            Some(theirs.peak_mib),
            Some(0.25),
        );
    }
}

fn one_minute_of_a_day(scene: &Scene, results: &mut Results, run: u64) {
    if run == 0 {
        day::write_store(scene);
        assert_eq!(scene.rows("host", "-i day --time 14:02,14:03")["big"], 64 * 49 * 60);
    }
    let [minute, whole] = ["--time 14:02,14:03", ""].map(|window| {
        Measured::start(scene, &format!("nsrecord report -s cgroup,comm -i day {window}")).wait()
    });
    results.add(
        "ms for one minute, to the whole day",
        minute.wall_ms,
        Some(whole.wall_ms),
        Some(0.02),
    );
}

fn main() {
    let asked: Vec<String> =
        arguments().into_iter().filter(|word| word.starts_with(char::is_alphabetic)).collect();
    let names = WORKS.map(|work| work.0);
    assert!(asked.iter().all(|name| names.contains(&name.as_str())), "the works are {names:?}");
    workload();
    Results::print_head();
    for (name, work) in
        WORKS.into_iter().filter(|(name, _)| asked.is_empty() || asked.contains(&name.to_string()))
    {
        let (scene, mut results) = (Scene::new(), Results::default());
        (0..option("--runs", 3)).for_each(|run| work(&scene, &mut results, run));
        results.print(name);
    }
}
