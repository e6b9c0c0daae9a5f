//! [`Selector`], which applies a scan's filter to each sample, wait and total of a chunk.

use super::summarizer::{SegmentTally, Summarizer};
use super::{Filter, SampleRef, Source, Visitor};
use crate::error::Result;
use crate::format::{
    ChunkHeader, ContextId, DataChunk, EncodedSample, LocationId, SampleColumns, StackId,
    WAITS_EVENT, WaitContext, Waits, WorkloadTotal,
};
use crate::reader::{IdCache, Idleness, SampleTally, Segment, StackFacts, TaskOrCgroup, WaitPlace};

/// What a scan decodes of one segment.
#[derive(Clone, Copy)]
pub struct SegmentParts {
    pub code: bool,
    /// False if the filter accepts none of its tasks.
    pub samples: bool,
    /// Whether a chunk's totals stand in for its samples, and count their incomplete stacks.
    pub totals: bool,
    pub incomplete_totals: bool,
}

/// A segment's definitions, with what a scan has worked out for it.
pub struct SegmentState {
    pub segment: Segment,
    pub parts: SegmentParts,
    /// `None` for a segment after the window, which is read only for its counters.
    pub tally: Option<SegmentTally>,
    pub wait_places: IdCache<StackId, WaitPlace>,
    /// Whether the filter accepts each context.
    pub context_matches: IdCache<ContextId, bool>,
    /// The same for each location, if the filter tests frames.
    pub frame_matches: IdCache<LocationId, bool>,
}

/// The part of a scan that tests and counts what is in a chunk.
pub struct Selector<'a> {
    pub filter: &'a Filter,
    pub summarizer: Summarizer<'a>,
}

