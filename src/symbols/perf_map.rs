//! JIT code's names, from the `/tmp/perf-PID.map` that Node, the JVM, Python and others write.
//!
//! A map has no times, and a runtime reuses addresses. So the file is followed as it grows, and where an entry
//! replaces another between two readings, samples of that time stay unknown.

use super::capture::JitHome;
use super::elf::{self, OpenFile};
use super::table::LONGEST_NAME;
use super::{Answer, Holdings, Named};
use crate::format::ReadAt;
use crate::format::entries::{Function, Unnamed};
use crate::sys::{Status, lock};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

const MOST_ENTRIES: usize = 500_000;
/// Of all processes together. An entry takes about 50 bytes.
const MOST_ENTRIES_IN_ALL: usize = 1_500_000;
const LARGEST_READING: u64 = 256 << 20;
const CHUNK: u64 = 64 << 10;
const MOST_WAITING: usize = 1 << 16;

static ENTRIES_IN_ALL: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, Debug)]
struct Entry {
    end: u64,
    /// The name stays in the file, which may be rewritten, so its checksum is kept.
    name_at: u64,
    name_length: u16,
    checksum: u32,
    /// Whether a recording has been given its name.
    is_stored: bool,
}

#[derive(Debug, Default)]
pub struct PerfMap {
    /// By start, without overlaps.
    entries: BTreeMap<u64, Entry>,
    /// How many of them [`ENTRIES_IN_ALL`] counts.
    counted: usize,
    /// How far the file has been read, and the bytes just before that.
    position: u64,
    last_bytes: Vec<u8>,
    was_rewritten: bool,
    /// What changed hands in this reading and in the one before, since samples are asked about with a delay.
    doubtful: [BTreeMap<u64, u64>; 2],
    /// What changed hands after its name had been given out.
    withdrawn: Vec<Range<u64>>,
}

/// `START SIZE name`, with the name's place in the line.
fn parse_line(line: &[u8]) -> Option<(Range<u64>, Range<usize>)> {
    let mut rest = line;
    let mut number = || {
        let (digits, tail) = rest.split_at(rest.iter().position(|&byte| byte == b' ')?);
        rest = tail.trim_ascii_start();
        let digits = str::from_utf8(digits).ok()?;
        u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
    };
    let (start, size) = (number()?, number()?);
    let (at, length) = (line.len() - rest.len(), rest.trim_ascii_end().len().min(LONGEST_NAME));
    (size > 0 && length > 0).then_some((start..start.checked_add(size)?, at..at + length))
}

impl PerfMap {
    fn insert(&mut self, start: u64, mut entry: Entry) {
        while let Some((&old_start, &old)) =
            self.entries.range(..entry.end).next_back().filter(|(_, old)| old.end > start)
        {
            self.entries.remove(&old_start);
            let is_same = old.checksum == entry.checksum;
            entry.is_stored |= is_same && old.is_stored;
            if !is_same {
                self.doubtful[0]
                    .entry(old_start)
                    .and_modify(|end| *end = old.end.max(*end))
                    .or_insert(old.end);
            }
            if old.is_stored && (!is_same || old_start < start || old.end > entry.end) {
                self.withdrawn.push(old_start..old.end);
            }
        }
        self.entries.insert(start, entry);
    }

    /// Reads what the file has gained, or all of it if it was written anew, as the JVM does.
    pub fn follow(&mut self, file: &dyn ReadAt) -> Named<()> {
        self.doubtful = [BTreeMap::new(), std::mem::take(&mut self.doubtful[0])];
        let known = self.last_bytes.len() as u64;
        if elf::read(file, self.position - known, known, CHUNK).ok().as_ref()
            != Some(&self.last_bytes)
        {
            (self.position, self.last_bytes, self.was_rewritten) = (0, Vec::new(), true);
        }
        if file.size().saturating_sub(self.position) > LARGEST_READING {
            return Err(Unnamed::TOO_LARGE);
        }
        while self.position < file.size() {
            let chunk =
                elf::read(file, self.position, CHUNK.min(file.size() - self.position), CHUNK)?;
            // An unfinished line waits for the next reading.
            let Some(last) = chunk.iter().rposition(|&byte| byte == b'\n') else {
                return if chunk.len() as u64 == CHUNK { Err(Unnamed::MALFORMED) } else { Ok(()) };
            };
            for line in chunk[..=last].split_inclusive(|&byte| byte == b'\n') {
                if let Some((Range { start, end }, name)) = parse_line(line) {
                    let (name_at, name_length) =
                        (self.position + name.start as u64, name.len() as u16);
                    let checksum = crc32fast::hash(&line[name]);
                    self.insert(
                        start,
                        Entry { end, name_at, name_length, checksum, is_stored: false },
                    );
                }
                self.position += line.len() as u64;
            }
            self.last_bytes = chunk[last.saturating_sub(255)..=last].into();
            let count = self.entries.len() + self.doubtful[0].len();
            let change = count.wrapping_sub(std::mem::replace(&mut self.counted, count));
            let in_all = ENTRIES_IN_ALL.fetch_add(change, Relaxed).wrapping_add(change);
            // A few large maps must leave room for small ones.
            let room = if count > MOST_ENTRIES / 10 {
                MOST_ENTRIES_IN_ALL
            } else {
                2 * MOST_ENTRIES_IN_ALL
            };
            if in_all > room || count > MOST_ENTRIES {
                return Err(Unnamed::TOO_LARGE);
            }
        }
        Ok(())
    }

