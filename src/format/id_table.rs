//! A table of one kind of definition, by id.

use super::DecodeError;
use super::ids::TableId;
use std::marker::PhantomData;

/// Consecutive ids whose entries are consecutive too.
#[derive(Clone, Copy, Debug)]
struct IdRange {
    first_id: u32,
    first_index: u32,
}

/// A map from rising ids to entries, in which a damaged file may have left holes.
///
/// Its memory follows the entries that exist, whatever ids a file claims.
#[derive(Debug)]
pub struct IdTable<I, T> {
    ranges: Vec<IdRange>,
    entries: Vec<T>,
    /// One more than the highest id so far.
    next_id: u64,
    max_entries: usize,
    id_type: PhantomData<I>,
}

impl<I: TableId, T> IdTable<I, T> {
    /// Creates an empty table that refuses to grow beyond `max_entries`.
    pub fn new(max_entries: usize) -> Self {
        Self {
            ranges: Vec::new(),
            entries: Vec::new(),
            next_id: 0,
            max_entries,
            id_type: PhantomData,
        }
    }

    /// Adds or replaces an entry. An id in an earlier hole is ignored, and stays unknown.
    #[inline]
    pub fn define(&mut self, id: I, entry: T) -> Result<(), DecodeError> {
        let number = u64::from(id.number());
        if number < self.next_id {
            if let Some(index) = self.index(id) {
                self.entries[index] = entry;
            }
            return Ok(());
        }
        if self.entries.len() >= self.max_entries {
            return Err(DecodeError::TooLarge);
        }
        if self.ranges.is_empty() || number > self.next_id {
            self.ranges
                .push(IdRange { first_id: id.number(), first_index: self.entries.len() as u32 });
        }
        self.entries.push(entry);
        self.next_id = number + 1;
        Ok(())
    }

    /// Returns the position of an id's entry in [`Self::entries`], for caches indexed the same way.
    #[inline]
    pub fn index(&self, id: I) -> Option<usize> {
        let id = id.number();
        let range_index = match self.ranges.len() {
            1 => 0,
            _ => self.ranges.partition_point(|range| range.first_id <= id).checked_sub(1)?,
        };
        let range = self.ranges[range_index];
        let index = range.first_index as usize + id.checked_sub(range.first_id)? as usize;
        let end = match self.ranges.get(range_index + 1) {
            Some(next) => next.first_index as usize,
            None => self.entries.len(),
        };
        (index < end).then_some(index)
    }

    /// Returns the entry with this id.
    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        self.index(id).map(|index| &self.entries[index])
    }

    /// Returns the numbers of all ids, in their order.
    pub fn ids(&self) -> impl Iterator<Item = u32> {
        let ends = self.ranges.iter().skip(1).map(|range| range.first_index);
        let ends = ends.chain([self.entries.len() as u32]);
        self.ranges.iter().zip(ends).flat_map(|(range, end)| {
            (0..end - range.first_index).map(|offset| range.first_id + offset)
        })
    }

    /// Like [`Self::entries`], to change them.
    pub fn entries_mut(&mut self) -> &mut [T] {
        &mut self.entries
    }

    /// Returns all entries, in the order of their ids.
    #[inline]
    pub fn entries(&self) -> &[T] {
        &self.entries
    }
}
