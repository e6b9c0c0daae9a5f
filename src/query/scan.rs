//! [`scan`], the one loop over segments, chunks and samples that all reading commands share.
//!
//! It holds one segment's definitions and one chunk at a time. A [`SegmentReader`] decodes them,
//! the [`Filter`] selects, the [`Summarizer`] counts, and the [`Visitor`] gets what is left. A
//! caller that needs several segments at once takes the same steps itself, on a [`Scan`].

use super::summarizer::{SegmentTally, Summarizer};
use super::{Filter, SampleRef, Source, Visitor};
use crate::error::Result;
use crate::format::{
    ChunkHeader, ChunkParts, ContextId, DataChunk, LocationId, SampleColumns, SegmentIndex,
    StackId, WAITS_EVENT, Waits,
};
use crate::model::{MonotonicNs, TimeSpan, UnixNs};
use crate::observers::MAX_STATS_INTERVAL;
use crate::reader::{
    IdCache, Idleness, Input, Inputs, PlannedSegment, SampleTally, ScanSummary, Segment,
    SegmentCopies, SegmentReader, TaskOrCgroup, WaitPlace,
};
use std::time::Duration;

/// How much later than due a cgroup's counters may have been written.
const COUNTERS_DELAY: Duration = Duration::from_secs(3);

/// Passes every sample of `inputs` that `filter` accepts to `visitor`, and returns the totals.
///
/// Segments come oldest first, and each comes once however often the inputs have it. Damage is no
/// error. It is skipped, and listed in the summary.
pub fn scan<V: Visitor>(inputs: &Inputs, filter: &Filter, visitor: &mut V) -> Result<ScanSummary> {
    let mut scan = Scan::new(inputs, filter);
    if V::WANTS_COUNTERS {
        scan.lookahead = MAX_STATS_INTERVAL + COUNTERS_DELAY;
    }
    for planned in scan.plan()? {
        if !scan.may_have_counters_for_window(planned.span) {
            continue;
        }
        for copies in scan.open(&planned)? {
            if let Some(mut cursor) = scan.begin_segment(copies, visitor)? {
                while scan.read_chunk(&mut cursor, visitor)? {}
                visitor.end_segment(cursor.segment())?;
                scan.end_segment(cursor);
            }
        }
    }
    Ok(scan.finish())
}

/// A data chunk that has not been read yet.
struct PendingChunk {
    header: ChunkHeader,
    /// The earliest time in it and in its segment's later chunks.
    watermark: MonotonicNs,
}

/// A segment that is being read.
pub struct SegmentCursor {
    copies: SegmentCopies,
    /// The next one is last.
    pending: Vec<PendingChunk>,
    state: SegmentState,
}

/// A segment's definitions, with what a scan has worked out for it.
struct SegmentState {
    segment: Segment,
    /// `None` for a segment after the window, which is read only for its counters.
    tally: Option<SegmentTally>,
    wait_places: IdCache<StackId, WaitPlace>,
    /// Whether the filter accepts each context.
    context_matches: IdCache<ContextId, bool>,
    /// The same for each location, if the filter tests frames.
    frame_matches: IdCache<LocationId, bool>,
}

impl SegmentCursor {
    /// Returns its definitions.
    pub fn segment(&self) -> &Segment {
        &self.state.segment
    }

    /// Returns the earliest time in the chunks that have not been read.
    pub fn watermark(&self) -> MonotonicNs {
        self.pending.last().map_or(MonotonicNs::MAX, |chunk| chunk.watermark)
    }
}

/// A scan that is under way. Its methods are called in the order in which they stand.
pub struct Scan<'a> {
    inputs: &'a Inputs,
    reader: SegmentReader<'a>,
    selector: Selector<'a>,
    /// How far beyond the window segments are planned.
    lookahead: Duration,
    /// The longest interval of the counters in the segments so far, once there was a segment.
    stats_interval: Option<Duration>,
}

impl<'a> Scan<'a> {
    /// Creates a scan that has read nothing.
    pub fn new(inputs: &'a Inputs, filter: &'a Filter) -> Self {
        let selector = Selector { filter, summarizer: Summarizer::new(filter) };
        Self {
            inputs,
            reader: SegmentReader::new(inputs),
            selector,
            lookahead: Duration::ZERO,
            stats_interval: None,
        }
    }

    /// Returns whether `span` is in the window, or can hold counters of a time that is.
    fn may_have_counters_for_window(&self, span: TimeSpan<UnixNs>) -> bool {
        let lookahead = match self.stats_interval {
            Some(Duration::ZERO) => Duration::ZERO,
            Some(interval) => self.lookahead.min(interval.saturating_add(COUNTERS_DELAY)),
            None => self.lookahead,
        };
        self.selector.filter.window.overlaps(TimeSpan::new(span.from - lookahead, span.to))
    }

