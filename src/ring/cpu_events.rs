//! One CPU's open events and rings.

use super::sample_decoder::Identifier;
use super::unsampled::UnscheduledTime;
use super::{MappedRing, SampleDecoder};
use crate::error::{Error, ResultExt};
use crate::events::{EventPlan, EventSpec, PerfEvent, Target, attr, describe_open_error};
use crate::model::{CpuId, EventId, Tid};
use crate::sys;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// The tasks that a recording samples.
///
/// Sideband records always cover the whole host, because a filter would hide the forks and the
/// `mkdir`s of cgroups that are done from outside.
#[derive(Clone, Debug)]
pub enum RecordTarget {
    Host,
    /// The cgroups with these directories, and their descendants.
    Cgroups(Arc<[OwnedFd]>),
    /// These threads, and those that they start. With `from_exec`, sampling begins at their exec.
    Threads {
        tids: Vec<Tid>,
        from_exec: bool,
    },
}

/// The sizes of one CPU's rings in bytes. Each is a power of two, and at least a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSizes {
    pub samples: usize,
    pub sideband: usize,
}

/// One CPU's two rings.
pub struct CpuRings {
    pub samples: MappedRing,
    pub sideband: MappedRing,
}

/// All that a reader needs of its CPU.
pub struct OpenCpu {
    pub events: CpuEvents,
    pub rings: CpuRings,
}

/// The reason why a CPU's events could not be opened.
#[derive(Debug)]
pub enum OpenError {
    Offline,
    /// The rings pass the limit on locked memory.
    LockedMemory,
    Other(Error),
}

impl fmt::Display for OpenError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Offline => formatter.write_str("it is offline"),
            Self::LockedMemory => formatter.write_str("its rings pass the limit on locked memory"),
            Self::Other(error) => error.fmt(formatter),
        }
    }
}

impl From<Errno> for OpenError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::ENODEV => Self::Offline,
            _ => Self::Other(describe_open_error(errno, None)),
        }
    }
}

/// An open event that writes to a ring, with the count of lost records that was last read from it.
struct WritingEvent {
    event: PerfEvent,
    lost: u64,
}

impl WritingEvent {
    fn new(event: PerfEvent, ring_owner: &PerfEvent) -> nix::Result<Self> {
        event.set_output(ring_owner)?;
        Ok(Self { event, lost: 0 })
    }

    /// Returns how many records it has lost since the last call.
    fn take_lost(&mut self) -> u64 {
        let newly_lost = self.event.counts().lost.saturating_sub(self.lost);
        self.lost += newly_lost;
        newly_lost
    }
}

/// One of the user's events, opened for one target.
struct SampleEvent {
    writer: WritingEvent,
    identifier: Identifier,
    /// Its count when [`CpuEvents::take_counted_times`] last read it.
    value: u64,
}

fn is_same_event(one: &SampleEvent, other: &SampleEvent) -> bool {
    one.identifier.event == other.identifier.event
}

/// The time that a clock that follows tasks has counted on one CPU since it was last read.
pub struct CountedTime {
    pub event: EventId,
    pub nanos: u64,
    pub period_ns: u64,
}

/// The open events of one CPU.
pub struct CpuEvents {
    cpu: CpuId,
    plan: Arc<EventPlan>,
    target: RecordTarget,
    sample_ring_owner: PerfEvent,
    sideband_ring_owner: PerfEvent,
    sideband_event: WritingEvent,
    /// Those of one [`EventId`] are together.
    sample_events: Vec<SampleEvent>,
    /// With hardware events that follow threads, a dummy event for each thread. The `time_enabled`
    /// of such events includes the time on other CPUs, so only this says how long they should run.
    thread_timers: Vec<PerfEvent>,
    /// Indexed by [`EventId`].
    unscheduled: Vec<UnscheduledTime>,
}

