//! One CPU's ring for the tracepoints that an observer reads itself: a [`TraceRing`].
//!
//! A tracepoint fires for all tasks, but the memory of those outside the target must not be copied.
//! So unless the target is the host, the tracepoint with stacks is opened twice: without stacks for
//! all tasks, and with them for the target. A hit in the target then gives two records.

use crate::error::{Error, Result, ResultExt};
use crate::events::{PerfEvent, Target, Tracefs, attr, describe_open_error};
use crate::model::{CapturedStack, CpuId, TaskInCgroup};
use crate::records::{
    DEFAULT_MAX_STACK, RawSample, SampleFields, SampleFormat, callchain_marker, kind, words,
};
use crate::ring::{MappedRing, RecordTarget, Ring, RingRecord};
use crate::sys;
use crate::util::uint_from_le;
use nix::errno::Errno;
use perf_event_open_sys::bindings::{self, perf_event_attr};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use tracepoint_decode::PerfEventFormat;

const PLAIN_FIELDS: SampleFields = SampleFields::IDENTIFIER
    .union(SampleFields::TID)
    .union(SampleFields::TIME)
    .union(SampleFields::RAW)
    .union(SampleFields::CGROUP);

/// A number in a tracepoint's payload. Its place differs between kernels.
#[derive(Clone, Debug)]
pub struct Field(Range<usize>);

impl Field {
    /// Returns its value in `payload`, or zero if that is too short.
    pub fn read(&self, payload: &[u8]) -> u64 {
        payload.get(self.0.clone()).map_or(0, uint_from_le)
    }
}

/// A tracepoint of the running kernel.
pub struct KernelTracepoint {
    pub id: u64,
    name: &'static str,
    format: Option<PerfEventFormat>,
}

impl KernelTracepoint {
    /// Finds the tracepoint `group:name`.
    pub fn load(tracefs: &Tracefs, name: &'static str) -> Result<Self> {
        let Some(tracepoint) = tracefs.load(name)? else {
            return Err(Error::new(format!("this kernel lacks the tracepoint {name}")));
        };
        let long_is_64_bits = true;
        let format = PerfEventFormat::parse(long_is_64_bits, "", &tracepoint.format);
        Ok(Self { id: tracepoint.id, name, format })
    }

    /// Returns one of its fields.
    pub fn field(&self, name: &str) -> Result<Field> {
        let mut fields = self.format.iter().flat_map(PerfEventFormat::fields);
        match fields.find(|field| field.name() == name && field.size() <= 8) {
            Some(field) => {
                let start = usize::from(field.offset());
                Ok(Field(start..start + usize::from(field.size())))
            }
            None => Err(Error::new(format!("the tracepoint {} lacks the field {name}", self.name))),
        }
    }
}

/// Returns the attributes of a disabled event that writes a plain record once in each `period`.
fn plain_attr(perf_type: u32, config: u64, period: u64) -> perf_event_attr {
    let mut attr = attr::dummy(false);
    attr.type_ = perf_type;
    attr.config = config;
    attr.__bindgen_anon_1.sample_period = period;
    attr.sample_type = PLAIN_FIELDS.bits();
    attr
}

/// What each CPU's [`TraceRing`] is opened with.
pub struct TracePlan {
    /// The id of the tracepoint whose records have stacks.
    pub tracepoint: u64,
    /// How much of the user stack is copied. With zero, there is only the kernel's callchain.
    pub copy_bytes: u32,
    /// Whose stacks are taken.
    pub target: RecordTarget,
    pub ring_bytes: usize,
    /// The ring becomes readable each time that this many bytes have been written.
    pub wakeup_bytes: usize,
}

impl TracePlan {
    /// Returns the format of records with stacks, by trying what the kernel has on `cpu`.
    fn stack_format(&self, cpu: CpuId) -> SampleFormat {
        let max_stack = sys::sysctl("perf_event_max_stack").and_then(|depth| depth.try_into().ok());
        let mut format = SampleFormat {
            fields: PLAIN_FIELDS | SampleFields::CALLCHAIN,
            max_stack: max_stack.unwrap_or(DEFAULT_MAX_STACK),
            ..SampleFormat::default()
        };
        if self.copy_bytes > 0 {
            format.fields |= SampleFields::REGS_USER | SampleFields::STACK_USER;
            format.regs_user = attr::UNWIND_REGS_MASK;
            // `SampleFormat::decode_sample` explains the spare field, which needs Linux 5.11.
            let mut probe = attr::dummy(false);
            probe.sample_type = SampleFields::DATA_PAGE_SIZE.bits();
            let has_spare_field = PerfEvent::open(probe, Target::AllTasks, cpu).is_ok();
            format.fields.set(SampleFields::DATA_PAGE_SIZE, has_spare_field);
        }
        format
    }
}

