//! [`scan`], the one loop over files, segments, chunks and samples that all reading commands share.
//!
//! It holds one segment's definitions and one chunk at a time. A [`FileReader`] decodes them, the
//! [`Filter`] selects, the [`Summarizer`] counts, and the [`Visitor`] gets what is left.

use super::summarizer::Summarizer;
use super::{Filter, SampleRef, Visitor};
use crate::error::{Result, ResultExt};
use crate::format::{ChunkHeader, ContextId, DataChunk, SampleColumns, SegmentIndex};
use crate::model::MonotonicNs;
use crate::reader::{
    FileReader, IdCache, Input, Inputs, ReaderState, ScanSummary, Segment, TaskOrCgroup,
};

/// Passes every sample of `inputs` that `filter` accepts to `visitor`, and returns the totals.
///
/// Damage is no error. It is skipped, and listed in the summary.
pub fn scan<V: Visitor>(inputs: &Inputs, filter: &Filter, visitor: &mut V) -> Result<ScanSummary> {
    let mut scan = Scan {
        filter,
        visitor,
        summarizer: Summarizer::new(filter),
        context_matches: IdCache::default(),
    };
    let mut reader_state = ReaderState::default();
    for input in inputs.files() {
        if input.span.is_some_and(|span| !filter.window.overlaps(span)) {
            continue;
        }
        match input.open()? {
            Some(file) => {
                let reader = FileReader::new(&*file, inputs.debug_dirs(), &mut reader_state);
                scan.read_file(input, reader)?;
            }
            None => scan.summarizer.add_expired_file(input),
        }
    }
    Ok(scan.summarizer.finish(inputs))
}

/// The state of one call of [`scan`].
struct Scan<'a, V> {
    filter: &'a Filter,
    visitor: &'a mut V,
    summarizer: Summarizer<'a>,
    /// Whether the filter accepts each context of the current segment.
    context_matches: IdCache<ContextId, bool>,
}

impl<V: Visitor> Scan<'_, V> {
    fn read_file(&mut self, input: &Input, mut reader: FileReader<'_>) -> Result<()> {
        while let Some(index) =
            reader.next_segment().context(format_args!("cannot read {}", input.name))?
        {
            if self.filter.window.overlaps(index.wall_span()) && self.visitor.wants_segment(&index)
            {
                self.read_segment(&mut reader, &index)?;
            }
        }
        self.summarizer.add_file(input, reader.finish());
        Ok(())
    }

    fn read_segment(&mut self, reader: &mut FileReader<'_>, index: &SegmentIndex) -> Result<()> {
        let Some(segment) = reader.read_definitions(index)? else { return Ok(()) };
        self.summarizer.add_segment(&segment);
        self.context_matches.reset(&segment);
        self.visitor.begin_segment(&segment)?;
        for (chunk, watermark) in index.data_chunks().zip(watermarks(index)) {
            let header = &chunk.header;
            self.summarizer.check_clock(&segment, header);
            if self.filter.window.overlaps(header.wall_span())
                && self.visitor.begin_chunk(&segment, header, watermark)?
                && let Some(data) = reader.read_data(chunk, V::WANTS_TASK_EVENTS)?
            {
                self.visit_chunk(&segment, header, data)?;
            }
        }
        self.visitor.end_segment(&segment)
    }

    fn visit_chunk(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        data: &DataChunk,
    ) -> Result<()> {
        self.summarizer.add_chunk(header);
        for event in data.events() {
            let is_selected = self.summarizer.add_event(segment, header, event);
            if is_selected {
                self.visitor.on_event(event);
            }
        }
        for series in data.series() {
            if self.filter.matches_cpu(series.cpu) {
                self.visit_series(segment, header, &series)?;
            }
        }
        self.visitor.end_chunk(header);
        Ok(())
    }

    /// Visits the samples of one event on one CPU. A query spends most of its time in this loop.
    fn visit_series(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        series: &SampleColumns<'_>,
    ) -> Result<()> {
        let SampleColumns { event, cpu, .. } = *series;
        let Some(event_index) = self.summarizer.event_index(segment, event) else { return Ok(()) };
        let window = self.filter.window;
        let has_task_filter = self.filter.has_task_filter();
        let has_stacks = segment.has_stacks(event);
        let mut samples = 0;
        let mut incomplete_stacks = 0;
        for index in 0..series.times.len() {
            let wall_time = series.times[index].to_unix(header.wall_offset);
            if !window.contains(wall_time) {
                continue;
            }
            if has_task_filter && !self.matches_context(segment, series.contexts[index]) {
                continue;
            }
            let has_incomplete_stack = has_stacks && !segment.is_complete(series.stacks[index]);
            samples += 1;
            incomplete_stacks += u64::from(has_incomplete_stack);
            let encoded = series.sample(index);
            let sample =
                SampleRef { event, event_index, cpu, wall_time, has_incomplete_stack, encoded };
            self.visitor.on_sample(segment, &sample)?;
        }
        self.summarizer.add_samples(event_index, samples, incomplete_stacks);
        Ok(())
    }

    #[inline]
    fn matches_context(&mut self, segment: &Segment, id: ContextId) -> bool {
        self.context_matches.get_or_insert_with(segment, id, || {
            self.filter.matches(segment, TaskOrCgroup::Task(segment.context(id)))
        })
    }
}

/// Returns for each data chunk of a segment the earliest time in it and in the later ones.
fn watermarks(index: &SegmentIndex) -> Vec<MonotonicNs> {
    let mut watermarks: Vec<MonotonicNs> =
        index.data_chunks().map(|chunk| chunk.header.span.from).collect();
    let mut earliest = MonotonicNs::MAX;
    for watermark in watermarks.iter_mut().rev() {
        earliest = earliest.min(*watermark);
        *watermark = earliest;
    }
    watermarks
}
