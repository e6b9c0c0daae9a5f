//! The call stacks of a recording, and assertions about them.

use crate::common::TestDir;
use std::collections::BTreeMap;

/// Numbers of samples by stack. A stack is its workload, its comm, and its frames from the
/// outermost on.
pub type Stacks = BTreeMap<Vec<String>, u64>;

/// Compiler flags after which only the unwinder finds a function's callers.
pub const NO_FRAME_POINTERS: &str = "-O2 -fomit-frame-pointer -fno-optimize-sibling-calls";

/// The workload's steps whose stacks [`assert_unwound`] checks.
pub const UNWOUND_STEPS: &str =
    "name nested nested 500 name signalled signalled 500 name library library 300";

impl TestDir {
    /// Returns the stacks of `nsrecord export --format folded`.
    #[track_caller]
    pub fn stacks(&self, args: &str) -> Stacks {
        let folded = self.run(&format!("nsrecord export --format folded -o - {args}")).stdout;
        let mut stacks = Stacks::new();
        for line in folded.lines() {
            let (stack, count) = line.rsplit_once(' ').unwrap();
            stacks.insert(stack.split(';').map(String::from).collect(), count.parse().unwrap());
        }
        stacks
    }
}

/// Returns the number of samples whose row label or stack satisfies `predicate`.
pub fn samples_where<K>(counts: &BTreeMap<K, u64>, predicate: impl Fn(&K) -> bool) -> u64 {
    counts.iter().filter(|(key, _)| predicate(key)).map(|(_, count)| count).sum()
}

/// Returns the fraction of the samples whose row label or stack satisfies `predicate`.
///
/// Without samples it is NaN, which fails every comparison.
pub fn share<K>(counts: &BTreeMap<K, u64>, predicate: impl Fn(&K) -> bool) -> f64 {
    samples_where(counts, predicate) as f64 / counts.values().sum::<u64>() as f64
}

/// Returns whether `stack` is complete and has all `functions`, in that order.
pub fn passes_through(stack: &[String], functions: &[&str]) -> bool {
    let is_complete = !stack.iter().any(|frame| frame == "[incomplete]");
    let mut frames = stack.iter();
    is_complete && functions.iter().all(|function| frames.any(|frame| frame == function))
}

/// Asserts that at least `min_share` of the stacks of each of [`UNWOUND_STEPS`] have all callers.
#[track_caller]
pub fn assert_unwound(dir: &TestDir, min_share: f64) {
    let nested =
        [&["_start", "main"][..], &["recurse"; 6], &["large_frame", "compare", "burn"]].concat();
    for (comm, functions) in [
        ("nested", &nested[..]),
        ("signalled", &["_start", "main", "raise", "handler", "burn"]),
        ("library", &["_start", "main"]),
    ] {
        let stacks = dir.stacks(&format!("--comm {comm}"));
        let unwound = share(&stacks, |stack| passes_through(stack, functions));
        assert!(unwound >= min_share, "{comm}: {stacks:?}");
    }
}
