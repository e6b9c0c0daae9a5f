//! Namespace sets as columns. Neighbouring sets share most members, and a reused inode's generation rises by one.

use super::Fault;
use super::entries::{Namespace, NamespaceSet, NamespaceSetBlock};
use super::wire::{Input, Payload, narrow, put_varint, unzigzag, zigzag};
use foldhash::HashMap;

const MOST_MEMBERS: u64 = 256;

/// What a member is written against. It starts afresh in each record.
#[derive(Default)]
struct History {
    of_kind: HashMap<u32, Namespace>,
    inode: u64,
    generations: HashMap<(u32, u64), u32>,
}

/// `sets` have consecutive ids.
pub fn write(sets: &[NamespaceSet], payload: &mut Payload) {
    let Some(first) = sets.first() else { return };
    let ([mut shapes, mut inodes, mut generations, mut details], mut history) =
        ([const { Vec::new() }; 4], History::default());
    for NamespaceSet { members, .. } in sets {
        put_varint(&mut shapes, members.len() as u64);
        for &member @ Namespace { kind, dev, inode, generation, found_since } in members {
            let is_new = history.of_kind.insert(kind, member) != Some(member);
            put_varint(&mut shapes, u64::from(kind) << 1 | u64::from(is_new));
            if is_new {
                put_varint(
                    &mut inodes,
                    zigzag(inode.wrapping_sub(std::mem::replace(&mut history.inode, inode))),
                );
                put_varint(
                    &mut generations,
                    generation
                        .wrapping_sub(
                            history.generations.insert((kind, inode), generation).unwrap_or(0),
                        )
                        .into(),
                );
                put_varint(&mut details, dev);
                put_varint(&mut details, found_since.map_or(0, |time| time.saturating_add(1)));
            }
        }
    }
    payload.block(
        &NamespaceSetBlock { first_id: first.id, count: sets.len() as u32 },
        &[shapes, details, generations, inodes],
    );
}

pub fn read(
    mut body: Input<'_>,
    mut add: impl FnMut(NamespaceSet) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let head: NamespaceSetBlock = body.entry()?;
    let ([mut shapes, mut details, mut generations, mut inodes], mut history) =
        (body.columns()?, History::default());
    for id in head.first_id..head.first_id.checked_add(head.count).ok_or(Fault::Malformed)? {
        let count =
            Some(shapes.varint()?).filter(|&count| count <= MOST_MEMBERS).ok_or(Fault::TooLarge)?;
        let member = |_: u64| {
            let shape = shapes.varint()?;
            let kind = narrow(shape >> 1)?;
            if shape & 1 == 1 {
                history.inode = history.inode.wrapping_add(unzigzag(inodes.varint()?));
                let generation = history.generations.entry((kind, history.inode)).or_default();
                *generation = generation.wrapping_add(generations.id()?);
                let (dev, found_since) = (details.varint()?, details.varint()?.checked_sub(1));
                history.of_kind.insert(
                    kind,
                    Namespace {
                        kind,
                        dev,
                        inode: history.inode,
                        generation: *generation,
                        found_since,
                    },
                );
            }
            history.of_kind.get(&kind).copied().ok_or(Fault::Malformed)
        };
        add(NamespaceSet { id, members: (0..count).map(member).collect::<Result<_, _>>()? })?;
    }
    Ok(())
}
