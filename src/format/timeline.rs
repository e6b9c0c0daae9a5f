//! Decodes a timeline frame.

use super::entries::{Entry, Gap, Loss, SampleBlock, TaskBlock};
use super::samples::DecodedSamples;
use super::wire::{Input, skip_unknown};
use super::{Fault, RunColumns, TaskEntry, journal};

/// Something in a timeline frame that is not a sample.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Task(TaskEntry),
    Loss(Loss),
    Gap(Gap),
}

impl Item {
    /// When it happened, or ended.
    pub fn time(&self) -> u64 {
        match self {
            Self::Task(entry) => entry.time,
            Self::Loss(loss) => loss.to,
            Self::Gap(gap) => gap.to,
        }
    }
}

/// Holds one decoded frame at a time, so that a frame is used whole or not at all.
#[derive(Debug, Default)]
pub struct TimelineDecoder {
    samples: DecodedSamples,
    pub items: Vec<Item>,
}

impl TimelineDecoder {
    pub fn decode(
        &mut self,
        payload: &[u8],
        frame_start: u64,
        with_tasks: bool,
    ) -> Result<(), Fault> {
        self.samples.clear();
        self.items.clear();
        let mut input = Input(payload);
        while let Some((kind, mut body)) = input.record()? {
            match kind {
                SampleBlock::KIND => self.samples.read(body, frame_start)?,
                TaskBlock::KIND if with_tasks => {
                    journal::read(body, frame_start, |entry| self.items.push(Item::Task(entry)))?
                }
                Loss::KIND => self.items.push(Item::Loss(body.entry()?)),
                Gap::KIND => self.items.push(Item::Gap(body.entry()?)),
                _ => skip_unknown(kind)?,
            }
        }
        Ok(())
    }

    pub fn runs(&self) -> impl Iterator<Item = RunColumns<'_>> {
        self.samples.runs()
    }
}
