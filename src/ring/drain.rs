//! Emptying one CPU's two rings into batches. It never waits, and allocates nothing for a record.

use super::protocol::{RingMemory, RingRecord};
use super::sender::BatchSender;
use super::{CpuRings, MappedRing, ReaderMessage, Ring, SampleDecoder, WriterLink};
use crate::events::SIDEBAND_FORMAT;
use crate::model::{Cause, CpuId, EventId, MonotonicNs, TimeSpan};
use crate::records::{RecordBody, SampleFormat, kind};
use crate::sys::clock;

/// The size of the largest sideband record, whose path takes up to 4 KiB.
const MAX_SIDEBAND_BYTES: usize = 4400;
const MAX_SAMPLE_BYTES: usize = u16::MAX as usize;

/// The signs that one pass over a ring saw of records that did not fit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overflow {
    /// The time from which the ring may have been too full for a record.
    pub since: Option<MonotonicNs>,
    /// The sum of the LOST records, which do not say whose records were lost.
    pub lost_records: u64,
}

/// The [`Overflow`] of each of a CPU's rings.
#[derive(Clone, Copy, Debug)]
pub struct OverflowHints {
    pub samples: Overflow,
    pub sideband: Overflow,
}

/// The decoder of one CPU's rings, which hands what it decodes to its [`BatchSender`].
pub struct Drainer<M> {
    sample_ring: Ring<MappedRing>,
    sideband_ring: Ring<MappedRing>,
    decoder: SampleDecoder,
    sender: BatchSender<M>,
    /// When the last pass over the rings began.
    drained_at: MonotonicNs,
    sample_ring_bytes: usize,
    /// The least room that any pass has found in the sample ring.
    min_free_bytes: usize,
    /// How many tasks have begun or ended on this CPU, whether or not they are sampled.
    forks_and_exits: u64,
    /// The samples that the kernel has taken, with the lost ones. Indexed by [`EventId`].
    taken: Vec<u64>,
}

/// Returns whether workers must act on a record before its task or cgroup is gone.
fn is_urgent(body: RecordBody) -> bool {
    // A FORK decides whether the files that its child maps are the target's. The child may
    // also inherit JIT code, whose perf map its parent goes on writing. The new name
    // of a runtime's main thread must be in the triggers' filter before its frames can be read.
    if let RecordBody::Fork { task, .. } | RecordBody::Comm { task, is_exec: false } = body {
        return task.is_leader();
    }
    matches!(
        body,
        RecordBody::Mmap { .. }
            | RecordBody::Cgroup { .. }
            | RecordBody::Comm { is_exec: true, .. }
            | RecordBody::Namespaces { is_fork: false, .. }
    )
}

impl<M: From<ReaderMessage>> Drainer<M> {
    /// Creates the drainer of `cpu`'s rings.
    pub fn new(cpu: CpuId, rings: CpuRings, decoder: SampleDecoder, link: WriterLink<M>) -> Self {
        Self {
            sample_ring_bytes: rings.samples.size(),
            min_free_bytes: rings.samples.size(),
            forks_and_exits: 0,
            taken: vec![0; decoder.event_count()],
            sample_ring: Ring::new(rings.samples),
            sideband_ring: Ring::new(rings.sideband),
            decoder,
            sender: BatchSender::new(cpu, link),
            drained_at: clock::now(),
        }
    }

    /// Returns the decoder of its samples.
    pub fn decoder(&self) -> &SampleDecoder {
        &self.decoder
    }

    /// Replaces the decoder, after the events have been opened again.
    pub fn set_decoder(&mut self, decoder: SampleDecoder) {
        self.decoder = decoder;
    }

    /// Returns its sender, for losses and gaps that the rings do not show.
    pub fn sender(&mut self) -> &mut BatchSender<M> {
        &mut self.sender
    }

    /// Counts samples that the kernel took and could not write. `event` is `None` if they may be of
    /// any.
    pub fn add_ring_loss(
        &mut self,
        event: Option<EventId>,
        count: u64,
        span: TimeSpan<MonotonicNs>,
    ) {
        // A ring can fill while it is drained, and then one of two passes finds it half full.
        let may_have_been_full =
            self.min_free_bytes < self.sample_ring_bytes / 2 + MAX_SAMPLE_BYTES;
        let cause = if may_have_been_full { Cause::RING } else { Cause::KERNEL };
        self.sender.add_loss(cause, event, count, span);
        for (id, taken) in (0..).map(EventId).zip(&mut self.taken) {
            if event.is_none_or(|event| event == id) {
                *taken += count;
            }
        }
    }

