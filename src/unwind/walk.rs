//! One walk from a sample's innermost user frame outwards.
//!
//! It goes through the copy of the stack by each frame's rule. Where the callers are outside the
//! copy, because the stack is deep or Go has switched to another, it goes on along the kernel's
//! callchain, for as long as each frame is known to keep a frame pointer.

use super::arch::{FRAME_POINTER, HAS_LINK_REGISTER, PROGRAM_COUNTER, SIGNAL_RULE, STACK_POINTER};
use super::registers::Registers;
use super::rule::{CallersFramePointer, GoFunctionKind, GoRule, InferredFrame, UnwindRule};
use super::rules::Rules;
use super::runtimes::JavaProcess;
use super::{Blocked, ManagedFrames, PlacedFrame};
use crate::attributed::AttributedSample;
use crate::binaries::ImageRef;
use crate::managed::{JavaCaller, JavaStart, language_of_file};
use crate::model::{Language, StackEnd, Truncation};
use crate::track::{MappedImage, Mapping, Maps};
use std::sync::Arc;

const MAX_FRAMES: usize = 512;

/// The result of one step from a frame to its caller.
enum Step {
    /// The caller continues at this return address.
    Returns(u64),
    /// The caller was interrupted at this address.
    Interrupted(u64),
    /// The caller is not in the copy, for this reason.
    Failed(Truncation),
}

/// The frame that the walk has just left.
#[derive(Clone, Copy)]
struct Callee<'a> {
    mapping: &'a Mapping<ImageRef>,
    /// See [`GoFunctionKind::Closure`].
    closure_parent: Option<u64>,
}

/// The state of a walk.
pub struct Walk<'a> {
    pub sample: &'a AttributedSample<'a>,
    pub maps: &'a Maps<ImageRef>,
    pub rules: &'a mut Rules,
    /// The user frames that the kernel found.
    pub callchain: &'a [u64],
    /// Receives the sampled address, and then the last byte of each call.
    pub pcs: &'a mut Vec<u64>,
    /// Receives the stack pointer of each of those frames that is in the copy.
    pub stack_pointers: &'a mut Vec<u64>,
    /// The process's Java virtual machine, until that has refused a frame.
    pub java: Option<&'a mut JavaProcess>,
    /// Whether the process has V8, all of whose code keeps frame pointers.
    pub has_v8: bool,
    /// Receives the Java frames.
    pub managed: &'a mut ManagedFrames,
}

impl<'a> Walk<'a> {
    /// Walks from the sampled registers, and returns how the stack ends.
    pub fn run(mut self, sampled: Registers<'a>) -> Result<StackEnd, Blocked> {
        let mut has_guessed = false;
        let end = self.walk_copy(sampled, &mut has_guessed)?;
        Ok(if has_guessed { StackEnd::Truncated(Truncation::GUESSED) } else { end })
    }

