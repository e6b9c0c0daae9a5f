//! Go's own table of functions, `pclntab`, which stripping leaves in place because the runtime needs it.

use super::Named;
use super::elf::{self, Elf, Section};
use super::table::{Binding, MOST_SYMBOLS, Names, Symbol, Table};
use crate::format::ReadAt;
use crate::format::entries::Unnamed;

const WINDOW: u64 = 64 << 10;
/// Entries come in the order of the file, so only a forged table needs this many reads.
const MOST_WINDOWS: u32 = 4096;
const LARGEST_SEARCH: u64 = 128 << 20;

/// The first Go release that writes a table with this marker.
fn version(head: &[u8]) -> Option<u32> {
    match *head.first_chunk()? {
        [marker, 0xff, 0xff, 0xff, 0, 0, 1 | 2 | 4, 4 | 8] => match marker {
            0xfb => Some(2),
            0xfa => Some(16),
            0xf0 | 0xf1 => Some(18),
            _ => None,
        },
        _ => None,
    }
}

/// Reads numbers at offsets that mostly rise, through a buffer.
struct Numbers<'a> {
    file: &'a dyn ReadAt,
    base: u64,
    window: (u64, Vec<u8>),
    reads: u32,
}

impl<'a> Numbers<'a> {
    fn new(file: &'a dyn ReadAt, base: u64) -> Self {
        Self { file, base, window: (0, Vec::new()), reads: 0 }
    }

    fn at(&mut self, offset: u64, size: u64) -> Option<u64> {
        let offset = self.base.checked_add(offset)?;
        if offset < self.window.0
            || offset.checked_add(size)? > self.window.0 + self.window.1.len() as u64
        {
            self.reads += 1;
            let length = self
                .file
                .size()
                .checked_sub(offset)
                .filter(|_| self.reads <= MOST_WINDOWS)?
                .min(WINDOW);
            self.window = (offset, elf::read(self.file, offset, length, WINDOW).ok()?);
        }
        let bytes = self.window.1.get((offset - self.window.0) as usize..)?.get(..size as usize)?;
        Some(bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }
}

/// The table's offset. An external linker merges it into other data, where only its marker shows it.
fn locate(elf: &Elf, file: &dyn ReadAt) -> Option<u64> {
    let own =
        [".gopclntab", ".data.rel.ro.gopclntab"].into_iter().find_map(|name| elf.section(name));
    own.map(|section| section.offset).or_else(|| {
        let data = elf.section(".data.rel.ro").filter(|_| elf.is_go())?;
        (0..data.size.min(LARGEST_SEARCH)).step_by(WINDOW as usize).find_map(|done| {
            let offset = data.offset.checked_add(done)?;
            let bytes = elf::read(file, offset, WINDOW.min(data.size - done), WINDOW).ok()?;
            Some(offset + bytes.chunks(8).position(|head| version(head).is_some())? as u64 * 8)
        })
    })
}

pub fn table(elf: &Elf, file: &dyn ReadAt) -> Option<Named<Table>> {
    let (offset, text) = (locate(elf, file)?, elf.section(".text")?);
    Some(parse(elf, file, offset, text).ok_or(Unnamed::MALFORMED))
}

fn parse(elf: &Elf, file: &dyn ReadAt, offset: u64, text: &Section) -> Option<Table> {
    let head = elf::read(file, offset, 8, 8).ok()?;
    let (version, pointer) = (version(&head)?, u64::from(head[7]));
    let (mut list, mut details) = (Numbers::new(file, offset), Numbers::new(file, offset));
    let mut word = |index: u64| list.at(8 + index * pointer, pointer);
    let count = word(0).filter(|&count| count <= MOST_SYMBOLS as u64)?;
    // Where the names and the list are, what the list's offsets count from, and the size of its fields.
    let (names, entries, base, field) = match version {
        2 => (0, 8 + pointer, 0, pointer),
        16 => (word(2)?, word(6)?, word(6)?, pointer),
        _ => (word(3)?, word(7)?, word(7)?, 4),
    };
    let stated_start = word(2);
    let mut found = Vec::new();
    for index in 0..count {
        let mut value =
            |place: u64| list.at(entries.checked_add((2 * index + place) * field)?, field);
        let (start, function, end) = (value(0)?, value(1)?, value(2)?);
        let name = details.at(base.checked_add(function)?.checked_add(field)?, 4)? as u32;
        found.push((
            Symbol { start, size: u32::try_from(end.checked_sub(start)?).ok()?, name },
            Binding::Global,
        ));
    }
    if version >= 18 {
        // Starts count from `runtime.text`, which the header has only if no relocation fills it in, and before Go 1.26.
        let in_module =
            || Numbers::new(file, elf.section(".go.module")?.offset).at(22 * pointer, pointer);
        // An external linker puts C code first, and then the entry point is no Go function.
        let starts_text =
            found.iter().any(|(symbol, _)| text.address.wrapping_add(symbol.start) == elf.entry)
                && elf.section(".init").is_none();
        let candidates = [stated_start, in_module(), starts_text.then_some(text.address)];
        let first = candidates.into_iter().flatten().find(|&address| text.contains(address))?;
        found.iter_mut().for_each(|(symbol, _)| symbol.start = symbol.start.wrapping_add(first));
    }
    let names = offset.checked_add(names)?;
    Some(Table::new(found, Names::InFile { offset: names, size: file.size().checked_sub(names)? }))
}
