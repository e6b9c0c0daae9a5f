//! The bodies of records. Field order is the format: never reorder or remove one.
//!
//! bincode is not self-describing, so `#[serde(default)]` does not read old bytes. To add fields, decode a second
//! struct from what is left of the body, if anything is. Codes are plain numbers, so that new ones need no new reader.

pub use super::wire::Entry;
use serde::{Deserialize, Serialize};

macro_rules! entries {
    ($($(#[$doc:meta])* $name:ident = $kind:literal { $($body:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct $name { $($body)* }

        impl Entry for $name {
            const KIND: u64 = $kind;
        }
    )*};
}

/// Defines a one-byte code whose known values have names and descriptions.
macro_rules! codes {
    ($(#[$doc:meta])* $name:ident { $($constant:ident = $value:literal, $label:literal, $meaning:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u8);

        impl $name {
            $(#[doc = $meaning] pub const $constant: Self = Self($value);)*

            /// The word for it in JSON and metrics.
            pub fn label(self) -> &'static str {
                match self.0 { $($value => $label,)* _ => "other" }
            }

            pub fn describe(self) -> &'static str {
                match self.0 { $($value => $meaning,)* _ => "a reason that this release does not know" }
            }
        }
    };
}

codes! {
    /// Why something is missing.
    Cause {
        RING = 0, "ring", "the kernel's ring was full";
        QUEUE = 1, "queue", "the writer could not keep up";
        DISK = 2, "disk", "the disk was full, failing or blocked";
        HARDWARE = 3, "hardware", "the sampling hardware dropped them";
        METADATA = 4, "metadata", "records of tasks were lost, so commands, namespaces and functions are unknown";
        UNWINDING = 5, "unwinding", "the unwinder could not keep up";
        THROTTLED = 6, "throttled", "the kernel throttled sampling";
        OFFLINE = 7, "offline", "the CPU was offline";
        NOT_RECORDING = 8, "not_recording", "nsrecord was not running";
        DETACHED = 9, "detached", "a followed process ran a setuid program, or the cgroup was made anew, and was not sampled; use -a or a parent cgroup";
    }
}

impl Cause {
    /// Whether a [`Loss`] with this cause counts samples.
    pub fn loses_samples(self) -> bool {
        self != Self::METADATA && self != Self::UNWINDING
    }
}

codes! {
    /// Why an address has no name.
    Unnamed {
        PENDING = 0, "pending", "the recording ends before the names were stored";
        NO_FUNCTION = 1, "no_function", "no symbol covers the address (stripped?)";
        GONE = 2, "gone", "the process was gone before its binary could be opened";
        DENIED = 3, "denied", "the recorder was not allowed to read the symbols";
        MALFORMED = 4, "malformed", "the binary is malformed or truncated";
        TOO_LARGE = 5, "too_large", "the binary's tables pass the size limits";
        STALLED = 6, "stalled", "the binary could not be read in time";
        NO_PERF_MAP = 7, "no_perf_map", "JIT code without a perf map";
        UNMAPPED = 8, "unmapped", "the address is in no known mapping";
        CHANGED = 9, "changed", "the code changed while it was sampled";
        NO_BINARY = 10, "no_binary", "no binary with the recorded build id was found";
        TOO_MANY = 11, "too_many", "more binaries were mapped than the recorder may keep open";
    }
}

/// The path of the kernel's own [`Binary`], which is perf's name for it.
pub const KERNEL_NAME: &[u8] = b"[kernel.kallsyms]";

/// What a [`Binary`] is.
pub mod binary_kind {
    /// An ELF file or the vDSO. Offsets are file offsets.
    pub const FILE: u8 = 0;
    /// The kernel, a module or a BPF program. Offsets are addresses with all bits inverted.
    pub const KERNEL: u8 = 1;
    /// Anonymous executable memory of one process. Offsets are addresses.
    pub const JIT: u8 = 2;
}

/// How an event's stacks were taken.
pub mod call_graph {
    pub const NONE: u8 = 0;
    pub const FRAME_POINTER: u8 = 1;
    pub const DWARF: u8 = 2;
}

/// One namespace. The kernel reuses inodes, and `generation` tells their holders apart within a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Namespace {
    /// The kernel's index, or [`Namespace::TIME`].
    pub kind: u32,
    pub dev: u64,
    pub inode: u64,
    pub generation: u32,
    /// If it was found in /proc, the start of the process that it was found in.
    pub found_since: Option<u64>,
}

impl Namespace {
    /// The names of the kernel's indices.
    pub const KINDS: [&str; 7] = ["net", "uts", "ipc", "pid", "user", "mnt", "cgroup"];
    pub const PID: u32 = 3;
    pub const MOUNT: u32 = 5;
    pub const CGROUP: u32 = 6;
    /// Far from the kernel's indices, since its record has no time namespace and may grow.
    pub const TIME: u32 = 250;

