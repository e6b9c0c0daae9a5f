//! Compares nsrecord with perf on the same work. `docs/performance.md` describes the cases.
//!
//! `cargo bench --bench versus -- [--runs 3] [CASE...]`, as root on a quiet host.

#[path = "../../tests/support/common/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod common;
mod day;
#[path = "../../tests/support/live/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod live;
mod measure;
mod results;
#[path = "../shared/mod.rs"]
mod shared;

use common::{TestDir, number};
use live::{Cgroup, MARKER_TRACEPOINT, Process, wait_until, workload_path};
use measure::{MeasuredProcess, cost_of, size_kib};
use results::Results;
use shared::{arguments, cpu_count, numeric_option, run_containers, service_flags};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// `-N` spares perf the copying of binaries into its cache.
const PERF: &str = "perf record -q -N -a --namespaces --all-cgroups -g";
/// The time after which both recorders have begun to sample.
const STARTUP: Duration = Duration::from_millis(1500);

/// The time after which a recorder counts as warm.
const WARM_UP: Duration = Duration::from_secs(10);

/// One comparison. All its runs share a directory.
struct Case {
    name: &'static str,
    /// Does one run, and adds its values.
    run: fn(&TestDir, &mut Results),
}

const CASES: [Case; 9] = [
    Case { name: "mixed", run: mixed },
    Case { name: "storm", run: storm },
    Case { name: "service", run: service },
    Case { name: "idle", run: idle },
    Case { name: "containers", run: containers },
    Case { name: "fork", run: fork },
    Case { name: "start", run: start },
    Case { name: "report", run: report },
    Case { name: "day", run: one_minute_of_a_day },
];

/// Python, Node, gcc and gzip, each in a cgroup of its own and once for every four CPUs.
struct MixedLoad {
    _processes: Vec<Process>,
    cgroup: Cgroup,
}

impl MixedLoad {
    fn start(dir: &TestDir) -> Self {
        let cgroup = Cgroup::new();
        let mut processes = Vec::new();
        for _ in 0..cpu_count().div_ceil(4) {
            for program in ["python", "node", "gcc", "gzip"] {
                let join = format!("workload join {}", cgroup.child(program));
                processes
                    .push(dir.spawn(&format!("{join} run $PROJECT/benches/load.sh {program}")));
            }
        }
        sleep(Duration::from_secs(1));
        Self { _processes: processes, cgroup }
    }
}

/// Hits the marker tracepoint `hits` times on each CPU, on all at once.
fn emit_on_every_cpu(dir: &TestDir, hits: u64) {
    let steps: String =
        (0..cpu_count()).map(|cpu| format!("spawn (cpu {cpu} emit {hits}) ")).collect();
    dir.run_workload(&steps);
}

/// What a recording holds of its first event.
struct Totals {
    samples: f64,
    /// Its lost samples, and the losses that belong to no event.
    lost: f64,
}

fn totals(dir: &TestDir, path: &str) -> Totals {
    let info = dir.info(&format!("--verify -i {path}"));
    let event = &info["events"][0];
    let other_losses: u64 = info["other_losses"].as_object().unwrap().values().map(number).sum();
    Totals {
        samples: number(&event["samples"]) as f64,
        lost: (number(&event["lost"]) + other_losses) as f64,
    }
}

/// Returns the perf command that matches nsrecord's defaults, and writes the file `packed`.
fn perf_with_our_defaults() -> String {
    format!("{PERF} -e cpu-clock -F 99 -z -o packed")
}

/// The three recorders run at once, so they see the very same work.
fn mixed(dir: &TestDir, results: &mut Results) {
    let _load = MixedLoad::start(dir);
    let clock = "-e cpu-clock -F 999";
    let commands = [
        format!("nsrecord -a -g {clock}"),
        format!("{PERF} {clock} -o plain"),
        format!("{PERF} {clock} -z -o packed"),
    ];
    let recorders =
        commands.map(|command| MeasuredProcess::start(dir, &format!("{command} -- sleep 40")));
    sleep(WARM_UP);
    let cold = recorders.each_ref().map(MeasuredProcess::cpu_ms);
    sleep(Duration::from_secs(29));
    let warm: [f64; 3] = std::array::from_fn(|index| recorders[index].cpu_ms() - cold[index]);
    let [ours, _, packed] = recorders.map(MeasuredProcess::wait);

    let our_kib = size_kib(dir, "out.bin");
    results.add("KiB, to `perf`", our_kib).versus(size_kib(dir, "plain")).at_most(0.1);
    results.add("KiB, to `perf -z`", our_kib).versus(size_kib(dir, "packed")).at_most(0.7);
    results.add("Warm CPU ms in 29 s, to `perf -z`", warm[0]).versus(warm[2]).at_most(2.5);
    results.add("The same, to `perf`", warm[0]).versus(warm[1]);
    results.add("CPU ms in the first 10 s, to `perf -z`", cold[0]).versus(cold[2]);
    results
        .add("CPU ms with start and stop, to `perf -z`", ours.cpu_ms)
        .versus(packed.cpu_ms)
        .at_most(1.2);
    results.add("Peak MiB, to `perf -z`", ours.peak_mib).versus(packed.peak_mib);
    results.add("Bytes a sample", our_kib * 1024.0 / totals(dir, "out.bin").samples);
}

