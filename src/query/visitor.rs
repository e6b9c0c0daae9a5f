//! [`Visitor`], the callbacks of a [`scan`](super::scan()), and the sample that they are given.

use super::Weight;
use crate::error::Result;
use crate::format::{
    ChunkHeader, ContextId, EncodedSample, Observations, PeakSecond, SegmentIndex, StackId,
    TimelineEvent,
};
use crate::model::{CpuId, EventId, MonotonicNs, UnixNs};
use crate::reader::{EventIndex, Segment};

/// A sample that borrows from its chunk. Its ids have a meaning only in its [`Segment`].
#[derive(Clone, Copy, Debug)]
pub struct SampleRef<'a> {
    /// The event's id in the segment.
    pub event: EventId,
    /// The event's position in the scan's summary, which is the same for all segments.
    pub event_index: EventIndex,
    pub cpu: Option<CpuId>,
    pub wall_time: UnixNs,
    /// Whether its event takes stacks, and its own does not reach the start of its thread.
    pub has_incomplete_stack: bool,
    /// How many samples it stands for. Its period is the sum of theirs. It is 1 unless it is thinned.
    pub count: u64,
    pub encoded: EncodedSample<'a>,
}

impl SampleRef<'_> {
    /// Returns its count and its period.
    #[inline]
    pub fn weight(&self) -> Weight {
        Weight { samples: self.count, period: self.encoded.period }
    }
}

/// How much a [`Visitor`] looks at. A scan need not decode the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Stacks,
    /// The stacks of OOM kills, and no others.
    KillStacks,
    /// Tasks, and no stack.
    Tasks,
    /// Only which workload a sample is of. The totals of a thinned chunk come as its samples.
    Workloads {
        /// Whether the summary must count the incomplete stacks all the same.
        counts_incomplete: bool,
    },
}

/// A sample that outlives its chunk, but not its segment.
pub struct OwnedSample {
    pub event: EventId,
    pub cpu: Option<CpuId>,
    pub context: ContextId,
    pub stack: StackId,
    pub period: u64,
    pub count: u64,
    /// A tracepoint's raw data.
    pub payload: Box<[u8]>,
}

impl From<&SampleRef<'_>> for OwnedSample {
    fn from(sample: &SampleRef<'_>) -> Self {
        let EncodedSample { context, stack, period, payload, .. } = sample.encoded;
        let payload = payload.into();
        Self {
            event: sample.event,
            cpu: sample.cpu,
            context,
            stack,
            period,
            count: sample.count,
            payload,
        }
    }
}

/// A consumer of the samples of a scan. The methods are called in the order in which they stand.
///
/// Samples come chunk by chunk, and within a chunk CPU by CPU, so they are not in time order.
pub trait Visitor {
    /// Whether [`Self::on_event`] also gets forks, execs and the like, which cost time to decode.
    const WANTS_TASK_EVENTS: bool = false;
    /// Whether it has any use for samples.
    const WANTS_SAMPLES: bool = true;
    /// Whether [`Self::on_observations`] also gets the chunks just after the window, since those
    /// have the counters of its last seconds.
    const WANTS_COUNTERS: bool = false;
    /// Whether the observations have their waits, although the filter takes samples.
    const WANTS_WAITS: bool = false;
    /// Whether samples say if their stacks are complete, and the summary counts those that are not.
    const WANTS_STACK_FACTS: bool = true;

    /// Returns how much it looks at in a segment.
    fn detail(&self, _index: &SegmentIndex) -> Detail {
        Detail::Stacks
    }

    /// Returns whether to read a segment. It is asked before the definitions are decoded.
    fn wants_segment(&mut self, _index: &SegmentIndex) -> bool {
        true
    }

    /// Starts a segment. The ids of the one before are no longer valid.
    fn begin_segment(&mut self, _segment: &Segment) -> Result<()> {
        Ok(())
    }

    /// Starts a data chunk, and returns whether to read it.
    ///
    /// `watermark` is the earliest time in this chunk and in the segment's later ones.
    fn begin_chunk(
        &mut self,
        _segment: &Segment,
        _header: &ChunkHeader,
        _watermark: MonotonicNs,
    ) -> Result<bool> {
        Ok(true)
    }

    /// Takes a loss, a gap or a task event that passed the filter's tests of time, CPU and event.
    fn on_event(&mut self, _event: &TimelineEvent) {}

    /// Takes all counters, OOM kills and waits of a chunk. The filter has not been applied to them.
    fn on_observations(
        &mut self,
        _segment: &Segment,
        _header: &ChunkHeader,
        _observations: &Observations,
    ) -> Result<()> {
        Ok(())
    }

    /// Takes a sample that passed the filter.
    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()>;

    /// Takes the highest second of the workload whose total has just come as a sample.
    fn on_peak(&mut self, _header: &ChunkHeader, _peak: PeakSecond) {}

    /// Ends a data chunk. It is not called for one that was skipped or is damaged.
    fn end_chunk(&mut self, _header: &ChunkHeader) {}

    /// Ends a segment.
    fn end_segment(&mut self, _segment: &Segment) -> Result<()> {
        Ok(())
    }
}
