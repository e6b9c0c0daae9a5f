//! The `/tmp/perf-PID.map` in which Node, the JVM, Python and others name their JIT code.
//!
//! A map has no times, and a runtime reuses addresses. So a [`PerfMap`] follows the file as it
//! grows. Where an entry replaces another between two readings, samples of that time get no name.

use super::table::MAX_NAME_BYTES;
use crate::binaries::{SymbolResult, read_exact};
use crate::format::Function;
use crate::format::records::SymbolError;
use crate::util::ReadAt;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MAX_ENTRIES: usize = 500_000;
/// The limit for all processes together. An entry takes about 50 bytes.
const MAX_ENTRIES_IN_ALL: usize = 1_500_000;
const MAX_BYTES_PER_REFRESH: u64 = 256 << 20;
const READ_BYTES: u64 = 64 << 10;
/// How many of the last bytes that were read are kept, to notice that the file was rewritten.
const TAIL_BYTES: usize = 256;

/// The entries of all perf maps.
static ENTRIES_IN_ALL: AtomicUsize = AtomicUsize::new(0);

/// One line of a map. Its start is its key.
#[derive(Clone, Copy, Debug)]
struct Entry {
    end: u64,
    /// The name stays in the file. That may be rewritten, so the name's checksum is kept.
    name_offset: u64,
    name_length: u16,
    name_checksum: u32,
    /// Whether its name has been returned for an address.
    is_used: bool,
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

/// Ranges of addresses whose entries were replaced during one refresh: their ends by their starts.
#[derive(Debug, Default)]
struct ReplacedRanges(BTreeMap<u64, u64>);

impl ReplacedRanges {
    fn add(&mut self, start: u64, end: u64) {
        let known_end = self.0.entry(start).or_default();
        *known_end = end.max(*known_end);
    }

    fn contains(&self, address: u64) -> bool {
        const MAX_OVERLAPS: usize = 16;
        self.0.range(..=address).rev().take(MAX_OVERLAPS).any(|(_, &end)| address < end)
    }
}

/// The entries of one perf map, as far as it has been read.
#[derive(Debug, Default)]
pub struct PerfMap {
    /// By start. They do not overlap.
    entries: BTreeMap<u64, Entry>,
    /// What this map has added to [`ENTRIES_IN_ALL`].
    counted_entries: usize,
    /// How far the file has been read, and the bytes just before that.
    position: u64,
    tail: Vec<u8>,
    /// Names are asked for with a delay, so the refresh before the last one counts too.
    replaced_in_last_refresh: ReplacedRanges,
    replaced_in_earlier_refresh: ReplacedRanges,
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
    /// Reads what is new in the file.
    pub fn refresh(&mut self, file: &dyn ReadAt) -> SymbolResult<Refresh> {
        self.replaced_in_earlier_refresh = std::mem::take(&mut self.replaced_in_last_refresh);
        let tail_size = self.tail.len() as u64;
        let tail_now = read_exact(file, self.position - tail_size, tail_size, READ_BYTES);
        if !tail_now.is_ok_and(|tail| tail == self.tail) {
            self.position = 0;
            self.tail.clear();
        }
        let refresh = if self.position == 0 { Refresh::FromStart } else { Refresh::Appended };
        if file.size().saturating_sub(self.position) > MAX_BYTES_PER_REFRESH {
            return Err(SymbolError::TOO_LARGE);
        }
        while self.position < file.size() {
            let bytes = read_exact(
                file,
                self.position,
                READ_BYTES.min(file.size() - self.position),
                READ_BYTES,
            )?;
            match bytes.iter().rposition(|&byte| byte == b'\n') {
                Some(last_newline) => self.read_lines(&bytes[..=last_newline]),
                None if bytes.len() as u64 == READ_BYTES => return Err(SymbolError::MALFORMED),
                // An unfinished line waits for the next refresh.
                None => break,
            }
            self.check_limits()?;
        }
        Ok(refresh)
    }

