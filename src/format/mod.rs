//! The file format, as `docs/format.md` specifies it. This module works on bytes, and opens no
//! file.
//!
//! A recording is a sequence of *segments*, each of which can be read alone. A segment is a
//! sequence of *chunks*, each with a [`ChunkHeader`] and a compressed payload of *records*.
//! Definitions chunks say what the segment's ids mean, and data chunks hold what happened.
//!
//! - Writing: the [`Encoder`] hands out ids, collects records, and returns [`EncodedChunks`].
//! - Reading: the [`Scanner`] finds each segment's chunks. Its definitions chunks go into a
//!   [`Dictionary`], and its data chunks go through a [`DataChunk`], one at a time.
//!
//! [`records`] has the fields of every kind of record, and says how to add a kind.

mod cgroups;
mod chunk;
mod counters;
mod data_chunk;
mod definition_chunks;
mod dictionary;
mod encoder;
mod functions;
mod id_table;
mod ids;
pub mod managed;
mod namespace_sets;
mod observations;
pub mod records;
mod samples;
mod scanner;
mod source_lines;
mod stacks;
mod task_events;
#[cfg(test)]
mod tests;
mod thinning;
mod unnamed;
mod waits;
mod wire;

pub use chunk::{
    ChunkFlags, ChunkHeader, ChunkKind, Decompressor, MAGIC, MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES,
};
pub use counters::CounterRow;
pub use data_chunk::{ChunkParts, DataChunk, TimelineEvent};
pub use dictionary::Dictionary;
pub use encoder::{BinaryKey, ChunkStats, ContextKey, EncodedChunks, Encoder, SampleCount};
pub use functions::{Function, FunctionIndex};
pub use ids::{
    BinaryId, CgroupId, CommId, ContextId, LocationId, NamespaceSetId, RunId, SegmentId,
    SourceFrameId, SourceNameId, StackId, WaitContextId,
};
pub use observations::Observations;
pub use samples::{EncodedSample, SampleColumns};
pub use scanner::{ChunkRef, Damage, Scanner, SegmentIndex, closed_segments};
pub use source_lines::{MAX_SOURCE_DEPTH, OffsetSource, SourceFrame, SourceName};
pub use stacks::{Location, StackNode};
pub use task_events::{TaskEntry, TaskEvent};
pub use thinning::{PeakSecond, SegmentRange, SourceChunks, Thinning, WorkloadTotal};
pub use unnamed::UnnamedCode;
pub use waits::{EncodedWait, WAITS_EVENT, WaitContext, Waits};

/// The reason why a chunk cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecodeError {
    /// A checksum does not match, or bytes are missing.
    Checksum,
    /// The checksum matches, but the contents break the format.
    Malformed,
    /// It passes one of the limits in `docs/format.md`.
    TooLarge,
    /// It holds something that this release does not know and must not skip.
    TooNew,
}

impl DecodeError {
    /// Returns a clause that explains it to a user.
    ///
    /// These are released values of the JSON field `reason`, so they still call a chunk a frame.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Checksum => "bytes are damaged or missing",
            Self::Malformed => "a frame is malformed",
            Self::TooLarge => "a frame passes the format's size limits",
            Self::TooNew => "a newer nsrecord is needed to read this part",
        }
    }
}
