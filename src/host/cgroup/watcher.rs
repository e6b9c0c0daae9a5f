//! The thread that follows cgroups.
//!
//! The kernel reports only that a cgroup was created. So the [`CgroupWatcher`] finds those that are
//! older than the recording, looks up containers' names, and polls for removals. It is given
//! [`WatcherRequest`]s, and answers with [`CgroupEvent`]s.

use super::Hierarchy;
use crate::host::Runtimes;
use crate::host::containers::{Bundle, ContainerResolver, Resolved};
use crate::model::{CgroupKey, ContainerMetadata, MonotonicNs, Pid};
use crate::sys::{self, clock};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use foldhash::HashMap;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

/// A cgroup is checked for removal at intervals that grow with its age, between these two.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(64);
/// Checks happen on multiples of this, so that many share a wakeup.
const CHECK_GRID: Duration = Duration::from_secs(1);
/// How old a container must be before its processes are taken for its own, and not its runtime's.
const MIN_AGE_FOR_MEMBER: Duration = Duration::from_secs(1);
/// How long after a bundle's file was written its cgroup can have been created.
const MAX_BUNDLE_TO_CGROUP: Duration = Duration::from_secs(5);
const MAX_WATCHED_CGROUPS: usize = 100_000;

/// Something that the watcher is told or asked.
#[derive(Debug)]
pub enum WatcherRequest {
    /// The kernel has reported a new cgroup.
    Created { key: CgroupKey, path: Box<[u8]>, time: MonotonicNs },
    /// Find the container of a cgroup that is known only by its path in /proc.
    FindContainer { key: CgroupKey, path: Box<[u8]> },
    /// A task has created or joined a namespace, so a container may be starting.
    NamespaceChanged,
    /// A task has exec'd soon after that, so the container's files may be complete now.
    Executed,
    /// Find the path of a cgroup that a sample carried and no record announced.
    FindPath(CgroupKey),
    /// A process in this cgroup has ended, so check soon whether it was removed.
    CheckRemoved(CgroupKey),
    /// Walk the whole hierarchy, and then drop the sender.
    Rescan(Sender<()>),
    /// The recording is ending: do now what is due soon, and then drop the sender.
    Flush(Sender<()>),
}

/// Something that the watcher has found out.
#[derive(Debug)]
pub enum CgroupEvent {
    /// A cgroup exists that no record has announced.
    Found { key: CgroupKey, path: Box<[u8]> },
    /// A cgroup was found to be gone at `time`.
    Removed { key: CgroupKey, time: MonotonicNs },
    /// A cgroup is the root of this container. An empty id withdraws an earlier one.
    Container { key: CgroupKey, metadata: Box<ContainerMetadata> },
    /// The runtime's files say that the container in a cgroup has ended with this status.
    Exited { key: CgroupKey, status: u8 },
    /// A process was in a container's cgroup at `time`.
    Member { key: CgroupKey, pid: Pid, time: MonotonicNs },
}

/// Which container a cgroup is the root of.
#[derive(PartialEq, Eq)]
enum Owner {
    None,
    /// The one with this id.
    Container(String),
    /// Several, whose samples cannot be told apart. So the cgroup has the name of none.
    Ambiguous,
}

struct WatchedCgroup {
    path: Box<[u8]>,
    /// When it was created, or else a time before it was found.
    since: MonotonicNs,
    next_check: MonotonicNs,
    owner: Owner,
    has_member: bool,
}

/// An entry of the schedule. It is out of date if the cgroup's `next_check` differs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Check {
    time: MonotonicNs,
    key: CgroupKey,
}

/// The state of the watcher's thread. It passes each [`CgroupEvent`] to its `F`.
pub struct CgroupWatcher<F> {
    hierarchy: Arc<Hierarchy>,
    resolver: ContainerResolver,
    emit: F,
    watched: HashMap<CgroupKey, WatchedCgroup>,
    schedule: BinaryHeap<Reverse<Check>>,
}

impl<F: Fn(CgroupEvent)> CgroupWatcher<F> {
    /// Creates a watcher that watches nothing yet.
    pub fn new(hierarchy: Arc<Hierarchy>, runtimes: Runtimes, emit: F) -> Self {
        let resolver = ContainerResolver::new(runtimes);
        Self { hierarchy, resolver, emit, watched: HashMap::default(), schedule: BinaryHeap::new() }
    }

