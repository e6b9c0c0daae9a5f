//! Samples between the stages of the writer: after attribution, and before encoding.
//!
//! To *attribute* a sample is to decide which thread, cgroup and mappings it had. Consecutive
//! samples of one thread share that result, an [`Attribution`], so they travel together as an
//! [`AttributedRun`], which hands out each [`AttributedSample`].
//!
//! A run owns all that it refers to. It does not change when the tracker moves on, holds no id of
//! the encoder, and can be sent to another thread.

use crate::binaries::ImageRef;
use crate::model::{CgroupKey, CpuId, EventId, MonotonicNs};
use crate::records::{ByteRange, Callchain, EventCount, Sample, SampleBatch, SampleTime};
use crate::track::{AddressSpace, Maps, TaskState};
use std::ops::Range;
use std::sync::Arc;

/// Consecutive samples of one CPU, as a range of a shared batch.
#[derive(Clone, Debug)]
pub struct SampleRun {
    cpu: Option<CpuId>,
    batch: Arc<SampleBatch>,
    /// A range of the batch's [`SampleBatch::times`].
    range: Range<usize>,
}

impl SampleRun {
    /// Creates the run of the samples at `range` in `batch`.
    pub fn new(cpu: Option<CpuId>, batch: Arc<SampleBatch>, range: Range<usize>) -> Self {
        Self { cpu, batch, range }
    }

    /// Returns the CPU of its samples, which a perf.data may not have.
    pub fn cpu(&self) -> Option<CpuId> {
        self.cpu
    }

    /// Returns how many samples it has.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Returns its last sample with that sample's time, unless it is empty.
    pub fn last(&self) -> Option<(&Sample, MonotonicNs)> {
        let last = *self.times().last()?;
        Some((self.batch.sample(last), last.time))
    }

    /// Counts its samples, with one result for each stretch of one event.
    pub fn count_events(&self) -> impl Iterator<Item = EventCount> {
        self.batch.count_events(self.times())
    }

    /// Removes and returns the first samples that have one thread and cgroup, unless it is empty.
    #[inline]
    pub fn pop_task_run(&mut self) -> Option<Self> {
        let times = self.times();
        let first_time = *times.first()?;
        let first = self.batch.sample(first_time);
        let is_of_other_task = |time: &SampleTime| {
            let sample = self.batch.sample(*time);
            !time.is_repeat_of(first_time)
                && (sample.task != first.task || sample.cgroup != first.cgroup)
        };
        let end = self.range.start + times.iter().position(is_of_other_task).unwrap_or(times.len());
        let head = Self { cpu: self.cpu, batch: self.batch.clone(), range: self.range.start..end };
        self.range.start = end;
        Some(head)
    }

    #[inline]
    fn times(&self) -> &[SampleTime] {
        &self.batch.times()[self.range.clone()]
    }
}

/// What a thread was when it was sampled.
#[derive(Clone, Debug)]
pub struct Attribution {
    pub task: TaskState,
    pub is_kernel_thread: bool,
    pub cgroup: CgroupKey,
    /// `None` if its process is unknown.
    pub address_space: Option<AddressSpace<ImageRef>>,
    /// The kernel's modules and generated code.
    pub kernel_maps: Maps<ImageRef>,
}

/// Consecutive samples of one thread on one CPU, with their [`Attribution`].
#[derive(Clone, Debug)]
pub struct AttributedRun {
    attribution: Attribution,
    samples: SampleRun,
}

/// One sample with its [`Attribution`], and the times at which it occurred again unchanged.
#[derive(Clone, Copy, Debug)]
pub struct AttributedSample<'a> {
    pub attribution: &'a Attribution,
    pub time: MonotonicNs,
    pub cpu: Option<CpuId>,
    pub event: EventId,
    /// How many occurrences of the event it stands for.
    pub period: u64,
    pub callchain: Callchain<'a>,
    /// The user registers, followed by the copy of the user stack. Empty if there is no copy.
    pub regs_and_stack: &'a [u8],
    /// Whether of the registers only `sp` and `pc` are known, as for a blocked thread.
    pub has_only_sp_and_pc: bool,
    /// A tracepoint's raw data.
    pub payload: &'a [u8],
    /// The samples right after it that differ only in their time. A storm is mostly these.
    pub repeats: &'a [SampleTime],
    /// Whether it is known to have the same stack as the sample that was handed out before it.
    pub has_previous_stack: bool,
}

impl AttributedSample<'_> {
    /// Returns its first repeat, with the others as the repeats of that.
    pub fn next_repeat(&self) -> Option<Self> {
        let (first, repeats) = self.repeats.split_first()?;
        Some(Self { time: first.time, repeats, has_previous_stack: true, ..*self })
    }

    /// Returns how many samples it stands for, with its repeats.
    #[inline]
    pub fn count(&self) -> usize {
        1 + self.repeats.len()
    }
}

impl AttributedRun {
    /// Creates a run from samples that all have `attribution`.
    pub fn new(attribution: Attribution, samples: SampleRun) -> Self {
        Self { attribution, samples }
    }

    /// Returns what the thread was.
    pub fn attribution(&self) -> &Attribution {
        &self.attribution
    }

    /// Returns how many samples it has.
    pub fn len(&self) -> usize {
        self.samples.len()
    }

    /// Returns its samples, in the order of the ring.
    #[inline]
    pub fn samples(&self) -> impl Iterator<Item = AttributedSample<'_>> {
        let batch = &*self.samples.batch;
        // A batch stores a callchain that repeats only once, so comparing ranges is enough.
        let mut previous_callchain: Option<ByteRange> = None;
        self.samples.times().chunk_by(|a, b| a.is_repeat_of(*b)).map(move |times| {
            let sample = batch.sample(times[0]);
            let callchain = sample.regs_and_stack.is_empty().then_some(sample.callchain);
            let has_previous_stack = callchain.is_some() && callchain == previous_callchain;
            previous_callchain = callchain;
            AttributedSample {
                attribution: &self.attribution,
                time: times[0].time,
                cpu: self.samples.cpu,
                event: sample.event,
                period: sample.period,
                callchain: Callchain(batch.bytes(sample.callchain)),
                regs_and_stack: batch.bytes(sample.regs_and_stack),
                has_only_sp_and_pc: false,
                payload: batch.bytes(sample.payload),
                repeats: &times[1..],
                has_previous_stack,
            }
        })
    }

    /// Returns the run without its first `count` samples, in which repeats count.
    pub fn skip(mut self, count: usize) -> Self {
        self.samples.range.start += count;
        self
    }
}
