//! How far a function's own code reaches, judged by its branches.
//!
//! In a stripped file, the bytes after a function may be another that has no symbol. So only code
//! that the function falls into or branches to counts, and a jump that may be a tail call does not.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};
use object::elf::{EM_386, EM_AARCH64, EM_X86_64, Machine};
use std::collections::BTreeSet;

/// The numbers of `rt_sigreturn`, `exit` and `exit_group` on x86-64.
const FINAL_SYSTEM_CALLS: [u32; 3] = [15, 60, 231];

/// Where an instruction leads. Targets are distances from the function's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flow {
    Next,
    /// A no-op or a trap, with which linkers and assemblers fill the space between functions.
    Padding,
    Branch(u64),
    Jump(u64),
    IndirectJump,
    Call(Option<u64>),
    /// A return, or another instruction after which nothing runs.
    End,
}

#[derive(Clone, Copy, Debug)]
struct Instruction {
    start: u64,
    end: u64,
    flow: Flow,
}

/// The code that is certain to belong to a function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub size: u64,
    /// Whether more code may belong to it, as after a jump through a register.
    pub may_continue: bool,
}

/// Returns the extent of the function with which `code` starts.
pub fn extent_of(machine: Machine, code: &[u8]) -> Extent {
    match machine {
        EM_X86_64 => follow(&decode_x86(64, code)),
        EM_386 => follow(&decode_x86(32, code)),
        EM_AARCH64 => follow(&decode_arm64(code)),
        _ => Extent::default(),
    }
}

fn follow(instructions: &[Instruction]) -> Extent {
    let mut extent = Extent::default();
    // The addresses at which the function is known to go on, and those of other functions.
    let mut own = BTreeSet::from([0]);
    let mut called = BTreeSet::new();
    for (index, &Instruction { start, end, flow }) in instructions.iter().enumerate() {
        if !own.contains(&start) {
            if flow == Flow::Padding {
                continue;
            }
            break;
        }
        if start > 0 && called.contains(&start) {
            break;
        }
        extent.size = end;
        let rest = &instructions[index + 1..];
        match flow {
            Flow::Next | Flow::Padding => _ = own.insert(end),
            Flow::Branch(target) => own.extend([end, target]),
            Flow::Call(target) => {
                called.extend(target);
                // Padding follows a call that does not return, or else comes before a loop.
                if rest.first().is_some_and(|next| next.flow != Flow::Padding) {
                    own.insert(end);
                } else {
                    extent.may_continue = true;
                }
            }
            Flow::Jump(target) => {
                let Some(next) = rest.iter().find(|next| next.flow != Flow::Padding) else { break };
                let skips_code = target > next.start;
                if skips_code && (own.contains(&next.start) || leads_back(rest, target, next.start))
                {
                    own.extend([next.start, target]);
                }
            }
            Flow::IndirectJump => extent.may_continue = true,
            Flow::End => {}
        }
    }
    extent
}

/// Returns whether the code at `test` soon branches back to `body`, as at the bottom of a loop.
fn leads_back(instructions: &[Instruction], test: u64, body: u64) -> bool {
    const MAX_TEST_INSTRUCTIONS: usize = 64;
    let Ok(first) = instructions.binary_search_by_key(&test, |found| found.start) else {
        return false;
    };
    let flows = instructions[first..].iter().take(MAX_TEST_INSTRUCTIONS).map(|found| found.flow);
    flows
        .take_while(|flow| !matches!(flow, Flow::Jump(_) | Flow::IndirectJump | Flow::End))
        .any(|flow| flow == Flow::Branch(body))
}

