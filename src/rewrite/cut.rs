//! A cut: a recording of what a filter selects from another, for a ticket.
//!
//! Each segment and each data chunk of the window becomes one of the cut. Of a workload that the
//! filter rejects, only the name is kept, and only if it was a blocker, a waker or the allocator of
//! an OOM kill. The host's own counters are kept.

use super::SegmentCopier;
use crate::error::Result;
use crate::format::records::{Cut, EventInfo, OomKill, SegmentHeader};
use crate::format::{
    CgroupId, ChunkHeader, ContextId, CounterRow, EncodedSample, EncodedWait, Observations, RunId,
    SegmentId, SegmentIndex, StackId, TimelineEvent, WorkloadTotal,
};
use crate::model::{Gap, Loss, MonotonicNs, TimeSpan, UnixNs, WallOffset};
use crate::query::{self, Filter, SampleRef, TaskEventFilter, Visitor};
use crate::reader::{IdCache, Inputs, ScanSummary, Segment, TaskOrCgroup};
use foldhash::HashSet;
use std::io::Write;

/// Writes the cut. `inputs` must be read with `FrameView::Copying`.
pub fn write_cut(inputs: &Inputs, filter: &Filter, out: &mut dyn Write) -> Result<ScanSummary> {
    let mut cutter = Cutter {
        filter,
        out,
        copier: SegmentCopier::keeping_ordinals(),
        run: None,
        unsealed_end: None,
        is_after_window: false,
        events: Vec::new(),
        task_events: TaskEventFilter::default(),
        selected_contexts: IdCache::default(),
        selected_cgroups: HashSet::default(),
    };
    let summary = query::scan(inputs, filter, &mut cutter)?;
    cutter.seal(true)?;
    Ok(summary)
}

/// A [`Visitor`] that writes a cut.
struct Cutter<'a> {
    filter: &'a Filter,
    out: &'a mut dyn Write,
    copier: SegmentCopier,
    /// The run of the segment that is being written.
    run: Option<RunId>,
    /// The end of the last chunk. That stays open for the counters that come after the window.
    unsealed_end: Option<MonotonicNs>,

    // The rest is valid for the current segment only.
    is_after_window: bool,
    /// Those of the current chunk, until it is known to be intact.
    events: Vec<TimelineEvent>,
    task_events: TaskEventFilter,
    selected_contexts: IdCache<ContextId, ()>,
    /// Those whose counters are kept.
    selected_cgroups: HashSet<CgroupId>,
}

