//! The reader's side of the kernel's ring protocol. It works on any memory, so loom can check it.

use crate::records::Header;
use std::sync::atomic::Ordering;

/// How far ahead of the current record the CPU is asked to load the ring.
const PREFETCH_BYTES: usize = 2048;
const CACHE_LINE_BYTES: usize = 64;

/// A ring's data and its two counters. Both count bytes since the start, and only grow.
pub trait RingMemory {
    /// Returns the size of the data in bytes, which is a power of two.
    fn size(&self) -> usize;

    /// Returns how far the producer has written.
    fn load_head(&self, order: Ordering) -> u64;

    /// Tells the producer how far the reader has read.
    fn store_tail(&self, tail: u64, order: Ordering);

    /// Returns a range of the data. It must lie between the tail and the head, where the producer
    /// does not write.
    fn bytes(&self, offset: usize, length: usize) -> &[u8];

    /// Hints that the bytes at `offset` will soon be read.
    fn prefetch(&self, _offset: usize) {}
}

/// One record in a ring.
pub struct RingRecord<'a> {
    pub header: Header,
    pub body: &'a [u8],
    /// How many bytes were free behind it, if none were released while the producer wrote it.
    pub free_bytes: usize,
}

/// The reader of one ring.
pub struct Ring<M> {
    memory: M,
    tail: u64,
    /// A copy of the record that wraps around the end of the data, which one in each lap does.
    joined: Vec<u8>,
}

impl<M: RingMemory> Ring<M> {
    /// Creates the reader of a ring from which nothing has been read.
    pub fn new(memory: M) -> Self {
        Self { memory, tail: 0, joined: Vec::new() }
    }

    /// Returns whether all records have been read.
    pub fn is_empty(&self) -> bool {
        self.memory.load_head(Ordering::Relaxed) == self.tail
    }

    /// Visits the records that are in the ring now, and frees their space.
    ///
    /// Returns false if it met bytes that are not a record, in which case it skips all the rest.
    #[inline]
    pub fn drain(&mut self, visit: impl FnMut(RingRecord<'_>)) -> bool {
        self.read::<true>(visit)
    }

    /// Visits the records that are in the ring now, and leaves them there.
    pub fn peek(&mut self, visit: impl FnMut(RingRecord<'_>)) {
        let tail = self.tail;
        self.read::<false>(visit);
        self.tail = tail;
    }

    /// Returns how many bytes have not been read.
    pub fn used_bytes(&self) -> usize {
        self.memory.load_head(Ordering::Relaxed).wrapping_sub(self.tail) as usize
    }

    /// Visits the records, and tells the producer of that if it `FREES` them.
    #[inline]
    fn read<const FREES: bool>(&mut self, mut visit: impl FnMut(RingRecord<'_>)) -> bool {
        let size = self.memory.size();
        // Acquire: the records below the head must be visible before they are read.
        let head = self.memory.load_head(Ordering::Acquire);
        let first_tail = self.tail;
        let mut stored_tail = self.tail;
        while self.tail != head {
            let offset = self.tail as usize & (size - 1);
            let available = head.wrapping_sub(self.tail) as usize;
            // Records are 8-byte aligned, so a header never wraps around the end.
            let header = Header::parse(self.memory.bytes(offset, Header::SIZE.min(size - offset)));
            let fits = |length: usize| {
                length >= Header::SIZE
                    && length.is_multiple_of(8)
                    && length <= available
                    && available <= size
            };
            let Some(header) = header.filter(|header| fits(header.size.into())) else {
                self.tail = head;
                if FREES {
                    self.memory.store_tail(head, Ordering::Release);
                }
                return false;
            };
            let length = usize::from(header.size);
            // Each record's offset depends on the one before, so without this the CPU would wait
            // for them one at a time.
            let prefetch_end = available.min(PREFETCH_BYTES + length.min(4 * CACHE_LINE_BYTES));
            for ahead in (PREFETCH_BYTES..prefetch_end).step_by(CACHE_LINE_BYTES) {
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
            let free_bytes = size - self.tail.wrapping_sub(first_tail) as usize;
            visit(RingRecord { header, body: &record[Header::SIZE..], free_bytes });
            // Space is freed in steps, because each store costs the producer a cache miss.
            if FREES
                && (self.tail == head || self.tail.wrapping_sub(stored_tail) as usize >= size / 8)
            {
                // Release: the reads above must be over before the producer overwrites those bytes.
                self.memory.store_tail(self.tail, Ordering::Release);
                stored_tail = self.tail;
            }
        }
        true
    }
}
