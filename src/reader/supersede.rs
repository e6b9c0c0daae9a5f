//! Which segments of some inputs are left out, because another one has their samples.
//!
//! A cut is superseded by the segment that it was cut from.

use super::outline::SegmentOutline;
use crate::format::SegmentId;
use foldhash::HashSet;

/// Returns the ids of those `segments` that another supersedes.
pub fn superseded<'a>(
    segments: impl Iterator<Item = &'a SegmentOutline> + Clone,
) -> HashSet<SegmentId> {
    let whole: HashSet<SegmentId> = segments.clone().map(|segment| segment.id).collect();
    let is_cut_of_input = |segment: &&SegmentOutline| {
        segment.cut.is_some_and(|cut| whole.contains(&cut.source) && cut.source != segment.id)
    };
    segments.filter(is_cut_of_input).map(|segment| segment.id).collect()
}
