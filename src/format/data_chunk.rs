//! Decoding a data chunk: its samples, its [`TimelineEvent`]s and its [`Observations`].

use super::records::{
    CounterBlock, OomKill, Record, SampleBlock, TaskEventBlock, TotalBlock, WaitBlock,
};
use super::samples::DecodedSamples;
use super::wire::WireReader;
use super::{
    DecodeError, Observations, SampleColumns, SourceChunks, TaskEntry, counters, task_events,
    thinning,
};
use crate::model::{Gap, Loss, MonotonicNs};

/// Something in a data chunk that is not a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimelineEvent {
    Task(TaskEntry),
    Loss(Loss),
    Gap(Gap),
}

impl TimelineEvent {
    /// Returns when it happened, or for a loss or a gap, when it ended.
    pub fn time(&self) -> MonotonicNs {
        match self {
            Self::Task(entry) => entry.time,
            Self::Loss(loss) => loss.span.to,
            Self::Gap(gap) => gap.span.to,
        }
    }
}

/// The parts of a data chunk that take time to decode, and whether each is wanted.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChunkParts {
    pub samples: bool,
    /// Whether samples are wanted only if the chunk has no totals.
    pub prefers_totals: bool,
    pub task_events: bool,
    pub waits: bool,
}

#[cfg(test)]
impl ChunkParts {
    /// All of them.
    pub const ALL: Self =
        Self { samples: true, prefers_totals: false, task_events: true, waits: true };
}

/// The contents of one data chunk. It is decoded in full before use, so none of a bad one is used.
#[derive(Debug, Default)]
pub struct DataChunk {
    samples: DecodedSamples,
    events: Vec<TimelineEvent>,
    observations: Observations,
}

impl DataChunk {
    /// Replaces the contents with the wanted parts of `payload`.
    pub fn decode(
        &mut self,
        payload: &[u8],
        chunk_start: MonotonicNs,
        wanted: ChunkParts,
    ) -> Result<(), DecodeError> {
        self.samples.clear();
        self.events.clear();
        self.observations.clear();
        let mut payload = WireReader::new(payload);
        while let Some(mut record) = payload.next_record()? {
            match record.kind {
                TotalBlock::KIND => {
                    thinning::read_totals(record.body, chunk_start, &mut self.observations.totals)?;
                }
                SourceChunks::KIND => self.observations.sources.push(record.body.fields()?),
                SampleBlock::KIND
                    if wanted.prefers_totals && !self.observations.totals.is_empty() => {}
                SampleBlock::KIND if wanted.samples => {
                    self.samples.read(record.body, chunk_start)?
                }
                TaskEventBlock::KIND if wanted.task_events => {
                    let add = |entry: TaskEntry| self.events.push(TimelineEvent::Task(entry));
                    task_events::read(record.body, chunk_start, add)?;
                }
                Loss::KIND => self.events.push(TimelineEvent::Loss(record.body.fields()?)),
                Gap::KIND => self.events.push(TimelineEvent::Gap(record.body.fields()?)),
                CounterBlock::KIND => {
                    counters::read(record.body, chunk_start, &mut self.observations.counters)?;
                }
                OomKill::KIND => self.observations.oom_kills.push(record.body.fields()?),
                WaitBlock::KIND if wanted.waits => {
                    self.observations.waits.read(record.body, chunk_start)?;
                }
                _ => record.skip()?,
            }
        }
        Ok(())
    }

    /// Returns the samples, in one series for each event and CPU.
    pub fn series(&self) -> impl Iterator<Item = SampleColumns<'_>> {
        self.samples.series()
    }

    /// Returns the counters, OOM kills and waits.
    pub fn observations(&self) -> &Observations {
        &self.observations
    }

    /// Returns everything else, in the order of the file.
    pub fn events(&self) -> &[TimelineEvent] {
        &self.events
    }
}
