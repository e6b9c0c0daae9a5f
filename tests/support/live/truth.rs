//! Programs in Python, Java and JavaScript that log which of their functions ran when, and the
//! comparison of a recording with that log.

use crate::common::{TestDir, array, number};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// One call of a function that calls no other of the program's.
struct Call<'a> {
    end: u64,
    leaf: &'a str,
    caller: &'a str,
}

/// How the samples that fell into logged calls were named.
#[derive(Debug, Default)]
pub struct Score {
    pub samples: u64,
    /// Those with the right function and the right caller.
    pub right: u64,
    /// Those with only one end of the true stack, as where Java has inlined the rest.
    pub coarse: u64,
    /// The others that have a managed frame, each with the truth and what was shown.
    pub wrong: Vec<String>,
    /// The largest difference between a function's share of the samples and of the right ones.
    pub worst_share_error: f64,
    /// How many samples each function truly had.
    pub samples_by_function: BTreeMap<String, u64>,
}

impl Score {
    /// Returns the fraction of the samples that have the right function.
    pub fn named(&self) -> f64 {
        self.right as f64 / self.samples as f64
    }
}

/// Returns the names of a sample's managed frames, innermost first.
pub fn managed_frames(sample: &Value) -> Vec<&str> {
    let is_managed = |frame: &&Value| {
        ["[python]", "[java]", "[javascript]"].iter().any(|dso| frame["dso"] == *dso)
    };
    array(&sample["stack"]).iter().filter(is_managed).filter_map(|it| it["sym"].as_str()).collect()
}

/// Returns a function's name without its class, if it is Python's, since 3.10 has no more.
fn plain_name(name: &str) -> &str {
    name.strip_prefix("Cart.").unwrap_or(name)
}

impl TestDir {
    /// Returns the command that runs the program of `runtime`, which is the path of python, java or
    /// node, possibly with flags. A mode and a number of seconds must follow.
    pub fn truth_command(&self, runtime: &str) -> String {
        if runtime.contains("java") {
            self.run("[ -d shop ] || javac --release 17 -d . $PROJECT/tests/workloads/Truth.java");
            return format!("{runtime} shop.Truth");
        }
        let extension = if runtime.contains("node") { "js" } else { "py" };
        format!("{runtime} $PROJECT/tests/workloads/truth.{extension}")
    }

    /// Records the program of `runtime` in a pid namespace of its own, and compares.
    pub fn record_truth(&self, recorder_args: &str, runtime: &str, program_args: &str) -> Score {
        let command = self.truth_command(runtime);
        self.run(&format!(
            "nsrecord --call-graph dwarf {recorder_args} -- unshare -pf {command} {program_args} |
                 cat >calls.txt"
        ));
        self.score("")
    }

    /// Compares the samples of `nsrecord dump args` with the log `calls.txt`.
    pub fn score(&self, args: &str) -> Score {
        let log = self.read_text("calls.txt");
        let mut calls: BTreeMap<(u64, u64), Call<'_>> = BTreeMap::new();
        for line in log.lines() {
            let [tid, start, end, leaf, caller] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("not a call: {line}")
            };
            let call = Call { end: end.parse().unwrap(), leaf: plain_name(leaf), caller };
            calls.insert((tid.parse().unwrap(), start.parse().unwrap()), call);
        }
        let own: BTreeSet<&str> =
            calls.values().flat_map(|call| [call.leaf, call.caller]).collect();

        let mut score = Score::default();
        // For each function, its samples and those of them that are right.
        let mut counts: BTreeMap<&str, (u64, u64)> = BTreeMap::new();
        for sample in self.dump_samples(args) {
            let (tid, time) =
                (sample["tid"].as_u64().unwrap_or(0), number(&sample["monotonic_ns"]));
            let last_call = calls.range((tid, 0)..=(tid, time)).next_back();
            let Some((_, call)) = last_call.filter(|(_, call)| time < call.end) else { continue };
            score.samples += 1;
            let count = counts.entry(call.leaf).or_default();
            count.0 += 1;
            let frames = managed_frames(&sample);
            let shown =
                frames.iter().map(|name| plain_name(name)).filter(|name| own.contains(name));
            let shown: Vec<&str> = shown.collect();
            if shown == [call.leaf, call.caller] {
                score.right += 1;
                count.1 += 1;
            } else if frames.is_empty() {
                continue;
            } else if shown == [call.caller]
                || (shown == [call.leaf] && sample["stack_complete"] == false)
                || (shown.is_empty() && frames[0].ends_with("nest"))
            {
                score.coarse += 1;
            } else {
                let frames = &frames[..frames.len().min(5)];
                score.wrong.push(format!("{} in {} as {frames:?}", call.leaf, call.caller));
            }
        }
        for (name, (all, right)) in counts {
            score.samples_by_function.insert(name.into(), all);
            let error = all as f64 / score.samples as f64 - right as f64 / score.right as f64;
            score.worst_share_error = score.worst_share_error.max(error.abs());
        }
        score
    }
}
