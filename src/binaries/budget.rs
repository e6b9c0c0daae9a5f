//! Sharing the recorder's descriptors fairly among the processes whose files it pins.
//!
//! An owner may pin another file only while it has fewer than are still free. So one that maps
//! files without end gets half of the budget, the next such owner a quarter, and there is always
//! room for an owner that has few. The rule holds for each process, and for each cgroup, so that
//! forking gains nothing.

use crate::model::Pid;
use crate::util::lock;
use foldhash::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

/// Whose share a pin counts against: the first process that was seen to map the file.
#[derive(Clone, Debug)]
pub struct Owner {
    pub pid: Pid,
    /// The path of its container's cgroup, or else of its own.
    pub cgroup: Arc<[u8]>,
}

/// Why a file is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// It has been mapped, and may be sampled one day.
    Mapped,
    /// A sample has hit it, so its owner gets a larger share.
    Sampled,
}

#[derive(Debug, Default)]
struct Counts {
    total: usize,
    by_pid: HashMap<Pid, usize>,
    by_cgroup: HashMap<Arc<[u8]>, usize>,
}

/// A limited number of pins.
pub struct PinBudget {
    limit: usize,
    counts: Arc<Mutex<Counts>>,
}

/// One pin of a [`PinBudget`]. Dropping it gives it back.
#[derive(Debug)]
pub struct PinPermit {
    owner: Owner,
    counts: Arc<Mutex<Counts>>,
}

impl PinBudget {
    /// Creates a budget of `limit` pins.
    pub fn new(limit: usize) -> Self {
        Self { limit, counts: Arc::default() }
    }

    /// Returns a permit, unless `owner` has used up its share.
    pub fn acquire(&self, owner: Owner, urgency: Urgency) -> Option<PinPermit> {
        let mut counts = lock(&self.counts);
        let free = self.limit - counts.total;
        let cgroup_share = if urgency == Urgency::Sampled { 3 * free } else { free };
        // A process gets less than its cgroup, which leaves room for its neighbours in there.
        let process_share = cgroup_share.div_ceil(2);
        if counts.by_cgroup.get(&owner.cgroup).copied().unwrap_or(0) >= cgroup_share
            || counts.by_pid.get(&owner.pid).copied().unwrap_or(0) >= process_share
        {
            return None;
        }
        counts.total += 1;
        *counts.by_pid.entry(owner.pid).or_default() += 1;
        *counts.by_cgroup.entry(owner.cgroup.clone()).or_default() += 1;
        Some(PinPermit { owner, counts: self.counts.clone() })
    }
}

fn decrement<K: Hash + Eq>(counts: &mut HashMap<K, usize>, key: &K) {
    match counts.get_mut(key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => _ = counts.remove(key),
    }
}

impl Drop for PinPermit {
    fn drop(&mut self) {
        let mut counts = lock(&self.counts);
        counts.total -= 1;
        decrement(&mut counts.by_pid, &self.owner.pid);
        decrement(&mut counts.by_cgroup, &self.owner.cgroup);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes all that the processes `pids` of one cgroup can get.
    fn take_all(
        budget: &PinBudget,
        pids: std::ops::Range<u32>,
        cgroup: &str,
        urgency: Urgency,
    ) -> Vec<PinPermit> {
        let of_process = |pid: u32| {
            let owner = Owner { pid: Pid(pid), cgroup: cgroup.as_bytes().into() };
            std::iter::from_fn(move || budget.acquire(owner.clone(), urgency))
        };
        pids.flat_map(of_process).collect()
    }

    #[test]
    fn neither_one_process_nor_a_thousand_forks_can_take_all() {
        let budget = PinBudget::new(900);
        let one_process = take_all(&budget, 1..2, "/greedy", Urgency::Mapped);
        let its_forks = take_all(&budget, 2..1000, "/greedy", Urgency::Mapped);
        assert_eq!([one_process.len(), its_forks.len()], [300, 150]);
        let when_sampled = take_all(&budget, 1..1000, "/greedy", Urgency::Sampled);
        assert_eq!(when_sampled.len(), 225);
        assert_eq!(take_all(&budget, 1000..1001, "/other", Urgency::Mapped).len(), 75);

        drop([one_process, its_forks, when_sampled]);
        assert_eq!(take_all(&budget, 1..2, "/greedy", Urgency::Mapped).len(), 300);
    }

    #[test]
    fn the_limit_holds_however_many_owners_come() {
        let budget = PinBudget::new(10);
        let permits: Vec<_> = (0..50)
            .flat_map(|pid| take_all(&budget, pid..pid + 1, &pid.to_string(), Urgency::Sampled))
            .collect();
        assert_eq!(permits.len(), 10);
    }
}
