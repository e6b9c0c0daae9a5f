//! The `/tmp/perf-PID.map` in which Node, the JVM, Python and others name their JIT code.
//!
//! A map has no times, and a runtime reuses addresses. So a [`PerfMap`] follows the file as it
//! grows. A line that replaces another names only the samples from after the file was last written.

use super::table::MAX_NAME_BYTES;
use crate::binaries::{SymbolResult, Tail, read_exact};
use crate::format::Function;
use crate::format::records::SymbolError;
use crate::model::MonotonicNs;
use crate::util::ReadAt;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MAX_ENTRIES: usize = 500_000;
/// The limit for all processes together. An entry takes about 50 bytes.
const MAX_ENTRIES_IN_ALL: usize = 3_000_000;
const MAX_BYTES_PER_REFRESH: u64 = 256 << 20;
const READ_BYTES: u64 = 64 << 10;

/// The entries of all perf maps.
static ENTRIES_IN_ALL: AtomicUsize = AtomicUsize::new(0);

/// One line of a map, whose start is its key. Without a name, it is what is left of a replaced
/// line.
#[derive(Clone, Copy, Debug)]
struct Entry {
    end: u64,
    /// The name stays in the file. That may be rewritten, so the name's checksum is kept.
    name_offset: u64,
    name_length: u16,
    name_checksum: u32,
    /// Whether its name has been returned for an address.
    is_used: bool,
    /// Earlier samples in its range may have run the code of a line that it has replaced.
    valid_from: MonotonicNs,
}

/// A line `START SIZE NAME`, with the numbers in hexadecimal.
struct Line {
    addresses: Range<u64>,
    /// Where the name is in the line.
    name: Range<usize>,
}

impl Line {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut rest = line;
        let mut next_number = || {
            let (digits, tail) = rest.split_at(rest.iter().position(|&byte| byte == b' ')?);
            rest = tail.trim_ascii_start();
            let digits = str::from_utf8(digits).ok()?;
            u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
        };
        let start = next_number()?;
        let end = start.checked_add(next_number()?)?;
        let name_start = line.len() - rest.len();
        let name_length = rest.trim_ascii_end().len().min(MAX_NAME_BYTES);
        (start < end && name_length > 0)
            .then_some(Self { addresses: start..end, name: name_start..name_start + name_length })
    }
}

/// The entries of one perf map, as far as it has been read.
#[derive(Debug, Default)]
pub struct PerfMap {
    /// By start. They do not overlap.
    entries: BTreeMap<u64, Entry>,
    /// What this map has added to [`ENTRIES_IN_ALL`].
    counted_entries: usize,
    /// The end of what has been read.
    tail: Tail,
    /// See [`Self::ignore_names_before`].
    first_name_offset: u64,
    /// See [`Self::ignore_further_names`].
    has_ended: bool,
    /// No line is valid for a sample before this, because the file had others that were never read.
    valid_from: MonotonicNs,
    /// The ranges whose names were returned and have been replaced since.
    invalidated: Vec<Range<u64>>,
}

/// How much of its file a refresh has read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refresh {
    /// All of it, because it is new or was rewritten, as the JVM does.
    FromStart,
    /// What was appended.
    Appended,
}

impl PerfMap {
    /// Makes the lines before the file's `offset` name nothing, until the file is written anew.
    ///
    /// They may be another program's, or not. So a later line in their place counts as a change.
    pub fn ignore_names_before(&mut self, offset: u64) {
        self.first_name_offset = offset;
    }

    /// Does what [`Self::ignore_names_before`] does, for all lines that have not been read yet.
    pub fn ignore_further_names(&mut self) {
        self.has_ended = true;
    }

    /// Notes that the file was rewritten by `time`, and that what it held before is unknown.
    pub fn assume_all_replaced_by(&mut self, time: MonotonicNs) {
        self.valid_from = time;
    }

