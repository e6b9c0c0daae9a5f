//! Fills in what records did not tell, from a reading of /proc.

use super::{Noted, TASK_GRACE, Task, Tracker};
use crate::format::entries::Namespace;
use crate::track::namespaces::Arrival;
use crate::track::{ProcessSnapshot, Sighting};
use std::rc::Rc;

impl<I: Clone> Tracker<I> {
    pub(super) fn snapshot(
        &mut self,
        snapshot: ProcessSnapshot<I>,
        time: u64,
        mut note: impl FnMut(&mut Task, Noted),
    ) {
        let ProcessSnapshot { pid, parent_pid, started, is_kernel_thread, threads, mappings } =
            snapshot;
        // A reading that arrives after newer records would undo them. Beyond the grace, an exit could be forgotten.
        let overtaken = self.processes.get(&pid).is_some_and(|process| process.changed > time)
            || self.tasks.get(&pid).is_some_and(|task| task.exited > Some(time));
        if overtaken || time + TASK_GRACE / 2 < self.time {
            return;
        }
        let followed = self.tasks.get(&parent_pid).is_some_and(|parent| parent.followed);
        for thread in threads {
            // A task can show in /proc after its EXIT.
            if self
                .tasks
                .get(&thread.tid)
                .is_some_and(|task| task.pid == pid && task.exited.is_some())
            {
                continue;
            }
            let before = self.live_task(pid, thread.tid, time).clone();
            let known: Vec<Namespace> = before
                .namespaces
                .iter()
                .flat_map(|set| set.members.iter().copied())
                .chain(before.children_time)
                .collect();
            let mut identify = |seen: Sighting| {
                let same =
                    known.iter().find(|old| (old.kind, old.inode) == (seen.kind, seen.link.inode));
                same.copied()
                    .unwrap_or_else(|| self.namespaces.identify(seen, Arrival::Found { started }))
            };
            let mut members: Vec<Namespace> =
                thread.facts.namespaces.iter().map(|seen| identify(*seen)).collect();
            let children_time = thread.facts.children_time.map(identify);
            // /proc says nothing of kinds that only the kernel's record knows, or of a task that it may not show.
            let unseen: Vec<Namespace> = before
                .namespaces
                .iter()
                .flat_map(|set| set.members.iter().copied())
                .filter(|old| members.iter().all(|new| new.kind != old.kind))
                .collect();
            members.extend(unseen);
            members.sort_unstable_by_key(|member| member.kind);
            if !members.is_empty() {
                self.move_to(thread.tid, &members, time);
            }
            let identity = self.next_serial();
            let task = self.tasks.entry(thread.tid).or_default();
            task.children_time = children_time.or(task.children_time);
            task.placed = thread.facts.cgroup.map(Rc::from).or(task.placed.take());
            (task.followed, task.is_confirmed) = (task.followed || followed, true);
            if task.comm.is_none() {
                (task.comm, task.identity) = (Some(thread.comm.into()), identity);
                note(task, Noted::Found);
            }
        }
        let process = self.touch(pid, time);
        process.is_kernel_thread = is_kernel_thread;
        if let Some(mappings) = mappings.filter(|_| !process.is_known) {
            mappings.into_iter().for_each(|mapping| process.maps.insert(mapping));
            process.is_known = true;
        }
    }
}
