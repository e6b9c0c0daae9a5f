//! The [`Pipeline`]: what is processed when, and when chunks, segments and files end.

use super::sorter::{EventSorter, SortedItem};
use super::stages::{BlockedRun, Stages};
use super::stats::{BusiestCgroups, MissingTotals};
use super::watermarks::Watermarks;
use super::{Input, Lookup, PipelineStats, Services, Tick};
use crate::attributed::SampleRun;
use crate::binaries::ImageRef;
use crate::format::{ChunkStats, EncodedChunks};
use crate::host::{CgroupEvent, CgroupSource};
use crate::model::{Cause, Gap, Loss, MonotonicNs, nanos};
use crate::records::EventCount;
use crate::ring::{TickGrid, WatermarkSource};
use crate::sink::{
    Backpressure, Boundary, FailedWrite, FailedWrites, Rotation, SealPolicy, Transition,
};
use crate::track::{TimedEvent, TrackerEvent};
use crate::unwind::{LoadPurpose, PendingReadings};
use std::time::Duration;

/// How long after its time a record is processed. By then, workers have read /proc about it.
pub const REORDER_WINDOW: Duration = Duration::from_millis(50);
/// How long after a tick all readers have usually flushed.
const FLUSH_SLACK: Duration = Duration::from_millis(3);
/// How much of each second may go to waiting for workers. A sample is then written within 2 s.
const WORKER_WAIT_BUDGET: Duration = Duration::from_millis(500);
/// The part of that which is not spent on the stacks of waits.
const BUDGET_FOR_SAMPLES: Duration = Duration::from_millis(300);
/// How long the end of a recording may wait for workers in all.
const FINAL_WAIT_BUDGET: Duration = Duration::from_secs(5);
/// How long a chunk waits for its symbols. Those that come later go into the next chunk.
const SYMBOLIZE_TIMEOUT: Duration = Duration::from_millis(200);
/// How long the end of a segment waits for source lines, and how long that of the last one does.
const LINES_TIMEOUT: Duration = Duration::from_millis(250);
const FINAL_LINES_TIMEOUT: Duration = Duration::from_secs(2);
/// After a stall, files that should have ended longer ago than this are not made, as most are
/// empty.
const MAX_ROTATION_BACKLOG: Duration = Duration::from_secs(2);
/// Fewer samples are unwound sooner than threads can be started for them.
const MIN_SAMPLES_TO_SPREAD: usize = 256;
const SHRINK_INTERVAL: Duration = Duration::from_secs(60);

/// The stages of a recording, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Sampling has not begun. The tracker learns what the first scan finds, and nothing is
    /// written.
    Preparing,
    /// Sampling began at this time, and the watermarks have not reached it yet.
    Starting(MonotonicNs),
    Recording {
        next_tick: MonotonicNs,
    },
    /// The last records are being processed. There are no more ticks.
    Draining,
}

/// The state of the writer thread, without the thread. See the [module's page](super).
pub struct Pipeline {
    state: State,
    stop_time: Option<MonotonicNs>,
    ticks: TickGrid,
    last_tick: MonotonicNs,
    watermarks: Watermarks,
    sorter: EventSorter<ImageRef>,
    stages: Stages,
    policy: SealPolicy,
    backpressure: Backpressure,
    failed_writes: FailedWrites,
    wait_budget_left: Duration,
    missing: MissingTotals,
    busiest: BusiestCgroups,
}

impl Pipeline {
    /// Creates a pipeline that writes nothing until it has been given [`Input::Start`].
    pub fn new(mut stages: Stages, ticks: TickGrid, rotation: Option<Rotation>) -> Self {
        stages.set_paused(true);
        Self {
            state: State::Preparing,
            stop_time: None,
            ticks,
            last_tick: MonotonicNs::ZERO,
            watermarks: Watermarks::default(),
            sorter: EventSorter::new(),
            stages,
            policy: SealPolicy::new(rotation, MonotonicNs::ZERO),
            backpressure: Backpressure::default(),
            failed_writes: FailedWrites::default(),
            wait_budget_left: WORKER_WAIT_BUDGET,
            missing: MissingTotals::default(),
            busiest: BusiestCgroups::default(),
        }
    }

