//! Naming PLT stubs, which have no symbols.
//!
//! A stub's code is decoded to find its slot in the GOT, and the slot's relocation has the name.
//! Counting stubs instead would give a neighbour's name wherever a linker lays them out
//! differently.

use super::table::StringTable;
use crate::binaries::elf::{ENDIAN, Section};
use crate::binaries::{Elf, HeapSize, read_exact};
use crate::format::Function;
use crate::util::{ReadAt, uint_from_le};
use object::Endianness;
use object::elf::{self, Rela64, Sym64};

const STUB_SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];
const MAX_RELOCATIONS: usize = 1 << 17;
const MAX_RELOCATION_SECTION_BYTES: u64 = 16 << 20;

/// One entry of a PLT.
struct Stub {
    start: u64,
    size: u64,
    /// The address of the GOT slot that it jumps through.
    slot: u64,
}

/// The relocation that fills one GOT slot.
#[derive(Clone, Copy, Debug)]
struct GotRelocation {
    slot: u64,
    /// The index of the section of symbols, and of the symbol in it. Symbol 0 is none.
    symbol_section: u32,
    symbol_index: u32,
    /// Without a symbol, the address of the resolver of an indirect function.
    addend: u64,
}

/// The relocations that can fill a stub's slot, sorted by slot.
#[derive(Debug, Default)]
pub struct GotRelocations(Vec<GotRelocation>);

impl GotRelocations {
    /// Reads them from a 64-bit file. What cannot be read is left out.
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Self {
        let mut relocations = Self::default();
        if !elf.is_64_bit {
            return relocations;
        }
        if let Some(section) = elf.section(".rela.plt") {
            relocations.read(file, section, |_| true);
        }
        // The slots of these stubs are among all the file's other relocations.
        if (elf.section(".plt.got").is_some() || elf.section(".iplt").is_some())
            && let Some(section) = elf.section(".rela.dyn")
        {
            let kinds = [
                elf::R_X86_64_GLOB_DAT,
                elf::R_X86_64_IRELATIVE,
                elf::R_AARCH64_GLOB_DAT,
                elf::R_AARCH64_IRELATIVE,
            ];
            relocations.read(file, section, |kind| kinds.contains(&kind));
        }
        relocations.0.sort_by_key(|relocation| relocation.slot);
        relocations
    }

    fn read(
        &mut self,
        file: &dyn ReadAt,
        section: &Section,
        is_wanted: impl Fn(elf::RelocationType) -> bool,
    ) {
        if section.kind != elf::SHT_RELA || section.size > MAX_RELOCATION_SECTION_BYTES {
            return;
        }
        let is_mips64el = false;
        // If the section is cut, the stubs of its missing part stay without names.
        let _ = section.for_each_entry(file, |entry: &Rela64<Endianness>| {
            if is_wanted(entry.r_type(ENDIAN, is_mips64el)) && self.0.len() < MAX_RELOCATIONS {
                self.0.push(GotRelocation {
                    slot: entry.r_offset.get(ENDIAN),
                    symbol_section: section.link,
                    symbol_index: entry.r_sym(ENDIAN, is_mips64el),
                    addend: entry.r_addend.get(ENDIAN) as u64,
                });
            }
        });
    }

    fn find(&self, slot: u64) -> Option<GotRelocation> {
        let index = self.0.binary_search_by_key(&slot, |relocation| relocation.slot).ok()?;
        Some(self.0[index])
    }
}

impl HeapSize for GotRelocations {
    fn heap_size(&self) -> usize {
        size_of_val(&*self.0)
    }
}

