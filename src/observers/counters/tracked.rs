//! The cgroups whose counters are read, and when each is read and reported.

use super::files::{CgroupFiles, FileReader, HeldFile};
use super::init_process::InitProcess;
use super::reading::{Reading, throttling_of};
use super::{Controllers, host_totals, parse};
use crate::error::{Result, ResultExt};
use crate::host::{CgroupSource, Hierarchy};
use crate::model::{
    CgroupInterval, CgroupKey, Counter, CounterKind, Counters, MonotonicNs, Observation, TimeSpan,
    id_types, is_at_or_below,
};
use crate::observers::throttling::ThrottleTable;
use crate::observers::{NewCgroup, ObservationSender, Scope};
use crate::pipeline::TargetFilter;
use crate::sys::clock;
use crate::util::Dropped;
use foldhash::HashMap;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

const MAX_CGROUPS: usize = 10_000;
/// Deeper cgroups are counted only within their ancestors.
const MAX_DEPTH: usize = 16;
/// A new cgroup is read at this age, and then at four times each earlier one while it is young.
const FIRST_POLL_AGE: Duration = Duration::from_millis(30);
const YOUNG_AGE: Duration = Duration::from_secs(8);
/// How often a young cgroup is read at least, where nothing will tell that it has emptied.
const UNWATCHED_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A cgroup that empties again and again is reported no more often than this.
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// An ancestor's reading is used for this long.
const MAX_ANCESTOR_AGE: Duration = Duration::from_millis(50);
/// The least time over which the share of throttling is worked out. It is two usual periods.
const MIN_THROTTLING_SPAN: Duration = Duration::from_millis(200);
/// How often all files are read, and the hierarchy is walked although records come.
const FULL_SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// How often an old cgroup's missing files and first process are looked for.
const SEARCH_INTERVAL: Duration = Duration::from_secs(300);
const MAX_INTERVALS_PER_MESSAGE: usize = 1000;
/// The bit of a notice's token that is set for a process, and clear for `cgroup.events`.
const PROCESS_BIT: u64 = 1 << 63;

id_types! {
    /// A tracked cgroup. A parent's is lower than its children's.
    Serial(u64);
}

/// One cgroup, from when it is found until it is gone.
struct Tracked {
    path: Arc<[u8]>,
    /// Its id in its own hierarchy, which tells it from a later cgroup with its path.
    id: CgroupKey,
    /// Whether that is the hierarchy whose ids samples carry.
    is_primary: bool,
    /// False for an ancestor of the target, which is read only for its limits.
    is_reported: bool,
    first_seen: MonotonicNs,
    is_older_than_run: bool,
    files: CgroupFiles,
    next_search: MonotonicNs,
    /// The reading at which the next interval starts.
    reported: Option<Reading>,
    latest: Option<Reading>,
    /// The reading from which the next share of throttling is worked out.
    throttling_since: Option<Reading>,
    /// `cgroup.events`, which gives a notice when the cgroup fills or empties.
    events: Option<HeldFile>,
    is_empty: bool,
    init: Option<InitProcess>,
}

