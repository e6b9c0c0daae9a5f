//! The memory of batches: how much may wait for the writer, and the reuse of empty ones.

use crate::records::{SampleBatch, SidebandBatch};
use crossbeam_channel::{Receiver, Sender, bounded};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The size at which a reader sends a batch without waiting for the next tick.
pub const BATCH_BYTES: usize = 192 << 10;

/// A count of the bytes that wait for the writer, with the limits at which readers react.
///
/// As it fills, they first leave out the copies of stacks, then drop samples, and last drop
/// sideband records, because without those all later samples lose their names.
pub struct QueueBudget {
    limit: usize,
    batch_bytes: AtomicUsize,
    writer_bytes: AtomicUsize,
}

impl QueueBudget {
    /// Creates the budget for `ring_count` sample rings of `ring_size` bytes: 22 to 256 MiB.
    pub fn for_rings(ring_count: usize, ring_size: usize) -> Self {
        let for_bursts = (ring_count * ring_size.max(1 << 20) * 2).min(236 << 20);
        Self { limit: (20 << 20) + for_bursts, batch_bytes: 0.into(), writer_bytes: 0.into() }
    }

    /// Returns the bytes that wait for the writer.
    pub fn queued_bytes(&self) -> usize {
        self.batch_bytes.load(Relaxed) + self.writer_bytes.load(Relaxed)
    }

    /// Counts a batch that has been sent.
    pub fn add_batch(&self, bytes: usize) {
        self.batch_bytes.fetch_add(bytes, Relaxed);
    }

    /// Stops counting a batch that the writer is done with.
    pub fn remove_batch(&self, bytes: usize) {
        self.batch_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Sets the bytes that the writer has copied out of batches and not yet processed.
    pub fn set_writer_bytes(&self, bytes: usize) {
        self.writer_bytes.store(bytes, Relaxed);
    }

    /// Returns whether the writer should ask for watermarks early, so that it can free batches.
    pub fn should_flush(&self) -> bool {
        self.queued_bytes() > self.limit / 8
    }

    /// Returns whether readers should leave out the copies of user stacks.
    pub fn should_drop_user_stacks(&self) -> bool {
        self.queued_bytes() > self.limit / 2
    }

    /// Returns whether readers should drop samples.
    pub fn should_drop_samples(&self) -> bool {
        self.queued_bytes() > self.limit
    }

    /// Returns whether readers should drop sideband records.
    pub fn should_drop_sideband(&self) -> bool {
        self.queued_bytes() > self.limit + self.limit / 2
    }
}

/// A bounded stock of values that any thread can take from or add to, without a lock.
struct FreeList<T> {
    sender: Sender<T>,
    receiver: Receiver<T>,
}

impl<T: Default> FreeList<T> {
    fn new(capacity: usize) -> Self {
        let (sender, receiver) = bounded(capacity);
        Self { sender, receiver }
    }

    fn take(&self) -> T {
        self.receiver.try_recv().unwrap_or_default()
    }

    /// Keeps `value`, or drops it if the list is full.
    fn put(&self, value: T) {
        let _ = self.sender.try_send(value);
    }

    fn clear(&self) {
        while self.receiver.try_recv().is_ok() {}
    }
}

/// The empty batches that the writer has given back, which readers fill again.
pub struct BatchPool {
    samples: FreeList<SampleBatch>,
    sideband: FreeList<SidebandBatch>,
}

impl BatchPool {
    /// Creates a pool that keeps sample batches for up to a quarter of `budget`.
    pub fn new(budget: &QueueBudget) -> Self {
        Self {
            samples: FreeList::new(budget.limit / BATCH_BYTES / 4 + 1),
            sideband: FreeList::new(16),
        }
    }

    /// Returns an empty batch for samples.
    pub fn take_samples(&self) -> SampleBatch {
        self.samples.take()
    }

    /// Returns an empty batch for sideband records.
    pub fn take_sideband(&self) -> SidebandBatch {
        self.sideband.take()
    }

    /// Empties a batch and keeps it for reuse.
    pub fn put_samples(&self, mut batch: SampleBatch) {
        batch.clear();
        self.samples.put(batch);
    }

    /// Empties a batch and keeps it for reuse.
    pub fn put_sideband(&self, mut batch: SidebandBatch) {
        batch.clear();
        self.sideband.put(batch);
    }

    /// Frees the batches that a burst has left.
    pub fn shrink(&self) {
        self.samples.clear();
        self.sideband.clear();
    }
}
