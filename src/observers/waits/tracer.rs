//! Tracing the scheduler on all CPUs for one window at a time: the [`Tracer`].

use super::control::Control;
use super::kernel_functions::KernelFunctions;
use super::window::{RecordId, SchedulerAction, SchedulerEvent};
use crate::error::{Result, ResultExt};
use crate::events::{CallGraph, Tracefs};
use crate::host::ThreadStatus;
use crate::model::{CapturedStack, CpuId, MonotonicNs, TaskId, TaskInCgroup, Tid, TimeSpan, nanos};
use crate::observers::Scope;
use crate::observers::trace_ring::{
    Field, KernelTracepoint, TracePlan, TraceRecord, TraceRing, capture_stack, follow_online_cpus,
    running_thread,
};
use crate::records::{Callchain, RawSample, RecordBody, SampleFormat};
use crate::ring::RingRecord;
use crate::sys::clock;
use foldhash::{HashMap, HashSet};
use nix::poll::{PollFd, PollFlags, ppoll};
use perf_event_open_sys::bindings;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

const COPY_BYTES: u32 = 16 << 10;
const RING_BYTES: usize = 1 << 20;
/// A window is as long as it takes the busiest CPU to write this much, or this many switches.
const WINDOW_BYTES: f64 = 0.45 * RING_BYTES as f64;
const WINDOW_SWITCHES: f64 = 60.0;
/// A window ends early once a ring has this much, so that a sudden storm costs no more.
const FULL_BYTES: usize = RING_BYTES * 3 / 4;
/// A window up to this length is not ended early, since watching the rings takes more wakeups than
/// the window itself. A ring that fills up still cuts the window's span.
const MAX_UNWATCHED_WINDOW: Duration = Duration::from_millis(10);
const MIN_WINDOW: Duration = Duration::from_micros(250);
const FIRST_WINDOW: Duration = Duration::from_millis(4);
const MAX_WINDOW: Duration = Duration::from_millis(100);
const CPU_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// The bits of `prev_state`. A preempted thread has none of them.
const STATE_BITS: u64 = 0xff;
const UNINTERRUPTIBLE: u64 = 0x2;
const DEAD_OR_ZOMBIE: u64 = 0x30;
/// The bits of `common_flags` for a hard and for a soft interrupt.
const IN_INTERRUPT: u64 = 0x18;

/// Something that a trace shows about which threads there are.
#[derive(Clone, Copy, Debug)]
pub enum TaskChange {
    Forked {
        task: TaskId,
        parent: TaskId,
    },
    Exited(Tid),
    /// A thread of the target has left its CPU. The kernel's own have no user stack.
    InTarget {
        thread: TaskInCgroup,
        has_user_stack: bool,
    },
    OutsideTarget(Tid),
}

/// The records of one window, without their stacks, which are still in the rings.
#[derive(Default)]
pub struct Trace {
    /// The time in which all CPUs were traced.
    pub span: TimeSpan<MonotonicNs>,
    /// In time order, as are the changes.
    pub events: Vec<SchedulerEvent>,
    pub task_changes: Vec<(MonotonicNs, TaskChange)>,
    pub has_lost_records: bool,
    /// How many records of each ring it has been made of.
    record_counts: Vec<u32>,
}

/// Where the scheduler's tracepoints have their fields.
struct Tracepoints {
    switch: u64,
    /// The others are those of `sched_waking`, `sched_wakeup_new` and `sched_migrate_task`.
    others: [OtherTracepoint; 3],
    kind: Field,
    flags: Field,
    previous: Field,
    previous_state: Field,
    next: Field,
}

struct OtherTracepoint {
    id: u64,
    tid: Field,
    cpu: Field,
    is_migration: bool,
}

