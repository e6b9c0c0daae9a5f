//! Reading all that `why` goes by into the [`Evidence`].

use super::series::Series;
use super::{Subject, WorkloadId};
use crate::error::Result;
use crate::format::{ChunkHeader, ContextId, Observations, StackId, WaitContext};
use crate::model::{Counter, TimeSpan, UnixNs, WaitState};
use crate::query::patterns::matches_pattern;
use crate::query::stats::{StatsCollector, StatsRow, Totals};
use crate::query::{Filter, JoinableVisitor, Key, KeyValue, SampleRef, TimeBuckets, Visitor};
use crate::reader::{
    EventIndex, HostName, IdCache, Idleness, Segment, TaskOrCgroup, WaitPlace, describe_place,
};
use foldhash::HashMap;
use indexmap::IndexMap;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

const STATS_KEYS: [Key; 2] = [Key::Host, Key::Workload];
/// The keys by which a name on the command line can mean a workload.
const NAME_KEYS: [Key; 4] = [Key::Workload, Key::Container, Key::Pod, Key::Unit];
/// A workload's waits in further functions count for an unknown one.
const MAX_DELAYS_PER_WORKLOAD: usize = 200;

/// A kind of waiting that is not idle.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Delay {
    Runnable { blocker: KeyValue },
    Throttled,
    Disk { function: KeyValue },
    Lock { function: KeyValue },
    Io { function: KeyValue },
}

/// What is known about one workload, by time bucket.
#[derive(Default)]
pub struct WorkloadEvidence {
    pub is_asked: bool,
    /// The positions of the names in the question that it has.
    pub matched_names: BTreeSet<usize>,
    pub image: KeyValue,
    /// From the first bucket in which it was seen to the last.
    pub life: Option<Range<usize>>,
    /// Its CPU time by the samples of a clock.
    pub sampled_cpu: Series,
    pub delays: HashMap<Delay, Series>,
    /// Its counters for the window and the time before it.
    pub counters: StatsRow,
    /// Its counters for the window alone.
    pub window_counters: StatsRow,
}

impl WorkloadEvidence {
    fn was_alive_in(&mut self, bucket: usize) {
        let life = self.life.get_or_insert(bucket..bucket + 1);
        *life = life.start.min(bucket)..life.end.max(bucket + 1);
    }

    fn series_of(&mut self, mut delay: Delay) -> &mut Series {
        if self.delays.len() >= MAX_DELAYS_PER_WORKLOAD && !self.delays.contains_key(&delay) {
            delay = delay.without_name();
        }
        self.delays.entry(delay).or_default()
    }

    /// Adds what was found in later segments. Neither has its counters yet.
    fn add_later(&mut self, later: Self) {
        self.is_asked |= later.is_asked;
        self.matched_names.extend(later.matched_names);
        self.image = later.image.or(self.image.take());
        if let Some(life) = later.life {
            self.was_alive_in(life.start);
            self.was_alive_in(life.end - 1);
        }
        self.sampled_cpu.add_series(&later.sampled_cpu);
        for (delay, series) in later.delays {
            self.series_of(delay).add_series(&series);
        }
    }

    /// Returns a counter's value in one bucket, or zero if it is unknown.
    pub fn counter_at(&self, counter: Counter, bucket: usize) -> f64 {
        self.counters.timeline.get(&bucket).and_then(|totals| totals.get(counter)).unwrap_or(0.0)
    }

    /// Returns its counters for some buckets.
    pub fn totals(&self, buckets: &Range<usize>) -> Totals {
        let mut sum = Totals::default();
        for (_, totals) in self.counters.timeline.range(buckets.clone()) {
            sum.add_later(totals);
        }
        sum
    }

    /// Returns its CPU time in some buckets. Samples come first, as they tell each second apart.
    pub fn cpu_seconds(&self, buckets: &Range<usize>) -> f64 {
        match self.sampled_cpu.sum(buckets).seconds {
            0.0 => self.totals(buckets).get(Counter::CpuTime).unwrap_or(0.0),
            seconds => seconds,
        }
    }

    /// Returns the seconds of those delays in some buckets that are wanted.
    pub fn delay_seconds(&self, buckets: &Range<usize>, wants: impl Fn(&Delay) -> bool) -> f64 {
        let wanted = self.delays.iter().filter(|(delay, _)| wants(delay));
        wanted.fold(0.0, |sum, (_, series)| sum + series.sum(buckets).seconds)
    }
}

