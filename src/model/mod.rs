//! The values that the recording half and the reading half both use. Nothing here does I/O.
//!
//! - [`MonotonicNs`] and [`UnixNs`] are the two kinds of time. A [`WallOffset`] converts between
//!   them, and a [`TimeSpan`] is a range of either.
//! - [`Pid`], [`Tid`], [`CpuId`], [`EventId`] and [`CgroupKey`] are numbers that must not be mixed.
//! - A [`Loss`] and a [`Gap`] say what a recording lacks, and a [`Cause`] says why.
//! - [`Namespace`], [`ContainerMetadata`] and [`ParsedCgroupPath`] say where a task runs.
//! - An [`Observation`] has a cgroup's [`Counters`], an OOM kill, or a wait with its [`WaitState`].
//! - A [`ManagedStack`] has the frames of Python or JavaScript that were read from a thread.

mod cgroup_path;
mod container;
mod counters;
mod ids;
mod loss;
mod managed;
mod namespace;
mod observation;
mod stack_end;
mod time;

pub use cgroup_path::{
    ParsedCgroupPath, WorkloadKind, container_root_of, is_at_or_below, is_engine_id,
};
pub use container::{ContainerMetadata, Label};
pub use counters::{Counter, CounterKind, CounterUnit, Counters, IO_UNIT_BYTES, MEMORY_UNIT_BYTES};
pub(crate) use ids::id_types;
pub use ids::{
    AddressSpaceId, CgroupKey, CpuId, EventId, NamespaceSetKey, Pid, TaskId, TaskVersion, Tid,
};
pub(crate) use loss::code_type;
pub use loss::{Cause, Gap, Loss};
pub use managed::{
    AnchoredFrame, Language, ManagedFrame, ManagedFunction, ManagedReading, ManagedStack,
    MissingCause, MissingFrames, PromptReading, RuntimeVersion, StackWord, Witness,
};
pub use namespace::{Namespace, NamespaceKind};
pub use observation::{
    CapturedStack, CgroupInterval, Observation, ObservedKill, ObservedWait, TaskInCgroup, WaitState,
};
pub use stack_end::{StackEnd, Truncation};
pub use time::{MonotonicNs, TimeSpan, UnixNs, WallOffset, nanos};
