//! What the pipeline asks of workers, and how long it waits for them.

use super::fake::*;
use crate::binaries::{Image, PinnedBinary};
use crate::model::{Cause, CgroupKey};
use crate::pipeline::{Input, Lookup};
use crate::records::{FileId, RawMapping, RawSample};
use crate::sink::SymbolCounts;
use crate::track::{TimedEvent, TrackerEvent};
use std::time::Duration;

const CODE: u64 = 0x40_0000;

/// Returns a recording in which the sampled process has mapped a pinned file at [`CODE`].
fn start_with_binary() -> TestRecording {
    let raw = RawMapping {
        start: CODE,
        end: CODE + 0x1000,
        offset: 0,
        file: FileId::default(),
        path: b"/app",
    };
    let mapping = Image::user_mapping(PID, raw);
    mapping.image.set_pin_result(Ok(PinnedBinary::pin_for_test(&std::env::current_exe().unwrap())));
    let task = crate::model::TaskId::leader_of(PID);
    let mut recording = TestRecording::start(None);
    for event in [
        TrackerEvent::Comm { task, name: (*b"app").into(), is_exec: true },
        TrackerEvent::Mmap { pid: PID, mapping },
    ] {
        recording.pipeline.on_input(Input::Event(TimedEvent::new(at(START_MS), event)));
    }
    recording
}

fn sample_at(offset: u64, time_ms: u64) -> RawSample<'static> {
    RawSample { ip: CODE + offset, ..sample(at(START_MS + time_ms)) }
}

#[test]
fn each_offset_is_requested_once_in_a_segment() {
    let mut recording = start_with_binary();
    recording.add_samples(CPUS[0], [sample_at(8, 1), sample_at(16, 2), sample_at(8, 3)]);
    recording.run(1, 0);
    recording.add_samples(CPUS[0], [sample_at(16, 1001), sample_at(24, 1002)]);
    recording.run(1, 0);
    let offsets: Vec<&[u64]> =
        recording.services.requests.iter().map(|request| &request.offsets[..]).collect();
    assert_eq!(offsets, [&[8, 16][..], &[24]]);
    assert_eq!(
        recording.services.ticks[1].stats.symbols,
        SymbolCounts { offsets: 3, named_offsets: 3 }
    );
}

#[test]
fn stuck_workers_cost_a_bounded_wait_and_no_sample() {
    let mut recording = start_with_binary();
    recording.services.are_workers_stuck = true;
    // Every register points into the binary, so the first step of unwinding needs its table.
    let registers = CODE.to_ne_bytes().repeat(64);
    for second in 0..3 {
        let with_copy = |time_ms| RawSample { user_regs: &registers, ..sample_at(0, time_ms) };
        recording.add_samples(CPUS[0], (1..=5).map(|index| with_copy(second * 1000 + index)));
        let waited_before = recording.services.waited;
        recording.run(1, 0);
        assert!(recording.services.waited - waited_before <= Duration::from_millis(500));
    }
    let (lost, services) = recording.stop();
    assert_eq!((services.sample_count(), lost, services.needed.len()), (15, 0, 1));
    let fallbacks = services.losses().into_iter().filter(|loss| loss.cause == Cause::UNWINDING);
    assert_eq!(fallbacks.map(|loss| loss.count).sum::<u64>(), 15);
}

#[test]
fn an_unknown_process_and_an_unknown_cgroup_are_looked_up_once_at_the_next_tick() {
    let mut recording = TestRecording::start(None);
    let cgroup = CgroupKey(77);
    for cpu in CPUS {
        recording.add_samples(cpu, [RawSample { cgroup, ..sample(at(START_MS + 1)) }]);
    }
    recording.run(2, 0);
    let [first, second] = &recording.services.ticks[..] else { panic!("two ticks") };
    assert_eq!(first.lookups.len(), 2);
    assert!(first.lookups.contains(&Lookup::Process(PID)));
    assert!(first.lookups.contains(&Lookup::CgroupPath(cgroup)));
    assert_eq!(second.lookups, []);
    assert_eq!(
        (&*second.stats.busiest[0].name, second.stats.busiest[0].samples),
        ("[cgroup 77]", 2)
    );
}
