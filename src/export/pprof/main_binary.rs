//! Finding the binary that pprof is to show as the main one: the file in which most samples ran.

use crate::error::Result;
use crate::format::BinaryId;
use crate::format::records::BinaryKind;
use crate::query::{BinaryIdentity, SampleRef, Visitor};
use crate::reader::Segment;
use foldhash::HashMap;

/// A [`Visitor`] that counts each sample for the innermost of its frames that is in a file.
#[derive(Default)]
pub struct BinaryCounter {
    samples: HashMap<BinaryIdentity, u64>,
    segment_samples: HashMap<BinaryId, u64>,
}

impl BinaryCounter {
    /// Returns the file with the most samples.
    pub fn hottest(self) -> Option<BinaryIdentity> {
        let binaries = self.samples.into_iter();
        Some(binaries.max_by_key(|(binary, samples)| (*samples, binary.path.clone()))?.0)
    }
}

impl Visitor for BinaryCounter {
    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let frames = segment.frames(sample.encoded.stack);
        let mut binaries = frames.filter_map(|location| segment.binary_at(location));
        if let Some(binary) = binaries.find(|binary| binary.kind == BinaryKind::FILE) {
            *self.segment_samples.entry(binary.id).or_default() += 1;
        }
        Ok(())
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        for (id, samples) in self.segment_samples.drain() {
            if let Some(binary) = segment.binary(id) {
                *self.samples.entry(BinaryIdentity::new(segment, binary)).or_default() += samples;
            }
        }
        Ok(())
    }
}
