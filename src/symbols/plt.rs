//! Names PLT stubs, which have no symbols: the stub's code gives its GOT slot, and the slot's relocation the name.
//!
//! Counting stubs instead would give neighbours' names wherever a linker lays them out otherwise.

use super::elf::{self, ENDIAN, Elf, Section};
use super::table::Names;
use crate::format::ReadAt;
use crate::format::entries::Function;
use object::Endianness;
use object::elf::{EM_AARCH64, EM_X86_64, Rela64, SHT_RELA, Sym64};

/// A stub's start and size, and the address of its GOT slot.
type Stub = (u64, u64, u64);

/// The relocations that can fill a stub's slot, by that slot, each with its section of symbols.
#[derive(Debug, Default)]
pub struct Slots(Vec<(u32, Rela64<Endianness>)>);

impl Slots {
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Self {
        const MOST_SLOTS: usize = 1 << 17;
        let others = elf.section(".plt.got").or(elf.section(".iplt")).and(elf.section(".rela.dyn"));
        let lists = elf
            .section(".rela.plt")
            .map(|list| (list, true))
            .into_iter()
            .chain(others.map(|list| (list, false)));
        let mut slots = Vec::new();
        for (list, is_all_stubs) in lists
            .filter(|(list, _)| elf.is_64_bit && list.kind == SHT_RELA && list.size <= 16 << 20)
        {
            let _ = elf::each(file, list.range(), |entry: &Rela64<Endianness>| {
                // GLOB_DAT and IRELATIVE, on x86-64 and on arm64.
                if (is_all_stubs
                    || [6, 37, 1025, 1032].contains(&(entry.r_info.get(ENDIAN) as u32)))
                    && slots.len() < MOST_SLOTS
                {
                    slots.push((list.link, *entry));
                }
            });
        }
        slots.sort_by_key(|entry| entry.1.r_offset.get(ENDIAN));
        Self(slots)
    }

    pub fn memory(&self) -> usize {
        size_of_val(&*self.0)
    }
}

fn code(file: &dyn ReadAt, section: &Section, address: u64, size: u64) -> Option<Vec<u8>> {
    let offset = section.offset.checked_add(address.checked_sub(section.address)?)?;
    elf::read(file, offset, size, size).ok()
}

/// `[endbr64] [bnd] jmp *slot(%rip)`, in entries of 8 or 16 bytes.
fn x86_stub(file: &dyn ReadAt, section: &Section, address: u64) -> Option<Stub> {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    let first = code(file, section, section.address, 8)?;
    let is_short = section.entry_size == 8
        || (first.starts_with(&[0xff, 0x25]) && first.ends_with(&[0x66, 0x90]));
    let size = if is_short { 8 } else { 16 };
    let start = address - (address - section.address) % size;
    let bytes = code(file, section, start, size)?;
    let rest = bytes.strip_prefix(ENDBR64).unwrap_or(&bytes);
    let rest = rest.strip_prefix(&[0xf2]).unwrap_or(rest).strip_prefix(&[0xff, 0x25])?;
    let next = start.wrapping_add((bytes.len() - rest.len() + 4) as u64);
    Some((start, size, next.wrapping_add_signed(i32::from_le_bytes(*rest.first_chunk()?).into())))
}

/// `adrp x16, page; ldr x17, [x16, #slot]`, and two more instructions.
fn arm_stub(file: &dyn ReadAt, section: &Section, address: u64) -> Option<Stub> {
    (0..4).find_map(|back| {
        let start = (address & !3).checked_sub(back * 4)?;
        let pair = u64::from_le_bytes(*code(file, section, start, 8)?.first_chunk()?);
        let (adrp, load) = (pair as u32, (pair >> 32) as u32);
        (adrp & 0x9f00_001f == 0x9000_0010 && load & 0xffc0_03ff == 0xf940_0211).then_some(())?;
        let pages = (((adrp >> 5 & 0x7ffff) << 2 | adrp >> 29 & 3) << 11) as i32 >> 11;
        let page = (start & !0xfff).wrapping_add_signed(i64::from(pages) << 12);
        Some((start, 16, page.wrapping_add(u64::from(load >> 10 & 0xfff) * 8)))
    })
}

/// The stub at `address`. `function_at` names the resolver of an indirect function, which has no symbol in its relocation.
pub fn stub_at(
    elf: &Elf,
    file: &dyn ReadAt,
    slots: &Slots,
    address: u64,
    function_at: impl Fn(u64) -> Option<Function>,
) -> Option<Function> {
    let mut sections =
        [".plt", ".plt.sec", ".plt.got", ".iplt"].into_iter().filter_map(|name| elf.section(name));
    let section = sections.find(|section| elf.is_64_bit && section.contains(address))?;
    let (start, size, slot) = match elf.machine {
        EM_X86_64 => x86_stub(file, section, address)?,
        EM_AARCH64 => arm_stub(file, section, address)?,
        _ => return None,
    };
    let (list, relocation) = slots
        .0
        .get(slots.0.binary_search_by_key(&slot, |entry| entry.1.r_offset.get(ENDIAN)).ok()?)?;
    let name = match relocation.r_info.get(ENDIAN) >> 32 {
        0 => function_at(relocation.r_addend.get(ENDIAN) as u64)?.name,
        index => {
            let (symbols, entry) =
                (elf.sections.get(*list as usize)?, size_of::<Sym64<Endianness>>() as u64);
            let name = elf::read(file, symbols.offset.checked_add(index * entry)?, 4, 4).ok()?;
            let strings =
                elf.sections.get(symbols.link as usize).filter(|_| index * entry < symbols.size)?;
            Names::InFile { offset: strings.offset, size: strings.size }
                .get(u32::from_le_bytes(*name.first_chunk()?), file)?
        }
    };
    Some(Function { start, size, name: [&*name, b"@plt"].concat().into() })
}
