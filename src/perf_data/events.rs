//! The events of a perf.data: their attributes, and which of them wrote a record.

use super::constants::attr_flag;
use super::stream::PerfRecord;
use crate::events::event_name;
use crate::format::records::{CallGraphKind, EventInfo};
use crate::model::{EventId, MonotonicNs};
use crate::records::{Cursor, DEFAULT_MAX_STACK, SampleFields, SampleFormat, kind, words};
use foldhash::HashMap;
use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE};

const MAX_EVENTS: usize = 4096;
const MAX_IDS: usize = 1 << 21;
/// No clock gets this far, and sums of times must not overflow.
const MAX_TIME: MonotonicNs = MonotonicNs((1 << 62) - 1);

/// The offsets of the fields of `struct perf_event_attr`, in bytes.
mod attr_offset {
    pub const TYPE: usize = 0;
    pub const CONFIG: usize = 8;
    pub const PERIOD_OR_FREQ: usize = 16;
    pub const SAMPLE_TYPE: usize = 24;
    pub const READ_FORMAT: usize = 32;
    pub const FLAGS: usize = 40;
    pub const BRANCH_SAMPLE_TYPE: usize = 72;
    pub const REGS_USER: usize = 80;
    pub const REGS_INTR: usize = 96;
    /// `aux_watermark`, which is followed by the 16 bits of `sample_max_stack`.
    pub const AUX_WATERMARK: usize = 104;
}

/// An event that perf opened.
pub struct RecordedEvent {
    pub info: EventInfo,
    pub format: SampleFormat,
    /// Whether its MMAP2 records carry build ids.
    pub has_mmap_build_ids: bool,
    /// Whether its ring overwrote old records: `--overwrite`.
    pub overwrites: bool,
}

impl RecordedEvent {
    /// Parses a `perf_event_attr` of any version. The fields that it lacks are zero.
    fn parse(id: EventId, attr: &[u8]) -> Self {
        let word = |offset: usize| {
            attr.get(offset..).and_then(|rest| Cursor::new(rest).u64()).unwrap_or(0)
        };
        let perf_type = word(attr_offset::TYPE) as u32;
        let perf_config = word(attr_offset::CONFIG);
        let rate = word(attr_offset::PERIOD_OR_FREQ);
        let flags = word(attr_offset::FLAGS);
        let format = SampleFormat {
            fields: SampleFields::from_bits_retain(word(attr_offset::SAMPLE_TYPE)),
            read_format: word(attr_offset::READ_FORMAT),
            branch_sample_type: word(attr_offset::BRANCH_SAMPLE_TYPE),
            regs_user: word(attr_offset::REGS_USER),
            regs_intr: word(attr_offset::REGS_INTR),
            sample_id_all: flags & attr_flag::SAMPLE_ID_ALL != 0,
            period: rate,
            max_stack: match (word(attr_offset::AUX_WATERMARK) >> 32) as u16 {
                0 => DEFAULT_MAX_STACK,
                max_stack => max_stack.into(),
            },
        };
        let is_frequency = flags & attr_flag::FREQ != 0;
        let has_stacks =
            format.has_any(SampleFields::CALLCHAIN) && !format.has_any(SampleFields::STACK_USER);
        let info = EventInfo {
            id,
            name: event_name(perf_type, perf_config),
            perf_type,
            perf_config,
            frequency: if is_frequency { rate } else { 0 },
            period: if is_frequency { 0 } else { rate },
            call_graph: if has_stacks { CallGraphKind::FRAME_POINTER } else { CallGraphKind::NONE },
            format: String::new(),
        };
        Self {
            info,
            format,
            has_mmap_build_ids: flags & attr_flag::BUILD_ID != 0,
            overwrites: flags & attr_flag::WRITE_BACKWARD != 0,
        }
    }

    /// Returns whether it takes no samples, and is there only for the sideband records.
    pub fn is_dummy(&self) -> bool {
        self.info.perf_type == PERF_TYPE_SOFTWARE
            && self.info.perf_config == u64::from(PERF_COUNT_SW_DUMMY)
    }
}

