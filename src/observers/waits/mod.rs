//! The thread that estimates where threads wait: the [`WaitObserver`].
//!
//! Tracing every switch would cost a busy host several percent. So the scheduler is traced in one
//! short *window* at a random time in each [`PERIOD`], and two estimates are added:
//!
//! - `window` finds the waits that begin in the window, and weighs them by their chance of that.
//! - A thread that is silent throughout is in a longer wait. The *census* reads some of those from
//!   /proc: `schedule` chooses which, and `census` reads them on a worker, since that can hang.
//!
//! `draw` thins the first kind out to a bounded number. Only those stacks leave the ring.
//!
//! Python's frames can be read only while their thread is blocked. So the census also reads such
//! threads that were not silent, and those readings replace their blocked waits of the first kind.

mod census;
mod control;
mod draw;
mod inventory;
mod kernel_functions;

mod schedule;
mod shares;
mod tracer;
mod window;

use super::throttling::{RunnableSigns, ThrottleTable};
use super::{ObservationSender, Scope, Stop};
use crate::error::{Error, Result};
use crate::managed::{ProcessState, Processes};
use crate::model::{
    CapturedStack, Language, MonotonicNs, Observation, ObservedWait, TaskInCgroup, Tid, WaitState,
};
use crate::sys::{self, clock};
use crate::util::Random;
use census::Census;
use draw::Draws;
use foldhash::HashMap;
use inventory::Inventory;
use kernel_functions::KernelFunctions;
use schedule::{Schedule, SilentThread};
use std::sync::Arc;
use std::time::Duration;
use tracer::{Trace, Tracer};
use window::{Holder, TracedWait, Window};

/// There is one window in each such time.
const PERIOD: Duration = Duration::from_millis(200);
/// How many traced waits are stored for each CPU and second, at most.
const TRACED_WAITS_PER_CPU_SECOND: f64 = 10.0;
/// A smaller host has the budgets of this many CPUs.
const MIN_BUDGET_CPUS: usize = 2;

/// The state of the thread.
pub struct WaitObserver {
    tracer: Tracer,
    inventory: Inventory,
    schedule: Schedule,
    census: Census,
    processes: Arc<Processes>,
    draws: Draws,
    functions: Arc<KernelFunctions>,
    throttling: Arc<ThrottleTable>,
    sender: ObservationSender,
    random: Random,
}

impl WaitObserver {
    /// Opens the events, disabled, and reads the kernel's symbols.
    pub(super) fn open(
        scope: &Scope,
        sender: ObservationSender,
        throttling: Arc<ThrottleTable>,
        processes: Arc<Processes>,
    ) -> Result<Self> {
        if !scope.procfs.in_root_pid_ns() || !scope.procfs.is_own_pid_ns() {
            return Err(Error::new("the scheduler's tracepoints have the pids of the host")
                .with_remedy("Run in the host's pid namespace (--pid=host)."));
        }
        let functions = Arc::new(KernelFunctions::read(&scope.procfs)?);
        let tracer = Tracer::open(scope, functions.clone())?;
        let cpus = tracer.cpu_count().max(MIN_BUDGET_CPUS) as f64;
        Ok(Self {
            tracer,
            inventory: Inventory::new(scope),
            schedule: Schedule::new(cpus, Random::new()),
            census: Census::new(
                scope,
                functions.clone(),
                throttling.clone(),
                sender.clone(),
                processes.clone(),
            ),
            processes,
            draws: Draws::new(TRACED_WAITS_PER_CPU_SECOND * cpus, Random::new()),
            functions,
            throttling,
            sender,
            random: Random::new(),
        })
    }

    /// Runs until it is stopped.
    pub(super) fn run(mut self, stop: Stop) {
        sys::raise_thread_priority();
        let mut period_start = clock::now();
        while !stop.is_requested() {
            self.inventory.update(&mut self.schedule);
            // Opening and closing a window must not take much of the time, however many events it
            // has. Where it would, the windows are rarer, and each counts for more.
            let period = PERIOD.max(self.tracer.affordable_period());
            let end = period_start + period.mul_f64(self.random.fraction());
            let start = end - self.tracer.window_length();
            while clock::now() < start && !stop.is_requested() {
                stop.waker.wait([], start);
            }
            if stop.is_requested() {
                break;
            }
            // A late window still stands for its period, but not for any that it has skipped.
            let lateness = clock::now().since(period_start + period);
            if lateness > period {
                self.sender.send(clock::now(), Observation::WaitsMissed(lateness));
                period_start = period_start + lateness;
            } else {
                self.observe(end, period);
            }
            period_start = period_start + period;
        }
        self.census.finish();
        drop(stop);
    }

