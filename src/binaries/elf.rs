//! An ELF file's headers, and bounded reads of the tables that they point to.
//!
//! It uses `object`'s raw structs rather than `object::File`, which needs the whole file in memory.

use super::implied_sections::implied_sections;
use super::open_file::check_range;
use super::{SymbolResult, read_exact};
use crate::format::records::{LoadSegment, SymbolError};
use crate::util::{ReadAt, text};
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use object::{Endianness, Pod};
use std::ops::Range;

/// The byte order of the files that are read. nsrecord runs only on little-endian hosts.
pub const ENDIAN: Endianness = Endianness::Little;
const MAX_HEADERS: u64 = 4096;
const MAX_LOAD_SEGMENTS: usize = 16;
const MAX_SEGMENTS: usize = 32;
const MAX_NOTE_RANGES: usize = 16;
const MAX_BUILD_ID_BYTES: usize = 64;
const MAX_SECTION_NAME_BYTES: usize = 64;
const MAX_TABLE_BYTES: u64 = 192 << 20;
/// Tables are read in parts of about this size, so a large one costs no memory.
const READ_BYTES: u64 = 96 << 10;

/// Visits the entries of the table of `size` bytes at `offset`.
pub fn for_each_entry<T: Pod>(
    file: &dyn ReadAt,
    offset: u64,
    size: u64,
    mut visit: impl FnMut(&T),
) -> SymbolResult<()> {
    let entry_size = size_of::<T>() as u64;
    let size = size / entry_size * entry_size;
    let part_size = READ_BYTES / entry_size * entry_size;
    check_range(file, offset, size, MAX_TABLE_BYTES)?;
    for done in (0..size).step_by(part_size as usize) {
        let bytes = read_exact(file, offset + done, part_size.min(size - done), part_size)?;
        for entry in object::pod::slice_from_all_bytes(&bytes).or(Err(SymbolError::MALFORMED))? {
            visit(entry);
        }
    }
    Ok(())
}

/// Returns the GNU build id in a sequence of ELF notes.
pub fn build_id_in(notes: &[u8], align: u64) -> Option<Vec<u8>> {
    let mut notes = NoteIterator::<FileHeader64<Endianness>>::new(ENDIAN, align, notes).ok()?;
    while let Some(note) = notes.next().ok()? {
        if note.name() == elf::ELF_NOTE_GNU && note.n_type(ENDIAN) == elf::NT_GNU_BUILD_ID {
            return (note.desc().len() <= MAX_BUILD_ID_BYTES).then(|| note.desc().into());
        }
    }
    None
}

/// A section header, of either class.
#[derive(Clone, Debug)]
pub struct Section {
    pub(super) name: Box<[u8]>,
    pub kind: elf::SectionType,
    pub is_code: bool,
    pub is_compressed: bool,
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    /// `sh_link`: for a symbol table the index of its strings, and for relocations of their
    /// symbols.
    pub link: u32,
}

impl Section {
    /// Creates an empty section.
    pub(super) fn named(name: &str, kind: elf::SectionType) -> Self {
        let name = name.as_bytes().into();
        Self {
            name,
            kind,
            is_code: false,
            address: 0,
            offset: 0,
            size: 0,
            link: 0,
            is_compressed: false,
        }
    }

    /// Returns whether `address` is in it.
    pub fn contains(&self, address: u64) -> bool {
        address.checked_sub(self.address).is_some_and(|distance| distance < self.size)
    }

    /// Reads all of it, unless it is larger than `max_size`.
    pub fn read(&self, file: &dyn ReadAt, max_size: u64) -> SymbolResult<Vec<u8>> {
        read_exact(file, self.offset, self.size, max_size)
    }

    /// Visits its entries, if it is a table of `T`.
    pub fn for_each_entry<T: Pod>(
        &self,
        file: &dyn ReadAt,
        visit: impl FnMut(&T),
    ) -> SymbolResult<()> {
        for_each_entry(file, self.offset, self.size, visit)
    }
}

