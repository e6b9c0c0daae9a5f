//! [`SegmentReader`], which decodes the segments of some inputs and skips what is damaged.

use super::inputs::{Input, InputReader, read_error};
use super::plan::{self, PlannedSegment, SegmentCopies, SegmentCopy, SegmentPlace};
use super::{FileCondition, Inputs, Segment, symbols};
use crate::error::Result;
use crate::format::records::is_code_kind;
use crate::format::{
    ChunkFlags, ChunkHeader, ChunkKind, ChunkParts, DataChunk, DecodeError, Decompressor,
    Dictionary, Scanner,
};
use crate::model::{TimeSpan, UnixNs};
use foldhash::HashMap;
use std::collections::BTreeMap;

/// A reader of the segments of some inputs. It notes each chunk that it cannot use as damage.
pub struct SegmentReader<'a> {
    chunks: ChunkReader<'a>,
    data: DataChunk,
}

/// What became of one of the inputs.
pub enum FileOutcome {
    Read(FileCondition),
    /// It was deleted from its store before all of it had been read.
    Expired,
}

impl<'a> SegmentReader<'a> {
    /// Creates a reader that has opened no file.
    pub fn new(inputs: &'a Inputs) -> Self {
        let chunks = ChunkReader {
            inputs,
            outcomes: BTreeMap::new(),
            decompressor: Decompressor::default(),
            stored: Vec::new(),
        };
        Self { chunks, data: DataChunk::default() }
    }

    /// Reads the headers of all chunks in the files that are wanted, and returns the segments whose
    /// times are wanted, oldest first.
    pub fn plan(
        &mut self,
        wants_file: impl Fn(&Input) -> bool,
        wants_time: impl Fn(TimeSpan<UnixNs>) -> bool,
    ) -> Result<Vec<PlannedSegment>> {
        let mut places = Vec::new();
        for (position, input) in self.chunks.inputs.files().iter().enumerate() {
            if wants_file(input) {
                let in_file = self.find_segments(position, input)?;
                places.extend(in_file.into_iter().filter(|place| wants_time(place.span)));
            }
        }
        let superseded = self.chunks.inputs.superseded_segments();
        places.retain(|place| !superseded.contains(&place.id));
        Ok(plan::plan_segments(places))
    }

    /// Returns the segments in one file, and notes the damage that its headers show.
    fn find_segments(&mut self, position: usize, input: &Input) -> Result<Vec<SegmentPlace>> {
        let Some(file) = self.chunks.open(position)? else { return Ok(Vec::new()) };
        let mut scanner = Scanner::new(&*file);
        let mut places: Vec<SegmentPlace> = Vec::new();
        let mut has_unclosed_segment = false;
        while let Some(index) =
            scanner.next_segment().map_err(|error| read_error(&input.name, error))?
        {
            has_unclosed_segment |= !index.is_closed();
            let id = index.id();
            let span = index.wall_span();
            // The ids of a run count up.
            let previous = places.last().filter(|last| last.id.0.wrapping_add(1) == id.0);
            let sort_time = previous.map_or(span.from, |last| last.sort_time.max(span.from));
            places.push(SegmentPlace {
                input: position,
                bytes: index.bytes(),
                id,
                span,
                sort_time,
            });
        }
        let is_empty = file.size() == 0;
        // A store's newest file is empty until its first chunk is written.
        let is_cut = scanner.ends_mid_chunk() || (is_empty && !input.is_in_store());
        let condition = FileCondition {
            size: file.size(),
            is_unfinished: is_cut || is_empty || has_unclosed_segment,
            is_cut,
            damage: scanner.damage().to_vec(),
        };
        self.chunks.outcomes.insert(position, FileOutcome::Read(condition));
        Ok(places)
    }

    /// Opens the files that hold a planned segment, and returns that segment.
    ///
    /// There is none if its files have expired, and more than one if different ones share an id.
    pub fn open(&mut self, planned: &PlannedSegment) -> Result<Vec<SegmentCopies>> {
        let mut files = HashMap::default();
        let mut copies = Vec::new();
        for SegmentPlace { input, bytes, .. } in &planned.places {
            if !files.contains_key(input) {
                files.insert(*input, self.chunks.open(*input)?);
            }
            let Some(file) = files[input].clone() else { continue };
            let index = Scanner::within(&*file, bytes.clone())
                .next_segment()
                .map_err(|error| read_error(&self.chunks.inputs.files()[*input].name, error))?;
            copies.extend(index.map(|index| SegmentCopy { input: *input, file, index }));
        }
        Ok(SegmentCopies::group(copies))
    }

