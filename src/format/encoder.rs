//! Writing segments: the [`Encoder`] hands out ids, collects records, and seals them into chunks.
//!
//! To *seal* is to turn everything that has been collected into finished chunks. The caller decides
//! when, with the help of [`Encoder::unsealed_size`] and [`Encoder::is_segment_full`].

use super::chunk::{Compressor, EndPayload};
use super::definition_chunks::DefinitionWriter;
use super::records::{
    Binary, BinaryKind, Cgroup, CgroupRemoved, Comm, Container, EventInfo, LineError, NamespaceSet,
    OomKill, Record, SegmentHeader, TaskContext, TaskContextWithParent,
};
use super::samples::SampleWriter;
use super::source_lines::{OffsetSource, SourceWriter};
use super::stacks::StackTable;
use super::wire::PayloadWriter;
use super::{
    BinaryId, CgroupId, ChunkFlags, ChunkHeader, ChunkKind, CommId, ContextId, CounterRow,
    EncodedSample, EncodedWait, Function, Location, LocationId, NamespaceSetId, Observations,
    SegmentId, SourceChunks, StackId, StackNode, TaskEntry, WaitContext, WaitContextId,
    WorkloadTotal, cgroups, functions, namespace_sets, task_events, unnamed, waits,
};
use crate::model::{
    AddressSpaceId, CgroupKey, ContainerMetadata, CpuId, EventId, Gap, Language, Loss, MonotonicNs,
    Namespace, NamespaceSetKey, Pid, TaskVersion, TimeSpan, UnixNs, WallOffset,
};
use foldhash::{HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

// A segment is full at any of these sizes, which bounds the memory of the writer and of readers.
// The counts are just below those at which a hash table doubles.
const MAX_SEGMENT_STACKS: u32 = 210_000;
const MAX_SEGMENT_LOCATIONS: usize = 105_000;
const MAX_SEGMENT_ENTRIES: usize = 50_000;
const MAX_SEGMENT_DEFINITION_BYTES: usize = 8 << 20;
const MAX_SEGMENT_CHUNKS: u32 = 20_000;

// About how many bytes each of these takes before compression.
const NAMESPACE_BYTES: usize = 16;
const CGROUP_BYTES: usize = 16;
const CONTEXT_BYTES: usize = 24;
const WAIT_CONTEXT_BYTES: usize = 6;
const TASK_EVENT_BYTES: usize = 16;

/// Beyond this many unsealed gaps, a new one is joined to one of its kind even if they do not
/// touch.
const MAX_SEPARATE_GAPS: usize = 1000;
const FUNCTIONS_PER_RECORD: usize = 256;

/// The recorder's name for a binary, which stays the same from one segment to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryKey {
    /// A file, the kernel or a part of it.
    Image { path_hash: u64, content_hash: u64 },
    /// The JIT code of one address space. The epoch rises when some of that code is replaced.
    Jit { address_space: AddressSpaceId, epoch: u64 },
    /// All managed functions of one language.
    Managed(Language),
}

/// The recorder's name for a [`TaskContext`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContextKey {
    pub task: TaskVersion,
    pub cgroup: CgroupKey,
}

/// A number of samples of one event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleCount {
    pub event: EventId,
    pub count: u64,
}

/// What some chunks hold, so that it can be counted as lost if they never reach the disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChunkStats {
    pub span: TimeSpan<MonotonicNs>,
    /// An event can appear more than once.
    pub samples: Vec<SampleCount>,
    pub losses: Vec<Loss>,
    pub gaps: Vec<Gap>,
}

impl ChunkStats {
    /// Returns the number of samples of all events.
    pub fn sample_count(&self) -> u64 {
        self.samples.iter().map(|samples| samples.count).sum()
    }
}

/// One or more finished chunks of one segment, ready to be written.
#[derive(Debug)]
pub struct EncodedChunks {
    pub bytes: Vec<u8>,
    pub segment: SegmentId,
    pub stats: ChunkStats,
}

impl EncodedChunks {
    /// Returns the time on the wall clock at which the first chunk starts.
    pub fn wall_start(&self) -> UnixNs {
        ChunkHeader::parse(&self.bytes).map(|header| header.wall_span().from).unwrap_or_default()
    }
}

