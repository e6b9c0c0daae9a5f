//! Rendered records that wait on disk: many lists of [`SpilledRecords`] share one [`SpillFile`].

use crate::error::{Result, ResultExt};
use crate::model::UnixNs;
use crate::reader::temporary_file;
use nix::fcntl::{FallocateFlags, fallocate};
use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// The size from which on records are compressed and written. Each list holds one such block.
const BLOCK_BYTES: usize = 64 << 10;
/// Blocks start at multiples of this, so that the filesystem can free each by itself.
const BLOCK_ALIGNMENT: u64 = 4096;
const ZSTD_LEVEL: i32 = 1;

/// A temporary file of compressed blocks, which is created with the first of them.
#[derive(Default)]
pub struct SpillFile {
    file: Option<File>,
    size: u64,
}

impl SpillFile {
    /// Appends a block, and returns where it is.
    fn write(&mut self, block: &[u8]) -> Result<Range<u64>> {
        let compressed = zstd::bulk::compress(block, ZSTD_LEVEL)?;
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(temporary_file()?),
        };
        file.write_all_at(&compressed, self.size)
            .context("cannot write the records of many hosts to a temporary file")
            .map_err(|error| {
                error.with_remedy("Set TMPDIR to a folder with more room, or choose with --host.")
            })?;
        let place = self.size..self.size + compressed.len() as u64;
        self.size = place.end.next_multiple_of(BLOCK_ALIGNMENT);
        Ok(place)
    }

    /// Returns a block that was written, and frees its room on the disk.
    fn take(&self, place: Range<u64>) -> Result<Vec<u8>> {
        let file = self.file.as_ref().expect("a block has been written");
        let mut compressed = vec![0; (place.end - place.start) as usize];
        file.read_exact_at(&mut compressed, place.start)?;
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let size = place.end.next_multiple_of(BLOCK_ALIGNMENT) - place.start;
        fallocate(file, flags, place.start as libc::off_t, size as libc::off_t)
            .ok_or_debug("cannot free a part of a temporary file");
        Ok(zstd::decode_all(compressed.as_slice())?)
    }
}

/// A list of records with their times. All are pushed, and flushed, before the first is popped.
#[derive(Default)]
pub struct SpilledRecords {
    /// Where its blocks are in the file.
    places: VecDeque<Range<u64>>,
    /// The block that is being filled or emptied. Each record in it follows its time and its size.
    block: VecDeque<u8>,
}

impl SpilledRecords {
    /// Appends a record.
    pub fn push(&mut self, file: &mut SpillFile, time: UnixNs, record: &[u8]) -> Result<()> {
        self.block.extend(time.0.to_ne_bytes());
        self.block.extend(record.len().to_ne_bytes());
        self.block.extend(record);
        if self.block.len() >= BLOCK_BYTES {
            self.flush(file)?;
        }
        Ok(())
    }

    /// Writes the records that are still in memory.
    pub fn flush(&mut self, file: &mut SpillFile) -> Result<()> {
        if !self.block.is_empty() {
            self.places.push_back(file.write(self.block.make_contiguous())?);
            self.block.clear();
        }
        Ok(())
    }

    /// Moves the first record into `record` and returns its time, if there is one.
    pub fn pop(&mut self, file: &SpillFile, record: &mut Vec<u8>) -> Result<Option<UnixNs>> {
        if self.block.is_empty() {
            let Some(place) = self.places.pop_front() else { return Ok(None) };
            self.block = file.take(place)?.into();
        }
        let mut time = [0; size_of::<i64>()];
        let mut size = [0; size_of::<usize>()];
        self.block.read_exact(&mut time)?;
        self.block.read_exact(&mut size)?;
        record.resize(usize::from_ne_bytes(size), 0);
        self.block.read_exact(record)?;
        Ok(Some(UnixNs(i64::from_ne_bytes(time))))
    }
}
