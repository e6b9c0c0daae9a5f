//! Shows on a terminal how far an export has come.

use super::Selection;
use crate::error::Result;
use crate::format::{FrameHeader, Item, SegmentIndex};
use crate::query::{Hit, Segment, Visitor};
use crate::text;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

pub struct Progress<'a, V> {
    inner: &'a mut V,
    /// The nanoseconds that all inputs cover, and those that the pass has reached.
    whole: u64,
    done: u64,
    samples: u64,
    /// Absent if nothing is shown.
    next_update: Option<Instant>,
}

impl<'a, V> Progress<'a, V> {
    pub fn new(selection: Selection<'_>, inner: &'a mut V) -> Self {
        let spans = selection
            .inputs
            .files
            .iter()
            .filter_map(|input| selection.filter.window.clip(input.span?));
        let whole = spans.fold(1_u64, |sum, (from, to)| sum.saturating_add(to.abs_diff(from)));
        Self {
            inner,
            whole,
            done: 0,
            samples: 0,
            next_update: io::stderr().is_terminal().then(Instant::now),
        }
    }
}

impl<V> Drop for Progress<'_, V> {
    fn drop(&mut self) {
        if self.next_update.is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

impl<V: Visitor> Visitor for Progress<'_, V> {
    const WANTS_TASKS: bool = V::WANTS_TASKS;

    fn wants_segment(&mut self, index: &SegmentIndex) -> bool {
        self.inner.wants_segment(index)
    }

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.inner.begin_segment(segment)
    }

    fn begin_frame(
        &mut self,
        segment: &Segment,
        header: &FrameHeader,
        horizon: u64,
    ) -> Result<bool> {
        if let Some(due) = self.next_update.as_mut().filter(|due| **due <= Instant::now()) {
            *due = Instant::now() + Duration::from_millis(100);
            let percent = (self.done as f64 * 100.0 / self.whole as f64).min(99.0);
            let _ = write!(
                io::stderr(),
                "\rExporting: {percent:.0}%, {}\x1b[K\r",
                text::counted(self.samples, "sample")
            );
        }
        self.done = self.done.saturating_add(header.end.saturating_sub(header.start));
        self.inner.begin_frame(segment, header, horizon)
    }

    #[inline]
    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()> {
        self.samples += 1;
        self.inner.sample(segment, hit)
    }

    fn item(&mut self, segment: &Segment, header: &FrameHeader, item: &Item) {
        self.inner.item(segment, header, item);
    }

    fn end_frame(&mut self, header: &FrameHeader) {
        self.inner.end_frame(header);
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.inner.end_segment(segment)
    }
}
