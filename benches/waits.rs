//! Measures how accurate waits are, and what waits and counters cost. It needs root.
//!
//! `cargo bench --bench waits -- [accuracy] [crowd] [workload] [agent] [counters]`. Without a name
//! it runs all, in about half an hour. `BENCH_SECONDS` changes the length of a run from 60, and
//! `BENCH_TRIAL` selects the kinds of wait by a part of their name.

#[path = "../tests/support/common/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod common;
#[path = "../tests/support/live/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod live;

use common::TestDir;
use live::waits::{Share, trials};
use live::{Cgroup, Process};
use nix::sys::signal::Signal;
use std::fs;
use std::thread::sleep;
use std::time::Duration;

const SERVICE_FLAGS: &str = "-F 49 --call-graph dwarf";
const WARM_UP: Duration = Duration::from_secs(12);
const SECONDS_A_DAY: f64 = 86_400.0;
const MIB: f64 = 1_048_576.0;

fn main() {
    let mut names: Vec<String> = std::env::args().skip(1).collect();
    names.retain(|name| !name.starts_with('-'));
    let wants = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    let seconds = std::env::var("BENCH_SECONDS").map_or(60, |text| text.parse().unwrap());
    let dir = TestDir::new();
    dir.compile_waits();
    if wants("accuracy") {
        print_accuracy(&dir, seconds, 0);
    }
    if wants("crowd") {
        print_accuracy(&dir, seconds, 5000);
    }
    if wants("workload") {
        print_workload_cost(&dir, seconds);
    }
    if wants("agent") {
        print_cost_of_waits(&dir, seconds);
    }
    if wants("counters") {
        print_cost_of_counters(&dir, seconds);
    }
}

fn print_accuracy(dir: &TestDir, seconds: u32, idle_threads: u32) {
    println!("\n| Wait, among {idle_threads} idle threads | By state, % | By function, % |");
    println!("|---|---|---|");
    let cell = |shares: &[Share]| {
        let describe = |Share { name, truth, estimate }: &Share| {
            format!("{name} {:.1} for {:.1}", 100.0 * estimate, 100.0 * truth)
        };
        shares.iter().map(describe).collect::<Vec<_>>().join(", ")
    };
    let only = std::env::var("BENCH_TRIAL").unwrap_or_default();
    for trial in trials().into_iter().filter(|trial| trial.name.contains(&only)) {
        let found = trial.run(dir, seconds, idle_threads);
        println!("| {} | {} | {} |", trial.name, cell(&found.by_state), cell(&found.by_function));
    }
}

fn cpu_count() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

/// Prints how much longer a round of a ping-pong takes with `--waits`, by the median of pairs.
fn print_workload_cost(dir: &TestDir, pairs: u32) {
    println!("\n| Work in a round | Switches a second | CPU time a round with `--waits` |");
    println!("|---|---|---|");
    for work_us in [120, 0] {
        let cgroup = Cgroup::new();
        let rounds_with = |flags: &str| {
            let recorder = dir.start_recorder(&format!("-G {} --stats off {flags}", cgroup.path));
            let command = format!("taskset -c 0 ./waits pingpong 1 {work_us}");
            let account = dir.run(&format!("workload join {} run {command}", cgroup.dir)).json();
            recorder.stop();
            let field = |name: &str| account[name].as_f64().unwrap();
            (field("rounds"), field("cpu") / field("rounds"))
        };
        let (mut ratios, mut switches) = (Vec::new(), 0.0);
        for _ in 0..pairs {
            let (rounds, without) = rounds_with(SERVICE_FLAGS);
            ratios.push(rounds_with(&format!("{SERVICE_FLAGS} --waits")).1 / without);
            switches = 2.0 * rounds;
        }
        ratios.sort_by(f64::total_cmp);
        let percent = 100.0 * (ratios[ratios.len() / 2] - 1.0);
        println!("| {work_us} µs | {switches:.0} | {percent:+.1}% |");
    }
}

