//! Lists the BPF programs that were loaded before the recording. Nothing is ever loaded.
//!
//! `/proc/kallsyms` has them too, but without lengths, so a seccomp filter next to one would take its name.

use super::{Image, ImageRef};
use crate::records::Cursor;
use crate::track::Mapping;
use crate::{sys, text};
use std::os::fd::{AsRawFd, OwnedFd};

const GET_NEXT_ID: u32 = 11;
const GET_FD_BY_ID: u32 = 13;
const GET_INFO_BY_FD: u32 = 15;
const MOST_PROGRAMS: usize = 20_000;
const MOST_FUNCTIONS: usize = 256;

/// `struct bpf_prog_info`, as far as it is needed.
#[repr(C)]
#[derive(Default)]
struct Info {
    kind_and_id: [u32; 2],
    tag: [u8; 8],
    unused: [u64; 6],
    name: [u8; 16],
    also_unused: [u64; 3],
    start_count: u32,
    length_count: u32,
    starts: u64,
    lengths: u64,
}

/// # Safety
/// The words of `arguments` that `command` takes as pointers must be valid for it.
unsafe fn bpf(command: u32, arguments: &mut [u32; 4]) -> libc::c_long {
    // SAFETY: `arguments` is as long as is said, and the caller vouches for what it points to.
    unsafe { libc::syscall(libc::SYS_bpf, command, arguments.as_mut_ptr(), size_of_val(arguments)) }
}

fn functions(program: &OwnedFd) -> Vec<Mapping<ImageRef>> {
    let (mut starts, mut lengths) = ([0_u64; MOST_FUNCTIONS], [0_u32; MOST_FUNCTIONS]);
    let mut info = Info {
        start_count: MOST_FUNCTIONS as u32,
        length_count: MOST_FUNCTIONS as u32,
        starts: starts.as_mut_ptr() as u64,
        lengths: lengths.as_mut_ptr() as u64,
        ..Info::default()
    };
    let address = &raw mut info as u64;
    let mut arguments = [
        program.as_raw_fd() as u32,
        size_of::<Info>() as u32,
        address as u32,
        (address >> 32) as u32,
    ];
    // SAFETY: `info` and the two lists outlive the call, and are as long as is said. Its other pointers are null.
    unsafe { bpf(GET_INFO_BY_FD, &mut arguments) };
    let own_name = Cursor::new(&info.name).text();
    let mut name = format!("bpf_prog_{}", text::hex(&info.tag)).into_bytes();
    name.extend(own_name.first().map(|_| b'_').iter().chain(own_name));
    let parts =
        starts.into_iter().zip(lengths).filter(|&(start, length)| start != 0 && length != 0);
    parts.map(|(start, length)| Image::generated(&name, start, length.into())).collect()
}

/// Empty without CAP_SYS_ADMIN.
pub fn programs() -> Vec<Mapping<ImageRef>> {
    let ids = std::iter::successors(Some(0), |&last| {
        let mut arguments = [last, 0, 0, 0];
        // SAFETY: this command takes no pointer.
        (unsafe { bpf(GET_NEXT_ID, &mut arguments) } == 0).then_some(arguments[1])
    });
    // SAFETY: this command takes no pointer, and its result is a new descriptor.
    let open = |id: u32| unsafe { sys::adopt(bpf(GET_FD_BY_ID, &mut [id, 0, 0, 0])) }.ok();
    ids.skip(1)
        .take(MOST_PROGRAMS)
        .filter_map(open)
        .flat_map(|program| functions(&program))
        .collect()
}
