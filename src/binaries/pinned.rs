//! A binary that the recorder has pinned, and how it is opened.

use super::budget::PinPermit;
use super::image::keyed_hash;
use super::mounts::{MountPin, PinnedDir};
use super::{CacheKey, Elf, OpenFile, SymbolResult};
use crate::format::SegmentId;
use crate::format::records::SymbolError;
use crate::model::MonotonicNs;
use crate::records::FileId;
use crate::sys::{self, FileStat, clock};
use crate::util::{self, QueueKey, lock};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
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
    /// The root under which it is installed.
    root: Arc<PinnedDir>,
    /// Its path there, if that may be another than the kernel reports.
    path_in_root: Option<PathBuf>,
    content_hash: u64,
    /// Its ctime, which is the earliest time at which it can have got the pinned contents.
    changed_at: MonotonicNs,
    /// The time from which its inode has had the pinned contents.
    valid_from: MonotonicNs,
    /// The last time at which it was seen to have them still, in nanoseconds.
    valid_until: AtomicU64,
    /// Whether it has been overwritten since then.
    is_overwritten: AtomicBool,
    costs_the_host: AtomicBool,
    /// Whether the writer may ask for its status. Some filesystems ask a server even for the
    /// cached one, so that of a volume counts only once a worker has seen its type.
    has_local_status: AtomicBool,
    _permit: PinPermit,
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

/// Returns whether a file is on one of the common filesystems that have no server.
fn is_on_local_filesystem(file: &OwnedFd) -> bool {
    use nix::sys::statfs::{self, fstatfs};
    let local = [
        statfs::EXT4_SUPER_MAGIC,
        statfs::FsType(libc::XFS_SUPER_MAGIC as _),
        statfs::BTRFS_SUPER_MAGIC,
        statfs::TMPFS_MAGIC,
        statfs::OVERLAYFS_SUPER_MAGIC,
    ];
    fstatfs(file).is_ok_and(|filesystem| local.contains(&filesystem.filesystem_type()))
}

impl PinnedBinary {
    /// Creates it from a pin and the status that the file had then.
    pub(super) fn new(
        pin: MountPin,
        stat: FileStat,
        root: Arc<PinnedDir>,
        path_in_root: Option<PathBuf>,
        recorded_as: FileId,
        permit: PinPermit,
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
            fd: pin.fd,
            changed_at: stat.ctime.to_monotonic(clock::wall_offset()),
            valid_from: clock::latest_time_of_file_stamp(stat.ctime),
            valid_until: AtomicU64::new(0),
            is_overwritten: AtomicBool::new(false),
            costs_the_host: AtomicBool::new(pin.is_on_volume || stat.link_count == 0),
            has_local_status: AtomicBool::new(!pin.is_on_volume),
            _permit: permit,
            stat,
            root,
            path_in_root,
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

    /// Returns whether its inode is known to have had the pinned contents at `time`.
    ///
    /// An earlier sample may have run what the file held before it was overwritten, or another file
    /// that had its inode's number. Only ctime tells, since a program can set mtime to anything.
    /// A later sample may have run what was written over the file while it was mapped.
    ///
    /// A ctime is some milliseconds early. A sample within those counts only if `is_still_mapped`
    /// says that its mapping has outlasted them, so that the change came before the mapping.
    #[inline]
    pub fn is_valid_at(&self, time: MonotonicNs, is_still_mapped: impl FnOnce() -> bool) -> bool {
        let is_before_next_change = time.0 <= self.valid_until.load(Relaxed)
            || (!self.is_overwritten.load(Relaxed) && self.extend_validity(time));
        is_before_next_change
            && (time >= self.valid_from || (time >= self.changed_at && is_still_mapped()))
    }

    /// Asks the kernel's cache whether the file has been overwritten, and returns whether it had
    /// not been at `time`. Samples are processed after a delay, so one call covers all that wait.
    ///
    /// Of several writes since the last call, only the last leaves its time.
    #[cold]
    fn extend_validity(&self, time: MonotonicNs) -> bool {
        if !self.has_local_status.load(Relaxed) {
            return true;
        }
        let now = clock::now().max(time);
        let valid_until = match sys::cached_stat(&self.fd, "") {
            Ok(stat) if stat.mtime != self.stat.mtime || stat.size != self.stat.size => {
                self.is_overwritten.store(true, Relaxed);
                stat.ctime.to_monotonic(clock::wall_offset())
            }
            // A file that cannot be asked about, as on a filesystem that has gone, is not written.
            _ => now,
        };
        self.valid_until.fetch_max(valid_until.0, Relaxed);
        time <= valid_until
    }

    /// Returns whether the pin keeps a deleted file's space in use, or may keep a filesystem alive.
    pub fn costs_the_host(&self) -> bool {
        self.costs_the_host.load(Relaxed)
    }

    /// Updates [`Self::costs_the_host`] by whether the file has been deleted.
    pub(super) fn check_deleted(&self) {
        if !self.costs_the_host()
            && sys::cached_stat(&self.fd, "").is_ok_and(|stat| stat.link_count == 0)
        {
            self.costs_the_host.store(true, Relaxed);
        }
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

    /// Opens it and parses its headers, for samples from the time `since` on. It fails if the
    /// contents have changed since it was pinned.
    pub fn open(&self, since: MonotonicNs) -> SymbolResult<OpenBinary> {
        let file = OpenFile::new(&self.fd)?;
        self.check_unchanged(&file, since)?;
        if !self.has_local_status.load(Relaxed) && is_on_local_filesystem(&self.fd) {
            self.has_local_status.store(true, Relaxed);
        }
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

    /// Opens it as it is now, for a file that its process keeps writing.
    pub fn open_log(&self) -> SymbolResult<OpenFile> {
        OpenFile::new(&self.fd)
    }

    /// Returns its path under the root of [`Self::search_root`], given the `reported` one.
    pub fn path_in_root<'a>(&'a self, reported: &'a [u8]) -> &'a [u8] {
        self.path_in_root.as_ref().map_or(reported, |path| path.as_os_str().as_bytes())
    }

    /// Fails unless `file`, from [`Self::open`], still has the contents that were pinned.
    pub fn check_unchanged(&self, file: &OpenFile, since: MonotonicNs) -> SymbolResult<()> {
        if file.is_unchanged(&self.stat, since) { Ok(()) } else { Err(SymbolError::CHANGED) }
    }

    /// Calls `search` with the root under which it is installed, to look for its debug file.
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
    /// Pins a file by its path, which needs no privilege, as if it had never been changed.
    pub fn pin_for_test(path: &std::path::Path) -> Arc<Self> {
        use super::budget::{Owner, PinBudget, Urgency};
        let process = crate::host::PidDir::open("/proc/self".as_ref()).unwrap();
        let root_stat = sys::cached_stat(sys::pin("/").unwrap(), "").unwrap();
        let root = super::mounts::Mounts::new().pin_dir(&root_stat, &process, || sys::pin("/"));
        let pin = MountPin { fd: sys::pin(path).unwrap(), is_on_volume: false };
        let stat = sys::cached_stat(&pin.fd, "").unwrap();
        let owner = Owner { pid: crate::model::Pid(1), cgroup: Arc::default() };
        let permit = PinBudget::new(1).acquire(owner, Urgency::Mapped).unwrap();
        Arc::new(Self {
            valid_from: MonotonicNs::ZERO,
            ..Self::new(pin, stat, root.unwrap(), None, FileId::default(), permit)
        })
    }
}
