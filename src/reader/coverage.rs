//! How much time was recorded: a [`CoverageBuilder`] gives a [`Coverage`].
//!
//! There is one rule. A host's span lasts from its first segment to its last, within the window.
//! For each of its events, every instant of that span is either recorded or in exactly one
//! [outage](GapCause::is_outage). So an outage is not looked for: it is what is left of the span,
//! and only its cause has to be found.

use super::EventIndex;
use super::gaps::{GapCause, GapKind, GapList, WallGap};
use super::outline::HostName;
use super::span_set::SpanSet;
use crate::model::{Cause, CpuId, TimeSpan, UnixNs};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Chunks that are no further apart than this have no gap between them, and such gaps are one gap.
const MAX_JOINED_DISTANCE: Duration = Duration::from_millis(1);
/// Beyond this many outages of one host and cause, they become one. Only a forged file has more.
const MAX_STORED_OUTAGES: usize = 1 << 20;

/// The recorded time of one host.
#[derive(Clone, Debug)]
pub struct HostCoverage {
    pub span: TimeSpan<UnixNs>,
    /// The time in which any event was recorded.
    pub recorded: Duration,
    /// The time in which each of its events was recorded.
    pub events: BTreeMap<EventIndex, SpanSet>,
    /// The length of each of those.
    pub event_durations: BTreeMap<EventIndex, Duration>,
}

/// The recorded time and the gaps of a scan.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    pub hosts: BTreeMap<HostName, HostCoverage>,
    /// The time in which any selected event was recorded on any host.
    pub recorded: Duration,
    /// In the order of their starts.
    pub gaps: Vec<WallGap>,
}

/// What is known of one host's time.
#[derive(Default)]
struct HostTimes {
    span: Option<TimeSpan<UnixNs>>,
    /// The time that its segments claim, whether they can be read or not.
    segments: SpanSet,
    /// Whether one of those is in a file that the user named, and not in a store.
    has_named_file: bool,
    /// The time of the chunks that were read, by the events that their segments have.
    read: BTreeMap<BTreeSet<EventIndex>, SpanSet>,
    /// The outages that the recorder has stored.
    outages: BTreeMap<Cause, SpanSet>,
    /// The times that the wall clock has left out.
    clock_steps: SpanSet,
}

impl HostTimes {
    fn extend_span(&mut self, span: TimeSpan<UnixNs>) {
        self.span = Some(span.union(self.span.unwrap_or(span)));
    }

    /// Returns the time of the chunks that were read of `event`, or with `None` of any event.
    fn read_time(&self, event: Option<EventIndex>) -> SpanSet {
        let mut time = SpanSet::default();
        for (events, spans) in &self.read {
            if event.is_none_or(|event| events.contains(&event)) {
                for span in spans.iter() {
                    time.add_joining(span, MAX_JOINED_DISTANCE);
                }
            }
        }
        time
    }
}

/// The [`Coverage`] of a scan that is under way. All spans must be within its window.
#[derive(Default)]
pub struct CoverageBuilder {
    hosts: BTreeMap<HostName, HostTimes>,
    /// The time of the segments that have lost their headers, and so may be of any host.
    headerless: SpanSet,
    /// The time of the chunks that the visitor did not want. It is neither recorded nor a gap.
    skipped: SpanSet,
    gaps: GapList,
}

impl CoverageBuilder {
    /// Makes `span` a part of a host's span.
    pub fn extend_span(&mut self, host: &HostName, span: TimeSpan<UnixNs>, has_named_file: bool) {
        let times = self.times_of(host);
        times.extend_span(span);
        times.has_named_file |= has_named_file;
    }

    /// Notes that the inputs have a segment of `host` for this time.
    pub fn add_segment(&mut self, host: &HostName, span: TimeSpan<UnixNs>) {
        if host.is_none() {
            self.headerless.add(span);
        } else {
            self.times_of(host).segments.add(span);
        }
    }

    /// Adds the time of the intact chunks of a segment that has `events`.
    pub fn add_read(&mut self, host: &HostName, events: BTreeSet<EventIndex>, read: &SpanSet) {
        let Some(bounds) = read.bounds() else { return };
        let times = self.times_of(host);
        times.extend_span(bounds);
        times.read.entry(events).or_default().add_all(read);
    }

    /// Adds the time of chunks that were not read although they could have been.
    pub fn add_skipped(&mut self, span: TimeSpan<UnixNs>) {
        self.skipped.add_joining(span, MAX_JOINED_DISTANCE);
    }

    /// Adds a time that a host's wall clock has left out.
    pub fn add_clock_step(&mut self, host: &HostName, span: TimeSpan<UnixNs>) {
        self.times_of(host).clock_steps.add(span);
    }

