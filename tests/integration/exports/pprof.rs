//! `export --format pprof`.

use crate::common::*;
use crate::fixtures::{SECOND, TWO_PM, recording, shop};
use crate::readers::pprof::{Frame, Profile};
use std::collections::BTreeMap;

fn export(dir: &TestDir, args: &str) -> Profile {
    dir.run(&format!("nsrecord export --format pprof -o profile.pb.gz {args}"));
    Profile::read(&dir.read("profile.pb.gz"))
}

/// What pprof tells samples apart by.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SampleKey {
    labels: Vec<String>,
    frames: Vec<Frame>,
}

/// The values `samples`, `cpu` and `shop:order`, summed for each key.
type Values = BTreeMap<SampleKey, [i64; 3]>;

fn values_in(profile: &Profile) -> Values {
    let mut values = Values::new();
    for sample in &profile.sample {
        assert_eq!(sample.value.len(), profile.sample_type.len());
        let key = SampleKey { labels: profile.labels(sample), frames: profile.frames(sample) };
        for (sum, value) in values.entry(key).or_default().iter_mut().zip(&sample.value) {
            *sum += value;
        }
    }
    values
}

fn expected_labels(task: &recording::Task) -> Vec<String> {
    let workload = shop::workload_name(task);
    let mut labels = vec![
        "host=node-1".to_owned(),
        format!("cgroup={}", task.cgroup.path),
        format!("comm={}", task.comm),
        format!("workload={workload}"),
    ];
    if let Some(container) = &task.cgroup.container {
        labels.extend([format!("container={workload}"), format!("image={}", container.image)]);
        if let Some(pod) = container.pod {
            labels.extend([format!("pod={}", pod.name), format!("namespace={}", pod.namespace)]);
        }
    }
    if workload.ends_with(".service") {
        labels.push(format!("unit={workload}"));
    }
    labels.sort();
    labels
}

fn expected_frame(frame: &recording::Frame) -> Frame {
    Frame {
        function: shop::function_name(frame).map(String::from),
        file: frame.binary.path.into(),
        build_id: frame.binary.build_id.iter().map(|byte| format!("{byte:02x}")).collect(),
        file_offset: frame.offset,
    }
}

fn expected_values(samples: &[recording::Sample]) -> Values {
    let mut values = Values::new();
    for sample in samples {
        let frames = sample.frames.iter().map(expected_frame).collect();
        let key = SampleKey { labels: expected_labels(sample.task), frames };
        let [count, cpu, orders] = values.entry(key).or_default();
        if sample.event.name == "cpu-clock" {
            *count += 1;
            *cpu += sample.event.period as i64;
        } else {
            *orders += 1;
        }
    }
    values
}

#[test]
fn samples_have_their_labels_frames_and_values() {
    assert_eq!(values_in(&export(&shop::dir(), "")), expected_values(&shop::samples()));
}

#[test]
fn segments_with_different_ids_add_up() {
    let profile = export(&shop::dir_with_two_segments(), "");
    assert_eq!(values_in(&profile), expected_values(&shop::samples().repeat(2)));
}

#[test]
fn filters_apply() {
    let profile = export(&shop::dir(), "--container web --since 14:00:02");
    let mut samples = shop::samples();
    samples.retain(|sample| sample.task.pid == 100 && sample.time >= shop::START + 2 * SECOND);
    assert_eq!(samples.len(), 4);
    assert_eq!(values_in(&profile), expected_values(&samples));
    assert_eq!(profile.time_nanos as u64, TWO_PM + 2 * SECOND);
    assert_eq!(profile.duration_nanos as u64, 2 * SECOND);
}

fn sample_types(profile: &Profile) -> Vec<String> {
    profile.sample_type.iter().map(|value_type| profile.type_name(value_type)).collect()
}

#[test]
fn the_header_states_the_types_the_period_the_time_and_what_is_missing() {
    let profile = export(&shop::dir(), "");
    assert_eq!(sample_types(&profile), ["samples/count", "cpu/nanoseconds", "shop:order/count"]);
    assert_eq!(profile.string(profile.default_sample_type), "cpu");
    assert_eq!(profile.type_name(profile.period_type.as_ref().unwrap()), "cpu/nanoseconds");
    assert_eq!(profile.period, 10_000_000);
    assert_eq!(profile.time_nanos as u64, TWO_PM);
    assert_eq!(profile.duration_nanos as u64, 4 * SECOND);
    let comments: Vec<&str> = profile.comment.iter().map(|&index| profile.string(index)).collect();
    assert_eq!(
        comments,
        [
            "Lost 6 samples of cpu-clock: the kernel's ring was full",
            "Gap of 250.0 ms on CPU 0, 2026-12-25 14:00:03 to 14:00:03 UTC: \
             the kernel throttled sampling",
            "Note: this host is made up",
        ]
    );
}

#[test]
fn without_a_clock_the_first_event_is_the_default() {
    let profile = export(&shop::dir(), "--event shop:order");
    assert_eq!(sample_types(&profile), ["samples/count", "shop:order/count"]);
    assert_eq!(profile.string(profile.default_sample_type), "shop:order");
    assert_eq!(values_in(&profile).into_values().collect::<Vec<_>>(), [[2, 2, 0]]);
}