    /// Returns the segments that may have something for the filter, oldest first.
    pub fn plan(&mut self) -> Result<Vec<PlannedSegment>> {
        let filter = self.selector.filter;
        let is_near = |span: TimeSpan<UnixNs>| {
            filter.window.overlaps(TimeSpan::new(span.from - self.lookahead, span.to))
        };
        let wants_file = |input: &Input| {
            // Damage must be reported unless it is known to be another host's.
            let mut hosts = input.segments.iter().map(|segment| &segment.host);
            input.span.is_none_or(|span| {
                is_near(span) && hosts.any(|host| host.is_none() || filter.matches_host(host))
            })
        };
        self.reader.plan(wants_file, is_near)
    }

    /// Opens the files of a planned segment. See [`SegmentReader::open`].
    pub fn open(&mut self, planned: &PlannedSegment) -> Result<Vec<SegmentCopies>> {
        self.reader.open(planned)
    }

    /// Reads a segment's definitions. Returns `None` if it is not wanted, or cannot be read.
    pub fn begin_segment(
        &mut self,
        copies: SegmentCopies,
        visitor: &mut impl Visitor,
    ) -> Result<Option<SegmentCursor>> {
        let Selector { filter, summarizer } = &mut self.selector;
        if !visitor.wants_segment(copies.index()) {
            summarizer.add_skipped(copies.index().wall_span());
            return Ok(None);
        }
        let segment = self.reader.read_definitions(&copies)?;
        let Some(segment) = segment.filter(|segment| filter.matches_host(segment.host())) else {
            return Ok(None);
        };
        self.stats_interval =
            self.stats_interval.max(Some(segment.stats_interval().unwrap_or_default()));
        let is_after_window =
            !self.lookahead.is_zero() && copies.index().wall_span().from >= filter.window.until;
        let tally =
            (!is_after_window).then(|| summarizer.begin_segment(&segment, copies.is_repeated()));
        let mut wait_places = IdCache::default();
        if filter.takes_waits() {
            wait_places.reset(&segment);
        }
        let mut context_matches = IdCache::default();
        context_matches.reset(&segment);
        let mut frame_matches = IdCache::default();
        if !filter.frames.is_empty() {
            frame_matches.reset(&segment);
        }
        visitor.begin_segment(&segment)?;
        let pending = pending_chunks(copies.index());
        let state = SegmentState { segment, tally, wait_places, context_matches, frame_matches };
        Ok(Some(SegmentCursor { copies, pending, state }))
    }

    /// Passes a segment's next data chunk to `visitor`, or returns false if there is none.
    pub fn read_chunk<V: Visitor>(
        &mut self,
        cursor: &mut SegmentCursor,
        visitor: &mut V,
    ) -> Result<bool> {
        let SegmentCursor { copies, pending, state } = cursor;
        let Some(PendingChunk { header, watermark }) = pending.pop() else { return Ok(false) };
        let filter = self.selector.filter;
        if let Some(tally) = &mut state.tally {
            tally.check_clock(&header);
        }
        if !filter.window.overlaps(header.wall_span()) {
            let only_counters = ChunkParts { samples: false, task_events: false, waits: false };
            if self.may_have_counters_for_window(header.wall_span())
                && let Some(data) = self.reader.read_data(copies, &header, only_counters)?
            {
                visitor.on_observations(&state.segment, &header, data.observations())?;
            }
            return Ok(true);
        }
        let wanted = ChunkParts {
            samples: V::WANTS_SAMPLES && !filter.takes_waits(),
            task_events: V::WANTS_TASK_EVENTS,
            waits: V::WANTS_WAITS || filter.takes_waits(),
        };
        if !visitor.begin_chunk(&state.segment, &header, watermark)? {
            self.selector.summarizer.add_skipped(header.wall_span());
        } else if let Some(data) = self.reader.read_data(copies, &header, wanted)? {
            self.selector.visit_chunk(state, &header, data, visitor)?;
        }
        Ok(true)
    }

    /// Counts a segment whose chunks have all been read.
    pub fn end_segment(&mut self, cursor: SegmentCursor) {
        if let Some(tally) = cursor.state.tally {
            self.selector.summarizer.end_segment(&cursor.state.segment, tally);
        }
    }

    /// Returns the totals.
    pub fn finish(self) -> ScanSummary {
        self.selector.summarizer.finish(self.inputs, self.reader.finish())
    }
}

/// The part of a scan that tests and counts what is in a chunk.
struct Selector<'a> {
    filter: &'a Filter,
    summarizer: Summarizer<'a>,
}

