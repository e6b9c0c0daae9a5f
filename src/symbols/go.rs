//! Go's own table of functions, `pclntab`. Stripping leaves it, because the runtime needs it.
//!
//! The table has a header, a list of (start, offset of the details) pairs with one more start at
//! its end, and each function's details, whose second field is the offset of its name.

use super::table::{Binding, BoundSymbol, MAX_SYMBOLS, StringTable, Symbol, SymbolTable};
use crate::binaries::elf::{ENDIAN, Section};
use crate::binaries::{Elf, SymbolResult, read_exact};
use crate::format::records::SymbolError;
use crate::util::{ReadAt, uint_from_le};
use object::Endianness;
use object::elf::{Rela64, SHT_RELA};

const BUFFER_BYTES: u64 = 64 << 10;
/// Entries come in the order of the file, so only a forged table needs this many reads.
const MAX_BUFFER_REFILLS: u32 = 4096;
const MAX_SEARCH_BYTES: u64 = 128 << 20;
/// The size of the part of the header that is the same in all versions.
const MAGIC_BYTES: u64 = 8;
/// The index of the word `textStart` in the header, after the magic number.
const HEADER_TEXT_WORD: u64 = 2;
/// The indices of the words `funcnameOffset` and `pctabOffset` in the header, since Go 1.18.
const HEADER_NAMES_WORD: u64 = 3;
const HEADER_VALUES_WORD: u64 = 6;
/// The offset of `pcsp` in a function's details, since Go 1.18.
const FRAME_SIZES_OFFSET: u64 = 16;
const MAX_PART_BYTES: u64 = 64 << 20;
/// The index of the word `text` in `runtime.moduledata`.
const MODULE_TEXT_WORD: u64 = 22;

/// The layouts of the table, by the first release of Go that writes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Version {
    Go1_2,
    Go1_16,
    Go1_18,
    Go1_20,
}

impl Version {
    /// Returns the version of the table that starts with `bytes`, if one does.
    fn of(bytes: &[u8]) -> Option<Self> {
        // A magic number, padding, the size of an instruction, and the size of a pointer.
        let [first, 0xff, 0xff, 0xff, 0, 0, 1 | 2 | 4, 4 | 8] = *bytes.first_chunk()? else {
            return None;
        };
        match first {
            0xfb => Some(Self::Go1_2),
            0xfa => Some(Self::Go1_16),
            0xf0 => Some(Self::Go1_18),
            0xf1 => Some(Self::Go1_20),
            _ => None,
        }
    }
}

/// A reader of numbers at offsets that mostly rise, through a buffer.
struct BufferedReader<'a> {
    file: &'a dyn ReadAt,
    /// The offset in the file that the reader's own offsets count from.
    base: u64,
    buffer: Vec<u8>,
    buffer_offset: u64,
    refills: u32,
}

impl<'a> BufferedReader<'a> {
    fn new(file: &'a dyn ReadAt, base: u64) -> Self {
        Self { file, base, buffer: Vec::new(), buffer_offset: 0, refills: 0 }
    }

    /// Reads the little-endian number of `size` bytes at `offset`.
    fn number(&mut self, offset: u64, size: u64) -> Option<u64> {
        let offset = self.base.checked_add(offset)?;
        let buffer_end = self.buffer_offset + self.buffer.len() as u64;
        if offset < self.buffer_offset || offset.checked_add(size)? > buffer_end {
            self.refills += 1;
            if self.refills > MAX_BUFFER_REFILLS {
                return None;
            }
            let length = self.file.size().checked_sub(offset)?.min(BUFFER_BYTES);
            self.buffer = read_exact(self.file, offset, length, BUFFER_BYTES).ok()?;
            self.buffer_offset = offset;
        }
        let start = (offset - self.buffer_offset) as usize;
        Some(uint_from_le(self.buffer.get(start..start + size as usize)?))
    }
}

/// The header of a table. Its offsets count from the start of the table.
struct Header {
    version: Version,
    instruction_bytes: u64,
    pointer_size: u64,
    function_count: u64,
    names_offset: u64,
    list_offset: u64,
    /// What the list's offsets of details count from.
    details_base: u64,
    /// The size of each number in the list, and of the first field of the details.
    field_size: u64,
}

