//! [`Aggregator`], the visitor that adds samples up to a [`Profile`].
//!
//! Its job is to turn a segment's ids into the profile's indices. That takes strings and hashing,
//! so it is done once for each context, location and stack of a segment, and kept in an
//! [`IdCache`]. A sample then costs a few array lookups and at most one hash of integers.

#[cfg(feature = "export")]
use super::Weight;
use super::hardships::{self, WithCounters};
#[cfg(feature = "export")]
use super::profile::{BinaryIdentity, FrameLocation};
use super::profile::{
    CodeIndex, EntryKey, Frame, FrameIndex, HostIndex, Node, NodeIndex, TaskIndex,
};
use super::profile_builder::{EntryIndex, ProfileBuilder};
use super::rows::Peak;
use super::stats::StatsRow;
use super::{
    Detail, Filter, Grouping, JoinableVisitor, Key, Profile, SampleRef, StackDetail, Visitor, scan,
    scan_in_parallel,
};
use crate::error::Result;
use crate::format::records::BinaryKind;
use crate::format::{
    ChunkHeader, ContextId, LocationId, PeakSecond, SegmentIndex, StackId, WAITS_EVENT,
};
use crate::model::{CpuId, EventId, UnixNs};
use crate::reader::EventIndex;
use crate::reader::{
    IdCache, Inputs, MAX_STACK_DEPTH, ScanSummary, Segment, SourcePosition, TaskOrCgroup,
    is_system_code, own_frame,
};
use foldhash::HashMap;
use std::sync::Arc;

/// The name of the frame that stands for the missing outer frames of a stack.
const INCOMPLETE_MARKER: &str = "[incomplete]";
/// The name of the frame that stands for the frames that the [`Limits`] left out.
const OVERFLOW_MARKER: &str = "[too many stacks]";

/// The sizes of a profile from which on new stacks are shortened.
///
/// A shortened stack keeps its innermost frame, so each function's own weight stays exact. Such
/// stacks make a profile grow no more than those of a report without stacks do.
#[derive(Clone, Copy)]
pub struct Limits {
    /// From here on, a new stack keeps only those of its outer frames that are known already.
    pub nodes_for_whole_stacks: usize,
    /// From either of these on, it keeps no outer frame.
    pub nodes: usize,
    pub entries: usize,
}

impl Default for Limits {
    /// Returns limits with which `report -g` stays below 256 MiB.
    fn default() -> Self {
        Self { nodes_for_whole_stacks: 4_500_000, nodes: 5_000_000, entries: 1_250_000 }
    }
}

/// The result of [`aggregate`]. The profile's events are those of the summary, in the same order.
pub struct Aggregated {
    pub profile: Profile,
    pub summary: ScanSummary,
}

/// Scans `inputs`, and adds up the samples that `filter` accepts.
pub fn aggregate(inputs: &Inputs, filter: &Filter, grouping: Grouping) -> Result<Aggregated> {
    let (aggregator, summary) =
        scan_for(inputs, filter, &grouping, || Aggregator::new(grouping.clone()))?;
    Ok(aggregator.finish_scan(summary))
}

/// Scans on all cores, unless `grouping` keeps stacks. To join those costs as much as to build them,
/// and each thread would take the memory of all.
fn scan_for<V: JoinableVisitor>(
    inputs: &Inputs,
    filter: &Filter,
    grouping: &Grouping,
    new_visitor: impl Fn() -> V + Sync,
) -> Result<(V, ScanSummary)> {
    if grouping.stack_detail == StackDetail::Leaf {
        return scan_in_parallel(inputs, filter, new_visitor);
    }
    let mut visitor = new_visitor();
    let summary = scan(inputs, filter, &mut visitor)?;
    Ok((visitor, summary))
}

/// Like [`aggregate`], and also returns the counters of the same workloads. The summary has notices
/// of their throttling and OOM kills.
pub fn aggregate_with_counters(
    inputs: &Inputs,
    filter: &Filter,
    grouping: Grouping,
) -> Result<(Aggregated, Vec<StatsRow>)> {
    let new_visitor = || WithCounters::new(Aggregator::new(grouping.clone()), filter);
    let (visitor, mut summary) = scan_for(inputs, filter, &grouping, new_visitor)?;
    let counters = visitor.counters.finish();
    hardships::add_notices(&counters, &mut summary);
    Ok((visitor.samples.finish_scan(summary), counters))
}

