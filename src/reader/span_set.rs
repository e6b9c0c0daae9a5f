//! [`SpanSet`], a set of times on the wall clock.

use crate::model::{TimeSpan, UnixNs};
use std::collections::BTreeMap;
use std::time::Duration;

/// A set of times, as spans that do not overlap. A time that is added twice counts once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpanSet {
    /// The end of each span, by its start.
    ends: BTreeMap<UnixNs, UnixNs>,
}

impl SpanSet {
    /// Adds a span.
    pub fn add(&mut self, span: TimeSpan<UnixNs>) {
        self.add_joining(span, Duration::ZERO);
    }

    /// Adds a span, and the time between it and any other that is at most `distance` away.
    pub fn add_joining(&mut self, span: TimeSpan<UnixNs>, distance: Duration) {
        let span = TimeSpan::new(span.from, span.to.max(span.from));
        let mut joined = span;
        while let Some((&from, &to)) = self.ends.range(..=span.to + distance).next_back()
            && span.from <= to + distance
        {
            self.ends.remove(&from);
            joined = joined.union(TimeSpan::new(from, to));
        }
        self.ends.insert(joined.from, joined.to);
    }

    /// Adds all spans of `other`.
    pub fn add_all(&mut self, other: &Self) {
        for span in other.iter() {
            self.add(span);
        }
    }

    /// Returns its spans, earliest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = TimeSpan<UnixNs>> {
        self.ends.iter().map(|(&from, &to)| TimeSpan::new(from, to))
    }

    /// Returns the number of its spans.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Returns the span from its first time to its last.
    pub fn bounds(&self) -> Option<TimeSpan<UnixNs>> {
        Some(TimeSpan::new(self.iter().next()?.from, self.iter().next_back()?.to))
    }

    /// Returns the sum of the lengths of its spans.
    pub fn duration(&self) -> Duration {
        self.iter().map(|span| span.duration()).sum()
    }

    /// Returns its times that are not in `other`. Spans without a length are left out.
    pub fn without(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        for span in self.iter() {
            let mut end = span.to;
            for (&from, &to) in other.ends.range(..span.to).rev() {
                if to <= span.from {
                    break;
                }
                if to < end {
                    rest.add(TimeSpan::new(to, end));
                }
                end = from;
            }
            if span.from < end {
                rest.add(TimeSpan::new(span.from, end));
            }
        }
        rest
    }
}

impl FromIterator<TimeSpan<UnixNs>> for SpanSet {
    fn from_iter<I: IntoIterator<Item = TimeSpan<UnixNs>>>(spans: I) -> Self {
        let mut set = Self::default();
        for span in spans {
            set.add(span);
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(spans: &[[i64; 2]]) -> SpanSet {
        spans.iter().map(|&[from, to]| TimeSpan::new(UnixNs(from), UnixNs(to))).collect()
    }

    #[test]
    fn overlaps_count_once_and_can_be_taken_out() {
        let times = set(&[[10, 20], [40, 50], [0, 5], [15, 42]]);
        assert_eq!(times, set(&[[0, 5], [10, 50]]));
        assert_eq!(times.duration(), Duration::from_nanos(45));
        let rest = times.without(&set(&[[-3, 0], [4, 12], [20, 20], [30, 31], [45, 60]]));
        assert_eq!(rest, set(&[[0, 4], [12, 30], [31, 45]]));
    }
}
