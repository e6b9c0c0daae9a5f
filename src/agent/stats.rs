//! How a recording is going, for the status line, the summary, the metrics and systemd.

use crate::model::MonotonicNs;
use crate::pipeline::PipelineStats;
use crate::sink::OutputStats;
use crate::util::lock;
use std::sync::Mutex;

/// The bytes that wait between the recorder's threads.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueBytes {
    /// From the readers to the writer.
    pub writer: usize,
    /// From the writer to the output.
    pub output: usize,
}

/// All counts of a recording at one moment.
#[derive(Clone, Debug, Default)]
pub struct RecorderStats {
    pub pipeline: PipelineStats,
    pub queues: QueueBytes,
    pub output: OutputStats,
}

/// The latest [`RecorderStats`], which the writer and the I/O thread update and any thread reads.
///
/// Nobody holds its lock across I/O.
#[derive(Debug)]
pub struct SharedStats(Mutex<RecorderStats>);

impl SharedStats {
    /// Creates the counts of a recording that begins at `time`.
    pub fn new(time: MonotonicNs) -> Self {
        let pipeline = PipelineStats { processed_until: time, ..PipelineStats::default() };
        Self(Mutex::new(RecorderStats { pipeline, ..RecorderStats::default() }))
    }

    /// Returns a copy of the counts.
    pub fn snapshot(&self) -> RecorderStats {
        lock(&self.0).clone()
    }

    /// Replaces the writer's part.
    pub fn publish_writer(&self, pipeline: PipelineStats, queues: QueueBytes) {
        let mut stats = lock(&self.0);
        stats.pipeline = pipeline;
        stats.queues = queues;
    }

    /// Replaces the I/O thread's part.
    pub fn publish_output(&self, output: &OutputStats) {
        lock(&self.0).output.clone_from(output);
    }
}