/// All cgroups that are read, with the intervals that have yet to be sent.
pub struct TrackedCgroups {
    scope: Scope,
    controllers: Controllers,
    /// On cgroup v1, the hierarchy in which systemd keeps the services that the primary one lacks.
    services: Option<Hierarchy>,
    /// For a target of processes, the paths of their cgroups.
    process_cgroups: Vec<Box<[u8]>>,
    reader: FileReader,
    cgroups: BTreeMap<Serial, Tracked>,
    by_path: HashMap<Arc<[u8]>, Serial>,
    by_key: HashMap<CgroupKey, Serial>,
    last_serial: Serial,
    polls: BTreeSet<(MonotonicNs, Serial)>,
    notices: Epoll,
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
            notices: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).context("cannot make an epoll")?,
            last_walk: None,
            last_full_sweep: None,
            throttling,
            unsent: Vec::new(),
            sender,
        })
    }

    /// Returns the descriptor that is readable when [`Self::handle_notices`] has work.
    pub fn notices_fd(&self) -> BorrowedFd<'_> {
        self.notices.0.as_fd()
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
        if is_reported && let Some(serial) = self.add(path, key, true, true, Some(time)) {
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
            let is_watched = cgroup.events.is_some() || cgroup.init.is_some();
            let delay = if is_watched { 3 * age } else { UNWATCHED_POLL_INTERVAL.min(3 * age) };
            let has_poll = self.polls.iter().take(MAX_DEPTH).any(|&(_, other)| other == serial);
            if age + delay < YOUNG_AGE && !has_poll {
                self.polls.insert((now + delay.max(FIRST_POLL_AGE), serial));
            }
            if cgroup.is_empty {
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
        let path = self.by_key.get(&key).map(|serial| self.cgroups[serial].path.clone());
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

    /// Reads the cgroups that have emptied, or whose first process has exited.
    pub fn handle_notices(&mut self) {
        let mut notices = [EpollEvent::empty(); 64];
        let count = self.notices.wait(&mut notices, EpollTimeout::ZERO).unwrap_or(0);
        for token in notices[..count].iter().map(EpollEvent::data) {
            let serial = Serial(token & !PROCESS_BIT);
            let Some(cgroup) = self.cgroups.get_mut(&serial) else { continue };
            let now = clock::now();
            if token & PROCESS_BIT != 0 {
                let status = cgroup.init.take().and_then(|init| init.exit_status());
                if let Some(status) = status.filter(|_| cgroup.is_primary) {
                    self.sender.send(now, Observation::ContainerExit { cgroup: cgroup.id, status });
                }
            } else if now < cgroup.first_seen + YOUNG_AGE && cgroup.is_empty {
                // Its first process has come, and may be gone before the next poll.
                self.read_events(serial);
                self.polls.insert((now + FIRST_POLL_AGE, serial));
                continue;
            } else if !self.read_events(serial) {
                continue;
            }
            self.read(serial, now);
            let reported = self.cgroups.get(&serial).and_then(|cgroup| cgroup.reported.as_ref());
            if reported.is_some_and(|it| it.is_at_creation || now >= it.time + MIN_REPORT_INTERVAL)
            {
                self.report(serial);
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
                self.add(path, id, is_primary, is_reported, self.last_walk);
            }
        }
    }

    /// Adds a cgroup and returns it, unless it is known or there is no room.
    fn add(
        &mut self,
        path: Arc<[u8]>,
        id: CgroupKey,
        is_primary: bool,
        is_reported: bool,
        created: Option<MonotonicNs>,
    ) -> Option<Serial> {
        if let Some(&known) = self.by_path.get(&path) {
            let cgroup = &self.cgroups[&known];
            if cgroup.is_primary == is_primary && cgroup.id >= id {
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
        let reported = created.map(|time| Reading {
            time,
            own: Counters::default(),
            ancestors: self.read_ancestors(&path, clock::now()),
            is_at_creation: true,
        });
        self.last_serial.0 += 1;
        let serial = self.last_serial;
        self.by_path.insert(path.clone(), serial);
        if is_primary {
            self.by_key.insert(id, serial);
        }
        let cgroup = Tracked {
            path,
            id,
            is_primary,
            is_reported,
            first_seen: created.unwrap_or_else(clock::now),
            is_older_than_run: created.is_none(),
            files: CgroupFiles::default(),
            next_search: MonotonicNs::ZERO,
            throttling_since: reported.clone(),
            reported,
            latest: None,
            events: None,
            is_empty: false,
            init: None,
        };
        self.cgroups.insert(serial, cgroup);
        Some(serial)
    }

    /// Reports what was last read of a cgroup that has gone, and forgets it.
    fn remove(&mut self, serial: Serial) {
        self.report(serial);
        let Some(cgroup) = self.cgroups.remove(&serial) else { return };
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
        let Some(cgroup) = self.cgroups.get_mut(&serial).filter(|it| it.events.is_none()) else {
            return;
        };
        let file = self.controllers.v2().map(|v2| v2.open_file(&cgroup.path, "cgroup.events"));
        let event = EpollEvent::new(EpollFlags::EPOLLPRI, serial.0);
        cgroup.events = file
            .and_then(|file| self.reader.hold(file.ok()?))
            .filter(|held| self.notices.add(&held.file, event).is_ok());
        self.read_events(serial);
    }

    /// Reads a cgroup's `cgroup.events`, which clears its notice. Returns whether it is empty.
    fn read_events(&mut self, serial: Serial) -> bool {
        let Some(cgroup) = self.cgroups.get_mut(&serial) else { return false };
        let Some(events) = &cgroup.events else { return false };
        match self.reader.read(&events.file) {
            Some(text) => {
                let was_empty = cgroup.is_empty;
                cgroup.is_empty = parse::keyed(text, "populated") == Some(0);
                // Its first process may lead to its directories in other hierarchies.
                if was_empty && !cgroup.is_empty {
                    cgroup.next_search = MonotonicNs::ZERO;
                }
            }
            None => {
                cgroup.events = None;
                cgroup.is_empty = true;
            }
        }
        cgroup.is_empty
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
                ancestor.latest.as_ref().is_none_or(|latest| {
                    let is_young = latest.time < ancestor.first_seen + YOUNG_AGE;
                    is_stale(latest) || (is_young && latest.time + MAX_ANCESTOR_AGE < now)
                })
            }) {
                self.read(serial, now);
            }
            let latest = self.cgroups.get(&serial).and_then(|ancestor| ancestor.latest.as_ref());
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
        let path = cgroup.path.clone();
        let procfs = &self.scope.procfs;
        if *path == *b"/" {
            let own = host_totals::read(procfs);
            cgroup.latest = Some(Reading { time: now, own, ..Reading::default() });
            return;
        }

        let home = self.services.as_ref().filter(|_| !cgroup.is_primary);
        let home = home.unwrap_or(&self.scope.hierarchy);
        let searches = now >= cgroup.next_search;
        let earlier = cgroup.latest.as_ref().filter(|_| !is_full).map(|latest| &latest.own);
        let mut values =
            cgroup.files.read(&path, &self.controllers, &mut self.reader, searches, earlier);
        if searches {
            // A runtime makes a container's directories and its first process one after the other.
            let is_young = !cgroup.is_older_than_run && now < cgroup.first_seen + YOUNG_AGE;
            cgroup.next_search = now + if is_young { Duration::ZERO } else { SEARCH_INTERVAL };
            if cgroup.files.find_by_member(&path, &self.controllers, home, procfs) {
                values = cgroup.files.read(&path, &self.controllers, &mut self.reader, true, None);
            }
            if cgroup.init.is_none() && cgroup.is_reported && procfs.is_own_pid_ns() {
                let event = EpollEvent::new(EpollFlags::EPOLLIN, serial.0 | PROCESS_BIT);
                cgroup.init = InitProcess::find(&path, home, procfs)
                    .filter(|_| self.reader.has_room())
                    .filter(|init| self.notices.add(init, event).is_ok());
            }
        }

        let is_doubtful =
            values.has_opened || values.has_failed || values.counters == Counters::default();
        let id_now = if is_doubtful { home.key_at(&path) } else { Some(cgroup.id) };
        // A record comes before its cgroup's directory is visible.
        let is_unborn = id_now.is_none() && now < cgroup.first_seen + FIRST_POLL_AGE / 2;
        let is_gone = id_now != Some(cgroup.id) && !is_unborn;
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
        }
    }

    fn set_latest(&mut self, serial: Serial, mut reading: Reading, is_partial: bool) {
        let Some(cgroup) = self.cgroups.get_mut(&serial) else { return };
        if let Some(earlier) = cgroup.latest.as_ref().filter(|_| is_partial) {
            reading.complete_from(earlier);
        }
        if let Some(table) = self.throttling.as_ref().filter(|_| cgroup.is_primary) {
            let since = cgroup.throttling_since.get_or_insert_with(|| reading.clone());
            let is_long_enough = reading.time >= since.time + MIN_THROTTLING_SPAN;
            if is_long_enough || cgroup.latest.is_none() {
                table.set(cgroup.id, Some(throttling_of(&reading.since(since))));
            }
            if is_long_enough {
                *since = reading.clone();
            }
        }
        cgroup.latest = Some(reading);
    }

    /// Ends a cgroup's interval at its latest reading. An empty one that did nothing is left out.
    fn report(&mut self, serial: Serial) {
        let Some(cgroup) = self.cgroups.get_mut(&serial) else { return };
        let Some(latest) = &cgroup.latest else { return };
        let Some(earlier) = cgroup.reported.replace(latest.clone()) else { return };
        let counters = latest.since(&earlier);
        let has_grown = |counter: Counter| {
            counter.kind() == CounterKind::Sum
                && !Counter::THROTTLING.contains(&counter)
                && counters.get(counter) > Some(0)
        };
        let is_empty = counters.get(Counter::Pids).map_or(cgroup.is_empty, |pids| pids == 0);
        if cgroup.is_reported
            && latest.time > earlier.time
            && (!is_empty || Counter::ALL.into_iter().any(has_grown))
        {
            self.unsent.push(CgroupInterval {
                key: cgroup.is_primary.then_some(cgroup.id),
                path: cgroup.path.clone(),
                span: TimeSpan::new(earlier.time, latest.time),
                counters,
            });
        }
    }

    fn send(&mut self) {
        for intervals in self.unsent.chunks(MAX_INTERVALS_PER_MESSAGE) {
            let time = intervals.iter().map(|interval| interval.span.to).max().unwrap_or_default();
            self.sender.send(time, Observation::Counters(intervals.to_vec()));
        }
        self.unsent = Vec::new();
    }
}
