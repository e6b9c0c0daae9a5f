//! The [`Observations`] of one data chunk: its counters, OOM kills and waits.

use super::counters::{self, CounterRow};
use super::records::OomKill;
use super::thinning::{self, SourceChunks, WorkloadTotal};
use super::waits::Waits;
use super::wire::PayloadWriter;
use crate::model::MonotonicNs;

// About how many bytes each of these takes before compression.
const COUNTER_ROW_BYTES: usize = 40;
const OOM_KILL_BYTES: usize = 24;
const WAIT_BYTES: usize = 8;

/// What a data chunk holds beside samples, task events, losses and gaps.
#[derive(Debug, Default)]
pub struct Observations {
    pub counters: Vec<CounterRow>,
    pub oom_kills: Vec<OomKill>,
    pub waits: Waits,
    /// Only a thinned chunk has these two.
    pub totals: Vec<WorkloadTotal>,
    pub sources: Vec<SourceChunks>,
}

impl Observations {
    /// Returns about how many bytes they take before compression. It is zero only for none.
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.counters.len() * COUNTER_ROW_BYTES
            + self.oom_kills.len() * OOM_KILL_BYTES
            + self.waits.rows.len() * WAIT_BYTES
            + usize::from(!self.waits.missed.is_zero())
    }

    /// Empties it, and keeps the memory.
    pub(super) fn clear(&mut self) {
        self.counters.clear();
        self.oom_kills.clear();
        self.waits.clear();
        self.totals.clear();
        self.sources.clear();
    }

    /// Appends their records.
    pub(super) fn write(&self, chunk_start: MonotonicNs, payload: &mut PayloadWriter) {
        counters::write(&self.counters, chunk_start, payload);
        for kill in &self.oom_kills {
            payload.record(kill);
        }
        self.waits.write(chunk_start, payload);
        thinning::write_totals(&self.totals, chunk_start, payload);
        for chunks in &self.sources {
            payload.record(chunks);
        }
    }
}
