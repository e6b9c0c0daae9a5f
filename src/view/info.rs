//! `nsrecord info`: what a recording is and what it lacks.

use super::{Zone, damage_warnings, missing, write_json};
use crate::error::Result;
use crate::format::entries::{Origin, call_graph};
use crate::query::{Findings, Hit, Segment, Visitor};
use crate::text;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::io::Write;

/// Reads every sample, which is what checks them.
#[derive(Default)]
pub struct Survey;

impl Visitor for Survey {
    const WANTS_TASKS: bool = true;

    fn sample(&mut self, _: &Segment, _: &Hit<'_>) -> Result<()> {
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
    pub fn text(&self, out: &mut dyn Write, findings: &Findings, zone: &Zone) -> Result<()> {
        let mut section = |title: &str, lines: Vec<String>| {
            lines.iter().enumerate().try_for_each(|(index, line)| {
                writeln!(out, "{:<9}{}", if index == 0 { title } else { "" }, text::printable(line))
            })
        };
        let distinct = |line: fn(&Origin) -> String| -> Vec<String> {
            findings.origins.iter().map(line).collect::<BTreeSet<_>>().into_iter().take(20).collect()
        };
        let or_none = |lines: Vec<String>| if lines.is_empty() { vec!["none".into()] } else { lines };
        section("Host", distinct(|origin| format!("{}, Linux {} on {}", origin.host, origin.kernel, origin.machine)))?;
        section(
            "Target",
            distinct(|origin| {
                format!("{}, CPUs {}, by {}", origin.target, text::cpu_list(&origin.cpus), origin.writer)
            }),
        )?;
        section(
            "Time",
            or_none(
                findings
                    .span()
                    .map(|span| format!("{} ({} recorded)", zone.span(span), text::duration(findings.duration())))
                    .into_iter()
                    .collect(),
            ),
        )?;
        let per_sample = Some(findings.samples()).filter(|&samples| samples > 0).map_or_else(String::new, |samples| {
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
        section("Missing", or_none(missing::lines(findings, zone, 50)))?;
        let unfinished = findings.unfinished.iter().map(|name| missing::unfinished_warning(name));
        Ok(section("Damage", or_none(damage_warnings(findings).into_iter().chain(unfinished).collect()))?)
    }

    pub fn json(&self, out: &mut dyn Write, findings: &Findings) -> Result<()> {
        let runs = findings.origins.iter().map(|origin| {
            json!({"host": origin.host, "kernel": origin.kernel, "machine": origin.machine, "boot_id": origin.boot_id, "writer": origin.writer, "target": origin.target, "cpus": origin.cpus})
        });
        let events = findings.events.iter().map(|event| {
            json!({"event": event.name, "samples": event.samples, "lost": event.lost_samples(), "losses": missing::losses_json(&event.lost), "frequency": event.frequency, "period": event.period, "call_graph": stacks(event.call_graph)})
        });
        let mut document = missing::json(findings);
        let fields: [(&str, Value); 5] = [
            ("runs", runs.collect()),
            ("events", events.collect()),
            ("files", findings.files.into()),
            ("segments", findings.segments.into()),
            ("bytes", findings.bytes.into()),
        ];
        document.extend(fields.map(|(name, value)| (name.to_owned(), value)));
        Ok(write_json(out, &document)?)
    }
}
