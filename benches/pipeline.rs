//! The cost of a sample in each stage: `cargo bench --bench pipeline`.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use nsrecord::testing::stages::{Decoded, Encoding, MemoryRing};
use nsrecord::testing::synthetic::{Rng, SyntheticHost};
use std::hint::black_box;
use std::time::{Duration, Instant};

const SAMPLES: u64 = 10_000;

fn stages(criterion: &mut Criterion) {
    let mut rng = Rng(1);
    let records: Vec<Vec<u8>> = (0..SAMPLES)
        .map(|index| SyntheticHost::TYPICAL.sample(index * 100_000 + rng.below(4000), &mut rng))
        .collect();
    let mut group = criterion.benchmark_group("sample");
    group.throughput(Throughput::Elements(SAMPLES));

    let (mut ring, bytes) = (MemoryRing::new(4 << 20), records.concat());
    let mut fill_and_drain = || {
        assert!(ring.push(&bytes));
        let began = Instant::now();
        ring.drain(|body| _ = black_box(body));
        began.elapsed()
    };
    group.bench_function("drain", |bencher| {
        bencher.iter_custom(|rounds| (0..rounds).map(|_| fill_and_drain()).sum::<Duration>())
    });

    let mut decoded = Decoded::default();
    group.bench_function("decode", |bencher| bencher.iter(|| decoded.decode(&records)));

    decoded.decode(&records);
    let mut encoding = Encoding::new("bench", 0);
    encoding.apply(&SyntheticHost::TYPICAL.setup(0));
    group.bench_function("encode", |bencher| {
        bencher.iter(|| {
            encoding.add(0, &decoded);
            encoding.seal(0)
        });
    });
}

criterion_group!(benches, stages);
criterion_main!(benches);
