//! pprof's `profile.proto`. Its lists may come in any order, so each entry is written as soon as it is known.

use super::Selection;
use crate::error::Result;
use crate::query::{Findings, Hit, Key, Segment, Visitor};
use crate::view::{self, Zone};
use flate2::write::GzEncoder;
use foldhash::HashMap;
use prost::Message;
use std::io::Write;
use std::rc::Rc;

const LABELS: [Key; 9] = [
    Key::Cgroup,
    Key::Container,
    Key::Pod,
    Key::PodNamespace,
    Key::Comm,
    Key::Workload,
    Key::Image,
    Key::Unit,
    Key::Host,
];
/// Beyond this many entries the tables start afresh. pprof merges what is then defined twice.
const MOST_ENTRIES: usize = 1 << 20;

/// Defines messages whose fields are `name: type = tag`.
macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = ($($kind:tt)*),)* })*) => {$(
        #[derive(Clone, PartialEq, Message)]
        struct $name { $(#[prost($($kind)*)] $field: $type,)* }
    )*};
}

messages! {
    ValueType { kind: u64 = (uint64, tag = "1"), unit: u64 = (uint64, tag = "2"), }
    Label { key: u64 = (uint64, tag = "1"), text: u64 = (uint64, tag = "2"), }
    Line { function: u64 = (uint64, tag = "1"), }
    Function { id: u64 = (uint64, tag = "1"), name: u64 = (uint64, tag = "2"), }
    Mapping {
        id: u64 = (uint64, tag = "1"), limit: u64 = (uint64, tag = "3"), file: u64 = (uint64, tag = "5"),
        build_id: u64 = (uint64, tag = "6"), has_functions: bool = (bool, tag = "7"),
    }
}

#[derive(Clone, PartialEq, Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, optional, tag = "4")]
    line: Option<Line>,
}

#[derive(Clone, PartialEq, Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

/// The fields of a `Profile`.
mod tag {
    pub const SAMPLE_TYPE: u32 = 1;
    pub const SAMPLE: u32 = 2;
    pub const MAPPING: u32 = 3;
    pub const LOCATION: u32 = 4;
    pub const FUNCTION: u32 = 5;
    pub const STRING: u32 = 6;
    pub const TIME: u32 = 9;
    pub const DURATION: u32 = 10;
    pub const PERIOD_TYPE: u32 = 11;
    pub const PERIOD: u32 = 12;
    pub const COMMENT: u32 = 13;
    pub const DEFAULT_SAMPLE_TYPE: u32 = 14;
}

/// What has been defined, and the bytes that are not written yet.
#[derive(Default)]
struct Tables {
    bytes: Vec<u8>,
    strings: HashMap<Rc<str>, u64>,
    string_count: u64,
    /// By a field's tag and what tells its entries apart.
    ids: HashMap<(u32, [u64; 3]), u64>,
    last_id: u64,
}

impl Tables {
    fn put(&mut self, tag: u32, message: &impl Message) {
        prost::encoding::message::encode(tag, message, &mut self.bytes);
    }

    fn number(&mut self, tag: u32, value: u64) {
        prost::encoding::uint64::encode(tag, &value, &mut self.bytes);
    }

    fn string(&mut self, text: &str) -> u64 {
        self.strings.get(text).copied().unwrap_or_else(|| {
            // pprof prints names as they are.
            prost::encoding::string::encode(
                tag::STRING,
                &crate::text::printable(text).into_owned(),
                &mut self.bytes,
            );
            self.strings.insert(text.into(), self.string_count);
            self.string_count += 1;
            self.string_count - 1
        })
    }

    fn id<M: Message>(&mut self, tag: u32, key: [u64; 3], define: impl FnOnce(u64) -> M) -> u64 {
        self.ids.get(&(tag, key)).copied().unwrap_or_else(|| {
            self.last_id += 1;
            self.put(tag, &define(self.last_id));
            *self.ids.entry((tag, key)).or_insert(self.last_id)
        })
    }

    /// A mapping starts at 0, so an address is the offset in the file. pprof must not look for names itself.
    fn location(&mut self, segment: &Segment, location: u32) -> u64 {
        let mapping = segment.binary(location).map_or(0, |binary| {
            let build_id = segment
                .dictionary
                .details
                .get(&binary.id)
                .map(|details| crate::text::hex(&details.build_id));
            let (file, build_id) = (
                self.string(&crate::text::from_bytes(&binary.path)),
                self.string(&build_id.unwrap_or_default()),
            );
            self.id(tag::MAPPING, [file, build_id, 0], |id| Mapping {
                id,
                limit: u64::MAX,
                file,
                build_id,
                has_functions: true,
            })
        });
        let function = segment.sym(location).map(|name| {
            let name = self.string(&name);
            self.id(tag::FUNCTION, [name, 0, 0], |id| Function { id, name })
        });
        let (address, line) =
            (segment.offset(location).unwrap_or(0), function.map(|function| Line { function }));
        self.id(tag::LOCATION, [mapping, address, function.unwrap_or(0)], |id| Location {
            id,
            mapping,
            address,
            line,
        })
    }

