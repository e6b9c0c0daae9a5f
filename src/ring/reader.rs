//! A CPU's reader thread: when it wakes, and how it notices losses and an offline CPU.
//!
//! The thread is not pinned to its CPU. Pinning saves no CPU time, and a task that monopolizes the
//! CPU, which is just what users want to see, would starve the reader.

use super::cpu_events::CountedTime;
use super::drain::OverflowHints;
use super::unsampled::ClockProgress;
use super::{CpuEvents, Drainer, OpenCpu, Phase, ReaderControl, ReaderMessage, WriterLink};
use crate::error::ResultExt;
use crate::model::{Cause, MonotonicNs, TimeSpan};
use crate::sys::{Waker, clock};
use std::time::Duration;

/// How long sideband records gather before they are read. The burst of an exec then costs one
/// round of wakeups, and a container that lives for 50 ms is still there.
const SIDEBAND_DELAY: Duration = Duration::from_millis(8);
/// The least time between two checks of whether the CPU is online.
const ONLINE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How often a gap is reported while the CPU stays offline.
const OFFLINE_GAP_INTERVAL: Duration = Duration::from_secs(1);
/// Each followed thread costs a system call when the events are read, so with more than this many
/// they are read less often than at each tick.
const THREADS_READ_PER_SECOND: usize = 100;

/// A reading of the sideband event's `time_enabled`, which stops when its CPU goes offline.
#[derive(Clone, Copy)]
struct OnlineCheck {
    time: MonotonicNs,
    time_enabled: Duration,
}

/// The state of one reader thread.
struct Reader<'a, M> {
    events: CpuEvents,
    drainer: Drainer<M>,
    control: &'a ReaderControl,
    waker: &'a Waker,
    phase: Phase,
    /// The last watermark that was sent.
    watermark: MonotonicNs,
    next_tick: MonotonicNs,
    /// When the sideband records that have arrived are to be read.
    sideband_due: Option<MonotonicNs>,
    last_check: OnlineCheck,
    /// The start of the time offline that has not been reported yet.
    offline_since: Option<MonotonicNs>,
    /// When the last pass found each ring nearly full. Before Linux 6.0, the count of what was lost
    /// then comes only in a later pass.
    samples_full_since: Option<MonotonicNs>,
    sideband_full_since: Option<MonotonicNs>,
    /// The time up to which what the kernel has left unsampled has been looked for.
    unsampled_until: MonotonicNs,
    /// The threads that were followed from the start, until a [`ClockProgress`] has had them.
    uncounted_threads: u64,
    /// When sampling ended, once it has.
    sampled_until: Option<MonotonicNs>,
}

/// Reads a CPU's rings until [`Phase::Finishing`]. Waking `waker` makes it flush at once.
pub fn run_reader<M: From<ReaderMessage>>(
    OpenCpu { events, rings }: OpenCpu,
    link: WriterLink<M>,
    control: &ReaderControl,
    waker: &Waker,
) {
    let now = clock::now();
    let reader = Reader {
        drainer: Drainer::new(events.cpu(), rings, events.sample_decoder(), link),
        last_check: OnlineCheck { time: now, time_enabled: events.time_enabled() },
        uncounted_threads: events.thread_count() as u64,
        events,
        control,
        waker,
        phase: Phase::Preparing,
        watermark: now,
        next_tick: control.ticks().next_after(now),
        sideband_due: None,
        offline_since: None,
        samples_full_since: None,
        sideband_full_since: None,
        unsampled_until: now,
        sampled_until: None,
    };
    reader.run();
}

