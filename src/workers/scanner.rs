//! Reading the state that no record has told of: what is older than the recording, or was missed.

use super::LiveTarget;
use super::stale_maps::check_maps;
use crate::binaries::{BinaryRegistry, Image};
use crate::error::Result;
use crate::host::{
    CgroupSource, CgroupWatcher, Hierarchy, InfoDetail, Procfs, Runtimes, WatcherRequest,
};
use crate::model::{Pid, Tid};
use crate::pipeline::{Input, Lookup, MapsCheck};
use crate::symbols::list_kernel_code;
use crate::sys::clock;
use crate::track::{MappedImage, TimedEvent, TrackerEvent};
use crate::util::{
    self, Dropped, Job, PoolConfig, QueueKey, QueueReceiver, QueueSender, WorkerPool, byte_queue,
};
use crossbeam_channel::{Receiver, Sender, bounded};
use std::sync::Arc;
use std::time::Duration;

const POOL: PoolConfig = PoolConfig {
    thread_name: "nsr-scan",
    raises_priority: false,
    spawn_after: Duration::from_millis(200),
    hang_timeout: Duration::from_secs(2),
};
const MAX_RESULT_BYTES: usize = 128 << 20;
/// How many batches of requests may wait for the cgroup watcher.
const MAX_WATCHER_BATCHES: usize = 1024;
/// How long the start of a recording waits for the walk of the cgroup hierarchy.
const CGROUP_WALK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the end of a recording waits for the cgroup watcher.
const WATCHER_FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// The parts of the host that workers share.
#[derive(Clone)]
pub struct Host {
    pub procfs: Arc<Procfs>,
    pub registry: Arc<BinaryRegistry>,
    pub target: Arc<LiveTarget>,
}

/// The handle of the workers that read /proc, and of the thread that watches cgroups.
///
/// They send their results as [`Input`]s, which wait for the writer's next round and do not wake
/// it.
pub struct HostScanner {
    host: Host,
    pool: WorkerPool,
    watcher: Sender<Vec<WatcherRequest>>,
    results: QueueSender<Input>,
}

/// Sends a result to the writer, and counts its memory.
fn send(results: &QueueSender<Input>, input: Input) {
    /// About what a thread's snapshot, or a container's names and labels, take.
    const TYPICAL_BYTES: usize = 512;
    let mut heap_bytes = TYPICAL_BYTES;
    if let Input::Event(TimedEvent { event: TrackerEvent::Snapshot(snapshot), .. }) = &input {
        heap_bytes *= snapshot.threads.len();
        for mapping in snapshot.mappings.iter().flatten() {
            heap_bytes += size_of_val(mapping) + mapping.image.heap_bytes();
        }
    }
    results.send(input, heap_bytes);
}

impl HostScanner {
    /// Starts the cgroup watcher, and returns the scanner with the queue of its results. Nothing is
    /// read until it is asked for.
    pub fn start(
        host: Host,
        hierarchy: Arc<Hierarchy>,
        runtimes: Runtimes,
    ) -> Result<(Arc<Self>, QueueReceiver<Input>)> {
        let (watcher, requests) = bounded(MAX_WATCHER_BATCHES);
        let (results, result_receiver) = byte_queue(MAX_RESULT_BYTES, Dropped::WorkerResult);
        let cgroup_results = results.clone();
        util::spawn("nsr-cgroups", move || {
            let emit = |event| send(&cgroup_results, Input::Cgroup(event));
            CgroupWatcher::new(hierarchy, runtimes, emit).run(&requests);
        })?;
        Ok((
            Arc::new(Self { host, pool: WorkerPool::new(POOL), watcher, results }),
            result_receiver,
        ))
    }

    /// Starts to read every cgroup, process and kernel module. The receiver that it returns
    /// disconnects when the cgroups are done.
    pub fn start_scan(self: &Arc<Self>, cgroup_source: CgroupSource) -> Receiver<()> {
        let (done, cgroups_done) = bounded(0);
        self.send_to_watcher(vec![WatcherRequest::Rescan(done)]);
        let scanner = self.clone();
        self.pool.run(move || scanner.read_processes(scanner.host.procfs.pids(), cgroup_source));
        self.list_kernel_code();
        cgroups_done
    }

    /// Like [`Self::start_scan`], and waits for all of it but the reads that hang.
    pub fn scan_blocking(self: &Arc<Self>, cgroup_source: CgroupSource) {
        // Nothing is ever sent, so this ends with an error either way.
        let _ = self.start_scan(cgroup_source).recv_timeout(CGROUP_WALK_TIMEOUT);
        while self.is_scanning() {
            std::thread::sleep(Duration::from_millis(4));
        }
    }

