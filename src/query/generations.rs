//! Numbers the namespaces that have held one inode, across segments and files.

use crate::format::entries::{Namespace, Origin};
use foldhash::HashMap;

struct Holder {
    boot: String,
    run: u64,
    ordinal: u32,
    /// The end of the last segment that had it.
    last_seen: u64,
}

#[derive(Default)]
pub struct Generations {
    /// By run, kind, inode and generation.
    ordinals: HashMap<(u64, u32, u64, u32), u32>,
    /// The newest holder, by host, kind and inode.
    holders: HashMap<String, HashMap<(u32, u64), Holder>>,
}

impl Generations {
    /// 1 for the first holder of the inode that was asked about, 2 for the next, and so on.
    pub fn ordinal(&mut self, origin: &Origin, namespace: &Namespace, segment_end: u64) -> u32 {
        let Namespace { kind, inode, generation, found_since, .. } = *namespace;
        if !self.holders.contains_key(&origin.host) {
            self.holders.insert(origin.host.clone(), HashMap::default());
        }
        let Some(holders) = self.holders.get_mut(&origin.host) else { return 1 };
        let newest = holders.get(&(kind, inode));
        let ordinal = *self.ordinals.entry((origin.run, kind, inode, generation)).or_insert_with(|| match newest {
            // A restarted recorder finds it in a process that was already there while the earlier one saw it.
            Some(holder)
                if holder.run != origin.run
                    && holder.boot == origin.boot_id
                    && found_since.is_some_and(|since| since <= holder.last_seen) =>
            {
                holder.ordinal
            }
            Some(holder) => holder.ordinal + 1,
            None => 1,
        });
        if newest.is_none_or(|holder| holder.ordinal <= ordinal) {
            holders.insert(
                (kind, inode),
                Holder { boot: origin.boot_id.clone(), run: origin.run, ordinal, last_seen: segment_end },
            );
        }
        ordinal
    }
}
