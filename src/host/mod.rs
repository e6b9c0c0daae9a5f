//! Reading the host's state from /proc, cgroupfs, sysfs and the container runtimes' files.
//!
//! - [`Procfs`] reads processes and threads.
//! - [`Hierarchy`] is the cgroup hierarchy whose ids samples carry. The [`CgroupWatcher`] follows
//!   its cgroups on a thread of its own, and reports [`CgroupEvent`]s.
//! - [`Runtimes`] finds a container's names, and the watcher decides when to ask it.
//!
//! Any of these reads can hang, so the writer thread makes none.

mod cgroup;
mod containers;
mod procfs;

pub use cgroup::{CgroupEvent, CgroupSource, CgroupWatcher, Hierarchy, OpenCgroup, WatcherRequest};
pub use containers::{BUNDLE_WATCH_PERIOD, RuntimeDirs, Runtimes, running_containers};
pub use procfs::{InfoDetail, PidDir, Procfs, ThreadStatus};

use crate::error::{Error, Result, ResultExt};
use crate::model::CpuId;
use crate::util::units;

/// Returns the CPUs that are online.
pub fn online_cpus() -> Result<Vec<CpuId>> {
    read_cpu_list("online")
}

/// Returns the CPUs that can ever be online.
pub fn possible_cpus() -> Result<Vec<CpuId>> {
    read_cpu_list("possible")
}

fn read_cpu_list(name: &str) -> Result<Vec<CpuId>> {
    let path = format!("/sys/devices/system/cpu/{name}");
    let list = std::fs::read_to_string(&path)
        .context(format_args!("cannot read {path}"))
        .map_err(|error| error.with_remedy("Mount sysfs on /sys."))?;
    units::parse_cpu_list(&list).map_err(Error::new)
}