    fn walk_copy(
        &mut self,
        sampled: Registers<'a>,
        has_guessed: &mut bool,
    ) -> Result<StackEnd, Blocked> {
        let mut registers = sampled;
        let mut pc = registers.get(PROGRAM_COUNTER).unwrap_or_default();
        let mut is_after_call = false;
        let mut callee: Option<Callee<'a>> = None;
        // What explains it if the next address is no code.
        let mut bad_address = Truncation::BAD_ADDRESS;
        while self.pcs.len() < MAX_FRAMES {
            let Some(mapping) = self.maps.find(pc) else {
                if self.pcs.is_empty() {
                    self.pcs.push(pc);
                }
                return Ok(StackEnd::Truncated(bad_address));
            };
            if mapping.image.is_anonymous()
                && let Some(caller) = self.walk_java(&registers, pc, is_after_call)?
            {
                let caller = match caller {
                    Ok(caller) => caller,
                    Err(cause) => return Ok(StackEnd::Truncated(cause)),
                };
                registers.become_caller(caller.pc, Some(caller.sp), caller.rbp);
                (pc, is_after_call, callee) = (caller.pc.wrapping_sub(1), true, None);
                continue;
            }
            if self.sample.has_only_sp_and_pc
                && registers.get(FRAME_POINTER).is_none()
                && self.rules.get(self.sample, mapping, pc)?.needs_frame_pointer()
            {
                let Some(bytes) = self.rules.frame_size(self.sample, mapping, pc)? else {
                    self.pcs.push(pc);
                    return Ok(StackEnd::Truncated(Truncation::NO_REGISTERS));
                };
                registers.set_frame_pointer_by_size(bytes);
            }
            let rule = self.rules.get(self.sample, mapping, pc)?;
            if is_after_call && cannot_be_returned_to(rule) {
                return Ok(StackEnd::Truncated(bad_address));
            }
            // A handler returns to the first byte of the code that leaves the signal frame.
            self.pcs.push(pc + u64::from(is_after_call && is_signal_return(rule)));
            self.stack_pointers.extend(registers.get(STACK_POINTER));
            if rule.is_outermost() {
                return Ok(StackEnd::Complete);
            }

            let frame_pointer = registers.get(FRAME_POINTER);
            bad_address = match rule {
                UnwindRule::Jit => Truncation::JIT_CODE,
                UnwindRule::Missing(cause) => *cause,
                _ => Truncation::BAD_ADDRESS,
            };
            let step = match rule {
                UnwindRule::Jit
                    if let Some(step) = callee.and_then(|callee| {
                        leave_python_trampoline(&mut registers, callee, self.maps)
                    }) =>
                {
                    step
                }
                _ => step(rule, &mut registers, bad_address),
            };
            // arm64's ABI has every function that calls keep a frame record.
            let is_guess = matches!(rule, UnwindRule::Missing(_))
                && !(HAS_LINK_REGISTER && is_after_call)
                && !(self.has_v8
                    && language_of_file(&mapping.image.path) == Some(Language::JavaScript));
            let closure_parent = rule.go_neighbour(GoFunctionKind::Closure, pc);
            match step {
                Step::Returns(0) if is_guess => return Ok(StackEnd::Truncated(bad_address)),
                Step::Returns(0) => return Ok(StackEnd::Complete),
                Step::Returns(address) => pc = address - 1,
                Step::Interrupted(address) => pc = address,
                Step::Failed(cause) => {
                    let start =
                        frame_pointer.and_then(|pointer| sampled.callchain_index_of(pointer));
                    let Some(rest) = start.and_then(|start| self.callchain.get(start..)) else {
                        return Ok(StackEnd::Truncated(cause));
                    };
                    let rule = rule.clone();
                    return self.follow_callchain(&rule, callee, rest, cause);
                }
            }
            *has_guessed |= is_guess && self.maps.find(pc).is_some();
            is_after_call = matches!(step, Step::Returns(_));
            callee = Some(Callee { mapping, closure_parent });
        }
        Ok(StackEnd::Truncated(Truncation::TOO_MANY_FRAMES))
    }

    /// Adds the Java frames from the one at `pc` on, and returns the native code that has called
    /// them, or why that was not reached. Returns `None` if that is no Java frame.
    fn walk_java(
        &mut self,
        registers: &Registers<'a>,
        pc: u64,
        is_after_call: bool,
    ) -> Result<Option<Result<JavaCaller, Truncation>>, Blocked> {
        const R13: u8 = 13;
        let (Some(java), Some(sp)) = (&mut self.java, registers.get(STACK_POINTER)) else {
            return Ok(None);
        };
        let (copy, stack_address) = registers.copy();
        let frame =
            JavaCaller { pc: pc + u64::from(is_after_call), sp, rbp: registers.get(FRAME_POINTER) };
        let r13 = registers.get(R13);
        let start = JavaStart {
            time: self.sample.time,
            frame,
            is_after_call,
            r13,
            stack_address,
            inner_frame_count: self.managed.frames.len(),
        };
        let walk = match java.walk(start, copy)? {
            Ok(walk) => walk,
            Err(_) if self.managed.language.is_some() => {
                return Ok(Some(Err(Truncation::MANAGED_FRAME)));
            }
            Err(missing) => {
                self.managed.missing = Some(missing);
                self.java = None;
                return Ok(None);
            }
        };
        for physical in walk.frames {
            let native_index = self.pcs.len();
            self.pcs.push(physical.pc);
            let frames = physical.methods.into_iter();
            self.managed.frames.extend(frames.map(|frame| PlacedFrame { native_index, frame }));
        }
        self.managed.language = (!self.managed.frames.is_empty()).then_some(Language::Java);
        Ok(Some(walk.caller))
    }

    /// Adds the frames of `rest`, the part of the callchain that starts at the frame pointer of the
    /// last frame, whose rule is `rule`.
    fn follow_callchain(
        &mut self,
        rule: &UnwindRule,
        callee: Option<Callee<'_>>,
        rest: &[u64],
        cause: Truncation,
    ) -> Result<StackEnd, Blocked> {
        let truncated = StackEnd::Truncated(cause);
        if !rule.has_frame_record() {
            let switches_stack =
                matches!(rule, UnwindRule::Go(GoRule { kind: GoFunctionKind::SwitchesStack, .. }));
            let Some(callee) = callee.filter(|_| switches_stack) else { return Ok(truncated) };
            let Some(skipped) = self.skipped_go_caller(callee, rest)? else { return Ok(truncated) };
            self.pcs.push(skipped);
        }
        for &pc in rest.iter().take(MAX_FRAMES.saturating_sub(self.pcs.len())) {
            let Some(mapping) = self.maps.find(pc) else { break };
            let rule = self.rules.get(self.sample, mapping, pc)?;
            self.pcs.push(pc);
            if rule.is_outermost() {
                return Ok(StackEnd::Complete);
            }
            if !rule.has_frame_record() {
                break;
            }
        }
        Ok(truncated)
    }

