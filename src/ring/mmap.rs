//! The memory of a ring that is shared with the kernel.

use super::protocol::RingMemory;
use crate::sys;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use perf_event_open_sys::bindings::perf_event_mmap_page;
use std::ffi::c_void;
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// With a read-only mapping, the kernel would overwrite records that have not been read.
const WRITABLE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// A mapping of one control page, followed by `data_size` bytes of data.
struct RingMmap {
    base: NonNull<c_void>,
    page_size: usize,
    data_size: usize,
}

// SAFETY: the mapping belongs to no thread. Its counters are atomics, and they divide the data
// between the one reader and the one producer.
unsafe impl Send for RingMmap {}
// SAFETY: as above.
unsafe impl Sync for RingMmap {}

impl RingMmap {
    /// Maps a ring by calling `map` with its length in bytes.
    fn new(
        data_size: usize,
        map: impl FnOnce(NonZeroUsize) -> nix::Result<NonNull<c_void>>,
    ) -> nix::Result<Self> {
        assert!(data_size.is_power_of_two(), "a ring's size is a power of two");
        let page_size = sys::page_size();
        let length = NonZeroUsize::new(page_size + data_size).expect("a page is not empty");
        Ok(Self { base: map(length)?, page_size, data_size })
    }

    fn counter(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers pass the offset of an aligned u64 in the control page, which lives as
        // long as `self`, and which both sides access only atomically.
        unsafe { AtomicU64::from_ptr(self.base.as_ptr().byte_add(offset).cast()) }
    }

    fn head(&self) -> &AtomicU64 {
        self.counter(offset_of!(perf_event_mmap_page, data_head))
    }

    fn tail(&self) -> &AtomicU64 {
        self.counter(offset_of!(perf_event_mmap_page, data_tail))
    }

    /// Returns a pointer to a range of the data, and panics if the range passes its end.
    #[inline]
    fn data(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.data_size && length <= self.data_size - offset);
        self.base.as_ptr().cast::<u8>().wrapping_add(self.page_size + offset)
    }
}

impl Drop for RingMmap {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and every borrow of it borrows `self`.
        let _ = unsafe { munmap(self.base, self.page_size + self.data_size) };
    }
}

/// The reader's end of a ring in memory.
pub struct MappedRing(Arc<RingMmap>);

impl MappedRing {
    /// Maps the ring of an open event, with `size` bytes of data, which must be a power of two.
    pub fn of_event(event: impl AsFd, size: usize) -> nix::Result<Self> {
        // SAFETY: the kernel picks the address, so no memory in use is replaced.
        let map = |length| unsafe { mmap(None, length, WRITABLE, MapFlags::MAP_SHARED, event, 0) };
        Ok(Self(Arc::new(RingMmap::new(size, map)?)))
    }
}

impl RingMemory for MappedRing {
    #[inline]
    fn size(&self) -> usize {
        self.0.data_size
    }

    #[inline]
    fn load_head(&self, order: Ordering) -> u64 {
        self.0.head().load(order)
    }

    #[inline]
    fn store_tail(&self, tail: u64, order: Ordering) {
        self.0.tail().store(tail, order);
    }

    #[cfg(target_arch = "x86_64")]
    #[inline]
    fn prefetch(&self, offset: usize) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch reads nothing and cannot fault.
        unsafe { _mm_prefetch(self.0.data(offset, 0).cast(), _MM_HINT_T0) };
    }

    #[inline]
    fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        // SAFETY: `data` checks the range. The only caller, `Ring::read`, asks for bytes between
        // the tail and the head, which nobody writes, and is done with them before it moves the
        // tail.
        unsafe { std::slice::from_raw_parts(self.0.data(offset, length), length) }
    }
}

/// A stand-in for the kernel, which writes to a ring in anonymous memory.
#[cfg(feature = "testing")]
pub struct Producer(Arc<RingMmap>);

#[cfg(feature = "testing")]
impl Producer {
    /// Creates a ring of `size` bytes, and returns both its ends.
    pub fn with_ring(size: usize) -> nix::Result<(Self, MappedRing)> {
        use nix::sys::mman::mmap_anonymous;
        // SAFETY: the kernel picks the address, so no memory in use is replaced.
        let map = |length| unsafe { mmap_anonymous(None, length, WRITABLE, MapFlags::MAP_PRIVATE) };
        let memory = Arc::new(RingMmap::new(size, map)?);
        Ok((Self(memory.clone()), MappedRing(memory)))
    }

    /// Appends complete records, or returns false if they do not fit.
    pub fn push(&mut self, records: &[u8]) -> bool {
        let ring = &self.0;
        let head = ring.head().load(Ordering::Relaxed);
        let used = (head - ring.tail().load(Ordering::Acquire)) as usize;
        if used + records.len() > ring.data_size {
            return false;
        }
        let copy = |bytes: &[u8], offset: usize| {
            // SAFETY: `data` checks the range, which lies between the head and the tail, where the
            // reader does not look. `&mut self` makes this the only producer.
            unsafe {
                ring.data(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
            };
        };
        let offset = head as usize & (ring.data_size - 1);
        let (before_end, wrapped) = records.split_at(records.len().min(ring.data_size - offset));
        copy(before_end, offset);
        copy(wrapped, 0);
        ring.head().store(head + records.len() as u64, Ordering::Release);
        true
    }
}
