//! [`Summarizer`], which builds a scan's [`ScanSummary`] from what the filter selects.

use super::Filter;
use crate::format::{ChunkHeader, RunId, TimelineEvent, WAITS_EVENT};
use crate::model::{CpuId, EventId, Loss, MonotonicNs, TimeSpan, UnixNs, WallOffset};
use crate::reader::{
    CoverageBuilder, EventIndex, FileOutcome, HostName, Inputs, Notice, SampleTally, ScanSummary,
    Segment, SpanSet,
};
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// One run of the recorder.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct RunKey {
    host: HostName,
    run: RunId,
}

impl RunKey {
    fn of(segment: &Segment) -> Self {
        Self { host: segment.host().clone(), run: segment.header().run }
    }
}

/// How a run's clock related to the wall clock from some time on.
#[derive(Clone, Copy)]
struct ClockReading {
    since: MonotonicNs,
    wall_offset: WallOffset,
}

/// What has been read of one segment so far. Several segments can be read at once.
#[derive(Default)]
pub struct SegmentTally {
    /// Its events that the filter accepts.
    events: BTreeSet<EventIndex>,
    /// The time of its intact data chunks, within the window.
    read: SpanSet,
    /// That of its first data chunk, and each that differs from the one before.
    clock_readings: Vec<ClockReading>,
}

impl SegmentTally {
    /// Notes how the clocks relate in a data chunk, whether that is read or not.
    pub fn check_clock(&mut self, header: &ChunkHeader) {
        let wall_offset = header.wall_offset;
        if self.clock_readings.last().is_none_or(|last| last.wall_offset != wall_offset) {
            self.clock_readings.push(ClockReading { since: header.span.from, wall_offset });
        }
    }
}

/// The summary of a scan that is under way, with what it must remember to complete it.
pub struct Summarizer<'a> {
    filter: &'a Filter,
    summary: ScanSummary,
    coverage: CoverageBuilder,
    /// By the event's name. `None` is for an event that the filter rejects.
    event_indices: HashMap<Arc<str>, Option<EventIndex>>,
    /// Indexed like the summary's runs.
    seen_runs: IndexSet<RunKey>,
    clock_readings: BTreeMap<RunKey, Vec<ClockReading>>,
    missed_waits: Duration,
    idle_waits: Duration,
}

impl<'a> Summarizer<'a> {
    /// Creates it for a scan with this filter.
    pub fn new(filter: &'a Filter) -> Self {
        Self {
            filter,
            summary: ScanSummary::default(),
            coverage: CoverageBuilder::default(),
            event_indices: HashMap::default(),
            seen_runs: IndexSet::new(),
            clock_readings: BTreeMap::new(),
            missed_waits: Duration::ZERO,
            idle_waits: Duration::ZERO,
        }
    }

    /// Returns the index of a segment's event in the summary, or `None` if the filter rejects it.
    pub fn event_index(
        &mut self,
        segment: &Segment,
        tally: &mut SegmentTally,
        id: EventId,
    ) -> Option<EventIndex> {
        if self.filter.takes_waits() && !(id == WAITS_EVENT && segment.has_waits()) {
            return None;
        }
        let index = *self.event_indices.entry(segment.event_name(id)).or_insert_with_key(|name| {
            if !self.filter.matches_event(name) {
                return None;
            }
            let info = segment.event(id).cloned().unwrap_or_default();
            Some(self.summary.add_event(name.clone(), &info))
        });
        tally.events.extend(index);
        index
    }

    /// Counts a segment, and notes what its definitions show. Events without samples count too.
    pub fn begin_segment(&mut self, segment: &Segment, is_repeated: bool) -> SegmentTally {
        let mut tally = SegmentTally::default();
        for event in segment.events() {
            self.event_index(segment, &mut tally, event.id);
        }
        if self.filter.takes_waits() {
            self.event_index(segment, &mut tally, WAITS_EVENT);
        }
        self.summary.segments += 1;
        self.summary.stats_interval = self.summary.stats_interval.max(segment.stats_interval());
        self.summary.has_waits |= segment.has_waits();
        if segment.host().is_some() && self.seen_runs.insert(RunKey::of(segment)) {
            self.summary.add_run(segment.header());
        }
        if is_repeated {
            self.summary.add_notice(Notice::DuplicateSegment);
        }
        if segment.cgroups().iter().any(|cgroup| cgroup.kernel_id.is_none()) {
            self.summary.add_notice(Notice::CgroupsFromProc);
        }
        tally
    }

    /// Adds what has been read of a segment to its host's time.
    pub fn end_segment(&mut self, segment: &Segment, tally: SegmentTally) {
        self.coverage.add_read(segment.host(), tally.events, &tally.read);
        self.clock_readings.entry(RunKey::of(segment)).or_default().extend(tally.clock_readings);
    }

    /// Counts the time of a data chunk that is intact as recorded.
    pub fn add_chunk(&mut self, segment: &Segment, tally: &mut SegmentTally, header: &ChunkHeader) {
        if let Some(thinning) = segment.thinning()
            && let Some(span) = self.filter.window.clip(header.wall_span())
            && span.from < span.to
        {
            self.summary.add_thinned(thinning.step(), span);
        }
        if let Some(span) = self.filter.window.clip(header.wall_span()) {
            tally.read.add(span);
        }
    }

    /// Notes the time of a segment or a chunk that the visitor did not want, and so is no gap.
    pub fn add_skipped(&mut self, span: TimeSpan<UnixNs>) {
        self.coverage.add_skipped(span);
    }

