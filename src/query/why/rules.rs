//! The rules by which `why` accuses. `docs/why.md` states their thresholds.

use super::evidence::{Delay, Evidence, WorkloadEvidence};
use super::series::{Series, Sum, worst_episode};
use super::{Finding, FunctionShare, Harm, WorkloadId};
use crate::model::{Counter, MEMORY_UNIT_BYTES, TimeSpan};
use crate::query::KeyValue;
use std::ops::Range;
use std::sync::Arc;

// The share of the time, or the average number of threads, from which each counts as harm.
const MIN_THROTTLED: f64 = 0.05;
const MIN_MEMORY_PRESSURE: f64 = 0.05;
const MIN_RUNNABLE: f64 = 0.15;
const MIN_DISK: f64 = 0.15;
const MIN_UNEXPLAINED_RUNNABLE: f64 = 0.5;
/// An episode counts only if it has cost this many seconds beyond its threshold.
const MIN_EXCESS_SECONDS: f64 = 0.25;
/// The same for one that is found by the estimates of waits.
const MIN_ESTIMATED_EXCESS_SECONDS: f64 = 1.0;

/// A neighbour is accused only if it held the CPU for this share of the waiting.
const MIN_BLOCKER_SHARE: f64 = 0.25;
/// It must also have wanted nearly as much CPU time as its victim, or have got far more.
const MIN_BLOCKER_DEMAND: f64 = 0.9;
const MIN_BLOCKER_CPU: f64 = 1.5;

/// Without pressure, this many pages a second that are read back at the limit count as reclaim.
const MIN_REFAULTS_PER_SECOND: f64 = 1000.0;
/// On a slow disk this many do, if they are most of what is read and the workload waits for that.
const MIN_SLOW_REFAULTS_PER_SECOND: f64 = 50.0;
const NEAR_LIMIT: f64 = 0.9;

/// How far something must have risen against a workload's past.
#[derive(Clone, Copy)]
struct Rise {
    factor: f64,
    /// In threads or cores.
    amount: f64,
}

const WAIT_RISE: Rise = Rise { factor: 2.0, amount: 0.2 };
const CPU_RISE: Rise = Rise { factor: 3.0, amount: 0.5 };
/// A workload has a past once it has been recorded for this many seconds.
const MIN_PAST_SECONDS: f64 = 3.0;
/// A lock or a socket may be slow because of another harm of this severity a second, or more.
const MIN_EXPLAINING_SHARE: f64 = 0.2;

/// Returns the findings about the workloads that were asked about, the worst first.
pub fn find(evidence: &Evidence) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (id, workload) in evidence.workloads.iter().filter(|(_, workload)| workload.is_asked) {
        let buckets = evidence.asked_buckets(workload);
        findings.extend(Case { evidence, id, workload, buckets }.findings());
    }
    sort(&mut findings);
    findings
}

/// Puts the worst first.
pub fn sort(findings: &mut [Finding]) {
    let class = |finding: &Finding| match finding.harm {
        Harm::OomKill { .. } => 0,
        Harm::CpuSpike { .. } | Harm::CpuShortage { .. } => 2,
        _ => 1,
    };
    findings.sort_by(|a, b| {
        let by_harm = class(a).cmp(&class(b)).then(b.severity.total_cmp(&a.severity));
        by_harm.then_with(|| a.workload.cmp(&b.workload))
    });
}

/// One workload that is examined.
struct Case<'a> {
    evidence: &'a Evidence,
    id: &'a WorkloadId,
    workload: &'a WorkloadEvidence,
    /// Those of the window in which it existed.
    buckets: Range<usize>,
}

/// An episode in which something was far above what it had been before.
struct Risen {
    buckets: Range<usize>,
    level: f64,
    level_before: f64,
}

fn is_for_cpu(delay: &Delay) -> bool {
    matches!(delay, Delay::Runnable { .. } | Delay::Throttled)
}

