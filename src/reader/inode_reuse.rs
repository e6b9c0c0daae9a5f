//! Numbering the namespaces that have had the same inode, across the runs of one host.
//!
//! The kernel gives a dead namespace's inode to the next new one. [`InodeReuse`] gives each an
//! *ordinal*, which reports show as `4026532301#2`. Within one run of the recorder the ordinal
//! follows from the recorder's own count, so neither a filter nor damage changes it.

use crate::format::RunId;
use crate::format::records::SegmentHeader;
use crate::model::{MonotonicNs, Namespace, NamespaceKind};
use foldhash::HashMap;

/// An inode number among the namespaces of one kind.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Inode {
    kind: NamespaceKind,
    number: u64,
}

/// An inode as one run of the recorder saw it.
#[derive(PartialEq, Eq, Hash)]
struct InodeInRun {
    run: RunId,
    inode: Inode,
}

/// The newest namespace that has had an inode.
struct Generation {
    boot_id: String,
    ordinal: u32,
    /// The end of the last segment that had it.
    last_seen: MonotonicNs,
}

impl Generation {
    /// Returns whether `namespace`, which a later run has seen, is this same namespace.
    ///
    /// It is, if that run found it in a process that already existed while the earlier one saw it.
    fn survives_as(&self, header: &SegmentHeader, namespace: &Namespace) -> bool {
        self.boot_id == header.boot_id
            && namespace.found_since.is_some_and(|since| since <= self.last_seen)
    }
}

/// The ordinals that have been given on one host. Segments must first be passed to it oldest first.
#[derive(Default)]
pub struct InodeReuse {
    /// The ordinal of each run's generation 0.
    first_ordinals: HashMap<InodeInRun, u32>,
    newest: HashMap<Inode, Generation>,
}

impl InodeReuse {
    /// Returns 1 for the first namespace that had the inode, 2 for the next, and so on.
    pub fn ordinal(
        &mut self,
        header: &SegmentHeader,
        namespace: &Namespace,
        segment_end: MonotonicNs,
    ) -> u32 {
        let inode = Inode { kind: namespace.kind, number: namespace.inode };
        let newest = self.newest.get(&inode);
        let first_ordinal = self
            .first_ordinals
            .entry(InodeInRun { run: header.run, inode })
            .or_insert_with(|| match newest {
                Some(newest) if newest.survives_as(header, namespace) => {
                    newest.ordinal.wrapping_sub(namespace.generation)
                }
                Some(newest) => newest.ordinal.wrapping_add(1),
                None => 1,
            });
        let ordinal = first_ordinal.wrapping_add(namespace.generation);
        if newest.is_none_or(|newest| newest.ordinal <= ordinal) {
            let boot_id = header.boot_id.clone();
            self.newest.insert(inode, Generation { boot_id, ordinal, last_seen: segment_end });
        }
        ordinal
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_keeps_a_namespace_that_lived_through_it_and_no_other() {
        let mut reuse = InodeReuse::default();
        let mut ordinal = |run, boot_id: &str, generation, found_since: Option<u64>, end| {
            let header = SegmentHeader {
                run: RunId(run),
                boot_id: boot_id.into(),
                writer: "nsrecord".into(),
                ..SegmentHeader::default()
            };
            let found_since = found_since.map(MonotonicNs);
            let namespace = Namespace { inode: 9, generation, found_since, ..Namespace::default() };
            reuse.ordinal(&header, &namespace, MonotonicNs(end))
        };
        assert_eq!(ordinal(1, "a", 0, None, 100), 1);
        assert_eq!(ordinal(1, "a", 2, None, 100), 3);
        // The second run finds it in a process that the first run could have seen.
        assert_eq!(ordinal(2, "a", 0, Some(90), 200), 3);
        assert_eq!(ordinal(2, "a", 1, None, 200), 4);
        // The third finds it in a process that started while no recorder ran.
        assert_eq!(ordinal(3, "a", 0, Some(250), 300), 5);
        // No namespace outlives a reboot.
        assert_eq!(ordinal(4, "b", 0, Some(0), 50), 6);
    }
}
