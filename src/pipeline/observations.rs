//! Attributing and writing what the observers have found out, in time order with everything else.

use super::Stages;
use crate::attributed::{AttributedSample, Attribution};
use crate::format::{StackId, WAITS_EVENT};
use crate::model::{
    CapturedStack, CgroupInterval, CgroupKey, MonotonicNs, Observation, ObservedKill, ObservedWait,
    StackEnd, Truncation,
};
use crate::records::Callchain;
use crate::sink::AttributedWait;
use crate::unwind::{Blocked, Prerequisite};

impl Stages {
    /// Writes an observation that was made at `time`. If it fails, the caller has what it needs
    /// loaded, and passes it again.
    pub fn write_observation(
        &mut self,
        time: MonotonicNs,
        observation: &Observation,
    ) -> Result<(), Prerequisite> {
        // An observation that arrives late is written with the time that the others have reached.
        self.time = self.time.max(time);
        if self.is_paused() {
            return Ok(());
        }
        match observation {
            Observation::Counters(intervals) => {
                for interval in intervals {
                    self.write_counters(interval);
                }
            }
            Observation::OomKill(kill) => self.write_kill(time, kill)?,
            Observation::ContainerExit { cgroup, status } => self.set_exit_status(*cgroup, *status),
            Observation::Wait(wait) => self.write_wait(time, wait)?,
            Observation::WaitsMissed(duration) => self.segments.add_missed_waits(*duration),
        }
        Ok(())
    }

    /// Writes the exit status of the container in a cgroup, if the recording is about that.
    pub fn set_exit_status(&mut self, key: CgroupKey, status: u8) {
        if !self.is_paused() && self.is_recorded(key) {
            self.segments.add_container_exit(key, status, self.attributor.cgroups());
        }
    }

    /// Returns whether the segment has a cgroup, or the target includes it.
    fn is_recorded(&self, key: CgroupKey) -> bool {
        let path = self.attributor.cgroups().get(key).and_then(|cgroup| cgroup.path.as_deref());
        self.segments.has_cgroup(key)
            || path.is_some_and(|path| self.attributor.target().includes_cgroup(path))
    }

    fn write_counters(&mut self, interval: &CgroupInterval) {
        let CgroupInterval { key, path, span, counters } = interval;
        let key = match *key {
            Some(key) if self.segments.has_cgroup(key) => key,
            key => self.attributor.find_observed_cgroup(key, path, span.to),
        };
        if key == CgroupKey::ROOT || self.is_recorded(key) {
            self.request_container_if_new(key);
            self.segments.add_counters(self.time, key, *span, counters, self.attributor.cgroups());
        }
    }

    fn write_kill(&mut self, time: MonotonicNs, kill: &ObservedKill) -> Result<(), Prerequisite> {
        let victim = self.attributor.attribute_observed(kill.victim, time);
        let allocator = self.attributor.attribute_observed(kill.allocator, time);
        let is_in_target = |attribution: &Attribution| {
            let task = self.attributor.tracker().task(attribution.task.id.tid);
            let target = self.attributor.target();
            task.is_some_and(|task| target.includes_task(task))
                || (target.pids().is_empty() && self.is_recorded(attribution.cgroup))
                || target.is_host()
        };
        if !is_in_target(&victim) {
            return Ok(());
        }
        let hidden = CapturedStack::default();
        let captured = if is_in_target(&allocator) { &kill.stack } else { &hidden };
        let stack = self.intern_captured(time, &allocator, captured)?;
        self.segments.add_oom_kill(
            self.time,
            &victim,
            &allocator,
            stack,
            self.attributor.cgroups(),
        );
        Ok(())
    }

    fn write_wait(&mut self, time: MonotonicNs, wait: &ObservedWait) -> Result<(), Prerequisite> {
        let thread = self.attributor.attribute_waiter(wait.thread, time);
        if thread.is_kernel_thread {
            return Ok(());
        }
        let stack = match &wait.stack {
            Some(captured) => Some(self.intern_captured(time, &thread, captured)?),
            None => None,
        };
        let mut attribute = |other| self.attributor.attribute_observed(other, time);
        let (blocker, waker) = (wait.blocker.map(&mut attribute), wait.waker.map(&mut attribute));
        self.request_container_if_new(thread.cgroup);
        let attributed = AttributedWait {
            time: self.time,
            thread: &thread,
            state: wait.state,
            is_long: wait.is_long,
            blocker: blocker.as_ref(),
            waker: waker.as_ref(),
            stack,
            weight: wait.weight,
        };
        self.segments.add_wait(&attributed, self.attributor.cgroups());
        Ok(())
    }

    /// Unwinds a stack that a thread had at `time`, and returns its id.
    fn intern_captured(
        &mut self,
        time: MonotonicNs,
        attribution: &Attribution,
        captured: &CapturedStack,
    ) -> Result<StackId, Prerequisite> {
        if captured.callchain.is_empty() {
            return Ok(StackId::empty(StackEnd::Truncated(Truncation::UNKNOWN)));
        }
        let sample = AttributedSample {
            attribution,
            time,
            cpu: None,
            event: WAITS_EVENT,
            period: 0,
            callchain: Callchain(&captured.callchain),
            regs_and_stack: &captured.regs_and_stack,
            has_only_sp_and_pc: captured.has_only_sp_and_pc,
            payload: &[],
            repeats: &[],
            has_previous_stack: false,
        };
        match self.unwinder.unwind_with(&sample, captured.managed.as_ref(), &mut self.stack) {
            Err(Blocked::Needs(needs)) => return Err(needs),
            Err(Blocked::TableLoading) | Ok(()) => {}
        }
        if attribution.address_space.is_none() && !attribution.is_kernel_thread {
            self.stack.user.clear();
            self.stack.end = StackEnd::Truncated(Truncation::BAD_ADDRESS);
        }
        self.segments.intern_stack(&sample, &self.stack)
    }
}
