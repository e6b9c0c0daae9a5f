//! The numbers of perf's file format, from `tools/perf/util/header.h` and
//! `tools/lib/perf/include/perf/event.h`. Import and export share them.

#![cfg_attr(not(feature = "export"), expect(dead_code, reason = "only the export uses some"))]

/// The first bytes of a little-endian perf.data file.
pub const MAGIC: &[u8; 8] = b"PERFILE2";
/// The size of the header that perf writes to a pipe, in bytes.
pub const PIPE_HEADER_BYTES: u64 = 16;
/// The first bytes of the tracing data, which holds the formats of tracepoints.
pub const TRACING_MAGIC: &[u8] = b"\x17\x08\x44tracing";
/// `PERF_RECORD_MISC_FORK_EXEC`: perf does not copy the parent's mappings for this FORK record.
pub const MISC_FORK_EXEC: u16 = 1 << 13;
/// `PERF_RECORD_MISC_MMAP_BUILD_ID`: an MMAP2 record has a build id in place of device and inode.
pub const MISC_MMAP_BUILD_ID: u16 = 1 << 14;
/// `PERF_RECORD_MISC_BUILD_ID_SIZE`: a build id record states the length of its id.
pub const MISC_BUILD_ID_SIZE: u16 = 1 << 15;
/// `PERF_EVENT_UPDATE__NAME`: an event update record holds the event's name.
pub const EVENT_UPDATE_NAME: u64 = 2;

/// The types of the records that perf itself writes: `enum perf_user_event_type`.
pub mod user_record {
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE: u32 = 71;
    pub const STAT: u32 = 76;
    pub const EVENT_UPDATE: u32 = 78;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// The numbers of the header's feature sections: `HEADER_*`.
pub mod feature {
    pub const TRACING_DATA: u64 = 1;
    pub const BUILD_ID: u64 = 2;
    pub const HOSTNAME: u64 = 3;
    pub const OSRELEASE: u64 = 4;
    pub const VERSION: u64 = 5;
    pub const ARCH: u64 = 6;
    pub const NRCPUS: u64 = 7;
    pub const EVENT_DESC: u64 = 12;
    pub const CLOCK_DATA: u64 = 29;
}

/// Bits of the flags word of a `perf_event_attr`.
pub mod attr_flag {
    pub const MMAP: u64 = 1 << 8;
    pub const COMM: u64 = 1 << 9;
    pub const FREQ: u64 = 1 << 10;
    pub const TASK: u64 = 1 << 13;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const MMAP2: u64 = 1 << 23;
    pub const COMM_EXEC: u64 = 1 << 24;
    pub const USE_CLOCKID: u64 = 1 << 25;
    pub const WRITE_BACKWARD: u64 = 1 << 27;
    pub const NAMESPACES: u64 = 1 << 28;
    pub const KSYMBOL: u64 = 1 << 29;
    pub const CGROUP: u64 = 1 << 32;
    pub const BUILD_ID: u64 = 1 << 34;
}
