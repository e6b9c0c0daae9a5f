//! Reading processes and threads from /proc.
//!
//! [`Procfs`] is the mount, and [`PidDir`] is the directory of one process or thread in it.

mod parse;
mod pid_dir;

pub use parse::ThreadStatus;
pub use pid_dir::PidDir;

use crate::error::ResultExt;
use crate::model::{Namespace, NamespaceKind, Pid, Tid};
use crate::records::{NamespaceInode, RawMapping};
use crate::sys::{self, clock};
use crate::track::{
    MAX_MAPPINGS, Mapping, ObservedNamespace, ProcThreadInfo, ProcessSnapshot, ThreadSnapshot,
};
use foldhash::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The inode of the host's pid namespace: `PROC_PID_INIT_INO`.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// The optional parts of a [`ProcThreadInfo`] that are to be read.
#[derive(Clone, Copy, Debug, Default)]
pub struct InfoDetail {
    /// The namespaces' unique ids, which make the reading several times as costly.
    pub unique_ids: bool,
    /// The path of the thread's cgroup.
    pub cgroup: bool,
}

/// The /proc of the recorder's pid namespace.
pub struct Procfs {
    root: PathBuf,
    is_own_pid_ns: bool,
    in_root_pid_ns: bool,
    /// The device of nsfs, which the links in `/proc/PID/ns` do not show.
    namespace_dev: u64,
    /// Without these, the kernel builds and frees an inode for each namespace in each NAMESPACES
    /// record. That nearly doubles the cost of starting a thread.
    _open_host_namespaces: Vec<File>,
}

impl Procfs {
    /// Uses `/proc`, or `proc` in `host_root` if only that shows this process under its own pid.
    pub fn new(host_root: &Path) -> Self {
        let own_pid = std::process::id().to_string();
        let shows_own_pid = |root: &PathBuf| {
            fs::read_link(root.join("self")).is_ok_and(|pid| pid == Path::new(&own_pid))
        };
        let root = [PathBuf::from("/proc"), host_root.join("proc")].into_iter().find(shows_own_pid);
        let own_pid_ns =
            fs::metadata("/proc/self/ns/pid").ok_or_debug("cannot read /proc/self/ns/pid");
        let namespace_links =
            ["/proc/1/ns", "/proc/self/ns"].into_iter().flat_map(fs::read_dir).flatten().flatten();
        Self {
            is_own_pid_ns: root.is_some(),
            root: root.unwrap_or_else(|| "/proc".into()),
            in_root_pid_ns: own_pid_ns
                .as_ref()
                .is_none_or(|link| link.ino() == INITIAL_PID_NAMESPACE),
            namespace_dev: own_pid_ns.map_or(0, |link| link.dev()),
            _open_host_namespaces: namespace_links
                .filter_map(|link| File::open(link.path()).ok())
                .collect(),
        }
    }

    /// Returns whether its pids are those that records carry. If not, it shows no task at all.
    pub fn is_own_pid_ns(&self) -> bool {
        self.is_own_pid_ns
    }

    /// Returns whether the recorder is in the host's pid namespace, and so sees every task's pid.
    pub fn in_root_pid_ns(&self) -> bool {
        self.in_root_pid_ns
    }

