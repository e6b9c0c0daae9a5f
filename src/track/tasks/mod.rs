//! Follows threads and processes through fork, exec, setns, unshare and exit.

mod moves;
mod snapshots;

use super::lookahead::{Since, maps_soon};
use super::namespaces::{Arrival, Namespaces};
use super::{Change, Maps, NamespaceSet, Sighting, Timed};
use crate::clock::{MILLISECOND, SECOND};
use crate::format::entries::Namespace;
use crate::records::{Link, NO_TASK};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::rc::Rc;

/// EXIT comes before a task's memory is torn down, so samples follow it. This runs from the last of them.
const TASK_GRACE: u64 = 2 * SECOND;
/// Short, because mappings keep a container's binaries open.
const MAPS_GRACE: u64 = 200 * MILLISECOND;

#[derive(Clone, Debug, Default)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
    /// Changes whenever the comm or the namespaces do.
    pub identity: u64,
    pub comm: Option<Rc<[u8]>>,
    pub namespaces: Option<Rc<NamespaceSet>>,
    children_time: Option<Namespace>,
    /// Its cgroup according to /proc, where that is read.
    pub placed: Option<Rc<[u8]>>,
    pub exited: Option<u64>,
    /// Whether it is known to be among what is being recorded. Children inherit it.
    pub followed: bool,
    pub last_sampled: u64,
    /// The cgroup id of its last sample, or zero.
    pub last_cgroup: u64,
    /// When /proc was last asked about it.
    pub last_asked: u64,
    /// Whether /proc has confirmed it. `clone3` can make a time namespace, and no record shows that.
    pub is_confirmed: bool,
}

impl Task {
    /// Stands in for a task that no record and no scan has shown.
    pub fn unknown(pid: u32, tid: u32, identity: u64) -> Self {
        Self { pid, tid, identity, ..Self::default() }
    }

    pub fn is_fully_known(&self) -> bool {
        self.comm.is_some()
            && self.children_time.is_some()
            && self.namespaces.as_ref().is_some_and(|set| set.get(Namespace::TIME).is_some())
    }
}

#[derive(Debug)]
pub struct Process<I> {
    pub maps: Maps<I>,
    /// Changes at each exec.
    pub serial: u64,
    /// Whether its mappings are all known, from its exec or from /proc.
    pub is_known: bool,
    pub is_kernel_thread: bool,
    threads: u32,
    /// The time of the last record about it or its threads.
    changed: u64,
}

/// What a change did that the journal may want.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Noted {
    Forked {
        parent_pid: u32,
        parent_tid: u32,
    },
    Exited,
    /// It runs on, but the kernel has taken its own events away.
    Detached,
    Renamed {
        exec: bool,
    },
    Moved,
    Found,
}

pub struct Tracker<I> {
    tasks: HashMap<u32, Task>,
    processes: HashMap<u32, Process<I>>,
    pub kernel: Maps<I>,
    /// Whether a sample without a tid is given to the task that has just exited. perf does not do that.
    pub finds_reaped: bool,
    namespaces: Namespaces,
    /// The times and tids of exits, oldest first.
    exits: VecDeque<(u64, u32)>,
    ended_processes: VecDeque<(u64, u32)>,
    last_exit_on: HashMap<Option<u32>, u32>,
    blind_until: u64,
    time: u64,
    serial: u64,
}

impl<I> Default for Tracker<I> {
    fn default() -> Self {
        let (tasks, processes, kernel, namespaces, exits, ended_processes, last_exit_on) =
            Default::default();
        Self {
            tasks,
            processes,
            kernel,
            namespaces,
            exits,
            ended_processes,
            last_exit_on,
            finds_reaped: true,
            blind_until: 0,
            time: 0,
            serial: 0,
        }
    }
}

impl<I: Clone> Tracker<I> {
    pub fn task(&self, tid: u32) -> Option<&Task> {
        self.tasks.get(&tid)
    }

    pub fn live_tasks(&self) -> impl Iterator<Item = &Task> {
        self.tasks.values().filter(|task| task.exited.is_none())
    }

