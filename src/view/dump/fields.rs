//! [`Fields`], what `dump` shows of each type of record. These types are the schema of its JSON.

use crate::format::{
    CgroupId, ContextId, LocationId, NamespaceSetId, StackId, TaskEntry, TaskEvent, TimelineEvent,
};
use crate::model::{CpuId, MonotonicNs, Pid, TaskId, Tid};
use crate::query::stats::Totals;
use crate::query::{Key, KeyValue, OwnedSample, Record, TimedRecord};
use crate::reader::{LocationSource, Segment, SourcePosition, TaskOrCgroup, TracepointFields};
use crate::util::{text, units};
use crate::view::stats::counter_fields;
use crate::view::times::rfc3339;
use indexmap::IndexMap;
use serde::Serialize;
use std::borrow::Cow;
use std::sync::Arc;

/// The inodes of a task's namespaces, by their kinds.
pub type NamespaceFields = IndexMap<String, String>;

/// The fields of one record, beside its type and its time. Other times are in RFC 3339.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Fields<'a> {
    Segment {
        id: String,
        host: Option<&'a str>,
        kernel: Option<&'a str>,
        boot_id: Option<&'a str>,
    },
    Cgroup {
        #[serde(flatten)]
        cgroup: CgroupFields,
        created: Option<String>,
    },
    CgroupRemoved {
        #[serde(flatten)]
        cgroup: CgroupFields,
        exit_status: Option<u8>,
    },
    Fork {
        pid: Pid,
        tid: Tid,
        parent_pid: Option<Pid>,
        parent_tid: Option<Tid>,
    },
    Exit {
        pid: Pid,
        tid: Tid,
    },
    Comm {
        pid: Pid,
        tid: Tid,
        comm: KeyValue,
        exec: bool,
    },
    Namespaces {
        pid: Pid,
        tid: Tid,
        namespaces: NamespaceFields,
    },
    /// A task that the recorder found in /proc.
    Task {
        pid: Pid,
        tid: Tid,
        comm: KeyValue,
        namespaces: NamespaceFields,
    },
    Mmap {
        pid: Pid,
        start: String,
        size: u64,
        offset: String,
        path: Option<Cow<'a, str>>,
    },
    Lost {
        count: u64,
        event: Option<Arc<str>>,
        cause: &'static str,
        cpu: Option<CpuId>,
        from: String,
    },
    Gap {
        cause: &'static str,
        cpu: Option<CpuId>,
        from: String,
    },
    Sample(SampleFields<'a>),
    Counters {
        #[serde(flatten)]
        cgroup: CgroupFields,
        from: String,
        to: String,
        #[serde(flatten)]
        counters: IndexMap<&'static str, Option<serde_json::Number>>,
    },
    OomKill {
        #[serde(flatten)]
        victim: ThreadFields,
        allocator: ThreadFields,
        /// The allocator's.
        #[serde(flatten)]
        stack: StackFields,
    },
    Wait {
        #[serde(flatten)]
        thread: ThreadFields,
        state: KeyValue,
        /// The waiting time that it stands for.
        seconds: f64,
        /// Whether the thread seemed not to have run for seconds.
        long: bool,
        blocker: KeyValue,
        waker: KeyValue,
        #[serde(flatten)]
        stack: StackFields,
    },
}

/// The fields of a thread that has waited, allocated or been killed.
#[derive(Serialize)]
pub struct ThreadFields {
    pub pid: Option<Pid>,
    pub tid: Option<Tid>,
    pub comm: KeyValue,
    pub cgroup: KeyValue,
    pub container: KeyValue,
}

impl ThreadFields {
    fn new(segment: &Segment, context: ContextId) -> Self {
        let task = segment.context(context);
        let value_of = |key: Key| key.task_value(segment, TaskOrCgroup::Task(task));
        Self {
            pid: task.pid,
            tid: task.tid(),
            comm: value_of(Key::Comm),
            cgroup: value_of(Key::Cgroup),
            container: value_of(Key::Container),
        }
    }
}

/// The fields of a stack that is no sample's.
#[derive(Serialize)]
pub struct StackFields {
    /// The innermost frame comes first.
    pub stack: Vec<FrameFields>,
    pub stack_complete: bool,
}

impl StackFields {
    fn new(segment: &Segment, stack: StackId, context: ContextId) -> Self {
        Self {
            stack: segment.frames(stack).map(|it| FrameFields::new(segment, it)).collect(),
            stack_complete: segment.is_complete(stack, context),
        }
    }
}

