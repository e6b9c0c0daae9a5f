//! The columns of [`Location`]s and of [`StackNode`]s.
//!
//! A segment's stacks form a tree, so stacks with the same outer frames store those once.

use super::id_table::IdTable;
use super::records::{LocationBlock, StackBlock, TruncationBlock};
use super::wire::{PayloadWriter, RisingIdCodec, WireReader, id_range, put_varint};
use super::{BinaryId, DecodeError, LocationId, StackId};
use crate::model::Truncation;
use foldhash::HashMap;

/// An instruction in a binary. For a caller, it is the last byte of the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub binary: BinaryId,
    /// What [`BinaryKind`](super::records::BinaryKind) says, or the address if the binary is
    /// unknown.
    pub offset: u64,
}

/// A stack, as its innermost frame and the stack of that frame's caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackNode {
    pub caller: StackId,
    pub location: LocationId,
}

/// The ids of the locations and stacks of the segment that is being written.
#[derive(Default)]
pub struct StackTable {
    locations: HashMap<Location, LocationId>,
    nodes: HashMap<StackNode, StackId>,
    unwritten_locations: Vec<Location>,
    unwritten_nodes: Vec<StackNode>,
}

impl StackTable {
    /// Returns the id of `location`. If it is new to the segment, `on_new` is called first.
    #[inline]
    pub fn location(&mut self, location: Location, on_new: impl FnOnce()) -> LocationId {
        let next_id = LocationId(self.locations.len() as u32 + 1);
        let id = *self.locations.entry(location).or_insert(next_id);
        if id == next_id {
            self.unwritten_locations.push(location);
            on_new();
        }
        id
    }

    /// Returns the id of the stack that `node` describes.
    #[inline]
    pub fn stack(&mut self, node: StackNode) -> StackId {
        let next_id = StackId(self.highest_stack().0 + 1);
        let id = *self.nodes.entry(node).or_insert(next_id);
        if id == next_id {
            self.unwritten_nodes.push(node);
        }
        id
    }

    /// Returns the highest stack id so far.
    #[inline]
    pub fn highest_stack(&self) -> StackId {
        StackId(StackId::LAST_EMPTY.0 + self.nodes.len() as u32)
    }

    /// Returns how many locations the segment has.
    pub fn location_count(&self) -> usize {
        self.locations.len()
    }

    /// Returns about how many bytes [`Self::write`] would append.
    pub fn unwritten_size(&self) -> usize {
        self.unwritten_locations.len() * 6 + self.unwritten_nodes.len() * 4
    }

    /// Appends records with the locations and stacks that are new since the last call.
    pub fn write(&mut self, payload: &mut PayloadWriter) {
        let known_locations =
            LocationId((self.locations.len() - self.unwritten_locations.len()) as u32);
        if !self.unwritten_locations.is_empty() {
            self.write_locations(LocationId(known_locations.0 + 1), payload);
        }
        if !self.unwritten_nodes.is_empty() {
            self.write_nodes(known_locations, payload);
        }
    }

    fn write_locations(&mut self, first_id: LocationId, payload: &mut PayloadWriter) {
        let head = LocationBlock { first_id, count: self.unwritten_locations.len() as u32 };
        let [mut binaries, mut high_offsets, mut low_offsets] = [const { Vec::new() }; 3];
        for Location { binary, offset } in self.unwritten_locations.drain(..) {
            put_varint(&mut binaries, binary.0.into());
            put_varint(&mut high_offsets, offset >> 8);
            low_offsets.push(offset as u8);
        }
        payload.block(&head, &[binaries, high_offsets, low_offsets]);
    }

    fn write_nodes(&mut self, known_locations: LocationId, payload: &mut PayloadWriter) {
        let count = self.unwritten_nodes.len() as u32;
        let first_id = StackId(self.highest_stack().0 - count + 1);
        let [mut callers, mut locations] = [const { Vec::new() }; 2];
        let mut location_ids = RisingIdCodec::above(known_locations.0);
        let [mut truncated_ids, mut causes] = [const { Vec::new() }; 2];
        let mut last_truncated_id = 0;
        for (id, mut node) in (first_id.0..).zip(self.unwritten_nodes.drain(..)) {
            if let Some(cause) = node.caller.truncation() {
                node.caller = StackId::LAST_EMPTY;
                put_varint(&mut truncated_ids, (id - last_truncated_id).into());
                last_truncated_id = id;
                causes.push(cause.0);
            }
            let follows_its_caller = node.caller.0 + 1 == id;
            put_varint(
                &mut callers,
                if follows_its_caller { 0 } else { u64::from(node.caller.0) + 1 },
            );
            put_varint(&mut locations, location_ids.encode(node.location.0));
        }
        payload.block(&StackBlock { first_id, count, known_locations }, &[callers, locations]);
        if !causes.is_empty() {
            let head = TruncationBlock { count: causes.len() as u32 };
            payload.block(&head, &[truncated_ids, causes]);
        }
    }

    /// Forgets the segment. The memory is kept, so that the resident size stays level.
    pub fn clear(&mut self) {
        self.locations.clear();
        self.nodes.clear();
        self.unwritten_locations.clear();
        self.unwritten_nodes.clear();
    }
}

/// Decodes the body of a record of locations into `table`.
pub fn read_locations(
    mut body: WireReader<'_>,
    table: &mut IdTable<LocationId, Location>,
) -> Result<(), DecodeError> {
    let head: LocationBlock = body.fields()?;
    let [mut binaries, mut high_offsets, mut low_offsets] = body.columns()?;
    for id in id_range(head.first_id.0, head.count)? {
        let binary = BinaryId(binaries.varint_u32()?);
        let offset = high_offsets.varint()? << 8 | u64::from(low_offsets.byte()?);
        table.define(LocationId(id), Location { binary, offset })?;
    }
    Ok(())
}

/// Decodes the body of a record of stacks into `table`.
pub fn read_stacks(
    mut body: WireReader<'_>,
    table: &mut IdTable<StackId, StackNode>,
) -> Result<(), DecodeError> {
    let head: StackBlock = body.fields()?;
    let [mut callers, mut locations] = body.columns()?;
    let mut location_ids = RisingIdCodec::above(head.known_locations.0);
    for id in id_range(head.first_id.0, head.count)?.map(StackId) {
        let caller = StackId(match callers.varint_u32()? {
            0 => id.0.wrapping_sub(1),
            code => code - 1,
        });
        // Callers come first, so a walk along them always ends.
        if id <= StackId::LAST_EMPTY || caller >= id {
            return Err(DecodeError::Malformed);
        }
        let location = LocationId(location_ids.decode(locations.varint()?)?);
        table.define(id, StackNode { caller, location })?;
    }
    Ok(())
}

/// Decodes the body of a record of truncations into `causes`. Those of unknown stacks are left out.
pub fn read_truncations(
    mut body: WireReader<'_>,
    stacks: &IdTable<StackId, StackNode>,
    causes: &mut HashMap<StackId, Truncation>,
) -> Result<(), DecodeError> {
    let head: TruncationBlock = body.fields()?;
    let [mut ids, mut codes] = body.columns()?;
    let mut id = StackId(0);
    for _ in 0..head.count {
        id.0 = id.0.wrapping_add(ids.varint_u32()?);
        let cause = Truncation(codes.byte()?);
        if stacks.get(id).is_some() {
            causes.insert(id, cause);
        }
    }
    Ok(())
}
