//! One row for each sample, in folders by date and host. Exporting again adds only what is new.

mod columns;
mod ledger;

use super::{Selection, Staged};
use crate::error::{Context, Error, Result};
use crate::format::{FrameHeader, FrameKind, SegmentIndex};
use crate::query::{Findings, Hit, Segment, Visitor, Window};
use columns::SampleRow;
use ledger::{Ledger, Part, day_of};
use parquet::file::writer::SerializedFileWriter;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// A row group ends at this many rows and frames of stacks together, which bounds memory.
const GROUP_SIZE: usize = 1 << 20;
/// A segment spans minutes, and more days only if the clock was set.
const MOST_DAYS: usize = 16;

/// The file of one segment and day.
struct Draft {
    file: SerializedFileWriter<Staged>,
    folder: PathBuf,
    rows: Vec<SampleRow>,
    size: usize,
}

fn unwritable(folder: &Path, error: &parquet::errors::ParquetError) -> Error {
    let cause =
        std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string);
    let cause = cause.lines().next().and_then(|line| line.rsplit(": ").next()).unwrap_or_default();
    Error::new(format!("cannot write to {}: {cause}", folder.display()))
        .remedy("Make room and export again, which goes on where this stopped.")
}

impl Draft {
    fn new(folder: PathBuf) -> Result<Self> {
        std::fs::create_dir_all(&folder)
            .context(format_args!("cannot make {}", folder.display()))?;
        let file =
            columns::writer(Staged::create(&folder.join("new.parquet"))?).map_err(Error::new)?;
        Ok(Self { file, folder, rows: Vec::new(), size: 0 })
    }

    fn flush(&mut self, segment: &Segment) -> Result<()> {
        if std::mem::take(&mut self.size) > 0 {
            self.rows.sort_by_key(|row| row.wall);
            columns::write_group(&mut self.file, segment, &self.rows)
                .map_err(|error| unwritable(&self.folder, &error))?;
            self.rows.clear();
        }
        Ok(())
    }
}

struct Exporter<'a> {
    folder: &'a Path,
    window: Window,
    ledger: Ledger,
    drafts: BTreeMap<i64, Draft>,
    /// The segment's frames that have been looked at.
    seen: Option<RangeInclusive<u32>>,
    /// The frame that has been asked for and has not come, and those that are missing or damaged.
    unread: Option<u32>,
    holes: Vec<u32>,
    /// The days and windows of the frame that the folder already has.
    done: Vec<(i64, Window)>,
    added: u64,
}

impl Visitor for Exporter<'_> {
    fn wants_segment(&mut self, index: &SegmentIndex) -> bool {
        let sequences = || index.frames.iter().map(|frame| frame.header.sequence);
        self.holes = sequences()
            .zip(sequences().skip(1))
            .filter(|(one, next)| next - one > 1)
            .map(|(one, _)| one + 1)
            .collect();
        self.unread = None;
        !index.of_kind(FrameKind::TIMELINE).all(|frame| self.ledger.has_whole(&frame.header))
    }

    fn begin_frame(&mut self, segment: &Segment, header: &FrameHeader, _: u64) -> Result<bool> {
        // A part must not span damage, or an intact copy could never fill that in.
        self.holes.extend(self.unread.take());
        if self.seen.as_ref().is_some_and(|seen| {
            self.holes.iter().any(|hole| (*seen.end()..header.sequence).contains(hole))
        }) {
            self.end_segment(segment)?;
        }
        if self.ledger.has_whole(header) {
            return Ok(false);
        }
        self.unread = Some(header.sequence);
        self.done = self.ledger.parts_with(header).map(|part| (part.day, part.window)).collect();
        Ok(true)
    }

    fn sample(
        &mut self,
        segment: &Segment,
        &Hit { event, cpu, wall, row, .. }: &Hit<'_>,
    ) -> Result<()> {
        let (day, open) = (day_of(wall), self.drafts.len());
        if self.done.iter().any(|(done, window)| *done == day && window.contains(wall)) {
            return Ok(());
        }
        let draft = match self.drafts.entry(day) {
            Entry::Occupied(draft) => draft.into_mut(),
            Entry::Vacant(_) if open >= MOST_DAYS => {
                return Err(Error::new(format!(
                    "one segment has samples of more than {MOST_DAYS} days"
                ))
                .remedy("Export it in parts, with --since and --until."));
            }
            Entry::Vacant(place) => place.insert(Draft::new(
                self.folder.join(ledger::partition(day, &segment.origin.host)),
            )?),
        };
        draft.rows.push(SampleRow {
            wall,
            period: row.period,
            event,
            cpu,
            context: row.context,
            stack: row.stack,
        });
        draft.size += 1 + segment.frames(row.stack).count();
        self.added += 1;
        if draft.size >= GROUP_SIZE { draft.flush(segment) } else { Ok(()) }
    }

    fn end_frame(&mut self, header: &FrameHeader) {
        self.unread = None;
        self.seen =
            Some(self.seen.take().map_or(header.sequence, |seen| *seen.start())..=header.sequence);
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        let Some(frames) = self.seen.take() else { return Ok(()) };
        for (day, mut draft) in std::mem::take(&mut self.drafts) {
            draft.flush(segment)?;
            let part = Part { day, frames: frames.clone(), window: self.window };
            draft
                .file
                .into_inner()
                .map_err(|error| unwritable(&draft.folder, &error))?
                .commit_as(&draft.folder.join(part.file_name(segment.id)))?;
            self.ledger.add(segment.id, part);
        }
        Ok(())
    }
}

/// Gives how many rows it added.
pub fn write_parquet(selection: Selection<'_>, folder: &Path) -> Result<(Findings, u64)> {
    if folder == Path::new("-") {
        return Err(Error::usage("Parquet is a folder of files, and cannot go to standard output")
            .remedy("Give -o a folder."));
    }
    // Its segments would get other ids once it has grown, and its samples would be exported again.
    if selection.inputs.has_converted && !selection.outline(|_| ())?.unfinished.is_empty() {
        return Err(Error::new("a perf.data that is unfinished or cut cannot be added to a Parquet folder").remedy(
            "Wait until perf has ended. If it was killed, first make a whole file of it with `export --format perf`.",
        ));
    }
    let (window, ledger) = (
        selection.filter.window,
        Ledger::open(folder, selection.filter, selection.inputs.span().unwrap_or_default())?,
    );
    let mut exporter = Exporter {
        folder,
        window,
        ledger,
        drafts: BTreeMap::new(),
        seen: None,
        unread: None,
        holes: Vec::new(),
        done: Vec::new(),
        added: 0,
    };
    selection.scan(&mut exporter).map(|findings| (findings, exporter.added))
}
