//! Finding the chunks and segments in a file that may be cut or damaged anywhere.
//!
//! The [`Scanner`] returns one [`SegmentIndex`] at a time, and lists what it had to skip as
//! [`Damage`]. It reads only headers, unless something is wrong.

use super::chunk::{EndPayload, HEADER_BYTES, MAX_HEADER_BYTES};
use super::{ChunkHeader, ChunkKind, DecodeError, MAGIC, SegmentId};
use crate::model::{TimeSpan, UnixNs};
use crate::util::ReadAt;
use std::io;
use std::ops::Range;

/// A segment with more chunks than this is read as several, which bounds its index.
const MAX_CHUNKS: usize = 1 << 18;
const MAX_DAMAGE_ENTRIES: usize = 1000;

/// A chunk's header, and where it is in its file.
#[derive(Clone, Copy, Debug)]
pub struct ChunkRef {
    pub offset: u64,
    pub header: ChunkHeader,
}

impl ChunkRef {
    /// Reads the stored payload into `buffer`. If bytes are missing, its checksum will not match.
    pub fn read_payload(&self, file: &dyn ReadAt, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.resize(self.header.stored_size as usize, 0);
        let size = file.read_at(buffer, self.offset + u64::from(self.header.header_size))?;
        buffer.truncate(size);
        Ok(())
    }

    /// Returns the damage that stands for this chunk being unusable.
    pub fn as_damage(&self, error: DecodeError) -> Damage {
        Damage { offset: self.offset, size: self.header.chunk_size(), error }
    }
}

/// A range of a file that could not be used. A size of zero means that chunks are missing there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage {
    pub offset: u64,
    pub size: u64,
    pub error: DecodeError,
}

/// The chunks of one segment, of which there is at least one.
#[derive(Clone, Debug)]
pub struct SegmentIndex {
    chunks: Vec<ChunkRef>,
}

impl SegmentIndex {
    /// Creates it of chunks with rising sequence numbers, unless there are none.
    pub fn new(chunks: Vec<ChunkRef>) -> Option<Self> {
        (!chunks.is_empty()).then_some(Self { chunks })
    }

    /// Returns the part of the file from its first chunk to the end of its last.
    pub fn bytes(&self) -> Range<u64> {
        let last = &self.chunks[self.chunks.len() - 1];
        self.chunks[0].offset..last.offset + last.header.chunk_size()
    }

    /// Returns all chunks, in the order of the file.
    pub fn chunks(&self) -> &[ChunkRef] {
        &self.chunks
    }

    /// Returns the chunks that hold samples.
    pub fn data_chunks(&self) -> impl Iterator<Item = &ChunkRef> {
        self.chunks.iter().filter(|chunk| chunk.header.kind == ChunkKind::DATA)
    }

    /// Returns the header of its first chunk.
    pub fn first(&self) -> &ChunkHeader {
        &self.chunks[0].header
    }

    /// Returns the header of its last chunk.
    pub fn last(&self) -> &ChunkHeader {
        &self.chunks[self.chunks.len() - 1].header
    }

    /// Returns the segment's id.
    pub fn id(&self) -> SegmentId {
        self.first().segment
    }

    /// Returns whether its writer finished it.
    pub fn is_closed(&self) -> bool {
        self.last().kind == ChunkKind::END
    }

    /// Returns the time that it covers, on the wall clock.
    pub fn wall_span(&self) -> TimeSpan<UnixNs> {
        self.chunks
            .iter()
            .map(|chunk| chunk.header.wall_span())
            .fold(TimeSpan::EMPTY, TimeSpan::union)
    }
}

/// A walk through one file, from header to header.
pub struct Scanner<'a> {
    file: &'a dyn ReadAt,
    position: u64,
    /// Where the walk ends.
    end: u64,
    /// The header at `position`, if it has been read already.
    next_header: Option<ChunkHeader>,
    /// The first chunk of the next segment, which was found while the last one was collected.
    peeked: Option<ChunkRef>,
    /// How many more bytes may be read of payloads that turn out to be bad. Forged headers would
    /// otherwise cost quadratic time.
    resync_budget: u64,
    buffer: Vec<u8>,
    damage: Vec<Damage>,
    ends_mid_chunk: bool,
}

