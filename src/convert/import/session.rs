//! What a perf.data says about itself: in the header and the features of a file, or in the records of a pipe.

use super::events::Events;
use super::stream::section;
use crate::convert::perf_data::{
    EVENT_UPDATE_NAME, MISC_BUILD_ID_SIZE, PIPE_HEADER_SIZE, TRACING_MAGIC, feature, user_kind,
};
use crate::format::ReadAt;
use crate::format::entries::{EventInfo, Origin};
use crate::records::{Cursor, Header, words};
use crate::text;
use foldhash::HashMap;
use std::io;
use std::ops::Range;

const LONGEST_TEXT: usize = 256;
const LONGEST_FORMAT: usize = 16 << 10;
const MOST_BUILD_IDS: usize = 100_000;

#[derive(Default)]
pub struct Session {
    pub events: Events,
    pub origin: Origin,
    pub wall_offset: i64,
    /// By path.
    pub build_ids: HashMap<Vec<u8>, Vec<Vec<u8>>>,
    /// Whether perf did not live to finish the file, which then has no features.
    pub is_unfinished: bool,
}

fn bounded_text(bytes: &[u8]) -> String {
    text::from_bytes(Cursor::new(&bytes[..bytes.len().min(LONGEST_TEXT)]).text()).into()
}

fn string(cursor: &mut Cursor<'_>) -> Option<String> {
    let length = cursor.u32()?;
    cursor.take(length.into()).map(bounded_text)
}

impl Session {
    /// Gives where the records are, or `None` if the header is cut.
    pub fn read_header(&mut self, source: &dyn ReadAt) -> io::Result<Option<Range<u64>>> {
        let head: Vec<u64> = words(&section(source, 0, 104)?).collect();
        let [_, size, entry_size, attrs_at, attrs_size, data_at, data_size, ..] = head[..] else {
            return Ok(
                (head.get(1) == Some(&PIPE_HEADER_SIZE)).then_some(PIPE_HEADER_SIZE..source.size())
            );
        };
        if size == PIPE_HEADER_SIZE {
            return Ok(Some(PIPE_HEADER_SIZE..source.size()));
        }
        for entry in section(source, attrs_at, attrs_size)?
            .chunks_exact(entry_size.clamp(16, 4096) as usize)
            .take(4096)
        {
            let (attr, ids) = entry.split_at(entry.len() - 16);
            let ids: Vec<u64> = words(ids).collect();
            self.events.add(attr, &section(source, ids[0], ids[1].min(1 << 20))?);
        }
        self.is_unfinished = data_size == 0;
        if self.is_unfinished {
            return Ok(Some(data_at..source.size()));
        }
        let (data_end, present) =
            (data_at.saturating_add(data_size), head.get(9).filter(|_| size >= 104).unwrap_or(&0));
        let places: Vec<u64> = words(&section(source, data_end, 64 * 16)?).collect();
        for (number, place) in (0..=feature::CLOCK_DATA)
            .filter(|bit| present >> bit & 1 != 0)
            .zip(places.chunks_exact(2))
        {
            self.feature(number, &section(source, place[0], place[1])?);
        }
        Ok(Some(data_at..data_end))
    }

    /// Takes in a record that perf wrote itself.
    pub fn user_record(&mut self, header: Header, body: &[u8]) -> Option<()> {
        let mut cursor = Cursor::new(body);
        match header.kind {
            user_kind::ATTR => {
                let (attr, ids) = body.split_at_checked(cursor.u32().and(cursor.u32())?.max(64) as usize)?;
                self.events.add(attr, ids);
            }
            user_kind::TRACING_DATA => self.tracepoints(cursor)?,
            user_kind::BUILD_ID => self.build_id(header, cursor)?,
            user_kind::FEATURE => self.feature(cursor.u64()?, cursor.rest())?,
            user_kind::EVENT_UPDATE if cursor.u64()? == EVENT_UPDATE_NAME => {
                let event = self.events.with_id(cursor.u64()?)?;
                event.info.name = bounded_text(cursor.rest());
            }
            user_kind::AUXTRACE => self.notice("hardware traces (Intel PT, Arm SPE, CoreSight) are not decoded; `perf inject --itrace` turns them into samples"),
            user_kind::STAT => self.notice("the counts of `perf stat record` are not samples, and are left out"),
            _ => {}
        }
        Some(())
    }

