//! The file that holds a runtime, and where a process has its exported symbols.

use crate::binaries::Elf;
use crate::binaries::elf::ENDIAN;
use crate::util::{ReadAt, text};
use foldhash::HashMap;
use object::Endianness;
use object::elf::{SHT_DYNSYM, Sym64};
use object::read::elf::Sym;
use std::ops::Range;

const MAX_STRING_TABLE_BYTES: u64 = 32 << 20;
const MAX_WANTED_SYMBOLS: usize = 8192;

/// A runtime's file, as one process has mapped it.
pub struct RuntimeBinary<'a> {
    pub path: &'a [u8],
    file: &'a dyn ReadAt,
    elf: &'a Elf,
    /// What the process adds to the file's addresses.
    bias: u64,
}

/// The addresses of some symbols in a process, by their names.
pub type Exports = HashMap<String, u64>;

impl<'a> RuntimeBinary<'a> {
    /// Creates it from a mapping of its code, which has the file's `offset` at `addresses`.
    pub fn new(
        path: &'a [u8],
        file: &'a dyn ReadAt,
        elf: &'a Elf,
        addresses: Range<u64>,
        offset: u64,
    ) -> Option<Self> {
        let end_offset = offset.checked_add(addresses.end - addresses.start)?;
        let mut loads = elf.loads.iter().filter(|_| elf.is_64_bit);
        let load = loads
            .find(|it| it.offset < end_offset && offset < it.offset.saturating_add(it.size))?;
        let load_start = addresses.start.wrapping_sub(offset).wrapping_add(load.offset);
        Some(Self { path, file, elf, bias: load_start.wrapping_sub(load.address) })
    }

    /// Returns the addresses from the first byte of its code to the last.
    pub fn code(&self) -> Range<u64> {
        let loads = self.elf.loads.iter();
        let start = loads.clone().map(|load| load.address).min().unwrap_or(0);
        let end = loads.map(|load| load.address.saturating_add(load.size)).max().unwrap_or(0);
        start.wrapping_add(self.bias)..end.wrapping_add(self.bias)
    }

    /// Returns the symbols that it defines in `.dynsym` and that `is_wanted` accepts. Stripping
    /// leaves those.
    pub fn exports(&self, is_wanted: impl Fn(&str) -> bool) -> Option<Exports> {
        let table = self.elf.section_of_kind(SHT_DYNSYM)?;
        let names = self.elf.linked_section(table)?.read(self.file, MAX_STRING_TABLE_BYTES).ok()?;
        let mut exports = Exports::default();
        let visit = |symbol: &Sym64<Endianness>| {
            let name = names.get(symbol.st_name(ENDIAN) as usize..).unwrap_or_default();
            let name = text::until_nul(&name[..name.len().min(256)]);
            if !symbol.is_undefined(ENDIAN)
                && exports.len() < MAX_WANTED_SYMBOLS
                && let Ok(name) = str::from_utf8(name)
                && is_wanted(name)
            {
                exports.insert(name.into(), symbol.st_value(ENDIAN).wrapping_add(self.bias));
            }
        };
        table.for_each_entry(self.file, visit).ok()?;
        Some(exports)
    }
}
