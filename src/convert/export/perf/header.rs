//! What a perf.data says about itself: its events and its features, in the form of a file or of a pipe.

use crate::convert::perf_data::{
    EVENT_UPDATE_NAME, MAGIC, MISC_BUILD_ID_SIZE, PIPE_HEADER_SIZE, TRACING_MAGIC, feature, flag,
    user_kind,
};
use crate::format::entries::{EventInfo, Origin, call_graph};
use crate::records::{Header, bytes_of, field, pair};
use std::collections::BTreeMap;

const FILE_HEADER_SIZE: u64 = 104;
/// The first size that has all that is needed, so that the oldest perf that knows cgroups reads it.
const ATTR_SIZE: u64 = 120;
/// mmap, comm, task, mmap2, comm_exec, use_clockid, namespaces, ksymbol and cgroup.
const TRACKING: u64 =
    1 << 8 | 1 << 9 | 1 << 13 | 1 << 23 | 1 << 24 | 1 << 25 | 1 << 28 | 1 << 29 | 1 << 32;
/// perf parses this, though it never meets ftrace's pages.
const HEADER_PAGE: &str = "\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n\
    \tfield: local_t commit;\toffset:8;\tsize:8;\tsigned:1;\n\
    \tfield: int overwrite;\toffset:8;\tsize:1;\tsigned:1;\n\
    \tfield: char data;\toffset:16;\tsize:4080;\tsigned:0;\n";

/// With a zero at its end, in whole words.
pub fn padded(text: &[u8]) -> Vec<u8> {
    let mut bytes = text[..text.len().min(4095)].to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
}

fn string(text: &str) -> Vec<u8> {
    let bytes = padded(text.as_bytes());
    [&(bytes.len() as u32).to_ne_bytes(), &bytes[..]].concat()
}

pub fn sample_fields(event: &EventInfo) -> u64 {
    field::IDENTIFIER
        | field::IP
        | field::TID
        | field::TIME
        | field::CPU
        | field::PERIOD
        | field::CGROUP
        | if event.call_graph == call_graph::NONE { 0 } else { field::CALLCHAIN }
        | if event.perf_type == EventInfo::TRACEPOINT { field::RAW } else { 0 }
}

fn attr(event: &EventInfo) -> Vec<u8> {
    let (rate, mode) =
        if event.frequency > 0 { (event.frequency, flag::FREQ) } else { (event.period.max(1), 0) };
    let flags = mode | TRACKING | flag::SAMPLE_ID_ALL | flag::BUILD_ID;
    let mut bytes = bytes_of([
        pair(event.perf_type, ATTR_SIZE as u32),
        event.perf_config,
        rate,
        sample_fields(event),
        0,
        flags,
    ]);
    bytes.resize(ATTR_SIZE as usize, 0);
    bytes[92..96].copy_from_slice(&libc::CLOCK_MONOTONIC.to_ne_bytes());
    bytes
}

#[derive(Default)]
pub struct Description {
    /// An event's id is its place here, plus one.
    pub events: Vec<EventInfo>,
    pub origin: Origin,
    /// Added to the export's times, it gives Unix time.
    pub wall_offset: i64,
}

impl Description {
    fn tracing_data(&self) -> Option<Vec<u8>> {
        let file = |text: &str| [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat();
        let count = |count: usize| (count as u32).to_ne_bytes().to_vec();
        let mut groups: BTreeMap<&str, BTreeMap<u64, Vec<u8>>> = BTreeMap::new();
        for event in self.events.iter().filter(|event| !event.format.is_empty()) {
            let group = event.name.split_once(':').map_or("unknown", |(group, _)| group);
            groups.entry(group).or_default().insert(event.perf_config, file(&event.format));
        }
        groups.first_key_value()?;
        // The version, little-endian, and the size of a long.
        let mut parts = vec![[TRACING_MAGIC, b"0.6\0\0\x08"].concat(), count(4096)];
        parts.extend([
            b"header_page\0".into(),
            file(HEADER_PAGE),
            b"header_event\0".into(),
            file(""),
            count(0),
            count(groups.len()),
        ]);
        for (group, formats) in groups {
            parts.extend(
                [[group.as_bytes(), b"\0"].concat(), count(formats.len())]
                    .into_iter()
                    .chain(formats.into_values()),
            );
        }
        // No kernel symbols, no printk formats and no saved commands.
        parts.extend([count(0), count(0), file("")]);
        let mut bytes = parts.concat();
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        Some(bytes)
    }

    fn host_features(&self) -> BTreeMap<u64, Vec<u8>> {
        let Origin { host, kernel, machine, writer, cpus, has_wall_clock, .. } = &self.origin;
        let cpu_count = cpus.iter().max().map_or(1, |last| last.saturating_add(1));
        let clock = bytes_of([pair(1, libc::CLOCK_MONOTONIC as u32), self.wall_offset as u64, 0]);
        let texts = [
            (feature::HOSTNAME, host),
            (feature::OSRELEASE, kernel),
            (feature::VERSION, writer),
            (feature::ARCH, machine),
        ];
        let texts = texts
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(number, text)| (number, string(text)));
        texts
            .chain([(feature::NRCPUS, bytes_of([pair(cpu_count, cpu_count)]))])
            .chain(has_wall_clock.then_some((feature::CLOCK_DATA, clock)))
            .collect()
    }

