//! [`SymbolCoverage`], the query of `nsrecord info`: which samples have no function, and why.

use super::line_coverage::LineCoverage;
use super::{JoinableVisitor, SampleRef, Visitor};
use crate::error::Result;
use crate::format::records::SymbolError;
use crate::format::{BinaryId, LocationId};
use crate::reader::{EventIndex, Segment};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Counts of samples by the file name of their binary, which is `None` if that is unknown too.
pub type SamplesByBinary = BTreeMap<Option<Arc<str>>, u64>;

/// A reason why code has no function name, with the binary that the code is in.
#[derive(PartialEq, Eq, Hash)]
struct UnnamedCode {
    error: SymbolError,
    binary: BinaryId,
}

/// The samples of some [`UnnamedCode`] in the current segment.
struct SegmentCount {
    /// The location of any one of them, through which the binary's name is found.
    location: LocationId,
    samples: u64,
}

/// A [`Visitor`] that counts the samples whose innermost frame has no function name.
#[derive(Default)]
pub struct SymbolCoverage {
    pub lines: LineCoverage,
    unnamed: BTreeMap<SymbolError, SamplesByBinary>,
    in_segment: HashMap<UnnamedCode, SegmentCount>,
}

impl SymbolCoverage {
    /// Returns the samples without a function name, by the reason for that.
    pub fn unnamed(&self) -> &BTreeMap<SymbolError, SamplesByBinary> {
        &self.unnamed
    }

    /// Returns the count of all samples without a function name.
    pub fn unnamed_samples(&self) -> u64 {
        self.unnamed.values().flat_map(BTreeMap::values).sum()
    }
}

fn add_all<K: Ord>(sums: &mut BTreeMap<K, SamplesByBinary>, counts: BTreeMap<K, SamplesByBinary>) {
    for (reason, by_binary) in counts {
        let sums = sums.entry(reason).or_default();
        for (binary, samples) in by_binary {
            *sums.entry(binary).or_default() += samples;
        }
    }
}

impl JoinableVisitor for SymbolCoverage {
    fn join(&mut self, later: Self, _: &[EventIndex]) {
        add_all(&mut self.unnamed, later.unnamed);
        add_all(&mut self.lines.left_out, later.lines.left_out);
        self.lines.with_lines += later.lines.with_lines;
    }
}

impl Visitor for SymbolCoverage {
    // They are of no use here, but `info --verify` must find damage in them too.
    const WANTS_TASK_EVENTS: bool = true;

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let location = segment.leaf(sample.encoded.stack);
        self.lines.add(location, sample.count);
        if let Err(error) = segment.function_index(location) {
            let binary = segment.location(location).map_or(BinaryId::UNKNOWN, |leaf| leaf.binary);
            let count = self.in_segment.entry(UnnamedCode { error, binary });
            count.or_insert(SegmentCount { location, samples: 0 }).samples += sample.count;
        }
        Ok(())
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.lines.end_segment(segment);
        for (code, count) in self.in_segment.drain() {
            let by_binary = self.unnamed.entry(code.error).or_default();
            *by_binary.entry(segment.dso(count.location)).or_default() += count.samples;
        }
        Ok(())
    }
}
