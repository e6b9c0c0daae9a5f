//! Says what a recording lacks. Every view shows this.

use super::Zone;
use super::times::rfc3339;
use crate::format::entries::{Cause, call_graph};
use crate::query::{EventFindings, Findings, GapEntry};
use crate::text;
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, BTreeSet};

pub fn loss_line(event: Option<&str>, cause: Cause, count: u64) -> String {
    let of = event.map_or_else(String::new, |name| format!(" of {name}"));
    match cause {
        Cause::METADATA => {
            format!(
                "Lost {} about tasks and cgroups; they were read again from /proc",
                text::counted(count, "record")
            )
        }
        Cause::UNWINDING => {
            format!(
                "{}{of} kept the kernel's stack: {}",
                text::counted(count, "sample"),
                cause.describe()
            )
        }
        _ => format!("Lost {}{of}: {}", text::counted(count, "sample"), cause.describe()),
    }
}

fn gap_line(gaps: &[&GapEntry], zone: &Zone) -> String {
    let cpus: Vec<u32> =
        gaps.iter().filter_map(|gap| gap.cpu).collect::<BTreeSet<_>>().into_iter().collect();
    let on =
        if cpus.is_empty() { String::new() } else { format!(" on CPU {}", text::cpu_list(&cpus)) };
    let length = text::duration(
        gaps.iter().fold(0, |sum, gap| sum.saturating_add(gap.to.abs_diff(gap.from))),
    );
    let (span, cause) = (
        zone.span((gaps[0].from, gaps.iter().map(|gap| gap.to).max().unwrap_or(0))),
        gaps[0].cause.describe(),
    );
    if gaps.len() == 1 {
        format!("Gap of {length}{on}, {span}: {cause}")
    } else {
        format!("{} gaps{on}, {length} in all, within {span}: {cause}", gaps.len())
    }
}

/// A line for each kind of loss and each gap. With more than `most_gaps` of one cause, they share a line.
pub fn lines(findings: &Findings, zone: &Zone, most_gaps: usize) -> Vec<String> {
    let of_events = findings.events.iter().flat_map(|event| {
        event.lost.iter().map(|(cause, count)| loss_line(Some(&event.name), *cause, *count))
    });
    let mut lines: Vec<String> = of_events
        .chain(findings.other_losses.iter().map(|(cause, count)| loss_line(None, *cause, *count)))
        .collect();
    let mut by_cause: BTreeMap<Cause, Vec<&GapEntry>> = BTreeMap::new();
    findings.gaps.iter().for_each(|gap| by_cause.entry(gap.cause).or_default().push(gap));
    for gaps in by_cause.values() {
        lines.extend(
            gaps.chunks(if gaps.len() > most_gaps { gaps.len() } else { 1 })
                .map(|gaps| gap_line(gaps, zone)),
        );
    }
    lines.extend(findings.notices.iter().map(|notice| format!("Note: {notice}")));
    lines.into_iter().map(|line| text::printable(&line).into_owned()).collect()
}

pub fn unfinished_warning(name: &str) -> String {
    format!(
        "{name} is unfinished: it is still being written, it was cut, or its recorder was killed"
    )
}

/// A line for each damaged file.
pub fn damage_warnings(findings: &Findings) -> Vec<String> {
    let per_file = findings.damage.chunk_by(|a, b| a.0 == b.0).map(|parts| {
        let (name, first) = &parts[0];
        let size = parts.iter().fold(0_u64, |sum, (_, damage)| sum.saturating_add(damage.size));
        format!(
            "{name} is damaged at byte {}: {}. Skipped {} in {}; the rest was read",
            first.offset,
            first.fault.describe(),
            text::size(size),
            text::counted(parts.len() as u64, "place")
        )
    });
    per_file.collect()
}

fn losses_json(losses: &BTreeMap<Cause, u64>) -> Value {
    losses
        .iter()
        .map(|(cause, count)| (cause.label().to_owned(), Value::from(*count)))
        .collect::<Map<_, _>>()
        .into()
}

pub fn event_json(event: &EventFindings) -> Value {
    json!({
        "event": event.name, "samples": event.samples, "lost": event.lost_samples(), "losses": losses_json(&event.lost),
        "incomplete_stacks": event.incomplete_stacks,
    })
}

/// Advice for an event of which a fifth or more of the stacks are incomplete.
pub fn stacks_hint(event: &EventFindings) -> Option<String> {
    let remedy = match event.call_graph {
        call_graph::DWARF => "deep ones need a larger copy, up to --call-graph dwarf,64K",
        _ => "for code without frame pointers, record with --call-graph dwarf",
    };
    let share = event.incomplete_stacks.saturating_mul(100).checked_div(event.samples)?;
    (share >= 20).then(|| format!("{share}% of the stacks are incomplete; {remedy}"))
}

/// The fields that every JSON document has beside its own.
pub fn json(findings: &Findings) -> Map<String, Value> {
    let gap = |gap: &GapEntry| json!({"from": rfc3339(gap.from), "to": rfc3339(gap.to), "cause": gap.cause.label(), "cpu": gap.cpu});
    let damage = findings.damage.iter().map(|(file, damage)| json!({"file": file, "offset": damage.offset, "bytes": damage.size, "reason": damage.fault.describe()}));
    let fields = [
        ("start", json!(findings.span().map(|span| rfc3339(span.0)))),
        ("end", json!(findings.span().map(|span| rfc3339(span.1)))),
        ("seconds", json!(findings.duration() as f64 / 1e9)),
        ("other_losses", losses_json(&findings.other_losses)),
        ("gaps", findings.gaps.iter().map(gap).collect()),
        ("damage", damage.collect()),
        ("unfinished", json!(findings.unfinished)),
        ("notices", json!(findings.notices)),
    ];
    fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
