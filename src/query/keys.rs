//! The properties of a sample that reports group by: each is a [`Key`], and has a [`KeyValue`].
//!
//! # Adding a sort key
//!
//! 1. Add a line to `keys!`. That gives it its name for `-s`, its line in `report --help`, and its
//!    field in JSON, CSV and Parquet.
//! 2. Return its value from [`Key::task_value`]. If it depends on the sampled address, return
//!    `None` there, return it from [`Key::frame_value`], and list it in [`Key::is_frame_key`]. For
//!    any other value that differs from sample to sample, follow the uses of [`Key::Cpu`].
//! 3. Update `docs/reading.md`, `tests/integration/exports/parquet-schema.txt`, and the tests'
//!    transcripts (`NSRECORD_UPDATE_TRANSCRIPTS=1`).

use super::SampleRef;
use crate::error::{Error, Result};
use crate::format::LocationId;
use crate::model::{Namespace, NamespaceKind, WaitState};
use crate::reader::{Segment, SourcePosition, TaskOrCgroup};
use crate::util::text;
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

/// The value of a [`Key`] for one sample, or `None` where it is unknown or does not apply.
pub type KeyValue = Option<Arc<str>>;

/// Defines [`Key`] from each variant's name in Rust, its name for users, and its line of help.
macro_rules! keys {
    ($($variant:ident, $name:literal, $meaning:literal;)*) => {
        /// A property of a sample, named as in `report -s`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Key {
            $(#[doc = $meaning] $variant,)*
        }

        impl Key {
    /// Returns whether all tasks of one workload have the same value for it.
    pub(crate) fn joins_workloads(self) -> bool {
        use Key::*;
        matches!(self, Workload | Container | Image | Runtime | Pod | PodNamespace | Host)
    }

            /// All keys, in the order of `report --help`.
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// Returns its spelling on the command line and in JSON.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Returns its line in `report --help`.
            pub(crate) fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)*
                }
            }
        }
    };
}

keys! {
    Workload, "workload",
        "The container, else the VM or job, else the systemd unit, else the cgroup";
    Container, "container",
        "The engine's name for it, NAMESPACE/POD/CONTAINER under Kubernetes, else 12 digits of its \
         id";
    ContainerId, "container_id", "The container's whole id";
    Image, "image", "The container's image";
    Runtime, "runtime", "What runs the container, VM or job";
    Pod, "pod", "The pod's name";
    PodUid, "pod_uid", "The pod's uid";
    PodNamespace, "namespace", "The pod's Kubernetes namespace";
    Unit, "unit", "The systemd unit";
    Cgroup, "cgroup", "The cgroup's path from the hierarchy's root";
    CgroupId, "cgroup_id", "The cgroup namespace's device and inode, as in perf";
    NetNs, "netns", "The network namespace's inode";
    UtsNs, "utsns", "The UTS namespace's inode";
    IpcNs, "ipcns", "The IPC namespace's inode";
    PidNs, "pidns", "The pid namespace's inode";
    UserNs, "userns", "The user namespace's inode";
    MntNs, "mntns", "The mount namespace's inode";
    CgroupNs, "cgroupns", "The cgroup namespace's inode";
    TimeNs, "timens", "The time namespace's inode";
    Namespaces, "namespaces", "All of the thread's namespaces";
    Host, "host", "The host's name";
    Cpu, "cpu", "The CPU's number";
    Pid, "pid", "The process's id on the host";
    Tid, "tid", "The thread's id on the host";
    Comm, "comm", "The thread's command name";
    Dso, "dso", "The file name of the binary that ran";
    Sym, "sym", "The function that ran, demangled";
    Address, "address",
        "The binary and offset, where no function is known; `sym` brings it along";
    SrcFile, "srcfile", "The source file of the instruction that ran";
    SrcLine, "srcline", "Its source file and line, as FILE:LINE";
    State, "state", "With --waits: runnable, throttled, disk, lock, io or sleep";
    Blocker, "blocker", "With --waits: the workload that held the CPU of a runnable thread";
    Waker, "waker", "With --waits: the workload that ended the wait, where that was seen";
    Parent, "parent", "The command name of the process's parent";
    Field, "field", "As field:NAME, a field of a tracepoint";
}

