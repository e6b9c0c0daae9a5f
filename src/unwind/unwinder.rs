//! Choosing how a sample's frames are found: from its callchain, or by a [`Walk`] of its stack.

use super::ahead::AheadUnwinder;
use super::arch::{HAS_LINK_REGISTER, PROGRAM_COUNTER, SAMPLED_REGISTERS};
use super::placing::{SampledState, place};
use super::registers::Registers;
use super::rule::UnwindRule;
use super::rules::Rules;
use super::runtimes::{PendingReadings, ProcessRuntimes, Runtimes};
use super::walk::Walk;
use super::{Blocked, ElfLoader, Prerequisite, Stack, UnwindTables};
use crate::attributed::{AttributedRun, AttributedSample};
use crate::binaries::{ImageRef, Vdso};
use crate::managed::language_of_file;
use crate::model::{
    EventId, Language, ManagedReading, MissingFrames, MonotonicNs, PromptReading, StackEnd,
};
use crate::track::Maps;
use std::sync::Arc;

/// The builder of each sample's [`Stack`].
pub struct Unwinder {
    pub(super) finder: FrameFinder,
    pub(super) ahead: AheadUnwinder,
    /// `None` unless managed frames are wanted.
    runtimes: Option<Runtimes>,
}

/// What is known of the runtimes in one sample's process.
pub struct SampleRuntimes<'a> {
    pub process: &'a mut ProcessRuntimes,
    pub pending: &'a PendingReadings,
}

/// What one thread needs to find frames.
pub struct FrameFinder {
    rules: Rules,
    /// `None` for records that are not from the running kernel.
    elf_loader: Option<Arc<ElfLoader>>,
    /// The user frames of the current walk.
    pcs: Vec<u64>,
    /// Their stack pointers, as far as those are known.
    stack_pointers: Vec<u64>,
}

impl Unwinder {
    /// Creates an unwinder that looks tables up in `tables`. Without `vdso`, it has no rules for
    /// that.
    pub fn new(tables: Arc<UnwindTables>, vdso: Option<&'static Vdso>) -> Self {
        let finder = FrameFinder::new(Rules::new(tables, vdso), None);
        Self { finder, ahead: AheadUnwinder::default(), runtimes: None }
    }

    /// Makes it leave out the user frames of samples inside `execve`, which are the old program's.
    pub fn with_elf_loader(mut self, elf_loader: Arc<ElfLoader>) -> Self {
        self.finder.elf_loader = Some(elf_loader);
        self
    }

    /// Lets it [unwind ahead](Self::unwind_ahead) on `count` threads. It must be set last.
    pub fn with_threads(self, count: usize) -> Self {
        let copy =
            |_| FrameFinder::new(self.finder.rules.fresh_copy(), self.finder.elf_loader.clone());
        Self { ahead: AheadUnwinder::new((0..count).map(copy).collect()), ..self }
    }

    /// Returns whether it has threads to unwind ahead on.
    pub fn can_unwind_ahead(&self) -> bool {
        self.ahead.is_enabled()
    }

    /// Finds the frames that [`Self::unwind`] is likely to be asked for next. Returns what the
    /// caller must have loaded.
    pub fn unwind_ahead(&mut self, runs: &[AttributedRun]) -> Vec<Prerequisite> {
        self.ahead.unwind(runs, self.runtimes.as_mut())
    }

    /// Makes it add managed frames. The samples of `clock_events` can have prompt readings.
    pub fn with_runtimes(self, clock_events: Vec<EventId>) -> Self {
        Self { runtimes: Some(Runtimes::new(clock_events)), ..self }
    }

    /// Returns the readings that wait for their samples, if it adds managed frames.
    pub fn pending_readings(&mut self) -> Option<&mut PendingReadings> {
        Some(&mut self.runtimes.as_mut()?.pending)
    }

    /// Forgets what no sample from `time` on needs.
    pub fn evict(&mut self, time: MonotonicNs) {
        self.ahead.clear();
        if let Some(runtimes) = &mut self.runtimes {
            runtimes.evict(time);
        }
    }

    /// Replaces `stack` with the frames of `sample`: from its copy of the user stack if it has one,
    /// and else from its callchain. After an error, `stack` has the callchain.
    #[inline]
    pub fn unwind(
        &mut self,
        sample: &AttributedSample<'_>,
        stack: &mut Stack,
    ) -> Result<(), Blocked> {
        match self.ahead.take(sample) {
            Some(found) => *stack = found,
            None => self.unwind_with(sample, None, stack)?,
        }
        Ok(())
    }

