//! Cheap random numbers, which decide when to look and what to keep.

use std::hash::BuildHasher;

/// A sequence of random numbers. They are the hashes of a counter.
pub struct Random {
    hasher: foldhash::quality::FixedState,
    count: u64,
}

impl Random {
    /// Creates a sequence that no workload can know.
    pub fn new() -> Self {
        Self::with_seed(super::random())
    }

    /// Creates a sequence that is the same for the same seed.
    pub fn with_seed(seed: u64) -> Self {
        Self { hasher: foldhash::quality::FixedState::with_seed(seed), count: 0 }
    }

    /// Returns a number from 0 up to just below 1.
    pub fn fraction(&mut self) -> f64 {
        self.count += 1;
        let bits = self.hasher.hash_one(self.count) >> (u64::BITS - f64::MANTISSA_DIGITS);
        bits as f64 / (1_u64 << f64::MANTISSA_DIGITS) as f64
    }
}
