//! Functions by address. Only ranges are kept in memory; a name is read when its function is hit.

use crate::format::ReadAt;
use crate::format::entries::Function;
use std::cmp::Reverse;

pub const LONGEST_NAME: usize = 4096;
pub const MOST_SYMBOLS: usize = 2 << 20;
/// How far back a lookup goes for a function that encloses others, or for aliases.
const MOST_NEIGHBOURS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub start: u64,
    pub size: u32,
    /// Its place in the table's [`Names`].
    pub name: u32,
}

impl Symbol {
    fn end(self) -> u64 {
        self.start.saturating_add(self.size.into())
    }
}

/// Among aliases, the first of these wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    Global,
    Local,
    Weak,
}

/// Names that each end in a zero byte.
#[derive(Debug)]
pub enum Names {
    InFile { offset: u64, size: u64 },
    InMemory(Vec<u8>),
}

impl Names {
    pub fn get(&self, at: u32, file: &dyn ReadAt) -> Option<Box<[u8]>> {
        // Few names are long, so a short read comes first.
        [256, LONGEST_NAME].into_iter().find_map(|limit| {
            let mut bytes = vec![0; limit];
            let size = match self {
                Self::InMemory(names) => names.read_at(&mut bytes, at.into()).ok()?,
                Self::InFile { offset, size } => {
                    let room = size.checked_sub(at.into())?.min(limit as u64) as usize;
                    file.read_at(&mut bytes[..room], offset.checked_add(at.into())?).ok()?
                }
            };
            let end = bytes[..size]
                .iter()
                .position(|&byte| byte == 0)
                .or((size == LONGEST_NAME).then_some(size))?;
            (end > 0).then(|| bytes[..end].into())
        })
    }
}

#[derive(Debug)]
pub struct Table {
    /// By start, and then the largest first.
    symbols: Vec<Symbol>,
    names: Names,
}

impl Table {
    pub fn new(mut found: Vec<(Symbol, Binding)>, names: Names) -> Self {
        found.sort_unstable_by_key(|(symbol, _)| symbol.start);
        for aliases in
            found.chunk_by_mut(|a, b| a.0.start == b.0.start).filter(|aliases| aliases.len() > 1)
        {
            aliases.sort_unstable_by_key(|(symbol, binding)| (Reverse(symbol.size), *binding));
        }
        found.dedup_by(|(alias, worse), (symbol, best)| {
            (alias.start, alias.size) == (symbol.start, symbol.size) && worse > best
        });
        let mut symbols: Vec<Symbol> = found.into_iter().map(|(symbol, _)| symbol).collect();
        symbols.shrink_to_fit();
        Self { symbols, names }
    }

    pub fn memory(&self) -> usize {
        size_of_val(&*self.symbols)
            + if let Names::InMemory(names) = &self.names { names.len() } else { 0 }
    }

    /// The innermost function that covers `address`, cut so that it overlaps no other that this can give.
    pub fn function_at(&self, address: u64, file: &dyn ReadAt) -> Option<Function> {
        let after = self.symbols.partition_point(|symbol| symbol.start <= address);
        let mut earlier = self.symbols[..after].iter().rev().take(MOST_NEIGHBOURS).peekable();
        let mut start = 0;
        while let Some(passed) = earlier.next_if(|symbol| symbol.end() <= address) {
            start = start.max(passed.end());
        }
        let found = **earlier.peek()?;
        let aliases =
            earlier.take_while(|alias| (alias.start, alias.size) == (found.start, found.size));
        // perf chooses in the same way.
        let name =
            aliases.filter_map(|alias| self.names.get(alias.name, file)).min_by_key(|name| {
                (
                    name.iter().take_while(|&&byte| byte == b'_').count(),
                    Reverse(name.len()),
                    name.clone(),
                )
            })?;
        let start = start.max(found.start);
        let end = self.symbols.get(after).map_or(u64::MAX, |next| next.start).min(found.end());
        Some(Function { start, size: end - start, name })
    }
}
