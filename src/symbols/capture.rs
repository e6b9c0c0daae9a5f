//! Gets hold of a binary as soon as it is mapped, through the view of the process that mapped it.
//!
//! Holding is only an `O_PATH` descriptor. Nothing is opened or read until a sample hits the file.

use super::elf::{Elf, reason};
use super::image::digest;
use super::unwind::TableSlot;
use super::{Capture, Image, ImageRef, Named, Source};
use crate::clock::{self, SECOND};
use crate::format::entries::Unnamed;
use crate::host::{MapsLine, Proc};
use crate::records::FileId;
use crate::sys::{self, Status, lock};
use crate::track::Mapping;
use foldhash::HashMap;
use nix::sys::resource::{Resource, getrlimit};
use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock, Weak};

const MOST_HELD: u64 = 20_000;

/// A binary that some process has mapped.
#[derive(Debug)]
pub struct Held {
    pub(super) pinned: OwnedFd,
    pub(super) status: Status,
    /// The root of that process, where the binary's debug file may be.
    pub(super) root: Arc<Folder>,
    /// Equal only for files with equal contents.
    pub(super) contents: u64,
    /// On overlayfs and btrfs, the kernel's records and `stat` disagree.
    recorded_as: FileId,
    pub(super) unwind_table: TableSlot,
    /// Read when a sample first hits it.
    pub(super) headers: OnceLock<Arc<Elf>>,
    /// The last segment in which no debug file was found for it.
    pub(super) lacked_debug_file: AtomicU64,
}

impl Held {
    /// Jobs on one filesystem hang together.
    pub fn lane(&self) -> u64 {
        self.recorded_as.lane()
    }
}

/// The mount and inode of a folder.
type FolderKey = (u64, (u32, u32), u64);

#[derive(Debug)]
pub struct Folder {
    pub(super) pinned: OwnedFd,
    key: FolderKey,
}

/// Where a process with JIT code would write its perf map.
#[derive(Debug)]
pub struct JitHome {
    tmp: Arc<Folder>,
    name: String,
    user: u32,
    /// In Unix time.
    started: i64,
    /// Pinned early, because a runtime deletes a container's files the moment that it exits.
    map: Mutex<Option<Arc<OwnedFd>>>,
}

impl JitHome {
    /// The perf map, unless it is another user's or was left by an earlier process with this pid.
    pub(super) fn map(&self) -> Option<Arc<OwnedFd>> {
        let is_own = |pinned: &OwnedFd| {
            sys::cached_status(pinned, "").is_ok_and(|status| {
                status.is_regular
                    && [0, self.user].contains(&status.owner)
                    && status.modified >= self.started
            })
        };
        let current =
            sys::pin_beneath(&self.tmp.pinned, &self.name).ok().filter(is_own).map(Arc::new);
        let mut map = lock(&self.map);
        *map = current.or(map.take());
        map.clone()
    }
}

/// A mapping that a record told of.
pub struct Mapped {
    pub image: ImageRef,
    pub start: u64,
    pub end: u64,
    pub file: FileId,
    pub time: u64,
}

/// A live process's folder in /proc, and its root.
struct View<F> {
    process: F,
    root: Arc<Folder>,
}

fn is_recorded_as(status: &Status, file: FileId) -> bool {
    (status.device, status.inode) == ((file.major, file.minor), file.inode)
}

pub struct Holdings {
    proc: Arc<Proc>,
    /// Mounts that are never unmounted.
    permanent: Vec<u64>,
    limit: usize,
    files: Mutex<HashMap<(Status, FolderKey), Arc<Held>>>,
    host_files: Mutex<HashMap<FileId, Weak<Held>>>,
    folders: Mutex<HashMap<FolderKey, Weak<Folder>>>,
    /// By pid and start.
    homes: Mutex<HashMap<(u32, u64), Arc<JitHome>>>,
}

impl Holdings {
    pub fn new(proc: Arc<Proc>) -> Self {
        let mount_of = |path: &str| Some(sys::cached_status(sys::pin(path).ok()?, "").ok()?.mount);
        // Each may bring a root with it, and the rest of the recorder needs descriptors too.
        let limit = getrlimit(Resource::RLIMIT_NOFILE)
            .map_or(0, |limits| limits.0 / 3)
            .min(MOST_HELD) as usize;
        let (files, host_files, folders, homes) = Default::default();
        Self {
            proc,
            permanent: ["/", "/usr"].into_iter().filter_map(mount_of).collect(),
            limit,
            files,
            host_files,
            folders,
            homes,
        }
    }

    /// Moves a pin to a private copy of its mount, so that `umount` on the host does not find the mount busy.
    ///
    /// Only mounts of the recorder's own namespace can be copied. Under a service's sandbox that has a twin of
    /// each of the host's. A container's mounts need no copy, since they go with its namespace, busy or not.
    fn off_the_mount(&self, pinned: OwnedFd, status: &Status) -> OwnedFd {
        if self.permanent.contains(&status.mount) {
            return pinned;
        }
        let through_twin = || {
            let twin = sys::pin_if_cached(std::fs::read_link(sys::fd_path(&pinned)).ok()?).ok()?;
            let seen = sys::cached_status(&twin, "")
                .ok()
                .filter(|seen| Status { mount: status.mount, ..*seen } == *status)?;
            if self.permanent.contains(&seen.mount) {
                Some(twin)
            } else {
                sys::copy_mount(twin).ok()
            }
        };
        sys::copy_mount(&pinned).ok().or_else(through_twin).unwrap_or(pinned)
    }