impl Cutter<'_> {
    fn seal(&mut self, is_last: bool) -> Result<()> {
        if let Some(end) = self.unsealed_end.take() {
            self.out.write_all(&self.copier.seal(end, is_last).bytes)?;
        }
        Ok(())
    }

    /// Returns the part of `span` that is in the window, on the host's own clock.
    fn clip(&self, span: TimeSpan<MonotonicNs>, offset: WallOffset) -> TimeSpan<MonotonicNs> {
        let span = span.to_unix(offset);
        let part = self.filter.window.clip(span).unwrap_or(span);
        TimeSpan::new(part.from.to_monotonic(offset), part.to.to_monotonic(offset))
    }

    /// Finds the tasks and the cgroups that the filter accepts, as `stats` does.
    fn select(&mut self, segment: &Segment) {
        self.selected_contexts.reset(segment);
        self.selected_cgroups.clear();
        for task in segment.contexts() {
            if self.filter.matches(segment, TaskOrCgroup::Task(task)) {
                self.selected_contexts.insert(segment, task.id, ());
                self.selected_cgroups.extend(task.pid.map(|_| task.cgroup));
            }
        }
        for cgroup in segment.cgroups() {
            let is_host = cgroup.path.as_deref() == Some(b"/");
            if is_host || self.filter.matches(segment, TaskOrCgroup::Cgroup(cgroup.id)) {
                self.selected_cgroups.insert(cgroup.id);
            }
        }
    }

    fn begin_copy(&mut self, segment: &Segment) {
        let flags = self.filter.canonical_string();
        let mut header: SegmentHeader = segment.header().clone();
        if self.filter.is_selective() {
            // The recorder's own words may name other cgroups.
            header.target = format!("a cut by {flags}");
        }
        let mut events: Vec<EventInfo> = segment.events().into();
        events.retain(|event| self.filter.matches_event(&event.name));
        // The ids of a run still count up, and the same cut has the same ones each time.
        let shift = crc32fast::hash(format!("{flags} {:?}", self.filter.window).as_bytes());
        let id = SegmentId(segment.id().0.wrapping_add(u64::from(shift | 1) << 32));
        let start =
            segment.start().max(self.filter.window.since.to_monotonic(segment.wall_offset()));
        self.copier.begin_copy(segment, id, start, &header, &events);
        let source = segment.dictionary().cut.map_or(segment.id(), |cut| cut.source);
        self.copier.encoder.define(&Cut { source });
        if let Some(thinning) = &segment.thinning() {
            self.copier.encoder.define(thinning);
        }
        self.run = Some(header.run);

        // A container is listed even if it did not run, and with its tasks' namespaces.
        let window = self.filter.window;
        let is_alive = |id: CgroupId| {
            let created = segment.cgroup(id).and_then(|cgroup| cgroup.created);
            let created = created.map_or(UnixNs::MIN, |time| segment.to_unix(time));
            let removed = segment.removal_time(id).map_or(UnixNs::MAX, |it| segment.to_unix(it));
            window.overlaps(TimeSpan::new(created, removed))
        };
        for cgroup in segment.cgroups() {
            if self.selected_cgroups.contains(&cgroup.id) && is_alive(cgroup.id) {
                self.copier.cgroup(segment, cgroup.id);
            }
        }
        for task in segment.contexts() {
            if self.selected_contexts.get(segment, task.id).is_some() && is_alive(task.cgroup) {
                self.copier.context(segment, task.id);
            }
        }
    }

    fn add_events(&mut self, segment: &Segment, offset: WallOffset) {
        for event in std::mem::take(&mut self.events) {
            match event {
                TimelineEvent::Task(entry) => self.copier.add_task_event(segment, entry),
                TimelineEvent::Loss(loss) => {
                    let span = self.clip(loss.span, offset);
                    self.copier.encoder.add_loss(Loss { span, ..loss });
                }
                TimelineEvent::Gap(gap) => {
                    let span = self.clip(gap.span, offset);
                    self.copier.encoder.add_gap(Gap { span, ..gap });
                }
            }
        }
    }

    /// Copies what only a thinned chunk has. Its totals are right only for whole workloads.
    fn add_totals(&mut self, segment: &Segment, header: &ChunkHeader, all: &Observations) {
        for &chunks in &all.sources {
            self.copier.encoder.add_source_chunks(chunks);
        }
        if !self.filter.takes_whole_workloads()
            || !self.filter.window.contains(segment.time_of_step(header))
        {
            return;
        }
        for total in &all.totals {
            if self.selected_contexts.get(segment, total.context).is_some()
                && self.filter.matches_event(&segment.event_name(total.event))
            {
                let context = self.copier.context(segment, total.context);
                self.copier.encoder.add_total(WorkloadTotal { context, ..*total });
            }
        }
    }

    fn add_kills_and_waits(&mut self, segment: &Segment, offset: WallOffset, all: &Observations) {
        let Self { filter, copier, selected_contexts, .. } = self;
        let is_selected = |id: ContextId| selected_contexts.get(segment, id).is_some();
        let is_in_window = |time: MonotonicNs| filter.window.contains(time.to_unix(offset));
        for kill in
            all.oom_kills.iter().filter(|it| is_in_window(it.time) && is_selected(it.victim))
        {
            let (allocator, stack) = match is_selected(kill.allocator) {
                true => {
                    (copier.context(segment, kill.allocator), copier.stack(segment, kill.stack))
                }
                false => (copier.workload_name(segment, kill.allocator), StackId::default()),
            };
            let victim = copier.context(segment, kill.victim);
            copier.encoder.add_oom_kill(OomKill { time: kill.time, victim, allocator, stack });
        }
        copier.encoder.add_missed_waits(all.waits.missed);
        for wait in &all.waits.rows {
            if is_in_window(wait.time)
                && is_selected(wait.context.as_context())
                && filter.matches_wait_stack(segment, wait.stack)
            {
                let context = copier.wait_context(segment, wait.context, is_selected);
                let stack = copier.stack(segment, wait.stack);
                copier.encoder.add_wait(EncodedWait { context, stack, ..*wait });
            }
        }
    }
}

impl Visitor for Cutter<'_> {
    const WANTS_TASK_EVENTS: bool = true;
    const WANTS_COUNTERS: bool = true;
    const WANTS_WAITS: bool = true;

    fn wants_segment(&mut self, index: &SegmentIndex) -> bool {
        self.is_after_window = index.wall_span().from >= self.filter.window.until;
        true
    }

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.select(segment);
        self.task_events = TaskEventFilter::new(self.filter, segment);
        if self.is_after_window {
            self.copier.begin_source(segment);
        } else {
            self.seal(true)?;
            self.begin_copy(segment);
        }
        Ok(())
    }

    fn on_event(&mut self, event: &TimelineEvent) {
        self.events.extend(self.task_events.matches(event).then_some(*event));
    }

    fn on_observations(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        observations: &Observations,
    ) -> Result<()> {
        let offset = header.wall_offset;
        if self.filter.window.overlaps(header.wall_span()) {
            self.seal(false)?;
            let span = self.clip(header.span, offset);
            self.copier.encoder.set_wall_offset(offset);
            self.copier.encoder.set_span(span);
            self.unsealed_end = Some(span.to);
            self.add_events(segment, offset);
            self.add_kills_and_waits(segment, offset, observations);
            self.add_totals(segment, header, observations);
        }
        let Some(end) = self.unsealed_end.filter(|_| self.run == Some(segment.header().run)) else {
            return Ok(());
        };
        // A row stays whole, so that the window has the same share of it.
        for row in &observations.counters {
            if self.selected_cgroups.contains(&row.cgroup)
                && self.filter.window.overlaps(row.span.to_unix(offset))
            {
                let cgroup = self.copier.cgroup(segment, row.cgroup);
                self.copier.encoder.add_counters(end, CounterRow { cgroup, ..*row });
            }
        }
        Ok(())
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let context = self.copier.context(segment, sample.encoded.context);
        let stack = self.copier.stack(segment, sample.encoded.stack);
        let copy = EncodedSample { context, stack, ..sample.encoded };
        match segment.thinning() {
            Some(_) => self.copier.encoder.add_counted_sample(sample.event, &copy, sample.count),
            None => self.copier.encoder.add_sample(sample.event, sample.cpu, &copy),
        }
        Ok(())
    }
}
