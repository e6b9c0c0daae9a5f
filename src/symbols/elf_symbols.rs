//! The names that an ELF file has of its own: symbol tables, MiniDebugInfo, Go's table and the PLT.

use super::frame_ranges::FrameRanges;
use super::plt::GotRelocations;
use super::sizeless::{SizelessSymbols, Surroundings};
use super::table::{Binding, BoundSymbol, MAX_SYMBOLS, StringTable, Symbol, SymbolTable};
use super::{ResolvedSymbols, go, plt};
use crate::binaries::elf::{ENDIAN, Section};
use crate::binaries::{Elf, HeapSize, SymbolResult};
use crate::format::Function;
use crate::format::records::{LoadSegment, SymbolError};
use crate::util::ReadAt;
use object::Endianness;
use object::elf::{self, SHT_DYNSYM, SHT_SYMTAB, SectionType};
use object::read::elf::Sym;
use std::io::Read;
use std::ops::Range;
use std::sync::OnceLock;

const MAX_MINI_DEBUG_INFO_BYTES: u64 = 32 << 20;
/// xz's default dictionary is 8 MiB, and its largest preset has 64.
const MAX_XZ_MEMORY_KIB: u32 = 66 << 10;

/// All sources of names in one ELF file. The file and its headers are passed to each lookup.
#[derive(Debug, Default)]
pub struct ElfSymbols {
    /// The best first.
    tables: Vec<SymbolTable>,
    /// The symbols without a size of each of `tables`.
    sizeless: Vec<SizelessSymbols>,
    got_relocations: GotRelocations,
    /// Read when an address is first in no symbol with a size.
    frames: OnceLock<FrameRanges>,
    error: Option<SymbolError>,
}

/// The symbols of one source, such as `.symtab`.
struct Source {
    table: SymbolTable,
    sizeless: SizelessSymbols,
}

