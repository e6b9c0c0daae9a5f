//! [`Reach`]: how far back a store goes at each resolution, and how far it will once it is full.

use super::schedule::{FULL_EIGHTHS, MINUTES, WHOLE};
use crate::format::records::StoreLimits;
use crate::model::{TimeSpan, UnixNs};
use std::collections::BTreeMap;
use std::time::Duration;

/// How many times smaller a tier is taken to be than the one before, until the store has some of it.
const ASSUMED_REDUCTIONS: [f64; 2] = [10.0, 10.0];

/// What a store has at one resolution.
#[derive(Clone, Copy, Debug)]
pub struct TierSize {
    pub span: TimeSpan<UnixNs>,
    /// The sum of the lengths of its segments.
    pub recorded: Duration,
    pub bytes: u64,
}

/// The contents of a store, with the limits that its newest segment names.
#[derive(Clone, Debug, Default)]
pub struct Reach {
    /// By the length of a step, which is zero for whole samples.
    pub tiers: BTreeMap<Duration, TierSize>,
    pub limits: Option<StoreLimits>,
}

impl Reach {
    /// Counts a segment.
    pub fn add(&mut self, step: Duration, span: TimeSpan<UnixNs>, bytes: u64) {
        let empty = TierSize { span, recorded: Duration::ZERO, bytes: 0 };
        let tier = self.tiers.entry(step).or_insert(empty);
        tier.span = tier.span.union(span);
        tier.recorded = tier.recorded.saturating_add(span.duration());
        tier.bytes += bytes;
    }

    /// Returns the bytes a second of one tier.
    fn rate(&self, step: Duration) -> Option<f64> {
        let tier = self.tiers.get(&step).filter(|tier| !tier.recorded.is_zero())?;
        Some(tier.bytes as f64 / tier.recorded.as_secs_f64())
    }

    /// Returns how far back the store will go if the host goes on as it has.
    pub fn expected(&self) -> Option<Duration> {
        let limits = self.limits?;
        let whole_rate = self.rate(WHOLE.step)?;
        let budget = limits.max_bytes as f64;
        let mut seconds = budget / whole_rate;
        if limits.thins {
            let minute_rate = self.rate(MINUTES.step).unwrap_or(whole_rate / ASSUMED_REDUCTIONS[0]);
            let last_rate =
                self.rate(MINUTES.next_step).unwrap_or(minute_rate / ASSUMED_REDUCTIONS[1]);
            let mut bytes_left = budget * (FULL_EIGHTHS as f64 + 0.5) / 8.0;
            seconds = 0.0;
            for (tier, rate) in [(WHOLE, whole_rate), (MINUTES, minute_rate)] {
                let bytes =
                    (rate * tier.age.as_secs_f64()).min(budget * tier.max_eighths as f64 / 8.0);
                seconds += bytes / rate;
                bytes_left -= bytes;
            }
            seconds += bytes_left / last_rate;
        }
        Duration::try_from_secs_f64(seconds.min(limits.max_age_seconds as f64)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_takes_a_store_further_and_its_age_limit_ends_that() {
        let hours = |max_bytes: u64, thins: bool| {
            let limits = Some(StoreLimits { max_bytes, max_age_seconds: 1000 * 3600, thins });
            let mut reach = Reach { limits, ..Reach::default() };
            let hour = TimeSpan::new(UnixNs(0), UnixNs(0) + WHOLE.age);
            reach.add(WHOLE.step, hour, 2000);
            reach.add(MINUTES.step, hour, 50);
            reach.add(MINUTES.next_step, hour, 10);
            reach.expected().unwrap().as_secs_f64().round() / 3600.0
        };
        assert_eq!(hours(8000, false), 4.0);
        assert_eq!(hours(8000, true), 1.0 + 24.0 + (7500.0 - 2000.0 - 1200.0) / 10.0);
        assert_eq!(hours(80_000, true), 1000.0);
    }
}
