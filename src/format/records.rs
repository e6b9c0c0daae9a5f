//! The fields of each kind of record in a file. Their order is the format: never change it.
//!
//! A record is a struct that implements [`Record`]. One whose name ends in `Block` is followed by
//! columns, which a sibling module such as `samples` writes and reads.
//!
//! # Adding a kind of record
//!
//! 1. Define its struct here, and add it to `record_kinds!` with an unused number. An even number
//!    lets older readers skip it, and an odd one makes them refuse the chunk.
//! 2. Write it with [`Encoder::define`](super::Encoder::define) if it is a definition. If it is
//!    something that happened, collect it in the encoder, count it in `Encoder::has_unsealed`, and
//!    write it in `Encoder::seal`.
//! 3. Read it in `Dictionary::define`, or in [`DataChunk::decode`](super::DataChunk::decode) as a
//!    new [`TimelineEvent`](super::TimelineEvent). Handle that in `query/summarizer.rs`,
//!    `view/dump/fields.rs` and `export/perf/mod.rs`.
//! 4. Specify it in `docs/format.md`, decode it in `tests/support/decoder`, and record a golden
//!    file under a new name with `tests/lab/make-golden`. The existing golden files never change.
//!
//! To add a field to an existing kind, decode a second struct from what is left of the body.
//! bincode does not describe its data, so `#[serde(default)]` would not read older records.

pub use super::wire::Record;
use super::{
    BinaryId, CgroupId, CommId, ContextId, LocationId, NamespaceSetId, RunId, SegmentId,
    SourceChunks, SourceFrameId, SourceNameId, StackId, Thinning, WaitContextId,
};
use crate::model::{
    ContainerMetadata, CpuId, EventId, Gap, Loss, MonotonicNs, Namespace, Pid, Tid, code_type,
};
use perf_event_open_sys::bindings;
use serde::{Deserialize, Serialize};

macro_rules! record_kinds {
    ($($name:ident = $kind:literal,)*) => {$(
        impl Record for $name {
            const KIND: u64 = $kind;
        }
    )*};
}

record_kinds! {
    // In definitions chunks.
    SegmentHeader = 2,
    EventInfo = 4,
    Comm = 6,
    NamespaceSetBlock = 8,
    CgroupBlock = 10,
    CgroupRemoved = 12,
    Container = 14,
    TaskContext = 16,
    TaskContextWithParent = 16,
    Binary = 18,
    BinaryDetails = 20,
    FunctionBlock = 22,
    LocationBlock = 24,
    StackBlock = 26,
    SourceNameBlock = 40,
    SourceFrameBlock = 42,
    LineBlock = 44,
    TruncationBlock = 28,
    UnnamedBlock = 30,
    Observing = 46,
    WaitContextBlock = 48,
    ContainerExit = 50,
    RuntimeCode = 58,
    Cut = 60,
    ContextName = 62,
    NamespaceOrdinal = 64,
    Thinning = 65,
    StoreLimits = 70,
    // In data chunks.
    SampleBlock = 32,
    TaskEventBlock = 34,
    Loss = 36,
    Gap = 38,
    CounterBlock = 52,
    OomKill = 54,
    WaitBlock = 56,
    SourceChunks = 66,
    TotalBlock = 68,
}

/// Returns whether records of this kind define code, of which tasks and cgroups are independent.
pub fn is_code_kind(kind: u64) -> bool {
    const KINDS: [u64; 11] = [
        Binary::KIND,
        BinaryDetails::KIND,
        RuntimeCode::KIND,
        FunctionBlock::KIND,
        UnnamedBlock::KIND,
        SourceNameBlock::KIND,
        SourceFrameBlock::KIND,
        LineBlock::KIND,
        LocationBlock::KIND,
        StackBlock::KIND,
        TruncationBlock::KIND,
    ];
    KINDS.contains(&kind)
}

/// The first record of a segment: the host and the run that it is from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentHeader {
    pub run: RunId,
    pub boot_id: String,
    pub host: String,
    /// The kernel's release, as `uname -r` prints it.
    pub kernel: String,
    /// The architecture, as `uname -m` prints it.
    pub machine: String,
    /// The name and version of the program that recorded.
    pub writer: String,
    /// What was sampled, in words.
    pub target: String,
    /// The CPUs that were sampled.
    pub cpus: Vec<CpuId>,
    pub host_namespaces: Vec<Namespace>,
    /// False for a perf.data without a wall clock, whose times count from the boot.
    pub has_wall_clock: bool,
    /// What the recorder could not see, in words.
    pub notices: Vec<String>,
}