    /// Takes an input. Samples and events wait for [`Self::advance`], and the rest acts at once.
    pub fn on_input(&mut self, input: Input) {
        match input {
            Input::Samples { cpu, batch } => {
                if self.cgroup_source() == CgroupSource::ProcfsUntilKernelId
                    && batch.has_cgroup_below_root()
                {
                    self.stages.on_kernel_cgroup_id();
                }
                self.sorter.add_samples(cpu, batch);
            }
            Input::Event(event) => self.sorter.add_event(event),
            Input::CgroupCreated { key, path, time } => {
                self.stages.on_kernel_cgroup_id();
                // The kernel reports an error as a path that starts with two slashes.
                if !path.starts_with(b"//") {
                    self.stages.add_cgroup(key, &path, Some(time));
                }
            }
            Input::Cgroup(event) => self.on_cgroup_event(event),
            Input::MovedCode(moved) => self.stages.add_moved_code(moved),
            Input::PromptReadings(readings) => {
                if let Some(pending) = self.stages.pending_readings() {
                    pending.add(readings);
                }
            }
            Input::HasNoTrigger(has_no_trigger) => {
                if let Some(pending) = self.stages.pending_readings() {
                    pending.set_has_no_trigger(has_no_trigger);
                }
            }
            Input::NewSource { source, since } => self.watermarks.add_source(source, since),
            Input::Watermark { source, time } => self.watermarks.advance(source, time),
            Input::Loss(loss) => self.record_loss(loss),
            Input::Gap(gap) => self.record_gap(gap),
            Input::SidebandLost(span) => {
                self.sorter.add_event(TimedEvent::new(
                    span.from,
                    TrackerEvent::SidebandLost { until: span.to },
                ));
                self.record_gap(Gap { span, cause: Cause::METADATA, cpu: None });
            }
            Input::Start(time) => self.state = State::Starting(time),
            Input::Stop(time) => self.stop_time = Some(time),
        }
    }

    /// Processes all that can be put in order at the time `now`, and seals what is due.
    pub fn advance(&mut self, now: MonotonicNs, services: &mut impl Services) {
        if let State::Starting(time) = self.state
            && time <= self.watermarks.lowest()
        {
            self.start(time, services);
        }
        let limit = self.watermarks.lowest().min(now) - REORDER_WINDOW;
        self.advance_to(limit, services);
        if let State::Recording { next_tick } = self.state
            && limit >= next_tick
        {
            self.tick(limit, services);
        }
    }

    /// Processes everything older than `now`, whatever the watermarks say. This is for the end.
    pub fn drain(&mut self, now: MonotonicNs, services: &mut impl Services) {
        if let State::Starting(time) = self.state {
            self.start(time, services);
        }
        if self.state != State::Draining {
            self.state = State::Draining;
            self.wait_budget_left = FINAL_WAIT_BUDGET;
        }
        self.advance_to(now, services);
    }

    /// Closes the last segment at `time`, after [`Self::drain`], and returns the final counts.
    pub fn finish(mut self, time: MonotonicNs, services: &mut impl Services) -> PipelineStats {
        if let Some(gap) = self.backpressure.gap_until(time) {
            self.record_gap(gap);
        }
        self.record_detached_gaps(time);
        self.close_segment(time, services);
        self.stats(time)
    }

    /// Returns when sampling ended, once it has been given [`Input::Stop`].
    pub fn stop_time(&self) -> Option<MonotonicNs> {
        self.stop_time
    }

    /// Returns the time at which all readers should have flushed again, if it is after `now`.
    ///
    /// The caller can sleep until then, so that the readers' messages cost it one wakeup together.
    /// Otherwise a reader is late, and the caller should wake at any message.
    pub fn next_flush(&self, now: MonotonicNs) -> Option<MonotonicNs> {
        let watermark = self.watermarks.lowest();
        let is_recording = matches!(self.state, State::Recording { .. });
        let flush = self.ticks.next_after(watermark.min(now)) + FLUSH_SLACK;
        (is_recording && watermark <= now && flush > now).then_some(flush)
    }

    /// Returns how many events wait to be processed.
    pub fn waiting_events(&self) -> usize {
        self.sorter.later_events().len()
    }

