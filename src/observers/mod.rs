//! The threads that find out why workloads were slow, beside the readers of samples.
//!
//! - `counters` reads each cgroup's counters, and catches OOM kills and containers' exits.
//! - `waits` estimates where threads wait, from short traces of the scheduler and from /proc.
//! - `prompt` reads the frames of Python and JavaScript right after each sample.
//!
//! [`Observers`] opens and starts them. They send [`Observation`]s to the writer, which puts those
//! in time order with the samples. None is essential: if one hangs, the recording goes on.

mod counters;
mod prompt;
mod throttling;
mod trace_ring;
mod waits;

pub use counters::{Controllers, MAX_STATS_INTERVAL};

use crate::error::{Error, Result, ResultExt};
use crate::events::CallGraph;
use crate::format::records::Observing;
use crate::host::{Hierarchy, Procfs};
use crate::managed::Processes;
use crate::model::{CgroupKey, CpuId, MonotonicNs, Observation, TaskId, nanos};
use crate::pipeline::{Input, TargetFilter};
use crate::ring::RecordTarget;
use crate::sys::Waker;
use crate::track::{TimedEvent, TrackerEvent};
use crate::util::{self, Dropped, QueueReceiver, QueueSender, byte_queue};
use counters::CounterObserver;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use prompt::{PromptObserver, PromptPort};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use throttling::ThrottleTable;
use waits::WaitObserver;

const MAX_QUEUED_BYTES: usize = 64 << 20;
const MAX_QUEUED_CGROUPS: usize = 4096;
/// How long the start and the end of a recording wait for the observers.
const TIMEOUT: Duration = Duration::from_secs(2);

/// What to observe.
#[derive(Clone, Copy, Debug)]
pub struct ObserverOptions {
    /// The time between two readings of the counters, or `None` for no counters.
    pub stats_interval: Option<Duration>,
    pub waits: bool,
    /// Whether runtimes' frames are read, which they are only beside copies of the stack.
    pub runtime_frames: bool,
}

impl Default for ObserverOptions {
    fn default() -> Self {
        Self { stats_interval: Some(Duration::from_secs(10)), waits: false, runtime_frames: true }
    }
}

/// The host and the target of a recording.
#[derive(Clone)]
pub struct Scope {
    pub procfs: Arc<Procfs>,
    pub hierarchy: Arc<Hierarchy>,
    /// The target as the kernel is given it.
    pub target: RecordTarget,
    /// The target as the user has named it.
    pub filter: TargetFilter,
    pub call_graph: CallGraph,
    /// The CPUs that are sampled, or `None` for all.
    pub cpus: Option<Vec<CpuId>>,
}

/// A cgroup that the kernel has just reported.
struct NewCgroup {
    key: CgroupKey,
    path: Arc<[u8]>,
    time: MonotonicNs,
}

/// The writer's end of its connection with the observers.
pub struct ObserverPort {
    observations: QueueReceiver<Input>,
    new_cgroups: Sender<NewCgroup>,
    counters_waker: Arc<Waker>,
    prompt: Option<PromptPort>,
}

impl ObserverPort {
    /// Returns whether runtimes' frames are read.
    pub fn reads_runtime_frames(&self) -> bool {
        self.prompt.is_some()
    }

    /// Tells the observers of the cgroups and processes in inputs that have just arrived.
    pub fn report(&mut self, inputs: &[Input]) {
        for input in inputs {
            // If they have no room, they find the cgroup by walking later.
            if let Input::CgroupCreated { key, ref path, time } = *input
                && self.new_cgroups.try_send(NewCgroup { key, path: (**path).into(), time }).is_ok()
            {
                self.counters_waker.wake();
            }
        }
        if let Some(prompt) = &mut self.prompt {
            prompt.observe(inputs);
        }
    }

    /// Asks for the runtimes' frames of threads whose samples have lacked them.
    pub fn request_frames(&mut self, threads: Vec<TaskId>) {
        if let Some(prompt) = &mut self.prompt {
            prompt.request(threads);
        }
    }

    /// Removes what has arrived from the observers, and appends it to `inputs`.
    pub fn take_inputs(&mut self, inputs: &mut Vec<Input>) {
        inputs.extend(self.observations.try_iter());
        if let Some(prompt) = &mut self.prompt {
            prompt.take_inputs(inputs);
        }
    }
}

/// An observer's end of the queue to the writer.
#[derive(Clone)]
struct ObservationSender(QueueSender<Input>);

impl ObservationSender {
    fn send(&self, time: MonotonicNs, observation: Observation) {
        let stack = match &observation {
            Observation::OomKill(kill) => Some(&kill.stack),
            Observation::Wait(wait) => wait.stack.as_ref(),
            _ => None,
        };
        let heap_bytes = match &observation {
            Observation::Counters(intervals) => size_of_val(&**intervals),
            _ => stack.map_or(0, |stack| {
                let frames = stack.managed.iter().flatten().map(|it| size_of_val(&*it.frames));
                stack.callchain.len() + stack.regs_and_stack.len() + frames.sum::<usize>()
            }),
        };
        let event = TimedEvent::new(time, TrackerEvent::Observed(Box::new(observation)));
        self.0.send(Input::Event(event), size_of::<Observation>() + heap_bytes);
    }
}

/// The means by which an observer's thread is stopped, and says that it has sent everything.
struct Stop {
    is_requested: Arc<AtomicBool>,
    waker: Arc<Waker>,
    /// It is dropped before the events are closed, which takes the kernel tens of milliseconds.
    _running: Sender<()>,
}

