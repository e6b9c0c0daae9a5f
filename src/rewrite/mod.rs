//! Writing a recording from another one.
//!
//! A [`SegmentCopier`] gives the ids of the segments that are read their ids in the segment that is
//! written, and copies each definition when it is first needed. So a copy holds nothing that its
//! data does not refer to.
//!
//! - `cut` writes the part of a recording that a filter selects.
//! - `thin` writes what a store keeps of its older files.

mod code;
mod copier;
#[cfg(feature = "export")]
mod cut;
mod thin;

use copier::SegmentCopier;
#[cfg(feature = "export")]
pub use cut::write_cut;
pub use thin::FileThinner;
