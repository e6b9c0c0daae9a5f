//! Locations, the tree of stacks and the functions that name them, as columns.

use super::entries::{Function, FunctionBlock, LocationBlock, StackBlock};
use super::wire::{Input, Payload, narrow, put_varint, unzigzag, zigzag};
use super::{Fault, IdTable};
use foldhash::HashMap;

/// The stack ids that stand for the outer end of a stack.
pub mod root {
    /// A frame-pointer chain ended, which says nothing about whether it is whole.
    pub const OPEN: u32 = 0;
    /// The outermost frame was reached.
    pub const COMPLETE: u32 = 1;
    /// Frames are known to be missing.
    pub const CUT: u32 = 2;
}

/// A place in code. For a caller, it is the last byte of the call. Binary 0 means an address in no known mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub binary: u32,
    pub offset: u64,
}

/// A stack: its innermost location, and the stack of its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub caller: u32,
    pub location: u32,
}

/// Writes ids of which many are new, and so just above the highest seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct RisingIds {
    pub highest: u32,
}

impl RisingIds {
    #[inline]
    pub fn encode(&mut self, id: u32) -> u64 {
        if id <= self.highest {
            return u64::from(id) << 1;
        }
        u64::from(id - std::mem::replace(&mut self.highest, id) - 1) << 1 | 1
    }

    #[inline]
    pub fn decode(&mut self, code: u64) -> Result<u32, Fault> {
        if code & 1 == 0 {
            return narrow(code >> 1);
        }
        self.highest = narrow(u64::from(self.highest) + (code >> 1) + 1)?;
        Ok(self.highest)
    }
}

/// Gives ids to a segment's locations and stacks, and writes the new ones.
#[derive(Default)]
pub struct StackInterner {
    locations: HashMap<Location, u32>,
    nodes: HashMap<Node, u32>,
    new_locations: Vec<Location>,
    new_nodes: Vec<Node>,
}

impl StackInterner {
    /// The location's id, and whether it is new.
    #[inline]
    pub fn location(&mut self, location: Location) -> (u32, bool) {
        let next = self.locations.len() as u32 + 1;
        let id = *self.locations.entry(location).or_insert(next);
        if id == next {
            self.new_locations.push(location);
        }
        (id, id == next)
    }

    #[inline]
    pub fn stack(&mut self, caller: u32, location: u32) -> u32 {
        let (node, next) = (Node { caller, location }, self.highest_stack() + 1);
        let id = *self.nodes.entry(node).or_insert(next);
        if id == next {
            self.new_nodes.push(node);
        }
        id
    }

    pub fn highest_stack(&self) -> u32 {
        self.nodes.len() as u32 + root::CUT
    }

    pub fn location_count(&self) -> usize {
        self.locations.len()
    }

    /// About how many bytes [`Self::write`] would add.
    pub fn unwritten_size(&self) -> usize {
        self.new_locations.len() * 6 + self.new_nodes.len() * 4
    }

    pub fn write(&mut self, payload: &mut Payload) {
        let known_locations = (self.locations.len() - self.new_locations.len()) as u32;
        if !self.new_locations.is_empty() {
            let head = LocationBlock {
                first_id: known_locations + 1,
                count: self.new_locations.len() as u32,
            };
            let [mut binaries, mut low, mut high] = [const { Vec::new() }; 3];
            for Location { binary, offset } in self.new_locations.drain(..) {
                put_varint(&mut binaries, binary.into());
                low.push(offset as u8);
                put_varint(&mut high, offset >> 8);
            }
            payload.block(&head, &[binaries, high, low]);
        }
        if !self.new_nodes.is_empty() {
            let count = self.new_nodes.len() as u32;
            let head =
                StackBlock { first_id: self.highest_stack() - count + 1, count, known_locations };
            let [mut callers, mut locations] = [const { Vec::new() }; 2];
            let mut ids = RisingIds { highest: known_locations };
            for (id, node) in (head.first_id..).zip(self.new_nodes.drain(..)) {
                put_varint(
                    &mut callers,
                    if node.caller + 1 == id { 0 } else { u64::from(node.caller) + 1 },
                );
                put_varint(&mut locations, ids.encode(node.location));
            }
            payload.block(&head, &[callers, locations]);
        }
    }

    /// Forgets the segment but keeps the memory, so that resident size stays level.
    pub fn clear(&mut self) {
        self.locations.clear();
        self.nodes.clear();
        self.new_locations.clear();
        self.new_nodes.clear();
    }
}

fn ids(first: u32, count: u32) -> Result<std::ops::Range<u32>, Fault> {
    Ok(first..first.checked_add(count).ok_or(Fault::Malformed)?)
}

pub fn read_locations(mut body: Input<'_>, table: &mut IdTable<Location>) -> Result<(), Fault> {
    let head: LocationBlock = body.entry()?;
    let [mut binaries, mut high, mut low] = body.columns()?;
    for id in ids(head.first_id, head.count)? {
        table.define(
            id,
            Location {
                binary: binaries.id()?,
                offset: high.varint()? << 8 | u64::from(low.byte()?),
            },
        )?;
    }
    Ok(())
}

pub fn read_stacks(mut body: Input<'_>, table: &mut IdTable<Node>) -> Result<(), Fault> {
    let head: StackBlock = body.entry()?;
    let [mut callers, mut locations] = body.columns()?;
    let mut location_ids = RisingIds { highest: head.known_locations };
    for id in ids(head.first_id, head.count)? {
        let caller = callers.id()?.checked_sub(1).unwrap_or(id.wrapping_sub(1));
        // Callers come first, so a walk along them always ends.
        if id <= root::CUT || caller >= id {
            return Err(Fault::Malformed);
        }
        table.define(id, Node { caller, location: location_ids.decode(locations.varint()?)? })?;
    }
    Ok(())
}

/// `functions` should be sorted, which keeps the distances small.
pub fn write_functions(binary: u32, functions: &[Function], payload: &mut Payload) {
    let [mut ranges, mut names] = [const { Vec::new() }; 2];
    let mut end = 0_u64;
    for function in functions {
        put_varint(&mut ranges, zigzag(function.start.wrapping_sub(end)));
        put_varint(&mut ranges, function.size);
        end = function.start.wrapping_add(function.size);
        names.extend(function.name.iter().filter(|&&byte| byte != 0));
        names.push(0);
    }
    payload.block(&FunctionBlock { binary, count: functions.len() as u32 }, &[ranges, names]);
}

pub fn read_functions(
    mut body: Input<'_>,
    mut add: impl FnMut(u32, Function) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let head: FunctionBlock = body.entry()?;
    let [mut ranges, names] = body.columns()?;
    let mut names = names.0.split(|&byte| byte == 0);
    let mut end = 0_u64;
    for _ in 0..head.count {
        let (start, size) = (end.wrapping_add(unzigzag(ranges.varint()?)), ranges.varint()?);
        end = start.wrapping_add(size);
        add(
            head.binary,
            Function { start, size, name: names.next().ok_or(Fault::Malformed)?.into() },
        )?;
    }
    Ok(())
}