impl SegmentHeader {
    /// Returns whether this only stands in for a header that was lost to damage.
    pub fn is_missing(&self) -> bool {
        self.writer.is_empty()
    }
}

/// How an event's stacks were taken. It is not an enum, so that later releases can add values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallGraphKind(pub u8);

impl CallGraphKind {
    pub const NONE: Self = Self(0);
    pub const FRAME_POINTER: Self = Self(1);
    pub const DWARF: Self = Self(2);
}

/// A perf event that was sampled.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventInfo {
    pub id: EventId,
    pub name: String,
    /// `perf_event_attr.type`.
    pub perf_type: u32,
    /// `perf_event_attr.config`.
    pub perf_config: u64,
    /// Samples a second, or zero if the event was opened with a period.
    pub frequency: u64,
    /// The period of every sample, or zero if it varies.
    pub period: u64,
    pub call_graph: CallGraphKind,
    /// The text of a tracepoint's `format` file.
    pub format: String,
}

impl EventInfo {
    /// Returns whether this is `cpu-clock` or `task-clock`, whose periods are nanoseconds.
    pub fn is_clock(&self) -> bool {
        is_clock_event(self.perf_type, self.perf_config)
    }

    /// Returns whether this is a tracepoint, whose samples have a payload.
    pub fn is_tracepoint(&self) -> bool {
        self.perf_type == bindings::PERF_TYPE_TRACEPOINT
    }

    /// Returns whether its samples have more than their innermost frame.
    pub fn has_stacks(&self) -> bool {
        self.call_graph != CallGraphKind::NONE
    }
}

/// Returns whether an event's type and config are those of `cpu-clock` or `task-clock`.
pub fn is_clock_event(perf_type: u32, config: u64) -> bool {
    let clocks = [bindings::PERF_COUNT_SW_CPU_CLOCK, bindings::PERF_COUNT_SW_TASK_CLOCK];
    perf_type == bindings::PERF_TYPE_SOFTWARE && clocks.map(u64::from).contains(&config)
}

/// A thread's command name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Comm {
    pub id: CommId,
    pub name: Vec<u8>,
}

/// The head of the columns of [`NamespaceSet`]s, whose ids are consecutive.
#[derive(Serialize, Deserialize)]
pub struct NamespaceSetBlock {
    pub first_id: NamespaceSetId,
    pub count: u32,
}

/// The namespaces of a thread, ordered by kind. Kinds that are unknown are left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespaceSet {
    pub id: NamespaceSetId,
    pub members: Vec<Namespace>,
}

/// The head of the columns of [`Cgroup`]s.
#[derive(Serialize, Deserialize)]
pub struct CgroupBlock {
    pub count: u32,
}

/// A cgroup. It is defined again under the same id when its path becomes known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Cgroup {
    pub id: CgroupId,
    pub parent: CgroupId,
    /// `None` for a cgroup that was read from /proc because the kernel reported the root.
    pub kernel_id: Option<u64>,
    /// The path from the root of the hierarchy.
    pub path: Option<Vec<u8>>,
    /// `None` if it is older than the run.
    pub created: Option<MonotonicNs>,
}

/// The time at which the recorder noticed that a cgroup was gone.
#[derive(Serialize, Deserialize)]
pub struct CgroupRemoved {
    pub cgroup: CgroupId,
    pub time: MonotonicNs,
}

/// The container whose root is a cgroup. A later record replaces it, or withdraws it by an empty
/// id.
#[derive(Serialize, Deserialize)]
pub struct Container {
    pub cgroup: CgroupId,
    pub metadata: ContainerMetadata,
}

/// A thread as it was for some time: its ids, comm, namespaces and cgroup. Every sample has one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TaskContext {
    pub id: ContextId,
    pub pid: Option<Pid>,
    /// The tid less the pid, wrapping.
    pub tid_delta: Option<u32>,
    pub comm: CommId,
    pub namespaces: NamespaceSetId,
    pub cgroup: CgroupId,
    pub is_kernel_thread: bool,
    /// The comm of its process's parent. [`TaskContextWithParent`] stores it.
    #[serde(skip)]
    pub parent: CommId,
}

