//! Sampling the calling thread as the kernel would, for tests and benchmarks.

use super::arch::{FRAME_POINTER, PROGRAM_COUNTER, SAMPLED_REGISTERS, STACK_POINTER};
use crate::records::bytes_of;
use std::hint::black_box;
use std::os::unix::fs::FileExt;

/// A thread's registers and stack, with the return addresses that libgcc found there.
#[derive(Clone)]
pub struct Capture {
    pub regs: Vec<u8>,
    pub stack: Vec<u8>,
    pub libgcc_frames: Vec<u64>,
}

/// Returns the registers of a sample, of which all others are zero.
pub fn sampled_regs(pc: u64, sp: u64, fp: u64) -> Vec<u8> {
    bytes_of(SAMPLED_REGISTERS.iter().map(|&register| match register {
        PROGRAM_COUNTER => pc,
        STACK_POINTER => sp,
        FRAME_POINTER => fp,
        _ => 0,
    }))
}

/// Samples the calling thread.
#[inline(never)]
pub fn capture() -> Capture {
    let (pc, sp, fp): (u64, u64, u64);
    // SAFETY: the instructions only copy registers.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
            out("rax") pc, out("rcx") sp, out("rdx") fp,
        );
    }
    // SAFETY: the instructions only copy registers.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "adr {}, .", "mov {}, sp", "mov {}, x29",
            out(reg) pc, out(reg) sp, out(reg) fp,
        );
    }
    let mut frames = [std::ptr::null_mut(); 128];
    // SAFETY: the array is as long as the call is told.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    // The read stops at the end of the stack's mapping, as the kernel's copy does.
    let mut stack = vec![0; 60 << 10];
    let size = std::fs::File::open("/proc/self/mem").unwrap().read_at(&mut stack, sp).unwrap();
    stack.truncate(size);
    let libgcc_frames = frames[..count as usize].iter().map(|frame| frame.addr() as u64).collect();
    Capture { regs: sampled_regs(pc, sp, fp), stack, libgcc_frames }
}

/// Samples it below `depth` more frames.
#[inline(never)]
pub fn capture_at_depth(depth: usize) -> Capture {
    let capture = if depth == 0 { capture() } else { capture_at_depth(black_box(depth - 1)) };
    // This keeps the call from being a tail call.
    black_box(&capture);
    capture
}
