//! Mounts that are attached nowhere, so that no mount table changes.

use super::own_new_fd;
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// Mounts a filesystem of the given type, and returns its root. It lasts as long as the descriptor.
pub fn mount_detached(filesystem: &CStr) -> nix::Result<OwnedFd> {
    const FSOPEN_CLOEXEC: u32 = 1;
    const FSMOUNT_CLOEXEC: u32 = 1;
    const FSCONFIG_CMD_CREATE: u32 = 6;
    // SAFETY: the name outlives the call, and the result is a new descriptor.
    let context = unsafe {
        own_new_fd(libc::syscall(libc::SYS_fsopen, filesystem.as_ptr(), FSOPEN_CLOEXEC))
    }?;
    let context_fd = context.as_raw_fd();
    // SAFETY: this command takes no key and no value.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_fsconfig, context_fd, FSCONFIG_CMD_CREATE, 0_usize, 0_usize, 0)
    })?;
    // SAFETY: the call takes no pointer, and the result is a new descriptor.
    unsafe { own_new_fd(libc::syscall(libc::SYS_fsmount, context_fd, FSMOUNT_CLOEXEC, 0)) }
}

/// Pins the same file as `pinned`, on a private clone of its mount.
///
/// The kernel allows this only for a mount of the caller's own mount namespace.
pub fn clone_mount(pinned: impl AsFd) -> nix::Result<OwnedFd> {
    const OPEN_TREE_CLONE: i32 = 1;
    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | libc::AT_EMPTY_PATH;
    let fd = pinned.as_fd().as_raw_fd();
    // SAFETY: the path is a static string, and the result is a new descriptor.
    unsafe { own_new_fd(libc::syscall(libc::SYS_open_tree, fd, c"".as_ptr(), flags)) }
}

/// Like [`clone_mount`], for a mount of the mount namespace `namespace`. It needs CAP_SYS_CHROOT.
///
/// Entering a namespace changes a thread's root, so a new thread does that, and nothing else.
pub fn clone_mount_in(namespace: BorrowedFd<'_>, pinned: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let enter_and_clone = || {
        unshare(CloneFlags::CLONE_FS)?;
        setns(namespace, CloneFlags::CLONE_NEWNS)?;
        clone_mount(pinned)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, enter_and_clone)?;
        Ok(thread.join().map_err(|_| io::ErrorKind::Other)??)
    })
}
