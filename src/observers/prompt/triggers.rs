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
use crate::ring::{MappedRing, Ring};
use crate::symbols::for_each_kallsyms_line;
use crate::sys::clock;
use crossbeam_channel::Sender;
use perf_event_open_sys::bindings;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

/// The kernel's function that takes the samples of `cpu-clock` and `task-clock`.
const TIMER_FUNCTION: &str = "perf_swevent_hrtimer";
/// A thread whose read has lasted this long is left behind, and another is started.
const HANG_TIMEOUT: Duration = Duration::from_secs(1);
/// A process on which a thread has hung is not read again for this long.
const HUNG_PROCESS_PAUSE: Duration = Duration::from_secs(3600);
const MAX_HUNG_THREADS: usize = 16;

/// What belongs to one CPU.
struct CpuTrigger {
    cpu: CpuId,
    trigger: PerfEvent,
    owner: Arc<PerfEvent>,
    reader: CpuReaderHandle,
}

/// The triggers of all CPUs that are sampled.
pub struct Triggers {
    shared: Arc<Shared>,
    new_queues: Sender<rtrb::Consumer<PromptReading>>,
    /// `None` for all that are online.
    sampled_cpus: Option<Vec<CpuId>>,
    tracepoint: u64,
    timer_function: u64,
    filter: String,
    cpus: Vec<CpuTrigger>,
    hung_threads: Vec<CpuReaderHandle>,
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
    /// Finds the tracepoint. No CPU has a trigger before [`Self::set_names`].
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
            tracepoint: KernelTracepoint::load(&Tracefs::open()?, "timer:hrtimer_expire_entry")?.id,
            timer_function: find_timer_function(scope)?,
            filter: String::new(),
            cpus: Vec::new(),
            hung_threads: Vec::new(),
        })
    }

    /// Makes the triggers fire for the threads with these names.
    pub fn set_names(&mut self, names: &ThreadNames) -> Result<()> {
        self.filter = format!("function == {:#x} && ({})", self.timer_function, names.filter());
        // An event's filter can be set only once.
        for index in 0..self.cpus.len() {
            let CpuTrigger { cpu, owner, .. } = &self.cpus[index];
            if let Some(trigger) = self.open_trigger(*cpu, owner).ok_or_debug("cannot set a filter")
            {
                self.cpus[index].trigger = trigger;
            }
        }
        self.check()
    }

    /// Removes and returns the sampled processes that the CPUs' threads know nothing of.
    pub fn take_unknown_processes(&mut self) -> Vec<Pid> {
        self.cpus.iter_mut().flat_map(|cpu| cpu.reader.take_unknown_processes()).collect()
    }

    /// Gives each online CPU a trigger and a thread, unless it has both in working order.
    pub fn check(&mut self) -> Result<()> {
        let now = clock::now();
        self.hung_threads.retain(|thread| !thread.has_ended());
        for cpu in std::mem::take(&mut self.cpus) {
            let before = cpu.owner.counts().time_enabled;
            let has_been_online = cpu.owner.counts().time_enabled > before;
            if let Some(pid) = cpu.reader.process_read_since(now - HANG_TIMEOUT) {
                let language = match self.shared.processes.get(pid) {
                    Some(ProcessState::Attached(process)) => process.language,
                    _ => Language::Python,
                };
                let missing = MissingFrames::new(language, MissingCause::STALLED);
                let refused = ProcessState::Refused { missing, until: now + HUNG_PROCESS_PAUSE };
                self.shared.processes.update(&[(pid, Some(refused))]);
                cpu.reader.stop();
                self.hung_threads.push(cpu.reader);
            } else if has_been_online && !cpu.reader.has_ended() {
                self.cpus.push(cpu);
            }
        }
        let mut cpus = online_cpus()?;
        cpus.retain(|cpu| self.sampled_cpus.as_ref().is_none_or(|sampled| sampled.contains(cpu)));
        let cpu_count = cpus.len();
        for cpu in cpus {
            if self.cpus.iter().all(|other| other.cpu != cpu)
                && self.hung_threads.len() < MAX_HUNG_THREADS
            {
                let trigger = self.open_cpu(cpu, cpu_count)?;
                self.cpus.push(trigger);
            }
        }
        Ok(())
    }

    fn open_cpu(&self, cpu: CpuId, cpu_count: usize) -> Result<CpuTrigger> {
        let open = || {
            let mut owner_attr = attr::ring_owner(1);
            owner_attr.set_disabled(0);
            let owner = Arc::new(PerfEvent::open(owner_attr, Target::AllTasks, cpu)?);
            let ring = Ring::new(MappedRing::of_event(&owner, crate::sys::page_size())?);
            Ok((self.open_trigger(cpu, &owner)?, owner, ring))
        };
        let (trigger, owner, ring) = open().map_err(|errno| describe_open_error(errno, None))?;
        let config = cpu_reader::Config { cpu, cpu_count, shared: self.shared.clone() };
        let (reader, readings) = cpu_reader::start(config, owner.clone(), ring)?;
        // The writer has ended if nobody receives it.
        let _ = self.new_queues.send(readings);
        Ok(CpuTrigger { cpu, trigger, owner, reader })
    }

    fn open_trigger(&self, cpu: CpuId, owner: &PerfEvent) -> nix::Result<PerfEvent> {
        let mut attr = attr::dummy(false);
        attr.type_ = bindings::PERF_TYPE_TRACEPOINT;
        attr.config = self.tracepoint;
        attr.__bindgen_anon_1.sample_period = 1;
        attr.sample_type = cpu_reader::FORMAT.fields.bits();
        attr.sample_regs_user = cpu_reader::FORMAT.regs_user;
        let trigger = PerfEvent::open(attr, Target::AllTasks, cpu)?;
        trigger.set_filter(&self.filter)?;
        trigger.set_output(owner)?;
        trigger.set_enabled(true)?;
        Ok(trigger)
    }
}