    /// Traces until `end`, and sends the waits that stand for one `period`.
    fn observe(&mut self, end: MonotonicNs, period: Duration) {
        let trace = self.tracer.trace_until(end);
        self.inventory.apply(&trace, &mut self.schedule);
        let window = Window::analyze(&trace.events, trace.span, period, &mut self.random);

        // The census comes first, because the threads may wake up at any moment.
        for feedback in self.census.take_feedback() {
            self.schedule.apply_feedback(feedback);
        }
        let python_threads = self.python_threads(&window);
        let polled = self.choose_polled(&python_threads, trace.span.to);
        let silent = self.schedule.next_window(trace.span.to, |tid| window.has_seen(tid));
        self.census.start([polled, silent].concat(), &window, trace.span.to, period);
        for tid in window.seen() {
            self.schedule.mark_active(tid, trace.span.to);
        }
        self.send_traced_waits(&trace, &window, period, &python_threads);
    }

    /// Returns the threads of Python processes that a window has seen.
    fn python_threads(&self, window: &Window) -> HashMap<Tid, TaskInCgroup> {
        let runs_python = |thread: &TaskInCgroup| match self.processes.get(thread.task.pid) {
            Some(ProcessState::Attached(process)) => process.language == Language::Python,
            _ => false,
        };
        let observed = window.seen().filter(|&tid| self.schedule.is_observed(tid));
        let threads =
            observed.filter_map(|tid| window.identity(tid).or(self.schedule.identity(tid)));
        threads.filter(runs_python).map(|thread| (thread.task.tid, thread)).collect()
    }

    /// Returns some of `threads` for the census to read, each counting for those that are left out.
    fn choose_polled(
        &mut self,
        threads: &HashMap<Tid, TaskInCgroup>,
        now: MonotonicNs,
    ) -> Vec<SilentThread> {
        let stride = threads.len().div_ceil(self.tracer.cpu_count().max(MIN_BUDGET_CPUS)).max(1);
        let first = (self.random.fraction() * stride as f64) as usize;
        let to_polled = |&thread: &TaskInCgroup| SilentThread {
            thread,
            cgroup_time: now,
            windows: stride as u32,
            last_active: now,
            last_reading: None,
            counts_only_if_blocked: true,
        };
        threads.values().skip(first).step_by(stride).map(to_polled).collect()
    }

    /// Sends the waits that were traced, other than those in which `polled` threads were blocked.
    fn send_traced_waits(
        &mut self,
        trace: &Trace,
        window: &Window,
        period: Duration,
        polled: &HashMap<Tid, TaskInCgroup>,
    ) {
        let identify = |tid: Tid| window.identity(tid).or_else(|| self.schedule.identity(tid));
        let mut candidates: Vec<(TaskInCgroup, &TracedWait)> = Vec::new();
        for wait in window.waits().iter().filter(|wait| self.schedule.is_observed(wait.tid)) {
            let wants_cpu = matches!(wait.state, WaitState::RUNNABLE | WaitState::THROTTLED);
            if wants_cpu || !polled.contains_key(&wait.tid) {
                candidates.extend(identify(wait.tid).map(|thread| (thread, wait)));
            }
        }
        self.draws.begin_window(
            candidates.iter().map(|(thread, wait)| (thread.cgroup, wait.weight)),
            period,
        );

        let mut drawn = Vec::new();
        for (thread, wait) in candidates {
            let Some(weight) = self.draws.draw(thread.cgroup, wait.tid, wait.state, wait.weight)
            else {
                continue;
            };
            let mut state = wait.state;
            if state == WaitState::RUNNABLE || state == WaitState::THROTTLED {
                let signs = RunnableSigns {
                    has_throttled_stack: (self.functions.tells_throttling())
                        .then_some(state == WaitState::THROTTLED),
                    is_cpu_idle: wait.holder == Some(Holder::Idle),
                };
                state = self.throttling.state_of(thread.cgroup, signs, self.random.fraction());
            }
            // An idle CPU takes a while to wake up. Nobody holds it meanwhile, and the kernel's own
            // figures count that time as the end of the wait before.
            let mut waker = wait.waker;
            if let Some(wakeup) = wait.woken_from
                && state == WaitState::RUNNABLE
                && wait.holder == Some(Holder::Idle)
            {
                state = wakeup.state;
                waker = wakeup.waker;
            }
            let blocker = match wait.holder {
                Some(Holder::Thread(tid)) if state == WaitState::RUNNABLE => identify(tid),
                _ => None,
            };
            let observed = ObservedWait {
                thread,
                state,
                weight,
                is_long: false,
                blocker,
                waker,
                stack: Some(CapturedStack::default()),
            };
            drawn.push((wait, observed));
        }

        let wanted = drawn.iter().filter_map(|(wait, _)| wait.record).collect();
        let stacks = self.tracer.release(trace, &wanted);
        for (wait, mut observed) in drawn {
            if let Some(stack) = wait.record.and_then(|record| stacks.get(&record)) {
                observed.stack = Some(stack.clone());
            }
            self.sender.send(wait.start, Observation::Wait(observed));
        }
    }
}
