//! [`ThinnedOutput`], which draws from each [`Part`], joins them to [`Step`]s and writes segments.

use super::part::{Drawing, Part, SampleKey, StackOrder, TaskGroup, WaitKey};
use super::step::{Step, TotalKey};
use crate::format::records::{EventInfo, Observing, OomKill, SegmentHeader};
use crate::format::{ContextId, CounterRow, SegmentId, Thinning};
use crate::model::{MonotonicNs, TimeSpan, WallOffset};
use crate::reader::Segment;
use crate::rewrite::SegmentCopier;
use crate::util::Random;
use foldhash::HashMap;
use std::hash::BuildHasher;
use std::time::Duration;

/// Readers see no gap between chunks that are no further apart than this.
pub const MAX_JOINED_DISTANCE: Duration = Duration::from_millis(1);

/// What the sources of one thinned segment have in common.
#[derive(PartialEq)]
struct Origin {
    mark: Thinning,
    header: SegmentHeader,
    events: Vec<EventInfo>,
    observing: Option<Observing>,
    wall_offset: WallOffset,
}

/// Which step a part is of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StepKey {
    pub start: MonotonicNs,
    pub wall_offset: WallOffset,
}

/// The writer of the thinned segments of one file.
pub struct ThinnedOutput {
    bytes: Vec<u8>,
    copier: SegmentCopier,
    random: Random,
    draws_per_step: usize,
    segment_count: u64,
    /// That of the segment that is being written, if there is one.
    origin: Option<Origin>,
    /// The end of what that segment has.
    end: MonotonicNs,
    open_step: Option<(StepKey, Step)>,
    /// One context of the copy for each group of the current source's tasks.
    representatives: HashMap<TaskGroup, ContextId>,
}

impl ThinnedOutput {
    /// Creates one that keeps about this many stacks of samples for each step.
    pub fn new(draws_per_step: usize, seed: u64) -> Self {
        Self {
            bytes: Vec::new(),
            copier: SegmentCopier::default(),
            random: Random::with_seed(seed),
            draws_per_step,
            segment_count: 0,
            origin: None,
            end: MonotonicNs::ZERO,
            open_step: None,
            representatives: HashMap::default(),
        }
    }

    /// Makes `source` the segment that further parts are of. Its copy gets `mark`.
    pub fn begin_source(&mut self, source: &Segment, mark: Thinning) {
        let origin = Origin {
            mark,
            header: source.header().clone(),
            events: source.events().into(),
            observing: source.dictionary().observing,
            wall_offset: source.wall_offset(),
        };
        // Within one segment, a time without chunks would pass for damage.
        let follows = source.start() <= self.end + MAX_JOINED_DISTANCE;
        if follows
            && self.origin.as_ref() == Some(&origin)
            && !self.copier.encoder.is_segment_full()
        {
            self.copier.begin_source(source);
            self.copy_workloads(source);
        } else {
            self.close_segment();
            self.begin_segment(source, origin, source.start());
        }
    }

    fn begin_segment(&mut self, source: &Segment, origin: Origin, start: MonotonicNs) {
        // The ids of one mark count up, as those of a run do.
        let hasher = foldhash::quality::FixedState::default();
        let first_id = hasher.hash_one((origin.mark.step_ns, origin.mark.sources));
        let id = SegmentId(first_id.wrapping_add(self.segment_count));
        self.segment_count += 1;
        self.copier.begin_copy(source, id, start, &origin.header, &origin.events);
        self.copier.encoder.define(&origin.mark);
        self.origin = Some(origin);
        self.end = start;
        self.copy_workloads(source);
    }

    /// Copies every cgroup and one task of each group, so that no container is forgotten.
    fn copy_workloads(&mut self, source: &Segment) {
        for cgroup in source.cgroups() {
            self.copier.cgroup(source, cgroup.id);
        }
        self.representatives.clear();
        for task in source.contexts().iter().filter(|task| task.pid.is_some()) {
            let representative = self.representatives.entry(TaskGroup::of(task));
            representative.or_insert_with(|| self.copier.context(source, task.id));
        }
    }

