//! What a folder already holds. Each file's name says so, and there is no other state to get out of step.

use crate::error::{Context, Error, Result};
use crate::format::FrameHeader;
use crate::query::{Filter, Window};
use foldhash::HashMap;
use std::fs::{self, File};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

const DAY: i64 = 86_400_000_000_000;
/// Engines pass over names that start with an underscore.
const FILTER_FILE: &str = "_nsrecord_filter";

/// Days since 1970, in UTC.
pub fn day_of(wall: i64) -> i64 {
    wall.div_euclid(DAY)
}

fn date_folder(day: i64) -> String {
    jiff::Timestamp::from_second(day * 86_400).unwrap_or_default().strftime("date=%F").to_string()
}

/// Escaped as Hive does, so that no host's name can leave its folder.
pub fn partition(day: i64, host: &str) -> PathBuf {
    let escaped = |byte: u8| {
        if byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
            char::from(byte).into()
        } else {
            format!("%{byte:02X}")
        }
    };
    let host: String =
        if host.is_empty() { "unknown" } else { host }.bytes().map(escaped).collect();
    Path::new(&date_folder(day)).join(format!("host={host:.250}"))
}

/// With a part, the folder has every sample of these frames of a segment that lies in the window and on the day.
pub struct Part {
    pub day: i64,
    pub frames: RangeInclusive<u32>,
    pub window: Window,
}

impl Part {
    pub fn file_name(&self, segment: u64) -> String {
        let Window { since, until } = self.window;
        let window = if self.window == Window::default() {
            String::new()
        } else {
            format!("-{since:x}-{until:x}")
        };
        format!("{segment:016x}-{}-{}{window}.parquet", self.frames.start(), self.frames.end())
    }

    fn parse(day: i64, name: &str) -> Option<(u64, Self)> {
        let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
        let fields: Vec<&str> = name.strip_suffix(".parquet")?.split('-').collect();
        let window = match fields.get(3..)? {
            [] => Window::default(),
            [since, until] => Window { since: hex(since)? as i64, until: hex(until)? as i64 },
            _ => return None,
        };
        Some((
            hex(fields[0])?,
            Self { day, frames: fields[1].parse().ok()?..=fields[2].parse().ok()?, window },
        ))
    }
}

pub struct Ledger {
    /// By segment.
    parts: HashMap<u64, Vec<Part>>,
    /// Exports into one folder take turns.
    _lock: File,
}

fn entries(folder: &Path) -> std::io::Result<Vec<(String, PathBuf)>> {
    fs::read_dir(folder)?
        .map(|entry| entry.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())))
        .collect()
}

/// A part says nothing of the filter that it was made with, so a folder keeps to one.
fn check_filter(folder: &Path, filter: &Filter, has_parts: bool) -> Result<()> {
    let (path, wanted) = (folder.join(FILTER_FILE), filter.spelled());
    let earlier = fs::read_to_string(&path).unwrap_or_default();
    if has_parts && earlier != wanted {
        let earlier = if earlier.is_empty() { "no filter" } else { &earlier };
        return Err(Error::usage(format!(
            "{} was exported with other filters ({earlier})",
            folder.display()
        ))
        .remedy("Give the same ones, or another folder. Only --since and --until may differ."));
    }
    let outcome = if earlier == wanted {
        Ok(())
    } else if wanted.is_empty() {
        fs::remove_file(&path)
    } else {
        fs::write(&path, wanted)
    };
    outcome.context(format_args!("cannot write {}", path.display()))
}

impl Ledger {
    /// Looks only at the days of `span`.
    pub fn open(folder: &Path, filter: &Filter, span: (i64, i64)) -> Result<Self> {
        let read = || -> std::io::Result<(Self, bool)> {
            fs::create_dir_all(folder)?;
            let lock = File::open(folder)?;
            lock.lock()?;
            let (mut parts, mut has_parts) = (HashMap::<u64, Vec<Part>>::default(), false);
            for (name, path) in entries(folder)? {
                let Some(midnight) = name
                    .strip_prefix("date=")
                    .and_then(|date| format!("{date}T00:00Z").parse::<jiff::Timestamp>().ok())
                else {
                    continue;
                };
                let day = midnight.as_second() / 86_400;
                has_parts = true;
                if (day_of(span.0)..=day_of(span.1)).contains(&day) {
                    for (_, host) in
                        entries(&path)?.into_iter().filter(|(name, _)| name.starts_with("host="))
                    {
                        for (segment, part) in
                            entries(&host)?.iter().filter_map(|(name, _)| Part::parse(day, name))
                        {
                            parts.entry(segment).or_default().push(part);
                        }
                    }
                }
            }
            Ok((Self { parts, _lock: lock }, has_parts))
        };
        let (ledger, has_parts) = read()
            .context(format_args!("cannot use {} for Parquet files", folder.display()))
            .map_err(|error| error.remedy("Give -o a folder that can be made and written."))?;
        check_filter(folder, filter, has_parts).map(|()| ledger)
    }

    pub fn add(&mut self, segment: u64, part: Part) {
        self.parts.entry(segment).or_default().push(part);
    }

    /// The parts that include a frame.
    pub fn parts_with(&self, frame: &FrameHeader) -> impl Iterator<Item = &Part> {
        self.parts
            .get(&frame.segment)
            .into_iter()
            .flatten()
            .filter(|part| part.frames.contains(&frame.sequence))
    }

    /// Whether all of a frame's samples are there. It may err towards no.
    pub fn has_whole(&self, frame: &FrameHeader) -> bool {
        let ends = [frame.wall(frame.start), frame.wall(frame.end)];
        self.parts_with(frame).any(|part| {
            ends.iter().all(|&time| day_of(time) == part.day && part.window.contains(time))
        })
    }
}
