//! How the writer's cost grows, and where it saturates: `cargo bench --bench scaling`. It needs no privilege.

use nsrecord::testing::harness::{Cpu, PipelineHarness, now};
use nsrecord::testing::synthetic::{Rng, SyntheticHost};

const SECOND: u64 = 1_000_000_000;
const SECONDS: u64 = 5;
/// Where a sample's record has its time.
const TIME_AT: usize = 24;

/// Plays the kernel and the reader of one CPU. Gives how many samples it made.
fn feed(mut cpu: Cpu, records: &[Vec<u8>], rate: u64, seed: u64) -> u64 {
    // A reader wakes when its ring is a quarter full.
    let (interval, quarter) = (SECOND / rate, (256 << 10) / records[0].len() as u64);
    let (mut rng, mut next, mut made) = (Rng(seed), now(), 0);
    let (end, mut record) = (next + SECONDS * SECOND, records[0].clone());
    while now() < end {
        cpu.turn(end.min(next + quarter * interval), |ring, time| {
            next = next.max(time.saturating_sub(3 * quarter * interval));
            while next < time {
                record.copy_from_slice(&records[rng.below(records.len() as u64) as usize]);
                record[TIME_AT..TIME_AT + 8]
                    .copy_from_slice(&(next + rng.below(interval.min(4000))).to_ne_bytes());
                made += u64::from(ring.push(&record));
                next += interval;
            }
        });
    }
    made
}

fn peak_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| {
            line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok()
        })
        .unwrap()
        / 1024
}

fn run(label: &str, readers: u32, rate: u64, shape: SyntheticHost) {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), Rng(1));
    let records: Vec<Vec<u8>> = (0..100_000).map(|_| shape.sample(0, &mut rng)).collect();
    let (rig, mut cpus) = PipelineHarness::start(readers, &folder.path().join("out.bin")).unwrap();
    for record in shape.setup(now()) {
        assert!(cpus[0].sideband.push(&record));
    }
    let made: u64 = std::thread::scope(|scope| {
        let records = &records;
        let start = |(seed, cpu): (u64, Cpu)| {
            scope.spawn(move || feed(cpu, records, rate / u64::from(readers), seed))
        };
        (0..)
            .zip(cpus)
            .map(start)
            .collect::<Vec<_>>()
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    });
    let outcome = rig.stop().unwrap();
    assert_eq!(outcome.written + outcome.lost, made, "every sample is written or counted");
    println!(
        "| {label} | {readers} | {} | {:.1} | {:.0} | {:.1} | {} |",
        made / SECONDS / 1000,
        outcome.lost as f64 * 100.0 / made as f64,
        outcome.writer_cpu.as_nanos() as f64 / outcome.written as f64,
        outcome.bytes as f64 / outcome.written as f64,
        peak_mib()
    );
}

fn main() {
    let base = SyntheticHost::TYPICAL;
    let cases = [
        ("100 processes, 20 cgroups, 2,000 stacks", 2, 50_000, base),
        ("10× samples", 2, 500_000, base),
        ("10× processes", 2, 50_000, SyntheticHost { processes: 1000, ..base }),
        (
            "10× cgroups, on those processes",
            2,
            50_000,
            SyntheticHost { processes: 1000, cgroups: 200, ..base },
        ),
        ("10× stacks", 2, 50_000, SyntheticHost { stacks: 20_000, ..base }),
        ("99 Hz each", 256, 256 * 99, base),
        ("999 Hz each", 256, 256 * 999, base),
        ("9,999 Hz each", 256, 256 * 9999, base),
        ("Flat out", 256, 256 * 200_000, base),
    ];
    // Each case has a process of its own, for its peak of memory.
    if let Some(index) = std::env::args().nth(1).and_then(|index| index.parse::<usize>().ok()) {
        let (label, readers, rate, shape) = cases[index];
        return run(label, readers, rate, shape);
    }
    println!(
        "| Case | Readers | Thousand samples a second | % lost | Writer's ns a sample | Bytes a sample | Peak MiB |"
    );
    println!("|---|---|---|---|---|---|---|");
    for index in 0..cases.len() {
        assert!(
            std::process::Command::new(std::env::current_exe().unwrap())
                .arg(index.to_string())
                .status()
                .unwrap()
                .success()
        );
    }
}
