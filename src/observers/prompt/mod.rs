//! Reading a thread's Python or JavaScript frames right after it was sampled: the *prompt read*.
//!
//! A sample's own ring cannot wake a reader for some programs only. So a second event, the
//! *trigger*, is the tracepoint of the timer that takes samples, with a filter on the thread's
//! name. It fires in the same interrupt, and wakes a real-time thread that is bound to that CPU.
//! That thread displaces the sampled one, and reads it before it has run again.
//!
//! - The [`PromptPort`] follows runtimes' processes through the writer's records.
//! - The [`PromptObserver`] keeps the triggers' `names` up to date, and has processes probed.
//! - `cpu_reader` is the thread of one CPU, and `timing` its deadline and its limit on CPU time.
//!
//! Nothing is opened, and no CPU has a thread, before a runtime's process has been seen.

mod cpu_reader;
mod names;
mod port;
mod timing;
mod triggers;

pub use port::PromptPort;

use super::{Scope, Stop};
use crate::error::Result;
use crate::host::Procfs;
use crate::managed::{ProcessState, Processes};
use crate::model::{MonotonicNs, Pid, PromptReading, TaskId};
use crate::sys::{self, Waker, clock};
use crate::util::{Job, PoolConfig, QueueKey, WorkerPool};
use crate::workers::LiveTarget;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use foldhash::HashSet;
use names::ThreadNames;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use triggers::Triggers;

const POOL: PoolConfig = PoolConfig {
    thread_name: "nsr-probe",
    raises_priority: true,
    spawn_after: Duration::from_millis(100),
    hang_timeout: Duration::from_secs(2),
};
const MAX_WANTED_THREADS: usize = 4096;
const MAX_THREADS_OF_NEW_PROCESS: usize = 16;
/// How often the CPUs' threads and the table of processes are checked, while there are triggers.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const CHECKS_PER_SLOW_CHECK: u32 = 32;
/// The triggers are closed once there has been no runtime for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// What all threads of the prompt read share. None of it has a lock.
struct Shared {
    procfs: Arc<Procfs>,
    processes: Arc<Processes>,
    /// It wakes the observer.
    waker: Arc<Waker>,
    /// How many bytes the readings have that the writer has not taken.
    queued_bytes: AtomicUsize,
    has_no_trigger: AtomicBool,
}

/// Threads whose names should be in the triggers' filter.
#[derive(Clone, Copy)]
enum Wanted {
    Thread(TaskId),
    /// One that has been sampled, and so is in the target.
    Sampled(TaskId),
    /// The first few of a process. Their own records may have come earlier, from another CPU.
    Process(Pid),
}

/// The state of the thread that manages the triggers.
pub struct PromptObserver {
    scope: Scope,
    shared: Arc<Shared>,
    target: Arc<LiveTarget>,
    wanted: Receiver<Wanted>,
    /// Processes that descend from the target's, which /proc does not show for an orphan.
    descendants: HashSet<Pid>,
    /// Whether the triggers lack some of `names`.
    has_new_names: bool,
    new_queues: Sender<rtrb::Consumer<PromptReading>>,
    names: ThreadNames,
    triggers: Option<Triggers>,
    pool: WorkerPool,
    last_runtime: MonotonicNs,
    check_count: u32,
}

impl PromptObserver {
    /// Creates it, with the writer's end of the connection. This opens nothing.
    pub(super) fn new(
        scope: &Scope,
        processes: Arc<Processes>,
        waker: Arc<Waker>,
    ) -> (Self, PromptPort) {
        let shared = Arc::new(Shared {
            procfs: scope.procfs.clone(),
            processes,
            waker,
            queued_bytes: AtomicUsize::new(0),
            has_no_trigger: AtomicBool::new(false),
        });
        let (wanted_sender, wanted) = bounded(MAX_WANTED_THREADS);
        // There is one for each CPU's thread that is started.
        let (new_queues, queue_receiver) = unbounded();
        let target =
            LiveTarget::new(scope.filter.clone(), scope.procfs.clone(), scope.hierarchy.clone());
        let observer = Self {
            scope: scope.clone(),
            shared: shared.clone(),
            target: Arc::new(target),
            wanted,
            descendants: HashSet::default(),
            has_new_names: false,
            new_queues,
            names: ThreadNames::default(),
            triggers: None,
            pool: WorkerPool::new(POOL),
            last_runtime: MonotonicNs::ZERO,
            check_count: 0,
        };
        (observer, PromptPort::new(shared, wanted_sender, queue_receiver))
    }

    /// Returns the waker that its thread waits on.
    pub(super) fn waker(&self) -> Arc<Waker> {
        self.shared.waker.clone()
    }

    /// Runs until it is stopped.
    pub(super) fn run(mut self, stop: Stop) {
        sys::raise_thread_priority();
        let mut next_check = clock::now() + CHECK_INTERVAL;
        while !stop.is_requested() {
            if self.add_wanted_names() {
                self.has_new_names = true;
                self.last_runtime = clock::now();
                self.update_triggers();
            }
            self.probe_sampled_processes();
            if clock::now() >= next_check {
                self.check();
                next_check = clock::now() + CHECK_INTERVAL;
            }
            let is_idle = self.triggers.is_none() && !self.has_new_names;
            stop.waker.wait([], if is_idle { next_check + IDLE_TIMEOUT } else { next_check });
        }
        drop(stop);
    }

