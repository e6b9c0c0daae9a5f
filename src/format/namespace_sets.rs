//! The columns of [`NamespaceSet`]s.
//!
//! Neighbouring sets share most members, so a member that repeats takes one byte. The generation
//! of a reused inode mostly rises by one, so it is stored as a difference.

use super::records::{NamespaceSet, NamespaceSetBlock};
use super::wire::{DeltaCodec, PayloadWriter, WireReader, id_range, put_varint, to_u32};
use super::{DecodeError, NamespaceSetId};
use crate::model::{MonotonicNs, Namespace, NamespaceKind};
use foldhash::HashMap;

const MAX_MEMBERS: u64 = 256;

/// The earlier members of the record, against which the next is delta-coded.
#[derive(Default)]
struct History {
    last_of_kind: HashMap<NamespaceKind, Namespace>,
    inodes: DeltaCodec,
    /// The last generation of each kind and inode.
    generations: HashMap<(NamespaceKind, u64), u32>,
}

/// Appends one record with `sets`, whose ids must be consecutive, unless there are none.
pub fn write(sets: &[NamespaceSet], payload: &mut PayloadWriter) {
    let Some(first) = sets.first() else { return };
    let [mut shapes, mut details, mut generations, mut inodes] = [const { Vec::new() }; 4];
    let mut history = History::default();
    for set in sets {
        put_varint(&mut shapes, set.members.len() as u64);
        for &member in &set.members {
            let Namespace { kind, dev, inode, generation, found_since } = member;
            let is_new = history.last_of_kind.insert(kind, member) != Some(member);
            put_varint(&mut shapes, u64::from(kind.0) << 1 | u64::from(is_new));
            if is_new {
                let last_generation = history.generations.insert((kind, inode), generation);
                put_varint(&mut inodes, history.inodes.encode(inode));
                put_varint(
                    &mut generations,
                    generation.wrapping_sub(last_generation.unwrap_or(0)).into(),
                );
                put_varint(&mut details, dev);
                put_varint(&mut details, found_since.map_or(0, |time| time.0.saturating_add(1)));
            }
        }
    }
    let head = NamespaceSetBlock { first_id: first.id, count: sets.len() as u32 };
    payload.block(&head, &[shapes, details, generations, inodes]);
}

/// Decodes the body of such a record, and passes each set to `add`.
pub fn read(
    mut body: WireReader<'_>,
    mut add: impl FnMut(NamespaceSet) -> Result<(), DecodeError>,
) -> Result<(), DecodeError> {
    let head: NamespaceSetBlock = body.fields()?;
    let [mut shapes, mut details, mut generations, mut inodes] = body.columns()?;
    let mut history = History::default();
    for id in id_range(head.first_id.0, head.count)? {
        let count = shapes.varint()?;
        if count > MAX_MEMBERS {
            return Err(DecodeError::TooLarge);
        }
        let mut members = Vec::with_capacity(count as usize);
        for _ in 0..count {
            let shape = shapes.varint()?;
            let kind = NamespaceKind(to_u32(shape >> 1)?);
            let is_new = shape & 1 == 1;
            if is_new {
                let inode = history.inodes.decode(inodes.varint()?);
                let generation = history.generations.entry((kind, inode)).or_default();
                *generation = generation.wrapping_add(generations.varint_u32()?);
                let dev = details.varint()?;
                let found_since = details.varint()?.checked_sub(1).map(MonotonicNs);
                let member = Namespace { kind, dev, inode, generation: *generation, found_since };
                history.last_of_kind.insert(kind, member);
            }
            members.push(*history.last_of_kind.get(&kind).ok_or(DecodeError::Malformed)?);
        }
        add(NamespaceSet { id: NamespaceSetId(id), members })?;
    }
    Ok(())
}
