//! The records of one file of perf's, in the order in which they were written, decompressed.

use super::constants::user_record;
use crate::records::{Cursor, Header};
use crate::util::ReadAt;
use std::io;
use std::ops::Range;
use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer};

const READ_BYTES: usize = 256 << 10;
const MAX_SECTION_BYTES: u64 = 64 << 20;

/// Returns as much of a range as the file has, or nothing if that is more than 64 MiB.
pub fn read_section(file: &dyn ReadAt, offset: u64, size: u64) -> io::Result<Vec<u8>> {
    let size = size.min(file.size().saturating_sub(offset));
    let mut bytes = vec![0; if size > MAX_SECTION_BYTES { 0 } else { size as usize }];
    file.read_at(&mut bytes, offset)?;
    Ok(bytes)
}

/// One record of a perf.data.
#[derive(Clone, Copy)]
pub struct PerfRecord<'a> {
    pub header: Header,
    pub body: &'a [u8],
}

/// The result of [`RecordBuffer::next`].
enum Parsed {
    /// A record whose body is at this range of the buffer.
    Record(Header, Range<usize>),
    NeedsMore,
    Malformed,
}

/// Bytes from which records are taken, front to back.
#[derive(Default)]
struct RecordBuffer {
    bytes: Vec<u8>,
    position: usize,
}

impl RecordBuffer {
    fn next(&mut self) -> Parsed {
        let Some(header) = Header::parse(&self.bytes[self.position..]) else {
            return Parsed::NeedsMore;
        };
        let size = usize::from(header.size);
        if size < Header::SIZE {
            return Parsed::Malformed;
        }
        if size > self.remaining() {
            return Parsed::NeedsMore;
        }
        let body = self.position + Header::SIZE..self.position + size;
        self.position = body.end;
        Parsed::Record(header, body)
    }

    /// Keeps what remains, and lets `fill` append up to [`READ_BYTES`]. Returns how many it did.
    fn refill(&mut self, fill: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
        self.bytes.drain(..self.position);
        self.position = 0;
        let kept = self.bytes.len();
        self.bytes.resize(kept + READ_BYTES, 0);
        let added = fill(&mut self.bytes[kept..]);
        self.bytes.truncate(kept + *added.as_ref().unwrap_or(&0));
        added
    }

    fn remaining(&self) -> usize {
        self.bytes.len() - self.position
    }

    fn discard_rest(&mut self) {
        self.position = self.bytes.len();
    }
}

/// A reader of the records in a range of one file.
pub struct RecordStream<'a> {
    file: &'a dyn ReadAt,
    /// The part of the range that has not been read into `stored` yet.
    unread: Range<u64>,
    /// Bytes as the file has them.
    stored: RecordBuffer,
    /// All of a file's compressed records are one Zstandard stream, and a record can span two.
    zstd: DCtx<'static>,
    /// The part of `stored` that is yet to be decompressed.
    compressed: Option<Range<usize>>,
    decompressed: RecordBuffer,
    is_damaged: bool,
}

impl<'a> RecordStream<'a> {
    /// Creates a stream of the records at `range` in `file`.
    pub fn new(file: &'a dyn ReadAt, range: Range<u64>) -> Self {
        Self {
            file,
            is_damaged: range.end > file.size(),
            unread: range,
            stored: RecordBuffer::default(),
            zstd: DCtx::default(),
            compressed: None,
            decompressed: RecordBuffer::default(),
        }
    }

    /// Returns whether the records stop before their range does. It is final only at the end.
    pub fn is_damaged(&self) -> bool {
        self.is_damaged
    }

    /// Returns the next record, or `None` at the end or at damage.
    ///
    /// A record of tracing data has the data that follows it as its body.
    pub fn next(&mut self) -> io::Result<Option<PerfRecord<'_>>> {
        loop {
            match self.decompressed.next() {
                Parsed::Record(header, body) => {
                    return Ok(Some(PerfRecord { header, body: &self.decompressed.bytes[body] }));
                }
                Parsed::Malformed => break,
                Parsed::NeedsMore => {}
            }
            if let Some(compressed) = self.compressed.take() {
                if self.decompress(compressed).is_err() {
                    break;
                }
                continue;
            }
            let (header, body) = match self.stored.next() {
                Parsed::Record(header, body) => (header, body),
                Parsed::Malformed => break,
                Parsed::NeedsMore if self.read_more()? => continue,
                Parsed::NeedsMore
                    if self.stored.remaining() + self.decompressed.remaining() > 0 =>
                {
                    break;
                }
                Parsed::NeedsMore => return Ok(None),
            };
            let mut fields = Cursor::new(&self.stored.bytes[body.clone()]);
            match header.kind {
                user_record::COMPRESSED => self.compressed = Some(body),
                user_record::COMPRESSED2 => {
                    let Some(data) = fields.u64().and_then(|size| fields.take(size)) else { break };
                    let start = body.start + size_of::<u64>();
                    self.compressed = Some(start..start + data.len());
                }
                user_record::TRACING_DATA => {
                    let size = fields.u32().unwrap_or(0).into();
                    let bytes = read_section(self.file, self.skip(size), size)?;
                    self.stored = RecordBuffer { position: bytes.len(), bytes };
                    return Ok(Some(PerfRecord { header, body: &self.stored.bytes }));
                }
                user_record::AUXTRACE => {
                    let size = fields.u64().unwrap_or(0);
                    self.skip(size);
                    return Ok(Some(PerfRecord { header, body: &[] }));
                }
                _ => return Ok(Some(PerfRecord { header, body: &self.stored.bytes[body] })),
            }
        }
        self.stop_at_damage();
        Ok(None)
    }

    /// Reads more of the file, and returns false at the end of the range.
    fn read_more(&mut self) -> io::Result<bool> {
        let size =
            self.unread.end.saturating_sub(self.unread.start).min(READ_BYTES as u64) as usize;
        let added =
            self.stored.refill(|space| self.file.read_at(&mut space[..size], self.unread.start))?;
        self.unread.start += added as u64;
        Ok(added > 0)
    }

    /// Decompresses one buffer's worth from a range of `stored`, and keeps the rest for later.
    fn decompress(&mut self, range: Range<usize>) -> io::Result<()> {
        let mut input = InBuffer::around(&self.stored.bytes[range.clone()]);
        let added = self.decompressed.refill(|space| {
            let mut output = OutBuffer::around(space);
            self.zstd
                .decompress_stream(&mut output, &mut input)
                .map_err(|_| io::ErrorKind::InvalidData)?;
            Ok(output.pos())
        })?;
        let rest = range.start + input.pos()..range.end;
        // After a full buffer, the decompressor may hold more output although its input is used up.
        if !rest.is_empty() || added == READ_BYTES {
            self.compressed = Some(rest);
        }
        Ok(())
    }

    /// Moves past data that follows a record without being part of it, and returns its offset.
    fn skip(&mut self, size: u64) -> u64 {
        let offset = self.unread.start - self.stored.remaining() as u64;
        self.unread.start = offset.saturating_add(size).min(self.unread.end);
        self.stored.discard_rest();
        offset
    }

    fn stop_at_damage(&mut self) {
        self.is_damaged = true;
        self.unread = 0..0;
        self.compressed = None;
        self.stored.discard_rest();
        self.decompressed.discard_rest();
    }
}
