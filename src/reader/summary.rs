//! What a scan learns about the recordings themselves: what they cover, and what they lack.
//!
//! The [`ScanSummary`] has an [`EventSummary`] for each event, and lists of [`WallGap`]s, damaged
//! files and [`Notice`]s. It holds no text for users; `view::losses` words it.

use crate::format::Damage;
use crate::format::records::{CallGraphKind, EventInfo, SegmentHeader};
use crate::model::{Cause, CpuId, TimeSpan, UnixNs, nanos};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// Beyond this many gaps, a new one is joined to the last of its cause even if they do not touch.
const MAX_SEPARATE_GAPS: usize = 1000;
/// Gaps of one cause and CPU that are no further apart than this are one gap.
const MAX_JOINED_GAP_DISTANCE: Duration = Duration::from_millis(1);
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

/// How one event was sampled, and how many of its samples were read and lost.
#[derive(Clone, Debug, Default)]
pub struct EventSummary {
    pub name: Arc<str>,
    /// Whether its periods are nanoseconds of CPU time.
    pub is_clock: bool,
    /// Samples a second, or zero if it was opened with a period.
    pub frequency: u64,
    /// The period of every sample, or zero if it varies.
    pub period: u64,
    pub call_graph: CallGraphKind,
    /// The count of its samples that passed the filter.
    pub samples: u64,
    /// How many of those have a stack that does not reach the start of its thread.
    pub incomplete_stacks: u64,
    pub losses: BTreeMap<Cause, u64>,
}

impl EventSummary {
    /// Returns how many of its samples were taken and are not in the recording.
    pub fn lost_samples(&self) -> u64 {
        count_lost_samples(&self.losses)
    }
}

fn count_lost_samples(losses: &BTreeMap<Cause, u64>) -> u64 {
    losses
        .iter()
        .filter(|(cause, _)| cause.loses_samples())
        .fold(0, |sum, (_, &count)| sum.saturating_add(count))
}

/// A [`Gap`](crate::model::Gap) with its times on the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WallGap {
    pub span: TimeSpan<UnixNs>,
    pub cause: Cause,
    /// `None` if it concerns all CPUs.
    pub cpu: Option<CpuId>,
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

/// A range of a named file that could not be used.
#[derive(Clone, Debug)]
pub struct FileDamage {
    pub file_name: String,
    pub damage: Damage,
}

/// The totals of one scan, within its filter's time window. Only its methods change it.
#[derive(Clone, Debug, Default)]
pub struct ScanSummary {
    /// The events that passed the filter, in the order in which they were met.
    pub events: Vec<EventSummary>,
    /// The losses that belong to no one event.
    pub other_losses: BTreeMap<Cause, u64>,
    pub gaps: Vec<WallGap>,
    pub damage: Vec<FileDamage>,
    /// The names of the files that are [unfinished](FileCondition::is_unfinished).
    pub unfinished_files: Vec<String>,
    /// Whether one of those ends in the middle of a chunk.
    pub has_cut_file: bool,
    pub notices: BTreeSet<Notice>,
    /// The first segment header of each run of the recorder.
    pub runs: Vec<SegmentHeader>,
    pub files: u64,
    pub segments: u64,
    pub bytes: u64,
    /// The times that the chunks cover, sorted and without overlaps.
    covered: Vec<TimeSpan<UnixNs>>,
}

impl ScanSummary {
    /// Returns the span from the first recorded time to the last.
    pub fn span(&self) -> Option<TimeSpan<UnixNs>> {
        Some(TimeSpan::new(self.covered.first()?.from, self.covered.last()?.to))
    }

