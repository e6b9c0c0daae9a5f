//! A CPU's reader thread: when it wakes, and how it notices losses and an offline CPU.
//!
//! It is not pinned. That saves no CPU, and a task that hogs the CPU, which is what users want to see, would starve it.

use super::{CpuEvents, Delivery, Drainer};
use crate::clock::{self, MILLISECOND, SECOND};
use crate::format::entries::{Cause, Gap};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// How long sideband records gather before they are read. An exec's whole burst then costs one round of wakeups,
/// and a container that lives for 50 ms is still there.
const COALESCE: u64 = 8 * MILLISECOND;
const OFFLINE_CHECK: u64 = 100 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Sideband records only, while /proc is scanned.
    Preparing,
    Sampling,
    /// Sampling ends on all CPUs before any stops reading, so no sample outlives the records that describe it.
    Stopping,
    Finishing,
}

/// What the supervisor shares with all readers.
#[derive(Debug)]
pub struct Control {
    phase: AtomicU8,
    acknowledged: AtomicUsize,
    /// Readers deliver a whole number of seconds after this time, so the writer seals once for all of them.
    pub epoch: u64,
}

impl Default for Control {
    fn default() -> Self {
        Self {
            phase: AtomicU8::new(Phase::Preparing as u8),
            acknowledged: AtomicUsize::new(0),
            epoch: clock::now(),
        }
    }
}

impl Control {
    pub fn phase(&self) -> Phase {
        [Phase::Preparing, Phase::Sampling, Phase::Stopping, Phase::Finishing]
            [usize::from(self.phase.load(SeqCst))]
    }

