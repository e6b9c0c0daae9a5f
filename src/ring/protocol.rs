//! The reader's side of the kernel's ring protocol, over any memory, so that loom can check it.

use crate::records::Header;
use std::sync::atomic::Ordering;

const PREFETCH: usize = 2048;

/// A ring's two counters and its data. Both counters only grow.
pub trait RingMemory {
    /// A power of two.
    fn size(&self) -> usize;
    fn load_head(&self, order: Ordering) -> u64;
    fn store_tail(&self, tail: u64, order: Ordering);
    /// The slice is meaningful only between the tail and the head, which the producer leaves alone.
    fn bytes(&self, offset: usize, length: usize) -> &[u8];
    /// A hint that the bytes at `offset` will soon be read.
    fn prefetch(&self, _offset: usize) {}
}

pub struct Ring<M> {
    memory: M,
    tail: u64,
    /// Holds the one record in a lap that straddles the end.
    joined: Vec<u8>,
}

impl<M: RingMemory> Ring<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, tail: 0, joined: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.memory.load_head(Ordering::Relaxed) == self.tail
    }

    /// Visits the records that are in the ring now, with the room that was left behind each.
    /// Gives false if it met bytes that are no record, in which case the rest was skipped.
    #[inline]
    pub fn drain(&mut self, mut visit: impl FnMut(Header, &[u8], usize)) -> bool {
        let size = self.memory.size();
        // Acquire: the records below the head must be visible before they are read.
        let head = self.memory.load_head(Ordering::Acquire);
        let (first, mut released) = (self.tail, self.tail);
        while self.tail != head {
            let (offset, available) =
                (self.tail as usize & (size - 1), head.wrapping_sub(self.tail) as usize);
            // Records are 8-byte aligned, so a header never straddles the end.
            let header = Header::parse(self.memory.bytes(offset, Header::SIZE.min(size - offset)));
            let fits = |length: usize| {
                length >= Header::SIZE
                    && length.is_multiple_of(8)
                    && length <= available
                    && available <= size
            };
            let Some(header) = header.filter(|header| fits(header.size.into())) else {
                self.tail = head;
                self.memory.store_tail(head, Ordering::Release);
                return false;
            };
            let length = usize::from(header.size);
            // Each record's place depends on the one before, so the CPU would wait for them one at a time.
            for ahead in (PREFETCH..available.min(PREFETCH + length.min(256))).step_by(64) {
                self.memory.prefetch((offset + ahead) & (size - 1));
            }
            let record = if offset + length <= size {
                self.memory.bytes(offset, length)
            } else {
                self.joined.clear();
                self.joined.extend_from_slice(self.memory.bytes(offset, size - offset));
                self.joined.extend_from_slice(self.memory.bytes(0, offset + length - size));
                &self.joined
            };
            self.tail = self.tail.wrapping_add(length as u64);
            visit(header, &record[Header::SIZE..], size - self.tail.wrapping_sub(first) as usize);
            // Room goes back in steps, since each store costs the producer a cache miss.
            if self.tail == head || self.tail.wrapping_sub(released) as usize >= size / 8 {
                // Release: the reads above must be over before the producer overwrites those bytes.
                self.memory.store_tail(self.tail, Ordering::Release);
                released = self.tail;
            }
        }
        true
    }
}
