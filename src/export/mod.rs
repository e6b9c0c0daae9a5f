//! Writing a recording in other tools' formats.
//!
//! Each format has a function that runs a [`Query`] and returns the scan's summary:
//!
//! - [`write_folded`], [`write_flame_graph`] and [`write_pprof`] write a
//!   [`Profile`](crate::query::Profile), in which the samples are added up.
//! - [`write_html`] writes a page that has a timeline too.
//! - [`write_perf`] and [`write_parquet`] write every sample, as the scan passes it.
//!
//! Files are written as an [`AtomicFile`], which appears complete or not at all.

mod atomic_file;
mod differential;
mod flamegraph;
mod folded;
mod html;
mod parquet;
mod perf;
mod pprof;
mod progress;

pub use atomic_file::AtomicFile;
pub use differential::write_differential_flame_graph;
pub use flamegraph::write_flame_graph;
pub use folded::write_folded;
pub use html::write_html;
pub use parquet::{ParquetOutcome, write_parquet};
pub use perf::write_perf;
pub use pprof::write_pprof;

use crate::error::Result;
use crate::format::ChunkHeader;
use crate::model::MonotonicNs;
use crate::query::{self, Filter, SampleRef, Visitor};
use crate::reader::{Inputs, ScanSummary, Segment};
use progress::WithProgress;

/// What is exported: the samples of some inputs that pass a filter.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub inputs: &'a Inputs,
    pub filter: &'a Filter,
}

impl Query<'_> {
    /// Passes the samples to `visitor`, and shows the progress if standard error is a terminal.
    fn scan(self, visitor: &mut impl Visitor) -> Result<ScanSummary> {
        query::scan(self.inputs, self.filter, &mut WithProgress::new(self, visitor))
    }

    /// Returns the summary that a scan will have, for what a format needs before its first sample.
    ///
    /// It reads the samples too. Only they tell whether periods differ, and of an event whose
    /// definition is damaged.
    fn summarize(self) -> Result<ScanSummary> {
        query::scan(self.inputs, self.filter, &mut NoVisitor)
    }

    /// Passes each segment to `visit` without reading any sample, which is quick.
    fn scan_definitions(self, visit: impl FnMut(&Segment)) -> Result<ScanSummary> {
        query::scan(self.inputs, self.filter, &mut DefinitionsOnly(visit))
    }
}

/// A [`Visitor`] that does nothing.
struct NoVisitor;

impl Visitor for NoVisitor {
    fn on_sample(&mut self, _: &Segment, _: &SampleRef<'_>) -> Result<()> {
        Ok(())
    }
}

/// A [`Visitor`] that passes each segment to a function, and skips all data chunks.
struct DefinitionsOnly<F>(F);

impl<F: FnMut(&Segment)> Visitor for DefinitionsOnly<F> {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.0(segment);
        Ok(())
    }

    fn begin_chunk(&mut self, _: &Segment, _: &ChunkHeader, _: MonotonicNs) -> Result<bool> {
        Ok(false)
    }

    fn on_sample(&mut self, _: &Segment, _: &SampleRef<'_>) -> Result<()> {
        Ok(())
    }
}
