//! Which of a store's files are thinned next. This is logic only.
//!
//! Nothing is thinned until the store is nearly full. From then on it keeps the last hour whole,
//! the last day in minutes, and the rest in quarters of an hour. Where a tier needs more than its
//! share of the budget for that, it is shorter.

use super::Retention;
use super::layout::StoredFile;
use std::ops::Range;
use std::time::{Duration, SystemTime};

/// One resolution that a store keeps, and what becomes of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tier {
    /// Zero for whole samples.
    pub step: Duration,
    pub next_step: Duration,
    /// How long data stays in it.
    pub age: Duration,
    /// The most of the budget that it takes, in eighths.
    pub max_eighths: u64,
}

/// The tier of whole samples.
pub const WHOLE: Tier = Tier {
    step: Duration::ZERO,
    next_step: Duration::from_mins(1),
    age: Duration::from_hours(1),
    max_eighths: 4,
};

/// The tier of minutes. What it becomes is only removed.
pub const MINUTES: Tier = Tier {
    step: WHOLE.next_step,
    next_step: Duration::from_mins(15),
    age: Duration::from_hours(24),
    max_eighths: 2,
};

/// Thinning begins at this many eighths of the budget. The rest is room for its work.
pub const FULL_EIGHTHS: u64 = 7;
/// The files of one job span about this long, so that they share their names and stacks.
const JOB_TIME: Duration = Duration::from_hours(4);
/// A job's data expires at once, so it spans at most one part in this many of `--max-age`.
const MIN_JOBS_IN_MAX_AGE: u32 = 16;

/// Consecutive files of one tier that become one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    /// Their positions among the store's files.
    pub files: Range<usize>,
    pub next_step: Duration,
}

/// The state of a store.
pub struct Schedule<'a> {
    /// The closed files, oldest first.
    pub files: &'a [StoredFile],
    pub store_bytes: u64,
    pub retention: Retention,
    pub now: SystemTime,
}

impl Schedule<'_> {
    /// Returns the files to thin now, if any.
    pub fn next_batch(&self) -> Option<Batch> {
        if !self.retention.thins() || self.store_bytes <= self.eighths(FULL_EIGHTHS) {
            return None;
        }
        let all_old = |batch: &Batch| self.is_old(batch.files.end - 1, MINUTES);
        let old_minutes = || self.oldest_batch(MINUTES, |_| true).filter(all_old);
        let old_whole = || self.oldest_batch(WHOLE, |index| self.is_old(index, WHOLE));
        let too_large = |tier: Tier| {
            let files = self.files.iter().filter(|file| file.step == tier.step);
            let is_too_large =
                files.map(|file| file.size).sum::<u64>() > self.eighths(tier.max_eighths);
            self.oldest_batch(tier, |_| is_too_large)
        };
        // Until minutes need the room, a quiet host keeps them for longer than a day.
        (too_large(MINUTES).filter(all_old))
            .or_else(old_whole)
            .or_else(old_minutes)
            .or_else(|| too_large(WHOLE))
            .or_else(|| too_large(MINUTES))
    }

    fn eighths(&self, count: u64) -> u64 {
        self.retention.max_bytes() / 8 * count
    }

    fn is_old(&self, index: usize, tier: Tier) -> bool {
        self.now.duration_since(self.files[index].modified).unwrap_or_default() > tier.age
    }

    /// Returns as many of a tier's oldest files as one job takes, of those that `is_due`.
    fn oldest_batch(&self, tier: Tier, is_due: impl Fn(usize) -> bool) -> Option<Batch> {
        let can_go = |index: &usize| {
            let file = &self.files[*index];
            file.step == tier.step
                && file.failed_thinnings < StoredFile::MAX_FAILED_THINNINGS
                && is_due(*index)
        };
        let start = (0..self.files.len()).find(can_go)?;
        let first = &self.files[start];
        let max_time = JOB_TIME.min(self.retention.max_age() / MIN_JOBS_IN_MAX_AGE);
        let mut bytes = first.size;
        let fits = |index: &usize| {
            let file = &self.files[*index];
            bytes += file.size;
            // After a failure each file is tried alone, which finds the one that has caused it.
            first.failed_thinnings + file.failed_thinnings == 0
                && bytes <= self.retention.rotation().max_bytes
                && file.modified.duration_since(first.modified).unwrap_or_default() < max_time
        };
        let count = 1 + (start + 1..self.files.len()).take_while(can_go).take_while(fits).count();
        Some(Batch { files: start..start + count, next_step: tier.next_step })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the next batch of a store of 800 MiB. Each file is a step in minutes, an age in
    /// minutes and a size in MiB.
    fn next_batch(files: &[(u64, u64, u64)], other_mib: u64) -> Option<(Range<usize>, u64)> {
        let now = SystemTime::UNIX_EPOCH + Duration::from_hours(1000);
        let to_file = |&(step, age, size): &(u64, u64, u64)| StoredFile {
            step: Duration::from_mins(step),
            size: size << 20,
            ..StoredFile::new("".into(), 1, now - Duration::from_mins(age))
        };
        let files: Vec<StoredFile> = files.iter().map(to_file).collect();
        let store_bytes = files.iter().map(|file| file.size).sum::<u64>() + (other_mib << 20);
        let retention = Retention::new(WHOLE.age, 800 << 20, Duration::from_hours(720)).unwrap();
        let batch = Schedule { files: &files, store_bytes, retention, now }.next_batch()?;
        Some((batch.files, batch.next_step.as_secs() / 60))
    }

    #[test]
    fn only_a_nearly_full_store_is_thinned_and_its_last_hour_and_day_stay() {
        let files = [(0, 70, 20), (0, 65, 20), (0, 59, 20)];
        assert_eq!(next_batch(&files, 640), None);
        assert_eq!(next_batch(&files, 641), Some((0..2, 1)));
        assert_eq!(next_batch(&[(1, 1500, 9), (1, 1400, 9), (0, 59, 20)], 700), None);
        let files = [(15, 2000, 9), (1, 1700, 9), (1, 1500, 9), (1, 1400, 9)];
        assert_eq!(next_batch(&files, 700), Some((1..3, 15)));
    }

    #[test]
    fn a_tier_beyond_its_share_is_thinned_early() {
        assert_eq!(next_batch(&[(0, 9, 64); 7], 300), Some((0..1, 1)));
        assert_eq!(next_batch(&[(0, 9, 64); 6], 400), None);
        assert_eq!(next_batch(&[(1, 90, 30); 7], 500), Some((0..2, 15)));
    }
}
