//! One thread's [`FrameReader`] for each process that it has read lately, within a budget.

use super::{AttachedProcess, FrameReader};
use crate::model::{MonotonicNs, Pid};
use foldhash::HashMap;
use std::sync::Arc;

/// The budget of all threads together, and the least of each.
const TOTAL_BYTES: usize = 32 << 20;
const MIN_THREAD_BYTES: usize = 4 << 20;
const MAX_READERS: usize = 256;

struct Entry {
    process: Arc<AttachedProcess>,
    reader: Box<dyn FrameReader>,
    last_used: MonotonicNs,
}

/// The readers of one thread. No other thread uses them, so they need no lock.
pub struct Readers {
    entries: HashMap<Pid, Entry>,
    heap_bytes: usize,
    budget_bytes: usize,
    learned_bytes: usize,
}

impl Readers {
    /// Creates it for one of `thread_count` threads.
    pub fn new(thread_count: usize) -> Self {
        let budget_bytes = (TOTAL_BYTES / thread_count.max(1)).max(MIN_THREAD_BYTES);
        Self { entries: HashMap::default(), heap_bytes: 0, budget_bytes, learned_bytes: 0 }
    }

    /// Calls `read` with the reader of a process, and returns its result.
    pub fn with_reader<T>(
        &mut self,
        pid: Pid,
        process: &Arc<AttachedProcess>,
        now: MonotonicNs,
        read: impl FnOnce(&mut dyn FrameReader) -> T,
    ) -> T {
        let known = self.remove(pid).filter(|entry| Arc::ptr_eq(&entry.process, process));
        let mut reader = known.map_or_else(|| process.reader.fresh_copy(), |entry| entry.reader);
        let bytes_before = reader.heap_bytes();
        let result = read(&mut *reader);
        self.learned_bytes =
            self.learned_bytes.wrapping_add(reader.heap_bytes().saturating_sub(bytes_before));
        self.heap_bytes += reader.heap_bytes();
        self.entries.insert(pid, Entry { process: process.clone(), reader, last_used: now });
        while (self.heap_bytes > self.budget_bytes || self.entries.len() > MAX_READERS)
            && let Some((&oldest, _)) = self.entries.iter().min_by_key(|(_, it)| it.last_used)
        {
            self.remove(oldest);
        }
        result
    }

    /// Returns by how many bytes the readers have grown in all. It wraps around.
    pub fn learned_bytes(&self) -> usize {
        self.learned_bytes
    }

    /// Forgets the readers that have not been used since `time`.
    pub fn evict_unused(&mut self, time: MonotonicNs) {
        self.entries.retain(|_, entry| entry.last_used >= time);
        self.heap_bytes = self.entries.values().map(|entry| entry.reader.heap_bytes()).sum();
    }

    fn remove(&mut self, pid: Pid) -> Option<Entry> {
        let entry = self.entries.remove(&pid)?;
        self.heap_bytes -= entry.reader.heap_bytes();
        Some(entry)
    }
}
