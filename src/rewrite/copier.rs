//! [`SegmentCopier`], which copies tasks and cgroups into a new segment. `code` does so for stacks.
//!
//! A definition is known by its contents, so equal ones of several segments become one.

use super::code::CodeCopier;
use crate::format::records::{
    Cgroup, ContainerExit, ContextName, EventInfo, NamespaceOrdinal, SegmentHeader, TaskContext,
};
use crate::format::{
    CgroupId, CommId, ContextId, ContextKey, EncodedChunks, Encoder, NamespaceSetId, SegmentId,
    StackId, TaskEntry, TaskEvent, WaitContext, WaitContextId,
};
use crate::model::{
    CgroupKey, ContainerMetadata, MonotonicNs, Namespace, NamespaceSetKey, TaskVersion,
};
use crate::reader::Segment;
use foldhash::{HashMap, HashSet};
use std::sync::Arc;

/// Only a forged file has a cgroup with more ancestors, or with a loop of them.
const MAX_CGROUP_DEPTH: usize = 2048;

/// A cgroup as it is in the copy, without its own id.
#[derive(PartialEq, Eq, Hash)]
struct CgroupContents {
    cgroup: Cgroup,
    container: Option<ContainerMetadata>,
}

/// What the copy has defined, by its contents.
#[derive(Default)]
struct Copied {
    namespace_sets: HashMap<Vec<Namespace>, NamespaceSetId>,
    numbered_namespaces: HashSet<Namespace>,
    cgroups: HashMap<CgroupContents, CgroupId>,
    contexts: HashMap<TaskContext, ContextId>,
    named_contexts: HashMap<Arc<str>, ContextId>,
}

/// The ids in the copy, by those of the segment that is being read.
#[derive(Default)]
struct SourceIds {
    cgroups: HashMap<CgroupId, CgroupId>,
    contexts: HashMap<ContextId, ContextId>,
}

/// The writer of one segment whose definitions come from others.
#[derive(Default)]
pub struct SegmentCopier {
    /// Callers add the data to it, and seal through [`Self::seal`].
    pub encoder: Encoder,
    keeps_ordinals: bool,
    copied: Copied,
    source_ids: SourceIds,
    code: CodeCopier,
}

impl SegmentCopier {
    /// Creates one that stores the `#N` that namespaces have among the inputs. A cut lacks the
    /// other namespaces, which that number counts.
    #[cfg(feature = "export")]
    pub fn keeping_ordinals() -> Self {
        Self { keeps_ordinals: true, ..Self::default() }
    }

    /// Starts a segment at `time`, with what `source` has observed. It becomes the current source.
    pub fn begin_copy(
        &mut self,
        source: &Segment,
        id: SegmentId,
        time: MonotonicNs,
        header: &SegmentHeader,
        events: &[EventInfo],
    ) {
        self.encoder.set_wall_offset(source.wall_offset());
        self.encoder.begin_segment(id, time, header, events);
        if let Some(observing) = &source.dictionary().observing {
            self.encoder.define(observing);
        }
        self.copied = Copied::default();
        self.code = CodeCopier::default();
        self.begin_source(source);
    }

    /// Makes `source` the segment that all further calls pass.
    pub fn begin_source(&mut self, source: &Segment) {
        self.source_ids = SourceIds::default();
        self.code.begin_source(source);
    }

    /// Returns what has been added as chunks that end at `time`, with the segment's end if `is_last`.
    pub fn seal(&mut self, time: MonotonicNs, is_last: bool) -> EncodedChunks {
        self.code.define_pending(&mut self.encoder);
        if is_last { self.encoder.close_segment(time) } else { self.encoder.seal(time) }
    }

    /// Copies a stack, with its functions and lines.
    pub fn stack(&mut self, source: &Segment, id: StackId) -> StackId {
        self.code.stack(source, id, &mut self.encoder)
    }

    /// Copies a cgroup, with its ancestors, its container and its end.
    pub fn cgroup(&mut self, source: &Segment, id: CgroupId) -> CgroupId {
        let chain = source.cgroup_and_ancestors(id).take(MAX_CGROUP_DEPTH);
        let new: Vec<&Cgroup> =
            chain.take_while(|cgroup| !self.source_ids.cgroups.contains_key(&cgroup.id)).collect();
        for cgroup in new.into_iter().rev() {
            let copy = self.define_cgroup(source, cgroup);
            self.source_ids.cgroups.insert(cgroup.id, copy);
        }
        self.source_ids.cgroups.get(&id).copied().unwrap_or_default()
    }

