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
    /// Whether code other than a stub may jump through the slot too, as after `-fno-plt`.
    is_shared: bool,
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
        for section in [".rela.plt", ".rela.iplt"].into_iter().filter_map(|name| elf.section(name))
        {
            relocations.read(file, section, |_| true);
        }
        // The slots of these stubs are among all the file's other relocations.
        let has_other_stubs = elf.section(".plt.got").is_some()
            || elf.section(".iplt").is_some()
            || elf.section(".rela.plt").is_none_or(|section| section.size == 0);
        if (has_other_stubs || elf.has_implied_sections)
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
                    is_shared: matches!(
                        entry.r_type(ENDIAN, is_mips64el),
                        elf::R_X86_64_GLOB_DAT | elf::R_AARCH64_GLOB_DAT
                    ),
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

/// Returns the section of stubs that holds `address`.
pub fn stub_section_at(elf: &Elf, address: u64) -> Option<&Section> {
    let mut sections = STUB_SECTIONS.into_iter().filter_map(|name| elf.section(name));
    sections.find(|section| section.contains(address))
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
    // Without section headers, a stub can be anywhere in the code.
    let section = match elf.has_implied_sections {
        true => elf.sections.iter().find(|section| section.is_code && section.contains(address)),
        false => stub_section_at(elf, address),
    }?;
    let stub = match elf.machine {
        elf::EM_X86_64 => decode_x86_64_stub(elf, file, section, address)?,
        elf::EM_AARCH64 => decode_arm64_stub(file, section, address)?,
        _ => return None,
    };
    let relocation = relocations.find(stub.slot)?;
    // A function that only makes a tail call can look like a stub of 16 bytes.
    if elf.has_implied_sections && relocation.is_shared && stub.size != 8 {
        return None;
    }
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
    // A hash table, by which implied sections are measured, can leave out undefined symbols.
    if symbol_offset >= symbols.size && !elf.has_implied_sections {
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

/// How a stub refers to its slot: by the 32 bits that follow [`StubLayout::code`].
#[derive(Clone, Copy)]
enum Operand {
    /// The slot's distance from the next instruction.
    Slot,
    /// The index of the slot's relocation in `.rela.plt`.
    RelocationIndex,
}

/// One form of x86-64 stub. In its patterns, `?` stands for any byte.
struct StubLayout {
    size: u64,
    /// The bytes before the operand, and the first bytes after it.
    code: &'static [u8],
    rest: &'static [u8],
    operand: Operand,
}

const fn layout(size: u64, code: &'static [u8], rest: &'static [u8]) -> StubLayout {
    StubLayout { size, code, rest, operand: Operand::Slot }
}

/// The stubs of GNU ld, gold, lld and mold. `f3 0f 1e fa` is `endbr64`, `f2` is `bnd`, and `ff 25`
/// is `jmp *slot(%rip)`.
const X86_64_LAYOUTS: [StubLayout; 13] = [
    // Lazy binding: the jump, a `push` of the index, and a jump to the header.
    layout(16, b"\xff\x25", b"\x68????\xe9"),
    // Only the jump, and padding.
    layout(8, b"\xff\x25", b"\x66\x90"),
    layout(8, b"\xff\x25", b"\xcc\xcc"),
    layout(8, b"\xf2\xff\x25", b"\x90"),
    layout(16, b"\xf3\x0f\x1e\xfa\xff\x25", b""),
    layout(16, b"\xf3\x0f\x1e\xfa\xf2\xff\x25", b""),
    // mold passes the index in %r11d.
    layout(16, b"\xf3\x0f\x1e\xfa\x41\xbb????\xff\x25", b""),
    layout(16, b"\x41\xbb????\xff\x25", b""),
    // lld's retpolines load the slot into %r11, and then call or jump.
    layout(32, b"\x4c\x8b\x1d", b"\xe8????\xe9"),
    layout(16, b"\x4c\x8b\x1d", b"\xe9"),
    // The lazy half of a stub whose jump is in `.plt.sec`.
    StubLayout {
        operand: Operand::RelocationIndex,
        ..layout(16, b"\xf3\x0f\x1e\xfa\x68", b"\xe9")
    },
    StubLayout {
        operand: Operand::RelocationIndex,
        ..layout(16, b"\xf3\x0f\x1e\xfa\x68", b"\xf2\xe9")
    },
    // The jump, with any other padding.
    layout(16, b"\xff\x25", b""),
];

/// Returns what follows `pattern` in `code`, if that starts with it.
fn strip_pattern<'a>(code: &'a [u8], pattern: &[u8]) -> Option<&'a [u8]> {
    let (head, rest) = code.split_at_checked(pattern.len())?;
    head.iter().zip(pattern).all(|(byte, wanted)| byte == wanted || *wanted == b'?').then_some(rest)
}

