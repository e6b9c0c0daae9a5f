//! When a store's files end, and when they are removed.

use crate::error::{Error, Result};
use crate::format::records::StoreLimits;
use crate::sink::Rotation;
use crate::util::units;
use std::time::Duration;

const MIN_STORE_BYTES: u64 = 128 << 10;
const MIN_ROTATION_INTERVAL: Duration = Duration::from_millis(10);
/// Only complete files expire, so this is also how finely the budget is used.
const FILES_IN_BUDGET: u64 = 8;
const MAX_FILE_BYTES: u64 = 64 << 20;
/// This gives 1 GiB about 2,000 draws a step. A month has 4,224 steps, and a draw takes 50 bytes.
const BUDGET_BYTES_PER_DRAW: u64 = 512 << 10;
const MIN_DRAWS_PER_STEP: u64 = 200;
const MAX_DRAWS_PER_STEP: u64 = 10_000;

/// The limits of a store: `--rotate`, `--max-size` and `--max-age`.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    rotate: Duration,
    max_bytes: u64,
    max_age: Duration,
    thins: bool,
}

impl Retention {
    /// Checks the three flags' values.
    pub fn new(rotate: Duration, max_bytes: u64, max_age: Duration) -> Result<Self> {
        if max_bytes < MIN_STORE_BYTES {
            return Err(Error::usage(format!(
                "a store of {} is too small",
                units::size(max_bytes)
            ))
            .with_remedy("Give --max-size at least 128K."));
        }
        if rotate < MIN_ROTATION_INTERVAL || max_age.is_zero() {
            return Err(Error::usage(
                "--rotate must be at least 10ms, and --max-age more than zero",
            ));
        }
        // Data expires with its file, so a file must not stay open for longer than data is kept.
        let rotate = rotate.min(max_age).max(MIN_ROTATION_INTERVAL);
        Ok(Self { rotate, max_bytes, max_age, thins: true })
    }

    /// Returns the same limits for a store that thins old files if `thins`, and else only removes them.
    pub fn with_thinning(self, thins: bool) -> Self {
        Self { thins, ..self }
    }

    /// Returns whether a full store is thinned.
    pub fn thins(&self) -> bool {
        self.thins
    }

    /// Returns how long data is kept.
    pub fn max_age(&self) -> Duration {
        self.max_age
    }

    /// Returns about how many stacks a thinned step keeps, so that a month of steps fits the budget.
    pub fn draws_per_step(&self) -> usize {
        (self.max_bytes / BUDGET_BYTES_PER_DRAW).clamp(MIN_DRAWS_PER_STEP, MAX_DRAWS_PER_STEP)
            as usize
    }

    /// Returns them as a segment states them.
    pub fn limits(&self) -> StoreLimits {
        let Self { max_bytes, thins, .. } = *self;
        StoreLimits { max_bytes, max_age_seconds: self.max_age.as_secs(), thins }
    }

    /// Returns the most that the store may take of its disk, in bytes.
    pub fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    /// Returns when a file ends.
    pub fn rotation(&self) -> Rotation {
        let max_bytes = (self.max_bytes / FILES_IN_BUDGET).min(MAX_FILE_BYTES);
        Rotation { max_age: self.rotate, max_bytes }
    }

    /// Returns whether the oldest file must go, given its age and the size of the store with it.
    pub fn should_remove(&self, age: Duration, store_bytes: u64) -> bool {
        store_bytes > self.max_bytes || age > self.max_age
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_file_ends_at_an_eighth_of_the_budget_and_before_its_data_expires() {
        let small = Retention::new(5 * MINUTE, 8 << 20, MINUTE).unwrap();
        assert_eq!(small.rotation(), Rotation { max_age: MINUTE, max_bytes: 1 << 20 });
        let large = Retention::new(5 * MINUTE, 8 << 30, 60 * MINUTE).unwrap();
        assert_eq!(large.rotation(), Rotation { max_age: 5 * MINUTE, max_bytes: 64 << 20 });
    }

    #[test]
    fn limits_that_cannot_work_are_refused() {
        assert!(Retention::new(MINUTE, (128 << 10) - 1, MINUTE).is_err());
        assert!(Retention::new(Duration::from_millis(9), 1 << 30, MINUTE).is_err());
        assert!(Retention::new(MINUTE, 1 << 30, Duration::ZERO).is_err());
    }
}
