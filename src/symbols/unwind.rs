//! Walks a copy of a stack. Runs on the writer, and does no I/O: a table that is not in memory is asked for.
//!
//! framehop is not used because it cannot pass a signal frame, and falls back to frame pointers without saying so.

use super::cache::Cached;
use super::cfi::{REGISTERS, Recover, Rule};
use super::library::VDSO;
use super::{Cfi, Held, ImageRef, Source};
use crate::clock::{self, SECOND};
use crate::format::root;
use crate::records::words;
use crate::ring::STACK_REGISTERS;
use crate::sys::lock;
use crate::track::{Mapping, Maps};
use foldhash::HashMap;
use gimli::{EndianSlice, EvaluationResult, LittleEndian, UnwindContext, Value};
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock, Mutex, Weak};

const RETRY: u64 = 90 * SECOND;
const DEEPEST_STACK: usize = 512;
/// Just below a size at which the table doubles.
const MOST_RULES: usize = 14_000;
const IS_ARM: bool = cfg!(target_arch = "aarch64");

/// DWARF's numbers for the registers of a sample, in the kernel's order.
const SAMPLED: &[u8] = if IS_ARM {
    &[29, 30, 31, 32]
} else {
    &[0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15]
};
const FRAME_POINTER: u8 = if IS_ARM { 29 } else { 6 };
const STACK_POINTER: u8 = if IS_ARM { 31 } else { 7 };
const INSTRUCTION: u8 = if IS_ARM { 32 } else { 16 };
const LINK: u8 = 30;
/// Arm signs return addresses in their upper bits.
const ADDRESS_MASK: u64 = if IS_ARM { (1 << 48) - 1 } else { u64::MAX };
const _: () = assert!(SAMPLED.len() == STACK_REGISTERS.count_ones() as usize);

static VDSO_TABLE: LazyLock<Cfi> =
    LazyLock::new(|| VDSO.as_ref().map(|(elf, bytes)| Cfi::load(elf, bytes)).unwrap_or_default());

#[derive(Debug)]
enum TableState {
    /// The cache owns it, and may have dropped it.
    Lent(Weak<Cached<Cfi>>),
    Kept(Arc<Cached<Cfi>>),
    /// Since then. A job that was refused never ends it.
    Loading(u64),
}

/// A held binary's table.
#[derive(Debug)]
pub struct TableSlot(Mutex<TableState>);

impl Default for TableSlot {
    fn default() -> Self {
        Self(TableState::Lent(Weak::new()).into())
    }
}

impl TableSlot {
    pub fn lend(&self, table: &Arc<Cached<Cfi>>) {
        *lock(&self.0) = TableState::Lent(Arc::downgrade(table));
    }

    pub fn keep(&self, table: Arc<Cached<Cfi>>) {
        *lock(&self.0) = TableState::Kept(table);
    }
}

/// How a walk ended.
#[derive(Debug)]
pub enum Unwound {
    /// With the stack's root.
    Ended(u32),
    /// A frame pointer led out of the copy. The kernel's own chain can go on from there.
    LeftTheCopy,
    /// Somebody must load this binary's table.
    Needs(Arc<Held>),
    /// A table is still being loaded.
    Waiting,
}

enum Step {
    Rule(Rule),
    FramePointer { is_promised: bool },
}

#[derive(Clone, Copy)]
struct Machine<'a> {
    values: [u64; REGISTERS],
    /// One bit for each register.
    known: u64,
    stack: &'a [u8],
    stack_start: u64,
}

