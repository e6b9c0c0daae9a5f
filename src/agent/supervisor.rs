//! The thread that owns the readers. It starts one for each CPU that comes online, and tells the
//! writer when the wall clock is set.
//!
//! It sends watermarks as a reader does, so that the writer processes nothing from a time at which
//! an unknown CPU may have been running, or the clock may have been set.

use super::setup::Setup;
use super::writer_channel::WriterMessage;
use crate::error::{Error, Result, ResultExt};
use crate::events::describe_open_error;
use crate::host;
use crate::model::{Cause, CpuId, Gap, MonotonicNs, TimeSpan, WallOffset};
use crate::ring::{
    self, OpenCpu, OpenError, Phase, ReaderControl, ReaderMessage, WatermarkSource, WriterLink,
};
use crate::sys::{self, Waker, clock};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

const READER_STACK_BYTES: usize = 256 << 10;
/// A smaller change of the wall clock's offset is noise in reading it.
const MIN_CLOCK_STEP_NS: u64 = 1_000_000;
/// How long the supervisor sleeps when it has only to check that its readers are alive.
const IDLE_INTERVAL: Duration = Duration::from_secs(10);

/// Returns a new waker, or the error that a lack of descriptors gets everywhere at the start.
pub fn new_waker() -> Result<Arc<Waker>> {
    Waker::new().map(Arc::new).map_err(|errno| describe_open_error(errno, None))
}

/// The means by which another thread ends [`Supervisor::run`].
#[derive(Debug)]
pub struct StopSignal {
    is_set: AtomicBool,
    /// It also wakes the supervisor when the writer wants a watermark.
    waker: Arc<Waker>,
}

impl StopSignal {
    /// Creates a signal that is not set.
    pub fn new() -> Result<Self> {
        Ok(Self { is_set: AtomicBool::new(false), waker: new_waker()? })
    }

    /// Makes the supervisor stop.
    pub fn set(&self) {
        self.is_set.store(true, SeqCst);
        self.waker.wake();
    }
}

/// A timer that becomes readable the moment that the wall clock is set.
struct ClockSetTimer(TimerFd);

impl ClockSetTimer {
    fn new() -> Option<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer =
            Self(TimerFd::new(ClockId::CLOCK_REALTIME, flags).ok_or_debug("cannot make a timer")?);
        timer.arm();
        Some(timer)
    }

    /// Sets it to a time that never comes. The kernel cancels it when the clock is set.
    fn arm(&self) {
        let never = Expiration::OneShot(TimeSpec::new(i64::from(u32::MAX), 0));
        let flags =
            TimerSetTimeFlags::TFD_TIMER_ABSTIME | TimerSetTimeFlags::TFD_TIMER_CANCEL_ON_SET;
        self.0.set(never, flags).ok_or_debug("cannot watch the wall clock");
    }
}

struct ReaderThread {
    waker: Arc<Waker>,
    thread: JoinHandle<()>,
}

/// The owner of the reader threads.
pub struct Supervisor {
    setup: Setup,
    control: Arc<ReaderControl>,
    link: WriterLink<WriterMessage>,
    readers: BTreeMap<CpuId, ReaderThread>,
    /// The offset that the writer has.
    wall_offset: WallOffset,
}

impl Supervisor {
    /// Creates a supervisor without readers, for a run that starts with `wall_offset`.
    pub fn new(
        setup: Setup,
        control: ReaderControl,
        link: WriterLink<WriterMessage>,
        wall_offset: WallOffset,
    ) -> Self {
        Self { setup, control: Arc::new(control), link, readers: BTreeMap::new(), wall_offset }
    }

    /// Starts the reader of a CPU whose rings have nothing older than `since`.
    pub fn add_reader(&mut self, open_cpu: OpenCpu, since: MonotonicNs) -> Result<()> {
        let cpu = open_cpu.events.cpu();
        let source = WatermarkSource::Reader(cpu);
        let waker = new_waker()?;
        self.link.send_now(WriterMessage::NewSource { source, since, waker: waker.clone() });

        let link = self.link.clone();
        let control = self.control.clone();
        let reader_waker = waker.clone();
        let builder = std::thread::Builder::new()
            .name(format!("nsr-reader-{cpu}"))
            .stack_size(READER_STACK_BYTES);
        let spawned = builder.spawn(move || {
            sys::raise_thread_priority();
            ring::run_reader(open_cpu, link, &control, &reader_waker);
        });
        if spawned.is_err() {
            self.link.send_now(ReaderMessage::Watermark { source, time: MonotonicNs::MAX });
        }
        let thread = spawned.context("cannot start a reader thread")?;
        self.readers.insert(cpu, ReaderThread { waker, thread });
        Ok(())
    }

