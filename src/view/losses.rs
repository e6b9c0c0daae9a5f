//! What a recording lacks, in words and in JSON: its losses, gaps, damage and notices.
//!
//! A view with a place for them shows [`lines`], or has a [`SummaryJson`] in its document. For any
//! other output they become [`warnings`] on standard error.

use super::times::rfc3339;
use super::{ABSENT, Style, Zone};
use crate::model::{Cause, CpuId, TimeSpan};
use crate::reader::{EventSummary, GapCause, HostCoverage, HostName, Notice, ScanSummary, WallGap};
use crate::util::{text, units};
use indexmap::IndexMap;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::Duration;

/// The usual `max_gaps` for [`lines`].
pub const MAX_LISTED_GAPS: usize = 3;

/// Returns a line for each kind of loss, each gap and each notice, safe for a terminal.
///
/// If there are more than `max_gaps` gaps of one host and cause, they share a line.
pub fn lines(summary: &ScanSummary, zone: &Zone, max_gaps: usize) -> Vec<String> {
    let mut lines = loss_and_gap_lines(summary, zone, max_gaps);
    lines.extend(notice_texts(summary).iter().map(|notice| format!("Note: {notice}")));
    make_printable(&lines)
}

/// Writes the comment lines that open a table: the time that it covers, and the [`lines`].
pub fn write_preamble(
    out: &mut dyn Write,
    summary: &ScanSummary,
    zone: &Zone,
    style: Style,
) -> io::Result<()> {
    if let Some(span) = summary.span() {
        writeln!(out, "# {} ({})", zone.format_span(span), units::duration(summary.duration()))?;
    }
    for line in lines(summary, zone, MAX_LISTED_GAPS) {
        writeln!(out, "{}", style.warning(&format!("# {line}")))?;
    }
    Ok(())
}

/// Returns the same as [`lines`] for the log, where notices need no word in front.
pub fn warnings(summary: &ScanSummary, zone: &Zone) -> Vec<String> {
    let mut lines = loss_and_gap_lines(summary, zone, MAX_LISTED_GAPS);
    lines.extend(notice_texts(summary));
    make_printable(&lines)
}

fn make_printable(lines: &[String]) -> Vec<String> {
    lines.iter().map(|line| text::printable(line).into_owned()).collect()
}

fn loss_and_gap_lines(summary: &ScanSummary, zone: &Zone, max_gaps: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for event in &summary.events {
        for (&cause, &count) in &event.losses {
            lines.push(loss_line(Some(&event.name), cause, count));
        }
    }
    for (&cause, &count) in &summary.other_losses {
        lines.push(loss_line(None, cause, count));
    }

    let mut groups: BTreeMap<GapGroup<'_>, Vec<&WallGap>> = BTreeMap::new();
    for gap in &summary.gaps {
        let group = GapGroup { host: &gap.kind.host, cause: gap.kind.cause };
        groups.entry(group).or_default().push(gap);
    }
    for gaps in groups.values() {
        let gaps_per_line = if gaps.len() > max_gaps { gaps.len() } else { 1 };
        lines.extend(gaps.chunks(gaps_per_line).map(|gaps| gap_line(summary, gaps, zone)));
    }
    lines
}

/// What gaps must have in common to share a line.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GapGroup<'a> {
    host: &'a HostName,
    cause: GapCause,
}

/// Returns the sentence for `count` samples or records that were lost, of one event or of any.
pub fn loss_line(event: Option<&str>, cause: Cause, count: u64) -> String {
    let of_event = event.map(|name| format!(" of {name}")).unwrap_or_default();
    let samples = units::counted(count, "sample");
    let reason = cause.describe();
    match cause {
        Cause::METADATA => format!(
            "Lost {} about tasks and cgroups; they were read again from /proc",
            units::counted(count, "record")
        ),
        Cause::UNWINDING => format!("{samples}{of_event} kept the kernel's stack: {reason}"),
        _ => format!("Lost {samples}{of_event}: {reason}"),
    }
}

