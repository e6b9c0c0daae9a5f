//! The cgroups whose counters are read, and when each is read and reported.

use super::cgroup::{Identity, MIN_REPORT_INTERVAL, TrackedCgroup, YOUNG_AGE};
use super::files::FileReader;
use super::notices::{Notices, Serial, Source, WatchTarget};
use super::reading::Reading;
use super::{Controllers, host_totals};
use crate::error::Result;
use crate::host::{CgroupSource, Hierarchy};
use crate::model::{
    CgroupInterval, CgroupKey, Counter, Counters, MonotonicNs, Observation, is_at_or_below,
};
use crate::observers::throttling::ThrottleTable;
use crate::observers::{NewCgroup, ObservationSender, Scope};
use crate::pipeline::TargetFilter;
use crate::sys::clock;
use crate::util::Dropped;
use foldhash::HashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

const MAX_CGROUPS: usize = 10_000;
/// Deeper cgroups are counted only within their ancestors.
const MAX_DEPTH: usize = 16;
/// A new cgroup is read at this age, and then at four times each earlier one while it is young.
const FIRST_POLL_AGE: Duration = Duration::from_millis(30);
/// How often a young cgroup is read at least, where nothing will tell that it has emptied.
const UNWATCHED_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A process's last CPU time is counted only when it has left its CPU, shortly after its notice.
const EXIT_DELAY: Duration = Duration::from_millis(5);
/// An ancestor's reading is used for this long.
const MAX_ANCESTOR_AGE: Duration = Duration::from_millis(50);
/// How often all files are read, and the hierarchy is walked although records come.
const FULL_SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const MAX_INTERVALS_PER_MESSAGE: usize = 1000;

/// All cgroups that are read, with the intervals that have yet to be sent.
pub struct TrackedCgroups {
    scope: Scope,
    controllers: Controllers,
    /// On cgroup v1, the hierarchy in which systemd keeps the services that the primary one lacks.
    services: Option<Hierarchy>,
    /// For a target of processes, the paths of their cgroups.
    process_cgroups: Vec<Box<[u8]>>,
    reader: FileReader,
    cgroups: BTreeMap<Serial, TrackedCgroup>,
    by_path: HashMap<Arc<[u8]>, Serial>,
    by_key: HashMap<CgroupKey, Serial>,
    last_serial: Serial,
    polls: BTreeSet<(MonotonicNs, Serial)>,
    notices: Notices,
    last_walk: Option<MonotonicNs>,
    last_full_sweep: Option<MonotonicNs>,
    throttling: Option<Arc<ThrottleTable>>,
    unsent: Vec<CgroupInterval>,
    sender: ObservationSender,
}

/// Returns the paths of a cgroup's parent, its grandparent and so on, without the root.
fn ancestor_paths(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    (1..path.len()).rev().filter(|&index| path[index] == b'/').map(|slash| &path[..slash])
}

impl TrackedCgroups {
    /// Finds the controllers. It tracks nothing before the first sweep.
    pub fn new(
        scope: &Scope,
        sender: ObservationSender,
        throttling: Option<Arc<ThrottleTable>>,
    ) -> Result<Self> {
        let Scope { procfs, hierarchy, filter, .. } = scope;
        let services = ["name=systemd", ""]
            .into_iter()
            .filter(|_| hierarchy.cgroup_source() == CgroupSource::Procfs)
            .find_map(|name| Hierarchy::of_controller(procfs, name));
        let processes = filter.pids().iter().filter_map(|pid| procfs.try_pid_dir(pid.leader()));
        let paths = processes.flat_map(|dir| [hierarchy.cgroup_of(&dir), dir.cgroup_path()]);
        Ok(Self {
            scope: scope.clone(),
            controllers: Controllers::find(procfs, hierarchy),
            services,
            process_cgroups: paths.flatten().collect(),
            reader: FileReader::new(),
            cgroups: BTreeMap::new(),
            by_path: HashMap::default(),
            by_key: HashMap::default(),
            last_serial: Serial(0),
            polls: BTreeSet::new(),
            notices: Notices::new()?,
            last_walk: None,
            last_full_sweep: None,
            throttling,
            unsent: Vec::new(),
            sender,
        })
    }

