//! When chunks, segments and files are written, and what happens when the output is slow or fails.

use super::fake::*;
use crate::format::ChunkHeader;
use crate::model::{Cause, Gap, MonotonicNs, WallOffset};
use crate::pipeline::Input;
use crate::sink::Rotation;
use crate::testing::seeded;
use crate::track::{TimedEvent, TrackerEvent};
use proptest::prelude::*;
use std::time::Duration;

fn rotating_every(seconds: u64) -> Option<Rotation> {
    Some(Rotation { max_age: Duration::from_secs(seconds), max_bytes: 1 << 30 })
}

fn file_starts(services: &FakeServices) -> Vec<MonotonicNs> {
    let first_chunks = services.written.iter().filter(|written| written.starts_file);
    first_chunks.map(|written| written.chunks.stats.span.from).collect()
}

fn segment_count(services: &FakeServices) -> usize {
    services.written.chunk_by(|a, b| a.chunks.segment == b.chunks.segment).count()
}

fn lost_in_recording(services: &FakeServices) -> u64 {
    services.losses().iter().map(|loss| loss.count).sum()
}

#[test]
fn nothing_is_processed_until_every_reader_has_passed_it() {
    let mut recording = TestRecording::start(None);
    recording.add_samples(CPUS[0], [sample(at(START_MS + 100)), sample(at(START_MS + 4960))]);
    recording.flush(&CPUS[..1], at(START_MS + 5000));
    assert_eq!(recording.services.sample_count(), 0);
    assert!(recording.services.ticks.is_empty(), "a stuck reader must starve the watchdog");

    // The second sample is still within the reorder window.
    recording.flush(&CPUS[1..], at(START_MS + 5000));
    assert_eq!(recording.services.sample_count(), 1);
    assert_eq!(recording.services.recycled_batches, 0);
    recording.flush(&CPUS, at(START_MS + 6000));
    assert_eq!(recording.services.sample_count(), 2);
    assert_eq!(recording.services.recycled_batches, 1);
}

#[test]
fn only_the_readers_that_lag_are_asked_to_flush_and_only_once() {
    let mut recording = TestRecording::start(None);
    let now = at(START_MS + 300);
    recording.flush(&CPUS[..1], now);
    let mut asked = Vec::new();
    for _ in 0..2 {
        recording.pipeline.request_flush(now, |source| asked.push(source));
    }
    assert_eq!(asked, [crate::ring::WatermarkSource::Reader(CPUS[1])]);
    assert_eq!(recording.pipeline.next_flush(now), Some(at(START_MS + 1003)));
    assert_eq!(recording.pipeline.next_flush(at(START_MS + 1004)), None);
}

#[test]
fn a_busy_second_is_one_chunk_and_ten_idle_ones_are_one() {
    let mut recording = TestRecording::start(None);
    assert_eq!(recording.services.written.len(), 1, "a file is a recording from its start");
    recording.run(3, 10);
    assert_eq!(recording.services.written.len(), 1 + 3);
    recording.run(25, 0);
    assert_eq!(recording.services.written.len(), 1 + 3 + 2);
}

#[test]
fn chunks_cover_the_recording_without_a_hole_and_segments_last_five_minutes() {
    let mut recording = TestRecording::start(None);
    recording.run(700, 2);
    let (lost, services) = recording.stop();
    assert_eq!((services.sample_count(), lost), (1400, 0));
    assert_eq!(segment_count(&services), 3);
    assert_eq!(file_starts(&services), [at(START_MS)]);
    for pair in services.written.windows(2) {
        assert_eq!(pair[0].chunks.stats.span.to, pair[1].chunks.stats.span.from);
    }
    assert_eq!(services.written.last().unwrap().chunks.stats.span.to, at(START_MS + 700_000));
}

#[test]
fn a_storm_is_sealed_by_size_between_ticks() {
    let mut recording = TestRecording::start(None);
    for batch in 0..30 {
        let times = (0..10_000).map(|index| at(START_MS + batch) + Duration::from_nanos(index));
        recording.add_samples(CPUS[0], times.map(sample));
    }
    recording.flush(&CPUS, at(START_MS + 500));
    assert!(recording.services.ticks.is_empty());
    // A chunk is full at 1 MiB, which is 131,072 samples, and ends with a batch.
    let counts: Vec<u64> = recording
        .services
        .written
        .iter()
        .map(|written| written.chunks.stats.sample_count())
        .collect();
    assert_eq!(counts, [0, 140_000, 140_000]);
}