    /// Returns whether reads of /proc are queued or running, other than those that hang.
    pub fn is_scanning(&self) -> bool {
        self.pool.replace_stuck_workers();
        self.pool.backlog() > 0
    }

    /// Starts to list the kernel's modules and BPF programs.
    pub fn list_kernel_code(&self) {
        let results = self.results.clone();
        self.pool.run(move || {
            let began = clock::now();
            for mapping in list_kernel_code() {
                send(
                    &results,
                    Input::Event(TimedEvent::new(began, TrackerEvent::KernelMap(mapping))),
                );
            }
        });
    }

    /// Starts the reads that `lookups` ask for.
    pub fn submit_lookups(&self, lookups: Vec<Lookup>, cgroup_source: CgroupSource) {
        let mut pids = Vec::new();
        let mut tids = Vec::new();
        let mut requests = Vec::new();
        for lookup in lookups {
            match lookup {
                Lookup::Process(pid) => pids.push(pid),
                Lookup::ThreadCgroup(tid) => tids.push(tid),
                Lookup::CgroupPath(key) => requests.push(WatcherRequest::FindPath(key)),
                Lookup::CheckRemoved(key) => requests.push(WatcherRequest::CheckRemoved(key)),
                Lookup::Container { key, path } => {
                    requests.push(WatcherRequest::FindContainer { key, path })
                }
            }
        }
        self.send_to_watcher(requests);
        if !tids.is_empty() {
            self.read_thread_cgroups(tids);
        }
        self.read_processes(pids, cgroup_source);
    }

    /// Gives `requests` to the cgroup watcher, or drops them if it is stuck. Cgroups then keep the
    /// paths from their records.
    pub fn send_to_watcher(&self, requests: Vec<WatcherRequest>) {
        if !requests.is_empty()
            && let Err(refused) = self.watcher.try_send(requests)
        {
            Dropped::CgroupRequest.add(refused.into_inner().len());
            log::debug!("the cgroup watcher is stuck, and some requests to it are dropped");
        }
    }

    /// Has the watcher finish its requests and check the cgroups that it expects to go, and waits
    /// a moment for that.
    pub fn flush_watcher(&self) {
        let (done, flushed) = bounded(0);
        self.send_to_watcher(vec![WatcherRequest::Flush(done)]);
        // Nothing is ever sent, so this ends with an error either way.
        let _ = flushed.recv_timeout(WATCHER_FLUSH_TIMEOUT);
    }

    fn read_processes(&self, pids: Vec<Pid>, cgroup_source: CgroupSource) {
        let detail = InfoDetail { unique_ids: false, cgroup: cgroup_source.reads_procfs() };
        let to_job = |pid: Pid| {
            let Host { procfs, registry, target } = self.host.clone();
            let results = self.results.clone();
            Job::with_key(QueueKey::Process(pid.0), move || {
                let began = clock::now();
                let snapshot = procfs.snapshot(
                    pid,
                    detail,
                    |raw| Image::user_mapping(pid, raw),
                    |dir, mappings| {
                        if target.includes(pid, &[]) {
                            registry.pin_listed_mappings(pid, dir, mappings);
                        }
                    },
                );
                if let Some(snapshot) = snapshot {
                    send(
                        &results,
                        Input::Event(TimedEvent::new(
                            began,
                            TrackerEvent::Snapshot(Box::new(snapshot)),
                        )),
                    );
                }
            })
        };
        self.pool.submit(pids.into_iter().map(to_job));
    }

    /// Starts to compare processes' mappings with /proc.
    pub fn submit_maps_checks(&self, checks: Vec<MapsCheck>) {
        let to_job = |check: MapsCheck| {
            let host = self.host.clone();
            let results = self.results.clone();
            Job::with_key(QueueKey::Process(check.pid.0), move || {
                for input in check_maps(&host, &check) {
                    send(&results, input);
                }
            })
        };
        self.pool.submit(checks.into_iter().map(to_job));
    }

    fn read_thread_cgroups(&self, tids: Vec<Tid>) {
        let procfs = self.host.procfs.clone();
        let results = self.results.clone();
        self.pool.run(move || {
            for tid in tids {
                if let Some(path) = procfs.try_pid_dir(tid).and_then(|dir| dir.cgroup_path()) {
                    send(
                        &results,
                        Input::Event(TimedEvent::new(
                            clock::now(),
                            TrackerEvent::ProcCgroup { tid, path },
                        )),
                    );
                }
            }
        });
    }
}
