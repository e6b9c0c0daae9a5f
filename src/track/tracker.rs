//! Following threads and processes through fork, exec and exit.
//!
//! `namespace_changes` and `snapshots` add the [`Tracker`]'s handling of those two kinds of event,
//! `reaped` that of samples without a tid, and `mapping_budget` its limit on memory.

use super::MappedImage;
use super::lookahead::{LaterEvents, has_upcoming_mmap};
use super::namespace_changes::{NamespacesRecord, ProcReading};
use super::namespaces::{NamespaceOrigin, Namespaces};
use super::{
    AddressSpace, Mapping, Maps, ObservedNamespace, Process, Task, TaskState, TimedEvent,
    TrackerEvent,
};
use crate::model::{
    AddressSpaceId, CgroupKey, MonotonicNs, Namespace, Pid, TaskId, TaskVersion, Tid,
};
use crate::records::NamespaceInode;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// How long a task is kept after its exit or its last sample. EXIT comes before the task's memory
/// is torn down, so samples follow it.
pub(super) const TASK_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// How long a process's mappings are kept after its exit. It is short, because they keep a
/// container's binaries pinned.
const MAPS_GRACE_PERIOD: Duration = Duration::from_millis(200);
/// The least time between two readings of /proc that one task's samples cause.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// The settings of a [`Tracker`].
#[derive(Clone, Debug, Default)]
pub struct TrackerConfig {
    /// The processes that the recording follows, if it follows any.
    pub target_pids: Vec<Pid>,
    /// Whether a sample without a tid is attributed to a task that has just exited. perf does not
    /// do that.
    pub attributes_reaped_tasks: bool,
}

/// What an event has done to a task, for the recording's list of task events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskTransition {
    Forked {
        parent: TaskId,
    },
    Exited,
    /// It runs on, but the kernel has closed the events that followed it, as at a setuid exec.
    Detached,
    Renamed {
        is_exec: bool,
    },
    ChangedNamespaces,
    /// It was first seen in /proc.
    Found,
}

/// The task of a sample, with what the sample has changed about it.
pub struct SampledTask<'a> {
    pub task: &'a Task,
    /// Whether this sample is the first proof that the task is among those that are recorded.
    pub is_new_to_target: bool,
    /// Whether /proc may be read for it again. This is set at most once a second.
    pub may_refresh: bool,
    /// Whether it has run for a while, and /proc has not confirmed its namespaces.
    pub is_unconfirmed: bool,
}

/// A task or a process whose grace period began at `time`.
pub(super) struct Ended<T> {
    pub time: MonotonicNs,
    pub id: T,
}

/// The state of every thread and process on the host, as of the last event that was applied.
pub struct Tracker<I> {
    config: TrackerConfig,
    pub(super) tasks: HashMap<Tid, Task>,
    pub(super) processes: HashMap<Pid, Process<I>>,
    pub(super) namespaces: Namespaces,
    /// The kernel's code outside its own image: modules and generated code.
    kernel_maps: Maps<I>,
    /// Oldest first.
    pub(super) ended_tasks: VecDeque<Ended<Tid>>,
    ended_processes: VecDeque<Ended<Pid>>,
    /// The memory that new mappings have taken since the budget was last checked.
    pub(super) unchecked_mapping_bytes: usize,
    /// Events before this time are ignored, because others that they build on are missing.
    pub(super) sideband_lost_until: MonotonicNs,
    /// The latest time that it has been told of.
    pub(super) time: MonotonicNs,
    /// The last number that was given to a task version or an address space.
    last_serial: u64,
}

impl<I: MappedImage> Tracker<I> {
    /// Creates a tracker that knows no task.
    pub fn new(config: TrackerConfig) -> Self {
        Self {
            config,
            tasks: HashMap::default(),
            processes: HashMap::default(),
            namespaces: Namespaces::default(),
            kernel_maps: Maps::default(),
            ended_tasks: VecDeque::new(),
            ended_processes: VecDeque::new(),
            unchecked_mapping_bytes: 0,
            sideband_lost_until: MonotonicNs::ZERO,
            time: MonotonicNs::ZERO,
            last_serial: 0,
        }
    }

    /// Returns the thread with this tid, which may have exited.
    pub fn task(&self, tid: Tid) -> Option<&Task> {
        self.tasks.get(&tid)
    }

    /// Returns the comm of a live process's main thread.
    pub(super) fn process_comm(&self, pid: Pid) -> Option<Arc<[u8]>> {
        let is_alive = self.process(pid).is_some_and(|process| process.live_threads > 0);
        self.task(pid.leader()).filter(|_| is_alive)?.state.comm.clone()
    }

