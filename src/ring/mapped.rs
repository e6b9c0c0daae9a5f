//! A ring mapped from the kernel, or from plain memory for benchmarks and tests.

use super::protocol::RingMemory;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use perf_event_open_sys::bindings::perf_event_mmap_page;
use std::ffi::c_void;
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A read-only mapping would make the kernel overwrite what has not been read.
const WRITABLE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

pub fn page_size() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .map_or(4096, |size| size as usize)
}

/// One control page, then `size` bytes of data.
struct Mapping {
    base: NonNull<c_void>,
    page: usize,
    size: usize,
}

// SAFETY: the mapping belongs to no thread. Its counters are atomics, and they divide the data between
// the one reader and the one producer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(
        size: usize,
        map: impl FnOnce(NonZeroUsize) -> nix::Result<NonNull<c_void>>,
    ) -> nix::Result<Self> {
        assert!(size.is_power_of_two(), "a ring's size is a power of two");
        let page = page_size();
        Ok(Self { base: map(NonZeroUsize::MIN.saturating_add(page + size - 1))?, page, size })
    }

    fn counter(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers pass the offset of an aligned u64 in the control page, which lives as long as `self`
        // and which both sides access only atomically.
        unsafe { AtomicU64::from_ptr(self.base.as_ptr().byte_add(offset).cast()) }
    }

    fn head(&self) -> &AtomicU64 {
        self.counter(offset_of!(perf_event_mmap_page, data_head))
    }

    fn tail(&self) -> &AtomicU64 {
        self.counter(offset_of!(perf_event_mmap_page, data_tail))
    }

    #[inline]
    fn data(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.size && length <= self.size - offset);
        self.base.as_ptr().cast::<u8>().wrapping_add(self.page + offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and every borrow of it borrows `self`.
        let _ = unsafe { munmap(self.base, self.page + self.size) };
    }
}

/// The reader's end of a ring.
pub struct MappedRing(Arc<Mapping>);

impl MappedRing {
    pub fn of_event(event: impl AsFd, size: usize) -> nix::Result<Self> {
        // SAFETY: the kernel picks the address, so no memory in use is replaced.
        let mapping = Mapping::new(size, |length| unsafe {
            mmap(None, length, WRITABLE, MapFlags::MAP_SHARED, event, 0)
        })?;
        Ok(Self(Arc::new(mapping)))
    }

    /// A ring in plain memory, with a stand-in for the kernel.
    pub fn in_memory(size: usize) -> nix::Result<(Self, Producer)> {
        // SAFETY: the kernel picks the address, so no memory in use is replaced.
        let mapping = Mapping::new(size, |length| unsafe {
            mmap_anonymous(None, length, WRITABLE, MapFlags::MAP_PRIVATE)
        })?;
        let mapping = Arc::new(mapping);
        Ok((Self(mapping.clone()), Producer(mapping)))
    }
}

impl RingMemory for MappedRing {
    #[inline]
    fn size(&self) -> usize {
        self.0.size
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
        // SAFETY: a prefetch reads nothing and cannot fault.
        unsafe {
            std::arch::x86_64::_mm_prefetch(
                self.0.data(offset, 0).cast(),
                std::arch::x86_64::_MM_HINT_T0,
            )
        };
    }

    #[inline]
    fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        // SAFETY: `data` checks the range. The only caller, `Ring::drain`, asks for bytes between the tail and
        // the head, which nobody writes, and is done with them before it moves the tail.
        unsafe { std::slice::from_raw_parts(self.0.data(offset, length), length) }
    }
}

/// Writes to an in-memory ring as the kernel does.
pub struct Producer(Arc<Mapping>);

impl Producer {
    /// Appends whole records, or gives false if they do not fit.
    pub fn push(&mut self, records: &[u8]) -> bool {
        let ring = &self.0;
        let head = ring.head().load(Ordering::Relaxed);
        if (head - ring.tail().load(Ordering::Acquire)) as usize + records.len() > ring.size {
            return false;
        }
        let offset = head as usize & (ring.size - 1);
        let (first, second) = records.split_at(records.len().min(ring.size - offset));
        for (part, offset) in [(first, offset), (second, 0)] {
            // SAFETY: `data` checks the range, which lies between the head and the tail, where the reader
            // does not look. `&mut self` makes this the only producer.
            unsafe {
                std::ptr::copy_nonoverlapping(
                    part.as_ptr(),
                    ring.data(offset, part.len()),
                    part.len(),
                )
            };
        }
        ring.head().store(head + records.len() as u64, Ordering::Release);
        true
    }
}