    /// Reads what is new in the file, none of which was written after `written_by`.
    pub fn refresh(&mut self, file: &dyn ReadAt, written_by: MonotonicNs) -> SymbolResult<Refresh> {
        if !self.tail.is_intact_in(file) {
            self.tail = Tail::default();
            self.first_name_offset = 0;
        }
        let refresh = if self.tail.end == 0 { Refresh::FromStart } else { Refresh::Appended };
        if file.size().saturating_sub(self.tail.end) > MAX_BYTES_PER_REFRESH {
            return Err(SymbolError::TOO_LARGE);
        }
        while self.tail.end < file.size() {
            let size = READ_BYTES.min(file.size() - self.tail.end);
            let bytes = read_exact(file, self.tail.end, size, READ_BYTES)?;
            match bytes.iter().rposition(|&byte| byte == b'\n') {
                Some(last_newline) => self.read_lines(&bytes[..=last_newline], written_by),
                None if size == READ_BYTES => return Err(SymbolError::MALFORMED),
                // An unfinished line waits for the next refresh.
                None => break,
            }
            self.check_limits()?;
        }
        Ok(refresh)
    }

    /// Adds the complete `lines` that follow what has been read.
    fn read_lines(&mut self, lines: &[u8], written_by: MonotonicNs) {
        let mut position = self.tail.end;
        for bytes in lines.split_inclusive(|&byte| byte == b'\n') {
            if let Some(Line { addresses, name }) = Line::parse(bytes) {
                let entry = Entry {
                    end: addresses.end,
                    name_offset: position + name.start as u64,
                    name_length: if self.has_ended || position < self.first_name_offset {
                        0
                    } else {
                        name.len() as u16
                    },
                    name_checksum: crc32fast::hash(&bytes[name]),
                    is_used: false,
                    valid_from: self.valid_from,
                };
                self.insert(addresses.start, entry, written_by);
            }
            position += bytes.len() as u64;
        }
        self.tail = Tail::of(lines, position);
    }

    /// Adds an entry in place of those that it overlaps.
    fn insert(&mut self, start: u64, mut entry: Entry, written_by: MonotonicNs) {
        while let Some((&old_start, &old)) = self.entries.range(..entry.end).next_back()
            && old.end > start
        {
            self.entries.remove(&old_start);
            let has_same_name = old.name_length > 0
                && entry.name_length > 0
                && old.name_checksum == entry.name_checksum;
            entry.is_used |= has_same_name && old.is_used;
            entry.valid_from =
                entry.valid_from.max(if has_same_name { old.valid_from } else { written_by });
            let is_still_covered = has_same_name && start <= old_start && old.end <= entry.end;
            if old.is_used && !is_still_covered {
                self.invalidated.push(old_start..old.end);
            }
            // What sticks out stays without a name, so that a later line there counts as a change.
            let rest = Entry { name_length: 0, is_used: false, ..old };
            if old.end > entry.end {
                self.entries.insert(entry.end, rest);
            }
            if old_start < start {
                self.entries.insert(old_start, Entry { end: start, ..rest });
            }
        }
        self.entries.insert(start, entry);
    }

    fn check_limits(&mut self) -> SymbolResult<()> {
        let count = self.entries.len();
        let change = count.wrapping_sub(self.counted_entries);
        self.counted_entries = count;
        let in_all = ENTRIES_IN_ALL.fetch_add(change, Relaxed).wrapping_add(change);
        // A map may have only as many as are still free, so large ones leave space for small ones.
        if count > MAX_ENTRIES || count > MAX_ENTRIES_IN_ALL.saturating_sub(in_all) {
            crate::util::Dropped::PerfMap.add(1);
            Err(SymbolError::TOO_LARGE)
        } else {
            Ok(())
        }
    }