    /// Returns the threads that have not exited, in no order.
    pub fn live_tasks(&self) -> impl Iterator<Item = &Task> {
        self.tasks.values().filter(|task| task.is_alive())
    }

    /// Returns the process with this pid, which may have exited.
    pub fn process(&self, pid: Pid) -> Option<&Process<I>> {
        self.processes.get(&pid)
    }

    /// Returns the processes that have a live thread, in no order.
    pub fn live_processes(&self) -> impl Iterator<Item = (Pid, &Process<I>)> {
        let processes = self.processes.iter().map(|(&pid, process)| (pid, process));
        processes.filter(|(_, process)| process.live_threads > 0)
    }

    /// Returns the mappings of the kernel's modules and generated code.
    pub fn kernel_maps(&self) -> &Maps<I> {
        &self.kernel_maps
    }

    /// Returns whether the process `pid` is alive and still has this address space.
    pub fn is_running(&self, pid: Pid, address_space: AddressSpaceId) -> bool {
        self.process(pid).is_some_and(|process| {
            process.address_space.id == address_space && process.live_threads > 0
        })
    }

    /// Returns the state of the idle task. It is in the host's namespaces, which so never end.
    pub fn add_idle_task(&mut self, host_namespaces: &[Namespace]) -> TaskState {
        let mut members = Vec::new();
        for &Namespace { kind, dev, inode, .. } in host_namespaces {
            let observed =
                ObservedNamespace { kind, inode: NamespaceInode { dev, inode }, unique_id: None };
            let origin = NamespaceOrigin::Found { started: MonotonicNs::ZERO };
            members.push(self.namespaces.identify(observed, origin));
        }
        let set = self.namespaces.set_of(&members);
        self.namespaces.enter(&set);
        TaskState {
            id: TaskId::leader_of(Pid::ZERO),
            version: self.next_version(),
            comm: Some((*b"swapper").into()),
            parent_comm: None,
            namespaces: Some(set),
        }
    }

