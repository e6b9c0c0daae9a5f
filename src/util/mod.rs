//! General-purpose code that knows nothing of perf or of recordings.
//!
//! - [`text`] makes names from the host safe to show, and [`units`] reads and writes quantities.
//! - [`ReadAt`] is a file or a buffer that can be read at any offset.
//! - [`ReorderBuffer`] sorts a stream that is almost in time order.
//! - [`WorkerPool`] runs jobs that may never return, and a [`byte_queue`] carries their results.
//! - [`Dropped`] counts what either has no room for.

mod byte_queue;
mod dropped;
mod random;
mod read_at;
mod reorder;
pub mod text;
pub mod units;
mod worker_pool;

pub use byte_queue::{QueueReceiver, QueueSender, byte_queue};
pub use dropped::Dropped;
pub use random::Random;
pub use read_at::ReadAt;
pub use reorder::ReorderBuffer;
pub use worker_pool::{Job, PoolConfig, QueueKey, WorkerPool};

use crate::error::{Result, ResultExt};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

/// Returns a number that nobody on the host can guess.
pub fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(0)
}

/// Locks `mutex`, even if a thread panicked while it held it. A panic must cost only its own job.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that shows as `name` in `ps` and in recordings.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    std::thread::Builder::new().name(name.into()).spawn(work).context("cannot start a thread")
}

/// Returns the number in up to eight little-endian `bytes`.
pub fn uint_from_le(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
}
