//! [`PerfHeader`], what a perf.data says about itself: its events, and its *features*, which is
//! perf's word for facts such as the host's name.
//!
//! A file has the events before its records and the features after them. A pipe has both at its
//! start, as records. `tools/perf/Documentation/perf.data-file-format.txt` describes the layouts.

use super::records::{MAX_BUILD_ID_BYTES, padded_string};
use crate::format::records::{EventInfo, SegmentHeader};
use crate::model::WallOffset;
use crate::perf_data::constants::{
    EVENT_UPDATE_NAME, MAGIC, MISC_BUILD_ID_SIZE, PIPE_HEADER_BYTES, TRACING_MAGIC, attr_flag,
    feature, user_record,
};
use crate::records::{Header, SampleFields, bytes_of, pack_u32s};
use std::collections::BTreeMap;

/// The size of `struct perf_file_header`.
const FILE_HEADER_BYTES: u64 = 104;
/// The size of `struct perf_file_section`: an offset and a size.
const SECTION_BYTES: u64 = 16;
const SAMPLE_ID_BYTES: u64 = 8;
/// The smallest size of `perf_event_attr` that has all that is needed, so that the oldest perf that
/// knows cgroups reads it.
const ATTR_BYTES: u64 = 120;
/// The offset of `perf_event_attr.clockid`.
const ATTR_CLOCK_ID_OFFSET: usize = 92;

/// The flags of every event: the sideband records that the file has, and the clock that it uses.
const ATTR_FLAGS: u64 = attr_flag::MMAP
    | attr_flag::COMM
    | attr_flag::TASK
    | attr_flag::SAMPLE_ID_ALL
    | attr_flag::MMAP2
    | attr_flag::COMM_EXEC
    | attr_flag::USE_CLOCKID
    | attr_flag::NAMESPACES
    | attr_flag::KSYMBOL
    | attr_flag::CGROUP
    | attr_flag::BUILD_ID;

/// tracefs's `events/header_page`. perf parses it, though it never meets one of ftrace's pages.
const HEADER_PAGE: &str = "\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n\
    \tfield: local_t commit;\toffset:8;\tsize:8;\tsigned:1;\n\
    \tfield: int overwrite;\toffset:8;\tsize:1;\tsigned:1;\n\
    \tfield: char data;\toffset:16;\tsize:4080;\tsigned:0;\n";

/// The number by which a record names its event: `PERF_SAMPLE_IDENTIFIER`.
#[derive(Clone, Copy, Debug)]
pub struct PerfEventId(pub u64);

impl PerfEventId {
    /// The id of the first event, which is also given to records that belong to no event.
    pub const FIRST: Self = Self(1);

    fn of_index(index: usize) -> Self {
        Self(Self::FIRST.0 + index as u64)
    }
}

/// An event of the perf.data, as its samples need to know it.
#[derive(Clone, Copy, Debug)]
pub struct PerfEvent {
    pub id: PerfEventId,
    pub fields: SampleFields,
}

/// A binary's entry in the table of build ids.
pub struct BuildIdEntry {
    /// `misc::KERNEL` or `misc::USER`.
    pub cpu_mode: u16,
    /// It is empty if it is unknown.
    pub build_id: Vec<u8>,
}

/// The table of build ids, by path. perf tells binaries apart by their paths alone.
pub type BuildIds = BTreeMap<Vec<u8>, BuildIdEntry>;

/// The contents of each feature, by its number.
type Features = BTreeMap<u64, Vec<u8>>;

/// What comes before and after the records in a file.
pub struct FileEnds {
    pub header: Vec<u8>,
    pub footer: Vec<u8>,
}

/// The host and the events of a perf.data.
pub struct PerfHeader {
    /// The header of the first segment.
    pub origin: SegmentHeader,
    /// What turns the times of the records into Unix time.
    pub wall_offset: WallOffset,
    pub events: Vec<EventInfo>,
}

impl PerfHeader {
    /// Returns the event with this name.
    pub fn find_event(&self, name: &str) -> Option<PerfEvent> {
        let index = self.events.iter().position(|event| event.name == name)?;
        let fields = sample_fields(&self.events[index]);
        Some(PerfEvent { id: PerfEventId::of_index(index), fields })
    }

