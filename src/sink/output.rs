//! The [`Output`] trait, which a file, a store and memory implement.

use crate::error::Result;
use crate::format::records::StoreLimits;
use crate::format::{ChunkStats, EncodedChunks, SegmentId};
use std::time::Duration;

/// The age and the size at which an output wants a new file, whichever comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotation {
    pub max_age: Duration,
    pub max_bytes: u64,
}

/// What a store takes of its disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    pub bytes: u64,
    pub files: u64,
}

/// Chunks that never reached the output, by what they held.
#[derive(Clone, Debug)]
pub struct FailedWrite {
    pub segment: SegmentId,
    pub stats: ChunkStats,
}

/// The destination of a recording's chunks. Its methods may block.
pub trait Output: Send {
    /// Appends `chunks`. `starts_file` is set only where a segment starts.
    fn write(&mut self, chunks: &EncodedChunks, starts_file: bool) -> Result<()>;

    /// Makes what was written durable. Nothing is written afterwards.
    fn finish(&mut self) -> Result<()>;

    /// Returns when it wants a new file, or `None` if it is one file.
    fn rotation(&self) -> Option<Rotation> {
        None
    }

    /// Returns its limits, if it is a store.
    fn store_limits(&self) -> Option<StoreLimits> {
        None
    }

    /// Returns whether a write is tried again in a new file after an error. If not, an error ends
    /// the recording.
    fn retries_on_error(&self) -> bool {
        false
    }

    /// Returns how many of its closed files the kernel has failed to sync.
    fn failed_syncs(&self) -> u64 {
        0
    }

    /// Returns what it takes of its disk, which only a store counts.
    fn usage(&self) -> DiskUsage {
        DiskUsage::default()
    }
}
