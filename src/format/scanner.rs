//! Finds the frames and segments in a stream that may be cut or damaged anywhere.

use super::frame::{HEADER_SIZE, LARGEST_HEADER};
use super::{Fault, FrameHeader, FrameKind, MAGIC};
use crate::records::Cursor;
use std::io;

/// A segment with more frames than this is read as several, which bounds its index.
const MOST_FRAMES: usize = 1 << 18;
const MOST_DAMAGE_ENTRIES: usize = 1000;
pub const END_PAYLOAD_SIZE: usize = 24;

/// Bytes that can be read at any offset.
pub trait ReadAt {
    fn size(&self) -> u64;

    /// Fills `buffer`, or as much of it as there are bytes for, and gives that count.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
}

impl ReadAt for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        io::Read::read(&mut self.get(offset as usize..).unwrap_or_default(), buffer)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct FrameRef {
    pub offset: u64,
    pub header: FrameHeader,
}

impl FrameRef {
    /// Reads the stored payload into `buffer`. Bytes that are missing fail the checksum later.
    pub fn read(&self, source: &dyn ReadAt, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.resize(self.header.stored_size as usize, 0);
        let size = source.read_at(buffer, self.offset + u64::from(self.header.header_size))?;
        buffer.truncate(size);
        Ok(())
    }

    pub fn damage(&self, fault: Fault) -> Damage {
        Damage { offset: self.offset, size: self.header.frame_size(), fault }
    }
}

/// Bytes that could not be used. A size of zero stands for frames that are missing at that place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage {
    pub offset: u64,
    pub size: u64,
    pub fault: Fault,
}

/// The frames of one segment, in order. Never empty.
#[derive(Debug)]
pub struct SegmentIndex {
    pub frames: Vec<FrameRef>,
}

impl SegmentIndex {
    pub fn id(&self) -> u64 {
        self.frames[0].header.segment
    }

    /// Whether its writer finished it.
    pub fn is_closed(&self) -> bool {
        self.frames.last().is_some_and(|frame| frame.header.kind == FrameKind::END)
    }

    pub fn of_kind(&self, kind: FrameKind) -> impl Iterator<Item = &FrameRef> {
        self.frames.iter().filter(move |frame| frame.header.kind == kind)
    }

    /// The earliest and latest Unix time in it.
    pub fn wall_span(&self) -> (i64, i64) {
        let spans = self
            .frames
            .iter()
            .map(|FrameRef { header, .. }| (header.wall(header.start), header.wall(header.end)));
        spans.fold((i64::MAX, i64::MIN), |(first, last), (start, end)| {
            (first.min(start), last.max(end))
        })
    }
}

/// Walks from header to header. It reads a payload only where the next header is not the one expected.
pub struct Scanner<'a> {
    source: &'a dyn ReadAt,
    position: u64,
    /// The header at `position`, if it has been read.
    ahead: Option<FrameHeader>,
    held: Option<FrameRef>,
    /// What may still be spent on payloads that turn out bad. Forged headers would otherwise cost quadratic time.
    allowance: u64,
    buffer: Vec<u8>,
    pub damage: Vec<Damage>,
    /// The bytes of an unfinished last frame, as a crash or a running recorder leaves it.
    pub torn_tail: u64,
}

impl<'a> Scanner<'a> {
    pub fn new(source: &'a dyn ReadAt) -> Self {
        let allowance = source.size().saturating_mul(4);
        Self {
            source,
            position: 0,
            ahead: None,
            held: None,
            allowance,
            buffer: Vec::new(),
            damage: Vec::new(),
            torn_tail: 0,
        }
    }

    pub fn next_segment(&mut self) -> io::Result<Option<SegmentIndex>> {
        let mut frames: Vec<FrameRef> = Vec::new();
        while let Some(frame) =
            self.held.take().map_or_else(|| self.next_frame(), |frame| Ok(Some(frame)))?
        {
            let expected = match frames.last() {
                None => 0,
                Some(FrameRef { header: last, .. })
                    if last.segment == frame.header.segment
                        && last.sequence < frame.header.sequence
                        && frames.len() < MOST_FRAMES =>
                {
                    last.sequence + 1
                }
                Some(_) => {
                    self.held = Some(frame);
                    break;
                }
            };
            if frame.header.sequence != expected {
                self.note(Damage { offset: frame.offset, size: 0, fault: Fault::Checksum });
            }
            frames.push(frame);
        }
        Ok((!frames.is_empty()).then_some(SegmentIndex { frames }))
    }

