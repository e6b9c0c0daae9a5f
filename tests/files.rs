//! Reading needs no privilege, and survives anything that happens to a file.

mod support;

use nsrecord::testing::fuzz::frame;
use nsrecord::testing::stages::{Decoded, Encoding};
use nsrecord::testing::synthetic::{Rng, SyntheticHost};
use nsrecord::{Key, Missing, Recording};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::time::SystemTime;
use support::*;

const KEYS: [Key; 5] = [Key::Cgroup, Key::Comm, Key::Pid, Key::Namespaces, Key::Dso];

type Samples = BTreeMap<SystemTime, [Option<String>; 5]>;

/// Two segments of three seconds. Every second brings new processes, so each has definitions of its own.
fn small_recording() -> Vec<u8> {
    let (mut encoding, mut decoded, mut rng, mut bytes) =
        (Encoding::new("test", 0), Decoded::default(), Rng(2), Vec::new());
    for second in 0..6 {
        let (shape, time) = (
            SyntheticHost { processes: second as u32 + 1, cgroups: second + 1, stacks: 3 },
            second * 1_000_000_000,
        );
        encoding.apply(&shape.setup(time));
        decoded
            .decode(&(1..6).map(|index| shape.sample(time + index, &mut rng)).collect::<Vec<_>>());
        encoding.add(0, &decoded);
        bytes.extend(if second % 3 == 2 {
            encoding.close(time + 1_000_000_000)
        } else {
            encoding.seal(time + 1_000_000_000)
        });
    }
    bytes
}

/// Each frame's bytes, and the seconds whose samples it holds.
fn frames(bytes: &[u8]) -> Vec<(Range<usize>, usize)> {
    let (mut frames, mut at) = (Vec::new(), 0);
    while at < bytes.len() {
        let end =
            at + 68 + u32::from_le_bytes(bytes[at + 28..at + 32].try_into().unwrap()) as usize;
        frames.push((at..end, if bytes[at + 11] == 4 { 5 } else { 0 }));
        at = end;
    }
    frames
}

fn read(scene: &Scene, bytes: &[u8]) -> (Samples, Missing) {
    scene.write("file", bytes);
    let mut samples = Samples::new();
    let missing = Recording::open(scene.path("file"))
        .unwrap()
        .for_each_sample(|sample| {
            _ = samples.insert(sample.time(), KEYS.map(|key| sample.get(key)))
        })
        .unwrap();
    (samples, missing)
}

#[track_caller]
fn assert_no_wrong_name(found: &Samples, truth: &Samples) {
    for (time, values) in found {
        assert!(
            values.iter().zip(&truth[time]).all(|(value, right)| value.is_none() || value == right),
            "{values:?} for {:?}",
            truth[time]
        );
    }
}

#[test]
fn a_file_cut_at_any_byte_gives_its_whole_frames() {
    let (scene, bytes) = (Scene::new(), small_recording());
    let (truth, frames) = (read(&scene, &bytes).0, frames(&bytes));
    assert!(truth.len() == 30 && truth.values().flatten().all(Option::is_some));
    for cut in 0..bytes.len() {
        let whole: usize =
            frames.iter().filter(|(range, _)| range.end <= cut).map(|(_, samples)| samples).sum();
        let (found, missing) = read(&scene, &bytes[..cut]);
        assert_eq!(
            (found, missing.damaged_parts),
            (truth.clone().into_iter().take(whole).collect(), 0),
            "cut at {cut}"
        );
    }
}

#[test]
fn a_damaged_byte_costs_its_frame_and_gives_no_wrong_name() {
    let (scene, bytes) = (Scene::new(), small_recording());
    let truth = read(&scene, &bytes).0;
    for (range, samples) in frames(&bytes) {
        for at in range {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1 << (at % 8);
            let (found, missing) = read(&scene, &damaged);
            assert_eq!(
                (found.len(), missing.damaged_parts),
                (truth.len() - samples, 1),
                "byte {at}"
            );
            assert_no_wrong_name(&found, &truth);
        }
    }
}