    /// Calls `request` for each source whose watermark holds up processing at the time `now`.
    pub fn request_flush(&mut self, now: MonotonicNs, request: impl FnMut(WatermarkSource)) {
        self.watermarks.request_flush(now - REORDER_WINDOW / 2, request);
    }

    /// Returns where the cgroups of samples come from now.
    pub fn cgroup_source(&self) -> CgroupSource {
        self.stages.attributor().cgroup_source()
    }

    /// Returns the lookups that have been queued since the last tick.
    pub fn take_lookups(&mut self) -> Vec<Lookup> {
        self.stages.take_lookups()
    }

    fn on_cgroup_event(&mut self, event: CgroupEvent) {
        match event {
            CgroupEvent::Found { key, path } => self.stages.add_cgroup(key, &path, None),
            CgroupEvent::Removed { key, time } => self.stages.remove_cgroup(key, time),
            CgroupEvent::Container { key, metadata } => self.stages.set_container(key, metadata),
            CgroupEvent::Exited { key, status } => self.stages.set_exit_status(key, status),
            CgroupEvent::Member { key, pid, time } => {
                self.sorter.add_event(TimedEvent::new(
                    time,
                    TrackerEvent::CgroupMember { pid, cgroup: key },
                ));
            }
        }
    }

    /// Begins the first segment, with what was learned before `time`.
    fn start(&mut self, time: MonotonicNs, services: &mut impl Services) {
        self.process_until(time, services);
        self.stages.set_paused(false);
        let before_start = self.stages.begin_segment(time);
        self.stages.segments().carry_over(&before_start);
        self.policy.on_new_file(time);
        self.state = State::Recording { next_tick: self.ticks.next_after(time) - REORDER_WINDOW };
        self.last_tick = time;
        // This makes the file a recording from its first moment.
        self.seal_chunk(time, services);
        self.stages.emit_initial_state();
    }

    /// Processes everything older than `limit`, and ends each file at its very deadline on the way.
    fn advance_to(&mut self, limit: MonotonicNs, services: &mut impl Services) {
        while let Some(failed) = services.take_failed_write() {
            self.recover_from(failed);
        }
        self.follow_backpressure(services);
        let rotation_limit = limit.min(self.stop_time.unwrap_or(MonotonicNs::MAX));
        while let Some(deadline) = self.file_deadline()
            && deadline < rotation_limit
        {
            let end = deadline.max(rotation_limit - MAX_ROTATION_BACKLOG);
            self.process_until(end, services);
            // The file may have become full meanwhile, and then the next has a later deadline.
            if self.file_deadline().is_some_and(|deadline| deadline <= end) {
                self.seal(end, services);
            }
        }
        self.process_until(limit, services);
    }

    fn file_deadline(&self) -> Option<MonotonicNs> {
        if self.stages.is_paused() { None } else { self.policy.file_deadline() }
    }

    /// Passes everything older than `limit` through the stages, and seals whenever a chunk is full.
    fn process_until(&mut self, limit: MonotonicNs, services: &mut impl Services) {
        if self.stages.can_unwind_ahead() {
            self.unwind_ahead(limit, services);
        }
        while let Some(item) = self.sorter.pop_before(limit) {
            match item {
                SortedItem::Event(event) => self.process_event(event, services),
                SortedItem::Samples(samples) if self.stages.is_paused() => {
                    self.drop_samples(&samples)
                }
                SortedItem::Samples(samples) => self.process_samples(samples, services),
            }
            if !self.stages.is_paused() && self.policy.is_full(self.stages.segments().fill()) {
                self.seal(self.stages.time(), services);
                self.follow_backpressure(services);
            }
        }
        for batch in self.sorter.drain_finished() {
            services.recycle(batch);
        }
    }

    fn unwind_ahead(&mut self, limit: MonotonicNs, services: &mut impl Services) {
        let samples = self.sorter.peek_samples_before(limit);
        if samples.iter().map(SampleRun::len).sum::<usize>() >= MIN_SAMPLES_TO_SPREAD {
            for needs in self.stages.unwind_ahead(samples) {
                let waited = services.load(needs, LoadPurpose::Sample, self.wait_budget_left);
                self.spend_wait_budget(waited);
            }
        }
    }

