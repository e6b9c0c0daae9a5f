//! The frame of each instruction, from the depths and from what the code does with `rbp`.

use super::decode::{Code, Flow, FramePointerEffect, StackEffect};
use super::depths::Depths;
use crate::unwind::rule::{CallersFramePointer, InferredFrame};

/// How many instructions can be between `push %rbp` and `mov %rsp, %rbp`.
const MAX_PROLOGUE_INSTRUCTIONS: usize = 16;

/// Returns the frame of each instruction of `code`, of a program that starts at `entry`.
pub fn find(code: &Code, entry: u64) -> Vec<Option<InferredFrame>> {
    let depths = Depths::of(code);
    let mut analysis = Analysis { code, depths, frames: vec![None; code.instructions.len()] };
    analysis.mark_sized_frames();
    let entry =
        u32::try_from(entry.wrapping_sub(code.base)).ok().and_then(|entry| code.index_of(entry));
    for (index, instruction) in code.instructions.iter().enumerate() {
        if analysis.sets_up_frame_pointer(index) {
            analysis.mark_frame_pointer_after(index);
        }
        // The ABI has a thread's first code clear the frame pointer, which no function may do
        // without saving it.
        let clears_frame_pointer = instruction.frame_pointer == FramePointerEffect::Clear
            && analysis.depths.get(index) == Some(0);
        if clears_frame_pointer || entry == Some(index) {
            analysis.mark_outermost_from(index);
        }
    }
    analysis.mark_frame_pointer_before_others();
    for (index, instruction) in code.instructions.iter().enumerate() {
        if instruction.starts_sigreturn {
            for frame in analysis.frames[index..].iter_mut().take(2) {
                *frame = Some(InferredFrame::SignalReturn);
            }
        }
    }
    analysis.frames
}

struct Analysis<'a> {
    code: &'a Code,
    depths: Depths,
    frames: Vec<Option<InferredFrame>>,
}

/// What the instructions of one function's frame do with the frame pointer.
#[derive(Clone, Copy, Default)]
struct FramePointerUse {
    /// The least depth at which it is on top of the stack.
    saved_at: Option<i64>,
    is_overwritten: bool,
}

impl FramePointerUse {
    fn add_slot(&mut self, depth: i64) {
        self.saved_at = Some(self.saved_at.map_or(depth, |other| other.min(depth)));
    }

    fn at_depth(self, depth: i64) -> CallersFramePointer {
        match self.saved_at {
            Some(slot) if slot <= depth => {
                u16::try_from(slot).map_or(CallersFramePointer::Lost, CallersFramePointer::Saved)
            }
            None if self.is_overwritten => CallersFramePointer::Lost,
            _ => CallersFramePointer::InRegister,
        }
    }
}

/// Returns the representative of an instruction's set, in a forest given by `parents`.
fn root_of(parents: &mut [u32], mut index: usize) -> usize {
    while parents[index] as usize != index {
        parents[index] = parents[parents[index] as usize];
        index = parents[index] as usize;
    }
    index
}

