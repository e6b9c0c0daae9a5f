//! The tasks that a recording is about, and the times at which the kernel stopped sampling them.

use crate::model::{Cause, Gap, MonotonicNs, Pid, is_at_or_below};
use crate::track::Task;
use foldhash::HashMap;

/// Which tasks and cgroups are written to a recording although they have not been sampled.
///
/// Sideband records cover the whole host, and a recording of one target must not list the rest.
#[derive(Clone, Debug, Default)]
pub enum TargetFilter {
    #[default]
    Host,
    /// The cgroups with these paths, and their descendants.
    Cgroups(Vec<Vec<u8>>),
    /// These processes, and their descendants.
    Processes(Vec<Pid>),
}

impl TargetFilter {
    /// Returns whether it is the whole host.
    pub fn is_host(&self) -> bool {
        matches!(self, Self::Host)
    }

    /// Returns the processes that the user has named, if any.
    pub fn pids(&self) -> &[Pid] {
        match self {
            Self::Processes(pids) => pids,
            Self::Host | Self::Cgroups(_) => &[],
        }
    }

    /// Returns whether the events of `task` are written.
    pub fn includes_task(&self, task: &Task) -> bool {
        self.is_host() || task.in_target
    }

    /// Returns whether the cgroup at `path` is written.
    pub fn includes_cgroup(&self, path: &[u8]) -> bool {
        match self {
            Self::Host => true,
            Self::Cgroups(roots) => roots.iter().any(|root| is_at_or_below(path, root)),
            Self::Processes(_) => false,
        }
    }

    /// Returns whether `path` is one of the cgroups that the user has named.
    pub fn names_cgroup(&self, path: &[u8]) -> bool {
        matches!(self, Self::Cgroups(roots) if roots.iter().any(|root| root == path))
    }
}

/// The parts of the target that run on while the kernel no longer samples them.
///
/// The kernel closes a process's events when it execs a setuid program. And a cgroup's events stay
/// with the old cgroup when that is removed and made again, as at the restart of a service.
#[derive(Default)]
pub struct DetachedTargets {
    /// For each, the start of the time that is in no gap yet.
    processes: HashMap<Pid, MonotonicNs>,
    cgroup: Option<MonotonicNs>,
    /// The gaps of processes that have exited since the last [`Self::take_gaps`].
    ended: Vec<Gap>,
}

impl DetachedTargets {
    /// Notes that a process is not sampled from `time` on.
    pub fn on_process_detached(&mut self, pid: Pid, time: MonotonicNs) {
        self.processes.insert(pid, time);
    }

    /// Notes that a process, which may or may not be detached, has exited.
    pub fn on_process_exit(&mut self, pid: Pid, time: MonotonicNs) {
        if let Some(since) = self.processes.remove(&pid) {
            self.ended.push(Gap::on_all_cpus(Cause::DETACHED, since, time));
        }
    }

    /// Notes that a cgroup was created at the path of one that the user has named.
    pub fn on_cgroup_replaced(&mut self, time: MonotonicNs) {
        self.cgroup.get_or_insert(time);
    }

    /// Returns the gaps from the last call to `time`.
    pub fn take_gaps(&mut self, time: MonotonicNs) -> Vec<Gap> {
        let mut gaps = std::mem::take(&mut self.ended);
        for since in self.processes.values_mut().chain(&mut self.cgroup) {
            if *since < time {
                gaps.push(Gap::on_all_cpus(Cause::DETACHED, *since, time));
                *since = time;
            }
        }
        gaps
    }
}
