//! [`WithProgress`], which shows on a terminal how far an export has come.

use super::Query;
use crate::error::{Result, ResultExt};
use crate::format::{ChunkHeader, Observations, SegmentIndex, TimelineEvent};
use crate::model::MonotonicNs;
use crate::query::{SampleRef, Visitor};
use crate::reader::Segment;
use crate::util::units;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

const UPDATE_INTERVAL: Duration = Duration::from_millis(100);
const ERASE_TO_END_OF_LINE: &str = "\x1b[K";

/// A [`Visitor`] that passes everything on to another, and keeps a line on standard error up to
/// date. The progress is measured in recorded time. Dropping it erases the line.
pub struct WithProgress<'a, V> {
    inner: &'a mut V,
    /// The time that the inputs cover within the window. It is never zero.
    total: Duration,
    /// The time that the chunks so far cover.
    done: Duration,
    samples: u64,
    /// `None` if standard error is no terminal.
    next_update: Option<Instant>,
}

impl<'a, V> WithProgress<'a, V> {
    /// Wraps `inner` for one scan of `query`.
    pub fn new(query: Query<'_>, inner: &'a mut V) -> Self {
        let total = query
            .inputs
            .files()
            .iter()
            .filter_map(|input| Some(query.filter.window.clip(input.span?)?.duration()))
            .fold(Duration::from_nanos(1), Duration::saturating_add);
        let next_update = io::stderr().is_terminal().then(Instant::now);
        Self { inner, total, done: Duration::ZERO, samples: 0, next_update }
    }

    fn update_if_due(&mut self) {
        if self.next_update.is_none_or(|due| Instant::now() < due) {
            return;
        }
        self.next_update = Some(Instant::now() + UPDATE_INTERVAL);
        let percent = (self.done.div_duration_f64(self.total) * 100.0).min(99.0);
        let samples = units::counted(self.samples, "sample");
        write!(io::stderr(), "\rExporting: {percent:.0}%, {samples}{ERASE_TO_END_OF_LINE}\r")
            .ok_or_debug("cannot show the progress");
    }
}

impl<V> Drop for WithProgress<'_, V> {
    fn drop(&mut self) {
        if self.next_update.is_some() {
            write!(io::stderr(), "\r{ERASE_TO_END_OF_LINE}")
                .ok_or_debug("cannot erase the progress");
        }
    }
}

impl<V: Visitor> Visitor for WithProgress<'_, V> {
    const WANTS_TASK_EVENTS: bool = V::WANTS_TASK_EVENTS;
    const WANTS_SAMPLES: bool = V::WANTS_SAMPLES;

    fn wants_segment(&mut self, index: &SegmentIndex) -> bool {
        self.inner.wants_segment(index)
    }

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.inner.begin_segment(segment)
    }

    fn begin_chunk(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        watermark: MonotonicNs,
    ) -> Result<bool> {
        self.update_if_due();
        self.done = self.done.saturating_add(header.span.duration());
        self.inner.begin_chunk(segment, header, watermark)
    }

    fn on_event(&mut self, event: &TimelineEvent) {
        self.inner.on_event(event);
    }

    fn on_observations(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        observations: &Observations,
    ) -> Result<()> {
        self.inner.on_observations(segment, header, observations)
    }

    #[inline]
    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        self.samples += 1;
        self.inner.on_sample(segment, sample)
    }

    fn end_chunk(&mut self, header: &ChunkHeader) {
        self.inner.end_chunk(header);
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.inner.end_segment(segment)
    }
}