/// A record in a [`TraceRing`].
pub enum TraceRecord<'a> {
    /// A sample, which may have a stack.
    Sample {
        sample: RawSample<'a>,
        is_in_target: bool,
    },
    Other(RingRecord<'a>),
}

/// What tells the records with stacks from the others.
struct Decoder {
    stack_format: SampleFormat,
    /// The identifiers of the events with stacks, sorted.
    stack_identifiers: Vec<u64>,
}

impl Decoder {
    fn decode<'a>(&self, record: RingRecord<'a>) -> TraceRecord<'a> {
        let identifier = words(record.body).next().unwrap_or(0);
        let is_in_target = self.stack_identifiers.binary_search(&identifier).is_ok();
        let plain_format = SampleFormat { fields: PLAIN_FIELDS, ..SampleFormat::default() };
        let format = if is_in_target { &self.stack_format } else { &plain_format };
        match (record.header.kind == kind::SAMPLE).then(|| format.decode_sample(record.body)) {
            Some(Some(sample)) => TraceRecord::Sample { sample, is_in_target },
            _ => TraceRecord::Other(record),
        }
    }
}

/// The events of one CPU that are enabled together, with their ring.
pub struct TraceRing {
    pub cpu: CpuId,
    ring: Ring<MappedRing>,
    decoder: Decoder,
    // A group's members are closed before its leader, or they would run on by themselves.
    members: Vec<PerfEvent>,
    leader: PerfEvent,
    /// The events with stacks, unless the leader is that.
    targeted: Vec<PerfEvent>,
    owner: PerfEvent,
}

impl TraceRing {
    /// Opens the events of `plan` on a CPU, disabled. With `reports_tasks`, the ring also gets FORK
    /// and EXIT records at all times.
    pub fn open(plan: &TracePlan, cpu: CpuId, reports_tasks: bool) -> Result<Self> {
        Self::try_open(plan, cpu, reports_tasks).map_err(|errno| match errno {
            Errno::EPERM | Errno::ENOMEM => {
                Error::new("its rings pass the limit on locked memory, or it is not allowed")
                    .with_remedy("Run as root, or raise `ulimit -l`.")
            }
            _ => describe_open_error(errno, None),
        })
    }

