//! Finding the perf map of a process that has JIT code.

use super::mounts::{Mounts, PinnedDir};
use crate::host::PidDir;
use crate::model::{MonotonicNs, UnixNs};
use crate::sys::{self, clock};
use crate::util::lock;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A process's start and a file's times both come from coarse clocks.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(50);

/// The place where one process would write its perf map: `perf-PID.map` in its own `/tmp`.
#[derive(Debug)]
pub struct PerfMapLocation {
    tmp_dir: Arc<PinnedDir>,
    file_name: String,
    /// The user that owns the files of the process.
    uid: u32,
    /// A file that was last written before this was left by an earlier process with the same pid.
    earliest_mtime: UnixNs,
    /// The map as it was last found. A runtime deletes a container's files as soon as it exits.
    pinned_map: Mutex<Option<Arc<OwnedFd>>>,
}

impl PerfMapLocation {
    /// Pins the `/tmp` of a live process that started at `started`.
    pub(super) fn new(process: &PidDir, started: MonotonicNs, mounts: &Mounts) -> Option<Self> {
        let ids = process.namespace_ids()?;
        let tmp = sys::pin_beneath(sys::pin_at(process, "root").ok()?, "tmp").ok()?;
        Some(Self {
            tmp_dir: mounts.pin_dir(&sys::cached_stat(&tmp, "").ok()?, || Ok(tmp)).ok()?,
            file_name: format!("perf-{}.map", ids.inner_pid),
            uid: ids.fsuid,
            earliest_mtime: started.to_unix(clock::boot_wall_offset()) - CLOCK_TOLERANCE,
            pinned_map: Mutex::default(),
        })
    }

    /// Pins the map, if that has not succeeded yet.
    pub(super) fn pin_early(&self) {
        let is_pinned = lock(&self.pinned_map).is_some();
        if !is_pinned {
            self.find_map();
        }
    }

    /// Returns the pin of the map that is there now, or else of the last one that was.
    ///
    /// A file of another user or of an earlier process does not count.
    pub fn find_map(&self) -> Option<Arc<OwnedFd>> {
        let belongs_to_process = |pinned: &OwnedFd| {
            sys::cached_stat(pinned, "").is_ok_and(|stat| {
                stat.is_regular
                    && [0, self.uid].contains(&stat.uid)
                    && stat.mtime >= self.earliest_mtime
            })
        };
        let current =
            sys::pin_beneath(&*self.tmp_dir, &self.file_name).ok().filter(belongs_to_process);
        let mut pinned_map = lock(&self.pinned_map);
        if let Some(current) = current {
            *pinned_map = Some(Arc::new(current));
        }
        pinned_map.clone()
    }
}