fn storm(dir: &TestDir, results: &mut Results) {
    const HITS_PER_CPU: u64 = 1_000_000;
    let record = |command: &str| {
        let recorder = MeasuredProcess::start(dir, &format!("{command} -e {MARKER_TRACEPOINT}"));
        sleep(STARTUP);
        // A first storm warms it up. The pauses let it write all that it has.
        let [cold_ms, total_ms] = [HITS_PER_CPU / 10, HITS_PER_CPU].map(|hits| {
            emit_on_every_cpu(dir, hits);
            sleep(STARTUP);
            recorder.cpu_ms()
        });
        (total_ms - cold_ms, recorder.stop())
    };
    dir.run("rm -rf threads*");
    let (our_warm_ms, ours) = record("nsrecord -a -g");
    let (perfs_warm_ms, perfs) = record(&format!("{PERF} -z --threads -m 4M -o threads"));

    let hits = (cpu_count() as u64 * (HITS_PER_CPU + HITS_PER_CPU / 10)) as f64;
    results.add("Hits missing", hits - totals(dir, "out.bin").samples).at_most(0.0);
    results
        .add("Warm CPU ms, to `perf -z --threads -m 4M`", our_warm_ms)
        .versus(perfs_warm_ms)
        .at_most(0.5);
    results.add("CPU ms with start and stop, to the same", ours.cpu_ms).versus(perfs.cpu_ms);
    results
        .add("KiB, to the same", size_kib(dir, "out.bin"))
        .versus(size_kib(dir, "threads"))
        .at_most(0.4);
    results.add("Peak MiB, to the same", ours.peak_mib).versus(perfs.peak_mib);
}

/// Waits for `duration`, and returns the percentage of one CPU that `process` used meanwhile.
fn cpu_percent_during(process: &MeasuredProcess, duration: Duration) -> f64 {
    let before = process.cpu_ms();
    sleep(duration);
    100.0 * (process.cpu_ms() - before) / duration.as_millis() as f64
}

fn service(dir: &TestDir, results: &mut Results) {
    const MINUTES_PER_DAY: f64 = 1440.0;
    dir.run("rm -rf store");
    let load = MixedLoad::start(dir);
    let command = format!("nsrecord {} -G {}", service_flags(), load.cgroup.path);
    let recorder = MeasuredProcess::start(dir, &command);
    sleep(Duration::from_secs(10));
    let startup_ms = recorder.cpu_ms();
    let percent = cpu_percent_during(&recorder, Duration::from_secs(50));
    let cost = recorder.stop();

    let cpus = cpu_count() as f64;
    results.add("% of the host's CPU, after 10 s", percent / cpus).at_most(0.7);
    results.add("CPU ms in those first 10 s", startup_ms);
    results.add("Peak MiB", cost.peak_mib).at_most(64.0);
    results.add("MiB a busy CPU-day", size_kib(dir, "store") / 1024.0 * MINUTES_PER_DAY / cpus);
}

/// The recorders run one at a time, since each would sample the other.
fn idle(dir: &TestDir, results: &mut Results) {
    let percent = |command: &str| {
        let recorder = MeasuredProcess::start(dir, command);
        sleep(Duration::from_secs(11));
        cpu_percent_during(&recorder, Duration::from_secs(20))
    };
    results.add("% of one CPU", percent("nsrecord -a")).at_most(0.05);
    results.add("% of one CPU that `perf -z` takes", percent(&perf_with_our_defaults()));
}

fn containers(dir: &TestDir, results: &mut Results) {
    const COUNT: u64 = 2000;
    let cgroup = Cgroup::new();
    let our_recorder = MeasuredProcess::start(dir, "nsrecord -a -g --docker-root $PWD/docker");
    let perf = MeasuredProcess::start(dir, &perf_with_our_defaults());
    sleep(STARTUP);
    run_containers(dir, &cgroup, COUNT, Duration::from_secs(10));
    let ours = our_recorder.stop();
    let perfs = perf.stop();

    let listed = dir.containers(&format!("--cgroup {}", cgroup.path));
    let missing = COUNT as f64 - listed.len() as f64;
    let unnamed = listed.iter().filter(|container| container["image"].is_null()).count();
    results
        .add("Records lost, and containers missing", totals(dir, "out.bin").lost + missing)
        .at_most(0.0);
    results.add("Gone before their names were read", unnamed as f64);
    results
        .add("KiB, to `perf -z`", size_kib(dir, "out.bin"))
        .versus(size_kib(dir, "packed"))
        .at_most(0.33);
    results.add("CPU ms, to `perf -z`", ours.cpu_ms).versus(perfs.cpu_ms);
}

