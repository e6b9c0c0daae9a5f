//! A [`Report`] for programs: as one JSON document, a [`ReportJson`], or as CSV.
//!
//! CSV has the fields of [`RowJson`] as its columns, after the event's name and without the trees.

use super::{Report, Section, error_seconds, seconds};
use crate::query::{ReportRow, TimeBuckets};
use crate::util::units;
use crate::view::call_tree::{self, CallTreeNodeJson};
use crate::view::losses::{EventCountsJson, SummaryJson};
use crate::view::times::rfc3339;
use crate::view::{csv, json};
use indexmap::IndexMap;
use serde::Serialize;
use std::io::{self, Write};

/// The document of `report --format json`.
#[derive(Serialize)]
struct ReportJson<'a> {
    events: Vec<EventJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timeline: Option<TimeAxisJson>,
    #[serde(flatten)]
    summary: SummaryJson<'a>,
}

/// When the first entry of each row's timeline starts, and how long each lasts.
#[derive(Serialize)]
pub struct TimeAxisJson {
    start: String,
    step_seconds: f64,
}

impl TimeAxisJson {
    /// Creates it for `buckets`.
    pub fn new(buckets: TimeBuckets) -> Self {
        Self { start: rfc3339(buckets.start_of(0)), step_seconds: units::seconds(buckets.step()) }
    }
}

#[derive(Serialize)]
struct EventJson<'a> {
    #[serde(flatten)]
    counts: EventCountsJson<'a>,
    rows: Vec<RowJson<'a>>,
    /// How many rows `--limit` and `--percent-limit` have left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    omitted_rows: Option<usize>,
}

#[derive(Serialize)]
struct RowJson<'a> {
    /// One field for each sort key.
    #[serde(flatten)]
    values: IndexMap<&'a str, Option<&'a str>>,
    samples: u64,
    period: u64,
    percent: f64,
    /// It is null unless the event is a clock.
    cores: Option<f64>,
    #[serde(flatten)]
    totals: Option<TotalsJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timeline: Option<&'a [u64]>,
    #[serde(flatten)]
    call_trees: Option<CallTreesJson<'a>>,
    #[serde(flatten)]
    waits: Option<WaitsJson>,
    /// It is null unless the event is a clock.
    cpu_seconds: Option<f64>,
    #[serde(flatten)]
    peak: Option<PeakJson>,
}

/// The fields that `--timeline` adds to a row, beside its steps.
#[derive(Serialize)]
struct PeakJson {
    /// It is null unless the event is a clock.
    peak_cores: Option<f64>,
    /// When the peak began, and how long the time is that its height is an average of.
    peak_time: String,
    peak_seconds: f64,
}

/// The fields that `--waits` adds to a row.
#[derive(Serialize)]
struct WaitsJson {
    seconds: f64,
    /// How far off `seconds` may be, 19 times in 20.
    error_seconds: f64,
    /// The part of `seconds` in which the threads slept, or waited for work.
    idle_seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    total_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    total_error_seconds: Option<f64>,
}

/// The fields that `--children` adds to a row.
#[derive(Serialize)]
struct TotalsJson {
    total_samples: u64,
    total_period: u64,
    total_percent: f64,
}

/// The fields that `-g` adds to a row.
#[derive(Serialize)]
struct CallTreesJson<'a> {
    callers: Vec<CallTreeNodeJson<'a>>,
    callees: Vec<CallTreeNodeJson<'a>>,
}

