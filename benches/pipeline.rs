//! Measures the cost of a sample in each stage: `cargo bench --bench pipeline`.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use nsrecord::testing::stages::{Decoded, Encoding, MemoryRing};
use nsrecord::testing::synthetic::{Rng, SyntheticHost};
use std::hint::black_box;
use std::time::{Duration, Instant};

const SAMPLES: u64 = 10_000;

/// Fills `ring` with `records`, and returns the time that it takes to drain it.
fn time_drain(ring: &mut MemoryRing, records: &[u8]) -> Duration {
    assert!(ring.push(records));
    let start = Instant::now();
    ring.drain(|body| {
        black_box(body);
    });
    start.elapsed()
}

fn stages(criterion: &mut Criterion) {
    let host = SyntheticHost::TYPICAL;
    let mut rng = Rng(1);
    let records: Vec<Vec<u8>> = (0..SAMPLES)
        .map(|index| host.sample(index * 100_000 + rng.below(4000), &mut rng))
        .collect();
    let mut group = criterion.benchmark_group("sample");
    group.throughput(Throughput::Elements(SAMPLES));

    let mut ring = MemoryRing::new(4 << 20);
    let ring_contents = records.concat();
    group.bench_function("drain", |bencher| {
        bencher
            .iter_custom(|rounds| (0..rounds).map(|_| time_drain(&mut ring, &ring_contents)).sum())
    });

    let mut decoded = Decoded::default();
    group.bench_function("decode", |bencher| bencher.iter(|| decoded.decode(&records)));

    decoded.decode(&records);
    let mut encoding = Encoding::new("bench", 0);
    encoding.apply(&host.setup(0));
    group.bench_function("encode", |bencher| {
        bencher.iter(|| {
            encoding.add(0, &decoded);
            encoding.seal(0)
        });
    });
}

criterion_group!(benches, stages);
criterion_main!(benches);
