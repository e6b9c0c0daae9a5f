//! A [`Step`]: the contents of one thinned chunk, with the ids of the segment that is written.

use super::part::{GroupSums, SampleKey, WaitKey};
use crate::format::records::OomKill;
use crate::format::{
    CgroupId, ContextId, CounterRow, EncodedSample, EncodedWait, Encoder, PeakSecond, SourceChunks,
    TimelineEvent, WorkloadTotal,
};
use crate::model::{Counter, EventId, MonotonicNs, TimeSpan};
use crate::query::{KeyValue, Weight};
use foldhash::HashMap;
use indexmap::IndexMap;
use std::collections::BTreeMap;
use std::time::Duration;

/// With this many rows, a step goes on in another chunk.
const MAX_ROWS: usize = 40_000;

/// What the samples of one [`WorkloadTotal`] have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TotalKey {
    pub event: EventId,
    pub cgroup: CgroupId,
    pub workload: KeyValue,
}

/// One step of the wall clock, or a part of one without a gap.
#[derive(Default)]
pub struct Step {
    pub span: TimeSpan<MonotonicNs>,
    pub samples: IndexMap<SampleKey, Weight>,
    /// Their periods are milliseconds.
    pub waits: IndexMap<WaitKey, Weight>,
    pub missed_waits: Duration,
    pub oom_kills: Vec<OomKill>,
    pub losses_and_gaps: Vec<TimelineEvent>,
    sources: Vec<SourceChunks>,
    totals: IndexMap<TotalKey, WorkloadTotal>,
    /// Each workload's period by the start of its second.
    seconds: HashMap<(EventId, KeyValue), BTreeMap<MonotonicNs, u64>>,
    counters: Vec<CounterRow>,
    /// The position of each cgroup's last row.
    last_counters: HashMap<CgroupId, usize>,
}

impl Step {
    /// Creates an empty one.
    pub fn new(span: TimeSpan<MonotonicNs>) -> Self {
        Self { span, ..Self::default() }
    }

    /// Returns whether it should take no more.
    pub fn is_full(&self) -> bool {
        self.samples.len()
            + self.waits.len()
            + self.totals.len()
            + self.counters.len()
            + self.losses_and_gaps.len()
            > MAX_ROWS
    }

    /// Notes chunks that it stands for.
    pub fn add_source(&mut self, chunks: SourceChunks) {
        match self.sources.last_mut() {
            Some(last) if last.segment == chunks.segment => {
                last.first = last.first.min(chunks.first);
                last.last = last.last.max(chunks.last);
            }
            _ => self.sources.push(chunks),
        }
    }

    /// Adds the sums of some tasks, of which `context` is one.
    pub fn add_sums(&mut self, key: TotalKey, context: ContextId, sums: &GroupSums) {
        let seconds = self.seconds.entry((key.event, key.workload.clone())).or_default();
        for (&start, &period) in &sums.seconds {
            let sum = seconds.entry(start).or_default();
            *sum = sum.saturating_add(period);
        }
        let event = key.event;
        let empty = WorkloadTotal {
            event,
            context,
            samples: 0,
            period: 0,
            incomplete_stacks: 0,
            peak: None,
        };
        let total = self.totals.entry(key).or_insert(empty);
        total.samples += sums.weight.samples;
        total.period = total.period.saturating_add(sums.weight.period);
        total.incomplete_stacks += sums.incomplete_stacks;
    }

    /// Adds an interval of a cgroup's counters, and joins it to the one before if it follows that.
    pub fn add_counters(&mut self, row: CounterRow) {
        if let Some(&index) = self.last_counters.get(&row.cgroup) {
            let last = &mut self.counters[index];
            // An interval's kills are at its end, which must stay where it is.
            let has_kills = last.counters.get(Counter::OomKills) > Some(0);
            if last.span.to == row.span.from && !has_kills {
                last.span.to = row.span.to;
                last.counters.add_later(&row.counters);
                return;
            }
        }
        self.last_counters.insert(row.cgroup, self.counters.len());
        self.counters.push(row);
    }

    /// Adds all of it to `encoder`. Samples and waits get the time of its middle.
    pub fn write(mut self, encoder: &mut Encoder) {
        encoder.set_span(self.span);
        let time = self.span.middle();
        for (SampleKey { event, context, stack }, weight) in self.samples {
            let sample =
                EncodedSample { time, context, stack, period: weight.period, payload: &[] };
            encoder.add_counted_sample(event, &sample, weight.samples);
        }
        for (WaitKey { context, stack }, Weight { samples, period }) in self.waits {
            let (weight, count) = (Duration::from_millis(period), samples as u32);
            encoder.add_wait(EncodedWait { time, context, stack, weight, count });
        }
        encoder.add_missed_waits(self.missed_waits);
        for (key, total) in self.totals {
            let seconds = self.seconds.remove(&(key.event, key.workload)).unwrap_or_default();
            let highest = seconds.into_iter().rev().max_by_key(|&(_, period)| period);
            let peak = highest.map(|(start, period)| PeakSecond { start, period });
            encoder.add_total(WorkloadTotal { peak, ..total });
        }
        for row in self.counters {
            encoder.add_counters(time, row);
        }
        for kill in self.oom_kills {
            encoder.add_oom_kill(kill);
        }
        for event in self.losses_and_gaps {
            match event {
                TimelineEvent::Loss(loss) => encoder.add_loss(loss),
                TimelineEvent::Gap(gap) => encoder.add_separate_gap(gap),
                TimelineEvent::Task(_) => {}
            }
        }
        for chunks in self.sources {
            encoder.add_source_chunks(chunks);
        }
    }
}