#[test]
fn a_file_ends_at_its_deadline_and_has_exactly_the_samples_before_it() {
    let rotation = Rotation { max_age: Duration::from_millis(2500), max_bytes: 1 << 30 };
    let mut recording = TestRecording::start(Some(rotation));
    recording.run(6, 100);
    let (_, services) = recording.stop();
    assert_eq!(file_starts(&services), [0, 2500, 5000].map(|offset| at(START_MS + offset)));
    let files = services.written.chunk_by(|_, next| !next.starts_file);
    let counts: Vec<u64> = files
        .map(|file| file.iter().map(|written| written.chunks.stats.sample_count()).sum())
        .collect();
    assert_eq!(counts, [250, 250, 100]);
}

#[test]
fn a_long_stall_leaves_no_trail_of_empty_files() {
    let mut recording = TestRecording::start(rotating_every(1));
    recording.stall(1000);
    recording.run(1, 0);
    assert!((2..=4).contains(&file_starts(&recording.services).len()));
}

#[test]
fn a_step_of_the_wall_clock_ends_the_chunk_that_has_the_old_clock() {
    let mut recording = TestRecording::start(None);
    let step = TrackerEvent::WallClockSet(WallOffset(7_000_000_000));
    recording.pipeline.on_input(Input::Event(TimedEvent::new(at(START_MS + 300), step)));
    recording.run(1, 10);
    let summary = |written: &Written| {
        let wall_start = ChunkHeader::parse(&written.chunks.bytes).unwrap().wall_span().from;
        (written.chunks.stats.sample_count(), wall_start.0 / 1_000_000)
    };
    let chunks: Vec<(u64, i64)> = recording.services.written[1..].iter().map(summary).collect();
    assert_eq!(chunks, [(3, 100_000), (7, 107_300)]);
}

#[test]
fn while_the_output_is_backed_up_nothing_is_queued_and_every_sample_is_counted() {
    let mut recording = TestRecording::start(rotating_every(4));
    recording.run(2, 10);
    recording.services.is_backed_up = true;
    recording.run(1, 10);
    let written_at_pause = recording.services.written.len();
    recording.run(9, 10);
    assert_eq!(recording.services.written.len(), written_at_pause);
    assert_eq!(recording.services.ticks.len(), 12, "a slow disk must not starve the watchdog");

    recording.services.is_backed_up = false;
    recording.run(3, 10);
    let (lost, services) = recording.stop();
    assert_eq!((services.sample_count(), lost, lost_in_recording(&services)), (50, 100, 100));
    assert!(services.losses().iter().all(|loss| loss.cause == Cause::DISK));
    assert_eq!(services.pause_warnings, 1);
}

#[test]
fn a_pause_that_lasts_to_the_end_is_a_gap_to_the_end() {
    let mut recording = TestRecording::start(None);
    recording.run(1, 10);
    recording.services.is_backed_up = true;
    recording.run(4, 10);
    let (_, services) = recording.stop();
    let last_sample = at(START_MS + 900);
    assert_eq!(services.gaps(), [Gap::on_all_cpus(Cause::DISK, last_sample, at(START_MS + 5000))]);
}

#[test]
fn after_failed_writes_a_new_file_says_what_they_held() {
    let mut recording = TestRecording::start(rotating_every(300));
    recording.run(2, 10);
    recording.services.is_failing = true;
    recording.run(3, 10);
    recording.services.is_failing = false;
    recording.run(2, 10);
    let (lost, services) = recording.stop();
    assert_eq!((services.sample_count(), lost, lost_in_recording(&services)), (40, 30, 30));
    assert_eq!(
        services.gaps(),
        [Gap::on_all_cpus(Cause::DISK, at(START_MS + 1950), at(START_MS + 4950))]
    );
    assert_eq!((file_starts(&services).len(), segment_count(&services)), (2, 2));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn written_and_lost_samples_add_up_whatever_the_output_does(
        seconds in prop::collection::vec((any::<bool>(), any::<bool>(), 0..50_u64), 1..25),
        rotation_seconds in 1..8_u64,
    ) {
        let mut recording = TestRecording::start(rotating_every(rotation_seconds));
        let mut taken = 0;
        for (is_backed_up, is_failing, rate) in seconds {
            recording.services.is_backed_up = is_backed_up;
            recording.services.is_failing = is_failing;
            recording.run(1, rate);
            taken += rate;
        }
        recording.services.is_failing = false;
        recording.run(1, 0);
        let (lost, services) = recording.stop();
        prop_assert_eq!(services.sample_count() + lost, taken);
        prop_assert_eq!(lost_in_recording(&services), lost);
    }
}
