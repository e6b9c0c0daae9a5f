//! Finding the perf map of a process that has JIT code, and who else may have written to it.
//!
//! The file is named after the pid inside the process's own namespace. So containers that share
//! `/tmp`, as those of a pod can, may all use `perf-1.map`. Such processes are *rivals*. The file
//! does not say who wrote a line, so a line for an address at which a rival has code names nothing.

use super::budget::PinPermit;
use super::mounts::{Mounts, PinnedDir};
use super::{OpenFile, read_exact};
use crate::host::PidDir;
use crate::model::{MonotonicNs, UnixNs};
use crate::sys::{self, FileStat, clock};
use crate::util::{ReadAt, lock};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A process's start and a file's times both come from coarse clocks.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(50);
/// Beyond this many ranges of one process's code, one range stands for all.
const MAX_CODE_RANGES: usize = 1024;
/// With more rivals than this, every line counts as ambiguous.
const MAX_RIVALS: usize = 64;
/// How many forks in a row JIT code keeps its names through.
const MAX_FORK_DEPTH: usize = 8;
const MAX_PEEKS: usize = 16;
const TAIL_BYTES: u64 = 256;

/// The last bytes of a file that only grows, by which a later reader can tell that it was
/// rewritten.
#[derive(Clone, Debug, Default)]
pub struct Tail {
    /// The offset just after them.
    pub end: u64,
    bytes: Vec<u8>,
}

impl Tail {
    /// Returns the tail of `bytes`, which end at the offset `end` of their file.
    pub fn of(bytes: &[u8], end: u64) -> Self {
        Self { end, bytes: bytes[bytes.len().saturating_sub(TAIL_BYTES as usize)..].into() }
    }

    /// Returns whether `file` still has these bytes at their place.
    pub fn is_intact_in(&self, file: &dyn ReadAt) -> bool {
        let size = self.bytes.len() as u64;
        read_exact(file, self.end - size, size, TAIL_BYTES).is_ok_and(|bytes| bytes == self.bytes)
    }
}

/// What a perf map looked like when its process mapped code, long before anyone read all of it.
#[derive(Clone, Debug)]
pub struct Peek {
    /// When it was first seen so.
    pub time: MonotonicNs,
    /// When it was last seen so.
    pub confirmed: MonotonicNs,
    pub mtime: UnixNs,
    pub tail: Tail,
}

/// What a parent's perf map was when it forked.
#[derive(Debug)]
pub enum MapAtFork {
    Absent,
    Present(Peek),
    /// It was written again before it could be looked at.
    Unknown,
}

/// The fork that made a process.
#[derive(Debug)]
pub struct Fork {
    pub parent: Arc<PerfMapLocation>,
    pub parents_map: MapAtFork,
    /// How many forks before this one are known.
    depth: usize,
}

/// The addresses at which one process has had JIT code. It outlives the process in its rivals.
#[derive(Debug)]
struct CodeRanges {
    /// A file that was last written before this has nothing from that process.
    earliest_mtime: UnixNs,
    ranges: Mutex<Vec<Range<u64>>>,
}

#[derive(Debug, Default)]
struct State {
    /// The map as it was last found. A runtime deletes a container's files as soon as it exits.
    pinned_map: Option<Arc<OwnedFd>>,
    /// Oldest first.
    peeks: Vec<Peek>,
    rivals: Vec<Arc<CodeRanges>>,
    /// The code that records have reported, which is therefore not inherited.
    mapped_anew: Vec<Range<u64>>,
}

/// The place where one process would write its perf map: `perf-PID.map` in its own `/tmp`.
#[derive(Debug)]
pub struct PerfMapLocation {
    /// `None` if it has no `/tmp`.
    tmp_dir: Option<Arc<PinnedDir>>,
    inner_pid: u32,
    started: MonotonicNs,
    monotonic_offset: i64,
    fork: Option<Fork>,
    /// The user that owns the files of the process.
    uid: u32,
    code: Arc<CodeRanges>,
    state: Mutex<State>,
    _permit: PinPermit,
}

