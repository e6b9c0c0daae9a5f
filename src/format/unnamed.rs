//! The ranges of functions that have no names, by which a report joins their addresses.

use super::records::UnnamedBlock;
use super::wire::{PayloadWriter, WireReader, put_varint, unzigzag, zigzag};
use super::{BinaryId, DecodeError, Location};
use crate::model::Pid;
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::ops::Range;

const MAX_RANGES: usize = 1 << 19;

/// Appends one record with ranges of `binary`. `process` is the one whose JIT code it is.
pub fn write(
    binary: BinaryId,
    process: Option<Pid>,
    ranges: &[Range<u64>],
    payload: &mut PayloadWriter,
) {
    let mut column = Vec::new();
    let mut previous_end = 0_u64;
    for range in ranges {
        put_varint(&mut column, zigzag(range.start.wrapping_sub(previous_end)));
        put_varint(&mut column, range.end.wrapping_sub(range.start));
        previous_end = range.end;
    }
    payload.block(&UnnamedBlock { binary, process, count: ranges.len() as u32 }, &[column]);
}

/// The code without a name that a location belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnnamedCode {
    Function { start: u64, size: u64 },
    JitOf(Pid),
}

/// The unnamed code of all of a segment's binaries.
#[derive(Debug, Default)]
pub struct UnnamedTable {
    /// The size of each function, by its binary and its start.
    sizes: BTreeMap<(BinaryId, u64), u64>,
    processes: HashMap<BinaryId, Pid>,
}

impl UnnamedTable {
    /// Adds what the body of a record says.
    pub fn read(&mut self, mut body: WireReader<'_>) -> Result<(), DecodeError> {
        let head: UnnamedBlock = body.fields()?;
        let [mut column] = body.columns()?;
        if self.sizes.len() + self.processes.len() + head.count as usize > MAX_RANGES {
            return Err(DecodeError::TooLarge);
        }
        self.processes.extend(head.process.map(|pid| (head.binary, pid)));
        let mut previous_end = 0_u64;
        for _ in 0..head.count {
            let start = previous_end.wrapping_add(unzigzag(column.varint()?));
            previous_end = start.wrapping_add(column.varint()?);
            self.add(head.binary, start..previous_end);
        }
        Ok(())
    }

    /// Adds the range of one function.
    pub fn add(&mut self, binary: BinaryId, range: Range<u64>) {
        self.sizes.insert((binary, range.start), range.end.wrapping_sub(range.start));
    }

    /// Returns the process whose JIT code a binary is.
    pub fn process(&self, binary: BinaryId) -> Option<Pid> {
        self.processes.get(&binary).copied()
    }

    /// Returns the code that `location` belongs to, if that is known.
    pub fn find(&self, location: Location) -> Option<UnnamedCode> {
        let Location { binary, offset } = location;
        if let Some(&pid) = self.processes.get(&binary) {
            return Some(UnnamedCode::JitOf(pid));
        }
        let (&(_, start), &size) = self.sizes.range((binary, 0)..=(binary, offset)).next_back()?;
        (offset - start < size).then_some(UnnamedCode::Function { start, size })
    }
}
