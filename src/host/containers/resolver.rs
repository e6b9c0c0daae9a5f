//! When to look for containers' names.
//!
//! Some of a runtime's files come only after the cgroup, and all may go with the container. So the
//! [`ContainerResolver`] tries at once, and then at intervals that double.

use super::{Bundle, Runtimes};
use crate::model::{CgroupKey, ContainerMetadata, MonotonicNs, ParsedCgroupPath, WorkloadKind};
use crate::util::text;
use std::time::Duration;

/// Attempts fall on multiples of this, so that many share a wakeup.
const RETRY_GRID: Duration = Duration::from_millis(20);
/// How long after a cgroup's creation its container is still looked for.
const METADATA_RETRY_LIMIT: Duration = Duration::from_secs(70);
/// The same after its removal. The kubelet can make its link a moment after a container has gone.
const RETRY_LIMIT_AFTER_REMOVAL: Duration = Duration::from_secs(2);
/// How long bundles are scanned after a sign that a container is starting.
pub const BUNDLE_WATCH_PERIOD: Duration = Duration::from_secs(10);
/// How long after such a sign a bundle that has no file yet is polled quickly.
///
/// runc's state exists only while its container does, which can be a few milliseconds.
const EAGER_PERIOD: Duration = Duration::from_millis(200);
/// The interval of those polls.
const EAGER_INTERVAL: Duration = Duration::from_millis(1);
const MAX_PENDING_CGROUPS: usize = 4096;

/// A cgroup, with what is now known about the container whose root it is.
pub struct Resolved {
    pub key: CgroupKey,
    pub metadata: ContainerMetadata,
}

/// A container's cgroup whose metadata is not complete.
struct PendingCgroup {
    key: CgroupKey,
    path: String,
    parsed: ParsedCgroupPath,
    /// What has been reported about it.
    reported: ContainerMetadata,
    since: MonotonicNs,
    next_attempt: MonotonicNs,
    deadline: MonotonicNs,
}

/// A bundle whose cgroup has not been seen. containerd writes its file before the cgroup exists.
struct UnmatchedBundle {
    bundle: Bundle,
    found: MonotonicNs,
}

/// Returns the time of the next attempt at something that began at `since`.
fn next_attempt(since: MonotonicNs, now: MonotonicNs) -> MonotonicNs {
    (now + now.since(since).max(RETRY_GRID / 2)).round_up_to(RETRY_GRID)
}

/// The schedule of lookups in the runtimes' files.
pub struct ContainerResolver {
    runtimes: Runtimes,
    pending: Vec<PendingCgroup>,
    unmatched_bundles: Vec<UnmatchedBundle>,
    /// When there was last a sign that a container is starting.
    last_activity: MonotonicNs,
    next_bundle_scan: MonotonicNs,
}

impl ContainerResolver {
    /// Creates a resolver with nothing to do.
    pub fn new(runtimes: Runtimes) -> Self {
        Self {
            runtimes,
            pending: Vec::new(),
            unmatched_bundles: Vec::new(),
            last_activity: MonotonicNs::ZERO,
            next_bundle_scan: MonotonicNs::MAX,
        }
    }

    /// Starts to look for a cgroup's container, if its path says that it is the root of one.
    pub fn add(&mut self, key: CgroupKey, path: &[u8], since: MonotonicNs) {
        let path = text::from_bytes(path).into_owned();
        let parsed = ParsedCgroupPath::parse(&path);
        if parsed.kind != WorkloadKind::Container || parsed.root_path_len != path.len() {
            return;
        }
        if self.pending.len() >= MAX_PENDING_CGROUPS {
            log::debug!(
                "too many containers lack their names, so the oldest are no longer looked for"
            );
            crate::util::Dropped::ContainerLookup.add(MAX_PENDING_CGROUPS / 4);
            self.pending.drain(..MAX_PENDING_CGROUPS / 4);
        }
        self.pending.push(PendingCgroup {
            key,
            path,
            parsed,
            reported: ContainerMetadata::default(),
            since,
            next_attempt: MonotonicNs::ZERO,
            deadline: since + METADATA_RETRY_LIMIT,
        });
    }

