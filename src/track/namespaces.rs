//! Telling apart the namespaces that have had one inode. The kernel reuses a freed inode at once.
//!
//! A namespace is taken to end when its last known task leaves it. So one that is kept alive
//! without tasks and joined again counts as new, unless the kernel has unique ids. That can split
//! one namespace into two rows of a report, but never merges two into one.

use super::ObservedNamespace;
use crate::model::{MonotonicNs, Namespace, NamespaceKind, NamespaceSetKey};
use foldhash::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

/// The kernel reuses the lowest free inode, so only one that stops doing that gets this far.
const MAX_INODES: usize = 50_000;

/// The namespaces of a task, ordered by kind. Kinds that are unknown are left out.
#[derive(Debug)]
pub struct NamespaceSet {
    pub key: NamespaceSetKey,
    pub members: Arc<[Namespace]>,
}

impl NamespaceSet {
    /// Returns its namespace of one kind.
    pub fn get(&self, kind: NamespaceKind) -> Option<Namespace> {
        self.members.iter().find(|member| member.kind == kind).copied()
    }
}

/// How a task came to be seen in a namespace, which tells whether that can be a known one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamespaceOrigin {
    /// By `clone`, which creates the namespace.
    Created,
    /// By `setns` or `unshare`, which the kernel's record does not tell apart.
    JoinedOrCreated,
    /// In /proc, in a process that started at this time.
    Found { started: MonotonicNs },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct InodeKey {
    kind: NamespaceKind,
    inode: u64,
}

/// The newest namespace that has had an inode.
struct InodeState {
    namespace: Namespace,
    unique_id: Option<u64>,
    /// How many sets that have live tasks it is in.
    live_sets: u32,
    /// When a set last lost its last task.
    last_left: MonotonicNs,
}

impl InodeState {
    /// Returns whether `observed`, which has the same inode, is this namespace and no successor.
    fn is_same(&self, observed: ObservedNamespace, origin: NamespaceOrigin) -> bool {
        if let (Some(known), Some(observed)) = (self.unique_id, observed.unique_id) {
            return known == observed;
        }
        match origin {
            NamespaceOrigin::Created => false,
            NamespaceOrigin::JoinedOrCreated => self.live_sets > 0,
            NamespaceOrigin::Found { started } => self.live_sets > 0 || started <= self.last_left,
        }
    }
}

/// The table of namespaces, and of the sets of them that tasks are in.
#[derive(Default)]
pub struct Namespaces {
    inodes: HashMap<InodeKey, InodeState>,
    sets: HashMap<Arc<[Namespace]>, Arc<NamespaceSet>>,
    /// How many live tasks each set has. Sets without any are left out.
    task_counts: HashMap<NamespaceSetKey, u32>,
    last_set_key: u64,
    /// The generation of an inode that is not in the table. It is above all that were evicted.
    first_generation: u32,
}

impl Namespaces {
    /// Returns the namespace that `observed` is: the one that has its inode, or a new generation.
    pub fn identify(&mut self, observed: ObservedNamespace, origin: NamespaceOrigin) -> Namespace {
        let ObservedNamespace { kind, inode, unique_id } = observed;
        let key = InodeKey { kind, inode: inode.inode };
        let mut generation = self.first_generation;
        if let Some(state) = self.inodes.get_mut(&key) {
            if state.is_same(observed, origin) {
                state.unique_id = state.unique_id.or(unique_id);
                return state.namespace;
            }
            generation = state.namespace.generation.wrapping_add(1);
        }
        let found_since = match origin {
            NamespaceOrigin::Found { started } => Some(started),
            _ => None,
        };
        let namespace =
            Namespace { kind, dev: inode.dev, inode: inode.inode, generation, found_since };
        let last_left = found_since.unwrap_or_default();
        self.inodes.insert(key, InodeState { namespace, unique_id, live_sets: 0, last_left });
        namespace
    }

    /// Returns the one set that has exactly `members`.
    pub fn set_of(&mut self, members: &[Namespace]) -> Arc<NamespaceSet> {
        if let Some(set) = self.sets.get(members) {
            return set.clone();
        }
        self.last_set_key += 1;
        let set = Arc::new(NamespaceSet {
            key: NamespaceSetKey(self.last_set_key),
            members: members.into(),
        });
        self.sets.insert(set.members.clone(), set.clone());
        set
    }

    /// Counts a task that has entered `set`.
    pub fn enter(&mut self, set: &NamespaceSet) {
        let task_count = self.task_counts.entry(set.key).or_default();
        *task_count += 1;
        if *task_count == 1 {
            self.update_members(set, |state| state.live_sets += 1);
        }
    }

    /// Counts a task that has left `set` or exited at `time`.
    pub fn leave(&mut self, set: &NamespaceSet, time: MonotonicNs) {
        let Entry::Occupied(mut task_count) = self.task_counts.entry(set.key) else { return };
        *task_count.get_mut() -= 1;
        if *task_count.get() == 0 {
            task_count.remove();
            self.update_members(set, |state| {
                state.live_sets = state.live_sets.saturating_sub(1);
                state.last_left = time;
            });
        }
    }

    /// Calls `update` for each member of `set` whose inode has not gone to a successor.
    fn update_members(&mut self, set: &NamespaceSet, update: impl Fn(&mut InodeState)) {
        for member in set.members.iter() {
            let key = InodeKey { kind: member.kind, inode: member.inode };
            if let Some(state) =
                self.inodes.get_mut(&key).filter(|state| state.namespace == *member)
            {
                update(state);
            }
        }
    }

    /// Forgets the sets that nothing refers to, and unused inodes if there are too many.
    pub fn evict(&mut self) {
        self.sets.retain(|_, set| Arc::strong_count(set) > 1);
        if self.inodes.len() > MAX_INODES {
            for (_, state) in self.inodes.extract_if(|_, state| state.live_sets == 0) {
                let next_generation = state.namespace.generation.wrapping_add(1);
                self.first_generation = self.first_generation.max(next_generation);
            }
        }
    }
}
