//! The unwind tables that are in memory. The writer looks them up, and workers load them.

use super::cfi::Cfi;
use super::{Blocked, Prerequisite};
use crate::binaries::{Cache, Cached, OpenBinary, PinnedBinary};
use crate::model::MonotonicNs;
use crate::util::lock;
use foldhash::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

const CACHE_BUDGET_BYTES: usize = 128 << 20;
/// How long after a load was requested it is requested again. The pool may have dropped the job.
const RETRY_AFTER: Duration = Duration::from_secs(90);

enum TableState {
    /// A load was requested at this time.
    Loading(MonotonicNs),
    /// The cache owns the table, and may have evicted it.
    Cached(Weak<Cached<Cfi>>),
    Unreadable,
}

struct Entry {
    /// The entry is removed when this binary is no longer pinned.
    binary: Weak<PinnedBinary>,
    state: TableState,
}

/// The table of each binary that stacks have passed through, or the state of loading it.
pub struct UnwindTables {
    cache: Cache<Cfi>,
    /// By the binaries' content hashes.
    entries: Mutex<HashMap<u64, Entry>>,
}

impl Default for UnwindTables {
    fn default() -> Self {
        Self { cache: Cache::new(CACHE_BUDGET_BYTES), entries: Mutex::default() }
    }
}

impl UnwindTables {
    /// Returns a binary's table, or `None` if it cannot be read. It does no I/O.
    pub(super) fn get(
        &self,
        binary: &Arc<PinnedBinary>,
        now: MonotonicNs,
    ) -> Result<Option<Arc<Cached<Cfi>>>, Blocked> {
        let mut entries = lock(&self.entries);
        match entries.get(&binary.content_hash()).map(|entry| &entry.state) {
            Some(TableState::Unreadable) => return Ok(None),
            Some(TableState::Loading(since)) if now < *since + RETRY_AFTER => {
                return Err(Blocked::TableLoading);
            }
            Some(TableState::Cached(table)) => {
                if let Some(table) = table.upgrade() {
                    return Ok(Some(table));
                }
            }
            Some(TableState::Loading(_)) | None => {}
        }
        let entry = Entry { binary: Arc::downgrade(binary), state: TableState::Loading(now) };
        entries.insert(binary.content_hash(), entry);
        Err(Blocked::Needs(Prerequisite::UnwindTable { binary: binary.clone(), since: now }))
    }

    /// Reads a binary's table for samples from `since` on. This may hang, so it is for workers.
    pub fn load(&self, binary: &Arc<PinnedBinary>, since: MonotonicNs) {
        let state = match binary.open(since) {
            Ok(OpenBinary { file, elf, cache_key }) => TableState::Cached(Arc::downgrade(
                &self.cache.get_or_load(cache_key, || Cfi::load(&elf, &file)),
            )),
            Err(error) => {
                log::debug!("cannot read an unwind table: {}", error.describe());
                TableState::Unreadable
            }
        };
        lock(&self.entries)
            .insert(binary.content_hash(), Entry { binary: Arc::downgrade(binary), state });
    }

    /// Evicts the tables that have been idle, and returns whether there were any.
    pub fn evict_idle(&self, now: MonotonicNs) -> bool {
        lock(&self.entries).retain(|_, entry| entry.binary.strong_count() > 0);
        self.cache.evict_idle(now)
    }
}
