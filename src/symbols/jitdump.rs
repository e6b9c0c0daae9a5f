//! The `jit-PID.dump` in which a runtime logs its JIT code, with the time at which each piece came.
//!
//! The format is that of perf's `jitdump-specification.txt`: a header, and then records that start
//! with their kind, their size and their time. The code that they carry is skipped.

use super::table::MAX_NAME_BYTES;
use crate::binaries::{SymbolResult, Tail, read_exact};
use crate::format::records::SymbolError;
use crate::model::{MonotonicNs, TimeSpan};
use crate::records::Cursor;
use crate::util::{ReadAt, text};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MAGIC: u32 = 0x4a69_5444;
const HEADER_BYTES: u64 = 40;
/// `JITDUMP_FLAGS_ARCH_TIMESTAMP`: the times count cycles.
const FLAG_ARCH_TIMESTAMP: u64 = 1;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
const PREFIX_BYTES: u64 = 16;
/// The size of a load up to its name.
const LOAD_BYTES: u64 = 56;
/// The most that is needed of any record.
const RECORD_HEAD_BYTES: u64 = LOAD_BYTES + MAX_NAME_BYTES as u64;
const READ_BYTES: u64 = 64 << 10;
const MAX_BYTES_PER_REFRESH: u64 = 256 << 20;
/// How many ranges one refresh may update. Only a forged file comes near it.
const MAX_UPDATES_PER_REFRESH: usize = 4 << 20;
const MAX_VERSIONS_PER_RANGE: usize = 64;
const MAX_VERSIONS: usize = 400_000;
/// The limit for all processes together. A version takes about 130 bytes.
const MAX_VERSIONS_IN_ALL: usize = 800_000;
const MAX_CHANGES: usize = 1 << 16;
/// A buffered stream is written in multiples of this.
const STREAM_BLOCK_BYTES: u64 = 4096;

static VERSIONS_IN_ALL: AtomicUsize = AtomicUsize::new(0);

/// How the times of a file's records relate to the host's clock.
#[derive(Clone, Copy, Debug)]
pub struct DumpClock {
    /// The nanoseconds that the writer's time namespace adds.
    pub offset: i64,
    /// When the file can have been written. A time outside this is from another clock.
    pub written: TimeSpan<MonotonicNs>,
}

/// A name that stays in the file. That may be rewritten, so the name's checksum is kept.
#[derive(Clone, Copy, Debug)]
pub struct DumpName {
    offset: u64,
    length: u16,
    pub checksum: u32,
}

impl DumpName {
    /// Reads it, unless the file no longer has it.
    pub fn read(self, file: &dyn ReadAt) -> Option<Box<[u8]>> {
        let name = read_exact(file, self.offset, self.length.into(), READ_BYTES).ok()?;
        (crc32fast::hash(&name) == self.checksum).then(|| name.into())
    }
}

/// What was at an address during some time.
#[derive(Clone, Copy, Debug)]
pub enum DumpedCode {
    Named(DumpName),
    Unknown,
    /// The code came, went or was replaced meanwhile.
    Changed,
}

/// Code that came or went at `time`.
#[derive(Clone, Debug)]
pub struct CodeChange {
    pub time: MonotonicNs,
    pub addresses: Range<u64>,
}

/// One function from the time `from` on, or without a name, the lack of one.
#[derive(Clone, Debug)]
struct Version {
    from: MonotonicNs,
    addresses: Range<u64>,
    name: Option<DumpName>,
}

/// Addresses that have always held the same functions. Its start is its key.
#[derive(Clone, Debug)]
struct History {
    end: u64,
    /// Oldest first.
    versions: Vec<Version>,
}

#[derive(Clone, Copy, Debug)]
struct Header {
    pid: u32,
    has_times: bool,
}

/// The code that one jitdump describes, as far as it has been read.
#[derive(Debug, Default)]
pub struct Jitdump {
    header: Option<Header>,
    /// By start. They do not overlap.
    histories: BTreeMap<u64, History>,
    version_count: usize,
    /// What this has added to [`VERSIONS_IN_ALL`].
    counted_versions: usize,
    updates: usize,
    /// The offset of the next record.
    position: u64,
    /// The header and the start of the first record, which show whether the file was rewritten.
    head: Tail,
    latest_record: MonotonicNs,
    is_flushed: bool,
    changes: Vec<CodeChange>,
}