    fn folder(
        &self,
        status: &Status,
        pin: impl FnOnce() -> std::io::Result<OwnedFd>,
    ) -> Named<Arc<Folder>> {
        let key = (status.mount, status.device, status.inode);
        if let Some(known) = lock(&self.folders).get(&key).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let pinned = pin().map_err(reason)?;
        let status = sys::cached_status(&pinned, "").map_err(reason)?;
        let key = (status.mount, status.device, status.inode);
        let folder = Arc::new(Folder { pinned: self.off_the_mount(pinned, &status), key });
        lock(&self.folders).insert(key, Arc::downgrade(&folder));
        Ok(folder)
    }

    fn view<F: AsFd>(&self, process: F) -> Named<View<F>> {
        let status = sys::cached_status(&process, "root").map_err(reason)?;
        Ok(View { root: self.folder(&status, || sys::pin_at(&process, "root"))?, process })
    }

    fn view_of(&self, pid: u32) -> Named<View<OwnedFd>> {
        self.view(self.proc.folder(pid).map_err(reason)?)
    }

    fn known(&self, status: &Status, root: &Folder) -> Option<Arc<Held>> {
        lock(&self.files).get(&(*status, root.key)).cloned()
    }

    fn hold(
        &self,
        pinned: OwnedFd,
        status: Status,
        root: &Arc<Folder>,
        recorded_as: FileId,
    ) -> Capture {
        if let Some(known) = self.known(&status, root) {
            return Ok(known);
        }
        if lock(&self.files).len() >= self.limit {
            return Err(Unnamed::TOO_MANY);
        }
        // Images with fixed times, such as squashfs, can repeat all of a status once their device is reused.
        let is_telling = status.changed % SECOND as i64 != 0;
        let contents =
            if is_telling { digest(Status { mount: 0, ..status }) } else { sys::random() };
        let pinned = self.off_the_mount(pinned, &status);
        let (unwind_table, headers, lacked_debug_file) = Default::default();
        let held = Held {
            pinned,
            status,
            root: root.clone(),
            contents,
            recorded_as,
            unwind_table,
            headers,
            lacked_debug_file,
        };
        let held = lock(&self.files).entry((status, root.key)).or_insert(Arc::new(held)).clone();
        if [status.mount, root.key.0].iter().all(|mount| self.permanent.contains(mount))
            && status.mount != 0
            && is_recorded_as(&status, recorded_as)
        {
            lock(&self.host_files).insert(recorded_as, Arc::downgrade(&held));
        }
        Ok(held)
    }

    /// A file of the host's own that is held already, and has not changed. While it is held, no other file can
    /// have its inode. This asks no filesystem, and saves a worker's wakeup at most execs.
    pub fn recall(&self, file: FileId) -> Option<Arc<Held>> {
        let held = lock(&self.host_files).get(&file)?.upgrade()?;
        (sys::cached_status(&held.pinned, "").ok()? == held.status).then_some(held)
    }

    /// The file that is mapped at exactly this range now. Unless that is `certain` to be `file`, its status must say so.
    fn through_mapping(
        &self,
        view: &View<impl AsFd>,
        name: &str,
        file: FileId,
        certain: bool,
    ) -> Capture {
        let status = sys::cached_status(&view.process, name).map_err(reason)?;
        let fits = |status: &Status| certain || is_recorded_as(status, file);
        if let Some(known) = self
            .known(&status, &view.root)
            .filter(|known| fits(&status) || known.recorded_as == file)
        {
            return Ok(known);
        }
        let pinned = sys::pin_at(&view.process, name).map_err(reason)?;
        let status = sys::cached_status(&pinned, "").ok().filter(fits).ok_or(Unnamed::GONE)?;
        self.hold(pinned, status, &view.root, file)
    }

    /// The file at a mapping's path under some process's root, if it is provably the one that was mapped.
    fn through_path(&self, view: &View<impl AsFd>, mapped: &Mapped) -> Capture {
        let root = sys::pin_at(&view.process, "root").map_err(reason)?;
        let pinned = sys::pin_beneath(root, OsStr::from_bytes(&mapped.image.path))
            .map_err(|_| Unnamed::GONE)?;
        let status = sys::cached_status(&pinned, "").map_err(reason)?;
        let is_alias = || {
            self.known(&status, &view.root).is_some_and(|known| known.recorded_as == mapped.file)
        };
        // A file that is newer than the record may have been given the inode of the one that was mapped.
        let is_older = status.changed <= (mapped.time as i64).saturating_add(clock::wall_offset());
        if !is_older || !(is_recorded_as(&status, mapped.file) || is_alias()) {
            return Err(Unnamed::GONE);
        }
        self.hold(pinned, status, &view.root, mapped.file)
    }

