//! Finding a file's code that its process has copied to other pages at the same addresses.
//!
//! Databases and runtimes do that to run from huge pages. The kernel then reports anonymous memory,
//! just as for JIT code. Two things together prove that it is the file's code: the file's other
//! segments are still mapped where its text belongs there, and the bytes are the file's.

use super::image::may_hold_moved_text;
use super::{Elf, OpenFile, read_exact};
use crate::format::records::LoadSegment;
use crate::host::PidDir;
use crate::model::{MonotonicNs, Pid};
use crate::records::{FileId, RawMapping};
use crate::sys;
use crate::track::MAX_MAPPINGS;
use foldhash::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

const BLOCK_BYTES: u64 = 4096;
/// Of longer code, this many blocks are compared, evenly spread from the first to the last.
const MAX_COMPARED_BLOCKS: u64 = 128;
const MAX_COMPARISONS: usize = 64;
/// For how long addresses that have no place in a file are taken to stay so.
const RULED_OUT_FOR: Duration = Duration::from_secs(10);
/// Searches of one process may take one part in this many of the time, after an allowance.
const TIME_SHARE: u32 = 200;
const ALLOWANCE: Duration = Duration::from_millis(100);

/// A mapping of a file, executable or not, as `maps` lists it.
#[derive(Clone)]
pub(super) struct FileMapping {
    pub range: Range<u64>,
    offset: u64,
    pub file: FileId,
    pub path: Box<[u8]>,
}

/// Code in memory that equals a part of a file.
pub(super) struct MovedText {
    pub range: Range<u64>,
    /// The offset in the file of the start of `range`.
    pub offset: u64,
    /// A mapping through which the file can be reached.
    pub source: FileMapping,
}

/// The mappings of one process, as far as they matter for finding its moved text.
pub(super) struct Layout<'a> {
    dir: &'a PidDir,
    files: Vec<FileMapping>,
    /// All other mappings, with those that touch joined.
    anonymous: Vec<Range<u64>>,
    comparisons: usize,
}

impl<'a> Layout<'a> {
    /// Reads the `maps` in `dir`.
    pub fn read(dir: &'a PidDir) -> Option<Self> {
        let mut layout = Self { dir, files: Vec::new(), anonymous: Vec::new(), comparisons: 0 };
        dir.for_each_mapping_of_any_kind(|raw| layout.add(raw)).ok()?;
        Some(layout)
    }

    fn add(&mut self, raw: RawMapping<'_>) {
        let RawMapping { start, end, offset, file, path } = raw;
        if self.files.len() + self.anonymous.len() >= MAX_MAPPINGS {
            return;
        }
        if file.inode != 0 && !may_hold_moved_text(path) {
            // Only a mapping that follows anonymous memory needs its path.
            let follows_anonymous = self.anonymous.last().is_some_and(|last| {
                self.files.last().is_none_or(|previous| previous.range.end <= last.start)
            });
            let path = if follows_anonymous { path.into() } else { Box::default() };
            self.files.push(FileMapping { range: start..end, offset, file, path });
        } else if let Some(last) = self.anonymous.last_mut().filter(|last| last.end == start) {
            last.end = end;
        } else {
            self.anonymous.push(start..end);
        }
    }

    /// Returns the anonymous memory around `address`.
    pub fn anonymous_range_at(&self, address: u64) -> Option<Range<u64>> {
        let index = self.anonymous.partition_point(|range| range.end <= address);
        self.anonymous.get(index).filter(|range| range.contains(&address)).cloned()
    }

    /// Returns the next file above `address`, if a part of it belongs below its mapping.
    ///
    /// Text comes before data. Below an intact library, the next mapping is the start of its file.
    pub fn file_with_hole_at(&self, address: u64) -> Option<&FileMapping> {
        let index = self.files.partition_point(|mapping| mapping.range.start <= address);
        let next = self.files.get(index)?;
        let is_inside = self.files[..index].last().is_some_and(|last| last.file == next.file);
        (next.offset > 0 || is_inside).then_some(next)
    }

