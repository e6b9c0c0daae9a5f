//! Parquet: one row for each sample, in a directory that can be exported into again and again.
//!
//! The [`ParquetWriter`] gives each segment one [`OpenFile`] for each day that it touches, and
//! skips what the [`ExportCheckpoint`] says the directory has already. `partition` names the
//! subdirectories, and `columns` has the schema. Waits and counters are further [`Table`]s, each in
//! a directory of its own.

mod checkpoint;
mod columns;
mod counter_table;
mod open_file;
mod partition;

use super::Query;
use crate::error::{Error, Result, ResultExt};
use crate::format::{ChunkHeader, Observations, SegmentIndex};
use crate::model::{MonotonicNs, TimeSpan, UnixNs};
use crate::query::stats::Totals;
use crate::query::{Filter, SampleRef, Source, TimeWindow, Visitor};
use crate::reader::{Idleness, Notice, ScanSummary, Segment, TaskOrCgroup};
use checkpoint::{ExportCheckpoint, Exported, ExportedRange, ThinnedRange};
use columns::{SampleRow, Schema};
use counter_table::IntervalRow;
use open_file::OpenFile;
use partition::{UtcDay, partition_dir};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

/// A segment spans minutes. It touches more than two days only if the clock was set.
const MAX_DAYS_PER_SEGMENT: usize = 16;

/// What the rows of some files are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Table {
    Samples,
    Waits,
    Counters,
}

impl Table {
    /// Returns its directory within that of the export. Query engines that are given the latter
    /// skip names that start with `_`, and so find only the samples.
    fn dir_name(self) -> &'static str {
        match self {
            Self::Samples => "",
            Self::Waits => "_waits",
            Self::Counters => "_counters",
        }
    }
}

/// The result of [`write_parquet`].
pub struct ParquetOutcome {
    /// It covers only the segments that the directory lacked in part or in full.
    pub summary: ScanSummary,
    pub added_rows: u64,
    pub added_waits: u64,
    pub added_counters: u64,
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
    let (summary, added_rows) = write_table(query, dir, Table::Samples)?;
    let add_rows = |table: Table, source: Source| -> Result<u64> {
        let filter = Filter { source, ..query.filter.clone() };
        let dir = dir.join(table.dir_name());
        if !dir.exists() || filter.has_sample_filter() {
            return Ok(0);
        }
        Ok(write_table(Query { filter: &filter, ..query }, &dir, table)?.1)
    };
    let waits = Source::Waits { up_to: Idleness::Idle };
    let added_waits = add_rows(Table::Waits, waits)?;
    // Taking waits spares it the decoding of the samples.
    let added_counters = add_rows(Table::Counters, waits)?;
    Ok(ParquetOutcome { summary, added_rows, added_waits, added_counters })
}

/// Adds the rows of one table that its directory lacks, and returns the summary with their count.
fn write_table(query: Query<'_>, dir: &Path, table: Table) -> Result<(ScanSummary, u64)> {
    let span = query.inputs.span().unwrap_or_default();
    let mut writer = ParquetWriter {
        dir,
        table,
        filter: query.filter,
        checkpoint: ExportCheckpoint::open(dir, query.filter, span)?,
        open_files: BTreeMap::new(),
        read_chunks: None,
        pending_chunk: None,
        bad_chunks: Vec::new(),
        exported_before: Vec::new(),
        exported_thinned: Vec::new(),
        read_steps: None,
        skips_step: false,
        left_out: Duration::ZERO,
        added_rows: 0,
    };
    let mut summary = query.scan(&mut writer)?;
    if writer.checkpoint.schema() == Schema::First && !summary.thinned.is_empty() {
        summary.add_notice(Notice::NoColumnForCounts);
    }
    if !writer.left_out.is_zero() {
        summary.add_notice(Notice::PartlyExported(writer.left_out));
    }
    Ok((summary, writer.added_rows))
}

/// A [`Visitor`] that writes new samples to Parquet files. Chunks are named by sequence number.
struct ParquetWriter<'a> {
    dir: &'a Path,
    table: Table,
    filter: &'a Filter,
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
    /// The times of a whole segment that the directory has in thinned form.
    exported_thinned: Vec<TimeWindow>,
    /// The time of the thinned chunks that the open files stand for.
    read_steps: Option<TimeSpan<UnixNs>>,
    /// Whether the current chunk is thinned, and the directory has some of it.
    skips_step: bool,
    /// The time of those of which it has only a part. Nothing tells which samples that is.
    left_out: Duration,
    added_rows: u64,
}

