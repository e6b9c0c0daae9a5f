//! What a scan learns about the recordings themselves: what they cover, and what they lack.
//!
//! The [`ScanSummary`] has an [`EventSummary`] for each event, a [`HostCoverage`] for each host,
//! and lists of [`WallGap`]s, damaged files and [`Notice`]s. It holds no text for users;
//! `view::losses` words it.

use super::coverage::Coverage;
use super::symbols::StackFacts;
use super::{HostCoverage, HostName, ManagedStatus, WallGap};
use crate::format::records::{CallGraphKind, EventInfo, SegmentHeader};
use crate::format::{Damage, WAITS_EVENT};
use crate::model::{Cause, TimeSpan, Truncation, UnixNs, nanos};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// Beyond this many damaged parts of one file, the rest count as one.
const MAX_DAMAGE_ENTRIES: usize = 2000;
/// How many notices are kept of the kinds of which there can be any number.
const MAX_NOTICES: usize = 100;

/// The position of an event in a list that spans segments, such as [`ScanSummary::events`].
///
/// Events of the same name are one event, whatever their ids in their segments are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EventIndex(pub u32);

impl EventIndex {
    /// Returns it as an index into a slice.
    #[inline]
    pub fn as_usize(self) -> usize {
        self.0 as usize
    }
}

/// The least and the greatest period of some samples. The default is that of no samples.
#[derive(Clone, Copy, Debug)]
pub struct PeriodRange {
    min: u64,
    max: u64,
}

impl Default for PeriodRange {
    fn default() -> Self {
        Self { min: u64::MAX, max: 0 }
    }
}

impl PeriodRange {
    /// Adds the period of one sample.
    #[inline]
    pub fn add(&mut self, period: u64) {
        self.min = self.min.min(period);
        self.max = self.max.max(period);
    }

    /// Returns whether the periods are not all equal.
    #[cfg(feature = "export")]
    fn varies(self) -> bool {
        self.min < self.max
    }
}

/// How one event was sampled, and how many of its samples were read and lost.
#[derive(Clone, Debug, Default)]
pub struct EventSummary {
    pub name: Arc<str>,
    /// Whether its periods are nanoseconds of CPU time.
    pub is_clock: bool,
    /// Whether its samples are waits, whose periods are estimated nanoseconds of waiting.
    pub is_waits: bool,
    /// Samples a second, or zero if it was opened with a period.
    pub frequency: u64,
    /// The period of every sample, or zero if it varies.
    pub period: u64,
    pub call_graph: CallGraphKind,
    /// The count of its samples that passed the filter.
    pub samples: u64,
    /// How many of those have a stack that does not reach the start of its thread, by cause.
    pub truncations: BTreeMap<Truncation, u64>,
    /// How many of them are in a runtime, by whether they have its frames.
    pub managed: BTreeMap<ManagedStatus, u64>,
    /// The periods of the samples that passed the filter.
    pub periods: PeriodRange,
    pub losses: BTreeMap<Cause, u64>,
}

/// The counts of some samples of one event.
#[derive(Default)]
pub struct SampleTally {
    samples: u64,
    periods: PeriodRange,
    /// Indexed by the code of a [`Truncation`]. Codes of later releases count as unknown.
    truncations: [u64; 32],
    managed: BTreeMap<ManagedStatus, u64>,
    has_late_names: bool,
}

impl SampleTally {
    /// Counts `count` samples whose periods add up to `period`. `stack` has no truncation unless
    /// their event has stacks.
    #[inline]
    pub fn add(&mut self, count: u64, period: u64, stack: StackFacts) {
        self.samples += count;
        self.periods.add(if count > 1 { period / count } else { period });
        self.has_late_names |= stack.has_late_names;
        if let Some(status) = stack.managed {
            *self.managed.entry(status).or_default() += count;
        }
        if let Some(Truncation(code)) = stack.truncation {
            let index = Some(usize::from(code)).filter(|&index| index < self.truncations.len());
            self.truncations[index.unwrap_or(0)] += count;
        }
    }

    /// Notes that `count` of its samples have stacks that are incomplete for an unknown cause.
    pub fn add_incomplete(&mut self, count: u64) {
        self.truncations[0] += count;
    }
}

