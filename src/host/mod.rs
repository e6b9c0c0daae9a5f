//! /proc, cgroupfs and the threads that read them. Any of those reads can hang, so the writer does none.

mod cgroupfs;
mod naming;
mod pool;
mod proc;
mod runtimes;
mod watcher;

pub use cgroupfs::Hierarchy;
pub use naming::WATCH_BUNDLES;
pub use pool::{Job, Pool};
pub use proc::{MapsLine, Proc};
pub use runtimes::{DataRoots, Runtimes};
pub use watcher::{CgroupNews, CgroupWatcher, Watch};

use crate::error::{Context, Error, Result};
use std::path::Path;

fn cpu_list(sys: &Path, name: &str) -> Result<Vec<u32>> {
    let path = sys.join("devices/system/cpu").join(name);
    let list = std::fs::read_to_string(&path)
        .context(format_args!("cannot read {}", path.display()))
        .map_err(|error| error.remedy("Mount sysfs on /sys."))?;
    crate::text::parse_cpu_list(&list).map_err(Error::new)
}

/// The CPUs that are online, from the sysfs at `sys`.
pub fn online_cpus(sys: &Path) -> Result<Vec<u32>> {
    cpu_list(sys, "online")
}

/// How many CPUs can ever be online.
pub fn possible_cpus(sys: &Path) -> Option<usize> {
    cpu_list(sys, "possible").ok().map(|cpus| cpus.len())
}
