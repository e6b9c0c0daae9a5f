//! An ELF file's headers, and bounded reads of what they point to.

use super::Named;
use super::table::{Binding, MOST_SYMBOLS, Symbol};
use crate::clock::{self, SECOND};
use crate::format::ReadAt;
use crate::format::entries::{Load, Unnamed};
use crate::sys::{self, Status};
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, Pod};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

const MOST_HEADERS: u64 = 4096;
const MOST_LOADS: usize = 16;
const LONGEST_BUILD_ID: usize = 64;
const LARGEST_LIST: u64 = 192 << 20;
/// Lists are read in parts of about this size, so a large one costs no memory.
const CHUNK: u64 = 96 << 10;

/// A regular file, as long as it was when it was opened.
pub struct OpenFile {
    file: File,
    pub status: Status,
}

/// What a failure to open or read a file means for its names.
pub fn reason(error: io::Error) -> Unnamed {
    match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => Unnamed::DENIED,
        Some(libc::ENOENT | libc::ESRCH | libc::ESTALE | libc::ENOTCONN) => Unnamed::GONE,
        Some(libc::EMFILE | libc::ENFILE) => Unnamed::TOO_MANY,
        Some(_) => Unnamed::STALLED,
        None if error.kind() == io::ErrorKind::PermissionDenied => Unnamed::DENIED,
        None => Unnamed::MALFORMED,
    }
}

impl OpenFile {
    pub fn new(pinned: impl AsFd) -> Named<Self> {
        let file = sys::open_regular(pinned).map_err(reason)?;
        Ok(Self { status: sys::cached_status(&file, "").map_err(reason)?, file })
    }

    /// Whether its contents are still those that `status` was taken of.
    ///
    /// A new ctime alone may be a `cp -p` of as many bytes. It is harmless if a deletion explains it, or if it is
    /// older than the samples that are being named.
    pub fn is_still(&self, status: &Status) -> bool {
        let before_the_samples =
            clock::now().saturating_sub(3 * SECOND) as i64 + clock::wall_offset();
        sys::cached_status(&self.file, "").is_ok_and(|now| {
            (now.size, now.modified) == (status.size, status.modified)
                && (now.changed == status.changed
                    || now.links != status.links
                    || now.changed < before_the_samples)
        })
    }
}

impl ReadAt for OpenFile {
    fn size(&self) -> u64 {
        self.status.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let wanted = self.size().saturating_sub(offset).min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..wanted], offset).map(|()| wanted)
    }
}

/// Exactly `size` bytes, which may be at most `limit`.
pub fn read(file: &dyn ReadAt, offset: u64, size: u64, limit: u64) -> Named<Vec<u8>> {
    if offset.checked_add(size).is_none_or(|end| end > file.size()) {
        return Err(Unnamed::MALFORMED);
    }
    if size > limit {
        return Err(Unnamed::TOO_LARGE);
    }
    let mut bytes = vec![0; size as usize];
    if file.read_at(&mut bytes, offset).map_err(reason)? == bytes.len() {
        Ok(bytes)
    } else {
        Err(Unnamed::MALFORMED)
    }
}

/// Visits the entries of a list in the file.
pub fn each<T: Pod>(
    file: &dyn ReadAt,
    (offset, size): (u64, u64),
    mut visit: impl FnMut(&T),
) -> Named<()> {
    let entry = size_of::<T>() as u64;
    let (size, chunk) = (size / entry * entry, CHUNK / entry * entry);
    if offset.checked_add(size).is_none_or(|end| end > file.size()) {
        return Err(Unnamed::MALFORMED);
    }
    if size > LARGEST_LIST {
        return Err(Unnamed::TOO_LARGE);
    }
    for done in (0..size).step_by(chunk as usize) {
        let bytes = read(file, offset + done, chunk.min(size - done), chunk)?;
        object::pod::slice_from_all_bytes(&bytes)
            .map_err(|()| Unnamed::MALFORMED)?
            .iter()
            .for_each(&mut visit);
    }
    Ok(())
}

#[derive(Clone, Debug)]
pub struct Section {
    name: Box<[u8]>,
    pub kind: elf::SectionType,
    is_code: bool,
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub link: u32,
    pub entry_size: u64,
}