#[test]
fn bytes_taken_out_anywhere_cost_only_the_frames_that_they_were_in() {
    let (scene, bytes, mut rng) = (Scene::new(), small_recording(), Rng(3));
    let (truth, frames) = (read(&scene, &bytes).0, frames(&bytes));
    for _ in 0..1000 {
        let from = rng.below(bytes.len() as u64 - 700) as usize;
        let to = from + 1 + rng.below(600) as usize;
        let intact: usize = frames
            .iter()
            .filter(|(range, _)| range.end <= from || range.start >= to)
            .map(|(_, samples)| samples)
            .sum();
        let (found, missing) = read(&scene, &[&bytes[..from], &bytes[to..]].concat());
        assert!(found.len() >= intact && missing != Missing::default(), "{from}..{to}");
        assert_no_wrong_name(&found, &truth);
    }
}

#[test]
fn damage_is_a_warning_and_only_verify_fails() {
    let (scene, mut bytes) = (Scene::new(), small_recording());
    scene.write("a.bin", &bytes);
    let at = frames(&bytes)[1].0.end - 1;
    bytes[at] ^= 1;
    scene.write("out.bin", &bytes);
    assert_has(&scene.sh("nsrecord report").ok().err, &["out.bin is damaged at byte"]);
    scene.sh("nsrecord info --verify").fails(1, &["damaged"]);
    scene.sh("nsrecord info --verify -i a.bin").ok();
    scene.sh("head -c -9 a.bin | nsrecord info --verify -i -").fails(1, &["unfinished"]);
}

#[test]
fn all_inputs_count() {
    let scene = Scene::new();
    scene.write("store/a.bin", small_recording());
    scene.write("store/b.bin", small_recording());
    scene.write("store/notes.txt", "not a recording");
    scene.sh("cat store/*.bin >both").ok();
    for inputs in
        ["-i store/a.bin -i store/b.bin", "-i both", "-i store", "-i - <both", "-i <(cat both)"]
    {
        assert_eq!(scene.rows("host", inputs), counts([("test", 60)]), "{inputs}");
    }
}

#[test]
fn wrong_input_and_wrong_usage_say_what_to_do() {
    let scene = Scene::new();
    scene.write("notes", "some text");
    scene.sh("nsrecord report -i notes").fails(1, &["notes is not a recording"]);
    scene.sh("nsrecord report -i missing").fails(1, &["cannot read missing", "nsrecord -a"]);
    scene.sh("nsrecord report -i .").fails(1, &["holds no recordings"]);
    scene.sh("nsrecord report -s cgrop").fails(2, &["Did you mean 'cgroup'"]);
    scene.sh("nsrecord reprot").fails(2, &["report"]);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let outcome = Scene::new().sh("nsrecord dump -i $PROJECT/tests/golden/v1.bin | head -1").ok();
    assert_eq!((outcome.out.lines().count(), outcome.err.as_str()), (1, ""));
}

