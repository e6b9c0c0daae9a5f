//! Typed records and their decoding from the kernel's bytes. No I/O happens here.

mod batch;
mod cursor;
mod sample;
mod sideband;
#[cfg(test)]
mod tests;

pub use batch::{Sample, SampleBatch, SidebandBatch, Stamp, is_same};
pub use cursor::{Cursor, bytes_of, pair, words};
pub use sample::{Layout, RawSample, context, field};
pub use sideband::{Event, FileId, Link, Sideband, links};

/// The pid or tid of a task that has already been reaped.
pub const NO_TASK: u32 = u32::MAX;

/// `PERF_RECORD_*`.
pub mod kind {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const THROTTLE: u32 = 5;
    pub const UNTHROTTLE: u32 = 6;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const LOST_SAMPLES: u32 = 13;
    pub const NAMESPACES: u32 = 16;
    pub const KSYMBOL: u32 = 17;
    pub const CGROUP: u32 = 19;
}

/// `PERF_RECORD_MISC_*`.
pub mod misc {
    pub const MODE_MASK: u16 = 7;
    pub const KERNEL: u16 = 1;
    pub const USER: u16 = 2;
    pub const COMM_EXEC: u16 = 1 << 13;
    pub const MMAP_DATA: u16 = 1 << 13;
}

/// The eight bytes in front of every record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: u32,
    pub misc: u16,
    /// The size of the whole record, this header included.
    pub size: u16,
}

impl Header {
    pub const SIZE: usize = 8;

    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut cursor = Cursor::new(bytes);
        Some(Self { kind: cursor.u32()?, misc: cursor.u16()?, size: cursor.u16()? })
    }

    /// Builds a whole record around `body`, which is padded to eight bytes.
    pub fn wrap(kind: u32, misc: u16, body: &[u8]) -> Vec<u8> {
        let size = Self::SIZE + body.len().next_multiple_of(8);
        let mut record = Vec::with_capacity(size);
        record.extend(kind.to_ne_bytes());
        record.extend(misc.to_ne_bytes());
        record.extend((size as u16).to_ne_bytes());
        record.extend(body);
        record.resize(size, 0);
        record
    }
}
