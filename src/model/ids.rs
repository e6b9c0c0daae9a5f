//! The numbers by which the kernel and the recorder name things, each as a type of its own.

/// Defines types that wrap one integer. Each is serialized and displayed as that integer.
macro_rules! id_types {
    ($($(#[$doc:meta])* $name:ident($integer:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub $integer);

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}
pub(crate) use id_types;

id_types! {
    /// The id of a process, in the recorder's pid namespace. The kernel reuses these.
    Pid(u32);

    /// The id of a thread, in the recorder's pid namespace. The kernel reuses these.
    Tid(u32);

    /// The number of a CPU.
    CpuId(u32);

    /// The position of a perf event in the recording's list of events, from 0.
    EventId(u32);

    /// The recorder's name for a cgroup: the kernel's id, which is never reused.
    ///
    /// A cgroup that is known only by its path in /proc gets a number with the top bit set instead.
    CgroupKey(u64);

    /// One state of one thread. A thread gets a new version when its comm or its namespaces change.
    TaskVersion(u64);

    /// The address space of a process from its fork or exec to its next exec or its exit.
    AddressSpaceId(u64);

    /// The recorder's name for one combination of namespaces.
    NamespaceSetKey(u64);
}

impl Pid {
    /// The pid of the idle task, and of every task outside the recorder's pid namespace.
    pub const ZERO: Self = Self(0);
    /// The pid in a record of a process that has already been reaped.
    pub const NONE: Self = Self(u32::MAX);

    /// Returns the id of the process's main thread, which is the same number.
    pub fn leader(self) -> Tid {
        Tid(self.0)
    }
}

impl Tid {
    /// The tid of the idle task, and of every task outside the recorder's pid namespace.
    pub const ZERO: Self = Self(0);
    /// The tid in a record of a thread that has already been reaped.
    pub const NONE: Self = Self(u32::MAX);
}

/// A thread with its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId {
    pub pid: Pid,
    pub tid: Tid,
}

impl TaskId {
    /// The ids in a record that names no task.
    pub const NONE: Self = Self { pid: Pid::NONE, tid: Tid::NONE };

    /// Returns the main thread of a process.
    pub fn leader_of(pid: Pid) -> Self {
        Self { pid, tid: pid.leader() }
    }

    /// Returns whether this is the main thread of its process.
    pub fn is_leader(self) -> bool {
        self.tid == self.pid.leader()
    }
}

impl TaskVersion {
    /// Returns the version of a thread that the tracker does not know. No known thread has it.
    pub fn untracked(task: TaskId) -> Self {
        Self(1 << 63 | u64::from(task.pid.0) << 32 | u64::from(task.tid.0))
    }

    /// Returns the version that stands for any thread with these namespaces. No real one has it.
    pub fn anonymous(namespaces: Option<NamespaceSetKey>) -> Self {
        Self(1 << 62 | namespaces.map_or(0, |key| key.0.wrapping_add(1) & (u64::MAX >> 2)))
    }
}

impl CgroupKey {
    /// The key in a sample that has no cgroup field.
    pub const NONE: Self = Self(0);
    /// The root of the hierarchy.
    pub const ROOT: Self = Self(1);
    const FROM_PROC: u64 = 1 << 63;

    /// Returns the key of the `serial`th cgroup that is known only by its path in /proc.
    pub fn from_proc(serial: u64) -> Self {
        Self(Self::FROM_PROC | serial)
    }

    /// Returns the kernel's id, or `None` for a cgroup that is known only by its path in /proc.
    pub fn kernel_id(self) -> Option<u64> {
        (self.0 & Self::FROM_PROC == 0).then_some(self.0)
    }
}