impl<'a> Scanner<'a> {
    /// Creates a scanner at the start of `file`.
    pub fn new(file: &'a dyn ReadAt) -> Self {
        Self::within(file, 0..file.size())
    }

    /// Creates a scanner of only these `bytes` of `file`.
    pub fn within(file: &'a dyn ReadAt, bytes: Range<u64>) -> Self {
        Self {
            file,
            position: bytes.start,
            end: bytes.end,
            next_header: None,
            peeked: None,
            resync_budget: (bytes.end - bytes.start).saturating_mul(4),
            buffer: Vec::new(),
            damage: Vec::new(),
            ends_mid_chunk: false,
        }
    }

    /// Returns the next segment, or `None` at the end of the file.
    pub fn next_segment(&mut self) -> io::Result<Option<SegmentIndex>> {
        let mut chunks: Vec<ChunkRef> = Vec::new();
        while let Some(chunk) = self.next_chunk()? {
            let mut expected_sequence = 0;
            if let Some(ChunkRef { header: last, .. }) = chunks.last() {
                let is_same_segment =
                    last.segment == chunk.header.segment && last.sequence < chunk.header.sequence;
                if !is_same_segment || chunks.len() >= MAX_CHUNKS {
                    self.peeked = Some(chunk);
                    break;
                }
                expected_sequence = last.sequence + 1;
            }
            if chunk.header.sequence != expected_sequence {
                self.add_damage(Damage {
                    offset: chunk.offset,
                    size: 0,
                    error: DecodeError::Checksum,
                });
            }
            chunks.push(chunk);
        }
        Ok(SegmentIndex::new(chunks))
    }

    /// Adds to the list of damage. Neighbouring entries are joined, so that it stays short.
    fn add_damage(&mut self, damage: Damage) {
        let is_full = self.damage.len() >= MAX_DAMAGE_ENTRIES;
        match self.damage.last_mut() {
            Some(last) if is_full || last.offset + last.size == damage.offset => {
                last.size += damage.size
            }
            _ => self.damage.push(damage),
        }
    }

    /// Returns the damage that has been found so far.
    pub fn damage(&self) -> &[Damage] {
        &self.damage
    }

    /// Returns whether the file ends in an unfinished chunk, as a crash or a running recorder
    /// leaves it. That does not count as damage.
    pub fn ends_mid_chunk(&self) -> bool {
        self.ends_mid_chunk
    }

    fn next_chunk(&mut self) -> io::Result<Option<ChunkRef>> {
        if let Some(chunk) = self.peeked.take() {
            return Ok(Some(chunk));
        }
        let file_size = self.end;
        while self.position < file_size {
            let offset = self.position;
            let header = match self.next_header.take() {
                Some(header) => Some(header),
                None => header_at(self.file, offset)?,
            };
            let mut error = DecodeError::Checksum;
            if let Some(header) = header {
                let chunk = ChunkRef { offset, header };
                match header.check_sizes() {
                    Ok(()) if self.step_over(&chunk)? => return Ok(Some(chunk)),
                    Ok(()) => {}
                    Err(size_error) => error = size_error,
                }
            }
            self.position = self.find_header(offset + 1)?;
            let is_unfinished = match header {
                Some(header) => {
                    error == DecodeError::Checksum && offset + header.chunk_size() > file_size
                }
                None => self.is_cut_header(offset)?,
            };
            if is_unfinished && self.position == file_size {
                self.ends_mid_chunk = true;
            } else {
                self.add_damage(Damage { offset, size: self.position - offset, error });
            }
        }
        Ok(None)
    }