    fn try_open(plan: &TracePlan, cpu: CpuId, reports_tasks: bool) -> nix::Result<Self> {
        let mut owner_attr = attr::ring_owner(plan.wakeup_bytes);
        owner_attr.set_task(reports_tasks.into());
        owner_attr.set_disabled(0);
        let owner = PerfEvent::open(owner_attr, Target::AllTasks, cpu)?;
        let ring = Ring::new(MappedRing::of_event(&owner, plan.ring_bytes)?);

        let stack_format = plan.stack_format(cpu);
        let plain = plain_attr(bindings::PERF_TYPE_TRACEPOINT, plan.tracepoint, 1);
        let mut with_stack = plain;
        with_stack.sample_type = stack_format.fields.bits();
        with_stack.sample_regs_user = stack_format.regs_user;
        with_stack.sample_stack_user = plan.copy_bytes;
        let targets: Vec<Target<'_>> = match &plan.target {
            RecordTarget::Host => Vec::new(),
            RecordTarget::Cgroups(dirs) => {
                dirs.iter().map(|dir| Target::Cgroup(dir.as_fd())).collect()
            }
            RecordTarget::Threads { tids, .. } => {
                with_stack.set_inherit(1);
                tids.iter().copied().map(Target::Thread).collect()
            }
        };
        let is_host = matches!(plan.target, RecordTarget::Host);
        let leader =
            PerfEvent::open(if is_host { with_stack } else { plain }, Target::AllTasks, cpu)?;
        leader.set_output(&owner)?;
        let mut targeted = Vec::new();
        for target in targets {
            match PerfEvent::open(with_stack, target, cpu) {
                Ok(event) => {
                    event.set_output(&owner)?;
                    targeted.push(event);
                }
                // The thread or the cgroup has gone meanwhile.
                Err(Errno::ESRCH | Errno::ENOENT) => {}
                Err(errno) => return Err(errno),
            }
        }
        let with_stacks = targeted.iter().chain(is_host.then_some(&leader));
        let mut stack_identifiers: Vec<u64> =
            with_stacks.map(PerfEvent::identifier).collect::<nix::Result<_>>()?;
        stack_identifiers.sort_unstable();
        let decoder = Decoder { stack_format, stack_identifiers };
        Ok(Self { cpu, ring, decoder, members: Vec::new(), leader, targeted, owner })
    }

    /// Adds an event without stacks to the group, which writes a record once in each `period`.
    pub fn add_member(&mut self, perf_type: u32, config: u64, period: u64) -> Result<()> {
        let mut attr = plain_attr(perf_type, config, period);
        attr.set_disabled(0);
        let member = self
            .leader
            .open_member(attr, self.cpu)
            .and_then(|member| member.set_output(&self.owner).map(|()| member))
            .map_err(|errno| describe_open_error(errno, None))?;
        self.members.push(member);
        Ok(())
    }

    /// Sets the period of the member that was added last.
    pub fn set_last_period(&self, period: u64) {
        if let Some(member) = self.members.last() {
            member.set_period(period).ok_or_debug("cannot set an event's period");
        }
    }

    /// Enables or disables all its events.
    pub fn set_enabled(&self, enabled: bool) {
        for event in self.targeted.iter().chain([&self.leader]) {
            // It fails only for an event whose thread or CPU has gone.
            event.set_enabled(enabled).ok_or_debug("cannot enable or disable a tracepoint");
        }
    }

    /// Returns whether its CPU has not been offline since it was opened, which ends its events.
    pub fn is_alive(&self) -> bool {
        self.owner.is_alive()
    }

    /// Returns how many bytes wait in the ring.
    pub fn used_bytes(&self) -> usize {
        self.ring.used_bytes()
    }

    /// Visits the records in the ring, and leaves them there.
    pub fn peek(&mut self, mut visit: impl FnMut(TraceRecord<'_>)) {
        self.ring.peek(|record| visit(self.decoder.decode(record)));
    }

    /// Visits the records in the ring, and frees their space.
    pub fn drain(&mut self, mut visit: impl FnMut(TraceRecord<'_>)) {
        self.ring.drain(|record| visit(self.decoder.decode(record)));
    }
}

impl AsFd for TraceRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

/// Returns the thread that was running when a sample was taken.
pub fn running_thread(sample: &RawSample<'_>) -> TaskInCgroup {
    TaskInCgroup { task: sample.task, cgroup: sample.cgroup }
}

/// Copies the stack of a sample, without the kernel's frames for which `is_hidden` holds.
pub fn capture_stack(sample: &RawSample<'_>, is_hidden: impl Fn(u64) -> bool) -> CapturedStack {
    let kept = words(sample.callchain).filter(|&word| !is_hidden(word));
    let cut = sample.is_callchain_cut.then_some(callchain_marker::CUT);
    let has_copy = !sample.user_regs.is_empty();
    CapturedStack {
        callchain: kept.chain(cut).flat_map(u64::to_ne_bytes).collect(),
        regs_and_stack: if has_copy {
            [sample.user_regs, sample.user_stack].concat()
        } else {
            vec![]
        },
        has_only_sp_and_pc: false,
        managed: None,
    }
}

/// Opens a ring with `open` for each online CPU that lacks a live one in `rings`.
pub fn follow_online_cpus(
    rings: &mut Vec<TraceRing>,
    mut open: impl FnMut(CpuId) -> Result<TraceRing>,
) -> Result<()> {
    rings.retain(TraceRing::is_alive);
    for cpu in crate::host::online_cpus()? {
        if rings.iter().all(|ring| ring.cpu != cpu) {
            rings.push(open(cpu)?);
        }
    }
    Ok(())
}