    /// Returns what comes before the records in a pipe.
    pub fn pipe_header(&self) -> Vec<u8> {
        let record = |kind: u32, parts: &[&[u8]]| Header::wrap(kind, 0, &parts.concat());
        let mut bytes = MAGIC.to_vec();
        bytes.extend(PIPE_HEADER_BYTES.to_ne_bytes());
        for (index, event) in self.events.iter().enumerate() {
            let id = PerfEventId::of_index(index).0.to_ne_bytes();
            let update_kind = EVENT_UPDATE_NAME.to_ne_bytes();
            let name = padded_string(event.name.as_bytes());
            bytes.extend(record(user_record::ATTR, &[&attr(event), &id]));
            bytes.extend(record(user_record::EVENT_UPDATE, &[&update_kind, &id, &name]));
        }
        for (number, contents) in self.host_features() {
            bytes.extend(record(user_record::FEATURE, &[&number.to_ne_bytes(), &contents]));
        }
        // The tracing data follows its record, because it can be larger than a record may be.
        if let Some(data) = self.tracing_data() {
            bytes.extend(record(user_record::TRACING_DATA, &[&(data.len() as u64).to_ne_bytes()]));
            bytes.extend(data);
        }
        bytes
    }

    /// Returns the ends of a file with `data_bytes` of records. The header's size does not depend
    /// on either argument.
    pub fn header_and_footer(&self, data_bytes: u64, build_ids: &BuildIds) -> FileEnds {
        let mut features = self.host_features();
        if let Some(data) = self.tracing_data() {
            features.insert(feature::TRACING_DATA, data);
        }
        features.insert(feature::EVENT_DESC, self.event_descriptions());
        features.insert(feature::BUILD_ID, build_id_table(build_ids));
        features.retain(|_, contents| !contents.is_empty());

        let header = self.file_header(data_bytes, &features);
        // The footer is a section for each feature, and then what those sections point to.
        let footer_offset = header.len() as u64 + data_bytes;
        let mut contents_offset = footer_offset + SECTION_BYTES * features.len() as u64;
        let mut footer = Vec::new();
        for contents in features.values() {
            footer.extend(bytes_of([contents_offset, contents.len() as u64]));
            contents_offset += contents.len() as u64;
        }
        footer.extend(features.into_values().flatten());
        FileEnds { header, footer }
    }

    /// Returns `struct perf_file_header`, the events' ids, and the events' attributes.
    fn file_header(&self, data_bytes: u64, features: &Features) -> Vec<u8> {
        let event_count = self.events.len() as u64;
        let attr_entry_bytes = ATTR_BYTES + SECTION_BYTES;
        let attrs_offset = FILE_HEADER_BYTES + SAMPLE_ID_BYTES * event_count;
        let attrs_bytes = attr_entry_bytes * event_count;
        let data_offset = attrs_offset + attrs_bytes;
        let feature_bits: u64 = features.keys().map(|number| 1 << number).sum();

        let mut bytes = MAGIC.to_vec();
        bytes.extend(bytes_of([FILE_HEADER_BYTES, attr_entry_bytes]));
        bytes.extend(bytes_of([attrs_offset, attrs_bytes]));
        bytes.extend(bytes_of([data_offset, data_bytes]));
        // The section of event types is no longer used, and the bitmap of features has 256 bits.
        bytes.extend(bytes_of([0, 0]));
        bytes.extend(bytes_of([feature_bits, 0, 0, 0]));

        bytes.extend(bytes_of((0..self.events.len()).map(|index| PerfEventId::of_index(index).0)));
        for (index, event) in self.events.iter().enumerate() {
            let id_offset = FILE_HEADER_BYTES + SAMPLE_ID_BYTES * index as u64;
            bytes.extend(attr(event));
            bytes.extend(bytes_of([id_offset, SAMPLE_ID_BYTES]));
        }
        bytes
    }

    /// Returns the features that describe the host.
    fn host_features(&self) -> Features {
        const CLOCK_DATA_VERSION: u32 = 1;
        let origin = &self.origin;
        let mut features = Features::new();
        let mut add_string = |number: u64, text: &str| {
            if !text.is_empty() {
                features.insert(number, sized_string(text));
            }
        };
        add_string(feature::HOSTNAME, &origin.host);
        add_string(feature::OSRELEASE, &origin.kernel);
        add_string(feature::VERSION, &origin.writer);
        add_string(feature::ARCH, &origin.machine);

        // The counts of the CPUs that are available and of those that are online.
        let cpu_count = origin.cpus.iter().max().map_or(1, |last| last.0.saturating_add(1));
        features.insert(feature::NRCPUS, bytes_of([pack_u32s(cpu_count, cpu_count)]));

        if origin.has_wall_clock {
            // One instant on the wall clock and on the records' clock: where the latter is zero.
            let version_and_clock = pack_u32s(CLOCK_DATA_VERSION, libc::CLOCK_MONOTONIC as u32);
            let clock_data = bytes_of([version_and_clock, self.wall_offset.0 as u64, 0]);
            features.insert(feature::CLOCK_DATA, clock_data);
        }
        features
    }

