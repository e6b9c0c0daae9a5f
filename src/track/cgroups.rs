//! The cgroups that are known, by the key that samples carry.
//!
//! The kernel never reuses a cgroup's id, so changes to this table need no ordering against
//! samples.

use crate::model::{CgroupKey, ContainerMetadata, MonotonicNs, Pid};
use foldhash::HashMap;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// How long a cgroup is kept after its removal. Exiting tasks still carry its id.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// Reached only where removals cannot be seen. An evicted cgroup is looked up again when it is
/// next sampled.
const MAX_CGROUPS: usize = 100_000;
/// Above this many cgroups from /proc, those that have not been used lately are evicted.
const MAX_PROC_CGROUPS: usize = MAX_CGROUPS / 20;

/// What is known about one cgroup.
#[derive(Debug, Default)]
pub struct Cgroup {
    /// The path from the root of the hierarchy.
    pub path: Option<Box<[u8]>>,
    pub parent: Option<CgroupKey>,
    /// `None` if it is older than the recording.
    pub created: Option<MonotonicNs>,
    pub removed: Option<MonotonicNs>,
    /// The container whose root it is.
    pub container: Option<Box<ContainerMetadata>>,
    /// A process that was seen in it.
    pub member_pid: Option<Pid>,
    /// For a cgroup from /proc, when a sample was last attributed to it.
    last_used: MonotonicNs,
}

struct Removal {
    time: MonotonicNs,
    key: CgroupKey,
}

/// The table of all known cgroups.
#[derive(Default)]
pub struct Cgroups {
    by_key: HashMap<CgroupKey, Cgroup>,
    /// The newest cgroup with a kernel's id at each path.
    by_path: BTreeMap<Box<[u8]>, CgroupKey>,
    /// The cgroups that are known only by their path in /proc.
    by_proc_path: HashMap<Box<[u8]>, CgroupKey>,
    /// Oldest first.
    removals: VecDeque<Removal>,
    last_proc_serial: u64,
}

fn parent_path(path: &[u8]) -> Option<&[u8]> {
    if path.len() <= 1 {
        return None;
    }
    let slash = path.iter().rposition(|&byte| byte == b'/')?;
    Some(&path[..slash.max(1)])
}

impl Cgroups {
    /// Returns the cgroup with this key.
    pub fn get(&self, key: CgroupKey) -> Option<&Cgroup> {
        self.by_key.get(&key)
    }

    /// Returns all cgroups with their keys, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (CgroupKey, &Cgroup)> {
        self.by_key.iter().map(|(&key, cgroup)| (key, cgroup))
    }

    /// Adds a cgroup, or fills in what it lacks. Returns whether it or its path is new.
    pub fn upsert(
        &mut self,
        key: CgroupKey,
        path: Option<&[u8]>,
        created: Option<MonotonicNs>,
    ) -> bool {
        let is_new = !self.by_key.contains_key(&key);
        let cgroup = self.by_key.entry(key).or_default();
        cgroup.created = cgroup.created.or(created);
        let Some(path) = path.filter(|_| cgroup.path.is_none()) else { return is_new };
        cgroup.path = Some(path.into());
        // A parent is older than its child, and ids grow. A newer cgroup at that path is another.
        let at_parent_path = parent_path(path).and_then(|parent| self.by_path.get(parent));
        cgroup.parent = at_parent_path.copied().filter(|&parent| parent < key);
        let newest = self.by_path.entry(path.into()).or_default();
        *newest = key.max(*newest);
        true
    }

    /// Makes a cgroup the parent of the newer ones right below its path, and returns those.
    ///
    /// Records from two CPUs can arrive in either order, so a child can be known first. It then has
    /// no parent, or an older cgroup that had the same path.
    pub fn adopt_children(&mut self, key: CgroupKey) -> Vec<CgroupKey> {
        let Some(path) = self.get(key).and_then(|cgroup| cgroup.path.clone()) else {
            return Vec::new();
        };
        let prefix: Box<[u8]> = [path.strip_suffix(b"/").unwrap_or(&path), b"/"].concat().into();
        let descendants = self
            .by_path
            .range(prefix.clone()..)
            .take_while(|(other, _)| other.starts_with(&prefix));
        let mut adopted = Vec::new();
        for (child_path, &child_key) in descendants {
            if child_key > key
                && parent_path(child_path) == Some(&path)
                && let Some(child) = self.by_key.get_mut(&child_key)
                && child.parent < Some(key)
            {
                child.parent = Some(key);
                adopted.push(child_key);
            }
        }
        adopted
    }

    /// Returns the key for a path from `/proc/PID/cgroup`, to which a sample is attributed at
    /// `time`.
    pub fn key_for_proc_path(&mut self, path: &[u8], time: MonotonicNs) -> CgroupKey {
        let key = self.by_proc_path.get(path).copied().unwrap_or_else(|| {
            self.last_proc_serial += 1;
            let key = CgroupKey::from_proc(self.last_proc_serial);
            self.by_proc_path.insert(path.into(), key);
            key
        });
        let new_cgroup = || Cgroup { path: Some(path.into()), ..Cgroup::default() };
        self.by_key.entry(key).or_insert_with(new_cgroup).last_used = time;
        key
    }

    /// Sets the container whose root a cgroup is, if the cgroup is known.
    pub fn set_container(&mut self, key: CgroupKey, container: Box<ContainerMetadata>) {
        if let Some(cgroup) = self.by_key.get_mut(&key) {
            cgroup.container = Some(container);
        }
    }

    /// Sets a process that was seen in a cgroup, if the cgroup is known.
    pub fn set_member(&mut self, key: CgroupKey, pid: Pid) {
        if let Some(cgroup) = self.by_key.get_mut(&key) {
            cgroup.member_pid = Some(pid);
        }
    }

    /// Marks a cgroup as removed at `time`. It stays in the table for a grace period.
    pub fn mark_removed(&mut self, key: CgroupKey, time: MonotonicNs) {
        if let Some(cgroup) = self.by_key.get_mut(&key).filter(|cgroup| cgroup.removed.is_none()) {
            cgroup.removed = Some(time);
            self.removals.push_back(Removal { time, key });
        }
    }

    /// Forgets the cgroups whose grace period is over at `time`, and more if the table is full.
    pub fn evict(&mut self, time: MonotonicNs) {
        while let Some(removal) =
            self.removals.pop_front_if(|removal| removal.time + GRACE_PERIOD < time)
        {
            self.forget(removal.key);
        }
        let is_full = self.by_key.len() > MAX_CGROUPS;
        if !is_full && self.by_proc_path.len() <= MAX_PROC_CGROUPS {
            return;
        }
        let is_evictable = |key: CgroupKey, cgroup: &Cgroup| match key.kernel_id() {
            Some(_) => is_full && key != CgroupKey::ROOT,
            None => cgroup.last_used + GRACE_PERIOD < time,
        };
        let mut keys: Vec<CgroupKey> = self
            .iter()
            .filter(|&(key, cgroup)| is_evictable(key, cgroup))
            .map(|(key, _)| key)
            .collect();
        keys.sort_unstable();
        for key in keys.into_iter().take(MAX_CGROUPS / 2) {
            self.forget(key);
        }
    }

    fn forget(&mut self, key: CgroupKey) {
        let Some(path) = self.by_key.remove(&key).and_then(|cgroup| cgroup.path) else { return };
        if self.by_path.get(&path) == Some(&key) {
            self.by_path.remove(&path);
        }
        if self.by_proc_path.get(&path) == Some(&key) {
            self.by_proc_path.remove(&path);
        }
    }
}
