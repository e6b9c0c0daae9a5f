//! Choosing the sizes of the rings, and shrinking them to fit the limit on locked memory.

use crate::error::{Error, Result};
use crate::events::CallGraph;
use crate::ring::RingSizes;
use crate::util::units;

const MAX_RING_BYTES: usize = 1 << 30;
const MIN_SIDEBAND_BYTES: usize = 32 << 10;
/// The most that a sample with a copy of the stack takes beside that copy.
const SAMPLE_OVERHEAD_BYTES: usize = 2048;

/// What the sizes of a recording's rings depend on.
#[derive(Clone, Copy, Debug)]
pub struct RingSizing {
    /// The size of the sample ring that the user has asked for with `-m`.
    pub requested_bytes: Option<usize>,
    pub call_graph: CallGraph,
    /// Whether an event can come in storms: a tracepoint, a counter, or a clock above 2 kHz.
    pub has_frequent_event: bool,
    pub cpu_count: usize,
    pub page_bytes: usize,
}

impl RingSizing {
    /// Returns the sizes to try first. It fails if the requested size cannot work.
    pub fn preferred(&self) -> Result<RingSizes> {
        let smallest = self.smallest().samples;
        let has_large_samples = self.call_graph.stack_copy_bytes().is_some();
        let samples = match self.requested_bytes {
            Some(bytes) if bytes > MAX_RING_BYTES => {
                return Err(Error::usage(format!(
                    "a ring of {} is too large; the limit is {}",
                    units::size(bytes as u64),
                    units::size(MAX_RING_BYTES as u64)
                )));
            }
            Some(bytes) if bytes.next_power_of_two().max(self.page_bytes) < smallest => {
                let size = units::size(bytes as u64);
                return Err(Error::usage(format!(
                    "a ring of {size} cannot hold one copy of a stack"
                ))
                .with_remedy(format!("Give -m at least {}.", units::size(smallest as u64))));
            }
            Some(bytes) => bytes.next_power_of_two().max(smallest),
            // In a storm of tracepoints, 64 KiB loses 3% of the samples, 512 KiB 0.1%, 4 MiB none.
            None if has_large_samples || self.has_frequent_event => 4 << 20,
            None => 1 << 20,
        };
        let sideband = if self.cpu_count <= 8 { 2 << 20 } else { 512 << 10 };
        Ok(RingSizes { samples, sideband })
    }

    /// Returns the smallest sizes that work.
    pub fn smallest(&self) -> RingSizes {
        let largest_sample = self
            .call_graph
            .stack_copy_bytes()
            .map_or(0, |bytes| bytes as usize + SAMPLE_OVERHEAD_BYTES);
        RingSizes {
            samples: largest_sample.next_power_of_two().max(self.page_bytes),
            sideband: MIN_SIDEBAND_BYTES.max(self.page_bytes),
        }
    }

    /// Returns the sizes to try after `sizes` did not fit, or `None` if there are no smaller ones.
    ///
    /// The larger ring is halved, but a size that the user has asked for is kept.
    pub fn shrink(&self, sizes: RingSizes) -> Option<RingSizes> {
        let RingSizes { samples, sideband } = sizes;
        let smallest = self.smallest();
        let can_shrink_samples = self.requested_bytes.is_none() && samples > smallest.samples;
        let can_shrink_sideband = sideband > smallest.sideband;
        if can_shrink_sideband && (sideband >= samples || !can_shrink_samples) {
            Some(RingSizes { samples, sideband: sideband / 2 })
        } else if can_shrink_samples {
            Some(RingSizes { samples: samples / 2, sideband })
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: RingSizing = RingSizing {
        requested_bytes: None,
        call_graph: CallGraph::FramePointer,
        has_frequent_event: false,
        cpu_count: 4,
        page_bytes: 4096,
    };
    const DWARF: RingSizing = RingSizing { call_graph: CallGraph::Dwarf(32 << 10), ..PLAIN };

    fn last_attempt(sizing: RingSizing) -> RingSizes {
        let attempts =
            std::iter::successors(sizing.preferred().ok(), |&sizes| sizing.shrink(sizes));
        attempts.last().unwrap()
    }

    #[test]
    fn storms_and_copies_of_stacks_get_larger_rings() {
        assert_eq!(PLAIN.preferred().unwrap().samples, 1 << 20);
        assert_eq!(DWARF.preferred().unwrap().samples, 4 << 20);
        assert_eq!(
            RingSizing { has_frequent_event: true, ..PLAIN }.preferred().unwrap().samples,
            4 << 20
        );
    }

    #[test]
    fn pages_of_64_kib_change_no_default() {
        let sizes = [PLAIN, DWARF].map(|sizing| RingSizing { page_bytes: 64 << 10, ..sizing });
        assert_eq!(sizes.map(|sizing| sizing.preferred().unwrap().samples), [1 << 20, 4 << 20]);
    }

    #[test]
    fn rings_shrink_until_one_sample_just_fits_but_never_below_the_users_size() {
        assert_eq!(last_attempt(PLAIN), RingSizes { samples: 4096, sideband: 32 << 10 });
        assert_eq!(last_attempt(DWARF), RingSizes { samples: 64 << 10, sideband: 32 << 10 });
        let requested = RingSizing { requested_bytes: Some(3 << 20), ..PLAIN };
        assert_eq!(last_attempt(requested), RingSizes { samples: 4 << 20, sideband: 32 << 10 });
    }

    #[test]
    fn a_ring_that_cannot_hold_one_stack_is_refused_with_the_least_size() {
        let error =
            RingSizing { requested_bytes: Some(32 << 10), ..DWARF }.preferred().unwrap_err();
        assert_eq!(error.remedy(), Some(&*format!("Give -m at least {}.", units::size(64 << 10))));
    }
}
