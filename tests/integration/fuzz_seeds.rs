//! The body of each fuzz target survives its seeds, and a fixed series of mutations of them.
//!
//! A target's seeds are the files in `fuzz/seeds/TARGET/` and those that are generated here. To add
//! one, such as an input that the fuzzer found, put it in that directory. The tests leave all seeds
//! in `target/tmp/fuzz-seeds/TARGET/`, as a corpus for `cargo fuzz run`.

use crate::common::*;
use crate::fixtures::perf_data::{self, Event, Mapping, PerfData, Sample, field, kind, process};
use crate::fixtures::{GOLDEN_V1, shop};
use nsrecord::Recording;
use nsrecord::testing::fuzz;
use nsrecord::testing::synthetic::{self, Rng};
use object::{Object, ObjectSegment};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// Inputs by name.
type Seeds = BTreeMap<String, Vec<u8>>;

fn committed_seeds(target: &str) -> Seeds {
    let mut seeds = Seeds::new();
    let entries = fs::read_dir(format!("{PROJECT_DIR}/fuzz/seeds/{target}"));
    for entry in entries.into_iter().flatten() {
        let entry = entry.unwrap();
        seeds.insert(entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
    }
    seeds
}

/// Returns `seed` with up to four changes. Most keep its size, so that offsets in it stay valid.
fn mutate(seed: &[u8], rng: &mut Rng) -> Vec<u8> {
    const EXTREMES: [u64; 6] = [0, 1, 0x7f, u32::MAX as u64, i64::MAX as u64, u64::MAX];
    let mut bytes = seed.to_vec();
    for _ in 0..=rng.below(4) {
        if bytes.len() < 8 {
            break;
        }
        let at = rng.below(bytes.len() as u64 - 7) as usize;
        let elsewhere = rng.below(bytes.len() as u64 - 7) as usize;
        match rng.below(16) {
            0 => bytes.truncate(at),
            1 => drop(bytes.remove(at)),
            2 => bytes.insert(at, rng.below(256) as u8),
            3..6 => bytes.copy_within(elsewhere..elsewhere + 8, at),
            6..9 => {
                let size = 1 << rng.below(4);
                let value = EXTREMES[rng.below(EXTREMES.len() as u64) as usize].to_le_bytes();
                bytes[at / size * size..][..size].copy_from_slice(&value[..size]);
            }
            9..12 => bytes[at] = rng.below(256) as u8,
            _ => bytes[at] ^= 1 << rng.below(8),
        }
    }
    bytes
}

/// Runs `body` on each of the target's seeds, and on `mutations` variants of each.
///
/// An input on which it panics is left in `target/tmp/`.
fn run_target(target: &str, body: fn(&[u8]), generated: Seeds, mutations: usize) {
    let output_dir = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let corpus = output_dir.join("fuzz-seeds").join(target);
    fs::create_dir_all(&corpus).unwrap();
    let mut seeds = committed_seeds(target);
    seeds.extend(generated);
    assert!(!seeds.is_empty(), "{target} has no seeds");
    for (name, seed) in seeds {
        fs::write(corpus.join(&name), &seed).unwrap();
        let mut rng = Rng(1402);
        for round in 0..=mutations {
            let input = if round == 0 { seed.clone() } else { mutate(&seed, &mut rng) };
            if std::panic::catch_unwind(|| body(&input)).is_err() {
                let path = output_dir.join(format!("crash-{target}-{name}-{round}"));
                fs::write(&path, input).unwrap();
                panic!("{target} fails on {}", path.display());
            }
        }
    }
}

/// Returns the number of samples that the library reads in `file`, which must have no damage.
fn count_samples(file: &[u8]) -> u64 {
    let dir = TestDir::new();
    dir.write("seed", file);
    let mut count = 0;
    let missing = Recording::open(dir.path("seed")).unwrap().for_each_sample(|_| count += 1);
    assert_eq!(missing.unwrap().damaged_parts, 0);
    count
}

/// Returns the eight bytes with which an input of the target `records` chooses the sample fields.
fn layout_prefix(fields: u64) -> Vec<u8> {
    const HAS_SAMPLE_ID: u64 = 1 << 31;
    (fields | HAS_SAMPLE_ID).to_le_bytes().into()
}

/// Returns a kernel record as the target `records` takes it for the tracker and the encoder: two
/// bytes with its kind, its size in words and its upper flags, and then its body.
fn packed_record(record: &[u8]) -> Vec<u8> {
    let (header, body) = record.split_at(8);
    let kind = u16::from(header[0]);
    let words = body.len() as u16 / 8;
    assert!(kind < 32 && words < 32);
    let upper_flags = u16::from_le_bytes([header[4], header[5]]) & 0xe000;
    [&(kind | words << 5 | upper_flags).to_le_bytes(), body].concat()
}

#[test]
fn records() {
    let mut seeds = Seeds::new();
    let life_of_a_process = [
        synthetic::cgroup(0, 9, "/docker/a"),
        synthetic::fork(0, 40, 1),
        synthetic::namespaces(0, 40, 1, &[1, 2, 3, 4, 5, 6, 7]),
        synthetic::exec(0, 40, "app"),
        synthetic::map(0, 40, 0x40_0000, 0x1000, "/app"),
        synthetic::map(0, 40, 0x50_0000, 0x1000, "//anon"),
        synthetic::sample(0, 40, 9, &[0x40_0010, 0x50_0020]),
        synthetic::namespaces(0, 40, 40, &[11, 2, 3, 4, 5, 6, 7]),
        synthetic::sample(0, 40, 9, &[0x40_0010]),
        synthetic::exit(0, 40),
    ];
    let mut packed = layout_prefix(field::TID | field::TIME);
    packed.extend(life_of_a_process.iter().flat_map(|record| packed_record(record)));
    seeds.insert("life-of-a-process".into(), packed);

    // The target also reads its input as the contents of a ring.
    let usual = Event::cpu_clock().fields;
    let unusual = field::ADDR | field::READ | field::RAW | field::BRANCH_STACK | field::STACK_USER;
    for (name, fields) in [("ring-of-samples", usual), ("ring-of-large-samples", usual | unusual)] {
        let mut perf = PerfData::new(vec![Event { fields, ..Event::cpu_clock() }]);
        for time in 1..4 {
            perf.sample(Sample { payload: shop::ORDER_PAYLOAD, ..Sample::new(time, process(40)) });
        }
        seeds.insert(name.into(), [layout_prefix(fields), perf.records.concat()].concat());
    }
    run_target("records", fuzz::records, seeds, 1500);
}

/// Returns the first segment of `file` as the target `frames` takes it past the checksums: the size
/// of the definitions in two bytes, the definitions, and the records of one timeline chunk.
fn payloads_seed(file: &[u8], timeline_index: usize) -> Vec<u8> {
    const DEFINITIONS: u8 = 2;
    let mut definitions = Vec::new();
    let mut timelines = Vec::new();
    for chunk in chunks::split(file) {
        let stored = &file[chunk.range][chunks::HEADER_BYTES..];
        let payload = zstd::decode_all(stored).unwrap_or_else(|_| stored.into());
        match chunk.kind {
            DEFINITIONS => definitions.extend(payload),
            chunks::TIMELINE => timelines.push(payload),
            _ => break,
        }
    }
    let timeline = &timelines[timeline_index];
    let rebuilt =
        [fuzz::frame(DEFINITIONS, 0, &definitions), fuzz::frame(chunks::TIMELINE, 1, timeline)];
    assert!(count_samples(&rebuilt.concat()) > 0);
    let size = u16::try_from(definitions.len()).unwrap();
    [&size.to_le_bytes()[..], &definitions, timeline].concat()
}

#[test]
fn frames() {
    let shop = shop::recording();
    let seeds = Seeds::from([
        ("golden-payloads".into(), payloads_seed(&fs::read(GOLDEN_V1).unwrap(), 1)),
        ("shop-payloads-with-a-tracepoint".into(), payloads_seed(&shop, 1)),
        ("shop-payloads-with-a-loss".into(), payloads_seed(&shop, 2)),
        ("shop-payloads-with-a-gap".into(), payloads_seed(&shop, 3)),
        ("shop".into(), shop),
        ("compressed".into(), fs::read(GOLDEN_V1).unwrap()),
    ]);
    run_target("frames", fuzz::frames, seeds, 100);
}

#[test]
fn perf_data() {
    let perf = perf_data::every_kind_of_record();
    let seeds = Seeds::from([
        ("file".into(), perf.file()),
        ("pipe".into(), perf.pipe()),
        ("unfinished".into(), perf.unfinished_file()),
        ("compressed".into(), perf.compressed(kind::COMPRESSED).file()),
        ("compressed-and-padded".into(), perf.compressed(kind::COMPRESSED2).pipe()),
    ]);
    for (name, seed) in &seeds {
        assert_eq!(count_samples(seed), perf_data::EVERY_KIND_SAMPLES, "{name}");
    }
    run_target("perf_data", fuzz::perf_data, seeds, 300);
}

/// Returns the name that nsrecord finds in the ELF file `binary` for its entry point.
fn name_of_entry_point(binary: &[u8]) -> String {
    const MAPPED_AT: u64 = 0x7000_0000;
    let parsed = object::File::parse(binary).unwrap();
    let entry = parsed.entry();
    let mut segments = parsed.segments();
    let code = segments.find(|segment| entry - segment.address() < segment.size()).unwrap();
    let entry_offset = entry - code.address() + code.file_range().0;

    let mut perf = PerfData::new(vec![Event::cpu_clock()]);
    let path = "/nonexistent/seed";
    perf.build_ids.insert(path.into(), parsed.build_id().unwrap().unwrap().into());
    let size = binary.len() as u64;
    perf.mmap(1, 40, Mapping { start: MAPPED_AT, size, offset: 0, path, inode: 1, build_id: None });
    perf.sample(Sample {
        user_stack: vec![MAPPED_AT + entry_offset],
        ..Sample::new(2, process(40))
    });

    let dir = TestDir::new();
    dir.write("perf.data", perf.file());
    dir.write("debug/seed", binary);
    dir.rows("sym", "-i perf.data --debug-dir debug").into_keys().next().unwrap()
}

#[test]
fn elf() {
    let committed = committed_seeds("elf");
    for name in [
        "symtab-and-plt",
        "dynsym-and-ibt-plt",
        "i386",
        "static-without-eh-frame-hdr",
        "go-table",
        "mini-debug-info",
    ] {
        assert_eq!(name_of_entry_point(&committed[name]), "seed_entry", "{name}");
    }
    run_target("elf", fuzz::elf, Seeds::new(), 2000);
}

#[test]
fn symbol_lists() {
    run_target("symbol_lists", fuzz::symbol_lists, Seeds::new(), 3000);
}
