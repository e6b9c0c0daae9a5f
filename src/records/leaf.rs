//! Making a sample's callchain start at the instruction that was sampled.
//!
//! The kernel's callchain starts where the interrupt arrived. With PEBS or IBS that is some
//! instructions after the sampled one, which only the sample's `ip` and mode tell, and it can be on
//! the other side of the kernel's boundary. For a KVM guest, the callchain is empty and the
//! registers are those of the host's thread.

use super::callchain_marker::{CUT, HYPERVISOR, KERNEL, USER};
use super::{Callchain, GUEST_ADDRESS, RawSample, misc, words};

/// Returns whether the sample whose header has `header_misc` was taken in a guest.
#[inline]
pub fn is_in_guest(header_misc: u16) -> bool {
    matches!(header_misc & misc::CPUMODE_MASK, misc::GUEST_KERNEL | misc::GUEST_USER)
}

/// Returns the callchain of `sample` with the sampled instruction first, and [`CUT`] last if it
/// lacks frames. That is the kernel's own for most samples, and else it is built in `buffer`.
#[inline]
pub fn corrected_callchain<'a>(
    header_misc: u16,
    sample: &RawSample<'a>,
    buffer: &'a mut Vec<u8>,
) -> &'a [u8] {
    let marker = match header_misc & misc::CPUMODE_MASK {
        misc::KERNEL => KERNEL,
        misc::USER => USER,
        _ => HYPERVISOR,
    };
    let callchain = Callchain(sample.callchain);
    let is_cut = sample.is_callchain_cut || callchain.deferred_cookie().is_some();
    let starts_at_ip = words(sample.callchain).take(2).eq([marker, sample.ip]);
    if starts_at_ip && !is_cut && marker != HYPERVISOR {
        return sample.callchain;
    }
    buffer.clear();
    if is_in_guest(header_misc) {
        append_part(buffer, KERNEL, Some(GUEST_ADDRESS), std::iter::empty());
        return buffer;
    }
    append_from_ip(buffer, marker, sample);
    if is_cut {
        buffer.extend(CUT.to_ne_bytes());
    }
    buffer
}

/// Appends the callchain of `sample`, whose `ip` is in the part that `marker` begins.
fn append_from_ip(buffer: &mut Vec<u8>, marker: u64, sample: &RawSample<'_>) {
    let callchain = Callchain(sample.callchain);
    // The kernel hides an address that the event may not see as zero.
    let has_ip = sample.ip != 0 || sample.callchain.len() <= 8;
    let leaf_of = |part: u64| (has_ip && marker == part).then_some(sample.ip);
    if leaf_of(USER).is_none() {
        append_part(buffer, KERNEL, leaf_of(KERNEL), callchain.addresses_after(KERNEL));
    }
    append_part(buffer, USER, leaf_of(USER), callchain.addresses_after(USER));
}

/// Appends `marker` and `addresses`, with `leaf` in place of the first if there is one.
fn append_part(
    buffer: &mut Vec<u8>,
    marker: u64,
    leaf: Option<u64>,
    mut addresses: impl Iterator<Item = u64>,
) {
    let interrupted = addresses.next();
    let Some(first) = leaf.or(interrupted) else { return };
    for word in [marker, first].into_iter().chain(addresses) {
        buffer.extend(word.to_ne_bytes());
    }
}
