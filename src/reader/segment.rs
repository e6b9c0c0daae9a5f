//! [`Segment`], which answers what the ids in one segment's samples stand for.
//!
//! Damage can take any definition. So every lookup has an answer for an id that is not defined:
//! `None`, an empty list, or a placeholder.

use super::id_cache::IndexedId;
use super::namespace_ordinals::NamespaceOrdinals;
use super::source_lines::{LocationSource, SourceTextCache};
use super::symbols::{self, SymbolCache};
use super::tracepoint::{TracepointFields, TracepointFormat};
use super::{FrameView, HostName, WorkloadLabels};
#[cfg(feature = "export")]
use crate::format::Function;
#[cfg(feature = "export")]
use crate::format::records::BinaryDetails;
use crate::format::records::{
    Binary, BinaryKind, CallGraphKind, Cgroup, EventInfo, LineError, SegmentHeader, SymbolError,
    TaskContext,
};
use crate::format::{
    BinaryId, CgroupId, ChunkHeader, CommId, ContextId, Dictionary, FunctionIndex, Location,
    LocationId, NamespaceSetId, RunId, SegmentId, SegmentIndex, StackId, StackNode, Thinning,
    UnnamedCode, WAITS_EVENT, WaitContext, WaitContextId,
};
use crate::model::{
    ContainerMetadata, EventId, MonotonicNs, Namespace, NamespaceKind, TimeSpan, UnixNs, WallOffset,
};
use crate::util::text;
use foldhash::HashMap;
use std::cell::OnceCell;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// The most frames of one stack that are read. Only a forged file has deeper stacks.
pub const MAX_STACK_DEPTH: usize = 1024;

/// The task of a sample whose context is not defined.
static UNKNOWN_TASK: TaskContext = TaskContext {
    id: ContextId(0),
    pid: None,
    tid_delta: None,
    comm: CommId(0),
    namespaces: NamespaceSetId(0),
    cgroup: CgroupId::UNKNOWN,
    is_kernel_thread: false,
    parent: CommId(0),
};

/// The event as whose samples waits are read.
static WAITS: LazyLock<EventInfo> = LazyLock::new(|| EventInfo {
    id: WAITS_EVENT,
    name: "waits".into(),
    perf_type: u32::MAX,
    call_graph: CallGraphKind::DWARF,
    ..EventInfo::default()
});

/// Something that has labels, and that a filter can match.
///
/// A cgroup is asked about by itself where it matters even if none of its tasks was sampled.
#[derive(Clone, Copy, Debug)]
pub enum TaskOrCgroup<'a> {
    Task(&'a TaskContext),
    Cgroup(CgroupId),
}

impl<'a> TaskOrCgroup<'a> {
    /// Returns the task, if it is one.
    pub fn task(self) -> Option<&'a TaskContext> {
        match self {
            Self::Task(task) => Some(task),
            Self::Cgroup(_) => None,
        }
    }

    /// Returns the task's cgroup, or the cgroup itself.
    pub fn cgroup(self) -> CgroupId {
        match self {
            Self::Task(task) => task.cgroup,
            Self::Cgroup(id) => id,
        }
    }
}

/// The definitions of one segment, with the names that are worked out from them on first use.
pub struct Segment {
    id: SegmentId,
    header: SegmentHeader,
    host: HostName,
    span: TimeSpan<MonotonicNs>,
    wall_offset: WallOffset,
    dictionary: Dictionary,
    ordinals_of_inputs: Arc<NamespaceOrdinals>,
    namespace_ordinals: OnceCell<HashMap<Namespace, u32>>,
    /// Indexed like `Dictionary::cgroups`.
    cgroup_labels: Vec<OnceCell<Arc<WorkloadLabels>>>,
    tracepoint_formats: OnceCell<HashMap<EventId, TracepointFormat>>,
    symbols: SymbolCache,
    source_text: SourceTextCache,
}