/// Returns the sentence for one or more gaps of the same [`GapGroup`].
fn gap_line(summary: &ScanSummary, gaps: &[&WallGap], zone: &Zone) -> String {
    let total = gaps.iter().map(|gap| gap.duration).fold(Duration::ZERO, Duration::saturating_add);
    let length = units::duration(total);
    let scope = gap_scope(summary, gaps);
    let span = gaps.iter().map(|gap| gap.span).fold(TimeSpan::EMPTY, TimeSpan::union);
    let span = zone.format_span(span);
    let reason = gaps[0].kind.cause.describe();
    match gaps.iter().map(|gap| gap.count).sum::<u64>() {
        1 => format!("Gap of {length}{scope}, {span}: {reason}"),
        count => format!("{count} gaps{scope}, {length} in all, within {span}: {reason}"),
    }
}

/// Returns the events, the CPUs and the host that some gaps concern, where that is not all of them.
fn gap_scope(summary: &ScanSummary, gaps: &[&WallGap]) -> String {
    let events = BTreeSet::from_iter(gaps.iter().filter_map(|gap| gap.kind.event));
    let mut scope = match events.first() {
        Some(_) if events.len() > 1 => format!(" in {} events", events.len()),
        Some(event) => format!(" in {}", summary.events[event.as_usize()].name),
        None => String::new(),
    };
    let cpus: BTreeSet<CpuId> = gaps.iter().filter_map(|gap| gap.kind.cpu).collect();
    if !cpus.is_empty() {
        scope += &format!(" on CPU {}", units::cpu_list(&Vec::from_iter(cpus)));
    }
    if summary.has_several_hosts() {
        scope += &format!(" on host {}", known_name(&gaps[0].kind.host).unwrap_or(ABSENT));
    }
    scope
}

/// Returns a host's name as the key `host` has it.
pub(super) fn known_name(host: &HostName) -> Option<&str> {
    host.as_deref().filter(|name| !name.is_empty())
}

/// Returns the notices in words, in alphabetical order.
fn notice_texts(summary: &ScanSummary) -> BTreeSet<String> {
    summary.notices.iter().map(notice_text).collect()
}

fn notice_text(notice: &Notice) -> String {
    match notice {
        Notice::FromRecorder(text) => text.clone(),
        Notice::FileExpired { name } => {
            format!("{name} expired from its store while it was being read")
        }
        Notice::DuplicateSegment => {
            String::from("the inputs hold a part of a recording more than once, and it counts once")
        }
        Notice::Throttled { workload, periods, of } => format!(
            "{workload} was throttled in {} of {} periods; see `nsrecord why`",
            units::count(*periods),
            units::count(*of)
        ),
        Notice::OomKills { workload, count } => {
            format!("{workload} had {}; see `nsrecord why`", units::counted(*count, "OOM kill"))
        }
        Notice::MoreHardships => {
            String::from("yet more workloads were throttled or had OOM kills; see `nsrecord stats`")
        }
        Notice::Thinned { from, to, step } => format!(
            "{:.0} to {:.0} is thinned to steps of {}: workloads' totals are exact, functions and \
             threads are estimates, and CPUs are unknown",
            from.to_timestamp(),
            to.to_timestamp(),
            units::rough_duration(*step)
        ),
        Notice::PartlyExported(duration) => format!(
            "{} of thinned data are left out, since the folder has a part of them whole; export \
             more often than the store thins",
            units::rough_duration(*duration)
        ),
        Notice::NoColumnForCounts => String::from(
            "a thinned row stands for many samples, and this folder has no column for their count; \
             add up `period`, or export to a new folder",
        ),
        Notice::WaitsMissed(duration) => format!(
            "the waits of {} are missing, because the recorder did not get to run",
            units::duration(*duration)
        ),
        Notice::IdleWaitsLeftOut(duration) => format!(
            "{} in which threads waited for work are left out; --idle includes them",
            units::duration(*duration)
        ),
        Notice::TooManyStacks { samples } => format!(
            "there are too many distinct stacks, so in {} `[too many stacks]` stands for some \
             callers, whose totals are too low; choose a shorter time or one container",
            units::counted(*samples, "sample")
        ),
        Notice::NarrowFramesLeftOut { hundredths_of_percent } => format!(
            "there are too many frames to draw, so those below {:.2}% count for their callers",
            *hundredths_of_percent as f64 / 100.0
        ),
        Notice::UndefinedEventsLeftOut { samples } => format!(
            "a perf.data cannot hold the {} whose event's definition is damaged",
            units::counted(*samples, "sample")
        ),
        Notice::LateJitNames => String::from(
            "a perf map was written after its samples, as the JVM's is, so JIT code that was freed \
             in between has its successor's name",
        ),
        Notice::CgroupsFromProc => String::from(
            "the kernel gave no cgroup for some tasks, so theirs was read from /proc and can lag a \
             move by 2 s",
        ),
        Notice::ClockStep { from, to, is_backward } => {
            let effect = if *is_backward {
                "so the times between are ambiguous: they occur twice, and a window takes both"
            } else {
                "or the host was suspended, so nothing lies between"
            };
            format!(
                "the host's clock was set from {:.0} to {:.0}, {effect}",
                from.to_timestamp(),
                to.to_timestamp()
            )
        }
    }
}

