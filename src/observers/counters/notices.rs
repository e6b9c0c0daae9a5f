//! How the observer learns that a cgroup must be read now, because it may be about to go.
//!
//! Each cgroup has its [`Watches`], whose descriptors are all in the one epoll of [`Notices`].

use super::files::{FileReader, HeldFile};
use super::init_process::InitProcess;
use super::parse;
use crate::error::{Result, ResultExt};
use crate::host::{Hierarchy, Procfs};
use crate::model::id_types;
use crate::sys;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::os::fd::{AsFd, BorrowedFd};

/// How many low bits of an epoll token hold the [`Source`].
const SOURCE_BITS: u32 = 2;

id_types! {
    /// A tracked cgroup. A parent's is lower than its children's.
    Serial(u64);
}

/// What has given a notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// `cgroup.events`: the cgroup has filled or emptied.
    Events,
    /// The container's first process has exited.
    Init,
    /// The oldest process has exited, in a cgroup that has neither of the above.
    Member,
}

/// The epoll with the descriptors of all cgroups' [`Watches`].
pub struct Notices(Epoll);

impl Notices {
    /// Creates it, without descriptors.
    pub fn new() -> Result<Self> {
        Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(Self).context("cannot make an epoll")
    }

    /// Returns the descriptor that is readable when there are notices.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }

    /// Returns the next notices, without waiting.
    pub fn take(&self) -> Vec<(Serial, Source)> {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.0.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        let decode = |token: u64| {
            let source = match token % (1 << SOURCE_BITS) {
                bits if bits == Source::Init as u64 => Source::Init,
                bits if bits == Source::Member as u64 => Source::Member,
                _ => Source::Events,
            };
            (Serial(token >> SOURCE_BITS), source)
        };
        events[..count].iter().map(EpollEvent::data).map(decode).collect()
    }

    /// Adds a descriptor until it is closed, and returns whether that worked.
    fn add(&self, fd: impl AsFd, serial: Serial, source: Source) -> bool {
        let flags = match source {
            Source::Events => EpollFlags::EPOLLPRI,
            Source::Init | Source::Member => EpollFlags::EPOLLIN,
        };
        self.0.add(fd, EpollEvent::new(flags, serial.0 << SOURCE_BITS | source as u64)).is_ok()
    }
}

/// A cgroup for which a watch is to be added, with what that takes.
pub struct WatchTarget<'a> {
    pub serial: Serial,
    pub path: &'a [u8],
    pub notices: &'a Notices,
    pub reader: &'a FileReader,
}

/// The descriptors that give notices about one cgroup.
#[derive(Default)]
pub struct Watches {
    /// `cgroup.events`, which only cgroup v2 has.
    events: Option<HeldFile>,
    /// What that last said.
    is_empty: bool,
    init: Option<InitProcess>,
    /// The pidfd of its oldest process.
    member: Option<HeldFile>,
}

impl Watches {
    /// Returns whether `cgroup.events` has last said that the cgroup is empty.
    pub fn is_empty(&self) -> bool {
        self.is_empty
    }

    /// Returns whether a notice is sure to come when the cgroup's workload ends.
    pub fn sees_end(&self) -> bool {
        self.events.is_some() || self.init.is_some()
    }

    /// Watches `cgroup.events` in the hierarchy `v2`. Returns whether that has only now begun.
    pub fn add_events(&mut self, target: &WatchTarget<'_>, v2: &Hierarchy) -> bool {
        if self.events.is_some() {
            return false;
        }
        let file = v2.open_file(target.path, "cgroup.events").ok();
        self.events = file
            .and_then(|file| target.reader.hold(file))
            .filter(|held| target.notices.add(&held.file, target.serial, Source::Events));
        self.events.is_some()
    }

    /// Watches the container's first process, if the cgroup has one.
    pub fn add_init(&mut self, target: &WatchTarget<'_>, home: &Hierarchy, procfs: &Procfs) {
        if self.init.is_none() && target.reader.has_room() {
            self.init = InitProcess::find(target.path, home, procfs)
                .filter(|init| target.notices.add(init, target.serial, Source::Init));
        }
    }

    /// Watches the cgroup's oldest process, if nothing else will tell of its end.
    pub fn add_member(&mut self, target: &WatchTarget<'_>, home: &Hierarchy) {
        if self.sees_end() {
            self.member = None;
        } else if self.member.is_none() {
            let pidfd = home.member_pid(target.path).and_then(|pid| sys::pidfd(pid).ok());
            self.member = pidfd
                .and_then(|pidfd| target.reader.hold(pidfd.into()))
                .filter(|held| target.notices.add(&held.file, target.serial, Source::Member));
        }
    }

    /// Reads `cgroup.events`, which clears its notice.
    pub fn read_events(&mut self, reader: &mut FileReader) {
        let Some(events) = &self.events else { return };
        match reader.read(&events.file) {
            Some(text) => self.is_empty = parse::keyed(text, "populated") == Some(0),
            None => {
                self.events = None;
                self.is_empty = true;
            }
        }
    }

    /// Ends the watch of the first process, which has exited, and returns its status.
    pub fn end_init(&mut self) -> Option<u8> {
        self.init.take()?.exit_status()
    }

    /// Ends the watch of the oldest process, which has exited.
    pub fn end_member(&mut self) {
        self.member = None;
    }
}
