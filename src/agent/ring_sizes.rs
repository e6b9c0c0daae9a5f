//! Choosing the sizes of the rings, and shrinking them to fit the limit on locked memory.

use crate::error::{Error, Result};
use crate::events::CallGraph;
use crate::ring::RingSizes;
use crate::util::units;

const MAX_RING_BYTES: usize = 1 << 30;
const MIN_SIDEBAND_BYTES: usize = 32 << 10;
/// The most that a sample with a copy of the stack takes beside that copy.
const SAMPLE_OVERHEAD_BYTES: usize = 2048;

/// The largest sample ring that is chosen. In a storm of tracepoints, 64 KiB loses 3% of the
/// samples, 512 KiB 0.1%, and this none.
const MAX_DEFAULT_BYTES: usize = 4 << 20;
/// About what a sample without a copy takes at most.
const CALLCHAIN_SAMPLE_BYTES: usize = 1024;
/// Up to this many CPUs, the rings take little in all, and few of them must hold each burst.
const MAX_SMALL_HOST_CPUS: usize = 8;

/// What the sizes of a recording's rings depend on.
#[derive(Clone, Copy, Debug)]
pub struct RingSizing {
    /// The size of the sample ring that the user has asked for with `-m`.
    pub requested_bytes: Option<usize>,
    pub call_graph: CallGraph,
    /// Whether an event can come in storms: a tracepoint, a counter, or a clock above 2 kHz.
    pub has_frequent_event: bool,
    /// The samples a second of all other events, on one CPU.
    pub hertz: usize,
    pub cpu_count: usize,
    pub page_bytes: usize,
}

impl RingSizing {
    /// Returns the sizes to try first. It fails if the requested size cannot work.
    pub fn preferred(&self) -> Result<RingSizes> {
        let smallest = self.smallest().samples;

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
            None if self.has_frequent_event => MAX_DEFAULT_BYTES,
            None => self.size_for_rate().max(smallest),
        };
        let sideband = match self.cpu_count {
            ..=MAX_SMALL_HOST_CPUS => 2 << 20,
            33.. => 256 << 10,
            _ => 512 << 10,
        };
        Ok(RingSizes { samples, sideband })
    }

    /// Returns a size that holds the samples of 0.3 s, or on a small host of four times that.
    fn size_for_rate(&self) -> usize {
        let copy_bytes = self.call_graph.stack_copy_bytes().unwrap_or(0) as usize;
        let bytes = (self.hertz * (copy_bytes + CALLCHAIN_SAMPLE_BYTES) * 3 / 10).max(256 << 10);
        let factor = if self.cpu_count <= MAX_SMALL_HOST_CPUS { 4 } else { 1 };
        (factor * bytes).next_power_of_two().min(MAX_DEFAULT_BYTES)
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
        hertz: 99,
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
    fn a_large_host_has_rings_by_its_rate() {
        let sizes = |hertz| RingSizing { cpu_count: 256, hertz, ..DWARF }.preferred().unwrap();
        assert_eq!(sizes(99), RingSizes { samples: 1 << 20, sideband: 256 << 10 });
        assert_eq!([49, 999].map(|hertz| sizes(hertz).samples), [512 << 10, 4 << 20]);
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