/// Returns the sentence for a file that its recorder has not closed.
pub fn unfinished_warning(file_name: &str) -> String {
    format!(
        "{file_name} is unfinished: it is still being written, it was cut, or its recorder was \
         killed"
    )
}

/// Returns a sentence for each damaged file.
pub fn damage_warnings(summary: &ScanSummary) -> Vec<String> {
    let mut warnings = Vec::new();
    for parts in summary.damage.chunk_by(|a, b| a.file_name == b.file_name) {
        let first = &parts[0];
        let skipped_bytes = parts.iter().map(|part| part.damage.size).fold(0, u64::saturating_add);
        warnings.push(format!(
            "{} is damaged at byte {}: {}. Skipped {} in {}; the rest was read",
            first.file_name,
            first.damage.offset,
            first.damage.error.describe(),
            units::size(skipped_bytes),
            units::counted(parts.len() as u64, "place")
        ));
    }
    warnings
}

/// Counts of losses by the labels of their causes.
type LossesJson = IndexMap<&'static str, u64>;

fn losses_json(losses: &BTreeMap<Cause, u64>) -> LossesJson {
    losses.iter().map(|(cause, &count)| (cause.label(), count)).collect()
}

/// The first fields of an event in the JSON of `report` and `info`.
#[derive(Serialize)]
pub(super) struct EventCountsJson<'a> {
    event: &'a str,
    samples: u64,
    lost: u64,
    losses: LossesJson,
    incomplete_stacks: u64,
}

impl<'a> EventCountsJson<'a> {
    pub fn new(event: &'a EventSummary) -> Self {
        Self {
            event: &event.name,
            samples: event.samples,
            lost: event.lost_samples(),
            losses: losses_json(&event.losses),
            incomplete_stacks: event.incomplete_stacks(),
        }
    }
}

#[derive(Serialize)]
struct GapJson<'a> {
    from: String,
    to: String,
    cause: &'static str,
    cpu: Option<CpuId>,
    host: Option<&'a str>,
    /// It is null if the gap concerns all events.
    event: Option<&'a str>,
    /// Whether its time is left out of the recorded time.
    outage: bool,
    /// How many gaps between `from` and `to` it stands for, and the sum of their lengths.
    count: u64,
    seconds: f64,
}

impl<'a> GapJson<'a> {
    fn new(summary: &'a ScanSummary, gap: &'a WallGap) -> Self {
        Self {
            from: rfc3339(gap.span.from),
            to: rfc3339(gap.span.to),
            cause: gap.kind.cause.label(),
            cpu: gap.kind.cpu,
            host: known_name(&gap.kind.host),
            event: gap.kind.event.map(|event| &*summary.events[event.as_usize()].name),
            outage: gap.kind.cause.is_outage(),
            count: gap.count,
            seconds: units::seconds(gap.duration),
        }
    }
}

/// The span of one host, and how much of it was recorded.
#[derive(Serialize)]
struct HostJson<'a> {
    host: Option<&'a str>,
    start: String,
    end: String,
    seconds: f64,
    /// The recorded seconds of each event, by its name.
    event_seconds: IndexMap<&'a str, f64>,
}

