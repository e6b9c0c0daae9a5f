//! The executable mappings of an address space.

use std::sync::Arc;

/// The kernel's default `vm.max_map_count`. Beyond it, new mappings stay unknown.
pub const MAX_MAPPINGS: usize = 65_530;

/// What the tracker needs to know of the caller's handle for a mapped image.
pub trait MappedImage: Clone {
    /// Returns whether it is memory that belongs to no file, such as JIT code.
    fn is_anonymous(&self) -> bool;

    /// Returns the parts of its mapping that are known to be copies of a file's code, as mappings of
    /// that file.
    fn moved_text(&self) -> &[Mapping<Self>] {
        &[]
    }

    /// Returns whether it is a jitdump, which a runtime maps only to tell profilers of it.
    fn is_jitdump(&self) -> bool {
        false
    }

    /// Returns this handle's share of the memory that it points to, in bytes.
    fn heap_bytes(&self) -> usize;
}

/// A range of addresses that holds a part of an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping<I> {
    pub start: u64,
    pub end: u64,
    /// The offset in the image of the byte at `start`.
    pub offset: u64,
    pub image: I,
}

impl<I> Mapping<I> {
    /// Returns whether `address` is in its range.
    #[inline]
    pub fn contains(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }

    /// Returns the offset in the image of the byte at `address`.
    #[inline]
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start).wrapping_add(self.offset)
    }
}

/// A sorted list of mappings that do not overlap.
///
/// A clone is cheap, and shares the list until either side changes it. So a forked child and a
/// sample each keep the mappings as they were.
#[derive(Clone, Debug)]
pub struct Maps<I>(Arc<Vec<Mapping<I>>>);

impl<I> Default for Maps<I> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<I: Clone> Maps<I> {
    /// Returns the mapping that contains `address`.
    #[inline]
    pub fn find(&self, address: u64) -> Option<&Mapping<I>> {
        let index = self.0.partition_point(|mapping| mapping.end <= address);
        self.0.get(index).filter(|mapping| mapping.start <= address)
    }

    /// Returns whether one is a clone of the other, and neither has changed since.
    #[inline]
    pub fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Returns all mappings, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = &Mapping<I>> {
        self.0.iter()
    }

    /// Returns the mappings that have an address in `range`, lowest first.
    pub fn overlapping(&self, range: std::ops::Range<u64>) -> impl Iterator<Item = &Mapping<I>> {
        let first = self.0.partition_point(|mapping| mapping.end <= range.start);
        self.0[first..].iter().take_while(move |mapping| mapping.start < range.end)
    }

    /// Returns the number of mappings.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns how many clones share the list.
    pub(super) fn share_count(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    /// Returns whether there are no mappings.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a mapping in place of whatever was in its range.
    ///
    /// The kernel reports no `munmap`, so this is the usual way in which a process's mappings go.
    pub fn insert(&mut self, mapping: Mapping<I>) {
        self.remove(mapping.start, mapping.end);
        if mapping.start < mapping.end && self.0.len() < MAX_MAPPINGS {
            let index = self.0.partition_point(|other| other.end <= mapping.start);
            Arc::make_mut(&mut self.0).insert(index, mapping);
        }
    }

    /// Unmaps the range from `start` to `end`. A mapping that reaches beyond it is cut.
    pub fn remove(&mut self, start: u64, end: u64) {
        let first = self.0.partition_point(|mapping| mapping.end <= start);
        let after_last = self.0.partition_point(|mapping| mapping.start < end);
        if first >= after_last || start >= end {
            return;
        }
        let lowest = &self.0[first];
        let highest = &self.0[after_last - 1];
        let rest_below = (lowest.start < start).then(|| Mapping { end: start, ..lowest.clone() });
        let rest_above = (highest.end > end).then(|| Mapping {
            start: end,
            offset: highest.offset_of(end),
            ..highest.clone()
        });
        Arc::make_mut(&mut self.0)
            .splice(first..after_last, rest_below.into_iter().chain(rest_above));
    }
}
