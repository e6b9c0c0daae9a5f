//! One CPU's open events and rings.

use super::open::{self, PerfEvent, Subject};
use super::{EventSpec, MappedRing, SampleFormats, Sampling};
use crate::error::Error;
use crate::records::{Layout, field};
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::{Pid, gettid};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

/// Whose samples are taken. Sideband records always cover the host, since a filter would hide the forks and
/// `mkdir`s that are done from outside.
#[derive(Clone, Debug)]
pub enum Scope {
    Host,
    Cgroups(Arc<[OwnedFd]>),
    /// These threads, and those that they start.
    Threads {
        tids: Vec<u32>,
        from_exec: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSizes {
    pub samples: usize,
    pub sideband: usize,
}

/// What to open on every CPU.
#[derive(Debug)]
pub struct Plan {
    pub events: Vec<EventSpec>,
    pub sampling: Sampling,
    pub layouts: Vec<Layout>,
    /// The CPUs to sample, if not all.
    pub cpus: Option<Vec<u32>>,
    /// Whether events count their own losses, as they can since Linux 6.0.
    pub counts_lost: bool,
}

impl Plan {
    /// Checks on `cpu` that the kernel has what nsrecord cannot do without.
    pub fn new(
        events: Vec<EventSpec>,
        sampling: Sampling,
        cpus: Option<Vec<u32>>,
        cpu: u32,
    ) -> Result<Self, Error> {
        let mut probe = open::sideband_attr(false);
        probe.sample_type |= field::CGROUP;
        PerfEvent::open(probe, Subject::Everyone, cpu)
            .map_err(|errno| open::explain(errno, None))?;
        let counts_lost = PerfEvent::open(open::dummy_attr(true), Subject::Everyone, cpu).is_ok();
        let mut layouts: Vec<Layout> = events
            .iter()
            .map(|event| open::sample_layout(event, &sampling, events.len() > 1))
            .collect();
        // The spare field that `Layout::sample` explains. Linux 5.11 has it.
        probe.sample_type |= field::DATA_PAGE_SIZE;
        if layouts.iter().all(|layout| layout.has(field::STACK_USER))
            && PerfEvent::open(probe, Subject::Everyone, cpu).is_ok()
        {
            layouts.iter_mut().for_each(|layout| layout.fields |= field::DATA_PAGE_SIZE);
        }
        Ok(Self { events, sampling, layouts, cpus, counts_lost })
    }

    pub fn samples_cpu(&self, cpu: u32) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu))
    }
}

#[derive(Debug)]
pub enum OpenError {
    Offline,
    /// The rings pass the limit on locked memory.
    Memory,
    Other(Error),
}

impl std::fmt::Display for OpenError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Offline => formatter.write_str("it is offline"),
            Self::Memory => formatter.write_str("its rings pass the limit on locked memory"),
            Self::Other(error) => error.fmt(formatter),
        }
    }
}

impl From<Errno> for OpenError {
    fn from(errno: Errno) -> Self {
        if errno == Errno::ENODEV { Self::Offline } else { Self::Other(open::explain(errno, None)) }
    }
}

struct Source {
    event: PerfEvent,
    index: u32,
    id: u64,
    lost: u64,
}

impl Source {
    fn newly_lost(&mut self) -> u64 {
        let lost = self.event.counts().lost.max(self.lost);
        lost - std::mem::replace(&mut self.lost, lost)
    }
}

pub struct CpuEvents {
    pub cpu: u32,
    pub plan: Arc<Plan>,
    scope: Scope,
    sample_owner: PerfEvent,
    sideband_owner: PerfEvent,
    sideband: Source,
    sources: Vec<Source>,
}

impl CpuEvents {
    /// Gives the events, the sample ring and the sideband ring. Sideband records flow at once, samples not yet.
    pub fn open(
        plan: &Arc<Plan>,
        scope: &Scope,
        cpu: u32,
        sizes: RingSizes,
    ) -> Result<(Self, MappedRing, MappedRing), OpenError> {
        let ring = |size: usize, wake_at: usize| -> Result<_, OpenError> {
            let owner = PerfEvent::open(open::owner_attr(wake_at), Subject::Everyone, cpu)?;
            let ring = MappedRing::of_event(&owner, size).map_err(|errno| {
                if matches!(errno, Errno::EPERM | Errno::ENOMEM) {
                    OpenError::Memory
                } else {
                    errno.into()
                }
            })?;
            Ok((owner, ring))
        };
        let sample_size = if plan.samples_cpu(cpu) { sizes.samples } else { super::page_size() };
        let (sample_owner, sample_ring) = ring(sample_size, sample_size / 4)?;
        let (sideband_owner, sideband_ring) = ring(sizes.sideband, 1)?;
        let sideband = Self::open_sideband(plan, cpu, &sideband_owner)?;
        let mut events = Self {
            cpu,
            plan: plan.clone(),
            scope: scope.clone(),
            sample_owner,
            sideband_owner,
            sideband,
            sources: Vec::new(),
        };
        events.sources = events.open_sources()?;
        Ok((events, sample_ring, sideband_ring))
    }