    /// Returns the descriptor that is readable when [`Self::handle_notices`] has work.
    pub fn notices_fd(&self) -> BorrowedFd<'_> {
        self.notices.fd()
    }

    /// Returns when [`Self::poll_due`] has work.
    pub fn next_poll(&self) -> MonotonicNs {
        self.polls.first().map_or(MonotonicNs::MAX, |&(time, _)| time)
    }

    /// Starts to track a cgroup that has just been created.
    pub fn add_new(&mut self, NewCgroup { key, path, time }: NewCgroup) {
        // The writer keeps the counters of those that a followed process turns out to be in.
        let is_reported =
            !self.scope.filter.pids().is_empty() || self.scope.filter.includes_cgroup(&path);
        let identity = Identity { path, id: key, is_primary: true, is_reported };
        if is_reported && let Some(serial) = self.add(identity, Some(time)) {
            self.watch_events(serial);
            self.polls.insert((time + FIRST_POLL_AGE, serial));
        }
        self.send();
    }

    /// Reads and reports all cgroups, after a walk for new ones if that is due. `is_last` has it
    /// read every file.
    pub fn sweep(&mut self, now: MonotonicNs, is_last: bool) {
        let has_records = self.scope.hierarchy.cgroup_source() == CgroupSource::Kernel;
        let is_full = self.last_full_sweep.is_none_or(|last| now >= last + FULL_SWEEP_INTERVAL);
        if is_full {
            self.last_full_sweep = Some(now);
        }
        if is_full || !has_records {
            self.walk();
            self.last_walk = Some(now);
        }
        for serial in self.cgroups.keys().copied().collect::<Vec<_>>() {
            self.read_files(serial, now, is_full || is_last);
            self.report(serial);
        }
        self.send();
    }

    /// Reads the young and the emptied cgroups that are due.
    pub fn poll_due(&mut self, now: MonotonicNs) {
        while self.next_poll() <= now
            && let Some((_, serial)) = self.polls.pop_first()
        {
            self.read(serial, now);
            let Some(cgroup) = self.cgroups.get(&serial) else { continue };
            let age = now.since(cgroup.first_seen);
            let is_watched = cgroup.watches.sees_end();
            let delay = if is_watched { 3 * age } else { UNWATCHED_POLL_INTERVAL.min(3 * age) };
            let has_poll = self.polls.iter().take(MAX_DEPTH).any(|&(_, other)| other == serial);
            if age + delay < YOUNG_AGE && !has_poll {
                self.polls.insert((now + delay.max(FIRST_POLL_AGE), serial));
            }
            if cgroup.watches.is_empty() {
                self.report(serial);
            }
        }
        self.send();
    }

    /// Reads the cgroups whose throttling the observer of waits wants to know.
    pub fn poll_throttled(&mut self, now: MonotonicNs) {
        for key in self.throttling.iter().flat_map(|table| table.wanted()).collect::<Vec<_>>() {
            if let Some(&serial) = self.by_key.get(&key) {
                self.read(serial, now);
            }
        }
        self.send();
    }

    /// Reads and reports a cgroup and its ancestors now.
    pub fn read_with_ancestors(&mut self, key: CgroupKey) {
        let path = self.by_key.get(&key).map(|serial| self.cgroups[serial].identity.path.clone());
        let path = path.unwrap_or_default();
        let now = clock::now();
        for path in std::iter::once(&*path).chain(ancestor_paths(&path)).chain([&b"/"[..]]) {
            if let Some(&serial) = self.by_path.get(path) {
                self.read(serial, now);
                self.report(serial);
            }
        }
        self.send();
    }

    /// Reads the cgroups that have emptied, or whose watched process has exited.
    pub fn handle_notices(&mut self) {
        for (serial, source) in self.notices.take() {
            let Some(cgroup) = self.cgroups.get_mut(&serial) else { continue };
            let now = clock::now();
            match source {
                Source::Init => {
                    let Identity { id, is_primary, .. } = cgroup.identity;
                    if let Some(status) = cgroup.watches.end_init().filter(|_| is_primary) {
                        self.sender.send(now, Observation::ContainerExit { cgroup: id, status });
                    }
                    cgroup.search_by(now + MIN_REPORT_INTERVAL);
                }
                Source::Member => {
                    cgroup.watches.end_member();
                    cgroup.search_by(now + MIN_REPORT_INTERVAL);
                }
                Source::Events
                    if now < cgroup.first_seen + YOUNG_AGE && cgroup.watches.is_empty() =>
                {
                    // Its first process has come, and may be gone before the next poll.
                    self.read_events(serial);
                    self.polls.insert((now + FIRST_POLL_AGE, serial));
                    continue;
                }
                Source::Events if !self.read_events(serial) => continue,
                Source::Events => {}
            }
            self.read(serial, now);
            if self.cgroups.get(&serial).is_some_and(|cgroup| cgroup.may_report(now)) {
                self.report(serial);
            }
            for delay in
                [EXIT_DELAY, FIRST_POLL_AGE].into_iter().filter(|_| source != Source::Events)
            {
                self.polls.insert((now + delay, serial));
            }
            self.polls.insert((now + MIN_REPORT_INTERVAL, serial));
        }
        self.send();
    }

    /// Tracks the cgroups of the target that no record has announced.
    fn walk(&mut self) {
        let mut found = vec![(Arc::from(&b"/"[..]), CgroupKey::ROOT, true)];
        let primary = self.scope.hierarchy.clone();
        primary.walk(|id, path| found.push((path.into(), id, true)));
        if let Some(services) = &self.services {
            services.walk(|id, path| {
                if primary.key_at(path).is_none() {
                    found.push((path.into(), id, false));
                }
            });
        }
        for (path, id, is_primary) in found {
            let targets: Vec<&[u8]> = match &self.scope.filter {
                TargetFilter::Cgroups(roots) => roots.iter().map(Vec::as_slice).collect(),
                _ => self.process_cgroups.iter().map(|path| &**path).collect(),
            };
            let is_reported = *path == *b"/"
                || self.scope.filter.includes_cgroup(&path)
                || targets.contains(&&*path);
            if is_reported || targets.iter().any(|target| is_at_or_below(target, &path)) {
                // One that the last walk did not find has been created since.
                self.add(Identity { path, id, is_primary, is_reported }, self.last_walk);
            }
        }
    }

    /// Adds a cgroup and returns it, unless it is known or there is no room.
    fn add(&mut self, identity: Identity, created: Option<MonotonicNs>) -> Option<Serial> {
        let Identity { id, is_primary, .. } = identity;
        let path = identity.path.clone();
        if let Some(&known) = self.by_path.get(&path) {
            let other = &self.cgroups[&known].identity;
            if other.is_primary == is_primary && other.id >= id {
                return None;
            }
            self.remove(known);
        }
        if ancestor_paths(&path).count() >= MAX_DEPTH {
            return None;
        }
        if self.cgroups.len() >= MAX_CGROUPS {
            Dropped::CgroupCounters.add(1);
            return None;
        }
        let at_creation = created.map(|time| Reading {
            time,
            own: Counters::default(),
            ancestors: self.read_ancestors(&path, clock::now()),
            is_at_creation: true,
        });
        self.last_serial.0 += 1;
        let serial = self.last_serial;
        self.by_path.insert(path, serial);
        if is_primary {
            self.by_key.insert(id, serial);
        }
        self.cgroups.insert(serial, TrackedCgroup::new(identity, at_creation, clock::now()));
        Some(serial)
    }

    /// Reports what was last read of a cgroup that has gone, and forgets it.
    fn remove(&mut self, serial: Serial) {
        self.report(serial);
        let Some(TrackedCgroup { identity: cgroup, .. }) = self.cgroups.remove(&serial) else {
            return;
        };
        self.by_path.remove(&cgroup.path);
        if cgroup.is_primary {
            self.by_key.remove(&cgroup.id);
            if let Some(table) = &self.throttling {
                table.set(cgroup.id, None);
            }
        }
    }

    /// Asks for a notice when a cgroup fills or empties, which only cgroup v2 gives.
    fn watch_events(&mut self, serial: Serial) {
        let Some(cgroup) = self.cgroups.get_mut(&serial) else { return };
        let path = &cgroup.identity.path;
        let target = WatchTarget { serial, path, notices: &self.notices, reader: &self.reader };
        if self.controllers.v2().is_some_and(|v2| cgroup.watches.add_events(&target, v2)) {
            self.read_events(serial);
        }
    }

    /// Asks for a notice when the process exits with which a cgroup's workload is likely to end.
    fn watch_processes(&mut self, serial: Serial) {
        let Some(cgroup) = self.cgroups.get_mut(&serial) else { return };
        let Identity { ref path, is_primary, is_reported, .. } = cgroup.identity;
        if is_reported && self.scope.procfs.is_own_pid_ns() {
            let home = self.services.as_ref().filter(|_| !is_primary);
            let home = home.unwrap_or(&self.scope.hierarchy);
            let target = WatchTarget { serial, path, notices: &self.notices, reader: &self.reader };
            cgroup.watches.add_init(&target, home, &self.scope.procfs);
            cgroup.watches.add_member(&target, home);
        }
    }

    /// Reads a cgroup's `cgroup.events`, which clears its notice. Returns whether it is empty.
    fn read_events(&mut self, serial: Serial) -> bool {
        let Some(cgroup) = self.cgroups.get_mut(&serial) else { return false };
        let was_empty = cgroup.watches.is_empty();
        cgroup.watches.read_events(&mut self.reader);
        // Its first process may lead to its directories in other hierarchies.
        if was_empty && !cgroup.watches.is_empty() {
            cgroup.search_by(MonotonicNs::ZERO);
        }
        cgroup.watches.is_empty()
    }

    /// Returns the values of the ancestors of a cgroup, which are read again if they have a limit.
    fn read_ancestors(&mut self, path: &[u8], now: MonotonicNs) -> Vec<Counters> {
        let mut ancestors = Vec::new();
        for ancestor_path in ancestor_paths(path) {
            let serial = self.by_path.get(ancestor_path).copied().unwrap_or_default();
            let is_stale = |latest: &Reading| {
                let has_limit = latest.own.get(Counter::CpuLimit).is_some();
                has_limit && latest.time + MAX_ANCESTOR_AGE < now
            };
            // A young one may have got its limit since.
            if self.cgroups.get(&serial).is_some_and(|ancestor| {
                ancestor.latest().is_none_or(|latest| {
                    let is_young = latest.time < ancestor.first_seen + YOUNG_AGE;
                    is_stale(latest) || (is_young && latest.time + MAX_ANCESTOR_AGE < now)
                })
            }) {
                self.read(serial, now);
            }
            let latest = self.cgroups.get(&serial).and_then(TrackedCgroup::latest);
            ancestors.push(latest.map(|reading| reading.own).unwrap_or_default());
        }
        ancestors
    }

    /// Updates the latest reading of a cgroup, and removes the cgroup if it has gone.
    fn read(&mut self, serial: Serial, now: MonotonicNs) {
        self.read_files(serial, now, true);
    }

    /// Does what [`Self::read`] does. Unless `is_full`, it may leave the quiet counters as they were.
    fn read_files(&mut self, serial: Serial, now: MonotonicNs, is_full: bool) {
        let Some(cgroup) = self.cgroups.get_mut(&serial) else { return };
        let path = cgroup.identity.path.clone();
        let Identity { id, is_primary, .. } = cgroup.identity;
        let procfs = &self.scope.procfs;
        if *path == *b"/" {
            let own = host_totals::read(procfs);
            return cgroup.set_latest(Reading { time: now, own, ..Reading::default() }, None);
        }

        let home = self.services.as_ref().filter(|_| !is_primary);
        let home = home.unwrap_or(&self.scope.hierarchy);
        let searches = cgroup.begin_search(now);
        let earlier = cgroup.latest().filter(|_| !is_full).map(|latest| latest.own);
        let files = &mut cgroup.files;
        let mut values =
            files.read(&path, &self.controllers, &mut self.reader, searches, earlier.as_ref());
        if searches && files.find_by_member(&path, &self.controllers, home, procfs) {
            values = files.read(&path, &self.controllers, &mut self.reader, true, None);
        }

        let is_doubtful =
            values.has_opened || values.has_failed || values.counters == Counters::default();
        let id_now = if is_doubtful { home.key_at(&path) } else { Some(id) };
        // A record comes before its cgroup's directory is visible.
        let is_unborn = id_now.is_none() && now < cgroup.first_seen + FIRST_POLL_AGE / 2;
        let is_gone = id_now != Some(id) && !is_unborn;
        let is_of_successor = is_gone && id_now.is_some() && values.has_opened;
        if !is_of_successor && values.counters != Counters::default() {
            let ancestors = self.read_ancestors(&path, now);
            let reading =
                Reading { time: now, own: values.counters, ancestors, is_at_creation: false };
            self.set_latest(serial, reading, values.has_failed || is_gone);
        }
        if is_gone {
            self.remove(serial);
        } else if searches {
            self.watch_events(serial);
            self.watch_processes(serial);
        }
    }

    fn set_latest(&mut self, serial: Serial, mut reading: Reading, is_partial: bool) {
        let Some(cgroup) = self.cgroups.get_mut(&serial) else { return };
        if let Some(earlier) = cgroup.latest().filter(|_| is_partial) {
            reading.complete_from(earlier);
        }
        cgroup.set_latest(reading, self.throttling.as_deref());
    }

    /// Ends a cgroup's interval at its latest reading.
    fn report(&mut self, serial: Serial) {
        self.unsent.extend(self.cgroups.get_mut(&serial).and_then(TrackedCgroup::end_interval));
    }

    fn send(&mut self) {
        for intervals in self.unsent.chunks(MAX_INTERVALS_PER_MESSAGE) {
            let time = intervals.iter().map(|interval| interval.span.to).max().unwrap_or_default();
            self.sender.send(time, Observation::Counters(intervals.to_vec()));
        }
        self.unsent = Vec::new();
    }
}