/// The ids of a segment that decide which entry a sample belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
struct SampleIds {
    event: EventId,
    cpu: Option<CpuId>,
    context: ContextId,
    stack: StackId,
}

/// The previous sample. Consecutive samples of a CPU often belong to the same entry.
#[derive(Clone, Copy)]
struct LastSample {
    ids: SampleIds,
    found: FoundEntry,
}

/// The entry that a sample counts for.
#[derive(Clone, Copy)]
struct FoundEntry {
    index: EntryIndex,
    /// Whether its stack lacks some of the sample's frames.
    is_shortened: bool,
}

/// A stack of the profile that has all frames of one of the segment's.
#[derive(Clone, Copy)]
struct KnownStack {
    node: NodeIndex,
    depth: u16,
    /// How many frames of inlined functions it has beside those.
    inlined_depth: u16,
}

/// As much of one of the segment's stacks as the profile has room for.
enum InternedStack {
    Whole(NodeIndex),
    /// Only the outer frames, down to this one.
    Outer(NodeIndex),
}

/// A [`Visitor`] that builds a [`Profile`].
pub struct Aggregator {
    builder: ProfileBuilder,
    limits: Limits,
    groups_by_cpu: bool,
    groups_by_field: bool,
    /// False if all stacks count as empty, since the grouping keeps nothing of them.
    groups_by_stack: bool,
    /// Whether the samples are waits. All of those end in the kernel, so `sym` is further out.
    has_waits: bool,
    /// For a grouping with peaks, each entry's sums of the latest even second and odd second.
    seconds: Vec<[Peak; 2]>,

    // The rest is valid for the current segment only.
    host: HostIndex,
    tasks: IdCache<ContextId, TaskIndex>,
    /// For [`StackDetail::Leaf`]: the stack that consists of one location.
    leaves: IdCache<LocationId, NodeIndex>,
    frames: IdCache<LocationId, FrameIndex>,
    /// For the locations that have inlined functions: all their frames, outermost first.
    expanded_frames: HashMap<LocationId, Arc<[FrameIndex]>>,
    has_inlined: IdCache<LocationId, bool>,
    stacks: IdCache<StackId, KnownStack>,
    /// The same stacks below the [`INCOMPLETE_MARKER`].
    marked_stacks: IdCache<StackId, KnownStack>,
    last_sample: Option<LastSample>,
    /// If only its task and its event decide a sample's entry: the last sample of each task.
    last_of_tasks: Option<IdCache<ContextId, LastSample>>,
}

impl Aggregator {
    /// Creates an aggregator that has seen no sample.
    pub fn new(grouping: Grouping) -> Self {
        Self::with_limits(grouping, Limits::default())
    }

    /// Creates one that shortens stacks at other sizes than the usual ones.
    pub fn with_limits(grouping: Grouping, limits: Limits) -> Self {
        Self {
            limits,
            has_waits: false,
            seconds: Vec::new(),
            host: HostIndex(0),
            groups_by_cpu: grouping.keys.contains(&Key::Cpu),
            groups_by_field: grouping.keys.contains(&Key::Field),
            groups_by_stack: grouping.stack_detail != StackDetail::Leaf || grouping.has_frame_key(),
            builder: ProfileBuilder::new(grouping),
            tasks: IdCache::default(),
            leaves: IdCache::default(),
            frames: IdCache::default(),
            expanded_frames: HashMap::default(),
            has_inlined: IdCache::default(),
            stacks: IdCache::default(),
            marked_stacks: IdCache::default(),
            last_sample: None,
            last_of_tasks: None,
        }
    }

    /// Returns the profile. `events` has the name for each `EventIndex` of the samples.
    pub fn finish(self, events: Vec<Arc<str>>) -> Profile {
        self.builder.finish(events)
    }

    /// Returns the profile of the scan that gave `summary`, and adds to that what it left out.
    pub fn finish_scan(self, mut summary: ScanSummary) -> Aggregated {
        let profile = self.finish(summary.event_names());
        if let Some(notice) = profile.overflow_notice() {
            summary.add_notice(notice);
        }
        Aggregated { profile, summary }
    }