    fn in_live_process(&self, view: &View<OwnedFd>, mapped: &Mapped) -> Capture {
        let through_maps = |failure: Unnamed| {
            // The loader splits mappings, and only the list of them shows the file as the record does.
            let mut name = None;
            let _ = Proc::each_mapping(&view.process, |line| {
                if line.file == mapped.file && line.start < mapped.end && mapped.start < line.end {
                    name = Some(Proc::mapped_file(line.start, line.end));
                }
            });
            self.through_mapping(view, &name.ok_or(failure)?, mapped.file, true)
        };
        self.through_mapping(view, &Proc::mapped_file(mapped.start, mapped.end), mapped.file, false)
            .or_else(through_maps)
            .or_else(|failure| self.through_path(view, mapped).map_err(|_| failure))
    }

    /// Captures what a process has just mapped. `tasks` are ids that it may be found by. If it has already gone,
    /// its files may still be found under the root of one of its `ancestors`.
    pub fn capture(&self, tasks: [u32; 2], ancestors: &[u32], mappings: &[Mapped]) {
        let view =
            self.view_of(tasks[0]).or_else(|failure| self.view_of(tasks[1]).map_err(|_| failure));
        let inherited =
            std::cell::LazyCell::new(|| ancestors.iter().find_map(|&pid| self.view_of(pid).ok()));
        for mapped in mappings {
            match (&mapped.image.source, &view) {
                (Source::File(capture), _) => {
                    let own = view
                        .as_ref()
                        .map_err(|failure| *failure)
                        .and_then(|view| self.in_live_process(view, mapped));
                    let _ = capture.set(own.or_else(|failure| {
                        inherited
                            .as_ref()
                            .and_then(|view| self.through_path(view, mapped).ok())
                            .ok_or(failure)
                    }));
                }
                (Source::Jit { .. }, Ok(view)) => self.find_home(&view.process, &mapped.image),
                _ => {}
            }
        }
    }

    /// Gives the function that turns the lines of one process's maps into captured mappings.
    pub fn capturer(&self, pid: u32) -> impl FnMut(&OwnedFd, MapsLine<'_>) -> Mapping<ImageRef> {
        let mut root = None;
        move |process, line| {
            let mapping = Image::mapping(pid, line);
            if let Source::File(capture) = &mapping.image.source {
                let root =
                    root.get_or_insert_with(|| self.view(process).map(|view| view.root)).clone();
                let (image, MapsLine { start, end, file, .. }) = (mapping.image.clone(), line);
                let _ = capture.set(root.and_then(|root| {
                    let view = View { process, root };
                    self.through_mapping(&view, &Proc::mapped_file(start, end), file, true).or_else(
                        |failure| {
                            self.through_path(
                                &view,
                                &Mapped { image, start, end, file, time: clock::now() },
                            )
                            .map_err(|_| failure)
                        },
                    )
                }));
            }
            self.find_home(process, &mapping.image);
            mapping
        }
    }

    fn find_home(&self, process: &OwnedFd, image: &Image) {
        if let Source::Jit { pid, home } = &image.source
            && let Some(found) = self.home(*pid, process)
        {
            let _ = home.set(found);
        }
    }

    /// For a process that only inherited its JIT code.
    pub(super) fn home_of(&self, pid: u32) -> Option<Arc<JitHome>> {
        self.home(pid, &self.proc.folder(pid).ok()?)
    }

    fn home(&self, pid: u32, process: &OwnedFd) -> Option<Arc<JitHome>> {
        let started = self.proc.started(&Proc::stat(process)?);
        let known = lock(&self.homes).get(&(pid, started)).cloned();
        let home = known.or_else(|| {
            let (own_pid, user) =
                Proc::own_ids(process).filter(|_| lock(&self.homes).len() < self.limit / 4)?;
            let tmp = sys::pin_beneath(sys::pin_at(process, "root").ok()?, "tmp").ok()?;
            let home = JitHome {
                tmp: self.folder(&sys::cached_status(&tmp, "").ok()?, || Ok(tmp)).ok()?,
                name: format!("perf-{own_pid}.map"),
                user,
                // A start counts from the boot, time in suspend included, and both clocks are coarse.
                started: started as i64 + clock::boot_time() - SECOND as i64 / 20,
                map: Mutex::default(),
            };
            Some(lock(&self.homes).entry((pid, started)).or_insert(Arc::new(home)).clone())
        })?;
        if lock(&home.map).is_none() {
            home.map();
        }
        Some(home)
    }

    /// Takes out what no mapping uses any more. Dropping it can block, as it may tear a filesystem down.
    pub fn take_unused(&self) -> Option<impl Send + use<>> {
        let files: Vec<_> =
            lock(&self.files).extract_if(|_, held| Arc::strong_count(held) == 1).collect();
        let homes: Vec<_> =
            lock(&self.homes).extract_if(|_, home| Arc::strong_count(home) == 1).collect();
        lock(&self.host_files).retain(|_, held| held.strong_count() > 0);
        lock(&self.folders).retain(|_, folder| folder.strong_count() > 0);
        (!files.is_empty() || !homes.is_empty()).then_some((files, homes))
    }
}