    /// Tells the writer that the recording starts now, and has the readers enable their events.
    pub fn begin_sampling(&mut self, stop: &StopSignal) {
        let source = WatermarkSource::Supervisor;
        self.link.send_now(WriterMessage::NewSource {
            source,
            since: clock::now(),
            waker: stop.waker.clone(),
        });
        self.link.send_now(WriterMessage::Start(clock::now()));
        self.enter(Phase::Sampling);
    }

    /// Runs until `stop` is set or a reader has ended. It fails if a new CPU cannot be followed.
    pub fn run(&mut self, stop: &StopSignal) -> Result<()> {
        sys::raise_thread_priority();
        let clock_timer = ClockSetTimer::new();
        let possible_cpus = host::possible_cpus().ok_or_debug("cannot list the possible CPUs");
        let mut last_cpu_check = clock::now();
        let mut was_woken = false;
        while !stop.is_set.load(SeqCst) && !self.has_reader_ended() {
            let now = clock::now();
            self.report_clock_step(now);
            // Once every CPU that can exist has a reader, nothing can happen that needs polling.
            let has_all_cpus =
                possible_cpus.as_ref().is_some_and(|cpus| cpus.len() == self.readers.len());
            let needs_polling = !has_all_cpus || clock_timer.is_none();
            if needs_polling {
                self.add_new_cpus(last_cpu_check)?;
                last_cpu_check = now;
            }
            let time = if needs_polling { now } else { MonotonicNs::MAX };
            self.link.send(ReaderMessage::Watermark { source: WatermarkSource::Supervisor, time });
            if was_woken {
                self.link.waker.wake();
            }

            let deadline = self.control.ticks().next_after(if needs_polling {
                now
            } else {
                now + IDLE_INTERVAL
            });
            let wakeup =
                stop.waker.wait([clock_timer.as_ref().map(|timer| timer.0.as_fd())], deadline);
            was_woken = wakeup.was_woken;
            if let [true] = wakeup.readable
                && let Some(timer) = &clock_timer
            {
                timer.arm();
            }
        }
        Ok(())
    }

    /// Stops the readers and tells the writer. Returns whether no reader has panicked.
    pub fn stop(self) -> bool {
        self.enter(Phase::Stopping);
        let stop_time = clock::now();
        self.enter(Phase::Finishing);
        let mut has_none_panicked = true;
        for reader in self.readers.into_values() {
            has_none_panicked &= reader.thread.join().is_ok();
        }
        self.link.send_now(WriterMessage::Stop(stop_time));
        has_none_panicked
    }

    fn enter(&self, phase: Phase) {
        self.control.enter(phase, self.readers.values().map(|reader| &*reader.waker));
    }

    fn has_reader_ended(&self) -> bool {
        self.readers.values().any(|reader| reader.thread.is_finished())
    }

    fn report_clock_step(&mut self, time: MonotonicNs) {
        let wall_offset = clock::wall_offset();
        if wall_offset.0.abs_diff(self.wall_offset.0) > MIN_CLOCK_STEP_NS {
            self.wall_offset = wall_offset;
            self.link.send_now(WriterMessage::WallClockSet { time, wall_offset });
        }
    }

    /// Starts a reader for each online CPU that has none, and so came online after `since`.
    fn add_new_cpus(&mut self, since: MonotonicNs) -> Result<()> {
        let online_cpus = host::online_cpus().ok_or_debug("cannot list the online CPUs");
        for cpu in online_cpus.unwrap_or_default() {
            if self.readers.contains_key(&cpu) {
                continue;
            }
            match self.setup.open_new_cpu(cpu) {
                Ok(open_cpu) => self.add_reader(open_cpu, since)?,
                Err(OpenError::Offline) => continue,
                // Without its sideband records, nothing known about any task could be trusted.
                Err(error) => {
                    return Err(Error::new(format!(
                        "cannot follow CPU {cpu}, which has come online: {error}"
                    ))
                    .with_remedy("Start again, so that the limits are shared among all CPUs."));
                }
            }
            let span = TimeSpan::new(since, clock::now());
            self.link.send(ReaderMessage::Gap(Gap { span, cause: Cause::OFFLINE, cpu: Some(cpu) }));
            self.link.send_now(ReaderMessage::SidebandLost(span));
        }
        Ok(())
    }
}
