//! Sorting a stream by time, given a promise of how early its later items can be.

use crate::model::MonotonicNs;
use std::collections::VecDeque;

/// Beyond this many items, the oldest are released early. Only a forged file gets this far.
const MAX_ITEMS: usize = 1 << 22;

/// An item with its time.
pub struct Timed<T> {
    pub time: MonotonicNs,
    pub item: T,
}

/// A buffer that holds items until nothing earlier can come, and releases them in time order.
///
/// Items with equal times keep the order in which they were pushed.
pub struct ReorderBuffer<T> {
    items: VecDeque<Timed<T>>,
    is_sorted: bool,
}

impl<T> Default for ReorderBuffer<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), is_sorted: true }
    }
}

impl<T> ReorderBuffer<T> {
    /// Adds an item.
    pub fn push(&mut self, time: MonotonicNs, item: T) {
        self.is_sorted &= self.items.back().is_none_or(|last| last.time <= time);
        self.items.push_back(Timed { time, item });
    }

    /// Removes the oldest item if it is before `watermark`. [`MonotonicNs::MAX`] releases all.
    pub fn pop_before(&mut self, watermark: MonotonicNs) -> Option<Timed<T>> {
        if !self.is_sorted {
            self.items.make_contiguous().sort_by_key(|timed| timed.time);
            self.is_sorted = true;
        }
        let releases_any = self.items.len() > MAX_ITEMS || watermark == MonotonicNs::MAX;
        self.items.pop_front_if(|timed| releases_any || timed.time < watermark)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_leave_in_time_order_and_ties_in_their_own() {
        let mut buffer = ReorderBuffer::default();
        for (time, item) in [(5, 'a'), (2, 'b'), (5, 'c'), (u64::MAX, 'd'), (3, 'e')] {
            buffer.push(MonotonicNs(time), item);
        }
        let mut release = |watermark| -> String {
            std::iter::from_fn(|| buffer.pop_before(watermark)).map(|timed| timed.item).collect()
        };
        assert_eq!(release(MonotonicNs(5)), "be");
        assert_eq!(release(MonotonicNs::MAX), "acd");
    }
}
