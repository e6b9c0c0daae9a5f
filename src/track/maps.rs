//! The executable mappings of an address space.

use std::rc::Rc;

/// The kernel's default `vm.max_map_count`. Beyond it, new mappings stay unknown.
const MOST_MAPPINGS: usize = 65_530;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping<I> {
    pub start: u64,
    pub end: u64,
    /// The offset in the image of the byte at `start`.
    pub offset: u64,
    pub image: I,
}

/// Sorted and without overlaps. A clone shares the list until either side changes it, as a fork does.
#[derive(Clone, Debug)]
pub struct Maps<I>(Rc<Vec<Mapping<I>>>);

impl<I> Default for Maps<I> {
    fn default() -> Self {
        Self(Rc::default())
    }
}

impl<I: Clone> Maps<I> {
    #[inline]
    pub fn find(&self, address: u64) -> Option<&Mapping<I>> {
        self.0
            .get(self.0.partition_point(|mapping| mapping.end <= address))
            .filter(|mapping| mapping.start <= address)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mapping<I>> {
        self.0.iter()
    }

    /// Adds a mapping over whatever was there. The kernel reports no `munmap`, so this is how old ones go.
    pub fn insert(&mut self, mapping: Mapping<I>) {
        let at = self.make_room(mapping.start, mapping.end);
        if mapping.start < mapping.end && self.0.len() < MOST_MAPPINGS {
            Rc::make_mut(&mut self.0).insert(at, mapping);
        }
    }

    pub fn remove(&mut self, start: u64, end: u64) {
        self.make_room(start, end);
    }

    /// Clears a range, and gives the index at which it would be.
    fn make_room(&mut self, start: u64, end: u64) -> usize {
        let first = self.0.partition_point(|mapping| mapping.end <= start);
        let last = self.0.partition_point(|mapping| mapping.start < end);
        if first >= last || start >= end {
            return first;
        }
        let (low, high) = (&self.0[first], &self.0[last - 1]);
        let below = (low.start < start).then(|| Mapping { end: start, ..low.clone() });
        let above = (high.end > end).then(|| Mapping {
            start: end,
            offset: high.offset.wrapping_add(end - high.start),
            ..high.clone()
        });
        let at = first + usize::from(below.is_some());
        Rc::make_mut(&mut self.0).splice(first..last, below.into_iter().chain(above));
        at
    }
}