    /// Shortens the search for the container of a cgroup that has been removed.
    pub fn on_removed(&mut self, key: CgroupKey, now: MonotonicNs) {
        for pending in self.pending.iter_mut().filter(|pending| pending.key == key) {
            pending.deadline = pending.deadline.min(now + RETRY_LIMIT_AFTER_REMOVAL);
        }
    }

    /// Returns the exit status of a container that has ended, if its runtime's files still have it.
    pub fn exit_status(&self, id: &str) -> Option<u8> {
        self.runtimes.exit_status(id)
    }

    /// Starts to scan the bundles, because a cgroup or a namespace has been created.
    pub fn on_container_activity(&mut self, now: MonotonicNs) {
        self.last_activity = now;
        self.rescan_bundles();
    }

    /// Makes the next [`Self::poll`] scan the bundles.
    pub fn rescan_bundles(&mut self) {
        self.next_bundle_scan = MonotonicNs::ZERO;
    }

    /// Returns when [`Self::poll`] next has something to do.
    pub fn next_due(&self) -> MonotonicNs {
        self.pending
            .iter()
            .map(|pending| pending.next_attempt)
            .fold(self.next_bundle_scan, Ord::min)
    }

    /// Makes the attempts that are due by `due_by`, and returns the containers of which more is
    /// now known. `find_cgroup` returns the cgroup of a bundle.
    pub fn poll(
        &mut self,
        now: MonotonicNs,
        due_by: MonotonicNs,
        find_cgroup: impl Fn(&Bundle) -> Option<CgroupKey>,
    ) -> Vec<Resolved> {
        let mut resolved = Vec::new();
        self.poll_pending(now, due_by, &mut resolved);
        if self.next_bundle_scan <= due_by {
            self.poll_bundles(now, find_cgroup, &mut resolved);
        }
        resolved
    }

    fn poll_pending(
        &mut self,
        now: MonotonicNs,
        due_by: MonotonicNs,
        resolved: &mut Vec<Resolved>,
    ) {
        self.pending.retain_mut(|pending| {
            if pending.next_attempt > due_by {
                return true;
            }
            let mut metadata = pending.reported.clone();
            if metadata.id.is_empty() {
                metadata.id = pending.parsed.id.clone().unwrap_or_default();
                metadata.runtime = pending.parsed.runtime.unwrap_or_default().into();
            }
            let is_complete =
                self.runtimes.fill_metadata(&pending.path, &pending.parsed, &mut metadata);
            if metadata != pending.reported {
                pending.reported = metadata.clone();
                resolved.push(Resolved { key: pending.key, metadata });
            }
            pending.next_attempt = next_attempt(pending.since, now);
            let is_out_of_time = pending.next_attempt >= pending.deadline;
            if is_out_of_time && !is_complete {
                log::debug!("no runtime's files name the container in {}", pending.path);
            }
            !is_complete && !is_out_of_time
        });
    }

    fn poll_bundles(
        &mut self,
        now: MonotonicNs,
        find_cgroup: impl Fn(&Bundle) -> Option<CgroupKey>,
        resolved: &mut Vec<Resolved>,
    ) {
        let scan = self.runtimes.scan_bundles();
        self.unmatched_bundles
            .extend(scan.changed.into_iter().map(|bundle| UnmatchedBundle { bundle, found: now }));
        self.unmatched_bundles.retain(|UnmatchedBundle { bundle, found }| {
            match find_cgroup(bundle) {
                Some(key) => {
                    resolved.push(Resolved { key, metadata: bundle.metadata.clone() });
                    false
                }
                None => now < *found + BUNDLE_WATCH_PERIOD,
            }
        });
        let since_activity = now.since(self.last_activity);
        self.next_bundle_scan = if since_activity < EAGER_PERIOD && scan.has_unwritten {
            now + EAGER_INTERVAL
        } else if since_activity < BUNDLE_WATCH_PERIOD {
            next_attempt(self.last_activity, now)
        } else {
            MonotonicNs::MAX
        };
    }
}
