//! A chunk: a [`ChunkHeader`] and one payload, which is compressed and checksummed on its own.

use super::wire::PayloadWriter;
use super::{DecodeError, SegmentId};
use crate::model::{MonotonicNs, TimeSpan, UnixNs, WallOffset};
use crate::util::uint_from_le;
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective;
use zstd::zstd_safe::{self, CCtx, CParameter, DCtx, InBuffer, OutBuffer, ResetDirective};

/// The bytes that every chunk starts with.
pub const MAGIC: [u8; 8] = *b"\x89NSREC\r\n";
/// The size of the header that this release writes.
pub const HEADER_BYTES: usize = 68;
/// The largest header that a later release may write.
pub const MAX_HEADER_BYTES: usize = 256;
const FORMAT_VERSION: u8 = 1;
/// The largest payload, stored or unpacked.
pub const MAX_PAYLOAD_BYTES: usize = 4 << 20;
/// How many times larger than its chunk a payload may be. It keeps a small file quick to read.
const MAX_COMPRESSION_RATIO: usize = 200;
const CODEC_NONE: u8 = 0;
const CODEC_ZSTD: u8 = 1;
/// The size below which a column's own entropy tables cost more than they save.
const MIN_ZSTD_BLOCK_BYTES: usize = 400;

/// What a chunk holds. A reader may skip an unknown even kind, but not an odd one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkKind(pub u8);

impl ChunkKind {
    /// Records that say what the segment's ids mean.
    pub const DEFINITIONS: Self = Self(2);
    /// Samples, task events, losses and gaps.
    pub const DATA: Self = Self(4);
    /// An [`EndPayload`], which closes the segment.
    pub const END: Self = Self(6);
}

/// What a header tells of its payload, so that a reader can skip it. Earlier releases set no bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChunkFlags(u8);

impl ChunkFlags {
    /// It has only [definitions of code](super::records::is_code_kind).
    pub const ONLY_CODE: Self = Self(1);
    /// It has an OOM kill.
    pub const OOM_KILL: Self = Self(2);

    /// Returns whether it has the bit of `flag`.
    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }
}

/// The fixed fields in front of a chunk's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkHeader {
    pub header_size: u16,
    pub version: u8,
    pub kind: ChunkKind,
    pub codec: u8,
    pub flags: ChunkFlags,
    pub segment: SegmentId,
    /// Its position in the segment, from 0.
    pub sequence: u32,
    /// The size of the payload as it is in the file.
    pub stored_size: u32,
    /// The size of the payload once it is decompressed.
    pub payload_size: u32,
    /// The CRC-32 of the payload as it is in the file.
    pub payload_checksum: u32,
    /// The time that it covers.
    pub span: TimeSpan<MonotonicNs>,
    /// What converts the times in this chunk to the wall clock.
    pub wall_offset: WallOffset,
}

impl ChunkHeader {
    /// Creates the header of a chunk whose payload is yet to come.
    pub fn new(
        kind: ChunkKind,
        segment: SegmentId,
        sequence: u32,
        span: TimeSpan<MonotonicNs>,
        wall_offset: WallOffset,
    ) -> Self {
        Self {
            header_size: HEADER_BYTES as u16,
            version: FORMAT_VERSION,
            kind,
            codec: CODEC_NONE,
            flags: ChunkFlags::default(),
            segment,
            sequence,
            stored_size: 0,
            payload_size: 0,
            payload_checksum: 0,
            span,
            wall_offset,
        }
    }

