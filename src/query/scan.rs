//! [`scan`], the one loop over segments, chunks and samples that all reading commands share.
//!
//! It holds one segment's definitions and one chunk at a time. A [`SegmentReader`] decodes them,
//! the [`Filter`] selects, the [`Summarizer`] counts, and the [`Visitor`] gets what is left. A
//! caller that needs several segments at once takes the same steps itself, on a [`Scan`].

use super::selector::{SegmentParts, SegmentState, Selector};
use super::summarizer::Summarizer;
use super::{Detail, Filter, Visitor};
use crate::error::Result;
use crate::format::{ChunkFlags, ChunkHeader, ChunkParts, SegmentId, SegmentIndex};
use crate::model::{MonotonicNs, TimeSpan, UnixNs};
use crate::observers::MAX_STATS_INTERVAL;
use crate::reader::{
    EventIndex, FileOutcome, IdCache, Input, Inputs, PlannedSegment, Progress, ScanSummary,
    Segment, SegmentCopies, SegmentReader, TaskOrCgroup,
};
use foldhash::HashSet;
use std::collections::BTreeMap;
use std::time::Duration;

/// How much later than due a cgroup's counters may have been written.
const COUNTERS_DELAY: Duration = Duration::from_secs(3);

/// Passes every sample of `inputs` that `filter` accepts to `visitor`, and returns the totals.
///
/// Segments come oldest first, and each comes once however often the inputs have it. Damage is no
/// error. It is skipped, and listed in the summary.
pub fn scan<V: Visitor>(inputs: &Inputs, filter: &Filter, visitor: &mut V) -> Result<ScanSummary> {
    let mut scan = Scan::for_visitor::<V>(inputs, filter);
    let plan = scan.plan()?;
    scan.read_segments(&plan, visitor, &inputs.start_progress(&plan))?;
    Ok(scan.finish())
}

/// What a [`Scan`] has counted in some of the segments.
pub struct PartialScan<'a> {
    summarizer: Summarizer<'a>,
    outcomes: BTreeMap<usize, FileOutcome>,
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
    /// The thinned segments whose chunks all have totals.
    with_totals: HashSet<SegmentId>,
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
            with_totals: inputs
                .segments()
                .filter(|it| it.thinning.is_some() && it.cut.is_none())
                .map(|it| it.id)
                .collect(),
        }
    }

    /// Creates one that also reads the counters after the window, if `V` wants those.
    pub fn for_visitor<V: Visitor>(inputs: &'a Inputs, filter: &'a Filter) -> Self {
        let lookahead =
            if V::WANTS_COUNTERS { MAX_STATS_INTERVAL + COUNTERS_DELAY } else { Duration::ZERO };
        Self { lookahead, ..Self::new(inputs, filter) }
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

    /// Passes all of some planned segments to `visitor`, by the methods that follow.
    pub fn read_segments(
        &mut self,
        plan: &[PlannedSegment],
        visitor: &mut impl Visitor,
        progress: &Progress,
    ) -> Result<()> {
        for planned in plan {
            progress.advance(planned.size());
            if !self.may_have_counters_for_window(planned.span) {
                continue;
            }
            for copies in self.open(planned)? {
                if let Some(mut cursor) = self.begin_segment(copies, visitor)? {
                    while self.read_chunk(&mut cursor, visitor)? {}
                    visitor.end_segment(cursor.segment())?;
                    self.end_segment(cursor);
                }
            }
        }
        Ok(())
    }

    /// Returns what a visitor with `detail` needs of a segment, whatever tasks that has.
    fn parts_for(&self, detail: Detail, index: &SegmentIndex) -> SegmentParts {
        let filter = self.selector.filter;
        let all =
            SegmentParts { code: true, samples: true, totals: false, incomplete_totals: false };
        match detail {
            Detail::Stacks => all,
            _ if filter.takes_waits() || !filter.frames.is_empty() => all,
            Detail::KillStacks => SegmentParts {
                code: has_flag(index, ChunkFlags::OOM_KILL)
                    || !has_flag(index, ChunkFlags::ONLY_CODE),
                ..all
            },
            Detail::Tasks => SegmentParts { code: false, ..all },
            Detail::Workloads { counts_incomplete } => {
                let totals = filter.takes_whole_workloads();
                let code = counts_incomplete && !(totals && self.with_totals.contains(&index.id()));
                SegmentParts { code, samples: true, totals, incomplete_totals: counts_incomplete }
            }
        }
    }

    /// Reads a segment's definitions, but not its code if the filter accepts none of its tasks.
    fn read_definitions(
        &mut self,
        copies: &SegmentCopies,
        parts: &mut SegmentParts,
    ) -> Result<Option<Segment>> {
        let filter = self.selector.filter;
        let can_spare = !parts.code || has_flag(copies.index(), ChunkFlags::ONLY_CODE);
        if !(filter.has_task_filter() && can_spare) {
            return self.reader.read_definitions(copies, parts.code);
        }
        let Some(segment) = self.reader.read_definitions(copies, false)? else { return Ok(None) };
        let is_wanted = |task| filter.matches(&segment, TaskOrCgroup::Task(task));
        // Damage leaves samples without a task, which only a filter for unknown values accepts.
        parts.samples = !filter.exact_values.is_empty() || segment.contexts().iter().any(is_wanted);
        parts.code &= parts.samples;
        if parts.code { self.reader.read_definitions(copies, true) } else { Ok(Some(segment)) }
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
        if !visitor.wants_segment(copies.index()) {
            self.selector.summarizer.add_skipped(copies.index().wall_span());
            return Ok(None);
        }
        let is_after_window = !self.lookahead.is_zero()
            && copies.index().wall_span().from >= self.selector.filter.window.until;
        let detail = if is_after_window { Detail::Tasks } else { visitor.detail(copies.index()) };
        let mut parts = self.parts_for(detail, copies.index());
        let segment = self.read_definitions(&copies, &mut parts)?;
        let Selector { filter, summarizer } = &mut self.selector;
        let Some(segment) = segment.filter(|segment| filter.matches_host(segment.host())) else {
            return Ok(None);
        };
        self.stats_interval =
            self.stats_interval.max(Some(segment.stats_interval().unwrap_or_default()));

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
        let state =
            SegmentState { segment, parts, tally, wait_places, context_matches, frame_matches };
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
            let only_counters = ChunkParts::default();
            if self.may_have_counters_for_window(header.wall_span())
                && let Some(data) = self.reader.read_data(copies, &header, only_counters)?
            {
                visitor.on_observations(&state.segment, &header, data.observations())?;
            }
            return Ok(true);
        }
        let wanted = ChunkParts {
            samples: V::WANTS_SAMPLES && !filter.takes_waits() && state.parts.samples,
            prefers_totals: state.parts.totals,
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

    /// Returns what it has counted, for another scan to [join](Self::join).
    pub fn into_partial(self) -> PartialScan<'a> {
        PartialScan { summarizer: self.selector.summarizer, outcomes: self.reader.finish() }
    }

    /// Adds the counts of later segments. Returns the index here for each of their events.
    pub fn join(&mut self, later: PartialScan<'a>) -> Vec<EventIndex> {
        self.reader.join(later.outcomes);
        self.selector.summarizer.join(later.summarizer)
    }

    /// Returns the totals.
    pub fn finish(self) -> ScanSummary {
        self.selector.summarizer.finish(self.inputs, self.reader.finish())
    }
}

fn has_flag(index: &SegmentIndex, flag: ChunkFlags) -> bool {
    index.chunks().iter().any(|chunk| chunk.header.flags.has(flag))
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