    /// Adds to the damage found, joining neighbours so that the list stays short.
    pub fn note(&mut self, damage: Damage) {
        let full = self.damage.len() >= MOST_DAMAGE_ENTRIES;
        match self.damage.last_mut() {
            Some(last) if full || last.offset + last.size == damage.offset => {
                last.size += damage.size
            }
            _ => self.damage.push(damage),
        }
    }

    fn next_frame(&mut self) -> io::Result<Option<FrameRef>> {
        let size = self.source.size();
        while self.position < size {
            let offset = self.position;
            let header = self
                .ahead
                .take()
                .map_or_else(|| header_at(self.source, offset), |header| Ok(Some(header)))?;
            let mut fault = Fault::Checksum;
            if let Some(header) = header {
                let frame = FrameRef { offset, header };
                match header.check_sizes() {
                    Ok(()) if self.accept(&frame)? => return Ok(Some(frame)),
                    Ok(()) => {}
                    Err(refusal) => fault = refusal,
                }
            }
            self.position = self.find_header(offset + 1)?;
            let unfinished = match header {
                Some(header) => fault == Fault::Checksum && offset + header.frame_size() > size,
                None => self.is_start_of_header(offset)?,
            };
            if unfinished && self.position == size {
                self.torn_tail = size - offset;
            } else {
                self.note(Damage { offset, size: self.position - offset, fault });
            }
        }
        Ok(None)
    }

    /// Moves past `frame` if it is all there. A torn frame can have another file's bytes where its own should be.
    fn accept(&mut self, frame: &FrameRef) -> io::Result<bool> {
        let (header, end) = (frame.header, frame.offset + frame.header.frame_size());
        if end > self.source.size() {
            return Ok(false);
        }
        let next = header_at(self.source, end)?;
        if !next.is_some_and(|next| {
            next.segment == header.segment && Some(next.sequence) == header.sequence.checked_add(1)
        }) {
            if self.allowance < header.frame_size() {
                return Ok(false);
            }
            frame.read(self.source, &mut self.buffer)?;
            if crc32fast::hash(&self.buffer) != header.payload_checksum {
                self.allowance -= header.frame_size();
                return Ok(false);
            }
        }
        (self.position, self.ahead) = (end, next);
        Ok(true)
    }

    fn is_start_of_header(&self, offset: u64) -> io::Result<bool> {
        let mut bytes = [0; HEADER_SIZE];
        let size = self.source.read_at(&mut bytes, offset)?;
        Ok(size < HEADER_SIZE && MAGIC.starts_with(&bytes[..size.min(MAGIC.len())]))
    }

    /// The offset of the next sound header, or the end of the stream.
    fn find_header(&mut self, mut offset: u64) -> io::Result<u64> {
        const STRIDE: usize = 4096;
        let mut bytes = [0; STRIDE + LARGEST_HEADER];
        while offset < self.source.size() {
            let size = self.source.read_at(&mut bytes, offset)?;
            let sound = |&at: &usize| {
                bytes[at] == MAGIC[0] && FrameHeader::parse(&bytes[at..size]).is_some()
            };
            if let Some(at) = (0..size.min(STRIDE)).find(sound) {
                return Ok(offset + at as u64);
            }
            offset += STRIDE as u64;
        }
        Ok(self.source.size())
    }
}

fn header_at(source: &dyn ReadAt, offset: u64) -> io::Result<Option<FrameHeader>> {
    let mut bytes = [0; LARGEST_HEADER];
    let size = source.read_at(&mut bytes, offset)?;
    Ok(FrameHeader::parse(&bytes[..size]))
}

/// The span in Unix time of a stream made only of closed segments, from their end frames alone.
pub fn sealed_span(source: &dyn ReadAt) -> Option<(i64, i64)> {
    let mut bytes = [0; HEADER_SIZE + END_PAYLOAD_SIZE];
    let (mut end, mut span) = (source.size(), (i64::MAX, i64::MIN));
    loop {
        let offset = end.checked_sub(bytes.len() as u64)?;
        source.read_at(&mut bytes, offset).ok()?;
        let header = FrameHeader::parse(&bytes)
            .filter(|header| header.kind == FrameKind::END && header.is_understood())?;
        let mut payload = Cursor::new(
            Some(&bytes[HEADER_SIZE..])
                .filter(|payload| crc32fast::hash(payload) == header.payload_checksum)?,
        );
        let mut number = || payload.array().map(i64::from_le_bytes);
        end = offset.checked_sub(number()? as u64)?;
        span = (span.0.min(number()?), span.1.max(number()?));
        header_at(source, end)
            .ok()?
            .filter(|first| first.segment == header.segment && first.sequence == 0)?;
        if end == 0 {
            return Some(span);
        }
    }
}