/// Maps a ring of `size` bytes, and returns the event that owns it with the ring.
fn open_ring(
    cpu: CpuId,
    size: usize,
    wakeup_bytes: usize,
) -> Result<(PerfEvent, MappedRing), OpenError> {
    let owner = PerfEvent::open(attr::ring_owner(wakeup_bytes), Target::AllTasks, cpu)?;
    match MappedRing::of_event(&owner, size) {
        Ok(ring) => Ok((owner, ring)),
        Err(Errno::EPERM | Errno::ENOMEM) => Err(OpenError::LockedMemory),
        Err(errno) => Err(errno.into()),
    }
}

fn open_sideband_event(
    plan: &EventPlan,
    cpu: CpuId,
    ring_owner: &PerfEvent,
) -> nix::Result<WritingEvent> {
    let event = PerfEvent::open(attr::sideband(plan.counts_lost), Target::AllTasks, cpu)?;
    let writer = WritingEvent::new(event, ring_owner)?;
    writer.event.set_enabled(true)?;
    Ok(writer)
}

impl CpuEvents {
    /// Opens a CPU's events and rings. Sideband records flow at once, and samples not yet.
    pub fn open(
        plan: &Arc<EventPlan>,
        target: &RecordTarget,
        cpu: CpuId,
        sizes: RingSizes,
    ) -> Result<OpenCpu, OpenError> {
        let sample_size = if plan.samples_cpu(cpu) { sizes.samples } else { sys::page_size() };
        let (sample_ring_owner, samples) = open_ring(cpu, sample_size, sample_size / 4)?;
        let (sideband_ring_owner, sideband) = open_ring(cpu, sizes.sideband, 1)?;
        let mut events = Self {
            cpu,
            plan: plan.clone(),
            target: target.clone(),
            sideband_event: open_sideband_event(plan, cpu, &sideband_ring_owner)?,
            sample_ring_owner,
            sideband_ring_owner,
            sample_events: Vec::new(),
            thread_timers: Vec::new(),
            unscheduled: Vec::new(),
        };
        events.replace_sample_events()?;
        events.thread_timers = events.open_thread_timers()?;
        Ok(OpenCpu { events, rings: CpuRings { samples, sideband } })
    }

    fn replace_sample_events(&mut self) -> Result<(), OpenError> {
        self.sample_events = self.open_sample_events()?;
        self.unscheduled = self.plan.events.iter().map(|_| UnscheduledTime::default()).collect();
        Ok(())
    }

    fn open_thread_timers(&self) -> nix::Result<Vec<PerfEvent>> {
        let RecordTarget::Threads { tids, from_exec } = &self.target else { return Ok(Vec::new()) };
        let is_hardware = |event: &SampleEvent| self.spec_of(event).is_hardware();
        if !self.sample_events.iter().any(is_hardware) {
            return Ok(Vec::new());
        }
        let mut attr = attr::dummy(false);
        attr.set_inherit(1);
        attr.set_enable_on_exec((*from_exec).into());
        let opened = tids.iter().map(|&tid| PerfEvent::open(attr, Target::Thread(tid), self.cpu));
        opened.filter(|result| !matches!(result, Err(Errno::ESRCH))).collect()
    }

    fn spec_of(&self, event: &SampleEvent) -> &EventSpec {
        &self.plan.events[event.identifier.event.0 as usize].spec
    }

