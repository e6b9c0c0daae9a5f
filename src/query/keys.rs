//! The properties of a sample that reports group by.

use super::Segment;
use crate::error::{Error, Result};
use crate::format::entries::{Context, Namespace};
use crate::text;
use std::rc::Rc;
use std::str::FromStr;

/// `None` where it is unknown or does not apply.
pub type Value = Option<Rc<str>>;

macro_rules! keys {
    ($($variant:ident $name:literal $meaning:literal)*) => {
        /// A property of a sample, named as in `report -s`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Key {
            $(#[doc = $meaning] $variant,)*
        }

        impl Key {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its spelling on the command line and in JSON.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub(crate) fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }
        }
    };
}

keys! {
    Workload "workload" "The container, else the VM or job, else the systemd unit, else the cgroup"
    Container "container" "The engine's name for it, NAMESPACE/POD/CONTAINER under Kubernetes, else 12 digits of its id"
    ContainerId "container_id" "The container's whole id"
    Image "image" "The container's image"
    Runtime "runtime" "What runs the container, VM or job"
    Pod "pod" "The pod's name"
    PodUid "pod_uid" "The pod's uid"
    PodNamespace "namespace" "The pod's Kubernetes namespace"
    Unit "unit" "The systemd unit"
    Cgroup "cgroup" "The cgroup's path from the hierarchy's root"
    CgroupId "cgroup_id" "The cgroup namespace's device and inode, as in perf"
    NetNs "netns" "The network namespace's inode"
    UtsNs "utsns" "The UTS namespace's inode"
    IpcNs "ipcns" "The IPC namespace's inode"
    PidNs "pidns" "The pid namespace's inode"
    UserNs "userns" "The user namespace's inode"
    MntNs "mntns" "The mount namespace's inode"
    CgroupNs "cgroupns" "The cgroup namespace's inode"
    TimeNs "timens" "The time namespace's inode"
    Namespaces "namespaces" "All of the thread's namespaces"
    Host "host" "The host's name"
    Cpu "cpu" "The CPU's number"
    Pid "pid" "The process's id on the host"
    Tid "tid" "The thread's id on the host"
    Comm "comm" "The thread's command name"
    Dso "dso" "The file name of the binary that ran"
    Sym "sym" "The function that ran, demangled"
    Address "address" "The binary and offset, where no function is known; `sym` brings it along"
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|key| key.name() == name).ok_or_else(|| {
            let known = Self::ALL.iter().map(|key| key.name()).chain(["sample", "period"]);
            let guess = text::nearest(name, known.clone())
                .first()
                .map_or_else(String::new, |nearest| format!("Did you mean '{nearest}'? "));
            Error::usage(format!("unknown sort key '{name}'"))
                .remedy(format!("{guess}The keys are: {}.", known.collect::<Vec<_>>().join(", ")))
        })
    }
}

impl Key {
    /// Whether its value comes from the sampled address.
    pub(crate) fn is_of_code(self) -> bool {
        matches!(self, Self::Dso | Self::Sym | Self::Address)
    }

    pub(crate) fn of_sample(
        self,
        segment: &Segment,
        context: &Context,
        cpu: Option<u32>,
        location: u32,
    ) -> Value {
        let inode = |kind: u32| {
            Some(segment.namespace_label(segment.namespace(context.namespaces, kind)?).into())
        };
        let number = |number: Option<u32>| Some(number?.to_string().into());
        match self {
            Self::Workload => segment.identity(context).workload.clone(),
            Self::Container => segment.identity(context).container.clone(),
            Self::ContainerId => segment.identity(context).container_id.clone(),
            Self::Image => segment.identity(context).image.clone(),
            Self::Runtime => segment.identity(context).runtime.clone(),
            Self::Pod => segment.identity(context).pod.clone(),
            Self::PodUid => segment.identity(context).pod_uid.clone(),
            Self::PodNamespace => segment.identity(context).pod_namespace.clone(),
            Self::Unit => segment.identity(context).unit.clone(),
            Self::Cgroup => segment.cgroup_path(context.cgroup),
            Self::CgroupId => {
                segment.namespace(context.namespaces, Namespace::CGROUP).map(|space| {
                    format!("{}/{:#x}{}", space.dev, space.inode, segment.reuse_suffix(space))
                        .into()
                })
            }
            Self::NetNs => inode(0),
            Self::UtsNs => inode(1),
            Self::IpcNs => inode(2),
            Self::PidNs => inode(Namespace::PID),
            Self::UserNs => inode(4),
            Self::MntNs => inode(Namespace::MOUNT),
            Self::CgroupNs => inode(Namespace::CGROUP),
            Self::TimeNs => inode(Namespace::TIME),
            Self::Namespaces => {
                let members: Vec<String> = segment
                    .namespaces(context.namespaces)
                    .iter()
                    .map(|member| {
                        format!(
                            "{}:{}",
                            Namespace::kind_name(member.kind),
                            segment.namespace_label(member)
                        )
                    })
                    .collect();
                (!members.is_empty()).then(|| members.join(" ").into())
            }
            Self::Host => {
                (!segment.origin.host.is_empty()).then(|| segment.origin.host.as_str().into())
            }
            Self::Cpu => number(cpu),
            Self::Pid => number(context.pid),
            Self::Tid => number(context.tid()),
            Self::Comm => segment.comm(context.comm),
            Self::Dso => segment.dso(location),
            Self::Sym => segment.sym(location),
            Self::Address => segment.address(location),
        }
    }
}
