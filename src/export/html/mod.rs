//! One HTML file for a colleague: findings, a timeline, a flame graph and a table.
//!
//! The file is the sources in `page/` with a [`Page`] as JSON. `page/types.d.ts` describes the same
//! document for the scripts. The timeline has exact sums. For the stacks of a large recording,
//! `stacks` draws samples by weight, and the page says so.

mod stacks;
mod workloads;

use super::Query;
use crate::error::Result;
use crate::model::TimeSpan;
use crate::query::stats::StatsCollector;
use crate::query::{self, Filter, Source, TimeBuckets, why};
use crate::reader::{Idleness, ScanSummary};
use crate::util::{text, units};
use crate::view::why::{FindingJson, Why};
use crate::view::{self, Zone, losses};
use serde::Serialize;
use stacks::{StackLimits, Stacks, Timeline};
use std::io::Write;
use std::time::Duration;
use workloads::{Counters, WORKLOAD_KEYS, Workload, Workloads};

const TEMPLATE: &str = include_str!("page/index.html");
const STYLE: &str = include_str!("page/page.css");
/// The scripts share one scope, and `main.js` starts them.
const SCRIPT: &str = concat!(
    include_str!("page/dom.js"),
    include_str!("page/view.js"),
    include_str!("page/stacks.js"),
    include_str!("page/timeline.js"),
    include_str!("page/flame.js"),
    include_str!("page/table.js"),
    include_str!("page/main.js"),
);

const MAX_STEPS: usize = 361;
/// A shorter step would have too few samples to show a level.
const MIN_STEP: Duration = Duration::from_millis(500);
const MAX_FINDINGS: usize = 50;
/// The most bytes of the document. With the page's own sources, the file stays below 10 MB.
const MAX_DOCUMENT_BYTES: usize = 9_800_000;
const CPU_LIMITS: StackLimits = StackLimits { draws: 160_000, nodes: 100_000 };
const WAIT_LIMITS: StackLimits = StackLimits { draws: 60_000, nodes: 50_000 };

/// All that the page shows.
#[derive(Serialize)]
struct Page<'a> {
    hosts: Vec<&'a str>,
    window: String,
    filters: String,
    /// What the recording lacks, and what the page leaves out.
    notes: Vec<String>,
    /// The time at which each step starts, and then the last one's end.
    times: Vec<String>,
    workloads: &'a [Workload],
    host: Option<&'a Counters>,
    /// `None` if the filter has parts that findings do not have.
    findings: Option<&'a [Finding<'a>]>,
    cpu: Option<Stacks>,
    waits: Option<Stacks>,
    starts_with_waits: bool,
}

/// A finding of `why`, with its place in the page.
#[derive(Serialize)]
struct Finding<'a> {
    #[serde(flatten)]
    fields: FindingJson<'a>,
    time: String,
    workload_index: usize,
    steps: [usize; 2],
}