impl<'a> RowJson<'a> {
    fn new(report: &Report<'a>, section: Section<'_>, row: &'a ReportRow) -> Self {
        let names = report.columns.keys.titles();
        Self {
            values: names.zip(row.values.iter().map(Option::as_deref)).collect(),
            samples: row.self_weight.samples,
            period: row.self_weight.period,
            percent: section.percent(row.self_weight.period),
            cores: section.cores(row),
            cpu_seconds: section.event.is_clock.then(|| seconds(row.self_weight.period)),
            peak: report.buckets.map(|buckets| row.peak(buckets)).map(|peak| PeakJson {
                peak_cores: section.event.is_clock.then(|| peak.rate()),
                peak_time: rfc3339(peak.start),
                peak_seconds: units::seconds(peak.length),
            }),
            totals: report.options.totals.then(|| TotalsJson {
                total_samples: row.total_weight.samples,
                total_period: row.total_weight.period,
                total_percent: section.percent(row.total_weight.period),
            }),
            timeline: report.buckets.is_some().then_some(&row.timeline),
            waits: section.event.is_waits.then(|| WaitsJson {
                seconds: seconds(row.self_weight.period),
                error_seconds: error_seconds(row.self_weight),
                idle_seconds: seconds(report.idle_period(row)),
                total_seconds: report.options.totals.then(|| seconds(row.total_weight.period)),
                total_error_seconds: report.options.totals.then(|| error_seconds(row.total_weight)),
            }),
            call_trees: report.options.call_trees.then(|| CallTreesJson {
                callers: call_tree::flatten(&row.callers),
                callees: call_tree::flatten(&row.callees),
            }),
        }
    }

    /// Returns its cells under [`csv_titles`].
    fn csv_cells(&self, event: &str) -> Vec<String> {
        let mut cells = vec![event.to_owned()];
        cells.extend(self.values.values().map(|&value| csv::optional(value)));
        cells.push(self.samples.to_string());
        cells.push(self.period.to_string());
        cells.push(csv::fraction(self.percent));
        cells.push(csv::optional(self.cores.map(csv::fraction)));
        if let Some(totals) = &self.totals {
            cells.push(totals.total_samples.to_string());
            cells.push(totals.total_period.to_string());
            cells.push(csv::fraction(totals.total_percent));
        }
        if let Some(timeline) = self.timeline {
            let periods: Vec<String> = timeline.iter().map(u64::to_string).collect();
            cells.push(format!("[{}]", periods.join(",")));
        }
        if let Some(waits) = &self.waits {
            let always = [waits.seconds, waits.error_seconds, waits.idle_seconds];
            let totals = waits.total_seconds.into_iter().chain(waits.total_error_seconds);
            cells.extend(always.into_iter().chain(totals).map(csv::fraction));
        }
        cells.push(csv::optional(self.cpu_seconds.map(csv::fraction)));
        if let Some(peak) = &self.peak {
            cells.push(csv::optional(peak.peak_cores.map(csv::fraction)));
            cells.extend([peak.peak_time.clone(), csv::fraction(peak.peak_seconds)]);
        }
        cells
    }
}

fn csv_titles<'a>(report: &Report<'a>) -> Vec<&'a str> {
    let mut titles = vec!["event"];
    titles.extend(report.columns.keys.titles());
    titles.extend(["samples", "period", "percent", "cores"]);
    if report.options.totals {
        titles.extend(["total_samples", "total_period", "total_percent"]);
    }
    if report.buckets.is_some() {
        titles.push("timeline");
    }
    if report.busy_waits.is_some() {
        titles.extend(["seconds", "error_seconds", "idle_seconds"]);
        if report.options.totals {
            titles.extend(["total_seconds", "total_error_seconds"]);
        }
    }
    titles.push("cpu_seconds");
    if report.buckets.is_some() {
        titles.extend(["peak_cores", "peak_time", "peak_seconds"]);
    }
    titles
}

/// Writes `report` as one line of JSON.
pub fn write_json(out: &mut dyn Write, report: &Report<'_>) -> io::Result<()> {
    let events = report.sections().map(|section| EventJson {
        counts: EventCountsJson::new(section.event),
        rows: section.table.rows.iter().map(|row| RowJson::new(report, section, row)).collect(),
        omitted_rows: report.has_own_limit.then_some(section.table.omitted.len()),
    });
    let timeline = report.buckets.map(TimeAxisJson::new);
    let summary = SummaryJson::new(report.summary);
    json::write_line(out, &ReportJson { events: events.collect(), timeline, summary })
}

/// Writes `report` as CSV: a line of titles, and then the rows of all events.
pub fn write_csv(out: &mut dyn Write, report: &Report<'_>) -> io::Result<()> {
    csv::write_line(out, csv_titles(report))?;
    for section in report.sections() {
        for row in &section.table.rows {
            let cells = RowJson::new(report, section, row).csv_cells(&section.event.name);
            csv::write_line(out, cells)?;
        }
    }
    Ok(())
}
