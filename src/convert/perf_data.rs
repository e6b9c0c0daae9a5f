//! The numbers of perf's own file format, for reading it and for writing it.

pub const MAGIC: &[u8; 8] = b"PERFILE2";
pub const PIPE_HEADER_SIZE: u64 = 16;
pub const TRACING_MAGIC: &[u8] = b"\x17\x08\x44tracing";
pub const MISC_MMAP_BUILD_ID: u16 = 1 << 14;
pub const MISC_BUILD_ID_SIZE: u16 = 1 << 15;
pub const EVENT_UPDATE_NAME: u64 = 2;

/// The records that perf itself writes.
pub mod user_kind {
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const AUXTRACE: u32 = 71;
    pub const STAT: u32 = 76;
    pub const EVENT_UPDATE: u32 = 78;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// `HEADER_*`.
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

/// Bits of an attribute's flags.
pub mod flag {
    pub const FREQ: u64 = 1 << 10;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const WRITE_BACKWARD: u64 = 1 << 27;
    pub const BUILD_ID: u64 = 1 << 34;
}