    /// Moves the readers to `phase`, and waits up to a few seconds until they are there.
    pub fn enter<'a>(&self, phase: Phase, readers: impl ExactSizeIterator<Item = &'a Kick>) {
        let (count, deadline) = (readers.len(), clock::now() + 5 * SECOND);
        self.acknowledged.store(0, SeqCst);
        self.phase.store(phase as u8, SeqCst);
        readers.for_each(Kick::kick);
        while self.acknowledged.load(SeqCst) < count && clock::now() < deadline {
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    /// The first shared deadline after `time`.
    pub fn next_tick(&self, time: u64) -> u64 {
        self.epoch + (time.saturating_sub(self.epoch) / SECOND + 1) * SECOND
    }
}

/// Asks a lane for a watermark now.
#[derive(Debug)]
pub struct Kick(EventFd);

impl Kick {
    pub fn new() -> nix::Result<Self> {
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map(Self)
    }

    pub fn kick(&self) {
        let _ = self.0.write(1);
    }

    /// Waits for a kick, for one of `others` or for `deadline`. Gives whether it was kicked, and which others are ready.
    pub fn wait<const N: usize>(
        &self,
        others: [Option<BorrowedFd<'_>>; N],
        deadline: u64,
    ) -> (bool, [bool; N]) {
        let entry = |fd: Option<_>| {
            PollFd::new(
                fd.unwrap_or(self.0.as_fd()),
                if fd.is_some() { PollFlags::POLLIN } else { PollFlags::empty() },
            )
        };
        let mut entries: [PollFd<'_>; 5] = std::array::from_fn(|index| {
            entry(others.get(index).copied().unwrap_or(Some(self.0.as_fd())))
        });
        let _ = ppoll(
            &mut entries[..=N],
            Some(Duration::from_nanos(deadline.saturating_sub(clock::now())).into()),
            None,
        );
        let ready = |index: usize| entries[index].any().unwrap_or(false);
        (ready(N) && self.0.read().is_ok(), std::array::from_fn(ready))
    }
}

struct Reader<M> {
    events: CpuEvents,
    drainer: Drainer<M>,
    /// When the events were last seen attached, and their enabled time then.
    checked: (u64, u64),
    offline_since: Option<u64>,
    /// The times from which each ring may have overflowed. They outlast a pass, since a LOST record comes in the next.
    samples_full: Option<u64>,
    sideband_full: Option<u64>,
    watermark: u64,
}

/// Reads until [`Phase::Finishing`].
pub fn run<M: From<Delivery>>(
    events: CpuEvents,
    drainer: Drainer<M>,
    control: &Control,
    kick: &Kick,
) {
    let started = clock::now();
    let checked = (started, events.time_enabled());
    let mut reader = Reader {
        events,
        drainer,
        checked,
        offline_since: None,
        samples_full: None,
        sideband_full: None,
        watermark: started,
    };
    let (mut phase, mut tick, mut sideband_due, mut kicked) =
        (Phase::Preparing, control.next_tick(started), None, true);
    loop {
        if phase != control.phase() {
            phase = control.phase();
            reader.events.set_sampling(phase == Phase::Sampling);
            control.acknowledged.fetch_add(1, SeqCst);
        }
        if phase == Phase::Finishing {
            return reader.finish();
        }
        let now = clock::now();
        reader.drain(false);
        sideband_due = sideband_due.filter(|&due| due > now);
        if kicked || now >= tick || reader.offline_since.is_some() {
            reader.check_attachment(now, phase);
            reader.deliver(now);
            if kicked {
                reader.drainer.wake_writer();
            }
            tick = control.next_tick(now);
        }
        loop {
            let [samples, sideband] = reader.events.ring_owners();
            let deadline = sideband_due
                .unwrap_or(tick)
                .min(reader.offline_since.map_or(tick, |_| now + OFFLINE_CHECK));
            let (was_kicked, [samples_ready, sideband_ready]) =
                kick.wait([Some(samples), sideband_due.is_none().then_some(sideband)], deadline);
            kicked = was_kicked;
            // The kernel's signal can be for records that the last pass has already taken.
            if sideband_ready && reader.drainer.has_sideband() {
                sideband_due = Some(clock::now() + COALESCE);
            }
            if kicked || samples_ready || !sideband_ready {
                break;
            }
        }
    }
}

impl<M: From<Delivery>> Reader<M> {
    /// Drains, and counts losses if a ring was close to full or `always`.
    fn drain(&mut self, always: bool) {
        let pressure = self.drainer.drain();
        self.samples_full = self.samples_full.or(pressure.samples_since);
        self.sideband_full = self.sideband_full.or(pressure.sideband_since);
        let now = clock::now();
        let span = |since: Option<u64>| (since.unwrap_or(self.watermark), now);
        let (sample_span, sideband_span) = (span(self.samples_full), span(self.sideband_full));
        let mut sideband_lost = pressure.sideband_lost;
        if self.events.plan.counts_lost {
            // The counters are exact for each event and need no later record, so LOST records are left out.
            if always || pressure.samples_since.is_some() {
                for (event, count) in self.events.newly_lost_samples() {
                    self.drainer.lose(Cause::RING, Some(event), count, sample_span);
                }
            }
            sideband_lost = if always || pressure.sideband_since.is_some() {
                self.events.newly_lost_sideband()
            } else {
                0
            };
            (self.samples_full, self.sideband_full) = (None, None);
        } else {
            if pressure.samples_lost > 0 {
                self.drainer.lose(
                    Cause::RING,
                    (self.events.plan.events.len() == 1).then_some(0),
                    pressure.samples_lost,
                    sample_span,
                );
            }
            // The count comes only with the next record, and by then the samples would have been given stale names.
            if let Some(from) = pressure.sideband_since.filter(|_| sideband_lost == 0) {
                self.drainer.send(Delivery::Blind { from, to: now });
            }
            (self.samples_full, self.sideband_full) =
                (pressure.samples_since, pressure.sideband_since);
        }
        if sideband_lost > 0 {
            self.drainer.lose(Cause::METADATA, None, sideband_lost, sideband_span);
        }
    }

    fn deliver(&mut self, watermark: u64) {
        self.drainer.deliver(watermark);
        self.watermark = watermark;
    }

    fn check_attachment(&mut self, now: u64, phase: Phase) {
        if self.offline_since.is_none() && now - self.checked.0 >= OFFLINE_CHECK {
            let enabled = self.events.time_enabled();
            let advanced = enabled.saturating_sub(self.checked.1);
            // The two clocks drift, so only a second reading that stands still is proof.
            if advanced + MILLISECOND < now - self.checked.0 || advanced == 0 {
                std::thread::sleep(Duration::from_millis(1));
                self.offline_since =
                    (self.events.time_enabled() == enabled).then_some(self.checked.0 + advanced);
            }
            self.checked = (now, enabled);
        }
        let Some(since) = self.offline_since else { return };
        self.drain(true);
        let reopened = self.events.reopen().is_ok();
        if reopened {
            self.drainer.formats = self.events.formats();
            self.events.set_sampling(phase == Phase::Sampling);
            // Tasks have run here unseen for a moment.
            self.drainer
                .send(Delivery::Blind { from: since.max(self.watermark), to: clock::now() });
            self.checked = (clock::now(), self.events.time_enabled());
            self.offline_since = None;
        }
        if reopened || phase != Phase::Sampling || now.saturating_sub(since) >= SECOND {
            let to = clock::now();
            self.drainer.send(Delivery::Gap(Gap {
                from: since,
                to,
                cause: Cause::OFFLINE,
                cpu: Some(self.events.cpu),
            }));
            self.offline_since = self.offline_since.map(|_| to);
        }
    }

    fn finish(mut self) {
        self.check_attachment(clock::now(), Phase::Finishing);
        if !self.events.plan.counts_lost {
            self.drain(true);
            // Fails only where the CPU is offline or outside this process's cpuset.
            let _ = self.events.flush_lost_records();
        }
        self.events.stop_sideband();
        self.drain(true);
        self.deliver(u64::MAX);
    }
}
