//! Time and loss add up: for each host and event, the recorded time and the outages are the span.

use crate::common::*;
use crate::fixtures::recording::{Cause, Event, Origin, Sample, SegmentWriter};
use crate::fixtures::shop::{self, CPU_CLOCK, START};
use crate::fixtures::{GOLDEN_V1, MILLISECOND, SECOND, TWO_PM};
use nsrecord::testing::synthetic::Rng;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

static TASK_CLOCK: Event = Event { name: "task-clock", perf_config: 1, ..CPU_CLOCK };

/// Returns the monotonic time of a second after 14:00:00.
fn at(second: u64) -> u64 {
    START + second * SECOND
}

/// Starts the segment of a new run on `host`, at a second after 14:00:00.
fn begin_run(host: &'static str, second: u64, events: &[&Event]) -> SegmentWriter {
    let id = u64::from(crc32fast::hash(host.as_bytes())) << 32 | second << 8;
    let unix_start = TWO_PM + second * SECOND;
    let start = at(second);
    let origin =
        Origin { segment_id: id, run: id, host, start, unix_start, notices: &[], ..shop::ORIGIN };
    SegmentWriter::new(origin, events)
}

/// Returns a sample of 10 ms in the middle of a second.
fn sample_in(second: u64, event: &'static Event) -> Sample {
    Sample { event, ..shop::clock_sample(second * 1000 + 500, 0, &shop::TAR, &[]) }
}

/// Returns a run that has one sample in each of its `seconds`, and so 0.01 cores.
fn steady_run(host: &'static str, seconds: Range<u64>) -> Vec<u8> {
    let mut writer = begin_run(host, seconds.start, &[&CPU_CLOCK]);
    for second in seconds {
        writer.sample(&sample_in(second, &CPU_CLOCK));
        writer.seal(at(second + 1));
    }
    writer.finish()
}

fn float(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("not a number: {value}"))
}

#[track_caller]
fn assert_near(found: f64, expected: f64, context: &str) {
    assert!((found - expected).abs() < 1e-6, "{found} is not {expected}: {context}");
}

/// Returns a directory whose `fleet` has ten seconds of `b`, and of `a` with three missing.
fn dir_with_fleet() -> TestDir {
    let dir = TestDir::new();
    dir.write("fleet/a1.bin", steady_run("a", 0..2));
    dir.write("fleet/a2.bin", steady_run("a", 5..7));
    dir.write("fleet/b.bin", steady_run("b", 0..10));
    dir
}

#[test]
fn one_hosts_outage_is_not_hidden_by_another_host() {
    let dir = dir_with_fleet();
    let gap = "2026-12-25 14:00:02 to 14:00:05 UTC: nsrecord was not running";
    let of_a = dir.run("nsrecord report -i fleet --host a").stdout;
    assert_contains(&of_a, &["14:00:00 to 14:00:07 UTC (4.0 s)", &format!("Gap of 3.0 s, {gap}")]);
    assert!(!dir.run("nsrecord report -i fleet --host b").stdout.contains("Gap"));
    for command in ["report", "info", "containers", "dump", "export --format folded -o -"] {
        let output = dir.run(&format!("nsrecord {command} -i fleet 2>&1")).stdout;
        assert_contains(&output, &[&format!("Gap of 3.0 s on host a, {gap}")]);
    }
}

#[test]
fn cores_are_each_hosts_own_and_add_up() {
    let dir = dir_with_fleet();
    let cores = |args: &str| -> Vec<f64> {
        let report = dir.report(&format!("-i fleet {args}"));
        array(&report["events"][0]["rows"]).iter().map(|row| float(&row["cores"])).collect()
    };
    assert_eq!(cores("-s host"), [0.01, 0.01]);
    assert_eq!(cores("-s comm"), [0.02]);
    assert_eq!(cores("-s comm --host a"), [0.01]);
}

#[test]
fn a_chosen_host_reads_as_if_it_were_alone() {
    let dir = shop::dir();
    for command in ["report --timeline", "info", "containers"] {
        let run = |inputs: &str| dir.run(&format!("nsrecord {command} --format json {inputs}"));
        let alone = run(&format!("-i {GOLDEN_V1}"));
        let chosen = run(&format!("-i {GOLDEN_V1} -i out.bin --host golden"));
        assert_eq!(chosen.json(), alone.json(), "{command}");
        assert_eq!(chosen.stderr, alone.stderr, "{command}");
    }
}