impl Machine<'_> {
    fn get(&self, register: u8) -> Option<u64> {
        self.values.get(usize::from(register)).copied().filter(|_| self.known >> register & 1 != 0)
    }

    fn set(&mut self, register: u8, value: Option<u64>) {
        self.values[usize::from(register)] = value.unwrap_or(0);
        self.known = self.known & !(1 << register) | u64::from(value.is_some()) << register;
    }

    fn memory(&self, address: u64) -> Option<u64> {
        let at = usize::try_from(address.checked_sub(self.stack_start)?).ok()?;
        Some(u64::from_le_bytes(*self.stack.get(at..)?.first_chunk()?))
    }

    fn evaluate(&self, code: &[u8], base: Option<u64>) -> Option<u64> {
        let encoding =
            gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
        let mut evaluation =
            gimli::Expression(EndianSlice::new(code, LittleEndian)).evaluation(encoding);
        evaluation.set_max_iterations(64);
        base.into_iter().for_each(|base| evaluation.set_initial_value(base));
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => {
                    return evaluation.value_result()?.to_u64(u64::MAX).ok();
                }
                EvaluationResult::RequiresRegister { register, .. } => evaluation
                    .resume_with_register(Value::Generic(self.get(register.0.try_into().ok()?)?)),
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(self.memory(address)?))
                }
                _ => return None,
            };
        }
    }

    #[inline]
    fn recover(&self, how: &Recover, base: Option<u64>) -> Option<u64> {
        match how {
            Recover::Lost => None,
            Recover::SavedAt(distance) => self.memory(base?.wrapping_add_signed(*distance)),
            Recover::BasePlus(distance) => Some(base?.wrapping_add_signed(*distance)),
            Recover::RegisterPlus(register, distance) => {
                Some(self.get(*register)?.wrapping_add_signed(*distance))
            }
            Recover::SavedAtExpression(code) => self.memory(self.evaluate(code, base)?),
            Recover::Expression(code) => self.evaluate(code, base),
        }
    }

    /// Becomes the caller. Gives its instruction's address, which is zero for the outermost frame.
    fn follow_rule(&mut self, rule: &Rule) -> Option<u64> {
        if rule.registers.contains(&(rule.return_register, Recover::Lost)) {
            return Some(0);
        }
        let (callee, base) = (*self, self.recover(&rule.base, None)?);
        self.set(STACK_POINTER, Some(base));
        for (register, how) in &rule.registers {
            // In an epilogue the rules still name slots that were popped, and so lie below the copy.
            let is_popped = matches!(how, Recover::SavedAt(distance) if base.wrapping_add_signed(*distance) < self.stack_start);
            if !is_popped {
                self.set(*register, callee.recover(how, Some(base)));
            }
        }
        let address = self.get(rule.return_register)? & ADDRESS_MASK;
        // Only a leaf can have no frame, and only a signal can change stacks.
        let progress = (base, address) != (callee.get(STACK_POINTER)?, callee.get(INSTRUCTION)?);
        (rule.is_signal || (progress && base >= callee.get(STACK_POINTER)?)).then_some(address)
    }

    fn follow_frame_pointer(&mut self) -> Option<u64> {
        let frame =
            self.get(FRAME_POINTER).filter(|&frame| Some(frame) >= self.get(STACK_POINTER))?;
        let (saved, address) = (self.memory(frame)?, self.memory(frame.checked_add(8)?)?);
        self.known = 0;
        self.set(FRAME_POINTER, Some(saved));
        self.set(STACK_POINTER, frame.checked_add(16));
        Some(address & ADDRESS_MASK)
    }
}

/// Arm's return from a signal handler has no entry in the vDSO, so the kernel's `rt_sigframe` is spelled out.
fn arm_signal_rule(offset: u64) -> Option<Rule> {
    const SIGRETURN: [u8; 8] = [0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];
    const SAVED_REGISTERS: i64 = 128 + 176 + 8;
    let code = &VDSO.as_ref().filter(|_| IS_ARM)?.1;
    // As a caller it is looked up one byte early, and as a leaf at either instruction.
    let is_at =
        |start: u64| code.get(start as usize..).is_some_and(|code| code.starts_with(&SIGRETURN));
    [offset + 1, offset, offset.saturating_sub(4)].into_iter().any(is_at).then(|| Rule {
        base: Recover::RegisterPlus(STACK_POINTER, 0),
        registers: [FRAME_POINTER, LINK, STACK_POINTER, INSTRUCTION]
            .map(|register| (register, Recover::SavedAt(SAVED_REGISTERS + 8 * i64::from(register))))
            .into(),
        return_register: INSTRUCTION,
        is_signal: true,
    })
}