impl Jitdump {
    /// Returns the pid that the writer has in its own namespace, once `file` has a header.
    pub fn writer_pid(&mut self, file: &dyn ReadAt) -> SymbolResult<Option<u32>> {
        if self.header.is_none() && file.size() >= HEADER_BYTES {
            let bytes = read_exact(file, 0, HEADER_BYTES, HEADER_BYTES)?;
            self.read_header(Cursor::new(&bytes)).ok_or(SymbolError::MALFORMED)?;
            self.head = Tail::of(&bytes, HEADER_BYTES);
        }
        Ok(self.header.map(|header| header.pid))
    }

    fn read_header(&mut self, mut fields: Cursor<'_>) -> Option<()> {
        fields.u32().filter(|&magic| magic == MAGIC)?;
        let _version = fields.u32()?;
        self.position = fields.u32().map(u64::from).filter(|&size| size >= HEADER_BYTES)?;
        let _machine_and_padding = fields.u64()?;
        let pid = fields.u32()?;
        let _time = fields.u64()?;
        self.header = Some(Header { pid, has_times: fields.u64()? & FLAG_ARCH_TIMESTAMP == 0 });
        Some(())
    }

    /// Reads the records that are new in `file`.
    pub fn refresh(&mut self, file: &dyn ReadAt, clock: DumpClock) -> SymbolResult<()> {
        self.is_flushed = false;
        if self.writer_pid(file)?.is_none() {
            return Ok(());
        }
        // A file that was written anew is another program's.
        if !self.head.is_intact_in(file) || file.size() < self.position {
            return Ok(());
        }
        self.updates = 0;
        for _ in 0..MAX_BYTES_PER_REFRESH / READ_BYTES {
            let size = READ_BYTES.min(file.size() - self.position);
            let start = self.position;
            self.read_records(&read_exact(file, start, size, READ_BYTES)?, file.size(), clock)?;
            if self.position == start {
                break;
            }
        }
        self.is_flushed =
            self.position == file.size() && !file.size().is_multiple_of(STREAM_BLOCK_BYTES);
        Ok(())
    }

    /// Reads the records whose heads are in `bytes`, which start at `self.position`.
    fn read_records(&mut self, bytes: &[u8], file_size: u64, clock: DumpClock) -> SymbolResult<()> {
        let base = self.position;
        while let Some(rest) = bytes.get((self.position - base) as usize..) {
            let mut prefix = Cursor::new(rest);
            let (Some(kind), Some(size)) = (prefix.u32(), prefix.u32().map(u64::from)) else {
                break;
            };
            if size < PREFIX_BYTES {
                return Err(SymbolError::MALFORMED);
            }
            // An unfinished record waits for the next refresh.
            let head = rest.get(..size.min(RECORD_HEAD_BYTES) as usize);
            let Some(head) = head.filter(|_| self.position + size <= file_size) else { break };
            self.read_record(kind, head, clock);
            self.check_limits()?;
            self.position += size;
        }
        Ok(())
    }

    fn read_record(&mut self, kind: u32, record: &[u8], clock: DumpClock) -> Option<()> {
        let header = self.header?;
        let mut fields = Cursor::new(record);
        let _kind_and_size = fields.u64()?;
        let time = MonotonicNs(fields.u64()?.wrapping_add_signed(clock.offset.wrapping_neg()));
        let time = (header.has_times && clock.written.overlaps(TimeSpan::at(time))).then_some(time);
        if ![CODE_LOAD, CODE_MOVE].contains(&kind) {
            return None;
        }
        // A forked child can write to its parent's file.
        fields.u32().filter(|&pid| pid == header.pid || pid == 0)?;
        let _tid_and_vma = fields.take(12)?;
        let old_start = if kind == CODE_MOVE { fields.u64() } else { None };
        let start = fields.u64()?;
        let addresses = start..start.checked_add(fields.u64()?)?;
        let _index = fields.u64()?;
        self.latest_record = self.latest_record.max(time.unwrap_or_default());
        let name = match old_start {
            Some(old_start) => {
                let moved = self.history_at(old_start)?.versions.last()?.clone();
                self.replace(moved.addresses, None, time, clock);
                moved.name
            }
            None => {
                let name = text::until_nul(fields.rest());
                (!name.is_empty()).then(|| DumpName {
                    offset: self.position + LOAD_BYTES,
                    length: name.len() as u16,
                    checksum: crc32fast::hash(name),
                })
            }
        };
        self.replace(addresses, name, time, clock);
        Some(())
    }

