//! What the recorder does while its output is slow, and after a write has failed.
//!
//! Encoded chunks are never dropped for a slow output, because later chunks need their definitions.
//! Instead, [`Backpressure`] pauses encoding, and samples are counted as lost until it resumes.
//! [`FailedWrites`] turns the chunks of a failed write into a gap and losses for the next segment.

use crate::format::{ChunkStats, SampleCount};
use crate::model::{Cause, Gap, Loss, MonotonicNs, TimeSpan};
use std::collections::VecDeque;

/// How many separate times of failure are remembered. A failed write is reported within seconds.
const MAX_COUNTED_SPANS: usize = 64;

/// Whether encoding is paused because too much waits for the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backpressure {
    #[default]
    Flowing,
    Paused {
        since: MonotonicNs,
    },
}

/// A change of [`Backpressure`], on which the caller must act.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    /// Close the segment, and encode nothing more.
    Pause,
    /// Encode again, and record this gap.
    Resume(Gap),
}

impl Backpressure {
    /// Takes the state of the output's queue at `time`, and returns the change that it causes.
    pub fn update(&mut self, is_backed_up: bool, time: MonotonicNs) -> Option<Transition> {
        match (self.gap_until(time), is_backed_up) {
            (None, true) => {
                *self = Self::Paused { since: time };
                Some(Transition::Pause)
            }
            (Some(gap), false) => {
                *self = Self::Flowing;
                Some(Transition::Resume(gap))
            }
            _ => None,
        }
    }

    /// Returns the gap from the start of the pause to `time`, if encoding is paused.
    pub fn gap_until(self, time: MonotonicNs) -> Option<Gap> {
        match self {
            Self::Flowing => None,
            Self::Paused { since } => Some(Gap::on_all_cpus(Cause::DISK, since, time)),
        }
    }
}

/// What a recording lacks because some chunks were not written.
#[derive(Debug, PartialEq, Eq)]
pub struct Unwritten {
    /// The parts of their span that no earlier failure has covered.
    pub gaps: Vec<Gap>,
    /// One for each series of samples in the chunks.
    pub losses: Vec<Loss>,
}

/// The account of the time that failed writes have cost so far.
#[derive(Debug, Default)]
pub struct FailedWrites {
    /// The spans that have been counted, oldest first. They do not touch.
    counted: VecDeque<TimeSpan<MonotonicNs>>,
}

impl FailedWrites {
    /// Returns the gaps and the losses for chunks that were not written.
    ///
    /// Each instant is in one gap only, although failures can be reported in any order, and a chunk
    /// that holds an earlier failure's gap spans that time too.
    pub fn count(&mut self, chunks: &ChunkStats) -> Unwritten {
        let span = chunks.span;
        let mut gaps = Vec::new();
        let mut uncounted_from = span.from;
        let mut merged = span;
        self.counted.retain(|counted| {
            if !counted.overlaps(span) {
                return true;
            }
            if uncounted_from < counted.from {
                gaps.push(Gap::on_all_cpus(Cause::DISK, uncounted_from, counted.from));
            }
            uncounted_from = uncounted_from.max(counted.to);
            merged = merged.union(*counted);
            false
        });
        if uncounted_from < span.to {
            gaps.push(Gap::on_all_cpus(Cause::DISK, uncounted_from, span.to));
        }
        self.counted
            .insert(self.counted.partition_point(|counted| counted.from < merged.from), merged);
        if self.counted.len() > MAX_COUNTED_SPANS {
            self.counted.pop_front();
        }
        let to_loss = |&SampleCount { event, count }: &SampleCount| Loss {
            span,
            cause: Cause::DISK,
            cpu: None,
            event: Some(event),
            count,
        };
        Unwritten { gaps, losses: chunks.samples.iter().map(to_loss).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::EventId;

    fn disk_gap(from: u64, to: u64) -> Gap {
        Gap::on_all_cpus(Cause::DISK, MonotonicNs(from), MonotonicNs(to))
    }

    #[test]
    fn one_pause_is_one_gap_however_often_the_queue_is_looked_at() {
        let mut state = Backpressure::default();
        let mut update = |is_backed_up, time| state.update(is_backed_up, MonotonicNs(time));
        assert_eq!(update(false, 1), None);
        assert_eq!(update(true, 2), Some(Transition::Pause));
        assert_eq!(update(true, 3), None);
        assert_eq!(update(false, 7), Some(Transition::Resume(disk_gap(2, 7))));
        assert_eq!(update(false, 8), None);
    }

    #[test]
    fn failures_in_a_row_count_each_instant_once_and_every_sample() {
        let chunks = |from, to, count| ChunkStats {
            span: TimeSpan::new(MonotonicNs(from), MonotonicNs(to)),
            samples: vec![SampleCount { event: EventId(1), count }],
            ..ChunkStats::default()
        };
        let mut failures = FailedWrites::default();
        let first = failures.count(&chunks(10, 20, 5));
        let second = failures.count(&chunks(10, 30, 7));
        assert_eq!([first.gaps, second.gaps], [[disk_gap(10, 20)], [disk_gap(20, 30)]]);
        assert_eq!(failures.count(&chunks(50, 60, 0)).gaps, [disk_gap(50, 60)]);
        assert_eq!(failures.count(&chunks(5, 55, 0)).gaps, [disk_gap(5, 10), disk_gap(30, 50)]);
        assert_eq!([first.losses[0].count, second.losses[0].count], [5, 7]);
        assert_eq!(second.losses[0].event, Some(EventId(1)));
    }
}