impl Analysis<'_> {
    /// Returns the instructions of the same function that can run right after the one at `index`.
    fn successors(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        let flow = self.code.instructions[index].flow;
        let target = match flow {
            Flow::Branch(target) | Flow::Jump(target) => self.code.index_of(target),
            _ => None,
        };
        let next = self.code.next(index).filter(|_| {
            matches!(flow, Flow::Next | Flow::Branch(_)) || self.depths.is_returning_call(index)
        });
        let is_same_function = |&other: &usize| !self.depths.is_called(other);
        [next.filter(is_same_function), target.filter(is_same_function)].into_iter().flatten()
    }

    /// Gives a frame to each instruction whose depth is known.
    ///
    /// The instructions that lead to each other while their function has anything on the stack
    /// share one place for the frame pointer.
    fn mark_sized_frames(&mut self) {
        let count = self.frames.len();
        let mut parents: Vec<u32> = (0..count as u32).collect();
        for index in 0..count {
            for successor in self.successors(index) {
                if self.depths.get(index) > Some(0) && self.depths.get(successor) > Some(0) {
                    let root = root_of(&mut parents, successor);
                    parents[root] = root_of(&mut parents, index) as u32;
                }
            }
        }
        let mut uses: foldhash::HashMap<usize, FramePointerUse> = Default::default();
        for (index, instruction) in self.code.instructions.iter().enumerate() {
            let Some(depth) = self.depths.get(index) else { continue };
            let mut use_at = |index: usize| root_of(&mut parents, index.min(count - 1));
            match instruction.frame_pointer {
                FramePointerEffect::None | FramePointerEffect::Leave => {}
                FramePointerEffect::Push => {
                    uses.entry(use_at(index + 1)).or_default().add_slot(depth + 8)
                }
                FramePointerEffect::Pop => uses.entry(use_at(index)).or_default().add_slot(depth),
                _ => uses.entry(use_at(index)).or_default().is_overwritten = true,
            }
        }
        for index in 0..count {
            if let Some(depth) = self.depths.get(index)
                && let Ok(bytes) = u32::try_from(depth)
            {
                let frame_pointer_use =
                    uses.get(&root_of(&mut parents, index)).copied().unwrap_or_default();
                self.frames[index] = Some(InferredFrame::Sized {
                    bytes,
                    frame_pointer: frame_pointer_use.at_depth(depth),
                });
            }
        }
    }

    /// Returns whether an instruction is the `mov %rsp, %rbp` that follows a function's first push.
    fn sets_up_frame_pointer(&mut self, index: usize) -> bool {
        if self.code.instructions[index].frame_pointer != FramePointerEffect::SetToStackPointer {
            return false;
        }
        let instructions = &self.code.instructions;
        let mut earlier = (0..index).rev().take(MAX_PROLOGUE_INSTRUCTIONS);
        let Some(push) = earlier.find(|&other| instructions[other].stack != StackEffect::Grow(0))
        else {
            return false;
        };
        // A caller may jump there with a return address that it has pushed itself.
        let follows_padding = push > 0 && instructions[push - 1].is_padding;
        instructions[push].frame_pointer == FramePointerEffect::Push
            && (follows_padding || self.depths.get(index).is_none_or(|depth| depth == 8))
    }

    /// Marks all that follows the instruction at `start`, until the frame pointer changes again.
    fn mark_frame_pointer_after(&mut self, start: usize) {
        let mut pending: Vec<usize> = self.successors(start).collect();
        while let Some(index) = pending.pop() {
            let instruction = self.code.instructions[index];
            let has_left_frame = self.depths.get(index) == Some(0);
            if self.frames[index] == Some(InferredFrame::FramePointer) || has_left_frame {
                continue;
            }
            self.frames[index] = Some(InferredFrame::FramePointer);
            if instruction.frame_pointer == FramePointerEffect::None {
                pending.extend(self.successors(index));
            }
        }
    }

    /// Marks the cases of a `switch`, to which no known jump leads. They have a frame pointer if
    /// they lead to a `leave` or to code that has one, and do not change it.
    fn mark_frame_pointer_before_others(&mut self) {
        for index in (0..self.frames.len()).rev() {
            let has_frame_pointer =
                |next: usize| self.frames[next] == Some(InferredFrame::FramePointer);
            let effect = self.code.instructions[index].frame_pointer;
            if self.frames[index].is_none() && effect == FramePointerEffect::Leave {
                self.frames[index] = Some(InferredFrame::FramePointer);
            } else if self.frames[index].is_none()
                && effect == FramePointerEffect::None
                && self.successors(index).any(has_frame_pointer)
            {
                self.frames[index] = Some(InferredFrame::FramePointer);
                self.mark_frame_pointer_after(index);
            }
        }
    }

    /// Marks the instructions from `start` on, up to the first that does not lead to the next.
    fn mark_outermost_from(&mut self, start: usize) {
        let mut index = start;
        while self.frames[index] != Some(InferredFrame::Outermost) {
            self.frames[index] = Some(InferredFrame::Outermost);
            match self.code.next(index) {
                Some(next) if self.code.instructions[index].flow == Flow::Next => index = next,
                _ => break,
            }
        }
    }
}
