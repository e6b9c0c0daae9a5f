//! [`TimeBuckets`], the time axis of `report --timeline` and of `top`.

use crate::model::{TimeSpan, UnixNs, nanos};
use std::time::Duration;

/// The lengths below a day that a bucket may have, in milliseconds.
const ROUND_STEPS_MS: [u64; 22] = [
    10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 15_000, 30_000, 60_000, 120_000, 300_000,
    600_000, 900_000, 1_800_000, 3_600_000, 10_800_000, 21_600_000, 43_200_000,
];
const DAY_MS: u64 = 86_400_000;
/// How many lengths of a day or more are tried, each twice the one before.
const LONG_STEP_COUNT: u32 = 16;

/// Consecutive spans of time, all of the same length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeBuckets {
    start: UnixNs,
    step_ns: u64,
    count: usize,
}

impl TimeBuckets {
    /// Creates `count` buckets of the length `step`. Neither may be zero.
    pub fn new(start: UnixNs, step: Duration, count: usize) -> Self {
        Self { start, step_ns: nanos(step), count }
    }

    /// Returns the shortest buckets of at least `min_step` of which at most `max_count` cover `span`.
    ///
    /// They start at round times, so that a user can type one after `--since`.
    pub fn covering(span: TimeSpan<UnixNs>, max_count: usize, min_step: Duration) -> Self {
        let long_steps_ms = (0..LONG_STEP_COUNT).map(|doublings| DAY_MS << doublings);
        for step_ms in ROUND_STEPS_MS.into_iter().chain(long_steps_ms) {
            let step_ns = step_ms * 1_000_000;
            let start = UnixNs(span.from.0.saturating_sub(span.from.0.rem_euclid(step_ns as i64)));
            let count = nanos(TimeSpan::new(start, span.to).duration()).div_ceil(step_ns).max(1);
            if count <= max_count as u64 && step_ns >= nanos(min_step) {
                return Self { start, step_ns, count: count as usize };
            }
        }
        Self::new(span.from, Duration::MAX, 1)
    }

    /// Returns how many buckets there are.
    pub fn count(self) -> usize {
        self.count
    }

    /// Returns the length of each bucket.
    pub fn step(self) -> Duration {
        Duration::from_nanos(self.step_ns)
    }

    /// Returns the time at which the bucket at `index` starts.
    pub fn start_of(self, index: usize) -> UnixNs {
        self.start + Duration::from_nanos(self.step_ns.saturating_mul(index as u64))
    }

    /// Returns the index of each bucket that `span` is in, with the part of `span` that is there.
    pub fn split(self, span: TimeSpan<UnixNs>) -> impl Iterator<Item = (usize, TimeSpan<UnixNs>)> {
        let first = self.index_of(span.from);
        let last = self.index_of((span.to - Duration::from_nanos(1)).max(span.from));
        (first..=last).map(move |index| {
            let from = if index == first { span.from } else { self.start_of(index) };
            let to = if index == last { span.to } else { self.start_of(index + 1) };
            (index, TimeSpan::new(from, to))
        })
    }

    /// Returns the index of the bucket that `time` is in, or else of the nearest one.
    #[inline]
    pub fn index_of(self, time: UnixNs) -> usize {
        let elapsed_ns = time.0.saturating_sub(self.start.0).max(0) as u64;
        ((elapsed_ns / self.step_ns) as usize).min(self.count - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_start_at_round_times_and_take_every_time() {
        let at = |seconds: i64| UnixNs(seconds * 1_000_000_000);
        let buckets = TimeBuckets::covering(TimeSpan::new(at(1003), at(1100)), 20, Duration::ZERO);
        assert_eq!(buckets, TimeBuckets::new(at(1000), Duration::from_secs(5), 20));
        assert_eq!(buckets.start_of(3), at(1015));
        let indices = [0, 1004, 1005, 1100].map(|seconds| buckets.index_of(at(seconds)));
        assert_eq!(indices, [0, 0, 1, 19]);
        assert_eq!(
            TimeBuckets::covering(TimeSpan::new(UnixNs::MIN, UnixNs::MAX), 2, Duration::ZERO)
                .count(),
            1
        );
    }
}
