//! [`Summarizer`], which builds a scan's [`ScanSummary`] from what the filter selects.

use super::Filter;
use crate::format::{ChunkHeader, RunId, SegmentId, TimelineEvent};
use crate::model::{Cause, CpuId, EventId, Loss, MonotonicNs, TimeSpan, UnixNs, WallOffset};
use crate::reader::{
    EventIndex, FileCondition, Input, Inputs, Notice, ScanSummary, Segment, WallGap,
};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

/// Beyond this many segments, duplicates are no longer looked for.
const MAX_REMEMBERED_SEGMENTS: usize = 1 << 20;
/// The longest time between two files of a store that does not count as an outage.
const MAX_TIME_BETWEEN_FILES: Duration = Duration::from_millis(1);

/// What is equal in two copies of a segment.
#[derive(PartialEq, Eq, Hash)]
struct SegmentFingerprint {
    id: SegmentId,
    start: MonotonicNs,
    wall_offset: WallOffset,
}

/// How one run's clock related to the wall clock in some chunk.
#[derive(Clone, Copy)]
struct ClockReading {
    run: RunId,
    wall_offset: WallOffset,
}

/// The summary of a scan that is under way, with what it must remember to complete it.
pub struct Summarizer<'a> {
    filter: &'a Filter,
    summary: ScanSummary,
    /// By the event's name. `None` is for an event that the filter rejects.
    event_indices: HashMap<Arc<str>, Option<EventIndex>>,
    seen_segments: HashSet<SegmentFingerprint>,
    /// The reading in the last data chunk.
    last_clock: Option<ClockReading>,
}

impl<'a> Summarizer<'a> {
    /// Creates it for a scan with this filter.
    pub fn new(filter: &'a Filter) -> Self {
        Self {
            filter,
            summary: ScanSummary::default(),
            event_indices: HashMap::default(),
            seen_segments: HashSet::default(),
            last_clock: None,
        }
    }

    /// Returns the index of a segment's event in the summary, or `None` if the filter rejects it.
    pub fn event_index(&mut self, segment: &Segment, id: EventId) -> Option<EventIndex> {
        *self.event_indices.entry(segment.event_name(id)).or_insert_with_key(|name| {
            if !self.filter.matches_event(name) {
                return None;
            }
            let info = segment.event(id).cloned().unwrap_or_default();
            Some(self.summary.add_event(name.clone(), &info))
        })
    }

    /// Counts a segment, and notes what its definitions show. Events without samples count too.
    pub fn add_segment(&mut self, segment: &Segment) {
        if self.seen_segments.len() < MAX_REMEMBERED_SEGMENTS {
            let is_new = self.seen_segments.insert(SegmentFingerprint {
                id: segment.id(),
                start: segment.start(),
                wall_offset: segment.wall_offset(),
            });
            if !is_new {
                self.summary.add_notice(Notice::DuplicateSegment);
            }
        }
        for event in segment.events() {
            self.event_index(segment, event.id);
        }
        self.summary.add_segment(segment.header());
        if segment.has_late_names() {
            self.summary.add_notice(Notice::LateJitNames);
        }
        if segment.cgroups().iter().any(|cgroup| cgroup.kernel_id.is_none()) {
            self.summary.add_notice(Notice::CgroupsFromProc);
        }
    }

    /// Notes a step of the wall clock since the last data chunk. After one, some times are missing
    /// or occur twice.
    pub fn check_clock(&mut self, segment: &Segment, header: &ChunkHeader) {
        let now = ClockReading { run: segment.header().run, wall_offset: header.wall_offset };
        let last = self.last_clock.unwrap_or(now);
        self.last_clock = Some(now);
        if last.run != now.run || last.wall_offset == now.wall_offset {
            return;
        }
        let from = header.span.from.to_unix(last.wall_offset);
        let to = header.span.from.to_unix(now.wall_offset);
        if self.filter.window.overlaps(TimeSpan::new(from.min(to), from.max(to))) {
            self.summary.add_notice(Notice::ClockStep {
                from: round_down_to_second(from),
                to: round_down_to_second(to),
                is_backward: to < from,
            });
        }
    }

