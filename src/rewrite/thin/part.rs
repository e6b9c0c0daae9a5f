//! A [`Part`]: what one source segment has of one step, with the ids of that segment.

use super::draw::{Candidate, allocate, draw};
use crate::format::records::{OomKill, TaskContext};
use crate::format::{
    CgroupId, ContextId, CounterRow, LocationId, NamespaceSetId, SourceChunks, StackId,
    TimelineEvent, WaitContextId,
};
use crate::model::{EventId, MonotonicNs, TimeSpan, WaitState};
use crate::query::Weight;
use crate::reader::{Idleness, Segment, WaitPlace, own_frame};
use crate::util::Random;
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::time::Duration;

/// Waits get this share of the draws that samples get.
const WAIT_DRAW_SHARE: f64 = 0.4;
/// An idle wait counts for this much of its time when draws are allocated.
const IDLE_WAIT_FACTOR: f64 = 0.0001;
/// Waits that kept this many threads from running can be a finding of `why`.
const NOTABLE_WAIT_THREADS: f64 = 0.02;
/// They get this many draws, so that no neighbour seems to be the main one by chance.
const MIN_NOTABLE_WAIT_DRAWS: usize = 8;
/// However large the budget is, one stack in this many is kept, since thinning must free space.
const MIN_REDUCTION: f64 = 4.0;
/// But this many stacks take so little that they are kept anyway.
const MIN_DRAWS: f64 = 100.0;

/// The tasks that have the same workload for certain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskGroup {
    cgroup: CgroupId,
    namespaces: NamespaceSetId,
    is_kernel_thread: bool,
}

impl TaskGroup {
    /// Returns the group of a task.
    pub fn of(task: &TaskContext) -> Self {
        let TaskContext { cgroup, namespaces, is_kernel_thread, .. } = *task;
        Self { cgroup, namespaces, is_kernel_thread }
    }
}

/// What the samples have in common that become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SampleKey {
    pub event: EventId,
    pub context: ContextId,
    pub stack: StackId,
}

/// The same for waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaitKey {
    pub context: WaitContextId,
    pub stack: StackId,
}

/// The waits whose sum stays exact.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct WaitStratum {
    tasks: TaskGroup,
    state: WaitState,
    idleness: Idleness,
}

/// The samples of one event and [`TaskGroup`].
#[derive(Default)]
pub struct GroupSums {
    /// Any one of the tasks.
    pub context: ContextId,
    pub weight: Weight,
    pub incomplete_stacks: u64,
    /// The periods by the start of their second. Of a thinned source, only the highest are there.
    pub seconds: BTreeMap<MonotonicNs, u64>,
}

/// The contents of one step in one source segment.
#[derive(Default)]
pub struct Part {
    /// The time that was recorded. It is `None` until a chunk has been added.
    pub span: Option<TimeSpan<MonotonicNs>>,
    pub sources: Vec<SourceChunks>,
    pub samples: HashMap<SampleKey, Weight>,
    pub sums: BTreeMap<(EventId, TaskGroup), GroupSums>,
    /// Their periods are milliseconds.
    pub waits: HashMap<WaitKey, Weight>,
    pub missed_waits: Duration,
    pub counters: Vec<CounterRow>,
    pub oom_kills: Vec<OomKill>,
    pub losses_and_gaps: Vec<TimelineEvent>,
}

/// The place of each stack of a segment in a walk that comes to a caller before its callees.
pub struct StackOrder(Vec<u32>);

impl StackOrder {
    /// Orders the stacks of `segment`.
    pub fn new(segment: &Segment) -> Self {
        let stacks = &segment.dictionary().stacks;
        let count = stacks.entries().len();
        // The last position stands for the caller of all outermost frames.
        let caller_of = |index: usize| {
            stacks.index(stacks.entries()[index].caller).filter(|&it| it < index).unwrap_or(count)
        };
        let mut sizes = vec![1; count + 1];
        for index in (0..count).rev() {
            sizes[caller_of(index)] += sizes[index];
        }
        let mut ranks = vec![0; count];
        let mut next_free = vec![1; count + 1];
        for index in 0..count {
            ranks[index] = next_free[caller_of(index)];
            next_free[caller_of(index)] += sizes[index];
            next_free[index] = ranks[index] + 1;
        }
        Self(ranks)
    }