/// A frame that claims these sizes and this codec, with checksums that hold.
fn forged(sequence: u32, stored: &[u8], codec: u8, sizes: [u32; 2]) -> Vec<u8> {
    let mut bytes = frame(2, sequence, stored);
    bytes[12] = codec;
    bytes[28..36].copy_from_slice(sizes.map(u32::to_le_bytes).as_flattened());
    let checksum = crc32fast::hash(&bytes[..64]);
    bytes[64..68].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

#[test]
fn forged_lengths_and_bombs_are_refused_under_a_memory_cap() {
    let bomb = zstd::encode_all(std::io::Read::take(std::io::repeat(0), 1 << 30), 1).unwrap();
    let (huge, size) = ([253, 255, 255, 255, 255, 255, 255, 255, 127], bomb.len() as u32);
    let many_locations = [
        &[24, 0xff, 0xff, 0x3f, 1, 252, 0xf0, 0xff, 3, 0][..],
        &[&[0xf0, 0xff, 0x0f][..], &[0; 0x3fff0]].concat().repeat(3),
        &[0; 0x40020],
    ]
    .concat();
    let cases = [
        ("size limits", forged(0, b"x", 0, [u32::MAX, u32::MAX])),
        ("size limits", forged(0, &bomb, 1, [size, 1 << 30])),
        ("malformed", forged(0, &bomb, 1, [size, 4 << 20])),
        ("malformed", frame(2, 0, &[&[6, 10, 1][..], &huge].concat())),
        ("malformed", frame(2, 0, &[&[8, 10, 1][..], &huge].concat())),
        ("malformed", frame(4, 0, &[&[32, 10, 0][..], &huge].concat())),
        ("newer nsrecord", frame(9, 0, b"")),
        (
            "damaged",
            (0..30_000).flat_map(|sequence| forged(sequence * 2, b"", 0, [1 << 20; 2])).collect(),
        ),
        ("size limits", (0..40).flat_map(|sequence| frame(2, sequence, &many_locations)).collect()),
    ];
    let scene = Scene::new();
    for (index, (reason, bytes)) in cases.into_iter().enumerate() {
        scene.write("out.bin", [bytes, small_recording()].concat());
        let outcome = scene.sh("ulimit -d 65536 -t 20; nsrecord report -s host --format csv").ok();
        assert!(
            outcome.err.contains(reason) && outcome.out.contains("test,30,"),
            "case {index}: {}{}",
            outcome.err,
            outcome.out
        );
    }
}

#[test]
fn ten_million_samples_are_read_under_a_memory_cap() {
    let (mut encoding, mut decoded, mut rng, shape) = (
        Encoding::new("test", 0),
        Decoded::default(),
        Rng(4),
        SyntheticHost { processes: 1, cgroups: 1, stacks: 1 },
    );
    encoding.apply(&shape.setup(0));
    decoded.decode(
        &(0..100_000)
            .map(|index| shape.sample(index * 1000 + rng.below(50), &mut rng))
            .collect::<Vec<_>>(),
    );
    let second = |_| {
        encoding.add(0, &decoded);
        encoding.seal(0)
    };
    let scene = Scene::new();
    scene.write("out.bin", (0..100).flat_map(second).collect::<Vec<_>>());
    assert_has(
        &scene.sh("ulimit -d 32768; nsrecord report -s comm --format csv").ok().out,
        &["app-0,10000000,"],
    );
}

/// Whether `found` has all that `expected` has. Later releases may add fields.
fn holds(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) => expected
            .iter()
            .all(|(name, value)| found.get(name).is_some_and(|other| holds(other, value))),
        (Value::Array(found), Value::Array(expected)) => {
            found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| holds(a, b))
        }
        _ => found == expected,
    }
}

#[test]
fn golden_files_of_every_format_version_open_whole() {
    let scene = Scene::new();
    let files: Vec<_> = fs::read_dir(format!("{PROJECT}/tests/golden"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().unwrap() == "bin")
        .collect();
    assert!(!files.is_empty());
    for file in files {
        let input = format!("-i {}", file.display());
        scene.sh(&format!("nsrecord info --verify {input}")).ok();
        let expected = String::from_utf8(
            zstd::decode_all(fs::File::open(file.with_extension("jsonl.zst")).unwrap()).unwrap(),
        )
        .unwrap();
        let mut found =
            scene.sh(&format!("nsrecord dump --format jsonl {input}")).json_lines().into_iter();
        for line in expected.lines() {
            let record = serde_json::from_str(line).unwrap();
            assert!(found.any(|other| holds(&other, &record)), "{line}");
        }
        // These are the counts that tests/lab/make-golden fires.
        let hits = &scene.sh(&format!("nsrecord report -s comm --format json {input}")).json()["events"]
            [1];
        let flood = 1000 - hits["lost"].as_u64().unwrap();
        assert_eq!(rows_of(hits, "comm"), counts([("cron", 11), ("web", 22), ("flood", flood)]));
    }
}
