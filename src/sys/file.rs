//! Reaching files that a container may control.
//!
//! To *pin* a file is to hold an `O_PATH` descriptor of it. That keeps the file reachable after it
//! is deleted or unmounted, and is no `open`: a FIFO, a device or a FUSE server does not notice.

use crate::model::UnixNs;
use nix::NixPath;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::Mode;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const PIN_FLAGS: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// Returns a path that leads to the file of `fd`, even if that is deleted or unmounted.
pub fn fd_path(fd: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Pins the file at `path`, following links.
pub fn pin(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(openat(AT_FDCWD, path.as_ref(), PIN_FLAGS, Mode::empty())?)
}

/// Pins the file at the relative path `name` in `dir`, following links.
pub fn pin_at(dir: impl AsFd, name: &str) -> io::Result<OwnedFd> {
    Ok(openat(dir, name, PIN_FLAGS, Mode::empty())?)
}

/// Pins the file at `path` without following a link or asking a filesystem. It needs Linux 5.12.
pub fn pin_if_cached(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let cached = ResolveFlag::from_bits_retain(libc::RESOLVE_CACHED);
    let how = OpenHow::new().flags(PIN_FLAGS).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS | cached);
    Ok(openat2(AT_FDCWD, path.as_ref(), how)?)
}

/// Pins the file at `path` as if `root` were `/`, so that no link and no `..` leads out of it.
pub fn pin_beneath(root: impl AsFd, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    const MAX_ATTEMPTS: usize = 8;
    let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
    for _ in 0..MAX_ATTEMPTS {
        match openat2(&root, path.as_ref(), OpenHow::new().flags(PIN_FLAGS).resolve(resolve)) {
            // A mount or a rename anywhere on the host can make the kernel give up on `..`.
            Err(Errno::EAGAIN) => {}
            result => return Ok(result?),
        }
    }
    Err(Errno::EAGAIN.into())
}

/// Does what [`pin_beneath`] does without asking a filesystem. It needs Linux 5.12.
pub fn pin_beneath_if_cached(root: impl AsFd, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let resolve = ResolveFlag::RESOLVE_IN_ROOT
        | ResolveFlag::RESOLVE_NO_SYMLINKS
        | ResolveFlag::from_bits_retain(libc::RESOLVE_CACHED);
    Ok(openat2(root, path.as_ref(), OpenHow::new().flags(PIN_FLAGS).resolve(resolve))?)
}

/// The fields of `statx` that identify a file and a version of its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileStat {
    /// The id of the mount that it was reached through. Zero before Linux 5.8.
    pub mount_id: u64,
    pub device_major: u32,
    pub device_minor: u32,
    pub inode: u64,
    pub size: u64,
    pub mtime: UnixNs,
    pub ctime: UnixNs,
    pub link_count: u32,
    pub uid: u32,
    pub is_regular: bool,
}

/// Returns what the kernel has cached about `path` in `dir`, or about `dir` if `path` is empty.
///
/// A network or FUSE server is not asked, because it may not answer.
pub fn cached_stat<P: NixPath + ?Sized>(dir: impl AsFd, path: &P) -> io::Result<FileStat> {
    // SAFETY: all zeroes are a valid `statx`.
    let mut stat: libc::statx = unsafe { std::mem::zeroed() };
    let flags = libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC;
    let mask = libc::STATX_BASIC_STATS | libc::STATX_MNT_ID;
    let dir = dir.as_fd().as_raw_fd();
    // SAFETY: both pointers outlive the call, which writes one `statx`.
    Errno::result(path.with_nix_path(|path| unsafe {
        libc::syscall(libc::SYS_statx, dir, path.as_ptr(), flags, mask, &raw mut stat)
    })?)?;
    let to_unix = |time: libc::statx_timestamp| {
        UnixNs(time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into()))
    };
    Ok(FileStat {
        mount_id: stat.stx_mnt_id,
        device_major: stat.stx_dev_major,
        device_minor: stat.stx_dev_minor,
        inode: stat.stx_ino,
        size: stat.stx_size,
        mtime: to_unix(stat.stx_mtime),
        ctime: to_unix(stat.stx_ctime),
        link_count: stat.stx_nlink,
        uid: stat.stx_uid,
        is_regular: u32::from(stat.stx_mode) & libc::S_IFMT == libc::S_IFREG,
    })
}

/// Opens a pinned file for reading, and fails unless it is a regular file.
pub fn open_regular(pinned: impl AsFd) -> io::Result<File> {
    if !cached_stat(&pinned, "")?.is_regular {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "not a regular file"));
    }
    // Without O_NONBLOCK, a lease on the file would hold up the open.
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(fd_path(&pinned))
}

/// Reads all of `file`, and fails if it is longer than `max_bytes`.
pub fn read_bounded(file: File, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    file.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
}

/// Creates `path` with mode 0600, and fails if it exists.
///
/// Recordings list the host's processes and functions, so other users must not read them.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}
