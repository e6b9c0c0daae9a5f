//! A channel with a budget in bytes, whose senders never wait.

use super::Dropped;
use crossbeam_channel::{Receiver, Sender};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

struct Queued<T> {
    item: T,
    bytes: usize,
}

/// The sending end of a [`byte_queue`].
pub struct QueueSender<T> {
    items: Sender<Queued<T>>,
    queued_bytes: Arc<AtomicUsize>,
    max_bytes: usize,
    kind: Dropped,
}

/// The receiving end of a [`byte_queue`].
pub struct QueueReceiver<T> {
    items: Receiver<Queued<T>>,
    queued_bytes: Arc<AtomicUsize>,
}

/// Creates a queue that holds up to `max_bytes`. What does not fit is dropped and counted as
/// `kind`.
pub fn byte_queue<T>(max_bytes: usize, kind: Dropped) -> (QueueSender<T>, QueueReceiver<T>) {
    let (sender, receiver) = crossbeam_channel::unbounded();
    let queued_bytes = Arc::new(AtomicUsize::new(0));
    let sender = QueueSender { items: sender, queued_bytes: queued_bytes.clone(), max_bytes, kind };
    (sender, QueueReceiver { items: receiver, queued_bytes })
}

impl<T> QueueSender<T> {
    /// Queues an item that points to `heap_bytes` of memory, or drops it.
    ///
    /// An item may take only half of the room that is left, so large ones cannot shut out small
    /// ones.
    pub fn send(&self, item: T, heap_bytes: usize) {
        let bytes = size_of::<T>() + heap_bytes;
        let reserve =
            |queued: usize| (queued + 2 * bytes <= self.max_bytes).then_some(queued + bytes);
        if self.queued_bytes.fetch_update(Relaxed, Relaxed, reserve).is_err() {
            return self.kind.add(1);
        }
        // If the receiver has gone, nobody needs the item.
        let _ = self.items.send(Queued { item, bytes });
    }
}

impl<T> Clone for QueueSender<T> {
    fn clone(&self) -> Self {
        Self { items: self.items.clone(), queued_bytes: self.queued_bytes.clone(), ..*self }
    }
}

impl<T> QueueReceiver<T> {
    /// Removes and returns the items that are queued, without waiting.
    pub fn try_iter(&self) -> impl Iterator<Item = T> {
        self.items.try_iter().map(|queued| self.release(queued))
    }

    /// Waits for the next item. Returns `None` once the queue is empty and has no sender.
    pub fn recv(&self) -> Option<T> {
        self.items.recv().ok().map(|queued| self.release(queued))
    }

    fn release(&self, queued: Queued<T>) -> T {
        self.queued_bytes.fetch_sub(queued.bytes, Relaxed);
        queued.item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_items_are_dropped_and_counted_while_small_ones_still_fit() {
        let (sender, receiver) = byte_queue::<u8>(1000, Dropped::WorkerResult);
        let dropped_before = Dropped::WorkerResult.total();
        for (item, heap_bytes) in [(1, 299), (2, 299), (3, 299), (4, 9)] {
            sender.send(item, heap_bytes);
        }
        assert_eq!(receiver.try_iter().collect::<Vec<_>>(), [1, 2, 4]);
        assert_eq!(Dropped::WorkerResult.total() - dropped_before, 1);
        sender.send(5, 499);
        assert_eq!(receiver.recv(), Some(5));
    }
}
