//! Decoding one file, a segment and a chunk at a time, and skipping what is damaged.
//!
//! A [`FileReader`] lasts for one file. The [`ReaderState`] that it borrows lasts for all of them.

use super::inode_reuse::InodeReuse;
use super::{FileCondition, Segment, symbols};
use crate::format::{
    ChunkKind, ChunkRef, DataChunk, DecodeError, Decompressor, Dictionary, Scanner, SegmentIndex,
};
use crate::symbols::DebugDirs;
use crate::util::ReadAt;
use std::io;

/// What carries over from one file to the next: buffers, and the numbering of namespaces.
#[derive(Default)]
pub struct ReaderState {
    inode_reuse: InodeReuse,
    decompressor: Decompressor,
    /// The payload of the last chunk, as it is in the file.
    stored: Vec<u8>,
    data: DataChunk,
}

/// A walk through the segments of one file. It notes each chunk that it cannot use as damage.
pub struct FileReader<'a> {
    file: &'a dyn ReadAt,
    scanner: Scanner<'a>,
    debug_dirs: Option<&'a DebugDirs>,
    state: &'a mut ReaderState,
    has_unclosed_segment: bool,
}

impl<'a> FileReader<'a> {
    /// Creates a reader at the start of `file`. `debug_dirs` name the functions that it lacks.
    pub fn new(
        file: &'a dyn ReadAt,
        debug_dirs: Option<&'a DebugDirs>,
        state: &'a mut ReaderState,
    ) -> Self {
        Self { file, scanner: Scanner::new(file), debug_dirs, state, has_unclosed_segment: false }
    }

    /// Returns the list of the next segment's chunks, or `None` at the end of the file.
    pub fn next_segment(&mut self) -> io::Result<Option<SegmentIndex>> {
        let index = self.scanner.next_segment()?;
        if index.as_ref().is_some_and(|index| !index.is_closed()) {
            self.has_unclosed_segment = true;
        }
        Ok(index)
    }

    /// Decodes all definitions of a segment.
    ///
    /// Returns `None` if a part of it needs a newer reader, since that part might change the
    /// meaning of the rest.
    pub fn read_definitions(&mut self, index: &SegmentIndex) -> io::Result<Option<Segment>> {
        if let Some(chunk) = index.chunks().iter().find(|chunk| !chunk.header.is_supported()) {
            self.scanner.add_damage(chunk.as_damage(DecodeError::TooNew));
            return Ok(None);
        }
        let mut dictionary = Dictionary::default();
        for chunk in index.chunks().iter().filter(|chunk| chunk.header.kind != ChunkKind::DATA) {
            chunk.read_payload(self.file, &mut self.state.stored)?;
            let decoded = match self.state.decompressor.payload(&chunk.header, &self.state.stored) {
                Ok(payload) if chunk.header.kind == ChunkKind::DEFINITIONS => {
                    dictionary.decode_definitions(payload)
                }
                // Any other chunk is only checked for damage.
                Ok(_) => Ok(()),
                Err(error) => Err(error),
            };
            if let Err(error) = decoded {
                self.scanner.add_damage(chunk.as_damage(error));
                match error {
                    DecodeError::TooNew => return Ok(None),
                    DecodeError::TooLarge => break,
                    DecodeError::Checksum | DecodeError::Malformed => {}
                }
            }
        }
        dictionary.sort_functions();
        if let Some(debug_dirs) = self.debug_dirs {
            symbols::add_from_debug_files(&mut dictionary, debug_dirs);
        }
        Ok(Some(Segment::new(index, dictionary, &mut self.state.inode_reuse)))
    }

    /// Decodes a data chunk, or returns `None` if it is damaged.
    pub fn read_data(
        &mut self,
        chunk: &ChunkRef,
        with_task_events: bool,
    ) -> io::Result<Option<&DataChunk>> {
        let ReaderState { decompressor, stored, data, .. } = &mut *self.state;
        chunk.read_payload(self.file, stored)?;
        let decoded = decompressor
            .payload(&chunk.header, stored)
            .and_then(|payload| data.decode(payload, chunk.header.span.from, with_task_events));
        if let Err(error) = decoded {
            self.scanner.add_damage(chunk.as_damage(error));
            return Ok(None);
        }
        Ok(Some(data))
    }

    /// Returns what was wrong with the file, once all of its segments have been returned.
    pub fn finish(self) -> FileCondition {
        let is_cut = self.scanner.ends_mid_chunk();
        FileCondition {
            size: self.file.size(),
            is_unfinished: is_cut || self.has_unclosed_segment || self.file.size() == 0,
            is_cut,
            damage: self.scanner.damage().to_vec(),
        }
    }
}