// The segment itself, and its events.
impl Segment {
    pub(super) fn new(
        index: &SegmentIndex,
        mut dictionary: Dictionary,
        view: FrameView,
        ordinals_of_inputs: Arc<NamespaceOrdinals>,
    ) -> Self {
        let managed_statuses = view.apply(&mut dictionary);
        let header = dictionary.header.clone().unwrap_or_else(|| SegmentHeader {
            run: RunId(index.id().0),
            has_wall_clock: true,
            ..SegmentHeader::default()
        });
        Self {
            id: index.id(),
            host: (!header.is_missing()).then(|| header.host.as_str().into()),
            span: TimeSpan::new(index.first().span.from, index.last().span.to),
            wall_offset: index.first().wall_offset,
            ordinals_of_inputs,
            namespace_ordinals: OnceCell::new(),
            cgroup_labels: vec![OnceCell::new(); dictionary.cgroups.entries().len()],
            tracepoint_formats: OnceCell::new(),
            symbols: SymbolCache::new(&dictionary, managed_statuses),
            source_text: SourceTextCache::default(),
            header,
            dictionary,
        }
    }

    /// Returns the id that its chunks carry.
    pub fn id(&self) -> SegmentId {
        self.id
    }

    /// Returns the host and the run that it is from. See [`SegmentHeader::is_missing`].
    pub fn header(&self) -> &SegmentHeader {
        &self.header
    }

    /// Returns the name of its host.
    pub fn host(&self) -> &HostName {
        &self.host
    }

    /// Returns the time at which it starts.
    pub fn start(&self) -> MonotonicNs {
        self.span.from
    }

    /// Returns the time at which it ends.
    pub fn end(&self) -> MonotonicNs {
        self.span.to
    }

    /// Returns its definitions as they were decoded, for a copy of them.
    pub fn dictionary(&self) -> &Dictionary {
        &self.dictionary
    }

    /// Returns the wall offset at its start. A later chunk has another if the clock was set.
    pub fn wall_offset(&self) -> WallOffset {
        self.wall_offset
    }

    /// Returns a time in one of its definitions on the wall clock.
    pub fn to_unix(&self, time: MonotonicNs) -> UnixNs {
        time.to_unix(self.wall_offset)
    }

    /// Returns the events that were sampled.
    pub fn events(&self) -> &[EventInfo] {
        self.dictionary.events.entries()
    }

    /// Returns the event with this id.
    pub fn event(&self, id: EventId) -> Option<&EventInfo> {
        if id == WAITS_EVENT { Some(&WAITS) } else { self.dictionary.events.get(id) }
    }

    /// Returns the time between two readings of the counters, if they were read.
    pub fn stats_interval(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.dictionary.observing?.stats_interval_ns))
            .filter(|it| !it.is_zero())
    }

    /// Returns how it was thinned, unless its samples are whole.
    #[inline]
    pub fn thinning(&self) -> Option<Thinning> {
        self.dictionary.thinning
    }

    /// Returns the part of a data chunk's time that its samples are of. A thinned chunk can start
    /// before its step, with a gap or a loss.
    pub fn span_of_step(&self, header: &ChunkHeader) -> TimeSpan<UnixNs> {
        let span = header.wall_span();
        let Some(thinning) = self.thinning() else { return span };
        let step_start = (span.to - Duration::from_nanos(1)).round_down_to(thinning.step());
        TimeSpan::new(span.from.max(step_start), span.to)
    }

    /// Returns the middle of that, which is the time of a thinned chunk's totals.
    pub fn time_of_step(&self, header: &ChunkHeader) -> UnixNs {
        let span = self.span_of_step(header);
        span.from + span.duration() / 2
    }

    /// Returns whether waits were recorded.
    pub fn has_waits(&self) -> bool {
        self.dictionary.observing.is_some_and(|observing| observing.has_waits)
    }

    /// Returns an event's name, or `[unknown event N]`.
    pub fn event_name(&self, id: EventId) -> Arc<str> {
        match self.event(id) {
            Some(event) => event.name.as_str().into(),
            None => format!("[unknown event {id}]").into(),
        }
    }

    /// Returns whether an event's samples have more than their innermost frame.
    pub fn has_stacks(&self, id: EventId) -> bool {
        self.event(id).is_some_and(EventInfo::has_stacks)
    }

    /// Returns the fields in a sample's payload, or `None` if its event is no tracepoint.
    pub fn tracepoint_fields(&self, id: EventId, payload: &[u8]) -> Option<TracepointFields<'_>> {
        let formats = self.tracepoint_formats.get_or_init(|| {
            self.events()
                .iter()
                .filter_map(|event| Some((event.id, TracepointFormat::parse(&event.format)?)))
                .collect()
        });
        Some(formats.get(&id)?.decode(payload))
    }
}