    /// Returns whether any of the wanted names is new.
    fn add_wanted_names(&mut self) -> bool {
        let mut has_changed = false;
        for wanted in self.wanted.try_iter().take(MAX_WANTED_THREADS) {
            let procfs = &self.scope.procfs;
            let (pid, tids) = match wanted {
                Wanted::Thread(task) | Wanted::Sampled(task) => (task.pid, vec![task.tid]),
                Wanted::Process(pid) => {
                    (pid, procfs.try_pid_dir(pid.leader()).map_or(Vec::new(), |dir| dir.tids()))
                }
            };
            if let Wanted::Sampled(_) = wanted {
                if let None | Some(ProcessState::Other { .. }) = self.shared.processes.get(pid) {
                    self.shared.processes.update(&[(pid, Some(ProcessState::Candidate))]);
                }
                self.descendants.extend((!self.target.pids().is_empty()).then_some(pid));
            }
            for tid in tids.into_iter().take(MAX_THREADS_OF_NEW_PROCESS) {
                let name = procfs.try_pid_dir(tid).and_then(|dir| dir.comm());
                if let Some(name) = name.filter(|name| !self.names.contains(name))
                    && self.is_in_target(pid)
                {
                    self.names.add(&name);
                    has_changed = true;
                }
            }
        }
        has_changed
    }

    fn is_in_target(&self, pid: Pid) -> bool {
        self.descendants.contains(&pid) || self.target.includes(pid, &[])
    }

    /// Opens or mends the triggers, and says so once if that fails.
    fn update_triggers(&mut self) {
        let result = self.try_update_triggers();
        let has_failed_before = self.shared.has_no_trigger.swap(result.is_err(), Relaxed);
        if let Some(error) = result.err().filter(|_| !has_failed_before) {
            log::warn!("Python's and JavaScript's functions cannot be read: {error}");
        }
    }

    fn try_update_triggers(&mut self) -> Result<()> {
        let triggers = match &mut self.triggers {
            Some(triggers) => triggers,
            None if !self.has_new_names => return Ok(()),
            none => {
                let (shared, new_queues) = (self.shared.clone(), self.new_queues.clone());
                none.insert(Triggers::new(&self.scope, shared, new_queues)?)
            }
        };
        if std::mem::take(&mut self.has_new_names) {
            triggers.set_names(&self.names);
        }
        triggers.check()
    }

    /// Has workers look for the runtimes of the processes that the CPUs' threads do not know.
    fn probe_sampled_processes(&mut self) {
        let Some(triggers) = &mut self.triggers else { return };
        let mut jobs = Vec::new();
        for pid in triggers.take_unknown_processes() {
            let Some(probe) = self.shared.processes.begin_probe(pid, clock::now()) else {
                continue;
            };
            let (procfs, target) = (self.scope.procfs.clone(), self.target.clone());
            let is_descendant = self.descendants.contains(&pid);
            jobs.push(Job::with_key(QueueKey::Process(pid.0), move || {
                let dir = procfs
                    .try_pid_dir(pid.leader())
                    .filter(|_| is_descendant || target.includes(pid, &[]));
                probe.run(dir.as_ref());
            }));
        }
        self.pool.submit(jobs);
    }

    /// Forgets the processes that are not to be read, and follows CPUs that come, go or hang.
    fn check(&mut self) {
        let now = clock::now();
        self.check_count = self.check_count.wrapping_add(1);
        let mut forgotten: Vec<(Pid, Option<ProcessState>)> = Vec::new();
        for (pid, state) in self.shared.processes.all() {
            let is_kept = match state {
                // The record of its exit may have been lost.
                _ if pid.0.wrapping_add(self.check_count).is_multiple_of(CHECKS_PER_SLOW_CHECK)
                    && self.scope.procfs.try_pid_dir(pid.leader()).is_none() =>
                {
                    false
                }
                // A process cannot cease to descend from another, but it can leave a cgroup.
                ProcessState::Attached(_) => {
                    !self.target.pids().is_empty() || self.is_in_target(pid)
                }
                ProcessState::Other { .. } => !state.needs_probe(now),
                _ => true,
            };
            if !is_kept {
                forgotten.push((pid, None));
            } else if state.of_child().is_some() {
                self.last_runtime = now;
            }
        }
        self.shared.processes.update(&forgotten);
        self.descendants.retain(|&pid| self.shared.processes.get(pid).is_some());
        if now > self.last_runtime + IDLE_TIMEOUT {
            self.names = ThreadNames::default();
            self.has_new_names = false;
            self.triggers = None;
        }
        // Looking for the tracepoint is slow, so a failure of that is seldom tried again.
        if self.triggers.is_some() || self.check_count.is_multiple_of(CHECKS_PER_SLOW_CHECK) {
            self.update_triggers();
        }
    }
}
