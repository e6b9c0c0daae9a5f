//! A segment's definitions, decoded. What damage took is absent, and never another's.

use super::entries::{
    Binary, BinaryDetails, Cgroup, CgroupBlock, CgroupRemoved, Comm, Container, Context, Entry,
    EventInfo, Function, FunctionBlock, LocationBlock, NamespaceSet, NamespaceSetBlock, Origin,
    StackBlock, Unnamed,
};
use super::stacks::{self, Node};
use super::wire::{Input, skip_unknown};
use super::{Fault, IdTable, Location, cgroups, namespace_sets};
use foldhash::HashMap;

/// The most that the definitions of one segment may unpack to. Writers stay far below it.
const LARGEST_DEFINITIONS: usize = 32 << 20;
const MOST_STACKS: usize = 1 << 20;
const MOST_ENTRIES: usize = 1 << 17;
const MOST_FUNCTIONS: usize = 1 << 19;
/// The most namespaces and labels in all of a segment's lists together, each of which is far larger in memory.
const MOST_LIST_ITEMS: usize = 1 << 20;

#[derive(Debug)]
pub struct Dictionary {
    pub origin: Option<Origin>,
    pub events: IdTable<EventInfo>,
    pub comms: IdTable<Comm>,
    pub namespace_sets: IdTable<NamespaceSet>,
    pub cgroups: IdTable<Cgroup>,
    pub contexts: IdTable<Context>,
    pub binaries: IdTable<Binary>,
    pub locations: IdTable<Location>,
    pub stacks: IdTable<Node>,
    /// By cgroup.
    pub containers: HashMap<u32, Container>,
    /// By cgroup.
    pub removals: HashMap<u32, u64>,
    /// By binary.
    pub details: HashMap<u32, BinaryDetails>,
    /// Each with its binary. Sorted by [`Self::index_functions`].
    pub functions: Vec<(u32, Function)>,
    /// For each function, how far it and the earlier ones of its binary reach.
    reach: Vec<u64>,
    size: usize,
    list_items: usize,
}

impl Default for Dictionary {
    fn default() -> Self {
        Self {
            origin: None,
            events: IdTable::new(MOST_ENTRIES),
            comms: IdTable::new(MOST_ENTRIES),
            namespace_sets: IdTable::new(MOST_ENTRIES),
            cgroups: IdTable::new(MOST_ENTRIES),
            contexts: IdTable::new(MOST_ENTRIES),
            binaries: IdTable::new(MOST_ENTRIES),
            locations: IdTable::new(MOST_STACKS),
            stacks: IdTable::new(MOST_STACKS),
            containers: HashMap::default(),
            removals: HashMap::default(),
            details: HashMap::default(),
            functions: Vec::new(),
            reach: Vec::new(),
            size: 0,
            list_items: 0,
        }
    }
}

impl Dictionary {
    /// Adds the payload of a definitions frame.
    pub fn absorb(&mut self, payload: &[u8]) -> Result<(), Fault> {
        self.size += payload.len();
        let mut input = Input(payload);
        while let Some((kind, body)) = input.record()? {
            if self.is_overfull() {
                return Err(Fault::TooLarge);
            }
            self.define(kind, body)?;
        }
        Ok(())
    }

    /// Whether it has passed a limit, after which it takes nothing more.
    pub fn is_overfull(&self) -> bool {
        self.size > LARGEST_DEFINITIONS || self.list_items > MOST_LIST_ITEMS
    }

    fn define(&mut self, kind: u64, mut body: Input<'_>) -> Result<(), Fault> {
        match kind {
            Origin::KIND => self.origin = Some(body.entry()?),
            EventInfo::KIND => {
                body.entry().and_then(|entry: EventInfo| self.events.define(entry.id, entry))?
            }
            Comm::KIND => {
                body.entry().and_then(|entry: Comm| self.comms.define(entry.id, entry))?
            }
            CgroupBlock::KIND => {
                cgroups::read(body, |cgroup| self.cgroups.define(cgroup.id, cgroup))?
            }
            Context::KIND => {
                body.entry().and_then(|entry: Context| self.contexts.define(entry.id, entry))?
            }
            Binary::KIND => {
                body.entry().and_then(|entry: Binary| self.binaries.define(entry.id, entry))?
            }
            NamespaceSetBlock::KIND => namespace_sets::read(body, |set| {
                self.list_items += set.members.len();
                if self.is_overfull() {
                    Err(Fault::TooLarge)
                } else {
                    self.namespace_sets.define(set.id, set)
                }
            })?,
            CgroupRemoved::KIND => {
                let CgroupRemoved { cgroup, time } = body.entry()?;
                self.removals.extend(self.cgroups.get(cgroup).map(|_| (cgroup, time)));
            }
            Container::KIND => {
                let mut container: Container = body.entry()?;
                if container.id == cgroups::MARK {
                    let path = self
                        .cgroups
                        .get(container.cgroup)
                        .and_then(|cgroup| cgroup.path.as_deref());
                    container.id =
                        String::from_utf8_lossy(path.and_then(cgroups::id_in).unwrap_or_default())
                            .into();
                }
                self.list_items += container.labels.len();
                self.containers.extend(
                    self.cgroups.get(container.cgroup).map(|_| (container.cgroup, container)),
                );
            }
            BinaryDetails::KIND => {
                let details: BinaryDetails = body.entry()?;
                self.list_items += details.loads.len();
                self.details
                    .extend(self.binaries.get(details.binary).map(|_| (details.binary, details)));
            }
            FunctionBlock::KIND => stacks::read_functions(body, |binary, function| {
                self.functions.push((binary, function));
                if self.functions.len() > MOST_FUNCTIONS { Err(Fault::TooLarge) } else { Ok(()) }
            })?,
            LocationBlock::KIND => stacks::read_locations(body, &mut self.locations)?,
            StackBlock::KIND => stacks::read_stacks(body, &mut self.stacks)?,
            _ => skip_unknown(kind)?,
        }
        Ok(())
    }

    /// Must follow the last [`Self::absorb`] before [`Self::function_at`] is used.
    pub fn index_functions(&mut self) {
        self.functions.sort_unstable();
        self.functions.dedup();
        let mut furthest = (0, 0);
        let reach = self.functions.iter().map(|(binary, function)| {
            furthest = furthest.max((*binary, function.start.saturating_add(function.size)));
            furthest.1
        });
        self.reach = reach.collect();
    }

    /// The index of the function at `location`. Where functions of different names claim it, there is none.
    pub fn function_at(&self, location: Location) -> Result<usize, Unnamed> {
        const MOST_OVERLAPS: usize = 64;
        let after = self.functions.partition_point(|(binary, function)| {
            (*binary, function.start) <= (location.binary, location.offset)
        });
        let mut claims = (0..after)
            .rev()
            .take(MOST_OVERLAPS)
            .take_while(|&index| {
                self.functions[index].0 == location.binary && self.reach[index] > location.offset
            })
            .filter(|&index| {
                location.offset - self.functions[index].1.start < self.functions[index].1.size
            });
        let name = |index: usize| &self.functions[index].1.name;
        match claims.next() {
            Some(first)
                if !name(first).is_empty() && claims.all(|other| name(other) == name(first)) =>
            {
                Ok(first)
            }
            Some(_) => Err(Unnamed::CHANGED),
            None if location.binary == 0 => Err(Unnamed::UNMAPPED),
            None => Err(self
                .details
                .get(&location.binary)
                .map_or(Unnamed::PENDING, |details| details.unnamed)),
        }
    }
}
