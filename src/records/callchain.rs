//! `PERF_SAMPLE_CALLCHAIN`: the addresses that the kernel found by following frame pointers.

use super::words;

/// The values in a callchain that say whose addresses follow: `PERF_CONTEXT_*`.
pub mod callchain_marker {
    pub use perf_event_open_sys::bindings::{
        PERF_CONTEXT_GUEST as GUEST, PERF_CONTEXT_KERNEL as KERNEL, PERF_CONTEXT_USER as USER,
    };

    /// This value and all above it are markers, not addresses.
    pub const FIRST: u64 = perf_event_open_sys::bindings::PERF_CONTEXT_MAX;
}

/// A sample's callchain: 64-bit markers and addresses, innermost first.
#[derive(Clone, Copy, Debug)]
pub struct Callchain<'a>(pub &'a [u8]);

impl<'a> Callchain<'a> {
    /// Returns an address inside each kernel frame's current instruction, innermost first.
    pub fn kernel_pcs(self) -> impl Iterator<Item = u64> + 'a {
        self.pcs_after(callchain_marker::KERNEL)
    }

    /// Returns an address inside each user frame's current instruction, innermost first.
    pub fn user_pcs(self) -> impl Iterator<Item = u64> + 'a {
        self.pcs_after(callchain_marker::USER)
    }

    /// Returns the addresses between `marker` and the next marker.
    ///
    /// The first address after a marker is exact, and the others are return addresses. A return
    /// address can be the first byte of the next function, so those are moved one byte back.
    fn pcs_after(self, marker: u64) -> impl Iterator<Item = u64> + 'a {
        let after_marker = match words(self.0).position(|word| word == marker) {
            Some(index) => &self.0[(index + 1) * 8..],
            None => &[],
        };
        words(after_marker)
            .take_while(|&word| word < callchain_marker::FIRST)
            .enumerate()
            .map(|(depth, address)| address.wrapping_sub(u64::from(depth > 0)))
    }
}
