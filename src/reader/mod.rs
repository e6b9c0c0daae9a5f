//! Opening recordings, and turning the ids in them back into names.
//!
//! - [`Inputs`] are the files of one query, oldest first.
//! - A [`SegmentReader`] lists their segments, oldest first and each once. It returns a [`Segment`]
//!   for each, and then that segment's data chunks.
//! - A [`Segment`] says what its ids stand for: tasks, cgroups with their [`WorkloadLabels`],
//!   stacks and functions. An [`IdCache`] remembers what a caller has worked out for each id.
//! - A [`ScanSummary`] holds what was learned about the files themselves: the time that they cover
//!   for each host, and their losses, gaps and damage.
//!
//! [`query::scan`](crate::query::scan()) drives all of these.

mod coverage;
mod frame_view;
mod gaps;
mod id_cache;
mod inode_reuse;
mod inputs;
mod labels;
mod namespace_ordinals;
mod outline;
mod plan;
mod probe;
mod progress;
mod segment;
mod segment_reader;
mod source_lines;
mod span_set;
mod summary;
mod supersede;
mod symbols;
#[cfg(test)]
pub mod test_recording;
mod tracepoint;
mod wait_places;

pub use coverage::{CoverageBuilder, HostCoverage};
pub use frame_view::{FrameView, ManagedStatus};
pub use gaps::{GapCause, WallGap};
pub use id_cache::IdCache;
pub use inputs::{Input, Inputs, temporary_file};
pub use labels::WorkloadLabels;
pub use outline::HostName;
pub use plan::{PlannedSegment, SegmentCopies};
pub use progress::Progress;
pub use segment::{MAX_STACK_DEPTH, Segment, TaskOrCgroup};
pub use segment_reader::{FileOutcome, SegmentReader};
pub use source_lines::{LocationSource, SourcePosition};
pub use span_set::SpanSet;
pub use summary::{EventIndex, EventSummary, FileCondition, Notice, SampleTally, ScanSummary};
pub use symbols::StackFacts;
pub use tracepoint::{FieldValue, TracepointFields};
pub use wait_places::{
    Idleness, WaitPlace, describe_place, is_system_code, own_frame, own_function,
};