/// Other names that users give to keys, mostly perf's.
const ALIASES: [(&str, Key); 8] = [
    ("symbol", Key::Sym),
    ("function", Key::Sym),
    ("func", Key::Sym),
    ("command", Key::Comm),
    ("binary", Key::Dso),
    ("shared_object", Key::Dso),
    ("hostname", Key::Host),
    ("service", Key::Unit),
];

impl FromStr for Key {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let plain = name.trim().to_lowercase().replace('-', "_");
        let mut names = Self::ALL.iter().map(|&key| (key.name(), key)).chain(ALIASES);
        if let Some((_, key)) = names.find(|&(known, _)| known == plain) {
            return Ok(key);
        }
        // As in perf, `-s` also takes the names of two columns.
        let mut known: Vec<&str> = Self::ALL.iter().map(|key| key.name()).collect();
        known.extend(["sample", "period"]);
        let suggestion = match text::nearest(&plain, known.iter().copied()).first() {
            Some(nearest) => format!("Did you mean '{nearest}'? "),
            None => String::new(),
        };
        Err(Error::usage(format!("unknown sort key '{name}'"))
            .with_remedy(format!("{suggestion}The keys are: {}.", known.join(", "))))
    }
}

impl Key {
    /// Returns whether its value comes from a stack frame, and not from the task or the CPU.
    pub(crate) fn is_frame_key(self) -> bool {
        matches!(self, Self::Dso | Self::Sym | Self::Address) || self.is_source_key()
    }

    /// Returns whether its value describes a task, so that a flame graph's stacks can start with it.
    #[cfg(feature = "export")]
    pub(crate) fn can_be_root(self) -> bool {
        !self.is_frame_key() && !matches!(self, Self::Cpu | Self::Field)
    }

    /// Returns whether its value comes from debug information.
    pub(crate) fn is_source_key(self) -> bool {
        matches!(self, Self::SrcFile | Self::SrcLine)
    }

    /// Returns whether only a wait has a value for it.
    pub(crate) fn is_wait_key(self) -> bool {
        matches!(self, Self::State | Self::Blocker | Self::Waker)
    }

    /// Returns whether a cgroup has a value for it, whatever tasks are in that.
    pub(crate) fn is_cgroup_key(self) -> bool {
        use Key::*;
        matches!(
            self,
            Workload
                | Container
                | ContainerId
                | Image
                | Runtime
                | Pod
                | PodUid
                | PodNamespace
                | Unit
                | Cgroup
                | Host
        )
    }

    /// Returns its value for one sample. The frame keys describe the innermost frame.
    pub(crate) fn sample_value(self, segment: &Segment, sample: &SampleRef<'_>) -> KeyValue {
        if self == Self::Cpu {
            number_value(sample.cpu)
        } else if self.is_frame_key() {
            self.frame_value(segment, segment.leaf(sample.encoded.stack))
        } else {
            self.task_value(segment, TaskOrCgroup::Task(segment.context(sample.encoded.context)))
        }
    }

