//! [`PprofEncoder`], which turns [`Profile`]s into one compressed `profile.proto`.
//!
//! Each string, mapping, function and location is written when it is first needed.

use super::proto::{self, ProfileField, ProfilePart};
use crate::model::nanos;
use crate::query::{BinaryIdentity, Entry, Frame, FrameIndex, Profile, TaskIndex};
use crate::reader::{EventSummary, LocationSource, ScanSummary, SourcePosition};
use crate::util::text;
use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use prost::Message;
use std::io::{self, Write};
use std::sync::Arc;

/// Beyond this many strings and definitions, they are forgotten, which bounds memory. Some are
/// then written again, and pprof merges those.
const MAX_REMEMBERED: usize = 1 << 20;
/// The encoded bytes from which on they are passed to the compressor.
const MAX_PENDING_BYTES: usize = 64 << 10;
const GZIP_LEVEL: u32 = 3;

/// The contents of a message that has an id, which tell whether it has been written already.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Definition {
    Mapping { filename: u64, build_id: u64 },
    Function { name: u64, filename: u64 },
    Location { mapping_id: u64, address: u64, lines: Vec<proto::Line> },
}

impl Definition {
    fn with_id(self, id: u64) -> ProfileField {
        match self {
            // A mapping starts at 0 and has no end, so an address is an offset in the file.
            Self::Mapping { filename, build_id } => ProfileField::Mapping(proto::Mapping {
                id,
                memory_limit: u64::MAX,
                filename,
                build_id,
                has_functions: true,
            }),
            Self::Function { name, filename } => {
                ProfileField::Function(proto::Function { id, name, filename })
            }
            Self::Location { mapping_id, address, lines: line } => {
                ProfileField::Location(proto::Location { id, mapping_id, address, line })
            }
        }
    }
}

/// The highest id so far of each kind of [`Definition`].
///
/// pprof takes any ids, but Parca requires that those of each kind count up from 1.
#[derive(Default)]
struct LastIds {
    mapping: u64,
    function: u64,
    location: u64,
}

/// A `profile.proto` that is being written.
///
/// A sample's first value is the count of samples of the first event. Then comes one value for each
/// event, with its sum of periods.
pub struct PprofEncoder<'a> {
    out: GzEncoder<&'a mut dyn Write>,
    /// The fields that have been encoded and not yet compressed.
    pending: Vec<u8>,
    string_indices: HashMap<Arc<str>, u64>,
    string_count: u64,
    ids: HashMap<Definition, u64>,
    last_ids: LastIds,
}