/// What tells a stored function from others, without the bytes of its name.
#[derive(PartialEq, Eq, Hash)]
struct FunctionKey {
    binary: BinaryId,
    start: u64,
    size: u32,
    name_checksum: u32,
}

/// What the segment has defined, by the caller's keys.
#[derive(Default)]
struct Defined {
    comms: HashMap<Box<[u8]>, CommId>,
    namespace_sets: HashMap<NamespaceSetKey, NamespaceSetId>,
    cgroups: HashMap<CgroupKey, CgroupId>,
    contexts: HashMap<ContextKey, ContextId>,
    wait_contexts: HashMap<WaitContext, WaitContextId>,
    binaries: HashMap<BinaryKey, BinaryId>,
    functions: HashSet<FunctionKey>,
    /// The starts of the functions without names.
    unnamed: HashSet<(BinaryId, u64)>,
}

impl Defined {
    fn clear(&mut self) {
        self.comms.clear();
        self.namespace_sets.clear();
        self.cgroups.clear();
        self.contexts.clear();
        self.wait_contexts.clear();
        self.binaries.clear();
        self.functions.clear();
        self.unnamed.clear();
    }

    fn largest_table(&self) -> usize {
        let Self { comms, namespace_sets, cgroups, contexts, wait_contexts, binaries, .. } = self;
        comms
            .len()
            .max(namespace_sets.len())
            .max(cgroups.len())
            .max(contexts.len())
            .max(wait_contexts.len())
            .max(binaries.len())
    }
}

/// Returns the number of the next id of a table. Ids count from 1.
fn next_id<K, V>(table: &HashMap<K, V>) -> u32 {
    table.len() as u32 + 1
}

/// Definitions that are held back to be written with others of their kind, which compresses better.
#[derive(Default)]
struct Grouped {
    namespace_sets: Vec<NamespaceSet>,
    cgroups: Vec<Cgroup>,
    containers: Vec<Container>,
    removals: Vec<CgroupRemoved>,
    contexts: Vec<TaskContext>,
    /// The last ones that were defined.
    wait_contexts: Vec<WaitContext>,
    /// About how many bytes they will take.
    size: usize,
}

/// The writer of one segment at a time. It does no I/O: [`Encoder::seal`] returns the bytes.
#[derive(Default)]
pub struct Encoder {
    segment: SegmentId,
    wall_offset: WallOffset,
    defined: Defined,
    stacks: StackTable,
    sources: SourceWriter,

    // What has been added since the last seal.
    grouped: Grouped,
    definitions: DefinitionWriter,
    samples: SampleWriter,
    task_events: Vec<TaskEntry>,
    observations: Observations,
    /// The losses and gaps, and the time that everything covers.
    unsealed: ChunkStats,
    /// Definitions chunks that became full before the seal.
    early_chunks: Vec<u8>,

    // What the segment has so far.
    chunk_count: u32,
    segment_bytes: u64,
    definition_bytes: usize,
    wall_span: TimeSpan<UnixNs>,

    // Kept for their memory.
    data_payload: PayloadWriter,
    compressor: Compressor,
}

impl Encoder {
    /// The size before compression at which a chunk should be sealed.
    pub const CHUNK_BYTES: usize = 1 << 20;

    /// Starts a segment, and returns what the previous one held unsealed, which is dropped.
    pub fn begin_segment(
        &mut self,
        segment: SegmentId,
        time: MonotonicNs,
        header: &SegmentHeader,
        events: &[EventInfo],
    ) -> ChunkStats {
        let dropped = self.take_unsealed_stats(time);
        self.segment = segment;
        self.defined.clear();
        self.stacks.clear();
        self.sources = SourceWriter::default();
        self.grouped = Grouped::default();
        self.definitions.clear();
        self.samples.clear(StackId::LAST_EMPTY);
        self.task_events.clear();
        self.observations.clear();
        self.early_chunks = Vec::new();
        self.chunk_count = 0;
        self.segment_bytes = 0;
        self.definition_bytes = 0;
        self.wall_span = TimeSpan::EMPTY;
        self.define(header);
        for event in events {
            self.define(event);
        }
        dropped
    }

    /// Sets the wall clock for everything that is not sealed yet.
    pub fn set_wall_offset(&mut self, wall_offset: WallOffset) {
        self.wall_offset = wall_offset;
    }

