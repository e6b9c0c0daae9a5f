//! Safe wrappers for the system calls that nix lacks.

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::{NixPath, unistd::gettid};
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Takes ownership of what a system call that makes a descriptor has just returned.
///
/// # Safety
/// `result` is negative, or a descriptor that nothing else owns.
pub unsafe fn adopt(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller vouches for it.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// A path that leads to what `fd` is open on, even if that is deleted or unmounted.
pub fn fd_path(fd: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Mounts a filesystem nowhere, so that no mount table changes.
pub fn detached_mount(filesystem: &CStr) -> nix::Result<OwnedFd> {
    const CLOEXEC: u32 = 1;
    const COMMAND_CREATE: u32 = 6;
    // SAFETY: the name outlives the call, and the result is a new descriptor.
    let context = unsafe { adopt(libc::syscall(libc::SYS_fsopen, filesystem.as_ptr(), CLOEXEC)) }?;
    // SAFETY: this command takes no key and no value.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), COMMAND_CREATE, 0_usize, 0_usize, 0)
    })?;
    // SAFETY: no pointers, and the result is a new descriptor.
    unsafe { adopt(libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), CLOEXEC, 0)) }
}

/// The file handle of a cgroup: eight bytes, which are its id.
#[repr(C)]
struct CgroupHandle {
    size: u32,
    kind: i32,
    id: [u8; 8],
}

/// The id that samples carry for the cgroup at `path`.
pub fn cgroup_id<P: NixPath + ?Sized>(folder: impl AsFd, path: &P) -> nix::Result<u64> {
    let (mut handle, mut mount) = (CgroupHandle { size: 8, kind: 0, id: [0; 8] }, 0_i32);
    // SAFETY: the handle says how much room it has, and all three pointers outlive the call.
    let result = path.with_nix_path(|path| unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            folder.as_fd().as_raw_fd(),
            path.as_ptr(),
            &raw mut handle,
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    })?;
    Errno::result(result).map(|_| u64::from_ne_bytes(handle.id))
}

/// Opens a cgroup by its id. `ESTALE` means that it was removed.
pub fn open_cgroup(mount: impl AsFd, id: u64) -> nix::Result<OwnedFd> {
    const FILEID_KERNFS: i32 = 0xfe;
    let handle = CgroupHandle { size: 8, kind: FILEID_KERNFS, id: id.to_ne_bytes() };
    // SAFETY: the handle is as long as it says and outlives the call, and the result is a new descriptor.
    unsafe {
        adopt(libc::syscall(
            libc::SYS_open_by_handle_at,
            mount.as_fd().as_raw_fd(),
            &raw const handle,
            libc::O_PATH | libc::O_CLOEXEC,
        ))
    }
}

/// The id of an open namespace that is never reused, on Linux 6.18 and later.
pub fn namespace_id(namespace: impl AsFd) -> Option<u64> {
    const NS_GET_ID: u32 = 0x8008_b70d;
    let mut id = 0_u64;
    // SAFETY: the request writes one u64, and `id` is one.
    (unsafe { libc::ioctl(namespace.as_fd().as_raw_fd(), NS_GET_ID as _, &raw mut id) } == 0)
        .then_some(id)
}

/// A descriptor that becomes readable when the process has exited.
pub fn pidfd(pid: u32) -> nix::Result<OwnedFd> {
    // SAFETY: no pointers, and the result is a new descriptor.
    unsafe { adopt(libc::syscall(libc::SYS_pidfd_open, pid, 0)) }
}

/// Makes the calling thread run ahead of ordinary tasks, if it may. For threads whose lateness loses data.
/// Gives whether it does now.
pub fn raise_thread_priority() -> bool {
    const NICE: i32 = -15;
    let tid = gettid().as_raw() as libc::id_t;
    // SAFETY: neither call takes a pointer.
    unsafe {
        libc::getpriority(libc::PRIO_PROCESS, tid) <= NICE
            || libc::setpriority(libc::PRIO_PROCESS, tid, NICE) == 0
    }
}

/// Gives the calling thread the priority of the main thread, whichever thread started it.
pub fn reset_thread_priority() {
    // SAFETY: neither call takes a pointer.
    unsafe {
        libc::setpriority(
            libc::PRIO_PROCESS,
            gettid().as_raw() as libc::id_t,
            libc::getpriority(libc::PRIO_PROCESS, std::process::id()),
        )
    };
}

