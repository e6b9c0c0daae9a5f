//! Listing the BPF programs that were loaded before the recording. nsrecord never loads one.
//!
//! `bpf()` gives the length of each function, and 15 characters of the program's name.
//! `/proc/kallsyms` gives the name that a KSYMBOL record would have, but no length, so a seccomp
//! filter next to a program would take its name. Each is therefore asked for its part.

use super::kallsyms::for_each_line;
use crate::binaries::{Image, ImageRef};
use crate::error::ResultExt;
use crate::sys;
use crate::track::Mapping;
use crate::util::text;
use foldhash::HashMap;
use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::os::fd::{AsRawFd, OwnedFd};

const BPF_PROG_GET_NEXT_ID: u32 = 11;
const BPF_PROG_GET_FD_BY_ID: u32 = 13;
const BPF_OBJ_GET_INFO_BY_FD: u32 = 15;
const MAX_PROGRAMS: usize = 20_000;
const MAX_FUNCTIONS_PER_PROGRAM: usize = 256;
/// The "modules" under which kallsyms lists the code of ftrace and kprobes. Each has its own page.
const TRACING_MODULES: [&[u8]; 2] = [b"[__builtin__ftrace]", b"[__builtin__kprobes]"];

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
    btf_id: u32,
    func_info_rec_size: u32,
}

/// The code of one function of a program.
struct JitedFunction {
    start: u64,
    size: u32,
    /// The program's own name, if this is its first function. BTF can have a longer one.
    name: Option<Vec<u8>>,
    has_btf: bool,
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
    let programs = ids.take(MAX_PROGRAMS).filter_map(open_program);
    let functions: Vec<JitedFunction> =
        programs.flat_map(|program| list_functions(&program)).collect();
    // Reading all of kallsyms is slow, and gives no other names to programs as plain as systemd's.
    if functions.iter().any(|function| function.has_btf || function.name.is_none())
        && let Some(kallsyms) = File::open("/proc/kallsyms").ok_or_debug("cannot open kallsyms")
    {
        return name_functions(functions, kallsyms);
    }
    name_functions(functions, std::io::empty())
}

/// Returns the mappings of those `functions` that have a name, and of the tracers' trampolines.
fn name_functions(functions: Vec<JitedFunction>, kallsyms: impl Read) -> Vec<Mapping<ImageRef>> {
    let mut by_start: HashMap<u64, JitedFunction> =
        functions.into_iter().map(|function| (function.start, function)).collect();
    let mut mappings = Vec::new();
    for_each_line(kallsyms, |line| {
        if line.module == b"[bpf]"
            && let Some(function) = by_start.get_mut(&line.address)
        {
            function.name = Some(line.name.into());
        } else if TRACING_MODULES.contains(&line.module) && line.address != 0 {
            let size = sys::page_size() as u64;
            mappings.push(Image::generated_mapping(line.name, line.address, size));
        }
        ControlFlow::Continue(())
    });
    for JitedFunction { start, size, name, .. } in by_start.into_values() {
        mappings.extend(name.map(|name| Image::generated_mapping(&name, start, size.into())));
    }
    mappings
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

fn list_functions(program: &OwnedFd) -> Vec<JitedFunction> {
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
    let mut name = Some(name);
    let to_function = |(start, size): (u64, u32)| JitedFunction {
        start,
        size,
        name: name.take(),
        has_btf: info.btf_id != 0,
    };
    let functions = starts.into_iter().zip(lengths).map(to_function);
    functions.filter(|function| function.start != 0 && function.size != 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_function_has_the_name_from_kallsyms_and_the_length_from_bpf() {
        let function = |start: u64, name: Option<&str>| JitedFunction {
            start,
            size: 0x40,
            name: name.map(Vec::from),
            has_btf: true,
        };
        let functions = vec![
            function(0x1000, Some("bpf_prog_aa_cil_from_contai")),
            function(0x2000, None),
            function(0x3000, Some("bpf_prog_cc_unlisted")),
            function(0x4000, None),
        ];
        let kallsyms = b"1000 t bpf_prog_aa_cil_from_container\t[bpf]\n\
            2000 t bpf_prog_bb_lookup\t[bpf]\n4000 t mount\t[fs]\n\
            10000 t ftrace_trampoline\t[__builtin__ftrace]\n";
        let mut mappings = name_functions(functions, &kallsyms[..]);
        mappings.sort_by_key(|mapping| mapping.start);
        let describe = |Mapping { start, end, image, .. }: &Mapping<ImageRef>| {
            format!("{start:x}..{end:x} {}", text::from_bytes(&image.path))
        };
        assert_eq!(
            mappings.iter().map(describe).collect::<Vec<_>>(),
            [
                "1000..1040 bpf_prog_aa_cil_from_container",
                "2000..2040 bpf_prog_bb_lookup",
                "3000..3040 bpf_prog_cc_unlisted",
                &format!("10000..{:x} ftrace_trampoline", 0x10000 + sys::page_size()),
            ]
        );
    }
}