impl PerfMapLocation {
    /// Pins the `/tmp` of a live process that started at `started`. `parent` is the location
    /// of the process whose code it has inherited.
    pub(super) fn new(
        process: &PidDir,
        started: MonotonicNs,
        parent: Option<Arc<Self>>,
        mounts: &Mounts,
        permit: PinPermit,
    ) -> Option<Self> {
        let ids = process.namespace_ids()?;
        let tmp = sys::pin_beneath(sys::pin_at(process, "root").ok()?, "tmp").ok();
        let pin_dir =
            |tmp| mounts.pin_dir(&sys::cached_stat(&tmp, "").ok()?, process, || Ok(tmp)).ok();
        let earliest_mtime = started.to_unix(clock::boot_wall_offset()) - CLOCK_TOLERANCE;
        Some(Self {
            tmp_dir: tmp.and_then(pin_dir),
            inner_pid: ids.inner_pid,
            started,
            monotonic_offset: process.monotonic_offset(),
            fork: parent.and_then(|parent| parent.fork_at(started)),
            uid: ids.fsuid,
            code: Arc::new(CodeRanges { earliest_mtime, ranges: Mutex::default() }),
            state: Mutex::default(),
            _permit: permit,
        })
    }

    /// Looks at the map, and returns the fork of a child that has `started`.
    fn fork_at(self: Arc<Self>, started: MonotonicNs) -> Option<Fork> {
        let depth = self.fork.as_ref().map_or(0, |fork| fork.depth + 1);
        let latest_mtime = started.to_unix(clock::boot_wall_offset()) + CLOCK_TOLERANCE;
        let parents_map = match self.look() {
            Some(peek) if peek.mtime > latest_mtime => MapAtFork::Unknown,
            Some(peek) if peek.mtime >= self.earliest_mtime() => MapAtFork::Present(peek),
            _ => MapAtFork::Absent,
        };
        (depth < MAX_FORK_DEPTH && self.started <= started).then_some(Fork {
            parent: self,
            parents_map,
            depth,
        })
    }

    /// Returns the fork that made the process, if it has inherited JIT code by it.
    pub fn fork(&self) -> Option<&Fork> {
        self.fork.as_ref()
    }

    /// Returns the pid that the process has in its own namespace.
    pub fn inner_pid(&self) -> u32 {
        self.inner_pid
    }

    /// Returns when the process started, as /proc gives it.
    pub fn started(&self) -> MonotonicNs {
        self.started
    }

    /// Returns the nanoseconds that the process's time namespace adds to `CLOCK_MONOTONIC`.
    pub fn monotonic_offset(&self) -> i64 {
        self.monotonic_offset
    }

    /// Returns whether the process is known to have mapped code at `address` itself.
    pub fn has_mapped_anew(&self, address: u64) -> bool {
        lock(&self.state).mapped_anew.iter().any(|range| range.contains(&address))
    }

    /// Returns the time before which a file cannot have been written by this process.
    pub fn earliest_mtime(&self) -> UnixNs {
        self.code.earliest_mtime
    }

    /// Returns the pin of the map that is there now, or else of the last one that was.
    ///
    /// A file of another user does not count.
    pub fn find_map(&self) -> Option<Arc<OwnedFd>> {
        let has_right_owner = |pinned: &OwnedFd| {
            sys::cached_stat(pinned, "")
                .is_ok_and(|stat| stat.is_regular && [0, self.uid].contains(&stat.uid))
        };
        let file_name = format!("perf-{}.map", self.inner_pid);
        let current =
            sys::pin_beneath(&**self.tmp_dir.as_ref()?, file_name).ok().filter(has_right_owner);
        let mut state = lock(&self.state);
        if let Some(current) = current {
            state.pinned_map = Some(Arc::new(current));
        }
        state.pinned_map.clone()
    }