    /// Returns the function at `address` for samples from the time `since` on. One without a name
    /// says that the code there has changed meanwhile.
    pub fn function_at(
        &mut self,
        address: u64,
        since: MonotonicNs,
        file: &dyn ReadAt,
    ) -> Option<Function> {
        let (&start, entry) = self.entries.range_mut(..=address).next_back()?;
        if address >= entry.end || entry.name_length == 0 {
            return None;
        }
        if since < entry.valid_from {
            return Some(Function { start: address, size: 1, name: Box::default() });
        }
        let name =
            read_exact(file, entry.name_offset, entry.name_length.into(), READ_BYTES).ok()?;
        entry.is_used = true;
        let is_intact = crc32fast::hash(&name) == entry.name_checksum;
        is_intact.then(|| Function { start, size: entry.end - start, name: name.into() })
    }

    /// Returns whether any line has covered `address`, even if it names nothing.
    pub fn has_line_at(&self, address: u64) -> bool {
        self.entries.range(..=address).next_back().is_some_and(|(_, entry)| address < entry.end)
    }

    /// Returns whether a line in `addresses` has another name than the one with this checksum.
    pub fn contradicts(&self, addresses: Range<u64>, name_checksum: u32) -> bool {
        let below_end = self.entries.range(..addresses.end).rev().map(|(_, entry)| entry);
        below_end
            .take_while(|entry| entry.end > addresses.start)
            .any(|entry| entry.name_length == 0 || entry.name_checksum != name_checksum)
    }

    /// Returns the ranges whose names were returned earlier and have been replaced since.
    pub fn take_invalidated(&mut self) -> Vec<Range<u64>> {
        std::mem::take(&mut self.invalidated)
    }
}

impl Drop for PerfMap {
    fn drop(&mut self) {
        ENTRIES_IN_ALL.fetch_sub(self.counted_entries, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the names at three addresses for samples since `since`. "-" is none, "" withdrawn.
    fn names(map: &mut PerfMap, file: &Vec<u8>, since: u64) -> [String; 3] {
        [0x1008, 0x2008, 0x3008].map(|address| {
            match map.function_at(address, MonotonicNs(since), file) {
                Some(function) => String::from_utf8(function.name.into()).unwrap(),
                None => "-".into(),
            }
        })
    }

    #[test]
    fn a_line_that_replaces_another_names_only_later_samples_however_often_the_map_is_read() {
        let mut map = PerfMap::default();
        let mut file = b"1000 20 JS:*old a.js:1\n0x2000 0x10 kept\n3000 10 unfini".to_vec();
        map.refresh(&file, MonotonicNs(10)).unwrap();
        assert_eq!(names(&mut map, &file, 0), ["JS:*old a.js:1", "kept", "-"]);
        file.extend(b"shed\n1000 10 new\n");
        for _ in 0..5 {
            assert_eq!(map.refresh(&file, MonotonicNs(20)), Ok(Refresh::Appended));
            assert_eq!(names(&mut map, &file, 19), ["", "kept", "unfinished"]);
        }
        assert_eq!(map.take_invalidated().pop(), Some(0x1000..0x1020));
        assert_eq!(names(&mut map, &file, 20), ["new", "kept", "unfinished"]);

        let file =
            b"2000 10 kept\n1000 10 new\n3000 10 unfinished\n4000 1 longer than before\n".into();
        assert_eq!(map.refresh(&file, MonotonicNs(30)), Ok(Refresh::FromStart));
        assert_eq!(names(&mut map, &file, 20), ["new", "kept", "unfinished"]);
    }

    #[test]
    fn code_that_was_replaced_in_two_steps_does_not_take_the_second_name() {
        let file = b"1000 2000 old\n1000 10 first\n2000 10 second\n".to_vec();
        let mut map = PerfMap::default();
        map.refresh(&file, MonotonicNs(10)).unwrap();
        assert_eq!(names(&mut map, &file, 9), ["", "", "-"]);
        assert_eq!(names(&mut map, &file, 10), ["first", "second", "-"]);
    }
}
