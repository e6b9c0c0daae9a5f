//! Merges the CPUs' samples with the changes that describe them.
//!
//! Samples are ordered only against changes, so they come out in long runs of one CPU.

use super::Timed;
use crate::records::{SampleBatch, Stamp};
use foldhash::HashMap;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

#[derive(Default)]
struct Queue {
    batches: VecDeque<SampleBatch>,
    /// How many samples of the first batch are done.
    done: usize,
}

pub enum Next<'a, I> {
    /// With the changes that are known to follow it.
    Change(Timed<I>, &'a VecDeque<Timed<I>>),
    Samples {
        cpu: Option<u32>,
        stamps: &'a [Stamp],
        batch: &'a SampleBatch,
    },
}

pub struct Sequencer<I> {
    queues: HashMap<Option<u32>, Queue>,
    /// The time of the first sample of each queue that has one.
    heads: BinaryHeap<Reverse<(u64, Option<u32>)>>,
    changes: VecDeque<Timed<I>>,
    is_sorted: bool,
    /// The queue that the last run was taken from, whose head is not in `heads` yet.
    in_use: Option<Option<u32>>,
    spent: Vec<SampleBatch>,
}

impl<I> Default for Sequencer<I> {
    fn default() -> Self {
        Self {
            queues: HashMap::default(),
            heads: BinaryHeap::new(),
            changes: VecDeque::new(),
            is_sorted: true,
            in_use: None,
            spent: Vec::new(),
        }
    }
}

impl<I> Sequencer<I> {
    pub fn add_samples(&mut self, cpu: Option<u32>, batch: SampleBatch) {
        self.settle();
        let Some(first) = batch.stamps.first() else { return self.spent.push(batch) };
        let queue = self.queues.entry(cpu).or_default();
        if queue.batches.is_empty() {
            self.heads.push(Reverse((first.time, cpu)));
        }
        queue.batches.push_back(batch);
    }

    pub fn add_change(&mut self, change: Timed<I>) {
        self.is_sorted &= self.changes.back().is_none_or(|last| last.time <= change.time);
        self.changes.push_back(change);
    }

    pub fn shrink(&mut self) {
        self.changes.shrink_to_fit();
    }

    pub fn waiting_changes(&self) -> usize {
        self.changes.len()
    }

    /// The batches that have been used up.
    pub fn spent(&mut self) -> impl Iterator<Item = SampleBatch> {
        self.settle();
        self.spent.drain(..)
    }

    /// Takes back the last `count` samples of the run that was just given out.
    pub fn put_back(&mut self, count: usize) {
        if let Some(queue) = self.in_use.and_then(|cpu| self.queues.get_mut(&cpu)) {
            queue.done -= count;
        }
    }

    fn settle(&mut self) {
        let Some((cpu, queue)) =
            self.in_use.take().and_then(|cpu| Some((cpu, self.queues.get_mut(&cpu)?)))
        else {
            return;
        };
        if queue.batches.front().is_some_and(|batch| queue.done == batch.stamps.len()) {
            self.spent.extend(queue.batches.pop_front());
            queue.done = 0;
        }
        self.heads.extend(
            queue.batches.front().map(|batch| Reverse((batch.stamps[queue.done].time, cpu))),
        );
    }

    /// The next thing older than `limit`. At equal times a change comes before a sample.
    pub fn next(&mut self, limit: u64) -> Option<Next<'_, I>> {
        self.settle();
        if !std::mem::replace(&mut self.is_sorted, true) {
            // Stable, because even one ring is not quite in order, and ties must keep theirs.
            self.changes.make_contiguous().sort_by_key(|change| change.time);
        }
        let bound = self.changes.front().map_or(limit, |change| change.time.min(limit));
        if let Some(&Reverse((_, cpu))) = self.heads.peek().filter(|head| head.0.0 < bound) {
            self.heads.pop();
            self.in_use = Some(cpu);
            let queue = self.queues.get_mut(&cpu)?;
            let batch = queue.batches.front()?;
            let stamps = &batch.stamps[queue.done..];
            let stamps = &stamps
                [..stamps.iter().position(|stamp| stamp.time >= bound).unwrap_or(stamps.len())];
            queue.done += stamps.len();
            return Some(Next::Samples { cpu, stamps, batch });
        }
        let change = self.changes.pop_front_if(|change| change.time < limit)?;
        Some(Next::Change(change, &self.changes))
    }
}
