//! A cache of tables that were parsed from binaries, within a budget and only while they are used.

use crate::model::{MonotonicNs, UnixNs};
use crate::sys::{FileStat, clock};
use crate::util::lock;
use foldhash::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const MAX_IDLE_TIME: Duration = Duration::from_secs(30);
/// What an entry counts as beside its table, which bounds the number of empty ones.
const ENTRY_OVERHEAD_BYTES: usize = 8 << 10;

/// A table whose memory is counted against the budget of a [`Cache`].
pub trait HeapSize {
    /// Returns the bytes that it has allocated.
    fn heap_size(&self) -> usize;
}

/// What identifies the contents of a binary. A build id alone does not, since anyone can copy one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CacheKey {
    build_id: Vec<u8>,
    inode: u64,
    size: u64,
    mtime: UnixNs,
    ctime: UnixNs,
    /// Left out if there is a build id. The containers of one image then share a table, although
    /// each has an overlay with a device number of its own.
    content_hash: Option<u64>,
}

impl CacheKey {
    /// Creates the key of a file. `content_hash` counts only if `build_id` is empty.
    pub fn new(build_id: &[u8], stat: &FileStat, content_hash: u64) -> Self {
        let FileStat { inode, size, mtime, ctime, .. } = *stat;
        let content_hash = build_id.is_empty().then_some(content_hash);
        Self { build_id: build_id.into(), inode, size, mtime, ctime, content_hash }
    }
}

/// A table in a [`Cache`], with the time of its last use.
#[derive(Debug)]
pub struct Cached<V> {
    value: V,
    last_used_ns: AtomicU64,
}

impl<V> Cached<V> {
    /// Returns the table, and notes that it was used at `now`.
    pub fn get(&self, now: MonotonicNs) -> &V {
        self.last_used_ns.fetch_max(now.0, Relaxed);
        &self.value
    }

    fn last_used(&self) -> MonotonicNs {
        MonotonicNs(self.last_used_ns.load(Relaxed))
    }
}

/// A cache that threads share. Over its budget, it evicts what was used least recently.
pub struct Cache<V> {
    budget_bytes: usize,
    entries: Mutex<HashMap<CacheKey, Arc<Cached<V>>>>,
}

impl<V: HeapSize> Cache<V> {
    /// Creates an empty cache.
    pub fn new(budget_bytes: usize) -> Self {
        Self { budget_bytes, entries: Mutex::default() }
    }

    /// Returns the table for `key`, which `load` makes if it is missing.
    ///
    /// No lock is held during `load`, because that may hang.
    pub fn get_or_load(&self, key: CacheKey, load: impl FnOnce() -> V) -> Arc<Cached<V>> {
        if let Some(cached) = lock(&self.entries).get(&key) {
            return cached.clone();
        }
        let value = load();
        let loaded = Arc::new(Cached { value, last_used_ns: clock::now().0.into() });
        let size_of = |cached: &Arc<Cached<V>>| cached.value.heap_size() + ENTRY_OVERHEAD_BYTES;
        let mut entries = lock(&self.entries);
        let mut total_bytes = entries.values().map(size_of).sum::<usize>() + size_of(&loaded);
        while total_bytes > self.budget_bytes {
            let oldest = entries
                .iter()
                .min_by_key(|(_, cached)| cached.last_used())
                .map(|(key, _)| key.clone());
            let Some(evicted) = oldest.and_then(|key| entries.remove(&key)) else { break };
            total_bytes -= size_of(&evicted);
        }
        entries.insert(key, loaded.clone());
        loaded
    }

    /// Evicts the tables that have not been used for 30 s, and returns whether there were any.
    pub fn evict_idle(&self, now: MonotonicNs) -> bool {
        lock(&self.entries).extract_if(|_, cached| cached.last_used() + MAX_IDLE_TIME < now).count()
            > 0
    }
}