impl Header {
    fn read(file: &dyn ReadAt, table_offset: u64) -> Option<Self> {
        let magic = read_exact(file, table_offset, MAGIC_BYTES, MAGIC_BYTES).ok()?;
        let version = Version::of(&magic)?;
        let pointer_size = u64::from(magic[7]);
        let mut reader = BufferedReader::new(file, table_offset);
        let mut word = |index: u64| reader.number(MAGIC_BYTES + index * pointer_size, pointer_size);
        let go1_2 = Self {
            version,
            instruction_bytes: magic[6].into(),
            pointer_size,
            function_count: word(0).filter(|&count| count <= MAX_SYMBOLS as u64)?,
            names_offset: 0,
            list_offset: MAGIC_BYTES + pointer_size,
            details_base: 0,
            field_size: pointer_size,
        };
        Some(match version {
            Version::Go1_2 => go1_2,
            Version::Go1_16 => Self {
                names_offset: word(2)?,
                list_offset: word(6)?,
                details_base: word(6)?,
                ..go1_2
            },
            Version::Go1_18 | Version::Go1_20 => Self {
                names_offset: word(3)?,
                list_offset: word(7)?,
                details_base: word(7)?,
                field_size: 4,
                ..go1_2
            },
        })
    }
}

/// One function of a [`GoTable`].
#[derive(Clone, Copy, Debug)]
pub struct GoFunction {
    pub start: u64,
    pub size: u32,
    /// The offset of its name among the table's names.
    pub name_offset: u32,
    /// The offset of its `pcsp` among the tables of values, or 0 if it has none.
    pub frame_sizes: u32,
    /// `_func.flag`.
    pub flags: u8,
}

/// The offsets in the file of a [`GoTable`] and of its parts. All are within the file.
pub struct GoParts {
    pub is_before_go_1_20: bool,
    pub table: u64,
    /// `funcnametab`, `cutab`, `filetab`, `pctab` and `functab`.
    pub names: u64,
    pub units: u64,
    pub files: u64,
    pub values: u64,
    pub functions: u64,
}

/// The list of functions of a Go binary, and where the rest of its table is.
pub struct GoTable {
    /// The table's offset in the file.
    offset: u64,
    header: Header,
    /// In the order of their addresses.
    pub functions: Vec<GoFunction>,
}

impl GoTable {
    /// Reads the table of a Go binary, or returns `None` if the file has none.
    pub fn read(elf: &Elf, file: &dyn ReadAt) -> Option<SymbolResult<Self>> {
        let table_offset = find_table(elf, file)?;
        let text = elf.section(".text")?;
        Some(parse_table(elf, file, table_offset, text).ok_or(SymbolError::MALFORMED))
    }

    /// Returns the size of the smallest instruction, in which the tables of values count.
    pub fn instruction_bytes(&self) -> u64 {
        self.header.instruction_bytes
    }

    /// Reads the names of all functions, each ended by a zero byte. It needs Go 1.18 or later.
    pub fn read_names(&self, file: &dyn ReadAt) -> Option<Vec<u8>> {
        self.read_part(file, HEADER_NAMES_WORD)
    }

    /// Reads `pctab`, which holds the tables of values of all functions. It needs Go 1.18 or later.
    pub fn read_value_tables(&self, file: &dyn ReadAt) -> Option<Vec<u8>> {
        self.read_part(file, HEADER_VALUES_WORD)
    }

    /// Returns where its parts are. It needs 64-bit Go 1.18 or later.
    pub fn parts(&self, file: &dyn ReadAt) -> Option<GoParts> {
        if self.header.version < Version::Go1_18 || self.header.pointer_size != 8 {
            return None;
        }
        let mut header = BufferedReader::new(file, self.offset.checked_add(MAGIC_BYTES)?);
        let mut part = |index: u64| {
            let distance = header.number((HEADER_NAMES_WORD + index) * 8, 8)?;
            self.offset.checked_add(distance).filter(|&offset| offset <= file.size())
        };
        Some(GoParts {
            is_before_go_1_20: self.header.version == Version::Go1_18,
            table: self.offset,
            names: part(0)?,
            units: part(1)?,
            files: part(2)?,
            values: part(3)?,
            functions: part(4)?,
        })
    }

    /// Reads the part whose offset is the header's word `index`. The next word has its end.
    fn read_part(&self, file: &dyn ReadAt, index: u64) -> Option<Vec<u8>> {
        if self.header.version < Version::Go1_18 || self.header.pointer_size != 8 {
            return None;
        }
        let mut header = BufferedReader::new(file, self.offset.checked_add(MAGIC_BYTES)?);
        let start = header.number(index * 8, 8)?;
        let size = header.number(index * 8 + 8, 8)?.checked_sub(start)?;
        read_exact(file, self.offset.checked_add(start)?, size, MAX_PART_BYTES).ok()
    }