// Tasks, cgroups and namespaces.
impl Segment {
    /// Returns every state of a task that the segment defines.
    pub fn contexts(&self) -> &[TaskContext] {
        self.dictionary.contexts.entries()
    }

    /// Returns the task that a sample's context id stands for. All of it may be unknown.
    pub fn context(&self, id: ContextId) -> &TaskContext {
        self.dictionary.contexts.get(id).unwrap_or(&UNKNOWN_TASK)
    }

    /// Returns what the thread of a context waits for, if that is the context of a wait.
    pub fn wait(&self, id: ContextId) -> Option<&WaitContext> {
        self.dictionary.wait_contexts.get(WaitContextId::of_context(id)?)
    }

    /// Returns the workload of a context.
    pub fn workload_of(&self, id: ContextId) -> Option<Arc<str>> {
        self.labels(TaskOrCgroup::Task(self.context(id))).workload.clone()
    }

    /// Returns the exit status of the first process in a cgroup, if that is known.
    pub fn exit_status(&self, id: CgroupId) -> Option<u8> {
        self.dictionary.exit_statuses.get(&id).copied()
    }

    /// Returns a command name as the kernel gave it.
    pub fn comm_bytes(&self, id: CommId) -> Option<&[u8]> {
        Some(&self.dictionary.comms.get(id)?.name)
    }

    /// Returns a command name as text.
    pub fn comm(&self, id: CommId) -> Option<Arc<str>> {
        Some(text::from_bytes(self.comm_bytes(id)?).into())
    }

    /// Returns every cgroup that the segment defines, whether it was sampled or not.
    pub fn cgroups(&self) -> &[Cgroup] {
        self.dictionary.cgroups.entries()
    }

    /// Returns the cgroup with this id.
    pub fn cgroup(&self, id: CgroupId) -> Option<&Cgroup> {
        self.dictionary.cgroups.get(id)
    }

    /// Returns a cgroup's path from the root of the hierarchy.
    pub fn cgroup_path(&self, id: CgroupId) -> Option<Arc<str>> {
        Some(text::from_bytes(self.cgroup(id)?.path.as_ref()?).into())
    }

    /// Returns a cgroup, its parent and so on. In a forged file this may never end.
    pub fn cgroup_and_ancestors(&self, id: CgroupId) -> impl Iterator<Item = &Cgroup> {
        std::iter::successors(self.cgroup(id), |cgroup| self.cgroup(cgroup.parent))
    }

    /// Returns when a cgroup was removed, if that was noticed during the segment.
    pub fn removal_time(&self, id: CgroupId) -> Option<MonotonicNs> {
        self.dictionary.removal_times.get(&id).copied()
    }

    /// Returns what the runtime's files said of the container whose root is this cgroup.
    pub fn container(&self, root_cgroup: CgroupId) -> Option<&ContainerMetadata> {
        self.dictionary.containers.get(&root_cgroup)
    }

    /// Returns the container, pod and systemd unit that a task or a cgroup belongs to.
    pub fn labels(&self, subject: TaskOrCgroup<'_>) -> Arc<WorkloadLabels> {
        if let Some(name) = subject.task().and_then(|it| self.dictionary.context_names.get(&it.id))
        {
            return Arc::new(WorkloadLabels::of_name(name.clone()));
        }
        let cgroup = subject.cgroup();
        let Some(index) = self.dictionary.cgroups.index(cgroup) else { return Arc::default() };
        let labels = self.cgroup_labels[index]
            .get_or_init(|| Arc::new(WorkloadLabels::of_cgroup(self, cgroup)));
        match subject.task().and_then(|task| labels.of_namespace_container(self, task)) {
            Some(task_labels) => Arc::new(task_labels),
            None => labels.clone(),
        }
    }

