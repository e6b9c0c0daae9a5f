//! Writing tasks, cgroups and samples to segments.
//!
//! The [`SegmentWriter`] is the only owner of the [`Encoder`]. Its callers pass the tracker's
//! values, and never see a segment's ids. Whatever a record refers to is defined on first use.

use super::FillLevel;
use super::line_requests::{LineRequests, PendingLines};
use super::observations::LatestSample;
use super::stack_interner::{InternedStack, SampledMapping, StackInterner};
use super::symbol_requests::{PendingSymbols, SymbolCounts};
use crate::attributed::{AttributedSample, Attribution};
use crate::binaries::ImageRef;
use crate::format::records::{self, EventInfo, Observing, SegmentHeader, StoreLimits, TaskContext};
use crate::format::{
    CgroupId, ChunkStats, CommId, ContextId, ContextKey, EncodedChunks, EncodedSample, Encoder,
    Function, NamespaceSetId, SegmentId, TaskEntry, TaskEvent,
};
use crate::model::{AddressSpaceId, CgroupKey, Gap, Loss, MonotonicNs, Pid, Tid, WallOffset};
use crate::symbols::{LineResponse, SegmentBinary, SymbolRequest, SymbolResponse};
use crate::track::{Cgroups, TaskState, TaskTransition, Tracker};
use crate::unwind::{Prerequisite, Stack};
use std::ops::Range;

/// A segment is full once this many mappings have been written to it.
const MAX_SEGMENT_MAPPINGS: usize = 100_000;

/// What is the same for all segments of one run of the recorder, and how they are numbered.
#[derive(Clone, Debug, Default)]
pub struct RunHeader {
    pub segment_header: SegmentHeader,
    pub events: Vec<EventInfo>,
    pub observing: Observing,
    pub store_limits: Option<StoreLimits>,
    /// The id of the first segment. The others count up from it.
    pub first_segment: SegmentId,
    /// The wall clock at the start.
    pub wall_offset: WallOffset,
}

/// The writer of one run's segments. It does no I/O: sealing returns the bytes.
pub struct SegmentWriter {
    pub(super) encoder: Encoder,
    observing: Observing,
    store_limits: Option<StoreLimits>,
    header: SegmentHeader,
    events: Vec<EventInfo>,
    next_segment: SegmentId,
    pub(super) stacks: StackInterner,
    pub(super) symbols: PendingSymbols,
    lines: PendingLines,
    /// Indexed by context. It is kept only if waits are recorded.
    pub(super) latest_samples: Vec<LatestSample>,
}

/// The writer of consecutive samples with one [`Attribution`].
pub struct SampleAppender<'a> {
    writer: &'a mut SegmentWriter,
    context: ContextId,
    last_stack: InternedStack,
}

impl SegmentWriter {
    /// Creates a writer that has no segment yet.
    pub fn new(run: RunHeader) -> Self {
        let mut encoder = Encoder::default();
        encoder.set_wall_offset(run.wall_offset);
        Self {
            encoder,
            observing: run.observing,
            store_limits: run.store_limits,
            latest_samples: Vec::new(),
            header: run.segment_header,
            events: run.events,
            next_segment: run.first_segment,
            stacks: StackInterner::new(),
            symbols: PendingSymbols::default(),
            lines: PendingLines::default(),
        }
    }

    /// Starts a segment, and returns what the previous one held unsealed, which is dropped.
    pub fn begin_segment(&mut self, time: MonotonicNs) -> ChunkStats {
        let segment = self.next_segment;
        self.next_segment = SegmentId(segment.0.wrapping_add(1));
        self.stacks.begin_segment();
        self.symbols.begin_segment();
        self.lines.begin_segment();
        self.latest_samples.clear();
        let dropped = self.encoder.begin_segment(segment, time, &self.header, &self.events);
        self.encoder.define(&self.observing);
        if let Some(limits) = &self.store_limits {
            self.encoder.define(limits);
        }
        dropped
    }

    /// Returns the id of the current segment.
    pub fn segment(&self) -> SegmentId {
        self.encoder.segment()
    }