    /// Adds what stands for `part`, which is of the current source.
    pub fn add_part(&mut self, source: &Segment, order: &StackOrder, key: StepKey, part: Part) {
        let Some(span) = part.span else { return };
        let takes_part = |(own_key, step): &(StepKey, Step)| {
            *own_key == key && span.from <= step.span.to + MAX_JOINED_DISTANCE && !step.is_full()
        };
        if !self.open_step.as_ref().is_some_and(takes_part) {
            self.seal_step();
            if self.copier.encoder.is_segment_full()
                && let Some(origin) = self.close_segment()
            {
                self.begin_segment(source, origin, span.from);
            }
        }
        let Self { copier, random, origin: Some(origin), representatives, open_step, .. } = self
        else {
            return;
        };
        let (_, step) = open_step.get_or_insert_with(|| (key, Step::new(span)));
        step.span = step.span.union(span);
        self.end = self.end.max(span.to);

        let share = span.duration().div_duration_f64(origin.mark.step());
        let draws = self.draws_per_step as f64 * share;
        let mut drawing = Drawing { segment: source, order, random, draws };
        drawing.samples(&part, |key, weight| {
            let context = copier.context(source, key.context);
            representatives.entry(TaskGroup::of(source.context(key.context))).or_insert(context);
            let copy = SampleKey { context, stack: copier.stack(source, key.stack), ..key };
            *step.samples.entry(copy).or_default() += weight;
        });
        drawing.waits(&part, |key, weight| {
            let context = copier.wait_context(source, key.context, |_| true);
            let copy = WaitKey { context, stack: copier.stack(source, key.stack) };
            *step.waits.entry(copy).or_default() += weight;
        });
        for (&(event, tasks), sums) in &part.sums {
            let task = source.context(sums.context);
            let (cgroup, workload) =
                (copier.cgroup(source, task.cgroup), source.workload_of(task.id));
            let context = representatives.get(&tasks).copied().unwrap_or_default();
            step.add_sums(TotalKey { event, cgroup, workload }, context, sums);
        }
        for row in part.counters {
            step.add_counters(CounterRow { cgroup: copier.cgroup(source, row.cgroup), ..row });
        }
        for kill in part.oom_kills {
            let [victim, allocator] =
                [kill.victim, kill.allocator].map(|it| copier.context(source, it));
            let stack = copier.stack(source, kill.stack);
            step.oom_kills.push(OomKill { time: kill.time, victim, allocator, stack });
        }
        for chunks in part.sources {
            step.add_source(chunks);
        }
        step.missed_waits += part.missed_waits;
        step.losses_and_gaps.extend(part.losses_and_gaps);
    }

    /// Passes the open step to the encoder, and returns its end.
    fn write_step(&mut self) -> Option<MonotonicNs> {
        let (key, step) = self.open_step.take()?;
        let end = step.span.to;
        self.copier.encoder.set_wall_offset(key.wall_offset);
        step.write(&mut self.copier.encoder);
        Some(end)
    }

    fn seal_step(&mut self) {
        if let Some(end) = self.write_step() {
            self.bytes.extend(self.copier.seal(end, false).bytes);
        }
    }

    /// Ends the segment that is being written, if there is one, and returns its origin.
    fn close_segment(&mut self) -> Option<Origin> {
        let origin = self.origin.take()?;
        let end = self.write_step().unwrap_or_else(|| {
            self.copier.encoder.set_span(TimeSpan::at(self.end));
            self.end
        });
        self.bytes.extend(self.copier.seal(end, true).bytes);
        Some(origin)
    }

    /// Returns the file.
    pub fn finish(mut self) -> Vec<u8> {
        self.close_segment();
        self.bytes
    }
}
