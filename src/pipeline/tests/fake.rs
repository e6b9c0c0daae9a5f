//! A pipeline with two readers, whose services only take notes.

use crate::format::records::SymbolError;
use crate::format::{ChunkStats, EncodedChunks, SegmentId};
use crate::model::{CgroupKey, CpuId, EventId, Gap, Loss, MonotonicNs, Pid, TaskId, WallOffset};
use crate::pipeline::{Input, Pipeline, Services, Stages, Tick};
use crate::records::{RawSample, SampleBatch, misc};
use crate::ring::{TickGrid, WatermarkSource};
use crate::sink::{FailedWrite, LineRequests, Rotation};
use crate::symbols::{LineResponse, ResolvedSymbols, SymbolRequest, SymbolResponse};
use crate::testing::stages::{attributor_config, run_header};
use crate::unwind::{LoadPurpose, Prerequisite, Unwinder};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// When sampling starts, in milliseconds. The readers flush at each full second after it.
pub const START_MS: u64 = 100_000;
pub const CPUS: [CpuId; 2] = [CpuId(0), CpuId(1)];
pub const PID: Pid = Pid(10);

pub fn at(milliseconds: u64) -> MonotonicNs {
    MonotonicNs::ZERO + Duration::from_millis(milliseconds)
}

/// Returns a sample of the process [`PID`] in the root cgroup.
pub fn sample(time: MonotonicNs) -> RawSample<'static> {
    RawSample {
        time,
        task: TaskId::leader_of(PID),
        cgroup: CgroupKey::ROOT,
        period: 1,
        ..RawSample::default()
    }
}

pub fn batch_of<'a>(samples: impl IntoIterator<Item = RawSample<'a>>) -> SampleBatch {
    let mut batch = SampleBatch::default();
    for sample in samples {
        batch.push(EventId(0), misc::USER, &sample);
    }
    batch
}

/// One call of [`Services::write`] that has succeeded.
pub struct Written {
    pub chunks: EncodedChunks,
    pub starts_file: bool,
}

#[derive(Default)]
pub struct FakeServices {
    pub written: Vec<Written>,
    pub is_backed_up: bool,
    /// While this is set, writes fail. So do later writes of a segment that has had a failure.
    pub is_failing: bool,
    /// While this is set, workers answer nothing, and each wait for them takes its full timeout.
    pub are_workers_stuck: bool,
    pub pause_warnings: usize,
    pub requests: Vec<SymbolRequest>,
    pub needed: Vec<Prerequisite>,
    pub waited: Duration,
    pub recycled_batches: usize,
    pub ticks: Vec<Tick>,
    broken_segment: Option<SegmentId>,
    failed_writes: VecDeque<FailedWrite>,
    responses: Vec<SymbolResponse>,
}

impl FakeServices {
    fn wait(&mut self, timeout: Duration) -> Duration {
        let waited = if self.are_workers_stuck { timeout } else { Duration::ZERO };
        self.waited += waited;
        waited
    }

    fn written_stats(&self) -> impl Iterator<Item = &ChunkStats> {
        self.written.iter().map(|written| &written.chunks.stats)
    }

    pub fn sample_count(&self) -> u64 {
        self.written_stats().map(ChunkStats::sample_count).sum()
    }

    pub fn losses(&self) -> Vec<Loss> {
        self.written_stats().flat_map(|stats| stats.losses.clone()).collect()
    }

    pub fn gaps(&self) -> Vec<Gap> {
        self.written_stats().flat_map(|stats| stats.gaps.clone()).collect()
    }
}

impl Services for FakeServices {
    fn write(&mut self, chunks: EncodedChunks, starts_file: bool) {
        if self.is_failing || self.broken_segment == Some(chunks.segment) {
            self.broken_segment = Some(chunks.segment);
            self.failed_writes
                .push_back(FailedWrite { segment: chunks.segment, stats: chunks.stats });
        } else {
            self.written.push(Written { chunks, starts_file });
        }
    }

    fn is_output_backed_up(&self) -> bool {
        self.is_backed_up
    }

    fn warn_of_pause(&mut self) {
        self.pause_warnings += 1;
    }

    fn take_failed_write(&mut self) -> Option<FailedWrite> {
        self.failed_writes.pop_front()
    }

