//! Bounded reads of another process's [`Memory`], and of the fields in what was read.

use crate::model::{MissingCause, MonotonicNs, Tid};
use crate::sys::{self, clock};
use crate::util::uint_from_le;
use nix::errno::Errno;
use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

/// The most regions in one system call, which is `IOV_MAX`.
const MAX_REGIONS_PER_CALL: usize = 1024;
/// A block never crosses the end of a page, so it can be read if any part of it can.
const BLOCK_BYTES: u64 = 4096;
const MAX_BLOCKS: usize = 16;
const MAX_JOINED_GAP: usize = 1024;
const MAX_STACK_TIME: Duration = Duration::from_millis(50);

/// Some bytes of a process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub address: u64,
    pub size: usize,
}

impl Region {
    /// Creates the region of `size` bytes at `offset` in the object at `base`.
    pub fn at(base: u64, offset: usize, size: usize) -> Self {
        Self { address: base.wrapping_add(offset as u64), size }
    }
}

/// The memory of a process.
pub trait Memory {
    /// Copies `regions` one after the other to `buffer`, up to the first byte that cannot be read.
    /// Returns how many bytes it has copied.
    fn copy(&self, regions: &[Region], buffer: &mut [u8]) -> usize;
}

impl dyn Memory + '_ {
    /// Returns the `size` bytes at `offset` in the object at `base`.
    pub fn bytes(&self, base: u64, offset: usize, size: usize) -> Option<Vec<u8>> {
        let mut buffer = vec![0; size];
        (self.copy(&[Region::at(base, offset, size)], &mut buffer) == size).then_some(buffer)
    }

    /// Returns the 64 bits at `offset` in the object at `base`.
    pub fn word(&self, base: u64, offset: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        let size = self.copy(&[Region::at(base, offset, 8)], &mut bytes);
        (size == 8).then_some(u64::from_le_bytes(bytes))
    }

    /// Returns the text at `address`, up to its NUL. It fails if that is not within `max_size`.
    pub fn c_string(&self, address: u64, max_size: usize) -> Option<Vec<u8>> {
        let mut buffer = vec![0; max_size];
        let size = self.copy(&[Region::at(address, 0, max_size)], &mut buffer);
        buffer.truncate(memchr::memchr(0, &buffer[..size])?);
        Some(buffer)
    }

    /// Reads many regions with few system calls. Each can fail by itself.
    pub fn gather(&self, regions: &[Region]) -> Gathered {
        let mut bytes = vec![0; regions.iter().map(|region| region.size).sum()];
        let mut parts = Vec::with_capacity(regions.len());
        let mut start = 0;
        while parts.len() < regions.len() {
            let rest = &regions[parts.len()..];
            let batch = &rest[..rest.len().min(MAX_REGIONS_PER_CALL)];
            let copied_end = start + self.copy(batch, &mut bytes[start..]);
            for region in batch {
                let part = start..start + region.size;
                start = part.end;
                let is_copied = part.end <= copied_end;
                parts.push(is_copied.then_some(part));
                if !is_copied {
                    break;
                }
            }
        }
        Gathered { bytes, parts }
    }
}

/// The contents of the regions that were gathered.
pub struct Gathered {
    bytes: Vec<u8>,
    parts: Vec<Option<Range<usize>>>,
}

impl Gathered {
    /// Returns the contents of the region at `index`, if it could be read.
    pub fn get(&self, index: usize) -> Option<&[u8]> {
        Some(&self.bytes[self.parts.get(index)?.clone()?])
    }
}

/// The memory of a live process, by one of its threads. A read of it can hang.
pub struct ProcessMemory {
    tid: Tid,
    failure: Cell<Option<MissingCause>>,
    /// No read begins after this.
    deadline: MonotonicNs,
}

impl ProcessMemory {
    /// Creates it. This reads nothing.
    pub fn new(tid: Tid) -> Self {
        Self { tid, failure: Cell::new(None), deadline: MonotonicNs::MAX }
    }

    /// Like [`Self::new`], for one thread's frames. Its reads soon fail, so that no contents can
    /// keep a [`FrameReader`](super::FrameReader) busy.
    pub fn for_one_stack(tid: Tid) -> Self {
        Self { deadline: clock::now() + MAX_STACK_TIME, ..Self::new(tid) }
    }

