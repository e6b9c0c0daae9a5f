//! A table of functions by address. It keeps only their ranges, and reads a name when it is hit.

use crate::binaries::HeapSize;
use crate::format::Function;
use crate::util::ReadAt;
use std::cmp::Reverse;

/// A longer name is cut to this length.
pub const MAX_NAME_BYTES: usize = 4096;
/// A table with more symbols is refused.
pub const MAX_SYMBOLS: usize = 2 << 20;
/// How many symbols a lookup goes back for a function that encloses others, or for aliases.
const MAX_NEIGHBOURS: usize = 32;

/// A function's range of addresses, and where its name is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub start: u64,
    pub size: u32,
    /// The offset of its name in the [`StringTable`].
    pub name_offset: u32,
}

impl Symbol {
    fn end(self) -> u64 {
        self.start.saturating_add(self.size.into())
    }

    fn has_same_range(self, other: Self) -> bool {
        self.start == other.start && self.size == other.size
    }
}

/// An ELF symbol's binding. Among aliases, the first of these wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    Global,
    Local,
    Weak,
}

/// A symbol with its binding, which is needed only to build a [`SymbolTable`].
#[derive(Clone, Copy, Debug)]
pub struct BoundSymbol {
    pub symbol: Symbol,
    pub binding: Binding,
}

/// A sequence of names, each of which ends in a NUL.
#[derive(Debug)]
pub enum StringTable {
    /// A range of the binary, which is passed to each lookup.
    InFile {
        offset: u64,
        size: u64,
    },
    InMemory(Vec<u8>),
}

impl StringTable {
    /// Returns the name at `name_offset`, unless it is empty or passes the end of the table.
    pub fn get(&self, name_offset: u32, file: &dyn ReadAt) -> Option<Box<[u8]>> {
        // Few names are long, so a short read comes first.
        self.read(name_offset.into(), 256, file)
            .or_else(|| self.read(name_offset.into(), MAX_NAME_BYTES, file))
    }

    fn read(&self, name_offset: u64, max_size: usize, file: &dyn ReadAt) -> Option<Box<[u8]>> {
        let mut bytes = vec![0; max_size];
        let size = match self {
            Self::InMemory(names) => names.read_at(&mut bytes, name_offset).ok()?,
            Self::InFile { offset, size } => {
                let available = size.checked_sub(name_offset)?.min(max_size as u64) as usize;
                file.read_at(&mut bytes[..available], offset.checked_add(name_offset)?).ok()?
            }
        };
        let length = match bytes[..size].iter().position(|&byte| byte == 0) {
            Some(length) => length,
            None if size == MAX_NAME_BYTES => size,
            None => return None,
        };
        (length > 0).then(|| bytes[..length].into())
    }
}

/// The functions of one source of symbols, such as `.symtab`.
#[derive(Debug)]
pub struct SymbolTable {
    /// Sorted by start, and then with the largest first.
    symbols: Vec<Symbol>,
    names: StringTable,
}

impl SymbolTable {
    /// Creates a table from symbols in any order. Of aliases, those with the best binding are kept.
    pub fn new(mut symbols: Vec<BoundSymbol>, names: StringTable) -> Self {
        symbols.sort_unstable_by_key(|bound| bound.symbol.start);
        for same_start in symbols.chunk_by_mut(|a, b| a.symbol.start == b.symbol.start) {
            same_start.sort_unstable_by_key(|bound| (Reverse(bound.symbol.size), bound.binding));
        }
        symbols.dedup_by(|alias, kept| {
            alias.symbol.has_same_range(kept.symbol) && alias.binding > kept.binding
        });
        let mut symbols: Vec<Symbol> = symbols.into_iter().map(|bound| bound.symbol).collect();
        symbols.shrink_to_fit();
        Self { symbols, names }
    }

    /// Returns the name of a symbol that has this table's strings.
    pub fn name_of(&self, symbol: Symbol, file: &dyn ReadAt) -> Option<Box<[u8]>> {
        self.names.get(symbol.name_offset, file)
    }

    /// Returns the start of the first function above `address`.
    pub fn next_start(&self, address: u64) -> Option<u64> {
        let after = self.symbols.partition_point(|symbol| symbol.start <= address);
        Some(self.symbols.get(after)?.start)
    }

    /// Returns the innermost function that covers `address`.
    ///
    /// Its range is cut so that it overlaps no other that this can return.
    pub fn function_at(&self, address: u64, file: &dyn ReadAt) -> Option<Function> {
        let after = self.symbols.partition_point(|symbol| symbol.start <= address);
        let mut earlier =
            self.symbols[..after].iter().copied().rev().take(MAX_NEIGHBOURS).peekable();
        let mut end_of_passed = 0;
        while let Some(passed) = earlier.next_if(|symbol| symbol.end() <= address) {
            end_of_passed = end_of_passed.max(passed.end());
        }
        let found = *earlier.peek()?;
        let aliases = earlier.take_while(|alias| alias.has_same_range(found));
        // As in perf: the fewest leading underscores, and then the longest name.
        let name = aliases.filter_map(|alias| self.names.get(alias.name_offset, file)).min_by_key(
            |name| {
                let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
                (underscores, Reverse(name.len()), name.clone())
            },
        )?;
        let start = found.start.max(end_of_passed);
        let end = self.symbols.get(after).map_or(u64::MAX, |next| next.start).min(found.end());
        Some(Function { start, size: end - start, name })
    }
}

impl HeapSize for SymbolTable {
    fn heap_size(&self) -> usize {
        let name_bytes = match &self.names {
            StringTable::InMemory(names) => names.len(),
            StringTable::InFile { .. } => 0,
        };
        size_of_val(&*self.symbols) + name_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::elf::describe;

    #[test]
    fn an_address_has_its_innermost_function_or_none() {
        let mut names = Vec::new();
        let mut symbol = |start, size, name: &str, binding| {
            let symbol = Symbol { start, size, name_offset: names.len() as u32 };
            names.extend(name.bytes().chain([0]));
            BoundSymbol { symbol, binding }
        };
        let symbols = vec![
            symbol(0x100, 0x100, "outer", Binding::Global),
            symbol(0x120, 0x10, "inner", Binding::Local),
            symbol(0x300, 0x10, "__libc_read", Binding::Global),
            symbol(0x300, 0x10, "read", Binding::Global),
            symbol(0x300, 0x10, "weak_but_longer", Binding::Weak),
        ];
        let table = SymbolTable::new(symbols, StringTable::InMemory(names));
        let found = [0xff, 0x11f, 0x120, 0x130, 0x200, 0x30f, 0x310]
            .map(|address| describe(table.function_at(address, &Vec::new())));
        assert_eq!(
            found,
            ["-", "100..120 outer", "120..130 inner", "130..200 outer", "-", "300..310 read", "-"]
        );
    }
}
