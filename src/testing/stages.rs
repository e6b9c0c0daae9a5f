//! The stages of the recorder one at a time, without threads or a host.

use super::synthetic::FORMAT;
use crate::attributed::SampleRun;
use crate::binaries::Image;
use crate::events::SIDEBAND_FORMAT;
use crate::format::records::{CallGraphKind, EventInfo, SegmentHeader};
use crate::format::{RunId, SegmentId};
use crate::model::{CpuId, EventId, MonotonicNs, WallOffset};
use crate::pipeline::{AttributorConfig, Stages, to_tracker_event};
use crate::records::{Header, RecordBody, SampleBatch, kind};
use crate::ring::{MappedRing, Producer, Ring};
use crate::sink::RunHeader;
use crate::track::TimedEvent;
use crate::unwind::Unwinder;
use crate::util;
use perf_event_open_sys::bindings::PERF_TYPE_SOFTWARE;
use std::collections::VecDeque;
use std::sync::Arc;

/// Both ends of a ring in memory.
pub struct MemoryRing {
    ring: Ring<MappedRing>,
    producer: Producer,
}

impl MemoryRing {
    /// Creates a ring of `size` bytes, which must be a power of two.
    pub fn new(size: usize) -> Self {
        let (producer, memory) = Producer::with_ring(size).expect("there is memory for a ring");
        Self { ring: Ring::new(memory), producer }
    }

    /// Appends records, or returns false if they do not fit.
    pub fn push(&mut self, records: &[u8]) -> bool {
        self.producer.push(records)
    }

    /// Visits the body of each record, and returns whether the ring held nothing but records.
    pub fn drain(&mut self, mut visit: impl FnMut(&[u8])) -> bool {
        self.ring.drain(|record| visit(record.body))
    }
}

/// A batch of decoded samples.
#[derive(Default)]
pub struct Decoded(Arc<SampleBatch>);

impl Decoded {
    /// Replaces its samples with those of `records`, and returns their count.
    pub fn decode(&mut self, records: &[Vec<u8>]) -> usize {
        let batch = Arc::make_mut(&mut self.0);
        batch.clear();
        for record in records {
            if let Some(header) = Header::parse(record)
                && header.kind == kind::SAMPLE
                && let Some(sample) = FORMAT.decode_sample(&record[Header::SIZE..])
            {
                batch.push(EventId(0), header.misc, &sample);
            }
        }
        batch.times().len()
    }
}

/// Returns the header of a run on `host` with one event, whose samples have [`FORMAT`].
pub(crate) fn run_header(host: &str, wall_offset: WallOffset) -> RunHeader {
    let segment_header = SegmentHeader {
        run: RunId(1),
        host: host.into(),
        writer: "nsrecord".into(),
        has_wall_clock: true,
        ..SegmentHeader::default()
    };
    let event = EventInfo {
        name: "cpu-clock".into(),
        perf_type: PERF_TYPE_SOFTWARE,
        frequency: 99,
        period: FORMAT.period,
        call_graph: CallGraphKind::FRAME_POINTER,
        ..EventInfo::default()
    };
    RunHeader {
        observing: Default::default(),
        store_limits: None,
        segment_header,
        events: vec![event],
        first_segment: SegmentId(util::random()),
        wall_offset,
    }
}

/// Returns the settings of a recording of the whole host.
pub(crate) fn attributor_config() -> AttributorConfig {
    AttributorConfig { attributes_reaped_tasks: true, ..AttributorConfig::default() }
}

/// The recorder's attribution and encoding. The caller orders the records, and says when to seal.
pub struct Encoding(Stages);

impl Encoding {
    /// Begins a recording of `host`, whose time 0 is the Unix time `wall_offset`.
    pub fn new(host: &str, wall_offset: i64) -> Self {
        let run = run_header(host, WallOffset(wall_offset));
        let mut stages = Stages::new(run, attributor_config(), Unwinder::new(Arc::default(), None));
        stages.begin_segment(MonotonicNs::ZERO);
        Self(stages)
    }

    /// Applies the sideband records among `records`, in the order given.
    pub fn apply(&mut self, records: &[Vec<u8>]) {
        for bytes in records {
            let Some(header) = Header::parse(bytes) else { continue };
            let Some(record) = SIDEBAND_FORMAT.decode_sideband(header, &bytes[Header::SIZE..])
            else {
                continue;
            };
            if let RecordBody::Cgroup { key } = record.body {
                self.0.add_cgroup(key, record.bytes, Some(record.time));
            }
            let event = to_tracker_event(record, |task, raw| Image::user_mapping(task.pid, raw));
            if let Some(event) = event {
                self.0.apply_event(TimedEvent::new(record.time, event), &VecDeque::new());
            }
        }
    }

    /// Adds `samples` as those of `cpu`.
    pub fn add(&mut self, cpu: u32, samples: &Decoded) {
        let all = 0..samples.0.times().len();
        self.0.write_without_workers(SampleRun::new(Some(CpuId(cpu)), samples.0.clone(), all));
    }

    /// Sets the wall clock for everything that is not sealed yet.
    pub fn set_wall_offset(&mut self, wall_offset: i64) {
        self.0.segments().set_wall_offset(WallOffset(wall_offset));
    }

    /// Returns the chunks of what was added since the last seal.
    pub fn seal(&mut self, time: u64) -> Vec<u8> {
        self.0.evict(MonotonicNs(time));
        self.0.segments().seal(MonotonicNs(time)).bytes
    }

    /// Returns the segment's last chunks. What is added afterwards goes into a new segment.
    pub fn close(&mut self, time: u64) -> Vec<u8> {
        let chunks = self.0.segments().close_segment(MonotonicNs(time));
        self.0.begin_segment(MonotonicNs(time));
        chunks.bytes
    }
}