impl Finding {
    /// Returns whether both went on at some instant.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.span.from < other.span.to && other.span.from < self.span.to
    }

    fn severity_per_second(&self) -> f64 {
        self.severity / self.span.duration().as_secs_f64().max(0.001)
    }
}

impl Case<'_> {
    fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.oom_kill());
        if self.buckets.is_empty() {
            return findings;
        }
        let is_beside = |finding: &Finding, others: &[&Option<Finding>]| {
            others.iter().copied().flatten().any(|other| other.overlaps(finding))
        };
        let (throttled, neighbour, memory) = (self.throttled(), self.neighbour(), self.memory());
        // Reclaim makes a workload read its pages again, which is no fault of the disk.
        let disk = self.disk().filter(|disk| !is_beside(disk, &[&memory]));
        let shortage = self.cpu_shortage().filter(|it| !is_beside(it, &[&throttled, &neighbour]));
        let causes: Vec<Finding> =
            [throttled, neighbour, memory, disk].into_iter().flatten().collect();

        // A thread that is held up while it has a lock makes the others wait for that.
        for mut finding in [self.risen_wait(true), self.risen_wait(false)].into_iter().flatten() {
            for cause in causes.iter().filter(|it| it.severity_per_second() >= MIN_EXPLAINING_SHARE)
            {
                if cause.overlaps(&finding) {
                    finding.severity = finding.severity.min(0.99 * cause.severity);
                }
            }
            findings.push(finding);
        }
        findings.extend(causes);
        findings.extend(self.cpu_spike().or(shortage));
        findings
    }

    fn seconds(&self, buckets: &Range<usize>) -> f64 {
        self.evidence.span_of(buckets).duration().as_secs_f64().max(0.001)
    }

    /// Returns the finding for an episode in which `threads` were held up, on average.
    fn finding(&self, buckets: &Range<usize>, harm: Harm, threads: f64) -> Finding {
        Finding {
            workload: self.id.clone(),
            span: self.evidence.span_of(buckets),
            harm,
            totals: self.workload.totals(buckets),
            functions: Vec::new(),
            // A pool of many threads is hurt no more than one thread that waits all the time.
            severity: threads.min(1.0) * self.seconds(buckets),
        }
    }

    /// Returns the worst episode in which `seconds_at` was above `threshold` for each second.
    fn episode(
        &self,
        threshold: f64,
        min_excess: f64,
        seconds_at: impl Fn(usize) -> f64,
    ) -> Option<Range<usize>> {
        let step = self.evidence.buckets.step().as_secs_f64();
        // Many threads that wait for one moment, as when a pool starts, make no episode.
        let excess = |bucket: usize| seconds_at(bucket).min(step) - threshold * step;
        let episode = worst_episode(self.buckets.clone(), excess)?;
        (episode.clone().map(excess).sum::<f64>() >= min_excess).then_some(episode)
    }

    fn delay_at(&self, bucket: usize, wants: impl Fn(&Delay) -> bool) -> f64 {
        self.workload.delay_seconds(&(bucket..bucket + 1), wants)
    }

    /// Returns the names that `name_of` gives to delays in some buckets, with their shares.
    fn shares(
        &self,
        buckets: &Range<usize>,
        name_of: impl Fn(&Delay) -> Option<&KeyValue>,
    ) -> Vec<FunctionShare> {
        let total = self.workload.delay_seconds(buckets, |delay| name_of(delay).is_some());
        let mut shares = Vec::new();
        for (delay, series) in &self.workload.delays {
            let seconds = series.sum(buckets).seconds;
            if let Some(Some(name)) = name_of(delay).filter(|_| seconds > 0.0) {
                shares.push(FunctionShare { name: name.clone(), share: seconds / total });
            }
        }
        shares.sort_by(|a, b| b.share.total_cmp(&a.share).then_with(|| a.name.cmp(&b.name)));
        shares
    }

    fn oom_kill(&self) -> Option<Finding> {
        let row = &self.workload.window_counters;
        let counted = row.totals.get(Counter::OomKills).filter(|_| !row.is_host).unwrap_or(0.0);
        let count = (counted as u64).max(row.kills.len() as u64);
        let times = row.kills.iter().map(|kill| TimeSpan::at(kill.time));
        let by_counter = || {
            let has_kill = |bucket| self.workload.counter_at(Counter::OomKills, bucket);
            Some(self.evidence.span_of(&worst_episode(self.buckets.clone(), has_kill)?))
        };
        let span = times.reduce(TimeSpan::union).or_else(by_counter).or(row.span)?;
        let first = row.kills.first().cloned();
        let function = first.as_ref().and_then(|kill| kill.function.clone());
        (count > 0).then(|| Finding {
            workload: self.id.clone(),
            span,
            harm: Harm::OomKill { count, first },
            totals: if row.is_host { Default::default() } else { row.totals },
            functions: Vec::from_iter(function.map(|name| FunctionShare { name, share: 1.0 })),
            severity: count as f64,
        })
    }

    /// Returns the seconds in a bucket for which the workload itself was throttled.
    ///
    /// Under the limit of an ancestor, one that hardly wanted to run has lost hardly anything.
    fn throttled_at(&self, bucket: usize) -> f64 {
        let counter = |counter: Counter| self.workload.counter_at(counter, bucket);
        let throttled = counter(Counter::ThrottledTime);
        if counter(Counter::LimitLevel) == 0.0 {
            return throttled;
        }
        let totals = self.workload.totals(&(bucket..bucket + 1));
        let allowed = counter(Counter::CpuLimit) * self.evidence.buckets.step().as_secs_f64();
        let by_use = throttled * (counter(Counter::CpuTime) / allowed).min(1.0);
        totals
            .get(Counter::CpuPressure)
            .map_or(by_use, |pressure| pressure.min(throttled).max(by_use))
    }

    fn throttled(&self) -> Option<Finding> {
        let buckets =
            self.episode(MIN_THROTTLED, MIN_EXCESS_SECONDS, |it| self.throttled_at(it))?;
        let seconds: f64 = buckets.clone().map(|bucket| self.throttled_at(bucket)).sum();
        let harm = Harm::Throttled { limited_by: self.workload.counters.limited_by.clone() };
        Some(self.finding(&buckets, harm, seconds / self.seconds(&buckets)))
    }

    fn neighbour(&self) -> Option<Finding> {
        let is_by_other = |delay: &Delay| matches!(delay, Delay::Runnable { blocker: Some(name) } if *name != self.id.name);
        // Before Linux 6.18 a throttled thread can pass for one that its neighbour keeps waiting.
        let seconds_at = |bucket| self.delay_at(bucket, is_by_other) - self.throttled_at(bucket);
        let buckets = self.episode(MIN_RUNNABLE, MIN_ESTIMATED_EXCESS_SECONDS, seconds_at)?;
        let blockers = self.shares(&buckets, |delay| match delay {
            Delay::Runnable { blocker } => Some(blocker),
            _ => None,
        });
        let is_runnable = |delay: &Delay| matches!(delay, Delay::Runnable { .. });
        let threads = self.workload.delay_seconds(&buckets, is_runnable) / self.seconds(&buckets);
        let FunctionShare { name: blocker, share } = blockers.into_iter().find(|blocker| {
            blocker.name != self.id.name
                && blocker.share >= MIN_BLOCKER_SHARE
                && self.is_to_blame(&blocker.name, &buckets)
        })?;
        let harm = Harm::Neighbour { threads, blocker, blocker_share: share };
        Some(self.finding(&buckets, harm, threads * share))
    }

    /// Returns whether a blocker is the greedier of the two. A hog waits for its victims too.
    fn is_to_blame(&self, blocker: &Arc<str>, buckets: &Range<usize>) -> bool {
        let id = WorkloadId { name: blocker.clone(), ..self.id.clone() };
        let demand =
            |it: &WorkloadEvidence| it.cpu_seconds(buckets) + it.delay_seconds(buckets, is_for_cpu);
        // Of a blocker outside the recording's target, only that it held the CPU is known.
        self.evidence.workloads.get(&id).filter(|other| demand(other) > 0.0).is_none_or(|other| {
            demand(other) >= MIN_BLOCKER_DEMAND * demand(self.workload)
                || other.cpu_seconds(buckets)
                    >= MIN_BLOCKER_CPU * self.workload.cpu_seconds(buckets)
        })
    }

    fn memory(&self) -> Option<Finding> {
        let step = self.evidence.buckets.step().as_secs_f64();
        let seconds_at = |bucket: usize| {
            let counter = |counter: Counter| self.workload.counter_at(counter, bucket);
            let limit = counter(Counter::MemoryLimit);
            let is_at_limit = limit > 0.0 && counter(Counter::MemoryPeak) >= NEAR_LIMIT * limit;
            let refaults = counter(Counter::Refaults);
            let is_most_of_reads =
                2.0 * refaults * MEMORY_UNIT_BYTES as f64 >= counter(Counter::IoRead);
            let reading = self.delay_at(bucket, |delay| matches!(delay, Delay::Disk { .. }));
            let reading = reading.max(counter(Counter::IoPressure));
            let rereading = if is_at_limit && refaults >= MIN_REFAULTS_PER_SECOND * step {
                reading.max(4.0 * MIN_MEMORY_PRESSURE * step)
            } else if is_at_limit
                && refaults >= MIN_SLOW_REFAULTS_PER_SECOND * step
                && is_most_of_reads
            {
                reading
            } else {
                0.0
            };
            counter(Counter::MemoryPressure).max(rereading)
        };
        let buckets = self.episode(MIN_MEMORY_PRESSURE, MIN_EXCESS_SECONDS, seconds_at)?;
        let threads = buckets.clone().map(seconds_at).sum::<f64>() / self.seconds(&buckets);
        let functions = self.disk_functions(&buckets);
        Some(Finding { functions, ..self.finding(&buckets, Harm::Memory, threads) })
    }

    fn disk_functions(&self, buckets: &Range<usize>) -> Vec<FunctionShare> {
        self.shares(buckets, |delay| match delay {
            Delay::Disk { function } => Some(function),
            _ => None,
        })
    }

    fn has_waits(&self) -> bool {
        let coverage = self.evidence.waits_coverage.get(&self.id.host);
        coverage.is_some_and(|coverage| coverage.sum(&self.buckets).seconds > 0.0)
    }

    fn disk(&self) -> Option<Finding> {
        let is_disk = |delay: &Delay| matches!(delay, Delay::Disk { .. });
        let has_waits = self.has_waits();
        let seconds_at = |bucket: usize| match has_waits {
            true => self.delay_at(bucket, is_disk),
            false => self.workload.counter_at(Counter::IoPressure, bucket),
        };
        let buckets = self.episode(MIN_DISK, MIN_ESTIMATED_EXCESS_SECONDS, seconds_at)?;
        let threads = buckets.clone().map(seconds_at).sum::<f64>() / self.seconds(&buckets);
        let functions = self.disk_functions(&buckets);
        Some(Finding { functions, ..self.finding(&buckets, Harm::Disk { threads }, threads) })
    }

    fn cpu_shortage(&self) -> Option<Finding> {
        let is_own =
            |delay: &Delay| *delay == Delay::Runnable { blocker: Some(self.id.name.clone()) };
        let has_waits = self.has_waits();
        let seconds_at = |bucket: usize| match has_waits {
            true => self.delay_at(bucket, is_own),
            false => {
                self.workload.counter_at(Counter::CpuPressure, bucket) - self.throttled_at(bucket)
            }
        };
        let threshold = if has_waits { MIN_UNEXPLAINED_RUNNABLE } else { 2.0 * MIN_RUNNABLE };
        let buckets = self.episode(threshold, MIN_ESTIMATED_EXCESS_SECONDS, seconds_at)?;
        let threads = buckets.clone().map(seconds_at).sum::<f64>() / self.seconds(&buckets);
        let harm = Harm::CpuShortage { threads, is_behind_itself: has_waits };
        Some(self.finding(&buckets, harm, threads))
    }

    fn cpu_spike(&self) -> Option<Finding> {
        let step = self.evidence.buckets.step().as_secs_f64();
        let risen = self.find_rise(&self.workload.sampled_cpu, CPU_RISE, |_| step)?;
        let harm = Harm::CpuSpike { cores: risen.level, cores_before: risen.level_before };
        let mut finding = self.finding(&risen.buckets, harm, 1.0);
        finding.severity *= risen.level - risen.level_before;
        Some(finding)
    }

    /// Returns the finding for the function whose waits for a lock, or else for I/O, rose most.
    fn risen_wait(&self, is_lock: bool) -> Option<Finding> {
        let coverage = self.evidence.waits_coverage.get(&self.id.host)?;
        let finding_for = |(delay, series): (&Delay, &Series)| {
            let function = match delay {
                Delay::Lock { function } if is_lock => function,
                Delay::Io { function } if !is_lock => function,
                _ => return None,
            };
            let Risen { buckets, level: threads, level_before: threads_before } =
                self.find_rise(series, WAIT_RISE, |bucket| coverage.at(bucket))?;
            let harm = match is_lock {
                true => Harm::Lock { threads, threads_before },
                false => Harm::Io { threads, threads_before },
            };
            let mut finding = self.finding(&buckets, harm, threads - threads_before);
            // One who waits on a socket is mostly the victim of a cause at its other end.
            finding.severity *= if is_lock { 1.0 } else { 0.5 };
            finding
                .functions
                .extend(function.clone().map(|name| FunctionShare { name, share: 1.0 }));
            Some((finding, (threads - threads_before) * self.seconds(&buckets)))
        };
        let findings = self.workload.delays.iter().filter_map(finding_for);
        Some(findings.max_by(|a, b| a.1.total_cmp(&b.1))?.0)
    }

    /// Returns the episode in which `series` was furthest above its level in all the time before.
    /// `recorded_at` gives the seconds of a bucket in which it could be measured.
    fn find_rise(
        &self,
        series: &Series,
        rise: Rise,
        recorded_at: impl Fn(usize) -> f64,
    ) -> Option<Risen> {
        if series.sum(&self.buckets).seconds < MIN_ESTIMATED_EXCESS_SECONDS {
            return None;
        }
        // In its first bucket a workload is still starting, or existed for only a part of the time.
        let life = self.workload.life.clone()?;
        let first = life.start + 1;
        let seconds: Vec<f64> = (0..life.end).map(|bucket| series.at(bucket)).collect();
        let recorded: Vec<f64> = (0..life.end).map(recorded_at).collect();
        let mut best: Option<(Risen, f64)> = None;
        for start in self.buckets.start.max(first)..self.buckets.end {
            let past_seconds: f64 = recorded[first..start].iter().sum();
            if past_seconds < MIN_PAST_SECONDS || seconds[start] == 0.0 {
                continue;
            }
            let level_before = seconds[first..start].iter().sum::<f64>() / past_seconds;
            let threshold = (rise.factor * level_before).max(level_before + rise.amount);
            let mut excess = 0.0;
            for end in start + 1..=self.buckets.end {
                excess += seconds[end - 1] - threshold * recorded[end - 1];
                if excess > best.as_ref().map_or(MIN_ESTIMATED_EXCESS_SECONDS, |best| best.1) {
                    best = Some((Risen { buckets: start..end, level: 0.0, level_before }, excess));
                }
            }
        }
        let (risen, _) = best?;
        let length: f64 = recorded[risen.buckets.clone()].iter().sum();
        let past_length: f64 = recorded[first..risen.buckets.start].iter().sum();
        let past: Sum = series.sum(&(first..risen.buckets.start));
        let sum = series.sum(&risen.buckets);
        sum.is_clearly_above(past.scaled(length / past_length))
            .then(|| Risen { level: sum.seconds / length, ..risen })
    }
}
