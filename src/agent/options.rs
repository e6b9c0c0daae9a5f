//! What to record: [`RecordOptions`], which the library's users build and the command line fills
//! in.

use super::Recorder;
use crate::error::Result;
use crate::events::{CallGraph, Sampling};
use crate::host::RuntimeDirs;
use crate::model::{CpuId, Pid};
use crate::observers::ObserverOptions;
use crate::sink::FileOutput;
use std::path::Path;

/// What to record. The default is `cpu-clock` at 99 Hz on the whole host, with frame-pointer
/// stacks.
///
/// ```no_run
/// let options = nsrecord::RecordOptions::new().frequency(999).cgroup("/system.slice");
/// let recorder = options.start("out.bin")?;
/// std::thread::sleep(std::time::Duration::from_secs(5));
/// println!("{} samples", recorder.stop()?.samples);
/// # Ok::<(), nsrecord::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct RecordOptions {
    pub(crate) events: Vec<String>,
    pub(crate) sampling: Sampling,
    /// `None` for all CPUs.
    pub(crate) cpus: Option<Vec<CpuId>>,
    pub(crate) cgroups: Vec<String>,
    pub(crate) pids: Vec<Pid>,
    /// Whether the one pid is a child that waits to exec, and is sampled from then on.
    pub(crate) from_exec: bool,
    /// The size of each CPU's sample ring, or `None` to choose it by the events.
    pub(crate) ring_bytes: Option<usize>,
    pub(crate) observers: ObserverOptions,
    pub(crate) runtime_dirs: RuntimeDirs,
    pub(crate) host_name: Option<String>,
    /// Whether to act as on a kernel before 6.0, so that tests can reach that path on any kernel.
    pub(crate) without_lost_counters: bool,
}

impl RecordOptions {
    /// Returns the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds events, spelled as for `-e`: `cycles:u`, `sched:sched_switch,kmem:*`.
    pub fn event(mut self, events: &str) -> Self {
        self.events.push(events.into());
        self
    }

    /// Samples clocks and counters this many times a second, as `-F` does.
    pub fn frequency(mut self, hertz: u64) -> Self {
        self.sampling.frequency = Some(hertz);
        self
    }

    /// Samples once in this many occurrences, as `-c` does.
    pub fn period(mut self, occurrences: u64) -> Self {
        self.sampling.period = Some(occurrences);
        self
    }

    /// Sets how stacks are taken.
    pub fn call_graph(mut self, call_graph: CallGraph) -> Self {
        self.sampling.call_graph = call_graph;
        self
    }

    /// Samples only on these CPUs.
    pub fn cpus(mut self, cpus: impl IntoIterator<Item = u32>) -> Self {
        self.cpus = Some(cpus.into_iter().map(CpuId).collect());
        self
    }

    /// Samples only this cgroup with its descendants, and any others that are added.
    pub fn cgroup(mut self, path: &str) -> Self {
        self.cgroups.push(path.into());
        self
    }

    /// Samples only this process with its threads and children, and any others that are added.
    /// The id of a thread stands for its process.
    pub fn process(mut self, pid: u32) -> Self {
        self.pids.push(Pid(pid));
        self
    }

    /// Samples only a child that has been forked, from its exec on.
    pub(crate) fn child_from_exec(self, pid: Pid) -> Self {
        Self { pids: vec![pid], from_exec: true, ..self }
    }

    /// Starts to record into the file at `path`, and returns once sampling has begun.
    ///
    /// An existing file becomes `path.old`, but only if the recording can start. This needs root or
    /// its capabilities, and raises the process's soft limits on open files and locked memory to
    /// the hard ones.
    pub fn start(self, path: impl AsRef<Path>) -> Result<Recorder> {
        Recorder::start(&self, |_| Ok(Box::new(FileOutput::create(path.as_ref())?)))
    }
}
