//! The thread that reads the runtimes' frames on one CPU.
//!
//! It runs in real time, so it must not be able to hurt the host. It sleeps between samples, waits
//! for no other thread of the recorder, and pauses once it has used its share of the CPU. If it
//! should ever spin, `RLIMIT_RTTIME` ends the recorder.

use super::Shared;
use super::timing::{Allowance, Deadline};
use crate::error::{Result, ResultExt};
use crate::events::PerfEvent;
use crate::managed::{
    AttachedProcess, Memory, ProcessMemory, ProcessState, Readers, SampledThread,
};
use crate::model::{
    CpuId, ManagedReading, MissingCause, MissingFrames, MonotonicNs, Pid, PromptReading, TaskId,
    Tid,
};
use crate::records::{SampleFields, SampleFormat, kind, words};
use crate::ring::{MappedRing, Ring, RingRecord};
use crate::sys::{self, Waker, clock};
use crate::util;
use perf_event_open_sys::bindings;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

/// The format of a trigger's records. The registers are `bp`, `sp` and `ip` of x86-64.
pub const FORMAT: SampleFormat = SampleFormat {
    fields: SampleFields::TID.union(SampleFields::TIME).union(SampleFields::REGS_USER),
    read_format: 0,
    branch_sample_type: 0,
    regs_user: 0b111 << 6,
    regs_intr: 0,
    sample_id_all: false,
    period: 0,
    max_stack: 0,
};
/// The writer takes the readings at least once a second.
pub const MAX_QUEUED_READINGS: usize = 2048;
/// The most in the queues of all CPUs.
const MAX_QUEUED_BYTES: usize = 48 << 20;
const MAX_UNKNOWN_PROCESSES: usize = 64;
const EVICTION_INTERVAL: Duration = Duration::from_secs(60);

/// What a CPU's thread is started with.
pub struct Config {
    pub cpu: CpuId,
    pub cpu_count: usize,
    pub shared: Arc<Shared>,
}

/// What a CPU's thread shares with its handle.
struct Control {
    waker: Waker,
    is_stop_requested: AtomicBool,
    /// When the current read began, or zero between reads.
    read_since: AtomicU64,
    read_pid: AtomicU32,
}

/// The handle of a CPU's thread. Dropping it asks that to stop.
pub struct CpuReaderHandle {
    control: Arc<Control>,
    unknown_processes: rtrb::Consumer<Pid>,
    thread: JoinHandle<()>,
}

/// One record of the trigger.
#[derive(Clone, Copy)]
struct Hit {
    task: TaskId,
    thread: SampledThread,
    is_in_kernel: bool,
}

struct CpuReader {
    cpu: CpuId,
    shared: Arc<Shared>,
    control: Arc<Control>,
    readings: rtrb::Producer<PromptReading>,
    unknown_processes: rtrb::Producer<Pid>,
    readers: Readers,
    deadline: Deadline,
}

/// Starts the thread for the `ring` that `owner` has, and returns it with the queue of its readings.
pub fn start(
    config: Config,
    owner: Arc<PerfEvent>,
    ring: Ring<MappedRing>,
) -> Result<(CpuReaderHandle, rtrb::Consumer<PromptReading>)> {
    let control = Arc::new(Control {
        waker: Waker::new().context("cannot make a waker")?,
        is_stop_requested: AtomicBool::new(false),
        read_since: AtomicU64::new(0),
        read_pid: AtomicU32::new(0),
    });
    let (readings, queue) = rtrb::RingBuffer::new(MAX_QUEUED_READINGS);
    let (unknown_sender, unknown_processes) = rtrb::RingBuffer::new(MAX_UNKNOWN_PROCESSES);
    let thread_control = control.clone();
    let thread = util::spawn(&format!("nsr-frames-{}", config.cpu), move || {
        let is_pinned = sys::pin_thread(config.cpu);
        let displaces_others = sys::make_thread_prompt() && is_pinned;
        let reader = CpuReader {
            cpu: config.cpu,
            shared: config.shared,
            control: thread_control,
            readings,
            unknown_processes: unknown_sender,
            readers: Readers::new(config.cpu_count),
            deadline: Deadline::new(time_fastest_read(), displaces_others),
        };
        reader.run(&owner, ring);
    })?;
    Ok((CpuReaderHandle { control, unknown_processes, thread }, queue))
}

/// Returns how long the smallest read of a process's memory takes on this machine.
fn time_fastest_read() -> Duration {
    let own = ProcessMemory::new(Tid(std::process::id()));
    let time_one = |_| {
        let start = clock::now();
        (&own as &dyn Memory).word(sys::initial_stack_address(), 0);
        clock::now().since(start)
    };
    (0..16).map(time_one).min().unwrap_or_default()
}

impl CpuReaderHandle {
    /// Asks the thread to stop.
    pub fn stop(&self) {
        self.control.is_stop_requested.store(true, Relaxed);
        self.control.waker.wake();
    }

    /// Returns whether the thread has stopped or crashed.
    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Returns the process that it is reading, if it began that before `time`.
    pub fn process_read_since(&self, time: MonotonicNs) -> Option<Pid> {
        let since = self.control.read_since.load(Relaxed);
        (1..time.0).contains(&since).then(|| Pid(self.control.read_pid.load(Relaxed)))
    }

