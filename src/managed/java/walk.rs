//! Stepping through consecutive Java frames on x86-64: the [`Walker`].
//!
//! A return address is *confirmed* if the VM's own tables say that a call returns there, or if the
//! frame that it leads to names a method and a bytecode of that. A frame is kept only if a step
//! from it, or from a frame outside it, has led to a confirmed address.

use super::blobs::{Blob, BlobKind, Compiled};
use super::cache::{Source, Unavailable};
use super::prologue::PartialFrame;
use crate::managed::MAX_FRAMES;
use crate::managed::memory::Fields;
use crate::model::{ManagedFrame, MissingCause, MonotonicNs, Truncation};

/// How far below `rbp` an interpreted frame has its caller's stack pointer, its method, and the
/// address of its bytecode. `frame_x86.hpp` has them.
const SENDER_SP_SLOT: u64 = 8;
const METHOD_SLOT: u64 = 3 * 8;
const BYTECODE_SLOT: u64 = 8 * 8;
const INCONSISTENT: Unavailable = Unavailable::Refused(MissingCause::INCONSISTENT);

/// The registers of one frame.
#[derive(Clone, Copy, Debug)]
pub struct JavaCaller {
    /// A return address, unless the frame was interrupted.
    pub pc: u64,
    pub sp: u64,
    pub rbp: Option<u64>,
}

/// Where a walk starts.
#[derive(Clone, Copy, Debug)]
pub struct JavaStart {
    pub time: MonotonicNs,
    pub frame: JavaCaller,
    /// Whether the frame has called native code, and was not interrupted.
    pub is_after_call: bool,
    /// The interpreter keeps the address of its bytecode here.
    pub r13: Option<u64>,
    /// How many Java frames the stack has inside this one.
    pub inner_frame_count: usize,
    /// The address of the first byte of the copy.
    pub stack_address: u64,
}

/// One frame on the native stack, with the methods that are active in it.
#[derive(Debug)]
pub struct PhysicalFrame {
    /// The interrupted address, or the last byte of a call.
    pub pc: u64,
    /// Innermost first. The stub through which native code calls Java has none.
    pub methods: Vec<ManagedFrame>,
}

/// The frames that a walk has found.
#[derive(Debug)]
pub struct JavaWalk {
    /// Innermost first. There is at least one.
    pub frames: Vec<PhysicalFrame>,
    /// The native code that has called the outermost, or why that was not reached.
    pub caller: Result<JavaCaller, Truncation>,
}

/// How sure it is that a frame's address is one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Arrival {
    Interrupted,
    /// It has called native code or a stub, for which the VM need not have an entry.
    FromLeafCall,
    /// It has called a Java method, so the address must be confirmed.
    FromJava,
}

/// What has been found out about one frame.
struct Step {
    methods: Vec<ManagedFrame>,
    is_confirmed: bool,
    /// `None` if that is outside the copy.
    caller: Option<JavaCaller>,
    caller_arrival: Arrival,
}

/// The state of one walk.
pub struct Walker<'a> {
    source: Source<'a>,
    start: JavaStart,
    stack: &'a [u8],
}

impl<'a> Walker<'a> {
    /// Creates a walk through `stack`, which is a sample's copy.
    pub fn new(source: Source<'a>, start: JavaStart, stack: &'a [u8]) -> Self {
        Self { source, start, stack }
    }

