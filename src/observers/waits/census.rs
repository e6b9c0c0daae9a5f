//! Reading silent threads from /proc: their state, their kernel stack, and a copy of their own.
//!
//! Such a read can hang, as when the process holds the lock of its memory on a dead filesystem. So
//! it runs on a worker, and a thread that cannot be read in time counts with an unknown state.

use super::PERIOD;
use super::kernel_functions::KernelFunctions;
use super::schedule::{Feedback, LastReading, SilentThread};
use super::window::{Holder, Window};
use crate::events::CallGraph;
use crate::host::{PidDir, ThreadStatus};
use crate::managed::{FrameReader, ProcessMemory, ProcessState, Processes, Readers, SampledThread};
use crate::model::{
    CapturedStack, CgroupKey, CpuId, ManagedReading, ManagedStack, MissingFrames, MonotonicNs,
    Observation, ObservedWait, Pid, TaskInCgroup, WaitState, Witness,
};
use crate::observers::throttling::{RunnableSigns, ThrottleTable};
use crate::observers::{ObservationSender, Scope};
use crate::pipeline::TargetFilter;
use crate::records::callchain_marker;
use crate::sys::{self, clock};
use crate::unwind::registers_of_sp_and_pc;
use crate::util::Random;
use crate::util::{Job, PoolConfig, QueueKey, WorkerPool};
use crossbeam_channel::{Receiver, Sender};
use foldhash::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const POOL: PoolConfig = PoolConfig {
    thread_name: "nsr-census",
    raises_priority: true,
    spawn_after: Duration::from_millis(100),
    hang_timeout: Duration::from_millis(500),
};
const COPY_BYTES: usize = 32 << 10;
/// Its readers of runtimes' frames have the budget of one in this many CPUs.
const READERS_SHARE: usize = 4;
const READER_LIFETIME: Duration = Duration::from_secs(120);
/// A thread's cgroup is read again when it was last confirmed this long ago.
const MAX_CGROUP_AGE: Duration = Duration::from_secs(2);
/// A wait is long once its thread has not run for this long.
const LONG_WAIT: Duration = Duration::from_secs(2);

/// What all readings need.
struct Shared {
    scope: Scope,
    functions: Arc<KernelFunctions>,
    throttling: Arc<ThrottleTable>,
    sender: ObservationSender,
    feedback: Sender<Feedback>,
    processes: Arc<Processes>,
    frame_readers: Mutex<Readers>,
}

/// What ran on each CPU at the end of a window. An idle CPU has `None`.
type Holders = HashMap<CpuId, Option<TaskInCgroup>>;

/// The handle of the workers that read threads.
pub struct Census {
    shared: Arc<Shared>,
    pool: WorkerPool,
    feedback: Receiver<Feedback>,
    random: Random,
}

impl Census {
    /// Creates it. Its first worker starts with the first reading.
    pub fn new(
        scope: &Scope,
        functions: Arc<KernelFunctions>,
        throttling: Arc<ThrottleTable>,
        sender: ObservationSender,
        processes: Arc<Processes>,
    ) -> Self {
        // Each reading gives one report at most, and they are taken before the next are started.
        let (feedback, receiver) = crossbeam_channel::unbounded();
        let frame_readers = Mutex::new(Readers::new(READERS_SHARE));
        let shared = Shared {
            scope: scope.clone(),
            functions,
            throttling,
            sender,
            feedback,
            processes,
            frame_readers,
        };
        let pool = WorkerPool::new(POOL);
        Self { shared: Arc::new(shared), pool, feedback: receiver, random: Random::new() }
    }

    /// Starts to read `threads`, which were silent in a window that ended at `time`.
    pub fn start(
        &mut self,
        threads: Vec<SilentThread>,
        window: &Window,
        time: MonotonicNs,
        period: Duration,
    ) {
        let holders = window.last_holders().filter_map(|(cpu, holder)| match holder {
            Holder::Idle => Some((cpu, None)),
            Holder::Thread(tid) => Some((cpu, Some(window.identity(tid)?))),
        });
        let holders: Arc<Holders> = Arc::new(holders.collect());
        self.pool.submit(threads.into_iter().map(|silent| {
            let task = silent.thread.task;
            let process = if task.pid == Pid::NONE { task.tid.0 } else { task.pid.0 };
            let reading = Reading {
                shared: self.shared.clone(),
                holders: holders.clone(),
                silent,
                time,
                chance: self.random.fraction(),
                wait: Some(ObservedWait {
                    thread: silent.thread,
                    state: WaitState::UNKNOWN,
                    weight: period * silent.windows,
                    is_long: false,
                    blocker: None,
                    waker: None,
                    stack: Some(CapturedStack::default()),
                }),
            };
            Job::with_key(QueueKey::Process(process), move || reading.run())
        }));
    }

