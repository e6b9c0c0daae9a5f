//! Catching each OOM kill, with its victim and the stack that allocated: the [`OomWatch`].

use super::parse::keyed;
use crate::error::{Result, ResultExt};
use crate::events::Tracefs;
use crate::model::{CgroupKey, MonotonicNs, ObservedKill, Pid, TaskId, TaskInCgroup, Tid};
use crate::observers::Scope;
use crate::observers::trace_ring::{
    Field, KernelTracepoint, TracePlan, TraceRecord, TraceRing, capture_stack, follow_online_cpus,
    running_thread,
};
use crate::ring::RecordTarget;
use crate::sys;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::os::fd::{AsFd, BorrowedFd};

const MAX_COPY_BYTES: u32 = 16 << 10;
const RING_BYTES: usize = 16 << 10;
const RING_BYTES_WITH_COPIES: usize = 64 << 10;

/// The tracepoint `oom:mark_victim` on all CPUs.
pub struct OomWatch {
    scope: Scope,
    plan: TracePlan,
    rings: Vec<TraceRing>,
    epoll: Epoll,
    victim_field: Field,
    /// The host's count of kills, as far as they have been matched with records.
    matched_kills: Option<u64>,
}

impl OomWatch {
    /// Opens and enables the events.
    pub fn open(scope: &Scope) -> Result<Self> {
        let tracepoint = KernelTracepoint::load(&Tracefs::open()?, "oom:mark_victim")?;
        let copy_bytes = scope.call_graph.stack_copy_bytes().unwrap_or(0).min(MAX_COPY_BYTES);
        // An event for each thread would double what following processes costs.
        let is_copied = copy_bytes > 0
            && !matches!(&scope.target, RecordTarget::Threads { tids, .. } if tids.len() > 1);
        let ring_bytes = if is_copied { RING_BYTES_WITH_COPIES } else { RING_BYTES };
        let plan = TracePlan {
            tracepoint: tracepoint.id,
            copy_bytes: if is_copied { copy_bytes } else { 0 },
            target: if is_copied { scope.target.clone() } else { RecordTarget::Host },
            ring_bytes: ring_bytes.max(sys::page_size()),
            wakeup_bytes: 1,
        };
        let mut watch = Self {
            scope: scope.clone(),
            plan,
            rings: Vec::new(),
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).context("cannot make an epoll")?,
            victim_field: tracepoint.field("pid")?,
            matched_kills: None,
        };
        watch.matched_kills = watch.host_kills();
        watch.open_new_cpus()?;
        Ok(watch)
    }

    fn open_new_cpus(&mut self) -> Result<()> {
        follow_online_cpus(&mut self.rings, |cpu| {
            let ring = TraceRing::open(&self.plan, cpu, false)?;
            let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
            self.epoll.add(&ring, event).context("cannot watch a ring")?;
            ring.set_enabled(true);
            Ok(ring)
        })
    }

    /// Opens the CPUs that have come online.
    pub fn follow_online_cpus(&mut self) {
        self.open_new_cpus().ok_or_debug("cannot watch a new CPU for OOM kills");
    }

    /// Returns the descriptor that is readable after a kill.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn host_kills(&self) -> Option<u64> {
        keyed(&std::fs::read_to_string(self.scope.procfs.path("vmstat")).ok()?, "oom_kill")
    }

    /// Returns the kills since the last call, with their times.
    pub fn take_kills(&mut self) -> Vec<(MonotonicNs, ObservedKill)> {
        let mut notices = [EpollEvent::empty(); 16];
        while self.epoll.wait(&mut notices, EpollTimeout::ZERO) == Ok(notices.len()) {}

        let mut kills: Vec<(MonotonicNs, ObservedKill)> = Vec::new();
        for ring in &mut self.rings {
            ring.drain(|record| {
                let TraceRecord::Sample { sample, is_in_target } = record else { return };
                let tid = Tid(self.victim_field.read(sample.payload) as u32);
                let kill = ObservedKill {
                    victim: TaskInCgroup {
                        task: TaskId { pid: Pid::NONE, tid },
                        cgroup: CgroupKey::NONE,
                    },
                    allocator: running_thread(&sample),
                    stack: capture_stack(&sample, |_| false),
                };
                match kills.iter_mut().find(|(_, other)| other.victim.task.tid == tid) {
                    Some((_, other)) if is_in_target => *other = kill,
                    Some(_) => {}
                    None => kills.push((sample.time, kill)),
                }
            });
        }
        if kills.is_empty() {
            return kills;
        }
        kills.sort_by_key(|(time, _)| *time);
        for (_, kill) in &mut kills {
            kill.victim = self.find_victim(kill.victim.task.tid, kill.allocator);
        }
        // The tracepoint also fires for a thread that allocates while it is dying anyway. The kernel
        // counts a real kill before the tracepoint fires.
        if let (Some(total), Some(matched)) = (self.host_kills(), &mut self.matched_kills) {
            kills.truncate(total.saturating_sub(*matched) as usize);
            *matched += kills.len() as u64;
        }
        kills
    }

    /// Returns what is known of the thread that the tracepoint calls `tid`.
    fn find_victim(&self, tid: Tid, allocator: TaskInCgroup) -> TaskInCgroup {
        let Scope { procfs, hierarchy, .. } = &self.scope;
        // The tracepoint has the ids of the host's pid namespace.
        if !procfs.in_root_pid_ns() {
            return TaskInCgroup { task: TaskId::NONE, cgroup: CgroupKey::NONE };
        }
        if tid == allocator.task.pid.leader() {
            return TaskInCgroup { task: TaskId::leader_of(allocator.task.pid), ..allocator };
        }
        // On cgroup v1, /proc shows the root for any task that is exiting.
        let path = procfs.try_pid_dir(tid).and_then(|dir| hierarchy.cgroup_of(&dir));
        let key = path.filter(|path| **path != *b"/").and_then(|path| hierarchy.key_at(&path));
        TaskInCgroup {
            task: TaskId { pid: Pid::NONE, tid },
            cgroup: key.unwrap_or(CgroupKey::NONE),
        }
    }
}
