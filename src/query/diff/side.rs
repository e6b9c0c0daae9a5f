//! [`Side`], one of the two sets of samples that `diff` compares, with the time in which it existed.
//!
//! That time is the part of the recorded time in which a cgroup that the filter accepts existed. A
//! filter for tasks has no such cgroup, and then it lasts from its first sample to its last.

use super::SideWeight;
use crate::error::Result;
use crate::model::{TimeSpan, UnixNs, nanos};
use crate::query::{
    Aggregated, Aggregator, Filter, Grouping, Key, KeyValue, Profile, ReportRow, SampleRef,
    Visitor, Weight, scan,
};
use crate::reader::{EventIndex, HostName, Inputs, ScanSummary, Segment, SpanSet, TaskOrCgroup};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::time::Duration;

/// The samples that one filter accepts.
pub struct Side {
    pub profile: Profile,
    pub summary: ScanSummary,
    /// How long it existed on each host while each event was recorded.
    existence: BTreeMap<(EventIndex, HostName), Duration>,
    /// All its samples of each event.
    totals: Vec<SideWeight>,
}

impl Side {
    /// Scans `inputs` for the samples that `filter` accepts.
    pub fn scan(inputs: &Inputs, filter: &Filter, grouping: Grouping) -> Result<Self> {
        let mut collector = SideCollector {
            aggregator: Aggregator::new(grouping),
            filter,
            lifetimes: HashMap::default(),
            sampled: BTreeMap::new(),
            in_segment: Sampled::NONE,
        };
        let summary = scan(inputs, filter, &mut collector)?;
        let mut existence = BTreeMap::new();
        for (host, coverage) in &summary.hosts {
            let life = collector.life_on(host);
            for (&event, recorded) in &coverage.events {
                let outside = life.as_ref().map(|life| recorded.without(life).duration());
                let time = recorded.duration() - outside.unwrap_or_default();
                existence.insert((event, host.clone()), time);
            }
        }
        let Aggregated { profile, summary } = collector.aggregator.finish_scan(summary);
        let totals = vec![SideWeight::default(); summary.events.len()];
        let mut side = Self { profile, summary, existence, totals };
        for entry in side.profile.entries() {
            let rate =
                side.rate(side.profile.host(entry.key.host), entry.key.event, entry.weight.period);
            let total = &mut side.totals[entry.key.event.as_usize()];
            total.weight += entry.weight;
            total.rate += rate;
        }
        Ok(side)
    }

    /// Returns the longest time for which it existed on a host.
    pub fn duration(&self) -> Duration {
        self.existence.values().copied().max().unwrap_or_default()
    }

    /// Returns `period` for each nanosecond in which it existed on `host`.
    pub fn rate(&self, host: &HostName, event: EventIndex, period: u64) -> f64 {
        let time = self.existence.get(&(event, host.clone())).copied().unwrap_or_default();
        if time.is_zero() { 0.0 } else { period as f64 / nanos(time) as f64 }
    }

    /// Returns the sum of a row's own rates on its hosts.
    pub(super) fn rate_of(&self, row: &ReportRow, event: EventIndex) -> f64 {
        row.host_periods.iter().map(|part| self.rate(&part.host, event, part.period)).sum()
    }

    /// Returns the nanoseconds that a part of it was measured over. Hosts can differ in that.
    pub(super) fn time_of(&self, part: SideWeight, event: EventIndex) -> f64 {
        let known = [part, self.totals[event.as_usize()]].into_iter().find(|it| it.rate > 0.0);
        known.map_or(nanos(self.duration()).max(1) as f64, |it| it.weight.period as f64 / it.rate)
    }

    /// Returns the period that one sample of a row stands for, or would if the row had any. `other`
    /// is the row's weight on the other side.
    pub(super) fn sample_period(&self, own: Weight, other: Weight, event: EventIndex) -> f64 {
        let all = self.totals[event.as_usize()].weight;
        // Each thread's waits are drawn at a rate of their own.
        let is_waits = self.summary.events[event.as_usize()].is_waits;
        let candidates = if is_waits { [own, other, all] } else { [own, all, other] };
        let known = candidates.into_iter().find(|weight| weight.samples > 0);
        known.map_or(1.0, |weight| weight.period as f64 / weight.samples as f64)
    }
}

/// When some samples were taken.
#[derive(Clone, Copy)]
struct Sampled {
    span: TimeSpan<UnixNs>,
    count: u32,
}

impl Sampled {
    const NONE: Self = Self { span: TimeSpan::EMPTY, count: 0 };

    fn add(&mut self, other: Self) {
        self.span = self.span.union(other.span);
        self.count = self.count.saturating_add(other.count);
    }
}

/// What is the same for one cgroup in all segments.
#[derive(PartialEq, Eq, Hash)]
struct CgroupIdentity {
    host: HostName,
    kernel_id: Option<u64>,
    path: KeyValue,
}

/// A [`Visitor`] that adds samples up, and notes when their workloads existed.
struct SideCollector<'a> {
    aggregator: Aggregator,
    filter: &'a Filter,
    lifetimes: HashMap<CgroupIdentity, TimeSpan<UnixNs>>,
    sampled: BTreeMap<HostName, Sampled>,
    in_segment: Sampled,
}

impl SideCollector<'_> {
    fn selects_workloads(&self) -> bool {
        let Filter { names, labels, namespaces, .. } = self.filter;
        names.iter().any(|it| it.key != Key::Host) || !labels.is_empty() || !namespaces.is_empty()
    }

    /// Returns the time in which the side existed on a host, or `None` if it is the whole host.
    fn life_on(&self, host: &HostName) -> Option<SpanSet> {
        if !self.selects_workloads() {
            return None;
        }
        let of_host = self.lifetimes.iter().filter(|(cgroup, _)| cgroup.host == *host);
        let mut life: SpanSet = of_host.map(|(_, &span)| span).collect();
        if life.len() == 0
            && let Some(Sampled { span, count: count @ 1.. }) = self.sampled.get(host).copied()
        {
            // It began about as long before its first sample as its samples are apart.
            let margin = (count > 1).then(|| span.duration() / (count - 1))?;
            life.add(TimeSpan::new(span.from - margin, span.to + margin));
        }
        Some(life)
    }
}

impl Visitor for SideCollector<'_> {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        let wants_cgroups = self.selects_workloads();
        for cgroup in segment.cgroups().iter().filter(|_| wants_cgroups) {
            if !self.filter.matches(segment, TaskOrCgroup::Cgroup(cgroup.id)) {
                continue;
            }
            let from = cgroup.created.unwrap_or(segment.start());
            let to = segment.removal_time(cgroup.id).unwrap_or(segment.end());
            let span = TimeSpan::new(segment.to_unix(from), segment.to_unix(to));
            let (host, path) = (segment.host().clone(), segment.cgroup_path(cgroup.id));
            let identity = CgroupIdentity { host, kernel_id: cgroup.kernel_id, path };
            let lifetime = self.lifetimes.entry(identity).or_insert(span);
            *lifetime = lifetime.union(span);
        }
        self.aggregator.begin_segment(segment)
    }

    #[inline]
    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        self.in_segment.add(Sampled { span: TimeSpan::at(sample.wall_time), count: 1 });
        // A thinned sample is one draw, and tells no more about its row than that.
        self.aggregator.on_sample(segment, &SampleRef { count: 1, ..*sample })
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        let in_segment = std::mem::replace(&mut self.in_segment, Sampled::NONE);
        self.sampled.entry(segment.host().clone()).or_insert(Sampled::NONE).add(in_segment);
        Ok(())
    }
}
