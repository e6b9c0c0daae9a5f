//! Each stage of the pipeline on its own.

use super::synthetic::LAYOUT;
use crate::format::entries::{EventInfo, Origin};
use crate::records::{Event, Header, SampleBatch, kind};
use crate::ring::{MappedRing, Producer, Ring, SIDEBAND_LAYOUT};
use crate::sink::{Transcriber, change_of};
use crate::symbols::Image;
use crate::track::Timed;
use std::collections::VecDeque;

pub struct MemoryRing(Ring<MappedRing>, Producer);

impl MemoryRing {
    pub fn new(size: usize) -> Self {
        let (ring, producer) = MappedRing::in_memory(size).expect("memory for a ring");
        Self(Ring::new(ring), producer)
    }

    pub fn push(&mut self, records: &[u8]) -> bool {
        self.1.push(records)
    }

    /// Gives whether all were records.
    pub fn drain(&mut self, mut visit: impl FnMut(&[u8])) -> bool {
        self.0.drain(|_, body, _| visit(body))
    }
}

/// Samples after decoding.
#[derive(Default)]
pub struct Decoded(SampleBatch);

impl Decoded {
    /// Replaces its samples with those of `records`, and gives their count.
    pub fn decode(&mut self, records: &[Vec<u8>]) -> usize {
        self.0.clear();
        for (header, body) in records
            .iter()
            .filter_map(|record| Some((Header::parse(record)?, &record[Header::SIZE..])))
        {
            if let Some(sample) = LAYOUT.sample(body).filter(|_| header.kind == kind::SAMPLE) {
                self.0.push(0, header.misc, &sample);
            }
        }
        self.0.stamps.len()
    }
}

pub(super) fn transcriber(host: &str) -> Transcriber {
    let origin = Origin {
        run: 1,
        host: host.into(),
        writer: "nsrecord".into(),
        has_wall_clock: true,
        ..Origin::default()
    };
    let event = EventInfo {
        name: "cpu-clock".into(),
        perf_type: EventInfo::SOFTWARE,
        frequency: 99,
        period: LAYOUT.period,
        call_graph: 1,
        ..EventInfo::default()
    };
    Transcriber::new(origin, vec![event], None, Vec::new(), false)
}

/// The writer's work, without its threads or the host.
pub struct Encoding(Transcriber);

impl Encoding {
    /// Times count from `wall_offset` in Unix time.
    pub fn new(host: &str, wall_offset: i64) -> Self {
        let mut transcriber = transcriber(host);
        transcriber.encoder.set_wall_offset(wall_offset);
        transcriber.begin_segment(0);
        Self(transcriber)
    }

    /// Applies records other than samples, in the order given.
    pub fn apply(&mut self, records: &[Vec<u8>]) {
        for record in records.iter().filter_map(|record| {
            SIDEBAND_LAYOUT.sideband(Header::parse(record)?, &record[Header::SIZE..])
        }) {
            if let Event::Cgroup { id } = record.event {
                self.0.learn_cgroup(id, record.bytes, Some(record.time));
            } else if let Some(change) =
                change_of(record, Some(0), |pid, _, line| Image::mapping(pid, line))
            {
                self.0.change(Timed::new(record.time, change), &VecDeque::new());
            }
        }
    }

    pub fn add(&mut self, cpu: u32, samples: &Decoded) {
        self.0.samples(Some(cpu), &samples.0.stamps, &samples.0);
    }

    pub fn set_wall_offset(&mut self, wall_offset: i64) {
        self.0.encoder.set_wall_offset(wall_offset);
    }

    /// The frames of what was added.
    pub fn seal(&mut self, time: u64) -> Vec<u8> {
        self.0.evict(time);
        self.0.encoder.seal(time).bytes
    }

    /// The segment's last frames. What is added afterwards goes into a new one.
    pub fn close(&mut self, time: u64) -> Vec<u8> {
        let bytes = self.0.encoder.close(time).bytes;
        self.0.begin_segment(time);
        bytes
    }
}