impl Section {
    pub fn range(&self) -> (u64, u64) {
        (self.offset, self.size)
    }

    pub fn contains(&self, address: u64) -> bool {
        address.checked_sub(self.address).is_some_and(|distance| distance < self.size)
    }

    pub fn read(&self, file: &dyn ReadAt, limit: u64) -> Named<Vec<u8>> {
        read(file, self.offset, self.size, limit)
    }
}

#[derive(Clone, Debug)]
pub struct Elf {
    pub is_64_bit: bool,
    pub machine: elf::Machine,
    pub entry: u64,
    pub build_id: Vec<u8>,
    /// Those that hold code.
    pub loads: Vec<Load>,
    pub sections: Vec<Section>,
    /// Why there are no sections, if the header promised some.
    pub fault: Option<Unnamed>,
}

/// nsrecord runs only on little-endian hosts.
pub const ENDIAN: Endianness = Endianness::Little;

/// The GNU build id in a run of notes.
pub fn build_id_in(notes: &[u8], align: u64) -> Option<Vec<u8>> {
    let mut notes = NoteIterator::<FileHeader64<Endianness>>::new(ENDIAN, align, notes).ok()?;
    let note = std::iter::from_fn(|| notes.next().ok()?).find(|note| {
        note.name() == elf::ELF_NOTE_GNU && note.n_type(ENDIAN) == elf::NT_GNU_BUILD_ID
    })?;
    (note.desc().len() <= LONGEST_BUILD_ID).then(|| note.desc().into())
}

impl Elf {
    pub fn parse(file: &dyn ReadAt) -> Named<Self> {
        let head = read(file, 0, size_of::<FileHeader64<Endianness>>() as u64, CHUNK)?;
        match (FileHeader64::<Endianness>::parse(&*head), FileHeader32::<Endianness>::parse(&*head))
        {
            (Ok(header), _) if header.is_little_endian() => Self::of_header(header, file),
            (_, Ok(header)) if header.is_little_endian() => Self::of_header(header, file),
            _ => Err(Unnamed::MALFORMED),
        }
    }

    fn of_header<H: FileHeader<Endian = Endianness>>(header: &H, file: &dyn ReadAt) -> Named<Self> {
        let (mut loads, mut notes) = (Vec::new(), Vec::new());
        let size = u64::from(header.e_phnum(ENDIAN)).min(MOST_HEADERS)
            * size_of::<H::ProgramHeader>() as u64;
        each(file, (header.e_phoff(ENDIAN).into(), size), |segment: &H::ProgramHeader| {
            let (offset, size) = segment.file_range(ENDIAN);
            match segment.p_type(ENDIAN) {
                elf::PT_LOAD
                    if segment.p_flags(ENDIAN).0 & elf::PF_X.0 != 0 && loads.len() < MOST_LOADS =>
                {
                    loads.push(Load { offset, address: segment.p_vaddr(ENDIAN).into(), size });
                }
                elf::PT_NOTE => notes.push((offset, size, segment.p_align(ENDIAN).into())),
                _ => {}
            }
        })?;
        let (sections, fault) = match Self::sections_of(header, file) {
            Ok(sections) => (sections, None),
            Err(fault) => (Vec::new(), Some(fault)),
        };
        // A debug file's program headers are those of its binary, so its sections are asked first.
        let in_sections = sections.iter().filter(|section| &*section.name == b".note.gnu.build-id");
        let build_id = in_sections
            .map(|section| (section.offset, section.size, 4))
            .chain(notes)
            .take(MOST_LOADS)
            .find_map(|(offset, size, align)| {
                build_id_in(&read(file, offset, size, CHUNK).ok()?, align)
            });
        Ok(Self {
            is_64_bit: header.is_type_64(),
            machine: header.e_machine(ENDIAN),
            entry: header.e_entry(ENDIAN).into(),
            build_id: build_id.unwrap_or_default(),
            loads,
            sections,
            fault,
        })
    }

