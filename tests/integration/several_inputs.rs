//! Several inputs read as one: in time order, with each segment once and with the same names.

use crate::common::*;
use crate::fixtures::perf_data::{EVERY_KIND_SAMPLES, every_kind_of_record};
use crate::fixtures::recording::{Cgroup, Origin, SegmentWriter, Task};
use crate::fixtures::{MILLISECOND, SECOND, TWO_PM, shop};
use serde_json::Value;

/// Returns a directory with the shop's recording as `out.bin`, and with copies and parts of it.
fn dir_with_copies() -> TestDir {
    let dir = shop::dir();
    let file = shop::recording();
    let mut data = chunks::split(&file);
    data.retain(|chunk| chunk.kind == chunks::TIMELINE);
    dir.write("store/a.bin", &file);
    dir.write("twice.bin", file.repeat(2));
    dir.write("head.bin", &file[..data[2].range.end + 9]);
    dir.write("tail.bin", &file[data[1].range.start..]);
    for (name, offset) in [("no-names.bin", 100), ("no-second.bin", data[1].range.end - 1)] {
        let mut damaged = file.clone();
        damaged[offset] ^= 1;
        dir.write(name, damaged);
    }
    dir
}

const REPEATED_INPUTS: [&str; 8] = [
    "-i out.bin -i out.bin",
    "-i store -i out.bin",
    "-i store -i store/a.bin -i store",
    "-i twice.bin",
    "-i head.bin -i out.bin",
    "-i <(cat head.bin out.bin)",
    "-i tail.bin -i head.bin",
    "-i no-names.bin -i no-second.bin",
];

#[test]
fn a_segment_counts_once_in_every_command_however_it_is_repeated() {
    let dir = dir_with_copies();
    for command in [
        "report -g -n | grep -v '^# Note'",
        "containers",
        "dump",
        "export --format folded -o -",
        "export --format flamegraph -o -",
        "export --format perf -o - | cksum",
    ] {
        let run = |inputs: &str| {
            let (subcommand, rest) = command.split_once(' ').unwrap_or((command, ""));
            dir.run(&format!("nsrecord {subcommand} {inputs} {rest}")).stdout
        };
        let once = run("-i out.bin");
        for inputs in REPEATED_INPUTS {
            assert_eq!(run(inputs), once, "{command} {inputs}");
        }
    }
    for (index, inputs) in REPEATED_INPUTS.iter().enumerate() {
        let info = dir.info(inputs);
        assert_eq!(info["segments"], 1, "{inputs}");
        assert_eq!(info["events"][0]["lost"], shop::LOST_SAMPLES, "{inputs}");
        assert_contains(&info["notices"].to_string(), &["more than once, and it counts once"]);
        for format in ["pprof", "parquet"] {
            let export = format!("nsrecord export --format {format} -o {format}{index} {inputs}");
            assert_contains(&dir.run(&export).stderr, &[" 24 samples to"]);
        }
    }
}

#[test]
fn verify_finds_damage_in_a_copy_that_is_not_needed() {
    dir_with_copies()
        .try_run("nsrecord info --verify -i out.bin -i no-second.bin")
        .assert_failure(1, &["no-second.bin is damaged"]);
}

#[test]
fn a_perf_data_counts_once_too() {
    let dir = TestDir::new();
    dir.write("perf.data", every_kind_of_record().file());
    assert_eq!(dir.dump_samples(&"-i perf.data ".repeat(20)).len() as u64, EVERY_KIND_SAMPLES);
}

#[test]
fn different_segments_with_one_id_both_count() {
    let dir = shop::dir();
    dir.write("other.bin", shop::recording_of(Origin { host: "node-2", ..shop::ORIGIN }));
    assert_eq!(
        dir.rows("host", "-i out.bin -i other.bin"),
        counts([("node-1", 22), ("node-2", 22)])
    );
}

#[test]
fn dump_is_in_time_order_across_any_number_of_hosts() {
    // This is more than are kept in memory at once.
    const HOSTS: u64 = 30;
    let dir = TestDir::new();
    for index in 0..HOSTS {
        let host = format!("node-{index}").leak();
        let unix_start = TWO_PM + index * 7 % HOSTS * 33 * MILLISECOND;
        let origin =
            Origin { segment_id: index << 8, run: index, host, unix_start, ..shop::ORIGIN };
        dir.write(&format!("fleet/{index}.bin"), shop::recording_of(origin));
    }
    for inputs in ["-i fleet", "-i <(cat fleet/*)"] {
        let records = dir.dump(inputs);
        assert!(records.is_sorted_by_key(|record| record["time"].as_str()), "{inputs}");
        for index in [0, 17, 29] {
            let host = format!("node-{index}");
            let mut alone = dir.dump(&format!("-i fleet/{index}.bin"));
            for record in &mut alone {
                record["host"] = host.as_str().into();
            }
            let mixed: Vec<&Value> =
                records.iter().filter(|record| record["host"] == *host).collect();
            assert_eq!(mixed, Vec::from_iter(&alone), "{host}");
        }
    }
    assert_contains(&dir.run("nsrecord dump -i fleet").stdout, &[" host=node-17\n"]);
}

#[test]
fn the_names_of_namespaces_do_not_change_with_the_window() {
    static SANDBOX: Cgroup =
        Cgroup { path: "/sandbox", kernel_id: 60, created: None, removed: None, container: None };
    static TASK: Task = Task { cgroup: &SANDBOX, ..shop::NGINX };
    let dir = TestDir::new();
    // Each run has new namespaces with the same inodes.
    for run in 0..3 {
        let unix_start = TWO_PM + run * 60 * SECOND;
        let origin = Origin { segment_id: run << 8, run, unix_start, ..shop::ORIGIN };
        let mut writer = SegmentWriter::new(origin, &[&shop::CPU_CLOCK]);
        writer.sample(&shop::clock_sample(1, 0, &TASK, &[]));
        writer.seal(shop::START + SECOND);
        dir.write(&format!("store/{run}.bin"), writer.finish());
    }
    let all = dir.rows("netns,container", "-i store");
    let names: Vec<&String> = all.keys().collect();
    assert!(names[0].starts_with("2001#2|ns-") && names[1].starts_with("2001#3|ns-"), "{names:?}");
    for (window, name) in [("14:01,14:02", names[0]), ("14:02,", names[1]), (",14:01", names[2])] {
        let (inode, container) = name.split_once('|').unwrap();
        let filters = format!("--time {window} --ns 'net:{inode}' --container {container}");
        assert_eq!(
            dir.rows("netns,container", &format!("-i store {filters}")),
            counts([(name, 1)])
        );
    }
}