/// What a warm recorder uses.
struct Use {
    cores: f64,
    mib_a_day: f64,
}

fn cpu_seconds_of(process: &Process) -> f64 {
    let threads = fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().flatten();
    let stats = threads.flat_map(|thread| fs::read_to_string(thread.path().join("schedstat")));
    stats.map(|text| text.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum()
}

/// Returns the use of `process` over `seconds`, in which it writes below `output`.
fn measure(dir: &TestDir, process: Process, output: &str, seconds: u32) -> Use {
    let bytes = || dir.run(&format!("du -sb {output} | cut -f1")).json().as_f64().unwrap();
    sleep(WARM_UP);
    let (first_cpu, first_bytes) = (cpu_seconds_of(&process), bytes());
    sleep(Duration::from_secs(seconds.into()));
    let cores = (cpu_seconds_of(&process) - first_cpu) / f64::from(seconds);
    let mib_a_day = (bytes() - first_bytes) / MIB / f64::from(seconds) * SECONDS_A_DAY;
    process.signal(Signal::SIGINT);
    process.wait();
    Use { cores, mib_a_day }
}

/// Returns what the recorder uses with the flags `with`, beyond what it uses with `without`.
fn added_use(dir: &TestDir, cgroup: &Cgroup, with: &str, without: &str, seconds: u32) -> Use {
    let [with, without] = [with, without].map(|flags| {
        let recorder = dir.start_recorder(&format!("-G {} {flags}", cgroup.path));
        measure(dir, recorder, "out.bin", seconds)
    });
    Use { cores: with.cores - without.cores, mib_a_day: with.mib_a_day - without.mib_a_day }
}

fn print_cost_of_waits(dir: &TestDir, seconds: u32) {
    let cgroup = Cgroup::new();
    let start = |name: &str, command: &str| {
        dir.spawn(&format!("workload join {} run {command}", cgroup.child(name)))
    };
    let mut workloads =
        vec![start("pool", "./waits idle 9999 500"), start("cart", "./waits contend 9999 6")];
    for cpu in 0..cpu_count() {
        let command = format!("taskset -c {cpu} ./waits pingpong 9999 120");
        workloads.push(start(&format!("busy{cpu}"), &command));
    }
    let added =
        added_use(dir, &cgroup, &format!("{SERVICE_FLAGS} --waits"), SERVICE_FLAGS, seconds);
    let cpus = cpu_count() as f64;
    let (percent, mib) = (100.0 * added.cores / cpus, added.mib_a_day / cpus);
    println!("\nWaits: {percent:.3}% of the host, {mib:.1} MiB a CPU-day");
}

fn print_cost_of_counters(dir: &TestDir, seconds: u32) {
    let cgroup = Cgroup::new();
    dir.write(
        "start",
        r#"for mount in $(awk '$3 ~ /^cgroup/ && $4 !~ /cpuset|name=/ { print $2 }' /proc/mounts)
           do
               mkdir -p $mount$1
               echo 0 >$mount$1/cgroup.procs
           done
           exec ./waits trickle 9999 1000"#,
    );
    let start = |index: u32| dir.spawn(&format!("sh start {}/job{index}", cgroup.path));
    let _workloads: Vec<Process> = (0..500).map(start).collect();
    sleep(WARM_UP);
    let Use { cores, mib_a_day } = added_use(dir, &cgroup, "-F 1", "-F 1 --stats off", seconds);
    println!("\n500 cgroups: {:.2}% of a CPU, {mib_a_day:.1} MiB a day", 100.0 * cores);

    if dir.try_run("command -v below").status != 0 {
        println!("below is not on the PATH");
        return;
    }
    dir.write("below.conf", "log_dir = 'below'\nstore_dir = 'below/store'\n");
    let below = dir.spawn("below --config below.conf record --compress --disable-exitstats");
    let Use { cores, mib_a_day } = measure(dir, below, "below", seconds);
    println!("below record: {:.2}% of a CPU, {mib_a_day:.1} MiB a day", 100.0 * cores);
}