    /// Puts a function at `addresses`, and ends all that it overlaps.
    fn replace(
        &mut self,
        addresses: Range<u64>,
        name: Option<DumpName>,
        time: Option<MonotonicNs>,
        clock: DumpClock,
    ) {
        if addresses.is_empty() {
            return;
        }
        let mut affected = addresses.clone();
        for edge in [addresses.start, addresses.end - 1] {
            let current = self.history_at(edge).and_then(|history| history.versions.last());
            if let Some(old) = current.filter(|version| version.name.is_some()) {
                affected =
                    affected.start.min(old.addresses.start)..affected.end.max(old.addresses.end);
            }
        }
        // Without a time, all that is known is that the change is older than the file's last write.
        let from = time.unwrap_or(clock.written.to);
        for rest in [affected.start..addresses.start, addresses.end..affected.end] {
            self.append(Version { from, addresses: rest, name: None }, time.is_some());
        }
        self.append(Version { from, addresses, name }, time.is_some());
        if self.changes.len() < MAX_CHANGES {
            self.changes.push(CodeChange { time: from, addresses: affected });
        }
    }

    /// Appends a version to the history of all its addresses.
    fn append(&mut self, version: Version, has_time: bool) {
        let Range { start: mut position, end } = version.addresses;
        if position == end {
            return;
        }
        self.split_at(position);
        self.split_at(end);
        while position < end {
            let next_start = self.histories.range(position..end).next().map(|(&start, _)| start);
            let new = History { end: next_start.unwrap_or(end), versions: Vec::with_capacity(1) };
            let history = self.histories.entry(position).or_insert(new);
            let versions = &mut history.versions;
            self.version_count -= versions.len();
            let mut version = version.clone();
            if !has_time && versions.is_empty() {
                version.from = MonotonicNs::ZERO;
            } else if !has_time {
                versions.clear();
            } else if versions.len() == MAX_VERSIONS_PER_RANGE {
                versions.remove(0);
            }
            versions.push(version);
            self.version_count += versions.len();
            self.updates += 1;
            position = history.end;
        }
    }

    /// Makes a history start at `address`, if one covers it.
    fn split_at(&mut self, address: u64) {
        if let Some((_, lower)) = self.histories.range_mut(..address).next_back()
            && lower.end > address
        {
            let upper = lower.clone();
            lower.end = address;
            self.version_count += upper.versions.len();
            self.histories.insert(address, upper);
        }
    }

    fn check_limits(&mut self) -> SymbolResult<()> {
        let change = self.version_count.wrapping_sub(self.counted_versions);
        self.counted_versions = self.version_count;
        let in_all = VERSIONS_IN_ALL.fetch_add(change, Relaxed).wrapping_add(change);
        // A few large files must leave space for small ones.
        let is_large = self.version_count > MAX_VERSIONS / 10;
        let max_in_all = if is_large { MAX_VERSIONS_IN_ALL / 2 } else { MAX_VERSIONS_IN_ALL };
        if in_all > max_in_all || self.updates > MAX_UPDATES_PER_REFRESH {
            return Err(SymbolError::TOO_LARGE);
        }
        Ok(())
    }

    fn history_at(&self, address: u64) -> Option<&History> {
        let (_, history) = self.histories.range(..=address).next_back()?;
        (address < history.end).then_some(history)
    }

    /// Returns whether it has no code.
    pub fn is_empty(&self) -> bool {
        self.histories.is_empty()
    }

    /// Returns whether no record from before `time` can still be in the runtime's buffer. That time
    /// must be before the last refresh.
    pub fn is_complete_until(&self, time: MonotonicNs) -> bool {
        self.is_flushed || time <= self.latest_record
    }

