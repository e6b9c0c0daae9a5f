//! The gaps of a scan on the wall clock: a [`GapList`] collects them, and gives [`WallGap`]s.

use super::EventIndex;
use super::outline::HostName;
use super::span_set::SpanSet;
use crate::model::{Cause, CpuId, TimeSpan, UnixNs};
use std::collections::BTreeMap;
use std::time::Duration;

/// Beyond this many gaps of one cause, a host's further ones share one [`WallGap`].
const MAX_SEPARATE_GAPS: usize = 1 << 18;

/// The reason for a [`WallGap`]. Only the first is stored in files; a reader finds the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GapCause {
    Recorder(Cause),
    /// The time lies between segments that are not all of a store, so a file may have been left
    /// out.
    BetweenInputs,
    Damaged,
    ClockStep,
    /// The host was recorded, but without one of the events that it has at other times.
    NotSampled,
}

impl GapCause {
    /// Returns the word for it in JSON.
    pub fn label(self) -> &'static str {
        match self {
            Self::Recorder(cause) => cause.label(),
            Self::BetweenInputs => Cause::NOT_RECORDING.label(),
            Self::Damaged => "damaged",
            Self::ClockStep => "clock_step",
            Self::NotSampled => "not_sampled",
        }
    }

    /// Returns a clause that explains it to a user.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Recorder(cause) => cause.describe(),
            Self::BetweenInputs => "nsrecord was not running, or that file is not among the inputs",
            Self::Damaged => "that part of the recording could not be read",
            Self::ClockStep => "the clock was set forward, or the host was suspended",
            Self::NotSampled => "the event was not being sampled",
        }
    }

    /// Returns whether such a gap is an outage: it has no samples at all, and is not recorded time.
    ///
    /// In any other gap, only one CPU or process lacks samples, or the samples lack names.
    pub fn is_outage(self) -> bool {
        match self {
            Self::Recorder(cause) => cause == Cause::DISK || cause == Cause::NOT_RECORDING,
            _ => true,
        }
    }
}

/// What a gap concerns, and why it is there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GapKind {
    pub cause: GapCause,
    pub host: HostName,
    /// `None` if it concerns all events.
    pub event: Option<EventIndex>,
    /// `None` if it concerns all CPUs.
    pub cpu: Option<CpuId>,
}

/// A gap with its times on the wall clock, or several that were too many to be kept apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WallGap {
    pub kind: GapKind,
    pub span: TimeSpan<UnixNs>,
    /// How many gaps it stands for.
    pub count: u64,
    /// The sum of their lengths. With one gap, that is the length of `span`.
    pub duration: Duration,
}

/// The gaps of a scan that is under way. Those of one kind that overlap become one.
#[derive(Default)]
pub struct GapList {
    separate: BTreeMap<GapKind, SpanSet>,
    separate_counts: BTreeMap<GapCause, usize>,
    /// The gaps beyond [`MAX_SEPARATE_GAPS`], by their kind without its CPU.
    summed: BTreeMap<GapKind, WallGap>,
}

impl GapList {
    /// Adds a gap, and joins it to those of its kind that are at most `distance` away.
    pub fn add(&mut self, kind: GapKind, span: TimeSpan<UnixNs>, distance: Duration) {
        let count = self.separate_counts.entry(kind.cause).or_default();
        if *count < MAX_SEPARATE_GAPS {
            let spans = self.separate.entry(kind).or_default();
            *count -= spans.len();
            spans.add_joining(span, distance);
            *count += spans.len();
            return;
        }
        let kind = GapKind { cpu: None, ..kind };
        let none_yet = WallGap { kind: kind.clone(), span, count: 0, duration: Duration::ZERO };
        let sum = self.summed.entry(kind).or_insert(none_yet);
        sum.span = sum.span.union(span);
        sum.count += 1;
        sum.duration = sum.duration.saturating_add(span.duration());
    }

    /// Adds the gaps of `other`.
    pub fn join(&mut self, other: Self, distance: Duration) {
        for (kind, spans) in other.separate {
            for span in spans.iter() {
                self.add(kind.clone(), span, distance);
            }
        }
        for (kind, gap) in other.summed {
            let add = |sum: &mut WallGap| {
                sum.span = sum.span.union(gap.span);
                sum.count += gap.count;
                sum.duration = sum.duration.saturating_add(gap.duration);
            };
            self.summed.entry(kind).and_modify(add).or_insert(gap);
        }
    }

    /// Returns the gaps in the order of their starts.
    pub fn finish(self) -> Vec<WallGap> {
        let mut gaps = Vec::new();
        for (kind, spans) in self.separate {
            for span in spans.iter() {
                gaps.push(WallGap {
                    kind: kind.clone(),
                    span,
                    count: 1,
                    duration: span.duration(),
                });
            }
        }
        gaps.extend(self.summed.into_values());
        gaps.sort_by_key(|gap| (gap.span.from, gap.kind.cpu));
        gaps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(list: &mut GapList, from: i64, to: i64, cause: Cause, cpu: u32) {
        let cause = GapCause::Recorder(cause);
        let kind = GapKind { cause, host: None, event: None, cpu: Some(CpuId(cpu)) };
        list.add(kind, TimeSpan::new(UnixNs(from), UnixNs(to)), Duration::ZERO);
    }

    #[test]
    fn gaps_are_joined_only_if_they_touch_and_share_their_cause_and_cpu() {
        let mut list = GapList::default();
        add(&mut list, 0, 1, Cause::OFFLINE, 0);
        add(&mut list, 1, 2, Cause::OFFLINE, 1);
        add(&mut list, 1, 2, Cause::THROTTLED, 0);
        add(&mut list, 1, 2, Cause::OFFLINE, 0);
        add(&mut list, 3, 4, Cause::OFFLINE, 0);
        let lengths: Vec<u128> = list.finish().iter().map(|gap| gap.duration.as_nanos()).collect();
        assert_eq!(lengths, [2, 1, 1, 1]);
    }

    #[test]
    fn gaps_beyond_the_limit_keep_their_count_and_their_length() {
        let count = MAX_SEPARATE_GAPS as i64 + 500;
        let mut list = GapList::default();
        for index in 0..count {
            add(&mut list, 10 * index, 10 * index + 3, Cause::THROTTLED, 0);
        }
        let gaps = list.finish();
        assert_eq!(gaps.len(), MAX_SEPARATE_GAPS + 1);
        assert_eq!(gaps.iter().map(|gap| gap.count).sum::<u64>(), count as u64);
        let total: Duration = gaps.iter().map(|gap| gap.duration).sum();
        assert_eq!(total, Duration::from_nanos(3 * count as u64));
    }
}
