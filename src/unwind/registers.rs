//! The registers of one frame, and the step from a frame to its caller.

use super::arch::{
    FRAME_POINTER, LINK_REGISTER, PROGRAM_COUNTER, REGISTER_COUNT, SAMPLED_REGISTERS,
    STACK_POINTER, strip_signature,
};
use super::cfi::{FrameRule, RegisterRule, SavedRegister};
use super::rule::CallersFramePointer;
use crate::model::Truncation;
use crate::records::words;
use gimli::{EndianSlice, EvaluationResult, LittleEndian, Value};

/// A frame pointer or stack pointer that is further away than this is not on the same stack.
const MAX_FRAME_BYTES: u64 = 1 << 20;
/// A copy above this size is as large as the kernel makes any, since a record has at most 64 KiB.
const LARGEST_COPY_BYTES: u64 = 60 << 10;
const MIN_PAGE_BYTES: u64 = 4096;
const MAX_FRAME_RECORDS: usize = 1024;
const MAX_EXPRESSION_STEPS: u32 = 64;

/// The registers of one frame, as far as they are known, with the copy of the stack.
#[derive(Clone, Copy)]
pub struct Registers<'a> {
    values: [u64; REGISTER_COUNT],
    /// One bit for each register whose value is known.
    known_mask: u64,
    stack: &'a [u8],
    /// The address of the first byte of `stack`, which is the sampled stack pointer.
    stack_address: u64,
}

/// Returns the registers of a sample in which all but these two are zero.
pub fn registers_of_sp_and_pc(sp: u64, pc: u64) -> Vec<u8> {
    let value_of = |&register: &u8| match register {
        STACK_POINTER => sp,
        PROGRAM_COUNTER => pc,
        _ => 0,
    };
    SAMPLED_REGISTERS.iter().map(value_of).flat_map(u64::to_ne_bytes).collect()
}

impl<'a> Registers<'a> {
    /// Returns the innermost frame of a sample, from its registers followed by its copy of the
    /// stack.
    pub fn from_sample(regs_and_stack: &'a [u8]) -> Option<Self> {
        let (sampled, stack) = regs_and_stack.split_at_checked(SAMPLED_REGISTERS.len() * 8)?;
        let mut registers =
            Self { values: [0; REGISTER_COUNT], known_mask: 0, stack, stack_address: 0 };
        for (&register, value) in SAMPLED_REGISTERS.iter().zip(words(sampled)) {
            registers.set(register, Some(value));
        }
        registers.stack_address = registers.get(STACK_POINTER)?;
        Some(registers)
    }

    /// Returns the copy of the stack, with the address of its first byte.
    pub fn copy(&self) -> (&'a [u8], u64) {
        (self.stack, self.stack_address)
    }

    /// Forgets all registers but the stack pointer and the program counter.
    pub fn keep_only_sp_and_pc(&mut self) {
        self.known_mask &= 1 << STACK_POINTER | 1 << PROGRAM_COUNTER;
    }

    /// Sets the frame pointer of a frame whose return address is `bytes` above the stack pointer.
    pub fn set_frame_pointer_by_size(&mut self, bytes: u32) {
        let return_slot = self.get(STACK_POINTER).map(|sp| sp.wrapping_add(bytes.into()));
        self.set(FRAME_POINTER, return_slot.map(|slot| slot.wrapping_sub(8)));
    }

    /// Returns the value of a register, if it is known.
    pub fn get(&self, register: u8) -> Option<u64> {
        let value = *self.values.get(usize::from(register))?;
        (self.known_mask >> register & 1 != 0).then_some(value)
    }

    fn set(&mut self, register: u8, value: Option<u64>) {
        self.values[usize::from(register)] = value.unwrap_or(0);
        self.known_mask =
            self.known_mask & !(1 << register) | u64::from(value.is_some()) << register;
    }

    /// Returns the return address, if `rule` says that it is still in the register of the call.
    pub fn unsaved_return_address(&self, rule: &FrameRule) -> Option<u64> {
        let register = rule.return_address_register;
        if rule.saved.iter().any(|saved| saved.register == register) {
            return None;
        }
        self.get(register).map(strip_signature).filter(|&address| address != 0)
    }

    /// Becomes the caller by a rule of DWARF, and returns the caller's program counter.
    ///
    /// That is `None` if the rule cannot be followed.
    pub fn step_by_rule(&mut self, rule: &FrameRule) -> Option<u64> {
        let callee = *self;
        let cfa = callee.evaluate_rule(&rule.cfa, None)?;
        self.set(STACK_POINTER, Some(cfa));
        for SavedRegister { register, rule } in &rule.saved {
            // In an epilogue, the rules still name slots that were popped and so are below the
            // copy.
            let is_popped = match rule {
                RegisterRule::Offset(distance) => {
                    cfa.wrapping_add_signed(*distance) < self.stack_address
                }
                _ => false,
            };
            if !is_popped {
                self.set(*register, callee.evaluate_rule(rule, Some(cfa)));
            }
        }
        let pc = strip_signature(self.get(rule.return_address_register)?);
        self.set(PROGRAM_COUNTER, Some(pc));
        // Only a leaf can have no frame, and only a signal can switch to a lower stack.
        let callee_sp = callee.get(STACK_POINTER)?;
        let callee_pc = callee.get(PROGRAM_COUNTER)?;
        let has_advanced = cfa > callee_sp || (cfa == callee_sp && pc != callee_pc);
        (rule.is_signal_frame || has_advanced).then_some(pc)
    }