    /// Sets the time that the next chunks cover, in place of that since the last seal.
    pub fn set_span(&mut self, span: TimeSpan<MonotonicNs>) {
        self.unsealed.span = span;
    }

    /// Returns the id of the current segment.
    pub fn segment(&self) -> SegmentId {
        self.segment
    }

    /// Adds a record to the definitions.
    pub fn define<R: Record>(&mut self, record: &R) {
        self.definitions.record(record);
        self.seal_definitions_if_full();
    }

    /// Returns the id of a command name, and defines it if it is new.
    pub fn comm(&mut self, name: &[u8]) -> CommId {
        if let Some(&id) = self.defined.comms.get(name) {
            return id;
        }
        let id = CommId(next_id(&self.defined.comms));
        self.defined.comms.insert(name.into(), id);
        self.define(&Comm { id, name: name.into() });
        id
    }

    /// Returns the id of a set of namespaces, and defines it if it is new.
    pub fn namespace_set(&mut self, key: NamespaceSetKey, members: &[Namespace]) -> NamespaceSetId {
        if let Some(&id) = self.defined.namespace_sets.get(&key) {
            return id;
        }
        let id = NamespaceSetId(next_id(&self.defined.namespace_sets));
        self.defined.namespace_sets.insert(key, id);
        self.grouped.namespace_sets.push(NamespaceSet { id, members: members.into() });
        self.grow_grouped(NAMESPACE_BYTES * members.len());
        id
    }

    /// Returns the id of a cgroup, if the segment has defined it.
    pub fn find_cgroup(&self, key: CgroupKey) -> Option<CgroupId> {
        self.defined.cgroups.get(&key).copied()
    }

    /// Defines a cgroup, or defines it again under the id that it has. `cgroup.id` is ignored.
    pub fn define_cgroup(&mut self, key: CgroupKey, cgroup: Cgroup) -> CgroupId {
        let unused_id = CgroupId(next_id(&self.defined.cgroups));
        let id = *self.defined.cgroups.entry(key).or_insert(unused_id);
        let size = CGROUP_BYTES + cgroup.path.as_ref().map_or(0, Vec::len);
        self.grouped.cgroups.push(Cgroup { id, ..cgroup });
        self.grow_grouped(size);
        id
    }

    /// Records that a cgroup was found to be gone at `time`.
    pub fn define_cgroup_removed(&mut self, cgroup: CgroupId, time: MonotonicNs) {
        self.grouped.removals.push(CgroupRemoved { cgroup, time });
        self.grow_grouped(CGROUP_BYTES);
    }

    /// Records the container whose root is `cgroup`, which has been defined with `path`.
    pub fn define_container(
        &mut self,
        cgroup: CgroupId,
        path: &[u8],
        mut metadata: ContainerMetadata,
    ) {
        if cgroups::id_in(path) == Some(metadata.id.as_bytes()) {
            metadata.id = cgroups::ID_PLACEHOLDER.into();
        }
        let ContainerMetadata { runtime, id, name, image, pod, pod_namespace, pod_uid, labels } =
            &metadata;
        let names = [runtime, id, name, image, pod, pod_namespace, pod_uid];
        let label_texts = labels.iter().flat_map(|label| [&label.key, &label.value]);
        let size = label_texts.chain(names).map(|text| text.len() + 3).sum();
        self.grouped.containers.push(Container { cgroup, metadata });
        self.grow_grouped(size);
    }

    /// Returns the id of a task context, if the segment has defined it.
    #[inline]
    pub fn find_context(&self, key: ContextKey) -> Option<ContextId> {
        self.defined.contexts.get(&key).copied()
    }

    /// Defines a task context that [`Self::find_context`] does not find. `context.id` is ignored.
    pub fn define_context(&mut self, key: ContextKey, context: TaskContext) -> ContextId {
        let id = ContextId(next_id(&self.defined.contexts));
        self.defined.contexts.insert(key, id);
        self.grouped.contexts.push(TaskContext { id, ..context });
        self.grow_grouped(CONTEXT_BYTES);
        id
    }

    /// Returns the id of a wait context, and defines it if it is new.
    pub fn wait_context(&mut self, context: WaitContext) -> WaitContextId {
        let unused_id = WaitContextId(next_id(&self.defined.wait_contexts));
        let id = *self.defined.wait_contexts.entry(context).or_insert(unused_id);
        if id == unused_id {
            self.grouped.wait_contexts.push(context);
            self.grow_grouped(WAIT_CONTEXT_BYTES);
        }
        id
    }