impl Tracepoints {
    fn load() -> Result<Self> {
        let tracefs = Tracefs::open()?;
        let switch = KernelTracepoint::load(&tracefs, "sched:sched_switch")?;
        let other = |name: &'static str, cpu_field: &str| -> Result<OtherTracepoint> {
            let tracepoint = KernelTracepoint::load(&tracefs, name)?;
            Ok(OtherTracepoint {
                id: tracepoint.id,
                tid: tracepoint.field("pid")?,
                cpu: tracepoint.field(cpu_field)?,
                is_migration: cpu_field == "dest_cpu",
            })
        };
        Ok(Self {
            switch: switch.id,
            others: [
                other("sched:sched_waking", "target_cpu")?,
                other("sched:sched_wakeup_new", "target_cpu")?,
                other("sched:sched_migrate_task", "dest_cpu")?,
            ],
            kind: switch.field("common_type")?,
            flags: switch.field("common_flags")?,
            previous: switch.field("prev_pid")?,
            previous_state: switch.field("prev_state")?,
            next: switch.field("next_pid")?,
        })
    }

    /// Returns what a sample says. `record` is its place, if it has a stack.
    fn decode(
        &self,
        sample: &RawSample<'_>,
        record: Option<RecordId>,
        functions: &KernelFunctions,
    ) -> SchedulerAction {
        let payload = sample.payload;
        let kind = self.kind.read(payload);
        if let Some(other) = self.others.iter().find(|other| other.id == kind) {
            let tid = Tid(other.tid.read(payload) as u32);
            let cpu = CpuId(other.cpu.read(payload) as u32);
            let is_by_interrupt = self.flags.read(payload) & IN_INTERRUPT != 0;
            return match other.is_migration {
                true => SchedulerAction::Migrate { tid, cpu },
                false => SchedulerAction::Wake { tid, cpu, is_by_interrupt },
            };
        }
        if kind != self.switch {
            return SchedulerAction::Tick;
        }
        let status = match self.previous_state.read(payload) & STATE_BITS {
            0 => Some(ThreadStatus::Runnable),
            UNINTERRUPTIBLE => Some(ThreadStatus::Uninterruptible),
            bits if bits & DEAD_OR_ZOMBIE != 0 => None,
            _ => Some(ThreadStatus::Interruptible),
        };
        let pcs = Callchain(sample.callchain).kernel_pcs();
        SchedulerAction::Switch {
            previous: Tid(self.previous.read(payload) as u32),
            state: status.map(|status| functions.state_of(status, pcs)),
            record,
            next: Tid(self.next.read(payload) as u32),
        }
    }
}

/// The rings of all CPUs, with what decides the length of the next window.
pub struct Tracer {
    plan: TracePlan,
    tracepoints: Tracepoints,
    functions: Arc<KernelFunctions>,
    rings: Vec<TraceRing>,
    next_cpu_check: MonotonicNs,
    window_length: Duration,
    /// The period of the clock that shows who runs on a CPU without switches.
    tick_period: Duration,
    control: Control,
    /// The changes from records that came after the last trace, and before its rings were emptied.
    carried: Trace,
}

impl Tracer {
    /// Opens the events of all online CPUs, disabled.
    pub fn open(scope: &Scope, functions: Arc<KernelFunctions>) -> Result<Self> {
        let tracepoints = Tracepoints::load()?;
        let plan = TracePlan {
            tracepoint: tracepoints.switch,
            copy_bytes: if scope.call_graph == CallGraph::None { 0 } else { COPY_BYTES },
            target: scope.target.clone(),
            ring_bytes: RING_BYTES,
            wakeup_bytes: RING_BYTES - FULL_BYTES,
        };
        let mut tracer = Self {
            plan,
            tracepoints,
            functions,
            rings: Vec::new(),
            next_cpu_check: MonotonicNs::ZERO,
            window_length: FIRST_WINDOW,
            tick_period: FIRST_WINDOW,
            control: Control::default(),
            carried: Trace::default(),
        };
        tracer.open_new_cpus()?;
        Ok(tracer)
    }

