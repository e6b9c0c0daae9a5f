//! The columns of [`Function`]s, and the [`FunctionTable`] that finds the one at a location.

use super::records::{FunctionBlock, SymbolError};
use super::wire::{PayloadWriter, WireReader, put_varint, unzigzag, zigzag};
use super::{BinaryId, DecodeError, Location};

const MAX_FUNCTIONS: usize = 1 << 19;
/// How many functions that start before a location are tested for covering it.
const MAX_OVERLAPS: usize = 64;

/// A range of a binary, with its name as the binary spells it.
///
/// One with an empty name withdraws the others that it overlaps, as when JIT code is replaced.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Function {
    pub start: u64,
    pub size: u64,
    pub name: Box<[u8]>,
}

impl Function {
    /// Returns whether `offset` is in its range.
    pub fn contains(&self, offset: u64) -> bool {
        offset.wrapping_sub(self.start) < self.size
    }

    /// Converts a kernel function between addresses and the file's offsets, in either direction.
    ///
    /// Those offsets are inverted addresses, so the function then starts at its last byte.
    pub fn inverted(self) -> Self {
        Self { start: !self.start.wrapping_add(self.size).wrapping_sub(1), ..self }
    }
}

/// Appends one record with functions of `binary`. Sorting them keeps it small.
pub fn write(binary: BinaryId, functions: &[Function], payload: &mut PayloadWriter) {
    let [mut ranges, mut names] = [const { Vec::new() }; 2];
    let mut previous_end = 0_u64;
    for function in functions {
        put_varint(&mut ranges, zigzag(function.start.wrapping_sub(previous_end)));
        put_varint(&mut ranges, function.size);
        previous_end = function.start.wrapping_add(function.size);
        names.extend(function.name.iter().filter(|&&byte| byte != 0));
        names.push(0);
    }
    payload.block(&FunctionBlock { binary, count: functions.len() as u32 }, &[ranges, names]);
}

/// The position of a function in a [`FunctionTable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FunctionIndex(pub u32);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    binary: BinaryId,
    function: Function,
}

/// The functions of all of a segment's binaries.
#[derive(Debug, Default)]
pub struct FunctionTable {
    entries: Vec<Entry>,
    /// For each entry, the highest end of it and the earlier ones of its binary.
    max_ends: Vec<u64>,
}

impl FunctionTable {
    /// Adds the functions in the body of a record.
    pub fn read(&mut self, mut body: WireReader<'_>) -> Result<(), DecodeError> {
        let head: FunctionBlock = body.fields()?;
        let [mut ranges, names] = body.columns()?;
        let mut names = names.rest().split(|&byte| byte == 0);
        let mut previous_end = 0_u64;
        for _ in 0..head.count {
            let start = previous_end.wrapping_add(unzigzag(ranges.varint()?));
            let size = ranges.varint()?;
            let name = names.next().ok_or(DecodeError::Malformed)?.into();
            previous_end = start.wrapping_add(size);
            self.add(head.binary, Function { start, size, name });
            if self.entries.len() > MAX_FUNCTIONS {
                return Err(DecodeError::TooLarge);
            }
        }
        Ok(())
    }

    /// Adds one function. [`Self::sort`] must follow before the next [`Self::find`].
    pub fn add(&mut self, binary: BinaryId, function: Function) {
        self.entries.push(Entry { binary, function });
    }

    /// Prepares the table for [`Self::find`]. Earlier indices are no longer valid.
    pub fn sort(&mut self) {
        self.entries.sort_unstable();
        self.entries.dedup();
        self.max_ends.clear();
        for entries in self.entries.chunk_by(|a, b| a.binary == b.binary) {
            let mut max_end = 0;
            for Entry { function, .. } in entries {
                max_end = max_end.max(function.start.saturating_add(function.size));
                self.max_ends.push(max_end);
            }
        }
    }

    /// Returns all functions, in the order of their indices.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Function> {
        self.entries.iter().map(|entry| &entry.function)
    }

    /// Returns the function at an index that [`Self::find`] has returned.
    pub fn get(&self, index: FunctionIndex) -> &Function {
        &self.entries[index.0 as usize].function
    }

    /// Returns the function that covers `location`, or `None` if none does.
    ///
    /// It fails if functions of different names cover it, or one with an empty name does.
    pub fn find(&self, location: Location) -> Result<Option<FunctionIndex>, SymbolError> {
        let Location { binary, offset } = location;
        let after = self
            .entries
            .partition_point(|entry| (entry.binary, entry.function.start) <= (binary, offset));
        // If even an entry beyond those that are searched reaches this far, it may be a withdrawal.
        if let Some(index) = after.checked_sub(MAX_OVERLAPS + 1)
            && self.entries[index].binary == binary
            && self.max_ends[index] > offset
        {
            return Err(SymbolError::CHANGED);
        }
        let mut covering = (0..after)
            .rev()
            .take(MAX_OVERLAPS)
            .take_while(|&index| {
                self.entries[index].binary == binary && self.max_ends[index] > offset
            })
            .map(|index| FunctionIndex(index as u32))
            .filter(|&index| self.get(index).contains(offset));
        let Some(first) = covering.next() else { return Ok(None) };
        let name = &self.get(first).name;
        if !name.is_empty() && covering.all(|other| self.get(other).name == *name) {
            Ok(Some(first))
        } else {
            Err(SymbolError::CHANGED)
        }
    }
}