    /// Walks to the native caller. Returns `None` if a worker must read the process first.
    pub fn run(mut self) -> Option<Result<JavaWalk, MissingCause>> {
        let mut frames = Vec::new();
        let mut kept_count = 0;
        let mut method_count = self.start.inner_frame_count;
        let mut frame = self.start.frame;
        let mut arrival =
            if self.start.is_after_call { Arrival::FromLeafCall } else { Arrival::Interrupted };
        let mut refusal = MissingCause::INCONSISTENT;
        let caller = loop {
            let pc = frame.pc - u64::from(arrival != Arrival::Interrupted);
            if frame.pc == self.source.layout.call_stub_return {
                frames.push(PhysicalFrame { pc, methods: Vec::new() });
                kept_count = frames.len();
                let caller = frame.rbp.and_then(|rbp| self.leave(rbp));
                break caller.filter(|it| it.sp > frame.sp).ok_or(Truncation::COPY_TOO_SMALL);
            }
            let step = match self.step(frame, arrival) {
                Ok(step) => step,
                Err(Unavailable::NotRead) => return None,
                Err(Unavailable::Refused(cause)) => {
                    refusal = cause;
                    if frames.is_empty() {
                        self.source.check_if_freed(frame.pc);
                    }
                    break Err(Truncation::MANAGED_FRAME);
                }
            };
            method_count += step.methods.len();
            frames.push(PhysicalFrame { pc, methods: step.methods });
            if step.is_confirmed {
                kept_count = frames.len();
            }
            match step.caller {
                None => break Err(Truncation::COPY_TOO_SMALL),
                Some(_) if method_count >= MAX_FRAMES => break Err(Truncation::TOO_MANY_FRAMES),
                Some(caller) if caller.sp <= frame.sp || caller.pc == 0 => {
                    break Err(Truncation::MANAGED_FRAME);
                }
                Some(caller) => frame = caller,
            }
            arrival = step.caller_arrival;
        };
        frames.truncate(kept_count);
        Some(if frames.is_empty() { Err(refusal) } else { Ok(JavaWalk { frames, caller }) })
    }

    fn read(&self, address: u64) -> Option<u64> {
        self.stack.word(address.checked_sub(self.start.stack_address)?.try_into().ok()?)
    }

    /// Returns the caller of a frame that has its record at `rbp`.
    fn leave(&self, rbp: u64) -> Option<JavaCaller> {
        Some(JavaCaller { rbp: Some(self.read(rbp)?), pc: self.read(rbp + 8)?, sp: rbp + 16 })
    }

    /// Returns the caller of a frame of a known size.
    fn pop(&self, frame: JavaCaller, size: PartialFrame) -> Option<JavaCaller> {
        let slot = frame.sp.checked_add(size.depth)?;
        let pc = self.read(slot)?;
        let rbp = if size.has_saved_rbp { self.read(slot.wrapping_sub(8)) } else { frame.rbp };
        Some(JavaCaller { pc, sp: slot + 8, rbp })
    }

    fn step(&mut self, frame: JavaCaller, arrival: Arrival) -> Result<Step, Unavailable> {
        let blob = self.source.blob_at(frame.pc)?;
        match &blob.kind {
            BlobKind::Interpreter => self.step_interpreted(frame, arrival),
            BlobKind::Compiled(code) => self.step_compiled(&blob, code, frame, arrival),
            BlobKind::Stub(_) if arrival == Arrival::FromJava => Err(INCONSISTENT),
            BlobKind::Stub(function) => Ok(Step {
                methods: vec![ManagedFrame { function: function.clone(), line: 0 }],
                is_confirmed: false,
                caller: Some(self.caller_of_stub(&blob, frame, arrival)?),
                caller_arrival: Arrival::FromLeafCall,
            }),
        }
    }

    fn step_interpreted(
        &mut self,
        frame: JavaCaller,
        arrival: Arrival,
    ) -> Result<Step, Unavailable> {
        let rbp = frame.rbp.filter(|&rbp| rbp > frame.sp).ok_or(INCONSISTENT)?;
        let slot = |distance: u64| self.read(rbp.wrapping_sub(distance));
        let bytecode = match arrival {
            Arrival::Interrupted => self.start.r13,
            _ => slot(BYTECODE_SLOT),
        };
        let caller = self.leave(rbp).zip(slot(SENDER_SP_SLOT));
        let method = self.source.method_at(slot(METHOD_SLOT).ok_or(INCONSISTENT)?)?;
        let index = match bytecode.filter(|address| method.bytecode.contains(address)) {
            Some(address) => Some((address - method.bytecode.start) as i32),
            None if method.bytecode.is_empty() && arrival != Arrival::Interrupted => None,
            None => return Err(INCONSISTENT),
        };
        Ok(Step {
            methods: vec![method.frame_at(index)],
            is_confirmed: true,
            // An adapter may have moved the stack pointer of a compiled caller.
            caller: caller.map(|(caller, sp)| JavaCaller { sp, ..caller }),
            caller_arrival: Arrival::FromJava,
        })
    }