    fn open_new_cpus(&mut self) -> Result<()> {
        self.next_cpu_check = clock::now() + CPU_CHECK_INTERVAL;
        follow_online_cpus(&mut self.rings, |cpu| {
            let mut ring = TraceRing::open(&self.plan, cpu, true)?;
            for other in &self.tracepoints.others {
                ring.add_member(bindings::PERF_TYPE_TRACEPOINT, other.id, 1)?;
            }
            let cpu_clock = bindings::PERF_COUNT_SW_CPU_CLOCK.into();
            ring.add_member(bindings::PERF_TYPE_SOFTWARE, cpu_clock, nanos(self.tick_period))?;
            Ok(ring)
        })
    }

    /// Returns how many CPUs it traces.
    pub fn cpu_count(&self) -> usize {
        self.rings.len()
    }

    /// Returns how long the next window should be.
    pub fn window_length(&self) -> Duration {
        self.window_length
    }

    /// Returns the shortest time between windows at which their control stays cheap.
    pub fn affordable_period(&self) -> Duration {
        self.control.affordable_period()
    }

    /// Traces from now until `end`, or until a ring is nearly full. [`Self::release`] must follow.
    pub fn trace_until(&mut self, end: MonotonicNs) -> Trace {
        if clock::now() >= self.next_cpu_check {
            self.open_new_cpus().ok_or_debug("cannot trace a new CPU");
        }
        let mut trace = std::mem::take(&mut self.carried);
        for ring in &mut self.rings {
            ring.drain(|record| add_task_record(&mut trace, record));
        }

        self.control.set_enabled(&self.rings, true);
        let start = clock::now();
        // Each CPU must get a tick. The end is before this thread wakes and displaces another.
        let end = self.sleep_until(end.max(start + self.tick_period + MIN_WINDOW / 4));
        self.control.set_enabled(&self.rings, false);

        trace.span = TimeSpan::new(start, end);
        let mut load: f64 = 0.0;
        for index in 0..self.rings.len() {
            load = load.max(self.read_ring(index, &mut trace));
        }
        self.adapt_length(end.since(start), load);
        trace.span.to = trace.span.to.max(start);
        for event in trace.events.iter().filter(|event| event.current.task.tid == Tid::ZERO) {
            self.control.note_idle(event.cpu, end);
        }
        trace.events.sort_by_key(|event| event.time);
        trace.task_changes.sort_by_key(|&(time, _)| time);
        trace
    }

    /// Sleeps until `end` or a nearly full ring, and returns the time at which either came.
    fn sleep_until(&self, end: MonotonicNs) -> MonotonicNs {
        let watched = self.rings.iter().filter(|_| self.window_length > MAX_UNWATCHED_WINDOW);
        let mut fds: Vec<PollFd<'_>> =
            watched.map(|ring| PollFd::new(ring.as_fd(), PollFlags::POLLIN)).collect();
        loop {
            let now = clock::now();
            if now >= end || self.rings.iter().any(|ring| ring.used_bytes() >= FULL_BYTES) {
                return now.min(end);
            }
            // An interrupted wait is like an early one.
            let _ = ppoll(&mut fds, Some(end.since(now).into()), None);
            // The event of a CPU that has gone offline may stay ready.
            fds.retain(|fd| !fd.revents().is_some_and(|flags| flags.contains(PollFlags::POLLHUP)));
        }
    }