    fn into_symbols(self, file: &dyn ReadAt) -> Option<SymbolTable> {
        let to_symbol = |GoFunction { start, size, name_offset, .. }| BoundSymbol {
            symbol: Symbol { start, size, name_offset },
            binding: Binding::Global,
        };
        let offset = self.offset.checked_add(self.header.names_offset)?;
        let names = StringTable::InFile { offset, size: file.size().checked_sub(offset)? };
        Some(SymbolTable::new(self.functions.into_iter().map(to_symbol).collect(), names))
    }
}

/// Reads the symbols of a Go binary, or returns `None` if the file has no table.
pub fn read_table(elf: &Elf, file: &dyn ReadAt) -> Option<SymbolResult<SymbolTable>> {
    let table = GoTable::read(elf, file)?;
    Some(table.and_then(|table| table.into_symbols(file).ok_or(SymbolError::MALFORMED)))
}

/// Consecutive instructions of a function that have one value, such as a frame's size or a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GoValueRun {
    /// The distance from the function's start to the byte after them.
    pub end: u64,
    pub value: i32,
}

/// Returns the runs of the table of values at `offset` in `tables`. Offset 0 has none.
///
/// Each run is two varints: the change of the value in zigzag form, and its length.
pub fn go_value_runs(
    tables: &[u8],
    offset: u32,
    instruction_bytes: u64,
) -> impl Iterator<Item = GoValueRun> {
    let bytes = tables.get(offset as usize..).filter(|_| offset != 0).unwrap_or_default();
    let mut reader = gimli::EndianSlice::new(bytes, gimli::LittleEndian);
    let mut run = GoValueRun { end: 0, value: -1 };
    std::iter::from_fn(move || {
        let mut next_number = || gimli::Reader::read_uleb128_u32(&mut reader).ok();
        let change = next_number().filter(|&change| change != 0 || run.end == 0)?;
        run.value = run.value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
        run.end += u64::from(next_number().filter(|&length| length != 0)?) * instruction_bytes;
        Some(run)
    })
}

/// Returns the table's offset in the file.
fn find_table(elf: &Elf, file: &dyn ReadAt) -> Option<u64> {
    if let Some(section) = elf.section(".gopclntab").or(elf.section(".data.rel.ro.gopclntab")) {
        return Some(section.offset);
    }
    // An external linker merges it into other data, where only its magic number shows it.
    let data = elf.section(".data.rel.ro").filter(|_| elf.is_go())?;
    (0..data.size.min(MAX_SEARCH_BYTES)).step_by(BUFFER_BYTES as usize).find_map(|done| {
        let offset = data.offset.checked_add(done)?;
        let bytes =
            read_exact(file, offset, BUFFER_BYTES.min(data.size - done), BUFFER_BYTES).ok()?;
        let word_index = bytes.chunks(8).position(|word| Version::of(word).is_some())?;
        Some(offset + word_index as u64 * 8)
    })
}

fn parse_table(elf: &Elf, file: &dyn ReadAt, table_offset: u64, text: &Section) -> Option<GoTable> {
    let header = Header::read(file, table_offset)?;
    let Header { list_offset, details_base, field_size, .. } = header;
    let mut list = BufferedReader::new(file, table_offset);
    let mut details = BufferedReader::new(file, table_offset);
    let mut list_field =
        |index: u64| list.number(list_offset.checked_add(index * field_size)?, field_size);
    let mut functions = Vec::new();
    for index in 0..header.function_count {
        let start = list_field(2 * index)?;
        let details_offset = details_base.checked_add(list_field(2 * index + 1)?)?;
        let size = u32::try_from(list_field(2 * index + 2)?.checked_sub(start)?).ok()?;
        let name_offset = details.number(details_offset.checked_add(field_size)?, 4)? as u32;
        let mut function = GoFunction { start, size, name_offset, frame_sizes: 0, flags: 0 };
        if header.version >= Version::Go1_18 {
            let flags_offset = if header.version == Version::Go1_18 { 37 } else { 41 };
            let mut field =
                |offset: u64, size: u64| details.number(details_offset.checked_add(offset)?, size);
            function.frame_sizes = field(FRAME_SIZES_OFFSET, 4).unwrap_or(0) as u32;
            function.flags = field(flags_offset, 1).unwrap_or(0) as u8;
        }
        functions.push(function);
    }
    let base = match header.version {
        Version::Go1_18 | Version::Go1_20 => {
            find_text_start(elf, file, table_offset, &header, text, &functions)?
        }
        Version::Go1_2 | Version::Go1_16 => 0,
    };
    for function in &mut functions {
        function.start = function.start.wrapping_add(base);
    }
    Some(GoTable { offset: table_offset, header, functions })
}