/// Writes the page, and returns the summary of the samples.
pub fn write_html(
    query: Query<'_>,
    zone: &Zone,
    starts_with_waits: bool,
    out: &mut dyn Write,
) -> Result<ScanSummary> {
    let Query { inputs, filter } = query;
    let Some(span) = filter.span_of(inputs).and_then(|span| filter.window.clip(span)) else {
        return query.summarize();
    };
    let buckets =
        TimeBuckets::covering(span, MAX_STEPS, MIN_STEP.max(filter.resolution(inputs, span)));
    let cpu = Timeline::scan(query, buckets)?;
    let wait_filter = Filter { source: Source::Waits { up_to: Idleness::Sleep }, ..filter.clone() };
    let wait_query = Query { inputs, filter: &wait_filter };
    let has_waits = cpu.summary.has_waits && filter.cpus.is_none() && filter.events.is_empty();
    let waits = has_waits.then(|| Timeline::scan(wait_query, buckets)).transpose()?;
    let new_collector = || StatsCollector::new(filter, &WORKLOAD_KEYS, Some(buckets));
    let (counters, _) = query::scan_in_parallel(inputs, filter, new_collector)?;
    let has_findings = !filter.has_sample_filter();
    let diagnosis = has_findings.then(|| why::diagnose(inputs, filter, &[])).transpose()?;
    let diagnosis = diagnosis.unwrap_or_default();

    let timelines: Vec<&Timeline> = [&cpu].into_iter().chain(&waits).collect();
    let shown_findings = &diagnosis.findings[..diagnosis.findings.len().min(MAX_FINDINGS)];
    let mut workloads = Workloads::choose(&timelines, shown_findings, &diagnosis.subjects);
    workloads.add_counters(counters.finish(), buckets, zone);
    let why = Why {
        diagnosis: &diagnosis,
        is_about_some: false,
        has_host_filter: false,
        input_paths: &[],
        zone,
    };
    let findings: Vec<Finding<'_>> = (shown_findings.iter().zip(why.findings_json()))
        .map(|(finding, fields)| Finding {
            fields,
            time: why.span_label(finding.span),
            workload_index: workloads.index_of(&finding.workload),
            steps: steps_of(buckets, finding.span),
        })
        .collect();

    let summary = &cpu.summary;
    let mut filters = filter.canonical_string();
    if filters.is_empty() && inputs.segments().all(|segment| segment.cut.is_some()) {
        filters.extend(summary.runs.first().map(|run| run.target.as_str()));
    }
    let mut notes = losses::lines(summary, zone, losses::MAX_LISTED_GAPS);
    notes.extend(losses::damage_warnings(summary));
    notes.extend(summary.events.iter().find_map(view::stacks_hint));
    notes.extend(summary.events.iter().flat_map(view::runtime_hints));
    notes.extend(workloads.note());
    if diagnosis.findings.len() > MAX_FINDINGS {
        let count = units::count(diagnosis.findings.len() as u64);
        notes.push(format!("Only the {MAX_FINDINGS} worst of {count} findings are listed."));
    }
    let mut page = Page {
        hosts: summary.hosts.keys().flatten().map(|host| &**host).collect(),
        window: zone.format_span(span),
        filters,
        notes,
        times: (0..=buckets.count()).map(|index| zone.format_bucket(buckets, index)).collect(),
        workloads: workloads.list(),
        host: workloads.host(),
        findings: has_findings.then_some(&findings),
        cpu: None,
        waits: None,
        starts_with_waits,
    };
    // Long names can pass the size, and fewer samples have fewer of them.
    let mut divisor = 1;
    let document = loop {
        page.cpu = cpu.draw_stacks(query, &workloads, CPU_LIMITS.divided_by(divisor))?;
        if let Some(waits) = &waits {
            page.waits =
                waits.draw_stacks(wait_query, &workloads, WAIT_LIMITS.divided_by(divisor))?;
        }
        let document = to_script_text(&page)?;
        if document.len() <= MAX_DOCUMENT_BYTES || divisor > CPU_LIMITS.draws {
            break document;
        }
        divisor *= 2;
    };
    let sources = TEMPLATE.replace("/*STYLE*/", STYLE).replace("/*SCRIPT*/", SCRIPT);
    out.write_all(sources.replacen("\"DOCUMENT\"", &document, 1).as_bytes())?;
    Ok(cpu.summary.clone())
}

/// Returns the first step that `span` is in, and the one after its last.
fn steps_of(buckets: TimeBuckets, span: TimeSpan<crate::model::UnixNs>) -> [usize; 2] {
    let last = buckets.split(span).last().map_or(0, |(index, _)| index);
    [buckets.index_of(span.from), last + 1]
}

/// Returns `document` as JSON in which no name can end the element that holds it.
fn to_script_text(document: &impl Serialize) -> std::io::Result<String> {
    Ok(serde_json::to_string(document)?.replace('<', "\\u003c"))
}

/// Returns a name as the page shows it: without control characters, and of a bounded length.
fn shown_name(name: &str) -> String {
    const MAX_NAME_BYTES: usize = 400;
    let name = text::printable(name);
    match name.floor_char_boundary(MAX_NAME_BYTES) {
        end if end < name.len() => format!("{}…", &name[..end]),
        _ => name.into(),
    }
}