    /// Returns its value for a task or a cgroup. The CPU, fields and the frame keys have none.
    pub(crate) fn task_value(self, segment: &Segment, subject: TaskOrCgroup<'_>) -> KeyValue {
        let labels = || segment.labels(subject);
        let namespace = |kind: NamespaceKind| {
            segment.namespaces_of(subject).iter().find(|namespace| namespace.kind == kind)
        };
        let inode = |kind: NamespaceKind| Some(segment.namespace_label(namespace(kind)?).into());
        let wait = || segment.wait(subject.task()?.id);
        match self {
            Self::State => Some(wait()?.state)
                .filter(|&it| it != WaitState::UNKNOWN)
                .map(|it| it.label().into()),
            Self::Blocker => segment.workload_of(wait()?.blocker),
            Self::Waker => segment.workload_of(wait()?.waker),
            Self::Workload => labels().workload.clone(),
            Self::Container => labels().container.clone(),
            Self::ContainerId => labels().container_id.clone(),
            Self::Image => labels().image.clone(),
            Self::Runtime => labels().runtime.clone(),
            Self::Pod => labels().pod.clone(),
            Self::PodUid => labels().pod_uid.clone(),
            Self::PodNamespace => labels().pod_namespace.clone(),
            Self::Unit => labels().unit.clone(),
            Self::Cgroup => segment.cgroup_path(subject.cgroup()),
            Self::CgroupId => Some(perf_cgroup_id(segment, namespace(NamespaceKind::CGROUP)?)),
            Self::NetNs => inode(NamespaceKind::NET),
            Self::UtsNs => inode(NamespaceKind::UTS),
            Self::IpcNs => inode(NamespaceKind::IPC),
            Self::PidNs => inode(NamespaceKind::PID),
            Self::UserNs => inode(NamespaceKind::USER),
            Self::MntNs => inode(NamespaceKind::MOUNT),
            Self::CgroupNs => inode(NamespaceKind::CGROUP),
            Self::TimeNs => inode(NamespaceKind::TIME),
            Self::Namespaces => namespace_list(segment, segment.namespaces_of(subject)),
            Self::Host => {
                let host = segment.header().host.as_str();
                (!host.is_empty()).then(|| host.into())
            }
            Self::Pid => number_value(subject.task()?.pid),
            Self::Tid => number_value(subject.task()?.tid()),
            Self::Comm => segment.comm(subject.task()?.comm),
            Self::Parent => segment.comm(subject.task()?.parent),
            Self::Field => None,
            Self::Cpu | Self::Dso | Self::Sym | Self::Address | Self::SrcFile | Self::SrcLine => {
                None
            }
        }
    }

    /// Returns its value for the frame at `location`. Only the frame keys have one.
    pub(crate) fn frame_value(self, segment: &Segment, location: LocationId) -> KeyValue {
        match self {
            Self::Dso => segment.dso(location),
            Self::Sym => segment.function_name(location),
            Self::Address => segment.unnamed_address(location),
            Self::SrcFile | Self::SrcLine => {
                self.source_value(segment.source(location).innermost())
            }
            _ => None,
        }
    }

    /// Returns its value for a place in the source. Only the source keys have one.
    pub(crate) fn source_value(self, position: &SourcePosition) -> KeyValue {
        match self {
            Self::SrcFile => position.file.clone(),
            Self::SrcLine => position.file_and_line(),
            _ => None,
        }
    }
}

/// Returns an id as the value of a key.
pub(super) fn number_value(id: Option<impl Display>) -> KeyValue {
    Some(id?.to_string().into())
}

/// Returns a cgroup namespace as perf's sort key `cgroup_id` shows it, such as `7/0xf00000d0`.
fn perf_cgroup_id(segment: &Segment, namespace: &Namespace) -> Arc<str> {
    format!("{}/{:#x}{}", namespace.dev, namespace.inode, segment.reuse_suffix(namespace)).into()
}

/// Returns namespaces as `net:4026531840 uts:4026531838` and so on.
fn namespace_list(segment: &Segment, namespaces: &[Namespace]) -> KeyValue {
    let words: Vec<String> = namespaces
        .iter()
        .map(|namespace| format!("{}:{}", namespace.kind, segment.namespace_label(namespace)))
        .collect();
    (!words.is_empty()).then(|| words.join(" ").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_parsed_from_its_name_and_a_typo_gets_a_suggestion() {
        for &key in Key::ALL {
            assert_eq!(key.name().parse::<Key>().unwrap(), key);
        }
        let error = "contianer".parse::<Key>().unwrap_err();
        assert!(error.remedy().unwrap().starts_with("Did you mean 'container'? "), "{error}");
    }
}