impl Selector<'_> {
    /// Passes what the filter accepts of a decoded chunk to `visitor`, and counts it.
    pub fn visit_chunk(
        &mut self,
        state: &mut SegmentState,
        header: &ChunkHeader,
        data: &DataChunk,
        visitor: &mut impl Visitor,
    ) -> Result<()> {
        let Some(tally) = &mut state.tally else { return Ok(()) };
        self.summarizer.add_chunk(&state.segment, tally, header);
        for event in data.events() {
            if self.summarizer.add_event(&state.segment, tally, header, event) {
                visitor.on_event(event);
            }
        }
        visitor.on_observations(&state.segment, header, data.observations())?;
        if let Source::Waits { up_to } = self.filter.source {
            self.visit_waits(state, header, &data.observations().waits, up_to, visitor)?;
        }
        if state.parts.totals {
            for total in &data.observations().totals {
                self.visit_total(state, header, total, visitor)?;
            }
        }
        for series in data.series() {
            if self.filter.matches_cpu(series.cpu) {
                self.visit_series(state, header, &series, visitor)?;
            }
        }
        visitor.end_chunk(header);
        Ok(())
    }

    /// Visits a total of a thinned chunk, as one sample without a stack.
    fn visit_total(
        &mut self,
        state: &mut SegmentState,
        header: &ChunkHeader,
        total: &WorkloadTotal,
        visitor: &mut impl Visitor,
    ) -> Result<()> {
        let SegmentState { segment, parts, tally: Some(tally), context_matches, .. } = state else {
            return Ok(());
        };
        let WorkloadTotal { event, context, samples: count, period, .. } = *total;
        let wall_time = segment.time_of_step(header);
        let is_wanted = matches_context(self.filter, segment, context_matches, context);
        if is_wanted
            && count > 0
            && self.filter.window.contains(wall_time)
            && let Some(event_index) = self.summarizer.event_index(segment, tally, event)
        {
            let mut counted = SampleTally::default();
            counted.add(count, period, StackFacts::NONE);
            counted.add_incomplete(if parts.incomplete_totals {
                total.incomplete_stacks
            } else {
                0
            });
            self.summarizer.add_samples(event_index, &counted);
            let time = wall_time.to_monotonic(header.wall_offset);
            let encoded =
                EncodedSample { time, context, stack: StackId::default(), period, payload: &[] };
            let has_incomplete_stack = false;
            visitor.on_sample(
                segment,
                &SampleRef {
                    event,
                    event_index,
                    cpu: None,
                    wall_time,
                    has_incomplete_stack,
                    count,
                    encoded,
                },
            )?;
            if let Some(peak) = total.peak {
                visitor.on_peak(header, peak);
            }
        }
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
            let is_wanted = matches_context(self.filter, segment, context_matches, encoded.context);
            if !is_wanted
                || !self.filter.window.contains(wall_time)
                || !self.filter.matches_wait_stack(segment, wait.stack)
            {
                continue;
            }
            let mut idleness = |context: &WaitContext| match context.is_long {
                true => WaitPlace::of_wait(segment, context, wait.stack).idleness(context),
                false => wait_places
                    .get_or_insert_with(segment, wait.stack, || WaitPlace::of(segment, wait.stack))
                    .idleness(context),
            };
            if up_to < Idleness::Idle
                && segment.wait(encoded.context).is_some_and(|it| idleness(it) > up_to)
            {
                self.summarizer.add_idle_waits(wait.weight);
                continue;
            }
            let stack = segment.stack_facts(wait.stack, encoded.context);
            let count = wait.count.into();
            counted.add(count, encoded.period, stack);
            let has_incomplete_stack = stack.truncation.is_some();
            let event = WAITS_EVENT;
            let sample = SampleRef {
                event,
                event_index,
                cpu: None,
                wall_time,
                has_incomplete_stack,
                count,
                encoded,
            };
            visitor.on_sample(segment, &sample)?;
        }
        self.summarizer.add_samples(event_index, &counted);
        Ok(())
    }

    /// Visits the samples of one event on one CPU. A query spends most of its time in this loop.
    fn visit_series<V: Visitor>(
        &mut self,
        state: &mut SegmentState,
        header: &ChunkHeader,
        series: &SampleColumns<'_>,
        visitor: &mut V,
    ) -> Result<()> {
        let SegmentState {
            segment, parts, tally: Some(tally), context_matches, frame_matches, ..
        } = state
        else {
            return Ok(());
        };
        let SampleColumns { event, cpu, .. } = *series;
        let Some(event_index) = self.summarizer.event_index(segment, tally, event) else {
            return Ok(());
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
            if has_task_filter
                && !matches_context(self.filter, segment, context_matches, series.contexts[index])
            {
                continue;
            }
            if !self.filter.frames.is_empty() {
                let leaf = segment.leaf(series.stacks[index]);
                let matches_leaf = || self.filter.matches_frame(segment, leaf);
                if !frame_matches.get_or_insert_with(segment, leaf, matches_leaf) {
                    continue;
                }
            }
            let mut stack = match parts.code && V::WANTS_STACK_FACTS {
                true => segment.stack_facts(series.stacks[index], series.contexts[index]),
                false => StackFacts::NONE,
            };
            stack.truncation = stack.truncation.filter(|_| has_stacks);
            let has_incomplete_stack = stack.truncation.is_some();
            let encoded = series.sample(index);
            let count = series.counts[index].into();
            counted.add(count, encoded.period, stack);
            let sample = SampleRef {
                event,
                event_index,
                cpu,
                wall_time,
                has_incomplete_stack,
                count,
                encoded,
            };
            visitor.on_sample(segment, &sample)?;
        }
        self.summarizer.add_samples(event_index, &counted);
        Ok(())
    }
}

/// Returns whether `filter` accepts a context's task. `cache` has the answers so far.
#[inline]
fn matches_context(
    filter: &Filter,
    segment: &Segment,
    cache: &mut IdCache<ContextId, bool>,
    id: ContextId,
) -> bool {
    cache.get_or_insert_with(segment, id, || {
        filter.matches(segment, TaskOrCgroup::Task(segment.context(id)))
    })
}