/// Decodes the stub that holds `address`. Stubs are aligned to 8 bytes within their section.
fn decode_x86_64_stub(
    elf: &Elf,
    file: &dyn ReadAt,
    section: &Section,
    address: u64,
) -> Option<Stub> {
    let base = if elf.has_implied_sections { 0 } else { section.address };
    let last_start = address - (address - base) % 8;
    (0..4).find_map(|steps_back| {
        let start = last_start.checked_sub(8 * steps_back)?;
        let size_left = section.size - start.checked_sub(section.address)?;
        let code = read_code(file, section, start, size_left.min(16))?;
        let (layout, operand) = X86_64_LAYOUTS.iter().find_map(|layout| {
            let (operand, rest) = strip_pattern(&code, layout.code)?.split_first_chunk()?;
            strip_pattern(rest, layout.rest)?;
            let is_aligned = (start - base).is_multiple_of(layout.size.min(16));
            is_aligned.then_some((layout, i32::from_le_bytes(*operand)))
        })?;
        let slot = match layout.operand {
            Operand::Slot => {
                let next_instruction = start.wrapping_add(layout.code.len() as u64 + 4);
                next_instruction.wrapping_add_signed(operand.into())
            }
            Operand::RelocationIndex => slot_of_relocation(elf, file, operand as u32)?,
        };
        (address - start < layout.size).then_some(Stub { start, size: layout.size, slot })
    })
}

/// Returns the slot that the entry `index` of `.rela.plt` fills, which is its first field.
fn slot_of_relocation(elf: &Elf, file: &dyn ReadAt, index: u32) -> Option<u64> {
    let section = elf.section(".rela.plt")?;
    let distance = u64::from(index) * size_of::<Rela64<Endianness>>() as u64;
    let offset = section.offset.checked_add(distance).filter(|_| distance < section.size)?;
    Some(uint_from_le(&read_exact(file, offset, 8, 8).ok()?))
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

    /// Returns the names of the targets of all direct calls in the function `calls` of a library.
    fn names_of_called_stubs(flags: &[&str], removes_section_headers: bool) -> Vec<String> {
        let library = compile_library(SOURCE, flags);
        let listing = run("objdump", &["--disassemble=calls", library.path().to_str().unwrap()]);
        let mut file = std::fs::read(library.path()).unwrap();
        if removes_section_headers {
            file[0x28..0x30].fill(0);
        }
        let elf = Elf::parse(&file).unwrap();
        let symbols = ElfSymbols::load(&elf, &file);
        let name_of_target = |line: &str| {
            let target = line.split_once("\tcall")?.1.split_whitespace().next()?;
            let stub = symbols.function_at(&elf, &file, u64::from_str_radix(target, 16).ok()?)?;
            let last_byte = symbols.function_at(&elf, &file, stub.start + stub.size - 1);
            assert_eq!(last_byte.as_ref(), Some(&stub));
            String::from_utf8(stub.name.into()).ok()
        };
        listing.lines().filter_map(name_of_target).collect()
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_stubs_of_each_installed_linker_have_the_names_of_their_functions() {
        let layouts = [
            ("bfd", "-Wl,-z,noexecstack"),
            ("bfd", "-Wl,-z,ibtplt"),
            ("gold", "-Wl,-z,noexecstack"),
            ("lld", "-Wl,-z,noexecstack"),
            ("lld", "-Wl,-z,force-ibt"),
            ("lld", "-Wl,-z,retpolineplt"),
            ("mold", "-Wl,-z,noexecstack"),
            ("mold", "-Wl,-z,ibtplt"),
        ];
        for (linker, layout) in layouts {
            if std::process::Command::new(format!("ld.{linker}")).arg("-v").output().is_err() {
                continue;
            }
            for binding in ["-Wl,-z,lazy", "-Wl,-z,now"] {
                let flags = [&format!("-fuse-ld={linker}"), layout, binding];
                let names = names_of_called_stubs(&flags, false);
                assert_eq!(names, ["first@plt", "second@plt", "address_taken@plt"], "{flags:?}");
                let names = names_of_called_stubs(&flags, true);
                assert_eq!(names[..2], ["first@plt", "second@plt"], "{flags:?}");
            }
        }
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