    /// Returns how full the current chunk and segment are.
    #[inline]
    pub fn fill(&self) -> FillLevel {
        FillLevel {
            unsealed_bytes: self.encoder.unsealed_size(),
            has_unsealed: self.encoder.has_unsealed(),
            is_segment_full: self.encoder.is_segment_full()
                || self.stacks.mapping_count() >= MAX_SEGMENT_MAPPINGS,
        }
    }

    /// Returns the chunks of all that was added since the last seal.
    pub fn seal(&mut self, time: MonotonicNs) -> EncodedChunks {
        self.encoder.seal(time)
    }

    /// Returns the segment's last chunks. Symbols that have not come by now stay missing.
    pub fn close_segment(&mut self, time: MonotonicNs) -> EncodedChunks {
        self.symbols.mark_timed_out(&mut self.encoder);
        self.lines.mark_timed_out(&mut self.encoder);
        self.encoder.close_segment(time)
    }

    /// Sets the wall clock for everything that is not sealed yet.
    pub fn set_wall_offset(&mut self, wall_offset: WallOffset) {
        self.encoder.set_wall_offset(wall_offset);
    }

    /// Adds a loss.
    pub fn add_loss(&mut self, loss: Loss) {
        self.encoder.add_loss(loss);
    }

    /// Adds a gap.
    pub fn add_gap(&mut self, gap: Gap) {
        self.encoder.add_gap(gap);
    }

    /// Adds the losses and gaps of chunks that were dropped, so that they are not lost with them.
    pub fn carry_over(&mut self, dropped: &ChunkStats) {
        for &loss in &dropped.losses {
            self.add_loss(loss);
        }
        for &gap in &dropped.gaps {
            self.add_gap(gap);
        }
    }

    /// Returns whether the segment has defined a cgroup.
    pub fn has_cgroup(&self, key: CgroupKey) -> bool {
        self.encoder.find_cgroup(key).is_some()
    }

    /// Writes all that `cgroups` now says about a cgroup, after any ancestors that are undefined.
    pub fn redefine_cgroup(&mut self, key: CgroupKey, cgroups: &Cgroups) {
        if let Some(parent) = cgroups.get(key).and_then(|cgroup| cgroup.parent) {
            self.cgroup_id(parent, cgroups);
        }
        self.define_cgroup(key, cgroups);
    }

    /// Writes the container of a cgroup, and returns false if the segment lacks that cgroup or its
    /// path.
    pub fn update_container(&mut self, key: CgroupKey, cgroups: &Cgroups) -> bool {
        if let Some(id) = self.encoder.find_cgroup(key)
            && let Some(cgroup) = cgroups.get(key)
            && let Some(path) = &cgroup.path
            && let Some(container) = &cgroup.container
        {
            self.encoder.define_container(id, path, (**container).clone());
            return true;
        }
        false
    }

    /// Writes that a cgroup was gone at `time`, if the segment has defined it.
    pub fn add_cgroup_removal(&mut self, key: CgroupKey, time: MonotonicNs) {
        if let Some(id) = self.encoder.find_cgroup(key) {
            self.encoder.define_cgroup_removed(id, time);
        }
    }

    /// Writes the task event for a transition, after which the thread is in the state `task`.
    pub fn add_transition(
        &mut self,
        time: MonotonicNs,
        task: &TaskState,
        transition: TaskTransition,
    ) {
        let event = match transition {
            TaskTransition::Forked { parent } => TaskEvent::Fork { parent },
            TaskTransition::Exited => TaskEvent::Exit,
            TaskTransition::Renamed { is_exec: true } => {
                TaskEvent::Exec { comm: self.comm_id(task) }
            }
            TaskTransition::Renamed { is_exec: false } => {
                TaskEvent::Comm { comm: self.comm_id(task) }
            }
            TaskTransition::ChangedNamespaces => {
                TaskEvent::Namespaces { set: self.namespace_set_id(task) }
            }
            TaskTransition::Found => {
                TaskEvent::Existing { comm: self.comm_id(task), set: self.namespace_set_id(task) }
            }
            // It becomes a gap instead.
            TaskTransition::Detached => return,
        };
        self.encoder.add_task_event(TaskEntry { time, task: task.id, event });
    }

