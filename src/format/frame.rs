//! The envelope: a fixed header and one independently compressed payload.

use super::Fault;
use super::wire::Payload;
use zstd::zstd_safe::{
    self, CCtx, CParameter, DCtx, InBuffer, OutBuffer, ResetDirective, zstd_sys::ZSTD_EndDirective,
};

pub const MAGIC: [u8; 8] = *b"\x89NSREC\r\n";
const VERSION: u8 = 1;
pub const HEADER_SIZE: usize = 68;
pub const LARGEST_HEADER: usize = 256;
pub const LARGEST_PAYLOAD: usize = 4 << 20;
/// A payload is at most this many times as large as its frame, so a small file is always quick to read.
const LARGEST_RATIO: usize = 200;
const CODEC_NONE: u8 = 0;
const CODEC_ZSTD: u8 = 1;
/// Below this, a column's own entropy tables cost more than they save.
const SMALLEST_PART: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameKind(pub u8);

impl FrameKind {
    pub const DEFINITIONS: Self = Self(2);
    pub const TIMELINE: Self = Self(4);
    pub const END: Self = Self(6);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    pub header_size: u16,
    pub version: u8,
    pub kind: FrameKind,
    pub codec: u8,
    pub segment: u64,
    pub sequence: u32,
    pub stored_size: u32,
    pub payload_size: u32,
    pub payload_checksum: u32,
    pub start: u64,
    pub end: u64,
    /// Added to a time in this frame, it gives Unix time.
    pub wall_offset: i64,
}

impl FrameHeader {
    /// A header whose sizes and checksum [`Packer::pack`] fills in.
    pub fn new(
        kind: FrameKind,
        segment: u64,
        sequence: u32,
        (start, end): (u64, u64),
        wall_offset: i64,
    ) -> Self {
        Self {
            header_size: HEADER_SIZE as u16,
            version: VERSION,
            kind,
            codec: CODEC_NONE,
            segment,
            sequence,
            stored_size: 0,
            payload_size: 0,
            payload_checksum: 0,
            start,
            end,
            wall_offset,
        }
    }

    /// The header at the start of `bytes`, if its marker and checksum hold.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let fixed = bytes.first_chunk::<HEADER_SIZE>().filter(|fixed| fixed.starts_with(&MAGIC))?;
        let number = |at: usize, size: usize| {
            fixed[at..at + size].iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        let size = number(8, 2) as usize;
        let (covered, checksum) = bytes
            .get(..size)
            .filter(|_| (HEADER_SIZE..=LARGEST_HEADER).contains(&size))?
            .split_last_chunk()?;
        (crc32fast::hash(covered) == u32::from_le_bytes(*checksum)).then(|| Self {
            header_size: size as u16,
            version: fixed[10],
            kind: FrameKind(fixed[11]),
            codec: fixed[12],
            segment: number(16, 8),
            sequence: number(24, 4) as u32,
            stored_size: number(28, 4) as u32,
            payload_size: number(32, 4) as u32,
            payload_checksum: number(36, 4) as u32,
            start: number(40, 8),
            end: number(48, 8),
            wall_offset: number(56, 8) as i64,
        })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let begin = out.len();
        out.extend(MAGIC);
        out.extend((HEADER_SIZE as u16).to_le_bytes());
        out.extend([self.version, self.kind.0, self.codec, 0, 0, 0]);
        out.extend(self.segment.to_le_bytes());
        out.extend(
            [self.sequence, self.stored_size, self.payload_size, self.payload_checksum]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        out.extend(
            [self.start, self.end, self.wall_offset as u64].map(u64::to_le_bytes).as_flattened(),
        );
        out.extend(crc32fast::hash(&out[begin..]).to_le_bytes());
    }

    pub fn frame_size(&self) -> u64 {
        u64::from(self.header_size) + u64::from(self.stored_size)
    }

    pub fn wall(&self, time: u64) -> i64 {
        (time as i64).wrapping_add(self.wall_offset)
    }

    pub fn check_sizes(&self) -> Result<(), Fault> {
        let largest =
            LARGEST_PAYLOAD.min((self.frame_size() as usize).saturating_mul(LARGEST_RATIO));
        if self.stored_size as usize > LARGEST_PAYLOAD || self.payload_size as usize > largest {
            Err(Fault::TooLarge)
        } else {
            Ok(())
        }
    }

    /// Whether this release can read the frame, or may skip it. Odd kinds must be understood.
    pub fn is_understood(&self) -> bool {
        self.version == VERSION && self.kind.0 & 1 == 0
    }
}

/// Makes frames, reusing the compressor's memory.
pub struct Packer {
    context: CCtx<'static>,
    stored: Vec<u8>,
}

impl Default for Packer {
    fn default() -> Self {
        let mut context = CCtx::create();
        // Level 3 saves 2% of the bytes for half as much CPU again.
        let _ = context.set_parameter(CParameter::CompressionLevel(1));
        Self { context, stored: Vec::new() }
    }
}

impl Packer {
    pub fn pack(&mut self, mut header: FrameHeader, payload: &Payload, out: &mut Vec<u8>) {
        let size = payload.bytes.len();
        let compressed = header.kind != FrameKind::END
            && size > 0
            && self.compress(payload).is_ok()
            && self.stored.len() < size
            && size <= (HEADER_SIZE + self.stored.len()) * LARGEST_RATIO;
        let stored = if compressed { &self.stored } else { &payload.bytes };
        header.codec = if compressed { CODEC_ZSTD } else { CODEC_NONE };
        (header.stored_size, header.payload_size) = (stored.len() as u32, size as u32);
        header.payload_checksum = crc32fast::hash(stored);
        header.write(out);
        out.extend(stored);
    }

