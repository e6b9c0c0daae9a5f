//! Bounded reads of a file that a container can change at any moment.

use super::SymbolResult;
use crate::format::records::SymbolError;
use crate::model::MonotonicNs;
use crate::sys::{self, FileStat, clock};
use crate::util::ReadAt;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

/// An open regular file. It reads as being as long as it was when it was opened.
pub struct OpenFile {
    file: File,
    stat: FileStat,
}

impl OpenFile {
    /// Opens a pinned file, and fails unless it is a regular one.
    pub fn new(pinned: impl AsFd) -> SymbolResult<Self> {
        let file = sys::open_regular(pinned)?;
        Ok(Self { stat: sys::cached_stat(&file, "")?, file })
    }

    /// Returns its status from when it was opened.
    pub fn stat(&self) -> &FileStat {
        &self.stat
    }

    /// Returns whether its status is another than when it was opened.
    pub fn has_changed_since_open(&self) -> bool {
        !sys::cached_stat(&self.file, "").is_ok_and(|stat| stat == self.stat)
    }

    /// Returns whether it has had the size and contents of `pinned` from the time `since` on.
    ///
    /// A new ctime alone may come from a `cp -p` of as many bytes. It is harmless if a deletion
    /// explains it, or if it is older than `since`.
    pub fn is_unchanged(&self, pinned: &FileStat, since: MonotonicNs) -> bool {
        let Ok(stat) = sys::cached_stat(&self.file, "") else { return false };
        let is_ctime_harmless = stat.ctime == pinned.ctime
            || stat.link_count != pinned.link_count
            || clock::latest_time_of_file_stamp(stat.ctime) <= since;
        stat.size == pinned.size && stat.mtime == pinned.mtime && is_ctime_harmless
    }
}

impl ReadAt for OpenFile {
    fn size(&self) -> u64 {
        self.stat.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let size = self.size().saturating_sub(offset).min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..size], offset)?;
        Ok(size)
    }
}

/// Reads exactly `size` bytes from `offset`. It fails if `size` is more than `max_size`.
pub fn read_exact(
    file: &dyn ReadAt,
    offset: u64,
    size: u64,
    max_size: u64,
) -> SymbolResult<Vec<u8>> {
    check_range(file, offset, size, max_size)?;
    let mut bytes = vec![0; size as usize];
    if file.read_at(&mut bytes, offset)? != bytes.len() {
        return Err(SymbolError::MALFORMED);
    }
    Ok(bytes)
}

/// Fails unless the range is within the file, and at most `max_size` long.
pub(super) fn check_range(
    file: &dyn ReadAt,
    offset: u64,
    size: u64,
    max_size: u64,
) -> SymbolResult<()> {
    if offset.checked_add(size).is_none_or(|end| end > file.size()) {
        return Err(SymbolError::MALFORMED);
    }
    if size > max_size {
        return Err(SymbolError::TOO_LARGE);
    }
    Ok(())
}
