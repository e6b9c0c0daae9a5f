//! Pinning the file behind a mapping, through the /proc directory of the process that mapped it.
//!
//! The hard part is to be sure that the pinned file is the one that was mapped, although the
//! process may have changed its mappings, or ended, since the record was written.

use super::mounts::{DirKey, Mounts, PinnedDir};
use super::{Image, ImageKind, ImageRef, PerfMapLocation, PinResult, PinnedBinary, SymbolResult};
use crate::format::records::SymbolError;
use crate::host::{PidDir, Procfs};
use crate::model::{MonotonicNs, Pid, TaskId, Tid};
use crate::records::{FileId, RawMapping};
use crate::sys::{self, FileStat, clock};
use crate::track::Mapping;
use crate::util::lock;
use foldhash::HashMap;
use nix::sys::resource::{Resource, getrlimit};
use std::cell::LazyCell;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, Weak};

const MAX_PINNED_BINARIES: u64 = 20_000;

/// A mapping whose file or perf map is yet to be pinned.
pub struct NewMapping {
    pub image: ImageRef,
    pub start: u64,
    pub end: u64,
    pub file: FileId,
    /// When it was known to be mapped.
    pub time: MonotonicNs,
}

/// A live process's directory in /proc, with its root.
struct OpenProcess {
    dir: PidDir,
    root: Arc<PinnedDir>,
}

/// An [`OpenProcess`] whose parts are borrowed.
struct ProcessRoot<'a> {
    dir: &'a PidDir,
    root: &'a Arc<PinnedDir>,
}

impl OpenProcess {
    fn borrow(&self) -> ProcessRoot<'_> {
        ProcessRoot { dir: &self.dir, root: &self.root }
    }
}

