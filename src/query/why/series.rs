//! A [`Series`] of seconds by time bucket, and the search for an episode in one.

use std::collections::BTreeMap;
use std::ops::Range;

/// What some measurements add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sum {
    pub seconds: f64,
    /// The sum of the squares of the estimates in it, which bounds its variance.
    pub variance: f64,
}

impl Sum {
    /// Returns whether it is above `other` by more than sampling explains.
    pub fn is_clearly_above(self, other: Self) -> bool {
        const DEVIATIONS: f64 = 2.0;
        self.seconds - other.seconds > DEVIATIONS * (self.variance + other.variance).sqrt()
    }

    /// Returns it as it would be for a time that is `factor` times as long.
    pub fn scaled(self, factor: f64) -> Self {
        Self { seconds: self.seconds * factor, variance: self.variance * factor * factor }
    }
}

/// Seconds of something, by the index of their time bucket.
#[derive(Clone, Debug, Default)]
pub struct Series(BTreeMap<usize, Sum>);

impl Series {
    /// Adds an estimate that stands for `seconds`.
    pub fn add_estimate(&mut self, bucket: usize, seconds: f64) {
        self.add_estimates(bucket, seconds, 1);
    }

    /// Adds `count` equal estimates that together stand for `seconds`.
    pub fn add_estimates(&mut self, bucket: usize, seconds: f64, count: u64) {
        // Time goes on, so it is mostly the last one.
        let sum = match self.0.last_entry() {
            Some(last) if *last.key() == bucket => last.into_mut(),
            _ => self.0.entry(bucket).or_default(),
        };
        sum.seconds += seconds;
        sum.variance += seconds * seconds / count as f64;
    }

    /// Adds all that `other` has.
    pub fn add_series(&mut self, other: &Self) {
        for (&bucket, part) in &other.0 {
            let sum = self.0.entry(bucket).or_default();
            sum.seconds += part.seconds;
            sum.variance += part.variance;
        }
    }

    /// Returns the seconds in one bucket.
    pub fn at(&self, bucket: usize) -> f64 {
        self.0.get(&bucket).map_or(0.0, |sum| sum.seconds)
    }

    /// Returns the sum over some buckets.
    pub fn sum(&self, buckets: &Range<usize>) -> Sum {
        let mut total = Sum::default();
        for (_, sum) in self.0.range(buckets.clone()) {
            total.seconds += sum.seconds;
            total.variance += sum.variance;
        }
        total
    }
}

/// Returns the consecutive buckets among `buckets` whose `excess` has the largest sum, if any has
/// one above zero.
pub fn worst_episode(buckets: Range<usize>, excess: impl Fn(usize) -> f64) -> Option<Range<usize>> {
    let mut worst = None;
    let mut worst_sum = 0.0;
    let mut start = buckets.start;
    let mut sum = 0.0;
    for bucket in buckets {
        if sum <= 0.0 {
            start = bucket;
            sum = 0.0;
        }
        sum += excess(bucket);
        if sum > worst_sum {
            worst = Some(start..bucket + 1);
            worst_sum = sum;
        }
    }
    worst
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_episode_bridges_a_short_lull_and_not_a_long_one() {
        let excess = [-1.0, 2.0, -1.0, 3.0, -5.0, 1.0, 0.0];
        assert_eq!(worst_episode(0..7, |bucket| excess[bucket]), Some(1..4));
        assert_eq!(worst_episode(4..7, |bucket| excess[bucket]), Some(5..6));
        assert_eq!(worst_episode(4..5, |bucket| excess[bucket]), None);
    }
}
