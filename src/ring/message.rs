//! What readers tell the writer, and the channel that carries it.

use super::{BatchPool, QueueBudget};
use crate::model::{CpuId, Gap, Loss, MonotonicNs, TimeSpan};
use crate::records::{SampleBatch, SidebandBatch};
use crate::sys::Waker;
use crossbeam_channel::Sender;
use std::sync::Arc;

/// A thread that sends watermarks. The writer processes nothing that is newer than any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WatermarkSource {
    Reader(CpuId),
    /// The thread that looks for new CPUs and for changes of the wall clock.
    Supervisor,
}

/// A message from a reader to the writer.
#[derive(Debug)]
pub enum ReaderMessage {
    Sideband(SidebandBatch),
    Samples {
        cpu: CpuId,
        batch: SampleBatch,
    },
    /// A promise that the source has sent everything that is older than `time`.
    Watermark {
        source: WatermarkSource,
        time: MonotonicNs,
    },
    Loss(Loss),
    Gap(Gap),
    /// Sideband records of this time may be missing, so what is known of tasks is out of date.
    SidebandLost(TimeSpan<MonotonicNs>),
}

/// A sender's end of the channel to the writer, whose messages are of the type `M`.
pub struct WriterLink<M> {
    pub messages: Sender<M>,
    /// The writer sleeps until the next tick unless this wakes it. A message alone does not.
    pub waker: Arc<Waker>,
    /// The limit on the bytes that are queued for the writer.
    pub budget: Arc<QueueBudget>,
    /// Empty batches for reuse.
    pub pool: Arc<BatchPool>,
}

impl<M> WriterLink<M> {
    /// Sends a message that can wait until the writer's next tick.
    pub fn send(&self, message: impl Into<M>) {
        // If the writer has ended, the sender is about to be stopped too.
        let _ = self.messages.send(message.into());
    }

    /// Sends a message and wakes the writer.
    pub fn send_now(&self, message: impl Into<M>) {
        self.send(message);
        self.waker.wake();
    }
}

impl<M> Clone for WriterLink<M> {
    fn clone(&self) -> Self {
        Self {
            messages: self.messages.clone(),
            waker: self.waker.clone(),
            budget: self.budget.clone(),
            pool: self.pool.clone(),
        }
    }
}