    /// Removes and returns the reports on the threads that have been read.
    pub fn take_feedback(&self) -> impl Iterator<Item = Feedback> {
        self.feedback.try_iter()
    }

    /// Waits a moment for the readings that have been started.
    pub fn finish(&self) {
        let deadline = Instant::now() + POOL.spawn_after;
        while self.pool.backlog() > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The reading of one thread. Dropping it sends its wait, as far as that has been filled in.
struct Reading {
    shared: Arc<Shared>,
    holders: Arc<Holders>,
    silent: SilentThread,
    time: MonotonicNs,
    /// A random number from 0 to 1.
    chance: f64,
    wait: Option<ObservedWait>,
}

impl Drop for Reading {
    fn drop(&mut self) {
        // A thread that was not silent may have been running.
        let may_be_no_wait = |wait: &ObservedWait| {
            self.silent.counts_only_if_blocked && wait.state == WaitState::UNKNOWN
        };
        if let Some(wait) = self.wait.take().filter(|wait| !may_be_no_wait(wait)) {
            self.shared.sender.send(self.time, Observation::Wait(wait));
        }
    }
}

impl Reading {
    fn run(mut self) {
        if clock::now() > self.time + PERIOD {
            return;
        }
        let Some(wait) = self.wait.take() else { return };
        let feedback = self.read(wait).unwrap_or(Feedback::Gone(self.silent.thread.task.tid));
        // The observer has stopped if nobody receives it.
        let _ = self.shared.feedback.send(feedback);
    }

    /// Fills `wait` in, and keeps it if the thread was waiting. Returns `None` if that has gone.
    fn read(&mut self, mut wait: ObservedWait) -> Option<Feedback> {
        let tid = wait.thread.task.tid;
        let dir = self.shared.scope.procfs.open_thread_dir(tid).ok()?;
        let run_counter = dir.run_counter();
        let read_run_count = || run_counter.as_ref()?.read();
        let run_count = read_run_count();
        let stat = dir.stat().filter(|stat| !stat.is_zombie)?;
        if stat.is_kernel_thread {
            return Some(Feedback::Ignored(tid));
        }
        if wait.thread.task.pid == Pid::NONE && !self.shared.processes.is_empty() {
            wait.thread.task.pid = dir.process_id()?;
            self.silent.thread.task.pid = wait.thread.task.pid;
        }
        let status = stat.status;
        if status == ThreadStatus::Runnable && self.silent.counts_only_if_blocked {
            let SilentThread { thread, cgroup_time, .. } = self.silent;
            return Some(Feedback::Read { thread, cgroup_time, reading: None });
        }
        // The memory of a thread that has left the target is not read.
        let mut cgroup_time = self.silent.cgroup_time;
        if self.time > cgroup_time + MAX_CGROUP_AGE {
            wait.thread.cgroup = self.read_cgroup(&dir)?;
            cgroup_time = self.time;
        }
        let functions = &self.shared.functions;
        let mut pcs = Vec::new();
        if status != ThreadStatus::Runnable || functions.tells_throttling() {
            // One byte into a function is still in it when it is taken for a return address.
            dir.for_each_kernel_frame(|name| {
                pcs.extend(functions.address_of(name).map(|at| at + 1))
            });
        }
        wait.state = functions.state_of(status, pcs.iter().copied());
        wait.stack = (status != ThreadStatus::Runnable).then(|| self.copy_stack(&dir, &pcs));
        if let Some(stack) = &mut wait.stack
            && read_run_count() != run_count
        {
            *stack = CapturedStack::default();
        }

        let thread = wait.thread;
        wait.is_long = self.is_long(run_count);
        self.wait = match status {
            ThreadStatus::Runnable => self.add_blocker(wait, stat.cpu),
            _ => Some(wait),
        };
        let reading = run_count.map(|run_count| LastReading { time: self.time, run_count });
        Some(Feedback::Read { thread, cgroup_time, reading })
    }

    /// Returns the stack of a blocked thread, whose kernel frames are at `kernel_pcs`.
    fn copy_stack(&self, dir: &PidDir, kernel_pcs: &[u64]) -> CapturedStack {
        let mut callchain = [&[callchain_marker::KERNEL], kernel_pcs].concat();
        let mut regs_and_stack = Vec::new();
        let mut managed = None;
        match dir.blocked_at() {
            Some(place) => {
                callchain.extend([callchain_marker::USER, place.pc]);
                if self.shared.scope.call_graph != CallGraph::None {
                    regs_and_stack = registers_of_sp_and_pc(place.sp, place.pc);
                    let tid = self.silent.thread.task.tid;
                    sys::append_memory(tid, place.sp, COPY_BYTES, &mut regs_and_stack);
                    managed = self.read_runtime_frames(place.pc, place.sp);
                }
            }
            None => callchain.push(callchain_marker::CUT),
        }
        let callchain = callchain.into_iter().flat_map(u64::to_ne_bytes).collect();
        CapturedStack { callchain, regs_and_stack, has_only_sp_and_pc: true, managed }
    }

    /// Returns the managed frames of a blocked thread, if its process has such a runtime.
    fn read_runtime_frames(&self, pc: u64, sp: u64) -> Option<ManagedReading> {
        let Shared { scope, processes, frame_readers, .. } = &*self.shared;
        let task = self.silent.thread.task;
        let pid = task.pid;
        if matches!(processes.get(pid)?, ProcessState::Candidate) {
            processes
                .begin_probe(pid, self.time)?
                .run(scope.procfs.try_pid_dir(pid.leader()).as_ref());
        }
        let process = match processes.get(pid)? {
            ProcessState::Attached(process) => process,
            ProcessState::Refused { missing, .. } => return Some(Err(missing)),
            _ => return None,
        };
        let memory = ProcessMemory::for_one_stack(task.tid);
        let thread = SampledThread { time: self.time, pc, stack_pointer: sp, frame_pointer: None };
        let read = |reader: &mut dyn FrameReader| reader.read(&memory, thread, &mut || ());
        // A worker that hangs keeps the lock.
        let mut stack = match frame_readers.try_lock() {
            Ok(mut readers) => {
                readers.evict_unused(self.time - READER_LIFETIME);
                readers.with_reader(pid, &process, self.time, read)
            }
            Err(_) => read(&mut *process.reader.fresh_copy()),
        };
        // The caller checks that the thread has not run.
        if let Ok(ManagedStack { witness: witness @ Witness::PointsInto(_), .. }) = &mut stack {
            *witness = Witness::None;
        }
        let stack = memory.failure().map_or(stack, Err);
        Some(stack.map_err(|cause| MissingFrames::new(process.language, cause)))
    }

    /// Returns the thread's cgroup, or `None` if that is outside the target.
    fn read_cgroup(&self, dir: &PidDir) -> Option<CgroupKey> {
        let Scope { hierarchy, filter, .. } = &self.shared.scope;
        let known = self.silent.thread.cgroup;
        let Some(path) = hierarchy.cgroup_of(dir) else { return Some(known) };
        let has_left = matches!(filter, TargetFilter::Cgroups(_)) && !filter.includes_cgroup(&path);
        (!has_left).then(|| hierarchy.key_at(&path).unwrap_or(CgroupKey::NONE))
    }

    /// Returns whether nothing shows that the thread has run within [`LONG_WAIT`].
    fn is_long(&self, run_count: Option<u64>) -> bool {
        let SilentThread { last_active, last_reading, .. } = self.silent;
        let has_run_since = last_reading.filter(|last| Some(last.run_count) != run_count);
        self.time.since(has_run_since.map_or(last_active, |last| last.time.max(last_active)))
            > LONG_WAIT
    }

    /// Completes the wait of a runnable thread that is queued on `cpu`, unless it was none.
    fn add_blocker(&self, mut wait: ObservedWait, cpu: CpuId) -> Option<ObservedWait> {
        // Where the holder is unknown, it may be this very thread.
        let holder = *self.holders.get(&cpu)?;
        let signs = RunnableSigns {
            has_throttled_stack: (self.shared.functions.tells_throttling())
                .then_some(wait.state == WaitState::THROTTLED),
            is_cpu_idle: holder.is_none(),
        };
        wait.state = self.shared.throttling.state_of(wait.thread.cgroup, signs, self.chance);
        wait.is_long = false;
        if wait.state == WaitState::RUNNABLE {
            // Beside an idle CPU, it can only have woken up after the window.
            wait.blocker = Some(holder?);
        }
        Some(wait)
    }
}
