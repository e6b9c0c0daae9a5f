//! The output of `nsrecord info`: what a recording is and lacks, as text or an [`InfoJson`].

use super::losses::{self, EventCountsJson, SummaryJson};
use super::runtimes::LanguageCoverage;
use super::{ABSENT, Zone, json};
use crate::format::records::{CallGraphKind, SegmentHeader, SymbolError};
use crate::model::{CpuId, TimeSpan, UnixNs};
use crate::query::{SamplesByBinary, SymbolCoverage};
use crate::reader::{EventSummary, ScanSummary};
use crate::store::Reach;
use crate::util::{text, units};
use indexmap::IndexMap;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::Duration;

const MAX_LISTED_RUNS: usize = 20;
const MAX_LISTED_GAPS: usize = 50;
const MAX_LISTED_BINARIES: usize = 3;

/// The samples that have no function name for one reason.
struct Unnamed<'a> {
    error: SymbolError,
    samples: u64,
    /// The samples by the file name of their binary, or by [`ABSENT`] if that is unknown.
    binaries: BTreeMap<&'a str, u64>,
}

fn list_unnamed(coverage: &SymbolCoverage) -> Vec<Unnamed<'_>> {
    let mut list = Vec::new();
    for (&error, samples_by_binary) in coverage.unnamed() {
        let binaries = by_binary_name(samples_by_binary);
        list.push(Unnamed { error, samples: binaries.values().sum(), binaries });
    }
    list
}

/// Returns samples by the file name of their binary, or by [`ABSENT`] if that is unknown.
fn by_binary_name(samples_by_binary: &SamplesByBinary) -> BTreeMap<&str, u64> {
    let mut binaries = BTreeMap::new();
    for (binary, samples) in samples_by_binary {
        *binaries.entry(binary.as_deref().unwrap_or(ABSENT)).or_default() += samples;
    }
    binaries
}

/// Returns the value of `--call-graph` that records such stacks.
fn call_graph_name(kind: CallGraphKind) -> &'static str {
    match kind {
        CallGraphKind::FRAME_POINTER => "fp",
        CallGraphKind::DWARF => "dwarf",
        _ => "none",
    }
}

/// Writes one titled section for each aspect of the recording.
pub fn write_text(
    out: &mut dyn Write,
    summary: &ScanSummary,
    coverage: &SymbolCoverage,
    reach: Option<&Reach>,
    zone: &Zone,
) -> io::Result<()> {
    let hosts = distinct_run_lines(summary, |run| {
        format!("{}, Linux {} on {}", run.host, run.kernel, run.machine)
    });
    let targets = distinct_run_lines(summary, |run| {
        format!("{}, CPUs {}, by {}", run.target, units::cpu_list(&run.cpus), run.writer)
    });
    let mut damage = losses::damage_warnings(summary);
    damage.extend(summary.cut_files.iter().map(|name| losses::unfinished_warning(name)));
    let open = summary.unfinished_files.iter().filter(|name| !summary.cut_files.contains(name));
    let open = open.map(|name| format!("{name} is being written, or its recorder was killed"));

    write_section(out, "Host", hosts)?;
    write_section(out, "Target", targets)?;
    write_section(out, "Time", or_none(time_lines(summary, zone)))?;
    write_section(out, "Size", vec![size_line(summary)])?;
    write_section(out, "Reach", reach.map(|reach| reach_lines(reach, zone)).unwrap_or_default())?;
    write_section(out, "Open", open.collect())?;
    write_section(out, "Events", or_none(summary.events.iter().map(event_line).collect()))?;
    write_section(out, "Also", observed_lines(summary))?;
    write_section(out, "Symbols", or_none(symbol_lines(summary, coverage)))?;
    write_section(out, "Runtimes", runtime_lines(summary))?;
    write_section(out, "Missing", or_none(losses::lines(summary, zone, MAX_LISTED_GAPS)))?;
    write_section(out, "Damage", or_none(damage))
}

/// Writes `lines` indented, with `title` in front of the first. Without lines it writes nothing.
fn write_section(out: &mut dyn Write, title: &str, lines: Vec<String>) -> io::Result<()> {
    for (index, line) in lines.iter().enumerate() {
        let margin = if index == 0 { title } else { "" };
        writeln!(out, "{margin:<9}{}", text::printable(line))?;
    }
    Ok(())
}

fn or_none(lines: Vec<String>) -> Vec<String> {
    if lines.is_empty() { vec!["none".into()] } else { lines }
}

/// Returns the distinct lines that `describe` makes of the recorder's runs, sorted.
fn distinct_run_lines(
    summary: &ScanSummary,
    describe: impl Fn(&SegmentHeader) -> String,
) -> Vec<String> {
    let lines: BTreeSet<String> = summary.runs.iter().map(describe).collect();
    lines.into_iter().take(MAX_LISTED_RUNS).collect()
}

