//! Deciding which thread, cgroup and mappings each sample had.
//!
//! The [`Attributor`] owns the tracker and the table of cgroups. It is given events and samples in
//! time order, and returns the samples as [`AttributedRun`]s. What it does not know, it leaves
//! unknown, and queues a [`Lookup`] so that later samples fare better.

use super::maps_checks::{MapsCheck, MapsChecks};
use super::target::{DetachedTargets, TargetFilter};
use crate::attributed::{AttributedRun, Attribution, SampleRun};
use crate::binaries::ImageRef;
use crate::host::CgroupSource;
use crate::model::{
    CgroupKey, ContainerMetadata, Gap, MonotonicNs, Namespace, Pid, TaskId, TaskInCgroup, Tid,
};
use crate::sink::SampledMapping;
use crate::track::{
    Cgroups, TaskState, TaskTransition, TimedEvent, Tracker, TrackerConfig, TrackerEvent,
};
use crate::util::Dropped;
use foldhash::HashSet;
use std::collections::VecDeque;
use std::sync::Arc;

/// Further lookups of one second are dropped. The samples that caused them will cause them again.
const MAX_PENDING_LOOKUPS: usize = 10_000;

/// Something to read from the host in the background.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Lookup {
    /// Read a process from /proc, because records have not told all about it.
    Process(Pid),
    /// Read `/proc/TID/cgroup`, because the kernel reported the root, as it does for services on
    /// v1.
    ThreadCgroup(Tid),
    /// Find the path of a cgroup that a sample carried and no record announced.
    CgroupPath(CgroupKey),
    /// Check soon whether a cgroup was removed, because one of its processes has exited.
    CheckRemoved(CgroupKey),
    /// Find the container of a cgroup that is known only by its path in /proc.
    Container { key: CgroupKey, path: Box<[u8]> },
}

/// The settings of an [`Attributor`].
#[derive(Clone, Debug, Default)]
pub struct AttributorConfig {
    pub target: TargetFilter,
    pub cgroup_source: CgroupSource,
    /// Whether pid 0 can only be the idle task. In a pid namespace, it is any task outside.
    pub is_pid_zero_idle: bool,
    /// See [`TrackerConfig::attributes_reaped_tasks`].
    pub attributes_reaped_tasks: bool,
}

/// The result of [`Attributor::attribute`].
pub struct Attributed {
    pub run: AttributedRun,
    /// The time of the run's last sample, if the run is the first sign that its thread is in the
    /// target. The thread's earlier events have then been left out of the recording.
    pub joined_target_at: Option<MonotonicNs>,
}

/// What the tracker says about the thread of a sample.
struct SampledThread {
    state: TaskState,
    proc_cgroup: Option<Arc<[u8]>>,
    is_new_to_target: bool,
    /// Whether /proc may be read for it now.
    may_refresh: bool,
    /// Whether /proc could add to what is known of the thread itself.
    is_incomplete: bool,
}

impl SampledThread {
    fn untracked(state: TaskState, may_refresh: bool) -> Self {
        Self { state, proc_cgroup: None, is_new_to_target: false, may_refresh, is_incomplete: true }
    }
}

/// All that is known about the host's tasks and cgroups, as of the last event that was applied.
pub struct Attributor {
    tracker: Tracker<ImageRef>,
    cgroups: Cgroups,
    target: TargetFilter,
    detached: DetachedTargets,
    cgroup_source: CgroupSource,
    /// The task of samples with pid 0.
    pid_zero: TaskState,
    lookups: HashSet<Lookup>,
    maps_checks: MapsChecks,
}

impl Attributor {
    /// Returns `run` with the mappings that its process has now, if it has any. The rest of the
    /// attribution is left out, and nothing is changed.
    pub fn guess(&self, run: SampleRun) -> Option<AttributedRun> {
        let (sample, _) = run.last().filter(|(sample, _)| !sample.regs_and_stack.is_empty())?;
        let attribution = Attribution {
            task: self.tracker.task(sample.task.tid)?.state.clone(),
            is_kernel_thread: false,
            cgroup: sample.cgroup,
            address_space: Some(self.tracker.process(sample.task.pid)?.address_space.clone()),
            kernel_maps: self.tracker.kernel_maps().clone(),
        };
        Some(AttributedRun::new(attribution, run))
    }

