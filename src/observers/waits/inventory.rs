//! Keeping the [`Schedule`]'s list of threads up to date, from the cgroups' lists and from records.

use super::schedule::Schedule;
use super::tracer::{TaskChange, Trace};
use crate::model::{CgroupKey, MonotonicNs, Pid, TaskId, TaskInCgroup, Tid};
use crate::observers::Scope;
use crate::pipeline::TargetFilter;
use crate::sys::clock;
use foldhash::HashSet;
use std::io::{BufRead, BufReader};
use std::time::Duration;

/// The time between two scans is this many times what one takes, up to [`MAX_SCAN_INTERVAL`].
const SCAN_INTERVAL_FACTOR: u32 = 8000;
const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(120);
/// After records were lost, the next scan comes this many times sooner.
const LOSS_SPEEDUP: u32 = 20;

/// The source of the threads of the target.
///
/// Records tell of new and ended threads. Only a scan shows one that moves to another cgroup
/// without running.
pub struct Inventory {
    scope: Scope,
    own_pid: Pid,
    last_scan: MonotonicNs,
    scan_interval: Duration,
    has_lost_records: bool,
    /// The threads that have exited in the last window, whose waits in it still count.
    exited: Vec<Tid>,
}

impl Inventory {
    /// Creates it. The first [`Self::update`] scans.
    pub fn new(scope: &Scope) -> Self {
        Self {
            scope: scope.clone(),
            own_pid: Pid(std::process::id()),
            last_scan: MonotonicNs::ZERO,
            scan_interval: Duration::ZERO,
            has_lost_records: true,
            exited: Vec::new(),
        }
    }

    /// Removes the threads that have exited, and scans the host if that is due.
    pub fn update(&mut self, schedule: &mut Schedule) {
        for tid in self.exited.drain(..) {
            schedule.remove(tid);
        }
        let follows_processes = !self.scope.filter.pids().is_empty();
        let interval = match self.has_lost_records {
            true => self.scan_interval / LOSS_SPEEDUP,
            false if follows_processes => return,
            false => self.scan_interval,
        };
        if clock::now() < self.last_scan + interval {
            return;
        }
        self.last_scan = clock::now();
        self.has_lost_records = false;
        let began = clock::thread_cpu_time();
        let threads = self.list_threads();
        // An orphan is no longer listed as a descendant, and is still followed.
        if !follows_processes {
            schedule.retain(&threads.iter().map(|thread| thread.task.tid).collect());
        }
        for thread in threads {
            let is_confirmed = thread.cgroup != CgroupKey::NONE;
            schedule.upsert(thread, if is_confirmed { self.last_scan } else { MonotonicNs::ZERO });
        }
        let own_dir = self.scope.procfs.try_pid_dir(self.own_pid.leader());
        for tid in own_dir.iter().flat_map(|dir| dir.tids()) {
            schedule.ignore(tid);
        }
        let cost = clock::thread_cpu_time().saturating_sub(began);
        self.scan_interval = (cost * SCAN_INTERVAL_FACTOR).min(MAX_SCAN_INTERVAL);
    }

    fn list_threads(&self) -> Vec<TaskInCgroup> {
        let Scope { procfs, hierarchy, filter, .. } = &self.scope;
        let thread =
            |tid: Tid, cgroup| TaskInCgroup { task: TaskId { pid: Pid::NONE, tid }, cgroup };
        let roots = match filter {
            TargetFilter::Cgroups(roots) => roots.clone(),
            TargetFilter::Host if hierarchy.is_all_visible() => vec![b"/".to_vec()],
            TargetFilter::Host => {
                let dirs =
                    procfs.pids().into_iter().flat_map(|pid| procfs.try_pid_dir(pid.leader()));
                let tids = dirs.flat_map(|dir| dir.tids());
                return tids.map(|tid| thread(tid, CgroupKey::NONE)).collect();
            }
            TargetFilter::Processes(pids) => {
                let tids = procfs.descendant_tids(pids).into_iter();
                return tids.map(|tid| thread(tid, CgroupKey::NONE)).collect();
            }
        };
        let list_name = if hierarchy.is_v1() { "tasks" } else { "cgroup.threads" };
        let mut threads = Vec::new();
        for root in roots {
            hierarchy.walk_from(&root, |key, path| {
                let Ok(list) = hierarchy.open_file(path, list_name) else { return };
                let tids = BufReader::new(list).lines().map_while(|line| line.ok()?.parse().ok());
                threads.extend(tids.map(|tid| thread(Tid(tid), key)));
            });
        }
        threads
    }

    /// Applies what a trace says about threads.
    pub fn apply(&mut self, trace: &Trace, schedule: &mut Schedule) {
        self.has_lost_records |= trace.has_lost_records;
        let is_host = self.scope.filter.is_host();
        let mut exited = HashSet::default();
        for &(time, change) in &trace.task_changes {
            match change {
                TaskChange::Forked { task, parent } => {
                    // Its id may be that of a thread whose exit was missed.
                    schedule.remove(task.tid);
                    exited.remove(&task.tid);
                    let cgroup = schedule.identity(parent.tid).map(|parent| parent.cgroup);
                    if is_host || schedule.is_observed(parent.tid) {
                        let cgroup = cgroup.unwrap_or(CgroupKey::NONE);
                        schedule.upsert(TaskInCgroup { task, cgroup }, MonotonicNs::ZERO);
                        schedule.mark_active(task.tid, time);
                    }
                    if task.pid == self.own_pid {
                        schedule.ignore(task.tid);
                    }
                }
                TaskChange::Exited(tid) => drop(exited.insert(tid)),
                TaskChange::InTarget { thread, has_user_stack } => {
                    schedule.upsert(thread, time);
                    if !has_user_stack || thread.task.pid == self.own_pid {
                        schedule.ignore(thread.task.tid);
                    }
                }
                TaskChange::OutsideTarget(tid) => schedule.remove(tid),
            }
        }
        self.exited.extend(exited);
    }
}
