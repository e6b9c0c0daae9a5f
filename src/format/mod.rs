//! The record stream, as specified in `docs/format.md`. Works on bytes and opens no files.

mod cgroups;
mod dictionary;
mod encoder;
pub mod entries;
mod frame;
mod id_table;
mod journal;
mod namespace_sets;
mod samples;
mod scanner;
mod stacks;
#[cfg(test)]
mod tests;
mod timeline;
mod wire;

pub use dictionary::Dictionary;
pub use encoder::{BinaryKey, Encoder, Sealed, Tally};
pub use frame::{FrameHeader, FrameKind, MAGIC, Unpacker};
pub use id_table::IdTable;
pub use journal::{Step, TaskEntry};
pub use samples::{Row, RunColumns};
pub use scanner::{Damage, ReadAt, Scanner, SegmentIndex, sealed_span};
pub use stacks::{Location, root};
pub use timeline::{Item, TimelineDecoder};

/// Why a frame cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Checksum,
    Malformed,
    /// It would pass one of the limits in `docs/format.md`.
    TooLarge,
    /// It holds something marked as essential that this release does not know.
    TooNew,
}

impl Fault {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Checksum => "bytes are damaged or missing",
            Self::Malformed => "a frame is malformed",
            Self::TooLarge => "a frame passes the format's size limits",
            Self::TooNew => "a newer nsrecord is needed to read this part",
        }
    }
}
