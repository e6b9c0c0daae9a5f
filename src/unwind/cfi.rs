//! Call frame information from `.eh_frame` or `.debug_frame`: for each instruction, how to find its
//! caller.

use super::arch::REGISTER_COUNT;
use crate::binaries::{Elf, HeapSize};
use crate::util::ReadAt;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, CommonInformationEntry, DebugFrame, EhFrame, EndianSlice,
    LittleEndian, UnwindContext, UnwindExpression, UnwindSection, Vendor,
};
use std::ops::Range;

const MAX_SECTION_BYTES: u64 = 64 << 20;
/// The writer runs an entry's instructions, so a forged entry must not be long.
const MAX_ENTRY_BYTES: usize = 64 << 10;
const MAX_EXPRESSION_BYTES: usize = 64;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// How to compute a value of the caller. The names are DWARF's, in which the CFA (canonical frame
/// address) is the caller's stack pointer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RegisterRule {
    Undefined,
    /// It is in memory, at this distance from the CFA.
    Offset(i64),
    /// It is the CFA plus this.
    ValOffset(i64),
    /// It is a register of the callee, plus `addend`.
    Register {
        register: u8,
        addend: i64,
    },
    /// It is in memory, at the address that this DWARF expression computes.
    Expression(Box<[u8]>),
    /// It is what this DWARF expression computes.
    ValExpression(Box<[u8]>),
}

/// A register that a function has changed, and how to recover the caller's value of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedRegister {
    pub register: u8,
    pub rule: RegisterRule,
}

/// How to get from one instruction to its caller: a row of DWARF's table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrameRule {
    pub cfa: RegisterRule,
    /// Registers that are not here keep their values.
    pub saved: Box<[SavedRegister]>,
    pub return_address_register: u8,
    /// Whether the caller was interrupted, so that its address is exact and no return address.
    pub is_signal_frame: bool,
}

impl FrameRule {
    /// Returns whether it says that the instruction has no caller.
    pub fn is_outermost(&self) -> bool {
        self.saved.contains(&SavedRegister {
            register: self.return_address_register,
            rule: RegisterRule::Undefined,
        })
    }
}

/// The sections that hold call frame information. They differ only in details of their headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CfiSection {
    #[default]
    EhFrame,
    DebugFrame,
}

/// Where the FDE (frame description entry) of one function is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct IndexEntry {
    /// The function's distance from [`Cfi::code_address`].
    start: u32,
    size: u32,
    fde_offset: u32,
}

/// One such section of a binary, in memory. The default has no rules.
#[derive(Debug, Default)]
pub struct Cfi {
    kind: CfiSection,
    bytes: Vec<u8>,
    section_address: u64,
    /// The address of the binary's first code.
    code_address: u64,
    is_arm64: bool,
    /// Sorted. It is built here because `-static` leaves out `.eh_frame_hdr`.
    index: Vec<IndexEntry>,
}

impl HeapSize for Cfi {
    fn heap_size(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.index)
    }
}

impl Cfi {
    /// Reads and indexes a section. What is missing or malformed has no rules.
    pub fn load(elf: &Elf, file: &dyn ReadAt, kind: CfiSection) -> Self {
        let name = match kind {
            CfiSection::EhFrame => ".eh_frame",
            CfiSection::DebugFrame => ".debug_frame",
        };
        let Some(section) = elf.section(name).filter(|_| elf.is_64_bit) else {
            return Self::default();
        };
        let mut cfi = Self {
            kind,
            bytes: section.read(file, MAX_SECTION_BYTES).unwrap_or_default(),
            section_address: section.address,
            code_address: elf.loads.iter().map(|load| load.address).min().unwrap_or(0),
            is_arm64: elf.machine == object::elf::EM_AARCH64,
            index: Vec::new(),
        };
        cfi.index = match kind {
            CfiSection::EhFrame => cfi.build_index(&cfi.eh_frame()),
            CfiSection::DebugFrame => cfi.build_index(&cfi.debug_frame()),
        };
        cfi
    }

