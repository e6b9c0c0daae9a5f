//! Thinning out the traced waits, so that their number is bounded and their sums stay right.
//!
//! Each thread and state has an account. A wait adds its weight to that, and is stored only if the
//! account then passes a whole *quantum*. It is so drawn in proportion to its weight, and the sum
//! for a thread and state is off by less than a quantum.

use super::shares::{Demand, fair_level};
use crate::model::{CgroupKey, Tid, WaitState};
use crate::util::Random;
use foldhash::HashMap;
use std::time::Duration;

const MIN_QUANTUM: Duration = Duration::from_millis(5);
/// The share of its past rate that a cgroup keeps from one window to the next.
const RATE_MEMORY: f64 = 0.8;
/// With more accounts than this, all start anew, each at a random value.
const MAX_ACCOUNTS: usize = 50_000;

/// The accounts of all threads, and the quantum of each cgroup.
pub struct Draws {
    max_per_second: f64,
    /// How many threads of each cgroup have lately been in traced waits, on average.
    rates: HashMap<CgroupKey, f64>,
    /// How many waits a second each cgroup may store.
    level: f64,
    /// The part of a quantum that each has collected.
    accounts: HashMap<(Tid, WaitState), f64>,
    random: Random,
}

impl Draws {
    /// Creates it to store about `max_per_second` waits.
    pub fn new(max_per_second: f64, random: Random) -> Self {
        let (rates, accounts) = Default::default();
        Self { max_per_second, rates, level: f64::INFINITY, accounts, random }
    }

    /// Sets the quanta by the cgroups and weights of the waits in a window, which stands for
    /// `period`.
    pub fn begin_window(
        &mut self,
        waits: impl Iterator<Item = (CgroupKey, Duration)>,
        period: Duration,
    ) {
        self.rates.retain(|_, rate| {
            *rate *= RATE_MEMORY;
            *rate > 1e-4
        });
        for (cgroup, weight) in waits {
            let rate = weight.div_duration_f64(period);
            *self.rates.entry(cgroup).or_default() += (1.0 - RATE_MEMORY) * rate;
        }
        let demand = |rate: &f64| Demand { amount: rate / MIN_QUANTUM.as_secs_f64(), claim: 1.0 };
        self.level = fair_level(self.rates.values().map(demand).collect(), self.max_per_second);
        if self.accounts.len() > MAX_ACCOUNTS {
            self.accounts.clear();
        }
    }

    /// Returns the weight with which a wait is stored, if it is. That is whole milliseconds.
    pub fn draw(
        &mut self,
        cgroup: CgroupKey,
        tid: Tid,
        state: WaitState,
        weight: Duration,
    ) -> Option<Duration> {
        let rate = self.rates.get(&cgroup).copied().unwrap_or(0.0);
        let quantum = Duration::from_millis((1000.0 * rate / self.level) as u64).max(MIN_QUANTUM);
        let account = self.accounts.entry((tid, state)).or_insert_with(|| self.random.fraction());
        *account += weight.div_duration_f64(quantum);
        let quanta = *account as u32;
        *account = account.fract();
        (quanta > 0).then(|| quantum * quanta)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_cgroup_keeps_its_sum_beside_a_large_one_within_the_budget() {
        let period = Duration::from_millis(200);
        let mut waits = vec![(CgroupKey(2), Tid(1), Duration::from_millis(1)); 50];
        waits.extend((10..510).map(|tid| (CgroupKey(3), Tid(tid), Duration::from_millis(100))));
        let mut draws = Draws::new(20.0, Random::with_seed(1));
        let mut stored = Vec::new();
        for _ in 0..300 {
            draws.begin_window(waits.iter().map(|wait| (wait.0, wait.2)), period);
            for &(cgroup, tid, weight) in &waits {
                stored
                    .extend(draws.draw(cgroup, tid, WaitState::IO, weight).map(|it| (cgroup, it)));
            }
        }
        let seconds_of = |key: u64| -> f64 {
            let of_cgroup = stored.iter().filter(|(cgroup, _)| cgroup.0 == key);
            of_cgroup.map(|(_, weight)| weight.as_secs_f64()).sum()
        };
        assert!((seconds_of(2) - 15.0).abs() < 0.1, "{}", seconds_of(2));
        assert!((seconds_of(3) / 15_000.0 - 1.0).abs() < 0.05, "{}", seconds_of(3));
        assert!((1100..1300).contains(&stored.len()), "{}", stored.len());
    }
}
