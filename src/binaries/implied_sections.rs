//! Sections for an ELF file that has no section headers, as after `sstrip`.
//!
//! The loader needs only the program headers, and they lead to the dynamic symbols, the relocations
//! and the unwind table. Each gets the section that a linker would have given it, so that no reader
//! of those needs a second way to find them.

use super::elf::{ENDIAN, Section, Segment, for_each_entry};
use super::{Elf, read_exact};
use crate::util::{ReadAt, uint_from_le};
use gimli::{BaseAddresses, EhFrameHdr, LittleEndian, Pointer};
use object::{Endianness, elf};

const MAX_DYNAMIC_BYTES: u64 = 64 << 10;
const MAX_HASH_BUCKETS: u64 = 1 << 20;
const MAX_HASH_CHAIN_BYTES: u64 = 4096;
/// The most bytes that one search reads.
const MAX_SEARCH_BYTES: u64 = 128 << 20;
const SEARCH_PART_BYTES: u64 = 256 << 10;
/// Every pattern that is searched for is at most this long.
const PATTERN_BYTES: usize = 32;
const GO_BUILD_INFO_MAGIC: &[u8] = b"\xff Go buildinf:";

/// Returns the sections that the segments of `elf` imply.
pub(super) fn implied_sections(elf: &Elf, file: &dyn ReadAt) -> Vec<Section> {
    let mut builder = Builder { elf, file, sections: vec![Section::named("", elf::SHT_NULL)] };
    for load in &elf.loads {
        if let Some(text) = builder.add(".text", elf::SHT_PROGBITS, load.address, load.size) {
            builder.sections[text as usize].is_code = true;
        }
    }
    builder.add_dynamic_tables();
    // Go's own linker writes no `.eh_frame`, and the search for one would be long.
    let is_go = builder.add_go_tables().is_some();
    if let Some(address) = builder.eh_frame_from_header() {
        builder.add(".eh_frame", elf::SHT_PROGBITS, address, u64::MAX);
    } else if !is_go && let Some(address) = builder.search_eh_frame() {
        builder.add(".eh_frame", elf::SHT_PROGBITS, address, u64::MAX);
    }
    builder.sections
}

struct Builder<'a> {
    elf: &'a Elf,
    file: &'a dyn ReadAt,
    sections: Vec<Section>,
}

