//! The [`SegmentOutline`]s of a file: whose each segment is, where it is and what time it covers.
//!
//! A query needs this much of the segments outside its window too. They tell whether a host has an
//! outage at the window's edge, and which runs of the recorder came before.

use crate::format::records::{Cut, Observing, Record, SegmentHeader, StoreLimits};
use crate::format::{
    self, ChunkFlags, ChunkKind, ChunkRef, Decompressor, Dictionary, RunId, Scanner, SegmentId,
    SegmentRange, Thinning,
};
use crate::model::{TimeSpan, UnixNs};
use crate::util::ReadAt;
use std::io;
use std::ops::Range;
use std::sync::Arc;

/// The name of a segment's host, or `None` if damage has taken its header.
pub type HostName = Option<Arc<str>>;

/// What is known of a segment from its first chunk and its last.
#[derive(Clone, Debug)]
pub struct SegmentOutline {
    pub id: SegmentId,
    pub cut: Option<Cut>,
    pub thinning: Option<Thinning>,
    pub store_limits: Option<StoreLimits>,
    pub is_of_first_release: bool,
    pub host: HostName,
    pub run: RunId,
    /// Where its chunks are in its file.
    pub bytes: Range<u64>,
    pub span: TimeSpan<UnixNs>,
}

impl SegmentOutline {
    /// Returns the whole segments that it stands for. That is itself, unless it is thinned.
    pub fn sources(&self) -> SegmentRange {
        self.thinning.map_or(SegmentRange::of(self.id), |thinning| thinning.sources)
    }

    /// Returns the length of its steps, which is zero for whole samples.
    pub fn step(&self) -> std::time::Duration {
        self.thinning.map(Thinning::step).unwrap_or_default()
    }
}

/// Returns the outlines of the segments in `file` that have data, in the order of the file.
pub fn read_outlines(file: &dyn ReadAt) -> io::Result<Vec<SegmentOutline>> {
    let mut decoder = PartialDecoder::default();
    let mut outlines = Vec::new();
    let mut add = |first: &ChunkRef, bytes: Range<u64>, span: TimeSpan<UnixNs>| {
        let kinds =
            [SegmentHeader::KIND, Cut::KIND, Thinning::KIND, StoreLimits::KIND, Observing::KIND];
        let dictionary = decoder.decode(file, &[*first], &kinds)?;
        let header = dictionary.header.filter(|header| !header.is_missing());
        outlines.push(SegmentOutline {
            id: first.header.segment,
            cut: dictionary.cut,
            thinning: dictionary.thinning,
            store_limits: dictionary.store_limits,
            is_of_first_release: dictionary.observing.is_none() && dictionary.thinning.is_none(),
            run: header.as_ref().map(|header| header.run).unwrap_or_default(),
            host: header.map(|header| header.host.into()),
            bytes,
            span,
        });
        io::Result::Ok(())
    };
    if let Some(segments) = format::closed_segments(file) {
        for segment in segments {
            add(&segment.first, segment.first.offset..segment.end, segment.wall_span)?;
        }
        return Ok(outlines);
    }
    let mut scanner = Scanner::new(file);
    while let Some(index) = scanner.next_segment()? {
        // A file that is being written can end between definitions and their data.
        let spans = index.data_chunks().map(|chunk| chunk.header.wall_span());
        if let Some(span) = spans.reduce(TimeSpan::union) {
            add(&index.chunks()[0], index.bytes(), span)?;
        }
    }
    Ok(outlines)
}

/// A decoder of a few kinds of definitions. It passes over damage, which a scan reports.
#[derive(Default)]
pub struct PartialDecoder {
    decompressor: Decompressor,
    stored: Vec<u8>,
}

impl PartialDecoder {
    /// Returns the definitions in `chunks` that are records of one of `kinds`, none of which is of code.
    pub fn decode(
        &mut self,
        file: &dyn ReadAt,
        chunks: &[ChunkRef],
        kinds: &[u64],
    ) -> io::Result<Dictionary> {
        let mut dictionary = Dictionary::default();
        for chunk in chunks {
            let header = &chunk.header;
            if header.kind != ChunkKind::DEFINITIONS
                || header.flags.has(ChunkFlags::ONLY_CODE)
                || !header.is_supported()
                || header.check_sizes().is_err()
            {
                continue;
            }
            chunk.read_payload(file, &mut self.stored)?;
            let decoded = self
                .decompressor
                .payload(header, &self.stored)
                .and_then(|payload| dictionary.decode_some(payload, |kind| kinds.contains(&kind)));
            if let Err(error) = decoded {
                log::debug!("the chunk at byte {}: {}", chunk.offset, error.describe());
            }
        }
        Ok(dictionary)
    }
}