    /// Runs until the senders of `requests` are gone.
    pub fn run(mut self, requests: &Receiver<Vec<WatcherRequest>>) {
        sys::raise_thread_priority();
        loop {
            let next_check =
                self.schedule.peek().map_or(MonotonicNs::MAX, |Reverse(check)| check.time);
            let deadline = next_check.min(self.resolver.next_due());
            match requests.recv_timeout(deadline.since(clock::now())) {
                Ok(batch) => {
                    for request in batch {
                        self.handle(request);
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.resolve_containers(clock::now());
            self.check_removals(clock::now());
        }
    }

    fn handle(&mut self, request: WatcherRequest) {
        let now = clock::now();
        match request {
            WatcherRequest::Created { key, path, time } => {
                self.watch(key, path, time);
                self.resolver.on_container_activity(now);
            }
            WatcherRequest::FindContainer { key, path } => self.resolver.add(key, &path, now),
            WatcherRequest::NamespaceChanged => self.resolver.on_container_activity(now),
            WatcherRequest::Executed => self.resolver.rescan_bundles(),
            WatcherRequest::CheckRemoved(key) => self.schedule_check(key, now + MIN_CHECK_INTERVAL),
            WatcherRequest::FindPath(key) => {
                let known_path = self.watched.get(&key).map(|cgroup| cgroup.path.clone());
                match known_path.or_else(|| self.hierarchy.path_of(key).map(Box::from)) {
                    Some(path) => self.on_found(key, path, now),
                    None => (self.emit)(CgroupEvent::Removed { key, time: now }),
                }
            }
            WatcherRequest::Rescan(done) => {
                self.hierarchy.clone().walk(|key, path| {
                    if !self.watched.contains_key(&key) {
                        self.on_found(key, path.into(), now - MAX_CHECK_INTERVAL);
                    }
                });
                // The runtimes' files may be on a filesystem that hangs, and the recording does not
                // wait for those.
                drop(done);
                self.resolver.on_container_activity(now);
            }
            WatcherRequest::Flush(done) => {
                self.resolve_containers(now + Duration::from_secs(3600));
                self.check_removals(now + MAX_CHECK_INTERVAL / 2);
                drop(done);
            }
        }
    }

    fn on_found(&mut self, key: CgroupKey, path: Box<[u8]>, since: MonotonicNs) {
        (self.emit)(CgroupEvent::Found { key, path: path.clone() });
        self.watch(key, path, since);
    }

    fn watch(&mut self, key: CgroupKey, path: Box<[u8]>, since: MonotonicNs) {
        if self.watched.len() >= MAX_WATCHED_CGROUPS || self.watched.contains_key(&key) {
            return;
        }
        self.resolver.add(key, &path, since);
        let cgroup = WatchedCgroup {
            path,
            since,
            next_check: MonotonicNs::MAX,
            owner: Owner::None,
            has_member: false,
        };
        self.watched.insert(key, cgroup);
        // The record comes before the directory is visible, so even the first check waits.
        let now = clock::now();
        self.schedule_check(key, now + now.since(since).max(MIN_CHECK_INTERVAL));
    }

    /// Makes the resolver's attempts that are due by `due_by`, and reports what they find.
    fn resolve_containers(&mut self, due_by: MonotonicNs) {
        let now = clock::now();
        let find_cgroup =
            |bundle: &Bundle| cgroup_of_bundle(&self.hierarchy, &self.watched, bundle);
        for Resolved { key, mut metadata } in self.resolver.poll(now, due_by, find_cgroup) {
            let mut is_old_enough = false;
            if let Some(cgroup) = self.watched.get_mut(&key) {
                let owner = Owner::Container(metadata.id.clone());
                if cgroup.owner == Owner::None {
                    cgroup.owner = owner;
                } else if cgroup.owner != owner {
                    cgroup.owner = Owner::Ambiguous;
                    metadata = ContainerMetadata::default();
                }
                is_old_enough = cgroup.since + MIN_AGE_FOR_MEMBER < now;
            }
            (self.emit)(CgroupEvent::Container { key, metadata: metadata.into() });
            if is_old_enough {
                self.find_member(key);
            }
        }
    }

    /// Reports a process of a container's cgroup, unless one has been reported.
    fn find_member(&mut self, key: CgroupKey) {
        let Some(cgroup) = self.watched.get_mut(&key) else { return };
        if cgroup.owner != Owner::None
            && !cgroup.has_member
            && let Some(pid) = self.hierarchy.member_pid(&cgroup.path)
        {
            cgroup.has_member = true;
            (self.emit)(CgroupEvent::Member { key, pid, time: clock::now() });
        }
    }

    /// Makes sure that a cgroup is checked for removal by about `time`.
    fn schedule_check(&mut self, key: CgroupKey, time: MonotonicNs) {
        let time = time.round_up_to(CHECK_GRID);
        if let Some(cgroup) = self.watched.get_mut(&key).filter(|cgroup| time < cgroup.next_check) {
            cgroup.next_check = time;
            self.schedule.push(Reverse(Check { time, key }));
        }
    }

    /// Makes the checks that are due by `due_by`.
    fn check_removals(&mut self, due_by: MonotonicNs) {
        let now = clock::now();
        while let Some(&Reverse(Check { time, key })) = self.schedule.peek()
            && time <= due_by
        {
            self.schedule.pop();
            let Some(cgroup) =
                self.watched.get_mut(&key).filter(|cgroup| cgroup.next_check == time)
            else {
                continue;
            };
            if self.hierarchy.is_removed(key, &cgroup.path) {
                if let Owner::Container(id) = &cgroup.owner
                    && let Some(status) = self.resolver.exit_status(id)
                {
                    (self.emit)(CgroupEvent::Exited { key, status });
                }
                self.watched.remove(&key);
                self.resolver.on_removed(key, now);
                (self.emit)(CgroupEvent::Removed { key, time: now });
            } else {
                cgroup.next_check = MonotonicNs::MAX;
                let interval =
                    now.since(cgroup.since).clamp(Duration::from_nanos(1), MAX_CHECK_INTERVAL);
                self.schedule_check(key, due_by + interval);
                self.find_member(key);
            }
        }
    }
}

/// Returns the cgroup that is at a bundle's path now. If there is none, it returns the first that
/// was created there after the bundle's file.
fn cgroup_of_bundle(
    hierarchy: &Hierarchy,
    watched: &HashMap<CgroupKey, WatchedCgroup>,
    bundle: &Bundle,
) -> Option<CgroupKey> {
    let path = bundle.cgroup_path.as_bytes();
    if let Some(key) = hierarchy.key_at(path) {
        // The record of a cgroup that has only just been created may still be on its way.
        return watched.contains_key(&key).then_some(key);
    }
    let written = bundle.written.to_monotonic(clock::wall_offset());
    let is_candidate = |cgroup: &WatchedCgroup| {
        *cgroup.path == *path
            && cgroup.owner == Owner::None
            && (written..written + MAX_BUNDLE_TO_CGROUP).contains(&cgroup.since)
    };
    watched.iter().filter(|(_, cgroup)| is_candidate(cgroup)).map(|(&key, _)| key).min()
}