impl EventSummary {
    /// Returns whether its periods are nanoseconds.
    pub fn counts_time(&self) -> bool {
        self.is_clock || self.is_waits
    }

    /// Returns whether counts of its samples would not have the proportions of their periods.
    #[cfg(feature = "export")]
    pub fn has_unequal_samples(&self) -> bool {
        self.is_waits || self.periods.varies()
    }

    /// Returns how many of its samples have a stack that does not reach the start of its thread.
    pub fn incomplete_stacks(&self) -> u64 {
        self.truncations.values().sum()
    }

    /// Returns how many of its samples were taken and are not in the recording.
    pub fn lost_samples(&self) -> u64 {
        count_lost_samples(&self.losses)
    }
}

fn add_counts<K: Ord>(sums: &mut BTreeMap<K, u64>, counts: BTreeMap<K, u64>) {
    for (key, count) in counts {
        let sum = sums.entry(key).or_default();
        *sum = sum.saturating_add(count);
    }
}

fn count_lost_samples(losses: &BTreeMap<Cause, u64>) -> u64 {
    losses
        .iter()
        .filter(|(cause, _)| cause.loses_samples())
        .fold(0, |sum, (_, &count)| sum.saturating_add(count))
}

/// Something that a user should know about the inputs, and that is no loss, gap or damage.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    /// The recorder's own words for something that it could not see.
    FromRecorder(String),
    /// A file was deleted from its store after it had been listed.
    FileExpired { name: String },
    /// The same segment is in the inputs more than once.
    DuplicateSegment,
    /// Some names come from a perf map that was written long after their samples.
    LateJitNames,
    /// Some tasks' cgroups were read from /proc, because the kernel reported none.
    CgroupsFromProc,
    /// The wall clock was set, or the host was suspended. The times are whole seconds.
    ClockStep { from: UnixNs, to: UnixNs, is_backward: bool },
    /// A workload reached its CPU limit in `periods` of `of`.
    Throttled { workload: Arc<str>, periods: u64, of: u64 },
    /// The kernel killed processes of a workload for lack of memory.
    OomKills { workload: Arc<str>, count: u64 },
    /// More workloads were throttled or had OOM kills than have a notice.
    MoreHardships,
    /// This time has been thinned to steps of this length.
    Thinned { from: UnixNs, to: UnixNs, step: Duration },
    /// No waits were looked for during this much time.
    WaitsMissed(Duration),
    /// Idle waits were left out.
    IdleWaitsLeftOut(Duration),
    /// There were more distinct stacks than fit in memory, so some samples lack frames.
    TooManyStacks { samples: u64 },
    /// A flame graph leaves out wider frames than it usually does.
    #[cfg_attr(not(feature = "export"), expect(dead_code))]
    NarrowFramesLeftOut { hundredths_of_percent: u64 },
    /// A Parquet directory has a part of this much thinned time already, and gets no more of it.
    #[cfg_attr(not(feature = "export"), expect(dead_code))]
    PartlyExported(Duration),
    /// A Parquet directory of the first release has got thinned samples.
    #[cfg_attr(not(feature = "export"), expect(dead_code))]
    NoColumnForCounts,
    /// An export lacks the samples of events whose definitions are damaged.
    #[cfg_attr(not(feature = "export"), expect(dead_code))]
    UndefinedEventsLeftOut { samples: u64 },
}

/// The size of one file, and what is wrong with it.
#[derive(Clone, Debug, Default)]
pub struct FileCondition {
    pub size: u64,
    /// Whether a segment was not closed: it is still being written, or its writer was killed.
    pub is_unfinished: bool,
    /// Whether it ends in the middle of a chunk.
    pub is_cut: bool,
    pub damage: Vec<Damage>,
}

impl FileCondition {
    /// Adds to the list of damage, which stays sorted. Neighbouring entries are joined.
    pub fn add_damage(&mut self, damage: Damage) {
        let is_full = self.damage.len() >= MAX_DAMAGE_ENTRIES;
        let position = self.damage.partition_point(|other| other.offset <= damage.offset);
        let has_it = |known: &Damage| {
            damage.size > 0 && known.offset + known.size >= damage.offset + damage.size
        };
        if self.damage[..position].last().is_some_and(has_it) {
            return;
        }
        if is_full {
            self.damage[position.saturating_sub(1)].size += damage.size;
            return;
        }
        self.damage.insert(position, damage);
        self.damage.dedup_by(|next, previous| {
            let touches = previous.offset + previous.size == next.offset;
            if touches {
                previous.size += next.size;
            }
            touches
        });
    }
}

