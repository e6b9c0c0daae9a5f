//! The ways to get from one instruction to its caller.

use super::arch::{FRAME_POINTER, HAS_LINK_REGISTER};
use super::cfi::{FrameRule, RegisterRule};
use crate::model::Truncation;

/// How to get from one instruction to its caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UnwindRule {
    /// A row of `.eh_frame` or `.debug_frame`, or a description of the kernel's signal frame.
    Cfi(FrameRule),
    /// What Go's own table says.
    Go(GoRule),
    /// What the analysis of the machine code says.
    Inferred(InferredRule),
    /// The code is known to keep a frame pointer here.
    FramePointer,
    /// JIT code, which is taken to keep a frame pointer.
    Jit,
    /// Nothing is known, for this reason. Following the frame pointer can skip a caller.
    Missing(Truncation),
}

/// Where a function has the frame pointer of its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallersFramePointer {
    InRegister,
    /// On the stack, this many bytes below the return address.
    Saved(u16),
    Lost,
}

/// The frame of an instruction that no table covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InferredFrame {
    /// The return address is `bytes` above the stack pointer.
    Sized {
        bytes: u32,
        frame_pointer: CallersFramePointer,
    },
    FramePointer,
    /// The thread starts here.
    Outermost,
    /// The code that a signal handler returns to.
    SignalReturn,
}

/// An [`InferredFrame`], with the means to check that a return address has led there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InferredRule {
    pub frame: InferredFrame,
    /// Whether the address is the last byte of a call.
    pub ends_call: bool,
}

/// What sets a Go function apart for unwinding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GoFunctionKind {
    Plain,
    /// A goroutine or a system stack starts here.
    Outermost,
    /// The runtime makes it look as if interrupted code had called it.
    Injected,
    /// It moves to another stack, so only the frame pointer leads on.
    SwitchesStack,
    /// A closure of the runtime. Its neighbour is the function that it is written in.
    Closure,
    /// A function that cgo has generated to call C. Its neighbour is `runtime.cgocall`.
    CgoStub,
    /// The code that a signal handler returns to.
    SignalReturn,
}

/// The frame of an instruction in Go code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GoRule {
    /// How far the function has moved the stack pointer.
    pub frame_bytes: u32,
    pub kind: GoFunctionKind,
    /// The distance from the instruction to its function's neighbour, if its kind has one.
    ///
    /// Before Go 1.21, the functions that switch stacks have no frame, so the chain of frame
    /// pointers skips their caller. That caller is the neighbour of the frame next to them.
    pub neighbour: Option<i64>,
}

impl UnwindRule {
    /// Returns whether the frame pointer is that of this instruction's own frame.
    pub fn has_frame_record(&self) -> bool {
        match self {
            Self::Cfi(rule) if HAS_LINK_REGISTER => {
                rule.saved.iter().any(|saved| saved.register == FRAME_POINTER)
                    && !rule.is_signal_frame
            }
            Self::Cfi(rule) => {
                rule.cfa == RegisterRule::Register { register: FRAME_POINTER, addend: 16 }
            }
            Self::Go(rule) => rule.frame_bytes > 0,
            Self::Inferred(rule) => rule.frame == InferredFrame::FramePointer,
            Self::FramePointer | Self::Jit => true,
            Self::Missing(_) => false,
        }
    }

    /// Returns whether the caller can be found only by the frame pointer.
    pub fn needs_frame_pointer(&self) -> bool {
        self.has_frame_record() && !matches!(self, Self::Go(_)) && !HAS_LINK_REGISTER
    }

    /// Returns whether the instruction has no caller.
    pub fn is_outermost(&self) -> bool {
        match self {
            Self::Cfi(rule) => rule.is_outermost(),
            Self::Go(rule) => rule.kind == GoFunctionKind::Outermost,
            Self::Inferred(rule) => rule.frame == InferredFrame::Outermost,
            _ => false,
        }
    }

    /// Returns the address of the neighbour of the Go function at `pc`, if it is of this kind.
    pub fn go_neighbour(&self, kind: GoFunctionKind, pc: u64) -> Option<u64> {
        match self {
            Self::Go(rule) if rule.kind == kind => Some(pc.wrapping_add_signed(rule.neighbour?)),
            _ => None,
        }
    }
}
