//! What a directory of Parquet files holds already, so that exporting again adds only what is new.
//!
//! Each file's name states its [`ExportedRange`], and the [`ExportCheckpoint`] is the list of those
//! names. There is no other state that a crash could put out of step with the files.

use super::columns::Schema;
use super::partition::UtcDay;
use crate::error::{Error, Result, ResultExt};
use crate::format::{ChunkHeader, SegmentId, SegmentRange, SourceChunks};
use crate::model::{TimeSpan, UnixNs};
use crate::query::{Filter, TimeWindow};
use crate::reader::SpanSet;
use foldhash::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::RangeInclusive;
use std::path::Path;

/// The file that holds the filter of the directory. Query engines skip names that start with `_`.
const FILTER_FILE: &str = "_nsrecord_filter";
/// The file that marks a directory as one of [`Schema::Second`].
const SECOND_SCHEMA_FILE: &str = "_nsrecord_schema_2";

/// What one file stands for: with it, the directory has every sample of some chunks of a segment
/// that lies on one day and in a time window.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExportedRange {
    pub segment: SegmentId,
    /// The sequence numbers of the chunks.
    pub chunks: RangeInclusive<u32>,
    pub day: UtcDay,
    pub window: TimeWindow,
}

impl ExportedRange {
    /// Returns whether it includes a sample at `time` in one of its chunks.
    pub fn includes(&self, time: UnixNs) -> bool {
        UtcDay::of(time) == self.day && self.window.contains(time)
    }

    /// Returns `SEGMENT-FIRST-LAST.parquet`, or `SEGMENT-FIRST-LAST-SINCE-UNTIL.parquet` if there
    /// is a window. The day is in the name of the directory.
    pub fn file_name(&self) -> String {
        let mut stem =
            format!("{:016x}-{}-{}", self.segment.0, self.chunks.start(), self.chunks.end());
        if self.window.is_bounded() {
            stem += &format!("-{:x}-{:x}", self.window.since.0, self.window.until.0);
        }
        stem + ".parquet"
    }

    /// Parses a [`Self::file_name`].
    fn parse(file_name: &str, day: UtcDay) -> Option<Self> {
        let parse_hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
        let parse_time = |digits: &str| Some(UnixNs(parse_hex(digits)? as i64));
        let fields: Vec<&str> = file_name.strip_suffix(".parquet")?.split('-').collect();
        let [segment, first, last, window @ ..] = &fields[..] else { return None };
        let window = match window {
            [] => TimeWindow::default(),
            [since, until] => TimeWindow { since: parse_time(since)?, until: parse_time(until)? },
            _ => return None,
        };
        let chunks = first.parse().ok()?..=last.parse().ok()?;
        Some(Self { segment: SegmentId(parse_hex(segment)?), chunks, day, window })
    }
}

/// What one file of thinned samples stands for: all that some whole segments have of some time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThinnedRange {
    /// The thinned segment. After the clock was set back, two can have the same time.
    pub segment: SegmentId,
    pub sources: SegmentRange,
    pub window: TimeWindow,
}

impl ThinnedRange {
    /// Returns `thinned-SEGMENT-FIRST-LAST-SINCE-UNTIL.parquet`.
    pub fn file_name(&self) -> String {
        let [segment, first, last] =
            [self.segment, self.sources.first, self.sources.last].map(|id| id.0);
        let TimeWindow { since, until } = self.window;
        format!(
            "thinned-{segment:016x}-{first:016x}-{last:016x}-{:x}-{:x}.parquet",
            since.0, until.0
        )
    }

    /// Parses a [`Self::file_name`].
    fn parse(file_name: &str) -> Option<Self> {
        let fields = file_name.strip_prefix("thinned-")?.strip_suffix(".parquet")?.split('-');
        let numbers: Option<Vec<u64>> = fields.map(|it| u64::from_str_radix(it, 16).ok()).collect();
        let [segment, first, last, since, until] = numbers?.try_into().ok()?;
        Some(Self {
            segment: SegmentId(segment),
            sources: SegmentRange { first: SegmentId(first), last: SegmentId(last) },
            window: TimeWindow { since: UnixNs(since as i64), until: UnixNs(until as i64) },
        })
    }
}

/// How much of a thinned chunk a directory has, at any resolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exported {
    Nothing,
    Part,
    All,
}

/// The ranges that a directory has, and the lock that keeps other exports out of it meanwhile.
pub struct ExportCheckpoint {
    ranges: HashMap<SegmentId, Vec<ExportedRange>>,
    /// Only those of earlier exports, since the chunks of one never have the same samples.
    thinned: Vec<ThinnedRange>,
    /// Whether the directory had files of any day when it was opened.
    had_partitions: bool,
    schema: Schema,
    _lock: File,
}

impl ExportCheckpoint {
    /// Creates or opens `dir`, waits for its lock, and lists its files of the days of `span`.
    ///
    /// It fails if the directory was exported with another filter.
    pub fn open(dir: &Path, filter: &Filter, span: TimeSpan<UnixNs>) -> Result<Self> {
        let checkpoint = Self::lock_and_list(dir, UtcDay::of(span.from)..=UtcDay::of(span.to))
            .context(format_args!("cannot use {} for Parquet files", dir.display()))
            .map_err(|error| error.with_remedy("Give -o a folder that can be made and written."))?;
        checkpoint.check_filter(dir, filter)?;
        Ok(checkpoint)
    }

