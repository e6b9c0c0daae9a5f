//! Putting the samples of all CPUs in time order with the events that change their attribution.
//!
//! A full sort of all samples is not needed, because a sample does not affect another. Samples are
//! ordered only against [`TimedEvent`]s. So between two events, each CPU's samples come out as one
//! long [`SampleRun`], which is what makes a storm of samples cheap.
//!
//! The caller passes a time before which nothing more can arrive. See `watermarks`.

use crate::attributed::SampleRun;
use crate::model::{CpuId, MonotonicNs};
use crate::records::SampleBatch;
use crate::track::TimedEvent;
use foldhash::HashMap;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

/// One CPU's batches, oldest first.
#[derive(Default)]
struct CpuQueue {
    batches: VecDeque<Arc<SampleBatch>>,
    /// How many samples of the first batch have been handed out.
    position: usize,
}

/// The oldest sample of a CPU that has not been handed out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueHead {
    time: MonotonicNs,
    cpu: CpuId,
}

/// What the [`EventSorter`] hands out.
pub enum SortedItem<I> {
    Event(TimedEvent<I>),
    Samples(SampleRun),
}

/// The samples and events that have arrived and have not been processed.
pub struct EventSorter<I> {
    queues: HashMap<CpuId, CpuQueue>,
    /// One entry for each queue that is not empty.
    heads: BinaryHeap<Reverse<QueueHead>>,
    events: VecDeque<TimedEvent<I>>,
    are_events_sorted: bool,
    /// The batches whose samples have all been handed out.
    finished: Vec<Arc<SampleBatch>>,
}

impl<I> EventSorter<I> {
    /// Creates an empty sorter.
    pub fn new() -> Self {
        Self {
            queues: HashMap::default(),
            heads: BinaryHeap::new(),
            events: VecDeque::new(),
            are_events_sorted: true,
            finished: Vec::new(),
        }
    }

    /// Adds the next batch of a CPU.
    pub fn add_samples(&mut self, cpu: CpuId, batch: SampleBatch) {
        let Some(first) = batch.times().first() else {
            return self.finished.push(Arc::new(batch));
        };
        let queue = self.queues.entry(cpu).or_default();
        if queue.batches.is_empty() {
            self.heads.push(Reverse(QueueHead { time: first.time, cpu }));
        }
        queue.batches.push_back(Arc::new(batch));
    }

    /// Adds an event, which may be older than some that were added before.
    pub fn add_event(&mut self, event: TimedEvent<I>) {
        self.are_events_sorted &= self.events.back().is_none_or(|last| last.time <= event.time);
        self.events.push_back(event);
    }

    /// Removes and returns the next item that is older than `limit`. At equal times, an event comes
    /// before a sample.
    pub fn pop_before(&mut self, limit: MonotonicNs) -> Option<SortedItem<I>> {
        if !self.are_events_sorted {
            // The sort must be stable: even one ring is not quite in order, and ties keep theirs.
            self.events.make_contiguous().sort_by_key(|event| event.time);
            self.are_events_sorted = true;
        }
        let sample_limit = self.events.front().map_or(limit, |event| event.time.min(limit));
        match self.pop_samples_before(sample_limit) {
            Some(run) => Some(SortedItem::Samples(run)),
            None => self.events.pop_front_if(|event| event.time < limit).map(SortedItem::Event),
        }
    }

    /// Returns the samples before `limit` that have not been handed out, and keeps them.
    pub fn peek_samples_before(&self, limit: MonotonicNs) -> Vec<SampleRun> {
        let mut runs = Vec::new();
        for (&cpu, queue) in &self.queues {
            for (index, batch) in queue.batches.iter().enumerate() {
                let start = if index == 0 { queue.position } else { 0 };
                let count = batch.times()[start..].iter().take_while(|it| it.time < limit).count();
                if count == 0 {
                    break;
                }
                runs.push(SampleRun::new(Some(cpu), batch.clone(), start..start + count));
            }
        }
        runs
    }

    /// Returns the events that have not been handed out. They are sorted after
    /// [`Self::pop_before`].
    pub fn later_events(&self) -> &VecDeque<TimedEvent<I>> {
        &self.events
    }

    /// Removes and returns the batches that are used up, and that no [`SampleRun`] still refers to.
    pub fn drain_finished(&mut self) -> impl Iterator<Item = SampleBatch> {
        self.finished
            .extract_if(.., |batch| Arc::strong_count(batch) == 1)
            .filter_map(Arc::into_inner)
    }

    /// Frees the memory that a burst of events has left.
    pub fn shrink(&mut self) {
        self.events.shrink_to_fit();
    }

    /// Removes the oldest sample if it is before `limit`, with those of its batch that are too.
    fn pop_samples_before(&mut self, limit: MonotonicNs) -> Option<SampleRun> {
        let Reverse(QueueHead { time, cpu }) = *self.heads.peek()?;
        if time >= limit {
            return None;
        }
        self.heads.pop();
        let queue = self.queues.get_mut(&cpu)?;
        let batch = queue.batches.front()?.clone();
        let start = queue.position;
        queue.position +=
            batch.times()[start..].iter().take_while(|sample| sample.time < limit).count();
        let range = start..queue.position;
        if queue.position == batch.times().len() {
            self.finished.extend(queue.batches.pop_front());
            queue.position = 0;
        }
        if let Some(next_batch) = queue.batches.front() {
            self.heads
                .push(Reverse(QueueHead { time: next_batch.times()[queue.position].time, cpu }));
        }
        Some(SampleRun::new(Some(cpu), batch, range))
    }
}