/// A [`TaskContext`] with the field that the first release lacks.
#[derive(Serialize, Deserialize)]
pub struct TaskContextWithParent {
    pub context: TaskContext,
    pub parent: CommId,
}

impl TaskContext {
    /// Returns the thread's id, if it is known.
    pub fn tid(&self) -> Option<Tid> {
        Some(Tid(self.pid?.0.wrapping_add(self.tid_delta?)))
    }
}

/// The kind of a [`Binary`], which decides what the offsets of its locations mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BinaryKind(pub u8);

impl BinaryKind {
    /// An ELF file or the vDSO. Offsets are file offsets.
    pub const FILE: Self = Self(0);
    /// The kernel, a module or a BPF program. Offsets are addresses with all bits inverted, which
    /// makes them small.
    pub const KERNEL: Self = Self(1);
    /// The anonymous executable memory of one process. Offsets are addresses.
    pub const JIT: Self = Self(2);
    /// The functions of Python, Java or JavaScript. [`managed`](super::managed) has the offsets.
    pub const MANAGED: Self = Self(3);
}

/// The path of the kernel's own [`Binary`], which is perf's name for it.
pub const KERNEL_PATH: &[u8] = b"[kernel.kallsyms]";

/// Something that holds code: an executable, a library, the kernel or a process's JIT code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binary {
    pub id: BinaryId,
    pub kind: BinaryKind,
    pub path: Vec<u8>,
}

/// A binary that is an interpreter or its JIT code, for whose frames managed ones stand.
#[derive(Serialize, Deserialize)]
pub struct RuntimeCode {
    pub binary: BinaryId,
}

code_type! {
    /// The reason why an address has no function name.
    SymbolError {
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

/// An executable `PT_LOAD` segment of an ELF file, which relates file offsets to addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LoadSegment {
    pub offset: u64,
    pub address: u64,
    pub size: u64,
}

impl LoadSegment {
    /// Returns the address that symbol tables and debug files use for the byte at `offset`.
    pub fn address_of(loads: &[Self], offset: u64) -> Option<u64> {
        let load = loads.iter().find(|load| offset.wrapping_sub(load.offset) < load.size)?;
        Some(offset.wrapping_sub(load.offset).wrapping_add(load.address))
    }
}

/// What the recorder learned by reading a binary. A later record replaces it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BinaryDetails {
    pub binary: BinaryId,
    pub build_id: Vec<u8>,
    pub loads: Vec<LoadSegment>,
    /// Why its addresses outside all stored functions have no name.
    pub error: SymbolError,
    /// Whether some names come from a perf map that was written long after their samples.
    pub has_late_names: bool,
}

/// The head of the columns of one binary's [`Function`](super::Function)s.
#[derive(Serialize, Deserialize)]
pub struct FunctionBlock {
    pub binary: BinaryId,
    pub count: u32,
}

/// The head of the column of ranges of one binary's functions that have no names.
#[derive(Serialize, Deserialize)]
pub struct UnnamedBlock {
    pub binary: BinaryId,
    /// For JIT code, its process. All of its code without a name counts as one function.
    pub process: Option<Pid>,
    pub count: u32,
}

/// The head of the columns of [`Location`](super::Location)s, whose ids are consecutive.
#[derive(Serialize, Deserialize)]
pub struct LocationBlock {
    pub first_id: LocationId,
    pub count: u32,
}

/// The head of the columns of [`StackNode`](super::StackNode)s, whose ids are consecutive.
#[derive(Serialize, Deserialize)]
pub struct StackBlock {
    pub first_id: StackId,
    pub count: u32,
    /// The highest location id that earlier stacks could use.
    pub known_locations: LocationId,
}

/// The head of the columns of outermost frames' stack ids, and of why their callers are missing.
#[derive(Serialize, Deserialize)]
pub struct TruncationBlock {
    pub count: u32,
}

/// The head of the column of [`SourceName`](super::SourceName)s, whose ids are consecutive.
#[derive(Serialize, Deserialize)]
pub struct SourceNameBlock {
    pub first_id: SourceNameId,
    pub count: u32,
}