    fn step_compiled(
        &mut self,
        blob: &Blob,
        code: &Compiled,
        frame: JavaCaller,
        arrival: Arrival,
    ) -> Result<Step, Unavailable> {
        if self.source.may_be_successor(blob) {
            return Err(Unavailable::Refused(MissingCause::CHANGED));
        }
        let mut pc = frame.pc;
        if pc == code.deopt_handler && arrival != Arrival::Interrupted {
            pc = self.read(frame.sp.wrapping_add(code.original_pc_offset)).ok_or(INCONSISTENT)?;
        }
        let offset = pc.checked_sub(blob.code_start).ok_or(INCONSISTENT)?;
        // At any other instruction, the VM does not know which inlined method is running.
        let scopes = code.scopes_at(offset).filter(|_| arrival != Arrival::Interrupted);
        let mut methods = Vec::new();
        match &scopes {
            Some(scopes) => {
                for scope in scopes {
                    methods.push(
                        self.source.method_at(scope.method)?.frame_at(Some(scope.bytecode_index)),
                    );
                }
            }
            None if arrival == Arrival::FromJava && !code.is_native_wrapper() => {
                return Err(INCONSISTENT);
            }
            None => methods.push(self.source.method_at(code.method)?.frame_at(None)),
        }
        let whole = PartialFrame {
            depth: blob.frame_bytes.saturating_sub(8),
            has_saved_rbp: blob.frame_bytes > 8,
        };
        let is_interrupted = arrival == Arrival::Interrupted;
        let partial = is_interrupted.then(|| code.partial_frames.at(offset as usize)).flatten();
        Ok(Step {
            methods,
            is_confirmed: scopes.is_some(),
            caller: self.pop(frame, partial.unwrap_or(whole)),
            caller_arrival: Arrival::FromJava,
        })
    }

    /// Returns the first of the places where a stub may have its return address that holds one.
    fn caller_of_stub(
        &mut self,
        blob: &Blob,
        frame: JavaCaller,
        arrival: Arrival,
    ) -> Result<JavaCaller, Unavailable> {
        /// No stub that uses `rbp` for its frame has more below it.
        const MAX_STUB_FRAME_BYTES: u64 = 4096;
        let pop = |depth: u64| self.pop(frame, PartialFrame { depth, has_saved_rbp: depth > 0 });
        let own_record = frame.rbp.filter(|rbp| rbp.wrapping_sub(frame.sp) < MAX_STUB_FRAME_BYTES);
        let is_interrupted = arrival == Arrival::Interrupted;
        let candidates = [
            pop(0).filter(|_| is_interrupted),
            blob.frame_bytes.checked_sub(8).and_then(pop),
            // Below an interpreted caller's own record are its eight fixed slots. A record of the
            // stub has the address of that in it.
            own_record.filter(|&rbp| !self.may_be_interpreted(rbp)).and_then(|rbp| self.leave(rbp)),
        ];
        for caller in candidates.into_iter().flatten() {
            match self.source.blob_at(caller.pc) {
                Ok(_) => return Ok(caller),
                Err(Unavailable::NotRead) => return Err(Unavailable::NotRead),
                Err(Unavailable::Refused(_)) => {}
            }
        }
        Err(INCONSISTENT)
    }

    /// Returns whether the frame at `rbp` has a caller's stack pointer where an interpreted one does.
    fn may_be_interpreted(&self, rbp: u64) -> bool {
        /// A method has at most 65,535 local variables, which lie between the two.
        const MAX_LOCALS_BYTES: u64 = 8 << 16;
        let sender_sp = self.read(rbp.wrapping_sub(SENDER_SP_SLOT));
        sender_sp.is_some_and(|sp| sp.wrapping_sub(rbp) < MAX_LOCALS_BYTES)
    }
}
