//! From x86-64 machine code to what each instruction does to the stack and to the flow of control.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};

/// `mov $SYS_rt_sigreturn, %rax; syscall`, and the same with `%eax`.
const SIGRETURNS: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];

/// Where control goes after an instruction. Targets are distances from [`Code::base`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// The target is `None` if the call is indirect.
    Call(Option<u32>),
    /// To the target, or to the next instruction.
    Branch(u32),
    Jump(u32),
    /// To the address in a fixed place, as in a PLT. That is another function.
    JumpThroughSlot,
    /// To a computed address, which may be a case of a `switch` or another function.
    ComputedJump,
    Return,
    Stop,
}

/// What an instruction does to the stack pointer. A call does nothing, once it has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackEffect {
    /// It moves down by this many bytes.
    Grow(i32),
    /// It moves by an amount that is known only when the code runs, as for `alloca`.
    GrowByUnknown,
    /// It gets the value of something else.
    Replace,
}

/// What an instruction does with the frame pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FramePointerEffect {
    None,
    Push,
    Pop,
    SetToStackPointer,
    Clear,
    Leave,
    Overwrite,
}

/// What the analysis needs to know of one instruction.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    /// The distance from [`Code::base`].
    pub start: u32,
    pub flow: Flow,
    pub stack: StackEffect,
    pub frame_pointer: FramePointerEffect,
    /// Whether it is the first of the two that return from a signal handler.
    pub starts_sigreturn: bool,
    /// Whether it is of a kind that fills the space between functions.
    pub is_padding: bool,
    length: u8,
}

impl Instruction {
    /// Returns the distance of the byte after it.
    pub fn end(&self) -> u32 {
        self.start + u32::from(self.length)
    }
}

/// The instructions of some ranges of one binary, in the order of their addresses.
pub struct Code {
    /// The address that distances count from.
    pub base: u64,
    pub instructions: Vec<Instruction>,
    /// The distances whose addresses the code computes, such as those of callbacks.
    pub taken_addresses: Vec<u32>,
}

impl Code {
    /// Creates it without instructions.
    pub fn new(base: u64) -> Self {
        Self { base, instructions: Vec::new(), taken_addresses: Vec::new() }
    }

    /// Decodes `bytes`, which are at `address` and above all that was added before.
    pub fn add(&mut self, address: u64, bytes: &[u8]) {
        let first = address.wrapping_sub(self.base);
        if first.saturating_add(bytes.len() as u64) >= u64::from(u32::MAX) {
            return;
        }
        for decoded in Decoder::with_ip(64, bytes, first, DecoderOptions::NONE) {
            let rest = &bytes[(decoded.ip() - first) as usize..];
            if decoded.mnemonic() == Mnemonic::Lea && decoded.is_ip_rel_memory_operand() {
                self.taken_addresses.extend(u32::try_from(decoded.ip_rel_memory_address()));
            }
            self.instructions.push(Instruction {
                start: decoded.ip() as u32,
                flow: flow_of(&decoded),
                stack: stack_effect_of(&decoded),
                frame_pointer: frame_pointer_effect_of(&decoded),
                starts_sigreturn: SIGRETURNS.iter().any(|code| rest.starts_with(code)),
                is_padding: matches!(decoded.mnemonic(), Mnemonic::Nop | Mnemonic::Int3),
                length: decoded.len() as u8,
            });
        }
    }

    /// Returns the index of the instruction that starts at `distance`.
    pub fn index_of(&self, distance: u32) -> Option<usize> {
        self.instructions.binary_search_by_key(&distance, |instruction| instruction.start).ok()
    }

    /// Returns whether `distance` is in any instruction.
    pub fn contains(&self, distance: u32) -> bool {
        let count = self.instructions.partition_point(|instruction| instruction.start <= distance);
        self.instructions[..count].last().is_some_and(|instruction| distance < instruction.end())
    }

