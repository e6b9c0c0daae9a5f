//! The kernel's records, decoded from the bytes in a ring or a perf.data. No I/O happens here.
//!
//! Every record starts with a [`Header`]. Where its other fields are depends on the event that
//! wrote it, which a [`SampleFormat`] describes. A sample decodes to a [`RawSample`], and any other
//! record to a [`Sideband`], which is perf's word for the records that describe tasks, mappings and
//! cgroups. Both borrow the ring's bytes, so a reader copies them into a [`SampleBatch`] or a
//! [`SidebandBatch`] for the writer.

mod batch;
mod callchain;
mod cursor;
mod leaf;
mod sample;
mod sideband;
#[cfg(test)]
mod tests;

pub use batch::{
    ByteRange, EventCount, Sample, SampleBatch, SampleTime, SidebandBatch, bytes_equal,
};
pub use callchain::{Callchain, DEFAULT_MAX_STACK, GUEST_ADDRESS, callchain_marker};
pub use cursor::{Cursor, words};
#[cfg(any(feature = "export", feature = "testing"))]
pub use cursor::{bytes_of, pack_u32s};
pub use leaf::is_in_guest;
pub use sample::{RawSample, SampleFields, SampleFormat};
pub use sideband::{FileId, NamespaceInode, RawMapping, RecordBody, Sideband, namespace_inodes};

/// The values of [`Header::kind`]: `PERF_RECORD_*`.
pub mod kind {
    pub use perf_event_open_sys::bindings::{
        PERF_RECORD_CGROUP as CGROUP, PERF_RECORD_COMM as COMM, PERF_RECORD_EXIT as EXIT,
        PERF_RECORD_FORK as FORK, PERF_RECORD_KSYMBOL as KSYMBOL, PERF_RECORD_LOST as LOST,
        PERF_RECORD_LOST_SAMPLES as LOST_SAMPLES, PERF_RECORD_MMAP as MMAP,
        PERF_RECORD_MMAP2 as MMAP2, PERF_RECORD_NAMESPACES as NAMESPACES,
        PERF_RECORD_SAMPLE as SAMPLE, PERF_RECORD_THROTTLE as THROTTLE,
        PERF_RECORD_UNTHROTTLE as UNTHROTTLE,
    };

    /// The user's part of the callchains of earlier samples. Since Linux 6.19.
    pub const CALLCHAIN_DEFERRED: u32 = 22;
}

/// The bits of [`Header::misc`]: `PERF_RECORD_MISC_*`.
pub mod misc {
    use perf_event_open_sys::bindings;

    pub const CPUMODE_MASK: u16 = bindings::PERF_RECORD_MISC_CPUMODE_MASK as u16;
    pub const KERNEL: u16 = bindings::PERF_RECORD_MISC_KERNEL as u16;
    pub const USER: u16 = bindings::PERF_RECORD_MISC_USER as u16;
    pub const GUEST_KERNEL: u16 = bindings::PERF_RECORD_MISC_GUEST_KERNEL as u16;
    pub const GUEST_USER: u16 = bindings::PERF_RECORD_MISC_GUEST_USER as u16;
    pub const COMM_EXEC: u16 = bindings::PERF_RECORD_MISC_COMM_EXEC as u16;
    pub const MMAP_DATA: u16 = bindings::PERF_RECORD_MISC_MMAP_DATA as u16;
}

/// The eight bytes in front of every record: `struct perf_event_header`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: u32,
    pub misc: u16,
    /// The size of the record in bytes, this header included.
    pub size: u16,
}

impl Header {
    /// The size of the header in bytes.
    pub const SIZE: usize = 8;

    /// Decodes the header at the start of `bytes`.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut cursor = Cursor::new(bytes);
        Some(Self { kind: cursor.u32()?, misc: cursor.u16()?, size: cursor.u16()? })
    }

    /// Returns a record made of a header and `body`, padded to a multiple of eight bytes.
    #[cfg(any(test, feature = "export", feature = "testing"))]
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