    /// Creates an attributor that knows only the root cgroup and the host's namespaces.
    pub fn new(config: AttributorConfig, host_namespaces: &[Namespace]) -> Self {
        let mut tracker = Tracker::new(TrackerConfig {
            target_pids: config.target.pids().into(),
            attributes_reaped_tasks: config.attributes_reaped_tasks,
        });
        let pid_zero = if config.is_pid_zero_idle {
            tracker.add_idle_task(host_namespaces)
        } else {
            TaskState::untracked(TaskId::NONE)
        };
        let mut cgroups = Cgroups::default();
        cgroups.upsert(CgroupKey::ROOT, Some(b"/"), None);
        Self {
            tracker,
            cgroups,
            target: config.target,
            detached: DetachedTargets::default(),
            cgroup_source: config.cgroup_source,
            pid_zero,
            lookups: HashSet::default(),
            maps_checks: MapsChecks::default(),
        }
    }

    /// Returns the state of all tasks.
    pub fn tracker(&self) -> &Tracker<ImageRef> {
        &self.tracker
    }

    /// Returns the table of cgroups.
    pub fn cgroups(&self) -> &Cgroups {
        &self.cgroups
    }

    /// Returns what the recording is about.
    pub fn target(&self) -> &TargetFilter {
        &self.target
    }

    /// Returns where the cgroups of samples come from now.
    pub fn cgroup_source(&self) -> CgroupSource {
        self.cgroup_source
    }

    /// Notes that the kernel has reported a cgroup below the root, so its ids can be trusted.
    pub fn on_kernel_cgroup_id(&mut self) {
        if self.cgroup_source == CgroupSource::ProcfsUntilKernelId {
            self.cgroup_source = CgroupSource::Kernel;
        }
    }

    /// Adds a cgroup, and returns the cgroups about which that is news: it, and then any children
    /// that were known before it. `created` is `None` for one that was found in the hierarchy.
    pub fn add_cgroup(
        &mut self,
        key: CgroupKey,
        path: &[u8],
        created: Option<MonotonicNs>,
    ) -> Vec<CgroupKey> {
        if let Some(time) = created
            && self.target.names_cgroup(path)
        {
            self.detached.on_cgroup_replaced(time);
        }
        if !self.cgroups.upsert(key, Some(path), created) {
            return Vec::new();
        }
        [vec![key], self.cgroups.adopt_children(key)].concat()
    }

    /// Sets the container whose root a cgroup is.
    pub fn set_container(&mut self, key: CgroupKey, container: Box<ContainerMetadata>) {
        self.cgroups.set_container(key, container);
    }

    /// Sets a process that was seen in a cgroup.
    pub fn set_cgroup_member(&mut self, key: CgroupKey, pid: Pid) {
        self.cgroups.set_member(key, pid);
    }

    /// Marks a cgroup as removed.
    pub fn remove_cgroup(&mut self, key: CgroupKey, time: MonotonicNs) {
        self.cgroups.mark_removed(key, time);
    }

    /// Applies an event as of `time`, and calls `on_transition` for each task of the target that it
    /// has changed. `later` holds the events that follow it.
    pub fn apply(
        &mut self,
        event: TimedEvent<ImageRef>,
        later: &VecDeque<TimedEvent<ImageRef>>,
        time: MonotonicNs,
        mut on_transition: impl FnMut(&TaskState, TaskTransition),
    ) {
        if let TrackerEvent::Mmap { pid, mapping } = &event.event
            && mapping.image.file_id().is_some()
        {
            self.maps_checks.on_file_mapped(*pid, time);
        }
        let mut cgroup_of_exited = CgroupKey::NONE;
        let follows_processes = !self.target.pids().is_empty();
        self.tracker.apply(event, later, |task, transition| {
            let id = task.state.id;
            match transition {
                TaskTransition::Exited if id.is_leader() => {
                    cgroup_of_exited = task.last_cgroup;
                    self.detached.on_process_exit(id.pid, time);
                }
                TaskTransition::Detached if follows_processes && task.in_target => {
                    self.detached.on_process_detached(id.pid, time);
                }
                _ => {}
            }
            if self.target.includes_task(task) {
                on_transition(&task.state, transition);
            }
        });
        if cgroup_of_exited > CgroupKey::ROOT {
            self.request(Lookup::CheckRemoved(cgroup_of_exited));
        }
    }

