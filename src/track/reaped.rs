//! The task of a sample that has no tid, because the task was reaped during its last instructions.
//!
//! It is one of those that have just exited. It need not be the last, nor have exited on the CPU of
//! the sample, because a dying task can be preempted and moved like any other.

use super::{MappedImage, Task, Tracker};
use crate::model::{CgroupKey, MonotonicNs, Pid, Tid};
use std::time::Duration;

/// How long after its exit, or its last sample since, a task can be the one of such a sample.
const REAPED_WINDOW: Duration = Duration::from_secs(1);
/// With more exits than this in that time, none is chosen.
const MAX_RECENT_EXITS: usize = 256;

impl<I: MappedImage> Tracker<I> {
    /// Returns the one task that a sample without a tid can be of, or `None` if there are several.
    pub(super) fn find_reaped_task(
        &self,
        pid: Pid,
        cgroup: CgroupKey,
        time: MonotonicNs,
    ) -> Option<Tid> {
        let has_seen_all_exits = self.sideband_lost_until == MonotonicNs::ZERO
            || self.sideband_lost_until + REAPED_WINDOW < time;
        let is_recent = |task: &Task| {
            task.exited.is_some_and(|exited| exited.max(task.last_sampled) + REAPED_WINDOW > time)
        };
        let mut found: Option<&Task> = None;
        for (index, ended) in self.ended_tasks.iter().rev().enumerate() {
            if index == MAX_RECENT_EXITS {
                found = found.filter(|_| ended.time + REAPED_WINDOW <= time);
                break;
            }
            let Some(task) = self.task(ended.id).filter(|task| is_recent(task)) else { continue };
            if pid == Pid::NONE || task.state.id.pid == pid {
                if found.is_some_and(|other| other.state.id != task.state.id) {
                    return None;
                }
                found = Some(task);
            }
        }
        let task = found.filter(|task| [CgroupKey::NONE, cgroup].contains(&task.last_cgroup))?;
        has_seen_all_exits.then_some(task.state.id.tid)
    }
}