impl<'a> HostJson<'a> {
    fn new(summary: &'a ScanSummary, host: &'a HostName, coverage: &HostCoverage) -> Self {
        let mut event_seconds = IndexMap::new();
        for (event, &recorded) in &coverage.event_durations {
            event_seconds.insert(&*summary.events[event.as_usize()].name, units::seconds(recorded));
        }
        Self {
            host: known_name(host),
            start: rfc3339(coverage.span.from),
            end: rfc3339(coverage.span.to),
            seconds: units::seconds(coverage.recorded),
            event_seconds,
        }
    }
}

#[derive(Serialize)]
struct DamageJson<'a> {
    file: &'a str,
    offset: u64,
    bytes: u64,
    reason: &'static str,
}

/// The fields that the JSON of `report`, `info` and `containers` all have beside their own.
#[derive(Serialize)]
pub(super) struct SummaryJson<'a> {
    start: Option<String>,
    end: Option<String>,
    /// The time that was recorded, which gaps can make less than that from start to end.
    seconds: f64,
    /// The longest step of the thinned data that was read, if any was.
    #[serde(skip_serializing_if = "Option::is_none")]
    resolution_seconds: Option<f64>,
    other_losses: LossesJson,
    gaps: Vec<GapJson<'a>>,
    damage: Vec<DamageJson<'a>>,
    unfinished: &'a [String],
    notices: BTreeSet<String>,
    hosts: Vec<HostJson<'a>>,
}

impl<'a> SummaryJson<'a> {
    pub fn new(summary: &'a ScanSummary) -> Self {
        let gaps = summary.gaps.iter().map(|gap| GapJson::new(summary, gap));
        let hosts = summary.hosts.iter().map(|(host, times)| HostJson::new(summary, host, times));
        let damage = summary.damage.iter().map(|part| DamageJson {
            file: &part.file_name,
            offset: part.damage.offset,
            bytes: part.damage.size,
            reason: part.damage.error.describe(),
        });
        Self {
            start: summary.span().map(|span| rfc3339(span.from)),
            end: summary.span().map(|span| rfc3339(span.to)),
            seconds: units::seconds(summary.duration()),
            resolution_seconds: summary.thinned.keys().max().map(|&step| units::seconds(step)),
            other_losses: losses_json(&summary.other_losses),
            gaps: gaps.collect(),
            damage: damage.collect(),
            unfinished: &summary.unfinished_files,
            notices: notice_texts(summary),
            hosts: hosts.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::UnixNs;
    use crate::reader::CoverageBuilder;
    use jiff::tz::TimeZone;

    const UTC: Zone = Zone(TimeZone::UTC);

    #[test]
    fn many_gaps_of_one_cause_share_a_line() {
        let mut coverage = CoverageBuilder::default();
        for cpu in 0..2 {
            let from = UnixNs(0) + Duration::from_secs(10 * u64::from(cpu));
            let span = TimeSpan::new(from, from + Duration::from_secs(2));
            coverage.add_gap(&None, span, Cause::OFFLINE, Some(CpuId(cpu)));
        }
        let mut summary = ScanSummary::default();
        summary.set_coverage(coverage.finish());
        assert_eq!(
            lines(&summary, &UTC, 2)[1],
            "Gap of 2.0 s on CPU 1, 1970-01-01 00:00:10 to 00:00:12 UTC: the CPU was offline"
        );
        assert_eq!(
            lines(&summary, &UTC, 1),
            ["2 gaps on CPU 0-1, 4.0 s in all, within 1970-01-01 00:00:00 to 00:00:12 UTC: \
                 the CPU was offline"]
        );
    }

    #[test]
    fn a_notice_is_escaped_and_is_marked_only_outside_the_log() {
        let mut summary = ScanSummary::default();
        summary.add_notice(Notice::FromRecorder("a\x1bb".into()));
        assert_eq!(lines(&summary, &UTC, 1), ["Note: a\\x1bb"]);
        assert_eq!(warnings(&summary, &UTC), ["a\\x1bb"]);
    }
}