pub fn is_ignored(signal: nix::sys::signal::Signal) -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and with no new action the call only writes the old one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Pins what `path` leads to without opening it, so that a FIFO, a device or a FUSE server cannot notice.
pub fn pin(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(nix::fcntl::open(
        path.as_ref(),
        OFlag::O_PATH | OFlag::O_CLOEXEC,
        nix::sys::stat::Mode::empty(),
    )?)
}

pub fn pin_at(folder: impl AsFd, name: &str) -> io::Result<OwnedFd> {
    Ok(nix::fcntl::openat(
        folder,
        name,
        OFlag::O_PATH | OFlag::O_CLOEXEC,
        nix::sys::stat::Mode::empty(),
    )?)
}

/// Like [`pin`], but follows no link and asks no filesystem. Fails before Linux 5.12.
pub fn pin_if_cached(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let resolve =
        ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::from_bits_retain(libc::RESOLVE_CACHED);
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(resolve);
    Ok(openat2(nix::fcntl::AT_FDCWD, path.as_ref(), how)?)
}

/// Pins the same file on a copy of its mount that is attached nowhere.
pub fn copy_mount(pinned: impl AsFd) -> nix::Result<OwnedFd> {
    const OPEN_TREE_CLONE: i32 = 1;
    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | libc::AT_EMPTY_PATH;
    // SAFETY: the path is a static string, and the result is a new descriptor.
    unsafe {
        adopt(libc::syscall(libc::SYS_open_tree, pinned.as_fd().as_raw_fd(), c"".as_ptr(), flags))
    }
}

/// Like [`pin`], with `root` as the root: no link and no `..` leads out of it.
pub fn pin_beneath(root: impl AsFd, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let how = || {
        OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS)
    };
    // A mount or a rename anywhere on the host can make the kernel give up on `..` and ask for another try.
    let mut attempts = (0..8).map(|_| openat2(&root, path.as_ref(), how()));
    Ok(attempts
        .find(|result| !matches!(result, Err(Errno::EAGAIN)))
        .unwrap_or(Err(Errno::EAGAIN))?)
}

/// What identifies a file and its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Status {
    /// Zero before Linux 5.8.
    pub mount: u64,
    pub device: (u32, u32),
    pub inode: u64,
    pub size: u64,
    /// In nanoseconds of Unix time.
    pub modified: i64,
    pub changed: i64,
    pub links: u32,
    pub owner: u32,
    pub is_regular: bool,
}

/// The status that the kernel has cached, so that a network or FUSE server is not asked. An empty path means `folder`.
pub fn cached_status<P: NixPath + ?Sized>(folder: impl AsFd, path: &P) -> io::Result<Status> {
    // SAFETY: all zeroes are a valid `statx`.
    let mut status: libc::statx = unsafe { std::mem::zeroed() };
    let (flags, mask) = (
        libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC,
        libc::STATX_BASIC_STATS | libc::STATX_MNT_ID,
    );
    // SAFETY: both pointers outlive the call, which writes one `statx`.
    Errno::result(path.with_nix_path(|path| unsafe {
        libc::syscall(
            libc::SYS_statx,
            folder.as_fd().as_raw_fd(),
            path.as_ptr(),
            flags,
            mask,
            &raw mut status,
        )
    })?)?;
    let nanos = |time: libc::statx_timestamp| {
        time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into())
    };
    Ok(Status {
        mount: status.stx_mnt_id,
        device: (status.stx_dev_major, status.stx_dev_minor),
        inode: status.stx_ino,
        size: status.stx_size,
        modified: nanos(status.stx_mtime),
        changed: nanos(status.stx_ctime),
        links: status.stx_nlink,
        owner: status.stx_uid,
        is_regular: u32::from(status.stx_mode) & libc::S_IFMT == libc::S_IFREG,
    })
}

/// Opens a pinned file for reading, if it is a regular one.
pub fn open_regular(pinned: impl AsFd) -> io::Result<File> {
    if !cached_status(&pinned, "")?.is_regular {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "not a regular file"));
    }
    // Without O_NONBLOCK, a lease on the file would hold up the open.
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(fd_path(&pinned))
}

/// All of `file`, unless it is longer than `limit`.
pub fn read_bounded(file: File, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
}

/// A number that nobody on the host can guess.
pub fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(0)
}

/// Locks `mutex` even if a job panicked with it, since that must cost only the job.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives memory that has been freed back to the kernel, which glibc otherwise keeps at its highest mark.
pub fn release_free_memory() {
    // SAFETY: it takes no pointer, and may be called from any thread.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