    /// The idle task, which is in the host's namespaces and so keeps them from ever ending.
    pub fn idle_task(&mut self, host: &[Namespace]) -> Task {
        let sighting = |member: &Namespace| Sighting {
            kind: member.kind,
            link: Link { dev: member.dev, inode: member.inode },
            unique: None,
        };
        let members: Vec<Namespace> = host
            .iter()
            .map(|member| self.namespaces.identify(sighting(member), Arrival::Found { started: 0 }))
            .collect();
        let set = self.namespaces.set_of(&members);
        self.namespaces.enter(&set);
        Task {
            comm: Some((*b"swapper").into()),
            namespaces: Some(set),
            ..Task::unknown(0, 0, self.next_serial())
        }
    }

    pub fn process(&self, pid: u32) -> Option<&Process<I>> {
        self.processes.get(&pid)
    }

    /// Whether the process with this serial still runs, and has not exec'd.
    pub fn is_running(&self, pid: u32, serial: u64) -> bool {
        self.processes
            .get(&pid)
            .is_some_and(|process| process.serial == serial && process.threads > 0)
    }

    /// The task that a sample belongs to, if that can be told.
    #[inline]
    pub fn sampled(
        &mut self,
        pid: u32,
        tid: u32,
        cpu: Option<u32>,
        cgroup: u64,
        time: u64,
    ) -> Option<&mut Task> {
        let tid = if tid == NO_TASK && self.finds_reaped {
            self.reaped(pid, cpu, cgroup, time)?
        } else {
            tid
        };
        let task = self.tasks.get_mut(&tid).filter(|task| task.pid == pid || pid == NO_TASK)?;
        (task.last_sampled, task.last_cgroup) = (time, cgroup);
        Some(task)
    }

    /// A task that was reaped while it ran its last instructions has no tid. It has only just exited, most likely here.
    fn reaped(&self, pid: u32, cpu: Option<u32>, cgroup: u64, time: u64) -> Option<u32> {
        let recent = |tid: &u32| {
            self.tasks.get(tid).filter(|task| {
                (pid == NO_TASK || task.pid == pid)
                    && task
                        .exited
                        .is_some_and(|exited| exited.max(task.last_sampled) + SECOND > time)
            })
        };
        let here = self
            .last_exit_on
            .get(&cpu)
            .and_then(recent)
            .filter(|task| [0, cgroup].contains(&task.last_cgroup));
        let elsewhere = || {
            self.exits
                .iter()
                .rev()
                .take(64)
                .filter_map(|(_, tid)| recent(tid))
                .find(|task| task.last_cgroup == cgroup || pid != NO_TASK)
        };
        here.or_else(elsewhere).map(|task| task.tid)
    }

