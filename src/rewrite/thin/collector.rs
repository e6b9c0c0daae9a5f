//! [`PartCollector`], the visitor that sorts what a source segment has into one [`Part`] a step.

use super::output::{MAX_JOINED_DISTANCE, StepKey, ThinnedOutput};
use super::part::{GroupSums, Part, SampleKey, StackOrder, TaskGroup, WaitKey};
use crate::error::{Error, Result};
use crate::format::{
    ChunkHeader, ContextId, Observations, SegmentId, SegmentRange, SourceChunks, Thinning,
    TimelineEvent,
};
use crate::model::{EventId, MonotonicNs, TimeSpan, WallOffset, nanos};
use crate::query::{SampleRef, Visitor, Weight};
use crate::reader::Segment;
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::time::Duration;

/// With this many stacks in one part, or a quarter as many gaps, it is passed on early.
const MAX_PART_STACKS: usize = 200_000;
/// Only a forged chunk covers more steps.
const MAX_CHUNK_STEPS: u32 = 200_000;

/// A [`Visitor`] that thins all that it is given.
pub struct PartCollector {
    pub output: ThinnedOutput,
    step: Duration,
    /// For each source, the whole segments that its copy stands for.
    source_ranges: HashMap<SegmentId, SegmentRange>,

    // The rest is valid for the current segment only.
    order: Option<StackOrder>,
    /// By the start of their step.
    parts: BTreeMap<MonotonicNs, Part>,
    /// The time of the current chunk.
    span: TimeSpan<MonotonicNs>,
    wall_offset: WallOffset,
}

impl PartCollector {
    /// Creates it for steps of this length.
    pub fn new(
        output: ThinnedOutput,
        step: Duration,
        source_ranges: HashMap<SegmentId, SegmentRange>,
    ) -> Self {
        Self {
            output,
            step,
            source_ranges,
            order: None,
            parts: BTreeMap::new(),
            span: TimeSpan::default(),
            wall_offset: WallOffset::default(),
        }
    }

    /// Returns the last time up to `time` at which the wall clock was at a multiple of `step`.
    fn round_down(&self, time: MonotonicNs, step: Duration) -> MonotonicNs {
        time.to_unix(self.wall_offset).round_down_to(step).to_monotonic(self.wall_offset)
    }

    /// Returns the part for a time in the current chunk, or else for the nearest such time.
    fn part_at(&mut self, time: MonotonicNs) -> &mut Part {
        let time = time.min(self.span.to).max(self.span.from);
        let start = self.parts.range(..=time).next_back().map(|(&start, _)| start);
        self.parts.entry(start.unwrap_or(time)).or_default()
    }

    fn sums_at(
        &mut self,
        segment: &Segment,
        time: MonotonicNs,
        event: EventId,
        context: ContextId,
    ) -> &mut GroupSums {
        let sums = self.part_at(time).sums.entry((event, TaskGroup::of(segment.context(context))));
        sums.or_insert_with(|| GroupSums { context, ..GroupSums::default() })
    }

    /// Passes on the parts whose steps have ended at `time`.
    fn flush(&mut self, segment: &Segment, time: MonotonicNs) {
        let order = self.order.get_or_insert_with(|| StackOrder::new(segment));
        while let Some(first) = self.parts.first_entry() {
            let start = first.key().to_unix(self.wall_offset).round_down_to(self.step);
            if (start + self.step).to_monotonic(self.wall_offset) > time {
                break;
            }
            let (start, part) = first.remove_entry();
            let key = StepKey { start, wall_offset: self.wall_offset };
            self.output.add_part(segment, order, key, part);
        }
    }

    /// Returns the parts that the current chunk has some time of.
    fn parts_of_chunk(&mut self) -> impl Iterator<Item = &mut Part> {
        let first = self.round_down(self.span.from, self.step);
        let last = (self.span.to - Duration::from_nanos(1)).max(first);
        self.parts.range_mut(first..=last).map(|(_, part)| part)
    }
}

