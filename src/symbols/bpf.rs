//! Listing the BPF programs that were loaded before the recording. nsrecord never loads one.
//!
//! `/proc/kallsyms` has them too, but without their lengths. A seccomp filter next to a program
//! would so take its name.

use crate::binaries::{Image, ImageRef};
use crate::sys;
use crate::track::Mapping;
use crate::util::text;
use std::os::fd::{AsRawFd, OwnedFd};

const BPF_PROG_GET_NEXT_ID: u32 = 11;
const BPF_PROG_GET_FD_BY_ID: u32 = 13;
const BPF_OBJ_GET_INFO_BY_FD: u32 = 15;
const MAX_PROGRAMS: usize = 20_000;
const MAX_FUNCTIONS_PER_PROGRAM: usize = 256;

/// The part of `union bpf_attr` for the commands that take a program's id.
#[repr(C)]
#[derive(Default)]
struct IdAttr {
    id: u32,
    next_id: u32,
    open_flags: u32,
}

/// The part of `union bpf_attr` for `BPF_OBJ_GET_INFO_BY_FD`.
#[repr(C)]
struct InfoAttr {
    fd: u32,
    info_len: u32,
    info: u64,
}

/// `struct bpf_prog_info`, as far as it is needed.
#[repr(C)]
#[derive(Default)]
struct ProgramInfo {
    type_and_id: [u32; 2],
    tag: [u8; 8],
    unused_before_name: [u64; 6],
    name: [u8; 16],
    unused_after_name: [u64; 3],
    nr_jited_ksyms: u32,
    nr_jited_func_lens: u32,
    jited_ksyms: u64,
    jited_func_lens: u64,
}

/// Calls `bpf(2)`.
///
/// # Safety
/// `attr` has the layout that `command` expects, and the pointers in it are valid for the call.
unsafe fn bpf<A>(command: u32, attr: &mut A) -> libc::c_long {
    // SAFETY: `attr` is as large as the call is told, and the caller vouches for its contents.
    unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<A>()) }
}

/// Returns a mapping for each function of each loaded program. It is empty without CAP_SYS_ADMIN.
pub fn list_programs() -> Vec<Mapping<ImageRef>> {
    let ids = std::iter::successors(next_program_id(0), |&id| next_program_id(id));
    ids.take(MAX_PROGRAMS)
        .filter_map(open_program)
        .flat_map(|program| list_functions(&program))
        .collect()
}

fn next_program_id(id: u32) -> Option<u32> {
    let mut attr = IdAttr { id, ..IdAttr::default() };
    // SAFETY: the command expects this layout, which has no pointer.
    let result = unsafe { bpf(BPF_PROG_GET_NEXT_ID, &mut attr) };
    (result == 0).then_some(attr.next_id)
}

fn open_program(id: u32) -> Option<OwnedFd> {
    let mut attr = IdAttr { id, ..IdAttr::default() };
    // SAFETY: the command expects this layout, which has no pointer. The result is a new
    // descriptor.
    unsafe { sys::own_new_fd(bpf(BPF_PROG_GET_FD_BY_ID, &mut attr)) }.ok()
}

fn list_functions(program: &OwnedFd) -> Vec<Mapping<ImageRef>> {
    let mut starts = [0_u64; MAX_FUNCTIONS_PER_PROGRAM];
    let mut lengths = [0_u32; MAX_FUNCTIONS_PER_PROGRAM];
    let mut info = ProgramInfo {
        nr_jited_ksyms: MAX_FUNCTIONS_PER_PROGRAM as u32,
        nr_jited_func_lens: MAX_FUNCTIONS_PER_PROGRAM as u32,
        jited_ksyms: starts.as_mut_ptr() as u64,
        jited_func_lens: lengths.as_mut_ptr() as u64,
        ..ProgramInfo::default()
    };
    let mut attr = InfoAttr {
        fd: program.as_raw_fd() as u32,
        info_len: size_of::<ProgramInfo>() as u32,
        info: &raw mut info as u64,
    };
    // SAFETY: the command expects this layout. `info` and the two arrays outlive the call and are
    // as large as it is told, and the other pointers in `info` are null.
    unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut attr) };

    let mut name = format!("bpf_prog_{}", text::hex(&info.tag)).into_bytes();
    let own_name = text::until_nul(&info.name);
    if !own_name.is_empty() {
        name.push(b'_');
        name.extend(own_name);
    }
    let functions =
        starts.into_iter().zip(lengths).filter(|&(start, length)| start != 0 && length != 0);
    functions.map(|(start, length)| Image::generated_mapping(&name, start, length.into())).collect()
}
