//! Finding the root under which a binary was installed, which is where its debug file is.
//!
//! That is usually the root of its process. A daemon that has called `chroot` or `pivot_root` still
//! runs binaries of the root that it has left.

use crate::host::{PidDir, Procfs};
use crate::sys::{self, FileStat};
use crate::util::text;
use nix::fcntl::readlinkat;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_ANCESTORS: usize = 4;
const MAX_DIRECTORY_DEPTH: usize = 64;

/// A root directory, and the path of a binary under it.
pub(super) struct Origin {
    /// `None` for the root of the binary's own process.
    pub root: Option<OwnedFd>,
    pub path: PathBuf,
}

/// Returns the origin of the file `pinned`, which `process` has mapped and which has the status
/// `stat`. It is `None` if that is the process's root, with the path that the kernel reports.
pub(super) fn find_origin(
    procfs: &Procfs,
    process: &PidDir,
    root_mount_id: u64,
    pinned: &OwnedFd,
    stat: &FileStat,
) -> Option<Origin> {
    // Links in /proc show paths from the root of the mount namespace.
    let root_path = PathBuf::from(readlinkat(process, "root").ok()?);
    let has_changed_root = root_path != Path::new("/");
    if !has_changed_root && stat.mount_id == root_mount_id {
        return None;
    }
    let link = std::fs::read_link(sys::fd_path(pinned)).ok()?;
    let full_path = Path::new(OsStr::from_bytes(text::strip_deleted(link.as_os_str().as_bytes())));
    if has_changed_root && let Ok(path) = full_path.strip_prefix(&root_path) {
        return Some(Origin { root: None, path: Path::new("/").join(path) });
    }
    if origin_in_root_of(process, full_path, stat).is_some() {
        return None;
    }
    let parent_of = |child: &PidDir| procfs.open_pid_dir(child.stat()?.parent_pid.leader()).ok();
    let in_ancestor = std::iter::successors(parent_of(process), parent_of)
        .take(MAX_ANCESTORS)
        .find_map(|ancestor| origin_in_root_of(&ancestor, full_path, stat));
    if in_ancestor.is_some() || !has_changed_root {
        return in_ancestor;
    }
    Some(Origin { root: Some(root_of_namespace(process)?), path: full_path.into() })
}

/// Returns the root of `process` as an origin, if the file with this status is in it.
fn origin_in_root_of(process: &PidDir, full_path: &Path, stat: &FileStat) -> Option<Origin> {
    let path = full_path.strip_prefix(readlinkat(process, "root").ok()?).ok()?;
    let root = sys::pin_at(process, "root").ok()?;
    // A mapped file's path is in the kernel's cache, so no filesystem that may hang is asked.
    let found = sys::cached_stat(sys::pin_beneath_if_cached(&root, path).ok()?, "").ok()?;
    (FileStat { mount_id: stat.mount_id, ..found } == *stat)
        .then(|| Origin { root: Some(root), path: Path::new("/").join(path) })
}

/// Returns the root of the mount namespace of `process`, which is as far as `..` leads.
fn root_of_namespace(process: &PidDir) -> Option<OwnedFd> {
    let mut dir = sys::pin_at(process, "root").ok()?;
    for _ in 0..MAX_DIRECTORY_DEPTH {
        let parent = sys::pin_at(&dir, "..").ok()?;
        if sys::cached_stat(&parent, "").ok()? == sys::cached_stat(&dir, "").ok()? {
            return Some(dir);
        }
        dir = parent;
    }
    None
}