    /// Returns the id of a binary, and defines it if it is new.
    #[inline]
    pub fn binary(&mut self, key: BinaryKey, kind: BinaryKind, path: &[u8]) -> BinaryId {
        if let Some(&id) = self.defined.binaries.get(&key) {
            return id;
        }
        let id = BinaryId(next_id(&self.defined.binaries));
        self.defined.binaries.insert(key, id);
        self.define(&Binary { id, kind, path: path.into() });
        id
    }

    /// Returns the id of a location. If it is new, it is defined and `on_new` is called.
    #[inline]
    pub fn location(&mut self, location: Location, on_new: impl FnOnce()) -> LocationId {
        self.stacks.location(location, on_new)
    }

    /// Returns the id of the stack in which `caller` has called the code at `location`.
    #[inline]
    pub fn stack(&mut self, caller: StackId, location: LocationId) -> StackId {
        self.stacks.stack(StackNode { caller, location })
    }

    /// Defines those `ranges` of a binary's functions without names that the segment lacks.
    pub fn define_unnamed_functions(&mut self, binary: BinaryId, mut ranges: Vec<Range<u64>>) {
        ranges.retain(|range| self.defined.unnamed.insert((binary, range.start)));
        for part in ranges.chunks(FUNCTIONS_PER_RECORD) {
            unnamed::write(binary, None, part, &mut self.definitions.code);
            self.seal_definitions_if_full();
        }
    }

    /// Defines the process whose JIT code a binary is.
    pub fn define_jit_process(&mut self, binary: BinaryId, pid: Pid) {
        unnamed::write(binary, Some(pid), &[], &mut self.definitions.code);
        self.seal_definitions_if_full();
    }

    /// Defines those of a binary's `functions` that the segment does not have yet.
    pub fn define_functions(&mut self, binary: BinaryId, mut functions: Vec<Function>) {
        // Readers refuse a segment that is far beyond full, which only forged names can bring
        // about.
        if self.definition_bytes > 2 * MAX_SEGMENT_DEFINITION_BYTES {
            return;
        }
        functions
            .truncate((2 * MAX_SEGMENT_LOCATIONS).saturating_sub(self.defined.functions.len()));
        functions.retain(|function| {
            self.defined.functions.insert(FunctionKey {
                binary,
                start: function.start,
                size: function.size as u32,
                name_checksum: crc32fast::hash(&function.name),
            })
        });
        functions.sort_unstable();
        for part in functions.chunks(FUNCTIONS_PER_RECORD) {
            functions::write(binary, part, &mut self.definitions.code);
            self.seal_definitions_if_full();
        }
    }

    /// Defines the source frames at offsets of a binary. `error` says why others lack theirs.
    pub fn define_lines(
        &mut self,
        binary: BinaryId,
        mut sources: &[OffsetSource],
        error: LineError,
    ) {
        loop {
            sources = self.sources.write(binary, sources, error, &mut self.definitions.code);
            self.seal_definitions_if_full();
            if sources.is_empty() {
                return;
            }
        }
    }

    /// Adds a sample.
    #[inline]
    pub fn add_sample(&mut self, event: EventId, cpu: Option<CpuId>, sample: &EncodedSample<'_>) {
        self.cover(TimeSpan::at(sample.time));
        self.samples.push(event, cpu, sample);
    }

    /// Adds a sample that stands for `count`. A chunk must not have these and others.
    pub fn add_counted_sample(&mut self, event: EventId, sample: &EncodedSample<'_>, count: u64) {
        self.add_sample(event, None, sample);
        self.samples.set_count(count);
    }

    /// Adds the sums of some of the chunk's samples.
    pub fn add_total(&mut self, total: WorkloadTotal) {
        self.observations.totals.push(total);
    }

    /// Notes chunks that this one stands for.
    pub fn add_source_chunks(&mut self, chunks: SourceChunks) {
        self.observations.sources.push(chunks);
    }

    /// Adds the last sample again at each of `times`, and returns the latest of them.
    #[inline]
    pub fn repeat_sample(
        &mut self,
        times: impl ExactSizeIterator<Item = MonotonicNs> + Clone,
    ) -> Option<MonotonicNs> {
        let span = times.clone().map(TimeSpan::at).reduce(TimeSpan::union)?;
        self.cover(span);
        self.samples.repeat(times);
        Some(span.to)
    }

