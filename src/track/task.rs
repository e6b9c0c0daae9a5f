//! What the tracker keeps for one thread and for one process.
//!
//! These are plain records of the [`Tracker`](super::Tracker), which lends them out read-only.

use super::{Maps, NamespaceSet};
use crate::model::{
    AddressSpaceId, CgroupKey, MonotonicNs, Namespace, NamespaceKind, TaskId, TaskVersion,
};
use std::sync::Arc;

/// A thread's ids, comm and namespaces at one time. A clone is cheap, and does not change with it.
#[derive(Clone, Debug, Default)]
pub struct TaskState {
    pub id: TaskId,
    pub version: TaskVersion,
    pub comm: Option<Arc<[u8]>>,
    /// The comm that its process's parent had when it forked, or when it was found in /proc.
    pub parent_comm: Option<Arc<[u8]>>,
    pub namespaces: Option<Arc<NamespaceSet>>,
}

impl TaskState {
    /// Returns the state of a thread of which nothing but its ids is known.
    pub fn untracked(id: TaskId) -> Self {
        Self { id, version: TaskVersion::untracked(id), ..Self::default() }
    }

    /// Returns its namespace of one kind, if that is known.
    pub fn namespace(&self, kind: NamespaceKind) -> Option<Namespace> {
        self.namespaces.as_ref()?.get(kind)
    }

    /// Returns those of its namespaces that are known.
    pub fn known_namespaces(&self) -> &[Namespace] {
        self.namespaces.as_ref().map_or(&[], |set| &set.members)
    }
}

/// A thread that is alive, or that has exited so recently that it can still be sampled.
#[derive(Clone, Debug, Default)]
pub struct Task {
    pub state: TaskState,
    /// The time namespace that its next child or exec gets.
    pub time_ns_for_children: Option<Namespace>,
    /// The path of its cgroup according to /proc, where that is read.
    pub proc_cgroup: Option<Arc<[u8]>>,
    pub exited: Option<MonotonicNs>,
    /// Whether it is known to be among the tasks that are recorded. Children inherit this.
    pub in_target: bool,
    pub last_sampled: MonotonicNs,
    /// The cgroup that its last sample carried.
    pub last_cgroup: CgroupKey,
    /// When one of its samples last led to a check of whether /proc should be read for it.
    pub last_refresh: Option<MonotonicNs>,
    /// Whether /proc has confirmed its namespaces. `clone3` can make a time namespace, and no
    /// record shows that.
    pub is_confirmed: bool,
}

impl Task {
    /// Returns whether it has not exited.
    pub fn is_alive(&self) -> bool {
        self.exited.is_none()
    }

    /// Returns whether its comm and all its namespaces are known.
    pub fn is_fully_known(&self) -> bool {
        self.state.comm.is_some()
            && self.time_ns_for_children.is_some()
            && self.state.namespace(NamespaceKind::TIME).is_some()
    }
}

/// The executable mappings of a process at one time. A clone is cheap, and does not change with it.
#[derive(Clone, Debug)]
pub struct AddressSpace<I> {
    pub id: AddressSpaceId,
    pub maps: Maps<I>,
    /// Whether it has ever had executable memory that belongs to no file.
    pub has_anonymous_code: bool,
    /// Whether it was forked from one that had such memory.
    pub has_inherited_anonymous_code: bool,
    /// The time of the exec that made it, if that was seen.
    pub exec_time: Option<MonotonicNs>,
    /// The time of its exec, if an earlier program of the process had such memory.
    pub replaced_anonymous_code_at: Option<MonotonicNs>,
    /// Whether an ancestor's perf map may have lines of a program that ran before the forked one.
    pub has_ancestor_with_stale_lines: bool,
    /// An image of the process's own for the JIT code that it has inherited.
    pub inherited_jit: Option<I>,
    /// The last jitdump that was mapped.
    pub jitdump: Option<I>,
}

impl<I: super::MappedImage> AddressSpace<I> {
    /// Creates one without mappings.
    pub fn new(id: AddressSpaceId) -> Self {
        Self {
            id,
            maps: Maps::default(),
            has_anonymous_code: false,
            has_inherited_anonymous_code: false,
            exec_time: None,
            replaced_anonymous_code_at: None,
            has_ancestor_with_stale_lines: false,
            inherited_jit: None,
            jitdump: None,
        }
    }

    /// Gives it what a forked child has from `parent`.
    pub fn inherit(&mut self, parent: &Self) {
        self.maps = parent.maps.clone();
        self.has_anonymous_code = parent.has_anonymous_code;
        self.has_inherited_anonymous_code = parent.has_anonymous_code;
        self.has_ancestor_with_stale_lines =
            parent.has_ancestor_with_stale_lines || parent.replaced_anonymous_code_at.is_some();
        self.jitdump = parent.jitdump.clone();
    }

    /// Adds a mapping, and returns about how many bytes of memory that has taken.
    pub fn insert(&mut self, mapping: super::Mapping<I>) -> usize {
        let copied = if self.maps.share_count() > 1 { self.maps.len() } else { 0 };
        let bytes = (copied + 1) * size_of_val(&mapping) + mapping.image.heap_bytes();
        self.has_anonymous_code |= mapping.image.is_anonymous();
        if mapping.image.is_jitdump() {
            self.jitdump = Some(mapping.image.clone());
        }
        let moved_text = mapping.image.moved_text().to_vec();
        self.maps.insert(mapping);
        bytes + moved_text.into_iter().map(|text| self.insert(text)).sum::<usize>()
    }
}

/// A process that has a live thread, or that had one very recently.
#[derive(Debug)]
pub struct Process<I> {
    pub address_space: AddressSpace<I>,
    /// Whether all its mappings are known, because its exec was seen or /proc was read.
    pub has_all_mappings: bool,
    pub is_kernel_thread: bool,
    pub live_threads: u32,
    /// The time of the last event about it or its threads.
    pub last_event: MonotonicNs,
}
