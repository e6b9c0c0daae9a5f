//! Gives namespaces lifetimes, because the kernel hands a freed inode to the next namespace at once.
//!
//! A namespace ends when its last known task leaves. One that is kept alive empty and joined again therefore
//! counts as new, unless the kernel has unique ids. That errs towards splitting a row, never towards merging two.

use super::Sighting;
use crate::format::entries::Namespace;
use foldhash::HashMap;
use std::cell::Cell;
use std::rc::Rc;

/// Inodes are recycled lowest first, so only a kernel that stops doing that lets the table get this large.
const MOST_ENTRIES: usize = 50_000;

/// The namespaces of a task, ordered by kind. Those that are unknown are left out.
#[derive(Debug)]
pub struct NamespaceSet {
    pub serial: u64,
    pub members: Rc<[Namespace]>,
    tasks: Cell<u32>,
}

impl NamespaceSet {
    pub fn get(&self, kind: u32) -> Option<Namespace> {
        self.members.iter().find(|member| member.kind == kind).copied()
    }
}

/// How a task came to be seen in a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// By `clone`, which makes the namespace.
    Created,
    /// By `setns` or `unshare`, which the kernel's record does not tell apart.
    Moved,
    /// In /proc, in a process that started then.
    Found { started: u64 },
}

struct Entry {
    current: Namespace,
    unique: Option<u64>,
    /// How many sets that have tasks it is in.
    users: u32,
    last_left: u64,
}

#[derive(Default)]
pub struct Namespaces {
    entries: HashMap<(u32, u64), Entry>,
    sets: HashMap<Rc<[Namespace]>, Rc<NamespaceSet>>,
    serial: u64,
    /// Above every generation that was evicted.
    first_generation: u32,
}

impl Namespaces {
    /// Decides which holder of an inode a task is in.
    pub fn identify(&mut self, seen: Sighting, arrival: Arrival) -> Namespace {
        let key = (seen.kind, seen.link.inode);
        let mut generation = self.first_generation;
        if let Some(entry) = self.entries.get_mut(&key) {
            let same = match (entry.unique, seen.unique, arrival) {
                (Some(known), Some(seen), _) => known == seen,
                (.., Arrival::Created) => false,
                (.., Arrival::Moved) => entry.users > 0,
                (.., Arrival::Found { started }) => entry.users > 0 || started <= entry.last_left,
            };
            if same {
                entry.unique = entry.unique.or(seen.unique);
                return entry.current;
            }
            generation = entry.current.generation.wrapping_add(1);
        }
        let found_since =
            if let Arrival::Found { started } = arrival { Some(started) } else { None };
        let current = Namespace {
            kind: seen.kind,
            dev: seen.link.dev,
            inode: seen.link.inode,
            generation,
            found_since,
        };
        self.entries.insert(
            key,
            Entry { current, unique: seen.unique, users: 0, last_left: found_since.unwrap_or(0) },
        );
        current
    }

    pub fn set_of(&mut self, members: &[Namespace]) -> Rc<NamespaceSet> {
        self.sets.get(members).cloned().unwrap_or_else(|| {
            self.serial += 1;
            let set = Rc::new(NamespaceSet {
                serial: self.serial,
                members: members.into(),
                tasks: Cell::new(0),
            });
            self.sets.insert(set.members.clone(), set.clone());
            set
        })
    }

    pub fn enter(&mut self, set: &NamespaceSet) {
        if set.tasks.replace(set.tasks.get() + 1) == 0 {
            self.each_entry(set, |entry| entry.users += 1);
        }
    }

    pub fn leave(&mut self, set: &NamespaceSet, time: u64) {
        if set.tasks.replace(set.tasks.get().saturating_sub(1)) == 1 {
            self.each_entry(set, |entry| {
                (entry.users, entry.last_left) = (entry.users.saturating_sub(1), time)
            });
        }
    }

    fn each_entry(&mut self, set: &NamespaceSet, change: impl Fn(&mut Entry)) {
        for member in set.members.iter() {
            if let Some(entry) = self
                .entries
                .get_mut(&(member.kind, member.inode))
                .filter(|entry| entry.current == *member)
            {
                change(entry);
            }
        }
    }

    pub fn evict(&mut self) {
        self.sets.retain(|_, set| Rc::strong_count(set) > 1);
        if self.entries.len() > MOST_ENTRIES {
            for (_, entry) in self.entries.extract_if(|_, entry| entry.users == 0) {
                self.first_generation =
                    self.first_generation.max(entry.current.generation.wrapping_add(1));
            }
        }
    }
}