impl Selector<'_> {
    fn visit_chunk(
        &mut self,
        state: &mut SegmentState,
        header: &ChunkHeader,
        data: &DataChunk,
        visitor: &mut impl Visitor,
    ) -> Result<()> {
        let Some(tally) = &mut state.tally else { return Ok(()) };
        self.summarizer.add_chunk(tally, header);
        for event in data.events() {
            if self.summarizer.add_event(&state.segment, tally, header, event) {
                visitor.on_event(event);
            }
        }
        visitor.on_observations(&state.segment, header, data.observations())?;
        if let Source::Waits { up_to } = self.filter.source {
            self.visit_waits(state, header, &data.observations().waits, up_to, visitor)?;
        }
        for series in data.series() {
            if self.filter.matches_cpu(series.cpu) {
                self.visit_series(state, header, &series, visitor)?;
            }
        }
        visitor.end_chunk(header);
        Ok(())
    }

    /// Visits those `waits` that are no more idle than `up_to`, as samples.
    fn visit_waits(
        &mut self,
        state: &mut SegmentState,
        header: &ChunkHeader,
        waits: &Waits,
        up_to: Idleness,
        visitor: &mut impl Visitor,
    ) -> Result<()> {
        let SegmentState { segment, tally: Some(tally), wait_places, context_matches, .. } = state
        else {
            return Ok(());
        };
        let Some(event_index) = self.summarizer.event_index(segment, tally, WAITS_EVENT) else {
            return Ok(());
        };
        self.summarizer.add_missed_waits(waits.missed);
        let mut counted = SampleTally::default();
        for wait in &waits.rows {
            let encoded = wait.as_sample();
            let wall_time = encoded.time.to_unix(header.wall_offset);
            let is_wanted = context_matches.get_or_insert_with(segment, encoded.context, || {
                self.filter.matches(segment, TaskOrCgroup::Task(segment.context(encoded.context)))
            });
            if !is_wanted
                || !self.filter.window.contains(wall_time)
                || !self.filter.matches_wait_stack(segment, wait.stack)
            {
                continue;
            }
            let mut place = || {
                wait_places
                    .get_or_insert_with(segment, wait.stack, || WaitPlace::of(segment, wait.stack))
            };
            if up_to < Idleness::Idle
                && segment.wait(encoded.context).is_some_and(|it| place().idleness(it) > up_to)
            {
                self.summarizer.add_idle_waits(wait.weight);
                continue;
            }
            let stack = segment.stack_facts(wait.stack, encoded.context);
            counted.add(encoded.period, stack);
            let has_incomplete_stack = stack.truncation.is_some();
            let event = WAITS_EVENT;
            let sample = SampleRef {
                event,
                event_index,
                cpu: None,
                wall_time,
                has_incomplete_stack,
                encoded,
            };
            visitor.on_sample(segment, &sample)?;
        }
        self.summarizer.add_samples(event_index, &counted);
        Ok(())
    }

    /// Visits the samples of one event on one CPU. A query spends most of its time in this loop.
    fn visit_series(
        &mut self,
        state: &mut SegmentState,
        header: &ChunkHeader,
        series: &SampleColumns<'_>,
        visitor: &mut impl Visitor,
    ) -> Result<()> {
        let SegmentState { segment, tally: Some(tally), context_matches, frame_matches, .. } =
            state
        else {
            return Ok(());
        };
        let SampleColumns { event, cpu, .. } = *series;
        let Some(event_index) = self.summarizer.event_index(segment, tally, event) else {
            return Ok(());
        };
        let mut matches_context = |id: ContextId| {
            context_matches.get_or_insert_with(segment, id, || {
                self.filter.matches(segment, TaskOrCgroup::Task(segment.context(id)))
            })
        };
        let window = self.filter.window;
        let has_task_filter = self.filter.has_task_filter();
        let has_stacks = segment.has_stacks(event);
        let mut counted = SampleTally::default();
        for index in 0..series.times.len() {
            let wall_time = series.times[index].to_unix(header.wall_offset);
            if !window.contains(wall_time) {
                continue;
            }
            if has_task_filter && !matches_context(series.contexts[index]) {
                continue;
            }
            if !self.filter.frames.is_empty() {
                let leaf = segment.leaf(series.stacks[index]);
                let matches_leaf = || self.filter.matches_frame(segment, leaf);
                if !frame_matches.get_or_insert_with(segment, leaf, matches_leaf) {
                    continue;
                }
            }
            let mut stack = segment.stack_facts(series.stacks[index], series.contexts[index]);
            stack.truncation = stack.truncation.filter(|_| has_stacks);
            let has_incomplete_stack = stack.truncation.is_some();
            let encoded = series.sample(index);
            counted.add(encoded.period, stack);
            let sample =
                SampleRef { event, event_index, cpu, wall_time, has_incomplete_stack, encoded };
            visitor.on_sample(segment, &sample)?;
        }
        self.summarizer.add_samples(event_index, &counted);
        Ok(())
    }
}

/// Returns the data chunks of a segment, from the last to the first.
fn pending_chunks(index: &SegmentIndex) -> Vec<PendingChunk> {
    let headers: Vec<ChunkHeader> = index.data_chunks().map(|chunk| chunk.header).collect();
    let mut watermark = MonotonicNs::MAX;
    let mut pending = Vec::new();
    for &header in headers.iter().rev() {
        watermark = watermark.min(header.span.from);
        pending.push(PendingChunk { header, watermark });
    }
    pending
}
