//! Keeping pins from making the host's mounts busy, and sharing the pins of directories.

use super::SymbolResult;
use crate::error::ResultExt;
use crate::host::PidDir;
use crate::sys::{self, FileStat};
use crate::util::lock;
use foldhash::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

/// What identifies a directory on one mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DirKey {
    pub mount_id: u64,
    device_major: u32,
    device_minor: u32,
    inode: u64,
}

impl DirKey {
    /// Returns whether both are one directory, through whichever mounts.
    pub fn is_same_dir_as(self, other: Self) -> bool {
        self == Self { mount_id: self.mount_id, ..other }
    }

    fn of(stat: &FileStat) -> Self {
        let FileStat { mount_id, device_major, device_minor, inode, .. } = *stat;
        Self { mount_id, device_major, device_minor, inode }
    }
}

/// A pinned directory, such as the root of a container, which all its processes share.
#[derive(Debug)]
pub struct PinnedDir {
    fd: OwnedFd,
    key: DirKey,
}

impl PinnedDir {
    /// Returns what identifies it.
    pub fn key(&self) -> DirKey {
        self.key
    }
}

impl AsFd for PinnedDir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The pin of a file, and whether it is on a mount that the host may want to be rid of.
#[derive(Debug)]
pub struct MountPin {
    pub fd: OwnedFd,
    /// If it is, the pin keeps the filesystem alive after `umount`, and its device open.
    pub is_on_volume: bool,
}

/// The recorder's knowledge of which mounts it may keep busy, and its pinned directories.
pub struct Mounts {
    /// The ids of the mounts of `/` and `/usr`, which are never unmounted.
    permanent: Vec<u64>,
    dirs: Mutex<HashMap<DirKey, Weak<PinnedDir>>>,
}

impl Mounts {
    /// Looks up the permanent mounts.
    pub fn new() -> Self {
        let mount_of = |path: &str| Some(sys::cached_stat(sys::pin(path).ok()?, "").ok()?.mount_id);
        Self {
            permanent: ["/", "/usr"].into_iter().filter_map(mount_of).collect(),
            dirs: Mutex::default(),
        }
    }

    /// Returns whether the mount with this id is never unmounted.
    pub fn is_permanent(&self, mount_id: u64) -> bool {
        self.permanent.contains(&mount_id)
    }

    /// Returns a pin of the same file that does not make `umount` fail as busy, in any namespace.
    ///
    /// That is one on a private clone of its mount. `process` is the one that it was reached
    /// through. The root of a mount namespace needs no clone, because it goes with the namespace.
    pub fn move_off_mount(&self, pinned: OwnedFd, stat: &FileStat, process: &PidDir) -> MountPin {
        if self.is_permanent(stat.mount_id) || process.has_root_mount(stat.mount_id) {
            return MountPin { fd: pinned, is_on_volume: false };
        }
        let clone_in_namespace = || {
            let namespace = process.open_mount_namespace()?;
            sys::clone_mount_in(namespace.as_fd(), pinned.as_fd())
        };
        let clone = sys::clone_mount(&pinned)
            .ok()
            .or_else(|| self.pin_in_own_namespace(&pinned, stat))
            .or_else(|| clone_in_namespace().ok_or_debug("cannot clone a mount, so it stays busy"));
        MountPin { fd: clone.unwrap_or(pinned), is_on_volume: true }
    }

    /// Only mounts of a thread's own namespace can be cloned. Under systemd's sandbox that is not
    /// the host's, but has a copy of each host mount. So this finds the file there by its path.
    fn pin_in_own_namespace(&self, pinned: &OwnedFd, stat: &FileStat) -> Option<OwnedFd> {
        let path = std::fs::read_link(sys::fd_path(pinned)).ok()?;
        let own_pin = sys::pin_if_cached(path).ok()?;
        let own_stat = sys::cached_stat(&own_pin, "").ok()?;
        if (FileStat { mount_id: stat.mount_id, ..own_stat }) != *stat {
            return None;
        }
        if self.is_permanent(own_stat.mount_id) {
            Some(own_pin)
        } else {
            sys::clone_mount(own_pin).ok()
        }
    }

    /// Returns the pin of the directory with this status. If there is none yet, `pin` makes it.
    pub fn pin_dir(
        &self,
        stat: &FileStat,
        process: &PidDir,
        pin: impl FnOnce() -> io::Result<OwnedFd>,
    ) -> SymbolResult<Arc<PinnedDir>> {
        if let Some(dir) = lock(&self.dirs).get(&DirKey::of(stat)).and_then(Weak::upgrade) {
            return Ok(dir);
        }
        // The process may have changed its root since `stat` was taken.
        let pinned = pin()?;
        let stat = sys::cached_stat(&pinned, "")?;
        let dir = Arc::new(PinnedDir {
            fd: self.move_off_mount(pinned, &stat, process).fd,
            key: DirKey::of(&stat),
        });
        lock(&self.dirs).insert(dir.key, Arc::downgrade(&dir));
        Ok(dir)
    }

    /// Forgets the directories that nothing refers to any more.
    pub fn forget_unused(&self) {
        lock(&self.dirs).retain(|_, dir| dir.strong_count() > 0);
    }
}
