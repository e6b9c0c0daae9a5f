//! `perf_event_open`, and the calls on an open event.

use crate::error::ResultExt;
use crate::model::{CpuId, Tid};
use crate::sys;
use nix::errno::Errno;
use perf_event_open_sys::bindings::{self, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

/// The tasks that one event watches on its CPU.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    AllTasks,
    /// Those in the cgroup with this directory, and in its descendants.
    Cgroup(BorrowedFd<'a>),
    Thread(Tid),
}

/// An open perf event on one CPU.
#[derive(Debug)]
pub struct PerfEvent(OwnedFd);

/// What reading an event returns.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    /// What it has counted, which for a clock is nanoseconds. Inherited events are included.
    pub value: u64,
    pub time_enabled: Duration,
    /// The part of `time_enabled` in which it was counting.
    pub time_running: Duration,
    /// How many of its records did not fit in the ring. Zero before Linux 6.0.
    pub lost: u64,
}

impl PerfEvent {
    /// Opens an event with attributes from [`attr`](super::attr).
    pub fn open(attr: perf_event_attr, target: Target<'_>, cpu: CpuId) -> nix::Result<Self> {
        Self::open_in_group(attr, target, cpu, None)
    }

    /// Opens an event for all tasks that runs whenever this one, its group's leader, does.
    pub fn open_member(&self, attr: perf_event_attr, cpu: CpuId) -> nix::Result<Self> {
        Self::open_in_group(attr, Target::AllTasks, cpu, Some(self))
    }

    fn open_in_group(
        mut attr: perf_event_attr,
        target: Target<'_>,
        cpu: CpuId,
        leader: Option<&Self>,
    ) -> nix::Result<Self> {
        let mut flags = bindings::PERF_FLAG_FD_CLOEXEC;
        let pid = match target {
            Target::AllTasks => -1,
            Target::Thread(tid) => tid.0 as i32,
            Target::Cgroup(dir) => {
                flags |= bindings::PERF_FLAG_PID_CGROUP;
                dir.as_raw_fd()
            }
        };
        let group = leader.map_or(-1, |leader| leader.0.as_raw_fd());
        // SAFETY: `attr` is a complete struct with its size set, and outlives the call. The result
        // is a new descriptor.
        let fd = unsafe {
            sys::own_new_fd(
                perf_event_open(&mut attr, pid, cpu.0 as i32, group, flags.into()).into(),
            )
        }?;
        Ok(Self(fd))
    }

    /// Enables or disables it.
    pub fn set_enabled(&self, enabled: bool) -> nix::Result<()> {
        let request = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: the descriptor is an open event, and neither request takes a pointer.
        Errno::result(unsafe { request(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Sets how many occurrences there are from one sample to the next.
    pub fn set_period(&self, period: u64) -> nix::Result<()> {
        let request = bindings::PERIOD as _;
        // SAFETY: the request reads one u64, and `period` is one.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw const period) })
            .map(drop)
    }

    /// Makes a tracepoint write only the records for which `filter` holds. It can be set only once.
    pub fn set_filter(&self, filter: &str) -> nix::Result<()> {
        let filter = std::ffi::CString::new(filter).map_err(|_| Errno::EINVAL)?;
        // SAFETY: the request reads a string up to its NUL, and `filter` is one.
        Errno::result(unsafe { ioctls::SET_FILTER(self.0.as_raw_fd(), filter.as_ptr().cast_mut()) })
            .map(drop)
    }

    /// Sends its records to the ring that `owner` has mapped.
    pub fn set_output(&self, owner: &Self) -> nix::Result<()> {
        // SAFETY: both descriptors are open events, and the request takes no pointer.
        Errno::result(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), owner.0.as_raw_fd()) })
            .map(drop)
    }

    /// Returns the number that its samples carry as `PERF_SAMPLE_IDENTIFIER`.
    pub fn identifier(&self) -> nix::Result<u64> {
        let mut identifier = 0;
        // SAFETY: the request writes one u64, and `identifier` is one.
        Errno::result(unsafe { ioctls::ID(self.0.as_raw_fd(), &mut identifier) })?;
        Ok(identifier)
    }

    /// Returns whether its time still advances. That of an enabled event for all tasks stops for
    /// good when its CPU goes offline.
    pub fn is_alive(&self) -> bool {
        let before = self.counts().time_enabled;
        self.counts().time_enabled > before
    }

    /// Returns its counts, which are zero if it cannot be read.
    pub fn counts(&self) -> Counts {
        let mut words = [[0; 8]; 4];
        nix::unistd::read(&self.0, words.as_flattened_mut())
            .ok_or_debug("cannot read a perf event");
        let [value, time_enabled, time_running, lost] = words.map(u64::from_ne_bytes);
        Counts {
            value,
            time_enabled: Duration::from_nanos(time_enabled),
            time_running: Duration::from_nanos(time_running),
            lost,
        }
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