impl<M: From<ReaderMessage>> Reader<'_, M> {
    fn run(mut self) {
        let mut was_woken = true;
        loop {
            self.follow_phase();
            if self.phase == Phase::Finishing {
                return self.finish();
            }
            let now = clock::now();
            self.drain(false);
            self.sideband_due = self.sideband_due.filter(|&due| due > now);
            if was_woken || now >= self.next_tick || self.offline_since.is_some() {
                self.check_online(now);
                let seconds = self.events.thread_count() / THREADS_READ_PER_SECOND;
                if now >= self.next_tick
                    && now.since(self.unsampled_until).as_secs() >= seconds as u64
                {
                    self.count_unsampled(now);
                }
                self.drainer.flush(now);
                self.watermark = now;
                self.next_tick = self.control.ticks().next_after(now);
                if was_woken {
                    self.drainer.sender().wake_writer();
                }
            }
            was_woken = self.sleep(now);
        }
    }

    fn follow_phase(&mut self) {
        let phase = self.control.phase();
        if phase != self.phase {
            self.phase = phase;
            match phase {
                Phase::Sampling => self.unsampled_until = clock::now(),
                Phase::Stopping => self.sampled_until = Some(clock::now()),
                Phase::Preparing | Phase::Finishing => {}
            }
            self.events.set_sampling(phase == Phase::Sampling);
            self.control.acknowledge();
        }
    }

    /// Sleeps until the rings should be drained, and returns whether the waker ended the sleep.
    fn sleep(&mut self, last_drain: MonotonicNs) -> bool {
        loop {
            let mut deadline = self.next_tick.min(self.sideband_due.unwrap_or(MonotonicNs::MAX));
            if self.offline_since.is_some() {
                deadline = deadline.min(last_drain + ONLINE_CHECK_INTERVAL);
            }
            let sideband_fd = self.sideband_due.is_none().then(|| self.events.sideband_ring_fd());
            let wakeup =
                self.waker.wait([Some(self.events.sample_ring_fd()), sideband_fd], deadline);
            let [has_samples, has_sideband] = wakeup.readable;
            // The kernel's signal can be for records that the last pass has already taken.
            if has_sideband && self.drainer.has_sideband() {
                self.sideband_due = Some(clock::now() + SIDEBAND_DELAY);
            }
            if wakeup.was_woken || has_samples || !has_sideband {
                return wakeup.was_woken;
            }
        }
    }

    /// Drains the rings and counts what they lost. The kernel's counters cost a system call each,
    /// so they are read only after a ring was nearly full, or with `always_read_counters`.
    fn drain(&mut self, always_read_counters: bool) {
        let hints = self.drainer.drain();
        if self.events.counts_lost() {
            self.count_losses_by_counters(hints, always_read_counters);
        } else {
            self.count_losses_by_records(hints);
        }
    }

    /// Returns the time in which a ring that was full `since` may have lost records.
    fn loss_span(&self, since: Option<MonotonicNs>) -> TimeSpan<MonotonicNs> {
        TimeSpan::new(since.unwrap_or(self.watermark), clock::now())
    }

    /// The counters are exact for each event and need no later record, so LOST records are ignored.
    fn count_losses_by_counters(&mut self, hints: OverflowHints, always: bool) {
        if always || hints.samples.since.is_some() {
            let span = self.loss_span(hints.samples.since);
            self.events.take_lost_samples(|event, count| {
                self.drainer.add_ring_loss(Some(event), count, span)
            });
        }
        if always || hints.sideband.since.is_some() {
            let span = self.loss_span(hints.sideband.since);
            let count = self.events.take_lost_sideband();
            if count > 0 {
                self.drainer.sender().add_loss(Cause::METADATA, None, count, span);
            }
        }
    }

    fn count_losses_by_records(&mut self, OverflowHints { samples, sideband }: OverflowHints) {
        if samples.lost_records > 0 {
            let span = self.loss_span(self.samples_full_since.or(samples.since));
            let event = self.drainer.decoder().only_event();
            self.drainer.add_ring_loss(event, samples.lost_records, span);
        }
        if sideband.lost_records > 0 {
            let span = self.loss_span(self.sideband_full_since.or(sideband.since));
            self.drainer.sender().add_loss(Cause::METADATA, None, sideband.lost_records, span);
        } else if sideband.since.is_some() {
            // The count comes only with the next record, and until then samples would get names
            // that are out of date.
            let span = self.loss_span(sideband.since);
            self.drainer.sender().send_sideband_lost(span);
        }
        self.samples_full_since = samples.since;
        self.sideband_full_since = sideband.since;
    }

    /// Reports what the kernel has left unsampled up to `until`, without any record of it.
    fn count_unsampled(&mut self, until: MonotonicNs) {
        let span = TimeSpan::new(self.unsampled_until.min(until), until);
        self.unsampled_until = until;
        let unscheduled = self.events.take_unscheduled_time().min(span.duration());
        if !unscheduled.is_zero() {
            // The kernel tells how long it was, and not when.
            let gap = TimeSpan::new(until - unscheduled, until);
            self.drainer.sender().send_gap(Cause::MULTIPLEXED, gap);
        }
        let counted_times = self.events.take_counted_times();
        if counted_times.is_empty() {
            return;
        }
        // The samples of all that time must be counted too.
        self.drain(false);
        let task_count = self.drainer.take_forks_and_exits() + self.uncounted_threads;
        self.uncounted_threads = 0;
        for CountedTime { event, nanos, period_ns } in counted_times {
            let taken = self.drainer.take_sample_count(event);
            let progress = ClockProgress { counted_ns: nanos, taken, task_count };
            let count = self.control.add_progress(event, progress, period_ns);
            if count > 0 {
                self.drainer.sender().send_loss_on_all_cpus(Cause::SHORT_TASKS, event, count, span);
            }
        }
    }

    /// Notices when the CPU has gone offline, and opens its events again once it is back.
    fn check_online(&mut self, now: MonotonicNs) {
        if self.offline_since.is_none() && now.since(self.last_check.time) >= ONLINE_CHECK_INTERVAL
        {
            self.offline_since = self.detect_offline(now);
        }
        let Some(since) = self.offline_since else { return };
        self.drain(true);
        let cpu = self.events.cpu();
        let is_back =
            self.events.reopen().ok_or_debug(format_args!("cannot reopen CPU {cpu}")).is_some();
        if is_back {
            self.drainer.set_decoder(self.events.sample_decoder());
            self.events.set_sampling(self.phase == Phase::Sampling);
            // Tasks have run here for a moment without sideband records.
            let unseen = TimeSpan::new(since.max(self.watermark), clock::now());
            self.drainer.sender().send_sideband_lost(unseen);
            self.last_check =
                OnlineCheck { time: clock::now(), time_enabled: self.events.time_enabled() };
        }
        if is_back || self.phase != Phase::Sampling || now.since(since) >= OFFLINE_GAP_INTERVAL {
            let until = clock::now();
            self.drainer.sender().send_gap(Cause::OFFLINE, TimeSpan::new(since, until));
            self.offline_since = if is_back { None } else { Some(until) };
        }
    }

    /// Returns when the CPU went offline, if it has since the last check.
    fn detect_offline(&mut self, now: MonotonicNs) -> Option<MonotonicNs> {
        const TOLERANCE: Duration = Duration::from_millis(1);
        let previous = self.last_check;
        let time_enabled = self.events.time_enabled();
        self.last_check = OnlineCheck { time: now, time_enabled };
        let advanced = time_enabled.saturating_sub(previous.time_enabled);
        if !advanced.is_zero() && advanced + TOLERANCE >= now.since(previous.time) {
            return None;
        }
        // The two clocks drift, so only a second reading that has not moved is proof.
        std::thread::sleep(TOLERANCE);
        (self.events.time_enabled() == time_enabled).then_some(previous.time + advanced)
    }

    fn finish(mut self) {
        self.check_online(clock::now());
        if !self.events.counts_lost() {
            self.drain(true);
            // It fails only where the CPU is offline or outside this process's cpuset.
            self.events.flush_lost_records().ok_or_debug("cannot flush the last LOST records");
        }
        self.events.stop_sideband();
        self.drain(true);
        self.count_unsampled(self.sampled_until.unwrap_or_else(clock::now));
        self.drainer.flush(MonotonicNs::MAX);
    }
}