    fn compress(&mut self, payload: &Payload) -> Result<(), usize> {
        let bytes = &payload.bytes;
        self.stored.clear();
        self.stored.reserve(zstd_safe::compress_bound(bytes.len()) + 16 * payload.breaks.len());
        self.context.reset(ResetDirective::SessionOnly)?;
        self.context.set_pledged_src_size(Some(bytes.len() as u64))?;
        let mut output = OutBuffer::around(&mut self.stored);
        let mut done = 0;
        for &end in &payload.breaks {
            if end - done >= SMALLEST_PART && bytes.len() - end >= SMALLEST_PART {
                self.context.compress_stream2(
                    &mut output,
                    &mut InBuffer::around(&bytes[done..end]),
                    ZSTD_EndDirective::ZSTD_e_flush,
                )?;
                done = end;
            }
        }
        match self.context.compress_stream2(
            &mut output,
            &mut InBuffer::around(&bytes[done..]),
            ZSTD_EndDirective::ZSTD_e_end,
        )? {
            0 => Ok(()),
            unwritten => Err(unwritten),
        }
    }
}

/// Checks and expands payloads, reusing its memory.
#[derive(Default)]
pub struct Unpacker {
    context: DCtx<'static>,
    payload: Vec<u8>,
}

impl Unpacker {
    pub fn unpack<'a>(
        &'a mut self,
        header: &FrameHeader,
        stored: &'a [u8],
    ) -> Result<&'a [u8], Fault> {
        header.check_sizes()?;
        if crc32fast::hash(stored) != header.payload_checksum {
            return Err(Fault::Checksum);
        }
        let payload = match header.codec {
            CODEC_NONE => stored,
            CODEC_ZSTD => {
                // One-shot decompression writes only into this buffer, whatever window the data asks for.
                self.payload.resize(header.payload_size as usize, 0);
                let size = self
                    .context
                    .decompress(self.payload.as_mut_slice(), stored)
                    .map_err(|_| Fault::Malformed)?;
                &self.payload[..size]
            }
            _ => return Err(Fault::TooNew),
        };
        if payload.len() == header.payload_size as usize {
            Ok(payload)
        } else {
            Err(Fault::Malformed)
        }
    }
}