    /// Returns why a read has failed, if that was not for its address.
    pub fn failure(&self) -> Option<MissingCause> {
        self.failure.get()
    }
}

impl Memory for ProcessMemory {
    fn copy(&self, regions: &[Region], buffer: &mut [u8]) -> usize {
        if clock::now() > self.deadline {
            self.failure.set(Some(MissingCause::STALLED));
        }
        if self.failure().is_some() {
            return 0;
        }
        let ranges = regions.iter().map(|region| (region.address, region.size));
        sys::copy_memory(self.tid, ranges, buffer).unwrap_or_else(|errno| {
            self.failure.set(match errno {
                Errno::ESRCH => Some(MissingCause::GONE),
                Errno::EPERM | Errno::ENOSYS => Some(MissingCause::DENIED),
                _ => None,
            });
            0
        })
    }
}

/// A view of memory that reads whole blocks and keeps the last few, for objects that lie together.
pub struct Blocks<'a> {
    memory: &'a dyn Memory,
    /// With their addresses, the oldest first.
    blocks: Vec<(u64, Vec<u8>)>,
}

impl<'a> Blocks<'a> {
    /// Creates it without blocks.
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, blocks: Vec::new() }
    }

    /// Reads up to `size` bytes from `address` on in one call, as far as they are mapped.
    pub fn read_ahead(&mut self, address: u64, size: usize) {
        let mut bytes = vec![0; size];
        let copied = self.memory.copy(&[Region { address, size }], &mut bytes);
        bytes.truncate(copied);
        self.blocks.push((address, bytes));
    }

    /// Returns the `size` bytes at `address`.
    pub fn get(&mut self, address: u64, size: usize) -> Option<&[u8]> {
        let end = address.checked_add(size as u64)?;
        let holds = |(start, bytes): &(u64, Vec<u8>)| {
            *start <= address && end - start <= bytes.len() as u64
        };
        let index = match self.blocks.iter().rposition(holds) {
            Some(index) => index,
            None => {
                let start = address - address % BLOCK_BYTES;
                let size =
                    end.checked_next_multiple_of(64)?.max(start.checked_add(BLOCK_BYTES)?) - start;
                let bytes = self.memory.bytes(start, 0, size as usize)?;
                if self.blocks.len() == MAX_BLOCKS {
                    self.blocks.remove(0);
                }
                self.blocks.push((start, bytes));
                self.blocks.len() - 1
            }
        };
        let (start, bytes) = &self.blocks[index];
        bytes.get((address - start) as usize..)?.get(..size)
    }

    /// Returns the 64 bits at `offset` in the object at `base`.
    pub fn word(&mut self, base: u64, offset: usize) -> Option<u64> {
        self.get(base.wrapping_add(offset as u64), 8)?.word(0)
    }
}

/// A view of memory in which some regions have been read together, which saves system calls.
pub struct Prefetched<'a> {
    memory: &'a dyn Memory,
    /// Sorted.
    regions: Vec<Region>,
    contents: Gathered,
}

impl<'a> Prefetched<'a> {
    /// Reads `regions` now. Anything else is read when it is asked for.
    pub fn new(memory: &'a dyn Memory, regions: impl Iterator<Item = Region>) -> Self {
        let mut regions: Vec<Region> = regions.collect();
        regions.sort_unstable_by_key(|region| region.address);
        // The kernel looks a page up anew for each region, which takes longer than a short copy.
        regions.dedup_by(|next, joined| {
            let distance = next.address - joined.address;
            let is_near = distance < (joined.size + MAX_JOINED_GAP) as u64
                && next.address / BLOCK_BYTES == joined.address / BLOCK_BYTES;
            if is_near {
                joined.size = joined.size.max(distance as usize + next.size);
            }
            is_near
        });
        Self { memory, contents: memory.gather(&regions), regions }
    }

    fn get(&self, wanted: Region) -> Option<&[u8]> {
        let index =
            self.regions.partition_point(|it| it.address <= wanted.address).checked_sub(1)?;
        let offset = (wanted.address - self.regions[index].address) as usize;
        self.contents.get(index)?.get(offset..)?.get(..wanted.size)
    }
}

