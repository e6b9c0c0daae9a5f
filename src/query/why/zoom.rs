//! Looking closer at the worst parts of a long window.
//!
//! Its buckets are so long that a short episode stays below every threshold. So the few buckets
//! that stand out most are examined again, each with short buckets of its own.

use super::evidence::{Evidence, WorkloadEvidence};
use super::{Finding, Harm};
use crate::model::{Counter, TimeSpan, UnixNs};
use crate::reader::SpanSet;
use std::collections::BTreeMap;
use std::time::Duration;

/// Buckets up to this long show every episode that counts.
const MAX_FINE_STEP: Duration = Duration::from_secs(2);
const MAX_SUSPECT_BUCKETS: usize = 6;
/// A bucket is suspect only if a workload lost this many seconds more in it than it usually does.
const MIN_SUSPECT_SECONDS: f64 = 0.5;
/// An episode may reach this far beyond the bucket that has most of it.
const MAX_MARGIN: Duration = Duration::from_secs(60);

/// Returns the seconds that a workload has lost in a bucket, or has spent on a CPU.
fn seconds_in(workload: &WorkloadEvidence, bucket: usize) -> f64 {
    let counted = [Counter::ThrottledTime, Counter::MemoryPressure, Counter::IoPressure];
    let counted: f64 = counted.into_iter().map(|it| workload.counter_at(it, bucket)).sum();
    let waited = workload.delay_seconds(&(bucket..bucket + 1), |_| true);
    counted.max(waited) + workload.sampled_cpu.at(bucket)
}

/// Returns the parts of the window that should be examined again.
pub fn suspect_spans(evidence: &Evidence) -> Vec<TimeSpan<UnixNs>> {
    let step = evidence.buckets.step();
    if step <= MAX_FINE_STEP {
        return Vec::new();
    }
    let mut scores: BTreeMap<usize, f64> = BTreeMap::new();
    for workload in evidence.workloads.values().filter(|workload| workload.is_asked) {
        let buckets = evidence.asked_buckets(workload);
        let seconds: Vec<f64> = buckets.clone().map(|it| seconds_in(workload, it)).collect();
        let mut sorted = seconds.clone();
        sorted.sort_by(f64::total_cmp);
        // One that lived for a few buckets has no usual level.
        let usual = if sorted.len() > MAX_SUSPECT_BUCKETS { sorted[sorted.len() / 2] } else { 0.0 };
        for (bucket, seconds) in buckets.zip(seconds) {
            let score = scores.entry(bucket).or_default();
            *score = score.max(seconds - usual);
        }
    }
    let mut suspects = Vec::from_iter(scores);
    suspects.retain(|&(_, score)| score >= MIN_SUSPECT_SECONDS);
    suspects.sort_by(|a, b| b.1.total_cmp(&a.1));

    let margin = step.min(MAX_MARGIN);
    let mut spans = SpanSet::default();
    for &(bucket, _) in suspects.iter().take(MAX_SUSPECT_BUCKETS) {
        let TimeSpan { from, to } = evidence.span_of(&(bucket..bucket + 1));
        let from = (from - margin).max(evidence.asked.from);
        spans.add(TimeSpan::new(from, (to + margin).min(evidence.asked.to)));
    }
    spans.iter().collect()
}

/// Adds the findings of the closer look at `span`. Of two for one episode, the closer one stays,
/// unless the episode goes on beyond the span.
pub fn merge(findings: &mut Vec<Finding>, closer: Vec<Finding>, span: TimeSpan<UnixNs>) {
    // Kills have their exact times at any step.
    for finding in closer.into_iter().filter(|it| !matches!(it.harm, Harm::OomKill { .. })) {
        let is_same = |other: &Finding| {
            other.workload == finding.workload
                && other.harm.kind() == finding.harm.kind()
                && other.overlaps(&finding)
        };
        match findings.iter_mut().find(|other| is_same(other)) {
            Some(other) if other.span.from < span.from || span.to < other.span.to => {}
            Some(other) => *other = finding,
            None => findings.push(finding),
        }
    }
}