/// A range of a named file that could not be used.
#[derive(Clone, Debug)]
pub struct FileDamage {
    pub file_name: String,
    pub damage: Damage,
}

/// The totals of one scan, within its filter's time window.
#[derive(Clone, Debug, Default)]
pub struct ScanSummary {
    /// The events that passed the filter, in the order in which they were met.
    pub events: Vec<EventSummary>,
    /// The losses that belong to no one event.
    pub other_losses: BTreeMap<Cause, u64>,
    /// The hosts that passed the filter, and whose spans overlap the window.
    pub hosts: BTreeMap<HostName, HostCoverage>,
    /// In the order of their starts.
    pub gaps: Vec<WallGap>,
    pub damage: Vec<FileDamage>,
    /// The names of the files that are [unfinished](FileCondition::is_unfinished).
    pub unfinished_files: Vec<String>,
    /// The names of those among them that end in the middle of a chunk.
    pub cut_files: Vec<String>,
    pub notices: BTreeSet<Notice>,
    /// The first segment header of each run of the recorder.
    pub runs: Vec<SegmentHeader>,
    /// The longest time between two readings of the counters, if any were read.
    pub stats_interval: Option<Duration>,
    pub has_waits: bool,
    /// The time that is thinned, by the length of its steps.
    pub thinned: BTreeMap<Duration, TimeSpan<UnixNs>>,
    pub files: u64,
    pub segments: u64,
    pub bytes: u64,
    recorded: Duration,
}

impl ScanSummary {
    /// Returns the span from the first time of any host to the last.
    pub fn span(&self) -> Option<TimeSpan<UnixNs>> {
        self.hosts.values().map(|host| host.span).reduce(TimeSpan::union)
    }

    /// Returns the time in which any of the events was recorded on any of the hosts.
    pub fn duration(&self) -> Duration {
        self.recorded
    }

    /// Returns `period` for each nanosecond in which `event` was recorded on `host`. For a clock,
    /// that is a number of CPUs. It returns `None` if no time was recorded.
    pub fn rate(&self, host: &HostName, event: EventIndex, period: u64) -> Option<f64> {
        let recorded_ns = nanos(*self.hosts.get(host)?.event_durations.get(&event)?);
        (recorded_ns > 0).then(|| period as f64 / recorded_ns as f64)
    }

    /// Returns whether more than one host is known by its name.
    pub fn has_several_hosts(&self) -> bool {
        self.hosts.keys().flatten().count() > 1
    }

    /// Returns how many samples of all events passed the filter.
    pub fn samples(&self) -> u64 {
        self.events.iter().map(|event| event.samples).sum()
    }

    /// Returns how many samples of all events were taken and are not in the recording.
    pub fn lost_samples(&self) -> u64 {
        let others = count_lost_samples(&self.other_losses);
        self.events.iter().map(EventSummary::lost_samples).fold(others, u64::saturating_add)
    }

    /// Returns the names of [`Self::events`], in the same order.
    pub fn event_names(&self) -> Vec<Arc<str>> {
        self.events.iter().map(|event| event.name.clone()).collect()
    }

    /// Appends an event that has no samples yet, and returns its index.
    pub fn add_event(&mut self, name: Arc<str>, info: &EventInfo) -> EventIndex {
        self.events.push(EventSummary {
            name,
            is_clock: info.is_clock(),
            is_waits: info.id == WAITS_EVENT,
            frequency: info.frequency,
            period: info.period,
            call_graph: info.call_graph,
            ..EventSummary::default()
        });
        EventIndex(self.events.len() as u32 - 1)
    }