impl Memory for Prefetched<'_> {
    fn copy(&self, regions: &[Region], buffer: &mut [u8]) -> usize {
        if let [region] = regions
            && let Some(bytes) = self.get(*region)
        {
            buffer[..bytes.len()].copy_from_slice(bytes);
            return bytes.len();
        }
        self.memory.copy(regions, buffer)
    }
}

/// The numbers in the bytes of an object. Each is `None` if the object is too short.
pub trait Fields {
    /// Returns the unsigned number of `size` bytes at `offset`.
    fn uint(&self, offset: usize, size: usize) -> Option<u64>;

    /// Returns the 64 bits at `offset`.
    fn word(&self, offset: usize) -> Option<u64> {
        self.uint(offset, 8)
    }

    /// Returns the C `int` at `offset`.
    fn int(&self, offset: usize) -> Option<i32> {
        Some(self.uint(offset, 4)? as i32)
    }
}

impl Fields for [u8] {
    fn uint(&self, offset: usize, size: usize) -> Option<u64> {
        Some(uint_from_le(self.get(offset..)?.get(..size)?))
    }
}

/// Memory that a test has made up. All of it can be read from [`FakeMemory::START`] to its end.
#[cfg(test)]
pub struct FakeMemory(pub Vec<u8>);

#[cfg(test)]
impl FakeMemory {
    pub const START: u64 = 0x10_0000;

    pub fn new(size: usize) -> Self {
        Self(vec![0; size])
    }

    pub fn write(&mut self, base: u64, offset: usize, bytes: &[u8]) {
        self.0[(base - Self::START) as usize + offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn write_word(&mut self, base: u64, offset: usize, value: u64) {
        self.write(base, offset, &value.to_le_bytes());
    }
}

#[cfg(test)]
impl Memory for FakeMemory {
    fn copy(&self, regions: &[Region], buffer: &mut [u8]) -> usize {
        let mut copied = 0;
        for region in regions {
            let rest = self.0.get(region.address.wrapping_sub(Self::START) as usize..);
            let size = rest.map_or(0, |rest| rest.len().min(region.size));
            buffer[copied..][..size].copy_from_slice(&rest.unwrap_or_default()[..size]);
            copied += size;
            if size < region.size {
                break;
            }
        }
        copied
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_that_cannot_be_read_costs_no_other() {
        let mut own = *b"flight recorder";
        let start = std::hint::black_box(&mut own).as_ptr().addr() as u64;
        let memory = ProcessMemory::new(Tid(std::process::id()));
        let regions = [Region::at(start, 0, 6), Region::at(8, 0, 4), Region::at(start, 7, 8)];
        let gathered = (&memory as &dyn Memory).gather(&regions);
        let parts = [0, 1, 2].map(|index| gathered.get(index));
        assert_eq!(parts, [Some(&b"flight"[..]), None, Some(b"recorder")]);
        assert_eq!(memory.failure(), None);
    }

    #[test]
    fn nothing_is_read_after_the_deadline() {
        let own = ProcessMemory::new(Tid(std::process::id()));
        assert!((&own as &dyn Memory).word(sys::initial_stack_address(), 0).is_some());
        let late = ProcessMemory { deadline: MonotonicNs::ZERO, ..own };
        assert_eq!((&late as &dyn Memory).word(sys::initial_stack_address(), 0), None);
        assert_eq!(late.failure(), Some(MissingCause::STALLED));
    }

    #[test]
    fn an_object_can_cross_the_end_of_a_block_but_not_that_of_the_memory() {
        let mut memory = FakeMemory::new(8192);
        memory.write_word(FakeMemory::START, 4092, 0x0102_0304_0506_0708);
        let mut blocks = Blocks::new(&memory);
        assert_eq!(blocks.word(FakeMemory::START, 4092), Some(0x0102_0304_0506_0708));
        assert_eq!(blocks.word(FakeMemory::START, 8184), Some(0));
        assert_eq!(blocks.word(FakeMemory::START, 8188), None);
        assert_eq!(blocks.word(u64::MAX - 8, 0), None);
    }
}
