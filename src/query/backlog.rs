//! Holds things until nothing earlier can come.

use super::Hit;
use std::collections::VecDeque;

/// A sample that outlives its frame.
pub struct KeptSample {
    pub event: u32,
    pub cpu: Option<u32>,
    pub context: u32,
    pub stack: u32,
    pub period: u64,
    pub payload: Box<[u8]>,
}

impl From<&Hit<'_>> for KeptSample {
    fn from(&Hit { event, cpu, row, .. }: &Hit<'_>) -> Self {
        Self {
            event,
            cpu,
            context: row.context,
            stack: row.stack,
            period: row.period,
            payload: row.payload.into(),
        }
    }
}

/// At equal times, things leave in the order in which they came.
pub struct Backlog<T> {
    waiting: VecDeque<(u64, T)>,
    is_sorted: bool,
}

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), is_sorted: true }
    }
}

impl<T> Backlog<T> {
    /// Only a forged file makes this many wait, and then order gives way to memory.
    const MOST_WAITING: usize = 1 << 22;

    pub fn push(&mut self, time: u64, item: T) {
        self.is_sorted &= self.waiting.back().is_none_or(|last| last.0 <= time);
        self.waiting.push_back((time, item));
    }

    pub fn pop_before(&mut self, horizon: u64) -> Option<(u64, T)> {
        if !std::mem::replace(&mut self.is_sorted, true) {
            self.waiting.make_contiguous().sort_by_key(|entry| entry.0);
        }
        let is_due = self.waiting.len() > Self::MOST_WAITING || horizon == u64::MAX;
        self.waiting.pop_front_if(|entry| is_due || entry.0 < horizon)
    }
}
