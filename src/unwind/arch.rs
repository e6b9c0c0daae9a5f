//! What differs between x86-64 and arm64. Registers have their DWARF numbers.

use super::cfi::{FrameRule, RegisterRule, SavedRegister};
use crate::events::attr::UNWIND_REGS_MASK;
use crate::sys;
use std::sync::LazyLock;

const IS_ARM64: bool = cfg!(target_arch = "aarch64");
/// Whether a call leaves its return address in a register, so that a leaf function needs no frame.
pub const HAS_LINK_REGISTER: bool = IS_ARM64;

/// The registers that the unwinder follows have numbers below this.
pub const REGISTER_COUNT: usize = 33;
/// The registers in a sample, in the kernel's order.
pub const SAMPLED_REGISTERS: &[u8] = if IS_ARM64 {
    &[29, 30, 31, 32]
} else {
    &[0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15]
};
pub const FRAME_POINTER: u8 = if IS_ARM64 { 29 } else { 6 };
pub const STACK_POINTER: u8 = if IS_ARM64 { 31 } else { 7 };
pub const PROGRAM_COUNTER: u8 = if IS_ARM64 { 32 } else { 16 };
/// On arm64 only.
pub const LINK_REGISTER: u8 = 30;

const _: () = assert!(SAMPLED_REGISTERS.len() == UNWIND_REGS_MASK.count_ones() as usize);

/// Returns a return address without the signature of arm64's pointer authentication.
///
/// That starts above the kernel's number of address bits, which can be 39, 42, 47 or 48.
#[inline]
pub fn strip_signature(address: u64) -> u64 {
    static MASK: LazyLock<u64> = LazyLock::new(|| address_mask(sys::initial_stack_address()));
    if IS_ARM64 { address & *MASK } else { address }
}

/// Returns the bits of user addresses, given one in the initial stack, which is at their very top.
fn address_mask(stack_address: u64) -> u64 {
    const DEFAULT_BITS: u32 = 48;
    let bits = stack_address.checked_ilog2().map_or(DEFAULT_BITS, |highest| highest + 1);
    u64::MAX >> (u64::BITS - bits)
}

/// Returns the rule for the return from a signal handler, if that is at `offset` in the `vdso`.
///
/// On arm64 that code has no entry in `.eh_frame`.
pub fn vdso_signal_rule(vdso: &[u8], offset: u64) -> Option<FrameRule> {
    /// `mov x8, #__NR_rt_sigreturn; svc #0`.
    const SIGRETURN: [u8; 8] = [0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];
    let starts_sigreturn =
        |start: u64| vdso.get(start as usize..).is_some_and(|code| code.starts_with(&SIGRETURN));
    // As a caller it is looked up one byte early, and as a leaf at either instruction.
    if !IS_ARM64
        || ![offset + 1, offset, offset.saturating_sub(4)].into_iter().any(starts_sigreturn)
    {
        return None;
    }
    Some(SIGNAL_RULE.clone())
}

/// The rule for the code that a signal handler returns to. It describes the kernel's `rt_sigframe`.
pub static SIGNAL_RULE: LazyLock<FrameRule> = LazyLock::new(|| {
    // On arm64 a `siginfo_t`, the start of `ucontext` and `fault_address` come before the
    // registers, and on x86-64 only the start of `ucontext`.
    let first_offset = if IS_ARM64 { 128 + 176 + 8 } else { 40 };
    let registers: Vec<u8> = match IS_ARM64 {
        true => (0..=PROGRAM_COUNTER).collect(),
        false => vec![8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16],
    };
    let to_saved = |(index, register): (i64, u8)| SavedRegister {
        register,
        rule: RegisterRule::Offset(first_offset + 8 * index),
    };
    FrameRule {
        cfa: RegisterRule::Register { register: STACK_POINTER, addend: 0 },
        saved: (0..).zip(registers).map(to_saved).collect(),
        return_address_register: PROGRAM_COUNTER,
        is_signal_frame: true,
    }
});

/// Returns the rule for arm64 code that has no frame, and its return address in the link register.
pub fn link_register_rule() -> FrameRule {
    FrameRule {
        cfa: RegisterRule::Register { register: STACK_POINTER, addend: 0 },
        saved: Box::default(),
        return_address_register: LINK_REGISTER,
        is_signal_frame: false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mask_has_as_many_bits_as_the_kernel_gives_a_process() {
        let stacks = [0x7f_c123_4560, 0x3ff_c123_4560, 0x7fff_c123_4560, 0xffff_c123_4560, 0];
        assert_eq!(stacks.map(|stack| address_mask(stack).count_ones()), [39, 42, 47, 48, 48]);
        let own_code = address_mask as fn(u64) -> u64 as usize as u64;
        assert_eq!(own_code & address_mask(sys::initial_stack_address()), own_code);
    }
}
