//! Writing counters, OOM kills and waits to segments.

use super::SegmentWriter;
use crate::attributed::{AttributedSample, Attribution};
use crate::format::records::{ContainerExit, OomKill};
use crate::format::{ContextId, CounterRow, EncodedWait, StackId, WaitContext};
use crate::model::{
    CgroupKey, Counters, MonotonicNs, StackEnd, TaskId, TaskVersion, TimeSpan, Truncation,
    WaitState,
};
use crate::track::{Cgroups, TaskState};
use crate::unwind::{Prerequisite, Stack};
use std::time::Duration;

/// How old a thread's latest sample may be, and still stand for where it was preempted.
const MAX_SAMPLE_AGE: Duration = Duration::from_secs(3);

/// A wait with what its threads were.
pub struct AttributedWait<'a> {
    pub time: MonotonicNs,
    pub thread: &'a Attribution,
    pub state: WaitState,
    pub is_long: bool,
    pub blocker: Option<&'a Attribution>,
    pub waker: Option<&'a Attribution>,
    /// `None` for that of the thread's latest sample.
    pub stack: Option<StackId>,
    pub weight: Duration,
}

/// The stack of the latest sample of one context.
#[derive(Clone, Copy, Default)]
pub(super) struct LatestSample {
    pub time: MonotonicNs,
    pub stack: StackId,
}

impl SegmentWriter {
    /// Returns the id of the stack of something that is no sample. It fails as for a sample.
    pub fn intern_stack(
        &mut self,
        sample: &AttributedSample<'_>,
        stack: &Stack,
    ) -> Result<StackId, Prerequisite> {
        Ok(self.stacks.intern(&mut self.encoder, &mut self.symbols, sample, stack)?.id)
    }

    /// Writes a cgroup's counters for `span`, which has ended by `time`.
    pub fn add_counters(
        &mut self,
        time: MonotonicNs,
        key: CgroupKey,
        span: TimeSpan<MonotonicNs>,
        counters: &Counters,
        cgroups: &Cgroups,
    ) {
        let cgroup = self.cgroup_id(key, cgroups);
        self.encoder.add_counters(time, CounterRow { cgroup, span, counters: *counters });
    }

    /// Writes that the container in a cgroup has ended with `status`.
    pub fn add_container_exit(&mut self, key: CgroupKey, status: u8, cgroups: &Cgroups) {
        let cgroup = self.cgroup_id(key, cgroups);
        self.encoder.define(&ContainerExit { cgroup, status });
    }

    /// Writes an OOM kill. `stack` is the allocator's.
    pub fn add_oom_kill(
        &mut self,
        time: MonotonicNs,
        victim: &Attribution,
        allocator: &Attribution,
        stack: StackId,
        cgroups: &Cgroups,
    ) {
        let victim = self.thread_context(victim, cgroups);
        let allocator = self.thread_context(allocator, cgroups);
        self.encoder.add_oom_kill(OomKill { time, victim, allocator, stack });
    }

    /// Writes a wait.
    pub fn add_wait(&mut self, wait: &AttributedWait<'_>, cgroups: &Cgroups) {
        let task = self.thread_context(wait.thread, cgroups);
        let context = WaitContext {
            task,
            state: wait.state,
            is_long: wait.is_long,
            blocker: self.workload_context(wait.blocker, cgroups),
            waker: self.workload_context(wait.waker, cgroups),
        };
        let latest = self.latest_samples.get(task.0 as usize);
        let latest = latest.filter(|latest| wait.time < latest.time + MAX_SAMPLE_AGE);
        let unseen = StackId::empty(StackEnd::Truncated(Truncation::UNKNOWN));
        let stack = wait.stack.or(latest.map(|latest| latest.stack)).unwrap_or(unseen);
        let context = self.encoder.wait_context(context);
        self.encoder.add_wait(EncodedWait {
            time: wait.time,
            context,
            stack,
            weight: wait.weight,
            count: 1,
        });
    }

    /// Writes that no waits were looked for during `duration`.
    pub fn add_missed_waits(&mut self, duration: Duration) {
        self.encoder.add_missed_waits(duration);
    }

    fn thread_context(&mut self, thread: &Attribution, cgroups: &Cgroups) -> ContextId {
        self.context_id(&thread.task, thread.cgroup, thread.is_kernel_thread, cgroups)
    }

    /// Returns a context with only what names a thread's workload: its cgroup and namespaces.
    fn workload_context(&mut self, thread: Option<&Attribution>, cgroups: &Cgroups) -> ContextId {
        let Some(thread) = thread.filter(|thread| thread.cgroup != CgroupKey::NONE) else {
            return ContextId::default();
        };
        let namespaces = thread.task.namespaces.clone().filter(|_| !thread.is_kernel_thread);
        let version = TaskVersion::anonymous(namespaces.as_ref().map(|set| set.key));
        let task = TaskState { id: TaskId::NONE, version, namespaces, ..TaskState::default() };
        self.context_id(&task, thread.cgroup, false, cgroups)
    }
}
