//! The records of one file of perf's, in the order in which they were written, with compression undone.

use crate::convert::perf_data::user_kind;
use crate::format::ReadAt;
use crate::records::{Cursor, Header};
use std::io;
use std::ops::Range;
use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer};

const READ_SIZE: usize = 256 << 10;
pub const LARGEST_SECTION: u64 = 64 << 20;

/// As much of a range as the file has, unless that is unreasonably large.
pub fn section(source: &dyn ReadAt, offset: u64, size: u64) -> io::Result<Vec<u8>> {
    let size = size.min(source.size().saturating_sub(offset));
    let mut bytes = vec![0; if size > LARGEST_SECTION { 0 } else { size as usize }];
    source.read_at(&mut bytes, offset).map(|_| bytes)
}

/// Bytes of which the first `used` have been taken.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    used: usize,
}

enum Taken {
    Record(Header, Range<usize>),
    NeedsMore,
    Malformed,
}

impl Buffer {
    fn take(&mut self) -> Taken {
        match Header::parse(&self.bytes[self.used..]) {
            Some(header) if usize::from(header.size) < Header::SIZE => Taken::Malformed,
            Some(header) if self.used + usize::from(header.size) <= self.bytes.len() => {
                let start = self.used;
                self.used += usize::from(header.size);
                Taken::Record(header, start + Header::SIZE..self.used)
            }
            _ => Taken::NeedsMore,
        }
    }

    /// Keeps what is left, and lets `fill` append up to [`READ_SIZE`] bytes. Gives how many it did.
    fn refill(&mut self, fill: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
        self.bytes.drain(..std::mem::take(&mut self.used));
        let kept = self.bytes.len();
        self.bytes.resize(kept + READ_SIZE, 0);
        let added = fill(&mut self.bytes[kept..]);
        self.bytes.truncate(kept + added.as_ref().map_or(0, |added| *added));
        added
    }

    fn left(&self) -> usize {
        self.bytes.len() - self.used
    }
}

pub struct Stream<'a> {
    source: &'a dyn ReadAt,
    /// What has not been read into `stored` yet.
    unread: Range<u64>,
    stored: Buffer,
    /// All of a file's compressed records are one Zstandard stream, and a record can straddle two of them.
    context: DCtx<'static>,
    /// The part of `stored` that is still to be decompressed.
    packed: Option<Range<usize>>,
    unpacked: Buffer,
    /// Set at the end, if the records stop before the file's data does.
    pub is_broken: bool,
}

impl<'a> Stream<'a> {
    pub fn new(source: &'a dyn ReadAt, unread: Range<u64>) -> Self {
        let (stored, context, unpacked) = Default::default();
        Self {
            source,
            is_broken: unread.end > source.size(),
            unread,
            stored,
            context,
            packed: None,
            unpacked,
        }
    }

    fn unpack(&mut self, packed: Range<usize>) -> io::Result<()> {
        let mut input = InBuffer::around(&self.stored.bytes[packed.clone()]);
        let added = self.unpacked.refill(|room| {
            let mut output = OutBuffer::around(room);
            self.context
                .decompress_stream(&mut output, &mut input)
                .map_err(|_| io::ErrorKind::InvalidData)?;
            Ok(output.pos())
        })?;
        self.packed = Some(packed.start + input.pos()..packed.end)
            .filter(|rest| !rest.is_empty() || added == READ_SIZE);
        Ok(())
    }

    /// Steps over data that follows a record without being part of it, and gives where that is.
    fn skip(&mut self, size: u64) -> u64 {
        let offset = self.unread.start - self.stored.left() as u64;
        (self.unread.start, self.stored.used) =
            (offset.saturating_add(size).min(self.unread.end), self.stored.bytes.len());
        offset
    }

    /// The next record's header and body. The body of tracing data is the data that follows it.
    pub fn next(&mut self) -> io::Result<Option<(Header, &[u8])>> {
        loop {
            match (self.unpacked.take(), self.packed.clone()) {
                (Taken::Record(header, body), _) => {
                    return Ok(Some((header, &self.unpacked.bytes[body])));
                }
                (Taken::NeedsMore, None) => {}
                (Taken::NeedsMore, Some(packed)) if self.unpack(packed.clone()).is_ok() => continue,
                _ => break,
            }
            let (header, body) = match self.stored.take() {
                Taken::Record(header, body) => (header, body),
                Taken::Malformed => break,
                Taken::NeedsMore => {
                    let size =
                        self.unread.end.saturating_sub(self.unread.start).min(READ_SIZE as u64)
                            as usize;
                    match self
                        .stored
                        .refill(|room| self.source.read_at(&mut room[..size], self.unread.start))?
                    {
                        0 if self.stored.left() + self.unpacked.left() == 0 => return Ok(None),
                        0 => break,
                        added => self.unread.start += added as u64,
                    }
                    continue;
                }
            };
            let mut fields = Cursor::new(&self.stored.bytes[body.clone()]);
            match header.kind {
                user_kind::COMPRESSED => self.packed = Some(body),
                user_kind::COMPRESSED2 => match fields.u64().and_then(|size| fields.take(size)) {
                    Some(data) => self.packed = Some(body.start + 8..body.start + 8 + data.len()),
                    None => break,
                },
                user_kind::TRACING_DATA => {
                    let size = fields.u32().unwrap_or(0).into();
                    let bytes = section(self.source, self.skip(size), size)?;
                    self.stored = Buffer { used: bytes.len(), bytes };
                    return Ok(Some((header, &self.stored.bytes)));
                }
                user_kind::AUXTRACE => {
                    let size = fields.u64().unwrap_or(0);
                    self.skip(size);
                    return Ok(Some((header, &[])));
                }
                _ => return Ok(Some((header, &self.stored.bytes[body]))),
            }
        }
        (self.is_broken, self.unread, self.packed) = (true, 0..0, None);
        (self.stored, self.unpacked) = Default::default();
        Ok(None)
    }
}