impl Stop {
    fn is_requested(&self) -> bool {
        self.is_requested.load(SeqCst)
    }
}

/// The observers of one recording.
pub struct Observers {
    counters: Option<CounterObserver>,
    waits: Option<WaitObserver>,
    prompt: Option<PromptObserver>,
    counters_waker: Arc<Waker>,
    observing: Observing,
    waits_error: Option<Error>,
}

impl Observers {
    /// Opens what the observers need, and returns them with the writer's end of the connection.
    pub fn open(scope: &Scope, options: ObserverOptions) -> Result<(Self, ObserverPort)> {
        let (sender, observations) = byte_queue(MAX_QUEUED_BYTES, Dropped::Observation);
        let sender = ObservationSender(sender);
        let (new_cgroups, cgroup_receiver) = bounded(MAX_QUEUED_CGROUPS);
        let counters_waker = Arc::new(Waker::new().context("cannot make a waker")?);
        let throttling = Arc::new(ThrottleTable::default());

        let processes = Arc::new(Processes::default());
        let (mut prompt, mut prompt_port) = (None, None);
        if options.runtime_frames && scope.call_graph.stack_copy_bytes().is_some() {
            let waker = Arc::new(Waker::new().context("cannot make a waker")?);
            (prompt, prompt_port) =
                Some(PromptObserver::new(scope, processes.clone(), waker)).unzip();
        }
        let waits = (options.waits)
            .then(|| WaitObserver::open(scope, sender.clone(), throttling.clone(), processes));
        let (waits, waits_error) = match waits.transpose() {
            Ok(waits) => (waits, None),
            Err(error) => (None, Some(error)),
        };
        let counters = options.stats_interval.map(|interval| {
            let throttling = waits.is_some().then_some(throttling);
            CounterObserver::open(scope, interval, sender, cgroup_receiver, throttling)
        });
        let observing = Observing {
            stats_interval_ns: options.stats_interval.map_or(0, nanos),
            has_waits: waits.is_some(),
        };
        let port = ObserverPort {
            observations,
            new_cgroups,
            counters_waker: counters_waker.clone(),
            prompt: prompt_port,
        };
        let counters = counters.transpose()?;
        Ok((Self { counters, waits, prompt, counters_waker, observing, waits_error }, port))
    }

    /// Returns what a recording says that it observes.
    pub fn observing(&self) -> Observing {
        self.observing
    }

    /// Returns why waits cannot be recorded, if they were asked for.
    pub fn waits_error(&self) -> Option<&Error> {
        self.waits_error.as_ref()
    }

    /// Starts their threads, and returns once the counters have had their first reading.
    pub fn start(self) -> Result<RunningObservers> {
        let (running, stopped) = bounded(0);
        let mut observers = RunningObservers {
            is_stop_requested: Arc::default(),
            wakers: Vec::new(),
            threads: Vec::new(),
            stopped,
        };
        if let Some(counters) = self.counters {
            let stop = observers.new_stop(self.counters_waker, &running);
            let (starting, started) = bounded::<()>(0);
            observers.threads.push(util::spawn("nsr-counters", || counters.run(starting, stop))?);
            // Nothing is ever sent, so this ends with an error either way.
            let _ = started.recv_timeout(TIMEOUT);
        }
        if let Some(waits) = self.waits {
            let waker = Arc::new(Waker::new().context("cannot make a waker")?);
            let stop = observers.new_stop(waker, &running);
            observers.threads.push(util::spawn("nsr-waits", || waits.run(stop))?);
        }
        if let Some(prompt) = self.prompt {
            let stop = observers.new_stop(prompt.waker(), &running);
            observers.threads.push(util::spawn("nsr-runtimes", || prompt.run(stop))?);
        }
        Ok(observers)
    }
}

/// The threads of the observers. Dropping it asks them to stop.
#[derive(Debug)]
pub struct RunningObservers {
    is_stop_requested: Arc<AtomicBool>,
    wakers: Vec<Arc<Waker>>,
    threads: Vec<JoinHandle<()>>,
    /// It disconnects when all threads have sent everything.
    stopped: Receiver<()>,
}

impl RunningObservers {
    fn new_stop(&mut self, waker: Arc<Waker>, running: &Sender<()>) -> Stop {
        self.wakers.push(waker.clone());
        Stop { is_requested: self.is_stop_requested.clone(), waker, _running: running.clone() }
    }

    fn request_stop(&self) {
        self.is_stop_requested.store(true, SeqCst);
        for waker in &self.wakers {
            waker.wake();
        }
    }

    /// Has them send their last observations, and waits a moment for that. One that hangs is left.
    pub fn stop(&mut self) {
        self.request_stop();
        if self.stopped.recv_deadline(Instant::now() + TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            log::warn!("the last counters are missing, because a file of the kernel's hangs");
            self.threads.clear();
        }
    }

    /// Waits until the threads have closed their events. It must follow [`Self::stop`].
    pub fn join(&mut self) {
        for thread in self.threads.drain(..) {
            if thread.join().is_err() {
                log::warn!(
                    "counters, waits or managed frames are missing, because a thread has crashed"
                );
            }
        }
    }
}

impl Drop for RunningObservers {
    fn drop(&mut self) {
        self.request_stop();
    }
}

/// Fails with the reason why OOM kills would have no time, victim or stack.
pub fn probe_oom_kills(scope: &Scope) -> Result<()> {
    counters::OomWatch::open(scope).map(drop)
}