    /// Returns what was at `address` during all of `span`.
    pub fn code_at(&self, address: u64, span: TimeSpan<MonotonicNs>) -> DumpedCode {
        let versions = self.history_at(address).map_or(&[][..], |history| &history.versions);
        let later = versions.partition_point(|version| version.from <= span.from);
        let name = versions[..later].last().and_then(|version| version.name);
        let checksum = |name: Option<DumpName>| name.map(|name| name.checksum);
        let mut successors = versions[later..].iter().take_while(|next| next.from <= span.to);
        if successors.any(|next| checksum(next.name) != checksum(name)) {
            return DumpedCode::Changed;
        }
        name.map_or(DumpedCode::Unknown, DumpedCode::Named)
    }

    /// Returns the changes that have been read since the last call, in the order of the file.
    pub fn take_changes(&mut self) -> Vec<CodeChange> {
        std::mem::take(&mut self.changes)
    }
}

impl Drop for Jitdump {
    fn drop(&mut self) {
        VERSIONS_IN_ALL.fetch_sub(self.counted_versions, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::{bytes_of, pack_u32s};

    const PID: u32 = 7;
    const CLOCK: DumpClock =
        DumpClock { offset: 0, written: TimeSpan { from: MonotonicNs(1), to: MonotonicNs(1000) } };

    fn header(flags: u64) -> Vec<u8> {
        bytes_of([pack_u32s(MAGIC, 1), pack_u32s(40, 62), pack_u32s(0, PID), 0, flags])
    }

    fn load(time: u64, start: u64, size: u64, name: &str) -> Vec<u8> {
        let prefix = pack_u32s(CODE_LOAD, 57 + name.len() as u32);
        let fields = bytes_of([prefix, time, pack_u32s(PID, PID), start, start, size, 0]);
        [&fields, name.as_bytes(), b"\0"].concat()
    }

    /// Returns the name at `address` from one time to another. "-" is none, "" a change.
    fn name(file: &Vec<u8>, address: u64, from: u64, to: u64) -> String {
        let mut dump = Jitdump::default();
        dump.refresh(file, CLOCK).unwrap();
        match dump.code_at(address, TimeSpan::new(MonotonicNs(from), MonotonicNs(to))) {
            DumpedCode::Named(name) => String::from_utf8(name.read(file).unwrap().into()).unwrap(),
            DumpedCode::Unknown => "-".into(),
            DumpedCode::Changed => String::new(),
        }
    }

    #[test]
    fn a_function_has_its_addresses_from_its_load_until_it_is_overlapped_or_moved() {
        let moved = [pack_u32s(CODE_MOVE, 64), 30, pack_u32s(PID, PID), 0, 0x110, 0x500, 0x10, 0];
        let file = [
            header(0),
            load(10, 0x100, 0x40, "old"),
            load(20, 0x110, 0x10, "new"),
            bytes_of(moved),
        ]
        .concat();
        let at = |address| {
            [(5, 9), (10, 19), (19, 20), (20, 29), (30, 40)]
                .map(|(from, to)| name(&file, address, from, to))
        };
        assert_eq!(at(0x110), ["-", "old", "", "new", "-"]);
        assert_eq!(at(0x130), ["-", "old", "", "-", "-"]);
        assert_eq!(at(0x500), ["-", "-", "-", "-", "new"]);
    }

    #[test]
    fn times_of_another_clock_prove_nothing_about_replaced_code() {
        for (flags, time) in [(FLAG_ARCH_TIMESTAMP, 20), (0, 5000)] {
            let loads = [(0x100, "old"), (0x100, "new"), (0x200, "only")]
                .map(|(start, name)| load(time, start, 0x10, name));
            let file = [header(flags), loads.concat()].concat();
            assert_eq!([name(&file, 0x100, 30, 40), name(&file, 0x200, 5, 40)], ["-", "only"]);
        }
    }

    #[test]
    fn a_file_that_ends_inside_a_record_is_complete_only_until_the_one_before() {
        let mut file = [header(0), load(10, 0x100, 1, "a"), load(20, 0x100, 1, "b")].concat();
        let last_byte = file.pop().unwrap();
        let mut dump = Jitdump::default();
        dump.refresh(&file, CLOCK).unwrap();
        assert!(
            dump.is_complete_until(MonotonicNs(10)) && !dump.is_complete_until(MonotonicNs(11))
        );
        file.push(last_byte);
        dump.refresh(&file, CLOCK).unwrap();
        assert!(dump.is_complete_until(MonotonicNs(900)));
    }
}
