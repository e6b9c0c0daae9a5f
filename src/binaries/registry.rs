//! Pinning the file behind a mapping, through the /proc directory of the process that mapped it.
//!
//! The process may have changed its mappings, or ended, since the record was written. Two checks
//! together make sure that a name comes from the code that ran:
//!
//! 1. Here: the pinned file has the inode that was mapped. See [`NewMapping::is_listed_as`].
//! 2. For each sample: the file had the pinned contents at that time. See
//!    [`PinnedBinary::is_valid_at`]. This also covers a new file that was given the inode's number.

use super::budget::{Owner, PinBudget, Urgency};
use super::mounts::{DirKey, Mounts, PinnedDir};
use super::moved_text::{Layout, MovedText, SearchThrottle};
use super::origin::{Origin, find_origin};
use super::{Image, ImageKind, ImageRef, PerfMapLocation, PinResult, PinnedBinary, SymbolResult};
use crate::format::records::SymbolError;
use crate::host::{PidDir, Procfs};
use crate::model::{MonotonicNs, Pid, TaskId, Tid, container_root_of};
use crate::records::{FileId, RawMapping};
use crate::sys::{self, FileStat, clock};
use crate::track::Mapping;
use crate::util::{Dropped, lock, text};
use foldhash::HashMap;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use std::cell::LazyCell;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, Weak};

const MAX_PINNED_BINARIES: u64 = 20_000;
/// How many ancestors of a process that is older than the recording are asked for JIT code.
const MAX_ANCESTORS: usize = 3;

/// A mapping of a file that is to be pinned.
#[derive(Clone, Copy)]
struct NewMapping<'a> {
    mapping: &'a Mapping<ImageRef>,
    /// The file's ids, as the record or `maps` gave them.
    file: FileId,
    pid: Pid,
    urgency: Urgency,
}

impl NewMapping<'_> {
    /// Returns whether a line of `maps` is this mapping, or a part of it.
    ///
    /// On overlayfs, Linux 6.8 to 6.17 give the ids of the layer's file in the record and those of
    /// the overlay's file in `maps`. So where the devices differ, the path decides. The record's
    /// path starts at the process's root or at the layer's, which may both be below the recorder's.
    fn is_listed_as(&self, listed: RawMapping<'_>) -> bool {
        let Mapping { start, end, image, .. } = self.mapping;
        let is_same_place = listed.start < *end
            && *start < listed.end
            && self.mapping.offset_of(listed.start) == listed.offset;
        let is_same_file = if listed.file.queue_key() == self.file.queue_key() {
            listed.file.inode == self.file.inode
        } else {
            text::strip_deleted(listed.path).ends_with(text::strip_deleted(&image.path))
        };
        is_same_place && is_same_file
    }

    /// Returns the name of its link in `map_files`, if `maps` lists it now.
    fn find_link(&self, dir: &PidDir) -> Option<String> {
        let mut link = None;
        // If the process has gone meanwhile, there is no such link.
        let _ = dir.for_each_mapping(|listed| {
            if self.is_listed_as(listed) {
                link = Some(PidDir::map_files_link(listed.start, listed.end));
            }
        });
        link
    }

    fn has_ids_of(&self, stat: &FileStat) -> bool {
        FileId { major: stat.device_major, minor: stat.device_minor, inode: stat.inode }
            == self.file
    }
}

/// A live process's directory in /proc, with its root.
struct OpenProcess {
    dir: PidDir,
    root: Arc<PinnedDir>,
}

/// An [`OpenProcess`] whose parts are borrowed.
#[derive(Clone, Copy)]
struct ProcessRoot<'a> {
    dir: &'a PidDir,
    root: &'a Arc<PinnedDir>,
}

impl OpenProcess {
    fn borrow(&self) -> ProcessRoot<'_> {
        ProcessRoot { dir: &self.dir, root: &self.root }
    }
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

/// How to find the process from which another may have inherited JIT code.
#[derive(Clone, Copy)]
enum Parent {
    /// A record has named it.
    Recorded(Pid),
    /// /proc must tell, for this many generations.
    Listed { generations: usize },
}

const LISTED_PARENT: Parent = Parent::Listed { generations: MAX_ANCESTORS };

/// Returns whose share the pins for the process `pid` count against.
fn owner_of(pid: Pid, dir: &PidDir) -> Owner {
    Owner { pid, cgroup: container_root_of(&dir.cgroup_path().unwrap_or_default()).into() }
}

