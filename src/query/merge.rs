//! [`write_in_time_order`], which merges the records of segments that overlap in time.
//!
//! Such segments come from hosts that were recorded at once. Each is a [`Source`] of rendered
//! records, and is opened when the output has reached its start. An open segment needs its
//! definitions and a chunk in memory. So beyond [`MAX_OPEN_SEGMENTS`], a segment is rendered into a
//! temporary file at once, and merged from there.

use super::Filter;
use super::ordered::{SegmentSorter, TimedRecord};
use super::scan::{Scan, SegmentCursor};
use super::spill::{SpillFile, SpilledRecords};
use crate::error::Result;
use crate::model::UnixNs;
use crate::reader::{Inputs, PlannedSegment, ScanSummary, Segment};
use std::collections::BTreeMap;
use std::io::{self, Write};

const MAX_OPEN_SEGMENTS: usize = 8;

/// Writes every record of `inputs` that `filter` accepts, in the order of the wall clock, as
/// `render` writes it. Records of one segment keep their order where that clock was set back.
pub fn write_in_time_order(
    inputs: &Inputs,
    filter: &Filter,
    render: impl FnMut(&mut dyn Write, &Segment, &TimedRecord) -> io::Result<()>,
    out: &mut dyn Write,
) -> Result<ScanSummary> {
    let mut merge = Merge {
        scan: Scan::new(inputs, filter),
        filter,
        render,
        queue: BTreeMap::new(),
        started_segments: 0,
        open_segments: 0,
        spill_file: SpillFile::default(),
    };
    let mut plan = merge.scan.plan()?;
    plan.sort_by_key(|planned| planned.span.from);
    for planned in plan {
        merge.write_until(planned.span.from, out)?;
        merge.start(&planned)?;
    }
    merge.write_until(UnixNs::MAX, out)?;
    Ok(merge.scan.finish())
}

/// A segment whose definitions are in memory.
struct OpenSegment<'a> {
    cursor: SegmentCursor,
    sorter: SegmentSorter<'a>,
}

/// Where the remaining records of one segment come from.
enum Source<'a> {
    Open(Box<OpenSegment<'a>>),
    Spilled(SpilledRecords),
}

/// The turn of a segment's next record. At equal times, the segment that started first goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    time: UnixNs,
    segment_number: u64,
}

/// A segment that waits for its turn.
struct Waiting<'a> {
    next_record: Vec<u8>,
    rest: Source<'a>,
}

/// The state of one call of [`write_in_time_order`].
struct Merge<'a, F> {
    scan: Scan<'a>,
    filter: &'a Filter,
    render: F,
    queue: BTreeMap<Turn, Waiting<'a>>,
    started_segments: u64,
    open_segments: usize,
    spill_file: SpillFile,
}

impl<'a, F: FnMut(&mut dyn Write, &Segment, &TimedRecord) -> io::Result<()>> Merge<'a, F> {
    /// Writes the waiting records up to and including `time`.
    fn write_until(&mut self, time: UnixNs, out: &mut dyn Write) -> Result<()> {
        while let Some(first) = self.queue.first_entry()
            && first.key().time <= time
        {
            let (turn, waiting) = first.remove_entry();
            out.write_all(&waiting.next_record)?;
            self.advance(turn.segment_number, waiting)?;
        }
        Ok(())
    }

    /// Puts a segment in the queue.
    fn start(&mut self, planned: &PlannedSegment) -> Result<()> {
        for copies in self.scan.open(planned)? {
            let mut sorter = SegmentSorter::new(self.filter);
            let Some(cursor) = self.scan.begin_segment(copies, &mut sorter)? else { continue };
            let segment = OpenSegment { cursor, sorter };
            let rest = if self.open_segments < MAX_OPEN_SEGMENTS {
                self.open_segments += 1;
                Source::Open(Box::new(segment))
            } else {
                Source::Spilled(self.spill(segment)?)
            };
            self.started_segments += 1;
            self.advance(self.started_segments, Waiting { next_record: Vec::new(), rest })?;
        }
        Ok(())
    }

    /// Takes a segment's next record and puts it back in the queue, or else ends the segment.
    fn advance(&mut self, segment_number: u64, mut waiting: Waiting<'a>) -> Result<()> {
        let record = &mut waiting.next_record;
        let time = match &mut waiting.rest {
            Source::Open(segment) => self.render_next(segment, record)?,
            Source::Spilled(records) => records.pop(&self.spill_file, record)?,
        };
        if let Some(time) = time {
            self.queue.insert(Turn { time, segment_number }, waiting);
        } else if let Source::Open(segment) = waiting.rest {
            self.scan.end_segment(segment.cursor);
            self.open_segments -= 1;
        }
        Ok(())
    }

    /// Replaces `rendered` with a segment's next record and returns its time, if there is one.
    fn render_next(
        &mut self,
        segment: &mut OpenSegment<'a>,
        rendered: &mut Vec<u8>,
    ) -> Result<Option<UnixNs>> {
        let OpenSegment { cursor, sorter } = segment;
        loop {
            if let Some(record) = sorter.pop_before(cursor.watermark()) {
                rendered.clear();
                (self.render)(rendered, cursor.segment(), &record)?;
                return Ok(Some(record.time.to_unix(record.wall_offset)));
            }
            if !self.scan.read_chunk(cursor, sorter)? {
                return Ok(None);
            }
        }
    }

    /// Renders all of a segment into the temporary file, and ends it.
    fn spill(&mut self, mut segment: OpenSegment<'a>) -> Result<SpilledRecords> {
        let mut records = SpilledRecords::default();
        let mut rendered = Vec::new();
        while let Some(time) = self.render_next(&mut segment, &mut rendered)? {
            records.push(&mut self.spill_file, time, &rendered)?;
        }
        records.flush(&mut self.spill_file)?;
        self.scan.end_segment(segment.cursor);
        Ok(records)
    }
}
