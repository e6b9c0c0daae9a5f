//! What the [observers](crate::observers) find out, on its way to the pipeline.

use super::{CgroupKey, Counters, ManagedReading, MonotonicNs, TaskId, TimeSpan, code_type};
use std::sync::Arc;
use std::time::Duration;

/// Something about the host that is neither a sample nor a sideband record.
#[derive(Clone, Debug)]
pub enum Observation {
    Counters(Vec<CgroupInterval>),
    OomKill(ObservedKill),
    /// The first process of the container in this cgroup has ended, with a status as shells give
    /// it: its exit code, or 128 and the number of its signal.
    ContainerExit {
        cgroup: CgroupKey,
        status: u8,
    },
    Wait(ObservedWait),
    /// No waits were looked for during this much time.
    WaitsMissed(Duration),
}

/// The counters of one cgroup for some time.
#[derive(Clone, Debug)]
pub struct CgroupInterval {
    /// `None` for a cgroup outside the hierarchy whose ids samples carry.
    pub key: Option<CgroupKey>,
    pub path: Arc<[u8]>,
    pub span: TimeSpan<MonotonicNs>,
    pub counters: Counters,
}

/// A thread with its cgroup. Its pid, or the cgroup, is `NONE` where that is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskInCgroup {
    pub task: TaskId,
    pub cgroup: CgroupKey,
}

/// A thread's stack before it is unwound. The default is one that is unknown.
#[derive(Clone, Debug, Default)]
pub struct CapturedStack {
    /// The words of a [`Callchain`](crate::records::Callchain).
    pub callchain: Vec<u8>,
    /// The user registers, followed by the copy of the user stack. Empty if there is no copy.
    pub regs_and_stack: Vec<u8>,
    /// Whether only the stack pointer and the program counter are known, as /proc gives no more.
    pub has_only_sp_and_pc: bool,
    /// The frames of its runtime, if those were read while it was blocked.
    pub managed: Option<ManagedReading>,
}

/// A process that the kernel has killed for lack of memory.
#[derive(Clone, Debug)]
pub struct ObservedKill {
    pub victim: TaskInCgroup,
    /// The thread whose allocation could not be met.
    pub allocator: TaskInCgroup,
    pub stack: CapturedStack,
}

code_type! {
    /// What a thread was waiting for.
    WaitState {
        UNKNOWN = 0, "unknown", "the thread could not be read in time";
        RUNNABLE = 1, "runnable", "a CPU";
        THROTTLED = 2, "throttled", "the next period of its CPU limit";
        DISK = 3, "disk", "something that cannot be interrupted, which is mostly a disk";
        LOCK = 4, "lock", "a futex, a semaphore or a file lock";
        IO = 5, "io", "a socket, a pipe or a poll";
        SLEEP = 6, "sleep", "a timer, a signal, a child or anything else";
    }
}

/// A wait that was drawn to stand for others like it.
#[derive(Clone, Debug)]
pub struct ObservedWait {
    pub thread: TaskInCgroup,
    pub state: WaitState,
    /// The waiting time that it stands for.
    pub weight: Duration,
    /// Whether the thread seems not to have run for seconds.
    pub is_long: bool,
    /// The thread that held the CPU meanwhile.
    pub blocker: Option<TaskInCgroup>,
    pub waker: Option<TaskInCgroup>,
    /// `None` for a thread that was preempted, and whose latest sample must tell where it is.
    pub stack: Option<CapturedStack>,
}