    /// Writes that `task` is in a cgroup, which ties its namespaces to that cgroup's container.
    pub fn add_cgroup_member(&mut self, task: &TaskState, key: CgroupKey, cgroups: &Cgroups) {
        self.context_id(task, key, false, cgroups);
    }

    /// Returns the writer for samples with `attribution`.
    #[inline]
    pub fn append_samples(
        &mut self,
        attribution: &Attribution,
        cgroups: &Cgroups,
    ) -> SampleAppender<'_> {
        let Attribution { task, cgroup, is_kernel_thread, .. } = attribution;
        let context = self.context_id(task, *cgroup, *is_kernel_thread, cgroups);
        SampleAppender { writer: self, context, last_stack: InternedStack::default() }
    }

    /// Returns the requests for the symbols of the addresses that are new since the last call.
    pub fn take_symbol_requests(
        &mut self,
        ends_segment: bool,
        tracker: &Tracker<ImageRef>,
    ) -> Vec<SymbolRequest> {
        self.symbols.take_requests(&self.encoder, ends_segment, tracker)
    }

    /// Returns the requests for the lines of the addresses that [`Self::take_symbol_requests`]
    /// takes next. It must be called once before that.
    pub fn line_requests(&mut self, ends_segment: bool) -> LineRequests {
        self.symbols.copy_queue_to(&mut self.lines);
        self.lines.take_requests(self.encoder.segment(), ends_segment)
    }

    /// Writes the lines of a response, unless its segment has ended.
    pub fn add_lines(&mut self, LineResponse { target, answer }: LineResponse) {
        if target.segment == self.segment() {
            self.lines.apply_response(&mut self.encoder, target.binary, answer);
        }
    }

    /// See [`PendingSymbols::end_jit_code`].
    pub fn end_jit_code(&mut self, address_space: Option<AddressSpaceId>, time: MonotonicNs) {
        self.symbols.end_jit_code(address_space, time);
    }

    /// Returns the files' mappings that were sampled beside JIT code since the last call.
    pub fn take_sampled_mappings(&mut self) -> Vec<SampledMapping> {
        self.stacks.take_sampled_mappings()
    }

    /// Withdraws the names at `offsets` of a binary from all samples of its segment, unless that
    /// has ended.
    pub fn withdraw_names(&mut self, binary: SegmentBinary, offsets: Range<u64>) {
        if binary.segment == self.segment() {
            let size = offsets.end.wrapping_sub(offsets.start);
            self.encoder.define_functions(
                binary.binary,
                vec![Function { start: offsets.start, size, name: Box::default() }],
            );
        }
    }

    /// Writes the symbols of a response that has arrived at `time`, unless its segment has ended.
    pub fn add_symbols(&mut self, response: SymbolResponse, time: MonotonicNs) {
        let SymbolResponse { target, symbols } = response;
        if target.segment == self.segment() {
            self.symbols.apply_response(&mut self.encoder, target.binary, symbols, time);
        }
    }

    /// Returns how many offsets have been looked up and named since the recording began.
    pub fn symbol_counts(&self) -> SymbolCounts {
        self.symbols.counts()
    }

    /// Returns whether a response since the last call has said that the kernel's modules changed.
    pub fn take_has_new_modules(&mut self) -> bool {
        self.symbols.take_has_new_modules()
    }

    fn comm_id(&mut self, task: &TaskState) -> CommId {
        task.comm.as_ref().map(|name| self.encoder.comm(name)).unwrap_or_default()
    }

    fn namespace_set_id(&mut self, task: &TaskState) -> NamespaceSetId {
        let set = task.namespaces.as_ref();
        set.map(|set| self.encoder.namespace_set(set.key, &set.members)).unwrap_or_default()
    }

    #[inline]
    pub(super) fn context_id(
        &mut self,
        task: &TaskState,
        cgroup: CgroupKey,
        is_kernel_thread: bool,
        cgroups: &Cgroups,
    ) -> ContextId {
        let key = ContextKey { task: task.version, cgroup };
        if let Some(id) = self.encoder.find_context(key) {
            return id;
        }
        let has_pid = task.id.pid != Pid::NONE;
        let has_tid = has_pid && task.id.tid != Tid::NONE;
        let context = TaskContext {
            id: ContextId::default(),
            pid: has_pid.then_some(task.id.pid),
            tid_delta: has_tid.then_some(task.id.tid.0.wrapping_sub(task.id.pid.0)),
            comm: self.comm_id(task),
            namespaces: self.namespace_set_id(task),
            cgroup: self.cgroup_id(cgroup, cgroups),
            is_kernel_thread,
            parent: task.parent_comm.as_ref().map(|it| self.encoder.comm(it)).unwrap_or_default(),
        };
        self.encoder.define_context(key, context)
    }

    /// Returns a cgroup's id. If it is new to the segment, its ancestors and then it are defined.
    pub(super) fn cgroup_id(&mut self, key: CgroupKey, cgroups: &Cgroups) -> CgroupId {
        let self_and_ancestors = std::iter::successors(Some(key), |&key| cgroups.get(key)?.parent);
        let undefined: Vec<CgroupKey> = self_and_ancestors
            .take_while(|&key| key != CgroupKey::NONE && !self.has_cgroup(key))
            .collect();
        for &key in undefined.iter().rev() {
            self.define_cgroup(key, cgroups);
        }
        self.encoder.find_cgroup(key).unwrap_or(CgroupId::UNKNOWN)
    }

    /// Writes one cgroup, with its container and its removal.
    fn define_cgroup(&mut self, key: CgroupKey, cgroups: &Cgroups) {
        let Some(cgroup) = cgroups.get(key) else { return };
        let parent = cgroup.parent.and_then(|parent| self.encoder.find_cgroup(parent));
        let record = records::Cgroup {
            id: CgroupId::UNKNOWN,
            parent: parent.unwrap_or(CgroupId::UNKNOWN),
            kernel_id: key.kernel_id(),
            path: cgroup.path.as_deref().map(Vec::from),
            created: cgroup.created,
        };
        let id = self.encoder.define_cgroup(key, record);
        if let Some(container) = &cgroup.container {
            let path = cgroup.path.as_deref().unwrap_or_default();
            self.encoder.define_container(id, path, (**container).clone());
        }
        if let Some(time) = cgroup.removed {
            self.encoder.define_cgroup_removed(id, time);
        }
    }
}

