//! Measures how the writer's cost grows, and where it saturates: `cargo bench --bench scaling`.
//!
//! It needs no privilege. Threads stand in for the kernel, and fill rings in memory.

use nsrecord::testing::harness::{Cpu, PipelineHarness, now};
use nsrecord::testing::synthetic::{self, Rng, SyntheticHost};
use std::ops::Range;
use std::process::Command;

const SECOND: u64 = 1_000_000_000;
const SECONDS_PER_CASE: u64 = 5;
/// The bytes of a sample's record that hold its time.
const TIME_FIELD: Range<usize> = 24..32;
/// A reader wakes when this much is in its ring, which is a quarter of it.
const WAKEUP_BYTES: u64 = 256 << 10;

/// One row of the table.
struct Case {
    label: &'static str,
    readers: u32,
    /// The samples of all readers together.
    samples_per_second: u64,
    host: SyntheticHost,
    /// Whether samples have copies of this program's own stack, which are unwound by its tables.
    has_copies: bool,
}

fn cases() -> [Case; 10] {
    let host = SyntheticHost::TYPICAL;
    let small = |label, host| Case {
        label,
        readers: 2,
        samples_per_second: 50_000,
        host,
        has_copies: false,
    };
    let large = |label, hertz: u64| Case {
        label,
        readers: 256,
        samples_per_second: 256 * hertz,
        host,
        has_copies: false,
    };
    [
        small("100 processes, 20 cgroups, 2,000 stacks", host),
        Case { samples_per_second: 500_000, ..small("10× samples", host) },
        small("10× processes", SyntheticHost { processes: 1000, ..host }),
        small(
            "10× cgroups, on those processes",
            SyntheticHost { processes: 1000, cgroups: 200, ..host },
        ),
        small("10× stacks", SyntheticHost { stacks: 20_000, ..host }),
        large("99 Hz each", 99),
        Case { has_copies: true, ..large("99 Hz each, with copies of stacks", 99) },
        large("999 Hz each", 999),
        large("9,999 Hz each", 9999),
        large("Flat out", 200_000),
    ]
}

/// Acts as the kernel and the reader of one CPU, with random ones of `records` at `hertz`.
///
/// Returns the number of samples that it put in the ring.
fn feed(mut cpu: Cpu, records: &[Vec<u8>], hertz: u64, mut rng: Rng) -> u64 {
    let sample_interval = SECOND / hertz;
    let wakeup_interval = WAKEUP_BYTES / records[0].len() as u64 * sample_interval;
    let mut next_sample = now();
    let end = next_sample + SECONDS_PER_CASE * SECOND;
    let mut record = records[0].clone();
    let mut pushed = 0;
    while now() < end {
        cpu.turn(end.min(next_sample + wakeup_interval), |ring, time| {
            // A thread that is late skips what its ring could not have held.
            next_sample = next_sample.max(time.saturating_sub(3 * wakeup_interval));
            while next_sample < time {
                record.copy_from_slice(&records[rng.below(records.len() as u64) as usize]);
                let jitter = rng.below(sample_interval.min(4000));
                record[TIME_FIELD].copy_from_slice(&(next_sample + jitter).to_ne_bytes());
                pushed += u64::from(ring.push(&record));
                next_sample += sample_interval;
            }
        });
    }
    pushed
}

/// Returns this process's peak of resident memory.
fn peak_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
    let kib: u64 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
    kib / 1024
}

/// Returns the records of processes that are forked from this one, and samples of them.
///
/// The recorder reads this process's mappings from /proc after its first sample, which takes a tick.
fn copies_of_own_stack(host: SyntheticHost, cpus: &mut [Cpu]) -> (Vec<Vec<u8>>, Vec<Vec<u8>>) {
    const FIRST_PID: u32 = 5_000_000;
    let own_pid = std::process::id();
    let mut own_sample = synthetic::sample_of_own_stack(own_pid, 1, 0);
    let end = now() + 3 * SECOND;
    while now() < end {
        own_sample[TIME_FIELD].copy_from_slice(&now().to_ne_bytes());
        assert!(cpus[0].samples.push(&own_sample));
        let deadline = now() + SECOND / 4;
        for cpu in cpus.iter_mut() {
            cpu.turn(deadline, |_, _| {});
        }
    }
    let pids = FIRST_PID..FIRST_PID + host.processes;
    let forks = pids.clone().map(|pid| synthetic::fork(now(), pid, own_pid)).collect();
    let sample = |pid: u32| synthetic::sample_of_own_stack(pid, 1, 10 + pid as usize % 40);

    (forks, pids.map(sample).collect())
}

/// Runs one case, and prints its row.
fn run(case: &Case) {
    let dir = tempfile::tempdir().unwrap();
    let mut rng = Rng(1);
    let path = dir.path().join("out.bin");
    let (harness, mut cpus) =
        PipelineHarness::start_with(case.readers, &path, case.has_copies).unwrap();
    let (setup, records) = match case.has_copies {
        true => copies_of_own_stack(case.host, &mut cpus),
        false => {
            (case.host.setup(now()), (0..100_000).map(|_| case.host.sample(0, &mut rng)).collect())
        }
    };
    for record in setup {
        assert!(cpus[0].sideband.push(&record));
    }

    let hertz = case.samples_per_second / u64::from(case.readers);
    let pushed: u64 = std::thread::scope(|scope| {
        let records = &records;
        let mut threads = Vec::new();
        for (seed, cpu) in (0..).zip(cpus) {
            threads.push(scope.spawn(move || feed(cpu, records, hertz, Rng(seed))));
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    let outcome = harness.stop().unwrap();
    if case.has_copies {
        let info = Command::new(env!("CARGO_BIN_EXE_nsrecord"))
            .args(["info", "--json"])
            .arg(&path)
            .output();
        let info: serde_json::Value = serde_json::from_slice(&info.unwrap().stdout).unwrap();
        let event = &info["events"][0];
        eprintln!(
            "Losses and fallbacks: {}; incomplete stacks: {}",
            event["losses"], event["incomplete_stacks"]
        );
    } else {
        assert_eq!(outcome.written + outcome.lost, pushed, "every sample is written or counted");
    }

    println!(
        "| {} | {} | {} | {:.1} | {:.0} | {:.1} | {} |",
        case.label,
        case.readers,
        pushed / SECONDS_PER_CASE / 1000,
        outcome.lost as f64 * 100.0 / pushed as f64,
        outcome.writer_cpu.as_nanos() as f64 / outcome.written as f64,
        outcome.bytes as f64 / outcome.written as f64,
        peak_mib()
    );
}

fn main() {
    // Each case runs in a process of its own, which gets its index, so that it has its own peak.
    if let Some(index) = std::env::args().nth(1).and_then(|index| index.parse::<usize>().ok()) {
        run(&cases()[index]);
        return;
    }
    println!(
        "| Case | Readers | Thousand samples a second | % lost | Writer's ns a sample \
         | Bytes a sample | Peak MiB |"
    );
    println!("|---|---|---|---|---|---|---|");
    for index in 0..cases().len() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        assert!(child.arg(index.to_string()).status().unwrap().success());
    }
}