#[test]
fn thousands_of_gaps_each_keep_their_length() {
    let mut writer = begin_run("a", 0, &[&CPU_CLOCK]);
    for second in 0..3000 {
        writer.gap_on_all_cpus(at(second)..at(second) + 250 * MILLISECOND, Cause::Disk);
        writer.sample(&sample_in(second, &CPU_CLOCK));
        writer.seal(at(second + 1));
    }
    let dir = TestDir::new();
    dir.write("out.bin", writer.finish());
    let report = dir.report("-s host");
    assert_eq!(array(&report["gaps"]).len(), 3000);
    assert_eq!(report["seconds"], 2250.0);
    assert_near(float(&report["events"][0]["rows"][0]["cores"]), 0.01 / 0.75, "cores");
    assert_contains(&dir.run("nsrecord report").stdout, &["3000 gaps, 12 min 30 s in all"]);
}

#[test]
fn a_timeline_keeps_its_field_and_its_column_when_the_window_misses_the_recording() {
    let dir = shop::dir();
    let report = dir.report("--timeline --since 15:00");
    assert_eq!(report["timeline"]["start"], "2026-12-25T15:00:00.000000000Z");
    assert_eq!(report["events"], json!([]));
    let csv = dir.run("nsrecord report --timeline -s comm --until 13:00 --format csv").stdout;
    assert_eq!(
        csv,
        "event,comm,samples,period,percent,cores,timeline,cpu_seconds,peak_cores,peak_time,peak_seconds\n"
    );
}

/// What is true of one host in a random fleet. Times are whole seconds after 14:00:00.
#[derive(Default)]
struct HostTruth {
    span: Range<u64>,
    /// For each event, the seconds in which it was recorded. Each has one sample.
    recorded: BTreeMap<&'static str, BTreeSet<u64>>,
    /// The seconds in which a sample was lost, of any event.
    losses: Vec<u64>,
}

/// Returns the file of a run with random events, damage and overlapping disk gaps, and adds what it
/// holds to `truth`.
fn random_run(
    rng: &mut Rng,
    host: &'static str,
    seconds: Range<u64>,
    truth: &mut HostTruth,
) -> Vec<u8> {
    let events = &[&CPU_CLOCK, &TASK_CLOCK][[0..1, 1..2, 0..2][rng.below(3) as usize].clone()];
    let mut writer = begin_run(host, seconds.start, events);
    let mut is_damaged = Vec::new();
    let mut second = seconds.start;
    while second < seconds.end {
        let end = seconds.end.min(second + 1 + rng.below(4));
        is_damaged.push(rng.below(8) == 0);
        let is_intact = is_damaged.last() == Some(&false);
        let mut kept: BTreeSet<u64> = (second..end).collect();
        for _ in 0..rng.below(3) {
            let from = second + rng.below(end - second);
            let to = from + 1 + rng.below(end - from);
            writer.gap_on_all_cpus(at(from)..at(to), Cause::Disk);
            kept.retain(|second| !(from..to).contains(second));
        }
        writer.gap(at(second)..at(end), Cause::Throttled, rng.below(2));
        writer.loss(at(second) + MILLISECOND, Cause::Ring, 0, events[0], 1);
        truth.losses.extend(is_intact.then_some(second));
        for event in events {
            for &second in &kept {
                writer.sample(&sample_in(second, event));
            }
            truth.recorded.entry(event.name).or_default().extend(kept.iter().filter(|_| is_intact));
        }
        writer.seal(at(end));
        second = end;
    }
    let mut file = writer.finish();
    let data_chunks =
        chunks::split(&file).into_iter().filter(|chunk| chunk.kind == chunks::TIMELINE);
    for (chunk, is_damaged) in data_chunks.zip(is_damaged) {
        file[chunk.range.end - 1] ^= u8::from(is_damaged);
    }
    file
}