    /// Returns the members of a set of namespaces, ordered by kind.
    pub fn namespaces(&self, set: NamespaceSetId) -> &[Namespace] {
        self.dictionary.namespace_sets.get(set).map_or(&[], |set| &set.members)
    }

    /// Returns a task's namespaces, ordered by kind. A cgroup has none.
    pub fn namespaces_of(&self, subject: TaskOrCgroup<'_>) -> &[Namespace] {
        subject.task().map_or(&[], |task| self.namespaces(task.namespaces))
    }

    /// Returns the members of a set that are not the host's.
    ///
    /// The time namespace is left out, since it is not always known.
    pub fn own_namespaces(&self, set: NamespaceSetId) -> impl Iterator<Item = &Namespace> {
        self.namespaces(set).iter().filter(|namespace| {
            let differs =
                |host: &Namespace| host.kind == namespace.kind && host.inode != namespace.inode;
            namespace.kind != NamespaceKind::TIME && self.header.host_namespaces.iter().any(differs)
        })
    }

    /// Returns 1 for the first namespace that had its inode, 2 for the next, and so on.
    pub fn namespace_ordinal(&self, namespace: &Namespace) -> u32 {
        if self.dictionary.cut.is_some() {
            return self.dictionary.namespace_ordinals.get(namespace).copied().unwrap_or(1);
        }
        let ordinals = self.namespace_ordinals.get_or_init(|| {
            self.ordinals_of_inputs.of_segment(&self.header, &self.dictionary, self.span.to)
        });
        ordinals.get(namespace).copied().unwrap_or(1)
    }

    /// Returns nothing for the first namespace that had its inode, and then `#2`, `#3` and so on.
    pub fn reuse_suffix(&self, namespace: &Namespace) -> String {
        match self.namespace_ordinal(namespace) {
            0 | 1 => String::new(),
            ordinal => format!("#{ordinal}"),
        }
    }

    /// Returns a namespace as reports show it: its inode and its [`Self::reuse_suffix`].
    pub fn namespace_label(&self, namespace: &Namespace) -> String {
        format!("{}{}", namespace.inode, self.reuse_suffix(namespace))
    }
}

// Stacks, binaries and functions.
impl Segment {
    /// Returns a stack's innermost frame and the stack of its caller, or `None` if it is empty.
    #[inline]
    pub fn stack_node(&self, stack: StackId) -> Option<StackNode> {
        self.dictionary.stacks.get(stack).copied()
    }

    /// Returns the locations of a stack's frames, innermost first.
    pub fn frames(&self, stack: StackId) -> impl Iterator<Item = LocationId> {
        std::iter::successors(self.stack_node(stack), |node| self.stack_node(node.caller))
            .take(MAX_STACK_DEPTH)
            .map(|node| node.location)
    }

    /// Returns the location of a stack's innermost frame, which is the code that was running.
    #[inline]
    pub fn leaf(&self, stack: StackId) -> LocationId {
        self.stack_node(stack).map_or(LocationId::UNKNOWN, |node| node.location)
    }

    /// Returns whether a stack of the task `context` reaches the start of its thread.
    #[inline]
    pub fn is_complete(&self, stack: StackId, context: ContextId) -> bool {
        self.stack_facts(stack, context).truncation.is_none()
    }

    /// Returns what holds for a stack of the task `context` as a whole.
    #[inline]
    pub fn stack_facts(&self, stack: StackId, context: ContextId) -> symbols::StackFacts {
        let is_main_thread = || self.context(context).tid_delta == Some(0);
        self.symbols.stack_facts(&self.dictionary, stack).for_thread(is_main_thread)
    }

    /// Returns the location with this id.
    pub fn location(&self, id: LocationId) -> Option<Location> {
        self.dictionary.locations.get(id).copied()
    }

    /// Returns a location's offset in its binary's file. For the kernel, JIT code and unknown
    /// mappings it returns the address.
    pub fn offset(&self, location: LocationId) -> Option<u64> {
        let stored = self.location(location)?.offset;
        match self.binary_at(location) {
            Some(Binary { kind: BinaryKind::KERNEL, .. }) => Some(!stored),
            _ => Some(stored),
        }
    }

