//! Which hierarchy has each controller, and which files hold its counters.

use super::parse::{self, Parser};
use crate::host::{Hierarchy, Procfs};
use crate::model::Counter::{self, MajorFaults, MemoryLimit, OomKills, Refaults};

/// A file of counters in each cgroup's directory.
pub struct CounterFile {
    pub name: &'static str,
    pub parser: Parser,
    /// Its counters, if they hardly ever change without pressure on memory or I/O. Most sweeps
    /// leave such a file out while there is none, since `memory.stat` costs as much as five others.
    pub quiet_counters: &'static [Counter],
}

const fn file(name: &'static str, parser: Parser) -> CounterFile {
    CounterFile { name, parser, quiet_counters: &[] }
}

const fn quiet_file(name: &'static str, parser: Parser, has: &'static [Counter]) -> CounterFile {
    CounterFile { name, parser, quiet_counters: has }
}

/// The files of cgroup v2. Those of a controller that is not enabled do not exist.
const V2_FILES: &[CounterFile] = &[
    file("cpu.stat", parse::cpu_stat),
    file("cpu.max", parse::cpu_max),
    file("cpu.pressure", parse::cpu_pressure),
    file("memory.pressure", parse::memory_pressure),
    file("io.pressure", parse::io_pressure),
    file("memory.current", parse::memory),
    file("memory.peak", parse::memory_peak),
    file("memory.max", parse::memory_limit),
    file("memory.high", parse::memory_limit),
    quiet_file("memory.events", parse::oom_kills, &[OomKills]),
    quiet_file("memory.stat", parse::memory_stat, &[MajorFaults, Refaults]),
    file("io.stat", parse::io_stat),
    file("pids.current", parse::pids),
];

/// The controllers of cgroup v1, with their files.
const V1_FILES: [(&str, &[CounterFile]); 5] = [
    ("cpuacct", &[file("cpuacct.usage", parse::v1_cpu_usage)]),
    (
        "cpu",
        &[
            file("cpu.stat", parse::cpu_stat),
            file("cpu.cfs_quota_us", parse::v1_cpu_quota),
            file("cpu.cfs_period_us", parse::v1_cpu_period),
        ],
    ),
    (
        "memory",
        &[
            file("memory.usage_in_bytes", parse::memory),
            file("memory.max_usage_in_bytes", parse::memory_peak),
            quiet_file("memory.oom_control", parse::oom_kills, &[OomKills]),
            quiet_file("memory.stat", parse::v1_memory_stat, &[MajorFaults, Refaults, MemoryLimit]),
        ],
    ),
    ("blkio", &[file("blkio.throttle.io_service_bytes_recursive", parse::v1_io_bytes)]),
    ("pids", &[file("pids.current", parse::pids)]),
];

/// A mounted hierarchy, with the files that are read in it.
pub struct Controller {
    /// Its name in `/proc/PID/cgroup`, which is empty for cgroup v2.
    pub name: &'static str,
    pub hierarchy: Hierarchy,
    pub files: Vec<&'static CounterFile>,
}

/// All hierarchies that have counters.
pub struct Controllers(Vec<Controller>);

impl Controllers {
    /// Finds them. `primary` is the hierarchy whose ids samples carry.
    pub fn find(procfs: &Procfs, primary: &Hierarchy) -> Self {
        let mut controllers = Vec::new();
        for (name, files) in V1_FILES {
            // Cgroup v2 has the same number, and for all of the cgroups that samples name.
            let is_needed = name != "cpuacct" || primary.is_v1();
            if is_needed && let Some(hierarchy) = Hierarchy::of_controller(procfs, name) {
                controllers.push(Controller { name, hierarchy, files: files.iter().collect() });
            }
        }
        if let Some(hierarchy) = Hierarchy::of_controller(procfs, "") {
            // A controller is in one hierarchy only, so these would be looked for in vain.
            let is_in_v1 = |file: &&CounterFile| {
                let controller = match file.name.split_once('.') {
                    Some(("cpu", "stat") | (_, "pressure")) | None => return false,
                    Some(("io", _)) => "blkio",
                    Some((controller, _)) => controller,
                };
                controllers.iter().any(|other| other.name == controller)
            };
            let files = V2_FILES.iter().filter(|file| !is_in_v1(file)).collect();
            controllers.push(Controller { name: "", hierarchy, files });
        }
        Self(controllers)
    }

    /// Returns them, in the order in which their files are read.
    pub(super) fn all(&self) -> &[Controller] {
        &self.0
    }

    /// Returns the hierarchy of cgroup v2, if it is mounted.
    pub(super) fn v2(&self) -> Option<&Hierarchy> {
        Some(&self.0.iter().find(|controller| controller.name.is_empty())?.hierarchy)
    }

    /// Returns those of `cpu`, `memory`, `io` and `pids` that no cgroup below the root can have.
    pub fn missing(&self) -> Vec<&'static str> {
        let enabled = self.v2().and_then(|v2| v2.open_file(b"/", "cgroup.subtree_control").ok());
        let enabled = enabled.and_then(|file| std::io::read_to_string(file).ok());
        let is_missing = |name: &&str| {
            let v1_name = if *name == "io" { "blkio" } else { name };
            !self.0.iter().any(|controller| controller.name == v1_name)
                && !enabled
                    .iter()
                    .flat_map(|list| list.split_whitespace())
                    .any(|word| word == *name)
        };
        ["cpu", "memory", "io", "pids"].into_iter().filter(is_missing).collect()
    }

    /// Returns whether cgroup v2 is mounted, which alone has pressure.
    pub fn has_v2(&self) -> bool {
        self.v2().is_some()
    }
}
