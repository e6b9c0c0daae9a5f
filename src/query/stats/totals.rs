//! [`Totals`], the counters of some time, in the units of their names.

use crate::model::{Counter, CounterKind, Counters};

/// The counters of a cgroup or a workload over some time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals(Counters<f64>);

fn combine(one: Option<f64>, other: Option<f64>, both: fn(f64, f64) -> f64) -> Option<f64> {
    one.into_iter().chain(other).reduce(both)
}

impl Totals {
    /// Returns a counter's value in seconds, cores, bytes or occurrences, if it is known.
    pub fn get(&self, counter: Counter) -> Option<f64> {
        Some(counter.scale(self.0.get(counter)?))
    }

    /// Like [`Self::get`], rounded to the unit in which it is stored.
    pub fn rounded(&self, counter: Counter) -> Option<f64> {
        Some(counter.scale(self.0.get(counter)?.round()))
    }

    /// Returns the counters of one whole interval.
    pub fn of_interval(counters: &Counters) -> Self {
        let mut totals = Self::default();
        totals.add_interval(counters, 1.0, true);
        totals
    }

    /// Adds `share` of an interval that is later than those so far. Its OOM kills count in full if
    /// it `has_end`, and else not at all.
    pub fn add_interval(&mut self, counters: &Counters, share: f64, has_end: bool) {
        let part_of = |counter: Counter| {
            let value = counters.get(counter)? as f64;
            Some(match counter.kind() {
                _ if counter == Counter::OomKills => value * f64::from(has_end),
                CounterKind::Sum => value * share,
                CounterKind::Last | CounterKind::Peak => value,
            })
        };
        let known = Counter::ALL.into_iter().filter_map(|it| Some((it, part_of(it)?)));
        self.add_later(&Self(known.collect()));
    }

    /// Adds the totals of a later time.
    pub fn add_later(&mut self, later: &Self) {
        for counter in Counter::ALL {
            let (own, other) = (self.0.get(counter), later.0.get(counter));
            let value = match counter.kind() {
                CounterKind::Sum => combine(own, other, |a, b| a + b),
                CounterKind::Peak => combine(own, other, f64::max),
                CounterKind::Last => other.or(own),
            };
            self.0.set(counter, value);
        }
    }

    /// Adds the totals of another cgroup for the same time. A limit is known only if both have one.
    pub fn add_beside(&mut self, other: &Self) {
        for counter in Counter::ALL {
            let (own, other) = (self.0.get(counter), other.0.get(counter));
            let value = match counter {
                Counter::CpuLimit | Counter::MemoryLimit => own.zip(other).map(|(a, b)| a + b),
                Counter::LimitLevel => combine(own, other, f64::max),
                _ => combine(own, other, |a, b| a + b),
            };
            self.0.set(counter, value);
        }
    }

    /// Replaces its CPU limit and its throttling with those of `other`.
    pub fn take_throttling(&mut self, other: &Self) {
        for counter in Counter::THROTTLING.into_iter().chain([Counter::CpuLimit]) {
            self.0.set(counter, other.0.get(counter));
        }
    }

    /// Makes its CPU limit and its throttling zero, since another cgroup has the same ones.
    pub fn drop_throttling(&mut self) {
        for counter in Counter::THROTTLING.into_iter().chain([Counter::CpuLimit]) {
            self.0.set(counter, self.0.get(counter).map(|_| 0.0));
        }
    }

    /// Raises its count of OOM kills to `count`, if that is above zero.
    pub fn ensure_kills(&mut self, count: u64) {
        let count = (count > 0).then_some(count as f64);
        self.0.set(Counter::OomKills, combine(self.0.get(Counter::OomKills), count, f64::max));
    }
}
