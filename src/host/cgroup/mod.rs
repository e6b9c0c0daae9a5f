//! The host's cgroups: the [`Hierarchy`] that is read, and the [`CgroupWatcher`] that follows it.

mod hierarchy;
mod mountinfo;
mod watcher;

pub use hierarchy::{CgroupSource, Hierarchy, OpenCgroup};
pub use watcher::{CgroupEvent, CgroupWatcher, WatcherRequest};