    /// A function without a name says that the code there changed.
    pub fn function_at(&mut self, address: u64, file: &dyn ReadAt) -> Option<Function> {
        let is_in = |ranges: &BTreeMap<u64, u64>| {
            ranges.range(..=address).rev().take(16).any(|(_, &end)| address < end)
        };
        if self.doubtful.iter().any(is_in) {
            return Some(Function { start: address, size: 1, name: Box::default() });
        }
        let (&start, entry) = self
            .entries
            .range_mut(..=address)
            .next_back()
            .filter(|(_, entry)| address < entry.end)?;
        let name = elf::read(file, entry.name_at, entry.name_length.into(), CHUNK).ok()?;
        entry.is_stored = true;
        (crc32fast::hash(&name) == entry.checksum).then(|| Function {
            start,
            size: entry.end - start,
            name: name.into(),
        })
    }
}

impl Drop for PerfMap {
    fn drop(&mut self) {
        ENTRIES_IN_ALL.fetch_sub(self.counted, Relaxed);
    }
}

#[derive(Debug, Default)]
struct Following {
    map: PerfMap,
    /// The file at the last reading.
    status: Option<Status>,
    failure: Option<Unnamed>,
    /// Addresses that had no entry yet, and the binary that they were asked for. The JVM writes its map at the end.
    waiting: ((u64, u32), Vec<u64>),
}

/// One process's JIT code.
#[derive(Debug)]
pub struct JitCode {
    pid: u32,
    home: OnceLock<Arc<JitHome>>,
    state: Mutex<Following>,
}

impl JitCode {
    pub fn new(pid: u32, home: Option<Arc<JitHome>>) -> Arc<Self> {
        Arc::new(Self {
            pid,
            home: home.map_or_else(OnceLock::new, OnceLock::from),
            state: Mutex::default(),
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    fn open(&self, holdings: &Holdings) -> Named<OpenFile> {
        if self.home.get().is_none() {
            holdings.home_of(self.pid).into_iter().for_each(|home| _ = self.home.set(home));
        }
        OpenFile::new(self.home.get().and_then(|home| home.map()).ok_or(Unnamed::NO_PERF_MAP)?)
    }

    /// `asker` is the segment and the binary that the answer is for.
    pub(super) fn answer(
        &self,
        holdings: &Holdings,
        asker: (u64, u32),
        addresses: &[u64],
    ) -> Answer {
        let mut state = lock(&self.state);
        let Following { map, status, failure, waiting } = &mut *state;
        if waiting.0 != asker {
            *waiting = (asker, Vec::new());
        }
        let known = waiting.1.len();
        waiting.1.extend(addresses.iter().take(MOST_WAITING - known));
        let file = match failure.map_or_else(|| self.open(holdings), Err) {
            Ok(file) => file,
            Err(failure) => return Answer::failed(failure),
        };
        let before = map.position;
        let has_grown = status.replace(file.status) != Some(file.status);
        if let Err(fault) = map.follow(&file) {
            // A file that is cut while it is read is being written anew.
            if fault == Unnamed::TOO_LARGE || file.is_still(&file.status) {
                (*failure, *map) = (Some(fault), PerfMap::default());
            }
            return Answer { has_changed: true, ..Answer::failed(fault) };
        }
        let is_whole_map = before == 0 || std::mem::take(&mut map.was_rewritten);
        let mut answer = Answer::failed(Unnamed::NO_FUNCTION);
        let first = if has_grown { 0 } else { known };
        for (place, address) in (first..).zip(waiting.1.split_off(first)) {
            match map.function_at(address, &file) {
                Some(function) => {
                    // A runtime that appends can be a moment behind. One that writes a whole map can be minutes.
                    answer.details.has_late_names |= place < known && is_whole_map;
                    answer.add(function);
                }
                None => waiting.1.push(address),
            }
        }
        for Range { start, end } in map.withdrawn.drain(..) {
            answer.functions.push(Function { start, size: end - start, name: Box::default() });
        }
        answer.has_changed = answer.functions.iter().any(|function| function.name.is_empty());
        answer
    }
}