    /// Returns the number of its nodes and entries, which is what its memory follows.
    #[cfg(feature = "export")]
    pub fn size(&self) -> usize {
        self.builder.node_count() + self.builder.entry_count()
    }

    /// Appends samples that the caller has already added up, as an entry of their own.
    ///
    /// It is not joined with an equal entry, has no CPU and no timeline, and its stack gets no
    /// marker. [`Visitor::begin_segment`] must have been called for `segment`.
    #[cfg(feature = "export")]
    pub fn append_entry(
        &mut self,
        segment: &Segment,
        event: EventIndex,
        context: ContextId,
        stack: StackId,
        weight: Weight,
    ) {
        let task = self.task(segment, context);
        // A segment has fewer stacks than the limits allow.
        let (InternedStack::Whole(stack) | InternedStack::Outer(stack)) =
            self.intern_stack(segment, stack, false);
        let key = EntryKey { host: self.host, event, task, cpu: None, stack };
        let entry = self.builder.append_entry(key);
        self.builder.add_weight(entry, weight);
    }

    /// Adds a sample, and returns the position of its entry in the profile.
    #[inline(always)]
    pub fn add(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> usize {
        let ids = SampleIds {
            event: sample.event,
            cpu: sample.cpu.filter(|_| self.groups_by_cpu),
            context: sample.encoded.context,
            stack: if self.groups_by_stack { sample.encoded.stack } else { StackId::default() },
        };
        let last = match &self.last_of_tasks {
            Some(by_task) => by_task.get(segment, ids.context),
            None => self.last_sample,
        };
        let found = match last {
            Some(last) if last.ids == ids && !self.groups_by_field => last.found,
            _ => {
                let found = self.find_entry(segment, sample);
                if let Some(by_task) = &mut self.last_of_tasks {
                    by_task.insert(segment, ids.context, LastSample { ids, found });
                }
                found
            }
        };
        self.last_sample = Some(LastSample { ids, found });
        self.builder.add_sample(found.index, sample.wall_time, sample.weight());
        if self.builder.grouping().has_peaks && segment.thinning().is_none() {
            self.add_to_second(found.index, sample);
        }
        self.builder.add_shortened(if found.is_shortened { sample.count } else { 0 });
        found.index.0 as usize
    }

    /// Adds a whole sample to its second. A chunk has samples of two, and they come CPU by CPU.
    fn add_to_second(&mut self, entry: EntryIndex, sample: &SampleRef<'_>) {
        const SECOND_NS: i64 = 1_000_000_000;
        let number = sample.wall_time.0 / SECOND_NS;
        let start = UnixNs(number * SECOND_NS);
        self.seconds.resize(self.builder.entry_count(), Default::default());
        let second = &mut self.seconds[entry.0 as usize][number as usize & 1];
        let before = if second.start == start { second.period } else { 0 };
        *second = Peak::of_second(start, before.saturating_add(sample.encoded.period));
        self.builder.raise_peak(entry, *second);
    }

    #[inline(never)]
    fn find_entry(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> FoundEntry {
        self.has_waits = sample.event == WAITS_EVENT;
        let mut key = EntryKey {
            host: self.host,
            event: sample.event_index,
            task: match self.groups_by_field {
                true => intern_task_with_fields(&mut self.builder, segment, sample),
                false => self.task(segment, sample.encoded.context),
            },
            cpu: if self.groups_by_cpu { sample.cpu } else { None },
            stack: NodeIndex::ROOT,
        };
        if self.builder.grouping().stack_detail != StackDetail::Leaf {
            return self.find_entry_with_stack(segment, sample, key);
        }
        if self.groups_by_stack {
            let stack = sample.encoded.stack;
            let leaf = if self.has_waits { own_frame(segment, stack) } else { segment.leaf(stack) };
            key.stack = self.leaf_stack(segment, leaf);
        }
        FoundEntry { index: self.builder.entry(key), is_shortened: false }
    }

    /// Returns the entry that has `key`, and as much of the sample's stack as there is room for.
    fn find_entry_with_stack(
        &mut self,
        segment: &Segment,
        sample: &SampleRef<'_>,
        key: EntryKey,
    ) -> FoundEntry {
        let stack = sample.encoded.stack;
        let has_room = self.builder.entry_count() < self.limits.entries;
        let outer = match self.intern_stack(segment, stack, sample.has_incomplete_stack) {
            InternedStack::Whole(node) => {
                let key = EntryKey { stack: node, ..key };
                let is_empty = segment.stack_node(stack).is_none();
                if has_room || is_empty || self.builder.find_entry(key).is_some() {
                    return FoundEntry { index: self.builder.entry(key), is_shortened: false };
                }
                NodeIndex::ROOT
            }
            InternedStack::Outer(node)
                if has_room && self.builder.node_count() < self.limits.nodes =>
            {
                node
            }
            InternedStack::Outer(_) => NodeIndex::ROOT,
        };
        let caller = intern_marker(&mut self.builder, outer, OVERFLOW_MARKER);
        let frame = self.frame(segment, segment.leaf(stack));
        let stack = self.builder.node(Node { caller, frame });
        FoundEntry { index: self.builder.entry(EntryKey { stack, ..key }), is_shortened: true }
    }

    fn frame(&mut self, segment: &Segment, location: LocationId) -> FrameIndex {
        self.frames.get_or_insert_with(segment, location, || {
            let counts_for_caller = self.has_waits && is_system_code(segment, location);
            intern_frame(&mut self.builder, segment, location, counts_for_caller)
        })
    }

    /// Returns the frames at a location, outermost first, if inlined functions make them several.
    fn expanded_frames(
        &mut self,
        segment: &Segment,
        location: LocationId,
    ) -> Option<Arc<[FrameIndex]>> {
        if !segment.has_sources() || self.has_inlined.get(segment, location) == Some(false) {
            return None;
        }
        if self.has_waits && is_system_code(segment, location) {
            return None;
        }
        if let Some(frames) = self.expanded_frames.get(&location) {
            return Some(frames.clone());
        }
        let frames = intern_inlined_frames(&mut self.builder, segment, location);
        self.has_inlined.insert(segment, location, frames.is_some());
        self.expanded_frames.extend(frames.clone().map(|frames| (location, frames)));
        frames
    }

    #[inline]
    fn task(&mut self, segment: &Segment, context: ContextId) -> TaskIndex {
        self.tasks.get_or_insert_with(segment, context, || {
            intern_task(&mut self.builder, segment, context)
        })
    }

    /// Returns the stack whose only frame is at `location`.
    #[inline]
    fn leaf_stack(&mut self, segment: &Segment, location: LocationId) -> NodeIndex {
        self.leaves.get_or_insert_with(segment, location, || {
            let frame = intern_frame(&mut self.builder, segment, location, false);
            self.builder.node(Node { caller: NodeIndex::ROOT, frame })
        })
    }

    /// Adds a stack with all its frames, below the [`INCOMPLETE_MARKER`] if it `is_marked`.
    fn intern_stack(
        &mut self,
        segment: &Segment,
        stack: StackId,
        is_marked: bool,
    ) -> InternedStack {
        // Walk outwards, to the first caller that is known or to the end of the stack.
        let mut new_stacks = Vec::new();
        let mut current = stack;
        let mut caller = loop {
            if let Some(known) = self.known_stacks(is_marked).get(segment, current)
                && usize::from(known.depth) + new_stacks.len() <= MAX_STACK_DEPTH
            {
                break known;
            }
            match segment.stack_node(current) {
                Some(node) if new_stacks.len() < MAX_STACK_DEPTH => {
                    new_stacks.push(current);
                    current = node.caller;
                }
                _ if is_marked => {
                    let node = intern_marker(&mut self.builder, NodeIndex::ROOT, INCOMPLETE_MARKER);
                    break KnownStack { node, depth: 0, inlined_depth: 0 };
                }
                _ => break KnownStack { node: NodeIndex::ROOT, depth: 0, inlined_depth: 0 },
            }
        };

        // Walk back inwards, and add a node for each frame.
        for &new_stack in new_stacks.iter().rev() {
            let location = segment.leaf(new_stack);
            let has_room = usize::from(caller.inlined_depth) < MAX_STACK_DEPTH;
            let expanded = if has_room { self.expanded_frames(segment, location) } else { None };
            let frames = match &expanded {
                Some(frames) => &**frames,
                None => &[self.frame(segment, location)],
            };
            let mut inner = caller.node;
            for &frame in frames {
                let node = Node { caller: inner, frame };
                if self.builder.node_count() >= self.limits.nodes_for_whole_stacks
                    && self.builder.find_node(node).is_none()
                {
                    return InternedStack::Outer(caller.node);
                }
                inner = self.builder.node(node);
            }
            let inlined_depth = caller.inlined_depth + (frames.len() - 1) as u16;
            caller = KnownStack { node: inner, depth: caller.depth + 1, inlined_depth };
            self.known_stacks(is_marked).insert(segment, new_stack, caller);
        }
        InternedStack::Whole(caller.node)
    }

    fn known_stacks(&mut self, is_marked: bool) -> &mut IdCache<StackId, KnownStack> {
        if is_marked { &mut self.marked_stacks } else { &mut self.stacks }
    }
}

impl JoinableVisitor for Aggregator {
    fn join(&mut self, later: Self, events: &[EventIndex]) {
        self.builder.add_profile(&later.finish(Vec::new()), events);
    }
}

impl Visitor for Aggregator {
    fn detail(&self, _: &SegmentIndex) -> Detail {
        let grouping = self.builder.grouping();
        if grouping.is_by_workload() {
            Detail::Workloads { counts_incomplete: grouping.counts_incomplete }
        } else if self.groups_by_stack || grouping.counts_incomplete {
            Detail::Stacks
        } else {
            Detail::Tasks
        }
    }

    fn on_peak(&mut self, header: &ChunkHeader, peak: PeakSecond) {
        if let Some(last) = self.last_sample {
            let start = peak.start.to_unix(header.wall_offset);
            self.builder.raise_peak(last.found.index, Peak::of_second(start, peak.period));
        }
    }

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.last_sample = None;
        self.host = self.builder.host(segment.host());
        self.tasks.reset(segment);
        if !self.groups_by_stack && !self.groups_by_cpu {
            self.last_of_tasks.get_or_insert_default().reset(segment);
        }
        if self.builder.grouping().stack_detail != StackDetail::Leaf {
            self.frames.reset(segment);
            self.expanded_frames.clear();
            self.has_inlined.reset(segment);
            self.stacks.reset(segment);
            self.marked_stacks.reset(segment);
        } else if self.groups_by_stack {
            self.leaves.reset(segment);
        }
        Ok(())
    }

    #[inline(always)]
    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        self.add(segment, sample);
        Ok(())
    }
}

