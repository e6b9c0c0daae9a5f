//! The counters of everything that is dropped for lack of room, other than samples and sideband
//! records. Those are counted in the recording itself.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Something that has a budget, and is dropped when that is used up.
///
/// None of these loses a sample. Most can leave a name unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    Job,
    Lookup,
    CgroupRequest,
    ContainerLookup,
    WorkerResult,
    Mapping,
    Pin,
    PerfMap,
    LogMessage,
    Observation,
    CgroupCounters,
    WaitingThread,
}

/// The counts of the whole process, indexed by [`Dropped`].
static COUNTS: [AtomicU64; Dropped::ALL.len()] = [const { AtomicU64::new(0) }; _];

impl Dropped {
    /// All kinds.
    pub const ALL: [Self; 12] = [
        Self::Job,
        Self::Lookup,
        Self::CgroupRequest,
        Self::ContainerLookup,
        Self::WorkerResult,
        Self::Mapping,
        Self::Pin,
        Self::PerfMap,
        Self::LogMessage,
        Self::Observation,
        Self::CgroupCounters,
        Self::WaitingThread,
    ];

    /// Counts `count` more of this kind.
    pub fn add(self, count: usize) {
        COUNTS[self as usize].fetch_add(count as u64, Relaxed);
    }

    /// Returns how many of this kind the process has dropped.
    pub fn total(self) -> u64 {
        COUNTS[self as usize].load(Relaxed)
    }

    /// Returns its word in metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Job => "job",
            Self::Lookup => "lookup",
            Self::CgroupRequest => "cgroup_request",
            Self::ContainerLookup => "container_lookup",
            Self::WorkerResult => "worker_result",
            Self::Mapping => "mapping",
            Self::Pin => "pin",
            Self::PerfMap => "perf_map",
            Self::LogMessage => "log_message",
            Self::Observation => "observation",
            Self::CgroupCounters => "cgroup_counters",
            Self::WaitingThread => "waiting_thread",
        }
    }

    /// Returns what was dropped and why, as a plural noun with a clause.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Job => "reads of the host, because workers were stuck or far behind",
            Self::Lookup => "lookups of tasks and cgroups, because there were too many at once",
            Self::CgroupRequest => "lookups of cgroups, because their thread was stuck",
            Self::ContainerLookup => "searches for containers' names, because too many had none",
            Self::WorkerResult => "results of workers, because the writer was far behind",
            Self::Mapping => "mappings of the processes that had most, to stay within memory",
            Self::Pin => "binaries of processes that had mapped more than their share",
            Self::PerfMap => "perf maps that had more than their share of lines",
            Self::LogMessage => "log messages, because standard error was blocked",
            Self::Observation => "counters, OOM kills or waits, because the writer was far behind",
            Self::CgroupCounters => "counters of cgroups, because there were over 10,000",
            Self::WaitingThread => "threads' long waits, because there were over 500,000 threads",
        }
    }
}
