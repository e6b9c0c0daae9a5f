//! Reading survives anything that happens to a file.

use crate::common::*;
use crate::fixtures::encoded::{SAMPLES_PER_CHUNK, two_segments};
use crate::fixtures::{GOLDEN_V1, golden_files};
use nsrecord::testing::fuzz::frame as chunk_around;
use nsrecord::testing::stages::{Decoded, Encoding};
use nsrecord::testing::synthetic::{Rng, SyntheticHost};
use nsrecord::{Key, Missing, Recording};
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::SystemTime;

const KEYS: [Key; 5] = [Key::Cgroup, Key::Comm, Key::Pid, Key::Namespaces, Key::Dso];

/// What the library reads in a file.
struct Read {
    /// The values of [`KEYS`] for each sample, by its time.
    samples: BTreeMap<SystemTime, [Option<String>; 5]>,
    missing: Missing,
}

fn read(dir: &TestDir, file: &[u8]) -> Read {
    dir.write("file", file);
    let mut samples = BTreeMap::new();
    let missing = Recording::open(dir.path("file")).unwrap().for_each_sample(|sample| {
        samples.insert(sample.time(), KEYS.map(|key| sample.get(key)));
    });
    Read { samples, missing: missing.unwrap() }
}

/// Returns the number of samples in those chunks of [`two_segments`] that satisfy `predicate`.
fn samples_in_chunks(file: &[u8], predicate: impl Fn(&chunks::Chunk) -> bool) -> usize {
    let mut chunks = chunks::split(file);
    chunks.retain(|chunk| chunk.kind == chunks::TIMELINE && predicate(chunk));
    chunks.len() * SAMPLES_PER_CHUNK
}

/// Asserts that each value in `damaged` is unknown, or the same as in `intact`.
#[track_caller]
fn assert_no_wrong_value(damaged: &Read, intact: &Read) {
    for (time, values) in &damaged.samples {
        let right_values = &intact.samples[time];
        for (value, right) in values.iter().zip(right_values) {
            assert!(value.is_none() || value == right, "{values:?} for {right_values:?}");
        }
    }
}

#[test]
fn a_file_cut_at_any_byte_has_its_complete_chunks() {
    let dir = TestDir::new();
    let file = two_segments();
    let intact = read(&dir, &file).samples;
    assert_eq!(intact.len(), 30);
    assert!(intact.values().flatten().all(Option::is_some));
    for size in 0..file.len() {
        let expected_count = samples_in_chunks(&file, |chunk| chunk.range.end <= size);
        let cut = read(&dir, &file[..size]);
        let expected: BTreeMap<_, _> = intact.clone().into_iter().take(expected_count).collect();
        assert_eq!(cut.samples, expected, "cut at {size}");
        assert_eq!(cut.missing.damaged_parts, 0, "cut at {size}");
    }
}

#[test]
fn a_damaged_byte_costs_its_chunk_and_causes_no_wrong_name() {
    let dir = TestDir::new();
    let file = two_segments();
    let intact = read(&dir, &file);
    for offset in 0..file.len() {
        let mut bytes = file.clone();
        bytes[offset] ^= 1 << (offset % 8);
        let damaged = read(&dir, &bytes);
        let expected_count = samples_in_chunks(&file, |chunk| !chunk.range.contains(&offset));
        assert_eq!(damaged.samples.len(), expected_count, "byte {offset}");
        assert_eq!(damaged.missing.damaged_parts, 1, "byte {offset}");
        assert_no_wrong_value(&damaged, &intact);
    }
}

#[test]
fn bytes_taken_out_anywhere_cost_only_the_chunks_that_they_were_in() {
    let dir = TestDir::new();
    let file = two_segments();
    let intact = read(&dir, &file);
    let mut rng = Rng(3);
    for _ in 0..1000 {
        let from = rng.below(file.len() as u64 - 700) as usize;
        let to = from + 1 + rng.below(600) as usize;
        let damaged = read(&dir, &[&file[..from], &file[to..]].concat());
        let untouched =
            samples_in_chunks(&file, |chunk| chunk.range.end <= from || chunk.range.start >= to);
        assert!(damaged.samples.len() >= untouched, "{from}..{to}");
        assert_ne!(damaged.missing, Missing::default(), "{from}..{to}");
        assert_no_wrong_value(&damaged, &intact);
    }
}