    /// Removes the first samples of `samples` that have one thread and cgroup, and returns them
    /// with their attribution. Returns `None` if there are no samples left.
    #[inline]
    pub fn attribute(&mut self, samples: &mut SampleRun) -> Option<Attributed> {
        let run = samples.pop_task_run()?;
        let (sample, time) = run.last()?;
        let id = sample.task;
        let thread = match self.tracker.on_sample(id, sample.cgroup, time) {
            Some(sampled) => SampledThread {
                state: sampled.task.state.clone(),
                proc_cgroup: sampled.task.proc_cgroup.clone(),
                is_new_to_target: sampled.is_new_to_target,
                may_refresh: sampled.may_refresh,
                is_incomplete: sampled.is_unconfirmed || !sampled.task.is_fully_known(),
            },
            None if id.pid == Pid::ZERO => SampledThread::untracked(self.pid_zero.clone(), false),
            None => SampledThread::untracked(TaskState::untracked(id), id.pid != Pid::NONE),
        };

        let pid = thread.state.id.pid;
        let process = self.tracker.process(pid);
        let has_all_mappings = process.is_some_and(|process| process.has_all_mappings);
        let is_kernel_thread =
            pid == Pid::ZERO || process.is_some_and(|process| process.is_kernel_thread);
        let address_space = process.map(|process| process.address_space.clone());
        if thread.may_refresh && (thread.is_incomplete || !has_all_mappings) {
            self.request(Lookup::Process(id.pid));
        }

        let mut cgroup = sample.cgroup;
        if cgroup == CgroupKey::ROOT && self.cgroup_source.reads_procfs() && !is_kernel_thread {
            cgroup = self.cgroup_from_procfs(id.tid, &thread, time);
        } else if cgroup != CgroupKey::NONE && self.cgroups.upsert(cgroup, None, None) {
            self.request(Lookup::CgroupPath(cgroup));
        }

        let attribution = Attribution {
            task: thread.state,
            is_kernel_thread,
            cgroup,
            address_space,
            kernel_maps: self.tracker.kernel_maps().clone(),
        };
        let has_joined = thread.is_new_to_target && !self.target.is_host();
        Some(Attributed {
            run: AttributedRun::new(attribution, run),
            joined_target_at: has_joined.then_some(time),
        })
    }

    /// Like [`Self::attribute_observed`], for a thread of the target. /proc is read for it if that
    /// could add to what is known, as for a sample.
    pub fn attribute_waiter(&mut self, thread: TaskInCgroup, time: MonotonicNs) -> Attribution {
        let attribution = self.attribute_observed(thread, time);
        let TaskId { pid, tid } = attribution.task.id;
        let may_refresh = self.tracker.on_wait(tid, time);
        if may_refresh && self.cgroup_source.reads_procfs() {
            self.request(Lookup::ThreadCgroup(tid));
        }
        if may_refresh && self.tracker.process(pid).is_some_and(|it| !it.has_all_mappings) {
            self.request(Lookup::Process(pid));
        }
        attribution
    }