    /// Adds a gap that the recorder has stored.
    pub fn add_gap(
        &mut self,
        host: &HostName,
        span: TimeSpan<UnixNs>,
        cause: Cause,
        cpu: Option<CpuId>,
    ) {
        let kind =
            GapKind { cause: GapCause::Recorder(cause), host: host.clone(), event: None, cpu };
        if !kind.cause.is_outage() {
            self.gaps.add(kind, span, MAX_JOINED_DISTANCE);
            return;
        }
        let times = self.times_of(host);
        times.extend_span(span);
        let outages = times.outages.entry(cause).or_default();
        let is_full = outages.len() >= MAX_STORED_OUTAGES;
        outages.add_joining(span, if is_full { Duration::MAX } else { MAX_JOINED_DISTANCE });
    }

    /// Adds what a scan of other segments has read. `events` has the index here for each of its own.
    pub fn join(&mut self, other: Self, events: &[EventIndex]) {
        for (host, times) in other.hosts {
            for (of_events, read) in times.read {
                self.add_read(
                    &host,
                    of_events.iter().map(|it| events[it.as_usize()]).collect(),
                    &read,
                );
            }
            for (cause, outages) in times.outages {
                for span in outages.iter() {
                    self.add_gap(&host, span, cause, None);
                }
            }
        }
        for span in other.skipped.iter() {
            self.add_skipped(span);
        }
        self.gaps.join(other.gaps, MAX_JOINED_DISTANCE);
    }

    /// Returns the recorded time of each host and event, and all gaps.
    pub fn finish(mut self) -> Coverage {
        let mut hosts = BTreeMap::new();
        let mut recorded_anywhere = SpanSet::default();
        let mut host_spans = SpanSet::default();
        let has_events =
            self.hosts.values().flat_map(|times| times.read.keys()).flatten().count() > 0;
        // The segments without a host come last.
        for (host, times) in std::mem::take(&mut self.hosts).into_iter().rev() {
            let Some(span) = times.span else { continue };
            let stored_outages = self.list_stored_outages(&host, &times);
            let recorded = times.read_time(None).without(&stored_outages);
            let missing = SpanSet::from_iter([span]).without(&recorded).without(&stored_outages);
            self.list_missing(&host, &times, &missing);

            let mut events = BTreeMap::new();
            let mut selected = if has_events { SpanSet::default() } else { recorded.clone() };
            for &event in BTreeSet::from_iter(times.read.keys().flatten()) {
                let sampled = times.read_time(Some(event)).without(&stored_outages);
                self.list(&host, Some(event), GapCause::NotSampled, &recorded.without(&sampled));
                selected.add_all(&sampled);
                events.insert(event, sampled);
            }
            if host.is_none() {
                // Within a host's span, this time has been counted as recorded or as damaged.
                selected = selected.without(&host_spans);
            }
            recorded_anywhere.add_all(&selected);
            host_spans.add(span);
            let event_durations =
                events.iter().map(|(&event, it)| (event, it.duration())).collect();
            let recorded = recorded.duration();
            hosts.insert(host, HostCoverage { span, recorded, events, event_durations });
        }
        Coverage { hosts, recorded: recorded_anywhere.duration(), gaps: self.gaps.finish() }
    }

    /// Lists the outages that the recorder has stored, each instant once, and returns their time.
    fn list_stored_outages(&mut self, host: &HostName, times: &HostTimes) -> SpanSet {
        let mut listed = SpanSet::default();
        for (&cause, spans) in &times.outages {
            // The first cause keeps its gaps that have no length.
            let new = if listed.len() == 0 { spans.clone() } else { spans.without(&listed) };
            self.list(host, None, GapCause::Recorder(cause), &new);
            listed.add_all(&new);
        }
        listed
    }

    /// Lists the time for which a host has no chunk, each instant with the first cause that fits.
    fn list_missing(&mut self, host: &HostName, times: &HostTimes, missing: &SpanSet) {
        let missing = missing.without(&self.skipped);
        let not_stepped = missing.without(&times.clock_steps);
        let between = not_stepped.without(&times.segments).without(&self.headerless);
        self.list(host, None, GapCause::ClockStep, &missing.without(&not_stepped));
        self.list(host, None, GapCause::Damaged, &not_stepped.without(&between));
        // Segments without a host need not belong together, so nothing is missing between them.
        if host.is_some() {
            let not_recording = GapCause::Recorder(Cause::NOT_RECORDING);
            let cause = if times.has_named_file { GapCause::BetweenInputs } else { not_recording };
            self.list(host, None, cause, &between);
        }
    }

    fn list(
        &mut self,
        host: &HostName,
        event: Option<EventIndex>,
        cause: GapCause,
        gaps: &SpanSet,
    ) {
        for span in gaps.iter() {
            let kind = GapKind { cause, host: host.clone(), event, cpu: None };
            self.gaps.add(kind, span, Duration::ZERO);
        }
    }

    fn times_of(&mut self, host: &HostName) -> &mut HostTimes {
        self.hosts.entry(host.clone()).or_default()
    }
}