    /// Returns the function that has called a frameless switch of stacks. See
    /// [`GoRule::neighbour`].
    fn skipped_go_caller(
        &mut self,
        callee: Callee<'_>,
        rest: &[u64],
    ) -> Result<Option<u64>, Blocked> {
        if callee.closure_parent.is_some() {
            return Ok(callee.closure_parent);
        }
        let Some(&pc) = rest.first() else { return Ok(None) };
        let Some(mapping) = self.maps.find(pc) else { return Ok(None) };
        Ok(self.rules.get(self.sample, mapping, pc)?.go_neighbour(GoFunctionKind::CgoStub, pc))
    }
}

fn is_signal_return(rule: &UnwindRule) -> bool {
    match rule {
        UnwindRule::Cfi(rule) => rule.is_signal_frame,
        UnwindRule::Go(rule) => rule.kind == GoFunctionKind::SignalReturn,
        UnwindRule::Inferred(rule) => rule.frame == InferredFrame::SignalReturn,
        _ => false,
    }
}

/// Returns whether the code is known, and has no call where a return address would need one.
fn cannot_be_returned_to(rule: &UnwindRule) -> bool {
    matches!(rule, UnwindRule::Inferred(inferred) if !inferred.ends_call) && !is_signal_return(rule)
}

/// Makes `registers` those of the caller. `no_frame_pointer` explains a frame pointer that is junk.
#[inline]
fn step(rule: &UnwindRule, registers: &mut Registers<'_>, no_frame_pointer: Truncation) -> Step {
    let outside_copy = registers.why_outside_copy();
    let caller = match rule {
        UnwindRule::Cfi(rule) => registers.step_by_rule(rule),
        _ if is_signal_return(rule) => registers.step_by_rule(&SIGNAL_RULE),
        UnwindRule::Go(GoRule { kind: GoFunctionKind::SwitchesStack, .. }) => {
            return Step::Failed(Truncation::OTHER_STACK);
        }
        UnwindRule::Go(rule) if HAS_LINK_REGISTER => {
            registers.step_by_arm64_go_frame(rule.frame_bytes)
        }
        UnwindRule::Go(rule) => {
            let frame_pointer = match rule.frame_bytes {
                0 => CallersFramePointer::InRegister,
                _ => CallersFramePointer::Saved(8),
            };
            registers.step_by_size(rule.frame_bytes, frame_pointer)
        }
        UnwindRule::Inferred(inferred)
            if let InferredFrame::Sized { bytes, frame_pointer } = inferred.frame =>
        {
            registers.step_by_size(bytes, frame_pointer)
        }
        UnwindRule::Jit | UnwindRule::Missing(_) if !registers.has_frame_pointer_near_stack() => {
            return Step::Failed(no_frame_pointer);
        }
        _ => registers.step_by_frame_pointer(),
    };
    let is_injected = matches!(rule, UnwindRule::Go(GoRule { kind: GoFunctionKind::Injected, .. }));
    match caller {
        Some(pc) if is_injected || is_signal_return(rule) => Step::Interrupted(pc),
        Some(pc) => Step::Returns(pc),
        // A rule of DWARF has moved the stack pointer to the end of the frame that was cut.
        None if outside_copy == Truncation::COPY_TOO_SMALL && registers.is_beyond_any_copy() => {
            Step::Failed(Truncation::DEEPER_THAN_ANY_COPY)
        }
        None => Step::Failed(outside_copy),
    }
}

/// Steps out of a trampoline of `python -X perf`, if the JIT frame of `registers` is one.
///
/// Before Python 3.14 it keeps no frame pointer, and moves the stack by one word. The interpreter
/// calls it and is called by it, which is checked.
fn leave_python_trampoline(
    registers: &mut Registers<'_>,
    callee: Callee<'_>,
    maps: &Maps<ImageRef>,
) -> Option<Step> {
    let file_name = callee.mapping.image.path.rsplit(|&byte| byte == b'/').next()?;
    if HAS_LINK_REGISTER
        || !(file_name.starts_with(b"python") || file_name.starts_with(b"libpython"))
    {
        return None;
    }
    let has_frame_pointer = registers.get(FRAME_POINTER) == registers.get(STACK_POINTER);
    let mut caller = *registers;
    let frame_pointer = if has_frame_pointer {
        CallersFramePointer::Saved(8)
    } else {
        CallersFramePointer::InRegister
    };
    let pc = caller.step_by_size(8, frame_pointer)?;
    if !Arc::ptr_eq(&maps.find(pc)?.image, &callee.mapping.image) {
        return None;
    }
    *registers = caller;
    Some(Step::Returns(pc))
}
