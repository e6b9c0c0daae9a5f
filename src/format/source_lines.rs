//! Source lines and inlined functions: the [`SourceWriter`] stores them, and the [`SourceTable`]
//! finds those of a location.
//!
//! Three kinds of record hold them, so that what repeats is stored once: names, a tree of frames,
//! and for each offset of a binary its innermost frame.

use super::id_table::IdTable;
use super::records::{LineBlock, LineError, SourceFrameBlock, SourceNameBlock};
use super::wire::{DeltaCodec, PayloadWriter, WireReader, id_range, put_varint, to_u32};
use super::{BinaryId, DecodeError, Location, SourceFrameId, SourceNameId};
use foldhash::HashMap;
use std::sync::Arc;

/// The most frames at one address.
pub const MAX_SOURCE_DEPTH: usize = 128;

// The limits of `docs/format.md`.
const MAX_NAMES: usize = 1 << 17;
const MAX_FRAMES: usize = 1 << 20;
const MAX_OFFSETS: usize = 1 << 20;

/// The writer's budget for one segment. With the sizes below, it keeps within those limits.
const MAX_SEGMENT_BYTES: usize = 4 << 20;
// What each of these counts as, beside the bytes of a name.
const NAME_BYTES: usize = 40;
const FRAME_BYTES: usize = 12;
const OFFSET_BYTES: usize = 6;
/// A record ends once it has this size, which keeps its chunk within the limit.
const MAX_RECORD_BYTES: usize = 128 << 10;

/// A function's name or a file's path, as the debug information spells it.
pub type SourceName = Arc<[u8]>;

/// A function that is active at an address, and where in the source it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourceFrame {
    /// The name of an inlined function. The outermost frame has none, since its symbol names it.
    pub function: Option<SourceName>,
    pub file: Option<SourceName>,
    /// Zero if it is unknown.
    pub line: u32,
}

/// The frames at one offset of a binary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OffsetSource {
    pub offset: u64,
    /// The inlined functions from the innermost on, and then the function that holds them.
    pub frames: Arc<[SourceFrame]>,
}

/// A [`SourceFrame`] as a segment stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct StoredFrame {
    /// The frame that it is inlined into, or 0.
    caller: SourceFrameId,
    function: SourceNameId,
    file: SourceNameId,
    line: u32,
}

/// The columns of the next records.
#[derive(Default)]
struct Unwritten {
    name_count: u32,
    names: Vec<u8>,
    frame_count: u32,
    /// Callers, functions, files and lines.
    frame_columns: [Vec<u8>; 4],
    offset_count: u32,
    offsets: Vec<u8>,
    offset_codec: DeltaCodec,
    innermost_frames: Vec<u8>,
    frame_codec: DeltaCodec,
}

/// The names and frames that one segment has defined.
#[derive(Default)]
pub struct SourceWriter {
    names: HashMap<SourceName, SourceNameId>,
    frames: HashMap<StoredFrame, SourceFrameId>,
    /// How much of [`MAX_SEGMENT_BYTES`] is used.
    bytes: usize,
    unwritten: Unwritten,
}