    /// Counts the time of a data chunk that is intact as recorded.
    pub fn add_chunk(&mut self, header: &ChunkHeader) {
        if let Some(span) = self.filter.window.clip(header.wall_span()) {
            self.summary.add_covered(span);
        }
    }

    /// Counts samples that passed the filter.
    pub fn add_samples(&mut self, event: EventIndex, samples: u64, incomplete_stacks: u64) {
        self.summary.add_samples(event, samples, incomplete_stacks);
    }

    /// Returns whether `event` passes the filter's tests of time, CPU and perf event. If it does,
    /// and is a loss or a gap, it is counted.
    pub fn add_event(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        event: &TimelineEvent,
    ) -> bool {
        match event {
            TimelineEvent::Task(entry) => {
                self.filter.window.contains(entry.time.to_unix(header.wall_offset))
            }
            TimelineEvent::Gap(gap) => {
                let Some(span) = self.selected_part(header, gap.span, gap.cpu) else {
                    return false;
                };
                self.summary.add_gap(WallGap { span, cause: gap.cause, cpu: gap.cpu });
                true
            }
            TimelineEvent::Loss(loss) => self.add_loss(segment, header, loss),
        }
    }

    /// Nobody knows whose the lost samples were, so a loss counts whatever tasks the filter wants.
    fn add_loss(&mut self, segment: &Segment, header: &ChunkHeader, loss: &Loss) -> bool {
        let event = loss.event.and_then(|id| self.event_index(segment, id));
        let is_of_rejected_event = loss.event.is_some() && event.is_none();
        if is_of_rejected_event || self.selected_part(header, loss.span, loss.cpu).is_none() {
            return false;
        }
        self.summary.add_loss(event, loss.cause, loss.count);
        true
    }

    /// Returns the part of a loss's or a gap's time that is in the window, if its CPU is wanted.
    fn selected_part(
        &self,
        header: &ChunkHeader,
        span: TimeSpan<MonotonicNs>,
        cpu: Option<CpuId>,
    ) -> Option<TimeSpan<UnixNs>> {
        if cpu.is_some() && !self.filter.matches_cpu(cpu) {
            return None;
        }
        self.filter.window.clip(span.to_unix(header.wall_offset))
    }

    /// Counts a file that has been read to its end.
    pub fn add_file(&mut self, input: &Input, condition: FileCondition) {
        self.summary.add_file(&input.name, condition);
    }

    /// Notes a file that was gone from its store when its turn came.
    pub fn add_expired_file(&mut self, input: &Input) {
        self.summary.add_notice(Notice::FileExpired { name: input.name.clone() });
    }

    /// Returns the summary of the scan of `inputs`.
    pub fn finish(mut self, inputs: &Inputs) -> ScanSummary {
        self.add_outages(inputs);
        self.summary.sort_gaps();
        self.summary
    }

    /// Adds a gap for each break between a store's files, which only a stopped recorder leaves.
    fn add_outages(&mut self, inputs: &Inputs) {
        let mut store_ends = HashMap::default();
        for input in inputs.files() {
            let Some(store) = input.store() else { continue };
            let Some(file_span) = input.span else { continue };
            let store_end = store_ends.entry(store).or_insert(file_span.from);
            let outage = TimeSpan::new(*store_end, file_span.from);
            *store_end = file_span.to.max(*store_end);
            if outage.from + MAX_TIME_BETWEEN_FILES < outage.to
                && let Some(span) = self.filter.window.clip(outage)
            {
                self.summary.add_gap(WallGap { span, cause: Cause::NOT_RECORDING, cpu: None });
            }
        }
    }
}

fn round_down_to_second(time: UnixNs) -> UnixNs {
    time - Duration::from_nanos(time.0.rem_euclid(1_000_000_000) as u64)
}
