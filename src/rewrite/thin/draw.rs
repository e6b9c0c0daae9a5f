//! Drawing a few stacks that stand for many, so that every estimate is unbiased.
//!
//! The stacks of one *stratum*, such as a container's, are laid end to end in the order of their
//! frames. That line is cut into equal parts, and each part goes to the stack at one random point in
//! it. So the stratum's sums stay exact, and a function's callees are off by at most one part. A
//! *group* of stacks, such as those that end in one function, gets a line of its own if it is as
//! heavy as one part, which makes its sums exact too.

use crate::query::Weight;
use crate::util::Random;
use foldhash::HashMap;

/// A stack that can be drawn.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<T> {
    pub item: T,
    pub group: u64,
    pub weight: Weight,
}

/// Returns each stratum's share of `budget` draws. It follows the square root of its weight, so that
/// a small workload keeps more than one stack.
pub fn allocate(weights: &[f64], budget: f64) -> Vec<usize> {
    let sum: f64 = weights.iter().map(|weight| weight.sqrt()).sum();
    weights.iter().map(|weight| ((budget * weight.sqrt() / sum).round() as usize).max(1)).collect()
}

/// Passes about `count` of `candidates` to `keep`, with weights that add up to those of all.
pub fn draw<T: Copy>(
    candidates: &[Candidate<T>],
    count: usize,
    random: &mut Random,
    keep: &mut impl FnMut(T, Weight),
) {
    if candidates.len() <= count {
        return draw_from_line(candidates, count, random, keep);
    }
    let mut group_periods: HashMap<u64, u64> = HashMap::default();
    for candidate in candidates {
        let period = group_periods.entry(candidate.group).or_default();
        *period = period.saturating_add(candidate.weight.period);
    }
    let part = (total(candidates).period / count as u64).max(1);
    let line_of = |it: &Candidate<T>| (group_periods[&it.group] >= part).then_some(it.group);
    let mut sorted = candidates.to_vec();
    sorted.sort_by_cached_key(line_of);
    for line in sorted.chunk_by(|a, b| line_of(a) == line_of(b)) {
        let parts = (total(line).period as f64 / part as f64).round() as usize;
        draw_from_line(line, parts.max(1), random, keep);
    }
}

fn total<T>(candidates: &[Candidate<T>]) -> Weight {
    candidates.iter().map(|candidate| candidate.weight).sum()
}

/// Returns `value * numerator / denominator`.
fn share(value: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(value) * u128::from(numerator) / u128::from(denominator.max(1))) as u64
}

fn draw_from_line<T: Copy>(
    line: &[Candidate<T>],
    count: usize,
    random: &mut Random,
    keep: &mut impl FnMut(T, Weight),
) {
    if line.len() <= count {
        for candidate in line {
            keep(candidate.item, candidate.weight);
        }
        return;
    }
    let total = total(line);
    let fraction = random.fraction();
    let mut position = 0;
    let mut candidate_end = line[0].weight.period;
    let mut before = Weight::default();
    for part in 1..=count as u64 {
        // Parts have whole samples, so that a period that all samples have stays what it is.
        let samples = share(total.samples, part, count as u64);
        let end = Weight { samples, period: share(total.period, samples, total.samples) };
        let weight =
            Weight { samples: end.samples - before.samples, period: end.period - before.period };
        let point = before.period + (fraction * weight.period as f64) as u64;
        while candidate_end <= point && position + 1 < line.len() {
            position += 1;
            candidate_end = candidate_end.saturating_add(line[position].weight.period);
        }
        keep(line[position].item, weight);
        before = end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stack `n` has `1 + 60 / (n + 1)` samples of 7, and ends in the function `n % 10`.
    fn candidates() -> Vec<Candidate<usize>> {
        let candidate = |item: usize| {
            let samples = 1 + 60 / (item as u64 + 1);
            Candidate {
                item,
                group: item as u64 % 10,
                weight: Weight { samples, period: 7 * samples },
            }
        };
        (0..50).map(candidate).collect()
    }

    #[test]
    fn sums_are_exact_and_each_stack_is_right_on_average() {
        const TRIALS: u64 = 20_000;
        let candidates = candidates();
        let of_heaviest =
            |weights: &mut dyn Iterator<Item = Weight>| weights.step_by(10).sum::<Weight>();
        let mut random = Random::with_seed(16);
        let mut sums = [0; 50];
        for _ in 0..TRIALS {
            let mut kept = [Weight::default(); 50];
            draw(&candidates, 7, &mut random, &mut |item, weight| kept[item] += weight);
            assert_eq!(kept.into_iter().sum::<Weight>(), total(&candidates));
            assert_eq!(
                of_heaviest(&mut kept.into_iter()),
                of_heaviest(&mut candidates.iter().map(|it| it.weight))
            );
            assert!(kept.iter().filter(|weight| weight.samples > 0).count() <= 8);
            for (sum, weight) in sums.iter_mut().zip(kept) {
                assert_eq!(weight.period, 7 * weight.samples);
                *sum += weight.samples;
            }
        }
        for (sum, candidate) in sums.into_iter().zip(candidates) {
            let ratio = sum as f64 / (TRIALS * candidate.weight.samples) as f64;
            assert!((0.88..1.12).contains(&ratio), "{candidate:?}: {ratio}");
        }
    }

    #[test]
    fn a_workload_with_a_hundredth_of_the_weight_gets_a_tenth_of_the_draws() {
        assert_eq!(allocate(&[10_000.0, 100.0, 0.0], 110.0), [100, 10, 1]);
    }
}