    /// Decodes the header at the start of `bytes`, if its magic number and checksum are right.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let fixed =
            bytes.first_chunk::<HEADER_BYTES>().filter(|fixed| fixed.starts_with(&MAGIC))?;
        let header_size = uint_from_le(&fixed[8..10]) as usize;
        if !(HEADER_BYTES..=MAX_HEADER_BYTES).contains(&header_size) {
            return None;
        }
        let (checked_bytes, checksum) = bytes.get(..header_size)?.split_last_chunk()?;
        if crc32fast::hash(checked_bytes) != u32::from_le_bytes(*checksum) {
            return None;
        }
        Some(Self {
            header_size: header_size as u16,
            version: fixed[10],
            kind: ChunkKind(fixed[11]),
            codec: fixed[12],
            flags: ChunkFlags(fixed[13]),
            segment: SegmentId(uint_from_le(&fixed[16..24])),
            sequence: uint_from_le(&fixed[24..28]) as u32,
            stored_size: uint_from_le(&fixed[28..32]) as u32,
            payload_size: uint_from_le(&fixed[32..36]) as u32,
            payload_checksum: uint_from_le(&fixed[36..40]) as u32,
            span: TimeSpan {
                from: MonotonicNs(uint_from_le(&fixed[40..48])),
                to: MonotonicNs(uint_from_le(&fixed[48..56])),
            },
            wall_offset: WallOffset(uint_from_le(&fixed[56..64]) as i64),
        })
    }

    /// Appends a chunk with this header and an uncompressed `payload` to `out`.
    pub fn write_uncompressed(self, payload: &[u8], out: &mut Vec<u8>) {
        Self { codec: CODEC_NONE, payload_size: payload.len() as u32, ..self }.write(payload, out);
    }

    fn write(self, stored: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.extend(MAGIC);
        out.extend((HEADER_BYTES as u16).to_le_bytes());
        out.extend([self.version, self.kind.0, self.codec, self.flags.0, 0, 0]);
        out.extend(self.segment.0.to_le_bytes());
        out.extend(self.sequence.to_le_bytes());
        out.extend((stored.len() as u32).to_le_bytes());
        out.extend(self.payload_size.to_le_bytes());
        out.extend(crc32fast::hash(stored).to_le_bytes());
        out.extend(self.span.from.0.to_le_bytes());
        out.extend(self.span.to.0.to_le_bytes());
        out.extend(self.wall_offset.0.to_le_bytes());
        out.extend(crc32fast::hash(&out[start..]).to_le_bytes());
        out.extend(stored);
    }

    /// Returns the bytes that the chunk takes in the file, with its header.
    pub fn chunk_size(&self) -> u64 {
        u64::from(self.header_size) + u64::from(self.stored_size)
    }

    /// Returns the time that the chunk covers, on the wall clock.
    pub fn wall_span(&self) -> TimeSpan<UnixNs> {
        self.span.to_unix(self.wall_offset)
    }

    /// Fails if the payload's sizes pass the format's limits.
    pub fn check_sizes(&self) -> Result<(), DecodeError> {
        let max_expanded = (self.chunk_size() as usize).saturating_mul(MAX_COMPRESSION_RATIO);
        if self.stored_size as usize > MAX_PAYLOAD_BYTES
            || self.payload_size as usize > MAX_PAYLOAD_BYTES.min(max_expanded)
        {
            return Err(DecodeError::TooLarge);
        }
        Ok(())
    }

    /// Returns whether this release can read the chunk or may skip it.
    pub fn is_supported(&self) -> bool {
        self.version == FORMAT_VERSION && self.kind.0 & 1 == 0
    }
}

/// The payload of a segment's last chunk. It lets a reader learn a file's time span from its tail.
pub struct EndPayload {
    /// The bytes of the segment in front of this chunk.
    pub segment_size: u64,
    pub wall_span: TimeSpan<UnixNs>,
}

impl EndPayload {
    /// Its size in bytes.
    pub const SIZE: usize = 24;

    /// Encodes it.
    pub fn to_bytes(&self) -> Vec<u8> {
        let TimeSpan { from, to } = self.wall_span;
        [self.segment_size.to_le_bytes(), from.0.to_le_bytes(), to.0.to_le_bytes()].concat()
    }

    /// Decodes it.
    pub fn from_bytes(bytes: &[u8; Self::SIZE]) -> Self {
        let from = UnixNs(uint_from_le(&bytes[8..16]) as i64);
        let to = UnixNs(uint_from_le(&bytes[16..24]) as i64);
        Self { segment_size: uint_from_le(&bytes[..8]), wall_span: TimeSpan { from, to } }
    }
}

