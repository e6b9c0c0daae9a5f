//! The thread that reads cgroups' counters: the [`CounterObserver`].
//!
//! It sweeps over all [`TrackedCgroups`] at each interval. A cgroup's files vanish with it, so it is
//! also read while it is young, when it empties, and when its first process exits.
//! The same thread watches for OOM kills, with an [`OomWatch`].

mod cgroup;
mod controllers;
mod files;
mod host_totals;
mod init_process;
mod notices;
mod oom;
mod parse;
mod reading;
mod tracked;

pub use controllers::Controllers;
pub use oom::OomWatch;

use super::throttling::ThrottleTable;
use super::{NewCgroup, ObservationSender, Scope, Stop};
use crate::error::{Result, ResultExt};
use crate::model::{MonotonicNs, Observation};
use crate::sys::{self, clock};
use crossbeam_channel::{Receiver, Sender};
use std::sync::Arc;
use std::time::Duration;
use tracked::TrackedCgroups;

/// The longest interval. Readers look this far beyond a window for the counters that overlap it.
pub const MAX_STATS_INTERVAL: Duration = Duration::from_secs(300);
/// How often the cgroups are read whose throttling the observer of waits wants to know.
const THROTTLING_INTERVAL: Duration = Duration::from_secs(1);

/// The state of the thread.
pub struct CounterObserver {
    interval: Duration,
    cgroups: TrackedCgroups,
    /// `None` without the tracepoint. The counters still count the kills.
    oom: Option<OomWatch>,
    new_cgroups: Receiver<NewCgroup>,
    sender: ObservationSender,
    has_waits: bool,
}

impl CounterObserver {
    /// Finds the controllers, and starts to watch for OOM kills.
    pub(super) fn open(
        scope: &Scope,
        interval: Duration,
        sender: ObservationSender,
        new_cgroups: Receiver<NewCgroup>,
        throttling: Option<Arc<ThrottleTable>>,
    ) -> Result<Self> {
        Ok(Self {
            interval,
            has_waits: throttling.is_some(),
            cgroups: TrackedCgroups::new(scope, sender.clone(), throttling)?,
            oom: OomWatch::open(scope).ok_or_debug("cannot watch for OOM kills"),
            new_cgroups,
            sender,
        })
    }

    /// Runs until it is stopped. It drops `starting` after the first reading.
    pub(super) fn run(mut self, starting: Sender<()>, stop: Stop) {
        sys::raise_thread_priority();
        self.cgroups.sweep(clock::now(), false);
        drop(starting);
        let mut next_sweep = clock::now() + self.interval;
        let mut next_throttling = if self.has_waits { clock::now() } else { MonotonicNs::MAX };
        while !stop.is_requested() {
            let deadline = next_sweep.min(next_throttling).min(self.cgroups.next_poll());
            let fds = [Some(self.cgroups.notices_fd()), self.oom.as_ref().map(OomWatch::fd)];
            let [has_notices, has_kills] = stop.waker.wait(fds, deadline).readable;
            self.add_new_cgroups();
            if has_kills {
                self.send_kills();
            }
            if has_notices {
                self.cgroups.handle_notices();
            }
            let now = clock::now();
            self.cgroups.poll_due(now);
            if now >= next_sweep {
                self.cgroups.sweep(now, false);
                if let Some(oom) = &mut self.oom {
                    oom.follow_online_cpus();
                }
                next_sweep = (next_sweep + self.interval).max(now + self.interval / 2);
            }
            if now >= next_throttling {
                self.cgroups.poll_throttled(now);
                next_throttling = now + THROTTLING_INTERVAL;
            }
        }
        self.add_new_cgroups();
        self.send_kills();
        self.cgroups.handle_notices();
        self.cgroups.sweep(clock::now(), true);
        drop(stop);
    }

    fn add_new_cgroups(&mut self) {
        for cgroup in self.new_cgroups.try_iter() {
            self.cgroups.add_new(cgroup);
        }
    }

    fn send_kills(&mut self) {
        for (time, kill) in self.oom.iter_mut().flat_map(OomWatch::take_kills) {
            // The counter of kills is then of the same instant, and the cgroup may soon be gone.
            self.cgroups.read_with_ancestors(kill.victim.cgroup);
            self.sender.send(time, Observation::OomKill(kill));
        }
    }
}
