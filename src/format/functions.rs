//! The columns of [`Function`]s, and the [`FunctionTable`] that finds the one at a location.

use super::records::{FunctionBlock, SymbolError};
use super::wire::{PayloadWriter, WireReader, put_varint, unzigzag, zigzag};
use super::{BinaryId, DecodeError, Location};
use indexmap::IndexMap;
use std::cell::OnceCell;
use std::ops::Range;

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

/// The two columns of one record, and how many functions they have.
#[derive(Debug)]
struct StoredBlock {
    count: u32,
    /// Ranges of [`FunctionTable::columns`].
    ranges: Range<usize>,
    names: Range<usize>,
}

/// A binary's functions, in order and each once.
#[derive(Debug)]
struct SortedFunctions {
    functions: Vec<Function>,
    /// For each function, the highest end of it and the earlier ones.
    max_ends: Vec<u64>,
}

/// The functions of one binary. They are decoded when the first is needed, since a query about one
/// container needs those of few binaries.
#[derive(Debug, Default)]
struct BinaryFunctions {
    stored: Vec<StoredBlock>,
    added: Vec<Function>,
    /// The [`FunctionIndex`] of its first function.
    first_index: u32,
    sorted: OnceCell<SortedFunctions>,
}

/// The functions of all of a segment's binaries.
#[derive(Debug, Default)]
pub struct FunctionTable {
    binaries: IndexMap<BinaryId, BinaryFunctions, foldhash::fast::RandomState>,
    columns: Vec<u8>,
    count: usize,
}

impl FunctionTable {
    /// Adds the functions in the body of a record. [`Self::assign_indices`] must follow.
    pub fn read(&mut self, mut body: WireReader<'_>) -> Result<(), DecodeError> {
        let FunctionBlock { binary, count } = body.fields()?;
        let [ranges, names] = body.columns()?;
        let number_count = ranges.rest().iter().filter(|&&byte| byte < 0x80).count();
        let name_count = memchr::memchr_iter(0, names.rest()).count();
        if count as usize > name_count.min(number_count / 2) {
            return Err(DecodeError::Malformed);
        }
        if self.count + (count as usize).max(1) > MAX_FUNCTIONS {
            return Err(DecodeError::TooLarge);
        }
        self.count += (count as usize).max(1);
        let [ranges, names] = [ranges, names].map(|column| {
            let start = self.columns.len();
            self.columns.extend_from_slice(column.rest());
            start..self.columns.len()
        });
        self.binary_mut(binary).stored.push(StoredBlock { count, ranges, names });
        Ok(())
    }

    /// Adds one function. [`Self::assign_indices`] must follow.
    pub fn add(&mut self, binary: BinaryId, function: Function) {
        self.count += 1;
        self.binary_mut(binary).added.push(function);
    }

    fn binary_mut(&mut self, binary: BinaryId) -> &mut BinaryFunctions {
        let functions = self.binaries.entry(binary).or_default();
        functions.sorted.take();
        functions
    }

    /// Prepares the table for [`Self::find`]. Earlier indices are no longer valid.
    pub fn assign_indices(&mut self) {
        let mut next_index = 0;
        for binary in self.binaries.values_mut() {
            binary.first_index = next_index;
            next_index += binary.stored.iter().map(|block| block.count).sum::<u32>();
            next_index += binary.added.len() as u32;
        }
    }

    /// Returns a number that every [`FunctionIndex`] is below.
    pub fn index_limit(&self) -> usize {
        self.count
    }

    fn sorted<'a>(&self, binary: &'a BinaryFunctions) -> &'a SortedFunctions {
        binary.sorted.get_or_init(|| {
            let mut functions = binary.added.clone();
            for block in &binary.stored {
                let mut ranges = WireReader::new(&self.columns[block.ranges.clone()]);
                let names = self.columns[block.names.clone()].split(|&byte| byte == 0);
                let mut previous_end = 0_u64;
                for name in names.take(block.count as usize) {
                    let (Ok(distance), Ok(size)) = (ranges.varint(), ranges.varint()) else {
                        break;
                    };
                    let start = previous_end.wrapping_add(unzigzag(distance));
                    previous_end = start.wrapping_add(size);
                    functions.push(Function { start, size, name: name.into() });
                }
            }
            functions.sort_unstable();
            functions.dedup();
            let mut max_end = 0;
            let raise_end = |function: &Function| {
                max_end = max_end.max(function.start.saturating_add(function.size));
                max_end
            };
            SortedFunctions { max_ends: functions.iter().map(raise_end).collect(), functions }
        })
    }

    /// Returns the function at an index that [`Self::find`] has returned.
    pub fn get(&self, index: FunctionIndex) -> &Function {
        let position = self.binaries.partition_point(|_, binary| binary.first_index <= index.0) - 1;
        let binary = &self.binaries[position];
        &self.sorted(binary).functions[(index.0 - binary.first_index) as usize]
    }

    /// Returns the function that covers `location`, or `None` if none does.
    ///
    /// It fails if functions of different names cover it, or one with an empty name does.
    pub fn find(&self, location: Location) -> Result<Option<FunctionIndex>, SymbolError> {
        let Some(binary) = self.binaries.get(&location.binary) else { return Ok(None) };
        let SortedFunctions { functions, max_ends } = self.sorted(binary);
        let offset = location.offset;
        let after = functions.partition_point(|function| function.start <= offset);

        // If even a function beyond those that are searched reaches this far, it may be a withdrawal.
        if after.checked_sub(MAX_OVERLAPS + 1).is_some_and(|index| max_ends[index] > offset) {
            return Err(SymbolError::CHANGED);
        }

        let mut covering = (0..after)
            .rev()
            .take(MAX_OVERLAPS)
            .take_while(|&index| max_ends[index] > offset)
            .filter(|&index| functions[index].contains(offset));
        let Some(first) = covering.next() else { return Ok(None) };
        let name = &functions[first].name;
        if !name.is_empty() && covering.all(|other| functions[other].name == *name) {
            Ok(Some(FunctionIndex(binary.first_index + first as u32)))
        } else {
            Err(SymbolError::CHANGED)
        }
    }
}