    fn sections_of<H: FileHeader<Endian = Endianness>>(
        header: &H,
        file: &dyn ReadAt,
    ) -> Named<Vec<Section>> {
        let count = u64::from(header.e_shnum(ENDIAN));
        if count > MOST_HEADERS {
            return Err(Unnamed::TOO_LARGE);
        }
        let mut headers = Vec::new();
        let list = (header.e_shoff(ENDIAN).into(), count * size_of::<H::SectionHeader>() as u64);
        each(file, list, |section: &H::SectionHeader| headers.push(*section))?;
        let names = headers
            .get(usize::from(header.e_shstrndx(ENDIAN).0))
            .and_then(|names| names.file_range(ENDIAN));
        let names =
            names.map_or(Ok(Vec::new()), |(offset, size)| read(file, offset, size, CHUNK))?;
        let section = |section: H::SectionHeader| {
            let name = names.get(section.sh_name(ENDIAN) as usize..).unwrap_or_default();
            Section {
                name: name.iter().copied().take_while(|&byte| byte != 0).take(64).collect(),
                kind: section.sh_type(ENDIAN),
                is_code: section.sh_flags(ENDIAN).0 & elf::SHF_EXECINSTR.0 != 0,
                address: section.sh_addr(ENDIAN).into(),
                offset: section.sh_offset(ENDIAN).into(),
                size: section.sh_size(ENDIAN).into(),
                link: section.sh_link(ENDIAN),
                entry_size: section.sh_entsize(ENDIAN).into(),
            }
        };
        Ok(headers.into_iter().map(section).collect())
    }

    /// A section that has contents in this file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections
            .iter()
            .find(|section| &*section.name == name.as_bytes() && section.kind != elf::SHT_NOBITS)
    }

    pub fn section_of_kind(&self, kind: elf::SectionType) -> Option<&Section> {
        self.sections.iter().find(|section| section.kind == kind)
    }

    pub fn is_go(&self) -> bool {
        [".gopclntab", ".go.buildinfo", ".note.go.buildid"]
            .iter()
            .any(|name| self.section(name).is_some())
    }

    /// The functions of a symbol table. One without a size is left out, since nothing says where it ends.
    pub fn functions(&self, file: &dyn ReadAt, table: &Section) -> Named<Vec<(Symbol, Binding)>> {
        if self.is_64_bit {
            self.functions_of::<elf::Sym64<Endianness>>(file, table)
        } else {
            self.functions_of::<elf::Sym32<Endianness>>(file, table)
        }
    }

    fn functions_of<S: Sym<Endian = Endianness>>(
        &self,
        file: &dyn ReadAt,
        table: &Section,
    ) -> Named<Vec<(Symbol, Binding)>> {
        let mut found = Vec::new();
        each(file, table.range(), |symbol: &S| {
            let section = self.sections.get(usize::from(symbol.st_shndx(ENDIAN).0));
            let is_function =
                matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE);
            let size = u32::try_from(symbol.st_size(ENDIAN).into()).unwrap_or(0);
            if is_function
                && size > 0
                && section.is_some_and(|section| section.is_code)
                && found.len() <= MOST_SYMBOLS
            {
                // On 32-bit Arm the lowest bit only marks Thumb code.
                let start =
                    symbol.st_value(ENDIAN).into() & !u64::from(self.machine == elf::EM_ARM);
                let binding = match symbol.st_bind() {
                    elf::STB_LOCAL => Binding::Local,
                    elf::STB_WEAK => Binding::Weak,
                    _ => Binding::Global,
                };
                found.push((Symbol { start, size, name: symbol.st_name(ENDIAN) }, binding));
            }
        })?;
        if found.len() > MOST_SYMBOLS { Err(Unnamed::TOO_LARGE) } else { Ok(found) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_section_does_not_wrap_around_the_address_space() {
        let (name, kind) = (Box::default(), elf::SHT_PROGBITS);
        let section = Section {
            name,
            kind,
            is_code: true,
            address: u64::MAX - 7,
            offset: 0,
            size: 64,
            link: 0,
            entry_size: 0,
        };
        assert_eq!(
            [u64::MAX - 8, u64::MAX, 0].map(|address| section.contains(address)),
            [false, true, false]
        );
    }
}