    fn define_cgroup(&mut self, source: &Segment, cgroup: &Cgroup) -> CgroupId {
        let parent = self.source_ids.cgroups.get(&cgroup.parent).copied().unwrap_or_default();
        let contents = CgroupContents {
            cgroup: Cgroup { id: CgroupId::UNKNOWN, parent, ..cgroup.clone() },
            container: source.container(cgroup.id).cloned(),
        };
        let key = CgroupKey(self.copied.cgroups.len() as u64);
        let encoder = &mut self.encoder;
        let id = *self.copied.cgroups.entry(contents).or_insert_with_key(|contents| {
            let id = encoder.define_cgroup(key, contents.cgroup.clone());
            if let Some(container) = contents.container.clone() {
                encoder.define_container(id, cgroup.path.as_deref().unwrap_or_default(), container);
            }
            id
        });
        if let Some(time) = source.removal_time(cgroup.id) {
            encoder.define_cgroup_removed(id, time);
        }
        if let Some(status) = source.exit_status(cgroup.id) {
            encoder.define(&ContainerExit { cgroup: id, status });
        }
        id
    }

    /// Copies a task, with its cgroup and its namespaces.
    pub fn context(&mut self, source: &Segment, id: ContextId) -> ContextId {
        if let Some(&copy) = self.source_ids.contexts.get(&id) {
            return copy;
        }
        let Some(task) = source.dictionary().contexts.get(id) else { return ContextId::default() };
        if source.dictionary().context_names.contains_key(&id) {
            return self.workload_name(source, id);
        }
        let contents = TaskContext {
            id: ContextId::default(),
            comm: self.comm(source, task.comm),
            parent: self.comm(source, task.parent),
            namespaces: self.namespace_set(source, task.namespaces),
            cgroup: self.cgroup(source, task.cgroup),
            ..*task
        };
        let key = self.unused_context_key();
        let contexts = self.copied.contexts.entry(contents);
        let copy = *contexts.or_insert_with(|| self.encoder.define_context(key, contents));
        self.source_ids.contexts.insert(id, copy);
        copy
    }

    /// Returns a context that has the name of a task's workload, and nothing else of it.
    pub fn workload_name(&mut self, source: &Segment, id: ContextId) -> ContextId {
        let Some(name) = source.workload_of(id) else { return ContextId::default() };
        let key = self.unused_context_key();
        *self.copied.named_contexts.entry(name).or_insert_with_key(|name| {
            let context = self.encoder.define_context(key, TaskContext::default());
            self.encoder.define(&ContextName { context, name: name.to_string() });
            context
        })
    }

    fn unused_context_key(&self) -> ContextKey {
        let count = self.copied.contexts.len() + self.copied.named_contexts.len();
        ContextKey { task: TaskVersion(count as u64), cgroup: CgroupKey::NONE }
    }

    /// Copies what a thread waits for. Of a blocker or a waker, it keeps only the name unless
    /// `keeps_whole` is true for it.
    pub fn wait_context(
        &mut self,
        source: &Segment,
        id: WaitContextId,
        keeps_whole: impl Fn(ContextId) -> bool,
    ) -> WaitContextId {
        let Some(&wait) = source.wait(id.as_context()) else { return WaitContextId::default() };
        let [blocker, waker] = [wait.blocker, wait.waker].map(|other| match keeps_whole(other) {
            true => self.context(source, other),
            false => self.workload_name(source, other),
        });
        let task = self.context(source, wait.task);
        self.encoder.wait_context(WaitContext { task, blocker, waker, ..wait })
    }

    /// Adds something that happened to a thread.
    #[cfg_attr(not(feature = "export"), expect(dead_code))]
    pub fn add_task_event(&mut self, source: &Segment, mut entry: TaskEntry) {
        match &mut entry.event {
            TaskEvent::Fork { .. } | TaskEvent::Exit => {}
            TaskEvent::Comm { comm } | TaskEvent::Exec { comm } => *comm = self.comm(source, *comm),
            TaskEvent::Namespaces { set } => *set = self.namespace_set(source, *set),
            TaskEvent::Existing { comm, set } => {
                *comm = self.comm(source, *comm);
                *set = self.namespace_set(source, *set);
            }
            TaskEvent::Mmap { binary, .. } => {
                *binary = self.code.binary(source, *binary, &mut self.encoder);
            }
        }
        self.encoder.add_task_event(entry);
    }

    fn comm(&mut self, source: &Segment, id: CommId) -> CommId {
        source.comm_bytes(id).map(|name| self.encoder.comm(name)).unwrap_or_default()
    }

    fn namespace_set(&mut self, source: &Segment, id: NamespaceSetId) -> NamespaceSetId {
        let members = source.namespaces(id);
        if members.is_empty() {
            return NamespaceSetId::default();
        }
        if let Some(&copy) = self.copied.namespace_sets.get(members) {
            return copy;
        }
        for &namespace in members.iter().filter(|_| self.keeps_ordinals) {
            let ordinal = source.namespace_ordinal(&namespace);
            if ordinal > 1 && self.copied.numbered_namespaces.insert(namespace) {
                self.encoder.define(&NamespaceOrdinal { namespace, ordinal });
            }
        }
        let key = NamespaceSetKey(self.copied.namespace_sets.len() as u64);
        let copy = self.encoder.namespace_set(key, members);
        self.copied.namespace_sets.insert(members.into(), copy);
        copy
    }
}