/// What is known about the link in `map_files` that is about to be followed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LinkTrust {
    /// `maps` has just shown the wanted file at that range.
    ListedInMaps,
    /// Something else may have been mapped there, so the file's status must match the record.
    Unverified,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FileKey {
    stat: FileStat,
    root: DirKey,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ProcessKey {
    pid: Pid,
    started: MonotonicNs,
}

fn is_same_file(stat: &FileStat, file: FileId) -> bool {
    FileId { major: stat.device_major, minor: stat.device_minor, inode: stat.inode } == file
}

/// All binaries and perf maps that are pinned. Workers share it.
pub struct BinaryRegistry {
    procfs: Arc<Procfs>,
    mounts: Mounts,
    max_binaries: usize,
    binaries: Mutex<HashMap<FileKey, Arc<PinnedBinary>>>,
    /// Those of the binaries that are on the host's permanent mounts, by their ids in records.
    host_binaries: Mutex<HashMap<FileId, Weak<PinnedBinary>>>,
    perf_maps: Mutex<HashMap<ProcessKey, Arc<PerfMapLocation>>>,
}

impl BinaryRegistry {
    /// Creates an empty registry.
    pub fn new(procfs: Arc<Procfs>) -> Self {
        // Each binary may bring a root with it, and the rest of the recorder needs descriptors too.
        let file_limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _hard)| soft);
        Self {
            procfs,
            mounts: Mounts::new(),
            max_binaries: (file_limit / 3).min(MAX_PINNED_BINARIES) as usize,
            binaries: Mutex::default(),
            host_binaries: Mutex::default(),
            perf_maps: Mutex::default(),
        }
    }

    /// Returns the binary with this id, if it is one of the host's own, is pinned already and has
    /// not changed. While it is pinned, no other file can have its inode.
    ///
    /// This asks no filesystem, so the writer can call it, and save a worker's wakeup at most
    /// execs.
    pub fn lookup_cached(&self, file: FileId) -> Option<Arc<PinnedBinary>> {
        let binary = lock(&self.host_binaries).get(&file)?.upgrade()?;
        binary.has_same_stat().then_some(binary)
    }

    /// Pins what `task` has just mapped, and stores each result in its image.
    ///
    /// If the process has gone, its files may still be under the root of one of its `ancestors`.
    pub fn pin_new_mappings(&self, task: TaskId, ancestors: &[Pid], mappings: &[NewMapping]) {
        // A leader that has exited has no root, while its other threads still do.
        let process = self
            .open_process(task.pid.leader())
            .or_else(|error| self.open_process(task.tid).or(Err(error)));
        let ancestor =
            LazyCell::new(|| ancestors.iter().find_map(|pid| self.open_process(pid.leader()).ok()));
        for mapping in mappings {
            if let ImageKind::File(_) = mapping.image.kind {
                let mut result = match &process {
                    Ok(process) => self.pin_recorded(&process.borrow(), mapping),
                    Err(error) => Err(*error),
                };
                if result.is_err()
                    && let Some(ancestor) = &*ancestor
                {
                    result = self.pin_by_path(&ancestor.borrow(), mapping).or(result);
                }
                mapping.image.set_pin_result(result);
            } else if let Ok(process) = &process {
                self.locate_perf_map(&process.dir, &mapping.image);
            }
        }
    }

    /// Returns a function that turns each line of the `maps` of `pid` into a pinned mapping.
    pub fn snapshot_pinner(
        &self,
        pid: Pid,
    ) -> impl FnMut(&PidDir, RawMapping<'_>) -> Mapping<ImageRef> {
        let mut root = None;
        move |dir, raw| {
            let mapping = Image::user_mapping(pid, raw);
            let RawMapping { start, end, file, .. } = raw;
            let image = mapping.image.clone();
            if let ImageKind::File(_) = image.kind {
                let root = root.get_or_insert_with(|| self.pin_root(dir)).clone();
                let listed = NewMapping { image, start, end, file, time: clock::now() };
                let result = root
                    .and_then(|root| self.pin_listed(&ProcessRoot { dir, root: &root }, &listed));
                listed.image.set_pin_result(result);
            } else {
                self.locate_perf_map(dir, &image);
            }
            mapping
        }
    }

    /// Returns where the live process `pid` would write its perf map.
    pub fn perf_map_of(&self, pid: Pid) -> Option<Arc<PerfMapLocation>> {
        self.perf_map_in(pid, &self.procfs.try_pid_dir(pid.leader())?)
    }

    /// Removes and returns the pins that no mapping uses any more, if there are any.
    ///
    /// Dropping them can block, because the last pin of an unmounted filesystem tears it down.
    pub fn take_unused(&self) -> Option<impl Send + use<>> {
        let mut unused: Vec<Box<dyn Send>> = Vec::new();
        for (_, binary) in
            lock(&self.binaries).extract_if(|_, binary| Arc::strong_count(binary) == 1)
        {
            unused.push(Box::new(binary));
        }
        for (_, location) in
            lock(&self.perf_maps).extract_if(|_, location| Arc::strong_count(location) == 1)
        {
            unused.push(Box::new(location));
        }
        lock(&self.host_binaries).retain(|_, binary| binary.strong_count() > 0);
        self.mounts.forget_unused();
        (!unused.is_empty()).then_some(unused)
    }

    fn open_process(&self, tid: Tid) -> SymbolResult<OpenProcess> {
        let dir = self.procfs.open_pid_dir(tid)?;
        Ok(OpenProcess { root: self.pin_root(&dir)?, dir })
    }

    fn pin_root(&self, dir: &PidDir) -> SymbolResult<Arc<PinnedDir>> {
        self.mounts.pin_dir(&sys::cached_stat(dir, "root")?, || sys::pin_at(dir, "root"))
    }

    /// Pins the file of a mapping that `maps` has just listed.
    fn pin_listed(&self, process: &ProcessRoot<'_>, mapping: &NewMapping) -> PinResult {
        let link = PidDir::map_files_link(mapping.start, mapping.end);
        self.pin_by_link(process, &link, mapping.file, LinkTrust::ListedInMaps)
            .or_else(|error| self.pin_by_path(process, mapping).or(Err(error)))
    }

    /// Pins the file of a mapping that a record has reported. The cheapest way comes first.
    fn pin_recorded(&self, process: &ProcessRoot<'_>, mapping: &NewMapping) -> PinResult {
        let link = PidDir::map_files_link(mapping.start, mapping.end);
        let mut result = self.pin_by_link(process, &link, mapping.file, LinkTrust::Unverified);
        // The loader splits mappings, and only `maps` shows a file under the ids that records use.
        if result.is_err()
            && let Some(link) = find_link_in_maps(process.dir, mapping)
        {
            result = self.pin_by_link(process, &link, mapping.file, LinkTrust::ListedInMaps);
        }
        result.or_else(|error| self.pin_by_path(process, mapping).or(Err(error)))
    }

    /// Pins the file behind a link in `map_files`.
    fn pin_by_link(
        &self,
        process: &ProcessRoot<'_>,
        link: &str,
        file: FileId,
        trust: LinkTrust,
    ) -> PinResult {
        let is_wanted =
            |stat: &FileStat| trust == LinkTrust::ListedInMaps || is_same_file(stat, file);
        let stat = sys::cached_stat(process.dir, link)?;
        if let Some(binary) = self.find(&stat, process.root)
            && (is_wanted(&stat) || binary.recorded_as() == file)
        {
            return Ok(binary);
        }
        let pinned = sys::pin_at(process.dir, link)?;
        let stat = sys::cached_stat(&pinned, "").ok().filter(is_wanted).ok_or(SymbolError::GONE)?;
        self.insert(pinned, stat, process.root, file)
    }

    /// Pins the file at a mapping's path under a process's root, if it is provably the mapped one.
    fn pin_by_path(&self, process: &ProcessRoot<'_>, mapping: &NewMapping) -> PinResult {
        let root = sys::pin_at(process.dir, "root")?;
        let pinned = sys::pin_beneath(root, OsStr::from_bytes(&mapping.image.path))
            .or(Err(SymbolError::GONE))?;
        let stat = sys::cached_stat(&pinned, "")?;
        // A file that is newer than the record may have been given the inode of the mapped one.
        let is_older = stat.ctime <= mapping.time.to_unix(clock::wall_offset());
        let has_recorded_ids = is_same_file(&stat, mapping.file)
            || self
                .find(&stat, process.root)
                .is_some_and(|binary| binary.recorded_as() == mapping.file);
        if !is_older || !has_recorded_ids {
            return Err(SymbolError::GONE);
        }
        self.insert(pinned, stat, process.root, mapping.file)
    }

    fn find(&self, stat: &FileStat, root: &PinnedDir) -> Option<Arc<PinnedBinary>> {
        lock(&self.binaries).get(&FileKey { stat: *stat, root: root.key() }).cloned()
    }

    /// Returns the binary for a new pin, which is an existing one if the file is pinned already.
    fn insert(
        &self,
        pinned: OwnedFd,
        stat: FileStat,
        root: &Arc<PinnedDir>,
        recorded_as: FileId,
    ) -> PinResult {
        if let Some(binary) = self.find(&stat, root) {
            return Ok(binary);
        }
        if lock(&self.binaries).len() >= self.max_binaries {
            return Err(SymbolError::TOO_MANY);
        }
        let pinned = self.mounts.move_off_mount(pinned, &stat);
        let binary = Arc::new(PinnedBinary::new(pinned, stat, root.clone(), recorded_as));
        let binary = lock(&self.binaries)
            .entry(FileKey { stat, root: root.key() })
            .or_insert(binary)
            .clone();
        let is_hosts_own = stat.mount_id != 0
            && self.mounts.is_permanent(stat.mount_id)
            && self.mounts.is_permanent(root.key().mount_id);
        if is_hosts_own && is_same_file(&stat, recorded_as) {
            lock(&self.host_binaries).insert(recorded_as, Arc::downgrade(&binary));
        }
        Ok(binary)
    }

    /// Gives an image of JIT code the location of its process's perf map.
    fn locate_perf_map(&self, dir: &PidDir, image: &Image) {
        if let ImageKind::Jit { pid, perf_map } = &image.kind
            && let Some(location) = self.perf_map_in(*pid, dir)
        {
            perf_map.get_or_init(|| location);
        }
    }

    fn perf_map_in(&self, pid: Pid, dir: &PidDir) -> Option<Arc<PerfMapLocation>> {
        let key = ProcessKey { pid, started: dir.stat()?.started() };
        let known = lock(&self.perf_maps).get(&key).cloned();
        let location = match known {
            Some(location) => location,
            None if lock(&self.perf_maps).len() >= self.max_binaries / 4 => return None,
            None => {
                let location = Arc::new(PerfMapLocation::new(dir, key.started, &self.mounts)?);
                lock(&self.perf_maps).entry(key).or_insert(location).clone()
            }
        };
        location.pin_early();
        Some(location)
    }
}

/// Returns the link in `map_files` of a mapping of the same file that overlaps `wanted`.
fn find_link_in_maps(dir: &PidDir, wanted: &NewMapping) -> Option<String> {
    let mut link = None;
    // If the process has gone meanwhile, there is no such link.
    let _ = dir.for_each_mapping(|listed| {
        if listed.file == wanted.file && listed.start < wanted.end && wanted.start < listed.end {
            link = Some(PidDir::map_files_link(listed.start, listed.end));
        }
    });
    link
}