/// Returns the address of `runtime.text`, from which functions' starts count since Go 1.18.
fn find_text_start(
    elf: &Elf,
    file: &dyn ReadAt,
    table_offset: u64,
    header: &Header,
    text: &Section,
    functions: &[GoFunction],
) -> Option<u64> {
    let pointer_at = |base: u64, word: u64| {
        read_pointer(elf, file, base.checked_add(word * header.pointer_size)?, header.pointer_size)
    };
    // The header has it only before Go 1.26.
    let in_header = pointer_at(table_offset.checked_add(MAGIC_BYTES)?, HEADER_TEXT_WORD);
    let in_module =
        elf.section(".go.module").and_then(|module| pointer_at(module.offset, MODULE_TEXT_WORD));
    // Go's own linker puts it at the start of `.text`. An external one puts C code first, and then
    // the entry point is no Go function.
    let is_entry_in_table =
        functions.iter().any(|function| text.address.wrapping_add(function.start) == elf.entry);
    let at_section_start =
        (is_entry_in_table && elf.section(".init").is_none()).then_some(text.address);
    [in_header, in_module, at_section_start]
        .into_iter()
        .flatten()
        .find(|&address| text.contains(address))
}

/// Returns the pointer of `size` bytes at `offset` in the file, as it is with a load bias of zero.
///
/// In a position-independent file lld leaves zero there, and only its relocation has the value.
pub fn read_pointer(elf: &Elf, file: &dyn ReadAt, offset: u64, size: u64) -> Option<u64> {
    let stored = BufferedReader::new(file, offset).number(0, size)?;
    if stored != 0 || !elf.is_64_bit {
        return Some(stored);
    }
    let address = elf.sections.iter().find_map(|section| {
        let distance = offset.checked_sub(section.offset).filter(|&bytes| bytes < section.size)?;
        let is_loaded = section.address != 0 && section.kind != object::elf::SHT_NOBITS;
        is_loaded.then(|| section.address.wrapping_add(distance))
    })?;
    let relocations = elf.section(".rela.dyn").or(elf.section_of_kind(SHT_RELA))?;
    let mut pointer = None;
    let visit = |relocation: &Rela64<Endianness>| {
        // A relative relocation is one without a symbol.
        if relocation.r_offset.get(ENDIAN) == address && relocation.r_sym(ENDIAN, false) == 0 {
            pointer = Some(relocation.r_addend.get(ENDIAN) as u64);
        }
    };
    relocations.for_each_entry(file, visit).ok()?;
    pointer
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::symbols::ElfSymbols;
    use crate::testing::elf::{ElfBuilder, describe};
    use object::elf::EM_X86_64;

    const TEXT: u64 = 0x40_1000;
    const NAMES: &[u8] = b"runtime.rt0\0main.main\0";
    const NAME_OFFSETS: [u64; 2] = [0, 12];
    /// The two functions' starts and the last one's end, from `runtime.text`.
    const STARTS: [u64; 3] = [0, 0x40, 0x100];

    fn numbers(size: usize, values: impl IntoIterator<Item = u64>) -> Vec<u8> {
        values.into_iter().flat_map(|value| value.to_le_bytes().into_iter().take(size)).collect()
    }

    /// Returns a list of functions followed by their details, as Go's `debug/gosym` reads them.
    fn functions(field_size: usize, base: u64, list_offset: u64, names_offset: u64) -> Vec<u8> {
        let details = list_offset + 5 * field_size as u64;
        let details_size = field_size as u64 + 4;
        let starts = STARTS.map(|start| base + start);
        let mut bytes =
            numbers(field_size, [starts[0], details, starts[1], details + details_size, starts[2]]);
        for (start, name_offset) in starts.into_iter().zip(NAME_OFFSETS) {
            bytes.extend(numbers(field_size, [start]));
            bytes.extend(numbers(4, [names_offset + name_offset]));
        }
        bytes
    }

    fn magic(first_byte: u8) -> Vec<u8> {
        vec![first_byte, 0xff, 0xff, 0xff, 0, 0, 1, 8]
    }

    fn go1_2_table() -> Vec<u8> {
        [magic(0xfb), numbers(8, [2]), functions(8, TEXT, 16, 16 + 40 + 24), NAMES.into()].concat()
    }

    fn go1_16_table() -> Vec<u8> {
        let list_offset = 64 + NAMES.len() as u64;
        [
            magic(0xfa),
            numbers(8, [2, 0, 64, 0, 0, 0, list_offset]),
            NAMES.into(),
            functions(8, TEXT, 0, 0),
        ]
        .concat()
    }

    fn go1_20_table(text_start: u64) -> Vec<u8> {
        let header = numbers(8, [2, 0, text_start, 72, 0, 0, 0, 72 + NAMES.len() as u64]);
        [magic(0xf1), header, NAMES.into(), functions(4, 0, 0, 0)].concat()
    }

    fn binary() -> ElfBuilder {
        ElfBuilder::new(EM_X86_64).code(".text", TEXT, &[0; 0x400])
    }

    /// Returns what the binary says about the edges of its two functions if they start at `start`.
    fn lookups(binary: ElfBuilder, start: u64) -> Result<[String; 3], SymbolError> {
        let file = binary.build();
        let elf = Elf::parse(&file).unwrap();
        let symbols = ElfSymbols::load(&elf, &file);
        let found = [0x3f, 0x40, 0x100]
            .map(|distance| describe(symbols.function_at(&elf, &file, start + distance)));
        symbols.error().map_or(Ok(found), Err)
    }

    fn expected(start: u64) -> Result<[String; 3], SymbolError> {
        let [first, second, end] = STARTS.map(|distance| start + distance);
        Ok([
            format!("{first:x}..{second:x} runtime.rt0"),
            format!("{second:x}..{end:x} main.main"),
            "-".into(),
        ])
    }

    #[test]
    fn each_layout_of_the_table_is_read() {
        for table in [go1_2_table(), go1_16_table(), go1_20_table(TEXT)] {
            assert_eq!(lookups(binary().data(".gopclntab", &table), TEXT), expected(TEXT));
        }
    }

    #[test]
    fn a_table_that_an_external_linker_has_merged_is_found_by_its_magic_number() {
        let data = [vec![7; 70_000], go1_20_table(TEXT + 0x80)].concat();
        let binary = binary().data(".go.buildinfo", b"go").data(".data.rel.ro", &data);
        assert_eq!(lookups(binary, TEXT + 0x80), expected(TEXT + 0x80));
    }

    #[test]
    fn a_header_without_the_start_of_the_text_takes_it_from_the_module_or_the_entry_point() {
        let without_start = || binary().data(".gopclntab", &go1_20_table(0));
        let module = numbers(8, (0..22).chain([TEXT + 0x80]));
        assert_eq!(
            lookups(without_start().data(".go.module", &module), TEXT + 0x80),
            expected(TEXT + 0x80)
        );
        assert_eq!(lookups(without_start().entry(TEXT), TEXT), expected(TEXT));
    }

    #[test]
    fn a_start_of_the_text_that_lld_has_left_to_a_relocation_is_taken_from_that() {
        const RELATIVE: u64 = 8;
        const TABLE: u64 = 0x50_0000;
        const MODULE: u64 = 0x60_0000;
        for pointer in [TABLE + 24, MODULE + 22 * 8] {
            let relocations = [pointer - 8, RELATIVE, TEXT + 0x10, pointer, RELATIVE, TEXT + 0x80];
            let binary = binary()
                .code(".gopclntab", TABLE, &go1_20_table(0))
                .code(".go.module", MODULE, &[0; 256])
                .linked(".rela.dyn", SHT_RELA, "", &numbers(8, relocations));
            assert_eq!(lookups(binary, TEXT + 0x80), expected(TEXT + 0x80));
        }
    }

    #[test]
    fn the_start_of_the_text_is_never_guessed_behind_c_code() {
        let binary =
            binary().code(".init", TEXT - 0x20, &[0; 0x20]).data(".gopclntab", &go1_20_table(0));
        assert_eq!(lookups(binary.entry(TEXT), TEXT), Err(SymbolError::MALFORMED));
    }

    #[test]
    fn a_forged_count_of_functions_is_refused() {
        for count in [1 << 20, u64::MAX] {
            let mut table = go1_20_table(TEXT);
            table[8..16].copy_from_slice(&count.to_le_bytes());
            assert_eq!(
                lookups(binary().data(".gopclntab", &table), TEXT),
                Err(SymbolError::MALFORMED)
            );
        }
    }
}
