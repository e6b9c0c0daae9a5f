//! Adding up cgroups' counters by workload: the query of `stats`, and a part of `why` and `top`.
//!
//! The [`StatsCollector`] adds up each cgroup's rows in a window. The kernel's counters include a
//! cgroup's descendants, so `groups` then combines the cgroups without counting any twice.

mod groups;
mod totals;

pub use totals::Totals;

use super::{Detail, Filter, JoinableVisitor, Key, KeyValue, SampleRef, TimeBuckets, Visitor};
use crate::error::Result;
use crate::format::records::OomKill;
use crate::format::{CgroupId, ChunkHeader, CounterRow, Observations, SegmentIndex};
use crate::model::{Counter, Pid, TimeSpan, UnixNs};
use crate::reader::{EventIndex, HostName, Segment, SpanSet, TaskOrCgroup, describe_place};
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// The most OOM kills of one cgroup whose details are kept. All are counted.
const MAX_KILLS: usize = 100;
/// Consecutive intervals can be this far apart on the wall clock, as each chunk has its own offset.
const MAX_CLOCK_JITTER: Duration = Duration::from_millis(10);

/// One OOM kill, with names.
#[derive(Clone, Debug)]
pub struct NamedKill {
    pub time: UnixNs,
    pub pid: Option<Pid>,
    pub comm: KeyValue,
    pub allocator_comm: KeyValue,
    pub allocator_workload: KeyValue,
    /// The function of the program's own that was allocating.
    pub function: KeyValue,
}

/// The counters of one cgroup, or of all that have the same value for each key.
#[derive(Clone, Debug, Default)]
pub struct StatsRow {
    /// One for each key, in the order of the keys.
    pub values: Vec<KeyValue>,
    /// Whether it is the root cgroup, whose counters are those of the whole host.
    pub is_host: bool,
    /// The part of the window in which it has counters.
    pub span: Option<TimeSpan<UnixNs>>,
    /// The parts of that for which it has them. A gap in the recording is not among them.
    pub covered: SpanSet,
    pub totals: Totals,
    /// By the index of the time bucket. Those in which it has no counters are absent.
    pub timeline: BTreeMap<usize, Totals>,
    /// Oldest first.
    pub kills: Vec<NamedKill>,
    /// The path of the cgroup whose CPU limit applies, if that is an ancestor's.
    pub limited_by: KeyValue,
}

impl StatsRow {
    /// Returns the seconds that its totals are for. That is never zero, so that it can divide.
    pub fn seconds(&self) -> f64 {
        self.covered.duration().as_secs_f64().max(0.001)
    }
}

/// What is the same for one cgroup in all segments.
#[derive(PartialEq, Eq, Hash)]
struct CgroupIdentity {
    host: HostName,
    boot_id: String,
    kernel_id: Option<u64>,
    path: KeyValue,
}

/// What has been added up for one cgroup.
struct CgroupStats {
    host: HostName,
    path: Arc<str>,
    /// Whether it is no container, unit or job, and no task has been seen in it.
    is_bare: bool,
    row: StatsRow,
    /// The kills that the tracepoint has reported, which may be more than its counter has.
    kill_count: u64,
}

/// A [`Visitor`] that adds up the counters of the cgroups that a filter accepts.
pub struct StatsCollector<'a> {
    filter: &'a Filter,
    keys: Vec<Key>,
    buckets: Option<TimeBuckets>,
    cgroups: Vec<CgroupStats>,
    /// Indexed like `cgroups`.
    indices: IndexSet<CgroupIdentity, foldhash::fast::RandomState>,
    has_counters: bool,

    // The rest is valid for the current segment only.
    /// The position in `cgroups`, or `None` for one that the filter rejects.
    segment_indices: HashMap<CgroupId, Option<usize>>,
    /// The cgroups that have tasks, and those that have a task that the filter accepts.
    with_tasks: Option<(HashSet<CgroupId>, HashSet<CgroupId>)>,
}

impl<'a> StatsCollector<'a> {
    /// Creates it for a scan with `filter`. The keys must be those of cgroups.
    pub fn new(filter: &'a Filter, keys: &[Key], buckets: Option<TimeBuckets>) -> Self {
        Self {
            filter,
            keys: keys.into(),
            buckets,
            cgroups: Vec::new(),
            indices: IndexSet::default(),
            has_counters: false,
            segment_indices: HashMap::default(),
            with_tasks: None,
        }
    }

    /// Returns whether any segment so far was recorded with counters.
    pub fn has_counters(&self) -> bool {
        self.has_counters
    }

    /// Returns one row for each combination of the keys' values, the busiest first.
    pub fn finish(self) -> Vec<StatsRow> {
        groups::combine(self.cgroups, &self.keys)
    }

    /// Returns the sums of a cgroup, unless the filter rejects it.
    fn stats_of(&mut self, segment: &Segment, id: CgroupId) -> Option<&mut CgroupStats> {
        if !self.segment_indices.contains_key(&id) {
            let index = self.upsert(segment, id);
            self.segment_indices.insert(id, index);
        }
        Some(&mut self.cgroups[self.segment_indices[&id]?])
    }