/// Decodes `code` up to its first invalid instruction.
fn decode_x86(bitness: u32, code: &[u8]) -> Vec<Instruction> {
    let mut instructions = Vec::new();
    let mut has_final_call_number = false;
    for decoded in Decoder::new(bitness, code, DecoderOptions::NONE) {
        if decoded.is_invalid() {
            break;
        }
        let target = decoded.near_branch_target();
        let flow = match (decoded.mnemonic(), decoded.flow_control()) {
            (Mnemonic::Nop | Mnemonic::Int3, _) => Flow::Padding,
            (Mnemonic::Hlt, _) => Flow::End,
            (Mnemonic::Syscall, _) if has_final_call_number => Flow::End,
            (Mnemonic::Syscall, _) => Flow::Next,
            (_, FlowControl::ConditionalBranch) => Flow::Branch(target),
            (_, FlowControl::UnconditionalBranch) => Flow::Jump(target),
            (_, FlowControl::IndirectBranch) => Flow::IndirectJump,
            (_, FlowControl::Call) => Flow::Call(Some(target)),
            (_, FlowControl::IndirectCall) => Flow::Call(None),
            (_, FlowControl::Return | FlowControl::Exception) => Flow::End,
            _ => Flow::Next,
        };
        if matches!(decoded.op0_register(), Register::AL | Register::EAX | Register::RAX) {
            has_final_call_number = decoded.mnemonic() == Mnemonic::Mov
                && !matches!(decoded.op1_kind(), OpKind::Register | OpKind::Memory)
                && FINAL_SYSTEM_CALLS.contains(&decoded.immediate32());
        } else if flow != Flow::Next {
            has_final_call_number = false;
        }
        instructions.push(Instruction { start: decoded.ip(), end: decoded.next_ip(), flow });
    }
    instructions
}

fn decode_arm64(code: &[u8]) -> Vec<Instruction> {
    let decode = |(index, bytes): (usize, &[u8; 4])| {
        let start = 4 * index as u64;
        let word = u32::from_le_bytes(*bytes);
        // A signed number of instructions, in `bits` bits from the bit `lowest` on.
        let target = |lowest: u32, bits: u32| {
            let count = (word << (32 - lowest - bits)) as i32 >> (32 - bits);
            start.wrapping_add_signed(4 * i64::from(count))
        };
        let flow = match word >> 24 {
            _ if word == 0xd503_201f || word == 0 => Flow::Padding,
            0x14..=0x17 => Flow::Jump(target(0, 26)),
            0x94..=0x97 => Flow::Call(Some(target(0, 26))),
            // b.cond, cbz and cbnz; then tbz and tbnz.
            0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => Flow::Branch(target(5, 19)),
            0x36 | 0x37 | 0xb6 | 0xb7 => Flow::Branch(target(5, 14)),
            // br, blr and ret, with or without pointer authentication.
            0xd6 | 0xd7 => match word >> 21 & 7 {
                0 => Flow::IndirectJump,
                1 => Flow::Call(None),
                _ => Flow::End,
            },
            // brk
            0xd4 if word >> 21 & 7 == 1 => Flow::End,
            _ => Flow::Next,
        };
        Instruction { start, end: start + 4, flow }
    };
    code.as_chunks().0.iter().enumerate().map(decode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `dec %ecx; jnz` back to it; `ret`.
    const NEIGHBOUR: &[u8] = b"\xff\xc9\x75\xfc\xc3";

    #[test]
    fn a_function_has_all_its_own_code_and_none_of_its_neighbour() {
        let functions: [(&str, &[u8], &[u8]); 7] = [
            ("a loop", NEIGHBOUR, b""),
            ("two returns", b"\x74\x03\xc3\x90\x90\xff\xc9\xc3", b"\xcc"),
            ("a tail call of the neighbour", b"\xff\xc9\xeb\x02", b"\x66\x90"),
            ("a loop with its test at the end", b"\xeb\x02\xff\xc0\xff\xc9\x75\xfa\xc3", b""),
            ("a call that does not return", b"\xe8\x00\x10\x00\x00", b"\x90"),
            ("a call of the neighbour", b"\xe8\x00\x00\x00\x00", b""),
            ("a return from a signal", b"\xb8\x0f\x00\x00\x00\x0f\x05", b""),
        ];
        for (name, own, padding) in functions {
            let extent = extent_of(EM_X86_64, &[own, padding, NEIGHBOUR].concat());
            assert_eq!(extent.size, own.len() as u64, "{name}");
        }
    }

    #[test]
    fn an_arm64_function_ends_at_its_last_return() {
        // `cbz x0, +8; ret; subs x0, x0, #1; b.ne -4; ret`, and a neighbour.
        let code = [0xb400_0040, 0xd65f_03c0, 0xf100_0400, 0x54ff_ffe1, 0xd65f_03c0, 0xf100_0400];
        assert_eq!(extent_of(EM_AARCH64, code.map(u32::to_le_bytes).as_flattened()).size, 20);
    }
}
