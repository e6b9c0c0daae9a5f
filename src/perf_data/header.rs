//! What a perf.data says about itself.
//!
//! A file has this in its header and its feature sections. A pipe has it in records of perf's own.
//! Any of them may be cut, so the parsers here return `None` and keep what they have read.

use super::constants::{
    EVENT_UPDATE_NAME, MISC_BUILD_ID_SIZE, PIPE_HEADER_BYTES, feature, user_record,
};
use super::events::RecordedEvents;
use super::stream::{PerfRecord, read_section};
use super::tracing_data::read_tracing_data;
use crate::model::{CpuId, WallOffset};
use crate::records::{Cursor, Header, words};
use crate::util::{ReadAt, text};
use foldhash::HashMap;
use std::io;
use std::ops::Range;

/// The size of `struct perf_file_header` with its bitmap of features.
const FILE_HEADER_BYTES: u64 = 104;
/// The size of `struct perf_file_section`: an offset and a size.
const SECTION_BYTES: usize = 16;
/// The size of the first version of `perf_event_attr`.
const MIN_ATTR_BYTES: u32 = 64;
const MAX_ATTR_ENTRY_BYTES: u64 = 4096;
const MAX_ATTRS: usize = 4096;
const MAX_ID_LIST_BYTES: u64 = 1 << 20;
const MAX_TEXT_BYTES: usize = 256;
const MAX_CPUS: u32 = 1 << 14;
const MAX_BUILD_ID_PATHS: usize = 100_000;
const MAX_BUILD_IDS_PER_PATH: usize = 64;
/// The size of a SHA-1, which is the longest build id that perf stores.
pub const MAX_BUILD_ID_BYTES: usize = 20;

/// For each path, the build ids that perf has listed for it.
pub type BuildIdTable = HashMap<Vec<u8>, Vec<Vec<u8>>>;

/// The events, the host and the build ids of a perf.data. A field that it lacks is empty.
#[derive(Default)]
pub struct PerfHeader {
    pub events: RecordedEvents,
    pub host: String,
    pub kernel: String,
    pub machine: String,
    pub perf_version: Option<String>,
    pub cpus: Vec<CpuId>,
    pub wall_offset: Option<WallOffset>,
    pub build_ids: BuildIdTable,
    /// Whether perf did not live to finish the file, which then has no feature sections.
    pub is_unfinished: bool,
}

/// Returns the text before the first NUL, cut to a bounded length.
pub fn bounded_text(bytes: &[u8]) -> String {
    text::from_bytes(text::until_nul(&bytes[..bytes.len().min(MAX_TEXT_BYTES)])).into()
}

/// Reads a `struct perf_header_string`.
fn read_string(cursor: &mut Cursor<'_>) -> Option<String> {
    let length = cursor.u32()?;
    cursor.take(length.into()).map(bounded_text)
}

impl PerfHeader {
    /// Reads a file's header and features, and returns the range of its records. That range is
    /// empty if the header is cut.
    pub fn read(&mut self, file: &dyn ReadAt) -> io::Result<Range<u64>> {
        let fields: Vec<u64> = words(&read_section(file, 0, FILE_HEADER_BYTES)?).collect();
        if fields.get(1) == Some(&PIPE_HEADER_BYTES) {
            return Ok(PIPE_HEADER_BYTES..file.size());
        }
        let [_magic, header_size, attr_size, attrs_offset, attrs_size, data_offset, data_size, ..] =
            fields[..]
        else {
            return Ok(0..0);
        };
        self.read_attrs(file, &read_section(file, attrs_offset, attrs_size)?, attr_size)?;
        self.is_unfinished = data_size == 0;
        if self.is_unfinished {
            return Ok(data_offset..file.size());
        }
        let data_end = data_offset.saturating_add(data_size);
        // The bitmap follows the section of event types, which perf no longer writes.
        if header_size >= FILE_HEADER_BYTES
            && let Some(&bitmap) = fields.get(9)
        {
            self.read_features(file, data_end, bitmap)?;
        }
        Ok(data_offset..data_end)
    }

    /// Reads a record that perf has written itself.
    pub fn read_user_record(&mut self, record: PerfRecord<'_>) -> Option<()> {
        let mut cursor = Cursor::new(record.body);
        match record.header.kind {
            user_record::ATTR => {
                let _type = cursor.u32()?;
                let attr_size = cursor.u32()?.max(MIN_ATTR_BYTES);
                let (attr, ids) = record.body.split_at_checked(attr_size as usize)?;
                self.events.add(attr, ids);
            }
            user_record::TRACING_DATA => read_tracing_data(record.body, &mut self.events)?,
            user_record::BUILD_ID => self.read_build_id(record)?,
            user_record::FEATURE => self.read_feature(cursor.u64()?, cursor.rest())?,
            user_record::EVENT_UPDATE if cursor.u64()? == EVENT_UPDATE_NAME => {
                let index = self.events.index_of(cursor.u64()?)?;
                self.events.rename(index, bounded_text(cursor.rest()));
            }
            _ => {}
        }
        Some(())
    }

