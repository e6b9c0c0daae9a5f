//! Working out the [`WorkloadLabels`] of a cgroup or a task: its container, pod and systemd unit.
//!
//! There are three sources. The runtime's files, as the recorder stored them, come first. Then
//! comes the cgroup's path. Where neither names a workload, a task's namespaces still can.

use super::Segment;
use crate::format::CgroupId;
use crate::format::records::TaskContext;
use crate::model::{
    ContainerMetadata, Namespace, NamespaceKind, ParsedCgroupPath, WorkloadKind, is_engine_id,
};
use std::sync::Arc;

/// Only a forged file has a cgroup with more ancestors, or with a loop of them.
const MAX_CGROUP_DEPTH: usize = 2048;
/// How much of an engine's id stands in for a container's name, as in `docker ps`.
const SHORT_ID_DIGITS: usize = 12;

/// The names of the workload that a cgroup or a task belongs to.
///
/// Each is the value of the [`Key`](crate::Key) of that name, or `None` where it is unknown or
/// does not apply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WorkloadLabels {
    pub container: Option<Arc<str>>,
    pub container_id: Option<Arc<str>>,
    pub image: Option<Arc<str>>,
    pub runtime: Option<Arc<str>>,
    pub pod: Option<Arc<str>>,
    pub pod_uid: Option<Arc<str>>,
    pub pod_namespace: Option<Arc<str>>,
    pub unit: Option<Arc<str>>,
    /// It is `None` only if the cgroup's path is unknown.
    pub workload: Option<Arc<str>>,
    /// The container's outermost cgroup. A container that is only a set of namespaces has none.
    pub root_cgroup: Option<CgroupId>,
    kind: WorkloadKind,
}

/// A container, VM or job, with its outermost cgroup.
struct Guest {
    kind: WorkloadKind,
    root_cgroup: CgroupId,
    metadata: ContainerMetadata,
}

impl WorkloadLabels {
    /// Returns the labels of a workload of which only the name is known.
    pub(super) fn of_name(name: Arc<str>) -> Self {
        Self { workload: Some(name), ..Self::default() }
    }

    /// Returns the labels of a cgroup.
    pub(super) fn of_cgroup(segment: &Segment, id: CgroupId) -> Self {
        let Some(path) = segment.cgroup_path(id) else { return Self::default() };
        let parsed = ParsedCgroupPath::parse(&path);
        let Guest { kind, root_cgroup, metadata } = find_guest(segment, id, &path, &parsed);
        let name = if metadata.name.is_empty() { short_id(&metadata.id) } else { &metadata.name };

        let mut labels = Self {
            pod_uid: non_empty(&metadata.pod_uid).or(parsed.pod_uid.map(Arc::from)),
            unit: parsed.unit.map(Arc::from),
            kind,
            ..Self::default()
        };
        if kind == WorkloadKind::Container {
            labels.container = Some(metadata.qualify(name).into());
            labels.container_id = non_empty(&metadata.id);
            labels.image = non_empty(&metadata.image);
            labels.pod = non_empty(&metadata.pod);
            labels.pod_namespace = non_empty(&metadata.pod_namespace);
            labels.root_cgroup = Some(root_cgroup);
        }
        let mut guest_name = None;
        if matches!(kind, WorkloadKind::Container | WorkloadKind::Vm | WorkloadKind::Job) {
            labels.runtime = non_empty(&metadata.runtime);
            guest_name = non_empty(name);
        }
        labels.workload =
            labels.container.clone().or(guest_name).or(labels.unit.clone()).or(Some(path));
        labels
    }

    /// Returns the labels of a task in this cgroup, if its namespaces make it a container.
    ///
    /// Such a container, as `unshare` makes one, is named `ns-` and a hash of those namespaces.
    pub(super) fn of_namespace_container(
        &self,
        segment: &Segment,
        task: &TaskContext,
    ) -> Option<Self> {
        // With the cgroup unknown, it may well be a container that has a real name.
        if self.workload.is_none() || task.is_kernel_thread {
            return None;
        }
        let is_scope = self.unit.as_ref().is_some_and(|unit| unit.ends_with(".scope"));
        let own_namespaces = || segment.own_namespaces(task.namespaces);
        // A service's private mounts or network are part of the service, but a new pid namespace
        // under a login shell is a container.
        let is_container = match self.kind {
            WorkloadKind::None => own_namespaces().next().is_some(),
            WorkloadKind::Unit if is_scope => {
                own_namespaces().any(|namespace| namespace.kind == NamespaceKind::PID)
            }
            _ => false,
        };
        if !is_container {
            return None;
        }
        let spell = |namespace: &Namespace| {
            format!("{}:{} ", namespace.kind.0, segment.namespace_label(namespace))
        };
        let spelled: String = own_namespaces().map(spell).collect();
        let name: Arc<str> = format!("ns-{:08x}", crc32fast::hash(spelled.as_bytes())).into();
        Some(Self {
            container: Some(name.clone()),
            container_id: Some(name.clone()),
            workload: Some(name),
            ..self.clone()
        })
    }
}

/// Returns what the runtime's files say of the guest that a cgroup is in, or else what its path
/// says. For a cgroup that is in no guest, the metadata is empty.
fn find_guest(segment: &Segment, id: CgroupId, path: &str, parsed: &ParsedCgroupPath) -> Guest {
    // The search ends at the innermost guest that the path shows, since containers can nest.
    let is_within_guest = |ancestor: &CgroupId| {
        segment.cgroup_path(*ancestor).is_some_and(|ancestor_path| {
            ancestor_path.len() >= parsed.root_path_len && path.starts_with(&*ancestor_path)
        })
    };
    let ancestors = segment.cgroup_and_ancestors(id).take(MAX_CGROUP_DEPTH);
    let mut root_cgroup = id;
    for ancestor in ancestors.map(|cgroup| cgroup.id).take_while(is_within_guest) {
        root_cgroup = ancestor;
        if parsed.kind != WorkloadKind::Monitor
            && let Some(metadata) = segment.container(ancestor)
            && !metadata.id.is_empty()
        {
            let metadata = metadata.clone();
            return Guest { kind: WorkloadKind::Container, root_cgroup, metadata };
        }
    }
    let metadata = ContainerMetadata {
        runtime: parsed.runtime.unwrap_or_default().into(),
        id: parsed.id.clone().unwrap_or_default(),
        ..ContainerMetadata::default()
    };
    Guest { kind: parsed.kind, root_cgroup, metadata }
}

fn non_empty(text: &str) -> Option<Arc<str>> {
    (!text.is_empty()).then(|| text.into())
}

fn short_id(id: &str) -> &str {
    if is_engine_id(id) { &id[..SHORT_ID_DIGITS] } else { id }
}