    /// Returns how many samples of `event` the kernel has taken since the last call.
    pub fn take_sample_count(&mut self, event: EventId) -> u64 {
        std::mem::take(&mut self.taken[event.0 as usize])
    }

    /// Returns how many tasks have begun or ended on this CPU since the last call.
    pub fn take_forks_and_exits(&mut self) -> u64 {
        std::mem::take(&mut self.forks_and_exits)
    }

    /// Returns whether the sideband ring has records.
    pub fn has_sideband(&self) -> bool {
        !self.sideband_ring.is_empty()
    }

    /// Empties both rings. Full batches and urgent records are sent at once, and the rest waits
    /// for [`Self::flush`].
    pub fn drain(&mut self) -> OverflowHints {
        let began = clock::now();
        let sideband = self.drain_sideband();
        let samples = self.drain_samples();
        self.drained_at = began;
        OverflowHints { samples, sideband }
    }

    /// Sends all that was drained, and then `watermark`, which must be a time from before the last
    /// [`Self::drain`] began.
    pub fn flush(&mut self, watermark: MonotonicNs) {
        self.sender.flush(watermark, self.drained_at);
    }

    fn drain_sideband(&mut self) -> Overflow {
        let sender = &mut self.sender;
        let mut overflow = Overflow::default();
        let mut has_urgent = false;
        let mut last_time = self.drained_at;
        let is_intact = self.sideband_ring.drain(|RingRecord { header, body, free_bytes }| {
            let Some(record) = SIDEBAND_FORMAT.decode_sideband(header, body) else { return };
            if let RecordBody::Lost { count } = record.body {
                overflow.since.get_or_insert(last_time);
                overflow.lost_records += count;
            } else {
                if free_bytes < MAX_SIDEBAND_BYTES {
                    overflow.since.get_or_insert(last_time);
                }
                if matches!(record.body, RecordBody::Fork { .. } | RecordBody::Exit { .. }) {
                    self.forks_and_exits += 1;
                }
                has_urgent |= is_urgent(record.body);
                sender.add_sideband(record);
            }
            last_time = record.time;
        });
        if !is_intact {
            sender.add_loss(Cause::METADATA, None, 1, TimeSpan::new(last_time, clock::now()));
        }
        if has_urgent {
            sender.send_sideband_now();
        }
        overflow
    }

    fn drain_samples(&mut self) -> Overflow {
        let sender = &mut self.sender;
        let decoder = &self.decoder;
        let mut overflow = Overflow::default();
        let mut last_time = self.drained_at;
        sender.check_budget();
        let is_intact = self.sample_ring.drain(|RingRecord { header, body, free_bytes }| {
            if header.kind == kind::SAMPLE {
                let Some((event, mut sample)) = decoder.decode(body) else {
                    sender.add_loss(Cause::RING, None, 1, TimeSpan::at(last_time));
                    return;
                };
                last_time = sample.time;
                self.taken[event.0 as usize] += 1;
                sender.add_sample(event, header.misc, &mut sample);
            } else if let Some(record) = SampleFormat::default().decode_sideband(header, body) {
                match record.body {
                    RecordBody::Lost { count } => {
                        overflow.since.get_or_insert(last_time);
                        overflow.lost_records += count;
                    }
                    RecordBody::LostSamples { count } => {
                        sender.add_loss(
                            Cause::HARDWARE,
                            decoder.only_event(),
                            count,
                            TimeSpan::at(last_time),
                        );
                    }
                    RecordBody::Throttle { is_throttled } => {
                        sender.add_throttle(record.time, is_throttled)
                    }
                    _ => {}
                }
            }
            self.min_free_bytes = self.min_free_bytes.min(free_bytes);
            if free_bytes < MAX_SAMPLE_BYTES {
                overflow.since.get_or_insert(last_time);
            }
        });
        if !is_intact {
            sender.send_gap(Cause::RING, TimeSpan::new(last_time, clock::now()));
        }
        overflow
    }
}