    /// Adds the records of one ring to `trace`, and returns how many windows' worth they are.
    fn read_ring(&mut self, ring_index: usize, trace: &mut Trace) -> f64 {
        let ring = &mut self.rings[ring_index];
        let cpu = ring.cpu;
        let used_bytes = ring.used_bytes();
        let mut index = 0;
        let mut switch_count = 0;
        let mut last_time = trace.span.from;
        // The switches of this CPU, with whether the thread that left is in the target.
        let mut switches: Vec<(SchedulerEvent, Option<bool>)> = Vec::new();
        ring.peek(|record| {
            let place = RecordId { ring: ring_index as u32, index };
            index += 1;
            let TraceRecord::Sample { sample, is_in_target } = record else {
                return add_task_record(trace, record);
            };
            last_time = sample.time;
            let action =
                self.tracepoints.decode(&sample, is_in_target.then_some(place), &self.functions);
            let current = running_thread(&sample);
            let event = SchedulerEvent { time: sample.time, cpu, current, action };
            let SchedulerAction::Switch { previous, .. } = action else {
                return trace.events.push(event);
            };
            let has_user_stack =
                is_in_target.then(|| Callchain(sample.callchain).user_pcs().next().is_some());
            // Unless the target is the host, a switch in it has two records, in either order.
            match switches.last_mut() {
                Some(last) if leaving_thread(&last.0) == Some(previous) => {
                    if is_in_target {
                        *last = (event, has_user_stack);
                    }
                }
                _ => {
                    switch_count += 1;
                    switches.push((event, has_user_stack));
                }
            }
        });
        trace.record_counts.push(index);
        if used_bytes + 2 * COPY_BYTES as usize > RING_BYTES {
            trace.span.to = trace.span.to.min(last_time);
        }

        for (event, has_user_stack) in switches {
            trace.events.push(event);
            let thread = event.current;
            // At the edges of the window, only one of a switch's two events may be enabled.
            let is_inside = trace.span.from < event.time && event.time < trace.span.to;
            let change = match has_user_stack {
                _ if [Tid::ZERO, Tid::NONE].contains(&thread.task.tid) => continue,
                Some(has_user_stack) => TaskChange::InTarget { thread, has_user_stack },
                None if is_inside => TaskChange::OutsideTarget(thread.task.tid),
                None => continue,
            };
            trace.task_changes.push((event.time, change));
        }
        (used_bytes as f64 / WINDOW_BYTES).max(f64::from(switch_count) / WINDOW_SWITCHES)
    }

    /// Sets the length of the next windows, after one of `length` had `load` times what it should.
    fn adapt_length(&mut self, length: Duration, load: f64) {
        let fitting = length.div_f64(load.max(0.01)).clamp(MIN_WINDOW, MAX_WINDOW);
        // The rate is averaged, so the length falls at once and rises slowly.
        let rate = 0.7 / self.window_length.as_secs_f64() + 0.3 / fitting.as_secs_f64();
        self.window_length = Duration::from_secs_f64(1.0 / rate);
        if !(0.3..0.7).contains(&self.tick_period.div_duration_f64(self.window_length)) {
            self.tick_period = self.window_length / 2;
            for ring in &self.rings {
                ring.set_last_period(nanos(self.tick_period));
            }
        }
    }

    /// Empties the rings, and returns the stacks of the `wanted` records of `trace`.
    pub fn release(
        &mut self,
        trace: &Trace,
        wanted: &HashSet<RecordId>,
    ) -> HashMap<RecordId, CapturedStack> {
        let mut stacks = HashMap::default();
        for ((ring_index, ring), &count) in (0..).zip(&mut self.rings).zip(&trace.record_counts) {
            let mut index = 0;
            ring.drain(|record| {
                let place = RecordId { ring: ring_index, index };
                index += 1;
                match record {
                    TraceRecord::Sample { sample, .. } if wanted.contains(&place) => {
                        let is_hidden = |address: u64| self.functions.is_hidden(address);
                        stacks.insert(place, capture_stack(&sample, is_hidden));
                    }
                    _ if place.index >= count => add_task_record(&mut self.carried, record),
                    _ => {}
                }
            });
        }
        stacks
    }
}

fn leaving_thread(event: &SchedulerEvent) -> Option<Tid> {
    match event.action {
        SchedulerAction::Switch { previous, .. } => Some(previous),
        _ => None,
    }
}

/// Adds what a FORK, EXIT or LOST record says to `trace`.
fn add_task_record(trace: &mut Trace, record: TraceRecord<'_>) {
    let TraceRecord::Other(RingRecord { header, body, .. }) = record else { return };
    let Some(record) = SampleFormat::default().decode_sideband(header, body) else { return };
    let change = match record.body {
        RecordBody::Fork { task, parent } => TaskChange::Forked { task, parent },
        RecordBody::Exit { task, .. } => TaskChange::Exited(task.tid),
        RecordBody::Lost { .. } => return trace.has_lost_records = true,
        _ => return,
    };
    trace.task_changes.push((record.time, change));
}
