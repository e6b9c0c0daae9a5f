//! Cgroups that belong to one test.

use super::unique_name;
use crate::common::Counts;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Returns the mount point of the cgroup hierarchy that owns the `perf_event` controller.
pub fn perf_event_hierarchy() -> Option<PathBuf> {
    let mounts = fs::read_to_string("/proc/mounts").ok()?;
    let mut unified = None;
    for line in mounts.lines() {
        let fields: Vec<&str> = line.split(' ').collect();
        let [_, mount_point, filesystem, options, ..] = fields[..] else { continue };
        if filesystem == "cgroup" && options.contains("perf_event") {
            return Some(mount_point.into());
        }
        if filesystem == "cgroup2" && unified.is_none() {
            unified = Some(mount_point.into());
        }
    }
    unified
}

/// A new cgroup. Dropping it kills its processes, and removes it and its descendants.
pub struct Cgroup {
    /// Its path from the root of the hierarchy, as reports show it and `-G` takes it.
    pub path: String,
    /// Its directory in cgroupfs, as the workload's `join` takes it.
    pub dir: String,
}

impl Cgroup {
    pub fn new() -> Self {
        let path = format!("/{}", unique_name());
        let dir = format!("{}{path}", perf_event_hierarchy().unwrap().display());
        fs::create_dir(&dir).unwrap();
        Self { path, dir }
    }

    /// Creates the descendant at the relative path `name`, and returns its directory.
    pub fn child(&self, name: &str) -> String {
        let dir = format!("{}/{name}", self.dir);
        fs::create_dir_all(&dir).unwrap();
        dir
    }

    /// Returns the rows of this cgroup and its descendants, with its path cut off their labels.
    /// The first key of `rows` must be `cgroup`.
    pub fn select(&self, rows: Counts) -> Counts {
        let mut selected = Counts::new();
        for (label, count) in rows {
            // The name of another test's cgroup can be this one's with more digits.
            if let Some(rest) = label.strip_prefix(&self.path)
                && !rest.starts_with(char::is_numeric)
            {
                selected.insert(rest.to_owned(), count);
            }
        }
        selected
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove_tree(Path::new(&self.dir));
        // A container runtime that was given this path has created it in every hierarchy.
        for mount in fs::read_dir("/sys/fs/cgroup").into_iter().flatten().flatten() {
            remove_tree(&mount.path().join(&self.path[1..]));
        }
    }
}

/// Removes the cgroup at `dir` and its descendants, and kills the processes in them.
fn remove_tree(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            remove_tree(&entry.path());
        }
    }
    for _ in 0..1000 {
        if !dir.exists() || fs::remove_dir(dir).is_ok() {
            return;
        }
        let members = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
        // A process of another pid namespace is listed as 0, which `kill` takes for our own group.
        for pid in members.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