/// Returns the profile's task for one of the segment's contexts.
fn intern_task(builder: &mut ProfileBuilder, segment: &Segment, context: ContextId) -> TaskIndex {
    let task = TaskOrCgroup::Task(segment.context(context));
    let values = builder.grouping().keys.iter().map(|key| key.task_value(segment, task)).collect();
    builder.task(values)
}

/// Returns the profile's task for a sample, with the values of its tracepoint's fields.
fn intern_task_with_fields(
    builder: &mut ProfileBuilder,
    segment: &Segment,
    sample: &SampleRef<'_>,
) -> TaskIndex {
    let keys = &builder.grouping().keys;
    let task = TaskOrCgroup::Task(segment.context(sample.encoded.context));
    let mut values: Vec<_> = keys.iter().map(|key| key.task_value(segment, task)).collect();
    let fields =
        segment.tracepoint_fields(sample.event, sample.encoded.payload).unwrap_or_default();
    for (index, name) in keys.fields() {
        let field = fields.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        values[index] = field.and_then(|(_, value)| value.to_text()).map(Arc::from);
    }
    builder.task(values.into())
}

/// Returns the profile's frame for one of the segment's locations.
fn intern_frame(
    builder: &mut ProfileBuilder,
    segment: &Segment,
    location: LocationId,
    counts_for_caller: bool,
) -> FrameIndex {
    let mut code = CodeIndex::UNKNOWN;
    if builder.grouping().has_frame_key() {
        let is_joined = builder.grouping().joins_jit_code
            && segment.binary_at(location).is_some_and(|binary| binary.kind == BinaryKind::JIT);
        let value_of = |&key: &Key| match key.frame_value(segment, location) {
            Some(_) if key == Key::Address && is_joined => Some("[jit]".into()),
            value => value,
        };
        code = builder.code(builder.grouping().keys.iter().map(value_of).collect());
    }
    let frame = describe_frame(builder.grouping().stack_detail, code, segment, location);
    builder.frame(Frame { counts_for_caller, ..frame })
}

