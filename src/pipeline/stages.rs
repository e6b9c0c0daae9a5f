//! The three stages that follow sorting: attribute, unwind and write.
//!
//! [`Stages`] passes each run of samples from the [`Attributor`] through the [`Unwinder`] to the
//! [`SegmentWriter`], and writes what the attributor learns about tasks and cgroups. The recorder,
//! the import of perf.data and the benchmarks all use it. Its caller decides when to seal.

use super::attribute::{Attributed, Attributor, AttributorConfig, Lookup};
use super::{MapsCheck, MovedCode};
use crate::attributed::{AttributedRun, AttributedSample, SampleRun};
use crate::binaries::ImageRef;
use crate::format::ChunkStats;
use crate::model::{Cause, CgroupKey, ContainerMetadata, Gap, Loss, MonotonicNs, Pid, TimeSpan};
use crate::sink::{RunHeader, SegmentWriter};
use crate::symbols::{SymbolRequest, SymbolResponse};
use crate::track::{Task, TaskTransition, TimedEvent, TrackerEvent};
use crate::unwind::{Blocked, PendingReadings, Prerequisite, Stack, Unwinder};
use std::collections::VecDeque;

/// The most cgroups, and the most tasks, that are written before they are sampled. It keeps the
/// start of a segment well within its limits. The rest are defined when they are sampled.
const MAX_INITIAL_DEFINITIONS: usize = 20_000;
const MAX_INITIAL_CONTAINERS: usize = MAX_INITIAL_DEFINITIONS / 8;

/// The rest of a run whose first sample needs something that a worker must load.
pub struct BlockedRun {
    pub needs: Prerequisite,
    pub rest: AttributedRun,
}

/// The attributor, the unwinder and the segment writer of one recording. It does no I/O.
pub struct Stages {
    pub(super) attributor: Attributor,
    pub(super) unwinder: Unwinder,
    pub(super) segments: SegmentWriter,
    /// The frames of the current sample.
    pub(super) stack: Stack,
    /// While this is set, tracking goes on, and nothing about tasks or cgroups is written.
    encoding_paused: bool,
    /// The samples that have kept the kernel's callchain because a table was late.
    unwind_fallbacks: Option<Loss>,
    /// It waits until the records from before its time have been applied.
    moved_code: Vec<MovedCode>,
    pub(super) time: MonotonicNs,
}

/// Adds `count` times `sample` to the count of those that were not unwound.
fn count_fallback(fallbacks: &mut Option<Loss>, sample: &AttributedSample<'_>, count: usize) {
    let span = TimeSpan::at(sample.time);
    let event = Some(sample.event);
    let loss =
        fallbacks.get_or_insert(Loss { span, cause: Cause::UNWINDING, cpu: None, event, count: 0 });
    loss.span = loss.span.union(span);
    loss.count += count as u64;
    if loss.event != event {
        loss.event = None;
    }
}

impl Stages {
    /// Creates the stages. The caller must begin a segment before it adds anything.
    pub fn new(run: RunHeader, attribution: AttributorConfig, unwinder: Unwinder) -> Self {
        Self {
            attributor: Attributor::new(attribution, &run.segment_header.host_namespaces),
            unwinder,
            segments: SegmentWriter::new(run),
            stack: Stack::default(),
            encoding_paused: false,
            unwind_fallbacks: None,
            moved_code: Vec::new(),
            time: MonotonicNs::ZERO,
        }
    }

    /// Returns the attributor, to read what it knows.
    pub fn attributor(&self) -> &Attributor {
        &self.attributor
    }

    /// Returns the segment writer, to seal, and to add losses and gaps.
    #[inline]
    pub fn segments(&mut self) -> &mut SegmentWriter {
        &mut self.segments
    }

    /// Returns the readings of runtimes' frames that wait for their samples, if any are made.
    pub fn pending_readings(&mut self) -> Option<&mut PendingReadings> {
        self.unwinder.pending_readings()
    }

    /// Returns the latest time of any event, sample or segment so far.
    pub fn time(&self) -> MonotonicNs {
        self.time
    }

    /// Returns whether encoding is paused. The caller must then write no samples.
    pub fn is_paused(&self) -> bool {
        self.encoding_paused
    }