    /// Notes a sample with these ids, and returns its task if that can be told.
    #[inline]
    pub fn on_sample(
        &mut self,
        id: TaskId,
        cgroup: CgroupKey,
        time: MonotonicNs,
    ) -> Option<SampledTask<'_>> {
        let tid = if id.tid == Tid::NONE && self.config.attributes_reaped_tasks {
            self.find_reaped_task(id.pid, cgroup, time)?
        } else {
            id.tid
        };
        let task = self
            .tasks
            .get_mut(&tid)
            .filter(|task| task.state.id.pid == id.pid || id.pid == Pid::NONE)?;
        let is_new_to_target = !task.in_target;
        let is_unconfirmed = !task.is_confirmed && task.last_refresh.is_some();
        let may_refresh =
            task.is_alive() && task.last_refresh.unwrap_or_default() + REFRESH_INTERVAL < time;
        task.in_target = true;
        task.last_sampled = time;
        task.last_cgroup = cgroup;
        if may_refresh {
            task.last_refresh = Some(time);
        }
        Some(SampledTask { task, is_new_to_target, may_refresh, is_unconfirmed })
    }

    /// Notes a wait of a thread, and returns whether /proc may be read for it now.
    pub fn on_wait(&mut self, tid: Tid, time: MonotonicNs) -> bool {
        let Some(task) = self.tasks.get_mut(&tid) else { return false };
        let may_refresh =
            task.is_alive() && task.last_refresh.unwrap_or_default() + REFRESH_INTERVAL < time;
        if may_refresh {
            task.last_refresh = Some(time);
        }
        may_refresh
    }

    /// Applies an event, and calls `on_transition` for each task that it has changed.
    ///
    /// `later` holds the events that follow. They can show that what /proc said is not about the
    /// time of this one.
    pub fn apply(
        &mut self,
        timed: TimedEvent<I>,
        later: &VecDeque<TimedEvent<I>>,
        mut on_transition: impl FnMut(&Task, TaskTransition),
    ) {
        let TimedEvent { time, event, proc_info } = timed;
        let proc_info = proc_info.as_deref().and_then(|pending| pending.get());
        self.time = self.time.max(time);
        if !self.is_usable(&event, time) {
            return;
        }
        let tid;
        let transition = match event {
            TrackerEvent::KernelMap(mapping) => return self.kernel_maps.insert(mapping),
            TrackerEvent::KernelUnmap { start, end } => return self.kernel_maps.remove(start, end),
            TrackerEvent::SidebandLost { until } => return self.forget_tasks(time, until),
            TrackerEvent::WallClockSet(_)
            | TrackerEvent::Observed(_)
            | TrackerEvent::CgroupMember { .. } => return,
            TrackerEvent::Snapshot(snapshot) => {
                for tid in self.apply_snapshot(*snapshot, time) {
                    self.report(tid, TaskTransition::Found, &mut on_transition);
                }
                return;
            }
            TrackerEvent::Unmapped { pid, range, moved_in } => {
                return self.apply_unmapped(pid, range, moved_in, time);
            }
            TrackerEvent::InheritedJit { pid, image } => {
                if let Some(process) = self.processes.get_mut(&pid) {
                    process.address_space.inherited_jit = Some(image);
                }
                return;
            }
            TrackerEvent::ProcCgroup { tid, path } => return self.set_proc_cgroup(tid, &path),
            TrackerEvent::Mmap { pid, mapping } => {
                tid = pid.leader();
                self.apply_mmap(pid, mapping, time)
            }
            TrackerEvent::Fork { task, parent } => {
                tid = task.tid;
                self.apply_fork(task, parent, time);
                Some(TaskTransition::Forked { parent })
            }
            TrackerEvent::Exit { task } => {
                tid = task.tid;
                self.apply_exit(task, time, later)
            }
            TrackerEvent::Comm { task, name, is_exec } => {
                tid = task.tid;
                self.apply_comm(task, name, is_exec, time);
                Some(TaskTransition::Renamed { is_exec })
            }
            TrackerEvent::Namespaces { task, inodes, is_fork } => {
                tid = task.tid;
                let reading = proc_info.map(|info| ProcReading {
                    info,
                    later: LaterEvents::find(task, info.read_at, later),
                });
                let record = NamespacesRecord { task, inodes: &inodes, is_fork, time };
                self.apply_namespaces(record, reading).then_some(TaskTransition::ChangedNamespaces)
            }
        };
        if let Some(path) = proc_info.and_then(|info| info.cgroup.as_deref()) {
            self.set_proc_cgroup(tid, path);
        }
        if let Some(transition) = transition {
            self.report(tid, transition, &mut on_transition);
        }
    }

    /// Returns whether an event at `time` can be applied.
    fn is_usable(&self, event: &TrackerEvent<I>, time: MonotonicNs) -> bool {
        // Tasks outside the recorder's pid namespace all have the id 0.
        let is_task = |tid: Tid| tid != Tid::ZERO && tid != Tid::NONE;
        let is_after_loss = time >= self.sideband_lost_until;
        match event {
            TrackerEvent::Fork { task, .. }
            | TrackerEvent::Exit { task, .. }
            | TrackerEvent::Comm { task, .. }
            | TrackerEvent::Namespaces { task, .. } => is_after_loss && is_task(task.tid),
            TrackerEvent::Mmap { pid, .. } => is_after_loss && is_task(pid.leader()),
            TrackerEvent::Snapshot(_) | TrackerEvent::ProcCgroup { .. } => is_after_loss,
            _ => true,
        }
    }

    fn report(
        &mut self,
        tid: Tid,
        transition: TaskTransition,
        on_transition: &mut impl FnMut(&Task, TaskTransition),
    ) {
        if let Some(task) = self.tasks.get_mut(&tid) {
            task.in_target |= self.config.target_pids.contains(&task.state.id.pid);
            on_transition(task, transition);
        }
    }

    fn set_proc_cgroup(&mut self, tid: Tid, path: &[u8]) {
        if let Some(task) = self.tasks.get_mut(&tid) {
            task.proc_cgroup = Some(path.into());
        }
    }

    fn apply_mmap(
        &mut self,
        pid: Pid,
        mapping: Mapping<I>,
        time: MonotonicNs,
    ) -> Option<TaskTransition> {
        let mut transition = None;
        // Its EXIT was that of `apply_exit`'s first case, but this record had not arrived yet.
        if let Some(leader) = self.task(pid.leader())
            && !leader.is_alive()
            && self.is_mid_exec(pid)
        {
            self.start_task(leader.clone(), time);
            transition = Some(TaskTransition::Detached);
        }
        let bytes = self.get_or_insert_process(pid, time).address_space.insert(mapping);
        self.charge_mapping_bytes(bytes);
        transition
    }

    fn apply_unmapped(
        &mut self,
        pid: Pid,
        range: std::ops::Range<u64>,
        moved_in: Vec<Mapping<I>>,
        time: MonotonicNs,
    ) {
        if !self.is_outdated(pid, time)
            && let Some(process) = self.processes.get_mut(&pid)
        {
            process.address_space.maps.remove(range.start, range.end);
            for mapping in moved_in {
                process.address_space.insert(mapping);
            }
        }
    }

    fn apply_exit(
        &mut self,
        id: TaskId,
        time: MonotonicNs,
        later: &VecDeque<TimedEvent<I>>,
    ) -> Option<TaskTransition> {
        // perf writes an EXIT for each of its events.
        if self.task(id.tid).is_some_and(|task| task.state.id == id && !task.is_alive()) {
            return None;
        }
        // An exec that raises privileges reports an exit between its COMM and its first mapping.
        if self.is_mid_exec(id.pid) && has_upcoming_mmap(id.pid, later) {
            return Some(TaskTransition::Detached);
        }
        self.get_or_insert_task(id, time);
        self.end_task(id.tid, time);
        Some(TaskTransition::Exited)
    }

    fn apply_comm(&mut self, id: TaskId, name: Box<[u8]>, is_exec: bool, time: MonotonicNs) {
        if is_exec {
            self.apply_exec(id.pid, time);
        }
        let version = self.next_version();
        let task = self.get_or_insert_task(id, time);
        task.state.comm = Some(name.into());
        task.state.version = version;
    }

    fn apply_fork(&mut self, id: TaskId, parent_id: TaskId, time: MonotonicNs) {
        let parent = self
            .task(parent_id.tid)
            .filter(|parent| parent.state.id == parent_id && parent.is_alive());
        let inherited = parent.cloned().unwrap_or_default();
        let process_of_sibling = self.task(id.pid.leader()).map(|leader| &leader.state.parent_comm);
        let parent_comm = match id.is_leader() {
            true => self.process_comm(parent_id.pid),
            false => process_of_sibling.cloned().flatten(),
        };
        let child = Task {
            state: TaskState { id, parent_comm, ..inherited.state },
            last_sampled: MonotonicNs::ZERO,
            last_cgroup: CgroupKey::NONE,
            last_refresh: None,
            // A thread cannot get a time namespace of its own.
            is_confirmed: !id.is_leader(),
            ..inherited
        };
        if !id.is_leader() {
            return self.start_task(child, time);
        }
        self.end_task(id.tid, time);
        let mut process = self.new_process(time);
        if let Some(parent) = self.process(parent_id.pid).filter(|parent| parent.live_threads > 0) {
            process.address_space.inherit(&parent.address_space);
            process.has_all_mappings = parent.has_all_mappings;
            process.is_kernel_thread = parent.is_kernel_thread;
        }
        self.processes.insert(id.pid, process);
        self.start_task(child, time);
        self.enter_time_ns_for_children(id.tid, time);
    }

    fn apply_exec(&mut self, pid: Pid, time: MonotonicNs) {
        let leader = TaskId::leader_of(pid);
        let is_leader_alive = self.task(leader.tid).is_some_and(Task::is_alive);
        if self.get_or_insert_process(pid, time).live_threads > u32::from(is_leader_alive) {
            let is_sibling = |task: &&Task| task.state.id.pid == pid && task.state.id != leader;
            let siblings: Vec<Task> = self.live_tasks().filter(is_sibling).cloned().collect();
            // A thread other than the leader takes over the leader's tid when it execs, and never
            // reports an exit for its own.
            if !is_leader_alive && let [survivor] = &siblings[..] {
                let mut task = survivor.clone();
                task.state.id = leader;
                self.start_task(task, time);
            }
            for sibling in siblings {
                self.end_task(sibling.state.id.tid, time);
            }
        }
        let mut address_space = self.new_address_space();
        address_space.exec_time = Some(time);
        let process = self.get_or_insert_process(pid, time);
        let old = &process.address_space;
        if old.has_anonymous_code || old.replaced_anonymous_code_at.is_some() {
            address_space.replaced_anonymous_code_at = Some(time);
        }
        process.address_space = address_space;
        process.has_all_mappings = true;
        process.is_kernel_thread = false;
        self.get_or_insert_task(leader, time);
        self.enter_time_ns_for_children(leader.tid, time);
    }

    /// Returns whether the process has reported an exec, and no mapping since.
    fn is_mid_exec(&self, pid: Pid) -> bool {
        self.process(pid).is_some_and(|process| {
            process.has_all_mappings
                && !process.is_kernel_thread
                && process.address_space.maps.is_empty()
        })
    }

    pub(super) fn next_version(&mut self) -> TaskVersion {
        self.last_serial += 1;
        TaskVersion(self.last_serial)
    }

    fn new_address_space(&mut self) -> AddressSpace<I> {
        self.last_serial += 1;
        AddressSpace::new(AddressSpaceId(self.last_serial))
    }

    fn new_process(&mut self, time: MonotonicNs) -> Process<I> {
        Process {
            address_space: self.new_address_space(),
            has_all_mappings: false,
            is_kernel_thread: false,
            live_threads: 0,
            last_event: time,
        }
    }

    /// Returns the process that an event at `time` is about, which is blank if it was not known.
    pub(super) fn get_or_insert_process(&mut self, pid: Pid, time: MonotonicNs) -> &mut Process<I> {
        if !self.processes.contains_key(&pid) {
            let process = self.new_process(time);
            self.processes.insert(pid, process);
            // It stays only if a thread of it becomes known.
            self.ended_processes.push_back(Ended { time, id: pid });
        }
        let process = self.processes.get_mut(&pid).expect("it is known or has just been added");
        process.last_event = process.last_event.max(time);
        process
    }

    /// Returns the live thread that an event at `time` is about, which is blank if it was not
    /// known.
    pub(super) fn get_or_insert_task(&mut self, id: TaskId, time: MonotonicNs) -> &mut Task {
        self.get_or_insert_process(id.pid, time);
        if !self.task(id.tid).is_some_and(|task| task.state.id == id && task.is_alive()) {
            let state = TaskState { id, ..TaskState::default() };
            self.start_task(Task { state, ..Task::default() }, time);
        }
        self.tasks.get_mut(&id.tid).expect("it is known or has just been started")
    }

    /// Makes `task` the live thread with its tid, in place of any other.
    fn start_task(&mut self, mut task: Task, time: MonotonicNs) {
        let id = task.state.id;
        if let Some(set) = &task.state.namespaces {
            self.namespaces.enter(set);
        }
        self.end_task(id.tid, time);
        self.get_or_insert_process(id.pid, time).live_threads += 1;
        task.state.version = self.next_version();
        task.exited = None;
        self.tasks.insert(id.tid, task);
    }

    /// Marks the thread with this tid as exited, if it is alive.
    fn end_task(&mut self, tid: Tid, time: MonotonicNs) {
        let Some(task) = self.tasks.get_mut(&tid).filter(|task| task.is_alive()) else { return };
        task.exited = Some(time);
        if let Some(set) = &task.state.namespaces {
            self.namespaces.leave(set, time);
        }
        self.ended_tasks.push_back(Ended { time, id: tid });
        let pid = task.state.id.pid;
        if let Some(process) = self.processes.get_mut(&pid) {
            process.live_threads = process.live_threads.saturating_sub(1);
            if process.live_threads == 0 {
                self.ended_processes.push_back(Ended { time, id: pid });
            }
        }
    }

    /// Forgets all tasks, since any of them may have exec'd, moved or been replaced unseen.
    fn forget_tasks(&mut self, time: MonotonicNs, until: MonotonicNs) {
        self.sideband_lost_until = self.sideband_lost_until.max(until);
        for (_, task) in self.tasks.drain() {
            if task.is_alive()
                && let Some(set) = &task.state.namespaces
            {
                self.namespaces.leave(set, time);
            }
        }
        self.processes.clear();
        self.ended_tasks.clear();
        self.ended_processes.clear();
    }

    /// Forgets the tasks, processes and namespaces whose grace period is over at `time`.
    pub fn evict(&mut self, time: MonotonicNs) {
        self.time = self.time.max(time);
        while let Some(Ended { id: pid, .. }) =
            self.ended_processes.pop_front_if(|ended| ended.time + MAPS_GRACE_PERIOD < time)
        {
            let Some(process) =
                self.processes.get(&pid).filter(|process| process.live_threads == 0)
            else {
                continue;
            };
            if process.last_event + MAPS_GRACE_PERIOD >= time {
                self.ended_processes.push_back(Ended { time: process.last_event, id: pid });
            } else {
                self.processes.remove(&pid);
            }
        }
        while let Some(Ended { id: tid, .. }) =
            self.ended_tasks.pop_front_if(|ended| ended.time + TASK_GRACE_PERIOD < time)
        {
            let Some(&Task { exited: Some(exited), last_sampled, .. }) = self.tasks.get(&tid)
            else {
                continue;
            };
            let last_seen = exited.max(last_sampled);
            if last_seen + TASK_GRACE_PERIOD >= time {
                self.ended_tasks.push_back(Ended { time: last_seen, id: tid });
            } else {
                self.tasks.remove(&tid);
            }
        }
        self.namespaces.evict();
    }

    /// Frees the memory that a burst of tasks has left in its tables.
    pub fn shrink(&mut self) {
        self.tasks.shrink_to_fit();
        self.processes.shrink_to_fit();
        self.ended_tasks.shrink_to_fit();
        self.ended_processes.shrink_to_fit();
    }
}