    pub fn notice(&mut self, notice: &str) {
        if !self.origin.notices.iter().any(|known| known == notice) {
            self.origin.notices.push(notice.into());
        }
    }

    fn feature(&mut self, number: u64, bytes: &[u8]) -> Option<()> {
        let mut cursor = Cursor::new(bytes);
        match number {
            feature::TRACING_DATA => self.tracepoints(cursor)?,
            feature::BUILD_ID => loop {
                let header = Header::parse(cursor.take(Header::SIZE as u64)?)?;
                self.build_id(
                    header,
                    Cursor::new(
                        cursor.take(u64::from(header.size).checked_sub(Header::SIZE as u64)?)?,
                    ),
                )?;
            },
            feature::HOSTNAME => self.origin.host = string(&mut cursor)?,
            feature::OSRELEASE => self.origin.kernel = string(&mut cursor)?,
            feature::VERSION => self.origin.writer = format!("perf {}", string(&mut cursor)?),
            feature::ARCH => self.origin.machine = string(&mut cursor)?,
            feature::NRCPUS => self.origin.cpus = (0..cursor.u32()?.min(1 << 14)).collect(),
            feature::EVENT_DESC => {
                let (count, attr_size) = (cursor.u32()?, cursor.u32()?);
                for event in self.events.list.iter_mut().take(count as usize) {
                    let ids = cursor.take(attr_size.into()).and(cursor.u32())?;
                    event.info.name = string(&mut cursor)?;
                    cursor.take_words(ids.into())?;
                }
            }
            feature::CLOCK_DATA => {
                let (_version_and_clock, wall, own) = (cursor.u64()?, cursor.u64()?, cursor.u64()?);
                (self.wall_offset, self.origin.has_wall_clock) =
                    (wall.wrapping_sub(own) as i64, true);
            }
            _ => {}
        }
        Some(())
    }

    fn build_id(&mut self, header: Header, mut cursor: Cursor<'_>) -> Option<()> {
        let field: [u8; 24] = cursor.u32().and(cursor.array())?;
        // Before it stored the size, perf padded shorter ids with zeros.
        let unpadded =
            field[..20].chunks(4).rposition(|part| part != [0; 4]).map_or(0, |last| 4 * last + 4);
        let size =
            if header.misc & MISC_BUILD_ID_SIZE == 0 { unpadded } else { field[20].min(20).into() };
        if self.build_ids.len() < MOST_BUILD_IDS {
            let ids = self.build_ids.entry(cursor.text().into()).or_default();
            if size > 0 && ids.len() < 64 && ids.iter().all(|id| *id != field[..size]) {
                ids.push(field[..size].into());
            }
        }
        Some(())
    }

    fn tracepoints(&mut self, mut cursor: Cursor<'_>) -> Option<()> {
        fn word<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
            cursor.take(cursor.text().len() as u64 + 1)
        }
        fn file<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
            let size = cursor.u64()?;
            cursor.take(size)
        }
        cursor.take(TRACING_MAGIC.len() as u64).filter(|&magic| magic == TRACING_MAGIC)?;
        // The version, the sizes of things, and two files about ftrace's own buffer.
        word(&mut cursor).and(cursor.take(6))?;
        (0..2).try_for_each(|_| word(&mut cursor).and(file(&mut cursor)).map(drop))?;
        let mut group = |cursor: &mut Cursor<'_>, group: &str| {
            (0..cursor.u32()?).try_for_each(|_| {
                let format = String::from_utf8_lossy(file(cursor)?);
                let value =
                    |key: &str| format.lines().take(2).find_map(|line| line.strip_prefix(key));
                let (name, id) = (value("name: ")?, value("ID: ")?.parse::<u64>().ok()?);
                for event in self.events.list.iter_mut().map(|event| &mut event.info) {
                    if (event.perf_type, event.perf_config) == (EventInfo::TRACEPOINT, id)
                        && format.len() <= LONGEST_FORMAT
                    {
                        (event.name, event.format) =
                            (format!("{group}:{name}"), format.to_string());
                    }
                }
                Some(())
            })
        };
        group(&mut cursor, "ftrace")?;
        (0..cursor.u32()?).try_for_each(|_| {
            let name = bounded_text(word(&mut cursor)?);
            group(&mut cursor, &name)
        })
    }
}
