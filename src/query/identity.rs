//! Who a cgroup belongs to, from its path and from what the runtime's files said.

use super::{Segment, Value};
use crate::format::entries::{Container, Context, Namespace};
use crate::track::{Kind, classify, is_engine_id};
use std::rc::Rc;

/// Only a forged file has more ancestors, or a loop of them.
const DEEPEST_CGROUP: usize = 2048;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub container: Value,
    pub container_id: Value,
    pub image: Value,
    pub runtime: Value,
    pub pod: Value,
    pub pod_uid: Value,
    pub pod_namespace: Value,
    pub unit: Value,
    pub workload: Value,
    /// The segment's id for the container's top cgroup. Zero for a container that is only a set of namespaces.
    pub top: u32,
    kind: Kind,
}

fn known(text: &str) -> Value {
    (!text.is_empty()).then(|| text.into())
}

fn short(id: &str) -> &str {
    if is_engine_id(id) { &id[..12] } else { id }
}

impl Identity {
    pub(super) fn of_cgroup(segment: &Segment, id: u32) -> Self {
        let Some(path) = segment.cgroup_path(id) else { return Self::default() };
        let (class, cgroups) = (classify(&path), &segment.dictionary.cgroups);
        // The cgroup and its ancestors, as far up as the innermost container that the path shows.
        let line = std::iter::successors(cgroups.get(id), |cgroup| cgroups.get(cgroup.parent))
            .take(DEEPEST_CGROUP);
        let within: Vec<u32> = line
            .take_while(|cgroup| {
                segment.cgroup_path(cgroup.id).is_some_and(|above| {
                    above.len() >= class.top_length && path.starts_with(&*above)
                })
            })
            .map(|cgroup| cgroup.id)
            .collect();
        let described = within
            .iter()
            .find_map(|id| {
                segment.dictionary.containers.get(id).filter(|container| !container.id.is_empty())
            })
            .filter(|_| class.kind != Kind::Monitor);
        let from_path = Container {
            cgroup: within.last().copied().unwrap_or(id),
            runtime: class.runtime.unwrap_or_default().into(),
            id: class.id.unwrap_or_default(),
            ..Container::default()
        };
        let (kind, facts) =
            described.map_or((class.kind, &from_path), |container| (Kind::Container, container));
        let mut identity = Self {
            pod_uid: known(&facts.pod_uid).or(class.pod_uid.map(Rc::from)),
            unit: class.unit.map(Rc::from),
            kind,
            ..Self::default()
        };
        let name = if facts.name.is_empty() { short(&facts.id) } else { &facts.name };
        if kind == Kind::Container {
            identity.container = Some(facts.full_name(name).into());
            (identity.container_id, identity.image, identity.top) =
                (known(&facts.id), known(&facts.image), facts.cgroup);
            (identity.pod, identity.pod_namespace) =
                (known(&facts.pod), known(&facts.pod_namespace));
        }
        let is_guest = matches!(kind, Kind::Container | Kind::Vm | Kind::Job);
        identity.runtime = known(&facts.runtime).filter(|_| is_guest);
        identity.workload = identity
            .container
            .clone()
            .or(known(name).filter(|_| is_guest))
            .or(identity.unit.clone())
            .or(Some(path));
        identity
    }

    /// Where the cgroup says nothing, a set of namespaces that is not the host's is a container of its own.
    pub(super) fn with_namespaces(
        self: Rc<Self>,
        segment: &Segment,
        context: &Context,
    ) -> Rc<Self> {
        // A service's private mounts or network are its own business, but a shell's new pid namespace is a container.
        let needed = match self.kind {
            Kind::None => None,
            Kind::Unit if self.unit.as_ref().is_some_and(|unit| unit.ends_with(".scope")) => {
                Some(Namespace::PID)
            }
            _ => return self,
        };
        let own: Vec<&Namespace> = segment.own_namespaces(context.namespaces).collect();
        if context.is_kernel_thread
            || !own.iter().any(|member| needed.is_none_or(|kind| member.kind == kind))
        {
            return self;
        }
        let spelled: String = own
            .iter()
            .map(|member| format!("{}:{} ", member.kind, segment.namespace_label(member)))
            .collect();
        let name: Value = Some(format!("ns-{:08x}", crc32fast::hash(spelled.as_bytes())).into());
        Rc::new(Self {
            container: name.clone(),
            container_id: name.clone(),
            workload: name,
            ..(*self).clone()
        })
    }
}
