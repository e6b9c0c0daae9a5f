//! Telling from /proc whether a process is in the recording's target.
//!
//! Sideband records cover the whole host, and files are pinned only for the target. A wrong "no",
//! as for a process that joins the cgroup later, is made good when its first sample is processed.

use crate::host::{Hierarchy, PidDir, Procfs};
use crate::model::Pid;
use crate::pipeline::TargetFilter;
use std::sync::Arc;

/// How many ancestors of a process are compared with the target's processes.
const MAX_ANCESTORS: usize = 64;

/// A [`TargetFilter`] with the means to apply it to a live process. Its reads are for workers.
pub struct LiveTarget {
    filter: TargetFilter,
    procfs: Arc<Procfs>,
    hierarchy: Arc<Hierarchy>,
}

impl LiveTarget {
    /// Creates it for `filter`.
    pub fn new(filter: TargetFilter, procfs: Arc<Procfs>, hierarchy: Arc<Hierarchy>) -> Self {
        Self { filter, procfs, hierarchy }
    }

    /// Returns whether every process is in the target. This reads nothing.
    pub fn is_host(&self) -> bool {
        self.filter.is_host()
    }

    /// Returns the processes that the target follows, if it follows any.
    pub fn pids(&self) -> &[Pid] {
        self.filter.pids()
    }

    /// Returns whether a process is in the target. If it has gone, the nearest of its `ancestors`
    /// that has not decides.
    pub fn includes(&self, pid: Pid, ancestors: &[Pid]) -> bool {
        if self.is_host() {
            return true;
        }
        for &pid in std::iter::once(&pid).chain(ancestors) {
            if self.filter.pids().contains(&pid) {
                return true;
            }
            if let Ok(dir) = self.procfs.open_pid_dir(pid.leader()) {
                return self.includes_live(&dir);
            }
        }
        false
    }

    fn includes_live(&self, process: &PidDir) -> bool {
        let TargetFilter::Processes(pids) = &self.filter else {
            // Where its cgroup cannot be told, it may be in the target.
            return self
                .hierarchy
                .cgroup_of(process)
                .is_none_or(|path| self.filter.includes_cgroup(&path));
        };
        let parent_of = |dir: &PidDir| Some(dir.stat()?.parent_pid);
        let grandparent_of =
            |parent: &Pid| parent_of(&self.procfs.open_pid_dir(parent.leader()).ok()?);
        std::iter::successors(parent_of(process), grandparent_of)
            .take(MAX_ANCESTORS)
            .any(|ancestor| pids.contains(&ancestor))
    }
}