    /// Counts samples of an event.
    pub fn add_samples(&mut self, event: EventIndex, tally: &SampleTally) {
        let event = &mut self.events[event.as_usize()];
        event.samples += tally.samples;
        event.periods.min = event.periods.min.min(tally.periods.min);
        event.periods.max = event.periods.max.max(tally.periods.max);
        for (code, &count) in (0..).zip(&tally.truncations).filter(|(_, count)| **count > 0) {
            // A callchain needs no stored cause, because it has only this one.
            let cause = match Truncation(code) {
                Truncation::UNKNOWN if event.call_graph == CallGraphKind::FRAME_POINTER => {
                    Truncation::NO_FRAME_POINTER
                }
                cause => cause,
            };
            *event.truncations.entry(cause).or_default() += count;
        }
        for (&status, count) in &tally.managed {
            *event.managed.entry(status).or_default() += count;
        }
        if tally.has_late_names {
            self.add_notice(Notice::LateJitNames);
        }
    }

    /// Counts a loss, of one event or of none in particular.
    pub fn add_loss(&mut self, event: Option<EventIndex>, cause: Cause, count: u64) {
        let losses = match event {
            Some(event) => &mut self.events[event.as_usize()].losses,
            None => &mut self.other_losses,
        };
        let total = losses.entry(cause).or_default();
        *total = total.saturating_add(count);
    }

    /// Notes time that is thinned to steps of this length.
    pub fn add_thinned(&mut self, step: Duration, span: TimeSpan<UnixNs>) {
        let known = self.thinned.entry(step).or_insert(span);
        *known = known.union(span);
    }

    /// Adds the counts of a scan of later segments, but for its runs. `events` has the index here
    /// for each of its events, and those that are new must be the next ones in turn.
    pub fn join(&mut self, later: Self, events: &[EventIndex]) {
        for (event, index) in later.events.into_iter().zip(events) {
            let Some(own) = self.events.get_mut(index.as_usize()) else {
                self.events.push(event);
                continue;
            };
            own.samples += event.samples;
            own.periods.min = own.periods.min.min(event.periods.min);
            own.periods.max = own.periods.max.max(event.periods.max);
            add_counts(&mut own.truncations, event.truncations);
            add_counts(&mut own.managed, event.managed);
            add_counts(&mut own.losses, event.losses);
        }
        add_counts(&mut self.other_losses, later.other_losses);
        for notice in later.notices {
            self.add_notice(notice);
        }
        for (step, span) in later.thinned {
            self.add_thinned(step, span);
        }
        self.stats_interval = self.stats_interval.max(later.stats_interval);
        self.has_waits |= later.has_waits;
        self.segments += later.segments;
    }

    /// Sets the recorded time and the gaps.
    pub fn set_coverage(&mut self, coverage: Coverage) {
        self.hosts = coverage.hosts;
        self.recorded = coverage.recorded;
        self.gaps = coverage.gaps;
    }

    /// Adds a notice, unless it is there already or there are too many like it.
    pub fn add_notice(&mut self, notice: Notice) {
        let is_one_of_many = matches!(
            notice,
            Notice::FromRecorder(_) | Notice::FileExpired { .. } | Notice::ClockStep { .. }
        );
        if !is_one_of_many || self.notices.len() < MAX_NOTICES {
            self.notices.insert(notice);
        }
    }

    /// Adds a run of the recorder and its notices, from the header of its first segment.
    pub fn add_run(&mut self, header: &SegmentHeader) {
        for notice in &header.notices {
            self.add_notice(Notice::FromRecorder(notice.clone()));
        }
        self.runs.push(header.clone());
    }

    /// Counts a file that has been read to its end.
    pub fn add_file(&mut self, name: &str, condition: FileCondition) {
        self.files += 1;
        self.bytes += condition.size;
        if condition.is_unfinished {
            self.unfinished_files.push(name.into());
        }
        self.cut_files.extend(condition.is_cut.then(|| name.into()));
        for damage in condition.damage {
            self.damage.push(FileDamage { file_name: name.into(), damage });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_sideband_records_and_worse_stacks_are_not_lost_samples() {
        let mut summary = ScanSummary::default();
        let event = summary.add_event("cpu-clock".into(), &EventInfo::default());
        summary.add_loss(Some(event), Cause::RING, 3);
        summary.add_loss(Some(event), Cause::UNWINDING, 100);
        summary.add_loss(None, Cause::QUEUE, 4);
        summary.add_loss(None, Cause::METADATA, 100);
        assert_eq!(summary.lost_samples(), 7);
    }
}