#[test]
fn damage_is_a_warning_and_only_verify_fails() {
    let dir = TestDir::new();
    let mut file = two_segments();
    dir.write("intact.bin", &file);
    let last_byte_of_second_chunk = chunks::split(&file)[1].range.end - 1;
    file[last_byte_of_second_chunk] ^= 1;
    dir.write("out.bin", &file);

    assert_contains(&dir.run("nsrecord report").stderr, &["out.bin is damaged at byte"]);
    dir.try_run("nsrecord info --verify").assert_failure(1, &["damaged"]);
    dir.run("nsrecord info --verify -i intact.bin");
    dir.try_run("head -c -9 intact.bin | nsrecord info --verify -i -")
        .assert_failure(1, &["unfinished"]);
}

#[test]
fn all_inputs_count() {
    let dir = TestDir::new();
    dir.write("store/a.bin", two_segments());
    dir.write("store/b.bin", two_segments());
    dir.write("store/notes.txt", "not a recording");
    dir.run("cat store/*.bin >both");
    for inputs in
        ["-i store/a.bin -i store/b.bin", "-i both", "-i store", "-i - <both", "-i <(cat both)"]
    {
        assert_eq!(dir.rows("host", inputs), counts([("test", 60)]), "{inputs}");
    }
}

#[test]
fn wrong_input_and_wrong_usage_say_what_to_do() {
    let dir = TestDir::new();
    dir.write("notes", "some text");
    let assert_refused = |args: &str, status: i32, phrases: &[&str]| {
        dir.try_run(&format!("nsrecord {args}")).assert_failure(status, phrases);
    };
    assert_refused("report -i notes", 1, &["notes is not a recording"]);
    assert_refused("report -i missing", 1, &["cannot read missing", "nsrecord -a"]);
    assert_refused("report -i .", 1, &["holds no recordings"]);
    assert_refused("report -s cgrop", 2, &["Did you mean 'cgroup'"]);
    assert_refused("reprot", 2, &["report"]);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let output = TestDir::new().run(&format!("nsrecord dump -i {GOLDEN_V1} | head -1"));
    assert_eq!(output.stdout.lines().count(), 1);
    assert_eq!(output.stderr, "");
}

const DEFINITIONS: u8 = 2;
const UNCOMPRESSED: u8 = 0;
const ZSTANDARD: u8 = 1;

/// What the header of a forged chunk claims.
struct Claims {
    codec: u8,
    stored_bytes: u32,
    unpacked_bytes: u32,
}

/// Returns a definitions chunk around `stored` whose header makes `claims`, with valid checksums.
fn forged_chunk(sequence: u32, stored: &[u8], claims: Claims) -> Vec<u8> {
    let mut chunk = chunk_around(DEFINITIONS, sequence, stored);
    chunk[12] = claims.codec;
    chunk[28..32].copy_from_slice(&claims.stored_bytes.to_le_bytes());
    chunk[32..36].copy_from_slice(&claims.unpacked_bytes.to_le_bytes());
    let header_checksum = crc32fast::hash(&chunk[..64]);
    chunk[64..68].copy_from_slice(&header_checksum.to_le_bytes());
    chunk
}

/// Asserts that a reader with 64 MiB and 20 s of CPU skips `forged` for `reason`, and reads on.
#[track_caller]
fn assert_skipped(forged: &[u8], reason: &str) {
    let dir = TestDir::new();
    dir.write("out.bin", [forged, &two_segments()].concat());
    let output = dir.run("ulimit -d 65536 -t 20; nsrecord report -s host --format csv");
    assert_contains(&output.stderr, &[reason]);
    assert_contains(&output.stdout, &["test,30,"]);
}

#[test]
fn forged_chunk_sizes_are_refused_under_a_memory_cap() {
    let huge = Claims { codec: UNCOMPRESSED, stored_bytes: u32::MAX, unpacked_bytes: u32::MAX };
    assert_skipped(&forged_chunk(0, b"x", huge), "size limits");

    // Each of these headers claims the next 15,000 as its payload.
    let mut headers = Vec::new();
    for index in 0..30_000 {
        let claims = Claims { codec: UNCOMPRESSED, stored_bytes: 1 << 20, unpacked_bytes: 1 << 20 };
        headers.extend(forged_chunk(2 * index, b"", claims));
    }
    assert_skipped(&headers, "damaged");
}

#[test]
fn a_compression_bomb_is_refused_under_a_memory_cap() {
    let gibibyte_of_zeros = std::io::Read::take(std::io::repeat(0), 1 << 30);
    let bomb = zstd::encode_all(gibibyte_of_zeros, 1).unwrap();
    let claiming = |unpacked_bytes: u32| {
        let stored_bytes = bomb.len() as u32;
        forged_chunk(0, &bomb, Claims { codec: ZSTANDARD, stored_bytes, unpacked_bytes })
    };
    assert_skipped(&claiming(1 << 30), "size limits");
    assert_skipped(&claiming(4 << 20), "malformed");
}