/// Writes the runs of up to three hosts into `fleet`, some of them twice, and returns the truth.
fn random_fleet(rng: &mut Rng, dir: &TestDir) -> BTreeMap<&'static str, HostTruth> {
    let mut fleet = BTreeMap::new();
    for &host in &["a", "b", "c"][..1 + rng.below(3) as usize] {
        let mut truth = HostTruth::default();
        let first = rng.below(10);
        let mut start = first;
        for _ in 0..1 + rng.below(4) {
            let end = start + 1 + rng.below(10);
            let file = random_run(rng, host, start..end, &mut truth);
            for _ in 0..1 + rng.below(2) {
                dir.write(&format!("fleet/{}.bin", rng.below(1 << 32)), &file);
            }
            truth.span = first..end;
            start = end + rng.below(4);
        }
        fleet.insert(host, truth);
    }
    fleet
}

/// Asserts that `report` has the truth about one host within `window`, and that it adds up.
fn check_host(report: &Value, host: &str, truth: &HostTruth, window: &Range<u64>, context: &str) {
    let span = truth.span.start.max(window.start)..truth.span.end.min(window.end);
    if span.is_empty() {
        return;
    }
    let times = array(&report["hosts"]).iter().find(|times| times["host"] == host).expect(context);
    assert_eq!(
        times["start"],
        format!("2026-12-25T14:00:{:02}.000000000Z", span.start),
        "{context}"
    );
    assert_eq!(times["end"], format!("2026-12-25T14:00:{:02}.000000000Z", span.end), "{context}");
    let outage_seconds = |event: Option<&str>| -> f64 {
        let gaps = array(&report["gaps"]).iter().filter(|gap| {
            let is_of_event = gap["event"].is_null() || gap["event"].as_str() == event;
            gap["host"] == host && gap["outage"] == true && is_of_event
        });
        gaps.map(|gap| float(&gap["seconds"])).sum()
    };
    let span_seconds = (span.end - span.start) as f64;
    assert_near(float(&times["seconds"]) + outage_seconds(None), span_seconds, context);

    for event in array(&report["events"]) {
        let name = event["event"].as_str().unwrap();
        let recorded = truth.recorded.get(name).map_or(0, |all| all.range(span.clone()).count());
        let Some(seconds) = times["event_seconds"][name].as_f64() else {
            assert_eq!(recorded, 0, "{context}");
            continue;
        };
        assert_near(seconds, recorded as f64, context);
        assert_near(seconds + outage_seconds(Some(name)), span_seconds, context);
        let row = array(&event["rows"]).iter().find(|row| row["host"] == host);
        assert_eq!(row.map_or(0, |row| number(&row["samples"])), recorded as u64, "{context}");
        if let Some(row) = row {
            assert_near(float(&row["cores"]), 0.01, context);
        }
    }
}

#[test]
fn recorded_time_and_outages_are_the_span_of_any_fleet_under_any_filter() {
    for seed in 0..100 {
        let mut rng = Rng(seed);
        let dir = TestDir::new();
        let mut fleet = random_fleet(&mut rng, &dir);
        let inputs = ["-i fleet", "-i <(cat fleet/*)", "$(printf -- '-i %s ' fleet/*)"];
        let mut args = format!("-s host {}", inputs[rng.below(3) as usize]);
        let mut window = 0..u64::MAX;
        if rng.below(2) == 0 {
            let since = rng.below(30);
            window = since..since + 1 + rng.below(25);
            args += &format!(" --time 14:00:{:02},14:00:{:02}", window.start, window.end);
        }
        if rng.below(3) == 0 {
            args += " --host '[ac]'";
            fleet.remove("b");
        }
        let has_all_events = rng.below(3) > 0;
        args += if has_all_events { " --comm tar" } else { " --event task-clock" };

        let report = dir.report(&args);
        let context = format!("seed {seed}, {args}: {report}");
        for (host, truth) in &fleet {
            check_host(&report, host, truth, &window, &context);
        }
        for gap in array(&report["gaps"]) {
            assert!(fleet.contains_key(gap["host"].as_str().unwrap()), "{context}");
        }
        if has_all_events {
            let losses = fleet.values().flat_map(|truth| &truth.losses);
            let lost: u64 =
                array(&report["events"]).iter().map(|event| number(&event["lost"])).sum();
            let expected = losses.filter(|second| window.contains(second)).count();
            assert_eq!(lost, expected as u64, "{context}");
        }
    }
}