impl ElfSymbols {
    /// Reads the file's tables. One that is faulty is left out, and [`Self::error`] says why.
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Self {
        let mut symbols = Self {
            got_relocations: GotRelocations::load(elf, file),
            error: elf.section_error,
            ..Self::default()
        };
        if let Some(section) = elf.section_of_kind(SHT_SYMTAB) {
            symbols.add(read_symbol_table(elf, file, section));
        }
        if symbols.tables.is_empty()
            && let Some(table) = go::read_table(elf, file)
        {
            symbols.add(table.map(|table| Source { table, sizeless: SizelessSymbols::default() }));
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

    fn add(&mut self, source: SymbolResult<Source>) {
        match source {
            Ok(Source { table, sizeless }) => {
                self.tables.push(table);
                self.sizeless.push(sizeless);
            }
            Err(error) => self.error = Some(error),
        }
    }

    /// Returns what kept one of the tables from being read.
    pub fn error(&self) -> Option<SymbolError> {
        self.error
    }

    /// Returns the function at `address`. Both are in the file's own addresses, not in offsets.
    pub fn function_at(&self, elf: &Elf, file: &dyn ReadAt, address: u64) -> Option<Function> {
        self.sized_function_at(elf, file, address)
            .or_else(|| self.sizeless_function_at(elf, file, address))
    }

    /// Returns the PLT stub or the symbol with a size that covers `address`.
    pub fn sized_function_at(
        &self,
        elf: &Elf,
        file: &dyn ReadAt,
        address: u64,
    ) -> Option<Function> {
        let in_tables =
            |address: u64| self.tables.iter().find_map(|table| table.function_at(address, file));
        let stub = || plt::stub_at(elf, file, &self.got_relocations, address, in_tables);
        // mold gives stubs symbols of its own, such as `read$plt`.
        if plt::stub_section_at(elf, address).is_some() {
            return stub().or_else(|| in_tables(address));
        }
        in_tables(address).or_else(stub)
    }

    /// Returns the symbol without a size whose code holds `address`.
    pub fn sizeless_function_at(
        &self,
        elf: &Elf,
        file: &dyn ReadAt,
        address: u64,
    ) -> Option<Function> {
        if plt::stub_section_at(elf, address).is_some() {
            return None;
        }
        let sources = self.sizeless.iter().zip(&self.tables);
        sources.filter(|(sizeless, _)| sizeless.may_cover(address)).find_map(|(sizeless, table)| {
            let frames = self.frames(elf, file);
            let around = Surroundings { elf, file, tables: &self.tables, frames };
            sizeless.function_at(address, table, around)
        })
    }

    /// Returns the offsets of the function at `offset` according to the unwind table.
    ///
    /// `loads` are those of the binary, which a debug file does not have.
    pub fn unwind_range_at(
        &self,
        elf: &Elf,
        file: &dyn ReadAt,
        loads: &[LoadSegment],
        offset: u64,
    ) -> Option<Range<u64>> {
        let address = LoadSegment::address_of(loads, offset)?;
        let range = self.frames(elf, file).range_at(address)?;
        Some(offset.checked_sub(address - range.start)?..offset.checked_add(range.end - address)?)
    }

    /// Returns the functions at the sorted `offsets`, for a file that has no separate debug file.
    pub fn resolve(&self, elf: &Elf, file: &dyn ReadAt, offsets: &[u64]) -> ResolvedSymbols {
        let find = |address: u64| self.function_at(elf, file, address);
        ResolvedSymbols::of_elf(elf, self.error)
            .with_functions(offsets, |offset| function_at_offset(&elf.loads, offset, find))
            .with_unnamed(offsets, |offset| self.unwind_range_at(elf, file, &elf.loads, offset))
    }

    fn frames(&self, elf: &Elf, file: &dyn ReadAt) -> &FrameRanges {
        if let Some(frames) = self.frames.get() {
            return frames;
        }
        // The read may hang, and another container's copy of the file must not wait for it.
        let frames = FrameRanges::load(elf, file);
        self.frames.get_or_init(|| frames)
    }
}

impl HeapSize for ElfSymbols {
    fn heap_size(&self) -> usize {
        self.tables.iter().map(SymbolTable::heap_size).sum::<usize>()
            + self.sizeless.iter().map(SizelessSymbols::heap_size).sum::<usize>()
            + self.got_relocations.heap_size()
            + self.frames.get().map_or(0, FrameRanges::heap_size)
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
fn read_symbol_table(elf: &Elf, file: &dyn ReadAt, section: &Section) -> SymbolResult<Source> {
    let strings = elf.linked_section(section).ok_or(SymbolError::MALFORMED)?;
    if strings.offset.saturating_add(strings.size) > file.size() {
        return Err(SymbolError::MALFORMED);
    }
    let names = StringTable::InFile { offset: strings.offset, size: strings.size };
    read_functions(elf, file, section, names)
}

/// Reads `.gnu_debugdata`: a compressed ELF file with the symbols that `.dynsym` lacks, which
/// Fedora and related distributions add to their binaries.
fn read_mini_debug_info(file: &dyn ReadAt, section: &Section) -> SymbolResult<Source> {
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
    read_functions(&elf, &inner, section, names)
}

/// Reads the functions in a symbol table, whose strings are `names`.
fn read_functions(
    elf: &Elf,
    file: &dyn ReadAt,
    section: &Section,
    names: StringTable,
) -> SymbolResult<Source> {
    let [mut sized, mut sizeless, mut labels] = [const { Vec::new() }; 3];
    let mut count = 0;
    let mut add = |function: Option<BoundSymbol>, has_type: bool| {
        let Some(function) = function else { return };
        count += 1;
        if count > MAX_SYMBOLS {
            return;
        }
        if function.symbol.size > 0 {
            sized.push(function);
        } else if has_type || function.binding != Binding::Local {
            sizeless.push(function);
        } else {
            labels.push(function);
        }
    };
    if elf.is_64_bit {
        section.for_each_entry(file, |symbol: &elf::Sym64<Endianness>| {
            add(to_function(elf, symbol), symbol.st_type() != elf::STT_NOTYPE)
        })?;
    } else {
        section.for_each_entry(file, |symbol: &elf::Sym32<Endianness>| {
            add(to_function(elf, symbol), symbol.st_type() != elf::STT_NOTYPE)
        })?;
    }
    if count > MAX_SYMBOLS {
        return Err(SymbolError::TOO_LARGE);
    }
    let has_locals = sized.iter().chain(&sizeless).any(|bound| bound.binding == Binding::Local);
    let is_complete = has_locals && section.kind == SHT_SYMTAB;
    Ok(Source {
        table: SymbolTable::new(sized, names),
        sizeless: SizelessSymbols::new(sizeless, labels, is_complete),
    })
}

/// Converts a symbol if it can be a function.
fn to_function(elf: &Elf, symbol: &impl Sym<Endian = Endianness>) -> Option<BoundSymbol> {
    let section_index = symbol.st_shndx(ENDIAN).0;
    let is_in_code = if elf.has_implied_sections {
        let address = symbol.st_value(ENDIAN).into();
        (1..elf::SHN_LORESERVE).contains(&section_index)
            && elf.sections.iter().any(|section| section.is_code && section.contains(address))
    } else {
        elf.sections.get(usize::from(section_index))?.is_code
    };
    let size = u32::try_from(symbol.st_size(ENDIAN).into()).ok()?;
    let has_function_type =
        matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE);
    if !has_function_type || !is_in_code {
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
