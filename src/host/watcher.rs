//! The thread that follows cgroups: it finds those that no record announced, names containers, and notices removals.

use super::naming::Namer;
use super::runtimes::Bundle;
use super::{Hierarchy, Runtimes};
use crate::clock::{self, SECOND};
use crate::format::entries::Container;
use crate::sys;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use foldhash::HashMap;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

/// A cgroup is checked for removal at intervals that grow with its age, up to this.
const LONGEST_INTERVAL: u64 = 64 * SECOND;
const MOST_WATCHED: usize = 100_000;

/// What the watcher is asked.
#[derive(Debug)]
pub enum Watch {
    Created {
        id: u64,
        path: Box<[u8]>,
        time: u64,
    },
    /// A cgroup that is known only by its path in /proc.
    Name {
        key: u64,
        path: Box<[u8]>,
    },
    /// A task made or joined a namespace.
    Moved,
    Executed,
    /// A sample carried an id that no record announced.
    Resolve(u64),
    /// A process in it has ended, so it may be about to go.
    Check(u64),
    /// Walk the whole hierarchy, then drop the sender.
    Rescan(Sender<()>),
    /// The recording ends: do now what is due soon, then drop the sender.
    LastLook(Sender<()>),
}

#[derive(Debug)]
pub enum CgroupNews {
    Found { id: u64, path: Box<[u8]> },
    Removed { id: u64, time: u64 },
    Named { key: u64, container: Box<Container> },
    Resident { id: u64, pid: u32, time: u64 },
}

struct Watched {
    path: Box<[u8]>,
    since: u64,
    next_check: u64,
    /// The id of the container that it is the top of.
    container: Option<Box<str>>,
    has_resident: bool,
}

pub struct CgroupWatcher<F> {
    hierarchy: Arc<Hierarchy>,
    tell: F,
    namer: Namer,
    watched: HashMap<u64, Watched>,
    /// Times and ids. An entry is stale if the cgroup's `next_check` differs.
    checks: BinaryHeap<Reverse<(u64, u64)>>,
}

impl<F: Fn(CgroupNews)> CgroupWatcher<F> {
    pub fn new(hierarchy: Arc<Hierarchy>, runtimes: Runtimes, tell: F) -> Self {
        Self {
            hierarchy,
            tell,
            namer: Namer::new(runtimes),
            watched: HashMap::default(),
            checks: BinaryHeap::new(),
        }
    }