    fn rank(&self, segment: &Segment, stack: StackId) -> u32 {
        segment.dictionary().stacks.index(stack).map_or(0, |index| self.0[index])
    }
}

/// Returns a number that is the same for all locations in one function, or without one in one binary.
fn function_number(segment: &Segment, location: LocationId) -> u64 {
    match segment.function_index(location) {
        Ok(function) => u64::from(function.0) << 1,
        Err(_) => segment.location(location).map_or(1, |it| u64::from(it.binary.0) << 1 | 1),
    }
}

/// Returns how many of `stack_count` stacks are drawn with a budget of `draws`.
fn limit_draws(draws: f64, stack_count: usize) -> f64 {
    draws.min((stack_count as f64 / MIN_REDUCTION).max(MIN_DRAWS))
}

fn period_of<T>(candidates: &[Candidate<T>]) -> f64 {
    candidates.iter().map(|candidate| candidate.weight.period as f64).sum()
}

/// The drawing of the stacks of one source segment.
pub struct Drawing<'a> {
    pub segment: &'a Segment,
    pub order: &'a StackOrder,
    pub random: &'a mut Random,
    /// How many samples' stacks the part may keep.
    pub draws: f64,
}

impl Drawing<'_> {
    /// Passes the samples that stand for all those of `part` to `keep`.
    pub fn samples(&mut self, part: &Part, mut keep: impl FnMut(SampleKey, Weight)) {
        let segment = self.segment;
        let mut events: BTreeMap<EventId, BTreeMap<TaskGroup, Vec<_>>> = BTreeMap::new();
        for (&item, &weight) in &part.samples {
            let group = function_number(segment, segment.leaf(item.stack));
            let tasks = TaskGroup::of(segment.context(item.context));
            let stratum = events.entry(item.event).or_default().entry(tasks).or_default();
            stratum.push(Candidate { item, group, weight });
        }
        let budget = limit_draws(self.draws, part.samples.len()) / events.len() as f64;
        for strata in events.into_values() {
            let weights: Vec<f64> = strata.values().map(|it| period_of(it)).collect();
            for (mut stratum, count) in strata.into_values().zip(allocate(&weights, budget)) {
                stratum.sort_by_cached_key(|it| (self.order.rank(segment, it.item.stack), it.item));
                draw(&stratum, count, self.random, &mut keep);
            }
        }
    }

    /// Passes the waits that stand for all those of `part` to `keep`.
    pub fn waits(&mut self, part: &Part, mut keep: impl FnMut(WaitKey, Weight)) {
        let segment = self.segment;
        let mut places = HashMap::default();
        let mut strata: BTreeMap<WaitStratum, Vec<_>> = BTreeMap::new();
        for (&item, &weight) in &part.waits {
            let Some(wait) = segment.wait(item.context.as_context()) else { continue };
            let (place, function) = *places.entry(item.stack).or_insert_with(|| {
                let function = function_number(segment, own_frame(segment, item.stack));
                (WaitPlace::of(segment, item.stack), function)
            });
            let tasks = TaskGroup::of(segment.context(wait.task));
            let stratum = WaitStratum { tasks, state: wait.state, idleness: place.idleness(wait) };
            let group =
                if wait.state == WaitState::RUNNABLE { wait.blocker.0.into() } else { function };
            strata.entry(stratum).or_default().push(Candidate { item, group, weight });
        }
        let weight_of = |(key, stratum): (&WaitStratum, &Vec<_>)| match key.idleness {
            Idleness::Busy => period_of(stratum),
            _ => period_of(stratum) * IDLE_WAIT_FACTOR,
        };
        let weights: Vec<f64> = strata.iter().map(weight_of).collect();
        let counts =
            allocate(&weights, limit_draws(self.draws * WAIT_DRAW_SHARE, part.waits.len()));
        let length_ms = part.span.unwrap_or_default().duration().as_millis() as f64;
        for ((key, mut stratum), mut count) in strata.into_iter().zip(counts) {
            let is_notable = period_of(&stratum) >= NOTABLE_WAIT_THREADS * length_ms;
            if is_notable && key.state == WaitState::RUNNABLE {
                count = count.max(MIN_NOTABLE_WAIT_DRAWS);
            }
            stratum.sort_by_cached_key(|it| (self.order.rank(segment, it.item.stack), it.item));
            draw(&stratum, count, self.random, &mut keep);
        }
    }
}
