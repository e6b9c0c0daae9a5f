//! What the tracker is told. `I` is the caller's handle for a mapped binary.

use super::Mapping;
use crate::records::Link;
use std::sync::{Arc, OnceLock};

/// A namespace seen in /proc.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub kind: u32,
    pub link: Link,
    /// An id that is never reused, where the kernel has one.
    pub unique: Option<u64>,
}

/// What /proc said of a thread, beyond what records say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    /// When the reading was over.
    pub at: u64,
    pub namespaces: Vec<Sighting>,
    /// The time namespace that its next child or exec gets.
    pub children_time: Option<Sighting>,
    /// Read only where the kernel's cgroup ids say nothing.
    pub cgroup: Option<Box<[u8]>>,
}

/// Filled in by a worker soon after a record arrives, if the thread is still there.
pub type Inquiry = Arc<OnceLock<Facts>>;

#[derive(Clone, Debug, Default)]
pub struct ThreadSnapshot {
    pub tid: u32,
    pub comm: Box<[u8]>,
    pub facts: Facts,
}

#[derive(Clone, Debug)]
pub struct ProcessSnapshot<I> {
    pub pid: u32,
    pub parent_pid: u32,
    pub started: u64,
    pub is_kernel_thread: bool,
    pub threads: Vec<ThreadSnapshot>,
    /// Absent if they could not be read.
    pub mappings: Option<Vec<Mapping<I>>>,
}

#[derive(Clone, Debug)]
pub enum Change<I> {
    Fork {
        pid: u32,
        tid: u32,
        parent_pid: u32,
        parent_tid: u32,
    },
    Exit {
        pid: u32,
        tid: u32,
        cpu: Option<u32>,
    },
    Comm {
        pid: u32,
        tid: u32,
        name: Box<[u8]>,
        exec: bool,
    },
    Namespaces {
        pid: u32,
        tid: u32,
        links: Box<[Link]>,
        forked: bool,
    },
    Map {
        pid: u32,
        mapping: Mapping<I>,
    },
    KernelMap(Mapping<I>),
    KernelUnmap {
        start: u64,
        end: u64,
    },
    /// Stamped with the time at which the reading began, so that records from then on apply on top of it.
    Snapshot(Box<ProcessSnapshot<I>>),
    /// Where /proc shows a task, as the kernel's cgroup ids do not.
    Placed {
        tid: u32,
        cgroup: Box<[u8]>,
    },
    /// A process was seen in a cgroup, which ties its namespaces to it even if it is never sampled.
    Resident {
        pid: u32,
        cgroup: u64,
    },
    /// Records are missing from now until then.
    Blind {
        until: u64,
    },
    /// The wall clock was set.
    Clock {
        wall_offset: i64,
    },
}

#[derive(Clone, Debug)]
pub struct Timed<I> {
    pub time: u64,
    pub change: Change<I>,
    pub inquiry: Option<Inquiry>,
}

impl<I> Timed<I> {
    pub fn new(time: u64, change: Change<I>) -> Self {
        Self { time, change, inquiry: None }
    }
}