    /// Returns the peeks at the map so far, oldest first.
    pub fn peeks(&self) -> Vec<Peek> {
        lock(&self.state).peeks.clone()
    }

    /// Returns whether a rival may have written the line for `address` in a file with this status.
    pub fn is_ambiguous(&self, address: u64, file: &FileStat) -> bool {
        let rivals = &lock(&self.state).rivals;
        let may_have_written = |rival: &Arc<CodeRanges>| {
            file.mtime >= rival.earliest_mtime
                && lock(&rival.ranges).iter().any(|range| range.contains(&address))
        };
        rivals.len() > MAX_RIVALS || rivals.iter().any(may_have_written)
    }

    /// Peeks at the map unless there is a peek at what was written from `since` on, so that the
    /// next program of the process learns that the map was in use.
    pub fn peek_once(&self, since: UnixNs) {
        if lock(&self.state).peeks.last().is_none_or(|last| last.mtime < since) {
            self.peek();
        }
    }

    /// Pins the map if it exists, and notes how it ends.
    pub(super) fn peek(&self) {
        if lock(&self.state).peeks.len() >= MAX_PEEKS {
            return;
        }
        let Some(peek) = self.look() else { return };
        let Peek { time, mtime, tail: Tail { end: size, .. }, .. } = peek;
        let peeks = &mut lock(&self.state).peeks;
        match peeks.last_mut() {
            Some(last) if last.mtime == mtime && last.tail.end == size => last.confirmed = time,
            _ if size == 0 => {}
            _ => peeks.push(peek),
        }
    }

    /// Returns how the map ends now, if there is one.
    fn look(&self) -> Option<Peek> {
        let time = clock::now();
        let file = OpenFile::new(self.find_map()?).ok()?;
        let size = file.size();
        let tail_size = size.min(TAIL_BYTES);
        let bytes = read_exact(&file, size - tail_size, tail_size, TAIL_BYTES).ok()?;
        Some(Peek { time, confirmed: time, mtime: file.stat().mtime, tail: Tail::of(&bytes, size) })
    }

    /// Notes that the process has JIT code at `new_ranges`.
    pub(super) fn add_code(&self, new_ranges: impl Iterator<Item = Range<u64>>) {
        add_ranges(&mut lock(&self.code.ranges), new_ranges);
    }

    /// Notes that the process has just mapped JIT code at `new_ranges`.
    pub(super) fn add_mapped_anew(&self, new_ranges: impl Iterator<Item = Range<u64>>) {
        if self.fork.is_some() {
            add_ranges(&mut lock(&self.state).mapped_anew, new_ranges);
        }
    }

    /// Returns whether `other`'s process would write to the same file.
    pub(super) fn is_same_file_as(&self, other: &Self) -> bool {
        let dirs = self.tmp_dir.as_ref().zip(other.tmp_dir.as_ref());
        self.inner_pid == other.inner_pid
            && dirs.is_some_and(|(a, b)| a.key().is_same_dir_as(b.key()))
    }

    /// Notes that `rival`'s process may write to the same file.
    pub(super) fn add_rival(&self, rival: &Self) {
        let rivals = &mut lock(&self.state).rivals;
        if rivals.len() <= MAX_RIVALS {
            rivals.push(rival.code.clone());
        }
    }
}

/// Adds `new_ranges` to `ranges`, and joins them where they touch or become too many.
fn add_ranges(ranges: &mut Vec<Range<u64>>, new_ranges: impl Iterator<Item = Range<u64>>) {
    for new in new_ranges {
        let has_room = ranges.len() < MAX_CODE_RANGES;
        match ranges.iter_mut().rfind(|range| range.start <= new.end && new.start <= range.end) {
            Some(range) => *range = range.start.min(new.start)..range.end.max(new.end),
            None if has_room => ranges.push(new),
            None => {
                let hull = ranges
                    .drain(..)
                    .fold(new, |hull, range| hull.start.min(range.start)..hull.end.max(range.end));
                ranges.push(hull);
            }
        }
    }
}
