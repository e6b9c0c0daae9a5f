//! Decoded records on their way from a reader to the writer.
//!
//! A batch keeps the fields of variable length in one buffer, and its records refer to them by
//! [`ByteRange`]. Batches are reused, so filling one allocates nothing.

use super::leaf::{corrected_callchain, is_in_guest};
use super::{RawSample, RecordBody, Sideband};
use crate::model::{CgroupKey, CpuId, EventId, MonotonicNs, TaskId, TimeSpan};

/// A range of a batch's buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByteRange {
    start: u32,
    length: u32,
}

impl ByteRange {
    /// Returns whether it holds no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    #[inline]
    fn slice(self, buffer: &[u8]) -> &[u8] {
        &buffer[self.start as usize..][..self.length as usize]
    }

    /// Appends `data` to `buffer`, and returns where it is.
    #[inline]
    fn append(buffer: &mut Vec<u8>, data: &[u8]) -> Self {
        let range = Self { start: buffer.len() as u32, length: data.len() as u32 };
        buffer.extend_from_slice(data);
        range
    }

    /// Returns this range if it holds `data` already, and else appends it.
    ///
    /// The writer can then recognize a repeat by its range alone.
    #[inline]
    fn reuse_or_append(self, buffer: &mut Vec<u8>, data: &[u8]) -> Self {
        if bytes_equal(self.slice(buffer), data) { self } else { Self::append(buffer, data) }
    }
}

/// Returns `one == other`, without calling `memcmp` for empty slices.
///
/// With AVX-512, `memcmp` takes hundreds of nanoseconds over an empty slice's dangling pointer.
#[inline]
pub fn bytes_equal(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && (one.is_empty() || one == other)
}

/// When a sample was taken, and which of its batch's [`Sample`]s has its other fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleTime {
    pub time: MonotonicNs,
    index: u32,
}

impl SampleTime {
    /// Returns whether the two samples differ only in their time.
    #[inline]
    pub fn is_repeat_of(self, other: Self) -> bool {
        self.index == other.index
    }
}

/// All of a sample but its time. Consecutive samples that differ only in their time share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub cgroup: CgroupKey,
    pub period: u64,
    pub task: TaskId,
    pub event: EventId,
    /// The words of a [`Callchain`](super::Callchain), which starts at the sampled address.
    pub callchain: ByteRange,
    /// A tracepoint's raw data.
    pub payload: ByteRange,
    /// The user registers, followed by the copy of the user stack. Empty without registers.
    pub regs_and_stack: ByteRange,
}

/// The number of consecutive samples of one event, and the time that they span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventCount {
    pub event: EventId,
    pub count: u64,
    pub span: TimeSpan<MonotonicNs>,
}

/// One CPU's samples, in the order of its ring.
#[derive(Clone, Debug, Default)]
pub struct SampleBatch {
    times: Vec<SampleTime>,
    samples: Vec<Sample>,
    buffer: Vec<u8>,
    /// Where the current sample's callchain is built, if it needs correcting.
    callchain_buffer: Vec<u8>,
}

impl SampleBatch {
    /// Adds a sample. `header_misc` is the `misc` field of its record's header.
    #[inline(always)]
    pub fn push(&mut self, event: EventId, header_misc: u16, raw: &RawSample<'_>) {
        let previous = self.samples.last().copied();
        let Sample { callchain, payload, regs_and_stack, .. } = previous.unwrap_or_default();
        let corrected = corrected_callchain(header_misc, raw, &mut self.callchain_buffer);
        let callchain = callchain.reuse_or_append(&mut self.buffer, corrected);
        let payload = payload.reuse_or_append(&mut self.buffer, raw.payload);
        let regs_and_stack = if raw.user_regs.is_empty() || is_in_guest(header_misc) {
            ByteRange::default()
        } else if raw.user_stack.is_empty() {
            regs_and_stack.reuse_or_append(&mut self.buffer, raw.user_regs)
        } else {
            let regs = ByteRange::append(&mut self.buffer, raw.user_regs);
            let stack = ByteRange::append(&mut self.buffer, raw.user_stack);
            ByteRange { length: regs.length + stack.length, ..regs }
        };
        let RawSample { time, cgroup, period, task, .. } = *raw;
        let sample = Sample { cgroup, period, task, event, callchain, payload, regs_and_stack };
        if previous != Some(sample) {
            self.samples.push(sample);
        }
        self.times.push(SampleTime { time, index: self.samples.len() as u32 - 1 });
    }

    /// Returns one entry for each sample that was added.
    #[inline]
    pub fn times(&self) -> &[SampleTime] {
        &self.times
    }

    /// Returns the other fields of the sample taken at `time`, which must be from this batch.
    #[inline]
    pub fn sample(&self, time: SampleTime) -> &Sample {
        &self.samples[time.index as usize]
    }

    /// Returns the bytes of a field of one of its samples.
    #[inline]
    pub fn bytes(&self, range: ByteRange) -> &[u8] {
        range.slice(&self.buffer)
    }

    /// Returns whether any sample has a cgroup other than the root.
    pub fn has_cgroup_below_root(&self) -> bool {
        self.samples.iter().any(|sample| sample.cgroup > CgroupKey::ROOT)
    }

    /// Counts the samples of `times`, with one result for each stretch of one event.
    pub fn count_events<'a>(
        &'a self,
        times: &'a [SampleTime],
    ) -> impl Iterator<Item = EventCount> + 'a {
        times.chunk_by(|a, b| self.sample(*a).event == self.sample(*b).event).map(|times| {
            let span = TimeSpan::new(times[0].time, times[times.len() - 1].time);
            EventCount { event: self.sample(times[0]).event, count: times.len() as u64, span }
        })
    }

    /// Returns the bytes in use.
    #[inline]
    pub fn size(&self) -> usize {
        size_of_val(&*self.times) + size_of_val(&*self.samples) + self.buffer.len()
    }

    /// Removes all samples, and keeps the memory.
    pub fn clear(&mut self) {
        self.times.clear();
        self.samples.clear();
        self.buffer.clear();
    }
}

/// A [`Sideband`] whose bytes are in its batch's buffer.
#[derive(Clone, Copy, Debug)]
struct StoredSideband {
    time: MonotonicNs,
    cpu: Option<CpuId>,
    body: RecordBody,
    bytes: ByteRange,
}

/// One CPU's sideband records, in the order of its ring.
#[derive(Debug, Default)]
pub struct SidebandBatch {
    records: Vec<StoredSideband>,
    buffer: Vec<u8>,
}

impl SidebandBatch {
    /// Adds a copy of `record`.
    pub fn push(&mut self, record: Sideband<'_>) {
        let Sideband { time, cpu, body, bytes } = record;
        let bytes = ByteRange::append(&mut self.buffer, bytes);
        self.records.push(StoredSideband { time, cpu, body, bytes });
    }

    /// Returns the records, oldest first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Sideband<'_>> {
        self.records.iter().map(|&StoredSideband { time, cpu, body, bytes }| Sideband {
            time,
            cpu,
            body,
            bytes: bytes.slice(&self.buffer),
        })
    }

    /// Returns the bytes in use.
    pub fn size(&self) -> usize {
        size_of_val(&*self.records) + self.buffer.len()
    }

    /// Removes all records, and keeps the memory.
    pub fn clear(&mut self) {
        self.records.clear();
        self.buffer.clear();
    }
}
