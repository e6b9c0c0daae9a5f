//! The thread that writes chunks to the [`Output`], so that a blocked disk never blocks the writer.

use super::{DiskUsage, FailedWrite, Output};
use crate::error::{Error, Result};
use crate::format::{EncodedChunks, SegmentId};
use crate::util::{self, units};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// With more than this waiting for the output, the writer pauses encoding.
const QUEUE_BUDGET_BYTES: usize = 8 << 20;
/// At the end of a recording, an output that takes nothing for this long is abandoned.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);

/// What has reached the output so far, and the state of the output.
#[derive(Clone, Debug, Default)]
pub struct OutputStats {
    pub samples: u64,
    pub bytes: u64,
    pub usage: DiskUsage,
    /// The closed files that may not have reached the disk, although their samples count as
    /// written.
    pub failed_syncs: u64,
    /// Whether the last write failed.
    pub is_failing: bool,
    /// The error that has ended the recording.
    pub failure: Option<Error>,
}

/// An [`Output`] with the rules for what is written after an error.
struct GuardedOutput {
    output: Box<dyn Output>,
    stats: OutputStats,
    /// The segment of the last write, if that failed. Its later chunks would lack definitions.
    broken_segment: Option<SegmentId>,
}

impl GuardedOutput {
    fn new(output: Box<dyn Output>) -> Self {
        Self { output, stats: OutputStats::default(), broken_segment: None }
    }

    /// Writes `chunks` unless an earlier error forbids it, and returns whether they are written.
    fn write(&mut self, chunks: &EncodedChunks, starts_file: bool) -> bool {
        let is_allowed =
            self.stats.failure.is_none() && self.broken_segment != Some(chunks.segment);
        let is_written = is_allowed && self.try_write(chunks, starts_file);
        self.stats.is_failing = !is_written;
        self.stats.usage = self.output.usage();
        self.stats.failed_syncs = self.output.failed_syncs();
        if is_written {
            self.stats.bytes += chunks.bytes.len() as u64;
            self.stats.samples += chunks.stats.sample_count();
        }
        is_written
    }

    fn try_write(&mut self, chunks: &EncodedChunks, starts_file: bool) -> bool {
        let was_failing = self.broken_segment.is_some();
        match self.output.write(chunks, starts_file || was_failing) {
            Ok(()) => {
                if was_failing {
                    log::info!("writing works again");
                }
                self.broken_segment = None;
                return true;
            }
            Err(error) if self.output.retries_on_error() => {
                let level = if was_failing { log::Level::Debug } else { log::Level::Error };
                log::log!(level, "{error}");
                self.broken_segment = Some(chunks.segment);
            }
            Err(error) => self.stats.failure = Some(error),
        }
        false
    }

    fn finish(&mut self) {
        let result = self.output.finish();
        self.stats.failed_syncs = self.output.failed_syncs();
        if self.stats.failure.is_none() {
            self.stats.failure = result.err();
        }
    }
}

/// Chunks on their way to the I/O thread.
struct QueuedChunks {
    chunks: EncodedChunks,
    starts_file: bool,
}

/// The writer's handle of the thread that owns the output.
pub struct IoThread {
    queue: Sender<QueuedChunks>,
    queued_bytes: Arc<AtomicUsize>,
    failed_writes: Receiver<FailedWrite>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

impl IoThread {
    /// Starts the thread. It calls `publish` after each write, and at its end.
    pub fn start(
        output: Box<dyn Output>,
        publish: impl Fn(&OutputStats) + Send + 'static,
    ) -> Result<Self> {
        let (queue, incoming) = unbounded();
        let (report_failure, failed_writes) = unbounded();
        let (alive, ended) = bounded::<()>(0);
        let queued_bytes = Arc::new(AtomicUsize::new(0));
        let handle = Self { queue, queued_bytes: queued_bytes.clone(), failed_writes, ended };
        util::spawn("nsr-disk", move || {
            let _alive = alive;
            let mut output = GuardedOutput::new(output);
            for QueuedChunks { chunks, starts_file } in incoming {
                let is_written = output.write(&chunks, starts_file);
                queued_bytes.fetch_sub(chunks.bytes.len(), Relaxed);
                publish(&output.stats);
                if !is_written {
                    // If the writer has gone, it has reported an error of its own.
                    let _ = report_failure
                        .send(FailedWrite { segment: chunks.segment, stats: chunks.stats });
                }
            }
            output.finish();
            publish(&output.stats);
        })?;
        Ok(handle)
    }

