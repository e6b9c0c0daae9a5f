//! Finding out what hurt a workload: the query of `why`.
//!
//! 1. `evidence` reads the window and the time before it into one [`Series`] for each workload
//!    and kind of delay.
//! 2. `rules` looks in those for episodes that pass its thresholds, and gives the [`Finding`]s.
//! 3. In a long window, `zoom` chooses the parts for which those steps are repeated more finely.
//! 4. `functions` reads the samples of those episodes again, to say what was running.

mod evidence;
mod functions;
mod rules;
mod series;
#[cfg(test)]
mod tests;
mod zoom;

use super::stats::{NamedKill, Totals};
use super::{Filter, KeyValue, TimeBuckets, TimeWindow, scan_in_parallel};
use crate::error::Result;
use crate::model::{TimeSpan, UnixNs};
use crate::reader::{HostName, Inputs, ScanSummary};
use evidence::{Evidence, EvidenceCollector};
use std::sync::Arc;
use std::time::Duration;

/// How much of the time before the window is a workload's past, at least.
const MIN_PAST: Duration = Duration::from_secs(600);
const MAX_PAST: Duration = Duration::from_secs(3600);
/// In thinned data, the past has at least this many steps.
const MIN_PAST_STEPS: u32 = 4;
const MAX_BUCKETS: usize = 360;
const MIN_STEP: Duration = Duration::from_secs(1);

/// A workload on one host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkloadId {
    pub host: HostName,
    pub name: Arc<str>,
}

/// A function with its share of something.
#[derive(Clone, Debug, PartialEq)]
pub struct FunctionShare {
    pub name: Arc<str>,
    pub share: f64,
}

/// What has hurt a workload, with its figures. A number of threads is an average over the episode.
#[derive(Clone, Debug)]
pub enum Harm {
    OomKill {
        count: u64,
        first: Option<NamedKill>,
    },
    Throttled {
        limited_by: KeyValue,
    },
    Neighbour {
        threads: f64,
        blocker: Arc<str>,
        blocker_share: f64,
    },
    Memory,
    Disk {
        threads: f64,
    },
    Lock {
        threads: f64,
        threads_before: f64,
    },
    Io {
        threads: f64,
        threads_before: f64,
    },
    /// Its own use of the CPU rose.
    CpuSpike {
        cores: f64,
        cores_before: f64,
    },
    /// Its threads waited for a CPU, behind each other or behind nobody that is known.
    CpuShortage {
        threads: f64,
        is_behind_itself: bool,
    },
}

impl Harm {
    /// Returns its word in JSON.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::OomKill { .. } => "oom_kill",
            Self::Throttled { .. } => "throttled",
            Self::Neighbour { .. } => "neighbour",
            Self::Memory => "memory",
            Self::Disk { .. } => "disk",
            Self::Lock { .. } => "lock",
            Self::Io { .. } => "io",
            Self::CpuSpike { .. } | Self::CpuShortage { .. } => "cpu",
        }
    }
}

/// One thing that has hurt one workload for some time.
#[derive(Clone, Debug)]
pub struct Finding {
    pub workload: WorkloadId,
    pub span: TimeSpan<UnixNs>,
    pub harm: Harm,
    /// The workload's counters for that time.
    pub totals: Totals,
    /// Where it waited or ran, or for a neighbour, where that ran. The largest share comes first.
    pub functions: Vec<FunctionShare>,
    /// What findings are ordered by. It is about the seconds that a thread has lost.
    pub severity: f64,
}

/// A workload that was asked about, over the whole window.
#[derive(Clone, Debug)]
pub struct Subject {
    pub id: WorkloadId,
    pub image: KeyValue,
    pub cores: f64,
    pub totals: Totals,
    /// The average number of its threads that waited for a CPU.
    pub runnable_threads: f64,
    /// The function in which it waited most for a lock or a socket, with the threads that did.
    pub steady_wait: Option<(Arc<str>, f64)>,
}

/// The answer of `why`.
#[derive(Default)]
pub struct Diagnosis {
    /// The worst comes first.
    pub findings: Vec<Finding>,
    pub subjects: Vec<Subject>,
    /// The names in the question that no workload has.
    pub unmatched_names: Vec<String>,
    /// The names of all workloads in the window, for when none matches.
    pub known_workloads: Vec<Arc<str>>,
    /// The share of each host's CPUs that was busy.
    pub host_load: Vec<(HostName, f64)>,
    pub has_counters: bool,
    pub has_waits: bool,
    pub summary: ScanSummary,
}

/// Returns what hurt the workloads that `filter` accepts. If there are `names`, each workload must
/// also match one of them, as a workload, a container, a pod or a unit.
pub fn diagnose(inputs: &Inputs, filter: &Filter, names: &[String]) -> Result<Diagnosis> {
    let Some(recorded) = filter.span_of(inputs) else { return Ok(Diagnosis::default()) };
    let Some(asked) = filter.window.clip(recorded) else { return Ok(Diagnosis::default()) };
    let question = Question { inputs, filter, names, recorded };
    let evidence = question.examine(asked, filter.window)?;
    let mut findings = rules::find(&evidence);
    for span in zoom::suspect_spans(&evidence) {
        if filter.resolution(inputs, span) >= evidence.buckets.step() {
            continue;
        }
        let window = filter.widen_to_steps(inputs, TimeWindow { since: span.from, until: span.to });
        let span = TimeSpan::new(window.since, window.until);
        let closer = question.examine(span, window)?;
        zoom::merge(&mut findings, rules::find(&closer), span);
    }
    rules::sort(&mut findings);

    let summary = functions::add(inputs, &filter.of_whole_hosts(filter.window), &mut findings)?;
    Ok(Diagnosis {
        findings,
        subjects: evidence.subjects(),
        unmatched_names: evidence.unmatched_names(names),
        known_workloads: evidence.workload_names(),
        host_load: evidence.host_load(),
        has_counters: evidence.has_counters,
        has_waits: evidence.has_waits,
        summary,
    })
}

/// What the user has asked, of which inputs.
struct Question<'a> {
    inputs: &'a Inputs,
    filter: &'a Filter,
    names: &'a [String],
    /// The time that the inputs span.
    recorded: TimeSpan<UnixNs>,
}

impl Question<'_> {
    /// Reads the evidence for `window`, of which `asked` was recorded, and for the time before it.
    fn examine(&self, asked: TimeSpan<UnixNs>, window: TimeWindow) -> Result<Evidence> {
        let step = self.filter.resolution(self.inputs, asked);
        let past = asked.duration().clamp(MIN_PAST, MAX_PAST).max(step * MIN_PAST_STEPS);
        // Longer steps in the past would blur the window too.
        let coarser =
            self.inputs.segments().filter(|it| it.step() > step && it.span.to <= asked.from);
        let earliest = coarser.map(|segment| segment.span.to).max().unwrap_or(self.recorded.from);
        let with_past =
            TimeSpan::new((asked.from - past).round_down_to(step).max(earliest), asked.to);
        let buckets = TimeBuckets::covering(with_past, MAX_BUCKETS, MIN_STEP.max(step));
        let since = with_past.from.min(asked.from);
        // A neighbour's own demand is evidence too.
        let everything = self.filter.of_whole_hosts(TimeWindow { since, until: window.until });
        let in_window = self.filter.of_whole_hosts(window);
        let new_collector =
            || EvidenceCollector::new(&everything, &in_window, self.filter, self.names, buckets);
        let (collector, _) = scan_in_parallel(self.inputs, &everything, new_collector)?;
        Ok(collector.finish(asked))
    }
}