    /// Returns the index of the instruction that directly follows the one at `index`.
    pub fn next(&self, index: usize) -> Option<usize> {
        let next = self.instructions.get(index + 1)?;
        (next.start == self.instructions[index].end()).then_some(index + 1)
    }
}

fn flow_of(decoded: &iced_x86::Instruction) -> Flow {
    // No instruction is at the highest distance, so that stands for any target out of range.
    let target = u32::try_from(decoded.near_branch_target()).unwrap_or(u32::MAX);
    match decoded.flow_control() {
        _ if decoded.mnemonic() == Mnemonic::Hlt => Flow::Stop,
        FlowControl::Call if decoded.is_call_near() => Flow::Call(Some(target)),
        FlowControl::IndirectCall => Flow::Call(None),
        FlowControl::ConditionalBranch => Flow::Branch(target),
        FlowControl::UnconditionalBranch => Flow::Jump(target),
        FlowControl::IndirectBranch if decoded.is_ip_rel_memory_operand() => Flow::JumpThroughSlot,
        FlowControl::IndirectBranch => Flow::ComputedJump,
        FlowControl::Return => Flow::Return,
        FlowControl::Interrupt | FlowControl::Exception => Flow::Stop,
        _ => Flow::Next,
    }
}

/// Returns whether an instruction writes to any part of `register`, as an operand.
fn writes(decoded: &iced_x86::Instruction, register: Register) -> bool {
    use Mnemonic::{Bt, Call, Cmp, Div, Idiv, Jmp, Mul, Mulx, Nop, Push, Test, Xadd, Xchg};
    let is_operand = |index: u32| {
        index < decoded.op_count()
            && decoded.op_kind(index) == OpKind::Register
            && decoded.op_register(index).full_register() == register
    };
    match decoded.mnemonic() {
        Bt | Call | Cmp | Div | Idiv | Jmp | Mul | Nop | Push | Test => false,
        Mulx | Xadd | Xchg => is_operand(0) || is_operand(1),
        _ => is_operand(0),
    }
}

fn stack_effect_of(decoded: &iced_x86::Instruction) -> StackEffect {
    let grow =
        |bytes: i64| i32::try_from(bytes).map_or(StackEffect::GrowByUnknown, StackEffect::Grow);
    if decoded.mnemonic() == Mnemonic::Leave {
        return StackEffect::Replace;
    }
    if !writes(decoded, Register::RSP) {
        return match decoded.flow_control() {
            FlowControl::Next => StackEffect::Grow(-decoded.stack_pointer_increment()),
            _ => StackEffect::Grow(0),
        };
    }
    let immediate = decoded.try_immediate(1).ok().map(|value| value as i64);
    let is_stack_pointer_plus_constant =
        decoded.memory_base() == Register::RSP && decoded.memory_index() == Register::None;
    match (decoded.mnemonic(), immediate) {
        (Mnemonic::Sub, Some(bytes)) => grow(bytes),
        (Mnemonic::Add, Some(bytes)) => grow(bytes.wrapping_neg()),
        (Mnemonic::Lea, _) if is_stack_pointer_plus_constant => {
            grow((decoded.memory_displacement64() as i64).wrapping_neg())
        }
        (Mnemonic::Sub | Mnemonic::Add | Mnemonic::And, _) => StackEffect::GrowByUnknown,
        _ => StackEffect::Replace,
    }
}

fn frame_pointer_effect_of(decoded: &iced_x86::Instruction) -> FramePointerEffect {
    let source = decoded.op1_register();
    match decoded.mnemonic() {
        Mnemonic::Leave => FramePointerEffect::Leave,
        Mnemonic::Push if decoded.op0_register() == Register::RBP => FramePointerEffect::Push,
        _ if !writes(decoded, Register::RBP) => FramePointerEffect::None,
        Mnemonic::Pop => FramePointerEffect::Pop,
        Mnemonic::Mov if source == Register::RSP => FramePointerEffect::SetToStackPointer,
        Mnemonic::Xor if source == decoded.op0_register() => FramePointerEffect::Clear,
        _ => FramePointerEffect::Overwrite,
    }
}