impl SourceWriter {
    /// Appends records for the first of `sources`, and returns those that need more records.
    ///
    /// `error` says why other offsets of the binary lack their lines.
    pub fn write<'a>(
        &mut self,
        binary: BinaryId,
        mut sources: &'a [OffsetSource],
        mut error: LineError,
        payload: &mut PayloadWriter,
    ) -> &'a [OffsetSource] {
        let record_end = self.bytes + MAX_RECORD_BYTES;
        while self.bytes < record_end
            && let Some(source) = sources.split_off_first()
        {
            if self.bytes >= MAX_SEGMENT_BYTES {
                error = LineError::SEGMENT_FULL;
                sources = &[];
            } else {
                self.add_offset(source);
            }
        }
        let Unwritten { name_count, frame_count, offset_count, .. } = self.unwritten;
        let columns = std::mem::take(&mut self.unwritten);
        if name_count > 0 {
            let first_id = SourceNameId(self.names.len() as u32 + 1 - name_count);
            payload.block(&SourceNameBlock { first_id, count: name_count }, &[columns.names]);
        }
        if frame_count > 0 {
            let first_id = SourceFrameId(self.frames.len() as u32 + 1 - frame_count);
            let head = SourceFrameBlock { first_id, count: frame_count };
            payload.block(&head, &columns.frame_columns);
        }
        let head = LineBlock { binary, error, count: offset_count };
        payload.block(&head, &[columns.offsets, columns.innermost_frames]);
        sources
    }

    fn add_offset(&mut self, source: &OffsetSource) {
        let mut caller = SourceFrameId::default();
        for frame in source.frames.iter().rev() {
            let function = self.name_id(frame.function.as_ref());
            let file = self.name_id(frame.file.as_ref());
            caller = self.frame_id(StoredFrame { caller, function, file, line: frame.line });
        }
        let columns = &mut self.unwritten;
        put_varint(&mut columns.offsets, columns.offset_codec.encode(source.offset));
        put_varint(&mut columns.innermost_frames, columns.frame_codec.encode(caller.0.into()));
        columns.offset_count += 1;
        self.bytes += OFFSET_BYTES;
    }

    fn name_id(&mut self, name: Option<&SourceName>) -> SourceNameId {
        let Some(name) = name else { return SourceNameId::default() };
        if let Some(&id) = self.names.get(name) {
            return id;
        }
        let id = SourceNameId(self.names.len() as u32 + 1);
        self.names.insert(name.clone(), id);
        self.unwritten.names.extend(name.iter().filter(|&&byte| byte != 0));
        self.unwritten.names.push(0);
        self.unwritten.name_count += 1;
        self.bytes += NAME_BYTES + name.len();
        id
    }

    fn frame_id(&mut self, frame: StoredFrame) -> SourceFrameId {
        let unused_id = SourceFrameId(self.frames.len() as u32 + 1);
        let id = *self.frames.entry(frame).or_insert(unused_id);
        if id == unused_id {
            let distance = if frame.caller.0 == 0 { 0 } else { id.0 - frame.caller.0 };
            let values = [distance, frame.function.0, frame.file.0, frame.line];
            for (column, value) in self.unwritten.frame_columns.iter_mut().zip(values) {
                put_varint(column, value.into());
            }
            self.unwritten.frame_count += 1;
            self.bytes += FRAME_BYTES;
        }
        id
    }
}

/// The source lines of all of a segment's binaries.
#[derive(Debug)]
pub struct SourceTable {
    names: IdTable<SourceNameId, SourceName>,
    frames: IdTable<SourceFrameId, StoredFrame>,
    innermost_frames: HashMap<Location, SourceFrameId>,
    /// What the reader's own debug files have added.
    added: HashMap<Location, Arc<[SourceFrame]>>,
    errors: HashMap<BinaryId, LineError>,
}

impl Default for SourceTable {
    fn default() -> Self {
        Self {
            names: IdTable::new(MAX_NAMES),
            frames: IdTable::new(MAX_FRAMES),
            innermost_frames: HashMap::default(),
            added: HashMap::default(),
            errors: HashMap::default(),
        }
    }
}

impl SourceTable {
    /// Adds the names in the body of a record.
    pub fn read_names(&mut self, mut body: WireReader<'_>) -> Result<(), DecodeError> {
        let head: SourceNameBlock = body.fields()?;
        let [names] = body.columns()?;
        let mut names = names.rest().split(|&byte| byte == 0);
        for id in id_range(head.first_id.0, head.count)? {
            let name = names.next().ok_or(DecodeError::Malformed)?;
            self.names.define(SourceNameId(id), name.into())?;
        }
        Ok(())
    }

    /// Adds the frames in the body of a record.
    pub fn read_frames(&mut self, mut body: WireReader<'_>) -> Result<(), DecodeError> {
        let head: SourceFrameBlock = body.fields()?;
        let [mut callers, mut functions, mut files, mut lines] = body.columns()?;
        for id in id_range(head.first_id.0, head.count)? {
            let caller = match callers.varint_u32()? {
                0 => 0,
                distance => id.checked_sub(distance).ok_or(DecodeError::Malformed)?,
            };
            let frame = StoredFrame {
                caller: SourceFrameId(caller),
                function: SourceNameId(functions.varint_u32()?),
                file: SourceNameId(files.varint_u32()?),
                line: lines.varint_u32()?,
            };
            self.frames.define(SourceFrameId(id), frame)?;
        }
        Ok(())
    }