/// Returns the microseconds that a fork, an exit and a wait take beside this recorder, if any.
fn micros_per_fork(dir: &TestDir, recorder_command: Option<&str>) -> f64 {
    const FORKS: u32 = 20_000;
    let recorder = recorder_command.map(|command| MeasuredProcess::start(dir, command));
    sleep(STARTUP);
    let start = Instant::now();
    dir.run_workload(&format!("cpu 0 repeat {FORKS} (fork ())"));
    let micros = (start.elapsed() / FORKS).as_secs_f64() * 1e6;
    if let Some(recorder) = recorder {
        recorder.stop();
    }
    micros
}

fn fork(dir: &TestDir, results: &mut Results) {
    let alone = micros_per_fork(dir, None);
    let ours = micros_per_fork(dir, Some("nsrecord -a"));
    let perfs = micros_per_fork(dir, Some(&perf_with_our_defaults()));
    results.add("µs to fork, exit and wait, to no recorder", ours).versus(alone);
    results.add("The same, to `perf -z`", ours).versus(perfs);
}

fn start(dir: &TestDir, results: &mut Results) {
    let cgroup = Cgroup::new();
    let children: Vec<String> = (0..2000).map(|index| cgroup.child(&index.to_string())).collect();
    let mut script = String::new();
    for child in &children {
        script += &format!("workload join {child} run sleep 1000 &\n");
    }
    dir.write("sleepers", script + "wait");
    let _sleepers = dir.spawn("sh sleepers");
    let has_a_process = |child: &String| {
        std::fs::read(format!("{child}/cgroup.procs")).is_ok_and(|pids| !pids.is_empty())
    };
    wait_until("all have joined", || children.iter().all(has_a_process));
    sleep(STARTUP);

    let ours = cost_of(dir, "nsrecord -a -- true");
    let perfs = cost_of(dir, &format!("{PERF} -e cpu-clock -F 99 -o plain -- true"));
    results.add("CPU ms, to `perf`", ours.cpu_ms).versus(perfs.cpu_ms).at_most(0.6);
}

/// Records about two million samples into each of `NAME.storm` and `NAME.mixed`.
fn record_report_inputs(dir: &TestDir, name: &str, command: &str) {
    let recorder =
        MeasuredProcess::start(dir, &format!("{command} -e {MARKER_TRACEPOINT} -o {name}.storm"));
    sleep(STARTUP);
    emit_on_every_cpu(dir, 2_000_000 / cpu_count() as u64);
    recorder.stop();

    let _load = MixedLoad::start(dir);
    let hertz = 40_000 / cpu_count();
    cost_of(dir, &format!("{command} -e cpu-clock -F {hertz} -o {name}.mixed -- sleep 50"));
}

/// The first run records the inputs, and all runs read those.
fn report(dir: &TestDir, results: &mut Results) {
    if !dir.path("ours.storm").exists() {
        record_report_inputs(dir, "ours", "nsrecord -a -g");
        record_report_inputs(dir, "perfs", &format!("{PERF} -m 32M"));
    }
    for load in ["storm", "mixed"] {
        let keys = "-s cgroup,comm,sym";
        let ours = cost_of(dir, &format!("nsrecord report {keys} -i ours.{load}"));
        let perfs = cost_of(
            dir,
            &format!("perf report --stdio --no-children -g none {keys} -i perfs.{load}"),
        );

        let samples = totals(dir, &format!("ours.{load}")).samples;
        results.add(&format!("{load}: million samples"), samples / 1e6);
        results
            .add(&format!("{load}: ms, to `perf report`"), ours.wall_ms)
            .versus(perfs.wall_ms)
            .at_most(0.2);
        results
            .add(&format!("{load}: peak MiB, to the same"), ours.peak_mib)
            .versus(perfs.peak_mib)
            .at_most(0.25);
    }
}

/// The first run writes the store, and all runs read it.
fn one_minute_of_a_day(dir: &TestDir, results: &mut Results) {
    if !dir.path("day").exists() {
        day::write_store(dir);
        let rows = dir.rows("host", "-i day --time 14:02,14:03");
        assert_eq!(rows["big"], u64::from(day::CPUS) * day::HERTZ * 60);
    }
    let one_minute = cost_of(dir, "nsrecord report -s cgroup,comm -i day --time 14:02,14:03");
    let whole_day = cost_of(dir, "nsrecord report -s cgroup,comm -i day");
    results
        .add("ms for one minute, to the whole day", one_minute.wall_ms)
        .versus(whole_day.wall_ms)
        .at_most(0.02);
}

fn main() {
    let mut selected = arguments();
    selected.retain(|argument| argument.starts_with(char::is_alphabetic));
    let names = CASES.map(|case| case.name);
    assert!(selected.iter().all(|name| names.contains(&name.as_str())), "the cases are {names:?}");
    // Scripts call the workload by name, so it must exist before they start.
    workload_path();

    Results::print_header();
    for case in CASES {
        if selected.is_empty() || selected.iter().any(|name| name == case.name) {
            let dir = TestDir::new();
            let mut results = Results::default();
            for _ in 0..numeric_option("--runs", 3) {
                (case.run)(&dir, &mut results);
            }
            results.print(case.name);
        }
    }
}
