//! A cache of bounded size that keeps what has been used recently.

use foldhash::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;

/// A map in two generations. When the newer is full, the older is dropped, and with it only the
/// entries that were not used in all that time.
pub struct RecentCache<K, V> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
    generation_size: usize,
}

impl<K: Eq + Hash, V> RecentCache<K, V> {
    /// Creates a cache that holds at most twice `generation_size` entries.
    pub fn new(generation_size: usize) -> Self {
        Self { newer: HashMap::default(), older: HashMap::default(), generation_size }
    }

    /// Returns the value of `key`, from `make` if it has none. An error is not kept.
    #[inline]
    pub fn get_or_try_insert<E>(
        &mut self,
        key: K,
        make: impl FnOnce() -> Result<V, E>,
    ) -> Result<&V, E> {
        if self.newer.len() >= self.generation_size && !self.newer.contains_key(&key) {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        match self.newer.entry(key) {
            Entry::Occupied(known) => Ok(known.into_mut()),
            Entry::Vacant(vacant) => {
                let value = self.older.remove(vacant.key()).map_or_else(make, Ok)?;
                Ok(vacant.insert(value))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_in_use_outlast_any_number_of_others() {
        let mut cache = RecentCache::new(100);
        let mut made_count = 0;
        for step in 0..10_000 {
            for key in [step % 20, 1000 + step] {
                let make = || {
                    made_count += 1;
                    Ok::<_, ()>(key * 2)
                };
                assert_eq!(cache.get_or_try_insert(key, make), Ok(&(key * 2)));
            }
        }
        assert_eq!(made_count, 20 + 10_000);
        assert!(cache.newer.len() + cache.older.len() <= 200);
    }
}
