//! Where a compiled method's frame is not whole: in its prologue and its epilogues, on x86-64.

use iced_x86::{Code, Decoder, DecoderOptions, Register};
use std::ops::Range;

const MAX_EPILOGUES: usize = 1024;
/// The longest prologue that is decoded. One with a large frame touches each of its pages.
const MAX_PROLOGUE_BYTES: usize = 512;
const POP_RBP: u8 = 0x5d;

/// How much of a frame there is at one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartialFrame {
    /// How far the return address is above the stack pointer.
    pub depth: u64,
    /// Whether the caller's `rbp` is right below the return address, and not in the register.
    pub has_saved_rbp: bool,
}

/// The offsets in a method's code at which its frame is not whole.
#[derive(Debug, Default)]
pub struct PartialFrames(Vec<(Range<usize>, PartialFrame)>);

impl PartialFrames {
    /// Finds them in `code`, whose frame has `frame_bytes` from the offset `complete_at` on.
    pub fn find(code: &[u8], frame_bytes: u64, complete_at: usize) -> Self {
        let mut found = Self::default();
        found.add_prologue(&code[..complete_at.min(code.len()).min(MAX_PROLOGUE_BYTES)]);
        found.add_epilogues(code, frame_bytes);
        found
    }

    /// Returns the frame at `offset`, or `None` if it is whole there.
    pub fn at(&self, offset: usize) -> Option<PartialFrame> {
        self.0.iter().find(|(offsets, _)| offsets.contains(&offset)).map(|&(_, frame)| frame)
    }

    /// Returns how many bytes it keeps.
    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    /// Follows `push rbp; sub rsp, N`, or `sub rsp, N; mov [rsp + N - 8], rbp`.
    fn add_prologue(&mut self, code: &[u8]) {
        let mut frame = PartialFrame { depth: 0, has_saved_rbp: false };
        let mut start = 0;
        for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
            let mut next = frame;
            match instruction.code() {
                Code::Push_r64 if instruction.op0_register() == Register::RBP => {
                    next = PartialFrame { depth: frame.depth + 8, has_saved_rbp: true };
                }
                Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32
                    if instruction.op0_register() == Register::RSP =>
                {
                    next.depth += u64::from(instruction.immediate(1) as u32);
                }
                Code::Mov_rm64_r64
                    if instruction.memory_base() == Register::RSP
                        && instruction.op1_register() == Register::RBP =>
                {
                    next.has_saved_rbp = true;
                }
                _ => {}
            }
            if next != frame {
                let end = instruction.next_ip() as usize;
                self.0.push((start..end, frame));
                start = end;
                frame = next;
            }
        }
        self.0.push((start..code.len(), frame));
    }

    /// Finds each `add rsp, N; pop rbp`, and what follows that up to its `ret` or `jmp`.
    fn add_epilogues(&mut self, code: &[u8], frame_bytes: u64) {
        let Ok(size) = u32::try_from(frame_bytes.wrapping_sub(16)) else { return };
        let long_form = [&[0x48, 0x81, 0xc4], &size.to_le_bytes()[..], &[POP_RBP]].concat();
        let short_form = vec![0x48, 0x83, 0xc4, size as u8, POP_RBP];
        for pattern in [long_form].into_iter().chain((size < 0x80).then_some(short_form)) {
            for start in memchr::memmem::find_iter(code, &pattern).take(MAX_EPILOGUES) {
                let after_pop = start + pattern.len();
                let end = after_pop + bytes_until_return(&code[after_pop..]);
                self.0.extend([
                    (after_pop - 1..after_pop, PartialFrame { depth: 8, has_saved_rbp: true }),
                    (after_pop..end, PartialFrame { depth: 0, has_saved_rbp: false }),
                ]);
            }
        }
    }
}

/// Returns the length of the check for a safepoint at the start of `code`, with the return.
fn bytes_until_return(code: &[u8]) -> usize {
    let mut instructions = Decoder::new(64, code, DecoderOptions::NONE).into_iter().take(4);
    let last = instructions.find(|it| matches!(it.code(), Code::Retnq | Code::Jmp_rel32_64));
    last.map_or(1, |instruction| instruction.next_ip() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instruction_of_a_prologue_and_an_epilogue_has_its_depth() {
        let instructions: [(&[u8], Option<u64>); 9] = [
            (&[0x89, 0x84, 0x24, 0x00, 0xc0, 0xfe, 0xff], Some(0)), // mov [rsp - 0x14000], eax
            (&[0x55], Some(0)),                                     // push rbp
            (&[0x48, 0x83, 0xec, 0x20], Some(8)),                   // sub rsp, 0x20
            (&[0x90], None),
            (&[0x48, 0x83, 0xc4, 0x20], None), // add rsp, 0x20
            (&[POP_RBP], Some(8)),
            (&[0x49, 0x3b, 0x67, 0x28], Some(0)), // cmp rsp, [r15 + 0x28]
            (&[0xc3], Some(0)),                   // ret
            (&[0x90], None),
        ];
        let code = instructions.map(|(bytes, _)| bytes).concat();
        let frames = PartialFrames::find(&code, 0x30, 12);
        let mut offset = 0;
        for (bytes, depth) in instructions {
            assert_eq!(frames.at(offset).map(|frame| frame.depth), depth, "at {offset}");
            offset += bytes.len();
        }
    }
}
