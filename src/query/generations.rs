//! Numbers the namespaces that have held one inode, across segments and files.
//!
//! Within a run the number follows from the recorder's own count, so neither a filter nor damage changes it.

use crate::format::entries::{Namespace, Origin};
use foldhash::HashMap;

struct Holder {
    boot: String,
    ordinal: u32,
    /// The end of the last segment that had it.
    last_seen: u64,
}

#[derive(Default)]
pub struct Generations {
    /// What a run's generations of an inode count from, by run, kind and inode.
    bases: HashMap<(u64, u32, u64), u32>,
    /// The newest holder, by host, kind and inode.
    holders: HashMap<String, HashMap<(u32, u64), Holder>>,
}

impl Generations {
    /// 1 for the first holder of the inode, 2 for the next, and so on.
    pub fn ordinal(&mut self, origin: &Origin, namespace: &Namespace, segment_end: u64) -> u32 {
        let Namespace { kind, inode, generation, found_since, .. } = *namespace;
        // Damage took the segment's origin, so nothing ties it to other segments.
        if origin.writer.is_empty() {
            return generation.wrapping_add(1);
        }
        let holders = self.holders.entry(origin.host.clone()).or_default();
        let newest = holders.get(&(kind, inode));
        let base = *self.bases.entry((origin.run, kind, inode)).or_insert_with(|| match newest {
            // A restarted recorder finds it in a process that was already there while the earlier one saw it.
            Some(holder)
                if holder.boot == origin.boot_id
                    && found_since.is_some_and(|since| since <= holder.last_seen) =>
            {
                holder.ordinal.wrapping_sub(generation)
            }
            Some(holder) => holder.ordinal.wrapping_add(1),
            None => 1,
        });
        let ordinal = base.wrapping_add(generation);
        if newest.is_none_or(|holder| holder.ordinal <= ordinal) {
            holders.insert(
                (kind, inode),
                Holder { boot: origin.boot_id.clone(), ordinal, last_seen: segment_end },
            );
        }
        ordinal
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_keeps_a_namespace_that_lived_through_it_and_no_other() {
        let mut generations = Generations::default();
        let mut ordinal = |run, boot: &str, generation, found_since, end| {
            let origin = Origin {
                run,
                boot_id: boot.into(),
                writer: "nsrecord".into(),
                ..Origin::default()
            };
            generations.ordinal(
                &origin,
                &Namespace { inode: 9, generation, found_since, ..Namespace::default() },
                end,
            )
        };
        assert_eq!([ordinal(1, "a", 0, None, 100), ordinal(1, "a", 2, None, 100)], [1, 3]);
        assert_eq!([ordinal(2, "a", 0, Some(90), 200), ordinal(2, "a", 1, None, 200)], [3, 4]);
        assert_eq!([ordinal(3, "a", 0, Some(250), 300), ordinal(4, "b", 0, Some(0), 50)], [5, 6]);
    }
}