/// A program header, of either class.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub kind: elf::ProgramType,
    pub is_writable: bool,
    pub address: u64,
    pub offset: u64,
    /// Its size in the file.
    pub size: u64,
}

/// Where a file has some notes.
struct NoteRange {
    offset: u64,
    size: u64,
    align: u64,
}

/// What the headers of a little-endian ELF file say. The file itself is passed beside it.
#[derive(Clone, Debug)]
pub struct Elf {
    pub is_64_bit: bool,
    pub machine: elf::Machine,
    pub entry: u64,
    /// Empty if it has none.
    pub build_id: Vec<u8>,
    /// The segments that hold code.
    pub loads: Vec<LoadSegment>,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    /// Whether it has no section headers, so that `sections` are worked out from its segments.
    /// `.text` is then all of an executable segment, and a symbol's index of a section is void.
    pub has_implied_sections: bool,
    /// Why there are no section headers, if the file header says that there are some.
    pub section_error: Option<SymbolError>,
}

impl Elf {
    /// Reads the file header, the program headers, the section headers and the build id.
    pub fn parse(file: &dyn ReadAt) -> SymbolResult<Self> {
        let bytes = read_exact(file, 0, size_of::<FileHeader64<Endianness>>() as u64, READ_BYTES)?;
        match (
            FileHeader64::<Endianness>::parse(&*bytes),
            FileHeader32::<Endianness>::parse(&*bytes),
        ) {
            (Ok(header), _) if header.is_little_endian() => Self::from_header(header, file),
            (_, Ok(header)) if header.is_little_endian() => Self::from_header(header, file),
            _ => Err(SymbolError::MALFORMED),
        }
    }

    fn from_header<H: FileHeader<Endian = Endianness>>(
        header: &H,
        file: &dyn ReadAt,
    ) -> SymbolResult<Self> {
        let mut loads = Vec::new();
        let mut segments = Vec::new();
        let mut note_segments = Vec::new();
        let table_size = u64::from(header.e_phnum(ENDIAN)).min(MAX_HEADERS)
            * size_of::<H::ProgramHeader>() as u64;
        for_each_entry(
            file,
            header.e_phoff(ENDIAN).into(),
            table_size,
            |segment: &H::ProgramHeader| {
                let (offset, size) = segment.file_range(ENDIAN);
                let is_code = segment.p_flags(ENDIAN).0 & elf::PF_X.0 != 0;
                if segments.len() < MAX_SEGMENTS {
                    segments.push(Segment {
                        kind: segment.p_type(ENDIAN),
                        is_writable: segment.p_flags(ENDIAN).0 & elf::PF_W.0 != 0,
                        address: segment.p_vaddr(ENDIAN).into(),
                        offset,
                        size,
                    });
                }
                match segment.p_type(ENDIAN) {
                    elf::PT_LOAD if is_code && loads.len() < MAX_LOAD_SEGMENTS => {
                        loads.push(LoadSegment {
                            offset,
                            address: segment.p_vaddr(ENDIAN).into(),
                            size,
                        });
                    }
                    elf::PT_NOTE => note_segments.push(NoteRange {
                        offset,
                        size,
                        align: segment.p_align(ENDIAN).into(),
                    }),
                    _ => {}
                }
            },
        )?;
        let sections = read_sections(header, file);
        let section_error = sections.as_ref().err().copied();
        let sections = sections.unwrap_or_default();
        // A debug file's program headers are those of its binary, so its sections are tried first.
        let build_id = sections
            .iter()
            .filter(|section| &*section.name == b".note.gnu.build-id")
            .map(|section| NoteRange { offset: section.offset, size: section.size, align: 4 })
            .chain(note_segments)
            .take(MAX_NOTE_RANGES)
            .find_map(|notes| {
                build_id_in(
                    &read_exact(file, notes.offset, notes.size, READ_BYTES).ok()?,
                    notes.align,
                )
            });
        let mut elf = Self {
            is_64_bit: header.is_type_64(),
            machine: header.e_machine(ENDIAN),
            entry: header.e_entry(ENDIAN).into(),
            build_id: build_id.unwrap_or_default(),
            loads,
            segments,
            has_implied_sections: !sections.iter().any(|section| section.size > 0),
            sections,
            section_error,
        };
        if elf.has_implied_sections {
            elf.sections = implied_sections(&elf, file);
        }
        Ok(elf)
    }