/// The head of the columns of [`SourceFrame`](super::SourceFrame)s, whose ids are consecutive.
#[derive(Serialize, Deserialize)]
pub struct SourceFrameBlock {
    pub first_id: SourceFrameId,
    pub count: u32,
}

code_type! {
    /// The reason why the recorder has left out some of a binary's source lines.
    LineError {
        NONE = 0, "none", "nothing was left out";
        TOO_LARGE = 1, "too_large", "the debug information is too large for the recorder";
        MALFORMED = 2, "malformed", "the debug information is malformed";
        NOT_IN_TIME = 3, "not_in_time", "the recorder had no time to read the debug information";
        SEGMENT_FULL = 4, "segment_full", "the segment had no room for more lines";
    }
}

/// The head of the columns that give some offsets of a binary their innermost source frames.
#[derive(Serialize, Deserialize)]
pub struct LineBlock {
    pub binary: BinaryId,
    pub error: LineError,
    pub count: u32,
}

/// The head of the columns of samples.
#[derive(Serialize, Deserialize)]
pub struct SampleBlock {
    /// The highest stack id that earlier samples could use.
    pub known_stacks: StackId,
    pub series: Vec<SampleSeries>,
}

/// The samples of one event on one CPU within a [`SampleBlock`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SampleSeries {
    pub event: EventId,
    pub cpu: Option<CpuId>,
    pub count: u32,
    /// The nanoseconds from the chunk's start to the first sample.
    pub first_ns: u64,
    /// The usual nanoseconds from one sample to the next.
    pub step_ns: u64,
    /// The period of every sample, or `None` if they differ.
    pub period: Option<u64>,
    pub has_payloads: bool,
}

/// The head of the columns of [`TaskEntry`](super::TaskEntry)s.
#[derive(Serialize, Deserialize)]
pub struct TaskEventBlock {
    pub count: u32,
}

/// What the recorder observed beside samples. Only the first release wrote no such record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observing {
    /// The time between two readings of the counters, or zero if none were read.
    pub stats_interval_ns: u64,
    pub has_waits: bool,
}

/// The head of the columns of [`WaitContext`](super::WaitContext)s, whose ids are consecutive.
#[derive(Serialize, Deserialize)]
pub struct WaitContextBlock {
    pub first_id: WaitContextId,
    pub count: u32,
}

/// The exit status of the first process in a container's cgroup.
#[derive(Serialize, Deserialize)]
pub struct ContainerExit {
    pub cgroup: CgroupId,
    /// Its exit code, or 128 and the number of the signal that killed it.
    pub status: u8,
}

/// The head of the columns of [`CounterRow`](super::CounterRow)s.
#[derive(Serialize, Deserialize)]
pub struct CounterBlock {
    pub count: u32,
}

/// A process that the kernel killed for lack of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OomKill {
    pub time: MonotonicNs,
    pub victim: ContextId,
    /// The thread whose allocation could not be met, and its stack.
    pub allocator: ContextId,
    pub stack: StackId,
}

/// The head of the columns of [`EncodedWait`](super::EncodedWait)s.
#[derive(Serialize, Deserialize)]
pub struct WaitBlock {
    pub count: u32,
    /// The time in which no waits were looked for, because the recorder did not get to run.
    pub missed_ms: u64,
}

/// The limits of the store that a segment was written to. It follows the segment's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreLimits {
    pub max_bytes: u64,
    pub max_age_seconds: u64,
    pub thins: bool,
}

/// The head of the columns of [`WorkloadTotal`](super::WorkloadTotal)s.
#[derive(Serialize, Deserialize)]
pub struct TotalBlock {
    pub count: u32,
}

/// The mark of a segment that holds a part of another. It follows the segment's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    pub source: SegmentId,
}

/// The workload of a context of which a cut has nothing else.
#[derive(Serialize, Deserialize)]
pub struct ContextName {
    pub context: ContextId,
    pub name: String,
}

/// How many namespaces had had an inode, up to this one, in the recording that a cut is from.
#[derive(Serialize, Deserialize)]
pub struct NamespaceOrdinal {
    pub namespace: Namespace,
    pub ordinal: u32,
}