/// Returns the span and the recorded time. With several hosts, a line for each follows.
fn time_lines(summary: &ScanSummary, zone: &Zone) -> Vec<String> {
    let line = |span: TimeSpan<UnixNs>, recorded: Duration| {
        format!("{} ({} recorded)", zone.format_span(span), units::duration(recorded))
    };
    let mut lines = Vec::from_iter(summary.span().map(|span| line(span, summary.duration())));
    if summary.has_several_hosts() {
        for (host, coverage) in &summary.hosts {
            let name = losses::known_name(host).unwrap_or(ABSENT);
            lines.push(format!("{name}: {}", line(coverage.span, coverage.recorded)));
        }
    }
    lines
}

/// Returns how far back a store goes at each resolution, and how far it will.
fn reach_lines(reach: &Reach, zone: &Zone) -> Vec<String> {
    let mut lines = Vec::new();
    for (step, tier) in &reach.tiers {
        let resolution = match step.is_zero() {
            true => "whole samples".into(),
            false => format!("steps of {}", units::rough_duration(*step)),
        };
        let since = zone.format(tier.span.from, "%F %T");
        lines.push(format!("{resolution} back to {since} ({})", units::size(tier.bytes)));
    }
    if let Some((limits, expected)) = reach.limits.zip(reach.expected()) {
        let time = units::rough_duration(expected);
        lines.push(match expected.as_secs() >= limits.max_age_seconds {
            true => format!("at this rate it will go back {time}, which is its --max-age"),
            false => format!(
                "at this rate its {} will go back about {time}",
                units::size(limits.max_bytes)
            ),
        });
    }
    lines
}

fn size_line(summary: &ScanSummary) -> String {
    let mut line = format!(
        "{} in {} and {}",
        units::size(summary.bytes),
        units::counted(summary.files, "file"),
        units::counted(summary.segments, "segment")
    );
    if summary.samples() > 0 {
        line += &format!(", {:.1} bytes a sample", summary.bytes as f64 / summary.samples() as f64);
    }
    line
}

fn event_line(event: &EventSummary) -> String {
    let rate = match event.frequency {
        0 => format!("period {}", event.period),
        frequency => format!("{frequency} Hz"),
    };
    format!(
        "{}: {}, {} lost ({rate}, call graph {})",
        event.name,
        units::counted(event.samples, "sample"),
        units::count(event.lost_samples()),
        call_graph_name(event.call_graph)
    )
}

/// Returns what was recorded beside the events, with the commands that show it.
fn observed_lines(summary: &ScanSummary) -> Vec<String> {
    let counters = summary.stats_interval.map(|interval| {
        format!("cgroups' counters, every {} (nsrecord stats)", units::duration(interval))
    });
    let waits = summary.has_waits.then(|| "waits (nsrecord report --waits)".to_owned());
    counters.into_iter().chain(waits).collect()
}

/// Returns the share of samples that have a function name, and the reasons for the rest.
fn symbol_lines(summary: &ScanSummary, coverage: &SymbolCoverage) -> Vec<String> {
    let total = summary.samples();
    if total == 0 {
        return Vec::new();
    }
    let share = |samples: u64| format!("{:.1}%", units::percent(samples, total));
    let named = total - coverage.unnamed_samples();
    let mut lines = vec![format!("{} of the samples resolved to a function", share(named))];
    for Unnamed { error, samples, binaries } in list_unnamed(coverage) {
        let examples = busiest_binaries(&binaries);
        lines.push(format!("unknown: {} because {}{examples}", share(samples), error.describe()));
    }
    if coverage.lines.with_lines > 0 {
        lines.push(format!(
            "{} of the samples have a source line",
            share(coverage.lines.with_lines)
        ));
    }
    for (error, samples_by_binary) in &coverage.lines.left_out {
        let binaries = by_binary_name(samples_by_binary);
        lines.push(format!(
            "no source line: {} because {}{} (use --debug-dir)",
            share(binaries.values().sum()),
            error.describe(),
            busiest_binaries(&binaries)
        ));
    }
    lines.extend(summary.events.iter().find_map(crate::view::stacks_hint));
    lines
}

/// Returns how many samples of each language have their functions. With several events, each line
/// names its own.
fn runtime_lines(summary: &ScanSummary) -> Vec<String> {
    let mut lines = Vec::new();
    for event in &summary.events {
        let prefix =
            if summary.events.len() > 1 { format!("{}, ", event.name) } else { String::new() };
        let coverage = LanguageCoverage::of(event);
        lines.extend(
            coverage.iter().flat_map(LanguageCoverage::lines).map(|line| format!("{prefix}{line}")),
        );
    }
    lines
}

/// Returns a colon and the names of the binaries with the most samples, or nothing without names.
fn busiest_binaries(binaries: &BTreeMap<&str, u64>) -> String {
    let mut names: Vec<&str> = binaries.keys().copied().filter(|&name| name != ABSENT).collect();
    if names.is_empty() {
        return String::new();
    }
    names.sort_by_key(|name| Reverse(binaries[name]));
    if names.len() > MAX_LISTED_BINARIES {
        names.truncate(MAX_LISTED_BINARIES);
        names.push("…");
    }
    format!(": {}", names.join(", "))
}

