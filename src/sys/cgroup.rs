//! Converting between a cgroup's directory and its kernel id, through file handles.

use super::own_new_fd;
use crate::model::CgroupKey;
use nix::NixPath;
use nix::errno::Errno;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// `struct file_handle` for a cgroup, whose eight bytes of data are its id.
#[repr(C)]
struct CgroupHandle {
    handle_bytes: u32,
    handle_type: i32,
    id: [u8; 8],
}

/// Returns the id that samples carry for the cgroup at `path` in `dir`, or at `dir` itself.
pub fn cgroup_id<P: NixPath + ?Sized>(dir: impl AsFd, path: &P) -> nix::Result<CgroupKey> {
    let mut handle = CgroupHandle { handle_bytes: 8, handle_type: 0, id: [0; 8] };
    let mut mount_id = 0_i32;
    // SAFETY: the handle says how large it is, and all three pointers outlive the call.
    let result = path.with_nix_path(|path| unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            dir.as_fd().as_raw_fd(),
            path.as_ptr(),
            &raw mut handle,
            &raw mut mount_id,
            libc::AT_EMPTY_PATH,
        )
    })?;
    Errno::result(result)?;
    Ok(CgroupKey(u64::from_ne_bytes(handle.id)))
}

/// Pins the directory of the cgroup with the kernel's id `key`. `ESTALE` means that it was removed.
pub fn open_cgroup_by_id(mount: impl AsFd, key: CgroupKey) -> nix::Result<OwnedFd> {
    const FILEID_KERNFS: i32 = 0xfe;
    let handle =
        CgroupHandle { handle_bytes: 8, handle_type: FILEID_KERNFS, id: key.0.to_ne_bytes() };
    // SAFETY: the handle is as large as it says and outlives the call, and the result is a new
    // descriptor.
    unsafe {
        own_new_fd(libc::syscall(
            libc::SYS_open_by_handle_at,
            mount.as_fd().as_raw_fd(),
            &raw const handle,
            libc::O_PATH | libc::O_CLOEXEC,
        ))
    }
}