    /// Queues `chunks`. It never blocks.
    pub fn send(&self, mut chunks: EncodedChunks, starts_file: bool) {
        chunks.bytes.shrink_to_fit();
        self.queued_bytes.fetch_add(chunks.bytes.len(), Relaxed);
        // The thread ends before this handle only by a panic, and then the queue backs up.
        let _ = self.queue.send(QueuedChunks { chunks, starts_file });
    }

    /// Returns the bytes that wait for the output.
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes.load(Relaxed)
    }

    /// Returns whether the queue is beyond its budget.
    pub fn is_backed_up(&self) -> bool {
        self.queued_bytes() > QUEUE_BUDGET_BYTES
    }

    /// Returns the oldest failed write that has not been taken yet.
    pub fn take_failed_write(&self) -> Option<FailedWrite> {
        self.failed_writes.try_recv().ok()
    }

    /// Waits until the queue is empty, for as long as the output makes progress. Returns the failed
    /// writes that have not been taken.
    pub fn finish(self) -> Result<Vec<FailedWrite>> {
        let Self { queue, queued_bytes, failed_writes, ended } = self;
        drop(queue);
        let mut bytes_before = queued_bytes.load(Relaxed);
        while ended.recv_timeout(SHUTDOWN_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            let bytes_left = queued_bytes.load(Relaxed);
            if bytes_left == bytes_before {
                let cause = format!(
                    "the output has been blocked for {} s, and the last {} of the recording are \
                     not written",
                    SHUTDOWN_TIMEOUT.as_secs(),
                    units::size(bytes_left as u64)
                );
                return Err(Error::new(cause).with_remedy("What was written before can be read."));
            }
            bytes_before = bytes_left;
        }
        Ok(failed_writes.try_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{ChunkStats, SampleCount};
    use crate::model::EventId;

    /// An output that fails at the byte `b'!'`, and logs the others with `starts_file`.
    struct Scripted {
        retries: bool,
        log: Sender<(u8, bool)>,
    }

    impl Output for Scripted {
        fn write(&mut self, chunks: &EncodedChunks, starts_file: bool) -> Result<()> {
            if chunks.bytes == b"!" {
                return Err(Error::new("no space"));
            }
            self.log.send((chunks.bytes[0], starts_file)).unwrap();
            Ok(())
        }

        fn finish(&mut self) -> Result<()> {
            Ok(())
        }

        fn retries_on_error(&self) -> bool {
            self.retries
        }
    }

    /// Writes two segments, the first of which fails in its middle.
    fn write_with_failure(retries: bool) -> (Vec<(u8, bool)>, OutputStats) {
        let (log, written) = unbounded();
        let mut output = GuardedOutput::new(Box::new(Scripted { retries, log }));
        for (segment, byte) in [(1, b'a'), (1, b'!'), (1, b'b'), (2, b'c'), (2, b'd')] {
            let samples = vec![SampleCount { event: EventId(0), count: 10 }];
            let stats = ChunkStats { samples, ..ChunkStats::default() };
            output.write(
                &EncodedChunks { bytes: vec![byte], segment: SegmentId(segment), stats },
                false,
            );
        }
        output.finish();
        (written.try_iter().collect(), output.stats)
    }

    #[test]
    fn a_store_skips_the_rest_of_a_broken_segment_and_goes_on_in_a_new_file() {
        let (written, stats) = write_with_failure(true);
        assert_eq!(written, [(b'a', false), (b'c', true), (b'd', false)]);
        assert_eq!((stats.samples, stats.bytes, stats.is_failing), (30, 3, false));
        assert!(stats.failure.is_none());
    }

    #[test]
    fn a_file_takes_nothing_after_its_first_error_and_keeps_that_error() {
        let (written, stats) = write_with_failure(false);
        assert_eq!(written, [(b'a', false)]);
        assert_eq!((stats.samples, stats.is_failing), (10, true));
        assert_eq!(stats.failure.unwrap().to_string(), "no space");
    }
}
