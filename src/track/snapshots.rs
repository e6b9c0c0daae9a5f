//! The [`Tracker`]'s handling of snapshots from /proc, which fill in what no record has told.

use super::MappedImage;
use super::namespaces::NamespaceOrigin;
use super::tracker::TASK_GRACE_PERIOD;
use super::{ObservedNamespace, ProcThreadInfo, ProcessSnapshot, ThreadSnapshot, Tracker};
use crate::model::{MonotonicNs, Namespace, Pid, TaskId, Tid};
use std::sync::Arc;

impl<I: MappedImage> Tracker<I> {
    /// Applies a snapshot whose reading began at `time`, and returns the threads that it revealed.
    pub(super) fn apply_snapshot(
        &mut self,
        snapshot: ProcessSnapshot<I>,
        time: MonotonicNs,
    ) -> Vec<Tid> {
        let ProcessSnapshot {
            pid,
            parent_pid,
            parent_comm,
            started,
            is_kernel_thread,
            threads,
            mappings,
        } = snapshot;
        let mut found = Vec::new();
        if self.is_outdated(pid, time) {
            return found;
        }
        let is_parent_in_target =
            self.task(parent_pid.leader()).is_some_and(|parent| parent.in_target);
        let parent_comm = self.process_comm(parent_pid).or(parent_comm.map(Arc::from));
        for ThreadSnapshot { tid, comm, info } in threads {
            let id = TaskId { pid, tid };
            // A task can still show in /proc after its EXIT.
            if self.task(tid).is_some_and(|task| task.state.id == id && !task.is_alive()) {
                continue;
            }
            self.merge_namespaces(id, &info, started, time);
            let version = self.next_version();
            let task = self.get_or_insert_task(id, time);
            if let Some(path) = info.cgroup {
                task.proc_cgroup = Some(path.into());
            }
            task.in_target |= is_parent_in_target;
            task.is_confirmed = true;
            if task.state.parent_comm.is_none() && parent_comm.is_some() {
                task.state.parent_comm = parent_comm.clone();
                task.state.version = version;
            }
            if task.state.comm.is_none() {
                task.state.comm = Some(comm.into());
                task.state.version = version;
                found.push(tid);
            }
        }
        let process = self.get_or_insert_process(pid, time);
        process.is_kernel_thread = is_kernel_thread;
        let mut added_bytes = 0;
        if !process.has_all_mappings
            && let Some(mappings) = mappings
        {
            for mapping in mappings {
                added_bytes += process.address_space.insert(mapping);
            }
            process.has_all_mappings = true;
        }
        self.charge_mapping_bytes(added_bytes);
        found
    }

    /// Returns whether a snapshot of `pid` from `time` could undo newer records.
    pub(super) fn is_outdated(&self, pid: Pid, time: MonotonicNs) -> bool {
        let has_newer_event = self.process(pid).is_some_and(|process| process.last_event > time);
        let has_exited_since = self.task(pid.leader()).is_some_and(|task| task.exited > Some(time));
        // An exit from before the grace period may have been forgotten.
        let is_too_old = time + TASK_GRACE_PERIOD / 2 < self.time;
        has_newer_event || has_exited_since || is_too_old
    }

    /// Gives a thread the namespaces that /proc shows, and keeps those that /proc does not show.
    fn merge_namespaces(
        &mut self,
        id: TaskId,
        info: &ProcThreadInfo,
        started: MonotonicNs,
        time: MonotonicNs,
    ) {
        let before = self.get_or_insert_task(id, time).clone();
        let mut identify = |observed: ObservedNamespace| {
            let mut known =
                before.state.known_namespaces().iter().chain(&before.time_ns_for_children);
            match known
                .find(|known| known.kind == observed.kind && known.inode == observed.inode.inode)
            {
                Some(&known) => known,
                None => self.namespaces.identify(observed, NamespaceOrigin::Found { started }),
            }
        };
        let mut members: Vec<Namespace> =
            info.namespaces.iter().copied().map(&mut identify).collect();
        if let Some(for_children) = info.time_ns_for_children.map(identify) {
            self.get_or_insert_task(id, time).time_ns_for_children = Some(for_children);
        }
        // /proc says nothing about kinds that only the kernel's record knows, or about a task that
        // the recorder may not look at.
        for &known in before.state.known_namespaces() {
            if members.iter().all(|member| member.kind != known.kind) {
                members.push(known);
            }
        }
        members.sort_unstable_by_key(|member| member.kind);
        if !members.is_empty() {
            self.set_namespaces(id.tid, &members, time);
        }
    }
}
