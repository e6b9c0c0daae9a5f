//! Symbols of size 0, which assembly without a `.size` directive has.
//!
//! perf lets such a symbol reach to the next one. In a stripped file that would give its name to
//! every function in between. Here it ends with its FDE if it has one, and else with its
//! [`Extent`](super::extent::Extent).

use super::extent::extent_of;
use super::frame_ranges::FrameRanges;
use super::table::{BoundSymbol, SymbolTable};
use crate::binaries::{Elf, HeapSize, read_exact};
use crate::format::Function;
use crate::util::{ReadAt, lock};
use foldhash::HashMap;
use object::elf::SHT_NOBITS;
use std::cmp::Reverse;
use std::sync::Mutex;

/// A symbol covers at most this much code, which bounds the time to decode it.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;
/// The most functions of one table whose code is decoded.
const MAX_DECODED_FUNCTIONS: usize = 4096;
const MAX_ALIASES: usize = 32;
/// How the names of symbols start that mark a place, and are no functions: Arm's mapping symbols,
/// assemblers' and annobin's labels, and the linker's bounds of sections.
const MARKER_PREFIXES: [&[u8]; 7] =
    [b"$", b".", b"__start_", b"__stop_", b"etext", b"_etext", b"__etext"];

/// What a lookup needs to know about the rest of the file.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub elf: &'a Elf,
    pub file: &'a dyn ReadAt,
    /// All its tables of symbols with sizes.
    pub tables: &'a [SymbolTable],
    pub frames: &'a FrameRanges,
}

/// The symbols without a size in the code of one symbol table.
#[derive(Debug, Default)]
pub struct SizelessSymbols {
    /// Those that are global or have the type of a function. Sorted.
    functions: Vec<BoundSymbol>,
    /// The others, which name only what none of `functions` reaches. Sorted.
    labels: Vec<BoundSymbol>,
    /// Whether the table has local functions too, so that code is unlikely to lack a symbol.
    is_complete: bool,
    /// The ends that have been worked out, by start.
    ends: Mutex<HashMap<u64, u64>>,
}

/// Returns the symbols with the highest start that is not above `address`.
fn last_aliases(symbols: &[BoundSymbol], address: u64) -> impl Iterator<Item = &BoundSymbol> {
    let earlier = &symbols[..symbols.partition_point(|bound| bound.symbol.start <= address)];
    let start = earlier.last().map(|bound| bound.symbol.start);
    earlier.iter().rev().take(MAX_ALIASES).filter(move |bound| Some(bound.symbol.start) == start)
}

fn next_start(symbols: &[BoundSymbol], address: u64) -> Option<u64> {
    let after = symbols.partition_point(|bound| bound.symbol.start <= address);
    Some(symbols.get(after)?.symbol.start)
}

impl SizelessSymbols {
    /// Creates it from symbols in any order.
    pub fn new(
        mut functions: Vec<BoundSymbol>,
        mut labels: Vec<BoundSymbol>,
        is_complete: bool,
    ) -> Self {
        functions.sort_unstable_by_key(|bound| bound.symbol.start);
        labels.sort_unstable_by_key(|bound| bound.symbol.start);
        Self { functions, labels, is_complete, ends: Mutex::default() }
    }

    /// Returns whether any symbol is close enough to cover `address`.
    pub fn may_cover(&self, address: u64) -> bool {
        last_aliases(&self.functions, address)
            .chain(last_aliases(&self.labels, address))
            .any(|bound| address - bound.symbol.start < MAX_FUNCTION_BYTES)
    }

    /// Returns the function at `address`. `table` has the names.
    pub fn function_at(
        &self,
        address: u64,
        table: &SymbolTable,
        around: Surroundings<'_>,
    ) -> Option<Function> {
        let next_function = next_start(&self.functions, address).unwrap_or(u64::MAX);
        let function = self.last_of(&self.functions, address, next_function, table, around);
        let end_of_function = match function {
            Some(function) if function.contains(address) => return Some(function),
            Some(function) => function.start + function.size,
            None => last_aliases(&self.functions, address).next().map_or(0, |f| f.symbol.start),
        };
        let limit = next_start(&self.labels, address).unwrap_or(u64::MAX).min(next_function);
        self.last_of(&self.labels, address, limit, table, around)
            .filter(|label| label.start >= end_of_function && label.contains(address))
    }

    /// Returns the last of `symbols` up to `address`, as a function that ends by `limit`.
    fn last_of(
        &self,
        symbols: &[BoundSymbol],
        address: u64,
        limit: u64,
        table: &SymbolTable,
        around: Surroundings<'_>,
    ) -> Option<Function> {
        let start = last_aliases(symbols, address).next()?.symbol.start;
        let (_, name) = last_aliases(symbols, address)
            .filter_map(|bound| Some((bound.binding, table.name_of(bound.symbol, around.file)?)))
            .filter(|(_, name)| !MARKER_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
            .min_by_key(|(binding, name)| {
                let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
                (*binding, underscores, Reverse(name.len()), name.clone())
            })?;
        let ends = lock(&self.ends);
        let known_end = ends.get(&start).copied();
        if known_end.is_none() && ends.len() >= MAX_DECODED_FUNCTIONS {
            return None;
        }
        drop(ends);
        let end = known_end.or_else(|| self.find_end(start, limit, around)).unwrap_or(start);
        lock(&self.ends).insert(start, end);
        Some(Function { start, size: end.min(limit) - start, name })
    }

    /// Returns where the code of a symbol at `start` ends, which is by `limit` at the latest.
    fn find_end(&self, start: u64, limit: u64, around: Surroundings<'_>) -> Option<u64> {
        let Surroundings { elf, file, tables, frames } = around;
        if tables.iter().any(|table| table.function_at(start, file).is_some()) {
            return None;
        }
        let section = elf.sections.iter().find(|found| found.is_code && found.contains(start))?;
        let limit = tables
            .iter()
            .filter_map(|table| table.next_start(start))
            .chain(frames.next_start(start))
            .fold(limit, u64::min)
            .min(section.address.saturating_add(section.size))
            .min(start.saturating_add(MAX_FUNCTION_BYTES));
        if let Some(frame) = frames.range_at(start).filter(|frame| frame.start == start) {
            return Some(frame.end.min(limit));
        }
        let next_symbol = next_start(&self.labels, start).map_or(limit, |label| label.min(limit));
        // A debug file has no code to go by.
        if section.kind == SHT_NOBITS {
            return self.is_complete.then_some(next_symbol);
        }
        let offset = section.offset.checked_add(start - section.address)?;
        let code = read_exact(file, offset, limit - start, MAX_FUNCTION_BYTES).ok()?;
        let extent = extent_of(elf.machine, &code);
        let end = start + extent.size;
        // No branch shows the cases of a jump table.
        Some(if extent.may_continue && self.is_complete { end.max(next_symbol) } else { end })
    }
}

impl HeapSize for SizelessSymbols {
    fn heap_size(&self) -> usize {
        size_of_val(&*self.functions) + size_of_val(&*self.labels)
    }
}