    /// Adds something that happened to a thread.
    pub fn add_task_event(&mut self, entry: TaskEntry) {
        self.cover(TimeSpan::at(entry.time));
        self.task_events.push(entry);
    }

    /// Adds a cgroup's counters at `time`. The chunk need not cover the time that they are of.
    pub fn add_counters(&mut self, time: MonotonicNs, row: CounterRow) {
        self.cover(TimeSpan::at(time));
        self.observations.counters.push(row);
    }

    /// Adds an OOM kill.
    pub fn add_oom_kill(&mut self, kill: OomKill) {
        self.cover(TimeSpan::at(kill.time));
        self.observations.oom_kills.push(kill);
    }

    /// Adds a wait.
    pub fn add_wait(&mut self, wait: EncodedWait) {
        self.cover(TimeSpan::at(wait.time));
        self.observations.waits.rows.push(wait);
    }

    /// Adds time in which no waits were looked for.
    pub fn add_missed_waits(&mut self, duration: Duration) {
        self.observations.waits.missed += duration;
    }

    /// Adds a loss. It is joined to an unsealed one of the same cause, CPU and event, so that a
    /// long stall takes no more memory than a short one.
    pub fn add_loss(&mut self, loss: Loss) {
        self.cover(loss.span);
        let is_alike = |other: &&mut Loss| {
            other.cause == loss.cause && other.cpu == loss.cpu && other.event == loss.event
        };
        match self.unsealed.losses.iter_mut().rfind(is_alike) {
            Some(other) => {
                other.span = other.span.union(loss.span);
                other.count = other.count.saturating_add(loss.count);
            }
            None => self.unsealed.losses.push(loss),
        }
    }

    /// Adds a gap. It is joined to the last unsealed one of the same cause and CPU if they touch.
    pub fn add_gap(&mut self, gap: Gap) {
        self.cover(gap.span);
        let gaps = &mut self.unsealed.gaps;
        let has_too_many = gaps.len() > MAX_SEPARATE_GAPS;
        match gaps.iter_mut().rfind(|other| other.cause == gap.cause && other.cpu == gap.cpu) {
            Some(other) if has_too_many || other.span.overlaps(gap.span) => {
                other.span = other.span.union(gap.span);
            }
            _ => gaps.push(gap),
        }
    }

    /// Adds a gap that is joined to no other. The caller must bound their number.
    pub fn add_separate_gap(&mut self, gap: Gap) {
        self.cover(gap.span);
        self.unsealed.gaps.push(gap);
    }

    /// Returns about how many bytes wait to be sealed, before compression.
    ///
    /// The caller must seal before this passes [`Self::CHUNK_BYTES`] by much.
    #[inline]
    pub fn unsealed_size(&self) -> usize {
        self.samples.size()
            + self.task_events.len() * TASK_EVENT_BYTES
            + self.observations.size()
            + self.stacks.unwritten_size()
            + self.grouped.size
            + self.definitions.size()
            + self.early_chunks.len()
    }

    /// Returns whether anything has been added since the last seal.
    pub fn has_unsealed(&self) -> bool {
        self.unsealed_size() > 0
            || !self.unsealed.losses.is_empty()
            || !self.unsealed.gaps.is_empty()
    }

    /// Returns whether the segment has so many definitions or chunks that it should be closed.
    pub fn is_segment_full(&self) -> bool {
        self.defined.largest_table() >= MAX_SEGMENT_ENTRIES
            || self.stacks.highest_stack().0 >= MAX_SEGMENT_STACKS
            || self.stacks.location_count() >= MAX_SEGMENT_LOCATIONS
            || self.definition_bytes >= MAX_SEGMENT_DEFINITION_BYTES
            || self.chunk_count >= MAX_SEGMENT_CHUNKS
    }

