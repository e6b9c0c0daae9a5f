//! Reading the host about sideband records as they arrive, before they are put in time order.
//!
//! A container may be gone 50 ms after it starts. So the [`Prefetcher`] has workers pin each mapped
//! file and read each new namespace at once. They store the results in the images and events that
//! are already on their way to the tracker.

use super::descendants::Descendants;
use super::{Host, HostScanner};
use crate::binaries::{Image, ImageKind, ImageRef};
use crate::host::{BUNDLE_WATCH_PERIOD, CgroupSource, InfoDetail, WatcherRequest};
use crate::model::{MonotonicNs, Pid, TaskId, Tid};
use crate::pipeline::{Input, to_tracker_event};
use crate::records::{FileId, RawMapping, RecordBody, Sideband, SidebandBatch, namespace_inodes};
use crate::sys::clock;
use crate::track::{Mapping, PendingProcInfo, TimedEvent, TrackerEvent};
use crate::util::{Job, PoolConfig, QueueKey, WorkerPool};
use foldhash::{HashMap, HashSet};
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const POOL: PoolConfig = PoolConfig {
    thread_name: "nsr-capture",
    raises_priority: true,
    spawn_after: Duration::from_millis(20),
    hang_timeout: Duration::from_secs(2),
};
/// How many ancestors of a process that has gone are tried for a root that has its binaries.
const MAX_ANCESTORS: usize = 4;
const MAX_DOUBTFUL_GROUPS: usize = 128;

/// A reading of /proc that one or more records of a thread wait for.
#[derive(Default)]
struct ThreadRead {
    result: PendingProcInfo,
    /// Whether the thread has called `unshare` or `setns`.
    has_changed_namespaces: bool,
}

/// What the mappings of one job have in common: their process and their filesystem.
#[derive(PartialEq, Eq, Hash)]
struct PinKey {
    pid: Pid,
    filesystem: QueueKey,
}

/// A file as one process has mapped it.
#[derive(PartialEq, Eq, Hash)]
struct MappedBy {
    pid: Pid,
    file: FileId,
}

/// Mappings to pin, with a thread that made one of them.
#[derive(Clone)]
struct PinGroup {
    task: TaskId,
    /// The queue of its job.
    queue: QueueKey,
    mappings: Vec<Mapping<ImageRef>>,
}

/// A fork of a process that has JIT code.
struct JitFork {
    parent: Pid,
    child: Pid,
    image: ImageRef,
}

/// The reads that one batch of records calls for.
#[derive(Default)]
struct BatchWork {
    threads: HashMap<Tid, ThreadRead>,
    pins: HashMap<PinKey, PinGroup>,
    /// For each process, the new mappings that may be copies of its code.
    possible_copies: HashMap<Pid, PinGroup>,
    forks: Vec<JitFork>,
    watcher_requests: Vec<WatcherRequest>,
    has_exec: bool,
}

impl BatchWork {
    /// Returns the place for the result of reading a thread from /proc.
    fn read_thread(&mut self, tid: Tid, has_changed_namespaces: bool) -> PendingProcInfo {
        let read = self.threads.entry(tid).or_default();
        read.has_changed_namespaces |= has_changed_namespaces;
        read.result.clone()
    }
}

/// The writer's handle of the workers that must act before a task is gone.
pub struct Prefetcher {
    host: Host,
    scanner: Arc<HostScanner>,
    pool: WorkerPool,
    host_namespace_inodes: Vec<u64>,
    /// When a cgroup was last created, or a task last changed its namespaces.
    last_container_activity: MonotonicNs,
    /// The checksums of the lists of namespaces that new processes have had since the last tick.
    recent_namespace_lists: HashSet<u32>,
    descendants: Descendants,
    /// The latest mappings of processes that are not known to descend from the target's. The FORK
    /// that shows it may be on its way from another CPU.
    doubtful_groups: VecDeque<PinGroup>,
    /// The processes that have got JIT code since the last tick, which no worker may know of yet.
    recent_jit_processes: HashSet<Pid>,
    /// The files that were given to workers to pin since the last tick, and in the second before.
    recent_images: [HashMap<MappedBy, Weak<Image>>; 2],
}

impl Prefetcher {
    /// Creates a prefetcher. It reaches the cgroup watcher through `scanner`.
    pub fn new(host: Host, scanner: Arc<HostScanner>) -> Self {
        Self {
            host_namespace_inodes: host
                .procfs
                .host_namespaces()
                .iter()
                .map(|namespace| namespace.inode)
                .collect(),
            doubtful_groups: VecDeque::new(),
            descendants: Descendants::new(host.target.pids()),
            host,
            scanner,
            pool: WorkerPool::new(POOL),
            last_container_activity: MonotonicNs::ZERO,
            recent_namespace_lists: HashSet::default(),
            recent_jit_processes: HashSet::default(),
            recent_images: Default::default(),
        }
    }