impl ParquetWriter<'_> {
    /// Returns whether a chunk is missing or damaged between those that were read and `next`.
    fn has_bad_chunk_before(&self, next: &ChunkHeader) -> bool {
        let Some(read_chunks) = &self.read_chunks else { return false };
        let between = *read_chunks.end()..next.sequence;
        self.bad_chunks.iter().any(|chunk| between.contains(chunk))
    }

    /// Returns whether the directory has the current chunk's rows of this time already.
    fn was_exported(&self, time: UnixNs) -> bool {
        self.skips_step
            || self.exported_before.iter().any(|range| range.includes(time))
            || self.exported_thinned.iter().any(|window| window.contains(time))
    }

    /// Decides whether the rows of a thinned chunk are added.
    fn begin_step(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        all: &Observations,
    ) -> Result<()> {
        let span = segment.span_of_step(header);
        let exported = self.checkpoint.has_of_step(&all.sources, span);
        let is_in_window = self.filter.window.contains(segment.time_of_step(header));
        self.skips_step = exported != Exported::Nothing || !is_in_window;
        if exported == Exported::Part && is_in_window {
            self.left_out += span.duration();
        }
        let follows = self.read_steps.is_some_and(|steps| {
            steps.overlaps(span) && UtcDay::of(steps.from) == UtcDay::of(span.from)
        });
        if self.skips_step || !follows {
            self.commit_files(segment)?;
        }
        if !self.skips_step {
            self.read_steps = Some(self.read_steps.map_or(span, |steps| steps.union(span)));
        }
        Ok(())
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
                Ok(entry.insert(OpenFile::create(dir, self.table, self.checkpoint.schema())?))
            }
        }
    }

    /// Ends the open files, and names them for the chunks that were read.
    fn commit_files(&mut self, segment: &Segment) -> Result<()> {
        if let Some((thinning, steps)) = segment.thinning().zip(self.read_steps.take()) {
            let window = TimeWindow { since: steps.from, until: steps.to };
            let range = ThinnedRange { segment: segment.id(), sources: thinning.sources, window };
            while let Some((_, file)) = self.open_files.pop_first() {
                file.commit(segment, &range.file_name())?;
            }
        }
        let Some(chunks) = self.read_chunks.take() else { return Ok(()) };
        while let Some((day, file)) = self.open_files.pop_first() {
            let chunks = chunks.clone();
            let range =
                ExportedRange { segment: segment.id(), chunks, day, window: self.filter.window };
            file.commit(segment, &range.file_name())?;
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

    /// Makes the directories of the other tables that the segment has rows for.
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.exported_thinned = self.checkpoint.thinned_windows(segment.id());
        self.skips_step = false;
        let others = [
            (Table::Waits, segment.has_waits()),
            (Table::Counters, segment.stats_interval().is_some()),
        ];
        for (other, has_rows) in others {
            if has_rows && self.table == Table::Samples {
                let dir = self.dir.join(other.dir_name());
                std::fs::create_dir_all(&dir)
                    .context(format_args!("cannot make {}", dir.display()))?;
            }
        }
        Ok(())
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

    fn on_observations(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        observations: &Observations,
    ) -> Result<()> {
        if segment.thinning().is_some() {
            self.begin_step(segment, header, observations)?;
        }
        if self.table != Table::Counters {
            return Ok(());
        }
        for row in &observations.counters {
            let time = match segment.thinning() {
                Some(_) => segment.time_of_step(header),
                None => row
                    .span
                    .to
                    .max(header.span.from)
                    .min(header.span.to)
                    .to_unix(header.wall_offset),
            };
            if self.filter.window.contains(time)
                && !self.was_exported(time)
                && self.filter.matches(segment, TaskOrCgroup::Cgroup(row.cgroup))
            {
                let span = row.span.to_unix(header.wall_offset);
                let row = IntervalRow {
                    span,
                    cgroup: row.cgroup,
                    totals: Totals::of_interval(&row.counters),
                };
                self.file_for(UtcDay::of(time), segment)?.push_interval(segment, row)?;
                self.added_rows += 1;
            }
        }
        Ok(())
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let time = sample.wall_time;
        if self.table == Table::Counters || self.was_exported(time) {
            return Ok(());
        }
        let row = SampleRow {
            time,
            period: sample.encoded.period,
            event: sample.event,
            cpu: sample.cpu,
            context: sample.encoded.context,
            stack: sample.encoded.stack,
            count: sample.count,
            payload: sample.encoded.payload.into(),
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
