//! Opening recordings, and turning the ids in them back into names.
//!
//! - [`Inputs`] are the files of one query, oldest first.
//! - A [`FileReader`] walks through one of them. It returns one [`Segment`] at a time, and then
//!   that segment's data chunks.
//! - A [`Segment`] says what its ids stand for: tasks, cgroups with their [`WorkloadLabels`],
//!   stacks and functions. An [`IdCache`] remembers what a caller has worked out for each id.
//! - A [`ScanSummary`] holds what was learned about the files themselves: the time that they cover,
//!   and their losses, gaps and damage.
//!
//! [`query::scan`](crate::query::scan()) drives all of these.

mod file_reader;
mod id_cache;
mod inode_reuse;
mod inputs;
mod labels;
mod segment;
mod summary;
mod symbols;
#[cfg(test)]
pub mod test_recording;
mod tracepoint;

pub use file_reader::{FileReader, ReaderState};
pub use id_cache::IdCache;
pub use inputs::{Input, Inputs};
pub use labels::WorkloadLabels;
pub use segment::{MAX_STACK_DEPTH, Segment, TaskOrCgroup};
pub use summary::{EventIndex, EventSummary, FileCondition, Notice, ScanSummary, WallGap};
pub use tracepoint::{FieldValue, TracepointFields};