    fn process_event(&mut self, event: TimedEvent<ImageRef>, services: &mut impl Services) {
        if let TrackerEvent::Observed(observation) = &event.event {
            while let Err(needs) = self.stages.write_observation(event.time, observation) {
                let timeout = self.wait_budget_left.saturating_sub(BUDGET_FOR_SAMPLES);
                let waited = services.load(needs, LoadPurpose::Observation, timeout);
                self.spend_wait_budget(waited);
            }
            return;
        }
        let TrackerEvent::WallClockSet(wall_offset) = event.event else {
            return self.stages.apply_event(event, self.sorter.later_events());
        };
        // A chunk has one wall clock, so what came before the step is sealed with the old one.
        if !self.stages.is_paused() {
            self.seal_chunk(event.time, services);
        }
        self.stages.segments().set_wall_offset(wall_offset);
    }

    fn process_samples(&mut self, mut samples: SampleRun, services: &mut impl Services) {
        while let Some(mut run) = self.stages.attribute(&mut samples) {
            self.busiest.add(run.attribution().cgroup, run.len());
            while let Some(BlockedRun { needs, rest }) = self.stages.write_run(&run) {
                let waited = services.load(needs, LoadPurpose::Sample, self.wait_budget_left);
                self.spend_wait_budget(waited);
                run = rest;
            }
        }
    }

    /// Counts samples that arrive while encoding is paused.
    fn drop_samples(&mut self, samples: &SampleRun) {
        for EventCount { event, count, span } in samples.count_events() {
            self.record_loss(Loss {
                span,
                cause: Cause::DISK,
                cpu: samples.cpu(),
                event: Some(event),
                count,
            });
        }
    }

    /// Does the work of each second. All that is older than `time` has been processed.
    fn tick(&mut self, time: MonotonicNs, services: &mut impl Services) {
        let next_tick = self.ticks.next_after(time + REORDER_WINDOW) - REORDER_WINDOW;
        self.state = State::Recording { next_tick };
        self.record_detached_gaps(time);
        self.symbolize_pending(false, services);
        if !self.stages.is_paused()
            && self.policy.is_due_at_tick(time, self.stages.segments().fill())
        {
            self.seal(time, services);
        }
        self.stages.evict(time);

        let interval = nanos(SHRINK_INTERVAL);
        let should_shrink = time.0 / interval != self.last_tick.0 / interval;
        if should_shrink {
            self.sorter.shrink();
            self.stages.shrink();
        }
        self.last_tick = time;
        self.wait_budget_left = WORKER_WAIT_BUDGET;
        services.on_tick(Tick {
            lookups: self.stages.take_lookups(),
            maps_checks: self.stages.take_maps_checks(time),
            unread_threads: (self.stages.pending_readings())
                .map_or(Vec::new(), PendingReadings::take_unread_threads),
            has_new_modules: self.stages.segments().take_has_new_modules(),
            should_shrink,
            stats: self.stats(time),
        });
    }

    /// Has the new addresses symbolized, and writes the symbols that arrive in time.
    fn symbolize_pending(&mut self, ends_segment: bool, services: &mut impl Services) {
        // Earlier responses may have offsets that are to be requested again.
        self.collect_lines(false, services);
        services.request_lines(self.stages.segments().line_requests(ends_segment));
        let requests = self.stages.take_symbol_requests(ends_segment);
        let waited =
            services.request_symbols(requests, SYMBOLIZE_TIMEOUT.min(self.wait_budget_left));
        self.spend_wait_budget(waited);
        if ends_segment {
            // No symbol can be added to a segment that has ended.
            let waited = services.await_all_symbols(self.wait_budget_left);
            self.spend_wait_budget(waited);
        }
        for response in services.take_symbols() {
            self.stages.add_symbols(response);
        }
        self.collect_lines(ends_segment, services);
        if let Some(loss) = self.stages.take_unwind_fallbacks() {
            self.record_loss(loss);
        }
    }

    /// Writes the source lines that have arrived. Only the end of a segment waits for them.
    fn collect_lines(&mut self, ends_segment: bool, services: &mut impl Services) {
        if ends_segment {
            let is_last = self.state == State::Draining;
            let timeout = if is_last { FINAL_LINES_TIMEOUT } else { LINES_TIMEOUT };
            let waited = services.await_all_lines(timeout.min(self.wait_budget_left));
            self.spend_wait_budget(waited);
        }
        for response in services.take_lines() {
            self.stages.segments().add_lines(response);
        }
    }

