//! The recorder's middle: from what the readers send to sealed chunks.
//!
//! ```text
//! Input -> EventSorter -> Attributor -> [AttributedRun] -> Unwinder -> SegmentWriter -> Services
//!          time order     whose it is                      its stack   ids and bytes    the disk
//! ```
//!
//! The [`Pipeline`] is a state machine. It is given [`Input`]s and the time, and calls its
//! [`Services`] for all that needs another thread. It has no clock, no thread and no file, so its
//! tests need no root and no sleep. `agent::writer` is the thread that drives it.
//!
//! [`Stages`] is the part from the attributor to the segment writer. The import of perf.data uses
//! that alone, because it sorts its records itself.

mod attribute;
mod io;
mod machine;
mod maps_checks;
mod observations;
mod sideband;
mod sorter;
mod stages;
mod stats;
mod target;
#[cfg(test)]
mod tests;
mod watermarks;

pub use attribute::{AttributorConfig, Lookup};
pub use io::{Input, Services, Tick};
pub use machine::{Pipeline, REORDER_WINDOW};
pub use maps_checks::{MapsCheck, MovedCode};
pub use sideband::to_tracker_event;
pub use stages::Stages;
pub use stats::PipelineStats;
pub use target::TargetFilter;
