//! Reading at an offset, from a file or from memory.

use std::io;

/// Bytes of a fixed size that can be read at any offset, as with `pread`.
pub trait ReadAt {
    /// Returns the size in bytes.
    fn size(&self) -> u64;

    /// Fills `buffer` from `offset` on, and returns the count, which is short only at the end.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
}

impl ReadAt for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut rest = self.get(offset as usize..).unwrap_or_default();
        io::Read::read(&mut rest, buffer)
    }
}