    /// Applies a change. `later` holds those that follow, which can make what /proc said afterwards irrelevant.
    pub fn apply(
        &mut self,
        timed: Timed<I>,
        later: &VecDeque<Timed<I>>,
        mut note: impl FnMut(&mut Task, Noted),
    ) {
        let Timed { time, change, inquiry } = timed;
        self.time = self.time.max(time);
        let facts = inquiry.as_deref().and_then(|inquiry| inquiry.get());
        let (tid, noted) = match change {
            Change::KernelMap(mapping) => return self.kernel.insert(mapping),
            Change::KernelUnmap { start, end } => return self.kernel.remove(start, end),
            Change::Blind { until } => return self.forget_tasks(time, until),
            Change::Clock { .. } | Change::Resident { .. } => return,
            // While records are missing, those that do arrive would build on holes.
            _ if time < self.blind_until => return,
            // Tasks outside the recorder's pid namespace are all 0.
            Change::Fork { tid: 0 | NO_TASK, .. }
            | Change::Exit { tid: 0 | NO_TASK, .. }
            | Change::Comm { tid: 0 | NO_TASK, .. }
            | Change::Namespaces { tid: 0 | NO_TASK, .. }
            | Change::Map { pid: 0 | NO_TASK, .. } => return,
            Change::Snapshot(snapshot) => return self.snapshot(*snapshot, time, note),
            Change::Map { pid, mapping } => {
                let lives_on = self
                    .tasks
                    .get(&pid)
                    .filter(|leader| leader.exited.is_some() && self.is_mid_exec(pid))
                    .cloned();
                let noted =
                    lives_on.map(|leader| self.start(leader, time)).map(|()| Noted::Detached);
                self.touch(pid, time).maps.insert(mapping);
                (pid, noted)
            }
            // An exec that raises privileges reports an exit between its COMM and its first mapping.
            Change::Exit { pid, tid, .. } if self.is_mid_exec(pid) && maps_soon(pid, later) => {
                (tid, Some(Noted::Detached))
            }
            Change::Placed { tid, cgroup } => {
                return self
                    .tasks
                    .get_mut(&tid)
                    .into_iter()
                    .for_each(|task| task.placed = Some((*cgroup).into()));
            }
            Change::Fork { pid, tid, parent_pid, parent_tid } => {
                self.fork(pid, tid, (parent_pid, parent_tid), time);
                (tid, Some(Noted::Forked { parent_pid, parent_tid }))
            }
            Change::Exit { pid, tid, cpu } => {
                self.live_task(pid, tid, time);
                self.end(tid, time);
                self.last_exit_on.insert(cpu, tid);
                (tid, Some(Noted::Exited))
            }
            Change::Comm { pid, tid, name, exec } => {
                if exec {
                    self.exec(pid, time);
                }
                let identity = self.next_serial();
                let task = self.live_task(pid, tid, time);
                (task.comm, task.identity) = (Some(name.into()), identity);
                (tid, Some(Noted::Renamed { exec }))
            }
            Change::Namespaces { pid, tid, links, forked } => {
                let facts = facts.map(|facts| (facts, Since::of(pid, tid, facts.at, later)));
                (
                    tid,
                    self.namespaces_record(pid, tid, &links, forked, facts, time)
                        .then_some(Noted::Moved),
                )
            }
        };
        if let Some(task) = self.tasks.get_mut(&tid) {
            if let Some(cgroup) = facts.and_then(|facts| facts.cgroup.as_deref()) {
                task.placed = Some(cgroup.into());
            }
            noted.into_iter().for_each(|noted| note(task, noted));
        }
    }

