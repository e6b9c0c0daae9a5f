//! The order in which a scan reads segments, and which of them are the same one.
//!
//! A segment can be in the inputs several times, complete or in part. [`plan_segments`] puts the
//! places that may hold the same one in a [`PlannedSegment`]. [`SegmentCopies`] compares their
//! chunks, so that each is read once, from whichever copy has it intact.

use super::inputs::InputReader;
use crate::format::{ChunkRef, SegmentId, SegmentIndex};
use crate::model::{TimeSpan, UnixNs};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

/// How many different segments with one id and time a copy is compared with. Ids are random, so
/// only a forged file has more than one.
const MAX_COMPARED_SEGMENTS: usize = 16;

/// A place in the inputs that holds a segment, or a part of one.
pub struct SegmentPlace {
    /// The position of its file among the inputs.
    pub input: usize,
    pub bytes: Range<u64>,
    pub id: SegmentId,
    pub span: TimeSpan<UnixNs>,
    /// What segments are sorted by: its start, unless the clock was set back during its run.
    pub sort_time: UnixNs,
}

/// The places that have the same segment id and overlap in time, the largest first.
pub struct PlannedSegment {
    pub span: TimeSpan<UnixNs>,
    pub(super) places: Vec<SegmentPlace>,
}

impl PlannedSegment {
    /// Returns the bytes of its largest copy.
    pub fn size(&self) -> u64 {
        self.places[0].bytes.end - self.places[0].bytes.start
    }
}

/// Returns the segments at `places`, oldest first.
pub fn plan_segments(mut places: Vec<SegmentPlace>) -> Vec<PlannedSegment> {
    places.sort_by_key(|place| (place.id.0, place.span.from));
    let mut segments: Vec<PlannedSegment> = Vec::new();
    for place in places {
        match segments.last_mut() {
            Some(last)
                if last.places[0].id == place.id
                    && (place.span.from < last.span.to || place.span.from == last.span.from) =>
            {
                last.span = last.span.union(place.span);
                last.places.push(place);
            }
            _ => segments.push(PlannedSegment { span: place.span, places: vec![place] }),
        }
    }
    for segment in &mut segments {
        segment.places.sort_by_key(|place| Reverse(place.bytes.end - place.bytes.start));
    }
    segments.sort_by_key(|segment| {
        let largest = &segment.places[0];
        (largest.sort_time, largest.input, largest.bytes.start)
    });
    segments
}

/// The chunks that one file has of a segment.
pub struct SegmentCopy {
    /// The position of the file among the inputs.
    pub input: usize,
    pub file: InputReader,
    pub index: SegmentIndex,
}

impl SegmentCopy {
    /// Returns its chunk with this sequence number.
    pub fn chunk(&self, sequence: u32) -> Option<&ChunkRef> {
        let chunks = self.index.chunks();
        let position = chunks.binary_search_by_key(&sequence, |chunk| chunk.header.sequence);
        Some(&chunks[position.ok()?])
    }
}

/// All copies of one segment.
pub struct SegmentCopies {
    /// The chunks that any of the copies has. Their offsets mean nothing.
    index: SegmentIndex,
    pub(super) copies: Vec<SegmentCopy>,
}

impl SegmentCopies {
    /// Sorts `copies` into the segments that they are copies of.
    pub(super) fn group(copies: Vec<SegmentCopy>) -> Vec<Self> {
        let mut segments: Vec<Self> = Vec::new();
        for copy in copies {
            let mut latest = segments.iter_mut().rev().take(MAX_COMPARED_SEGMENTS);
            match latest.find(|segment| segment.is_same_as(&copy.index)) {
                Some(segment) => segment.add(copy),
                None => segments.push(Self { index: copy.index.clone(), copies: vec![copy] }),
            }
        }
        segments
    }

    /// Returns the chunks that any of the copies has.
    pub fn index(&self) -> &SegmentIndex {
        &self.index
    }

    /// Returns whether the inputs have the segment, or a part of it, more than once.
    pub fn is_repeated(&self) -> bool {
        self.copies.len() > 1
    }

    /// Returns whether `other` shares a sequence number with it, and all that they share have equal
    /// headers. A header has its payload's checksum.
    fn is_same_as(&self, other: &SegmentIndex) -> bool {
        let known = self.index.chunks();
        let mut shares_chunk = false;
        for ChunkRef { header, .. } in other.chunks() {
            match known.binary_search_by_key(&header.sequence, |chunk| chunk.header.sequence) {
                Ok(position) if known[position].header != *header => return false,
                Ok(_) => shares_chunk = true,
                Err(_) => {}
            }
        }
        shares_chunk
    }

    fn add(&mut self, copy: SegmentCopy) {
        let all = self.index.chunks().iter().chain(copy.index.chunks());
        let by_sequence: BTreeMap<u32, ChunkRef> =
            all.map(|chunk| (chunk.header.sequence, *chunk)).collect();
        if let Some(index) = SegmentIndex::new(by_sequence.into_values().collect()) {
            self.index = index;
        }
        self.copies.push(copy);
    }
}