#[derive(Default)]
pub struct Unwinder {
    /// By contents and offset.
    steps: HashMap<(u64, u64), Step>,
    context: UnwindContext<usize>,
}

impl Unwinder {
    fn step_at(&mut self, mapping: &Mapping<ImageRef>, address: u64) -> Result<&Step, Unwound> {
        let ((_, contents), capture) = mapping.image.identify();
        let held = match (capture, &mapping.image.source) {
            (Some(Ok(held)), _) => Some(held),
            (_, Source::Vdso) => None,
            (_, Source::Jit { .. }) => return Ok(&Step::FramePointer { is_promised: true }),
            _ => return Ok(&Step::FramePointer { is_promised: false }),
        };
        if self.steps.len() >= MOST_RULES {
            self.steps.clear();
        }
        let offset = (address - mapping.start).wrapping_add(mapping.offset);
        let vacancy = match self.steps.entry((contents, offset)) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let mut look_up = |table: &Cfi| {
            table
                .rule_at(offset, &mut self.context)
                .map_or(Step::FramePointer { is_promised: table.is_go }, Step::Rule)
        };
        let Some(held) = held else {
            return Ok(vacancy
                .insert(arm_signal_rule(offset).map_or_else(|| look_up(&VDSO_TABLE), Step::Rule)));
        };
        let mut state = lock(&held.unwind_table.0);
        let table = match &*state {
            TableState::Loading(since) if clock::now() < since + RETRY => {
                return Err(Unwound::Waiting);
            }
            TableState::Loading(_) => None,
            TableState::Kept(table) => Some(table.clone()),
            TableState::Lent(table) => table.upgrade(),
        };
        let Some(table) = table else {
            *state = TableState::Loading(clock::now());
            return Err(Unwound::Needs(held.clone()));
        };
        Ok(vacancy.insert(look_up(table.get())))
    }

    /// Fills `sites` with the sampled address and then the last byte of each call, as far as the walk gets.
    /// `state` is a sample's registers and then its copy of the stack.
    pub fn unwind(&mut self, maps: &Maps<ImageRef>, state: &[u8], sites: &mut Vec<u64>) -> Unwound {
        sites.clear();
        let Some((registers, stack)) = state.split_at_checked(SAMPLED.len() * 8) else {
            return Unwound::Ended(root::CUT);
        };
        let mut machine = Machine { values: [0; REGISTERS], known: 0, stack, stack_start: 0 };
        SAMPLED
            .iter()
            .zip(words(registers))
            .for_each(|(&register, value)| machine.set(register, Some(value)));
        machine.stack_start = machine.values[usize::from(STACK_POINTER)];
        let (mut site, mut end) = (machine.values[usize::from(INSTRUCTION)], root::COMPLETE);
        while sites.len() < DEEPEST_STACK {
            sites.push(site);
            let Some(mapping) = maps.find(site) else { break };
            let (address, is_exact) = match self.step_at(mapping, site) {
                Err(outcome) => return outcome,
                Ok(Step::Rule(rule)) => (machine.follow_rule(rule), rule.is_signal),
                Ok(_) if machine.get(FRAME_POINTER) == Some(0) => {
                    return Unwound::Ended(root::OPEN);
                }
                Ok(Step::FramePointer { is_promised }) => {
                    // Code that keeps no frame pointer would be skipped, so the stack cannot be called whole.
                    end = if *is_promised { end } else { root::OPEN };
                    let Some(address) = machine.follow_frame_pointer() else {
                        return Unwound::LeftTheCopy;
                    };
                    (Some(address), false)
                }
            };
            match address {
                None => break,
                Some(0) => return Unwound::Ended(end),
                Some(address) => site = address - u64::from(!is_exact),
            }
            machine.set(INSTRUCTION, address);
        }
        Unwound::Ended(root::CUT)
    }
}
