//! [`CpuBudget`], which limits the average CPU time that is spent on something.

use crate::model::MonotonicNs;
use std::time::Duration;

/// An amount of CPU time that is spent, and grows back at a fixed rate.
#[derive(Clone, Copy, Debug)]
pub struct CpuBudget {
    most: Duration,
    /// For how many nanoseconds it must rest to get one back.
    rest_factor: u32,
    /// The time at which all that was spent will have grown back.
    full_at: MonotonicNs,
}

impl CpuBudget {
    /// Creates a full budget of `most`, which in the long run allows `percent` of one CPU.
    pub const fn new(most: Duration, percent: u32) -> Self {
        Self { most, rest_factor: 100 / percent, full_at: MonotonicNs::ZERO }
    }

    /// Takes `spent` from it at the time `now`, and returns whether any is left.
    pub fn spend(&mut self, spent: Duration, now: MonotonicNs) -> bool {
        self.full_at = self.full_at.max(now) + spent * self.rest_factor;
        self.full_at < now + self.most * self.rest_factor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_allowed_and_after_it_only_the_rate() {
        let at = |seconds: u64| MonotonicNs::ZERO + Duration::from_secs(seconds);
        let mut budget = CpuBudget::new(Duration::from_secs(5), 2);
        assert!(budget.spend(Duration::from_secs(4), at(1000)));
        assert!(!budget.spend(Duration::from_secs(2), at(1000)));
        assert!(!budget.spend(Duration::ZERO, at(1049)));
        assert!(budget.spend(Duration::ZERO, at(1051)));
    }
}