    fn value_type(&mut self, tag: u32, (kind, unit): (&str, &str)) {
        let value_type = ValueType { kind: self.string(kind), unit: self.string(unit) };
        self.put(tag, &value_type);
    }
}

struct Exporter<'a> {
    out: GzEncoder<&'a mut dyn Write>,
    tables: Tables,
    /// The names of the events, of which the first is also counted in `samples`.
    events: Vec<Rc<str>>,
    /// The segment's samples and periods, by context, event and stack.
    weights: HashMap<(u32, u32, u32), (u64, u64)>,
}

impl Exporter<'_> {
    fn flush(&mut self) -> Result<()> {
        self.out.write_all(&self.tables.bytes)?;
        self.tables.bytes.clear();
        Ok(())
    }

    fn write_samples(&mut self, segment: &Segment) -> Result<()> {
        let mut weights: Vec<_> = self.weights.drain().collect();
        weights.sort_unstable();
        let mut locations: HashMap<u32, u64> = HashMap::default();
        for group in weights.chunk_by(|a, b| (a.0.0, a.0.1) == (b.0.0, b.0.1)) {
            let (context, event) =
                (segment.context(group[0].0.0), segment.event_name(group[0].0.1));
            // A live store can have gained an event since the list was made.
            let Some(column) = self.events.iter().position(|name| *name == event) else { continue };
            let known = LABELS
                .iter()
                .filter_map(|key| Some((key.name(), key.of_sample(segment, context, None, 0)?)));
            let labels = known.map(|(key, text)| Label {
                key: self.tables.string(key),
                text: self.tables.string(&text),
            });
            let mut sample = Sample {
                labels: labels.collect(),
                values: vec![0; self.events.len() + 1],
                locations: Vec::new(),
            };
            for &((.., stack), (count, period)) in group {
                // A sample without a location would be in no row of pprof's.
                let frames = segment
                    .frames(stack)
                    .chain(segment.frames(stack).next().is_none().then_some(0));
                sample.locations = frames
                    .map(|id| {
                        *locations.entry(id).or_insert_with(|| self.tables.location(segment, id))
                    })
                    .collect();
                (sample.values[0], sample.values[column + 1]) =
                    (if column == 0 { count } else { 0 }, period);
                self.tables.put(tag::SAMPLE, &sample);
                if self.tables.bytes.len() > 1 << 16 {
                    self.flush()?;
                }
            }
        }
        if self.tables.ids.len() + self.tables.strings.len() > MOST_ENTRIES {
            self.tables.ids.clear();
            self.tables.strings.retain(|text, _| text.is_empty());
        }
        Ok(())
    }
}

impl Visitor for Exporter<'_> {
    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()> {
        let weight = self.weights.entry((hit.row.context, hit.event, hit.row.stack)).or_default();
        *weight = (weight.0 + 1, weight.1.saturating_add(hit.row.period));
        if self.weights.len() > MOST_ENTRIES { self.write_samples(segment) } else { Ok(()) }
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.write_samples(segment)
    }
}

/// The values are `samples` and `cpu` of the first clock event, and then each other event's periods under its name.
pub fn write_pprof(selection: Selection<'_>, zone: &Zone, out: &mut dyn Write) -> Result<Findings> {
    let mut events = selection.outline(|_| ())?.events;
    events.sort_by_key(|event| !event.is_clock);
    let mut tables = Tables::default();
    tables.string("");
    tables.value_type(tag::SAMPLE_TYPE, ("samples", "count"));
    for (column, event) in events.iter().enumerate() {
        let kind = if event.is_clock && column == 0 { "cpu" } else { &event.name };
        let value_type = (kind, if event.is_clock { "nanoseconds" } else { "count" });
        tables.value_type(tag::SAMPLE_TYPE, value_type);
        if column == 0 {
            tables.value_type(tag::PERIOD_TYPE, value_type);
            tables.number(tag::PERIOD, event.period);
            let default = tables.string(kind);
            tables.number(tag::DEFAULT_SAMPLE_TYPE, default);
        }
    }
    let (out, events) = (
        GzEncoder::new(out, flate2::Compression::new(3)),
        events.into_iter().map(|event| event.name).collect(),
    );
    let mut exporter = Exporter { out, tables, events, weights: HashMap::default() };
    let findings = selection.scan(&mut exporter)?;
    exporter.tables.number(tag::TIME, findings.span().map_or(0, |span| span.0 as u64));
    exporter.tables.number(tag::DURATION, findings.duration());
    for line in view::missing_lines(&findings, zone, 3) {
        let comment = exporter.tables.string(&line);
        exporter.tables.number(tag::COMMENT, comment);
    }
    exporter.flush()?;
    exporter.out.finish()?;
    Ok(findings)
}
