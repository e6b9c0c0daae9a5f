//! One [`TrackedCgroup`]: its readings, and the intervals between them.

use super::files::CgroupFiles;
use super::notices::Watches;
use super::reading::{Reading, throttling_of};
use crate::model::{CgroupInterval, CgroupKey, Counter, CounterKind, MonotonicNs, TimeSpan};
use crate::observers::throttling::ThrottleTable;
use std::sync::Arc;
use std::time::Duration;

/// A cgroup is read more often up to this age.
pub const YOUNG_AGE: Duration = Duration::from_secs(8);
/// A cgroup that empties again and again is reported no more often than this.
pub const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// The least time over which the share of throttling is worked out. It is two usual periods.
const MIN_THROTTLING_SPAN: Duration = Duration::from_millis(200);
/// How often an old cgroup's missing files and processes are looked for.
const SEARCH_INTERVAL: Duration = Duration::from_secs(300);

/// Which cgroup one is, and why it is read.
pub struct Identity {
    pub path: Arc<[u8]>,
    /// Its id in its own hierarchy, which tells it from a later cgroup with its path.
    pub id: CgroupKey,
    /// Whether that is the hierarchy whose ids samples carry.
    pub is_primary: bool,
    /// False for an ancestor of the target, which is read only for its limits.
    pub is_reported: bool,
}

/// One cgroup, from when it is found until it is gone.
pub struct TrackedCgroup {
    pub identity: Identity,
    pub first_seen: MonotonicNs,
    pub files: CgroupFiles,
    pub watches: Watches,
    is_older_than_run: bool,
    next_search: MonotonicNs,
    /// The reading at which the next interval starts.
    reported: Option<Reading>,
    latest: Option<Reading>,
    /// The reading from which the next share of throttling is worked out.
    throttling_since: Option<Reading>,
}

impl TrackedCgroup {
    /// Creates it. One that was created during the run has the reading `at_creation`.
    pub fn new(identity: Identity, at_creation: Option<Reading>, now: MonotonicNs) -> Self {
        Self {
            identity,
            first_seen: at_creation.as_ref().map_or(now, |reading| reading.time),
            files: CgroupFiles::default(),
            watches: Watches::default(),
            is_older_than_run: at_creation.is_none(),
            next_search: MonotonicNs::ZERO,
            throttling_since: at_creation.clone(),
            reported: at_creation,
            latest: None,
        }
    }

    /// Returns its latest reading.
    pub fn latest(&self) -> Option<&Reading> {
        self.latest.as_ref()
    }

    /// Returns whether its missing files and processes are to be looked for now, and plans the
    /// search after that.
    pub fn begin_search(&mut self, now: MonotonicNs) -> bool {
        let is_due = now >= self.next_search;
        // A runtime makes a container's directories and its first process one after the other.
        let is_young = !self.is_older_than_run && now < self.first_seen + YOUNG_AGE;
        if is_due && !is_young {
            self.next_search = now + SEARCH_INTERVAL;
        }
        is_due
    }

    /// Makes the next search come no later than `time`.
    pub fn search_by(&mut self, time: MonotonicNs) {
        self.next_search = self.next_search.min(time);
    }

    /// Returns whether a notice at `now` may end its interval.
    pub fn may_report(&self, now: MonotonicNs) -> bool {
        let is_old = |last: &Reading| last.is_at_creation || now >= last.time + MIN_REPORT_INTERVAL;
        self.reported.as_ref().is_some_and(is_old)
    }

    /// Sets its latest reading, and tells `table` how it is throttled.
    pub fn set_latest(&mut self, reading: Reading, table: Option<&ThrottleTable>) {
        if let Some(table) = table.filter(|_| self.identity.is_primary) {
            let since = self.throttling_since.get_or_insert_with(|| reading.clone());
            let is_long_enough = reading.time >= since.time + MIN_THROTTLING_SPAN;
            if is_long_enough || self.latest.is_none() {
                table.set(self.identity.id, Some(throttling_of(&reading.since(since))));
            }
            if is_long_enough {
                *since = reading.clone();
            }
        }
        self.latest = Some(reading);
    }

    /// Ends its interval at its latest reading, and returns that unless it was empty throughout.
    pub fn end_interval(&mut self) -> Option<CgroupInterval> {
        let latest = self.latest.as_ref()?;
        let earlier = self.reported.replace(latest.clone())?;
        let counters = latest.since(&earlier);
        let has_grown = |counter: Counter| {
            counter.kind() == CounterKind::Sum
                && !Counter::THROTTLING.contains(&counter)
                && counters.get(counter) > Some(0)
        };
        let is_empty =
            counters.get(Counter::Pids).map_or(self.watches.is_empty(), |pids| pids == 0);
        let is_of_interest = !is_empty || Counter::ALL.into_iter().any(has_grown);
        let Identity { path, id, is_primary, is_reported } = &self.identity;
        (*is_reported && latest.time > earlier.time && is_of_interest).then(|| CgroupInterval {
            key: is_primary.then_some(*id),
            path: path.clone(),
            span: TimeSpan::new(earlier.time, latest.time),
            counters,
        })
    }
}