    fn open_sideband(plan: &Plan, cpu: u32, owner: &PerfEvent) -> nix::Result<Source> {
        let event = PerfEvent::open(open::sideband_attr(plan.counts_lost), Subject::Everyone, cpu)?;
        event.write_to(owner)?;
        event.set_enabled(true)?;
        Ok(Source { event, index: 0, id: 0, lost: 0 })
    }

    fn open_sources(&self) -> Result<Vec<Source>, OpenError> {
        let subjects: Vec<Subject<'_>> = match &self.scope {
            _ if !self.plan.samples_cpu(self.cpu) => Vec::new(),
            Scope::Host => vec![Subject::Everyone],
            Scope::Cgroups(folders) => {
                folders.iter().map(|folder| Subject::Cgroup(folder.as_fd())).collect()
            }
            Scope::Threads { tids, .. } => tids.iter().map(|&tid| Subject::Thread(tid)).collect(),
        };
        let mut sources = Vec::new();
        for (index, (spec, layout)) in (0..).zip(self.plan.events.iter().zip(&self.plan.layouts)) {
            let mut attr =
                open::sample_attr(spec, &self.plan.sampling, layout, self.plan.counts_lost);
            if let Scope::Threads { from_exec, .. } = self.scope {
                attr.set_inherit(1);
                attr.set_enable_on_exec(from_exec.into());
            }
            for &subject in &subjects {
                let event = match (PerfEvent::open(attr, subject, self.cpu), subject) {
                    (Ok(event), _) => event,
                    // The thread or the cgroup has gone meanwhile.
                    (Err(Errno::ESRCH), Subject::Thread(_)) => continue,
                    (Err(Errno::ENOENT), Subject::Cgroup(_)) if !spec.is_hardware() => continue,
                    (Err(Errno::ENODEV), _) if !spec.is_hardware() => {
                        return Err(OpenError::Offline);
                    }
                    (Err(errno), _) => {
                        return Err(OpenError::Other(open::explain(errno, Some(spec))));
                    }
                };
                event.write_to(&self.sample_owner)?;
                sources.push(Source { id: event.id()?, event, index, lost: 0 });
            }
        }
        Ok(sources)
    }

    /// Replaces the events that the kernel detached when the CPU went offline. Those of threads survive that.
    pub fn reopen(&mut self) -> Result<(), OpenError> {
        let sideband = Self::open_sideband(&self.plan, self.cpu, &self.sideband_owner)?;
        if !matches!(self.scope, Scope::Threads { .. }) {
            self.sources = self.open_sources()?;
        }
        self.sideband = sideband;
        Ok(())
    }

    pub fn formats(&self) -> SampleFormats {
        SampleFormats::new(
            self.plan.layouts.clone(),
            self.sources.iter().map(|source| (source.id, source.index)).collect(),
        )
    }

    pub fn set_sampling(&self, enabled: bool) {
        if !(enabled && matches!(self.scope, Scope::Threads { from_exec: true, .. })) {
            for source in &self.sources {
                // Fails only for an event whose thread or CPU has gone.
                let _ = source.event.set_enabled(enabled);
            }
        }
    }

    pub fn stop_sideband(&self) {
        let _ = self.sideband.event.set_enabled(false);
    }

    /// The descriptors to poll: that of the sample ring, and that of the sideband ring.
    pub fn ring_owners(&self) -> [BorrowedFd<'_>; 2] {
        [self.sample_owner.as_fd(), self.sideband_owner.as_fd()]
    }

    /// Stands still once the CPU has been offline. Nothing else tells, and the online list misses quick cycles.
    pub fn time_enabled(&self) -> u64 {
        self.sideband.event.counts().time_enabled
    }

    /// Each event's index and how many samples it has lost since the last call, where that is not zero.
    pub fn newly_lost_samples(&mut self) -> impl Iterator<Item = (u32, u64)> {
        self.sources
            .iter_mut()
            .map(|source| (source.index, source.newly_lost()))
            .filter(|(_, count)| *count > 0)
    }

    pub fn newly_lost_sideband(&mut self) -> u64 {
        self.sideband.newly_lost()
    }

    /// Makes the kernel write the LOST records that it still owes, which it does only ahead of another record.
    /// This moves the calling thread to the CPU, and renames it.
    pub fn flush_lost_records(&self) -> nix::Result<()> {
        let mut attr = open::dummy_attr(false);
        attr.set_comm(1);
        attr.set_disabled(0);
        let renames = PerfEvent::open(attr, Subject::Thread(gettid().as_raw() as u32), self.cpu)?;
        renames.write_to(&self.sample_owner)?;
        let mut cpus = CpuSet::new();
        cpus.set(self.cpu as usize)?;
        sched_setaffinity(Pid::from_raw(0), &cpus)?;
        nix::sys::prctl::set_name(&nix::sys::prctl::get_name()?)
    }
}
