//! The processes that descend from a target's, as FORK records tell.
//!
//! /proc cannot tell that once a parent has exited, because its children then get another.

use crate::model::Pid;
use foldhash::{HashMap, HashSet};

/// Beyond this many, as after lost EXIT records, /proc decides about further processes.
const MAX_PROCESSES: usize = 100_000;

/// The target's processes and their descendants, with the parents of all recent processes.
#[derive(Default)]
pub struct Descendants {
    members: HashSet<Pid>,
    /// The parents of the processes that have started or exited since the last tick.
    recent_parents: HashMap<Pid, Pid>,
    recent_exits: Vec<Pid>,
}

impl Descendants {
    /// Creates it for a target that follows `pids`.
    pub fn new(pids: &[Pid]) -> Self {
        Self { members: pids.iter().copied().collect(), ..Self::default() }
    }

    /// Notes that a process has started.
    pub fn on_fork(&mut self, pid: Pid, parent: Pid) {
        self.recent_parents.insert(pid, parent);
    }

    /// Notes that a process has exited as a child of `parent`, which may have adopted it.
    pub fn on_exit(&mut self, pid: Pid, parent: Pid) {
        self.recent_parents.entry(pid).or_insert(parent);
        self.recent_exits.push(pid);
    }

    /// Returns up to `max_count` ancestors of a recent process, the nearest first.
    pub fn ancestors(&self, pid: Pid, max_count: usize) -> impl Iterator<Item = Pid> {
        let parent_of = |pid: &Pid| self.recent_parents.get(pid).copied();
        std::iter::successors(parent_of(&pid), parent_of).take(max_count)
    }

    /// Returns whether a process is known to be one of the target's or to descend from one.
    pub fn contains(&self, pid: Pid) -> bool {
        const MAX_GENERATIONS: usize = 64;
        let mut line = std::iter::once(pid).chain(self.ancestors(pid, MAX_GENERATIONS));
        !self.members.is_empty() && line.any(|pid| self.members.contains(&pid))
    }

    /// Forgets the recent processes, except for the living ones of the target.
    pub fn on_tick(&mut self) {
        let recent = self.recent_parents.keys().copied();
        let joined: Vec<Pid> = recent.filter(|&pid| self.contains(pid)).collect();
        let room = MAX_PROCESSES.saturating_sub(self.members.len());
        self.members.extend(joined.into_iter().take(room));
        for pid in self.recent_exits.drain(..) {
            self.members.remove(&pid);
        }
        self.recent_parents.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_orphan_stays_a_descendant_until_it_exits_in_whatever_order_records_come() {
        let mut descendants = Descendants::new(&[Pid(10)]);
        descendants.on_fork(Pid(12), Pid(11));
        descendants.on_fork(Pid(11), Pid(10));
        descendants.on_fork(Pid(20), Pid(1));
        descendants.on_exit(Pid(11), Pid(10));
        descendants.on_tick();
        assert_eq!([11, 12, 20].map(|pid| descendants.contains(Pid(pid))), [false, true, false]);
        descendants.on_exit(Pid(12), Pid(1));
        descendants.on_tick();
        assert!(!descendants.contains(Pid(12)));
    }
}
