//! [`UnitIndex`], which finds the compilation unit that describes an address.

use super::LineResult;
use super::file_access::FileAccess;
use super::section::SectionReader;
use crate::binaries::HeapSize;
use crate::format::records::LineError;
use foldhash::HashSet;
use gimli::{DebugInfoOffset, Dwarf, Reader, Section, UnitHeader};
use std::cmp::Reverse;

const MAX_UNITS: usize = 1 << 20;
const MAX_RANGES: usize = 1 << 21;
/// How many ranges that start before an address are tested for covering it.
const MAX_OVERLAPS: usize = 64;

/// Some addresses of the unit at an offset in `.debug_info`.
struct UnitRange {
    start: u64,
    end: u64,
    unit: usize,
}

/// The units of one file, and their addresses. A lookup that is stopped leaves it partly built,
/// and the next one goes on from there.
#[derive(Default)]
pub struct UnitIndex {
    ranges: Vec<UnitRange>,
    /// The units that `.debug_aranges` lists, once that has been read.
    listed_units: Option<HashSet<usize>>,
    /// The offsets of the units, and the offset after the last that has been visited.
    starts: Vec<usize>,
    visited_end: usize,
    is_complete: bool,
    /// Linkers give the functions that they discard the address 0. Up to the end of the longest of
    /// those, an address could get the lines of such a function.
    discarded_end: u64,
}

impl UnitIndex {
    /// Reads whatever it has not read yet.
    pub fn complete(
        &mut self,
        dwarf: &Dwarf<SectionReader>,
        access: &FileAccess,
    ) -> LineResult<()> {
        if self.is_complete {
            return Ok(());
        }
        if self.listed_units.is_none() {
            self.ranges.clear();
            // Without that table, each unit is asked for its ranges.
            let listed = self.read_aranges(dwarf).unwrap_or_default();
            access.check()?;
            self.listed_units = Some(listed);
        }
        while self.visited_end < dwarf.debug_info.reader().len() {
            if self.starts.len() >= MAX_UNITS || self.ranges.len() >= MAX_RANGES {
                return Err(LineError::TOO_LARGE);
            }
            let unit = self.visited_end;
            let header = dwarf.debug_info.header_from_offset(DebugInfoOffset(unit));
            let header = header.or(Err(LineError::MALFORMED))?;
            let size = header.length_including_self();
            if !self.listed_units.as_ref().is_some_and(|listed| listed.contains(&unit)) {
                // A faulty unit costs only its own lines.
                _ = self.read_unit_ranges(dwarf, header, unit);
            }
            access.check()?;
            self.starts.push(unit);
            self.visited_end += size;
        }
        self.ranges.sort_unstable_by_key(|range| (range.start, Reverse(range.unit)));
        self.ranges.shrink_to_fit();
        self.listed_units = None;
        self.is_complete = true;
        Ok(())
    }

    fn read_aranges(&mut self, dwarf: &Dwarf<SectionReader>) -> gimli::Result<HashSet<usize>> {
        let mut listed = HashSet::default();
        let mut headers = dwarf.debug_aranges.headers();
        while let Some(header) = headers.next()?
            && listed.len() < MAX_UNITS
        {
            let unit = header.debug_info_offset().0;
            let mut entries = header.entries();
            while let Some(entry) = entries.next()? {
                listed.insert(unit);
                self.add_range(entry.range(), unit);
            }
        }
        Ok(listed)
    }

    fn read_unit_ranges(
        &mut self,
        dwarf: &Dwarf<SectionReader>,
        header: UnitHeader<SectionReader>,
        unit: usize,
    ) -> gimli::Result<()> {
        let mut ranges = dwarf.unit_ranges(&dwarf.unit(header)?)?;
        while let Some(range) = ranges.next()? {
            self.add_range(range, unit);
        }
        Ok(())
    }

    fn add_range(&mut self, range: gimli::Range, unit: usize) {
        if range.begin == 0 {
            self.discarded_end = self.discarded_end.max(range.end);
        } else if range.begin < range.end && self.ranges.len() < MAX_RANGES {
            self.ranges.push(UnitRange { start: range.begin, end: range.end, unit });
        }
    }

    /// Returns the offset of the unit that describes `address`.
    pub fn unit_of_address(&self, address: u64) -> Option<usize> {
        if address < self.discarded_end {
            return None;
        }
        let before = &self.ranges[..self.ranges.partition_point(|range| range.start <= address)];
        let covering = before.iter().rev().take(MAX_OVERLAPS).find(|range| address < range.end)?;
        self.starts.binary_search(&covering.unit).is_ok().then_some(covering.unit)
    }

    /// Returns the offset of the unit that holds the byte at `offset` of `.debug_info`.
    pub fn unit_of_entry(&self, offset: usize) -> Option<usize> {
        self.starts[..self.starts.partition_point(|&start| start <= offset)].last().copied()
    }

    /// Returns the size of the unit at an offset.
    pub fn size_of(&self, unit: usize) -> usize {
        let next = self.starts.get(self.starts.partition_point(|&start| start <= unit));
        next.unwrap_or(&self.visited_end) - unit
    }
}

impl HeapSize for UnitIndex {
    fn heap_size(&self) -> usize {
        size_of_val(&*self.ranges) + size_of_val(&*self.starts)
    }
}
