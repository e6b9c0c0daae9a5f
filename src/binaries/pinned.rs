//! A binary that the recorder has pinned, and how it is opened.

use super::image::keyed_hash;
use super::mounts::PinnedDir;
use super::{CacheKey, Elf, OpenFile, SymbolResult};
use crate::format::SegmentId;
use crate::format::records::SymbolError;
use crate::records::FileId;
use crate::sys::{self, FileStat};
use crate::util::{self, QueueKey, lock};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};

/// The most sections that a binary may have for its headers to be kept, since they count against no
/// budget.
const MAX_SECTIONS_TO_KEEP: usize = 64;

/// A pinned binary, or the reason why it could not be pinned.
pub type PinResult = SymbolResult<Arc<PinnedBinary>>;

/// A file that some process has mapped, held by an `O_PATH` descriptor.
///
/// The descriptor keeps it readable after its container has gone. It is not opened until a sample
/// hits it.
#[derive(Debug)]
pub struct PinnedBinary {
    fd: OwnedFd,
    /// What it was when it was pinned.
    stat: FileStat,
    /// The root of the process that mapped it.
    root: Arc<PinnedDir>,
    content_hash: u64,
    /// Its device and inode in the kernel's records. On overlayfs and btrfs, `stat` has others.
    recorded_as: FileId,
    headers: OnceLock<Arc<Elf>>,
    /// The last segment during which a search for its debug file failed.
    lacked_debug_file: Mutex<Option<SegmentId>>,
}

/// A [`PinnedBinary`] that is open for reading, with its headers.
pub struct OpenBinary {
    pub file: OpenFile,
    pub elf: Arc<Elf>,
    /// The key of the tables that are parsed from it.
    pub cache_key: CacheKey,
}

impl PinnedBinary {
    /// Creates it from a pin and the status that the file had then.
    pub(super) fn new(
        fd: OwnedFd,
        stat: FileStat,
        root: Arc<PinnedDir>,
        recorded_as: FileId,
    ) -> Self {
        // A filesystem with fixed times, such as squashfs, can repeat every field of a status once
        // its device number is reused. Such times are whole seconds.
        let has_subsecond_ctime = stat.ctime.0 % 1_000_000_000 != 0;
        let content_hash = if has_subsecond_ctime {
            keyed_hash(FileStat { mount_id: 0, ..stat })
        } else {
            util::random()
        };
        Self {
            fd,
            stat,
            root,
            content_hash,
            recorded_as,
            headers: OnceLock::new(),
            lacked_debug_file: Mutex::new(None),
        }
    }

    /// Returns an id of this version of the file: a hash of its status, or a random number if that
    /// could repeat.
    #[inline]
    pub fn content_hash(&self) -> u64 {
        self.content_hash
    }

    /// Returns its device and inode in the kernel's records.
    pub(super) fn recorded_as(&self) -> FileId {
        self.recorded_as
    }

    /// Returns the worker queue for jobs that read it.
    pub fn queue_key(&self) -> QueueKey {
        self.recorded_as.queue_key()
    }

    /// Returns whether the kernel's cached status of it is the same as when it was pinned.
    pub(super) fn has_same_stat(&self) -> bool {
        sys::cached_stat(&self.fd, "").is_ok_and(|stat| stat == self.stat)
    }

    /// Opens it and parses its headers. It fails if the contents have changed since it was pinned.
    pub fn open(&self) -> SymbolResult<OpenBinary> {
        let file = OpenFile::new(&self.fd)?;
        self.check_unchanged(&file)?;
        let elf = match self.headers.get() {
            Some(elf) => elf.clone(),
            None => Arc::new(Elf::parse(&file)?),
        };
        if elf.sections.len() <= MAX_SECTIONS_TO_KEEP {
            self.headers.get_or_init(|| elf.clone());
        }
        let cache_key = CacheKey::new(&elf.build_id, &self.stat, self.content_hash);
        Ok(OpenBinary { file, elf, cache_key })
    }

    /// Fails unless `file`, from [`Self::open`], still has the contents that were pinned.
    pub fn check_unchanged(&self, file: &OpenFile) -> SymbolResult<()> {
        if file.is_unchanged_since(&self.stat) { Ok(()) } else { Err(SymbolError::CHANGED) }
    }

    /// Calls `search` with the root of the binary's process, to look for its debug file.
    ///
    /// After a search has failed, the next is made only for another segment.
    pub fn search_root<T>(
        &self,
        segment: SegmentId,
        search: impl FnOnce(BorrowedFd<'_>) -> Option<T>,
    ) -> Option<T> {
        if *lock(&self.lacked_debug_file) == Some(segment) {
            return None;
        }
        let found = search(self.root.as_fd());
        *lock(&self.lacked_debug_file) = found.is_none().then_some(segment);
        found
    }
}

#[cfg(test)]
impl PinnedBinary {
    /// Pins a file by its path, which needs no privilege.
    pub fn pin_for_test(path: &std::path::Path) -> Arc<Self> {
        let root_stat = sys::cached_stat(sys::pin("/").unwrap(), "").unwrap();
        let root = super::mounts::Mounts::new().pin_dir(&root_stat, || sys::pin("/")).unwrap();
        let fd = sys::pin(path).unwrap();
        let stat = sys::cached_stat(&fd, "").unwrap();
        Arc::new(Self::new(fd, stat, root, FileId::default()))
    }
}