    /// Adds the complete `lines` that are at the current position.
    fn read_lines(&mut self, lines: &[u8]) {
        for bytes in lines.split_inclusive(|&byte| byte == b'\n') {
            if let Some(Line { addresses, name }) = Line::parse(bytes) {
                let entry = Entry {
                    end: addresses.end,
                    name_offset: self.position + name.start as u64,
                    name_length: name.len() as u16,
                    name_checksum: crc32fast::hash(&bytes[name]),
                    is_used: false,
                };
                self.insert(addresses.start, entry);
            }
            self.position += bytes.len() as u64;
        }
        self.tail = lines[lines.len().saturating_sub(TAIL_BYTES)..].into();
    }

    /// Adds an entry in place of those that it overlaps.
    fn insert(&mut self, start: u64, mut entry: Entry) {
        while let Some((&old_start, &old)) = self.entries.range(..entry.end).next_back()
            && old.end > start
        {
            self.entries.remove(&old_start);
            let has_same_name = old.name_checksum == entry.name_checksum;
            if has_same_name {
                entry.is_used |= old.is_used;
            } else {
                self.replaced_in_last_refresh.add(old_start, old.end);
            }
            let is_still_covered = has_same_name && start <= old_start && old.end <= entry.end;
            if old.is_used && !is_still_covered {
                self.invalidated.push(old_start..old.end);
            }
        }
        self.entries.insert(start, entry);
    }

    fn check_limits(&mut self) -> SymbolResult<()> {
        let count = self.entries.len() + self.replaced_in_last_refresh.0.len();
        let change = count.wrapping_sub(self.counted_entries);
        self.counted_entries = count;
        let in_all = ENTRIES_IN_ALL.fetch_add(change, Relaxed).wrapping_add(change);
        // A few large maps must leave space for small ones.
        let is_large = count > MAX_ENTRIES / 10;
        let max_in_all = if is_large { MAX_ENTRIES_IN_ALL } else { 2 * MAX_ENTRIES_IN_ALL };
        if count > MAX_ENTRIES || in_all > max_in_all {
            Err(SymbolError::TOO_LARGE)
        } else {
            Ok(())
        }
    }

    /// Returns the function at `address`. One without a name says that the code there has changed.
    pub fn function_at(&mut self, address: u64, file: &dyn ReadAt) -> Option<Function> {
        if self.replaced_in_last_refresh.contains(address)
            || self.replaced_in_earlier_refresh.contains(address)
        {
            return Some(Function { start: address, size: 1, name: Box::default() });
        }
        let (&start, entry) = self.entries.range_mut(..=address).next_back()?;
        if address >= entry.end {
            return None;
        }
        let name =
            read_exact(file, entry.name_offset, entry.name_length.into(), READ_BYTES).ok()?;
        entry.is_used = true;
        let is_intact = crc32fast::hash(&name) == entry.name_checksum;
        is_intact.then(|| Function { start, size: entry.end - start, name: name.into() })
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

    #[test]
    fn jit_code_that_is_replaced_is_unknown_until_the_change_is_past() {
        let mut map = PerfMap::default();
        let mut names_after_refresh = |file: &Vec<u8>| {
            map.refresh(file).unwrap();
            [0x1008, 0x2008, 0x3008].map(|address| match map.function_at(address, file) {
                Some(function) => String::from_utf8(function.name.into()).unwrap(),
                None => "-".into(),
            })
        };
        let mut file = b"1000 20 JS:*old a.js:1\n0x2000 0x10 kept\n3000 10 unfini".to_vec();
        assert_eq!(names_after_refresh(&file), ["JS:*old a.js:1", "kept", "-"]);

        file.extend(b"shed\n1000 10 new\n");
        assert_eq!(names_after_refresh(&file), ["", "kept", "unfinished"]);
        assert_eq!(names_after_refresh(&file), ["", "kept", "unfinished"]);
        assert_eq!(names_after_refresh(&file), ["new", "kept", "unfinished"]);

        let rewritten =
            b"2000 10 kept\n1000 10 new\n3000 10 unfinished\n4000 1 longer than before\n";
        assert_eq!(names_after_refresh(&rewritten.into()), ["new", "kept", "unfinished"]);
    }
}