    /// Decodes the definitions of a segment. Unless `with_code`, it has no stacks and no binaries.
    ///
    /// Returns `None` if a part of it needs a newer reader, since that part might change the
    /// meaning of the rest.
    pub fn read_definitions(
        &mut self,
        segment: &SegmentCopies,
        with_code: bool,
    ) -> Result<Option<Segment>> {
        let index = segment.index();
        let headers = || index.chunks().iter().map(|chunk| &chunk.header);
        if let Some(header) = headers().find(|header| !header.is_supported()) {
            for copy in &segment.copies {
                self.chunks.add_damage(copy, header, DecodeError::TooNew);
            }
            return Ok(None);
        }
        let mut dictionary = Dictionary::default();
        let is_wanted = |header: &&ChunkHeader| {
            header.kind != ChunkKind::DATA
                && (with_code || !header.flags.has(ChunkFlags::ONLY_CODE))
        };
        for header in headers().filter(is_wanted) {
            let error = self.chunks.read(segment, header, |payload| match header.kind {
                ChunkKind::DEFINITIONS => {
                    dictionary.decode_some(payload, |kind| with_code || !is_code_kind(kind))
                }
                // Any other chunk is only checked for damage.
                _ => Ok(()),
            })?;
            match error {
                Some(DecodeError::TooNew) => return Ok(None),
                Some(DecodeError::TooLarge) => break,
                Some(DecodeError::Checksum | DecodeError::Malformed) | None => {}
            }
        }
        dictionary.add_contexts_of_waits();
        dictionary.index_functions();
        let inputs = self.chunks.inputs;
        if let Some(debug_dirs) = inputs.debug_dirs() {
            if inputs.needs_lines() {
                super::source_lines::add_from_debug_files(&mut dictionary, debug_dirs);
            }
            symbols::add_from_debug_files(&mut dictionary, debug_dirs);
        }
        Ok(Some(Segment::new(index, dictionary, inputs.frame_view(), inputs.namespace_ordinals())))
    }

    /// Decodes a data chunk, or returns `None` if it is damaged.
    pub fn read_data(
        &mut self,
        segment: &SegmentCopies,
        header: &ChunkHeader,
        wanted: ChunkParts,
    ) -> Result<Option<&DataChunk>> {
        let decode = |payload: &[u8]| self.data.decode(payload, header.span.from, wanted);
        let error = self.chunks.read(segment, header, decode)?;
        Ok(error.is_none().then_some(&self.data))
    }

    /// Adds what another reader of the same inputs has found wrong with them.
    pub fn join(&mut self, outcomes: BTreeMap<usize, FileOutcome>) {
        for (position, outcome) in outcomes {
            match (outcome, self.chunks.outcomes.get_mut(&position)) {
                (FileOutcome::Read(other), Some(FileOutcome::Read(own))) => {
                    for damage in other.damage {
                        own.add_damage(damage);
                    }
                }
                (FileOutcome::Read(_), _) => {}
                (expired, _) => drop(self.chunks.outcomes.insert(position, expired)),
            }
        }
    }

    /// Returns what became of each file that was wanted, by its position among the inputs.
    pub fn finish(self) -> BTreeMap<usize, FileOutcome> {
        self.chunks.outcomes
    }
}

/// A reader of payloads, with its buffers and what it has found wrong with each file.
struct ChunkReader<'a> {
    inputs: &'a Inputs,
    outcomes: BTreeMap<usize, FileOutcome>,
    decompressor: Decompressor,
    /// The payload of the last chunk, as it is in the file.
    stored: Vec<u8>,
}

impl ChunkReader<'_> {
    /// Opens the input at `position`, or notes that it has expired.
    fn open(&mut self, position: usize) -> Result<Option<InputReader>> {
        let file = self.inputs.files()[position].open()?;
        if file.is_none() {
            self.outcomes.insert(position, FileOutcome::Expired);
        }
        Ok(file)
    }

    /// Passes a chunk's payload to `decode`, from the first copy that has it intact. Returns what
    /// is wrong with the chunk, if anything.
    ///
    /// The other copies are checked too, so that all damage in the inputs is reported.
    fn read(
        &mut self,
        segment: &SegmentCopies,
        header: &ChunkHeader,
        mut decode: impl FnMut(&[u8]) -> std::result::Result<(), DecodeError>,
    ) -> Result<Option<DecodeError>> {
        let mut decoded = None;
        for copy in &segment.copies {
            let Some(chunk) = copy.chunk(header.sequence) else { continue };
            chunk
                .read_payload(&*copy.file, &mut self.stored)
                .map_err(|error| read_error(&self.inputs.files()[copy.input].name, error))?;
            let result = match self.decompressor.payload(header, &self.stored) {
                Err(DecodeError::Checksum) => Err(DecodeError::Checksum),
                payload => *decoded.get_or_insert_with(|| payload.and_then(&mut decode)),
            };
            if let Err(error) = result {
                self.add_damage(copy, header, error);
            }
        }
        Ok(decoded.unwrap_or(Err(DecodeError::Checksum)).err())
    }

    fn add_damage(&mut self, copy: &SegmentCopy, header: &ChunkHeader, error: DecodeError) {
        if let Some(chunk) = copy.chunk(header.sequence)
            && let FileOutcome::Read(condition) = self
                .outcomes
                .entry(copy.input)
                .or_insert(FileOutcome::Read(FileCondition::default()))
        {
            condition.add_damage(chunk.as_damage(error));
        }
    }
}
