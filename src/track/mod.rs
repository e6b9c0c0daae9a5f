//! What each thread was at each instant: its comm, namespaces and mappings. Also the cgroups.
//!
//! The [`Tracker`] is given [`TimedEvent`]s in time order, and keeps a [`Task`] for each thread and
//! a [`Process`] with its [`Maps`] for each process. [`Cgroups`] is a table of its own, because a
//! sample carries its cgroup's id. A type parameter `I` is the caller's handle for a mapped image.
//!
//! This module does no I/O: the caller passes in whatever it has read from /proc. The kernel reuses
//! pids, paths and namespace inodes, so none of them is used as an identity.

mod cgroups;
mod event;
mod lookahead;
mod mapping_budget;
mod maps;
mod namespace_changes;
mod namespaces;
mod reaped;
mod snapshots;
mod task;
#[cfg(test)]
mod tests;
mod tracker;

pub use cgroups::Cgroups;
pub use event::{
    ObservedNamespace, PendingProcInfo, ProcThreadInfo, ProcessSnapshot, ThreadSnapshot,
    TimedEvent, TrackerEvent,
};
pub use maps::{MAX_MAPPINGS, MappedImage, Mapping, Maps};
pub use namespaces::NamespaceSet;
pub use task::{AddressSpace, Process, Task, TaskState};
pub use tracker::{TaskTransition, Tracker, TrackerConfig};
