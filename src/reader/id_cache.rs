//! [`IdCache`], which lets a visitor do its costly work once for each id and not for each sample.

use super::Segment;
use std::marker::PhantomData;

/// A kind of id whose definitions have consecutive positions within a [`Segment`].
pub trait IndexedId: Copy {
    /// Returns how many ids of this kind the segment defines.
    fn count(segment: &Segment) -> usize;

    /// Returns the position of this id's definition, or `None` if the segment lacks it.
    fn index(self, segment: &Segment) -> Option<usize>;
}

/// An array with one optional value for each id of the kind `I` in the current segment.
///
/// All ids that the segment does not define share one value, since nothing tells them apart.
pub struct IdCache<I, T> {
    /// Indexed like the segment's definitions. The last one is for undefined ids.
    values: Vec<Option<T>>,
    id_type: PhantomData<I>,
}

impl<I, T> Default for IdCache<I, T> {
    fn default() -> Self {
        Self { values: Vec::new(), id_type: PhantomData }
    }
}

impl<I: IndexedId, T: Copy> IdCache<I, T> {
    /// Forgets all values, and makes room for the ids of `segment`. It must precede any lookup.
    pub fn reset(&mut self, segment: &Segment) {
        self.values.clear();
        self.values.resize(I::count(segment) + 1, None);
    }

    /// Returns the value for `id`, if one was inserted.
    #[inline]
    pub fn get(&self, segment: &Segment, id: I) -> Option<T> {
        self.values[self.index(segment, id)]
    }

    /// Sets the value for `id`.
    #[inline]
    pub fn insert(&mut self, segment: &Segment, id: I, value: T) {
        let index = self.index(segment, id);
        self.values[index] = Some(value);
    }

    /// Returns the value for `id`, and calls `compute` for it the first time.
    #[inline]
    pub fn get_or_insert_with(
        &mut self,
        segment: &Segment,
        id: I,
        compute: impl FnOnce() -> T,
    ) -> T {
        let index = self.index(segment, id);
        *self.values[index].get_or_insert_with(compute)
    }

    #[inline]
    fn index(&self, segment: &Segment, id: I) -> usize {
        id.index(segment).unwrap_or(self.values.len() - 1)
    }
}