    /// Runs until the senders of `requests` are gone.
    pub fn run(mut self, requests: &Receiver<Vec<Watch>>) {
        sys::raise_thread_priority();
        loop {
            let due = self
                .checks
                .peek()
                .map_or(u64::MAX / 2, |check| check.0.0)
                .min(self.namer.next_due());
            match requests.recv_timeout(Duration::from_nanos(due.saturating_sub(clock::now()))) {
                Ok(batch) => batch.into_iter().for_each(|request| self.handle(request)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.name(clock::now());
            self.check_due(clock::now());
        }
    }

    fn handle(&mut self, request: Watch) {
        let now = clock::now();
        match request {
            Watch::Created { id, path, time } => {
                self.watch(id, path, time);
                self.namer.expect_bundle(now);
            }
            Watch::Name { key, path } => self.namer.add(key, &path, now),
            Watch::Moved => self.namer.expect_bundle(now),
            Watch::Executed => self.namer.rescan_bundles(),
            Watch::Check(id) => self.schedule(id, now + SECOND / 2),
            Watch::Resolve(id) => match self
                .watched
                .get(&id)
                .map(|watched| watched.path.clone())
                .or_else(|| self.hierarchy.path_of(id).map(Box::from))
            {
                Some(path) => self.found(id, path, now),
                None => (self.tell)(CgroupNews::Removed { id, time: now }),
            },
            Watch::LastLook(_done) => {
                self.name(u64::MAX - 1);
                self.check_due(now + LONGEST_INTERVAL / 2);
            }
            Watch::Rescan(done) => {
                self.hierarchy.clone().walk(|id, path| {
                    if !self.watched.contains_key(&id) {
                        self.found(id, path.into(), now.saturating_sub(LONGEST_INTERVAL));
                    }
                });
                // The runtimes' files may be on a filesystem that hangs, and the recording does not wait for that.
                drop(done);
                self.namer.expect_bundle(now);
            }
        }
    }

    /// The cgroup that is at a bundle's path now. Failing that, the first one that was made there after its file.
    fn place(
        hierarchy: &Hierarchy,
        watched: &HashMap<u64, Watched>,
        bundle: &Bundle,
    ) -> Option<u64> {
        let written = bundle.written.saturating_sub(clock::wall_offset()).max(0) as u64;
        let is_candidate = |cgroup: &Watched| {
            *cgroup.path == *bundle.cgroup.as_bytes()
                && cgroup.container.is_none()
                && (written..written + 5 * SECOND).contains(&cgroup.since)
        };
        let made_after =
            || watched.iter().filter(|(_, cgroup)| is_candidate(cgroup)).map(|(id, _)| *id).min();
        // The record of a cgroup that has only just been made may still be on its way.
        hierarchy
            .id_at(bundle.cgroup.as_bytes())
            .map_or_else(made_after, |id| watched.contains_key(&id).then_some(id))
    }

    fn name(&mut self, horizon: u64) {
        let now = clock::now();
        for (key, mut container) in self
            .namer
            .look(now, horizon, |bundle| Self::place(&self.hierarchy, &self.watched, bundle))
        {
            let Some(watched) = self.watched.get_mut(&key) else {
                (self.tell)(CgroupNews::Named { key, container: container.into() });
                continue;
            };
            // Two containers in one cgroup cannot be told apart by it, so it keeps neither name.
            if **watched.container.get_or_insert_with(|| container.id.as_str().into())
                != *container.id
            {
                (container, watched.container) = (Container::default(), Some("".into()));
            }
            (self.tell)(CgroupNews::Named { key, container: container.into() });
            if watched.since + SECOND < now {
                self.find_resident(key);
            }
        }
    }

    fn find_resident(&mut self, id: u64) {
        let Some(watched) = self
            .watched
            .get_mut(&id)
            .filter(|watched| watched.container.is_some() && !watched.has_resident)
        else {
            return;
        };
        if let Some(pid) = self.hierarchy.resident(&watched.path) {
            watched.has_resident = true;
            (self.tell)(CgroupNews::Resident { id, pid, time: clock::now() });
        }
    }

    fn found(&mut self, id: u64, path: Box<[u8]>, since: u64) {
        (self.tell)(CgroupNews::Found { id, path: path.clone() });
        self.watch(id, path, since);
    }

    fn watch(&mut self, id: u64, path: Box<[u8]>, since: u64) {
        if self.watched.len() < MOST_WATCHED && !self.watched.contains_key(&id) {
            self.namer.add(id, &path, since);
            self.watched.insert(
                id,
                Watched { path, since, next_check: u64::MAX, container: None, has_resident: false },
            );
            let now = clock::now();
            // The record comes before the folder is visible, so even the first check waits.
            self.schedule(id, now + now.saturating_sub(since).max(SECOND / 2));
        }
    }

    /// Checks happen on whole seconds, so that many share a wakeup.
    fn schedule(&mut self, id: u64, time: u64) {
        let time = time.next_multiple_of(SECOND);
        if let Some(watched) = self.watched.get_mut(&id).filter(|watched| time < watched.next_check)
        {
            watched.next_check = time;
            self.checks.push(Reverse((time, id)));
        }
    }

    fn check_due(&mut self, horizon: u64) {
        let now = clock::now();
        while let Some(&Reverse((time, id))) =
            self.checks.peek().filter(|check| check.0.0 <= horizon)
        {
            self.checks.pop();
            let Some(watched) =
                self.watched.get_mut(&id).filter(|watched| watched.next_check == time)
            else {
                continue;
            };
            if self.hierarchy.is_removed(id, &watched.path) {
                self.watched.remove(&id);
                self.namer.removed(id, now);
                (self.tell)(CgroupNews::Removed { id, time: now });
            } else {
                watched.next_check = u64::MAX;
                let interval = (now - watched.since).min(LONGEST_INTERVAL);
                self.schedule(id, horizon + interval.max(1));
                self.find_resident(id);
            }
        }
    }
}
