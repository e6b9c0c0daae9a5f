//! Sharing a budget fairly, so that one cgroup's many threads do not take all of it.

/// What one group would use, and its claim relative to the others'.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub amount: f64,
    pub claim: f64,
}

/// Returns the level at which the groups use up `budget`, if each gets its claim times that level,
/// or its demand where that is less. It is infinite if all demands fit.
pub fn fair_level(mut demands: Vec<Demand>, mut budget: f64) -> f64 {
    demands.sort_unstable_by(|a, b| (a.amount / a.claim).total_cmp(&(b.amount / b.claim)));
    let mut claims: f64 = demands.iter().map(|demand| demand.claim).sum();
    for Demand { amount, claim } in demands {
        if amount > claim * budget / claims {
            return budget / claims;
        }
        budget -= amount;
        claims -= claim;
    }
    f64::INFINITY
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_small_group_leaves_goes_to_the_others_by_their_claims() {
        let demands = [(1.0, 1.0), (500.0, 1.0), (100.0, 2.0)];
        let demands = demands.map(|(amount, claim)| Demand { amount, claim }).to_vec();
        assert_eq!(fair_level(demands.clone(), 10.0), 3.0);
        assert_eq!(fair_level(demands, 601.0), f64::INFINITY);
    }
}