/// The fields of a cgroup, for its creation and its removal.
#[derive(Serialize)]
pub struct CgroupFields {
    /// The kernel's id.
    pub id: Option<u64>,
    pub cgroup: KeyValue,
    pub container: KeyValue,
    pub image: KeyValue,
}

/// The fields of a sample.
#[derive(Serialize)]
pub struct SampleFields<'a> {
    pub event: Arc<str>,
    pub cpu: Option<CpuId>,
    pub pid: Option<Pid>,
    pub tid: Option<Tid>,
    pub comm: KeyValue,
    pub period: u64,
    /// How many samples it stands for, if it is thinned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    pub cgroup: KeyValue,
    pub container: KeyValue,
    /// Text leaves this and the namespaces out, to keep its lines short.
    pub cgroup_id: KeyValue,
    pub namespaces: NamespaceFields,
    /// Only a tracepoint has these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<TracepointFields<'a>>,
    /// The innermost frame comes first.
    pub stack: Vec<FrameFields>,
    /// Only an event that takes stacks has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack_complete: Option<bool>,
}

/// The fields of one frame of a sample's stack.
#[derive(Serialize)]
pub struct FrameFields {
    pub sym: KeyValue,
    pub dso: KeyValue,
    pub offset: Option<String>,
    /// The place in the function `sym`. With inlined functions, it is the call of the outermost.
    #[serde(flatten)]
    pub source: SourceFields,
    /// The functions that are inlined into it here, innermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inlined: Vec<InlinedFields>,
}

/// The fields of a place in the source. Each is left out where it is unknown.
#[derive(Serialize)]
pub struct SourceFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: KeyValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

impl From<SourcePosition> for SourceFields {
    fn from(SourcePosition { file, line }: SourcePosition) -> Self {
        Self { file, line }
    }
}

/// The fields of an inlined function in a frame.
#[derive(Serialize)]
pub struct InlinedFields {
    pub sym: Arc<str>,
    #[serde(flatten)]
    pub source: SourceFields,
}

impl<'a> Fields<'a> {
    /// Returns the fields of one of `segment`'s records.
    pub fn new(segment: &'a Segment, record: &TimedRecord) -> Self {
        let format_time = |time: MonotonicNs| rfc3339(time.to_unix(record.wall_offset));
        match &record.record {
            Record::Segment => Self::Segment {
                id: format!("{:016x}", segment.id().0),
                host: known(&segment.header().host),
                kernel: known(&segment.header().kernel),
                boot_id: known(&segment.header().boot_id),
            },
            Record::Cgroup(id) => Self::Cgroup {
                cgroup: CgroupFields::new(segment, *id),
                created: segment.cgroup(*id).and_then(|cgroup| cgroup.created).map(format_time),
            },
            Record::CgroupRemoved(id) => Self::CgroupRemoved {
                cgroup: CgroupFields::new(segment, *id),
                exit_status: segment.exit_status(*id),
            },
            Record::Counters(row) => Self::Counters {
                cgroup: CgroupFields::new(segment, row.cgroup),
                from: format_time(row.span.from),
                to: format_time(row.span.to),
                counters: counter_fields(&Totals::of_interval(&row.counters)),
            },
            Record::OomKill(kill) => Self::OomKill {
                victim: ThreadFields::new(segment, kill.victim),
                allocator: ThreadFields::new(segment, kill.allocator),
                stack: StackFields::new(segment, kill.stack, kill.allocator),
            },
            Record::Wait(wait) => {
                let context = wait.context.as_context();
                let value_of = |key: Key| {
                    key.task_value(segment, TaskOrCgroup::Task(segment.context(context)))
                };
                Self::Wait {
                    thread: ThreadFields::new(segment, context),
                    state: value_of(Key::State),
                    seconds: units::seconds(wait.weight),
                    long: segment.wait(context).is_some_and(|wait| wait.is_long),
                    blocker: value_of(Key::Blocker),
                    waker: value_of(Key::Waker),
                    stack: StackFields::new(segment, wait.stack, context),
                }
            }
            Record::Event(TimelineEvent::Task(entry)) => Self::of_task_event(segment, entry),
            Record::Event(TimelineEvent::Loss(loss)) => Self::Lost {
                count: loss.count,
                event: loss.event.map(|id| segment.event_name(id)),
                cause: loss.cause.label(),
                cpu: loss.cpu,
                from: format_time(loss.span.from),
            },
            Record::Event(TimelineEvent::Gap(gap)) => Self::Gap {
                cause: gap.cause.label(),
                cpu: gap.cpu,
                from: format_time(gap.span.from),
            },
            Record::Sample(sample) => Self::Sample(SampleFields::new(segment, sample)),
        }
    }

