//! Which segments of some inputs are left out, because another one has their samples.
//!
//! A cut is superseded by the segment that it was cut from. A segment, and any cut of it, is
//! superseded by those that it was thinned into. A store has both for a moment, or after a crash.

use super::outline::SegmentOutline;
use crate::format::{SegmentId, SegmentRange, Thinning};
use foldhash::HashSet;

/// Returns the ids of those `segments` that another supersedes.
pub fn superseded<'a>(
    segments: impl Iterator<Item = &'a SegmentOutline> + Clone,
) -> HashSet<SegmentId> {
    let ids: HashSet<SegmentId> = segments.clone().map(|segment| segment.id).collect();
    let uncut = segments.clone().filter(|segment| segment.cut.is_none());
    let mut marks: Vec<Thinning> = uncut.clone().filter_map(|segment| segment.thinning).collect();
    marks.dedup();
    let is_superseded = |segment: &&SegmentOutline| {
        let source = segment.cut.map_or(segment.id, |cut| cut.source);
        let own =
            segment.thinning.unwrap_or(Thinning { step_ns: 0, sources: SegmentRange::of(source) });
        let has_finer_source = || uncut.clone().any(|other| other.sources().overlaps(own.sources));
        (source != segment.id && ids.contains(&source))
            || marks
                .iter()
                .any(|mark| mark.step_ns > own.step_ns && mark.sources.overlaps(own.sources))
            || (segment.cut.is_some() && segment.thinning.is_some() && has_finer_source())
    };
    segments.filter(is_superseded).map(|segment| segment.id).collect()
}