    fn open_sample_events(&self) -> Result<Vec<SampleEvent>, OpenError> {
        let plan = &self.plan;
        let targets: Vec<Target<'_>> = match &self.target {
            _ if !plan.samples_cpu(self.cpu) => Vec::new(),
            RecordTarget::Host => vec![Target::AllTasks],
            RecordTarget::Cgroups(dirs) => {
                dirs.iter().map(|dir| Target::Cgroup(dir.as_fd())).collect()
            }
            RecordTarget::Threads { tids, .. } => {
                tids.iter().copied().map(Target::Thread).collect()
            }
        };
        let mut sample_events = Vec::new();
        for planned in &plan.events {
            if planned.support.skipped_cpus.contains(&self.cpu) {
                continue;
            }
            let spec = &planned.spec;
            let mut attr = attr::sample(spec, &plan.sampling, &planned.format, plan.counts_lost);
            if let RecordTarget::Threads { from_exec, .. } = self.target {
                attr.set_inherit(1);
                attr.set_enable_on_exec(from_exec.into());
            }
            for &target in &targets {
                let event = match (PerfEvent::open(attr, target, self.cpu), target) {
                    (Ok(event), _) => event,
                    // The thread or the cgroup has gone meanwhile.
                    (Err(Errno::ESRCH), Target::Thread(_)) => continue,
                    (Err(Errno::ENOENT), Target::Cgroup(_)) => continue,
                    // A CPU that has come online since the plan was made is of another kind.
                    (Err(Errno::ENOENT), _) if spec.is_hardware() => break,
                    (Err(Errno::ENODEV), _) if !spec.is_hardware() => {
                        return Err(OpenError::Offline);
                    }
                    (Err(errno), _) => {
                        return Err(OpenError::Other(describe_open_error(errno, Some(spec))));
                    }
                };
                let identifier = Identifier { identifier: event.identifier()?, event: planned.id };
                let writer = WritingEvent::new(event, &self.sample_ring_owner)?;
                sample_events.push(SampleEvent { writer, identifier, value: 0 });
            }
        }
        Ok(sample_events)
    }

    /// Replaces the events that the kernel detached when the CPU went offline.
    ///
    /// Events that follow threads survive that, and so do the rings.
    pub fn reopen(&mut self) -> Result<(), OpenError> {
        let sideband_event = open_sideband_event(&self.plan, self.cpu, &self.sideband_ring_owner)?;
        if !matches!(self.target, RecordTarget::Threads { .. }) {
            self.replace_sample_events()?;
        }
        self.sideband_event = sideband_event;
        Ok(())
    }

    /// Returns its CPU.
    pub fn cpu(&self) -> CpuId {
        self.cpu
    }

    /// Returns whether [`Self::take_lost_samples`] and [`Self::take_lost_sideband`] work.
    pub fn counts_lost(&self) -> bool {
        self.plan.counts_lost
    }

    /// Returns a decoder for the samples of the events that are open now.
    pub fn sample_decoder(&self) -> SampleDecoder {
        SampleDecoder::new(
            self.plan.events.iter().map(|event| event.format).collect(),
            self.sample_events.iter().map(|event| event.identifier).collect(),
        )
    }

    /// Starts or stops sampling. Events that wait for an exec are started by the kernel.
    pub fn set_sampling(&self, enabled: bool) {
        if enabled && matches!(self.target, RecordTarget::Threads { from_exec: true, .. }) {
            return;
        }
        let sample_events = self.sample_events.iter().map(|event| &event.writer.event);
        // The timers run only while the others do, so no time seems to lack a counter.
        let mut events: Vec<&PerfEvent> = sample_events.chain(&self.thread_timers).collect();
        if !enabled {
            events.reverse();
        }
        for event in events {
            // It fails only for an event whose thread or CPU has gone.
            event.set_enabled(enabled).ok_or_debug("cannot enable or disable an event");
        }
    }

    /// Returns how many threads it was opened for, which is none unless it follows threads.
    pub fn thread_count(&self) -> usize {
        match &self.target {
            RecordTarget::Threads { tids, .. } => tids.len(),
            RecordTarget::Host | RecordTarget::Cgroups(_) => 0,
        }
    }

    /// Returns the longest time since the last call for which a hardware event had no counter.
    pub fn take_unscheduled_time(&mut self) -> Duration {
        let timer_time: Duration =
            self.thread_timers.iter().map(|timer| timer.counts().time_running).sum();
        let mut longest = Duration::ZERO;
        for events in self.sample_events.chunk_by(is_same_event) {
            if !self.spec_of(&events[0]).is_hardware() {
                continue;
            }
            let mut enabled = Duration::ZERO;
            let mut running = Duration::ZERO;
            for counts in events.iter().map(|event| event.writer.event.counts()) {
                enabled += counts.time_enabled;
                running += counts.time_running;
            }
            let wanted = if self.thread_count() > 0 { timer_time } else { enabled };
            let unscheduled = &mut self.unscheduled[events[0].identifier.event.0 as usize];
            longest = longest.max(unscheduled.take(wanted, running));
        }
        longest
    }

    /// Returns what each clock that follows threads has counted since the last call.
    ///
    /// A clock with `:u` or `:k` is left out, because it counts the time that it does not sample.
    pub fn take_counted_times(&mut self) -> Vec<CountedTime> {
        let mut times = Vec::new();
        if self.thread_count() == 0 {
            return times;
        }
        for events in self.sample_events.chunk_by_mut(is_same_event) {
            let id = events[0].identifier.event;
            let spec = &self.plan.events[id.0 as usize].spec;
            let is_countable = spec.is_clock() && !spec.is_narrowed();
            let Some(period_ns) = spec.fixed_period().filter(|_| is_countable) else { continue };
            let mut nanos = 0;
            for event in events {
                let newly_counted = event.writer.event.counts().value.saturating_sub(event.value);
                event.value += newly_counted;
                nanos += newly_counted;
            }
            times.push(CountedTime { event: id, nanos, period_ns });
        }
        times
    }

    /// Stops the sideband records.
    pub fn stop_sideband(&self) {
        self.sideband_event
            .event
            .set_enabled(false)
            .ok_or_debug("cannot disable the sideband event");
    }

    /// Returns the descriptor that is readable when the sample ring is a quarter full.
    pub fn sample_ring_fd(&self) -> BorrowedFd<'_> {
        self.sample_ring_owner.as_fd()
    }

    /// Returns the descriptor that is readable when the sideband ring has a new record.
    pub fn sideband_ring_fd(&self) -> BorrowedFd<'_> {
        self.sideband_ring_owner.as_fd()
    }

    /// Returns the sideband event's `time_enabled`.
    ///
    /// It stops for good when the CPU goes offline, which is how hotplug is detected. Polling sysfs
    /// would miss a quick off and on.
    pub fn time_enabled(&self) -> Duration {
        self.sideband_event.event.counts().time_enabled
    }

    /// Calls `report` for each event that has lost samples since the last call, with their count.
    pub fn take_lost_samples(&mut self, mut report: impl FnMut(EventId, u64)) {
        for SampleEvent { writer, identifier, .. } in &mut self.sample_events {
            let count = writer.take_lost();
            if count > 0 {
                report(identifier.event, count);
            }
        }
    }

    /// Returns how many sideband records have been lost since the last call.
    pub fn take_lost_sideband(&mut self) -> u64 {
        self.sideband_event.take_lost()
    }

    /// Makes the kernel write the LOST records that are outstanding on this CPU.
    ///
    /// It writes one only in front of another record. So this moves the calling thread to the CPU
    /// and renames it, which writes a COMM to both rings.
    pub fn flush_lost_records(&self) -> nix::Result<()> {
        let mut attr = attr::dummy(false);
        attr.set_comm(1);
        attr.set_disabled(0);
        let own_tid = Tid(nix::unistd::gettid().as_raw() as u32);
        let comm_event = PerfEvent::open(attr, Target::Thread(own_tid), self.cpu)?;
        comm_event.set_output(&self.sample_ring_owner)?;
        let mut cpus = CpuSet::new();
        cpus.set(self.cpu.0 as usize)?;
        sched_setaffinity(nix::unistd::Pid::from_raw(0), &cpus)?;
        nix::sys::prctl::set_name(&nix::sys::prctl::get_name()?)
    }
}
