//! The tracker's input: sideband records, and what was read from /proc.

use super::Mapping;
use crate::model::{
    CgroupKey, MonotonicNs, NamespaceKind, Observation, Pid, TaskId, Tid, WallOffset,
};
use crate::records::NamespaceInode;
use std::sync::{Arc, OnceLock};

/// A namespace as it was seen in /proc or in a record, before it is given a generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObservedNamespace {
    pub kind: NamespaceKind,
    pub inode: NamespaceInode,
    /// An id that is never reused, if the kernel has those and it was read.
    pub unique_id: Option<u64>,
}

/// What /proc says about a thread, some of which no record does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProcThreadInfo {
    /// When the reading was finished.
    pub read_at: MonotonicNs,
    pub namespaces: Vec<ObservedNamespace>,
    /// The time namespace that its next child or exec gets.
    pub time_ns_for_children: Option<ObservedNamespace>,
    /// The path of its cgroup. It is read only where the kernel's cgroup ids are not enough.
    pub cgroup: Option<Box<[u8]>>,
}

/// A [`ProcThreadInfo`] that a worker fills in soon after a record arrives, if the thread is alive.
pub type PendingProcInfo = Arc<OnceLock<ProcThreadInfo>>;

/// One thread of a [`ProcessSnapshot`].
#[derive(Clone, Debug)]
pub struct ThreadSnapshot {
    pub tid: Tid,
    pub comm: Box<[u8]>,
    pub info: ProcThreadInfo,
}

/// All that /proc says about a process. It stands in for records from before the recording.
#[derive(Clone, Debug)]
pub struct ProcessSnapshot<I> {
    pub pid: Pid,
    pub parent_pid: Pid,
    /// It is read only for a parent that a scan of /proc comes to later.
    pub parent_comm: Option<Box<[u8]>>,
    pub started: MonotonicNs,
    pub is_kernel_thread: bool,
    pub threads: Vec<ThreadSnapshot>,
    /// `None` if they could not be read.
    pub mappings: Option<Vec<Mapping<I>>>,
}

/// Something that changes how later samples are attributed, and so must be ordered against them.
#[derive(Clone, Debug)]
pub enum TrackerEvent<I> {
    Fork {
        task: TaskId,
        parent: TaskId,
    },
    Exit {
        task: TaskId,
    },
    Comm {
        task: TaskId,
        name: Box<[u8]>,
        is_exec: bool,
    },
    /// A NAMESPACES record, with its namespaces in the kernel's order.
    Namespaces {
        task: TaskId,
        inodes: Box<[NamespaceInode]>,
        is_fork: bool,
    },
    Mmap {
        pid: Pid,
        mapping: Mapping<I>,
    },
    /// The process that has just been forked has JIT code, for which `image` finds its perf maps.
    InheritedJit {
        pid: Pid,
        image: I,
    },
    /// /proc shows no file in a range of a process, and has `moved_in` there instead.
    Unmapped {
        pid: Pid,
        range: std::ops::Range<u64>,
        moved_in: Vec<Mapping<I>>,
    },
    /// A module or generated code is in the kernel.
    KernelMap(Mapping<I>),
    /// Generated code in the kernel was freed.
    KernelUnmap {
        start: u64,
        end: u64,
    },
    /// A process was read from /proc. Its time is when the reading began, so that all records from
    /// then on apply on top of it.
    Snapshot(Box<ProcessSnapshot<I>>),
    /// /proc shows a thread in the cgroup with this path.
    ProcCgroup {
        tid: Tid,
        path: Box<[u8]>,
    },
    /// A process was seen in a container's cgroup. That ties its namespaces to the container, even
    /// if it is never sampled.
    CgroupMember {
        pid: Pid,
        cgroup: CgroupKey,
    },
    /// Sideband records are missing from this event's time until `until`.
    SidebandLost {
        until: MonotonicNs,
    },
    /// An observer has found something out. It changes nothing, but is attributed by its time.
    Observed(Box<Observation>),
    /// The wall clock was set.
    WallClockSet(WallOffset),
}

/// A [`TrackerEvent`] with its time.
#[derive(Clone, Debug)]
pub struct TimedEvent<I> {
    pub time: MonotonicNs,
    pub event: TrackerEvent<I>,
    /// What /proc said about the event's thread soon afterwards, if it was asked.
    pub proc_info: Option<PendingProcInfo>,
}

impl<I> TimedEvent<I> {
    /// Creates an event for which /proc was not asked.
    pub fn new(time: MonotonicNs, event: TrackerEvent<I>) -> Self {
        Self { time, event, proc_info: None }
    }
}
