//! Copying the frames of a thread's stack along its frame pointers: the [`Chain`].
//!
//! V8's code and Node's own keep frame pointers. A library that they call may not. The chain is
//! then picked up at the *exit frame* through which JavaScript has called it.

use super::heap::is_object;
use super::layout::Layout;
use crate::managed::memory::Blocks;
use crate::managed::{MAX_FRAMES, Memory, SampledThread};

/// How far below its frame pointer a frame has these. `frame-constants.h` has them.
const CONTEXT_SLOT: u64 = 8;
pub const CLOSURE_SLOT: u64 = 16;
const ARGUMENT_COUNT_SLOT: u64 = 24;
const BYTECODE_SLOT: u64 = 32;
/// An exit frame has its kind in place of the context, and then the stack pointer at its call.
const EXIT_SP_SLOT: u64 = 16;

const USUAL_STACK_BYTES: usize = 6 << 10;
const MAX_ARGUMENTS: u64 = 1 << 17;
const MAX_FRAME_BYTES: u64 = 1 << 20;
const MAX_EXIT_FRAME_BYTES: u64 = 1024;
/// How much of the stack is searched for an exit frame.
const SEARCHED_BYTES: u64 = 16 << 10;
/// A shorter chain did not start at a frame pointer, since even an idle thread has more frames.
const MIN_FRAMES: usize = 3;

/// A frame of any kind, as it was copied.
pub struct RawFrame {
    pub frame_pointer: u64,
    /// The sampled address, or the last byte of a call.
    pub pc: u64,
    /// It has one if it looks like the frame of a JavaScript function.
    pub closure: Option<u64>,
    /// The object in the place where an unoptimized function has its bytecode.
    pub bytecode: Option<u64>,
}

/// The frames of one thread, innermost first.
#[derive(Default)]
pub struct Chain {
    pub frames: Vec<RawFrame>,
    pub is_cut: bool,
    /// The first words on the stack.
    pub top_words: [u64; 2],
    /// The stack pointer of the exit frame at which it starts, if that was searched for. The stack
    /// can hold such frames of earlier calls, so this must be confirmed.
    pub exit_sp: Option<u64>,
}

impl Chain {
    /// Copies the frames of `thread`.
    pub fn copy(layout: &Layout, memory: &dyn Memory, thread: SampledThread) -> Self {
        let mut stack = Blocks::new(memory);
        let sp = thread.stack_pointer;
        stack.read_ahead(sp, USUAL_STACK_BYTES);
        let mut chain = Self::follow(&mut stack, sp, thread.frame_pointer.unwrap_or(0), thread.pc);
        if chain.frames.len() < MIN_FRAMES {
            let Some(exit) = find_exit_frame(layout, &mut stack, sp) else {
                return Self::default();
            };
            chain = Self::follow(&mut stack, sp, exit, 0);
            chain.exit_sp = stack.word(exit - EXIT_SP_SLOT, 0);
        }
        chain.top_words = [0, 8].map(|offset| stack.word(sp, offset).unwrap_or(0));
        chain
    }

    fn follow(stack: &mut Blocks<'_>, mut sp: u64, mut frame_pointer: u64, mut pc: u64) -> Self {
        let mut chain = Self::default();
        while frame_pointer.checked_sub(sp).is_some_and(|size| size < MAX_FRAME_BYTES)
            && frame_pointer.is_multiple_of(8)
            && let Some(outer) = stack.word(frame_pointer, 0)
            && let Some(return_address) = stack.word(frame_pointer, 8)
        {
            if chain.frames.len() == 2 * MAX_FRAMES {
                chain.is_cut = true;
                break;
            }
            // A slot below the stack pointer has not been written yet.
            let mut slot = |distance: u64| {
                stack.word(frame_pointer.checked_sub(distance).filter(|&slot| slot >= sp)?, 0)
            };
            let is_function = slot(CONTEXT_SLOT).is_some_and(is_object)
                && slot(ARGUMENT_COUNT_SLOT).is_some_and(|count| count < MAX_ARGUMENTS);
            let closure = slot(CLOSURE_SLOT).filter(|&word| is_function && is_object(word));
            let bytecode = slot(BYTECODE_SLOT).filter(|&word| is_object(word));
            chain.frames.push(RawFrame { frame_pointer, pc, closure, bytecode });
            (sp, frame_pointer, pc) = (frame_pointer + 16, outer, return_address.wrapping_sub(1));
        }
        chain
    }
}

/// Returns the frame pointer of the first exit frame above `sp`.
fn find_exit_frame(layout: &Layout, stack: &mut Blocks<'_>, sp: u64) -> Option<u64> {
    let first = sp.checked_next_multiple_of(8)?.checked_add(EXIT_SP_SLOT)?;
    for frame_pointer in (first..first.checked_add(SEARCHED_BYTES)?).step_by(8) {
        let marker = stack.word(frame_pointer - CONTEXT_SLOT, 0)?;
        if layout.exit_frames.iter().any(|kind| kind << 1 == marker)
            && let Some(exit_sp) = stack.word(frame_pointer - EXIT_SP_SLOT, 0)
            && exit_sp >= sp
            && frame_pointer.wrapping_sub(exit_sp) < MAX_EXIT_FRAME_BYTES
        {
            return Some(frame_pointer);
        }
    }
    None
}