    /// Returns the parts of `range` that hold a file's code. It is `None` if no file's code belongs
    /// there, and empty if the bytes are others.
    pub fn moved_text_in(&mut self, range: Range<u64>) -> Option<Vec<MovedText>> {
        let end = range.end.min(self.anonymous_range_at(range.start)?.end);
        let source = self.file_with_hole_at(range.start)?.clone();
        self.comparisons += 1;
        if self.comparisons > MAX_COMPARISONS {
            return None;
        }
        let link = PidDir::map_files_link(source.range.start, source.range.end);
        let file = OpenFile::new(sys::pin_at(self.dir, &link).ok()?).ok()?;
        let elf = Elf::parse(&file).ok()?;
        let page_bytes = sys::page_size() as u64;
        let mut found = None;
        for bias in load_biases(&elf, &source, page_bytes) {
            for &LoadSegment { offset, address, size } in &elf.loads {
                let text_start = address.wrapping_add(bias);
                let code = range.start.max(text_start)..end.min(text_start.saturating_add(size));
                if code.is_empty() {
                    continue;
                }
                let found: &mut Vec<MovedText> = found.get_or_insert_default();
                let offset = offset.checked_add(code.start - text_start)?;
                if has_same_bytes(&self.dir.open_memory().ok()?, &code, &file, offset) {
                    // Mappings are whole pages.
                    let lead = code.start % page_bytes;
                    let range = code.start - lead..code.end.next_multiple_of(page_bytes);
                    let offset = offset.checked_sub(lead)?;
                    found.push(MovedText { range, offset, source: source.clone() });
                }
            }
        }
        found
    }
}

/// Returns what may have been added to the addresses of `elf`, given one mapping of its file.
///
/// There can be several, because two segments can share a page of the file.
fn load_biases(elf: &Elf, mapping: &FileMapping, page_bytes: u64) -> Vec<u64> {
    let mut biases = Vec::new();
    for segment in elf.load_segments() {
        let first_page = segment.offset - segment.offset % page_bytes;
        if (first_page..segment.offset.saturating_add(segment.size)).contains(&mapping.offset) {
            let address = segment.address.wrapping_sub(segment.offset).wrapping_add(mapping.offset);
            biases.push(mapping.range.start.wrapping_sub(address));
        }
    }
    biases.dedup();
    // No real file has more segments in one page.
    biases.truncate(4);
    biases
}

/// Returns whether `memory` has at `code` what `file` has from `offset` on.
fn has_same_bytes(memory: &File, code: &Range<u64>, file: &OpenFile, offset: u64) -> bool {
    let size = code.end - code.start;
    let last_block = (size - 1) / BLOCK_BYTES;
    let steps = last_block.min(MAX_COMPARED_BLOCKS - 1);
    (0..=steps).all(|step| {
        let distance = last_block * step / steps.max(1) * BLOCK_BYTES;
        let length = BLOCK_BYTES.min(size - distance);
        let mut in_memory = vec![0; length as usize];
        memory.read_exact_at(&mut in_memory, code.start + distance).is_ok()
            && read_exact(file, offset.saturating_add(distance), length, length) == Ok(in_memory)
    })
}

/// What the last searches of one process have found and cost.
#[derive(Default)]
struct SearchHistory {
    ruled_out: Range<u64>,
    ruled_out_until: MonotonicNs,
    /// The time at which its searches will have taken no more than their share.
    paid_off_at: MonotonicNs,
}

/// Limits the searches for processes that map JIT code all the time, as each reads all of `maps`.
#[derive(Default)]
pub(super) struct SearchThrottle(HashMap<Pid, SearchHistory>);

impl SearchThrottle {
    /// Returns whether a new mapping of `pid` at `address` is worth a search.
    pub fn allows(&self, pid: Pid, address: u64, now: MonotonicNs) -> bool {
        self.0.get(&pid).is_none_or(|history| {
            let is_ruled_out =
                now < history.ruled_out_until && history.ruled_out.contains(&address);
            !is_ruled_out && history.paid_off_at < now + ALLOWANCE * TIME_SHARE
        })
    }

    /// Notes a search from `began` until `now`, which has shown that no file's code belongs in
    /// `ruled_out`.
    pub fn on_search(
        &mut self,
        pid: Pid,
        ruled_out: Option<Range<u64>>,
        began: MonotonicNs,
        now: MonotonicNs,
    ) {
        let history = self.0.entry(pid).or_default();
        history.paid_off_at = history.paid_off_at.max(now) + now.since(began) * TIME_SHARE;
        if let Some(range) = ruled_out {
            history.ruled_out = range;
            history.ruled_out_until = now + RULED_OUT_FOR;
        }
    }

    /// Forgets the processes whose history no longer matters.
    pub fn evict(&mut self, now: MonotonicNs) {
        self.0.retain(|_, history| now < history.paid_off_at.max(history.ruled_out_until));
    }
}
