//! The rules, on evidence that is made up: a minute in buckets of a second.

use super::evidence::{Delay, Evidence, WorkloadEvidence};
use super::series::Series;
use super::{Harm, WorkloadId, rules};
use crate::model::{Counter, Counters, TimeSpan, UnixNs};
use crate::query::TimeBuckets;
use crate::query::stats::Totals;
use std::ops::Range;
use std::time::Duration;

const MINUTE: Range<usize> = 0..60;
const SECOND_HALF: Range<usize> = 30..60;

/// Returns `level` for each second of `buckets`, in five estimates.
fn steady(buckets: Range<usize>, level: f64) -> Series {
    let mut series = Series::default();
    for bucket in buckets.flat_map(|bucket| [bucket; 5]) {
        series.add_estimate(bucket, level / 5.0);
    }
    series
}

fn using(cores: f64) -> WorkloadEvidence {
    let sampled_cpu = steady(MINUTE, cores);
    WorkloadEvidence { is_asked: true, life: Some(MINUTE), sampled_cpu, ..Default::default() }
}

impl WorkloadEvidence {
    fn waiting(mut self, delay: Delay, buckets: Range<usize>, threads: f64) -> Self {
        self.delays.insert(delay, steady(buckets, threads));
        self
    }

    fn counting(mut self, buckets: Range<usize>, per_second: &[(Counter, u64)]) -> Self {
        let totals = Totals::of_interval(&Counters::from_iter(per_second.iter().copied()));
        self.counters.timeline.extend(buckets.map(|bucket| (bucket, totals)));
        self
    }
}

fn behind(blocker: &str) -> Delay {
    Delay::Runnable { blocker: Some(blocker.into()) }
}

fn lock() -> Delay {
    Delay::Lock { function: Some("checkout".into()) }
}

/// Returns `WORKLOAD KIND FROM-TO` for each finding, and any blocker.
fn findings<const N: usize>(workloads: [(&str, WorkloadEvidence); N]) -> Vec<String> {
    let with_id =
        |(name, evidence): (&str, _)| (WorkloadId { host: None, name: name.into() }, evidence);
    let evidence = Evidence {
        buckets: TimeBuckets::new(UnixNs(0), Duration::from_secs(1), MINUTE.end),
        asked: TimeSpan::new(UnixNs(0), UnixNs(60_000_000_000)),
        workloads: workloads.into_iter().map(with_id).collect(),
        waits_coverage: [(None, steady(MINUTE, 1.0))].into_iter().collect(),
        has_counters: true,
        has_waits: true,
    };
    let describe = |finding: super::Finding| {
        let [from, to] = [finding.span.from, finding.span.to].map(|time| time.0 / 1_000_000_000);
        let blocker = match &finding.harm {
            Harm::Neighbour { blocker, .. } => format!(" by {blocker}"),
            _ => String::new(),
        };
        format!("{} {} {from}-{to}{blocker}", finding.workload.name, finding.harm.kind())
    };
    rules::find(&evidence).into_iter().map(describe).collect()
}

#[test]
fn a_hog_is_accused_and_its_victim_and_a_bystander_are_not() {
    let victim = using(0.3).waiting(behind("etl"), SECOND_HALF, 0.4);
    let victim = victim.waiting(behind("bystander"), MINUTE, 0.01);
    let hog = using(0.7).waiting(behind("orders"), SECOND_HALF, 0.3);
    assert_eq!(
        findings([("etl", hog), ("orders", victim), ("bystander", using(0.9))]),
        ["orders neighbour 30-60 by etl"]
    );
}

#[test]
fn throttling_is_not_blamed_on_whoever_ran_meanwhile() {
    let limited =
        [(Counter::ThrottledTime, 700), (Counter::CpuLimit, 200), (Counter::LimitLevel, 0)];
    let web = using(0.2).waiting(behind("etl"), MINUTE, 0.8).counting(MINUTE, &limited);
    assert_eq!(findings([("web", web), ("etl", using(1.0))]), ["web throttled 0-60"]);
}

#[test]
fn pages_that_are_read_back_from_a_slow_disk_are_the_fault_of_memory() {
    let reading = |sectors| {
        let memory = [(Counter::MemoryLimit, 8192), (Counter::MemoryPeak, 8192)];
        let reads = [(Counter::Refaults, 200), (Counter::IoRead, sectors)];
        let disk = Delay::Disk { function: None };
        using(0.1).waiting(disk, MINUTE, 0.8).counting(MINUTE, &[memory, reads].concat())
    };
    assert_eq!(findings([("search", reading(200 * 8))]), ["search memory 0-60"]);
    assert_eq!(findings([("backup", reading(200_000))]), ["backup disk 0-60"]);
}

#[test]
fn a_pool_that_starts_behind_another_workload_is_not_hurt() {
    let pool = using(0.0).waiting(behind("etl"), 0..1, 30.0);
    assert_eq!(findings([("pool", pool), ("etl", using(1.0))]), [""; 0]);
}

#[test]
fn an_idle_container_in_a_throttled_pod_is_not_hurt() {
    let in_pod = |pressure_ms| {
        let limit = [(Counter::CpuLimit, 200), (Counter::LimitLevel, 1)];
        let time = [(Counter::ThrottledTime, 700), (Counter::CpuPressure, pressure_ms)];
        using(0.0).counting(MINUTE, &[limit, time].concat())
    };
    assert_eq!(findings([("app", in_pod(700)), ("pause", in_pod(0))]), ["app throttled 0-60"]);
}

#[test]
fn a_lock_counts_only_when_its_wait_has_risen() {
    assert_eq!(findings([("db", using(0.5).waiting(lock(), MINUTE, 3.0))]), [""; 0]);
    assert_eq!(findings([("db", using(0.5).waiting(lock(), SECOND_HALF, 3.0))]), ["db lock 30-60"]);
}

#[test]
fn one_large_estimate_is_no_rise() {
    let mut db = using(0.5);
    db.delays.entry(lock()).or_default().add_estimate(40, 50.0);
    assert_eq!(findings([("db", db)]), [""; 0]);
}

#[test]
fn a_lock_comes_after_the_throttling_of_its_holder() {
    let limited = [(Counter::ThrottledTime, 500), (Counter::LimitLevel, 0)];
    let web = using(0.2).waiting(lock(), SECOND_HALF, 7.0).counting(SECOND_HALF, &limited);
    assert_eq!(findings([("web", web)]), ["web throttled 30-60", "web lock 30-60"]);
}

#[test]
fn reading_reclaimed_pages_again_is_no_fault_of_the_disk() {
    let reading = || using(0.1).waiting(Delay::Disk { function: None }, SECOND_HALF, 0.8);
    let reclaimed = reading().counting(SECOND_HALF, &[(Counter::MemoryPressure, 300)]);
    assert_eq!(
        findings([("log", reading()), ("search", reclaimed)]),
        ["log disk 30-60", "search memory 30-60"]
    );
}
