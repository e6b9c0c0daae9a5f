//! What a pass finds out about the recordings themselves: what they cover, and what is missing.

use crate::clock::MILLISECOND;
use crate::format::Damage;
use crate::format::entries::{Cause, Origin};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

const MOST_GAPS: usize = 1000;
const MOST_NOTES: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct EventFindings {
    pub name: Rc<str>,
    pub is_clock: bool,
    pub frequency: u64,
    pub period: u64,
    pub call_graph: u8,
    /// Those that the filter selects.
    pub samples: u64,
    pub incomplete_stacks: u64,
    pub lost: BTreeMap<Cause, u64>,
}

impl EventFindings {
    pub fn lost_samples(&self) -> u64 {
        self.lost
            .iter()
            .filter(|(cause, _)| cause.loses_samples())
            .fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }
}

/// A gap in Unix time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GapEntry {
    pub from: i64,
    pub to: i64,
    pub cause: Cause,
    pub cpu: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// In the order in which they were first met. Events of one name are one event.
    pub events: Vec<EventFindings>,
    /// Losses that belong to no known event.
    pub other_losses: BTreeMap<Cause, u64>,
    pub gaps: Vec<GapEntry>,
    /// With the file's name.
    pub damage: Vec<(String, Damage)>,
    /// Files whose last segment was not closed: they are being written, or their writer was killed.
    pub unfinished: Vec<String>,
    /// Those of them that end in the middle of a frame.
    pub torn: Vec<String>,
    pub notices: BTreeSet<String>,
    /// One for each run of the recorder.
    pub origins: Vec<Origin>,
    /// The spans of Unix time that the selected frames cover, sorted and apart.
    pub covered: Vec<(i64, i64)>,
    pub files: u64,
    pub segments: u64,
    pub bytes: u64,
}

impl Findings {
    pub fn span(&self) -> Option<(i64, i64)> {
        Some((self.covered.first()?.0, self.covered.last()?.1))
    }

    /// The nanoseconds that were recorded.
    pub fn duration(&self) -> u64 {
        let covered = self
            .covered
            .iter()
            .fold(0_u64, |sum, (from, to)| sum.saturating_add(to.abs_diff(*from)));
        self.gaps
            .iter()
            .filter(|gap| gap.cause == Cause::DISK)
            .fold(covered, |rest, gap| rest.saturating_sub(gap.to.abs_diff(gap.from)))
    }

    pub fn samples(&self) -> u64 {
        self.events.iter().map(|event| event.samples).sum()
    }

    pub fn lost_samples(&self) -> u64 {
        let others = self
            .other_losses
            .iter()
            .filter(|(cause, _)| cause.loses_samples())
            .map(|(_, count)| *count);
        self.events
            .iter()
            .map(EventFindings::lost_samples)
            .chain(others)
            .fold(0, u64::saturating_add)
    }

    pub(super) fn cover(&mut self, mut from: i64, mut to: i64) {
        let first = self.covered.partition_point(|span| span.1 < from);
        let last = self.covered.partition_point(|span| span.0 <= to).max(first);
        for span in &self.covered[first..last] {
            (from, to) = (from.min(span.0), to.max(span.1));
        }
        self.covered.splice(first..last, [(from, to)]);
    }

    pub(super) fn add_gap(&mut self, cause: Cause, cpu: Option<u32>, (from, to): (i64, i64)) {
        let crowded = self.gaps.len() >= MOST_GAPS;
        let touches = |other: &GapEntry| {
            from <= other.to.saturating_add(MILLISECOND as i64) && other.from <= to
        };
        match self
            .gaps
            .iter_mut()
            .rev()
            .find(|other| other.cause == cause && (crowded || (other.cpu == cpu && touches(other))))
        {
            Some(other) => {
                *other = GapEntry {
                    from: from.min(other.from),
                    to: to.max(other.to),
                    cause,
                    cpu: cpu.filter(|_| other.cpu == cpu),
                }
            }
            None => self.gaps.push(GapEntry { from, to, cause, cpu }),
        }
    }

    pub(super) fn notice(&mut self, notice: String) {
        if self.notices.len() < MOST_NOTES {
            self.notices.insert(notice);
        }
    }
}
