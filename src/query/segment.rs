//! A segment's definitions, with the names that are worked out from them on demand.

use super::Identity;
use super::functions::Functions;
use super::generations::Generations;
use crate::format::entries::{Binary, Context, EventInfo, Namespace, Origin, binary_kind};
use crate::format::{Dictionary, Location, SegmentIndex};
use crate::text;
use foldhash::HashMap;
use std::cell::OnceCell;
use std::rc::Rc;

/// What stands for a context that damage took.
static UNKNOWN_CONTEXT: Context = Context {
    id: 0,
    pid: None,
    thread: None,
    comm: 0,
    namespaces: 0,
    cgroup: 0,
    is_kernel_thread: false,
};
/// Only a forged file has deeper stacks.
pub const DEEPEST_STACK: usize = 1024;

pub struct Segment {
    pub id: u64,
    pub dictionary: Dictionary,
    /// Blank if damage took it.
    pub origin: Origin,
    /// Its first time, and what must be added to its times for Unix time unless the clock was set in it.
    pub start: u64,
    pub wall_offset: i64,
    ordinals: HashMap<Namespace, u32>,
    /// Beside the dictionary's cgroups.
    identities: Vec<OnceCell<Rc<Identity>>>,
    pub(super) functions: Functions,
}

impl Segment {
    pub(super) fn new(
        index: &SegmentIndex,
        mut dictionary: Dictionary,
        generations: &mut Generations,
    ) -> Self {
        let origin = dictionary.origin.take().unwrap_or_else(|| Origin {
            run: index.id(),
            has_wall_clock: true,
            ..Origin::default()
        });
        let (first, last) = (index.frames[0].header, index.frames[index.frames.len() - 1].header);
        let mut ordinals: HashMap<Namespace, u32> = dictionary
            .namespace_sets
            .items()
            .iter()
            .flat_map(|set| &set.members)
            .map(|member| (*member, 1))
            .collect();
        let mut oldest_first: Vec<(&Namespace, &mut u32)> = ordinals.iter_mut().collect();
        oldest_first.sort_unstable_by_key(|(member, _)| member.generation);
        for (member, ordinal) in oldest_first {
            *ordinal = generations.ordinal(&origin, member, last.end);
        }
        let identities = vec![OnceCell::new(); dictionary.cgroups.items().len()];
        Self {
            id: index.id(),
            functions: Functions::new(&dictionary),
            dictionary,
            origin,
            start: first.start,
            wall_offset: first.wall_offset,
            identities,
            ordinals,
        }
    }

    pub fn wall(&self, time: u64) -> i64 {
        (time as i64).wrapping_add(self.wall_offset)
    }

    pub fn event(&self, id: u32) -> Option<&EventInfo> {
        self.dictionary.events.get(id)
    }

    pub fn event_name(&self, id: u32) -> Rc<str> {
        self.event(id).map_or_else(
            || format!("[unknown event {id}]").into(),
            |event| event.name.as_str().into(),
        )
    }

    pub fn context(&self, id: u32) -> &Context {
        self.dictionary.contexts.get(id).unwrap_or(&UNKNOWN_CONTEXT)
    }

    pub fn comm(&self, id: u32) -> Option<Rc<str>> {
        self.dictionary.comms.get(id).map(|comm| text::from_bytes(&comm.name).into())
    }

    pub fn cgroup_path(&self, id: u32) -> Option<Rc<str>> {
        Some(text::from_bytes(self.dictionary.cgroups.get(id)?.path.as_ref()?).into())
    }

    pub fn namespaces(&self, set: u32) -> &[Namespace] {
        self.dictionary.namespace_sets.get(set).map_or(&[], |set| &set.members)
    }

    pub fn namespace(&self, set: u32, kind: u32) -> Option<&Namespace> {
        self.namespaces(set).iter().find(|member| member.kind == kind)
    }

    /// Those of a set that are not the host's. The time namespace is left out, since it is not always known.
    pub fn own_namespaces(&self, set: u32) -> impl Iterator<Item = &Namespace> {
        let differs = |member: &&Namespace| {
            self.origin
                .host_namespaces
                .iter()
                .any(|host| host.kind == member.kind && host.inode != member.inode)
        };
        self.namespaces(set).iter().filter(|member| member.kind != Namespace::TIME).filter(differs)
    }

    pub fn identity(&self, context: &Context) -> Rc<Identity> {
        let of_cgroup = |index: usize| {
            self.identities[index]
                .get_or_init(|| Identity::of_cgroup(self, context.cgroup).into())
                .clone()
        };
        // With the cgroup unknown, it may well be a container that has a real name.
        self.dictionary
            .cgroups
            .index(context.cgroup)
            .map(of_cgroup)
            .filter(|identity| identity.workload.is_some())
            .map_or_else(Rc::default, |identity| identity.with_namespaces(self, context))
    }

    /// Which holder of its inode a namespace is, from 1.
    pub fn ordinal(&self, namespace: &Namespace) -> u32 {
        self.ordinals.get(namespace).copied().unwrap_or(1)
    }

    /// Nothing for the first holder of an inode, then `#2`, `#3` and so on.
    pub fn reuse_suffix(&self, namespace: &Namespace) -> String {
        Some(self.ordinal(namespace))
            .filter(|&ordinal| ordinal > 1)
            .map_or_else(String::new, |ordinal| format!("#{ordinal}"))
    }

    pub fn namespace_label(&self, namespace: &Namespace) -> String {
        format!("{}{}", namespace.inode, self.reuse_suffix(namespace))
    }

    /// A stack's location ids, innermost first. A location that damage took is 0.
    pub fn frames(&self, stack: u32) -> impl Iterator<Item = u32> + '_ {
        let nodes = std::iter::successors(self.dictionary.stacks.get(stack), |node| {
            self.dictionary.stacks.get(node.caller)
        });
        nodes.take(DEEPEST_STACK).map(|node| node.location)
    }

    #[inline]
    pub fn leaf(&self, stack: u32) -> u32 {
        self.dictionary.stacks.get(stack).map_or(0, |node| node.location)
    }

    pub fn location(&self, id: u32) -> Option<Location> {
        self.dictionary.locations.get(id).copied()
    }

    /// The offset in the binary's file, or the address for the kernel, JIT code and unknown mappings.
    pub fn offset(&self, location: u32) -> Option<u64> {
        let offset = self.location(location)?.offset;
        Some(if self.binary(location).is_some_and(|binary| binary.kind == binary_kind::KERNEL) {
            !offset
        } else {
            offset
        })
    }

    pub fn binary(&self, location: u32) -> Option<&Binary> {
        self.dictionary.binaries.get(self.location(location)?.binary)
    }

    /// The file name of a location's binary, as perf shows it.
    pub fn dso(&self, location: u32) -> Option<Rc<str>> {
        let path = &self.binary(location)?.path;
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        Some(text::from_bytes(path.rsplit(|&byte| byte == b'/').next()?).into())
    }
}
