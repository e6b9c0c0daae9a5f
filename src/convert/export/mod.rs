//! What all exports share: a pass with a progress line, and output that appears whole or not at all.

mod flames;
mod parquet;
mod perf;
mod pprof;
mod progress;
mod staged;

pub use flames::{write_flame_graph, write_folded};
pub use parquet::write_parquet;
pub use perf::write_perf;
pub use pprof::write_pprof;
pub use staged::Staged;

use crate::error::Result;
use crate::format::FrameHeader;
use crate::query::{self, Filter, Findings, Hit, Inputs, Segment, Visitor};

/// What is exported.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub inputs: &'a Inputs,
    pub filter: &'a Filter,
}

/// Reads only definitions.
struct Outline<F>(F);

impl<F: FnMut(&Segment)> Visitor for Outline<F> {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.0(segment);
        Ok(())
    }

    fn begin_frame(&mut self, _: &Segment, _: &FrameHeader, _: u64) -> Result<bool> {
        Ok(false)
    }

    fn sample(&mut self, _: &Segment, _: &Hit<'_>) -> Result<()> {
        Ok(())
    }
}

impl Selection<'_> {
    fn scan(self, visitor: &mut impl Visitor) -> Result<Findings> {
        query::scan(self.inputs, self.filter, &mut progress::Progress::new(self, visitor))
    }

    /// A quick pass for what a format needs before the first sample, such as the list of events.
    fn outline(self, visit: impl FnMut(&Segment)) -> Result<Findings> {
        query::scan(self.inputs, self.filter, &mut Outline(visit))
    }
}