/// The document of `info --format json`.
#[derive(Serialize)]
struct InfoJson<'a> {
    #[serde(flatten)]
    summary: SummaryJson<'a>,
    runs: Vec<RunJson<'a>>,
    events: Vec<EventJson<'a>>,
    symbols: SymbolsJson<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lines: Option<SymbolsJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stats_interval_seconds: Option<f64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    has_waits: bool,
    files: u64,
    segments: u64,
    bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    reach: Option<ReachJson>,
}

/// How far back a store goes.
#[derive(Serialize)]
struct ReachJson {
    tiers: Vec<TierJson>,
    /// How far it will go once it is full.
    expected_seconds: Option<u64>,
}

/// What a store has at one resolution, which is zero for whole samples.
#[derive(Serialize)]
struct TierJson {
    resolution_seconds: u64,
    start: String,
    end: String,
    bytes: u64,
}

impl ReachJson {
    fn new(reach: &Reach) -> Self {
        let tiers = reach.tiers.iter().map(|(step, tier)| TierJson {
            resolution_seconds: step.as_secs(),
            start: super::times::rfc3339(tier.span.from),
            end: super::times::rfc3339(tier.span.to),
            bytes: tier.bytes,
        });
        Self {
            tiers: tiers.collect(),
            expected_seconds: reach.expected().map(|time| time.as_secs()),
        }
    }
}

/// One run of the recorder.
#[derive(Serialize)]
struct RunJson<'a> {
    host: &'a str,
    kernel: &'a str,
    machine: &'a str,
    boot_id: &'a str,
    writer: &'a str,
    target: &'a str,
    cpus: &'a [CpuId],
}

#[derive(Serialize)]
struct EventJson<'a> {
    #[serde(flatten)]
    counts: EventCountsJson<'a>,
    frequency: u64,
    period: u64,
    call_graph: &'static str,
    /// The counts of incomplete stacks by the labels of their causes.
    incomplete_causes: IndexMap<&'static str, u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    runtimes: Vec<LanguageCoverage>,
}

/// How many samples have a function name or a source line, and why others have none.
#[derive(Serialize)]
struct SymbolsJson<'a> {
    resolved: u64,
    percent: f64,
    unknown: Vec<UnnamedJson<'a>>,
}

#[derive(Serialize)]
struct UnnamedJson<'a> {
    reason: &'static str,
    samples: u64,
    binaries: BTreeMap<&'a str, u64>,
}

/// Returns how many samples have a source line, unless none has one or lacks one for a reason.
fn lines_json<'a>(summary: &ScanSummary, coverage: &'a SymbolCoverage) -> Option<SymbolsJson<'a>> {
    let mut unknown = Vec::new();
    for (error, samples_by_binary) in &coverage.lines.left_out {
        let binaries = by_binary_name(samples_by_binary);
        let samples = binaries.values().sum();
        unknown.push(UnnamedJson { reason: error.label(), samples, binaries });
    }
    let resolved = coverage.lines.with_lines;
    let percent = units::percent(resolved, summary.samples());
    (resolved > 0 || !unknown.is_empty()).then_some(SymbolsJson { resolved, percent, unknown })
}

/// Writes the same facts as one line of JSON.
pub fn write_json(
    out: &mut dyn Write,
    summary: &ScanSummary,
    coverage: &SymbolCoverage,
    reach: Option<&Reach>,
) -> io::Result<()> {
    let runs = summary.runs.iter().map(|run| RunJson {
        host: &run.host,
        kernel: &run.kernel,
        machine: &run.machine,
        boot_id: &run.boot_id,
        writer: &run.writer,
        target: &run.target,
        cpus: &run.cpus,
    });
    let events = summary.events.iter().map(|event| EventJson {
        counts: EventCountsJson::new(event),
        frequency: event.frequency,
        period: event.period,
        call_graph: call_graph_name(event.call_graph),
        runtimes: LanguageCoverage::of(event),
        incomplete_causes: event
            .truncations
            .iter()
            .map(|(cause, &count)| (cause.label(), count))
            .collect(),
    });
    let unknown = list_unnamed(coverage).into_iter().map(|unnamed| UnnamedJson {
        reason: unnamed.error.label(),
        samples: unnamed.samples,
        binaries: unnamed.binaries,
    });
    let resolved = summary.samples() - coverage.unnamed_samples();
    let document = InfoJson {
        summary: SummaryJson::new(summary),
        runs: runs.collect(),
        events: events.collect(),
        symbols: SymbolsJson {
            resolved,
            percent: units::percent(resolved, summary.samples()),
            unknown: unknown.collect(),
        },
        lines: lines_json(summary, coverage),
        stats_interval_seconds: summary.stats_interval.map(|interval| interval.as_secs_f64()),
        has_waits: summary.has_waits,
        files: summary.files,
        segments: summary.segments,
        bytes: summary.bytes,
        reach: reach.map(ReachJson::new),
    };
    json::write_line(out, &document)
}