/// Returns the frames of a location's function and of those inlined into it, outermost first, or
/// `None` if the location is one frame.
///
/// An inlined function has its own `sym`, and so its own total. But beside a source key it has that
/// of the function that holds it, since the rows are then lines of that function.
fn intern_inlined_frames(
    builder: &mut ProfileBuilder,
    segment: &Segment,
    location: LocationId,
) -> Option<Arc<[FrameIndex]>> {
    let grouping = builder.grouping().clone();
    #[cfg(feature = "export")]
    if grouping.stack_detail == StackDetail::Locations {
        return None;
    }
    let source = segment.source(location);
    if source.inlined.is_empty() {
        return None;
    }
    let counts_for_caller = !grouping.has_source_key();
    let code_at =
        |builder: &mut ProfileBuilder, position: &SourcePosition, name: Option<&Arc<str>>| {
            let value_of = |&key: &Key| match key {
                Key::Sym if name.is_some() => name.cloned(),
                Key::Address if name.is_some() => None,
                _ if key.is_source_key() => key.source_value(position),
                _ => key.frame_value(segment, location),
            };
            builder.code(grouping.keys.iter().map(value_of).collect())
        };
    let code = code_at(builder, &source.outer, None);
    let mut frames =
        vec![builder.frame(describe_frame(grouping.stack_detail, code, segment, location))];
    for inlined in source.inlined.iter().rev() {
        let code = code_at(builder, &inlined.position, counts_for_caller.then_some(&inlined.name));
        let name = Some(inlined.name.clone());
        frames.push(builder.frame(Frame { code, name, location: None, counts_for_caller }));
    }
    Some(frames.into())
}

