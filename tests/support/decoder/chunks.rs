//! Splits a file into segments and chunks, and checks their headers.

use super::input::Input;

pub const DEFINITIONS: u64 = 2;
const TIMELINE: u64 = 4;
const END: u64 = 6;

/// A chunk with its payload unpacked.
pub struct Chunk {
    pub kind: u64,
    segment_id: u64,
    sequence: u64,
    /// The earliest and the latest monotonic time that it covers.
    pub start: u64,
    pub end: u64,
    wall_offset: u64,
    pub payload: Vec<u8>,
}

impl Chunk {
    /// Returns the Unix time of a monotonic time in this chunk.
    pub fn unix_time(&self, time: u64) -> u64 {
        time.wrapping_add(self.wall_offset)
    }

    fn read(file: &mut Input<'_>) -> Self {
        let header_size = Input::new(&file.rest()[8..]).fixed(2);
        let mut header = Input::new(file.take(header_size - 4));
        assert_eq!(file.fixed(4), u64::from(crc32fast::hash(header.rest())), "header checksum");
        assert_eq!(header.take(8), b"\x89NSREC\r\n");
        let _header_size = header.fixed(2);
        assert_eq!(header.byte(), 1, "format version");
        let kind = header.byte();
        let codec = header.byte();
        assert!(header.byte() < 4, "flags");
        assert_eq!(header.take(2), [0; 2]);
        let segment_id = header.fixed(8);
        let sequence = header.fixed(4);
        let stored = file.take(header.fixed(4));
        let unpacked_size = header.fixed(4);
        assert_eq!(header.fixed(4), u64::from(crc32fast::hash(stored)), "payload checksum");
        let start = header.fixed(8);
        let end = header.fixed(8);
        let wall_offset = header.fixed(8);
        assert!(header.is_empty(), "the header has more than the page says");

        let payload = match codec {
            0 => stored.to_vec(),
            1 if kind != END => zstd::decode_all(stored).unwrap(),
            _ => panic!("codec {codec} in a chunk of kind {kind}"),
        };
        assert_eq!(payload.len() as u64, unpacked_size);
        Self { kind, segment_id, sequence, start, end, wall_offset, payload }
    }
}

/// A segment's definitions and timeline chunks.
pub struct Segment {
    pub id: u64,
    pub chunks: Vec<Chunk>,
    /// The offset of its first chunk in the file.
    offset: usize,
    last_sequence: u64,
}

pub fn segments(file: &[u8]) -> Vec<Segment> {
    let mut input = Input::new(file);
    let mut segments: Vec<Segment> = Vec::new();
    while !input.is_empty() {
        let offset = file.len() - input.rest().len();
        let chunk = Chunk::read(&mut input);
        let continues = |segment: &Segment| {
            segment.id == chunk.segment_id && segment.last_sequence < chunk.sequence
        };
        if !segments.last().is_some_and(continues) {
            assert_eq!(chunk.sequence, 0, "a segment's first sequence number");
            let id = chunk.segment_id;
            segments.push(Segment { id, chunks: Vec::new(), offset, last_sequence: 0 });
        }
        let segment = segments.last_mut().unwrap();
        segment.last_sequence = chunk.sequence;
        match chunk.kind {
            DEFINITIONS | TIMELINE => segment.chunks.push(chunk),
            END => {
                let mut payload = Input::new(&chunk.payload);
                assert_eq!(payload.fixed(8), (offset - segment.offset) as u64, "segment's size");
                let earliest = payload.fixed(8);
                let latest = payload.fixed(8);
                assert!(earliest <= latest);
            }
            unknown => panic!("the page has no chunk of kind {unknown}"),
        }
    }
    segments
}