    fn is_mid_exec(&self, pid: u32) -> bool {
        self.processes.get(&pid).is_some_and(|process| {
            process.is_known && !process.is_kernel_thread && process.maps.iter().next().is_none()
        })
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn touch(&mut self, pid: u32, time: u64) -> &mut Process<I> {
        let serial = self.next_serial();
        let process = self.processes.entry(pid).or_insert_with(|| {
            // It stays only if a thread of it becomes known.
            self.ended_processes.push_back((time, pid));
            Process {
                maps: Maps::default(),
                serial,
                is_known: false,
                is_kernel_thread: false,
                threads: 0,
                changed: time,
            }
        });
        process.changed = process.changed.max(time);
        process
    }

    /// The running task with this tid, which is made up blank if it is not known.
    fn live_task(&mut self, pid: u32, tid: u32, time: u64) -> &mut Task {
        self.touch(pid, time);
        if !self.tasks.get(&tid).is_some_and(|task| task.pid == pid && task.exited.is_none()) {
            self.start(Task { pid, tid, ..Task::default() }, time);
        }
        self.tasks.entry(tid).or_default()
    }

    fn start(&mut self, mut task: Task, time: u64) {
        task.namespaces.iter().for_each(|set| self.namespaces.enter(set));
        self.end(task.tid, time);
        self.touch(task.pid, time).threads += 1;
        (task.identity, task.exited) = (self.next_serial(), None);
        self.tasks.insert(task.tid, task);
    }

    fn end(&mut self, tid: u32, time: u64) {
        let Some(task) = self.tasks.get_mut(&tid).filter(|task| task.exited.is_none()) else {
            return;
        };
        task.exited = Some(time);
        task.namespaces.iter().for_each(|set| self.namespaces.leave(set, time));
        self.exits.push_back((time, tid));
        if let Some(process) = self.processes.get_mut(&task.pid) {
            process.threads = process.threads.saturating_sub(1);
            self.ended_processes.extend((process.threads == 0).then_some((time, task.pid)));
        }
    }

    fn fork(&mut self, pid: u32, tid: u32, (parent_pid, parent_tid): (u32, u32), time: u64) {
        let parent = self
            .tasks
            .get(&parent_tid)
            .filter(|parent| parent.pid == parent_pid && parent.exited.is_none());
        let child = Task {
            pid,
            tid,
            last_sampled: 0,
            last_cgroup: 0,
            last_asked: 0,
            is_confirmed: pid != tid,
            ..parent.cloned().unwrap_or_default()
        };
        if pid == tid {
            self.end(tid, time);
            let parent = self.processes.get(&parent_pid).filter(|parent| parent.threads > 0);
            let (maps, is_known, is_kernel_thread) = parent
                .map(|parent| (parent.maps.clone(), parent.is_known, parent.is_kernel_thread))
                .unwrap_or_default();
            let serial = self.next_serial();
            self.processes.insert(
                pid,
                Process { maps, serial, is_known, is_kernel_thread, threads: 0, changed: time },
            );
        }
        self.start(child, time);
        if pid == tid {
            self.adopt_children_time(tid, time);
        }
    }

    fn exec(&mut self, pid: u32, time: u64) {
        // A thread other than the leader takes over the leader's tid, and never reports an exit for its own.
        let leader_lives = self.tasks.get(&pid).is_some_and(|leader| leader.exited.is_none());
        if self.touch(pid, time).threads > u32::from(leader_lives) {
            let others: Vec<Task> = self
                .tasks
                .values()
                .filter(|task| task.pid == pid && task.tid != pid && task.exited.is_none())
                .cloned()
                .collect();
            if let ([survivor], false) = (&others[..], leader_lives) {
                self.start(Task { tid: pid, ..survivor.clone() }, time);
            }
            others.iter().for_each(|task| self.end(task.tid, time));
        }
        let serial = self.next_serial();
        let process = self.touch(pid, time);
        (process.maps, process.serial, process.is_known, process.is_kernel_thread) =
            (Maps::default(), serial, true, false);
        self.live_task(pid, pid, time);
        self.adopt_children_time(pid, time);
    }

    /// Drops what is known of tasks, since any of them may have exec'd, moved or been replaced unseen.
    fn forget_tasks(&mut self, time: u64, until: u64) {
        self.blind_until = self.blind_until.max(until);
        for (_, task) in self.tasks.drain().filter(|(_, task)| task.exited.is_none()) {
            task.namespaces.iter().for_each(|set| self.namespaces.leave(set, time));
        }
        self.processes.clear();
        self.exits.clear();
        self.ended_processes.clear();
    }

    pub fn shrink(&mut self) {
        self.tasks.shrink_to_fit();
        self.processes.shrink_to_fit();
        self.exits.shrink_to_fit();
        self.ended_processes.shrink_to_fit();
    }

    /// Lets go of what ended long enough before `time`.
    pub fn evict(&mut self, time: u64) {
        self.time = self.time.max(time);
        while let Some((_, pid)) =
            self.ended_processes.pop_front_if(|(ended, _)| *ended + MAPS_GRACE < time)
        {
            match self.processes.get(&pid) {
                Some(process) if process.threads > 0 => {}
                Some(process) if process.changed + MAPS_GRACE >= time => {
                    self.ended_processes.push_back((process.changed, pid))
                }
                _ => _ = self.processes.remove(&pid),
            }
        }
        while let Some((_, tid)) =
            self.exits.pop_front_if(|(exited, _)| *exited + TASK_GRACE < time)
        {
            match self.tasks.get(&tid).and_then(|task| Some(task.exited?.max(task.last_sampled))) {
                Some(last_seen) if last_seen + TASK_GRACE >= time => {
                    self.exits.push_back((last_seen, tid))
                }
                Some(_) => _ = self.tasks.remove(&tid),
                None => {}
            }
        }
        self.namespaces.evict();
    }
}