    /// What comes before the records in a pipe.
    pub fn pipe_head(&self) -> Vec<u8> {
        let mut parts = vec![MAGIC.to_vec(), bytes_of([PIPE_HEADER_SIZE])];
        let mut record = |kind: u32, fields: Vec<u8>, rest: Vec<u8>| {
            parts.push(Header::wrap(kind, 0, &[fields, rest].concat()))
        };
        for (id, event) in (1..).zip(&self.events) {
            record(user_kind::ATTR, attr(event), bytes_of([id]));
            record(
                user_kind::EVENT_UPDATE,
                bytes_of([EVENT_UPDATE_NAME, id]),
                padded(event.name.as_bytes()),
            );
        }
        self.host_features()
            .into_iter()
            .for_each(|(number, bytes)| record(user_kind::FEATURE, bytes_of([number]), bytes));
        if let Some(data) = self.tracing_data() {
            record(user_kind::TRACING_DATA, bytes_of([data.len() as u64]), Vec::new());
            parts.push(data);
        }
        parts.concat()
    }

    /// What comes before and after `data_size` bytes of records in a file. The size of the first never changes.
    /// `binaries` are paths with their CPU modes and build ids.
    pub fn file_ends(
        &self,
        data_size: u64,
        binaries: &BTreeMap<Vec<u8>, (u16, Vec<u8>)>,
    ) -> [Vec<u8>; 2] {
        let count = self.events.len() as u64;
        let mut features = self.host_features();
        features.extend(self.tracing_data().map(|data| (feature::TRACING_DATA, data)));
        let described = (1..).zip(&self.events).flat_map(|(id, event)| {
            [attr(event), 1_u32.to_ne_bytes().into(), string(&event.name), bytes_of([id])].concat()
        });
        features.insert(
            feature::EVENT_DESC,
            bytes_of([pair(count as u32, ATTR_SIZE as u32)]).into_iter().chain(described).collect(),
        );
        let listed =
            binaries.iter().filter(|(_, (_, id))| !id.is_empty()).flat_map(|(path, (mode, id))| {
                let mut field = id.clone();
                field.resize(20, 0);
                Header::wrap(
                    0,
                    mode | MISC_BUILD_ID_SIZE,
                    &[&[0xff; 4], &field[..], &[id.len() as u8, 0, 0, 0], &padded(path)].concat(),
                )
            });
        features.insert(feature::BUILD_ID, listed.collect());
        features.retain(|_, bytes| !bytes.is_empty());

        let (attrs_at, entry_size) = (FILE_HEADER_SIZE + 8 * count, ATTR_SIZE + 16);
        let (data_at, present) =
            (attrs_at + entry_size * count, features.keys().map(|number| 1 << number).sum());
        let numbers = [
            FILE_HEADER_SIZE,
            entry_size,
            attrs_at,
            entry_size * count,
            data_at,
            data_size,
            0,
            0,
            present,
            0,
            0,
            0,
        ];
        let mut head = [MAGIC.to_vec(), bytes_of(numbers), bytes_of(1..=count)].concat();
        head.extend((0..).zip(&self.events).flat_map(|(index, event)| {
            [attr(event), bytes_of([FILE_HEADER_SIZE + 8 * index, 8])].concat()
        }));
        let mut next = data_at + data_size + 16 * features.len() as u64;
        let places = features.values().flat_map(|bytes| {
            next += bytes.len() as u64;
            [next - bytes.len() as u64, bytes.len() as u64]
        });
        [head, bytes_of(places).into_iter().chain(features.into_values().flatten()).collect()]
    }
}
