//! Time order, and who was where: tasks, namespaces, cgroups and mappings. Pure: it is told, and never looks.
//!
//! A pid, a path and a namespace inode are all reused, so none of them is an identity here.

mod cgroups;
mod change;
mod classify;
mod lookahead;
mod maps;
mod namespaces;
mod order;
mod tasks;
#[cfg(test)]
mod tests;

pub use cgroups::{Cgroups, ROOT_CGROUP};
pub use change::{Change, Facts, Inquiry, ProcessSnapshot, Sighting, ThreadSnapshot, Timed};
pub use classify::{Class, Kind, classify, is_engine_id};
pub use maps::{Mapping, Maps};
pub use namespaces::NamespaceSet;
pub use order::{Next, Sequencer};
pub use tasks::{Noted, Task, Tracker};