    pub fn kind_name(kind: u32) -> String {
        match Self::KINDS.get(kind as usize) {
            Some(name) => (*name).into(),
            None if kind == Self::TIME => "time".into(),
            None => format!("ns{kind}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespaceSet {
    pub id: u32,
    pub members: Vec<Namespace>,
}

/// May be repeated, when the path becomes known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cgroup {
    pub id: u32,
    pub parent: u32,
    /// Zero for a cgroup that was read from /proc because the kernel's id said nothing.
    pub kernel_id: u64,
    pub path: Option<Vec<u8>>,
    /// Absent if it is older than the run.
    pub created: Option<u64>,
}

/// A loadable segment of an ELF file, which turns file offsets into the addresses that debug files use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub offset: u64,
    pub address: u64,
    pub size: u64,
}

impl Load {
    /// The address that a file with these loads gives the byte at `offset`.
    pub fn address_of(loads: &[Self], offset: u64) -> Option<u64> {
        let load = loads.iter().find(|load| offset.wrapping_sub(load.offset) < load.size)?;
        Some(offset.wrapping_sub(load.offset).wrapping_add(load.address))
    }
}

/// The samples of one event on one CPU in a [`SampleBlock`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub event: u32,
    pub cpu: Option<u32>,
    pub count: u32,
    /// The first sample's time, less the frame's start.
    pub first: u64,
    /// The usual time from one sample to the next.
    pub step: u64,
    /// Every sample's period, unless they differ.
    pub period: Option<u64>,
    pub has_payloads: bool,
}

entries! {
    /// Opens a segment.
    Origin = 2 {
        /// Random, and shared by the segments of one run of the recorder.
        pub run: u64,
        pub boot_id: String,
        pub host: String,
        pub kernel: String,
        pub machine: String,
        pub writer: String,
        /// What was sampled, in words.
        pub target: String,
        pub cpus: Vec<u32>,
        pub host_namespaces: Vec<Namespace>,
        /// False if the source had no wall clock, so that times count from the boot.
        pub has_wall_clock: bool,
        /// What the recorder could not see, in words.
        pub notices: Vec<String>,
    }

    EventInfo = 4 {
        pub id: u32,
        pub name: String,
        pub perf_type: u32,
        pub perf_config: u64,
        /// Samples a second, or zero if `period` is fixed.
        pub frequency: u64,
        pub period: u64,
        pub call_graph: u8,
        /// A tracepoint's `format` file.
        pub format: String,
    }

    Comm = 6 {
        pub id: u32,
        pub name: Vec<u8>,
    }

    /// Heads the columns of new namespace sets.
    NamespaceSetBlock = 8 {
        pub first_id: u32,
        pub count: u32,
    }

    /// Heads the columns of cgroups.
    CgroupBlock = 10 {
        pub count: u32,
    }

    CgroupRemoved = 12 {
        pub cgroup: u32,
        pub time: u64,
    }

    /// What a runtime's files say about a cgroup. Empty fields are unknown. May be repeated with more of them.
    Container = 14 {
        pub cgroup: u32,
        pub runtime: String,
        pub id: String,
        pub name: String,
        pub image: String,
        pub pod: String,
        pub pod_namespace: String,
        pub pod_uid: String,
        pub labels: Vec<(String, String)>,
    }

    /// A thread as it was for some time: what a sample is attributed to.
    Context = 16 {
        pub id: u32,
        pub pid: Option<u32>,
        /// The tid less the pid, wrapping.
        pub thread: Option<u32>,
        pub comm: u32,
        pub namespaces: u32,
        pub cgroup: u32,
        pub is_kernel_thread: bool,
    }

    Binary = 18 {
        pub id: u32,
        pub kind: u8,
        pub path: Vec<u8>,
    }

    /// What reading a binary gave. May be repeated.
    BinaryDetails = 20 {
        pub binary: u32,
        pub build_id: Vec<u8>,
        pub loads: Vec<Load>,
        /// Why its addresses outside all stored functions have no name.
        pub unnamed: Unnamed,
        /// Whether some names come from a perf map that was written well after their samples.
        pub has_late_names: bool,
    }

    /// Heads the columns of a binary's functions.
    FunctionBlock = 22 {
        pub binary: u32,
        pub count: u32,
    }

    /// Heads the columns of new locations.
    LocationBlock = 24 {
        pub first_id: u32,
        pub count: u32,
    }

    /// Heads the columns of new stacks.
    StackBlock = 26 {
        pub first_id: u32,
        pub count: u32,
        /// The highest location id that earlier stacks could use.
        pub known_locations: u32,
    }

    /// Heads the columns of samples.
    SampleBlock = 32 {
        /// The highest stack id that earlier samples could use.
        pub known_stacks: u32,
        pub runs: Vec<Run>,
    }

    /// Heads the columns of what happened to tasks.
    TaskBlock = 34 {
        pub count: u32,
    }

    /// A known number of things that are missing.
    Loss = 36 {
        pub from: u64,
        pub to: u64,
        pub cause: Cause,
        pub cpu: Option<u32>,
        pub event: Option<u32>,
        pub count: u64,
    }

    /// A time in which an unknown number of things are missing.
    Gap = 38 {
        pub from: u64,
        pub to: u64,
        pub cause: Cause,
        pub cpu: Option<u32>,
    }
}

impl Container {
    /// `name`, with the namespace and the pod in front of it if there are any.
    pub fn full_name(&self, name: &str) -> String {
        if self.pod.is_empty() {
            name.into()
        } else {
            format!("{}/{}/{name}", self.pod_namespace, self.pod)
        }
    }
}

impl Context {
    pub fn tid(&self) -> Option<u32> {
        Some(self.pid?.wrapping_add(self.thread?))
    }
}

impl EventInfo {
    pub const SOFTWARE: u32 = 1;
    pub const TRACEPOINT: u32 = 2;

    /// Whether periods are nanoseconds of CPU time: `cpu-clock` and `task-clock`.
    pub fn is_clock(&self) -> bool {
        self.perf_type == Self::SOFTWARE && self.perf_config <= 1
    }
}

/// A function of a binary: its offsets and its name as the binary spells it. An empty name withdraws others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Function {
    pub start: u64,
    pub size: u64,
    pub name: Box<[u8]>,
}
