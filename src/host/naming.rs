//! When to look for containers' names. Some files come only after the cgroup, and all may go with it.

use super::runtimes::{Bundle, Runtimes};
use crate::clock::{MILLISECOND, SECOND};
use crate::format::entries::Container;
use crate::text;
use crate::track::{Class, Kind, classify};

const FIRST_RETRY: u64 = 20 * MILLISECOND;
const GIVE_UP: u64 = 70 * SECOND;
/// How long after a sign of a new container each exec makes the bundles worth another look.
pub const WATCH_BUNDLES: u64 = 10 * SECOND;
/// runc's state exists only while its container does, which can be a few milliseconds. Its folder comes first.
const EAGER_RETRY: u64 = MILLISECOND;
const EAGER_FOR: u64 = 200 * MILLISECOND;
const MOST_PENDING: usize = 4096;

struct Pending {
    key: u64,
    path: String,
    class: Class,
    container: Container,
    since: u64,
    next_try: u64,
    give_up: u64,
}

/// The wait doubles with the age. Tries fall on a grid, so that many share a wakeup.
fn next_try(since: u64, now: u64) -> u64 {
    (now + now.saturating_sub(since).max(FIRST_RETRY / 2)).next_multiple_of(FIRST_RETRY)
}

pub struct Namer {
    runtimes: Runtimes,
    pending: Vec<Pending>,
    /// With the time at which each was found. containerd writes its file before the cgroup exists.
    unplaced: Vec<(Bundle, u64)>,
    last_sign: u64,
    next_bundle_scan: u64,
}

impl Namer {
    pub fn new(runtimes: Runtimes) -> Self {
        Self {
            runtimes,
            pending: Vec::new(),
            unplaced: Vec::new(),
            last_sign: 0,
            next_bundle_scan: u64::MAX,
        }
    }

    /// Starts to look for the name of a cgroup, if its path says that it is the top of a container.
    pub fn add(&mut self, key: u64, path: &[u8], since: u64) {
        let path = text::from_bytes(path).into_owned();
        let class = classify(&path);
        if class.kind == Kind::Container && class.top_length == path.len() {
            if self.pending.len() >= MOST_PENDING {
                self.pending.drain(..MOST_PENDING / 4);
            }
            self.pending.push(Pending {
                key,
                path,
                class,
                container: Container::default(),
                since,
                next_try: 0,
                give_up: since + GIVE_UP,
            });
        }
    }

    /// The kubelet can still make its link a moment after a container has gone.
    pub fn removed(&mut self, key: u64, now: u64) {
        self.pending
            .iter_mut()
            .filter(|pending| pending.key == key)
            .for_each(|pending| pending.give_up = pending.give_up.min(now + 2 * SECOND));
    }

    /// A cgroup or a namespace was made, so a container of plain `runc` or `ctr` may be starting.
    pub fn expect_bundle(&mut self, now: u64) {
        (self.last_sign, self.next_bundle_scan) = (now, 0);
    }

    pub fn rescan_bundles(&mut self) {
        self.next_bundle_scan = 0;
    }

    pub fn next_due(&self) -> u64 {
        self.pending.iter().map(|pending| pending.next_try).fold(self.next_bundle_scan, u64::min)
    }

    /// Does what is due by `horizon`. `place` finds a bundle's cgroup. Gives the cgroups of which more is now known.
    pub fn look(
        &mut self,
        now: u64,
        horizon: u64,
        place: impl Fn(&Bundle) -> Option<u64>,
    ) -> Vec<(u64, Container)> {
        let mut news = Vec::new();
        self.pending.retain_mut(|pending| {
            if pending.next_try > horizon {
                return true;
            }
            let mut container = pending.container.clone();
            if container.id.is_empty() {
                (container.id, container.runtime) = (
                    pending.class.id.clone().unwrap_or_default(),
                    pending.class.runtime.unwrap_or_default().into(),
                );
            }
            let is_complete = self.runtimes.complete(&pending.path, &pending.class, &mut container);
            if container != pending.container {
                news.push((pending.key, container.clone()));
            }
            (pending.container, pending.next_try) = (container, next_try(pending.since, now));
            !is_complete && pending.next_try < pending.give_up
        });
        if self.next_bundle_scan <= horizon {
            self.unplaced
                .extend(self.runtimes.new_bundles().into_iter().map(|bundle| (bundle, now)));
            self.unplaced.retain(|(bundle, found)| match place(bundle) {
                Some(key) => {
                    news.push((key, bundle.container.clone()));
                    false
                }
                None => now < found + WATCH_BUNDLES,
            });
            self.next_bundle_scan = match now.saturating_sub(self.last_sign) {
                ..EAGER_FOR if self.runtimes.has_unwritten_bundle => now + EAGER_RETRY,
                ..WATCH_BUNDLES => next_try(self.last_sign, now),
                _ => u64::MAX,
            };
        }
        news
    }
}
