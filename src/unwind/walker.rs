//! Walking a copy of a stack from frame to frame.

use super::arch::{
    FRAME_POINTER, HAS_LINK_REGISTER, PROGRAM_COUNTER, SAMPLED_REGISTERS, vdso_signal_rule,
};
use super::cfi::{Cfi, FrameRule};
use super::recent_cache::RecentCache;
use super::registers::Registers;
use super::{Blocked, Stack, UnwindTables};
use super::{ElfLoader, Prerequisite};
use crate::attributed::AttributedSample;
use crate::binaries::{ImageKind, ImageRef, Vdso};
use crate::model::{MonotonicNs, StackEnd};
use crate::track::{Mapping, Maps};
use gimli::UnwindContext;
use std::sync::Arc;

const MAX_FRAMES: usize = 512;
/// The size of a generation of cached rules, which is just below one at which its table doubles.
const RULES_PER_GENERATION: usize = 14_000;

/// How to get from one instruction to its caller.
enum UnwindRule {
    Cfi(FrameRule),
    /// There is no rule, so the frame pointer is followed. Unless the code is known to keep one,
    /// that can skip a caller.
    FramePointer {
        is_known_to_be_kept: bool,
    },
}

impl UnwindRule {
    fn from_table(table: &Cfi, offset: u64, context: &mut UnwindContext<usize>) -> Self {
        match table.rule_at(offset, context) {
            Some(rule) => Self::Cfi(rule),
            None => Self::FramePointer { is_known_to_be_kept: table.has_frame_pointers() },
        }
    }
}

/// An instruction in a binary.
#[derive(PartialEq, Eq, Hash)]
struct RuleKey {
    content_hash: u64,
    offset: u64,
}

/// How a walk ended.
enum WalkEnd {
    Ended(StackEnd),
    /// A frame pointer led out of the copy. The kernel's own callchain may go on from there.
    LeftCopy,
}

/// The vDSO's code, with its table.
struct VdsoTable {
    code: &'static [u8],
    cfi: Cfi,
}

/// The builder of each sample's [`Stack`], with a cache of the rules that it has used.
pub struct Unwinder {
    tables: Arc<UnwindTables>,
    vdso: Option<VdsoTable>,
    /// `None` for records that are not from the running kernel.
    elf_loader: Option<Arc<ElfLoader>>,
    rules: RecentCache<RuleKey, UnwindRule>,
    context: UnwindContext<usize>,
    /// The user frames of the current walk.
    pcs: Vec<u64>,
}

impl Unwinder {
    /// Creates an unwinder that looks tables up in `tables`. Without `vdso`, it has no rules for
    /// that.
    pub fn new(tables: Arc<UnwindTables>, vdso: Option<&'static Vdso>) -> Self {
        let vdso =
            vdso.map(|Vdso { elf, bytes }| VdsoTable { code: bytes, cfi: Cfi::load(elf, bytes) });
        Self {
            tables,
            vdso,
            elf_loader: None,
            rules: RecentCache::new(RULES_PER_GENERATION),
            context: UnwindContext::new(),
            pcs: Vec::new(),
        }
    }

    /// Makes it leave out the user frames of samples inside `execve`, which are the old program's.
    pub fn with_elf_loader(self, elf_loader: Arc<ElfLoader>) -> Self {
        Self { elf_loader: Some(elf_loader), ..self }
    }

    /// Replaces `stack` with the frames of `sample`: from its copy of the user stack if it has one,
    /// and else from its callchain. After an error, `stack` has the callchain.
    #[inline]
    pub fn unwind(
        &mut self,
        sample: &AttributedSample<'_>,
        stack: &mut Stack,
    ) -> Result<(), Blocked> {
        stack.copy_callchain(sample.callchain);
        if let Some(elf_loader) = &self.elf_loader
            && elf_loader.is_in_exec(sample, stack)?
        {
            stack.set_user_frames(&[], StackEnd::Complete);
            return Ok(());
        }
        let address_space = sample.attribution.address_space.as_ref();
        let Some(address_space) = address_space.filter(|_| !sample.regs_and_stack.is_empty())
        else {
            return Ok(());
        };
        let has_only_registers = sample.regs_and_stack.len() == SAMPLED_REGISTERS.len() * 8;
        if HAS_LINK_REGISTER && has_only_registers {
            return self.add_leaf_caller(&address_space.maps, sample, stack);
        }
        let end = self.walk(&address_space.maps, sample)?;
        // The registers can be those of the interrupt, and the callchain has the precise address.
        if stack.kernel.is_empty()
            && let Some(&sampled @ 1..) = stack.user.first()
            && let Some(leaf) = self.pcs.first_mut()
        {
            *leaf = sampled;
        }
        match end {
            WalkEnd::Ended(end) => stack.set_user_frames(&self.pcs, end),
            // Go switches stacks, and a deep stack does not fit in the copy. If the kernel found
            // the same frames this far, its further ones are kept.
            WalkEnd::LeftCopy if stack.user.starts_with(&self.pcs) => {}
            WalkEnd::LeftCopy => stack.set_user_frames(&self.pcs, StackEnd::Truncated),
        }
        Ok(())
    }

