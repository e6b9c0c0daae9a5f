//! Finds the chunks in the bytes of a recording. `docs/format.md` has their layout.

use std::ops::Range;

/// The first bytes of every chunk.
pub const MARKER: &[u8] = b"\x89NSREC\r\n";
/// The size of a chunk's header in format version 1.
pub const HEADER_BYTES: usize = 68;
/// The kind of chunk that holds samples.
pub const TIMELINE: u8 = 4;

/// The position and the kind of one chunk.
pub struct Chunk {
    /// The offsets of its header and payload in the file.
    pub range: Range<usize>,
    pub kind: u8,
}

/// Returns the chunks of an undamaged recording, in file order.
pub fn split(file: &[u8]) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    let mut start = 0;
    while start < file.len() {
        let header = &file[start..start + HEADER_BYTES];
        assert!(header.starts_with(MARKER), "no chunk at byte {start}");
        let stored_bytes = u32::from_le_bytes(header[28..32].try_into().unwrap());
        let end = start + HEADER_BYTES + stored_bytes as usize;
        chunks.push(Chunk { range: start..end, kind: header[11] });
        start = end;
    }
    chunks
}
