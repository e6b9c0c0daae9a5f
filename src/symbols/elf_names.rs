//! The names that an ELF file has of its own: symbol tables, MiniDebugInfo, Go's table and PLT stubs.

use super::cache::Weighed;
use super::elf::Elf;
use super::table::{Names, Table};
use super::{Named, go, plt};
use crate::format::ReadAt;
use crate::format::entries::{Function, Load, Unnamed};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB, SectionType};
use std::io::Read;

const LARGEST_MINI_DEBUG_INFO: u64 = 32 << 20;
/// xz's default dictionary is 8 MiB, and its largest preset has 64.
const LARGEST_DICTIONARY_KIB: u32 = 66 << 10;

#[derive(Debug, Default)]
pub struct ElfNames {
    /// The best first.
    tables: Vec<Table>,
    slots: plt::Slots,
    /// What kept a table from being read.
    pub fault: Option<Unnamed>,
}

fn symbol_table(
    elf: &Elf,
    file: &dyn ReadAt,
    kind: SectionType,
    copies_names: bool,
) -> Option<Named<Table>> {
    let table = elf.section_of_kind(kind)?;
    Some(elf.sections.get(table.link as usize).ok_or(Unnamed::MALFORMED).and_then(|strings| {
        let names = if copies_names {
            Names::InMemory(strings.read(file, LARGEST_MINI_DEBUG_INFO)?)
        } else if strings.offset.saturating_add(strings.size) <= file.size() {
            Names::InFile { offset: strings.offset, size: strings.size }
        } else {
            return Err(Unnamed::MALFORMED);
        };
        Ok(Table::new(elf.functions(file, table)?, names))
    }))
}

/// Fedora and its kin keep the symbols that `.dynsym` lacks as a compressed ELF file inside the binary.
fn mini_debug_info(elf: &Elf, file: &dyn ReadAt) -> Option<Named<Table>> {
    Some(elf.section(".gnu_debugdata")?.read(file, LARGEST_MINI_DEBUG_INFO).and_then(|packed| {
        let mut inner = Vec::new();
        let unpacker = lzma_rust2::XzReader::new_mem_limit(&*packed, false, LARGEST_DICTIONARY_KIB);
        unpacker
            .take(LARGEST_MINI_DEBUG_INFO + 1)
            .read_to_end(&mut inner)
            .map_err(|_| Unnamed::MALFORMED)?;
        if inner.len() as u64 > LARGEST_MINI_DEBUG_INFO {
            return Err(Unnamed::TOO_LARGE);
        }
        symbol_table(&Elf::parse(&inner)?, &inner, SHT_SYMTAB, true)
            .unwrap_or(Err(Unnamed::MALFORMED))
    }))
}

impl ElfNames {
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Self {
        let mut names =
            Self { tables: Vec::new(), slots: plt::Slots::load(elf, file), fault: elf.fault };
        names.add(symbol_table(elf, file, SHT_SYMTAB, false));
        if names.tables.is_empty() {
            names.add(go::table(elf, file));
        }
        // `strip --keep-symbol` leaves a `.symtab` that has less than `.dynsym`.
        let size = |kind: SectionType| elf.section_of_kind(kind).map_or(0, |table| table.size);
        if names.fault.is_some() || size(SHT_SYMTAB) <= size(SHT_DYNSYM) {
            names.add(symbol_table(elf, file, SHT_DYNSYM, false));
            names.add(mini_debug_info(elf, file));
        }
        names
    }

    fn add(&mut self, table: Option<Named<Table>>) {
        match table {
            Some(Ok(table)) => self.tables.push(table),
            Some(Err(fault)) => self.fault = Some(fault),
            None => {}
        }
    }

    /// `address` and the function's start are addresses of the file's own.
    pub fn function_at(&self, elf: &Elf, file: &dyn ReadAt, address: u64) -> Option<Function> {
        let in_tables =
            |address: u64| self.tables.iter().find_map(|table| table.function_at(address, file));
        in_tables(address).or_else(|| plt::stub_at(elf, file, &self.slots, address, in_tables))
    }
}

impl Weighed for ElfNames {
    fn memory(&self) -> usize {
        self.tables.iter().map(Table::memory).sum::<usize>() + self.slots.memory()
    }
}

/// The function at an offset in a file with these `loads`, from `find`, which works in the file's addresses.
pub fn function_at_offset(
    loads: &[Load],
    offset: u64,
    find: impl FnOnce(u64) -> Option<Function>,
) -> Option<Function> {
    let address = Load::address_of(loads, offset)?;
    find(address).map(|function| Function {
        start: offset.wrapping_sub(address - function.start),
        ..function
    })
}