    /// Adds the caller of the innermost user frame to a callchain, if only the link register has
    /// it.
    ///
    /// The kernel follows frame records. A leaf function makes none, and any other has none yet in
    /// its first instructions. Elsewhere the register is stale, which only the table can tell.
    pub(super) fn add_leaf_caller(
        &mut self,
        maps: &Maps<ImageRef>,
        sample: &AttributedSample<'_>,
        stack: &mut Stack,
    ) -> Result<(), Blocked> {
        let Some(registers) = Registers::from_sample(sample.regs_and_stack) else { return Ok(()) };
        let pc = registers.get(PROGRAM_COUNTER).unwrap_or_default();
        let Some(mapping) = maps.find(pc).filter(|_| !stack.user.is_empty()) else { return Ok(()) };
        if let Some(pin) = Prerequisite::claim_pin(sample.attribution.task.id, mapping) {
            return Err(Blocked::Needs(pin));
        }
        if let UnwindRule::Cfi(rule) = self.rule_at(mapping, pc, sample.time)?
            && let Some(return_address) = registers.unsaved_return_address(rule)
            && stack.user.get(1) != Some(&(return_address - 1))
        {
            stack.user.insert(1, return_address - 1);
        }
        Ok(())
    }

    /// Fills `self.pcs` with the sampled address, and then the last byte of each call.
    fn walk(
        &mut self,
        maps: &Maps<ImageRef>,
        sample: &AttributedSample<'_>,
    ) -> Result<WalkEnd, Blocked> {
        const TRUNCATED: WalkEnd = WalkEnd::Ended(StackEnd::Truncated);
        self.pcs.clear();
        let Some(mut registers) = Registers::from_sample(sample.regs_and_stack) else {
            return Ok(TRUNCATED);
        };
        let mut pc = registers.get(PROGRAM_COUNTER).unwrap_or_default();
        let mut end_if_outermost = StackEnd::Complete;
        while self.pcs.len() < MAX_FRAMES {
            self.pcs.push(pc);
            let Some(mapping) = maps.find(pc) else { break };
            if let Some(pin) = Prerequisite::claim_pin(sample.attribution.task.id, mapping) {
                return Err(Blocked::Needs(pin));
            }
            let mut is_return_address = true;
            let caller_pc = match self.rule_at(mapping, pc, sample.time)? {
                UnwindRule::Cfi(rule) => {
                    is_return_address = !rule.is_signal_frame;
                    let Some(caller_pc) = registers.step_by_rule(rule) else { break };
                    caller_pc
                }
                UnwindRule::FramePointer { .. } if registers.get(FRAME_POINTER) == Some(0) => {
                    return Ok(WalkEnd::Ended(StackEnd::Unknown));
                }
                UnwindRule::FramePointer { is_known_to_be_kept } => {
                    if !is_known_to_be_kept {
                        end_if_outermost = StackEnd::Unknown;
                    }
                    let Some(caller_pc) = registers.step_by_frame_pointer() else {
                        return Ok(WalkEnd::LeftCopy);
                    };
                    caller_pc
                }
            };
            if caller_pc == 0 {
                return Ok(WalkEnd::Ended(end_if_outermost));
            }
            pc = caller_pc - u64::from(is_return_address);
        }
        Ok(TRUNCATED)
    }

    fn rule_at(
        &mut self,
        mapping: &Mapping<ImageRef>,
        pc: u64,
        time: MonotonicNs,
    ) -> Result<&UnwindRule, Blocked> {
        const NO_TABLE: UnwindRule = UnwindRule::FramePointer { is_known_to_be_kept: false };
        let image = mapping.image.state_at(time);
        let binary = match (image.pin_result, &mapping.image.kind) {
            (Some(Ok(binary)), _) => Some(binary),
            (_, ImageKind::Vdso) => None,
            (_, ImageKind::Jit { .. }) => {
                return Ok(&UnwindRule::FramePointer { is_known_to_be_kept: true });
            }
            _ => return Ok(&UnwindRule::FramePointer { is_known_to_be_kept: false }),
        };
        let offset = mapping.offset_of(pc);
        let key = RuleKey { content_hash: image.content_hash, offset };
        self.rules.get_or_try_insert(key, || {
            Ok(match (binary, &self.vdso) {
                (Some(binary), _) => match self.tables.get(binary, time)? {
                    Some(table) => {
                        UnwindRule::from_table(table.get(time), offset, &mut self.context)
                    }
                    None => NO_TABLE,
                },
                (None, Some(vdso)) => match vdso_signal_rule(vdso.code, offset) {
                    Some(rule) => UnwindRule::Cfi(rule),
                    None => UnwindRule::from_table(&vdso.cfi, offset, &mut self.context),
                },
                (None, None) => NO_TABLE,
            })
        })
    }
}
