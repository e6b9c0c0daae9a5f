//! From attributed samples to bytes on a disk.
//!
//! On the writer thread, without I/O:
//!
//! - The [`SegmentWriter`] owns the encoder. It gives tasks, cgroups and stacks their ids, and
//!   collects the addresses whose functions are yet to be named.
//! - The [`SealPolicy`] decides when a chunk, a segment or a file ends.
//! - [`Backpressure`] and [`FailedWrites`] decide what happens when the output is slow or failing.
//!
//! On a thread of its own, the [`IoThread`] writes the chunks to an [`Output`]: a [`FileOutput`],
//! a [store](crate::store), or memory.

mod backpressure;
mod file;
mod io_thread;
mod jitdump_epochs;
mod line_requests;
mod managed_locations;
#[cfg(feature = "top")]
mod memory;
mod observations;
mod output;
mod policy;
mod segment_writer;
mod stack_interner;
mod symbol_requests;

pub use backpressure::{Backpressure, FailedWrites, Transition};
pub use file::FileOutput;
pub use io_thread::{IoThread, OutputStats};
pub use line_requests::LineRequests;
#[cfg(feature = "top")]
pub use memory::MemoryStore;
pub use observations::AttributedWait;
pub use output::{DiskUsage, FailedWrite, Output, Rotation};
pub use policy::{Boundary, FillLevel, SealPolicy};
pub use segment_writer::{RunHeader, SegmentWriter};
pub use stack_interner::SampledMapping;
pub use symbol_requests::SymbolCounts;