impl Visitor for PartCollector {
    const WANTS_WAITS: bool = true;

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        let sources = self.source_ranges.get(&segment.id()).copied();
        let sources = sources.unwrap_or(SegmentRange::of(segment.id()));
        self.output.begin_source(segment, Thinning { step_ns: nanos(self.step), sources });
        self.order = None;
        Ok(())
    }

    fn begin_chunk(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        watermark: MonotonicNs,
    ) -> Result<bool> {
        let span = header.span;
        if span.duration() > self.step * MAX_CHUNK_STEPS {
            return Err(Error::new("one of its chunks covers months"));
        }
        let follows = header.wall_offset == self.wall_offset
            && span.from <= self.span.to + MAX_JOINED_DISTANCE;
        let is_large = |part: &Part| {
            part.samples.len() + part.waits.len() + 4 * part.losses_and_gaps.len() > MAX_PART_STACKS
        };
        let keeps_parts = follows && !self.parts.values().any(is_large);
        self.flush(segment, if keeps_parts { watermark } else { MonotonicNs::MAX });
        self.span = span;
        self.wall_offset = header.wall_offset;

        let mut from = span.from;
        loop {
            let start = from.to_unix(self.wall_offset).round_down_to(self.step);
            let to = (start + self.step).to_monotonic(self.wall_offset).min(span.to).max(from);
            let part = self.parts.entry(start.to_monotonic(self.wall_offset)).or_default();
            let covered = TimeSpan::new(from, to);
            part.span = Some(part.span.map_or(covered, |span| span.union(covered)));
            if to >= span.to || to == from {
                return Ok(true);
            }
            from = to;
        }
    }

    fn on_event(&mut self, event: &TimelineEvent) {
        self.part_at(event.time()).losses_and_gaps.push(*event);
    }

    fn on_observations(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        observations: &Observations,
    ) -> Result<()> {
        let own =
            [SourceChunks { segment: segment.id(), first: header.sequence, last: header.sequence }];
        let sources = if segment.thinning().is_some() { &observations.sources[..] } else { &own };
        for part in self.parts_of_chunk() {
            part.sources.extend(sources);
        }
        // A gap or a loss can make a chunk start in an earlier step than its own.
        let last_instant = header.span.to - Duration::from_nanos(1);
        for row in &observations.counters {
            self.part_at(last_instant).counters.push(*row);
        }
        for kill in &observations.oom_kills {
            self.part_at(kill.time).oom_kills.push(*kill);
        }
        self.part_at(header.span.from).missed_waits += observations.waits.missed;
        for wait in &observations.waits.rows {
            let key = WaitKey { context: wait.context, stack: wait.stack };
            let weight =
                Weight { samples: wait.count.into(), period: wait.weight.as_millis() as u64 };
            *self.part_at(wait.time).waits.entry(key).or_default() += weight;
        }
        for total in &observations.totals {
            let sums = self.sums_at(segment, last_instant, total.event, total.context);
            sums.incomplete_stacks += total.incomplete_stacks;
            if let Some(peak) = total.peak {
                *sums.seconds.entry(peak.start).or_default() += peak.period;
            }
        }
        Ok(())
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let (event, encoded) = (sample.event, sample.encoded);
        let key = SampleKey { event, context: encoded.context, stack: encoded.stack };
        *self.part_at(encoded.time).samples.entry(key).or_default() += sample.weight();
        let second = self.round_down(encoded.time, Duration::from_secs(1));
        let sums = self.sums_at(segment, encoded.time, event, encoded.context);
        sums.weight += sample.weight();
        if segment.thinning().is_none() {
            sums.incomplete_stacks += u64::from(sample.has_incomplete_stack);
            let period = sums.seconds.entry(second).or_default();
            *period = period.saturating_add(encoded.period);
        }
        Ok(())
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.flush(segment, MonotonicNs::MAX);
        Ok(())
    }
}
