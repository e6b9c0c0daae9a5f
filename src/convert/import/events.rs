//! perf's events: their attributes, and which of them wrote a record.

use crate::convert::perf_data::flag;
use crate::format::entries::{EventInfo, call_graph};
use crate::records::{Cursor, Header, Layout, field, kind, words};
use foldhash::HashMap;

const MOST_EVENTS: usize = 4096;
const MOST_IDS: usize = 1 << 21;
const DUMMY: u64 = 9;

pub struct PerfEvent {
    pub info: EventInfo,
    pub layout: Layout,
    /// Whether its mappings carry build ids.
    pub maps_build_ids: bool,
    pub overwrites: bool,
}

impl PerfEvent {
    /// It takes no samples, and is there for the records of tasks.
    pub fn is_dummy(&self) -> bool {
        (self.info.perf_type, self.info.perf_config) == (EventInfo::SOFTWARE, DUMMY)
    }
}

#[derive(Default)]
pub struct Events {
    pub list: Vec<PerfEvent>,
    by_id: HashMap<u64, usize>,
}

impl Events {
    /// `attr` may be of any age: what it lacks is zero, and what it has beyond today's is not needed.
    pub fn add(&mut self, attr: &[u8], ids: &[u8]) {
        let word = |offset: usize| {
            attr.get(offset..).and_then(|rest| Cursor::new(rest).u64()).unwrap_or(0)
        };
        let (perf_type, perf_config, rate, flags) = (word(0) as u32, word(8), word(16), word(40));
        let layout = Layout {
            fields: word(24),
            read_format: word(32),
            branch_type: word(72),
            user_registers: word(80),
            interrupt_registers: word(96),
            trailer: flags & flag::SAMPLE_ID_ALL != 0,
            period: rate,
        };
        let is_frequency = flags & flag::FREQ != 0;
        let has_stacks = layout.has(field::CALLCHAIN) && !layout.has(field::STACK_USER);
        let info = EventInfo {
            id: self.list.len() as u32,
            name: crate::ring::event_name(perf_type, perf_config),
            perf_type,
            perf_config,
            frequency: if is_frequency { rate } else { 0 },
            period: if is_frequency { 0 } else { rate },
            call_graph: if has_stacks { call_graph::FRAME_POINTER } else { call_graph::NONE },
            format: String::new(),
        };
        if self.list.len() < MOST_EVENTS {
            self.by_id.extend(
                words(ids).take(MOST_IDS - self.by_id.len()).map(|id| (id, self.list.len())),
            );
            self.list.push(PerfEvent {
                info,
                layout,
                maps_build_ids: flags & flag::BUILD_ID != 0,
                overwrites: flags & flag::WRITE_BACKWARD != 0,
            });
        }
    }

    /// Readers take events of one name for one event.
    pub fn make_names_unique(&mut self) {
        let mut counts: HashMap<String, u32> = HashMap::default();
        for PerfEvent { info, .. } in &mut self.list {
            let count =
                counts.entry(info.name.clone()).and_modify(|count| *count += 1).or_insert(1);
            if *count > 1 {
                info.name += &format!("#{count}");
            }
        }
    }

    pub fn with_id(&mut self, id: u64) -> Option<&mut PerfEvent> {
        self.list.get_mut(*self.by_id.get(&id)?)
    }

    /// perf requires all events to keep their id in the same place. What it makes up itself has id 0.
    pub fn of_record(&self, header: Header, body: &[u8]) -> Option<&PerfEvent> {
        let first @ PerfEvent { layout, .. } = self.list.first()?;
        let is_sample = header.kind == kind::SAMPLE;
        if self.list.len() == 1
            || !layout.has(field::ID | field::IDENTIFIER)
            || !(is_sample || layout.trailer)
        {
            return Some(first);
        }
        let others = if is_sample {
            field::IP | field::TID | field::TIME | field::ADDR
        } else {
            field::STREAM_ID | field::CPU
        };
        let skipped =
            if layout.has(field::IDENTIFIER) { 0 } else { layout.size_of(others) as usize };
        let at = if is_sample { skipped } else { body.len().checked_sub(skipped + 8)? };
        let id = Cursor::new(body.get(at..)?).u64()?;
        self.by_id
            .get(&id)
            .map(|&index| &self.list[index])
            .or((id == 0 || !is_sample).then_some(first))
    }

    /// A record's place in time. `last` stands in where that is only its place in the file.
    pub fn time_of(&self, header: Header, body: &[u8], last: u64) -> Option<u64> {
        let layout = &self.of_record(header, body)?.layout;
        let time = match header.kind {
            kind::SAMPLE => layout.sample(body)?.time,
            // perf adds these at the end, without a time.
            kind::LOST_SAMPLES => last,
            _ => {
                Some(layout.sideband(header, body)?.time).filter(|_| layout.trailer).unwrap_or(last)
            }
        };
        // No clock gets this far, and sums of times must not overflow.
        Some(if time >> 62 == 0 { time } else { last })
    }
}