    fn of_task_event(segment: &'a Segment, entry: &TaskEntry) -> Self {
        let TaskId { pid, tid } = entry.task;
        match entry.event {
            TaskEvent::Fork { parent } => {
                let parent_pid = Some(parent.pid).filter(|&pid| pid != Pid::NONE);
                let parent_tid = Some(parent.tid).filter(|&tid| tid != Tid::NONE);
                Self::Fork { pid, tid, parent_pid, parent_tid }
            }
            TaskEvent::Exit => Self::Exit { pid, tid },
            TaskEvent::Comm { comm } => {
                Self::Comm { pid, tid, comm: segment.comm(comm), exec: false }
            }
            TaskEvent::Exec { comm } => {
                Self::Comm { pid, tid, comm: segment.comm(comm), exec: true }
            }
            TaskEvent::Namespaces { set } => {
                Self::Namespaces { pid, tid, namespaces: namespace_fields(segment, set) }
            }
            TaskEvent::Existing { comm, set } => Self::Task {
                pid,
                tid,
                comm: segment.comm(comm),
                namespaces: namespace_fields(segment, set),
            },
            TaskEvent::Mmap { binary, start, size, offset } => Self::Mmap {
                pid,
                start: format!("{start:#x}"),
                size,
                offset: format!("{offset:#x}"),
                path: segment.binary(binary).map(|binary| text::from_bytes(&binary.path)),
            },
        }
    }

    /// Returns the word for the type of the record.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Segment { .. } => "segment",
            Self::Cgroup { .. } => "cgroup",
            Self::CgroupRemoved { .. } => "cgroup_removed",
            Self::Counters { .. } => "counters",
            Self::OomKill { .. } => "oom_kill",
            Self::Wait { .. } => "wait",
            Self::Fork { .. } => "fork",
            Self::Exit { .. } => "exit",
            Self::Comm { .. } => "comm",
            Self::Namespaces { .. } => "namespaces",
            Self::Task { .. } => "task",
            Self::Mmap { .. } => "mmap",
            Self::Lost { .. } => "lost",
            Self::Gap { .. } => "gap",
            Self::Sample(_) => "sample",
        }
    }
}

impl CgroupFields {
    fn new(segment: &Segment, id: CgroupId) -> Self {
        let labels = segment.labels(TaskOrCgroup::Cgroup(id));
        Self {
            id: segment.cgroup(id).and_then(|cgroup| cgroup.kernel_id),
            cgroup: segment.cgroup_path(id),
            container: labels.container.clone(),
            image: labels.image.clone(),
        }
    }
}

impl<'a> SampleFields<'a> {
    fn new(segment: &'a Segment, sample: &OwnedSample) -> Self {
        let task = segment.context(sample.context);
        let value_of = |key: Key| key.task_value(segment, TaskOrCgroup::Task(task));
        let frames = segment.frames(sample.stack);
        let has_stacks = segment.has_stacks(sample.event);
        Self {
            event: segment.event_name(sample.event),
            cpu: sample.cpu,
            pid: task.pid,
            tid: task.tid(),
            comm: value_of(Key::Comm),
            period: sample.period,
            samples: segment.thinning().map(|_| sample.count),
            cgroup: value_of(Key::Cgroup),
            container: value_of(Key::Container),
            cgroup_id: value_of(Key::CgroupId),
            namespaces: namespace_fields(segment, task.namespaces),
            fields: segment.tracepoint_fields(sample.event, &sample.payload),
            stack: frames.map(|location| FrameFields::new(segment, location)).collect(),
            stack_complete: has_stacks.then(|| segment.is_complete(sample.stack, sample.context)),
        }
    }
}

impl FrameFields {
    fn new(segment: &Segment, location: LocationId) -> Self {
        let LocationSource { inlined, outer } = segment.source(location);
        let inlined = inlined
            .into_iter()
            .map(|frame| InlinedFields { sym: frame.name, source: frame.position.into() });
        Self {
            source: outer.into(),
            inlined: inlined.collect(),
            sym: segment.function_name(location),
            dso: segment.dso(location),
            offset: segment.offset(location).map(|offset| format!("{offset:#x}")),
        }
    }
}

/// Returns a text of a segment's header, in which an empty one is unknown.
fn known(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

fn namespace_fields(segment: &Segment, set: NamespaceSetId) -> NamespaceFields {
    segment
        .namespaces(set)
        .iter()
        .map(|namespace| (namespace.kind.to_string(), segment.namespace_label(namespace)))
        .collect()
}
