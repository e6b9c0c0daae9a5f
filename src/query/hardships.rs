//! Noting throttling and OOM kills beside a query's samples, since neither leaves a sample.

use super::stats::StatsCollector;
use super::{Detail, Filter, JoinableVisitor, Key, SampleRef, Visitor};
use crate::error::Result;
use crate::format::{ChunkHeader, Observations, PeakSecond, SegmentIndex};
use crate::model::Counter;
use crate::reader::{EventIndex, Notice, ScanSummary, Segment};

/// Less throttling than this share of the periods is not worth a note.
const MIN_THROTTLED_SHARE: f64 = 0.01;
/// How many workloads get a note of each kind.
const MAX_NOTES: usize = 5;

/// A [`Visitor`] that passes samples on, and adds up the counters of the same workloads.
pub struct WithCounters<'a, V> {
    pub samples: V,
    pub counters: StatsCollector<'a>,
}

impl<'a, V> WithCounters<'a, V> {
    /// Creates it for a scan with `filter`.
    pub fn new(samples: V, filter: &'a Filter) -> Self {
        Self { samples, counters: StatsCollector::new(filter, &[Key::Workload], None) }
    }
}

/// Adds a notice for each of the workloads that were throttled most or had most OOM kills.
pub fn add_notices(rows: &[super::stats::StatsRow], summary: &mut ScanSummary) {
    let mut throttled = Vec::new();
    let mut killed = Vec::new();
    for row in rows {
        let Some(workload) = row.values[0].clone() else { continue };
        let count = |counter: Counter| row.totals.rounded(counter).unwrap_or(0.0) as u64;
        let kills = if row.is_host { row.kills.len() as u64 } else { count(Counter::OomKills) };
        if kills > 0 {
            killed.push((kills, Notice::OomKills { workload: workload.clone(), count: kills }));
        }
        let (periods, of) = (count(Counter::ThrottledPeriods), count(Counter::Periods));
        // An idle container in a throttled pod has that pod's periods.
        let has_run =
            count(Counter::ThrottledTime) > 0 && row.totals.get(Counter::CpuTime) > Some(0.0);
        let has_run = has_run || row.limited_by.is_none();
        if has_run && periods > 0 && periods as f64 >= MIN_THROTTLED_SHARE * of as f64 {
            throttled.push((periods, Notice::Throttled { workload, periods, of }));
        }
    }
    for mut notices in [throttled, killed] {
        notices.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
        if notices.len() > MAX_NOTES {
            summary.add_notice(Notice::MoreHardships);
        }
        for (_, notice) in notices.into_iter().take(MAX_NOTES) {
            summary.add_notice(notice);
        }
    }
}

impl<V: JoinableVisitor> JoinableVisitor for WithCounters<'_, V> {
    fn join(&mut self, later: Self, events: &[EventIndex]) {
        self.samples.join(later.samples, events);
        self.counters.join(later.counters, events);
    }
}

impl<V: Visitor> Visitor for WithCounters<'_, V> {
    const WANTS_COUNTERS: bool = true;

    fn detail(&self, index: &SegmentIndex) -> Detail {
        self.samples.detail(index)
    }

    fn on_peak(&mut self, header: &ChunkHeader, peak: PeakSecond) {
        self.samples.on_peak(header, peak);
    }

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.counters.begin_segment(segment)?;
        self.samples.begin_segment(segment)
    }

    fn on_observations(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        observations: &Observations,
    ) -> Result<()> {
        self.counters.on_observations(segment, header, observations)
    }

    #[inline(always)]
    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        self.samples.on_sample(segment, sample)
    }
}