/// Returns the stub at `address` as a function named `NAME@plt`.
///
/// `function_at` names the resolver of an indirect function, whose relocation has no symbol.
pub fn stub_at(
    elf: &Elf,
    file: &dyn ReadAt,
    relocations: &GotRelocations,
    address: u64,
    function_at: impl Fn(u64) -> Option<Function>,
) -> Option<Function> {
    let section = STUB_SECTIONS
        .into_iter()
        .filter_map(|name| elf.section(name))
        .find(|section| section.contains(address))?;
    let stub = match elf.machine {
        elf::EM_X86_64 => decode_x86_64_stub(file, section, address)?,
        elf::EM_AARCH64 => decode_arm64_stub(file, section, address)?,
        _ => return None,
    };
    let relocation = relocations.find(stub.slot)?;
    let name = match relocation.symbol_index {
        0 => function_at(relocation.addend)?.name,
        _ => symbol_name(elf, file, relocation)?,
    };
    Some(Function { start: stub.start, size: stub.size, name: [&*name, b"@plt"].concat().into() })
}

fn symbol_name(elf: &Elf, file: &dyn ReadAt, relocation: GotRelocation) -> Option<Box<[u8]>> {
    let symbols = elf.sections.get(relocation.symbol_section as usize)?;
    let strings = elf.linked_section(symbols)?;
    let symbol_offset = u64::from(relocation.symbol_index) * size_of::<Sym64<Endianness>>() as u64;
    if symbol_offset >= symbols.size {
        return None;
    }
    // `st_name` is a symbol's first field.
    let st_name = read_exact(file, symbols.offset.checked_add(symbol_offset)?, 4, 4).ok()?;
    StringTable::InFile { offset: strings.offset, size: strings.size }
        .get(uint_from_le(&st_name) as u32, file)
}

fn read_code(file: &dyn ReadAt, section: &Section, address: u64, size: u64) -> Option<Vec<u8>> {
    let offset = section.offset.checked_add(address.checked_sub(section.address)?)?;
    read_exact(file, offset, size, size).ok()
}

/// Decodes `[endbr64] [bnd] jmp *slot(%rip)`, in a section with entries of 8 or 16 bytes.
fn decode_x86_64_stub(file: &dyn ReadAt, section: &Section, address: u64) -> Option<Stub> {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const BND: &[u8] = &[0xf2];
    const JMP_RIP_RELATIVE: &[u8] = &[0xff, 0x25];
    const TWO_BYTE_NOP: &[u8] = &[0x66, 0x90];
    let first = read_code(file, section, section.address, 8)?;
    let is_short = section.entry_size == 8
        || (first.starts_with(JMP_RIP_RELATIVE) && first.ends_with(TWO_BYTE_NOP));
    let size = if is_short { 8 } else { 16 };
    let start = address - (address - section.address) % size;
    let code = read_code(file, section, start, size)?;
    let rest = code.strip_prefix(ENDBR64).unwrap_or(&code);
    let rest = rest.strip_prefix(BND).unwrap_or(rest);
    let (displacement, after) = rest.strip_prefix(JMP_RIP_RELATIVE)?.split_first_chunk()?;
    let next_instruction = start.wrapping_add((code.len() - after.len()) as u64);
    Some(Stub {
        start,
        size,
        slot: next_instruction.wrapping_add_signed(i32::from_le_bytes(*displacement).into()),
    })
}