    /// Reads the events. Each entry is an attribute, followed by the section that has its ids.
    fn read_attrs(&mut self, file: &dyn ReadAt, entries: &[u8], entry_size: u64) -> io::Result<()> {
        let entry_size = entry_size.clamp(SECTION_BYTES as u64, MAX_ATTR_ENTRY_BYTES) as usize;
        for entry in entries.chunks_exact(entry_size).take(MAX_ATTRS) {
            let (attr, section) = entry.split_at(entry_size - SECTION_BYTES);
            let mut section = Cursor::new(section);
            let offset = section.u64().unwrap_or(0);
            let size = section.u64().unwrap_or(0).min(MAX_ID_LIST_BYTES);
            self.events.add(attr, &read_section(file, offset, size)?);
        }
        Ok(())
    }

    /// Reads the features in `bitmap`. The table at `offset` has one section for each, in order.
    fn read_features(&mut self, file: &dyn ReadAt, offset: u64, bitmap: u64) -> io::Result<()> {
        let table = read_section(file, offset, u64::from(u64::BITS) * SECTION_BYTES as u64)?;
        let mut table = Cursor::new(&table);
        for number in (0..=feature::CLOCK_DATA).filter(|number| bitmap >> number & 1 != 0) {
            let (Some(offset), Some(size)) = (table.u64(), table.u64()) else { break };
            self.read_feature(number, &read_section(file, offset, size)?);
        }
        Ok(())
    }

    fn read_feature(&mut self, number: u64, bytes: &[u8]) -> Option<()> {
        let mut cursor = Cursor::new(bytes);
        match number {
            feature::TRACING_DATA => read_tracing_data(bytes, &mut self.events)?,
            feature::BUILD_ID => {
                while let Some(header) = cursor.take(Header::SIZE as u64).and_then(Header::parse) {
                    let body =
                        cursor.take(u64::from(header.size).checked_sub(Header::SIZE as u64)?)?;
                    self.read_build_id(PerfRecord { header, body })?;
                }
            }
            feature::HOSTNAME => self.host = read_string(&mut cursor)?,
            feature::OSRELEASE => self.kernel = read_string(&mut cursor)?,
            feature::VERSION => self.perf_version = Some(read_string(&mut cursor)?),
            feature::ARCH => self.machine = read_string(&mut cursor)?,
            feature::NRCPUS => self.cpus = (0..cursor.u32()?.min(MAX_CPUS)).map(CpuId).collect(),
            feature::EVENT_DESC => self.read_event_names(cursor)?,
            feature::CLOCK_DATA => {
                let _version_and_clock_id = cursor.u64()?;
                let wall_time = cursor.u64()?;
                let record_time = cursor.u64()?;
                self.wall_offset = Some(WallOffset(wall_time.wrapping_sub(record_time) as i64));
            }
            _ => {}
        }
        Some(())
    }

    fn read_event_names(&mut self, mut cursor: Cursor<'_>) -> Option<()> {
        let count = cursor.u32()? as usize;
        let attr_size = cursor.u32()?;
        for index in 0..count.min(self.events.all().len()) {
            cursor.take(attr_size.into())?;
            let id_count = cursor.u32()?;
            self.events.rename(index, read_string(&mut cursor)?);
            cursor.take_words(id_count.into())?;
        }
        Some(())
    }

    /// Reads a `struct perf_record_header_build_id`.
    fn read_build_id(&mut self, record: PerfRecord<'_>) -> Option<()> {
        let mut cursor = Cursor::new(record.body);
        let _pid = cursor.u32()?;
        let padded: [u8; MAX_BUILD_ID_BYTES] = cursor.array()?;
        let [stated_size, _, _, _] = cursor.array()?;
        let size = if record.header.misc & MISC_BUILD_ID_SIZE != 0 {
            usize::from(stated_size).min(MAX_BUILD_ID_BYTES)
        } else {
            // Before it stored the size, perf padded shorter ids with zeros.
            padded.chunks(4).rposition(|part| part != [0; 4]).map_or(0, |last| 4 * (last + 1))
        };
        let id = &padded[..size];
        if self.build_ids.len() < MAX_BUILD_ID_PATHS {
            let ids = self.build_ids.entry(cursor.peek_c_string().into()).or_default();
            if !id.is_empty()
                && ids.len() < MAX_BUILD_IDS_PER_PATH
                && ids.iter().all(|known| known != id)
            {
                ids.push(id.into());
            }
        }
        Some(())
    }
}