/// What [`SampleAppender::add`] has written.
pub struct Appended {
    /// How many samples, counting repeats.
    pub count: usize,
    /// The latest of their times.
    pub latest: MonotonicNs,
}

impl SampleAppender<'_> {
    /// Returns whether `sample` has the stack of the one before it, which need not be found again.
    #[inline]
    pub fn knows_stack_of(&self, sample: &AttributedSample<'_>) -> bool {
        sample.has_previous_stack && !self.last_stack.is_provisional
    }

    /// Sets the stack of the next sample. It fails if a file must be pinned first.
    #[inline]
    pub fn set_stack(
        &mut self,
        sample: &AttributedSample<'_>,
        stack: &Stack,
    ) -> Result<(), Prerequisite> {
        let SegmentWriter { encoder, stacks, symbols, .. } = &mut *self.writer;
        self.last_stack = stacks.intern(encoder, symbols, sample, stack)?;
        Ok(())
    }

    /// Adds a sample with the stack that was last set. Its repeats are added too, unless that stack
    /// holds only for its own sample.
    #[inline]
    pub fn add(&mut self, sample: &AttributedSample<'_>) -> Appended {
        let AttributedSample { time, period, payload, .. } = *sample;
        let encoded = EncodedSample {
            time,
            context: self.context,
            stack: self.last_stack.id,
            period,
            payload,
        };
        if self.writer.observing.has_waits && payload.is_empty() {
            let index = self.context.0 as usize;
            let latest = &mut self.writer.latest_samples;
            latest.resize(latest.len().max(index + 1), LatestSample::default());
            latest[index] = LatestSample { time, stack: self.last_stack.id };
        }
        let encoder = &mut self.writer.encoder;
        encoder.add_sample(sample.event, sample.cpu, &encoded);
        if self.last_stack.is_provisional {
            return Appended { count: 1, latest: time };
        }
        let last_repeat = encoder.repeat_sample(sample.repeats.iter().map(|repeat| repeat.time));
        Appended { count: sample.count(), latest: last_repeat.map_or(time, |last| last.max(time)) }
    }
}