    /// Adds the offsets in the body of a record.
    pub fn read_lines(&mut self, mut body: WireReader<'_>) -> Result<(), DecodeError> {
        let LineBlock { binary, error, count } = body.fields()?;
        let [mut offsets, mut frames] = body.columns()?;
        if self.innermost_frames.len() + self.errors.len() + count as usize > MAX_OFFSETS {
            return Err(DecodeError::TooLarge);
        }
        if error != LineError::NONE {
            self.errors.insert(binary, error);
        }
        let [mut offset_codec, mut frame_codec] = [DeltaCodec::default(); 2];
        for _ in 0..count {
            let offset = offset_codec.decode(offsets.varint()?);
            let frame = SourceFrameId(to_u32(frame_codec.decode(frames.varint()?))?);
            self.innermost_frames.insert(Location { binary, offset }, frame);
        }
        Ok(())
    }

    /// Adds frames that were found in a debug file of `binary`.
    pub fn add(&mut self, binary: BinaryId, source: OffsetSource) {
        self.added.insert(Location { binary, offset: source.offset }, source.frames);
    }

    /// Returns whether no location has frames.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.innermost_frames.is_empty() && self.added.is_empty()
    }

    /// Returns whether frames were stored or added for `location`.
    pub fn has(&self, location: Location) -> bool {
        self.innermost_frames.contains_key(&location) || self.added.contains_key(&location)
    }

    /// Returns why the recorder has left out lines of a binary, if it has.
    pub fn error(&self, binary: BinaryId) -> Option<LineError> {
        self.errors.get(&binary).copied()
    }

    /// Returns the frames at `location`, innermost first, or `None` if damage has taken any.
    pub fn frames_at(&self, location: Location) -> Option<Vec<SourceFrame>> {
        if let Some(frames) = self.added.get(&location) {
            return Some(frames.to_vec());
        }
        let mut id = *self.innermost_frames.get(&location)?;
        let mut frames = Vec::new();
        while frames.len() < MAX_SOURCE_DEPTH {
            let stored = self.frames.get(id)?;
            frames.push(SourceFrame {
                function: self.names.get(stored.function).cloned(),
                file: self.names.get(stored.file).cloned(),
                line: stored.line,
            });
            id = stored.caller;
            if id == SourceFrameId::default() {
                return Some(frames);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Dictionary;

    const BINARY: BinaryId = BinaryId(1);

    fn source(offset: u64, inlined: &str) -> OffsetSource {
        let name = |name: &str| Some(SourceName::from(name.as_bytes()));
        let frames = [
            SourceFrame { function: name(inlined), file: name("a.h"), line: offset as u32 },
            SourceFrame { function: None, file: name("a.c"), line: 7 },
        ];
        OffsetSource { offset, frames: frames.into() }
    }

    /// Returns the payloads that `sources` take.
    fn write(mut sources: &[OffsetSource]) -> Vec<Vec<u8>> {
        let mut writer = SourceWriter::default();
        let mut payloads = Vec::new();
        while !sources.is_empty() {
            let mut payload = PayloadWriter::default();
            sources = writer.write(BINARY, sources, LineError::NONE, &mut payload);
            payloads.push(payload.bytes().to_vec());
        }
        payloads
    }

    fn read(payloads: &[Vec<u8>]) -> SourceTable {
        let mut dictionary = Dictionary::default();
        for payload in payloads {
            dictionary.decode_some(payload, |_| true).unwrap();
        }
        dictionary.sources
    }

    fn frames_at(table: &SourceTable, offset: u64) -> Option<Vec<SourceFrame>> {
        table.frames_at(Location { binary: BINARY, offset })
    }

    #[test]
    fn frames_are_read_back_until_the_budget_is_used_and_then_the_reason_is_stored() {
        let sources: Vec<_> = (0..200_000).map(|n| source(n, &format!("f{n}"))).collect();
        let table = read(&write(&sources));
        for source in &sources[..50_000] {
            assert_eq!(frames_at(&table, source.offset).unwrap(), *source.frames);
        }
        assert_eq!(frames_at(&table, 199_999), None);
        assert_eq!(table.error(BINARY), Some(LineError::SEGMENT_FULL));
    }

    #[test]
    fn an_offset_whose_outer_frame_was_lost_has_no_frames() {
        let sources: Vec<_> = (0..10_000).map(|offset| source(offset, "f")).collect();
        let payloads = write(&sources);
        let table = read(&payloads[1..]);
        assert!(table.has(Location { binary: BINARY, offset: 9_999 }));
        assert_eq!(frames_at(&table, 9_999), None);
    }
}
