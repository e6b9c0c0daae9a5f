//! Emptying one CPU's two rings into batches. It never waits, and allocates nothing for a record.

use super::protocol::RingRecord;
use super::sender::BatchSender;
use super::{CpuRings, MappedRing, ReaderMessage, Ring, SampleDecoder, WriterLink};
use crate::events::SIDEBAND_FORMAT;
use crate::model::{Cause, CpuId, MonotonicNs, TimeSpan};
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
}

/// Returns whether workers must act on a record before its task or cgroup is gone.
fn is_urgent(body: RecordBody) -> bool {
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