    /// Returns every binary that the segment defines.
    #[cfg(feature = "export")]
    pub fn binaries(&self) -> &[Binary] {
        self.dictionary.binaries.entries()
    }

    /// Returns the binary with this id.
    pub fn binary(&self, id: BinaryId) -> Option<&Binary> {
        self.dictionary.binaries.get(id)
    }

    /// Returns the binary that a location is in.
    pub fn binary_at(&self, location: LocationId) -> Option<&Binary> {
        symbols::binary_at(&self.dictionary, location)
    }

    /// Returns a binary's build id and load segments, if the recorder got to read it.
    #[cfg(feature = "export")]
    pub fn binary_details(&self, id: BinaryId) -> Option<&BinaryDetails> {
        self.dictionary.binary_details.get(&id)
    }

    /// Returns the file name of the binary that a location is in, as perf shows it.
    pub fn dso(&self, location: LocationId) -> Option<Arc<str>> {
        symbols::dso_at(&self.dictionary, location)
    }

    /// Returns the function at a location, or the reason why it has none.
    #[inline]
    pub fn function_index(&self, location: LocationId) -> Result<FunctionIndex, SymbolError> {
        self.symbols.function_index(&self.dictionary, location)
    }

    /// Returns the range and the raw symbol of a function that [`Self::function_index`] found.
    #[cfg(feature = "export")]
    pub fn function(&self, index: FunctionIndex) -> &Function {
        self.dictionary.functions.get(index)
    }

    /// Returns the name of the function at a location as its binary spells it.
    pub fn symbol(&self, location: LocationId) -> Option<&[u8]> {
        Some(&self.dictionary.functions.get(self.function_index(location).ok()?).name)
    }

    /// Returns the demangled name of the function at a location.
    pub fn function_name(&self, location: LocationId) -> Option<Arc<str>> {
        self.symbols.function_name(&self.dictionary, location)
    }

    /// Returns `BINARY+0xOFFSET` for a location without a name, and `None` for one with.
    ///
    /// The offset is the start of the function, if that is known. JIT code has its pid instead.
    pub fn unnamed_address(&self, location: LocationId) -> Option<Arc<str>> {
        let error = self.function_index(location).err()?;
        let offset = match self.dictionary.unnamed.find(self.location(location)?) {
            Some(UnnamedCode::JitOf(pid)) => return Some(format!("[jit] pid {pid}").into()),
            Some(UnnamedCode::Function { start, .. }) if error != SymbolError::CHANGED => start,
            _ => self.offset(location)?,
        };
        Some(match self.dso(location) {
            Some(dso) => format!("{dso}+{offset:#x}").into(),
            None => format!("{offset:#x}").into(),
        })
    }

    /// Returns the name of the function at a location, or else its binary and offset.
    pub fn frame_name(&self, location: LocationId) -> Arc<str> {
        self.function_name(location)
            .or_else(|| self.unnamed_address(location))
            .unwrap_or_else(|| "[unknown]".into())
    }
}

// Source lines and inlined functions.
impl Segment {
    /// Returns whether any of its locations has a source line.
    #[inline]
    pub fn has_sources(&self) -> bool {
        !self.dictionary.sources.is_empty()
    }

    /// Returns the source line and the inlined functions at a location.
    pub fn source(&self, location: LocationId) -> LocationSource {
        match self.location(location) {
            Some(location) => self.source_text.source_at(&self.dictionary, location),
            None => LocationSource::default(),
        }
    }

    /// Returns why the recorder may have left out the line of a location that has none.
    pub fn line_error(&self, location: LocationId) -> Option<LineError> {
        let location = self.location(location)?;
        let sources = &self.dictionary.sources;
        sources.error(location.binary).filter(|_| !sources.has(location))
    }
}

macro_rules! impl_indexed_id {
    ($($id:ident in $table:ident),*) => {$(
        impl IndexedId for $id {
            fn count(segment: &Segment) -> usize {
                segment.dictionary.$table.entries().len()
            }

            #[inline]
            fn index(self, segment: &Segment) -> Option<usize> {
                segment.dictionary.$table.index(self)
            }
        }
    )*};
}

impl_indexed_id!(ContextId in contexts, LocationId in locations, StackId in stacks);
