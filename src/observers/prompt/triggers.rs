//! The trigger, the ring and the thread of each CPU: [`Triggers`].

use super::Shared;
use super::cpu_reader::{self, CpuReaderHandle};
use super::names::ThreadNames;
use crate::error::{Error, Result, ResultExt};
use crate::events::{PerfEvent, Target, Tracefs, attr, describe_open_error};
use crate::host::online_cpus;
use crate::managed::ProcessState;
use crate::model::{CpuId, Language, MissingCause, MissingFrames, Pid, PromptReading};
use crate::observers::Scope;
use crate::observers::trace_ring::KernelTracepoint;
use crate::ring::{MappedRing, RecordTarget, Ring};
use crate::symbols::for_each_kallsyms_line;
use crate::sys::clock;
use crossbeam_channel::Sender;
use nix::errno::Errno;
use perf_event_open_sys::bindings;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

/// The kernel's function that takes the samples of `cpu-clock` and `task-clock`.
const TIMER_FUNCTION: &str = "perf_swevent_hrtimer";
/// A thread whose read has lasted this long is left behind, and another is started.
const HANG_TIMEOUT: Duration = Duration::from_secs(1);
/// A process on which a thread has hung is not read again for this long, or until that returns.
const HUNG_PROCESS_PAUSE: Duration = Duration::from_secs(300);
const MAX_HUNG_THREADS: usize = 16;

/// What belongs to one CPU.
struct CpuTrigger {
    cpu: CpuId,
    /// One for each cgroup of the target, or else one for all tasks.
    triggers: Vec<PerfEvent>,
    owner: Arc<PerfEvent>,
    reader: CpuReaderHandle,
}

/// The triggers of all CPUs that are sampled.
pub struct Triggers {
    shared: Arc<Shared>,
    new_queues: Sender<rtrb::Consumer<PromptReading>>,
    /// `None` for all that are online.
    sampled_cpus: Option<Vec<CpuId>>,
    target: RecordTarget,
    tracepoint: u64,
    timer_function: u64,
    filter: String,
    cpus: Vec<CpuTrigger>,
    /// With the processes that they hang on.
    hung_threads: Vec<(CpuReaderHandle, Pid)>,
}

fn find_timer_function(scope: &Scope) -> Result<u64> {
    let kallsyms = std::fs::File::open(scope.procfs.path("kallsyms"));
    let mut address = 0;
    for_each_kallsyms_line(kallsyms.context("cannot open /proc/kallsyms")?, |line| {
        if line.name != TIMER_FUNCTION.as_bytes() {
            return ControlFlow::Continue(());
        }
        address = line.address;
        ControlFlow::Break(())
    });
    if address == 0 {
        return Err(Error::new("/proc/kallsyms hides the kernel's addresses")
            .with_remedy("Add CAP_SYSLOG, and keep kernel.kptr_restrict below 2."));
    }
    Ok(address)
}

impl Triggers {
    /// Finds the tracepoint. No CPU has a trigger before [`Self::set_names`] and [`Self::check`].
    pub fn new(
        scope: &Scope,
        shared: Arc<Shared>,
        new_queues: Sender<rtrb::Consumer<PromptReading>>,
    ) -> Result<Self> {
        if !scope.procfs.is_own_pid_ns() {
            return Err(Error::new("/proc is that of another pid namespace")
                .with_remedy("Run in the host's pid namespace (--pid=host)."));
        }
        Ok(Self {
            shared,
            new_queues,
            sampled_cpus: scope.cpus.clone(),
            target: scope.target.clone(),
            tracepoint: KernelTracepoint::load(&Tracefs::open()?, "timer:hrtimer_expire_entry")?.id,
            timer_function: find_timer_function(scope)?,
            filter: String::new(),
            cpus: Vec::new(),
            hung_threads: Vec::new(),
        })
    }

    /// Makes the triggers fire for the threads with these names.
    pub fn set_names(&mut self, names: &ThreadNames) {
        self.filter = format!("function == {:#x} && ({})", self.timer_function, names.filter());
        // An event's filter can be set only once.
        for index in 0..self.cpus.len() {
            let CpuTrigger { cpu, owner, .. } = &self.cpus[index];
            if let Some(triggers) =
                self.open_triggers(*cpu, owner).ok_or_debug("cannot set a filter")
            {
                self.cpus[index].triggers = triggers;
            }
        }
    }

