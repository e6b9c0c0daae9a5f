//! Safe wrappers for the system calls that nix and std lack.
//!
//! - [`clock`] reads the clock that the kernel's records use, and a [`Waker`] ends a thread's wait.
//! - [`pin`] and its relatives get hold of a file without opening it, and [`FileStat`] is what the
//!   kernel has cached about one. Neither asks a network or FUSE server, which may not answer.
//! - The rest concerns mounts, cgroup ids, thread priorities and signals.

mod cgroup;
pub mod clock;
mod file;
mod mount;
mod process;
mod waker;

pub use cgroup::{cgroup_id, open_cgroup_by_id};
pub use file::{
    FileStat, cached_stat, create_private, fd_path, open_regular, pin, pin_at, pin_beneath,
    pin_beneath_if_cached, pin_if_cached, read_bounded,
};
pub use mount::{clone_mount, clone_mount_in, mount_detached};
pub use process::{
    append_memory, copy_memory, exit_code_of_reaped, initial_stack_address, is_signal_ignored,
    lower_thread_priority, make_thread_prompt, namespace_id, page_size, pidfd, pin_thread,
    raise_limit, raise_thread_priority, release_free_memory, reset_thread_priority, resident_bytes,
    set_lowest_thread_priority, start_empty_fd_table, sysctl, unmap_large_blocks_when_freed,
};
pub use waker::Waker;

use nix::errno::Errno;
use std::os::fd::{FromRawFd, OwnedFd};

/// Takes ownership of the descriptor that a system call has just returned, or returns its error.
///
/// # Safety
/// `result` is negative, or a descriptor that nothing else owns.
pub unsafe fn own_new_fd(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller promises that nothing else owns the descriptor.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