    /// Pauses or resumes the writing of tasks and cgroups.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.encoding_paused = is_paused;
    }

    /// Starts a segment, and returns what the previous one held unsealed, which is dropped.
    pub fn begin_segment(&mut self, time: MonotonicNs) -> ChunkStats {
        self.time = self.time.max(time);
        self.segments.begin_segment(time)
    }

    /// Applies an event, and writes what it did to tasks. `later` holds the events that follow it.
    pub fn apply_event(
        &mut self,
        event: TimedEvent<ImageRef>,
        later: &VecDeque<TimedEvent<ImageRef>>,
    ) {
        // An event that arrives late is written with the time that the others have reached.
        self.time = self.time.max(event.time);
        for moved in self.moved_code.extract_if(.., |moved| moved.time <= event.time) {
            if moved.is_unreported(self.attributor.tracker()) {
                self.segments.withdraw_names(moved.binary, moved.offsets);
            }
        }
        if let TrackerEvent::CgroupMember { pid, cgroup } = event.event {
            self.attributor.set_cgroup_member(cgroup, pid);
            return self.emit_member_task(cgroup, pid);
        }
        match event.event {
            TrackerEvent::Comm { task, is_exec: true, .. } => {
                if let Some(process) = self.attributor.tracker().process(task.pid) {
                    self.segments.end_jit_code(Some(process.address_space.id), event.time);
                }
            }
            TrackerEvent::SidebandLost { .. } => self.segments.end_jit_code(None, event.time),
            _ => {}
        }
        self.attributor.apply(event, later, self.time, |task, transition| {
            if !self.encoding_paused {
                self.segments.add_transition(self.time, task, transition);
            }
        });
    }

    /// Removes the first samples of `samples` that have one thread and cgroup, and returns them
    /// with their attribution. Returns `None` if there are no samples left.
    #[inline]
    pub fn attribute(&mut self, samples: &mut SampleRun) -> Option<AttributedRun> {
        let Attributed { run, joined_target_at } = self.attributor.attribute(samples)?;
        self.request_container_if_new(run.attribution().cgroup);
        if let Some(time) = joined_target_at {
            self.segments.add_transition(time, &run.attribution().task, TaskTransition::Found);
        }
        Some(run)
    }

    /// Has the container of a cgroup looked up, if only /proc knows that and the segment lacks it.
    #[inline]
    pub(super) fn request_container_if_new(&mut self, cgroup: CgroupKey) {
        if cgroup.kernel_id().is_none() && !self.segments.has_cgroup(cgroup) {
            self.attributor.request_container(cgroup);
        }
    }

    /// Unwinds and writes the samples of `run`, up to the first that has a [`Prerequisite`].
    ///
    /// The caller then has that loaded, and passes the rest again. If an unwind table is still
    /// loading by then, the samples that need it keep the kernel's callchain, and are counted.
    #[inline]
    pub fn write_run(&mut self, run: &AttributedRun) -> Option<BlockedRun> {
        let mut appender =
            self.segments.append_samples(run.attribution(), self.attributor.cgroups());
        let mut written_count = 0;
        for mut sample in run.samples() {
            loop {
                let mut has_fallen_back = false;
                if !appender.knows_stack_of(&sample) {
                    let unwound = self.unwinder.unwind(&sample, &mut self.stack);
                    has_fallen_back = matches!(unwound, Err(Blocked::TableLoading));
                    let interned = match unwound {
                        Err(Blocked::Needs(needs)) => Err(needs),
                        _ => appender.set_stack(&sample, &self.stack),
                    };
                    if let Err(needs) = interned {
                        return Some(BlockedRun { needs, rest: run.clone().skip(written_count) });
                    }
                }
                let appended = appender.add(&sample);
                if has_fallen_back {
                    count_fallback(&mut self.unwind_fallbacks, &sample, appended.count);
                }
                self.time = self.time.max(appended.latest);
                written_count += appended.count;
                match sample.next_repeat() {
                    Some(repeat) if appended.count == 1 => sample = repeat,
                    _ => break,
                }
            }
        }
        None
    }

    /// Returns whether [`Self::unwind_ahead`] does anything.
    pub fn can_unwind_ahead(&self) -> bool {
        self.unwinder.can_unwind_ahead() && !self.encoding_paused
    }

    /// Unwinds samples that are about to be written on several threads, and returns what they need.
    pub fn unwind_ahead(&mut self, samples: Vec<SampleRun>) -> Vec<Prerequisite> {
        let task_runs =
            samples.into_iter().flat_map(|mut run| std::iter::from_fn(move || run.pop_task_run()));
        let runs: Vec<AttributedRun> =
            task_runs.filter_map(|run| self.attributor.guess(run)).collect();
        self.unwinder.unwind_ahead(&runs)
    }

    /// Attributes and writes samples for a caller that has no workers, and so loads nothing.
    pub fn write_without_workers(&mut self, mut samples: SampleRun) {
        while let Some(mut run) = self.attribute(&mut samples) {
            while let Some(blocked) = self.write_run(&run) {
                run = blocked.rest;
            }
        }
    }

    /// Returns the count of samples since the last call that were not unwound, if there are any.
    pub fn take_unwind_fallbacks(&mut self) -> Option<Loss> {
        self.unwind_fallbacks.take()
    }

    /// Returns the requests for the symbols of the addresses that are new since the last call.
    pub fn take_symbol_requests(&mut self, ends_segment: bool) -> Vec<SymbolRequest> {
        self.segments.take_symbol_requests(ends_segment, self.attributor.tracker())
    }

    /// Returns the checks of processes' mappings that are due at the tick at `time`.
    pub fn take_maps_checks(&mut self, time: MonotonicNs) -> Vec<MapsCheck> {
        self.attributor.take_maps_checks(self.segments.take_sampled_mappings(), time)
    }

    /// Has the names under `moved` withdrawn, unless a record turns out to have reported it.
    pub fn add_moved_code(&mut self, moved: MovedCode) {
        self.moved_code.push(moved);
    }

    /// Writes the symbols of a response, unless its segment has ended.
    pub fn add_symbols(&mut self, response: SymbolResponse) {
        self.segments.add_symbols(response, self.time);
    }

    /// Adds a cgroup. `created` is `None` for one that was found in the hierarchy.
    pub fn add_cgroup(&mut self, key: CgroupKey, path: &[u8], created: Option<MonotonicNs>) {
        for changed in self.attributor.add_cgroup(key, path, created) {
            self.emit_cgroup(changed);
        }
    }

    /// Sets the container whose root a cgroup is.
    pub fn set_container(&mut self, key: CgroupKey, container: Box<ContainerMetadata>) {
        self.attributor.set_container(key, container);
        if !self.encoding_paused && !self.segments.update_container(key, self.attributor.cgroups())
        {
            self.emit_cgroup(key);
        }
    }

    /// Marks a cgroup as removed.
    pub fn remove_cgroup(&mut self, key: CgroupKey, time: MonotonicNs) {
        self.attributor.remove_cgroup(key, time);
        if !self.encoding_paused {
            self.segments.add_cgroup_removal(key, time);
        }
    }

    /// Writes the target's cgroups and threads, so that the first segment says what existed before.
    pub fn emit_initial_state(&mut self) {
        let mut keys: Vec<CgroupKey> =
            self.attributor.cgroups().iter().map(|(key, _)| key).collect();
        keys.sort_unstable();
        for key in keys.into_iter().take(MAX_INITIAL_DEFINITIONS) {
            self.emit_cgroup(key);
        }
        self.emit_running_containers();
        let target = self.attributor.target();
        let mut tasks: Vec<&Task> = self
            .attributor
            .tracker()
            .live_tasks()
            .filter(|task| target.includes_task(task))
            .collect();
        tasks.sort_unstable_by_key(|task| task.state.id);
        for task in tasks.into_iter().take(MAX_INITIAL_DEFINITIONS) {
            self.segments.add_transition(self.time, &task.state, TaskTransition::Found);
        }
    }

    /// Writes the containers that are running, so that a segment lists even those without samples.
    pub fn emit_running_containers(&mut self) {
        let mut keys: Vec<CgroupKey> = self
            .attributor
            .cgroups()
            .iter()
            .filter(|(key, cgroup)| {
                cgroup.container.is_some() && cgroup.removed.is_none() && key.kernel_id().is_some()
            })
            .map(|(key, _)| key)
            .take(MAX_INITIAL_CONTAINERS)
            .collect();
        keys.sort_unstable();
        for key in keys {
            if !self.segments.has_cgroup(key) {
                self.emit_cgroup(key);
            }
            if let Some(pid) =
                self.attributor.cgroups().get(key).and_then(|cgroup| cgroup.member_pid)
            {
                self.emit_member_task(key, pid);
            }
        }
    }

    /// Writes what is now known of a cgroup, if the segment has it or the target includes it.
    fn emit_cgroup(&mut self, key: CgroupKey) {
        let cgroups = self.attributor.cgroups();
        let path = cgroups.get(key).and_then(|cgroup| cgroup.path.as_deref());
        let is_in_target = path.is_some_and(|path| self.attributor.target().includes_cgroup(path));
        if !self.encoding_paused && (is_in_target || self.segments.has_cgroup(key)) {
            self.segments.redefine_cgroup(key, cgroups);
        }
    }

    /// Writes that the process `pid` is in a cgroup, if it is alive and the segment has the cgroup.
    fn emit_member_task(&mut self, key: CgroupKey, pid: Pid) {
        if !self.encoding_paused
            && self.segments.has_cgroup(key)
            && let Some(task) = self.attributor.tracker().task(pid.leader())
            && task.is_alive()
        {
            self.segments.add_cgroup_member(&task.state, key, self.attributor.cgroups());
        }
    }

    /// Notes that the kernel has reported a cgroup below the root, so its ids can be trusted.
    pub fn on_kernel_cgroup_id(&mut self) {
        self.attributor.on_kernel_cgroup_id();
    }

    /// Returns the lookups that have been queued since the last call.
    pub fn take_lookups(&mut self) -> Vec<Lookup> {
        self.attributor.take_lookups()
    }

    /// Returns the times from the last call to `time` in which a part of the target was detached.
    pub fn take_detached_gaps(&mut self, time: MonotonicNs) -> Vec<Gap> {
        self.attributor.take_gaps(time)
    }

    /// Forgets the tasks and cgroups that ended well before `time`.
    pub fn evict(&mut self, time: MonotonicNs) {
        self.attributor.evict(time);
        self.unwinder.evict(time);
    }

    /// Frees the memory that a burst of tasks has left.
    pub fn shrink(&mut self) {
        self.attributor.shrink();
    }
}
