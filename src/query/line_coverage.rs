//! [`LineCoverage`], the part of `nsrecord info` that says which samples have a source line.

use super::symbol_coverage::SamplesByBinary;
use crate::format::LocationId;
use crate::format::records::LineError;
use crate::reader::Segment;
use foldhash::HashMap;
use std::collections::BTreeMap;

/// Counts of samples by whether their innermost frame has a source line.
#[derive(Default)]
pub struct LineCoverage {
    pub with_lines: u64,
    /// The samples whose binary has lines that the recorder has left out, by the reason for that.
    pub left_out: BTreeMap<LineError, SamplesByBinary>,
    in_segment: HashMap<LocationId, u64>,
}

impl LineCoverage {
    /// Counts samples of the current segment whose innermost frame is at `location`.
    pub fn add(&mut self, location: LocationId, count: u64) {
        *self.in_segment.entry(location).or_default() += count;
    }

    /// Adds the samples of the current segment to the totals.
    pub fn end_segment(&mut self, segment: &Segment) {
        for (location, samples) in self.in_segment.drain() {
            if segment.source(location).innermost().line.is_some() {
                self.with_lines += samples;
            } else if let Some(error) = segment.line_error(location) {
                let by_binary = self.left_out.entry(error).or_default();
                *by_binary.entry(segment.dso(location)).or_default() += samples;
            }
        }
    }
}