/// All workloads of the hosts, in the window and before it.
pub struct Evidence {
    pub buckets: TimeBuckets,
    /// The part of the window that was recorded.
    pub asked: TimeSpan<UnixNs>,
    pub workloads: IndexMap<WorkloadId, WorkloadEvidence>,
    /// The seconds of each bucket in which a host's waits were recorded.
    pub waits_coverage: HashMap<HostName, Series>,
    pub has_counters: bool,
    pub has_waits: bool,
}

impl Evidence {
    /// Returns the buckets of the window in which a workload existed.
    pub fn asked_buckets(&self, workload: &WorkloadEvidence) -> Range<usize> {
        let mut parts = self.buckets.split(self.asked).map(|(index, _)| index);
        let first = parts.next().unwrap_or(0);
        let life = workload.life.clone().unwrap_or_default();
        let start = first.max(life.start);
        start..(parts.last().unwrap_or(first) + 1).min(life.end).max(start)
    }

    /// Returns the time of some buckets, within the window.
    pub fn span_of(&self, buckets: &Range<usize>) -> TimeSpan<UnixNs> {
        let from = self.buckets.start_of(buckets.start).max(self.asked.from);
        TimeSpan::new(from, self.buckets.start_of(buckets.end).min(self.asked.to).max(from))
    }

    fn in_window(&self) -> impl Iterator<Item = (&WorkloadId, &WorkloadEvidence)> {
        self.workloads.iter().filter(|(_, workload)| !self.asked_buckets(workload).is_empty())
    }

    /// Returns the workloads that were asked about.
    pub fn subjects(&self) -> Vec<Subject> {
        let to_subject = |(id, workload): (&WorkloadId, &WorkloadEvidence)| {
            let buckets = self.asked_buckets(workload);
            let counters = &workload.window_counters;
            let span = self.span_of(&buckets);
            let seconds = match counters.span {
                Some(_) => counters.seconds(),
                None => span.duration().as_secs_f64().max(0.001),
            };
            let threads_in =
                |wants: fn(&Delay) -> bool| workload.delay_seconds(&buckets, wants) / seconds;
            let counted = counters.totals.get(Counter::CpuTime).filter(|_| !counters.is_host);
            let steady_waits = workload.delays.iter().filter_map(|(delay, series)| match delay {
                Delay::Lock { function } | Delay::Io { function } => {
                    Some((function.clone()?, series.sum(&buckets).seconds / seconds))
                }
                _ => None,
            });
            Subject {
                id: id.clone(),
                image: workload.image.clone(),
                cores: counted.unwrap_or_else(|| workload.cpu_seconds(&buckets)) / seconds,
                totals: if counters.is_host { Totals::default() } else { counters.totals },
                runnable_threads: threads_in(|delay| matches!(delay, Delay::Runnable { .. })),
                steady_wait: steady_waits.max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0))),
            }
        };
        let mut subjects: Vec<Subject> =
            self.in_window().filter(|(_, workload)| workload.is_asked).map(to_subject).collect();
        subjects.sort_by(|a, b| b.cores.total_cmp(&a.cores).then_with(|| a.id.cmp(&b.id)));
        subjects
    }

    /// Returns those of the question's `names` that no workload in the window has.
    pub fn unmatched_names(&self, names: &[String]) -> Vec<String> {
        let is_matched = |index| self.in_window().any(|(_, it)| it.matched_names.contains(&index));
        let unmatched = names.iter().enumerate().filter(|&(index, _)| !is_matched(index));
        unmatched.map(|(_, name)| name.clone()).collect()
    }

    /// Returns the names of the workloads in the window.
    pub fn workload_names(&self) -> Vec<Arc<str>> {
        self.in_window().map(|(id, _)| id.name.clone()).collect()
    }

    /// Returns the share of each host's CPUs that was busy in the window.
    pub fn host_load(&self) -> Vec<(HostName, f64)> {
        let load_of = |(id, workload): (&WorkloadId, &WorkloadEvidence)| {
            let row = Some(&workload.window_counters).filter(|row| row.is_host)?;
            let capacity = row.totals.get(Counter::CpuLimit)? * row.seconds();
            let load = row.totals.get(Counter::CpuTime)? / capacity;
            load.is_finite().then(|| (id.host.clone(), load.min(1.0)))
        };
        self.workloads.iter().filter_map(load_of).collect()
    }
}

