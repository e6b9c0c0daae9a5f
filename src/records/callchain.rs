//! `PERF_SAMPLE_CALLCHAIN`: the addresses that the kernel found by following frame pointers.

use super::words;

/// The default of `kernel.perf_event_max_stack`: the most addresses in a callchain.
pub const DEFAULT_MAX_STACK: u32 = 127;
/// The kernel address that stands for all code of a KVM guest. No kernel has code there.
pub const GUEST_ADDRESS: u64 = 0xffff_ffff_ffff_0000;

/// The values in a callchain that say whose addresses follow: `PERF_CONTEXT_*`.
pub mod callchain_marker {
    pub use perf_event_open_sys::bindings::{
        PERF_CONTEXT_HV as HYPERVISOR, PERF_CONTEXT_KERNEL as KERNEL, PERF_CONTEXT_USER as USER,
    };

    /// What follows is no address, but the cookie of a later record that has the user's part.
    pub const USER_DEFERRED: u64 = -640_i64 as u64;
    /// nsrecord's own last word of a callchain that is known to lack its outer frames.
    pub const CUT: u64 = -4000_i64 as u64;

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

    /// Returns whether it is known to lack its outer frames.
    pub fn is_cut(self) -> bool {
        self.0.ends_with(&callchain_marker::CUT.to_ne_bytes())
    }

    /// Returns the cookie that stands for its user's part, if the kernel has deferred that.
    #[inline]
    pub fn deferred_cookie(self) -> Option<u64> {
        let mut last_two = words(self.0.last_chunk::<16>()?);
        let marker = last_two.next()?;
        last_two.next().filter(|_| marker == callchain_marker::USER_DEFERRED)
    }

    /// Returns the addresses between `marker` and the next marker.
    ///
    /// The first address after a marker is exact, and the others are return addresses. A return
    /// address can be the first byte of the next function, so those are moved one byte back.
    fn pcs_after(self, marker: u64) -> impl Iterator<Item = u64> + 'a {
        let addresses = self.addresses_after(marker).enumerate();
        addresses.map(|(depth, address)| address.wrapping_sub(u64::from(depth > 0)))
    }

    /// Returns the addresses of the part that `marker` begins, as the kernel wrote them.
    pub(super) fn addresses_after(self, marker: u64) -> impl Iterator<Item = u64> + 'a {
        let after_marker = match words(self.0).position(|word| word == marker) {
            Some(index) => &self.0[(index + 1) * 8..],
            None => &[],
        };
        words(after_marker).take_while(|&word| word < callchain_marker::FIRST)
    }
}
