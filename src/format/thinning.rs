//! What only a thinned segment has: its [`Thinning`], and the [`WorkloadTotal`]s of each step.
//!
//! Such a segment has one data chunk for each *step* of the wall clock, or for each part of a step.
//! Its samples and waits have counts, since each stands for many.

use super::records::TotalBlock;
use super::wire::{DeltaCodec, PayloadWriter, WireReader, put_varint, to_u32};
use super::{ContextId, DecodeError, SegmentId};
use crate::model::{EventId, MonotonicNs};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The most totals in one chunk. The writer seals long before.
const MAX_TOTALS: usize = 1 << 17;

/// Consecutive segment ids, which can wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SegmentRange {
    pub first: SegmentId,
    pub last: SegmentId,
}

impl SegmentRange {
    /// Returns the range of one id.
    pub fn of(id: SegmentId) -> Self {
        Self { first: id, last: id }
    }

    /// Returns whether it has this id.
    pub fn contains(self, id: SegmentId) -> bool {
        id.0.wrapping_sub(self.first.0) <= self.last.0.wrapping_sub(self.first.0)
    }

    /// Returns whether they have an id in common.
    pub fn overlaps(self, other: Self) -> bool {
        self.contains(other.first) || other.contains(self.first)
    }
}

/// The mark of a thinned segment. It is in the segment's first chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thinning {
    pub step_ns: u64,
    /// The whole segments that it stands for, together with all others that have the same mark.
    pub sources: SegmentRange,
}

impl Thinning {
    /// Returns the length of a step. Steps start at its multiples on the wall clock.
    pub fn step(self) -> Duration {
        Duration::from_nanos(self.step_ns)
    }
}

/// Chunks of a whole segment of which a thinned chunk stands for all or a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceChunks {
    pub segment: SegmentId,
    /// Sequence numbers.
    pub first: u32,
    pub last: u32,
}

/// A workload's highest second in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeakSecond {
    pub start: MonotonicNs,
    pub period: u64,
}

/// The sums of one event's samples in one cgroup of a workload, for one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkloadTotal {
    pub event: EventId,
    /// Any task of it.
    pub context: ContextId,
    pub samples: u64,
    pub period: u64,
    pub incomplete_stacks: u64,
    /// That of the whole workload. Only one of its totals has it.
    pub peak: Option<PeakSecond>,
}

/// Appends one record with `totals`, unless there are none.
pub fn write_totals(totals: &[WorkloadTotal], chunk_start: MonotonicNs, out: &mut PayloadWriter) {
    if totals.is_empty() {
        return;
    }
    let mut columns = [const { Vec::new() }; 7];
    let [events, contexts, samples, periods, incomplete, peak_periods, peak_starts] = &mut columns;
    let mut context_codec = DeltaCodec::default();
    for total in totals {
        put_varint(events, total.event.0.into());
        put_varint(contexts, context_codec.encode(total.context.0.into()));
        put_varint(samples, total.samples);
        put_varint(periods, total.period);
        put_varint(incomplete, total.incomplete_stacks);
        let peak = total.peak.filter(|peak| peak.period > 0);
        put_varint(peak_periods, peak.map_or(0, |peak| peak.period));
        if let Some(peak) = peak {
            put_varint(peak_starts, DeltaCodec::starting_at(chunk_start.0).encode(peak.start.0));
        }
    }
    out.block(&TotalBlock { count: totals.len() as u32 }, &columns);
}

/// Decodes the body of such a record, and appends its totals.
pub fn read_totals(
    mut body: WireReader<'_>,
    chunk_start: MonotonicNs,
    totals: &mut Vec<WorkloadTotal>,
) -> Result<(), DecodeError> {
    let head: TotalBlock = body.fields()?;
    if totals.len() + head.count as usize > MAX_TOTALS {
        return Err(DecodeError::TooLarge);
    }
    let [mut events, mut contexts, mut samples, mut periods, mut incomplete] = body.columns()?;
    let [mut peak_periods, mut peak_starts] = body.columns()?;
    let mut context_codec = DeltaCodec::default();
    for _ in 0..head.count {
        let peak = match peak_periods.varint()? {
            0 => None,
            period => {
                let start = DeltaCodec::starting_at(chunk_start.0).decode(peak_starts.varint()?);
                Some(PeakSecond { start: MonotonicNs(start), period })
            }
        };
        let samples = samples.varint_u32()?;
        totals.push(WorkloadTotal {
            event: EventId(events.varint_u32()?),
            context: ContextId(to_u32(context_codec.decode(contexts.varint()?))?),
            samples: samples.into(),
            period: periods.varint()?,
            incomplete_stacks: incomplete.varint_u32()?.min(samples).into(),
            peak,
        });
    }
    Ok(())
}
