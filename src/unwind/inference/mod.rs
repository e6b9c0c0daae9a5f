//! Unwind rules for x86-64 code that has no table, such as musl's and the PLTs of lld and mold.
//!
//! The code is decoded into [`Instruction`](decode::Instruction)s. How each moves the stack pointer
//! and where it leads gives equations between the depths of the stack, which `depths` solves.
//! `frames` adds where the frame pointer is. An instruction gets a rule only if all paths through
//! it agree with each other and with the start or the return of its function.
//!
//! It needs no symbols, and keeps none of the code.

mod decode;
mod depths;
mod frames;
#[cfg(test)]
mod tests;

use super::UnwindTable;
use super::rule::{InferredFrame, InferredRule};
use crate::binaries::{Elf, HeapSize, read_exact};
use crate::util::ReadAt;
use decode::{Code, Flow};
use std::ops::Range;

/// The most code of one binary that is analysed. It takes about 12 bytes of memory for each.
const MAX_CODE_BYTES: u64 = 4 << 20;
/// A binary with more ranges than this has padding between all its functions.
const MAX_RANGES: usize = 2000;
const MAX_PADDING_BYTES: u64 = 63;

/// The instructions from `start` up to the next row.
#[derive(Debug)]
struct Row {
    /// The distance from [`InferredRules::base`].
    start: u32,
    frame: Option<InferredFrame>,
}

/// The rules for the code of one binary that its tables leave out.
#[derive(Debug, Default)]
pub struct InferredRules {
    base: u64,
    rows: Vec<Row>,
    /// The distance of the last byte of each call, sorted.
    call_ends: Vec<u32>,
}

impl HeapSize for InferredRules {
    fn heap_size(&self) -> usize {
        size_of_val(&*self.rows) + size_of_val(&*self.call_ends)
    }
}

/// Returns the addresses of a file's code: its sections if it has any, and else its segments.
fn code_ranges(elf: &Elf) -> Vec<Range<u64>> {
    let range = |address: u64, size: u64| address..address.saturating_add(size);
    let sections = elf.sections.iter().filter(|section| section.is_code);
    let mut ranges: Vec<_> = sections.map(|section| range(section.address, section.size)).collect();
    if ranges.is_empty() {
        ranges.extend(elf.loads.iter().map(|load| range(load.address, load.size)));
    }
    ranges
}

fn read_code(elf: &Elf, file: &dyn ReadAt, range: &Range<u64>, max_bytes: u64) -> Option<Vec<u8>> {
    let load = elf.loads.iter().find(|load| range.start.wrapping_sub(load.address) < load.size)?;
    let offset = load.offset.checked_add(range.start.wrapping_sub(load.address))?;
    read_exact(file, offset, range.end - range.start, max_bytes).ok()
}

/// Returns how far the return address is above the stack pointer at `address` in `function`.
pub fn depth_at(elf: &Elf, file: &dyn ReadAt, function: &Range<u64>, address: u64) -> Option<u32> {
    const MAX_FUNCTION_BYTES: u64 = 256 << 10;
    if elf.machine != object::elf::EM_X86_64 || !elf.is_64_bit {
        return None;
    }
    let mut code = Code::new(function.start);
    code.add(function.start, &read_code(elf, file, function, MAX_FUNCTION_BYTES)?);
    let distance = u32::try_from(address - function.start).ok()?;
    let index = code.instructions.partition_point(|it| it.start <= distance).checked_sub(1)?;
    depths::depth_from_start(&code, index)?.try_into().ok()
}

impl InferredRules {
    /// Analyses the code for which `table` has no rules.
    pub fn load(elf: &Elf, file: &dyn ReadAt, table: &UnwindTable) -> Self {
        if elf.machine != object::elf::EM_X86_64 || !elf.is_64_bit {
            return Self::default();
        }
        let mut ranges = table.uncovered_ranges(code_ranges(elf));
        if ranges.len() > MAX_RANGES {
            ranges.retain(|range| range.end - range.start > MAX_PADDING_BYTES);
            ranges.truncate(10 * MAX_RANGES);
        }
        let mut code = Code::new(ranges.first().map_or(0, |range| range.start));
        let mut bytes_left = MAX_CODE_BYTES;
        for range in &ranges {
            if let Some(bytes) = read_code(elf, file, range, bytes_left) {
                bytes_left -= bytes.len() as u64;
                code.add(range.start, &bytes);
            }
        }
        Self::of(&code, elf.entry)
    }

    /// Analyses `code`, of a program that starts at the address `entry`.
    fn of(code: &Code, entry: u64) -> Self {
        let mut rules = Self { base: code.base, ..Self::default() };
        for (instruction, frame) in code.instructions.iter().zip(frames::find(code, entry)) {
            let mut start = instruction.start;
            // A handler's return address is looked up one byte early.
            if instruction.starts_sigreturn {
                start = start.saturating_sub(1);
            }
            rules.push(Row { start, frame });
            rules.push(Row { start: instruction.end(), frame: None });
            if matches!(instruction.flow, Flow::Call(_)) {
                rules.call_ends.push(instruction.end() - 1);
            }
        }
        rules.rows.shrink_to_fit();
        rules
    }

    /// Appends a row in place of any that do not start before it, unless it says nothing new.
    fn push(&mut self, row: Row) {
        while self.rows.pop_if(|last| last.start >= row.start).is_some() {}
        if self.rows.last().is_none_or(|last| last.frame != row.frame) {
            self.rows.push(row);
        }
    }

    /// Returns the rule for the instruction at an address of the file.
    pub fn rule_at(&self, address: u64) -> Option<InferredRule> {
        let distance = u32::try_from(address.checked_sub(self.base)?).ok()?;
        let row = self.rows[..self.rows.partition_point(|row| row.start <= distance)].last()?;
        Some(InferredRule {
            frame: row.frame?,
            ends_call: self.call_ends.binary_search(&distance).is_ok(),
        })
    }
}