    /// Like [`Self::unwind`], for a thread whose managed frames may have been read with its stack.
    #[inline]
    pub fn unwind_with(
        &mut self,
        sample: &AttributedSample<'_>,
        reading: Option<&ManagedReading>,
        stack: &mut Stack,
    ) -> Result<(), Blocked> {
        let space =
            sample.attribution.address_space.as_ref().filter(|_| !sample.regs_and_stack.is_empty());
        let runtimes =
            self.runtimes.as_mut().zip(space).map(|(Runtimes { processes, pending }, space)| {
                SampleRuntimes { process: processes.get(sample, space), pending }
            });
        self.finder.find(sample, reading, runtimes, stack)
    }
}

impl FrameFinder {
    fn new(rules: Rules, elf_loader: Option<Arc<ElfLoader>>) -> Self {
        Self { rules, elf_loader, pcs: Vec::new(), stack_pointers: Vec::new() }
    }

    /// Does the work of [`Unwinder::unwind_with`].
    #[inline]
    pub fn find(
        &mut self,
        sample: &AttributedSample<'_>,
        reading: Option<&ManagedReading>,
        runtimes: Option<SampleRuntimes<'_>>,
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
        if HAS_LINK_REGISTER && has_only_registers && !sample.has_only_sp_and_pc {
            return self.add_leaf_caller(&address_space.maps, sample, stack);
        }
        let Some(mut registers) = Registers::from_sample(sample.regs_and_stack) else {
            return Ok(());
        };
        if sample.has_only_sp_and_pc {
            registers.keep_only_sp_and_pc();
        }
        self.pcs.clear();
        self.stack_pointers.clear();
        let (process, pending) = runtimes.map(|it| (it.process, it.pending)).unzip();
        let prompt_language = process.as_ref().and_then(|process| process.prompt_language);
        let walk = Walk {
            sample,
            maps: &address_space.maps,
            rules: &mut self.rules,
            callchain: &stack.user,
            pcs: &mut self.pcs,
            stack_pointers: &mut self.stack_pointers,
            java: process.and_then(|process| process.java.as_mut()),
            has_v8: prompt_language == Some(Language::JavaScript),
            managed: &mut stack.managed,
        };
        let end = walk.run(registers).inspect_err(|_| stack.managed.clear())?;
        // The registers can be those of the interrupt, and the callchain has the precise address.
        if stack.kernel.is_empty()
            && let Some(&sampled @ 1..) = stack.user.first()
            && let Some(leaf) = self.pcs.first_mut()
        {
            *leaf = sampled;
        }
        stack.set_user_frames(&self.pcs, end);
        if let Some(language) = prompt_language.filter(|_| stack.managed.language.is_none())
            && let Some(pending) = pending
            && let Err(missing) =
                self.add_read_frames(sample, &registers, language, reading, pending, stack)
        {
            let is_in_runtime = |&pc: &u64| {
                let mapping = address_space.maps.find(pc);
                mapping.is_some_and(|it| language_of_file(&it.image.path) == Some(missing.language))
            };
            stack.managed.missing = stack.user.iter().any(is_in_runtime).then_some(missing);
        }
        Ok(())
    }

    /// Adds the frames of `reading`, or else those that were read right after `sample`.
    fn add_read_frames(
        &self,
        sample: &AttributedSample<'_>,
        registers: &Registers<'_>,
        language: Language,
        reading: Option<&ManagedReading>,
        pending: &PendingReadings,
        stack: &mut Stack,
    ) -> Result<(), MissingFrames> {
        let (copy, sp) = registers.copy();
        let pc = registers.get(PROGRAM_COUNTER).unwrap_or_default();
        let reading = match (reading, pending.find(sample, pc, sp)) {
            (Some(reading), _) | (_, Some(PromptReading { frames: Some(reading), .. })) => reading,
            (None, Some(_)) => return Ok(()),
            (None, None) => {
                return Err(MissingFrames::new(language, pending.explain_absence(sample)));
            }
        };
        let read = reading.as_ref().map_err(|&missing| missing)?;
        let sampled = SampledState {
            regs_and_stack: sample.regs_and_stack,
            copy,
            stack_pointers: &self.stack_pointers,
        };
        place(read, &sampled, stack).map_err(|cause| MissingFrames::new(read.language, cause))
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
        let return_address = match self.rules.get(sample, mapping, pc)? {
            UnwindRule::Cfi(rule) => registers.unsaved_return_address(rule),
            UnwindRule::Go(rule) if rule.frame_bytes == 0 => {
                registers.unsaved_return_address(&super::arch::link_register_rule())
            }
            _ => None,
        };
        if let Some(return_address) = return_address
            && stack.user.get(1) != Some(&(return_address - 1))
        {
            stack.user.insert(1, return_address - 1);
        }
        Ok(())
    }
}
