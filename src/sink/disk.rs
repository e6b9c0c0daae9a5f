//! The thread that writes sealed frames, so that a blocked disk never blocks the writer.

use super::Health;
use crate::error::{Context, Error, Result};
use crate::format::{Sealed, Tally};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// With more than this waiting for the disk, the writer drops samples before it encodes them.
const QUEUE_BUDGET: usize = 8 << 20;
/// At the end, a disk that takes nothing for this long is given up on.
const PATIENCE: Duration = Duration::from_secs(20);

/// When an output wants a new file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotation {
    pub nanos: u64,
    pub bytes: u64,
}

impl Rotation {
    pub const NEVER: Self = Self { nanos: u64::MAX, bytes: u64::MAX };
}

/// Where frames go.
pub trait Output: Send {
    /// `starts_file` is set only where a segment starts.
    fn write(&mut self, sealed: &Sealed, starts_file: bool) -> Result<()>;

    fn finish(&mut self) -> Result<()>;

    fn rotation(&self) -> Rotation {
        Rotation::NEVER
    }

    /// Whether to try again with a new file after an error, instead of ending the recording.
    fn outlives_errors(&self) -> bool {
        false
    }
}

/// Frames that never reached the output.
pub struct Unwritten {
    pub segment: u64,
    pub tally: Tally,
}

pub struct Disk {
    pub rotation: Rotation,
    pub unwritten: Receiver<Unwritten>,
    frames: Sender<(Sealed, bool)>,
    queued: Arc<AtomicUsize>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

impl Disk {
    /// `on_failure` is called once the output has failed for good.
    pub fn start(
        mut output: Box<dyn Output>,
        health: Arc<Health>,
        on_failure: impl Fn() + Send + 'static,
    ) -> Result<Self> {
        let ((frames, incoming), (give_back, unwritten), (alive, ended)) =
            (unbounded::<(Sealed, bool)>(), unbounded(), unbounded());
        let disk =
            Self { rotation: output.rotation(), unwritten, frames, queued: Arc::default(), ended };
        let queued = disk.queued.clone();
        let work = move || {
            let _alive: Sender<()> = alive;
            let (mut broken_segment, mut failure) = (None, None);
            for (sealed, starts_file) in incoming {
                // Later frames of a broken segment would lack their definitions.
                let is_written = failure.is_none()
                    && broken_segment != Some(sealed.segment)
                    && match output.write(&sealed, starts_file || broken_segment.is_some()) {
                        Ok(()) => true,
                        Err(error) if output.outlives_errors() => {
                            if broken_segment.replace(sealed.segment).is_none() {
                                log::error!("{error}");
                            }
                            false
                        }
                        Err(error) => {
                            health.totals().failure = Some(failure.insert(error).clone());
                            on_failure();
                            false
                        }
                    };
                queued.fetch_sub(sealed.bytes.len(), Relaxed);
                health.totals().is_failing = !is_written;
                if is_written {
                    if broken_segment.take().is_some() {
                        log::info!("writing works again");
                    }
                    let mut totals = health.totals();
                    totals.bytes += sealed.bytes.len() as u64;
                    totals.samples +=
                        sealed.tally.samples.iter().map(|(_, count)| count).sum::<u64>();
                } else {
                    let _ =
                        give_back.send(Unwritten { segment: sealed.segment, tally: sealed.tally });
                }
            }
            if let (None, Err(error)) = (failure, output.finish()) {
                health.totals().failure = Some(error);
            }
        };
        std::thread::Builder::new()
            .name("nsr-disk".into())
            .spawn(work)
            .context("cannot start a thread")?;
        Ok(disk)
    }

    pub fn send(&self, mut sealed: Sealed, starts_file: bool) {
        sealed.bytes.shrink_to_fit();
        self.queued.fetch_add(sealed.bytes.len(), Relaxed);
        let _ = self.frames.send((sealed, starts_file));
    }

    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    pub fn is_backed_up(&self) -> bool {
        self.queued() > QUEUE_BUDGET
    }

    /// Waits until all is written, for as long as the disk makes progress. Gives what was not.
    pub fn finish(self) -> Result<Vec<Unwritten>> {
        drop(self.frames);
        let mut left = self.queued.load(Relaxed);
        while self.ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            if std::mem::replace(&mut left, self.queued.load(Relaxed)) == left {
                let cause = format!(
                    "the output has been blocked for {} s, and the last {} of the recording are not written",
                    PATIENCE.as_secs(),
                    crate::text::size(left as u64)
                );
                return Err(Error::new(cause).remedy("What was written before can be read."));
            }
        }
        Ok(self.unwritten.try_iter().collect())
    }
}