/// A [`Visitor`] that collects the [`Evidence`].
pub struct EvidenceCollector<'a> {
    everything: &'a Filter,
    /// The user's filter and names, which say whom the question is about.
    question: &'a Filter,
    names: &'a [String],
    buckets: TimeBuckets,
    counters: StatsCollector<'a>,
    window_counters: StatsCollector<'a>,
    workloads: IndexMap<WorkloadId, WorkloadEvidence>,
    waits_coverage: HashMap<HostName, Series>,

    // The rest is valid for the current segment only.
    context_workloads: IdCache<ContextId, Option<usize>>,
    /// The name of the function that waits in each stack.
    functions: HashMap<StackId, KeyValue>,
    /// The workload of each blocker.
    blockers: HashMap<ContextId, KeyValue>,
    /// The event whose samples are CPU time.
    clock: Option<crate::model::EventId>,
}

impl<'a> EvidenceCollector<'a> {
    /// Creates it for a scan with `everything`. `in_window` is the same, without the past.
    pub fn new(
        everything: &'a Filter,
        in_window: &'a Filter,
        question: &'a Filter,
        names: &'a [String],
        buckets: TimeBuckets,
    ) -> Self {
        Self {
            everything,
            question,
            names,
            buckets,
            counters: StatsCollector::new(everything, &STATS_KEYS, Some(buckets)),
            window_counters: StatsCollector::new(in_window, &STATS_KEYS, None),
            workloads: IndexMap::new(),
            waits_coverage: HashMap::default(),
            context_workloads: IdCache::default(),
            functions: HashMap::default(),
            blockers: HashMap::default(),
            clock: None,
        }
    }

    /// Returns the evidence for a window of which `asked` was recorded.
    pub fn finish(self, asked: TimeSpan<UnixNs>) -> Evidence {
        let mut workloads = self.workloads;
        let has_counters = self.counters.has_counters();
        let id_of = |row: &StatsRow| {
            Some(WorkloadId { host: row.values[0].clone(), name: row.values[1].clone()? })
        };
        for row in self.counters.finish() {
            let Some(workload) = id_of(&row).and_then(|id| workloads.get_mut(&id)) else {
                continue;
            };
            let kills = row.kills.iter().map(|kill| self.buckets.index_of(kill.time));
            for bucket in row.timeline.keys().copied().chain(kills) {
                workload.was_alive_in(bucket);
            }
            // The root's counters are the host's, and say nothing about the tasks in it.
            if !row.is_host {
                workload.counters = row;
            }
        }
        for row in self.window_counters.finish() {
            if let Some(workload) = id_of(&row).and_then(|id| workloads.get_mut(&id)) {
                workload.window_counters = row;
            }
        }
        let has_waits = !self.waits_coverage.is_empty();
        let (buckets, waits_coverage) = (self.buckets, self.waits_coverage);
        Evidence { buckets, asked, workloads, waits_coverage, has_counters, has_waits }
    }

    /// Adds or updates the workload of a task or a cgroup, and returns its position.
    fn upsert(&mut self, segment: &Segment, subject: TaskOrCgroup<'_>) -> Option<usize> {
        let labels = segment.labels(subject);
        let id = WorkloadId { host: segment.host().clone(), name: labels.workload.clone()? };
        let entry = self.workloads.entry(id);
        let index = entry.index();
        let workload = entry.or_default();
        workload.image = labels.image.clone().or(workload.image.take());
        let is_named = |name: &String| {
            NAME_KEYS.into_iter().any(|key| matches_pattern(name, key, segment, subject))
                || labels
                    .workload
                    .as_deref()
                    .and_then(|path| path.strip_suffix(name))
                    .is_some_and(|rest| rest.starts_with('/') && rest.ends_with('/'))
        };
        if self.question.matches(segment, subject) {
            let named = (0..self.names.len()).filter(|&index| is_named(&self.names[index]));
            workload.matched_names.extend(named);
            workload.is_asked = self.names.is_empty() || !workload.matched_names.is_empty();
        }
        Some(index)
    }