    /// Returns the feature `EVENT_DESC`: each event's attributes, name and ids.
    fn event_descriptions(&self) -> Vec<u8> {
        const IDS_PER_EVENT: u32 = 1;
        let mut bytes = bytes_of([pack_u32s(self.events.len() as u32, ATTR_BYTES as u32)]);
        for (index, event) in self.events.iter().enumerate() {
            bytes.extend(attr(event));
            bytes.extend(IDS_PER_EVENT.to_ne_bytes());
            bytes.extend(sized_string(&event.name));
            bytes.extend(PerfEventId::of_index(index).0.to_ne_bytes());
        }
        bytes
    }

    /// Returns the feature `TRACING_DATA`, with the tracepoints' formats, if there are tracepoints.
    fn tracing_data(&self) -> Option<Vec<u8>> {
        const VERSION: &[u8] = b"0.6\0";
        const IS_BIG_ENDIAN: u8 = 0;
        const LONG_BYTES: u8 = 8;
        const PAGE_BYTES: usize = 4096;
        let count = |count: usize| (count as u32).to_ne_bytes();
        let file = |text: &str| [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat();

        // The formats by the tracepoint's group, such as `sched`, and then by its id.
        let mut groups: BTreeMap<&str, BTreeMap<u64, &str>> = BTreeMap::new();
        for event in self.events.iter().filter(|event| !event.format.is_empty()) {
            let group = event.name.split_once(':').map_or("unknown", |(group, _)| group);
            groups.entry(group).or_default().insert(event.perf_config, &event.format);
        }
        if groups.is_empty() {
            return None;
        }

        let mut bytes = [TRACING_MAGIC, VERSION, &[IS_BIG_ENDIAN, LONG_BYTES]].concat();
        bytes.extend(count(PAGE_BYTES));
        bytes.extend(b"header_page\0");
        bytes.extend(file(HEADER_PAGE));
        bytes.extend(b"header_event\0");
        bytes.extend(file(""));
        // There are no formats of ftrace's own.
        bytes.extend(count(0));
        bytes.extend(count(groups.len()));
        for (group, formats) in groups {
            bytes.extend(group.as_bytes());
            bytes.push(0);
            bytes.extend(count(formats.len()));
            bytes.extend(formats.into_values().flat_map(file));
        }
        // There are no kernel symbols, no printk formats and no saved command names.
        bytes.extend(count(0));
        bytes.extend(count(0));
        bytes.extend(file(""));
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        Some(bytes)
    }
}

/// Returns the fields that an event's samples have in the perf.data.
fn sample_fields(event: &EventInfo) -> SampleFields {
    let mut fields = SampleFields::IDENTIFIER
        | SampleFields::IP
        | SampleFields::TID
        | SampleFields::TIME
        | SampleFields::CPU
        | SampleFields::PERIOD
        | SampleFields::CGROUP;
    fields.set(SampleFields::CALLCHAIN, event.has_stacks());
    fields.set(SampleFields::RAW, event.is_tracepoint());
    fields
}

/// Returns an event's `perf_event_attr`.
fn attr(event: &EventInfo) -> Vec<u8> {
    let has_frequency = event.frequency > 0;
    let frequency_or_period = if has_frequency { event.frequency } else { event.period.max(1) };
    let flags = if has_frequency { ATTR_FLAGS | attr_flag::FREQ } else { ATTR_FLAGS };
    let read_format = 0;
    let mut bytes = bytes_of([
        pack_u32s(event.perf_type, ATTR_BYTES as u32),
        event.perf_config,
        frequency_or_period,
        sample_fields(event).bits(),
        read_format,
        flags,
    ]);
    bytes.resize(ATTR_CLOCK_ID_OFFSET, 0);
    bytes.extend(libc::CLOCK_MONOTONIC.to_ne_bytes());
    bytes.resize(ATTR_BYTES as usize, 0);
    bytes
}

/// Returns the feature `BUILD_ID`: a `perf_record_header_build_id` for each binary that has one.
fn build_id_table(build_ids: &BuildIds) -> Vec<u8> {
    /// The pid by which perf means the host, as opposed to a guest.
    const HOST_PID: i32 = -1;
    let mut bytes = Vec::new();
    for (path, entry) in build_ids.iter().filter(|(_, entry)| !entry.build_id.is_empty()) {
        let mut padded_id = entry.build_id.clone();
        padded_id.resize(MAX_BUILD_ID_BYTES, 0);
        let id_size = [entry.build_id.len() as u8, 0, 0, 0];
        let body = [&HOST_PID.to_ne_bytes(), &*padded_id, &id_size, &padded_string(path)].concat();
        bytes.extend(Header::wrap(0, entry.cpu_mode | MISC_BUILD_ID_SIZE, &body));
    }
    bytes
}

/// Returns `struct perf_header_string`: a [`padded_string`] after its size.
fn sized_string(text: &str) -> Vec<u8> {
    let string = padded_string(text.as_bytes());
    [&(string.len() as u32).to_ne_bytes(), &string[..]].concat()
}