/// Decodes `adrp x16, page; ldr x17, [x16, #slot]`, which two more instructions follow.
fn decode_arm64_stub(file: &dyn ReadAt, section: &Section, address: u64) -> Option<Stub> {
    const ADRP_X16_MASK: u32 = 0x9f00_001f;
    const ADRP_X16: u32 = 0x9000_0010;
    const LDR_X17_X16_MASK: u32 = 0xffc0_03ff;
    const LDR_X17_X16: u32 = 0xf940_0211;
    (0..4).find_map(|instructions_back| {
        let start = (address & !3).checked_sub(instructions_back * 4)?;
        let code = read_code(file, section, start, 8)?;
        let adrp = uint_from_le(&code[..4]) as u32;
        let ldr = uint_from_le(&code[4..]) as u32;
        if adrp & ADRP_X16_MASK != ADRP_X16 || ldr & LDR_X17_X16_MASK != LDR_X17_X16 {
            return None;
        }
        // A signed number of 21 bits, whose lowest two are stored apart from the rest.
        let immediate = (adrp >> 5 & 0x7ffff) << 2 | adrp >> 29 & 3;
        let pages = (immediate << 11) as i32 >> 11;
        let page = (start & !0xfff).wrapping_add_signed(i64::from(pages) << 12);
        Some(Stub { start, size: 16, slot: page.wrapping_add(u64::from(ldr >> 10 & 0xfff) * 8) })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::bytes_of;
    use crate::symbols::ElfSymbols;
    use crate::testing::elf::{ElfBuilder, compile_library, describe, run};

    const SOURCE: &str = "
        void first(void), second(void), address_taken(void);
        void *calls(void) { first(); second(); address_taken(); return address_taken; }";

    /// Asserts that every stub has the name that objdump gives it, from its first to its last byte.
    fn assert_names_equal_objdumps(flags: &[&str]) {
        let library = compile_library(SOURCE, flags);
        let file = std::fs::read(library.path()).unwrap();
        let elf = Elf::parse(&file).unwrap();
        let symbols = ElfSymbols::load(&elf, &file);
        let mut names = Vec::new();
        for line in run("objdump", &["-d", library.path().to_str().unwrap()]).lines() {
            // A stub's heading looks like `0000000000001030 <first@plt>:`.
            let Some((address, name)) =
                line.strip_suffix("@plt>:").and_then(|line| line.split_once(" <"))
            else {
                continue;
            };
            let start = u64::from_str_radix(address, 16).unwrap();
            let stub = symbols.function_at(&elf, &file, start).unwrap();
            assert_eq!(
                describe(Some(stub.clone())),
                format!("{start:x}..{:x} {name}@plt", start + stub.size)
            );
            assert_eq!(symbols.function_at(&elf, &file, start + stub.size - 1), Some(stub));
            names.push(name.to_owned());
        }
        for name in ["first", "second", "address_taken"] {
            assert!(names.iter().any(|found| found == name), "{name} is not in {names:?}");
        }
    }

    #[test]
    fn the_linkers_stubs_have_objdumps_names() {
        assert_names_equal_objdumps(&[]);
        assert_names_equal_objdumps(&["-Wl,-z,now"]);
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn stubs_with_branch_tracking_have_objdumps_names() {
        assert_names_equal_objdumps(&["-fcf-protection", "-Wl,-z,ibtplt"]);
    }

    #[test]
    fn an_arm64_stub_is_named_by_its_slot_and_not_by_its_position() {
        // `adrp x16, PAGE; ldr x17, [x16, #OFFSET]; add x16, x16, #OFFSET; br x17`, for the slot
        // 0x20018 above the code and then for the slot 0xf008 below it.
        let code: [u32; 8] = [
            0x9000_0090,
            0xf940_0e11,
            0x9100_6210,
            0xd61f_0220,
            0xf0ff_fff0,
            0xf940_0611,
            0x9100_2210,
            0xd61f_0220,
        ];
        let jump_slot = |slot: u64, symbol: u64| [slot, symbol << 32 | 1026, 0];
        let file = ElfBuilder::new(elf::EM_AARCH64)
            .code(".plt", 0x10020, code.map(u32::to_le_bytes).as_flattened())
            .data(".dynstr", b"\0low\0high\0")
            .linked(".dynsym", elf::SHT_DYNSYM, ".dynstr", &bytes_of([0, 0, 0, 1, 0, 0, 5, 0, 0]))
            .linked(
                ".rela.plt",
                elf::SHT_RELA,
                ".dynsym",
                &bytes_of([jump_slot(0xf008, 1), jump_slot(0x20018, 2)].concat()),
            )
            .build();
        let elf = Elf::parse(&file).unwrap();
        let symbols = ElfSymbols::load(&elf, &file);
        let found = [0x10020, 0x1002f, 0x10030, 0x10040]
            .map(|address| describe(symbols.function_at(&elf, &file, address)));
        assert_eq!(
            found,
            ["10020..10030 high@plt", "10020..10030 high@plt", "10030..10040 low@plt", "-"]
        );
    }
}
