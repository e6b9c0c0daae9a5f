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
}

/// The place where one process would write its perf map: `perf-PID.map` in its own `/tmp`.
#[derive(Debug)]
pub struct PerfMapLocation {
    tmp_dir: Arc<PinnedDir>,
    file_name: String,
    /// The user that owns the files of the process.
    uid: u32,
    code: Arc<CodeRanges>,
    state: Mutex<State>,
    _permit: PinPermit,
}

impl PerfMapLocation {
    /// Pins the `/tmp` of a live process that started at `started`.
    pub(super) fn new(
        process: &PidDir,
        started: MonotonicNs,
        mounts: &Mounts,
        permit: PinPermit,
    ) -> Option<Self> {
        let ids = process.namespace_ids()?;
        let tmp = sys::pin_beneath(sys::pin_at(process, "root").ok()?, "tmp").ok()?;
        let earliest_mtime = started.to_unix(clock::boot_wall_offset()) - CLOCK_TOLERANCE;
        Some(Self {
            tmp_dir: mounts.pin_dir(&sys::cached_stat(&tmp, "").ok()?, process, || Ok(tmp)).ok()?,
            file_name: format!("perf-{}.map", ids.inner_pid),
            uid: ids.fsuid,
            code: Arc::new(CodeRanges { earliest_mtime, ranges: Mutex::default() }),
            state: Mutex::default(),
            _permit: permit,
        })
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
        let current =
            sys::pin_beneath(&*self.tmp_dir, &self.file_name).ok().filter(has_right_owner);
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
        let time = clock::now();
        let Some(file) = self.find_map().and_then(|pinned| OpenFile::new(pinned).ok()) else {
            return;
        };
        let size = file.size();
        let tail_size = size.min(TAIL_BYTES);
        let Ok(bytes) = read_exact(&file, size - tail_size, tail_size, TAIL_BYTES) else { return };
        let mtime = file.stat().mtime;
        let peeks = &mut lock(&self.state).peeks;
        match peeks.last_mut() {
            Some(last) if last.mtime == mtime && last.tail.end == size => last.confirmed = time,
            _ if size == 0 => {}
            _ => peeks.push(Peek { time, confirmed: time, mtime, tail: Tail::of(&bytes, size) }),
        }
    }

    /// Notes that the process has mapped JIT code at `new_ranges`.
    pub(super) fn add_code(&self, new_ranges: impl Iterator<Item = Range<u64>>) {
        let mut ranges = lock(&self.code.ranges);
        for new in new_ranges {
            let has_room = ranges.len() < MAX_CODE_RANGES;
            match ranges.iter_mut().rfind(|range| range.start <= new.end && new.start <= range.end)
            {
                Some(range) => *range = range.start.min(new.start)..range.end.max(new.end),
                None if has_room => ranges.push(new),
                None => {
                    let hull = ranges.drain(..).fold(new, |hull, range| {
                        hull.start.min(range.start)..hull.end.max(range.end)
                    });
                    ranges.push(hull);
                }
            }
        }
    }

    /// Returns whether `other`'s process would write to the same file.
    pub(super) fn is_same_file_as(&self, other: &Self) -> bool {
        self.file_name == other.file_name && self.tmp_dir.key().is_same_dir_as(other.tmp_dir.key())
    }

    /// Notes that `rival`'s process may write to the same file.
    pub(super) fn add_rival(&self, rival: &Self) {
        let rivals = &mut lock(&self.state).rivals;
        if rivals.len() <= MAX_RIVALS {
            rivals.push(rival.code.clone());
        }
    }
}