    /// Removes and returns the sampled processes that the CPUs' threads know nothing of.
    pub fn take_unknown_processes(&mut self) -> Vec<Pid> {
        self.cpus.iter_mut().flat_map(|cpu| cpu.reader.take_unknown_processes()).collect()
    }

    /// Gives each online CPU a trigger and a thread, unless it has both in working order.
    pub fn check(&mut self) -> Result<()> {
        let now = clock::now();
        for (_, pid) in self.hung_threads.extract_if(.., |(thread, _)| thread.has_ended()) {
            self.shared.processes.update(&[(pid, None)]);
        }
        for cpu in std::mem::take(&mut self.cpus) {
            if let Some(pid) = cpu.reader.process_read_since(now - HANG_TIMEOUT) {
                let language = match self.shared.processes.get(pid) {
                    Some(ProcessState::Attached(process)) => process.language,
                    _ => Language::Python,
                };
                let missing = MissingFrames::new(language, MissingCause::STALLED);
                let refused = ProcessState::Refused { missing, until: now + HUNG_PROCESS_PAUSE };
                self.shared.processes.update(&[(pid, Some(refused))]);
                cpu.reader.stop();
                self.hung_threads.push((cpu.reader, pid));
            } else if cpu.owner.is_alive() && !cpu.reader.has_ended() {
                self.cpus.push(cpu);
            }
        }
        let mut cpus = online_cpus()?;
        cpus.retain(|cpu| self.sampled_cpus.as_ref().is_none_or(|sampled| sampled.contains(cpu)));
        let cpu_count = cpus.len();
        for cpu in cpus {
            if self.cpus.iter().any(|other| other.cpu == cpu) {
                continue;
            }
            if self.hung_threads.len() >= MAX_HUNG_THREADS {
                return Err(Error::new("too many threads hang on the memory of processes"));
            }
            let trigger = self.open_cpu(cpu, cpu_count)?;
            self.cpus.push(trigger);
        }
        Ok(())
    }

    fn open_cpu(&self, cpu: CpuId, cpu_count: usize) -> Result<CpuTrigger> {
        let open = || {
            let mut owner_attr = attr::ring_owner(1);
            owner_attr.set_disabled(0);
            let owner = Arc::new(PerfEvent::open(owner_attr, Target::AllTasks, cpu)?);
            let ring = Ring::new(MappedRing::of_event(&owner, crate::sys::page_size())?);
            Ok((self.open_triggers(cpu, &owner)?, owner, ring))
        };
        let (triggers, owner, ring) = open().map_err(|errno| describe_open_error(errno, None))?;
        let config = cpu_reader::Config { cpu, cpu_count, shared: self.shared.clone() };
        let (reader, readings) = cpu_reader::start(config, owner.clone(), ring)?;
        // The writer has ended if nobody receives it.
        let _ = self.new_queues.send(readings);
        Ok(CpuTrigger { cpu, triggers, owner, reader })
    }

    fn open_triggers(&self, cpu: CpuId, owner: &PerfEvent) -> nix::Result<Vec<PerfEvent>> {
        let mut attr = attr::dummy(false);
        attr.type_ = bindings::PERF_TYPE_TRACEPOINT;
        attr.config = self.tracepoint;
        attr.__bindgen_anon_1.sample_period = 1;
        attr.sample_type = cpu_reader::FORMAT.fields.bits();
        attr.sample_regs_user = cpu_reader::FORMAT.regs_user;
        let targets = match &self.target {
            RecordTarget::Cgroups(dirs) => {
                dirs.iter().map(|dir| Target::Cgroup(dir.as_fd())).collect()
            }
            RecordTarget::Host | RecordTarget::Threads { .. } => vec![Target::AllTasks],
        };
        let mut triggers = Vec::new();
        for target in targets {
            let trigger = match PerfEvent::open(attr, target, cpu) {
                // The cgroup has been removed.
                Err(Errno::ENOENT) if matches!(target, Target::Cgroup(_)) => continue,
                trigger => trigger?,
            };
            trigger.set_filter(&self.filter)?;
            trigger.set_output(owner)?;
            trigger.set_enabled(true)?;
            triggers.push(trigger);
        }
        Ok(triggers)
    }
}
