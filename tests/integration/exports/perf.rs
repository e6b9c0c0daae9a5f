//! `export --format perf`.

use crate::common::*;
use crate::fixtures::perf_data::feature;
use crate::fixtures::recording::{self, BinaryKind, Origin};
use crate::fixtures::{MILLISECOND, TWO_PM, shop};
use crate::readers::perf_data::{self, Contents, Frame, Sample};
use std::collections::BTreeMap;

fn export(dir: &TestDir, output_args: &str) -> Contents {
    dir.run(&format!("nsrecord export --format perf {output_args}"));
    perf_data::read(&dir.read("perf.data"))
}

/// Returns the export as a file and as a pipe.
fn export_in_both_modes() -> [Contents; 2] {
    let dir = shop::dir();
    let file = export(&dir, "-o perf.data");
    let pipe = export(&dir, "-o - | cat >perf.data");
    assert!(!file.is_pipe && pipe.is_pipe);
    [file, pipe]
}

fn expected_frame(frame: &recording::Frame) -> Frame {
    let binary = frame.binary;
    Frame {
        address: frame.offset + if binary.kind == BinaryKind::File { binary.start } else { 0 },
        // perf expects the kernel's mapping to name the symbol at its start.
        path: binary.path.replace("[kernel.kallsyms]", "[kernel.kallsyms]_stext"),
        build_id: binary.build_id.into(),
        file_offset: frame.offset,
    }
}

fn expected_sample(sample: &recording::Sample) -> Sample {
    let task = sample.task;
    Sample {
        event: sample.event.name.into(),
        time: sample.time,
        cpu: sample.cpu,
        pid: task.pid,
        tid: task.tid,
        period: sample.event.period,
        comm: task.comm.into(),
        cgroup_id: task.cgroup.kernel_id,
        cgroup: task.cgroup.path.into(),
        // perf has no time namespace.
        namespaces: task.namespaces[..7].into(),
        frames: sample.frames.iter().map(expected_frame).collect(),
        payload: sample.payload.into(),
    }
}

fn expected_samples() -> Vec<Sample> {
    shop::samples().iter().map(expected_sample).collect()
}

#[test]
fn each_sample_comes_in_time_order_after_its_task_cgroup_and_mappings() {
    for contents in export_in_both_modes() {
        assert_eq!(contents.samples, expected_samples());
        assert_eq!(contents.parents[&200], 1);
    }
}

#[test]
fn the_host_the_events_and_the_losses_are_described() {
    for contents in export_in_both_modes() {
        assert_eq!(contents.strings[&feature::HOSTNAME], "node-1");
        assert_eq!(contents.strings[&feature::OSRELEASE], "6.1.0");
        assert_eq!(contents.strings[&feature::ARCH], "x86_64");
        assert_eq!(contents.wall_offset, Some(TWO_PM - shop::START));

        assert_eq!(contents.events.len(), 2);
        for (event, expected) in contents.events.iter().zip([&shop::CPU_CLOCK, &shop::ORDER]) {
            assert_eq!(event.name, expected.name);
            assert_eq!(u64::from(event.perf_type), expected.perf_type);
            assert_eq!(event.config, expected.perf_config);
        }
        assert_eq!(contents.events[0].rate, 100);
        assert_eq!(contents.events[1].rate, 1);
        assert_contains(&String::from_utf8_lossy(&contents.tracing_data), &[shop::ORDER_FORMAT]);
        assert_eq!(contents.lost, counts([("cpu-clock", shop::LOST_SAMPLES)]));
    }
}

#[test]
fn a_file_lists_the_build_ids_of_the_binaries_that_were_hit() {
    let mut expected = BTreeMap::new();
    for frame in shop::samples().iter().flat_map(|sample| sample.frames) {
        if frame.binary.kind != BinaryKind::Jit {
            expected.insert(frame.binary.path.to_owned(), frame.binary.build_id.to_vec());
        }
    }
    assert_eq!(export(&shop::dir(), "-o perf.data").build_ids, expected);
}

/// The window leaves out the records of the tasks and their mappings, so addresses may change.
#[test]
fn a_window_leaves_no_sample_without_its_task_or_its_binaries() {
    let mut found = export(&shop::dir(), "-o perf.data --since 14:00:01.315").samples;
    let mut expected = expected_samples();
    expected.retain(|sample| sample.time >= shop::START + 1315 * MILLISECOND);
    for frame in found.iter_mut().chain(&mut expected).flat_map(|sample| &mut sample.frames) {
        frame.address = 0;
    }
    assert_eq!(found, expected);
}

#[test]
fn nsrecord_reads_its_own_export_back() {
    let dir = shop::dir();
    let keys = "cgroup,netns,pid,tid,comm,cpu,dso";
    for output_args in ["-o perf.data", "-o - | cat >perf.data"] {
        export(&dir, output_args);
        assert_eq!(dir.rows(keys, "-i perf.data"), dir.rows(keys, ""));
        let hit = &dir.dump_samples("-i perf.data --event shop:order")[0];
        assert_eq!(hit["time"], "2026-12-25T14:00:01.315000123Z");
        assert_eq!(hit["fields"]["item"], "tea");
    }
}

#[test]
fn a_second_host_is_refused_until_one_is_chosen() {
    let dir = shop::dir();
    let other = Origin { host: "node-2", segment_id: 0x900, run: 2, ..shop::ORIGIN };
    dir.write("other.bin", shop::recording_of(other));
    let inputs = "-i out.bin -i other.bin";
    dir.try_run(&format!("nsrecord export --format perf -o perf.data {inputs}"))
        .assert_failure(2, &["one host and one kernel", "node-1", "node-2", "--host"]);
    assert!(!dir.path("perf.data").exists());

    let contents = export(&dir, &format!("-o perf.data {inputs} --host node-2"));
    assert_eq!(contents.strings[&feature::HOSTNAME], "node-2");
    assert_eq!(contents.samples, expected_samples());
}
