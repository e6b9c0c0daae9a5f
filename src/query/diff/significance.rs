//! Whether two rates differ by more than sampling explains.
//!
//! The samples of a row are taken for Poisson counts, and compared by a likelihood-ratio test, which
//! also holds for few samples and for sides of unequal length. Its threshold rises with the number of
//! rows, so that about one table in a hundred has a row that is marked by chance.

/// With this in the threshold, about a fifth of this share of tables has a false row.
const FALSE_ALARM_BOUND: f64 = 0.05;
/// A row with fewer samples on both sides together can hardly be marked, and so does not count.
const MIN_TESTED_SAMPLES: u64 = 5;
/// A small table has the threshold of this many rows, since the test is rough for a few samples.
const MIN_TESTED_ROWS: usize = 8;
/// The same work takes a few percent more or less CPU time from one run to the next.
const MIN_RELATIVE_CHANGE: f64 = 0.05;

/// One row of one side.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    pub period: f64,
    pub time: f64,
    /// The period that one independent sample stands for.
    pub sample_period: f64,
}

/// The threshold for the rows of one table.
#[derive(Clone, Copy, Debug)]
pub struct NoiseLevel(f64);

impl NoiseLevel {
    /// Returns the threshold for rows with these counts of samples.
    pub fn for_rows(samples: impl Iterator<Item = u64>) -> Self {
        let tested =
            samples.filter(|&count| count >= MIN_TESTED_SAMPLES).count().max(MIN_TESTED_ROWS);
        Self(2.0 * (tested as f64 / FALSE_ALARM_BOUND).ln())
    }

    /// Returns whether the rates of two measurements differ by more than noise.
    pub fn is_exceeded(self, base: Measurement, new: Measurement) -> bool {
        let sides = [base, new];
        let [base_rate, new_rate] = sides.map(|side| side.period / side.time);
        if (new_rate - base_rate).abs() < MIN_RELATIVE_CHANGE * base_rate.max(new_rate) {
            return false;
        }
        let counts = sides.map(|side| side.period / side.sample_period);
        let exposures = sides.map(|side| side.time / side.sample_period);
        let common_rate = (counts[0] + counts[1]) / (exposures[0] + exposures[1]);
        let term = |side: usize| match counts[side] {
            0.0 => 0.0,
            count => 2.0 * count * (count / (common_rate * exposures[side])).ln(),
        };
        term(0) + term(1) > self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::synthetic::Rng;

    /// Samples `seconds` at 99 Hz of a CPU on which function `n` has the share `shares[n]`.
    fn sample(shares: &[f64], seconds: u64, rng: &mut Rng) -> Vec<Measurement> {
        let mut counts = vec![0.0; shares.len()];
        for _ in 0..99 * seconds {
            let mut point = rng.below(1 << 30) as f64 / (1 << 30) as f64;
            let mut is_hit = |share: &f64| {
                point -= share;
                point < 0.0
            };
            if let Some(index) = shares.iter().position(&mut is_hit) {
                counts[index] += 1.0;
            }
        }
        let time = 99.0 * seconds as f64;
        counts.into_iter().map(|period| Measurement { period, time, sample_period: 1.0 }).collect()
    }

    fn marked_rows(base: &[Measurement], new: &[Measurement]) -> Vec<usize> {
        let counts = base.iter().zip(new).map(|(base, new)| (base.period + new.period) as u64);
        let level = NoiseLevel::for_rows(counts);
        (0..base.len()).filter(|&row| level.is_exceeded(base[row], new[row])).collect()
    }

    #[test]
    fn equal_work_is_rarely_marked_and_a_twentieth_of_a_core_is() {
        let shares: Vec<f64> = (1..=200).map(|rank| 0.14 / f64::from(rank)).collect();
        let mut grown = shares.clone();
        grown[0] += 0.05;
        let mut rng = Rng(15);
        let mut false_alarms = 0;
        for trial in 0..100 {
            let base = sample(&shares, if trial % 2 == 0 { 60 } else { 3 }, &mut rng);
            false_alarms += marked_rows(&base, &sample(&shares, 60, &mut rng)).len();
            if trial % 2 == 0 {
                assert!(marked_rows(&base, &sample(&grown, 60, &mut rng)).contains(&0));
            }
        }
        assert!(false_alarms <= 3, "{false_alarms}");
    }
}