    /// Returns the segments that are mapped, whether they hold code or not.
    pub fn load_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD)
    }

    /// Returns the offsets in the file from the byte at `address` to the end of its segment.
    pub(super) fn file_range_from(&self, address: u64) -> Option<Range<u64>> {
        self.load_segments().find_map(|segment| {
            let distance = address.checked_sub(segment.address).filter(|&d| d < segment.size)?;
            let end = segment.offset.checked_add(segment.size)?;
            Some(segment.offset + distance..end)
        })
    }

    /// Returns the section with this name, if it has contents in this file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections
            .iter()
            .find(|section| &*section.name == name.as_bytes() && section.kind != elf::SHT_NOBITS)
    }

    /// Returns the first section of this type.
    pub fn section_of_kind(&self, kind: elf::SectionType) -> Option<&Section> {
        self.sections.iter().find(|section| section.kind == kind)
    }

    /// Returns the section that the `sh_link` of `section` names.
    pub fn linked_section(&self, section: &Section) -> Option<&Section> {
        self.sections.get(section.link as usize)
    }

    /// Returns whether it holds Go code.
    pub fn is_go(&self) -> bool {
        [".gopclntab", ".go.buildinfo", ".note.go.buildid"]
            .iter()
            .any(|name| self.section(name).is_some())
    }
}

fn read_sections<H: FileHeader<Endian = Endianness>>(
    header: &H,
    file: &dyn ReadAt,
) -> SymbolResult<Vec<Section>> {
    let count = u64::from(header.e_shnum(ENDIAN));
    if count == 0 || header.e_shoff(ENDIAN).into() == 0 {
        return Ok(Vec::new());
    }
    if count > MAX_HEADERS {
        return Err(SymbolError::TOO_LARGE);
    }
    let mut headers: Vec<H::SectionHeader> = Vec::new();
    let table_size = count * size_of::<H::SectionHeader>() as u64;
    for_each_entry(file, header.e_shoff(ENDIAN).into(), table_size, |section| {
        headers.push(*section)
    })?;
    let names_header = headers.get(usize::from(header.e_shstrndx(ENDIAN).0));
    let names = match names_header.and_then(|names| names.file_range(ENDIAN)) {
        Some((offset, size)) => read_exact(file, offset, size, READ_BYTES)?,
        None => Vec::new(),
    };
    let to_section = |section: H::SectionHeader| {
        let rest = names.get(section.sh_name(ENDIAN) as usize..).unwrap_or_default();
        Section {
            name: text::until_nul(&rest[..rest.len().min(MAX_SECTION_NAME_BYTES)]).into(),
            kind: section.sh_type(ENDIAN),
            is_code: section.sh_flags(ENDIAN).0 & elf::SHF_EXECINSTR.0 != 0,
            is_compressed: section.sh_flags(ENDIAN).0 & elf::SHF_COMPRESSED.0 != 0,
            address: section.sh_addr(ENDIAN).into(),
            offset: section.sh_offset(ENDIAN).into(),
            size: section.sh_size(ENDIAN).into(),
            link: section.sh_link(ENDIAN),
        }
    };
    Ok(headers.into_iter().map(to_section).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_section_does_not_wrap_around_the_address_space() {
        let section = Section {
            name: Box::default(),
            kind: elf::SHT_PROGBITS,
            is_code: true,
            is_compressed: false,
            address: u64::MAX - 7,
            offset: 0,
            size: 64,
            link: 0,
        };
        assert_eq!(
            [u64::MAX - 8, u64::MAX, 0].map(|address| section.contains(address)),
            [false, true, false]
        );
    }
}