    /// Returns the path of one of its files, such as `self/mountinfo`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Opens the directory of a thread. A process is found under the tid of its leader.
    pub fn open_pid_dir(&self, tid: Tid) -> io::Result<PidDir> {
        if !self.is_own_pid_ns {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        PidDir::open(&self.root.join(tid.to_string()))
    }

    /// Opens the directory of a thread whose `stat` is of it alone, and so is quick to read. That of
    /// [`Self::open_pid_dir`] adds up all threads of the process.
    pub fn open_thread_dir(&self, tid: Tid) -> io::Result<PidDir> {
        PidDir::open(&self.path(&format!("{tid}/task/{tid}")))
    }

    /// Like [`Self::open_pid_dir`], for callers that expect a thread to be gone at times.
    pub fn try_pid_dir(&self, tid: Tid) -> Option<PidDir> {
        self.open_pid_dir(tid).ok_or_debug(format_args!("cannot open /proc/{tid}"))
    }

    /// Returns the pids of all processes.
    pub fn pids(&self) -> Vec<Pid> {
        if !self.is_own_pid_ns {
            return Vec::new();
        }
        let Some(root) = sys::pin(&self.root).ok_or_debug("cannot open /proc") else {
            return Vec::new();
        };
        pid_dir::numbered_entries(root, ".").into_iter().map(Pid).collect()
    }

    /// Returns the sorted tids of `pids` and of all their descendants, other than this process.
    pub fn descendant_tids(&self, pids: &[Pid]) -> Vec<Tid> {
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::default();
        for pid in self.pids().into_iter().filter(|pid| pid.0 != std::process::id()) {
            if let Some(stat) = self.try_pid_dir(pid.leader()).and_then(|dir| dir.stat()) {
                children.entry(stat.parent_pid).or_default().push(pid);
            }
        }
        let mut tids = Vec::new();
        let mut unvisited = pids.to_vec();
        while let Some(pid) = unvisited.pop() {
            unvisited.extend(children.remove(&pid).unwrap_or_default());
            match self.try_pid_dir(pid.leader()) {
                Some(dir) => tids.extend(dir.tids()),
                None => tids.push(pid.leader()),
            }
        }
        tids.sort_unstable();
        tids.dedup();
        tids
    }

    /// Returns the namespaces of the host's init, or else of its kernel threads or of this process.
    pub fn host_namespaces(&self) -> Vec<Namespace> {
        let observed = [1, 2, std::process::id()]
            .into_iter()
            .filter_map(|pid| self.thread_info(&self.try_pid_dir(Tid(pid))?, InfoDetail::default()))
            .map(|info| info.namespaces)
            .find(|namespaces| !namespaces.is_empty());
        let to_namespace = |ObservedNamespace { kind, inode, .. }: ObservedNamespace| Namespace {
            kind,
            dev: inode.dev,
            inode: inode.inode,
            ..Namespace::default()
        };
        observed.unwrap_or_default().into_iter().map(to_namespace).collect()
    }

    /// Reads a thread's namespaces, and what `detail` adds. Returns `None` if the thread is gone.
    pub fn thread_info(&self, thread: &PidDir, detail: InfoDetail) -> Option<ProcThreadInfo> {
        let links = sys::pin_at(thread, "ns").ok_or_debug("cannot open a thread's namespaces")?;
        let observe =
            |kind: NamespaceKind, name: &str| self.observe_namespace(&links, kind, name, detail);
        let mut namespaces = Vec::new();
        for (kind, name) in NamespaceKind::in_record_order().zip(NamespaceKind::KERNEL_NAMES) {
            namespaces.extend(observe(kind, name));
        }
        namespaces.extend(observe(NamespaceKind::TIME, "time"));
        let time_ns_for_children = observe(NamespaceKind::TIME, "time_for_children");
        let cgroup = if detail.cgroup { thread.cgroup_path() } else { None };
        Some(ProcThreadInfo { read_at: clock::now(), namespaces, time_ns_for_children, cgroup })
    }

    /// Reads the link `name` in a thread's `ns` directory. A zombie lacks most, and a kernel may
    /// lack any.
    fn observe_namespace(
        &self,
        links: &OwnedFd,
        kind: NamespaceKind,
        name: &str,
        detail: InfoDetail,
    ) -> Option<ObservedNamespace> {
        let mut unique_id = None;
        let inode = if detail.unique_ids {
            let namespace = pid_dir::open_in(links, name).ok()?;
            unique_id = sys::namespace_id(&namespace);
            namespace.metadata().ok()?.ino()
        } else {
            // The target looks like `net:[4026531840]`.
            let target = nix::fcntl::readlinkat(links, name).ok()?;
            let (_, digits) = target.to_str()?.strip_suffix(']')?.split_once('[')?;
            digits.parse().ok()?
        };
        Some(ObservedNamespace {
            kind,
            inode: NamespaceInode { dev: self.namespace_dev, inode },
            unique_id,
        })
    }

    /// Reads everything about one process, or returns `None` if it is gone.
    ///
    /// `to_mapping` is called for each executable mapping. Then `on_mappings` is given all its
    /// results, with the directory of a live thread.
    pub fn snapshot<I>(
        &self,
        pid: Pid,
        detail: InfoDetail,
        to_mapping: impl Fn(RawMapping<'_>) -> Mapping<I>,
        on_mappings: impl FnOnce(&PidDir, &[Mapping<I>]),
    ) -> Option<ProcessSnapshot<I>> {
        let mut dir = self.try_pid_dir(pid.leader())?;
        let stat = dir.stat()?;
        let info_of = |thread: &PidDir| self.thread_info(thread, detail).unwrap_or_default();
        let mut threads = Vec::new();
        if !stat.is_zombie {
            threads.push(ThreadSnapshot {
                tid: pid.leader(),
                comm: stat.comm.clone(),
                info: info_of(&dir),
            });
        }
        if stat.thread_count > 1 {
            for tid in dir.tids().into_iter().filter(|&tid| tid != pid.leader()) {
                if let Some(thread) = dir.open_thread(tid)
                    && let Some(comm) = thread.comm()
                {
                    threads.push(ThreadSnapshot { tid, comm, info: info_of(&thread) });
                }
            }
        }
        // A leader that has exited shows no mappings.
        if stat.is_zombie {
            dir = self.try_pid_dir(threads.first()?.tid)?;
        }
        let mut mappings = Vec::new();
        let has_mappings = stat.is_kernel_thread
            || dir
                .for_each_mapping(|raw| {
                    if mappings.len() < MAX_MAPPINGS {
                        mappings.push(to_mapping(raw));
                    }
                })
                .ok_or_debug(format_args!("cannot read the mappings of process {pid}"))
                .is_some();
        on_mappings(&dir, &mappings);
        let later_parent = (stat.parent_pid > pid).then_some(stat.parent_pid.leader());
        Some(ProcessSnapshot {
            pid,
            parent_comm: later_parent.and_then(|tid| self.try_pid_dir(tid)?.comm()),
            parent_pid: stat.parent_pid,
            started: stat.started(),
            is_kernel_thread: stat.is_kernel_thread,
            threads,
            mappings: has_mappings.then_some(mappings),
        })
    }
}