    /// Counts samples that passed the filter.
    pub fn add_samples(&mut self, event: EventIndex, tally: &SampleTally) {
        self.summary.add_samples(event, tally);
    }

    /// Counts time in which no waits were looked for.
    pub fn add_missed_waits(&mut self, duration: Duration) {
        self.missed_waits = self.missed_waits.saturating_add(duration);
    }

    /// Counts waiting that the filter has left out as idle.
    pub fn add_idle_waits(&mut self, duration: Duration) {
        self.idle_waits = self.idle_waits.saturating_add(duration);
    }

    /// Returns whether `event` passes the filter's tests of time, CPU and perf event. If it does,
    /// and is a loss or a gap, it is counted.
    pub fn add_event(
        &mut self,
        segment: &Segment,
        tally: &mut SegmentTally,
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
                let ends_as_window_starts = span.from == span.to && gap.span.from < gap.span.to;
                if !ends_as_window_starts {
                    self.coverage.add_gap(segment.host(), span, gap.cause, gap.cpu);
                }
                true
            }
            TimelineEvent::Loss(loss) => self.add_loss(segment, tally, header, loss),
        }
    }

    /// Nobody knows whose the lost samples were, so a loss counts whatever tasks the filter wants.
    fn add_loss(
        &mut self,
        segment: &Segment,
        tally: &mut SegmentTally,
        header: &ChunkHeader,
        loss: &Loss,
    ) -> bool {
        let event = loss.event.and_then(|id| self.event_index(segment, tally, id));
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

    /// Adds what another has counted in later segments. Returns the index here for each of its events.
    pub fn join(&mut self, mut later: Self) -> Vec<EventIndex> {
        let mut next_index = self.summary.events.len() as u32;
        let mut events = Vec::new();
        for event in &later.summary.events {
            let index = self.event_indices.entry(event.name.clone()).or_default();
            events.push(*index.get_or_insert_with(|| {
                next_index += 1;
                EventIndex(next_index - 1)
            }));
        }
        for (run, header) in
            later.seen_runs.into_iter().zip(std::mem::take(&mut later.summary.runs))
        {
            if self.seen_runs.insert(run) {
                self.summary.add_run(&header);
            }
        }
        self.summary.join(later.summary, &events);
        self.coverage.join(later.coverage, &events);
        for (run, readings) in later.clock_readings {
            self.clock_readings.entry(run).or_default().extend(readings);
        }
        self.add_missed_waits(later.missed_waits);
        self.add_idle_waits(later.idle_waits);
        events
    }

    /// Returns the summary of the scan of `inputs`, with the `outcomes` of those that were read.
    pub fn finish(
        mut self,
        inputs: &Inputs,
        outcomes: BTreeMap<usize, FileOutcome>,
    ) -> ScanSummary {
        for (position, outcome) in outcomes {
            let name = inputs.files()[position].name.clone();
            match outcome {
                FileOutcome::Read(condition) => self.summary.add_file(&name, condition),
                FileOutcome::Expired => self.summary.add_notice(Notice::FileExpired { name }),
            }
        }
        if !self.missed_waits.is_zero() {
            self.summary.add_notice(Notice::WaitsMissed(self.missed_waits));
        }
        if !self.idle_waits.is_zero() {
            self.summary.add_notice(Notice::IdleWaitsLeftOut(self.idle_waits));
        }
        for (step, TimeSpan { from, to }) in self.summary.thinned.clone() {
            self.summary.add_notice(Notice::Thinned { from, to, step });
        }
        self.add_host_spans(inputs);
        self.add_clock_steps();
        self.summary.set_coverage(self.coverage.finish());
        self.summary
    }

    /// Gives each host its span. Segments outside the window count, since the window may begin or
    /// end in an outage.
    fn add_host_spans(&mut self, inputs: &Inputs) {
        let window = self.filter.window;
        let mut spans: HashMap<&HostName, TimeSpan<UnixNs>> = HashMap::default();
        let mut hosts_in_named_files = HashSet::default();
        for input in inputs.files() {
            for segment in input.segments.iter() {
                if let Some(span) = window.clip(segment.span) {
                    self.coverage.add_segment(&segment.host, span);
                }
                // Segments without a host need not belong together, and may be damaged copies.
                if segment.host.is_none() {
                    continue;
                }
                let span = spans.entry(&segment.host).or_insert(segment.span);
                *span = span.union(segment.span);
                if !input.is_in_store() {
                    hosts_in_named_files.insert(&segment.host);
                }
            }
        }
        for (host, span) in spans {
            if self.filter.matches_host(host)
                && let Some(span) = window.clip(span)
            {
                self.coverage.extend_span(host, span, hosts_in_named_files.contains(host));
            }
        }
    }

    /// Notes each step of a host's wall clock. After one, some times are missing or occur twice.
    fn add_clock_steps(&mut self) {
        for (run, mut readings) in std::mem::take(&mut self.clock_readings) {
            readings.sort_by_key(|reading| reading.since);
            for [before, after] in readings.array_windows() {
                let from = after.since.to_unix(before.wall_offset);
                let to = after.since.to_unix(after.wall_offset);
                let stepped = TimeSpan::new(from.min(to), from.max(to));
                if from == to || !self.filter.window.overlaps(stepped) {
                    continue;
                }
                if from < to {
                    self.coverage.add_clock_step(&run.host, stepped);
                }
                self.summary.add_notice(Notice::ClockStep {
                    from: from.round_down_to(Duration::from_secs(1)),
                    to: to.round_down_to(Duration::from_secs(1)),
                    is_backward: to < from,
                });
            }
        }
    }
}