/// Returns the range of addresses of each mapping of JIT code among `mappings`.
fn jit_ranges(mappings: &[Mapping<ImageRef>]) -> impl Iterator<Item = Range<u64>> {
    let is_jit = |mapping: &&Mapping<ImageRef>| matches!(mapping.image.kind, ImageKind::Jit { .. });
    mappings.iter().filter(is_jit).map(|mapping| mapping.start..mapping.end)
}

/// All binaries and perf maps that are pinned. Workers share it.
pub struct BinaryRegistry {
    procfs: Arc<Procfs>,
    mounts: Mounts,
    binary_budget: PinBudget,
    perf_map_budget: PinBudget,
    binaries: Mutex<HashMap<FileKey, Arc<PinnedBinary>>>,
    /// Those of the binaries that are on the host's permanent mounts, by their ids in records.
    host_binaries: Mutex<HashMap<FileId, Weak<PinnedBinary>>>,
    perf_maps: Mutex<HashMap<ProcessKey, Arc<PerfMapLocation>>>,
    /// Those of `perf_maps` that are the latest of their pids.
    latest_perf_maps: Mutex<HashMap<Pid, Weak<PerfMapLocation>>>,
    search_throttle: Mutex<SearchThrottle>,
}

impl BinaryRegistry {
    /// Creates an empty registry.
    pub fn new(procfs: Arc<Procfs>) -> Self {
        // Each binary may bring a root with it, and the rest of the recorder needs descriptors too.
        let file_limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _hard)| soft);
        let max_binaries = (file_limit / 3).min(MAX_PINNED_BINARIES) as usize;
        Self {
            procfs,
            mounts: Mounts::new(),
            binary_budget: PinBudget::new(max_binaries),
            perf_map_budget: PinBudget::new(max_binaries / 4),
            binaries: Mutex::default(),
            host_binaries: Mutex::default(),
            perf_maps: Mutex::default(),
            latest_perf_maps: Mutex::default(),
            search_throttle: Mutex::default(),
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
    pub fn pin_new_mappings(
        &self,
        task: TaskId,
        ancestors: &[Pid],
        mappings: &[Mapping<ImageRef>],
    ) {
        self.pin_recorded(task, ancestors, mappings, Urgency::Mapped);
    }

    /// Pins the file of a mapping that a sample of `task` has hit, and that is not pinned yet.
    ///
    /// If the process has gone, the file may still be under the recorder's own root.
    pub fn pin_sampled_mapping(&self, task: TaskId, mapping: Mapping<ImageRef>) {
        self.pin_recorded(task, &[Pid(std::process::id())], &[mapping], Urgency::Sampled);
    }

    /// Pins the files of `mappings`, which the `maps` in `dir` have just listed for `pid`.
    pub fn pin_listed_mappings(&self, pid: Pid, dir: &PidDir, mappings: &[Mapping<ImageRef>]) {
        let root = LazyCell::new(|| self.pin_root(dir));
        self.pin_each(pid, mappings, Urgency::Mapped, |wanted| {
            let process = ProcessRoot { dir, root: root.as_ref().map_err(|error| *error)? };
            let link = PidDir::map_files_link(wanted.mapping.start, wanted.mapping.end);
            self.pin_listed(process, &link, wanted)
                .or_else(|error| self.pin_by_path(process, wanted).or(Err(error)))
        });
        self.locate_perf_map(pid, dir, mappings);
        self.find_moved_text(pid, dir, mappings);
    }

    /// Does what [`Self::find_moved_text`] does for what `task` has just mapped, unless its process
    /// has been searched too much.
    pub fn find_newly_moved_text(&self, task: TaskId, mappings: &[Mapping<ImageRef>]) {
        let began = clock::now();
        let is_allowed = |mapping: &Mapping<ImageRef>| {
            lock(&self.search_throttle).allows(task.pid, mapping.start, began)
        };
        if mappings.iter().any(is_allowed)
            && let Ok(dir) = self
                .procfs
                .open_pid_dir(task.tid)
                .or_else(|_| self.procfs.open_pid_dir(task.pid.leader()))
        {
            let ruled_out = self.find_moved_text(task.pid, &dir, mappings);
            lock(&self.search_throttle).on_search(task.pid, ruled_out, began, clock::now());
        }
    }

    /// Tells the images of `mappings` which parts of them are copies of a file's code, and pins
    /// those files. Returns some of the process's memory where no file's code belongs.
    pub fn find_moved_text(
        &self,
        pid: Pid,
        dir: &PidDir,
        mappings: &[Mapping<ImageRef>],
    ) -> Option<Range<u64>> {
        let mut copies =
            mappings.iter().filter(|found| found.image.may_hold_moved_text()).peekable();
        copies.peek()?;
        let mut layout = Layout::read(dir)?;
        let mut ruled_out = None;
        for mapping in copies {
            if layout.file_with_hole_at(mapping.start).is_none() {
                ruled_out = layout.anonymous_range_at(mapping.start);
            } else if let Some(parts) = layout.moved_text_in(mapping.start..mapping.end) {
                let pinned = parts.iter().filter_map(|text| self.pin_moved_text(pid, dir, text));
                mapping.image.set_moved_text(pinned.collect());
            }
        }
        ruled_out
    }

    /// Returns the mapping that `text` would have if it had not been moved, with its file pinned.
    fn pin_moved_text(
        &self,
        pid: Pid,
        dir: &PidDir,
        text: &MovedText,
    ) -> Option<Mapping<ImageRef>> {
        let MovedText { range, offset, source } = text;
        let file = source.file;
        let raw = RawMapping {
            start: range.start,
            end: range.end,
            offset: *offset,
            file,
            path: &source.path,
        };
        let mapping = Image::user_mapping(pid, raw);
        let wanted = NewMapping { mapping: &mapping, file, pid, urgency: Urgency::Sampled };
        let process = ProcessRoot { dir, root: &self.pin_root(dir).ok()? };
        let link = PidDir::map_files_link(source.range.start, source.range.end);
        let result =
            self.pin_listed(process, &link, wanted).or_else(|_| self.pin_by_path(process, wanted));
        mapping.image.set_pin_result(Ok(result.ok()?));
        Some(mapping)
    }

    /// Returns whether the process `pid` is known to have JIT code. It does no I/O.
    pub fn has_jit_code(&self, pid: Pid) -> bool {
        lock(&self.latest_perf_maps).contains_key(&pid)
    }

    /// Gives `image` the location of the perf map of a `child` that `parent` has just forked.
    pub fn locate_inherited_code(&self, child: Pid, parent: Pid, image: &Image) {
        if let ImageKind::Jit { perf_map, .. } = &image.kind
            && let Ok(dir) = self.procfs.open_pid_dir(child.leader())
            && dir.stat().is_some_and(|stat| stat.is_forked_without_exec)
            && let Some(location) =
                self.perf_map_in(child, &dir, Urgency::Mapped, Parent::Recorded(parent))
        {
            perf_map.get_or_init(|| location);
        }
    }

    /// Returns where the live process `pid` would write its perf map.
    pub fn perf_map_of(&self, pid: Pid) -> Option<Arc<PerfMapLocation>> {
        self.perf_map_in(
            pid,
            &self.procfs.try_pid_dir(pid.leader())?,
            Urgency::Sampled,
            LISTED_PARENT,
        )
    }

    /// Removes and returns the pins that no mapping uses any more, if there are any. It also notes
    /// which of the others have been deleted.
    ///
    /// Dropping them can block, because the last pin of an unmounted filesystem tears it down.
    pub fn take_unused(&self, checks_deleted: bool) -> Option<impl Send + use<>> {
        let mut unused: Vec<Box<dyn Send>> = Vec::new();
        let mut binaries = lock(&self.binaries);
        for (_, binary) in binaries.extract_if(|_, binary| Arc::strong_count(binary) == 1) {
            unused.push(Box::new(binary));
        }
        if checks_deleted {
            for binary in binaries.values() {
                binary.check_deleted();
            }
        }
        drop(binaries);
        for (_, location) in
            lock(&self.perf_maps).extract_if(|_, location| Arc::strong_count(location) == 1)
        {
            unused.push(Box::new(location));
        }
        lock(&self.host_binaries).retain(|_, binary| binary.strong_count() > 0);
        lock(&self.latest_perf_maps).retain(|_, location| location.strong_count() > 0);
        lock(&self.search_throttle).evict(clock::now());
        self.mounts.forget_unused();
        (!unused.is_empty()).then_some(unused)
    }

    fn pin_recorded(
        &self,
        task: TaskId,
        ancestors: &[Pid],
        mappings: &[Mapping<ImageRef>],
        urgency: Urgency,
    ) {
        // A leader that has exited has no root, while its other threads still do.
        let process = self
            .open_process(task.pid.leader())
            .or_else(|error| self.open_process(task.tid).or(Err(error)));
        let ancestor =
            LazyCell::new(|| ancestors.iter().find_map(|pid| self.open_process(pid.leader()).ok()));
        self.pin_each(task.pid, mappings, urgency, |wanted| {
            let result = match &process {
                Ok(process) => self.pin_in_process(process.borrow(), wanted),
                Err(error) => Err(*error),
            };
            match result {
                Err(error)
                    if error != SymbolError::TOO_MANY
                        && let Some(ancestor) = &*ancestor =>
                {
                    self.pin_by_path(ancestor.borrow(), wanted).or(Err(error))
                }
                result => result,
            }
        });
        if let Ok(process) = &process
            && let Some(location) = self.locate_perf_map(task.pid, &process.dir, mappings)
        {
            location.add_mapped_anew(jit_ranges(mappings));
        }
    }

    /// Calls `pin` for each mapping of a file, and stores the result in its image.
    fn pin_each(
        &self,
        pid: Pid,
        mappings: &[Mapping<ImageRef>],
        urgency: Urgency,
        pin: impl Fn(NewMapping<'_>) -> PinResult,
    ) {
        for mapping in mappings {
            let Some(file) = mapping.image.file_id() else { continue };
            match pin(NewMapping { mapping, file, pid, urgency }) {
                // It gets another chance if it is ever sampled.
                Err(SymbolError::TOO_MANY) if urgency == Urgency::Mapped => {}
                Err(SymbolError::TOO_MANY) => {
                    Dropped::Pin.add(1);
                    mapping.image.set_pin_result(Err(SymbolError::TOO_MANY));
                }
                result => mapping.image.set_pin_result(result),
            }
        }
    }

    fn open_process(&self, tid: Tid) -> SymbolResult<OpenProcess> {
        let dir = self.procfs.open_pid_dir(tid)?;
        Ok(OpenProcess { root: self.pin_root(&dir)?, dir })
    }

    fn pin_root(&self, dir: &PidDir) -> SymbolResult<Arc<PinnedDir>> {
        self.mounts.pin_dir(&sys::cached_stat(dir, "root")?, dir, || sys::pin_at(dir, "root"))
    }

    /// Pins the file of a mapping that a record has reported. The cheapest way comes first.
    fn pin_in_process(&self, process: ProcessRoot<'_>, wanted: NewMapping<'_>) -> PinResult {
        let mut result = self.pin_by_ids(process, wanted);
        // The loader splits mappings, and on overlayfs and btrfs a file's status has other ids.
        if result.as_ref().is_err_and(|&error| error != SymbolError::TOO_MANY)
            && let Some(link) = wanted.find_link(process.dir)
        {
            result = self.pin_listed(process, &link, wanted);
        }
        if result.is_ok() {
            wanted.mapping.image.set_pinned_by_link();
        }
        match result {
            Err(error) if error != SymbolError::TOO_MANY => {
                self.pin_by_path(process, wanted).or(Err(error))
            }
            result => result,
        }
    }

    /// Pins what is mapped at exactly the wanted range, if it has the wanted ids.
    fn pin_by_ids(&self, process: ProcessRoot<'_>, wanted: NewMapping<'_>) -> PinResult {
        let link = PidDir::map_files_link(wanted.mapping.start, wanted.mapping.end);
        if let Some(binary) =
            self.find_recorded_as(&sys::cached_stat(process.dir, &*link)?, process, wanted)
        {
            return Ok(binary);
        }
        let pinned = sys::pin_at(process.dir, &link)?;
        let stat = sys::cached_stat(&pinned, "")?;
        if !wanted.has_ids_of(&stat) {
            return Err(SymbolError::GONE);
        }
        self.insert(pinned, stat, process, wanted)
    }

    /// Pins the file behind a link in `map_files`, at whose range `maps` has just listed `wanted`.
    fn pin_listed(
        &self,
        process: ProcessRoot<'_>,
        link: &str,
        wanted: NewMapping<'_>,
    ) -> PinResult {
        if let Some(binary) =
            self.find_recorded_as(&sys::cached_stat(process.dir, link)?, process, wanted)
        {
            return Ok(binary);
        }
        let pinned = sys::pin_at(process.dir, link)?;
        let stat = sys::cached_stat(&pinned, "")?;
        // Something else may have been mapped there since. If the inode does not tell, `maps` must.
        if stat.inode != wanted.file.inode && wanted.find_link(process.dir).as_deref() != Some(link)
        {
            return Err(SymbolError::GONE);
        }
        self.insert(pinned, stat, process, wanted)
    }

    /// Pins the file at a mapping's path under a process's root, if it has the wanted inode.
    fn pin_by_path(&self, process: ProcessRoot<'_>, wanted: NewMapping<'_>) -> PinResult {
        let root = sys::pin_at(process.dir, "root")?;
        let pinned = sys::pin_beneath(root, OsStr::from_bytes(&wanted.mapping.image.path))
            .or(Err(SymbolError::GONE))?;
        let stat = sys::cached_stat(&pinned, "")?;
        if let Some(binary) = self.find_recorded_as(&stat, process, wanted) {
            return Ok(binary);
        }
        // Only overlayfs has a reason for another device. Its `xino` also sets an inode's top bits.
        let is_overlaid = || {
            stat.inode as u32 == wanted.file.inode as u32
                && fstatfs(&pinned).is_ok_and(|fs| fs.filesystem_type() == OVERLAYFS_SUPER_MAGIC)
        };
        if !wanted.has_ids_of(&stat) && !is_overlaid() {
            return Err(SymbolError::GONE);
        }
        self.insert(pinned, stat, process, wanted)
    }

    fn find(&self, stat: &FileStat, root: &PinnedDir) -> Option<Arc<PinnedBinary>> {
        lock(&self.binaries).get(&FileKey { stat: *stat, root: root.key() }).cloned()
    }

    /// Returns the pinned binary with this status, if it is known to have the wanted ids.
    fn find_recorded_as(
        &self,
        stat: &FileStat,
        process: ProcessRoot<'_>,
        wanted: NewMapping<'_>,
    ) -> Option<Arc<PinnedBinary>> {
        self.find(stat, process.root)
            .filter(|binary| wanted.has_ids_of(stat) || binary.recorded_as() == wanted.file)
    }

    /// Returns the binary for a new pin, which is an existing one if the file is pinned already.
    fn insert(
        &self,
        pinned: OwnedFd,
        stat: FileStat,
        process: ProcessRoot<'_>,
        wanted: NewMapping<'_>,
    ) -> PinResult {
        let root = process.root;
        if let Some(binary) = self.find(&stat, root) {
            return Ok(binary);
        }
        let permit = self.binary_budget.acquire(owner_of(wanted.pid, process.dir), wanted.urgency);
        let permit = permit.ok_or(SymbolError::TOO_MANY)?;
        let origin = find_origin(&self.procfs, process.dir, root.key().mount_id, &pinned, &stat);
        let (other_root, path) =
            origin.map_or((None, None), |Origin { root, path }| (root, Some(path)));
        let pin_dir = |dir| {
            self.mounts.pin_dir(&sys::cached_stat(&dir, "").ok()?, process.dir, || Ok(dir)).ok()
        };
        let debug_root = other_root.and_then(pin_dir).unwrap_or_else(|| root.clone());
        let pin = self.mounts.move_off_mount(pinned, &stat, process.dir);
        let binary = Arc::new(PinnedBinary::new(pin, stat, debug_root, path, wanted.file, permit));
        let binary = lock(&self.binaries)
            .entry(FileKey { stat, root: root.key() })
            .or_insert(binary)
            .clone();
        let is_hosts_own = stat.mount_id != 0
            && self.mounts.is_permanent(stat.mount_id)
            && self.mounts.is_permanent(root.key().mount_id);
        if is_hosts_own && wanted.has_ids_of(&stat) {
            lock(&self.host_binaries).insert(wanted.file, Arc::downgrade(&binary));
        }
        Ok(binary)
    }

    /// Gives the images of JIT code among `mappings` the location of their process's perf map, and
    /// returns it.
    fn locate_perf_map(
        &self,
        pid: Pid,
        dir: &PidDir,
        mappings: &[Mapping<ImageRef>],
    ) -> Option<Arc<PerfMapLocation>> {
        jit_ranges(mappings).next()?;
        let location = self.perf_map_in(pid, dir, Urgency::Mapped, LISTED_PARENT)?;
        location.add_code(jit_ranges(mappings));
        location.peek();
        for mapping in mappings {
            if let Image { kind: ImageKind::Jit { perf_map, .. }, .. } = &*mapping.image {
                perf_map.get_or_init(|| location.clone());
            }
        }
        Some(location)
    }

    /// Returns the location of the parent of a process that was forked and has not exec'd.
    fn perf_map_of_parent(&self, child: &PidDir, parent: Parent) -> Option<Arc<PerfMapLocation>> {
        match parent {
            // It may have gone already, as when a daemon detaches.
            Parent::Recorded(pid) => {
                let latest = || lock(&self.latest_perf_maps).get(&pid)?.upgrade();
                self.perf_map_of(pid).or_else(latest)
            }
            Parent::Listed { generations } => {
                let generations = generations.checked_sub(1)?;
                let pid = child.stat()?.parent_pid;
                let dir = self.procfs.open_pid_dir(pid.leader()).ok()?;
                // An orphan's parent is another process, and a parent may have exec'd since.
                if dir.auxiliary_vector()? != child.auxiliary_vector()? {
                    return None;
                }
                self.perf_map_in(pid, &dir, Urgency::Mapped, Parent::Listed { generations })
            }
        }
    }

    fn perf_map_in(
        &self,
        pid: Pid,
        dir: &PidDir,
        urgency: Urgency,
        parent: Parent,
    ) -> Option<Arc<PerfMapLocation>> {
        let stat = dir.stat()?;
        let key = ProcessKey { pid, started: stat.started() };
        if let Some(location) = lock(&self.perf_maps).get(&key) {
            return Some(location.clone());
        }
        let permit = self.perf_map_budget.acquire(owner_of(pid, dir), urgency)?;
        let parent = stat.is_forked_without_exec.then(|| self.perf_map_of_parent(dir, parent));
        let location = Arc::new(PerfMapLocation::new(
            dir,
            key.started,
            parent.flatten(),
            &self.mounts,
            permit,
        )?);

        let mut perf_maps = lock(&self.perf_maps);
        let rivals: Vec<(ProcessKey, Arc<PerfMapLocation>)> = perf_maps
            .iter()
            .filter(|(other_key, other)| **other_key != key && other.is_same_file_as(&location))
            .map(|(other_key, other)| (*other_key, other.clone()))
            .collect();
        let location = perf_maps.entry(key).or_insert(location).clone();
        drop(perf_maps);
        lock(&self.latest_perf_maps).insert(pid, Arc::downgrade(&location));
        for (rival_key, rival) in rivals {
            rival.add_rival(&location);
            // One that has gone wrote its lines before this process started, which tells them
            // apart.
            if self.is_alive(rival_key) {
                location.add_rival(&rival);
            }
        }
        Some(location)
    }

    fn is_alive(&self, process: ProcessKey) -> bool {
        let stat = self.procfs.open_pid_dir(process.pid.leader()).ok().and_then(|dir| dir.stat());
        stat.is_some_and(|stat| stat.started() == process.started)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORDED: RawMapping<'_> = RawMapping {
        start: 0x1000,
        end: 0x9000,
        offset: 0,
        file: FileId { major: 8, minor: 1, inode: 42 },
        path: b"/usr/bin/app",
    };

    fn is_recorded_one(listed: RawMapping<'_>) -> bool {
        let mapping = Image::user_mapping(Pid(1), RECORDED);
        NewMapping { mapping: &mapping, file: RECORDED.file, pid: Pid(1), urgency: Urgency::Mapped }
            .is_listed_as(listed)
    }

    #[test]
    fn a_line_of_maps_counts_if_only_the_device_or_the_extent_differs() {
        let overlay = FileId { major: 0, minor: 77, inode: 1 << 62 | 42 };
        assert!(is_recorded_one(RawMapping { start: 0x3000, offset: 0x2000, ..RECORDED }));
        assert!(is_recorded_one(RawMapping { path: b"/renamed", ..RECORDED }));
        assert!(is_recorded_one(RawMapping { file: overlay, ..RECORDED }));
        assert!(is_recorded_one(RawMapping {
            file: overlay,
            path: b"/merged/usr/bin/app (deleted)",
            ..RECORDED
        }));
    }

    #[test]
    fn another_file_or_another_part_of_the_file_does_not_count() {
        assert!(!is_recorded_one(RawMapping {
            file: FileId { inode: 43, ..RECORDED.file },
            ..RECORDED
        }));
        assert!(!is_recorded_one(RawMapping {
            file: FileId { minor: 2, ..RECORDED.file },
            path: b"/usr/bin/other",
            ..RECORDED
        }));
        assert!(!is_recorded_one(RawMapping { offset: 0x1000, ..RECORDED }));
        assert!(!is_recorded_one(RawMapping {
            start: 0x9000,
            end: 0xa000,
            offset: 0x8000,
            ..RECORDED
        }));
    }
}
