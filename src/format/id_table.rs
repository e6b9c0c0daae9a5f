//! Definitions by id, where damage may have left holes.

use super::Fault;

/// Ids ascend, so entries are kept in runs. Memory follows the entries that exist, whatever ids a file claims.
#[derive(Debug)]
pub struct IdTable<T> {
    /// The first id of each run, and its index in `items`.
    runs: Vec<(u32, u32)>,
    items: Vec<T>,
    next_id: u64,
    limit: usize,
}

impl<T> IdTable<T> {
    pub fn new(limit: usize) -> Self {
        Self { runs: Vec::new(), items: Vec::new(), next_id: 0, limit }
    }

    /// Adds an entry, or replaces one. An id that falls in an earlier hole is ignored, and stays unknown.
    #[inline]
    pub fn define(&mut self, id: u32, item: T) -> Result<(), Fault> {
        if u64::from(id) < self.next_id {
            if let Some(index) = self.index(id) {
                self.items[index] = item;
            }
            return Ok(());
        }
        if self.items.len() >= self.limit {
            return Err(Fault::TooLarge);
        }
        if self.runs.is_empty() || u64::from(id) > self.next_id {
            self.runs.push((id, self.items.len() as u32));
        }
        self.items.push(item);
        self.next_id = u64::from(id) + 1;
        Ok(())
    }

    /// The entry's position among [`Self::items`], for tables that run beside this one.
    #[inline]
    pub fn index(&self, id: u32) -> Option<usize> {
        let run = if self.runs.len() == 1 {
            0
        } else {
            self.runs.partition_point(|run| run.0 <= id).checked_sub(1)?
        };
        let (first_id, first_index) = self.runs[run];
        let index = first_index as usize + id.checked_sub(first_id)? as usize;
        (index < self.runs.get(run + 1).map_or(self.items.len(), |next| next.1 as usize))
            .then_some(index)
    }

    #[inline]
    pub fn get(&self, id: u32) -> Option<&T> {
        self.index(id).map(|index| &self.items[index])
    }

    pub fn items(&self) -> &[T] {
        &self.items
    }
}
