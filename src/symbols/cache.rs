//! Parsed tables, kept within a budget and only while they are in use.

use super::elf::Elf;
use crate::clock::{self, SECOND};
use crate::sys::{Status, lock};
use foldhash::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

const LONGEST_IDLE: u64 = 30 * SECOND;
/// What an entry costs beside its table, which bounds the count of empty ones.
const OVERHEAD: usize = 8 << 10;

pub trait Weighed {
    fn memory(&self) -> usize;
}

/// Equal for files with equal contents. A build id alone is not, since anyone can copy one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Contents {
    build_id: Vec<u8>,
    file: (u64, u64, i64, i64),
    /// Left out beside a build id, so that the containers of one image share a table though each has its own overlay.
    holding: u64,
}

impl Contents {
    pub fn new(elf: &Elf, status: &Status, holding: u64) -> Self {
        Self {
            build_id: elf.build_id.clone(),
            file: (status.inode, status.size, status.modified, status.changed),
            holding: if elf.build_id.is_empty() { holding } else { 0 },
        }
    }
}

#[derive(Debug)]
pub struct Cached<V> {
    value: V,
    used: AtomicU64,
}

impl<V> Cached<V> {
    pub fn new(value: V) -> Arc<Self> {
        Arc::new(Self { value, used: clock::now().into() })
    }

    pub fn get(&self) -> &V {
        self.used.store(clock::now(), Relaxed);
        &self.value
    }
}

pub struct Cache<V> {
    budget: usize,
    entries: Mutex<HashMap<Contents, Arc<Cached<V>>>>,
}

impl<V: Weighed> Cache<V> {
    pub fn new(budget: usize) -> Self {
        Self { budget, entries: Mutex::default() }
    }

    /// No lock is held during `load`, which may hang.
    pub fn get_or_load(&self, key: Contents, load: impl FnOnce() -> V) -> Arc<Cached<V>> {
        if let Some(found) = lock(&self.entries).get(&key) {
            return found.clone();
        }
        let loaded = Cached::new(load());
        let mut entries = lock(&self.entries);
        let weight = |entry: &Cached<V>| entry.value.memory() + OVERHEAD;
        let mut total =
            entries.values().map(|entry| weight(entry)).sum::<usize>() + weight(&loaded);
        while total > self.budget {
            let oldest = entries
                .iter()
                .min_by_key(|(_, entry)| entry.used.load(Relaxed))
                .map(|(key, _)| key.clone());
            let Some(evicted) = oldest.and_then(|key| entries.remove(&key)) else { break };
            total -= weight(&evicted);
        }
        entries.insert(key, loaded.clone());
        loaded
    }

    /// Gives whether anything went.
    pub fn expire(&self, now: u64) -> bool {
        lock(&self.entries)
            .extract_if(|_, entry| entry.used.load(Relaxed) + LONGEST_IDLE < now)
            .count()
            > 0
    }
}