    /// Moves past `chunk` and returns true, if all of it is there.
    ///
    /// A chunk that was cut can have another file's bytes where its own should be. So unless the
    /// segment's next chunk follows it, its checksum is tested.
    fn step_over(&mut self, chunk: &ChunkRef) -> io::Result<bool> {
        let header = chunk.header;
        let end = chunk.offset + header.chunk_size();
        if end > self.end {
            return Ok(false);
        }
        let next_header = header_at(self.file, end)?;
        let is_continued = next_header.is_some_and(|next| {
            next.segment == header.segment && Some(next.sequence) == header.sequence.checked_add(1)
        });
        if !is_continued {
            if self.resync_budget < header.chunk_size() {
                return Ok(false);
            }
            chunk.read_payload(self.file, &mut self.buffer)?;
            if crc32fast::hash(&self.buffer) != header.payload_checksum {
                self.resync_budget -= header.chunk_size();
                return Ok(false);
            }
        }
        self.position = end;
        self.next_header = next_header;
        Ok(true)
    }

    /// Returns whether the file ends in the first bytes of a header that starts at `offset`.
    fn is_cut_header(&self, offset: u64) -> io::Result<bool> {
        let mut bytes = [0; HEADER_BYTES];
        let size = self.file.read_at(&mut bytes, offset)?;
        Ok(size < HEADER_BYTES && MAGIC.starts_with(&bytes[..size.min(MAGIC.len())]))
    }

    /// Returns the offset of the first valid header from `offset` on, or else the file's size.
    fn find_header(&self, mut offset: u64) -> io::Result<u64> {
        const STRIDE: usize = 4096;
        let mut bytes = [0; STRIDE + MAX_HEADER_BYTES];
        while offset < self.end {
            let size = self.file.read_at(&mut bytes, offset)?;
            for start in 0..size.min(STRIDE) {
                if bytes[start] == MAGIC[0] && ChunkHeader::parse(&bytes[start..size]).is_some() {
                    return Ok(offset + start as u64);
                }
            }
            offset += STRIDE as u64;
        }
        Ok(self.end)
    }
}

fn header_at(file: &dyn ReadAt, offset: u64) -> io::Result<Option<ChunkHeader>> {
    let mut bytes = [0; MAX_HEADER_BYTES];
    let size = file.read_at(&mut bytes, offset)?;
    Ok(ChunkHeader::parse(&bytes[..size]))
}

/// A segment as its end chunk describes it.
pub struct ClosedSegment {
    pub first: ChunkRef,
    /// The offset just after its end chunk.
    pub end: u64,
    pub wall_span: TimeSpan<UnixNs>,
}

/// Returns the segments of a file in their order, if it consists of closed segments only.
///
/// It walks back from one end chunk to the one before, which is far less than a scan reads.
pub fn closed_segments(file: &dyn ReadAt) -> Option<Vec<ClosedSegment>> {
    let mut bytes = [0; HEADER_BYTES + EndPayload::SIZE];
    let mut segments = Vec::new();
    let mut segment_end = file.size();
    loop {
        let offset = segment_end.checked_sub(bytes.len() as u64)?;
        file.read_at(&mut bytes, offset).ok()?;
        let header = ChunkHeader::parse(&bytes)?;
        let payload = bytes.last_chunk()?;
        if header.kind != ChunkKind::END
            || !header.is_supported()
            || crc32fast::hash(payload) != header.payload_checksum
        {
            return None;
        }
        let end = EndPayload::from_bytes(payload);
        let segment_start = offset.checked_sub(end.segment_size)?;
        let first = header_at(file, segment_start).ok()??;
        if first.segment != header.segment || first.sequence != 0 {
            return None;
        }
        let first = ChunkRef { offset: segment_start, header: first };
        segments.push(ClosedSegment { first, end: segment_end, wall_span: end.wall_span });
        if segment_start == 0 {
            segments.reverse();
            return Some(segments);
        }
        segment_end = segment_start;
    }
}