impl<'a> PprofEncoder<'a> {
    /// Starts a profile of `events`. The first is the one that pprof shows by default.
    pub fn new(out: &'a mut dyn Write, events: &[EventSummary]) -> Self {
        let mut encoder = Self {
            out: GzEncoder::new(out, Compression::new(GZIP_LEVEL)),
            pending: Vec::new(),
            string_indices: HashMap::default(),
            string_count: 0,
            ids: HashMap::default(),
            last_ids: LastIds::default(),
        };
        encoder.string("");
        encoder.add_sample_type("samples", "count");
        for (index, event) in events.iter().enumerate() {
            // Tools for pprof expect CPU time under the name `cpu`.
            let name = if index == 0 && event.is_clock { "cpu" } else { &event.name };
            let unit = if event.counts_time() { "nanoseconds" } else { "count" };
            let value_type = encoder.add_sample_type(name, unit);
            if index == 0 {
                encoder.add(ProfileField::PeriodType(value_type));
                encoder.add(ProfileField::Period(event.period));
                encoder.add(ProfileField::DefaultSampleType(value_type.r#type));
            }
        }
        encoder
    }

    /// Writes one sample for each entry of `profile`, with a label for each of its keys.
    ///
    /// The profile must have `StackDetail::Locations`, and the events that [`Self::new`] was given.
    pub fn add_profile(&mut self, profile: &Profile) -> io::Result<()> {
        let mut location_ids = HashMap::default();
        for entries in profile.entries().chunk_by(|a, b| a.key.task == b.key.task) {
            let labels = self.labels(profile, entries[0].key.task);
            for entry in entries {
                let location_id = self.stack(profile, entry, &mut location_ids);
                let value = sample_values(entry, profile.events().len());
                let label = labels.clone();
                self.add(ProfileField::Sample(proto::Sample { location_id, value, label }));
                if self.pending.len() > MAX_PENDING_BYTES {
                    self.compress_pending()?;
                }
            }
        }
        if self.ids.len() + self.string_indices.len() > MAX_REMEMBERED {
            self.ids.clear();
            // The empty string must keep the index 0.
            self.string_indices.retain(|text, _| text.is_empty());
        }
        Ok(())
    }

    /// Writes the recorded time and `comments`, and ends the file.
    pub fn finish(mut self, summary: &ScanSummary, comments: &[String]) -> io::Result<()> {
        self.add(ProfileField::TimeNanos(summary.span().map_or(0, |span| span.from.0)));
        self.add(ProfileField::DurationNanos(nanos(summary.duration())));
        for comment in comments {
            let comment = self.string(comment);
            self.add(ProfileField::Comment(comment));
        }
        self.compress_pending()?;
        self.out.finish()?;
        Ok(())
    }

    fn add_sample_type(&mut self, name: &str, unit: &str) -> proto::ValueType {
        let value_type = proto::ValueType { r#type: self.string(name), unit: self.string(unit) };
        self.add(ProfileField::SampleType(value_type));
        value_type
    }

    /// Returns a label for each key that has a value for `task`.
    fn labels(&mut self, profile: &Profile, task: TaskIndex) -> Vec<proto::Label> {
        let mut labels = Vec::new();
        for (key, value) in profile.grouping().keys.iter().zip(profile.task_values(task)) {
            if let Some(value) = value {
                labels.push(proto::Label { key: self.string(key.name()), str: self.string(value) });
            }
        }
        labels
    }

    /// Returns the ids of the locations of an entry's stack. `known` caches them for `profile`.
    fn stack(
        &mut self,
        profile: &Profile,
        entry: &Entry,
        known: &mut HashMap<FrameIndex, u64>,
    ) -> Vec<u64> {
        let mut ids = Vec::new();
        for frame in profile.frames_of(entry.key.stack) {
            ids.push(*known.entry(frame).or_insert_with(|| self.location(profile.frame(frame))));
        }
        // A sample without a location would be in no row of pprof's.
        if ids.is_empty() {
            let unknown = Definition::Location { mapping_id: 0, address: 0, lines: Vec::new() };
            ids.push(self.define(unknown));
        }
        ids
    }

    /// Returns the id of a binary's mapping. pprof takes the first for the main binary.
    pub fn mapping(&mut self, binary: &BinaryIdentity) -> u64 {
        let filename = self.string(&binary.path);
        let build_id = self.string(&binary.build_id);
        self.define(Definition::Mapping { filename, build_id })
    }

    /// Returns the id of a frame's location.
    fn location(&mut self, frame: &Frame) -> u64 {
        let location = frame.location.as_deref();
        let binary = location.and_then(|location| location.binary.as_ref());
        let mapping_id = binary.map_or(0, |binary| self.mapping(binary));
        let no_source = LocationSource::default();
        let source = location.map_or(&no_source, |location| &location.source);
        let mut lines = Vec::new();
        for inlined in &source.inlined {
            lines.push(self.line(&inlined.name, &inlined.position));
        }
        // pprof takes the last line for the function that holds the others.
        if frame.name.is_some() || *source != no_source {
            lines.push(self.line(frame.name.as_deref().unwrap_or("[unknown]"), &source.outer));
        }
        let address = location.map_or(0, |location| location.offset);
        self.define(Definition::Location { mapping_id, address, lines })
    }

    /// Returns the line at `position` in the function `name`.
    fn line(&mut self, name: &str, position: &SourcePosition) -> proto::Line {
        let name = self.string(name);
        let filename = self.string(position.file.as_deref().unwrap_or_default());
        let function_id = self.define(Definition::Function { name, filename });
        proto::Line { function_id, line: position.line.unwrap_or(0).into() }
    }

    /// Returns the id of `definition`, and writes it first if it is new.
    fn define(&mut self, definition: Definition) -> u64 {
        if let Some(&id) = self.ids.get(&definition) {
            return id;
        }
        let last_id = match definition {
            Definition::Mapping { .. } => &mut self.last_ids.mapping,
            Definition::Function { .. } => &mut self.last_ids.function,
            Definition::Location { .. } => &mut self.last_ids.location,
        };
        *last_id += 1;
        let id = *last_id;
        self.ids.insert(definition.clone(), id);
        self.add(definition.with_id(id));
        id
    }

    /// Returns the index of `string` in the string table, and writes it first if it is new.
    fn string(&mut self, string: &str) -> u64 {
        if let Some(&index) = self.string_indices.get(string) {
            return index;
        }
        let index = self.string_count;
        self.string_count += 1;
        self.string_indices.insert(string.into(), index);
        // pprof prints names as they are.
        self.add(ProfileField::StringTable(text::printable(string).into_owned()));
        index
    }

    fn add(&mut self, field: ProfileField) {
        let part = ProfilePart { field: Some(field) };
        part.encode(&mut self.pending).expect("a Vec grows as it is needed");
    }

    fn compress_pending(&mut self) -> io::Result<()> {
        self.out.write_all(&self.pending)?;
        self.pending.clear();
        Ok(())
    }
}

/// Returns the values of an entry, in the order that [`PprofEncoder`] describes.
fn sample_values(entry: &Entry, event_count: usize) -> Vec<u64> {
    let event = entry.key.event.as_usize();
    let mut values = vec![0; 1 + event_count];
    if event == 0 {
        values[0] = entry.weight.samples;
    }
    values[1 + event] = entry.weight.period;
    values
}
