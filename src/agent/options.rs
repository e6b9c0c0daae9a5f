//! What to record.

use super::Recorder;
use crate::error::Result;
use crate::host::DataRoots;
use crate::ring::{CallGraph, Sampling};
use crate::sink::FileOutput;
use std::path::Path;

/// What to record. The default is `cpu-clock` at 99 Hz on the whole host, with frame-pointer stacks.
///
/// ```no_run
/// let recorder = nsrecord::RecordOptions::new().frequency(999).cgroup("/system.slice").start("out.bin")?;
/// std::thread::sleep(std::time::Duration::from_secs(5));
/// println!("{} samples", recorder.stop()?.samples);
/// # Ok::<(), nsrecord::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct RecordOptions {
    pub(crate) events: Vec<String>,
    pub(crate) sampling: Sampling,
    pub(crate) cpus: Option<Vec<u32>>,
    pub(crate) cgroups: Vec<String>,
    pub(crate) pids: Vec<u32>,
    /// Whether the one pid is a child that waits to exec, and is sampled from then on.
    pub(crate) from_exec: bool,
    pub(crate) ring_size: Option<usize>,
    pub(crate) roots: DataRoots,
    pub(crate) host_name: Option<String>,
    /// Acts as on a kernel before 6.0, so that tests can reach that path on any kernel.
    pub(crate) without_lost_counters: bool,
}

impl RecordOptions {
    /// The defaults.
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
        self.cpus = Some(cpus.into_iter().collect());
        self
    }

    /// Samples only this cgroup with its descendants, and any others that are added.
    pub fn cgroup(mut self, path: &str) -> Self {
        self.cgroups.push(path.into());
        self
    }

    /// Samples only this process with its threads and children, and any others that are added.
    pub fn process(mut self, pid: u32) -> Self {
        self.pids.push(pid);
        self
    }

    /// Starts to record into the file at `path`, and returns once sampling has begun.
    ///
    /// An existing file becomes `path.old`, but only if the recording can start. This needs root or its
    /// capabilities, and raises the process's soft limits on open files and locked memory to the hard ones.
    pub fn start(self, path: impl AsRef<Path>) -> Result<Recorder> {
        Recorder::start(&self, |_| Ok(Box::new(FileOutput::create(path.as_ref())?)))
    }
}