    /// Becomes the caller by the frame pointer, and returns the caller's program counter.
    ///
    /// That is `None` if the frame pointer does not point into the rest of the copy.
    pub fn step_by_frame_pointer(&mut self) -> Option<u64> {
        let frame =
            self.get(FRAME_POINTER).filter(|&frame| Some(frame) >= self.get(STACK_POINTER))?;
        let saved_frame_pointer = self.read_stack(frame)?;
        let pc = strip_signature(self.read_stack(frame.checked_add(8)?)?);
        self.become_caller(pc, frame.checked_add(16), Some(saved_frame_pointer));
        Some(pc)
    }

    /// Becomes the caller of an x86-64 frame whose return address is `bytes` above the stack
    /// pointer, and returns that address.
    pub fn step_by_size(&mut self, bytes: u32, frame_pointer: CallersFramePointer) -> Option<u64> {
        let return_slot = self.get(STACK_POINTER)?.checked_add(bytes.into())?;
        let pc = self.read_stack(return_slot)?;
        let frame_pointer = match frame_pointer {
            CallersFramePointer::InRegister => self.get(FRAME_POINTER),
            CallersFramePointer::Saved(distance) => {
                self.read_stack(return_slot.wrapping_sub(distance.into()))
            }
            CallersFramePointer::Lost => None,
        };
        self.become_caller(pc, return_slot.checked_add(8), frame_pointer);
        Some(pc)
    }

    /// Becomes the caller of a frame of Go on arm64, and returns the caller's program counter.
    ///
    /// Go saves the link register at the stack pointer, and the frame pointer just below that.
    pub fn step_by_arm64_go_frame(&mut self, bytes: u32) -> Option<u64> {
        let bottom = self.get(STACK_POINTER)?;
        let mut frame_pointer = self.get(FRAME_POINTER);
        let mut pc = self.get(LINK_REGISTER);
        if bytes > 0 {
            frame_pointer = self.read_stack(bottom.wrapping_sub(8));
            pc = self.read_stack(bottom);
        }
        self.become_caller(pc?, bottom.checked_add(bytes.into()), frame_pointer);
        pc
    }

    /// Forgets all registers but these three.
    pub fn become_caller(
        &mut self,
        pc: u64,
        stack_pointer: Option<u64>,
        frame_pointer: Option<u64>,
    ) {
        self.known_mask = 0;
        self.set(FRAME_POINTER, frame_pointer);
        self.set(STACK_POINTER, stack_pointer);
        self.set(PROGRAM_COUNTER, Some(pc));
    }

    /// Returns whether the frame pointer can be the address of a frame on the current stack.
    pub fn has_frame_pointer_near_stack(&self) -> bool {
        let distance = || self.get(FRAME_POINTER)?.checked_sub(self.get(STACK_POINTER)?);
        distance().is_some_and(|bytes| bytes < MAX_FRAME_BYTES)
    }

    /// Returns whether even the largest copy would end before the stack pointer.
    pub fn is_beyond_any_copy(&self) -> bool {
        self.get(STACK_POINTER).is_some_and(|sp| sp.saturating_sub(self.stack_address) > 1 << 16)
    }

    /// Returns the reason why this frame's return address is not in the copy, if it is not.
    pub fn why_outside_copy(&self) -> Truncation {
        let distance = self.get(STACK_POINTER).unwrap_or_default().wrapping_sub(self.stack_address);
        let size = self.stack.len() as u64;
        if distance > size + MAX_FRAME_BYTES {
            Truncation::OTHER_STACK
        } else if size > LARGEST_COPY_BYTES {
            Truncation::DEEPER_THAN_ANY_COPY
        } else if size == 0 || self.stack_address.wrapping_add(size).is_multiple_of(MIN_PAGE_BYTES)
        {
            Truncation::UNTOUCHED_PAGE
        } else {
            Truncation::COPY_TOO_SMALL
        }
    }

    /// Returns which user frame of the kernel's callchain was read from the frame record at
    /// `frame_pointer`, if the kernel has come there from these, the sampled registers.
    pub fn callchain_index_of(&self, frame_pointer: u64) -> Option<usize> {
        let records = std::iter::successors(self.get(FRAME_POINTER), |&record| {
            self.read_stack(record).filter(|&next| next != record)
        });
        let index = records.take(MAX_FRAME_RECORDS).position(|record| record == frame_pointer)?;
        Some(index + 1)
    }

    fn read_stack(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.stack_address)?).ok()?;
        Some(u64::from_le_bytes(*self.stack.get(offset..)?.first_chunk()?))
    }

    /// Returns the value that `rule` describes. `cfa` is `None` while the CFA itself is computed.
    #[inline]
    fn evaluate_rule(&self, rule: &RegisterRule, cfa: Option<u64>) -> Option<u64> {
        match rule {
            RegisterRule::Undefined => None,
            RegisterRule::Offset(distance) => self.read_stack(cfa?.wrapping_add_signed(*distance)),
            RegisterRule::ValOffset(distance) => Some(cfa?.wrapping_add_signed(*distance)),
            RegisterRule::Register { register, addend } => {
                Some(self.get(*register)?.wrapping_add_signed(*addend))
            }
            RegisterRule::Expression(code) => self.read_stack(self.evaluate_expression(code, cfa)?),
            RegisterRule::ValExpression(code) => self.evaluate_expression(code, cfa),
        }
    }

    fn evaluate_expression(&self, code: &[u8], cfa: Option<u64>) -> Option<u64> {
        let encoding =
            gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
        let mut evaluation =
            gimli::Expression(EndianSlice::new(code, LittleEndian)).evaluation(encoding);
        evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => {
                    return evaluation.value_result()?.to_u64(u64::MAX).ok();
                }
                EvaluationResult::RequiresRegister { register, .. } => evaluation
                    .resume_with_register(Value::Generic(self.get(register.0.try_into().ok()?)?)),
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(self.read_stack(address)?))
                }
                _ => return None,
            };
        }
    }
}