impl Builder<'_> {
    /// Adds a section that ends with its segment at the latest, and returns its index.
    fn add(&mut self, name: &str, kind: elf::SectionType, address: u64, size: u64) -> Option<u32> {
        let rest = self.elf.file_range_from(address)?;
        let size = size.min(rest.end - rest.start);
        let section = Section::named(name, kind);
        self.sections.push(Section { address, offset: rest.start, size, ..section });
        Some(self.sections.len() as u32 - 1)
    }

    /// Reads up to `size` bytes at `address`, but none beyond their segment.
    fn read(&self, address: u64, size: u64) -> Option<Vec<u8>> {
        let rest = self.elf.file_range_from(address)?;
        read_exact(self.file, rest.start, size.min(rest.end - rest.start), size).ok()
    }

    fn read_u32(&self, address: u64) -> Option<u64> {
        Some(uint_from_le(&self.read(address, 4)?))
    }

    fn word_bytes(&self) -> usize {
        if self.elf.is_64_bit { 8 } else { 4 }
    }

    fn segment(&self, kind: elf::ProgramType) -> Option<&Segment> {
        self.elf.segments.iter().find(|segment| segment.kind == kind)
    }

    /// Adds `.dynstr`, `.dynsym`, `.rela.plt` and `.rela.dyn`.
    fn add_dynamic_tables(&mut self) -> Option<()> {
        let segment = self.segment(elf::PT_DYNAMIC)?;
        let entries = self.read(segment.address, segment.size.min(MAX_DYNAMIC_BYTES))?;
        let word_bytes = self.word_bytes();
        let value_of = |tag: elf::DynamicTag| {
            let pairs = entries.chunks_exact(2 * word_bytes).map(|pair| pair.split_at(word_bytes));
            pairs
                .take_while(|(found, _)| uint_from_le(found) != 0)
                .find(|(found, _)| uint_from_le(found) == tag.0 as u64)
                .map(|(_, value)| uint_from_le(value))
        };
        let strings_size = value_of(elf::DT_STRSZ)?;
        let strings =
            self.add(".dynstr", elf::SHT_STRTAB, value_of(elf::DT_STRTAB)?, strings_size)?;
        let symbol_count = match value_of(elf::DT_HASH) {
            // Its second word is the number of symbols.
            Some(table) => self.read_u32(table.checked_add(4)?)?,
            None => self.count_gnu_hash_symbols(value_of(elf::DT_GNU_HASH)?)?,
        };
        let symbol_bytes = match self.elf.is_64_bit {
            true => size_of::<elf::Sym64<Endianness>>(),
            false => size_of::<elf::Sym32<Endianness>>(),
        };
        let symbols_size = symbol_count * symbol_bytes as u64;
        let symbols =
            self.add(".dynsym", elf::SHT_DYNSYM, value_of(elf::DT_SYMTAB)?, symbols_size)?;
        self.sections[symbols as usize].link = strings;
        for (name, address_tag, size_tag) in [
            (".rela.plt", elf::DT_JMPREL, elf::DT_PLTRELSZ),
            (".rela.dyn", elf::DT_RELA, elf::DT_RELASZ),
        ] {
            if self.elf.is_64_bit
                && let (Some(address), Some(size)) = (value_of(address_tag), value_of(size_tag))
                && let Some(index) = self.add(name, elf::SHT_RELA, address, size)
            {
                self.sections[index as usize].link = symbols;
            }
        }
        Some(())
    }

    /// Returns the number of dynamic symbols, which ends with the last chain of the hash table.
    fn count_gnu_hash_symbols(&self, table: u64) -> Option<u64> {
        let field = |index: u64| self.read_u32(table.checked_add(4 * index)?);
        let bucket_count = field(0).filter(|&count| count <= MAX_HASH_BUCKETS)?;
        let first_hashed = field(1)?;
        let buckets = table.checked_add(16 + field(2)? * self.word_bytes() as u64)?;
        let mut last_chain = 0;
        let offset = self.elf.file_range_from(buckets)?.start;
        for_each_entry(self.file, offset, 4 * bucket_count, |bucket: &object::U32<Endianness>| {
            last_chain = last_chain.max(bucket.get(ENDIAN).into());
        })
        .ok()?;
        let Some(index) = u64::checked_sub(last_chain, first_hashed).filter(|_| last_chain > 0)
        else {
            return Some(first_hashed);
        };
        let chain = buckets.checked_add(4 * (bucket_count + index))?;
        // The lowest bit marks the end of a chain.
        let last = self.read(chain, MAX_HASH_CHAIN_BYTES)?.chunks(4).position(|h| h[0] & 1 != 0)?;
        Some(last_chain + last as u64 + 1)
    }

    /// Returns the address of `.eh_frame` that `.eh_frame_hdr` gives.
    fn eh_frame_from_header(&self) -> Option<u64> {
        let address = self.segment(elf::PT_GNU_EH_FRAME)?.address;
        let bytes = self.read(address, PATTERN_BYTES as u64)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(address);
        let header = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, self.word_bytes() as u8);
        match header.ok()?.eh_frame_ptr() {
            Pointer::Direct(address) => Some(address),
            Pointer::Indirect(_) => None,
        }
    }

    /// Returns the address of the first CIE, for a static program, which has no `.eh_frame_hdr`.
    fn search_eh_frame(&self) -> Option<u64> {
        // A length, the id 0, the version 1 and the augmentation "zR".
        let is_cie = |bytes: &[u8]| {
            matches!(bytes, [0x10..=0x20, 0, 0, 0, 0, 0, 0, 0, 1, b'z', b'R', 0, ..])
        };
        self.search(|segment| !segment.is_writable, 4, is_cie)
    }

    /// Adds `.go.buildinfo`, `.gopclntab` and `.go.module`, if this is a Go binary.
    fn add_go_tables(&mut self) -> Option<()> {
        let is_writable = |segment: &Segment| segment.is_writable;
        let info = self.search(is_writable, 16, |bytes| bytes.starts_with(GO_BUILD_INFO_MAGIC))?;
        self.add(".go.buildinfo", elf::SHT_PROGBITS, info, PATTERN_BYTES as u64);
        // A magic number, the sizes of an instruction and a pointer, and a count of functions.
        let is_table = |bytes: &[u8]| match bytes {
            [0xf0 | 0xf1 | 0xfa | 0xfb, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 8, rest @ ..] => {
                rest.get(..8).is_some_and(|count| (1..1 << 22).contains(&uint_from_le(count)))
            }
            _ => false,
        };
        let table = self.search(|_| true, 8, is_table)?;
        self.add(".gopclntab", elf::SHT_PROGBITS, table, u64::MAX);
        // `runtime.moduledata` starts with pointers to the table and to its names.
        let names = table.checked_add(self.read_u32(table.checked_add(32)?)?)?;
        let pointers = [table.to_le_bytes(), names.to_le_bytes()];
        if let Some(module) =
            self.search(is_writable, 8, |bytes| bytes.starts_with(pointers.as_flattened()))
        {
            self.add(".go.module", elf::SHT_PROGBITS, module, u64::MAX);
        }
        Some(())
    }

    /// Returns the first multiple of `alignment` in the wanted segments whose bytes match.
    fn search(
        &self,
        is_wanted: impl Fn(&Segment) -> bool,
        alignment: usize,
        is_match: impl Fn(&[u8]) -> bool,
    ) -> Option<u64> {
        let mut bytes_left = MAX_SEARCH_BYTES;
        for segment in self.elf.load_segments().filter(|segment| is_wanted(segment)) {
            let start = segment.address.checked_next_multiple_of(alignment as u64)?;
            let end = segment.address.checked_add(segment.size)?;
            for address in (start..end).step_by(SEARCH_PART_BYTES as usize) {
                bytes_left = bytes_left.checked_sub(SEARCH_PART_BYTES)?;
                let bytes = self.read(address, SEARCH_PART_BYTES + PATTERN_BYTES as u64)?;
                let mut positions = (0..bytes.len()).step_by(alignment);
                if let Some(position) = positions.find(|&position| is_match(&bytes[position..])) {
                    return address.checked_add(position as u64);
                }
            }
        }
        None
    }
}