    fn workload_of(&mut self, segment: &Segment, id: ContextId) -> Option<&mut WorkloadEvidence> {
        let index = self.context_workloads.get(segment, id).unwrap_or_else(|| {
            let index = self.upsert(segment, TaskOrCgroup::Task(segment.context(id)));
            self.context_workloads.insert(segment, id, index);
            index
        });
        Some(&mut self.workloads[index?])
    }

    /// Returns the kind of a wait, unless it is idle.
    fn delay_of(&mut self, segment: &Segment, wait: &WaitContext, stack: StackId) -> Option<Delay> {
        let place = WaitPlace::of_wait(segment, wait, stack);
        let mut function = || {
            self.functions.entry(stack).or_insert_with(|| describe_place(segment, stack)).clone()
        };
        match wait.state {
            _ if place.idleness(wait) != Idleness::Busy => None,
            WaitState::RUNNABLE => {
                let blocker = self.blockers.entry(wait.blocker);
                Some(Delay::Runnable {
                    blocker: blocker.or_insert_with(|| segment.workload_of(wait.blocker)).clone(),
                })
            }
            WaitState::THROTTLED => Some(Delay::Throttled),
            WaitState::DISK => Some(Delay::Disk { function: function() }),
            WaitState::IO if place != WaitPlace::Lock => Some(Delay::Io { function: function() }),
            _ => Some(Delay::Lock { function: function() }),
        }
    }
}

impl Delay {
    fn without_name(self) -> Self {
        match self {
            Self::Runnable { .. } => Self::Runnable { blocker: None },
            Self::Throttled => Self::Throttled,
            Self::Disk { .. } => Self::Disk { function: None },
            Self::Lock { .. } => Self::Lock { function: None },
            Self::Io { .. } => Self::Io { function: None },
        }
    }
}

impl JoinableVisitor for EvidenceCollector<'_> {
    fn join(&mut self, later: Self, events: &[EventIndex]) {
        self.counters.join(later.counters, events);
        self.window_counters.join(later.window_counters, events);
        for (id, workload) in later.workloads {
            self.workloads.entry(id).or_default().add_later(workload);
        }
        for (host, series) in later.waits_coverage {
            self.waits_coverage.entry(host).or_default().add_series(&series);
        }
    }
}

impl Visitor for EvidenceCollector<'_> {
    const WANTS_COUNTERS: bool = true;
    const WANTS_WAITS: bool = true;
    const WANTS_STACK_FACTS: bool = false;

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.context_workloads.reset(segment);
        self.functions.clear();
        self.blockers.clear();
        self.clock = segment.events().iter().find(|event| event.is_clock()).map(|event| event.id);
        for cgroup in segment.cgroups() {
            self.upsert(segment, TaskOrCgroup::Cgroup(cgroup.id));
        }
        self.counters.begin_segment(segment)?;
        self.window_counters.begin_segment(segment)
    }

    fn on_observations(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        observations: &Observations,
    ) -> Result<()> {
        self.counters.on_observations(segment, header, observations)?;
        self.window_counters.on_observations(segment, header, observations)?;
        let window = self.everything.window;
        if let Some(span) = window.clip(header.wall_span()).filter(|_| segment.has_waits()) {
            let coverage = self.waits_coverage.entry(segment.host().clone()).or_default();
            for (bucket, part) in self.buckets.split(span) {
                coverage.add_estimate(bucket, part.duration().as_secs_f64());
            }
        }
        for wait in &observations.waits.rows {
            let time = wait.time.to_unix(header.wall_offset);
            let id = wait.context.as_context();
            let Some(context) = segment.wait(id).filter(|_| window.contains(time)) else {
                continue;
            };
            let delay = self.delay_of(segment, context, wait.stack);
            let bucket = self.buckets.index_of(time);
            let Some(workload) = self.workload_of(segment, id) else { continue };
            workload.was_alive_in(bucket);
            if let Some(delay) = delay {
                workload.series_of(delay).add_estimates(
                    bucket,
                    wait.weight.as_secs_f64(),
                    wait.count.into(),
                );
            }
        }
        Ok(())
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let bucket = self.buckets.index_of(sample.wall_time);
        if Some(sample.event) == self.clock
            && let Some(workload) = self.workload_of(segment, sample.encoded.context)
        {
            workload.was_alive_in(bucket);
            workload.sampled_cpu.add_estimates(
                bucket,
                sample.encoded.period as f64 / 1e9,
                sample.count,
            );
        }
        Ok(())
    }
}