    fn spend_wait_budget(&mut self, waited: Duration) {
        self.wait_budget_left = self.wait_budget_left.saturating_sub(waited);
    }

    /// Seals a chunk, and with it the segment or the file if the policy says so.
    fn seal(&mut self, time: MonotonicNs, services: &mut impl Services) {
        match self.policy.boundary(time, self.stages.segments().fill()) {
            Boundary::Chunk => self.seal_chunk(time, services),
            Boundary::Segment => {
                self.close_segment(time, services);
                self.begin_segment(time);
            }
            Boundary::File => {
                self.close_segment(time, services);
                self.begin_file(time);
            }
        }
    }

    fn seal_chunk(&mut self, time: MonotonicNs, services: &mut impl Services) {
        let chunks = self.stages.segments().seal(time);
        self.write(chunks, time, services);
    }

    fn close_segment(&mut self, time: MonotonicNs, services: &mut impl Services) {
        self.symbolize_pending(true, services);
        let chunks = self.stages.segments().close_segment(time);
        self.write(chunks, time, services);
    }

    fn write(&mut self, chunks: EncodedChunks, time: MonotonicNs, services: &mut impl Services) {
        let starts_file = self.policy.is_file_empty();
        self.policy.on_sealed(time, chunks.bytes.len());
        services.write(chunks, starts_file);
    }

    /// Starts a segment, and returns what the previous one held unsealed.
    fn begin_segment(&mut self, time: MonotonicNs) -> ChunkStats {
        self.policy.on_new_segment(time);
        let dropped = self.stages.begin_segment(time);
        self.stages.emit_running_containers();
        dropped
    }

    /// Like [`Self::begin_segment`], in a new file.
    fn begin_file(&mut self, time: MonotonicNs) -> ChunkStats {
        self.policy.on_new_file(time);
        self.begin_segment(time)
    }

    /// Pauses or resumes encoding, as the output's queue demands.
    fn follow_backpressure(&mut self, services: &mut impl Services) {
        let time = self.stages.time();
        match self.backpressure.update(services.is_output_backed_up(), time) {
            Some(Transition::Pause) => {
                services.warn_of_pause();
                self.close_segment(time, services);
                self.stages.set_paused(true);
                self.begin_segment(time);
            }
            Some(Transition::Resume(gap)) => {
                self.stages.set_paused(false);
                self.stages.emit_running_containers();
                self.record_gap(gap);
            }
            None => {}
        }
    }

    /// Abandons the segment of a failed write. The next one says what was lost with it.
    fn recover_from(&mut self, failed: FailedWrite) {
        let mut unsealed = None;
        if failed.segment == self.stages.segments().segment() {
            unsealed = Some(self.begin_file(self.stages.time().max(self.policy.chunk_start())));
        }
        self.count_as_unwritten(&failed.stats);
        if let Some(unsealed) = unsealed {
            self.count_as_unwritten(&unsealed);
        }
    }

    fn count_as_unwritten(&mut self, chunks: &ChunkStats) {
        self.stages.segments().carry_over(chunks);
        let unwritten = self.failed_writes.count(chunks);
        for gap in unwritten.gaps {
            self.record_gap(gap);
        }
        for loss in unwritten.losses {
            self.record_loss(loss);
        }
    }

    fn record_detached_gaps(&mut self, time: MonotonicNs) {
        for gap in self.stages.take_detached_gaps(time) {
            self.record_gap(gap);
        }
    }

    fn record_loss(&mut self, loss: Loss) {
        self.missing.add_lost(loss.cause, loss.count);
        self.stages.segments().add_loss(loss);
    }

    fn record_gap(&mut self, gap: Gap) {
        self.missing.add_gap(&gap);
        self.stages.segments().add_gap(gap);
    }

    fn stats(&mut self, time: MonotonicNs) -> PipelineStats {
        PipelineStats {
            processed_until: time,
            missing: self.missing.clone(),
            symbols: self.stages.segments().symbol_counts(),
            busiest: self.busiest.rank(self.stages.attributor().cgroups()),
        }
    }
}