    /// Returns what was added as chunks: any definitions, and then one data chunk.
    ///
    /// They cover the time from the last seal to `time`, and any record outside that.
    pub fn seal(&mut self, time: MonotonicNs) -> EncodedChunks {
        self.cover(TimeSpan::at(time));
        self.write_grouped();
        self.stacks.write(&mut self.definitions.code);
        self.seal_definitions();

        let start = self.unsealed.span.from;
        self.data_payload.clear();
        for loss in &self.unsealed.losses {
            self.data_payload.record(loss);
        }
        for gap in &self.unsealed.gaps {
            self.data_payload.record(gap);
        }
        task_events::write(&self.task_events, start, &mut self.data_payload);
        self.observations.write(start, &mut self.data_payload);
        self.samples.write(start, &mut self.data_payload);
        let mut header = self.next_header(ChunkKind::DATA);
        if !self.observations.oom_kills.is_empty() {
            header.flags = ChunkFlags::OOM_KILL;
        }
        let mut bytes = std::mem::take(&mut self.early_chunks);
        self.compressor.write_chunk(header, &self.data_payload, &mut bytes);

        let stats = self.take_unsealed_stats(time);
        self.task_events.clear();
        self.observations.clear();
        self.samples.clear(self.stacks.highest_stack());
        self.segment_bytes += bytes.len() as u64;
        EncodedChunks { bytes, segment: self.segment, stats }
    }

    /// Like [`Self::seal`], and adds the chunk that ends the segment.
    pub fn close_segment(&mut self, time: MonotonicNs) -> EncodedChunks {
        let mut chunks = self.seal(time);
        let header = self.next_header(ChunkKind::END);
        let end = EndPayload { segment_size: self.segment_bytes, wall_span: self.wall_span };
        header.write_uncompressed(&end.to_bytes(), &mut chunks.bytes);
        chunks
    }

    /// Widens the time that the next chunks cover.
    #[inline]
    fn cover(&mut self, span: TimeSpan<MonotonicNs>) {
        self.unsealed.span = self.unsealed.span.union(span);
    }

    fn grow_grouped(&mut self, size: usize) {
        self.grouped.size += size;
        if self.grouped.size >= Self::CHUNK_BYTES / 2 {
            self.write_grouped();
        }
    }

    fn write_grouped(&mut self) {
        let grouped = std::mem::take(&mut self.grouped);
        cgroups::write(&grouped.cgroups, &mut self.definitions.tasks);
        namespace_sets::write(&grouped.namespace_sets, &mut self.definitions.tasks);
        for container in &grouped.containers {
            self.definitions.record(container);
        }
        for removal in &grouped.removals {
            self.definitions.record(removal);
        }
        for &context in &grouped.contexts {
            self.definitions.record(&TaskContextWithParent { context, parent: context.parent });
        }
        let first_id = next_id(&self.defined.wait_contexts) - grouped.wait_contexts.len() as u32;
        waits::write_contexts(
            WaitContextId(first_id),
            &grouped.wait_contexts,
            &mut self.definitions.tasks,
        );
        // Readers count namespaces against a limit, however few bytes they take.
        for set in &grouped.namespace_sets {
            self.definition_bytes += NAMESPACE_BYTES * set.members.len();
        }
        self.seal_definitions_if_full();
    }

    fn seal_definitions_if_full(&mut self) {
        if self.definitions.size() >= Self::CHUNK_BYTES {
            self.seal_definitions();
        }
    }

    fn seal_definitions(&mut self) {
        self.definition_bytes += self.definitions.size();
        self.definitions.join_if_small();
        if !self.definitions.tasks.bytes().is_empty() {
            let header = self.next_header(ChunkKind::DEFINITIONS);
            self.compressor.write_chunk(header, &self.definitions.tasks, &mut self.early_chunks);
        }
        if !self.definitions.code.bytes().is_empty() {
            let header = self.next_header(ChunkKind::DEFINITIONS);
            let header = ChunkHeader { flags: ChunkFlags::ONLY_CODE, ..header };
            self.compressor.write_chunk(header, &self.definitions.code, &mut self.early_chunks);
        }
        self.definitions.clear();
    }

    fn next_header(&mut self, kind: ChunkKind) -> ChunkHeader {
        let header = ChunkHeader::new(
            kind,
            self.segment,
            self.chunk_count,
            self.unsealed.span,
            self.wall_offset,
        );
        self.chunk_count += 1;
        self.wall_span = self.wall_span.union(header.wall_span());
        header
    }

    fn take_unsealed_stats(&mut self, next_start: MonotonicNs) -> ChunkStats {
        let mut stats = std::mem::take(&mut self.unsealed);
        stats.samples.extend(self.samples.counts());
        self.unsealed.span = TimeSpan::at(next_start);
        stats
    }
}