    /// Returns what a thread was that an observer has seen at `time`.
    ///
    /// An observation can arrive after later events. It has no mappings if those may have changed.
    pub fn attribute_observed(&mut self, thread: TaskInCgroup, time: MonotonicNs) -> Attribution {
        let TaskInCgroup { task: id, mut cgroup } = thread;
        let task = self.tracker.task(id.tid);
        let task = task.filter(|task| id.pid == Pid::NONE || task.state.id.pid == id.pid);
        let state = task.map_or_else(|| TaskState::untracked(id), |task| task.state.clone());
        let process = self.tracker.process(state.id.pid);
        let is_kernel_thread = process.is_some_and(|process| process.is_kernel_thread);
        let address_space = process
            .filter(|process| process.last_event <= time)
            .map(|process| process.address_space.clone());

        if cgroup == CgroupKey::NONE {
            cgroup = task.map_or(cgroup, |task| task.last_cgroup);
        }
        let proc_cgroup = task.and_then(|task| task.proc_cgroup.clone());
        if cgroup <= CgroupKey::ROOT
            && self.cgroup_source.reads_procfs()
            && let Some(path) = proc_cgroup.filter(|path| **path != *b"/")
        {
            cgroup = self.cgroups.key_for_proc_path(&path, time);
        } else if cgroup != CgroupKey::NONE && self.cgroups.upsert(cgroup, None, None) {
            self.request(Lookup::CgroupPath(cgroup));
        }
        let kernel_maps = self.tracker.kernel_maps().clone();
        Attribution { task: state, is_kernel_thread, cgroup, address_space, kernel_maps }
    }

    /// Returns the key of a cgroup whose counters were read at `time`, and adds it if it is unknown.
    pub fn find_observed_cgroup(
        &mut self,
        key: Option<CgroupKey>,
        path: &[u8],
        time: MonotonicNs,
    ) -> CgroupKey {
        let Some(key) = key else { return self.cgroups.key_for_proc_path(path, time) };
        if self.cgroups.upsert(key, Some(path), None) {
            // The watcher then finds its container, or says that it has gone.
            self.request(Lookup::CgroupPath(key));
        }
        key
    }

    /// Returns the cgroup that /proc last showed for a thread, or else the root.
    fn cgroup_from_procfs(
        &mut self,
        tid: Tid,
        thread: &SampledThread,
        time: MonotonicNs,
    ) -> CgroupKey {
        // No record reports a move between cgroups, so a thread that runs is read again and again.
        if thread.may_refresh {
            self.request(Lookup::ThreadCgroup(tid));
        }
        match thread.proc_cgroup.as_deref() {
            None | Some(b"/") => CgroupKey::ROOT,
            Some(path) => self.cgroups.key_for_proc_path(path, time),
        }
    }

    /// Queues a lookup of the container of a cgroup that is known only by its path in /proc.
    pub fn request_container(&mut self, key: CgroupKey) {
        if let Some(path) = self.cgroups.get(key).and_then(|cgroup| cgroup.path.clone()) {
            self.request(Lookup::Container { key, path });
        }
    }

    fn request(&mut self, lookup: Lookup) {
        if self.lookups.len() < MAX_PENDING_LOOKUPS {
            self.lookups.insert(lookup);
        } else if !self.lookups.contains(&lookup) {
            Dropped::Lookup.add(1);
        }
    }

    /// Returns the lookups that have been queued since the last call, each once.
    pub fn take_lookups(&mut self) -> Vec<Lookup> {
        self.lookups.drain().collect()
    }

    /// Returns the checks of processes' mappings that are due at `time`, and those for `sampled`.
    pub fn take_maps_checks(
        &mut self,
        sampled: Vec<SampledMapping>,
        time: MonotonicNs,
    ) -> Vec<MapsCheck> {
        self.maps_checks.take_due(&self.tracker, sampled, time)
    }

    /// Returns the times from the last call to `time` in which a part of the target was detached.
    pub fn take_gaps(&mut self, time: MonotonicNs) -> Vec<Gap> {
        self.detached.take_gaps(time)
    }

    /// Forgets the tasks and cgroups that ended well before `time`.
    pub fn evict(&mut self, time: MonotonicNs) {
        self.cgroups.evict(time);
        self.tracker.evict(time);
    }

    /// Frees the memory that a burst of tasks has left.
    pub fn shrink(&mut self) {
        self.tracker.shrink();
    }
}
