//! What all readers share: the phase of the recording, the times at which they flush, and what
//! clocks have missed.

use super::unsampled::{ClockProgress, MissedSamples};
use crate::model::{EventId, MonotonicNs};
use crate::sys::{Waker, clock};
use crate::util::lock;
use foldhash::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(5);

/// The times, one second apart, at which every reader flushes. Each is called a *tick*.
///
/// Because they are the same for all readers, the writer wakes and seals once for all of them.
#[derive(Clone, Copy, Debug)]
pub struct TickGrid {
    origin: MonotonicNs,
}

impl TickGrid {
    /// Creates a grid whose first tick is one second after `origin`.
    pub fn new(origin: MonotonicNs) -> Self {
        Self { origin }
    }

    /// Returns the first tick after `time`.
    pub fn next_after(self, time: MonotonicNs) -> MonotonicNs {
        self.origin + Duration::from_secs(time.since(self.origin).as_secs() + 1)
    }
}

/// The stages of a recording, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Only sideband records flow, while /proc is scanned.
    Preparing,
    Sampling,
    /// Sampling has ended, and sideband records still flow. So no CPU takes a sample after another
    /// has stopped reading the records that describe it.
    Stopping,
    /// Readers drain their rings a last time, and end.
    Finishing,
}

/// The means by which the supervisor moves all readers from one [`Phase`] to the next.
#[derive(Debug)]
pub struct ReaderControl {
    phase: AtomicU8,
    /// How many readers have entered the current phase.
    acknowledged: AtomicUsize,
    ticks: TickGrid,
    /// Each reader locks it at most once a tick, and never while it drains.
    missed: Mutex<HashMap<EventId, MissedSamples>>,
}

impl ReaderControl {
    /// Creates the control of a recording in the phase [`Phase::Preparing`].
    pub fn new(ticks: TickGrid) -> Self {
        Self {
            phase: AtomicU8::new(Phase::Preparing as u8),
            acknowledged: 0.into(),
            ticks,
            missed: Mutex::default(),
        }
    }

    /// Returns the times at which readers flush.
    pub fn ticks(&self) -> TickGrid {
        self.ticks
    }

    /// Returns the phase that readers should be in.
    pub fn phase(&self) -> Phase {
        const PHASES: [Phase; 4] =
            [Phase::Preparing, Phase::Sampling, Phase::Stopping, Phase::Finishing];
        PHASES[usize::from(self.phase.load(SeqCst))]
    }

    /// Adds a clock's progress on one CPU, and returns how many more samples it has missed on all.
    pub(super) fn add_progress(
        &self,
        clock: EventId,
        progress: ClockProgress,
        period_ns: u64,
    ) -> u64 {
        lock(&self.missed).entry(clock).or_default().add(progress, period_ns)
    }

    /// Tells the supervisor that the calling reader has entered the current phase.
    pub fn acknowledge(&self) {
        self.acknowledged.fetch_add(1, SeqCst);
    }

    /// Moves the readers with these wakers to `phase`, and waits up to 5 s until they are there.
    pub fn enter<'a>(&self, phase: Phase, readers: impl ExactSizeIterator<Item = &'a Waker>) {
        let reader_count = readers.len();
        let deadline = clock::now() + ACKNOWLEDGE_TIMEOUT;
        self.acknowledged.store(0, SeqCst);
        self.phase.store(phase as u8, SeqCst);
        for waker in readers {
            waker.wake();
        }
        while self.acknowledged.load(SeqCst) < reader_count && clock::now() < deadline {
            std::thread::sleep(Duration::from_micros(500));
        }
    }
}