/// A writer of compressed chunks, which reuses its memory from one to the next.
pub struct Compressor {
    context: CCtx<'static>,
    compressed: Vec<u8>,
}

impl Default for Compressor {
    fn default() -> Self {
        let mut context = CCtx::create();
        // Level 3 saves 2% of the bytes for half as much CPU again.
        context.set_parameter(CParameter::CompressionLevel(1)).expect("1 is a valid level");
        Self { context, compressed: Vec::new() }
    }
}

impl Compressor {
    /// Appends a chunk to `out`. The payload is compressed unless that gains nothing, or so much
    /// that readers would refuse it.
    pub fn write_chunk(&mut self, header: ChunkHeader, payload: &PayloadWriter, out: &mut Vec<u8>) {
        let size = payload.bytes().len();
        let is_compressed = size > 0
            && self.compress(payload).is_ok()
            && self.compressed.len() < size
            && size <= (HEADER_BYTES + self.compressed.len()) * MAX_COMPRESSION_RATIO;
        if is_compressed {
            let header = ChunkHeader { codec: CODEC_ZSTD, payload_size: size as u32, ..header };
            header.write(&self.compressed, out);
        } else {
            header.write_uncompressed(payload.bytes(), out);
        }
    }

    /// Fills `self.compressed`. Each large column starts a Zstandard block with tables of its own.
    fn compress(&mut self, payload: &PayloadWriter) -> Result<(), zstd_safe::ErrorCode> {
        let bytes = payload.bytes();
        let block_overhead = 16 * payload.column_starts().len();
        self.compressed.clear();
        self.compressed.reserve(zstd_safe::compress_bound(bytes.len()) + block_overhead);
        self.context.reset(ResetDirective::SessionOnly)?;
        self.context.set_pledged_src_size(Some(bytes.len() as u64))?;
        let mut output = OutBuffer::around(&mut self.compressed);
        let mut start = 0;
        for &end in payload.column_starts() {
            if end - start >= MIN_ZSTD_BLOCK_BYTES && bytes.len() - end >= MIN_ZSTD_BLOCK_BYTES {
                let mut input = InBuffer::around(&bytes[start..end]);
                self.context.compress_stream2(
                    &mut output,
                    &mut input,
                    ZSTD_EndDirective::ZSTD_e_flush,
                )?;
                start = end;
            }
        }
        let mut input = InBuffer::around(&bytes[start..]);
        match self.context.compress_stream2(
            &mut output,
            &mut input,
            ZSTD_EndDirective::ZSTD_e_end,
        )? {
            0 => Ok(()),
            unwritten_bytes => Err(unwritten_bytes),
        }
    }
}

/// A reader of chunks' payloads, which reuses its memory from one to the next.
#[derive(Default)]
pub struct Decompressor {
    context: DCtx<'static>,
    payload: Vec<u8>,
}

impl Decompressor {
    /// Checks the payload as it is `stored` in the file, and returns it decompressed.
    pub fn payload<'a>(
        &'a mut self,
        header: &ChunkHeader,
        stored: &'a [u8],
    ) -> Result<&'a [u8], DecodeError> {
        header.check_sizes()?;
        if crc32fast::hash(stored) != header.payload_checksum {
            return Err(DecodeError::Checksum);
        }
        let payload = match header.codec {
            CODEC_NONE => stored,
            CODEC_ZSTD => {
                // One-shot decompression writes only into this buffer, whatever window the data
                // asks for.
                self.payload.resize(header.payload_size as usize, 0);
                let size = self
                    .context
                    .decompress(self.payload.as_mut_slice(), stored)
                    .map_err(|_| DecodeError::Malformed)?;
                &self.payload[..size]
            }
            _ => return Err(DecodeError::TooNew),
        };
        if payload.len() != header.payload_size as usize {
            return Err(DecodeError::Malformed);
        }
        Ok(payload)
    }
}