    /// Starts the reads for a batch, and appends its records to `inputs`.
    pub fn receive(
        &mut self,
        batch: &SidebandBatch,
        cgroup_source: CgroupSource,
        inputs: &mut Vec<Input>,
    ) {
        let mut work = BatchWork::default();
        for record in batch.iter() {
            let time = record.time;
            if let RecordBody::Cgroup { key } = record.body {
                work.watcher_requests.push(WatcherRequest::Created {
                    key,
                    path: record.bytes.into(),
                    time,
                });
                inputs.push(Input::CgroupCreated { key, path: record.bytes.into(), time });
                continue;
            }
            let proc_info = self.plan_thread_read(record, cgroup_source, &mut work);
            let to_mapping = |task, raw: RawMapping<'_>| self.plan_pin(task, raw, &mut work);
            if let Some(event) = to_tracker_event(record, to_mapping) {
                inputs.push(Input::Event(TimedEvent { time, event, proc_info }));
            }
            if let Some(event) = self.plan_inheritance(record, &mut work) {
                inputs.push(Input::Event(TimedEvent::new(time, event)));
            }
        }
        self.start(work, cgroup_source);
    }

    /// Waits until the workers are idle, or for `timeout`.
    pub fn wait_idle(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        while self.pool.backlog() > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Forgets the last second's processes, and replaces workers that are stuck.
    pub fn on_tick(&mut self) {
        self.recent_namespace_lists.clear();
        self.descendants.on_tick();
        self.doubtful_groups.clear();
        self.recent_jit_processes.clear();
        self.recent_images[1] = std::mem::take(&mut self.recent_images[0]);
        self.pool.replace_stuck_workers();
    }

    /// Notes a record about a task, and returns the pending reading of /proc if it calls for one.
    fn plan_thread_read(
        &mut self,
        record: Sideband<'_>,
        cgroup_source: CgroupSource,
        work: &mut BatchWork,
    ) -> Option<PendingProcInfo> {
        match record.body {
            RecordBody::Namespaces { task, is_fork: false } => {
                Some(work.read_thread(task.tid, true))
            }
            // A `clone` that makes namespaces may make a time namespace too, which no record shows.
            RecordBody::Namespaces { task, .. }
                if task.is_leader() && self.is_new_namespace_list(record.bytes) =>
            {
                Some(work.read_thread(task.tid, false))
            }
            RecordBody::Comm { task, is_exec: true } => {
                work.has_exec = true;
                cgroup_source.reads_procfs().then(|| work.read_thread(task.tid, false))
            }
            RecordBody::Fork { task, parent } if task.is_leader() => {
                self.descendants.on_fork(task.pid, parent.pid);
                None
            }
            RecordBody::Exit { task, parent_pid } if task.is_leader() => {
                self.descendants.on_exit(task.pid, parent_pid);
                None
            }
            _ => None,
        }
    }

    /// Plans to look at the parent's perf map if a record is a fork with JIT code, and returns the
    /// event that gives the result to the child.
    fn plan_inheritance(
        &mut self,
        record: Sideband<'_>,
        work: &mut BatchWork,
    ) -> Option<TrackerEvent<ImageRef>> {
        let RecordBody::Fork { task, parent } = record.body else { return None };
        let has_jit_code =
            |pid| self.recent_jit_processes.contains(&pid) || self.host.registry.has_jit_code(pid);
        if !task.is_leader() || !has_jit_code(parent.pid) {
            return None;
        }
        self.recent_jit_processes.insert(task.pid);
        let image = Image::jit(task.pid);
        work.forks.push(JitFork { parent: parent.pid, child: task.pid, image: image.clone() });
        Some(TrackerEvent::InheritedJit { pid: task.pid, image })
    }

    /// Returns whether a record's namespaces are not all the host's, and have not been seen lately.
    fn is_new_namespace_list(&mut self, list: &[u8]) -> bool {
        let is_hosts = |inode: u64| inode == 0 || self.host_namespace_inodes.contains(&inode);
        !namespace_inodes(list).all(|namespace| is_hosts(namespace.inode))
            && self.recent_namespace_lists.insert(crc32fast::hash(list))
    }

    /// Returns the mapping for a record, and plans to pin its file or perf map if that is needed.
    fn plan_pin(
        &mut self,
        task: TaskId,
        raw: RawMapping<'_>,
        work: &mut BatchWork,
    ) -> Mapping<ImageRef> {
        let mapping = Image::user_mapping(task.pid, raw);
        let image = &mapping.image;
        if let ImageKind::Jit { .. } = image.kind {
            self.recent_jit_processes.insert(task.pid);
        }
        if image.may_hold_moved_text() {
            let group = work.possible_copies.entry(task.pid);
            let queue = QueueKey::Process(task.pid.0);
            let group = group.or_insert(PinGroup { task, queue, mappings: Vec::new() });
            group.mappings.push(mapping.clone());
        }
        let mapped_by = MappedBy { pid: task.pid, file: raw.file };
        for images in &mut self.recent_images {
            if let Some(earlier) = images.remove(&mapped_by).and_then(|image| image.upgrade()) {
                earlier.set_mapped_again();
            }
        }
        if let ImageKind::File(_) = image.kind
            && self.host.target.is_host()
            && let Some(binary) = self.host.registry.lookup_cached(raw.file)
        {
            image.set_pin_result(Ok(binary));
        } else if matches!(image.kind, ImageKind::File(_) | ImageKind::Jit { .. }) {
            let key = PinKey { pid: task.pid, filesystem: raw.file.queue_key() };
            let group = work.pins.entry(key).or_insert_with(|| PinGroup {
                task,
                queue: raw.file.queue_key(),
                mappings: Vec::new(),
            });
            group.mappings.push(mapping.clone());
            self.recent_images[0].insert(mapped_by, Arc::downgrade(image));
        }
        mapping
    }

    fn start(&mut self, work: BatchWork, cgroup_source: CgroupSource) {
        let BatchWork { threads, pins, possible_copies, forks, mut watcher_requests, has_exec } =
            work;
        let has_changed_namespaces = threads.values().any(|read| read.has_changed_namespaces);
        if !watcher_requests.is_empty() || has_changed_namespaces {
            self.last_container_activity = clock::now();
            watcher_requests.push(WatcherRequest::NamespaceChanged);
        } else if has_exec && clock::now() < self.last_container_activity + BUNDLE_WATCH_PERIOD {
            // However slow runc is, it has written its state before the container's program starts.
            watcher_requests.push(WatcherRequest::Executed);
        }
        self.scanner.send_to_watcher(watcher_requests);

        let mut groups: Vec<PinGroup> = pins.into_values().collect();
        if !self.host.target.pids().is_empty() {
            self.revisit_doubtful_groups(&mut groups);
        }
        let thread_jobs =
            threads.into_iter().map(|(tid, read)| self.thread_job(tid, read, cgroup_source));
        let pin_jobs = groups.into_iter().map(|group| self.pin_job(group));
        let fork_jobs = forks.into_iter().map(|fork| self.fork_job(fork));
        let search_jobs = possible_copies.into_values().map(|group| self.search_job(group));
        self.pool.submit(thread_jobs.chain(fork_jobs).chain(pin_jobs).chain(search_jobs));
    }

    fn fork_job(&self, JitFork { parent, child, image }: JitFork) -> Job {
        let registry = self.host.registry.clone();
        // It has the key of the jobs for anonymous code, so that it runs before the child's.
        self.job_if_in_target(FileId::default().queue_key(), child, move |_| {
            registry.locate_inherited_code(child, parent, &image);
        })
    }

    fn search_job(&self, PinGroup { task, queue, mappings }: PinGroup) -> Job {
        let registry = self.host.registry.clone();
        self.job_if_in_target(queue, task.pid, move |_| {
            registry.find_newly_moved_text(task, &mappings);
        })
    }

    fn pin_job(&self, PinGroup { task, queue, mappings }: PinGroup) -> Job {
        let registry = self.host.registry.clone();
        self.job_if_in_target(queue, task.pid, move |ancestors| {
            registry.pin_new_mappings(task, ancestors, &mappings);
        })
    }

    /// Returns a job that calls `work` with the ancestors of `pid`, if the target includes it.
    fn job_if_in_target(
        &self,
        queue: QueueKey,
        pid: Pid,
        work: impl FnOnce(&[Pid]) + Send + 'static,
    ) -> Job {
        let ancestors: Vec<Pid> = self.descendants.ancestors(pid, MAX_ANCESTORS).collect();
        let is_descendant = self.descendants.contains(pid);
        let target = self.host.target.clone();
        Job::with_key(queue, move || {
            if is_descendant || target.includes(pid, &ancestors) {
                work(&ancestors);
            }
        })
    }

    /// Adds to the new `groups` those earlier ones whose processes have turned out to be the
    /// target's, and keeps the new ones that are in doubt.
    fn revisit_doubtful_groups(&mut self, groups: &mut Vec<PinGroup>) {
        let is_descendant = |group: &PinGroup| self.descendants.contains(group.task.pid);
        let (confirmed, mut doubtful): (VecDeque<_>, VecDeque<_>) =
            self.doubtful_groups.drain(..).partition(is_descendant);
        doubtful.extend(groups.iter().filter(|group| !is_descendant(group)).cloned());
        doubtful.drain(..doubtful.len().saturating_sub(MAX_DOUBTFUL_GROUPS));
        self.doubtful_groups = doubtful;
        groups.extend(confirmed);
    }

    fn thread_job(&self, tid: Tid, read: ThreadRead, cgroup_source: CgroupSource) -> Job {
        let procfs = self.host.procfs.clone();
        let detail = InfoDetail {
            unique_ids: read.has_changed_namespaces,
            cgroup: cgroup_source.reads_procfs(),
        };
        Job::new(move || {
            if let Some(dir) = procfs.try_pid_dir(tid)
                && let Some(info) = procfs.thread_info(&dir, detail)
            {
                read.result.get_or_init(|| info);
            }
        })
    }
}