    fn lock_and_list(dir: &Path, days: RangeInclusive<UtcDay>) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let lock = File::open(dir)?;
        lock.lock()?;
        let mut checkpoint = Self {
            ranges: HashMap::default(),
            thinned: Vec::new(),
            had_partitions: false,
            schema: Schema::Second,
            _lock: lock,
        };
        for name in list_names(dir)? {
            let Some(day) = UtcDay::from_dir_name(&name) else { continue };
            checkpoint.had_partitions = true;
            if days.contains(&day) {
                checkpoint.add_files_of_day(&dir.join(name), day)?;
            }
        }
        let marker = dir.join(SECOND_SCHEMA_FILE);
        if !checkpoint.had_partitions {
            fs::write(marker, "")?;
        } else if !marker.try_exists()? {
            checkpoint.schema = Schema::First;
        }
        Ok(checkpoint)
    }

    /// Returns the columns that the directory's files have.
    pub fn schema(&self) -> Schema {
        self.schema
    }

    fn add_files_of_day(&mut self, day_dir: &Path, day: UtcDay) -> io::Result<()> {
        for host_dir in fs::read_dir(day_dir)? {
            let host_dir = host_dir?;
            if !host_dir.file_name().to_string_lossy().starts_with("host=") {
                continue;
            }
            for file_name in list_names(&host_dir.path())? {
                if let Some(range) = ExportedRange::parse(&file_name, day) {
                    self.add(range);
                }
                self.thinned.extend(ThinnedRange::parse(&file_name));
            }
        }
        Ok(())
    }

    /// Fails if the directory has files from another filter, and otherwise stores `filter` there.
    ///
    /// A file's name says nothing of the filter that it was made with, so a directory keeps to one.
    fn check_filter(&self, dir: &Path, filter: &Filter) -> Result<()> {
        let path = dir.join(FILTER_FILE);
        let wanted = filter.canonical_string();
        let earlier = fs::read_to_string(&path)
            .ok_or_debug(format_args!("cannot read {}", path.display()))
            .unwrap_or_default();
        if earlier == wanted {
            return Ok(());
        }
        if self.had_partitions {
            let earlier = if earlier.is_empty() { "no filter" } else { &earlier };
            let message = format!("{} was exported with other filters ({earlier})", dir.display());
            return Err(Error::usage(message).with_remedy(
                "Give the same ones, or another folder. Only --since and --until may differ.",
            ));
        }
        let stored =
            if wanted.is_empty() { fs::remove_file(&path) } else { fs::write(&path, wanted) };
        stored.context(format_args!("cannot write {}", path.display()))
    }

    /// Adds the range of a file that is in the directory.
    pub fn add(&mut self, range: ExportedRange) {
        self.ranges.entry(range.segment).or_default().push(range);
    }

    /// Returns the times of a whole segment that the directory has in thinned form.
    pub fn thinned_windows(&self, segment: SegmentId) -> Vec<TimeWindow> {
        let ranges = self.thinned.iter().filter(|range| range.sources.contains(segment));
        ranges.map(|range| range.window).collect()
    }

    /// Returns how much it has of a thinned chunk that stands for what `sources` have of `span`.
    pub fn has_of_step(&self, sources: &[SourceChunks], span: TimeSpan<UnixNs>) -> Exported {
        let day = UtcDay::of(span.from);
        let time_in = |windows: &mut dyn Iterator<Item = TimeWindow>| {
            windows.filter_map(|window| window.clip(span)).collect::<SpanSet>().duration()
        };
        let whole_time = |segment: SegmentId, first: u32, last: u32| {
            let ranges = self.ranges.get(&segment).into_iter().flatten().filter(|it| it.day == day);
            let with_chunks =
                ranges.filter(|it| *it.chunks.start() <= last && first <= *it.chunks.end());
            time_in(&mut with_chunks.map(|range| range.window))
        };
        let thinned_time =
            time_in(&mut sources.iter().flat_map(|it| self.thinned_windows(it.segment)));
        let has_any = !thinned_time.is_zero()
            || sources.iter().any(|it| !whole_time(it.segment, it.first, it.last).is_zero());
        // Files end at data chunks, so only the first and the last chunk of a source are looked for.
        let has_ends = |it: &SourceChunks| {
            [it.first, it.last]
                .iter()
                .all(|&chunk| whole_time(it.segment, chunk, chunk) == span.duration())
        };
        let has_all = thinned_time == span.duration() || sources.iter().all(has_ends);
        match (has_any, has_all) {
            (false, _) => Exported::Nothing,
            (true, false) => Exported::Part,
            (true, true) => Exported::All,
        }
    }

    /// Returns the ranges that a chunk is in.
    pub fn ranges_with(&self, chunk: &ChunkHeader) -> impl Iterator<Item = &ExportedRange> {
        let of_segment = self.ranges.get(&chunk.segment).into_iter().flatten();
        of_segment.filter(|range| range.chunks.contains(&chunk.sequence))
    }

    /// Returns whether one file stands for all of a chunk's samples. If several do so only
    /// together, it returns false.
    pub fn has_all_of(&self, chunk: &ChunkHeader) -> bool {
        let span = chunk.wall_span();
        self.ranges_with(chunk).any(|range| range.includes(span.from) && range.includes(span.to))
    }
}

fn list_names(dir: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_read_back_from_its_file_name_and_other_names_are_ignored() {
        let day = UtcDay::of(UnixNs(0));
        let open_start = TimeWindow { since: UnixNs::MIN, until: UnixNs(255) };
        for window in [TimeWindow::default(), open_start] {
            let range = ExportedRange { segment: SegmentId(0xab), chunks: 1..=12, day, window };
            assert_eq!(ExportedRange::parse(&range.file_name(), day), Some(range));
        }
        for name in ["new.parquet", "ab-1-2.csv", "ab-1-2-3.parquet", "ab-x-2.parquet"] {
            assert_eq!(ExportedRange::parse(name, day), None, "{name}");
        }
    }
}