    fn request_symbols(&mut self, requests: Vec<SymbolRequest>, timeout: Duration) -> Duration {
        if !self.are_workers_stuck {
            for request in &requests {
                let mut symbols = ResolvedSymbols::empty(SymbolError::NO_FUNCTION);
                symbols.named_offsets = request.offsets.len() as u64;
                self.responses.push(SymbolResponse { target: request.target, symbols });
            }
        }
        self.requests.extend(requests);
        self.wait(timeout)
    }

    fn await_all_symbols(&mut self, timeout: Duration) -> Duration {
        self.wait(timeout)
    }

    fn take_symbols(&mut self) -> Vec<SymbolResponse> {
        std::mem::take(&mut self.responses)
    }

    fn request_lines(&mut self, _requests: LineRequests) {}

    fn await_all_lines(&mut self, timeout: Duration) -> Duration {
        self.wait(timeout)
    }

    fn take_lines(&mut self) -> Vec<LineResponse> {
        Vec::new()
    }

    /// Nothing is ever loaded.
    fn load(&mut self, needed: Prerequisite, _purpose: LoadPurpose, timeout: Duration) -> Duration {
        self.needed.push(needed);
        self.wait(timeout)
    }

    fn recycle(&mut self, _batch: SampleBatch) {
        self.recycled_batches += 1;
    }

    fn on_tick(&mut self, tick: Tick) {
        self.ticks.push(tick);
    }
}

/// A recording that has started at [`START_MS`], and has written its first, empty chunk.
pub struct TestRecording {
    pub pipeline: Pipeline,
    pub services: FakeServices,
    /// The time up to which [`Self::run`] has come, in milliseconds.
    now_ms: u64,
}

impl TestRecording {
    pub fn start(rotation: Option<Rotation>) -> Self {
        let unwinder = Unwinder::new(Arc::default(), None);
        let stages = Stages::new(run_header("test", WallOffset(0)), attributor_config(), unwinder);
        let mut pipeline = Pipeline::new(stages, TickGrid::new(at(START_MS)), rotation);
        for cpu in CPUS {
            pipeline.on_input(Input::NewSource {
                source: WatermarkSource::Reader(cpu),
                since: at(START_MS),
            });
        }
        pipeline.on_input(Input::Start(at(START_MS)));
        let mut services = FakeServices::default();
        pipeline.advance(at(START_MS), &mut services);
        Self { pipeline, services, now_ms: START_MS }
    }

    pub fn add_samples<'a>(
        &mut self,
        cpu: CpuId,
        samples: impl IntoIterator<Item = RawSample<'a>>,
    ) {
        self.pipeline.on_input(Input::Samples { cpu, batch: batch_of(samples) });
    }

    /// Has `cpus` send the watermark `time`, and advances the pipeline at that time.
    pub fn flush(&mut self, cpus: &[CpuId], time: MonotonicNs) {
        for &cpu in cpus {
            self.pipeline.on_input(Input::Watermark { source: WatermarkSource::Reader(cpu), time });
        }
        self.pipeline.advance(time, &mut self.services);
    }

    /// Lets `seconds` pass, in each of which the first CPU takes `rate` evenly spaced samples.
    pub fn run(&mut self, seconds: u64, rate: u64) {
        for _ in 0..seconds {
            let second = at(self.now_ms);
            let step = Duration::from_secs(1) / rate.max(1) as u32;
            self.add_samples(CPUS[0], (0..rate).map(|index| sample(second + step * index as u32)));
            self.now_ms += 1000;
            self.flush(&CPUS, at(self.now_ms));
        }
    }

    /// Lets `seconds` pass without samples, and without the pipeline getting a turn.
    pub fn stall(&mut self, seconds: u64) {
        self.now_ms += seconds * 1000;
    }

    /// Stops at the time that it has reached, and returns the count of lost samples with the notes.
    pub fn stop(mut self) -> (u64, FakeServices) {
        let time = at(self.now_ms);
        self.pipeline.on_input(Input::Stop(time));
        self.pipeline.drain(time + Duration::from_millis(60), &mut self.services);
        let stats = self.pipeline.finish(time, &mut self.services);
        (stats.missing.lost_samples(), self.services)
    }
}