/// Returns the frame of the function at a location, with as much as `detail` keeps of it.
fn describe_frame(
    detail: StackDetail,
    code: CodeIndex,
    segment: &Segment,
    location: LocationId,
) -> Frame {
    let unnamed = Frame { code, name: None, location: None, counts_for_caller: false };
    match detail {
        StackDetail::Leaf => unnamed,
        StackDetail::Functions => Frame { name: Some(segment.frame_name(location)), ..unnamed },
        #[cfg(feature = "export")]
        StackDetail::ByBinary => Frame { name: Some(name_by_binary(segment, location)), ..unnamed },
        #[cfg(feature = "export")]
        StackDetail::Locations => Frame {
            name: segment.function_name(location),
            location: Some(Box::new(frame_location(segment, location))),
            ..unnamed
        },
    }
}

/// Returns the stack that has a marker frame called `name` below `caller`.
fn intern_marker(builder: &mut ProfileBuilder, caller: NodeIndex, name: &str) -> NodeIndex {
    let name = Some(name.into());
    let marker = Frame { code: CodeIndex::UNKNOWN, name, location: None, counts_for_caller: false };
    let frame = builder.frame(marker);
    builder.node(Node { caller, frame })
}

/// Returns a frame's name for [`StackDetail::ByBinary`].
#[cfg(feature = "export")]
fn name_by_binary(segment: &Segment, location: LocationId) -> Arc<str> {
    let Some(binary) = segment.binary_at(location) else { return "[unknown]".into() };
    let suffix = match binary.kind {
        BinaryKind::KERNEL => "_[k]",
        BinaryKind::JIT | BinaryKind::MANAGED => "_[j]",
        _ => "",
    };
    match segment.function_name(location) {
        Some(function) => format!("{function}{suffix}").into(),
        None => {
            let dso = segment.dso(location).unwrap_or_default();
            format!("[{}]{suffix}", dso.trim_matches(['[', ']'])).into()
        }
    }
}

/// Returns a frame's binary and offset for [`StackDetail::Locations`].
#[cfg(feature = "export")]
fn frame_location(segment: &Segment, location: LocationId) -> FrameLocation {
    FrameLocation {
        binary: segment.binary_at(location).map(|binary| BinaryIdentity::new(segment, binary)),
        offset: segment.offset(location).unwrap_or(0),
        source: segment.source(location),
    }
}
