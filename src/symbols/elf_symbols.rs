//! The names that an ELF file has of its own: symbol tables, MiniDebugInfo, Go's table and the PLT.

use super::plt::GotRelocations;
use super::table::{Binding, BoundSymbol, MAX_SYMBOLS, StringTable, Symbol, SymbolTable};
use super::{go, plt};
use crate::binaries::elf::{ENDIAN, Section};
use crate::binaries::{Elf, HeapSize, SymbolResult};
use crate::format::Function;
use crate::format::records::{LoadSegment, SymbolError};
use crate::util::ReadAt;
use object::Endianness;
use object::elf::{self, SHT_DYNSYM, SHT_SYMTAB, SectionType};
use object::read::elf::Sym;
use std::io::Read;

const MAX_MINI_DEBUG_INFO_BYTES: u64 = 32 << 20;
/// xz's default dictionary is 8 MiB, and its largest preset has 64.
const MAX_XZ_MEMORY_KIB: u32 = 66 << 10;

/// All sources of names in one ELF file. The file and its headers are passed to each lookup.
#[derive(Debug, Default)]
pub struct ElfSymbols {
    /// The best first.
    tables: Vec<SymbolTable>,
    got_relocations: GotRelocations,
    error: Option<SymbolError>,
}

impl ElfSymbols {
    /// Reads the file's tables. One that is faulty is left out, and [`Self::error`] says why.
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Self {
        let mut symbols = Self {
            tables: Vec::new(),
            got_relocations: GotRelocations::load(elf, file),
            error: elf.section_error,
        };
        if let Some(section) = elf.section_of_kind(SHT_SYMTAB) {
            symbols.add(read_symbol_table(elf, file, section));
        }
        if symbols.tables.is_empty()
            && let Some(table) = go::read_table(elf, file)
        {
            symbols.add(table);
        }
        // `strip --keep-symbol` leaves a `.symtab` that has less than `.dynsym`.
        let size_of =
            |kind: SectionType| elf.section_of_kind(kind).map_or(0, |section| section.size);
        if symbols.error.is_some() || size_of(SHT_SYMTAB) <= size_of(SHT_DYNSYM) {
            if let Some(section) = elf.section_of_kind(SHT_DYNSYM) {
                symbols.add(read_symbol_table(elf, file, section));
            }
            if let Some(section) = elf.section(".gnu_debugdata") {
                symbols.add(read_mini_debug_info(file, section));
            }
        }
        symbols
    }

    fn add(&mut self, table: SymbolResult<SymbolTable>) {
        match table {
            Ok(table) => self.tables.push(table),
            Err(error) => self.error = Some(error),
        }
    }

    /// Returns what kept one of the tables from being read.
    pub fn error(&self) -> Option<SymbolError> {
        self.error
    }

    /// Returns the function at `address`. Both are in the file's own addresses, not in offsets.
    pub fn function_at(&self, elf: &Elf, file: &dyn ReadAt, address: u64) -> Option<Function> {
        let in_tables =
            |address: u64| self.tables.iter().find_map(|table| table.function_at(address, file));
        in_tables(address)
            .or_else(|| plt::stub_at(elf, file, &self.got_relocations, address, in_tables))
    }
}

impl HeapSize for ElfSymbols {
    fn heap_size(&self) -> usize {
        self.tables.iter().map(SymbolTable::heap_size).sum::<usize>()
            + self.got_relocations.heap_size()
    }
}

/// Returns the function at an offset in a file with these `loads`, with its range in offsets.
///
/// `find` looks up an address of the file.
pub fn function_at_offset(
    loads: &[LoadSegment],
    offset: u64,
    find: impl FnOnce(u64) -> Option<Function>,
) -> Option<Function> {
    let address = LoadSegment::address_of(loads, offset)?;
    let function = find(address)?;
    Some(Function { start: offset.wrapping_sub(address - function.start), ..function })
}

/// Reads `.symtab` or `.dynsym`, and leaves the names in the file.
fn read_symbol_table(elf: &Elf, file: &dyn ReadAt, section: &Section) -> SymbolResult<SymbolTable> {
    let strings = elf.linked_section(section).ok_or(SymbolError::MALFORMED)?;
    if strings.offset.saturating_add(strings.size) > file.size() {
        return Err(SymbolError::MALFORMED);
    }
    let names = StringTable::InFile { offset: strings.offset, size: strings.size };
    Ok(SymbolTable::new(read_functions(elf, file, section)?, names))
}

/// Reads `.gnu_debugdata`: a compressed ELF file with the symbols that `.dynsym` lacks, which
/// Fedora and related distributions add to their binaries.
fn read_mini_debug_info(file: &dyn ReadAt, section: &Section) -> SymbolResult<SymbolTable> {
    let compressed = section.read(file, MAX_MINI_DEBUG_INFO_BYTES)?;
    let decoder = lzma_rust2::XzReader::new_mem_limit(&*compressed, false, MAX_XZ_MEMORY_KIB);
    let mut inner = Vec::new();
    decoder
        .take(MAX_MINI_DEBUG_INFO_BYTES + 1)
        .read_to_end(&mut inner)
        .or(Err(SymbolError::MALFORMED))?;
    if inner.len() as u64 > MAX_MINI_DEBUG_INFO_BYTES {
        return Err(SymbolError::TOO_LARGE);
    }
    let elf = Elf::parse(&inner)?;
    let section = elf.section_of_kind(SHT_SYMTAB).ok_or(SymbolError::MALFORMED)?;
    let strings = elf.linked_section(section).ok_or(SymbolError::MALFORMED)?;
    let names = StringTable::InMemory(strings.read(&inner, MAX_MINI_DEBUG_INFO_BYTES)?);
    Ok(SymbolTable::new(read_functions(&elf, &inner, section)?, names))
}

/// Returns the functions in a symbol table.
fn read_functions(
    elf: &Elf,
    file: &dyn ReadAt,
    section: &Section,
) -> SymbolResult<Vec<BoundSymbol>> {
    let mut functions = Vec::new();
    let mut add = |function: Option<BoundSymbol>| {
        if functions.len() <= MAX_SYMBOLS {
            functions.extend(function);
        }
    };
    if elf.is_64_bit {
        section.for_each_entry(file, |symbol: &elf::Sym64<Endianness>| {
            add(to_function(elf, symbol))
        })?;
    } else {
        section.for_each_entry(file, |symbol: &elf::Sym32<Endianness>| {
            add(to_function(elf, symbol))
        })?;
    }
    if functions.len() > MAX_SYMBOLS { Err(SymbolError::TOO_LARGE) } else { Ok(functions) }
}

/// Converts a symbol if it is a function. One without a size is not, as nothing says where it ends.
fn to_function(elf: &Elf, symbol: &impl Sym<Endian = Endianness>) -> Option<BoundSymbol> {
    let section = elf.sections.get(usize::from(symbol.st_shndx(ENDIAN).0))?;
    let size = u32::try_from(symbol.st_size(ENDIAN).into()).ok()?;
    let has_function_type =
        matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE);
    if !has_function_type || size == 0 || !section.is_code {
        return None;
    }
    // On 32-bit Arm, the lowest bit only marks Thumb code.
    let start = symbol.st_value(ENDIAN).into() & !u64::from(elf.machine == elf::EM_ARM);
    let binding = match symbol.st_bind() {
        elf::STB_LOCAL => Binding::Local,
        elf::STB_WEAK => Binding::Weak,
        _ => Binding::Global,
    };
    Some(BoundSymbol {
        symbol: Symbol { start, size, name_offset: symbol.st_name(ENDIAN) },
        binding,
    })
}
