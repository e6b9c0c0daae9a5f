//! Parquet: one row for each sample, in a directory that can be exported into again and again.
//!
//! The [`ParquetWriter`] gives each segment one [`OpenFile`] for each day that it touches, and
//! skips what the [`ExportCheckpoint`] says the directory has already. `partition` names the
//! subdirectories, and `columns` has the schema.

mod checkpoint;
mod columns;
mod open_file;
mod partition;

use super::Query;
use crate::error::{Error, Result};
use crate::format::{ChunkHeader, SegmentIndex};
use crate::model::MonotonicNs;
use crate::query::{SampleRef, TimeWindow, Visitor};
use crate::reader::{ScanSummary, Segment};
use checkpoint::{ExportCheckpoint, ExportedRange};
use columns::SampleRow;
use open_file::OpenFile;
use partition::{UtcDay, partition_dir};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeInclusive;
use std::path::Path;

/// A segment spans minutes. It touches more than two days only if the clock was set.
const MAX_DAYS_PER_SEGMENT: usize = 16;

/// The result of [`write_parquet`].
pub struct ParquetOutcome {
    /// It covers only the segments that the directory lacked in part or in full.
    pub summary: ScanSummary,
    pub added_rows: u64,
}

/// Adds the samples of `query` that `dir` does not have yet.
pub fn write_parquet(query: Query<'_>, dir: &Path) -> Result<ParquetOutcome> {
    if dir == Path::new("-") {
        return Err(Error::usage("Parquet is a folder of files, and cannot go to standard output")
            .with_remedy("Give -o a folder."));
    }
    // Once such a file has grown, its segments get other ids, and would be exported again.
    if query.inputs.has_perf_data() && !query.scan_definitions(|_| {})?.unfinished_files.is_empty()
    {
        let message = "a perf.data that is unfinished or cut cannot be added to a Parquet folder";
        return Err(Error::new(message).with_remedy(
            "Wait until perf has ended. If it was killed, first make a whole file of it with \
             `export --format perf`.",
        ));
    }
    let span = query.inputs.span().unwrap_or_default();
    let mut writer = ParquetWriter {
        dir,
        window: query.filter.window,
        checkpoint: ExportCheckpoint::open(dir, query.filter, span)?,
        open_files: BTreeMap::new(),
        read_chunks: None,
        pending_chunk: None,
        bad_chunks: Vec::new(),
        exported_before: Vec::new(),
        added_rows: 0,
    };
    let summary = query.scan(&mut writer)?;
    Ok(ParquetOutcome { summary, added_rows: writer.added_rows })
}

/// A [`Visitor`] that writes new samples to Parquet files. Chunks are named by sequence number.
struct ParquetWriter<'a> {
    dir: &'a Path,
    window: TimeWindow,
    checkpoint: ExportCheckpoint,
    open_files: BTreeMap<UtcDay, OpenFile>,
    /// The chunks that the open files stand for.
    read_chunks: Option<RangeInclusive<u32>>,
    /// The chunk that has begun and not ended. If the next one begins, this one was damaged.
    pending_chunk: Option<u32>,
    /// The chunks of the segment that are damaged, and the first of each run of missing ones.
    bad_chunks: Vec<u32>,
    /// The parts of the current chunk that the directory has already.
    exported_before: Vec<ExportedRange>,
    added_rows: u64,
}

impl ParquetWriter<'_> {
    /// Returns whether a chunk is missing or damaged between those that were read and `next`.
    fn has_bad_chunk_before(&self, next: &ChunkHeader) -> bool {
        let Some(read_chunks) = &self.read_chunks else { return false };
        let between = *read_chunks.end()..next.sequence;
        self.bad_chunks.iter().any(|chunk| between.contains(chunk))
    }

    /// Returns the file for the samples of `day`, and starts it if there is none.
    fn file_for(&mut self, day: UtcDay, segment: &Segment) -> Result<&mut OpenFile> {
        let is_full = self.open_files.len() >= MAX_DAYS_PER_SEGMENT;
        match self.open_files.entry(day) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(_) if is_full => Err(Error::new(format!(
                "one segment has samples of more than {MAX_DAYS_PER_SEGMENT} days"
            ))
            .with_remedy("Export it in parts, with --since and --until.")),
            Entry::Vacant(entry) => {
                let dir = self.dir.join(partition_dir(day, &segment.header().host));
                Ok(entry.insert(OpenFile::create(dir)?))
            }
        }
    }

    /// Ends the open files, and names them for the chunks that were read.
    fn commit_files(&mut self, segment: &Segment) -> Result<()> {
        let Some(chunks) = self.read_chunks.take() else { return Ok(()) };
        while let Some((day, file)) = self.open_files.pop_first() {
            let chunks = chunks.clone();
            let range = ExportedRange { segment: segment.id(), chunks, day, window: self.window };
            file.commit(segment, &range)?;
            self.checkpoint.add(range);
        }
        Ok(())
    }
}

impl Visitor for ParquetWriter<'_> {
    fn wants_segment(&mut self, index: &SegmentIndex) -> bool {
        self.pending_chunk = None;
        self.bad_chunks.clear();
        for neighbours in index.chunks().windows(2) {
            let expected = neighbours[0].header.sequence + 1;
            if neighbours[1].header.sequence != expected {
                self.bad_chunks.push(expected);
            }
        }
        index.data_chunks().any(|chunk| !self.checkpoint.has_all_of(&chunk.header))
    }

    fn begin_chunk(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        _watermark: MonotonicNs,
    ) -> Result<bool> {
        if let Some(damaged) = self.pending_chunk.take() {
            self.bad_chunks.push(damaged);
        }
        // A file's range must not span damage, or an intact copy could never fill that in.
        if self.has_bad_chunk_before(header) {
            self.commit_files(segment)?;
        }
        if self.checkpoint.has_all_of(header) {
            return Ok(false);
        }
        self.pending_chunk = Some(header.sequence);
        self.exported_before = self.checkpoint.ranges_with(header).cloned().collect();
        Ok(true)
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let time = sample.wall_time;
        if self.exported_before.iter().any(|range| range.includes(time)) {
            return Ok(());
        }
        let row = SampleRow {
            time,
            period: sample.encoded.period,
            event: sample.event,
            cpu: sample.cpu,
            context: sample.encoded.context,
            stack: sample.encoded.stack,
        };
        self.file_for(UtcDay::of(time), segment)?.push(segment, row)?;
        self.added_rows += 1;
        Ok(())
    }

    fn end_chunk(&mut self, header: &ChunkHeader) {
        self.pending_chunk = None;
        let first = self.read_chunks.as_ref().map_or(header.sequence, |chunks| *chunks.start());
        self.read_chunks = Some(first..=header.sequence);
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.commit_files(segment)
    }
}
