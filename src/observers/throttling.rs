//! Telling a throttled thread from one that waits for a CPU.
//!
//! Both are runnable to the scheduler's tracepoints. Since Linux 6.18 the kernel's stack tells them
//! apart. Before that, an idle CPU does, and on a busy one only the cgroup's counters can. So the
//! observer of counters keeps a [`ThrottleTable`] for the observer of waits.

use crate::model::{CgroupKey, WaitState};
use crate::util::lock;
use foldhash::HashMap;
use std::sync::Mutex;

/// What the counters last said about a cgroup's CPU limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Throttling {
    Unlimited,
    /// It or an ancestor has a limit, which caused this share of its waiting for a CPU.
    Limited {
        share: f64,
    },
}

/// What a trace or /proc shows about a runnable thread.
#[derive(Clone, Copy, Debug)]
pub struct RunnableSigns {
    /// Whether its kernel stack is that of a throttled thread. `None` where stacks do not tell.
    pub has_throttled_stack: Option<bool>,
    pub is_cpu_idle: bool,
}

impl RunnableSigns {
    /// Returns its state. `chance` is a random number from 0 to 1.
    fn state(self, throttling: Option<Throttling>, chance: f64) -> WaitState {
        let is_throttled = match (throttling, self.has_throttled_stack) {
            (Some(Throttling::Unlimited), _) => false,
            (_, Some(true)) => true,
            (None, _) => false,
            (Some(Throttling::Limited { share }), _) if self.is_cpu_idle => share > 0.0,
            (Some(Throttling::Limited { .. }), Some(false)) => false,
            (Some(Throttling::Limited { share }), None) => chance < share,
        };
        if is_throttled { WaitState::THROTTLED } else { WaitState::RUNNABLE }
    }
}

struct Entry {
    throttling: Throttling,
    /// Whether a newer reading could change the state of the cgroup's waits.
    is_wanted: bool,
}

/// The [`Throttling`] of each cgroup whose counters are read.
#[derive(Default)]
pub struct ThrottleTable(Mutex<HashMap<CgroupKey, Entry>>);

impl ThrottleTable {
    /// Sets a cgroup's entry, or removes it.
    pub fn set(&self, key: CgroupKey, throttling: Option<Throttling>) {
        match throttling {
            Some(throttling) => lock(&self.0).insert(key, Entry { throttling, is_wanted: false }),
            None => lock(&self.0).remove(&key),
        };
    }

    /// Returns the cgroups that should be read again soon.
    pub fn wanted(&self) -> Vec<CgroupKey> {
        lock(&self.0).iter().filter(|(_, entry)| entry.is_wanted).map(|(&key, _)| key).collect()
    }

    /// Returns the state of a runnable thread in a cgroup. `chance` is a random number from 0 to 1.
    pub fn state_of(&self, key: CgroupKey, signs: RunnableSigns, chance: f64) -> WaitState {
        let mut entries = lock(&self.0);
        let Some(entry) = entries.get_mut(&key) else { return signs.state(None, chance) };
        entry.is_wanted |= match entry.throttling {
            Throttling::Unlimited => signs.has_throttled_stack.unwrap_or(signs.is_cpu_idle),
            Throttling::Limited { .. } => signs.has_throttled_stack.is_none() || signs.is_cpu_idle,
        };
        signs.state(Some(entry.throttling), chance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cgroup_with_a_limit_is_throttled_and_counters_decide_where_stacks_cannot() {
        let is_throttled = |has_throttled_stack, is_cpu_idle, throttling, chance| {
            let signs = RunnableSigns { has_throttled_stack, is_cpu_idle };
            signs.state(throttling, chance) == WaitState::THROTTLED
        };
        let limited = |share| Some(Throttling::Limited { share });
        assert!(!is_throttled(Some(true), true, Some(Throttling::Unlimited), 0.0));
        assert!(is_throttled(Some(true), false, limited(0.0), 0.9));
        assert!(!is_throttled(Some(false), false, limited(0.8), 0.0));
        assert!(is_throttled(None, true, limited(0.1), 0.9));
        assert!(!is_throttled(None, true, limited(0.0), 0.0));
        assert!(is_throttled(None, false, limited(0.8), 0.7));
        assert!(!is_throttled(None, false, limited(0.8), 0.9));
        assert!(!is_throttled(None, true, None, 0.0));
    }
}
