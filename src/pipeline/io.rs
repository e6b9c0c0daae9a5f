//! The pipeline's edges: the [`Input`]s that it is given, and the [`Services`] that it calls.

use super::MovedCode;
use super::{Lookup, MapsCheck, PipelineStats};
use crate::binaries::ImageRef;
use crate::format::EncodedChunks;
use crate::host::CgroupEvent;
use crate::model::{CgroupKey, CpuId, Gap, Loss, MonotonicNs, PromptReading, TaskId, TimeSpan};
use crate::records::SampleBatch;
use crate::ring::WatermarkSource;
use crate::sink::{FailedWrite, LineRequests};
use crate::symbols::{LineResponse, SymbolRequest, SymbolResponse};
use crate::track::TimedEvent;
use crate::unwind::{LoadPurpose, Prerequisite};
use std::time::Duration;

/// Something that has arrived for the pipeline from a reader, a worker or the supervisor.
#[derive(Debug)]
pub enum Input {
    Samples {
        cpu: CpuId,
        batch: SampleBatch,
    },
    /// A sideband record, or something that was read from /proc.
    Event(TimedEvent<ImageRef>),
    /// The kernel's CGROUP record.
    CgroupCreated {
        key: CgroupKey,
        path: Box<[u8]>,
        time: MonotonicNs,
    },
    /// Something that the cgroup watcher has found out.
    Cgroup(CgroupEvent),
    /// /proc shows anonymous code where samples have been named by a file.
    MovedCode(MovedCode),
    /// Runtimes' frames for samples that have not been processed yet.
    PromptReadings(Vec<PromptReading>),
    /// Whether there can be no such readings, from now on.
    HasNoTrigger(bool),
    /// A source will send watermarks, and has nothing older than `since`.
    NewSource {
        source: WatermarkSource,
        since: MonotonicNs,
    },
    Watermark {
        source: WatermarkSource,
        time: MonotonicNs,
    },
    Loss(Loss),
    Gap(Gap),
    /// Sideband records of this time may be missing.
    SidebandLost(TimeSpan<MonotonicNs>),
    /// Sampling began at this time, which is where the recording's span starts.
    Start(MonotonicNs),
    /// Sampling ended at this time, and the readers have sent everything.
    Stop(MonotonicNs),
}

/// The work that the pipeline hands over once a second.
#[derive(Debug)]
pub struct Tick {
    pub lookups: Vec<Lookup>,
    pub maps_checks: Vec<MapsCheck>,
    /// The threads of runtimes whose samples have had no [`PromptReading`].
    pub unread_threads: Vec<TaskId>,
    /// Whether the kernel's modules must be listed again.
    pub has_new_modules: bool,
    /// Whether the memory that a burst has taken should go back to the host. It is set once a
    /// minute.
    pub should_shrink: bool,
    pub stats: PipelineStats,
}

/// All that the pipeline needs of other threads. The recorder's writer thread implements it, and
/// so does a fake in the tests.
///
/// Four methods wait for workers. Each is given a timeout, and returns how long it has waited.
pub trait Services {
    /// Queues chunks for the output.
    fn write(&mut self, chunks: EncodedChunks, starts_file: bool);

    /// Returns whether too much waits for the output.
    fn is_output_backed_up(&self) -> bool;

    /// Tells the user that samples are dropped from now on, because the output is backed up.
    fn warn_of_pause(&mut self);

    /// Returns the oldest write that has failed and has not been taken yet.
    fn take_failed_write(&mut self) -> Option<FailedWrite>;

    /// Starts `requests`, and waits for their responses.
    fn request_symbols(&mut self, requests: Vec<SymbolRequest>, timeout: Duration) -> Duration;

    /// Waits for the responses to all earlier requests.
    fn await_all_symbols(&mut self, timeout: Duration) -> Duration;

    /// Returns the responses that have arrived since the last call.
    fn take_symbols(&mut self) -> Vec<SymbolResponse>;

    /// Starts `requests`, without waiting for their responses.
    fn request_lines(&mut self, requests: LineRequests);

    /// Waits for the responses to all requests for lines.
    fn await_all_lines(&mut self, timeout: Duration) -> Duration;

    /// Returns the lines that have arrived since the last call.
    fn take_lines(&mut self) -> Vec<LineResponse>;

    /// Starts to load what a sample needs, and waits for it.
    fn load(&mut self, needed: Prerequisite, purpose: LoadPurpose, timeout: Duration) -> Duration;

    /// Takes back a batch whose samples have all been processed.
    fn recycle(&mut self, batch: SampleBatch);

    /// Takes the work of one second.
    fn on_tick(&mut self, tick: Tick);
}