    /// Removes and returns the processes that it could not read for lack of a probe.
    pub fn take_unknown_processes(&mut self) -> impl Iterator<Item = Pid> {
        std::iter::from_fn(|| self.unknown_processes.pop().ok()).take(MAX_UNKNOWN_PROCESSES)
    }
}

impl Drop for CpuReaderHandle {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Hit {
    fn decode(record: RingRecord<'_>) -> Option<Self> {
        let sample =
            FORMAT.decode_sample(record.body).filter(|_| record.header.kind == kind::SAMPLE)?;
        let mut registers = words(sample.user_regs);
        let (frame_pointer, stack_pointer) = (registers.next(), registers.next()?);
        let pc = registers.next()?;
        let mode = u32::from(record.header.misc) & bindings::PERF_RECORD_MISC_CPUMODE_MASK;
        Some(Self {
            task: sample.task,
            thread: SampledThread { time: sample.time, pc, stack_pointer, frame_pointer },
            is_in_kernel: mode == bindings::PERF_RECORD_MISC_KERNEL,
        })
    }
}

impl CpuReader {
    fn run(mut self, owner: &PerfEvent, mut ring: Ring<MappedRing>) {
        let mut allowance = Allowance::default();
        let mut next_eviction = clock::now() + EVICTION_INTERVAL;
        let mut hits = Vec::new();
        while !self.control.is_stop_requested.load(Relaxed) {
            let slept_at = clock::now();
            self.control.waker.wait([Some(owner.as_fd())], next_eviction);
            let woke_at = clock::now();
            ring.drain(|record| hits.extend(Hit::decode(record)));
            // Only the newest can still be in time.
            while let Some(hit) = hits.pop() {
                let start =
                    self.deadline.start(hit.thread.time, hit.is_in_kernel, slept_at, woke_at);
                self.on_hit(hit, start);
            }
            if woke_at >= next_eviction {
                self.readers.evict_unused(woke_at - EVICTION_INTERVAL);
                next_eviction = woke_at + EVICTION_INTERVAL;
            }
            if let Some(pause_end) = allowance.spend(woke_at, clock::now()) {
                self.control.waker.wait([], pause_end);
            }
        }
    }

    /// Reads the thread of `hit`, which cannot have moved on before `start`.
    fn on_hit(&mut self, hit: Hit, start: MonotonicNs) {
        let state = self.shared.processes.get(hit.task.pid);
        if state.as_ref().is_none_or(|state| state.needs_probe(start))
            && self.unknown_processes.push(hit.task.pid).is_ok()
        {
            self.shared.waker.wake();
        }
        let learned_before = self.readers.learned_bytes();
        let frames = match state {
            _ if self.readings.is_full() => return,
            Some(ProcessState::Attached(process)) => Some(self.read(&process, hit, start)),
            Some(ProcessState::Refused { missing, .. }) => Some(Err(missing)),
            Some(ProcessState::Other { is_in_target: true, .. }) => None,
            _ => return,
        };
        let SampledThread { time, pc, stack_pointer, .. } = hit.thread;
        let new_name_bytes = self.readers.learned_bytes().wrapping_sub(learned_before);
        let reading =
            PromptReading { tid: hit.task.tid, time, pc, stack_pointer, frames, new_name_bytes };
        self.shared.queued_bytes.fetch_add(reading.heap_bytes(), Relaxed);
        // There is room, since only this thread fills the queue.
        let _ = self.readings.push(reading);
    }

    fn read(
        &mut self,
        process: &Arc<AttachedProcess>,
        hit: Hit,
        start: MonotonicNs,
    ) -> ManagedReading {
        let missing = |cause| MissingFrames::new(process.language, cause);
        let began = clock::now();
        if self.deadline.has_passed(start, began) {
            return Err(missing(MissingCause::LATE));
        }
        if self.shared.queued_bytes.load(Relaxed) > MAX_QUEUED_BYTES {
            return Err(missing(MissingCause::TOO_MANY));
        }
        self.control.read_pid.store(hit.task.pid.0, Relaxed);
        self.control.read_since.store(began.0, Relaxed);
        let memory = ProcessMemory::for_one_stack(hit.task.tid);
        let mut copied_at = None;
        let stack = self.readers.with_reader(hit.task.pid, process, began, |reader| {
            reader.read(&memory, hit.thread, &mut || copied_at = Some(clock::now()))
        });
        let copied_at = copied_at.unwrap_or(began);
        let is_late = self.deadline.has_passed(start, copied_at)
            || (Deadline::needs_proof(start, copied_at) && !self.has_stayed(hit.task.tid));
        self.control.read_since.store(0, Relaxed);
        match memory.failure() {
            Some(cause) => Err(missing(cause)),
            None if is_late => Err(missing(MissingCause::LATE)),
            None => stack.map_err(missing),
        }
    }

    /// Returns whether a thread is still on this CPU, where it cannot run while this one does.
    fn has_stayed(&self, tid: Tid) -> bool {
        let stat = self.shared.procfs.open_thread_dir(tid).ok().and_then(|dir| dir.stat());
        stat.is_some_and(|stat| stat.cpu == self.cpu)
    }
}