#[test]
fn forged_counts_in_records_are_refused_under_a_memory_cap() {
    // A record of 10 bytes, whose second field is a size or a count of 2^63 - 1.
    let with_huge_field = |record_kind: u8, first_field: u8| {
        [&[record_kind, 10, first_field, 253][..], &i64::MAX.to_le_bytes()].concat()
    };
    let [comm, namespace_sets, samples] = [6, 8, 32];
    assert_skipped(&chunk_around(DEFINITIONS, 0, &with_huge_field(comm, 1)), "malformed");
    assert_skipped(&chunk_around(DEFINITIONS, 0, &with_huge_field(namespace_sets, 1)), "malformed");
    assert_skipped(&chunk_around(chunks::TIMELINE, 0, &with_huge_field(samples, 0)), "malformed");
}

#[test]
fn too_many_definitions_are_refused_under_a_memory_cap() {
    const LOCATION_COUNT: usize = 0x3fff0;
    // The kind 24, a size of 2^20 - 1, the first id 1, and that count.
    let mut locations = vec![24, 0xff, 0xff, 0x3f, 1, 252, 0xf0, 0xff, 3, 0];
    for _ in 0..3 {
        // A column of that size, full of zeros.
        locations.extend([0xf0, 0xff, 0x0f]);
        locations.resize(locations.len() + LOCATION_COUNT, 0);
    }
    locations.resize(4 + (1 << 20) - 1, 0);
    let chunks = (0..40).flat_map(|sequence| chunk_around(DEFINITIONS, sequence, &locations));
    assert_skipped(&chunks.collect::<Vec<u8>>(), "size limits");
}

#[test]
fn an_unknown_critical_chunk_asks_for_a_newer_reader() {
    let unknown_odd_kind = 9;
    assert_skipped(&chunk_around(unknown_odd_kind, 0, b""), "newer nsrecord");
}

#[test]
fn ten_million_samples_are_read_under_a_memory_cap() {
    let host = SyntheticHost { processes: 1, cgroups: 1, stacks: 1 };
    let mut rng = Rng(4);
    let mut encoding = Encoding::new("test", 0);
    encoding.apply(&host.setup(0));
    let records: Vec<_> =
        (0..100_000).map(|index| host.sample(index * 1000 + rng.below(50), &mut rng)).collect();
    let mut decoded = Decoded::default();
    decoded.decode(&records);
    let mut file = Vec::new();
    for _ in 0..100 {
        encoding.add(0, &decoded);
        file.extend(encoding.seal(0));
    }

    let dir = TestDir::new();
    dir.write("out.bin", file);
    let output = dir.run("ulimit -d 32768; nsrecord report -s comm --format csv");
    assert_contains(&output.stdout, &["app-0,10000000,"]);
}

/// Returns whether `found` has all that `expected` has. Later releases may add fields.
fn includes(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) => expected
            .iter()
            .all(|(name, value)| found.get(name).is_some_and(|other| includes(other, value))),
        (Value::Array(found), Value::Array(expected)) => {
            found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| includes(a, b))
        }
        _ => found == expected,
    }
}

#[test]
fn golden_files_of_every_format_version_read_completely() {
    let dir = TestDir::new();
    for golden in golden_files() {
        let input = format!("-i {}", golden.path.display());
        dir.run(&format!("nsrecord info --verify {input}"));
        let mut found = dir.dump(&input).into_iter();
        for expected in &golden.dump {
            assert!(found.any(|record| includes(&record, expected)), "{expected}");
        }

        // These are the functions and the counts of what tests/lab/make-golden runs.
        if golden.path.ends_with("v1-runtimes.bin") {
            let functions = dir.rows("dso,sym", &input);
            for row in
                ["[python]|Cart.dedupe", "[java]|shop.Truth$Pricing.run", "[javascript]|buildFeed"]
            {
                assert!(functions.contains_key(row), "{row}: {functions:?}");
            }
            continue;
        }
        let hits = &dir.report(&format!("-s comm {input}"))["events"][1];
        if golden.path.ends_with("v1-thinned.bin") {
            let by_workload = &dir.report(&format!("-s workload {input}"))["events"][1];
            let rows = event_rows(by_workload, "workload");
            assert_eq!((rows["cron.service"], rows["web"]), (11, 22));
            continue;
        }
        if golden.path.ends_with("v1-cut.bin") {
            assert_eq!(event_rows(hits, "comm"), counts([("web", 22)]));
            continue;
        }
        let flood = 1000 - number(&hits["lost"]);
        assert_eq!(event_rows(hits, "comm"), counts([("cron", 11), ("web", 22), ("flood", flood)]));
    }
}