/// All events of a perf.data, in the order of its header.
#[derive(Default)]
pub struct RecordedEvents {
    events: Vec<RecordedEvent>,
    /// For each id that records carry, the index of its event. An event has one id for each CPU.
    index_by_id: HashMap<u64, usize>,
}

impl RecordedEvents {
    /// Adds the event with this `perf_event_attr`. `ids` holds its 64-bit ids.
    pub fn add(&mut self, attr: &[u8], ids: &[u8]) {
        let index = self.events.len();
        if index < MAX_EVENTS {
            self.events.push(RecordedEvent::parse(EventId(index as u32), attr));
            for id in words(ids).take(MAX_IDS - self.index_by_id.len()) {
                self.index_by_id.insert(id, index);
            }
        }
    }

    /// Returns all events.
    pub fn all(&self) -> &[RecordedEvent] {
        &self.events
    }

    /// Returns the events that take samples.
    pub fn sampling(&self) -> impl Iterator<Item = &RecordedEvent> {
        self.events.iter().filter(|event| !event.is_dummy())
    }

    /// Sets the name of the event at `index`, if there is one.
    pub fn rename(&mut self, index: usize, name: String) {
        if let Some(event) = self.events.get_mut(index) {
            event.info.name = name;
        }
    }

    /// Returns the index of the event that has `id`.
    pub fn index_of(&self, id: u64) -> Option<usize> {
        self.index_by_id.get(&id).copied()
    }

    /// Sets the name and the `format` file of the events that sample the tracepoint `id`.
    pub fn describe_tracepoint(&mut self, id: u64, name: &str, format: &str) {
        for RecordedEvent { info, .. } in &mut self.events {
            if info.is_tracepoint() && info.perf_config == id {
                info.name = name.into();
                info.format = format.into();
            }
        }
    }

    /// Appends `#2` and so on to names that repeat, because readers merge events of one name.
    pub fn make_names_unique(&mut self) {
        let mut counts: HashMap<String, u32> = HashMap::default();
        for RecordedEvent { info, .. } in &mut self.events {
            let count = counts.entry(info.name.clone()).or_default();
            *count += 1;
            if *count > 1 {
                info.name += &format!("#{count}");
            }
        }
    }

    /// Returns the event that wrote `record`, or `None` if that cannot be told.
    pub fn event_of(&self, record: PerfRecord<'_>) -> Option<&RecordedEvent> {
        use SampleFields as F;
        // perf requires all events to keep their id in the same place, so the first one's will do.
        let first = self.events.first()?;
        let format = &first.format;
        let is_sample = record.header.kind == kind::SAMPLE;
        let has_id = format.has_any(F::ID | F::IDENTIFIER) && (is_sample || format.sample_id_all);
        if self.events.len() == 1 || !has_id {
            return Some(first);
        }
        let size_beside_id = |fields: F| {
            if format.has_any(F::IDENTIFIER) { 0 } else { format.size_of(fields) as usize }
        };
        let offset = if is_sample {
            size_beside_id(F::IP | F::TID | F::TIME | F::ADDR)
        } else {
            record
                .body
                .len()
                .checked_sub(size_beside_id(F::STREAM_ID | F::CPU) + size_of::<u64>())?
        };
        let id = Cursor::new(record.body.get(offset..)?).u64()?;
        match self.index_of(id) {
            Some(index) => Some(&self.events[index]),
            // The records that perf makes up itself have the id 0.
            None => (id == 0 || !is_sample).then_some(first),
        }
    }

    /// Returns the time by which `record` is sorted, or `None` if it cannot be decoded.
    ///
    /// A record without a time of its own gets `previous`, and so keeps its place in the file.
    pub fn time_of(&self, record: PerfRecord<'_>, previous: MonotonicNs) -> Option<MonotonicNs> {
        let format = &self.event_of(record)?.format;
        let time = match record.header.kind {
            kind::SAMPLE => format.decode_sample(record.body)?.time,
            // perf adds these at the end, without a time.
            kind::LOST_SAMPLES => previous,
            _ => {
                let sideband = format.decode_sideband(record.header, record.body)?;
                if format.sample_id_all { sideband.time } else { previous }
            }
        };
        Some(if time <= MAX_TIME { time } else { previous })
    }
}
