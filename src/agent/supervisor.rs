//! Owns the readers: starts one for each CPU that appears, and tells the writer when the wall clock is set.

use super::setup::{OpenCpu, Setup};
use crate::clock::{self, MILLISECOND, SECOND};
use crate::error::{Context, Error, Result};
use crate::format::entries::{Cause, Gap};
use crate::host;
use crate::ring::{
    self, Control, CpuEvents, Delivery, Drainer, Kick, OpenError, Phase, Pools, RingSizes, Scope,
};
use crate::sink::Message;
use crate::track::{Change, Timed};
use crossbeam_channel::Sender;
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

/// The supervisor holds the writer back as a reader does, until it has looked for new CPUs and at the clock.
const OWN_LANE: u32 = u32::MAX;

pub struct Supervisor {
    setup: Setup,
    control: Arc<Control>,
    pools: Arc<Pools>,
    to_writer: Sender<Message>,
    readers: BTreeMap<u32, (Arc<Kick>, JoinHandle<()>)>,
    wall_offset: i64,
}

impl Supervisor {
    pub fn new(
        setup: Setup,
        control: Arc<Control>,
        pools: Arc<Pools>,
        to_writer: Sender<Message>,
    ) -> Self {
        Self {
            setup,
            control,
            pools,
            to_writer,
            readers: BTreeMap::new(),
            wall_offset: clock::wall_offset(),
        }
    }

    fn send(&self, message: impl Into<Message>) {
        let _ = self.to_writer.send(message.into());
        self.pools.bell.kick();
    }

    pub fn add_reader(&mut self, (events, samples, sideband): OpenCpu, since: u64) -> Result<()> {
        let (cpu, kick) =
            (events.cpu, Arc::new(Kick::new().map_err(|errno| ring::explain(errno, None))?));
        let drainer = Drainer::new(
            cpu,
            [samples, sideband],
            events.formats(),
            self.pools.clone(),
            self.to_writer.clone(),
        );
        self.send(Message::Lane { lane: cpu, since, kick: kick.clone() });
        let (control, own_kick) = (self.control.clone(), kick.clone());
        let thread = std::thread::Builder::new()
            .name(format!("nsr-reader-{cpu}"))
            .stack_size(256 << 10)
            .spawn(move || {
                crate::sys::raise_thread_priority();
                ring::run_reader(events, drainer, &control, &own_kick);
            });
        let thread = thread
            .context("cannot start a reader thread")
            .inspect_err(|_| self.send(Delivery::Watermark { lane: cpu, time: u64::MAX }))?;
        self.readers.insert(cpu, (kick, thread));
        Ok(())
    }

    fn enter(&self, phase: Phase) {
        self.control.enter(phase, self.readers.values().map(|(kick, _)| &**kick));
    }

    pub fn begin_sampling(&mut self, kick: &Arc<Kick>) {
        self.send(Message::Lane { lane: OWN_LANE, since: clock::now(), kick: kick.clone() });
        self.send(Message::Start { time: clock::now() });
        self.enter(Phase::Sampling);
    }

    /// Runs until `stopping` is set and `kick` is kicked, or until it cannot go on.
    pub fn run(&mut self, kick: &Kick, stopping: &AtomicBool) -> Result<()> {
        crate::sys::raise_thread_priority();
        let clock_alarm = TimerFd::new(
            ClockId::CLOCK_REALTIME,
            TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
        )
        .ok();
        let (mut looked, mut clock_was_set, mut is_hurried) = (clock::now(), true, false);
        let possible_cpus = host::possible_cpus(Path::new("/sys"));
        while !stopping.load(SeqCst)
            && !self.readers.values().any(|(_, thread)| thread.is_finished())
        {
            let now = clock::now();
            if let Some(alarm) = clock_alarm.as_ref().filter(|_| clock_was_set) {
                // It never expires, but the kernel cancels it the moment that the clock is set.
                let never = Expiration::OneShot(TimeSpec::new(i64::from(u32::MAX), 0));
                let _ = alarm.set(
                    never,
                    TimerSetTimeFlags::TFD_TIMER_ABSTIME
                        | TimerSetTimeFlags::TFD_TIMER_CANCEL_ON_SET,
                );
            }
            let wall_offset = clock::wall_offset();
            if wall_offset.abs_diff(self.wall_offset) > MILLISECOND {
                self.wall_offset = wall_offset;
                self.send(Message::Change(Timed::new(now, Change::Clock { wall_offset })));
            }
            // Once every CPU that can exist has a reader, only the clock's alarm is left to wait for.
            let is_complete = clock_alarm.is_some() && Some(self.readers.len()) == possible_cpus;
            if !is_complete {
                self.add_new_cpus(std::mem::replace(&mut looked, now))?;
            }
            let _ = self.to_writer.send(
                Delivery::Watermark {
                    lane: OWN_LANE,
                    time: if is_complete { u64::MAX } else { now },
                }
                .into(),
            );
            if is_hurried {
                self.pools.bell.kick();
            }
            let deadline =
                self.control.next_tick(if is_complete { now + 10 * SECOND } else { now });
            (is_hurried, [clock_was_set]) =
                kick.wait([clock_alarm.as_ref().map(AsFd::as_fd)], deadline);
        }
        Ok(())
    }

    fn add_new_cpus(&mut self, since: u64) -> Result<()> {
        for cpu in host::online_cpus(Path::new("/sys")).unwrap_or_default() {
            if self.readers.contains_key(&cpu) {
                continue;
            }
            if let Scope::Threads { .. } = self.setup.scope {
                self.setup.scope = Scope::Threads {
                    tids: self.setup.proc.family_threads(&self.setup.pids),
                    from_exec: false,
                };
            }
            let open =
                |sizes: RingSizes| CpuEvents::open(&self.setup.plan, &self.setup.scope, cpu, sizes);
            match open(self.setup.sizes).or_else(|_| open(self.setup.smallest_sizes())) {
                Ok(opened) => self.add_reader(opened, since)?,
                Err(OpenError::Offline) => continue,
                // Without its records, nothing known about any task could be trusted.
                Err(error) => {
                    return Err(Error::new(format!(
                        "cannot follow CPU {cpu}, which has come online: {error}"
                    ))
                    .remedy("Start again, so that the limits are shared among all CPUs."));
                }
            }
            let now = clock::now();
            self.send(Delivery::Gap(Gap {
                from: since,
                to: now,
                cause: Cause::OFFLINE,
                cpu: Some(cpu),
            }));
            self.send(Delivery::Blind { from: since, to: now });
        }
        Ok(())
    }

    /// Stops the readers and tells the writer. Gives whether they all ended in good order.
    pub fn stop(mut self) -> bool {
        self.enter(Phase::Stopping);
        let time = clock::now();
        self.enter(Phase::Finishing);
        let failures = std::mem::take(&mut self.readers)
            .into_values()
            .filter_map(|(_, thread)| thread.join().err())
            .count();
        self.send(Message::Stop { time });
        failures == 0
    }
}
