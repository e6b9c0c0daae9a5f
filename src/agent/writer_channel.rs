//! The channel from the readers and the supervisor to the writer.
//!
//! It is made before either end's threads, because readers must run before the output is opened.

use crate::model::{MonotonicNs, WallOffset};
use crate::ring::{BatchPool, QueueBudget, ReaderMessage, WatermarkSource, WriterLink};
use crate::sys::Waker;
use crossbeam_channel::Receiver;
use std::sync::Arc;

/// A message to the writer thread.
pub enum WriterMessage {
    Reader(ReaderMessage),
    /// A source will send watermarks, and has nothing older than `since`. `waker` makes it flush.
    NewSource {
        source: WatermarkSource,
        since: MonotonicNs,
        waker: Arc<Waker>,
    },
    /// The wall clock was found at `time` to have been set.
    WallClockSet {
        time: MonotonicNs,
        wall_offset: WallOffset,
    },
    /// Sampling began at this time.
    Start(MonotonicNs),
    /// Sampling ended at this time, and the readers have sent everything.
    Stop(MonotonicNs),
}

impl From<ReaderMessage> for WriterMessage {
    fn from(message: ReaderMessage) -> Self {
        Self::Reader(message)
    }
}

/// The writer's end of the channel. Its fields are those of a [`WriterLink`].
pub struct WriterInbox {
    pub messages: Receiver<WriterMessage>,
    pub waker: Arc<Waker>,
    pub budget: Arc<QueueBudget>,
    pub pool: Arc<BatchPool>,
}

/// Creates a channel with a budget for `ring_count` sample rings of `ring_bytes` each.
pub fn writer_channel(
    ring_count: usize,
    ring_bytes: usize,
) -> nix::Result<(WriterLink<WriterMessage>, WriterInbox)> {
    let (sender, receiver) = crossbeam_channel::unbounded();
    let waker = Arc::new(Waker::new()?);
    let budget = Arc::new(QueueBudget::for_rings(ring_count, ring_bytes));
    let pool = Arc::new(BatchPool::new(&budget));
    let link = WriterLink {
        messages: sender,
        waker: waker.clone(),
        budget: budget.clone(),
        pool: pool.clone(),
    };
    Ok((link, WriterInbox { messages: receiver, waker, budget, pool }))
}
