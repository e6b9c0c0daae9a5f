//! Decoding a data chunk: its samples, and its [`TimelineEvent`]s.

use super::records::{Record, SampleBlock, TaskEventBlock};
use super::samples::DecodedSamples;
use super::wire::WireReader;
use super::{DecodeError, SampleColumns, TaskEntry, task_events};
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

/// The contents of one data chunk. It is decoded in full before use, so none of a bad one is used.
#[derive(Debug, Default)]
pub struct DataChunk {
    samples: DecodedSamples,
    events: Vec<TimelineEvent>,
}

impl DataChunk {
    /// Replaces the contents with those of `payload`. Without `with_tasks`, task events are
    /// skipped.
    pub fn decode(
        &mut self,
        payload: &[u8],
        chunk_start: MonotonicNs,
        with_tasks: bool,
    ) -> Result<(), DecodeError> {
        self.samples.clear();
        self.events.clear();
        let mut payload = WireReader::new(payload);
        while let Some(mut record) = payload.next_record()? {
            match record.kind {
                SampleBlock::KIND => self.samples.read(record.body, chunk_start)?,
                TaskEventBlock::KIND if with_tasks => {
                    let add = |entry: TaskEntry| self.events.push(TimelineEvent::Task(entry));
                    task_events::read(record.body, chunk_start, add)?;
                }
                Loss::KIND => self.events.push(TimelineEvent::Loss(record.body.fields()?)),
                Gap::KIND => self.events.push(TimelineEvent::Gap(record.body.fields()?)),
                _ => record.skip()?,
            }
        }
        Ok(())
    }

    /// Returns the samples, in one series for each event and CPU.
    pub fn series(&self) -> impl Iterator<Item = SampleColumns<'_>> {
        self.samples.series()
    }

    /// Returns everything else, in the order of the file.
    pub fn events(&self) -> &[TimelineEvent] {
        &self.events
    }
}
