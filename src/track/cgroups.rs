//! Cgroups by the id that samples carry. Ids are never reused, so they need no ordering against samples.

use crate::clock::SECOND;
use crate::format::entries::Container;
use foldhash::HashMap;
use std::collections::VecDeque;

pub const ROOT_CGROUP: u64 = 1;
/// Tasks that are exiting keep their cgroup's id for a while after its removal.
const GRACE: u64 = 5 * SECOND;
/// Reached only where removals cannot be seen. An evicted cgroup is looked up again when it is next sampled.
const MOST_CGROUPS: usize = 100_000;
/// Marks the keys of cgroups that are known by their path in /proc alone.
const FROM_PROC: u64 = 1 << 63;

#[derive(Debug, Default)]
pub struct Cgroup {
    pub path: Option<Box<[u8]>>,
    /// Zero if there is none, or it is unknown.
    pub parent: u64,
    pub created: Option<u64>,
    pub removed: Option<u64>,
    pub container: Option<Box<Container>>,
    /// A process that was seen in it.
    pub resident: Option<u32>,
    last_placed: u64,
}

#[derive(Default)]
pub struct Cgroups {
    by_key: HashMap<u64, Cgroup>,
    /// The newest cgroup at each path.
    by_path: HashMap<Box<[u8]>, u64>,
    from_proc: HashMap<Box<[u8]>, u64>,
    removed: VecDeque<(u64, u64)>,
    serial: u64,
}

fn parent_path(path: &[u8]) -> Option<&[u8]> {
    let slash = path.iter().rposition(|&byte| byte == b'/').filter(|_| path.len() > 1)?;
    Some(&path[..slash.max(1)])
}

impl Cgroups {
    pub fn kernel_id(key: u64) -> u64 {
        if key & FROM_PROC == 0 { key } else { 0 }
    }

    pub fn get(&self, key: u64) -> Option<&Cgroup> {
        self.by_key.get(&key)
    }

    pub fn get_mut(&mut self, key: u64) -> Option<&mut Cgroup> {
        self.by_key.get_mut(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Cgroup)> {
        self.by_key.iter().map(|(key, cgroup)| (*key, cgroup))
    }

    /// Gives whether this is news.
    pub fn learn(&mut self, id: u64, path: Option<&[u8]>, created: Option<u64>) -> bool {
        let parent = path
            .and_then(parent_path)
            .and_then(|parent| self.by_path.get(parent))
            .copied()
            .unwrap_or(0);
        let is_new = !self.by_key.contains_key(&id);
        let cgroup = self.by_key.entry(id).or_default();
        cgroup.created = cgroup.created.or(created);
        let Some(path) = path.filter(|_| cgroup.path.is_none()) else { return is_new };
        // A parent is older than its child, and ids grow. Anything else is another cgroup at that path.
        (cgroup.path, cgroup.parent) = (Some(path.into()), if parent < id { parent } else { 0 });
        let newest = self.by_path.entry(path.into()).or_default();
        *newest = id.max(*newest);
        true
    }

    /// The key for a path from `/proc/PID/cgroup`.
    pub fn place(&mut self, path: &[u8], time: u64) -> u64 {
        let key = self.from_proc.get(path).copied().unwrap_or_else(|| {
            self.serial += 1;
            self.from_proc.insert(path.into(), FROM_PROC | self.serial);
            FROM_PROC | self.serial
        });
        self.by_key
            .entry(key)
            .or_insert_with(|| Cgroup { path: Some(path.into()), ..Cgroup::default() })
            .last_placed = time;
        key
    }

    pub fn remove(&mut self, id: u64, time: u64) {
        if let Some(cgroup) = self.by_key.get_mut(&id).filter(|cgroup| cgroup.removed.is_none()) {
            cgroup.removed = Some(time);
            self.removed.push_back((time, id));
        }
    }

    pub fn evict(&mut self, time: u64) {
        while let Some((_, id)) = self.removed.pop_front_if(|(removed, _)| *removed + GRACE < time)
        {
            self.forget(id);
        }
        if self.by_key.len() > MOST_CGROUPS || self.from_proc.len() > MOST_CGROUPS / 20 {
            let is_stale = |key: u64, cgroup: &Cgroup| {
                if key & FROM_PROC == 0 {
                    self.by_key.len() > MOST_CGROUPS && key != ROOT_CGROUP
                } else {
                    cgroup.last_placed + GRACE < time
                }
            };
            let mut stale: Vec<u64> = self
                .iter()
                .filter(|(key, cgroup)| is_stale(*key, cgroup))
                .map(|(key, _)| key)
                .collect();
            stale.sort_unstable();
            stale.truncate(MOST_CGROUPS / 2);
            stale.into_iter().for_each(|key| self.forget(key));
        }
    }

    fn forget(&mut self, key: u64) {
        let paths = if key & FROM_PROC == 0 { &mut self.by_path } else { &mut self.from_proc };
        if let Some(path) = self
            .by_key
            .remove(&key)
            .and_then(|cgroup| cgroup.path)
            .filter(|path| paths.get(path) == Some(&key))
        {
            paths.remove(&path);
        }
    }
}