    /// Returns the time that was recorded: what the chunks cover, less what the disk lost.
    pub fn duration(&self) -> Duration {
        let mut recorded_ns = 0_u64;
        for span in &self.covered {
            recorded_ns = recorded_ns.saturating_add(nanos(span.duration()));
        }
        for gap in self.gaps.iter().filter(|gap| gap.cause == Cause::DISK) {
            recorded_ns = recorded_ns.saturating_sub(nanos(gap.span.duration()));
        }
        Duration::from_nanos(recorded_ns)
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
            frequency: info.frequency,
            period: info.period,
            call_graph: info.call_graph,
            ..EventSummary::default()
        });
        EventIndex(self.events.len() as u32 - 1)
    }

    /// Counts samples of an event, of which `incomplete_stacks` have an incomplete stack.
    pub fn add_samples(&mut self, event: EventIndex, samples: u64, incomplete_stacks: u64) {
        let event = &mut self.events[event.as_usize()];
        event.samples += samples;
        event.incomplete_stacks += incomplete_stacks;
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

    /// Adds a gap, or extends an earlier one that it continues.
    pub fn add_gap(&mut self, gap: WallGap) {
        let is_full = self.gaps.len() >= MAX_SEPARATE_GAPS;
        let can_join = |earlier: &WallGap| {
            let touches = gap.span.from <= earlier.span.to + MAX_JOINED_GAP_DISTANCE
                && earlier.span.from <= gap.span.to;
            earlier.cause == gap.cause && (is_full || (earlier.cpu == gap.cpu && touches))
        };
        match self.gaps.iter_mut().rev().find(|earlier| can_join(earlier)) {
            Some(earlier) => {
                earlier.span = earlier.span.union(gap.span);
                if earlier.cpu != gap.cpu {
                    earlier.cpu = None;
                }
            }
            None => self.gaps.push(gap),
        }
    }

    /// Puts the gaps in the order of their starts.
    pub fn sort_gaps(&mut self) {
        self.gaps.sort_by_key(|gap| (gap.span.from, gap.cpu));
    }

    /// Adds to the time that the chunks cover. What is covered twice counts once.
    pub fn add_covered(&mut self, span: TimeSpan<UnixNs>) {
        let first = self.covered.partition_point(|other| other.to < span.from);
        let after_last = self.covered.partition_point(|other| other.from <= span.to).max(first);
        let overlapping = first..after_last;
        let joined = self.covered[overlapping.clone()].iter().copied().fold(span, TimeSpan::union);
        self.covered.splice(overlapping, [joined]);
    }

    /// Adds a notice, unless it is there already or there are too many.
    pub fn add_notice(&mut self, notice: Notice) {
        if self.notices.len() < MAX_NOTICES {
            self.notices.insert(notice);
        }
    }

    /// Counts a segment. The first one of a run also adds that run and the recorder's notices.
    pub fn add_segment(&mut self, header: &SegmentHeader) {
        // Files are in time order, so only the latest runs can go on.
        const MAX_CONCURRENT_RUNS: usize = 64;
        self.segments += 1;
        let is_known_run =
            self.runs.iter().rev().take(MAX_CONCURRENT_RUNS).any(|known| known.run == header.run);
        if is_known_run || header.is_missing() {
            return;
        }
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
        self.has_cut_file |= condition.is_cut;
        for damage in condition.damage {
            self.damage.push(FileDamage { file_name: name.into(), damage });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(from: i64, to: i64) -> TimeSpan<UnixNs> {
        TimeSpan::new(UnixNs(from * 1_000_000_000), UnixNs(to * 1_000_000_000))
    }

    #[test]
    fn the_duration_counts_overlaps_once_and_leaves_out_what_the_disk_lost() {
        let mut summary = ScanSummary::default();
        for span in [seconds(10, 20), seconds(40, 50), seconds(0, 5), seconds(15, 42)] {
            summary.add_covered(span);
        }
        assert_eq!(summary.span(), Some(seconds(0, 50)));
        assert_eq!(summary.duration(), Duration::from_secs(45));

        summary.add_gap(WallGap { span: seconds(11, 13), cause: Cause::DISK, cpu: None });
        summary.add_gap(WallGap { span: seconds(20, 30), cause: Cause::THROTTLED, cpu: None });
        assert_eq!(summary.duration(), Duration::from_secs(43));
    }

    #[test]
    fn gaps_are_joined_only_if_they_touch_and_share_their_cause_and_cpu() {
        let gap = |from, to, cause, cpu| WallGap { span: seconds(from, to), cause, cpu: Some(cpu) };
        let mut summary = ScanSummary::default();
        summary.add_gap(gap(0, 1, Cause::OFFLINE, CpuId(0)));
        summary.add_gap(gap(1, 2, Cause::OFFLINE, CpuId(1)));
        summary.add_gap(gap(1, 2, Cause::THROTTLED, CpuId(0)));
        summary.add_gap(gap(1, 2, Cause::OFFLINE, CpuId(0)));
        summary.add_gap(gap(3, 4, Cause::OFFLINE, CpuId(0)));
        assert_eq!(summary.gaps.len(), 4);
        assert_eq!(summary.gaps[0], gap(0, 2, Cause::OFFLINE, CpuId(0)));
    }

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
