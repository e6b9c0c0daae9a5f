//! The thread that follows cgroups: it finds those that no record announced, and notices removals, which none does.

use super::Hierarchy;
use crate::clock::{self, SECOND};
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
    },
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
}

struct Watched {
    path: Box<[u8]>,
    since: u64,
    next_check: u64,
}

pub struct CgroupWatcher<F> {
    hierarchy: Arc<Hierarchy>,
    tell: F,
    watched: HashMap<u64, Watched>,
    /// Times and ids. An entry is stale if the cgroup's `next_check` differs.
    checks: BinaryHeap<Reverse<(u64, u64)>>,
}

impl<F: Fn(CgroupNews)> CgroupWatcher<F> {
    pub fn new(hierarchy: Arc<Hierarchy>, tell: F) -> Self {
        Self { hierarchy, tell, watched: HashMap::default(), checks: BinaryHeap::new() }
    }

    /// Runs until the senders of `requests` are gone.
    pub fn run(mut self, requests: &Receiver<Vec<Watch>>) {
        sys::raise_thread_priority();
        loop {
            let due = self.checks.peek().map_or(u64::MAX / 2, |check| check.0.0);
            match requests.recv_timeout(Duration::from_nanos(due.saturating_sub(clock::now()))) {
                Ok(batch) => batch.into_iter().for_each(|request| self.handle(request)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.check_due(clock::now());
        }
    }

    fn handle(&mut self, request: Watch) {
        let now = clock::now();
        match request {
            Watch::Created { id, path } => self.watch(id, path, now),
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
            Watch::LastLook(_done) => self.check_due(now + LONGEST_INTERVAL / 2),
            Watch::Rescan(_done) => self.hierarchy.clone().walk(|id, path| {
                if !self.watched.contains_key(&id) {
                    self.found(id, path.into(), now.saturating_sub(LONGEST_INTERVAL));
                }
            }),
        }
    }

    fn found(&mut self, id: u64, path: Box<[u8]>, since: u64) {
        (self.tell)(CgroupNews::Found { id, path: path.clone() });
        self.watch(id, path, since);
    }

    fn watch(&mut self, id: u64, path: Box<[u8]>, since: u64) {
        if self.watched.len() < MOST_WATCHED && !self.watched.contains_key(&id) {
            self.watched.insert(id, Watched { path, since, next_check: u64::MAX });
            let now = clock::now();
            // The record comes before the folder is visible, so even the first check waits.
            self.schedule(id, now + (now - since).max(SECOND / 2));
        }
    }

    /// Checks happen on whole seconds, so that many share a wakeup.
    fn schedule(&mut self, id: u64, time: u64) {
        let time = time.next_multiple_of(SECOND);
        if let Some(watched) = self.watched.get_mut(&id).filter(|watched| time < watched.next_check) {
            watched.next_check = time;
            self.checks.push(Reverse((time, id)));
        }
    }

    fn check_due(&mut self, horizon: u64) {
        let now = clock::now();
        while let Some(&Reverse((time, id))) = self.checks.peek().filter(|check| check.0.0 <= horizon) {
            self.checks.pop();
            let Some(watched) = self.watched.get_mut(&id).filter(|watched| watched.next_check == time) else {
                continue;
            };
            if self.hierarchy.is_removed(id, &watched.path) {
                self.watched.remove(&id);
                (self.tell)(CgroupNews::Removed { id, time: now });
            } else {
                watched.next_check = u64::MAX;
                let interval = (now - watched.since).min(LONGEST_INTERVAL);
                self.schedule(id, horizon + interval.max(1));
            }
        }
    }
}
