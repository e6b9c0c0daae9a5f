//! Putting everything in one segment in time order.
//!
//! A [`SegmentSorter`] holds each [`Record`] back until no earlier one can come.

use super::{Filter, OwnedSample, SampleRef, Visitor};
use crate::error::Result;
use crate::format::{
    CgroupId, ChunkHeader, CounterRow, EncodedWait, Observations, TimelineEvent, records::OomKill,
};
use crate::model::{MonotonicNs, Pid, WallOffset};
use crate::reader::{Segment, TaskOrCgroup};
use crate::util::ReorderBuffer;
use foldhash::HashSet;

/// A test of task events against a filter.
///
/// A task event names no cgroup. So it passes if the filter accepts any context of its process in
/// the segment.
#[derive(Default)]
pub struct TaskEventFilter {
    /// `None` if all processes pass.
    pids: Option<HashSet<Pid>>,
}

impl TaskEventFilter {
    /// Creates the test for the task events of one segment.
    pub fn new(filter: &Filter, segment: &Segment) -> Self {
        if !filter.has_task_filter() {
            return Self { pids: None };
        }
        let pids = segment
            .contexts()
            .iter()
            .filter(|task| filter.matches(segment, TaskOrCgroup::Task(task)))
            .filter_map(|task| task.pid);
        Self { pids: Some(pids.collect()) }
    }

    /// Returns whether `event` passes. Losses and gaps always do.
    pub fn matches(&self, event: &TimelineEvent) -> bool {
        match (event, &self.pids) {
            (TimelineEvent::Task(entry), Some(pids)) => pids.contains(&entry.task.pid),
            _ => true,
        }
    }
}

/// Something in a segment that has a time.
pub enum Record {
    /// The start of the segment.
    Segment,
    /// The creation of a cgroup. One that is older than the segment comes at the segment's start.
    Cgroup(CgroupId),
    CgroupRemoved(CgroupId),
    Event(TimelineEvent),
    Sample(OwnedSample),
    Counters(Box<CounterRow>),
    OomKill(OomKill),
    Wait(EncodedWait),
}

/// A [`Record`] with its time.
pub struct TimedRecord {
    pub time: MonotonicNs,
    /// What converts `time` and the record's other times to the wall clock.
    pub wall_offset: WallOffset,
    pub record: Record,
}

/// A [`Record`] in the reorder buffer, which holds its time.
struct WaitingRecord {
    wall_offset: WallOffset,
    record: Record,
}

/// A [`Visitor`] of one segment that keeps its records, and returns them in time order.
pub struct SegmentSorter<'a> {
    filter: &'a Filter,
    task_event_filter: TaskEventFilter,
    /// The wall-clock offset of the current chunk, or of the segment before its first chunk.
    wall_offset: WallOffset,
    waiting: ReorderBuffer<WaitingRecord>,
}

impl<'a> SegmentSorter<'a> {
    /// Creates it for a scan with `filter`.
    pub fn new(filter: &'a Filter) -> Self {
        Self {
            filter,
            task_event_filter: TaskEventFilter::default(),
            wall_offset: WallOffset::default(),
            waiting: ReorderBuffer::default(),
        }
    }

    fn push(&mut self, time: MonotonicNs, record: Record) {
        self.waiting.push(time, WaitingRecord { wall_offset: self.wall_offset, record });
    }

    /// Adds a record from the segment's definitions, whose times the scan does not test.
    fn push_definition(&mut self, segment: &Segment, time: MonotonicNs, record: Record) {
        let time = time.max(segment.start());
        if self.filter.window.contains(segment.to_unix(time)) {
            self.push(time, record);
        }
    }

    /// Removes the oldest record if it is before `watermark`. [`MonotonicNs::MAX`] releases all.
    pub fn pop_before(&mut self, watermark: MonotonicNs) -> Option<TimedRecord> {
        let oldest = self.waiting.pop_before(watermark)?;
        let WaitingRecord { wall_offset, record } = oldest.item;
        Some(TimedRecord { time: oldest.time, wall_offset, record })
    }
}

impl Visitor for SegmentSorter<'_> {
    const WANTS_TASK_EVENTS: bool = true;
    const WANTS_WAITS: bool = true;

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.task_event_filter = TaskEventFilter::new(self.filter, segment);
        self.wall_offset = segment.wall_offset();
        self.push_definition(segment, segment.start(), Record::Segment);
        for cgroup in segment.cgroups() {
            if !self.filter.matches(segment, TaskOrCgroup::Cgroup(cgroup.id)) {
                continue;
            }
            let created = cgroup.created.unwrap_or(segment.start());
            self.push_definition(segment, created, Record::Cgroup(cgroup.id));
            if let Some(removed) = segment.removal_time(cgroup.id) {
                self.push_definition(segment, removed, Record::CgroupRemoved(cgroup.id));
            }
        }
        Ok(())
    }

    fn begin_chunk(&mut self, _: &Segment, header: &ChunkHeader, _: MonotonicNs) -> Result<bool> {
        self.wall_offset = header.wall_offset;
        Ok(true)
    }

    fn on_event(&mut self, event: &TimelineEvent) {
        if self.task_event_filter.matches(event) {
            self.push(event.time(), Record::Event(*event));
        }
    }

    fn on_observations(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        observations: &Observations,
    ) -> Result<()> {
        if self.filter.has_sample_filter() {
            return Ok(());
        }
        let mut push = |time: MonotonicNs, subject: TaskOrCgroup<'_>, record: Record| {
            // Counters that came late are of a time before their chunk.
            let time = time.max(header.span.from);
            if self.filter.window.contains(time.to_unix(header.wall_offset))
                && (!self.filter.has_task_filter() || self.filter.matches(segment, subject))
            {
                self.push(time, record);
            }
        };
        for &row in &observations.counters {
            push(row.span.to, TaskOrCgroup::Cgroup(row.cgroup), Record::Counters(row.into()));
        }
        for &kill in &observations.oom_kills {
            push(
                kill.time,
                TaskOrCgroup::Task(segment.context(kill.victim)),
                Record::OomKill(kill),
            );
        }
        for &wait in &observations.waits.rows {
            let task = segment.context(wait.context.as_context());
            push(wait.time, TaskOrCgroup::Task(task), Record::Wait(wait));
        }
        Ok(())
    }

    fn on_sample(&mut self, _segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        self.push(sample.encoded.time, Record::Sample(sample.into()));
        Ok(())
    }
}