    /// Returns the range of addresses of each function that has rules.
    pub fn covered_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.index.iter().map(|entry| {
            let start = self.code_address.saturating_add(entry.start.into());
            start..start.saturating_add(entry.size.into())
        })
    }

    /// Returns the rule for the instruction at an address of the file.
    pub fn rule_at(&self, address: u64, context: &mut UnwindContext<usize>) -> Option<FrameRule> {
        let distance = address.checked_sub(self.code_address)?;
        let after = self.index.partition_point(|entry| u64::from(entry.start) <= distance);
        let fde_offset = self.index[..after].last()?.fde_offset as usize;
        match self.kind {
            CfiSection::EhFrame => self.rule_in(&self.eh_frame(), fde_offset, address, context),
            CfiSection::DebugFrame => {
                self.rule_in(&self.debug_frame(), fde_offset, address, context)
            }
        }
    }

    fn rule_in<'a, S: UnwindSection<Bytes<'a>>>(
        &self,
        section: &S,
        fde_offset: usize,
        address: u64,
        context: &mut UnwindContext<usize>,
    ) -> Option<FrameRule> {
        let bases = self.base_addresses();
        let fde = section.fde_from_offset(&bases, fde_offset.into(), S::cie_from_offset).ok()?;
        let row = fde.unwind_info_for_address(section, &bases, context, address).ok()?;
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                RegisterRule::Register { register: followed_register(*register)?, addend: *offset }
            }
            CfaRule::Expression(expression) => {
                RegisterRule::ValExpression(copy_expression(section, expression)?)
            }
        };
        let mut saved = Vec::new();
        for (register, rule) in row.registers() {
            if let Some(register) = followed_register(*register)
                && *rule != gimli::RegisterRule::SameValue
            {
                let rule = convert_rule(section, rule).unwrap_or(RegisterRule::Undefined);
                saved.push(SavedRegister { register, rule });
            }
        }
        Some(FrameRule {
            cfa,
            saved: saved.into(),
            return_address_register: followed_register(fde.cie().return_address_register())?,
            is_signal_frame: fde.is_signal_trampoline(),
        })
    }

    fn vendor(&self) -> Vendor {
        if self.is_arm64 { Vendor::AArch64 } else { Vendor::Default }
    }

    fn eh_frame(&self) -> EhFrame<Bytes<'_>> {
        let mut section = EhFrame::new(&self.bytes, LittleEndian);
        section.set_address_size(8);
        section.set_vendor(self.vendor());
        section
    }

    fn debug_frame(&self) -> DebugFrame<Bytes<'_>> {
        let mut section = DebugFrame::new(&self.bytes, LittleEndian);
        section.set_address_size(8);
        section.set_vendor(self.vendor());
        section
    }

    fn base_addresses(&self) -> BaseAddresses {
        BaseAddresses::default().set_eh_frame(self.section_address)
    }

    fn build_index<'a, S: UnwindSection<Bytes<'a>>>(&self, section: &S) -> Vec<IndexEntry> {
        let bases = self.base_addresses();
        let mut entries = section.entries(&bases);
        let mut index = Vec::new();
        // Most FDEs share the CIE (common information entry) of the one before.
        let mut last_cie: Option<CommonInformationEntry<Bytes<'a>>> = None;
        while let Ok(Some(entry)) = entries.next() {
            let CieOrFde::Fde(partial) = entry else { continue };
            let parsed = partial.parse(|section, bases, offset| match &last_cie {
                Some(cie) if S::Offset::from(cie.offset()) == offset => Ok(cie.clone()),
                _ => Ok(last_cie.insert(section.cie_from_offset(bases, offset)?).clone()),
            });
            // In `.debug_frame`, a function that the linker has dropped is left at address 0.
            if let Ok(fde) = parsed
                && fde.entry_len() + fde.cie().entry_len() <= MAX_ENTRY_BYTES
                && fde.initial_address() != 0
                && let Ok(start) =
                    u32::try_from(fde.initial_address().wrapping_sub(self.code_address))
                && let Ok(size @ 1..) = u32::try_from(fde.len())
            {
                index.push(IndexEntry { start, size, fde_offset: fde.offset() as u32 });
            }
        }
        index.sort_unstable();
        index.shrink_to_fit();
        index
    }
}

/// Returns a register's number, if it is one that the unwinder follows.
fn followed_register(register: gimli::Register) -> Option<u8> {
    (usize::from(register.0) < REGISTER_COUNT).then_some(register.0 as u8)
}

fn copy_expression<'a>(
    section: &impl UnwindSection<Bytes<'a>>,
    expression: &UnwindExpression<usize>,
) -> Option<Box<[u8]>> {
    let code = expression.get(section).ok()?.0.slice();
    (code.len() <= MAX_EXPRESSION_BYTES).then(|| code.into())
}

fn convert_rule<'a>(
    section: &impl UnwindSection<Bytes<'a>>,
    rule: &gimli::RegisterRule<usize>,
) -> Option<RegisterRule> {
    use gimli::RegisterRule as Dwarf;
    Some(match rule {
        Dwarf::Offset(distance) => RegisterRule::Offset(*distance),
        Dwarf::ValOffset(distance) => RegisterRule::ValOffset(*distance),
        Dwarf::Register(other) => {
            RegisterRule::Register { register: followed_register(*other)?, addend: 0 }
        }
        Dwarf::Expression(expression) => {
            RegisterRule::Expression(copy_expression(section, expression)?)
        }
        Dwarf::ValExpression(expression) => {
            RegisterRule::ValExpression(copy_expression(section, expression)?)
        }
        _ => return None,
    })
}
