//! From two [`Reading`]s of a cgroup's files to the counters of the interval between them.

use crate::model::{Counter, CounterKind, Counters, MonotonicNs};
use crate::observers::throttling::Throttling;

/// The kernel's values for a cgroup at one time.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub time: MonotonicNs,
    pub own: Counters,
    /// Those of its parent, its grandparent and so on, without the root. Their limits apply to it.
    pub ancestors: Vec<Counters>,
    /// Whether a counter that it lacks was zero, because the cgroup had only just been created.
    pub is_at_creation: bool,
}

/// Returns how much a counter has grown. One that has fallen was reset meanwhile.
fn increase(before: Option<u64>, after: Option<u64>, starts_at_zero: bool) -> Option<u64> {
    let before = before.or(starts_at_zero.then_some(0))?;
    after.map(|after| after.checked_sub(before).unwrap_or(after))
}

impl Reading {
    /// Returns the values of the cgroup itself for level 0, and else those of an ancestor.
    fn at_level(&self, level: usize) -> Option<&Counters> {
        if level == 0 { Some(&self.own) } else { self.ancestors.get(level - 1) }
    }

    fn increase_since(&self, earlier: &Self, level: usize, counter: Counter) -> Option<u64> {
        let value = |reading: &Self| reading.at_level(level)?.get(counter);
        increase(value(earlier), value(self), earlier.is_at_creation)
    }

    /// Returns each level that has a value for a limit, with that value.
    fn limits(&self, counter: Counter) -> impl Iterator<Item = (usize, u64)> {
        let levels = 0..=self.ancestors.len();
        levels.filter_map(move |level| Some((level, self.at_level(level)?.get(counter)?)))
    }

    /// Takes the values that it lacks from `earlier`, because their files have gone meanwhile.
    pub fn complete_from(&mut self, earlier: &Self) {
        for counter in Counter::ALL {
            self.own.fill(counter, earlier.own.get(counter));
        }
    }

    /// Returns the counters for the time since `earlier`.
    pub fn since(&self, earlier: &Self) -> Counters {
        let mut counters = self.own;
        for counter in Counter::ALL.into_iter().filter(|it| it.kind() == CounterKind::Sum) {
            counters.set(counter, self.increase_since(earlier, 0, counter));
        }

        // The kernel's peak is that of the cgroup's whole life. It is this interval's if it rose.
        let peak_rise = self.increase_since(earlier, 0, Counter::MemoryPeak);
        let peak = self.own.get(Counter::MemoryPeak).filter(|_| peak_rise > Some(0));
        let at_ends = self.own.get(Counter::Memory).max(earlier.own.get(Counter::Memory));
        counters.set(Counter::MemoryPeak, peak.max(at_ends));

        for counter in [Counter::CpuLimit, Counter::MemoryLimit] {
            counters.set(counter, self.limits(counter).map(|(_, limit)| limit).min());
        }
        // Of several limits, the one that throttled most counts, and else the lowest and nearest.
        let strictest = self.limits(Counter::CpuLimit).min_by_key(|&(level, limit)| {
            let throttled = self.increase_since(earlier, level, Counter::ThrottledTime);
            (std::cmp::Reverse(throttled), limit)
        });
        if let Some((level, _)) = strictest {
            counters.set(Counter::LimitLevel, Some(level as u64));
            for counter in Counter::THROTTLING {
                counters.set(counter, self.increase_since(earlier, level, counter));
            }
        }
        counters
    }
}

/// Returns how a cgroup was throttled in an interval with these counters.
pub fn throttling_of(counters: &Counters) -> Throttling {
    if counters.get(Counter::CpuLimit).is_none() {
        return Throttling::Unlimited;
    }
    let ratio = |part: Counter, whole: Counter| {
        let whole = counters.get(whole).filter(|&whole| whole > 0)?;
        Some(counters.get(part)? as f64 / whole as f64)
    };
    // Pressure is the time that it waited for a CPU for any reason.
    let share = ratio(Counter::ThrottledTime, Counter::CpuPressure)
        .or_else(|| ratio(Counter::ThrottledPeriods, Counter::Periods));
    Throttling::Limited { share: share.unwrap_or(0.0).min(1.0) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Counter::*;

    fn reading(own: &[(Counter, u64)], ancestors: &[&[(Counter, u64)]]) -> Reading {
        let counters = |values: &[(Counter, u64)]| values.iter().copied().collect();
        let ancestors = ancestors.iter().map(|values| counters(values)).collect();
        Reading { own: counters(own), ancestors, ..Reading::default() }
    }

    #[test]
    fn a_counter_without_an_earlier_value_is_unknown_unless_the_cgroup_is_new() {
        let later = reading(&[(CpuTime, 70), (OomKills, 1), (Pids, 3)], &[]);
        let older = reading(&[(CpuTime, 50)], &[]);
        assert_eq!(later.since(&older), Counters::from_iter([(CpuTime, 20), (Pids, 3)]));
        let created = Reading { is_at_creation: true, ..Reading::default() };
        assert_eq!(later.since(&created), later.own);
    }

    #[test]
    fn an_earlier_peak_is_not_that_of_the_interval() {
        let at = |memory, peak| reading(&[(Memory, memory), (MemoryPeak, peak)], &[]);
        assert_eq!(at(10, 900).since(&at(20, 900)).get(MemoryPeak), Some(20));
        assert_eq!(at(10, 950).since(&at(20, 900)).get(MemoryPeak), Some(950));
    }

    #[test]
    fn the_limit_of_an_ancestor_counts_if_it_throttles_more() {
        let at = |own_throttled, pod_throttled| {
            let own = [(CpuLimit, 400), (ThrottledTime, own_throttled), (Periods, own_throttled)];
            let pod = [(CpuLimit, 500), (ThrottledTime, pod_throttled), (MemoryLimit, 9)];
            reading(&own, &[&[], &pod])
        };
        let counters = at(15, 5100).since(&at(10, 5000));
        let expected = [(CpuLimit, 400), (MemoryLimit, 9), (LimitLevel, 2), (ThrottledTime, 100)];
        assert_eq!(counters, Counters::from_iter(expected));
        assert_eq!(at(10, 5000).since(&at(10, 5000)).get(LimitLevel), Some(0));
    }
}