    fn upsert(&mut self, segment: &Segment, id: CgroupId) -> Option<usize> {
        let filter = self.filter;
        let (with_tasks, with_matches) = self.with_tasks.get_or_insert_with(|| {
            let tasks = segment.contexts().iter().filter(|task| task.pid.is_some());
            let matching = tasks.clone().filter(|task| {
                filter.has_task_filter() && filter.matches(segment, TaskOrCgroup::Task(task))
            });
            (tasks.map(|task| task.cgroup).collect(), matching.map(|task| task.cgroup).collect())
        });
        let subject = TaskOrCgroup::Cgroup(id);
        let path = segment.cgroup_path(id)?;
        // The root's counters are the host's, and not those of the tasks in it.
        if !filter.matches(segment, subject) && (&*path == "/" || !with_matches.contains(&id)) {
            return None;
        }
        let identity = CgroupIdentity {
            host: segment.host().clone(),
            boot_id: segment.header().boot_id.clone(),
            kernel_id: segment.cgroup(id)?.kernel_id,
            path: Some(path.clone()),
        };
        let (index, is_new) = self.indices.insert_full(identity);
        if is_new {
            let row = StatsRow { is_host: &*path == "/", ..StatsRow::default() };
            let (host, path) = (segment.host().clone(), path.clone());
            self.cgroups.push(CgroupStats { host, path, is_bare: true, row, kill_count: 0 });
        }
        let stats = &mut self.cgroups[index];
        // A container's names can come later than its first counters.
        stats.row.values = self.keys.iter().map(|key| key.task_value(segment, subject)).collect();
        let is_named_by_path = segment.labels(subject).workload.as_ref() == Some(&path);
        stats.is_bare &= is_named_by_path && !with_tasks.contains(&id);
        Some(index)
    }

    fn add_row(&mut self, segment: &Segment, header: &ChunkHeader, row: &CounterRow) {
        let (window, buckets) = (self.filter.window, self.buckets);
        let whole = row.span.to_unix(header.wall_offset);
        let Some(part) = window.clip(whole) else { return };
        let Some(stats) = self.stats_of(segment, row.cgroup) else { return };
        let share_of = |part: TimeSpan<UnixNs>| match whole.duration().is_zero() {
            true => 1.0,
            false => part.duration().div_duration_f64(whole.duration()),
        };
        // A cgroup is read at the instant of a kill, so its kills are at the end of its interval.
        let has_end = window.contains(whole.to);
        stats.row.totals.add_interval(&row.counters, share_of(part), has_end);
        stats.row.span = Some(stats.row.span.map_or(part, |span| span.union(part)));
        stats.row.covered.add_joining(part, MAX_CLOCK_JITTER);
        for (index, part) in buckets.iter().flat_map(|buckets| buckets.split(part)) {
            let totals = stats.row.timeline.entry(index).or_default();
            totals.add_interval(&row.counters, share_of(part), has_end && part.to == whole.to);
        }
        if let Some(level) = row.counters.get(Counter::LimitLevel) {
            let ancestor = stats.path.rmatch_indices('/').nth((level as usize).wrapping_sub(1));
            stats.row.limited_by = ancestor.map(|(slash, _)| stats.path[..slash].into());
        }
    }

    fn add_kill(&mut self, segment: &Segment, header: &ChunkHeader, kill: &OomKill) {
        let time = kill.time.to_unix(header.wall_offset);
        let (victim, allocator) = (segment.context(kill.victim), segment.context(kill.allocator));
        if self.filter.window.contains(time)
            && let Some(stats) = self.stats_of(segment, victim.cgroup)
        {
            stats.kill_count += 1;
            stats.is_bare = false;
            if stats.row.kills.len() < MAX_KILLS {
                stats.row.kills.push(NamedKill {
                    time,
                    pid: victim.pid,
                    comm: segment.comm(victim.comm),
                    allocator_comm: segment.comm(allocator.comm),
                    allocator_workload: segment
                        .labels(TaskOrCgroup::Task(allocator))
                        .workload
                        .clone(),
                    function: describe_place(segment, kill.stack),
                });
            }
        }
    }
}

impl CgroupStats {
    /// Adds what has been added up for the same cgroup in later segments.
    fn add_later(&mut self, later: Self) {
        let (row, other) = (&mut self.row, later.row);
        self.is_bare &= later.is_bare;
        self.kill_count += later.kill_count;
        row.values = other.values;
        row.span = row.span.into_iter().chain(other.span).reduce(TimeSpan::union);
        for span in other.covered.iter() {
            row.covered.add_joining(span, MAX_CLOCK_JITTER);
        }
        if other.totals.get(Counter::LimitLevel).is_some() {
            row.limited_by = other.limited_by;
        }
        row.totals.add_later(&other.totals);
        for (index, totals) in other.timeline {
            row.timeline.entry(index).or_default().add_later(&totals);
        }
        row.kills.extend(other.kills);
        row.kills.truncate(MAX_KILLS);
    }
}

impl JoinableVisitor for StatsCollector<'_> {
    fn join(&mut self, later: Self, _: &[EventIndex]) {
        self.has_counters |= later.has_counters;
        for (identity, stats) in later.indices.into_iter().zip(later.cgroups) {
            match self.indices.insert_full(identity) {
                (index, false) => self.cgroups[index].add_later(stats),
                (_, true) => self.cgroups.push(stats),
            }
        }
    }
}

impl Visitor for StatsCollector<'_> {
    const WANTS_SAMPLES: bool = false;
    const WANTS_COUNTERS: bool = true;

    fn detail(&self, _: &SegmentIndex) -> Detail {
        Detail::KillStacks
    }

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.segment_indices.clear();
        self.with_tasks = None;
        self.has_counters |= segment.stats_interval().is_some();
        Ok(())
    }

    fn on_observations(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        observations: &Observations,
    ) -> Result<()> {
        for row in &observations.counters {
            self.add_row(segment, header, row);
        }
        for kill in &observations.oom_kills {
            self.add_kill(segment, header, kill);
        }
        Ok(())
    }

    fn on_sample(&mut self, _: &Segment, _: &SampleRef<'_>) -> Result<()> {
        Ok(())
    }
}
