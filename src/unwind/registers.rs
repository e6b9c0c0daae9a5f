//! The registers of one frame, and the step from a frame to its caller.

use super::arch::{
    FRAME_POINTER, PROGRAM_COUNTER, REGISTER_COUNT, SAMPLED_REGISTERS, STACK_POINTER,
    strip_signature,
};
use super::cfi::{FrameRule, RegisterRule, SavedRegister};
use crate::records::words;
use gimli::{EndianSlice, EvaluationResult, LittleEndian, Value};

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

    /// Becomes the caller by a rule of `.eh_frame`, and returns the caller's program counter.
    ///
    /// That is zero after the outermost frame, and `None` if the rule cannot be followed.
    pub fn step_by_rule(&mut self, rule: &FrameRule) -> Option<u64> {
        let no_return_address =
            SavedRegister { register: rule.return_address_register, rule: RegisterRule::Undefined };
        if rule.saved.contains(&no_return_address) {
            return Some(0);
        }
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
        self.known_mask = 0;
        self.set(FRAME_POINTER, Some(saved_frame_pointer));
        self.set(STACK_POINTER, frame.checked_add(16));
        self.set(PROGRAM_COUNTER, Some(pc));
        Some(pc)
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
