//! `.eh_frame`: for each instruction, how to find its caller's registers.

use super::cache::Weighed;
use super::elf::Elf;
use crate::format::ReadAt;
use crate::format::entries::Load;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameOffset, EndianSlice, LittleEndian,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Vendor,
};

const LARGEST_SECTION: u64 = 64 << 20;
/// The writer runs an entry's instructions, so a forged one must not be long.
const LARGEST_ENTRY: usize = 64 << 10;
const LONGEST_EXPRESSION: usize = 64;
/// DWARF's numbers of the registers that are followed are below this.
pub const REGISTERS: usize = 33;

type Section<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;

/// How a value is worked out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Recover {
    Lost,
    /// In memory, at this distance from the frame's base.
    SavedAt(i64),
    /// The frame's base plus this.
    BasePlus(i64),
    RegisterPlus(u8, i64),
    SavedAtExpression(Box<[u8]>),
    Expression(Box<[u8]>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// The canonical frame address, which is the caller's stack pointer.
    pub base: Recover,
    /// Registers that are not here keep their values.
    pub registers: Box<[(u8, Recover)]>,
    pub return_register: u8,
    /// Whether the caller was interrupted, so that its address is exact and no return address.
    pub is_signal: bool,
}

#[derive(Debug, Default)]
pub struct Cfi {
    bytes: Vec<u8>,
    address: u64,
    loads: Vec<Load>,
    is_arm: bool,
    /// Go has frame pointers everywhere, and no entries.
    pub is_go: bool,
    /// Each entry's first address, less the section's, and its offset. `-static` leaves out `.eh_frame_hdr`.
    index: Vec<(i32, u32)>,
}

impl Weighed for Cfi {
    fn memory(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.index)
    }
}

impl Cfi {
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Self {
        let mut cfi = Self {
            is_arm: elf.machine == object::elf::EM_AARCH64,
            is_go: elf.is_go(),
            ..Self::default()
        };
        let Some(section) = elf.section(".eh_frame").filter(|_| elf.is_64_bit) else { return cfi };
        (cfi.bytes, cfi.address, cfi.loads) = (
            section.read(file, LARGEST_SECTION).unwrap_or_default(),
            section.address,
            elf.loads.clone(),
        );
        let (section, bases) = cfi.section();
        let (mut entries, mut index, mut last_cie) = (section.entries(&bases), Vec::new(), None);
        while let Ok(Some(entry)) = entries.next() {
            let CieOrFde::Fde(partial) = entry else { continue };
            let parsed = partial.parse(|section, bases, offset| match &last_cie {
                Some((known, cie)) if *known == offset => Ok(Clone::clone(cie)),
                _ => section
                    .cie_from_offset(bases, offset)
                    .inspect(|cie| last_cie = Some((offset, cie.clone()))),
            });
            if let Ok(entry) = parsed
                && entry.entry_len() + entry.cie().entry_len() <= LARGEST_ENTRY
                && let Ok(start) =
                    i32::try_from(entry.initial_address().wrapping_sub(cfi.address) as i64)
            {
                index.push((start, entry.offset() as u32));
            }
        }
        index.sort_unstable();
        index.shrink_to_fit();
        Self { index, ..cfi }
    }

    fn section(&self) -> (Section<'_>, BaseAddresses) {
        let mut section = EhFrame::new(&self.bytes, LittleEndian);
        section.set_address_size(8);
        section.set_vendor(if self.is_arm { Vendor::AArch64 } else { Vendor::Default });
        (section, BaseAddresses::default().set_eh_frame(self.address))
    }

    /// The rule for the instruction at an offset in the file.
    pub fn rule_at(&self, offset: u64, context: &mut UnwindContext<usize>) -> Option<Rule> {
        let address = Load::address_of(&self.loads, offset)?;
        let distance = address.wrapping_sub(self.address) as i64;
        let after = self.index.partition_point(|entry| i64::from(entry.0) <= distance);
        let (section, bases) = self.section();
        let entry = EhFrameOffset(self.index[..after].last()?.1 as usize);
        let entry = section.fde_from_offset(&bases, entry, Section::cie_from_offset).ok()?;
        let row = entry.unwind_info_for_address(&section, &bases, context, address).ok()?;
        let code = |expression: &UnwindExpression<usize>| -> Option<Box<[u8]>> {
            Some(
                expression
                    .get(&section)
                    .ok()
                    .filter(|code| code.0.len() <= LONGEST_EXPRESSION)?
                    .0
                    .slice()
                    .into(),
            )
        };
        let followed = |register: gimli::Register| {
            (usize::from(register.0) < REGISTERS).then_some(register.0 as u8)
        };
        let recover = |rule: &RegisterRule<usize>| match rule {
            RegisterRule::Offset(distance) => Some(Recover::SavedAt(*distance)),
            RegisterRule::ValOffset(distance) => Some(Recover::BasePlus(*distance)),
            RegisterRule::Register(other) => Some(Recover::RegisterPlus(followed(*other)?, 0)),
            RegisterRule::Expression(expression) => {
                code(expression).map(Recover::SavedAtExpression)
            }
            RegisterRule::ValExpression(expression) => code(expression).map(Recover::Expression),
            _ => None,
        };
        let changed = row.registers().filter(|(_, rule)| *rule != RegisterRule::SameValue);
        Some(Rule {
            base: match row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => {
                    Recover::RegisterPlus(followed(*register)?, *offset)
                }
                CfaRule::Expression(expression) => Recover::Expression(code(expression)?),
            },
            registers: changed
                .filter_map(|(register, rule)| {
                    Some((followed(*register)?, recover(rule).unwrap_or(Recover::Lost)))
                })
                .collect(),
            return_register: followed(entry.cie().return_address_register())?,
            is_signal: entry.is_signal_trampoline(),
        })
    }
}
