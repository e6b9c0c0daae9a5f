//! `nsrecord info`: what a recording is and what it lacks.

use super::report::percent;
use super::{Zone, damage_warnings, missing, write_json};
use crate::error::Result;
use crate::format::entries::{Origin, Unnamed, call_graph};
use crate::query::{Findings, Hit, Segment, Visitor};
use crate::text;
use foldhash::HashMap;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

/// Reads every sample, which is what checks them, and counts those without a function.
#[derive(Default)]
pub struct Survey {
    /// The samples of each reason and binary.
    unnamed: BTreeMap<Unnamed, BTreeMap<String, u64>>,
    /// The same for the segment, by a location in the binary.
    in_segment: HashMap<(Unnamed, u32), (u32, u64)>,
}

impl Visitor for Survey {
    const WANTS_TASKS: bool = true;

    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()> {
        let leaf = segment.leaf(hit.row.stack);
        if let Err(reason) = segment.function(leaf) {
            let binary = segment.location(leaf).map_or(0, |location| location.binary);
            self.in_segment.entry((reason, binary)).or_insert((leaf, 0)).1 += 1;
        }
        Ok(())
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        for ((reason, _), (location, count)) in self.in_segment.drain() {
            let dso = segment.dso(location).as_deref().unwrap_or(super::ABSENT).to_owned();
            *self.unnamed.entry(reason).or_default().entry(dso).or_default() += count;
        }
        Ok(())
    }
}

fn stacks(mode: u8) -> &'static str {
    match mode {
        call_graph::FRAME_POINTER => "fp",
        call_graph::DWARF => "dwarf",
        _ => "none",
    }
}

impl Survey {
    fn named(&self, findings: &Findings) -> u64 {
        findings.samples() - self.unnamed.values().flat_map(BTreeMap::values).sum::<u64>()
    }

    fn symbol_lines(&self, findings: &Findings) -> Vec<String> {
        let share = |count: u64| format!("{:.1}%", percent(count, findings.samples()));
        let reasons = self.unnamed.iter().map(|(reason, binaries)| {
            let mut names: Vec<&str> =
                binaries.keys().map(String::as_str).filter(|&name| name != super::ABSENT).collect();
            names.sort_by_key(|&name| std::cmp::Reverse(binaries[name]));
            let more = if names.len() > 3 { ", …" } else { "" };
            let places = if names.is_empty() {
                String::new()
            } else {
                format!(": {}{more}", names[..names.len().min(3)].join(", "))
            };
            format!("{} because {}{places}", share(binaries.values().sum()), reason.describe())
        });
        let head = format!("{} of the samples resolved to a function", share(self.named(findings)));
        let hints = findings.events.iter().filter_map(missing::stacks_hint).take(1);
        std::iter::once(head)
            .chain(reasons.map(|line| format!("unknown: {line}")))
            .chain(hints)
            .filter(|_| findings.samples() > 0)
            .collect()
    }

    pub fn text(&self, out: &mut dyn Write, findings: &Findings, zone: &Zone) -> Result<()> {
        let mut section = |title: &str, lines: Vec<String>| {
            lines.iter().enumerate().try_for_each(|(index, line)| {
                writeln!(out, "{:<9}{}", if index == 0 { title } else { "" }, text::printable(line))
            })
        };
        let distinct = |line: fn(&Origin) -> String| -> Vec<String> {
            findings
                .origins
                .iter()
                .map(line)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .take(20)
                .collect()
        };
        let or_none =
            |lines: Vec<String>| if lines.is_empty() { vec!["none".into()] } else { lines };
        section(
            "Host",
            distinct(|origin| {
                format!("{}, Linux {} on {}", origin.host, origin.kernel, origin.machine)
            }),
        )?;
        section(
            "Target",
            distinct(|origin| {
                format!(
                    "{}, CPUs {}, by {}",
                    origin.target,
                    text::cpu_list(&origin.cpus),
                    origin.writer
                )
            }),
        )?;
        section(
            "Time",
            or_none(
                findings
                    .span()
                    .map(|span| {
                        format!(
                            "{} ({} recorded)",
                            zone.span(span),
                            text::duration(findings.duration())
                        )
                    })
                    .into_iter()
                    .collect(),
            ),
        )?;
        let per_sample = Some(findings.samples())
            .filter(|&samples| samples > 0)
            .map_or_else(String::new, |samples| {
                format!(", {:.1} bytes a sample", findings.bytes as f64 / samples as f64)
            });
        section(
            "Size",
            vec![format!(
                "{} in {} and {}{per_sample}",
                text::size(findings.bytes),
                text::counted(findings.files, "file"),
                text::counted(findings.segments, "segment")
            )],
        )?;
        let events = findings.events.iter().map(|event| {
            let rate = if event.frequency > 0 {
                format!("{} Hz", event.frequency)
            } else {
                format!("period {}", event.period)
            };
            format!(
                "{}: {}, {} lost ({rate}, call graph {})",
                event.name,
                text::counted(event.samples, "sample"),
                text::count(event.lost_samples()),
                stacks(event.call_graph)
            )
        });
        section("Events", or_none(events.collect()))?;
        section("Symbols", or_none(self.symbol_lines(findings)))?;
        section("Missing", or_none(missing::lines(findings, zone, 50)))?;
        let unfinished = findings.unfinished.iter().map(|name| missing::unfinished_warning(name));
        Ok(section(
            "Damage",
            or_none(damage_warnings(findings).into_iter().chain(unfinished).collect()),
        )?)
    }

    pub fn json(&self, out: &mut dyn Write, findings: &Findings) -> Result<()> {
        let runs = findings.origins.iter().map(|origin| {
            json!({"host": origin.host, "kernel": origin.kernel, "machine": origin.machine, "boot_id": origin.boot_id, "writer": origin.writer, "target": origin.target, "cpus": origin.cpus})
        });
        let events = findings.events.iter().map(|event| {
            let mut fields = missing::event_json(event);
            (fields["frequency"], fields["period"]) = (event.frequency.into(), event.period.into());
            fields["call_graph"] = stacks(event.call_graph).into();
            fields
        });
        let unknown = self.unnamed.iter().map(|(reason, binaries)| {
            json!({"reason": reason.label(), "samples": binaries.values().sum::<u64>(), "binaries": binaries})
        });
        let named = self.named(findings);
        let symbols = json!({"resolved": named, "percent": percent(named, findings.samples()), "unknown": unknown.collect::<Value>()});
        let mut document = missing::json(findings);
        let fields: [(&str, Value); 6] = [
            ("runs", runs.collect()),
            ("events", events.collect()),
            ("symbols", symbols),
            ("files", findings.files.into()),
            ("segments", findings.segments.into()),
            ("bytes", findings.bytes.into()),
        ];
        document.extend(fields.map(|(name, value)| (name.to_owned(), value)));
        Ok(write_json(out, &document)?)
    }
}
