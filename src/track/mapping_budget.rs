//! The limit on the memory that the mappings of all processes take together.
//!
//! One process can have 65,530 mappings with paths of 4 KiB, and can fork. When the limit is
//! passed, the processes that take most lose their mappings, and so the names of their functions.

use super::{MappedImage, Mapping, Maps, Tracker};
use crate::model::Pid;
use crate::util::Dropped;

const MAX_MAPPING_BYTES: usize = 128 << 20;
/// Adding up all mappings is slow, so it is done only after this much has been added.
const CHECK_INTERVAL_BYTES: usize = MAX_MAPPING_BYTES / 8;

/// One process's share of the memory of its mappings, which it may share with its relatives.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Usage {
    bytes: usize,
    pid: Pid,
}

fn heap_bytes<I: MappedImage>(maps: &Maps<I>) -> usize {
    let bytes: usize =
        maps.iter().map(|mapping| size_of::<Mapping<I>>() + mapping.image.heap_bytes()).sum();
    bytes / maps.share_count()
}

impl<I: MappedImage> Tracker<I> {
    /// Counts the memory that new mappings have taken, and enforces the limit now and then.
    pub(super) fn charge_mapping_bytes(&mut self, bytes: usize) {
        self.unchecked_mapping_bytes += bytes;
        if self.unchecked_mapping_bytes < CHECK_INTERVAL_BYTES {
            return;
        }
        self.unchecked_mapping_bytes = 0;
        let mut usages: Vec<Usage> = self
            .processes
            .iter()
            .map(|(&pid, process)| Usage { bytes: heap_bytes(&process.address_space.maps), pid })
            .collect();
        usages.sort_unstable();
        let mut total: usize = usages.iter().map(|usage| usage.bytes).sum();
        while total > MAX_MAPPING_BYTES
            && let Some(largest) = usages.pop()
            && let Some(process) = self.processes.get_mut(&largest.pid)
        {
            total -= largest.bytes;
            Dropped::Mapping.add(process.address_space.maps.len());
            process.address_space.maps = Maps::default();
        }
    }
}
