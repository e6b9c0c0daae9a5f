//! The output of `nsrecord stats`: [`StatsRow`]s as text, JSON or CSV.

use super::key_columns::KeyColumns;
use super::losses::{self, SummaryJson};
use super::table::{ColumnKind, Table, sparkline};
use super::times::rfc3339;
use super::{ABSENT, Style, Zone, csv, json};
use crate::model::{Counter, CounterUnit};
use crate::query::stats::{StatsRow, Totals};
use crate::query::{SortKeys, TimeBuckets};
use crate::reader::ScanSummary;
use crate::util::units;
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Number;
use std::io::{self, Write};

/// The rows of `stats`, with what is needed to show them.
pub struct Stats<'a> {
    pub keys: &'a SortKeys,
    pub rows: &'a [StatsRow],
    /// The time axis of the rows' timelines, if they have any.
    pub buckets: Option<TimeBuckets>,
    pub summary: &'a ScanSummary,
}

/// Returns the counters that users are shown.
pub fn shown_counters() -> impl Iterator<Item = Counter> {
    Counter::ALL.into_iter().filter(|&counter| counter != Counter::LimitLevel)
}

/// Returns a counter's value as JSON has it: a whole number, unless it is seconds or cores.
fn number(totals: &Totals, counter: Counter) -> Option<Number> {
    let value = totals.rounded(counter)?;
    match counter.unit() {
        CounterUnit::Thousandth => Number::from_f64(value),
        CounterUnit::Count | CounterUnit::Bytes(_) => Some((value as u64).into()),
    }
}

/// Returns each shown counter's value by its name.
pub fn counter_fields(totals: &Totals) -> IndexMap<&'static str, Option<Number>> {
    shown_counters().map(|counter| (counter.name(), number(totals, counter))).collect()
}

/// Returns the share of the periods in which a CPU limit was reached, if there were any.
pub fn throttled_share(totals: &Totals) -> Option<f64> {
    let periods = totals.get(Counter::Periods).filter(|&periods| periods > 0.0)?;
    Some(totals.get(Counter::ThrottledPeriods)? / periods)
}

/// Returns a share as a whole percentage, such as `41%`.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Returns a counter of bytes as a size.
pub fn size(totals: &Totals, counter: Counter) -> Option<String> {
    Some(units::size(totals.get(counter)? as u64))
}

/// Returns `peak 212.0 MiB of 512.0 MiB`, or as much of that as is known.
pub fn memory_use(totals: &Totals) -> Option<String> {
    let limit = size(totals, Counter::MemoryLimit).map(|limit| format!(" of {limit}"));
    Some(format!("peak {}{}", size(totals, Counter::MemoryPeak)?, limit.unwrap_or_default()))
}

/// A column of the text table.
struct Column {
    title: &'static str,
    /// Returns the cell for the totals of this many seconds.
    cell: fn(&Totals, f64) -> Option<String>,
}

fn pressure(totals: &Totals, counter: Counter, seconds: f64) -> Option<String> {
    Some(percent(totals.get(counter)? / seconds))
}

fn count(totals: &Totals, counter: Counter) -> Option<String> {
    Some(units::count(totals.rounded(counter)? as u64))
}

const COLUMNS: [Column; 14] = [
    Column {
        title: "cores",
        cell: |it, seconds| Some(format!("{:.2}", it.get(Counter::CpuTime)? / seconds)),
    },
    Column { title: "limit", cell: |it, _| Some(format!("{:.2}", it.get(Counter::CpuLimit)?)) },
    Column { title: "throttled", cell: |it, _| throttled_share(it).map(percent) },
    Column { title: "cpu psi", cell: |it, seconds| pressure(it, Counter::CpuPressure, seconds) },
    Column { title: "mem psi", cell: |it, seconds| pressure(it, Counter::MemoryPressure, seconds) },
    Column { title: "io psi", cell: |it, seconds| pressure(it, Counter::IoPressure, seconds) },
    Column { title: "memory", cell: |it, _| size(it, Counter::Memory) },
    Column { title: "peak", cell: |it, _| size(it, Counter::MemoryPeak) },
    Column { title: "mem max", cell: |it, _| size(it, Counter::MemoryLimit) },
    Column { title: "oom", cell: |it, _| count(it, Counter::OomKills) },
    Column { title: "faults", cell: |it, _| count(it, Counter::MajorFaults) },
    Column { title: "read", cell: |it, _| size(it, Counter::IoRead) },
    Column { title: "written", cell: |it, _| size(it, Counter::IoWritten) },
    Column { title: "pids", cell: |it, _| count(it, Counter::Pids) },
];

/// The counters that get a sparkline, with their titles.
const TIMELINES: [(Counter, &str); 9] = [
    (Counter::CpuTime, "cores"),
    (Counter::ThrottledTime, "throttled"),
    (Counter::CpuPressure, "cpu psi"),
    (Counter::MemoryPressure, "mem psi"),
    (Counter::IoPressure, "io psi"),
    (Counter::MemoryPeak, "memory"),
    (Counter::OomKills, "oom kills"),
    (Counter::IoRead, "read"),
    (Counter::IoWritten, "written"),
];

impl Stats<'_> {
    fn key_cells(&self, row: &StatsRow) -> Vec<String> {
        let mut cells = KeyColumns::new(self.keys).cells(&row.values);
        for cell in cells.iter_mut().filter(|cell| row.is_host && *cell == "/") {
            *cell += " (the host)";
        }
        cells
    }

    /// Returns the table of totals. A column that no row knows is left out.
    fn totals_table(&self) -> Table {
        let cell = |column: &Column, row: &StatsRow| (column.cell)(&row.totals, row.seconds());
        let is_known = |column: &&Column| self.rows.iter().any(|row| cell(column, row).is_some());
        let columns: Vec<&Column> = COLUMNS.iter().filter(is_known).collect();
        let mut table = Table::default();
        KeyColumns::new(self.keys).add_to(&mut table);
        for column in &columns {
            table.add_column(column.title, ColumnKind::Number);
        }
        table.set_optional(&[
            "pids", "faults", "written", "read", "memory", "mem max", "io psi", "mem psi",
        ]);
        for row in self.rows {
            let cells = columns.iter().map(|column| cell(column, row).unwrap_or(ABSENT.into()));
            table.add_row(self.key_cells(row).into_iter().chain(cells));
        }
        table
    }

    /// Returns a table with a sparkline for each counter of each row that was ever above zero.
    fn timeline_table(&self, buckets: TimeBuckets, zone: &Zone) -> Table {
        let mut table = Table::default();
        KeyColumns::new(self.keys).add_to(&mut table);
        table.add_column("counter", ColumnKind::FixedText);
        table.add_column("timeline", ColumnKind::FixedText);
        table.add_column("peak", ColumnKind::Number);
        table.add_column("at", ColumnKind::FixedText);
        let step = buckets.step().as_secs_f64();
        for row in self.rows {
            let mut key_cells = self.key_cells(row);
            for (counter, title) in TIMELINES {
                let value_at = |index| row.timeline.get(&index).and_then(|it| it.get(counter));
                let values: Vec<f64> =
                    (0..buckets.count()).map(|index| value_at(index).unwrap_or(0.0)).collect();
                let highest = values.iter().copied().fold(0.0, f64::max);
                let peak = match (counter, counter.unit()) {
                    (Counter::CpuTime, _) => format!("{:.2}", highest / step),
                    (_, CounterUnit::Thousandth) if highest / step < 0.005 => continue,
                    _ if highest == 0.0 => continue,
                    (_, CounterUnit::Thousandth) => percent(highest / step),
                    (_, CounterUnit::Count) => units::count(highest as u64),
                    (Counter::MemoryPeak, _) => units::size(highest as u64),
                    _ => units::size((highest / step) as u64) + "/s",
                };
                let index = values.iter().position(|&value| value == highest).unwrap_or(0);
                let heights: Vec<u64> = values.iter().map(|value| (value * 1e3) as u64).collect();
                let line = sparkline(&heights, (highest * 1e3) as u64);
                let cells = [title.into(), line, peak, zone.format_bucket(buckets, index)];
                table.add_row(key_cells.iter().chain(&cells));
                key_cells.fill(String::new());
            }
        }
        table
    }

    /// Writes them for people to read.
    pub fn write_text(&self, out: &mut dyn Write, zone: &Zone, style: Style) -> io::Result<()> {
        losses::write_preamble(out, self.summary, zone, style)?;
        if self.rows.is_empty() {
            return Ok(());
        }
        let Some(buckets) = self.buckets else {
            writeln!(
                out,
                "# throttled is the share of periods, and psi the share of time under pressure"
            )?;
            return self.totals_table().write(out, style);
        };
        let (step, start) = (units::duration(buckets.step()), zone.format_bucket(buckets, 0));
        writeln!(out, "# Each mark is {step} from {start}, and each line has its own scale")?;
        self.timeline_table(buckets, zone).write(out, style)
    }

    /// Writes them as one line of JSON.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let to_json = |row| RowJson::new(self, row);
        let document = StatsJson {
            rows: self.rows.iter().map(to_json).collect(),
            timeline: self.buckets.map(super::report::TimeAxisJson::new),
            summary: SummaryJson::new(self.summary),
        };
        json::write_line(out, &document)
    }

    /// Writes a line of titles, and one of CSV for each row. With a timeline, each row has a line
    /// for each step in which it has counters.
    pub fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let keys = self.keys.iter().map(|key| key.name());
        csv::write_line(
            out,
            keys.chain(shown_counters().map(Counter::name)).chain(["from", "to"]),
        )?;
        for row in self.rows {
            let mut lines = vec![(&row.totals, row.span.map(|span| [span.from, span.to]))];
            if let Some(buckets) = self.buckets {
                let ends = |index: usize| Some([index, index + 1].map(|it| buckets.start_of(it)));
                lines = row.timeline.iter().map(|(&index, totals)| (totals, ends(index))).collect();
            }
            for (totals, ends) in lines {
                let keys = row.values.iter().map(|value| csv::optional(value.as_deref()));
                let counters = counter_fields(totals).into_values().map(csv::optional);
                let times = ends.map(|ends| ends.map(rfc3339)).unwrap_or_default();
                csv::write_line(out, keys.chain(counters).chain(times))?;
            }
        }
        Ok(())
    }
}

/// The document of `stats --format json`.
#[derive(Serialize)]
struct StatsJson<'a> {
    rows: Vec<RowJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timeline: Option<super::report::TimeAxisJson>,
    #[serde(flatten)]
    summary: SummaryJson<'a>,
}

#[derive(Serialize)]
struct RowJson<'a> {
    /// One field for each sort key.
    #[serde(flatten)]
    values: IndexMap<&'static str, Option<&'a str>>,
    #[serde(flatten)]
    counters: IndexMap<&'static str, Option<Number>>,
    /// The part of the window in which it has counters.
    from: Option<String>,
    to: Option<String>,
    /// For each counter, its value in each step.
    #[serde(skip_serializing_if = "Option::is_none")]
    timeline: Option<IndexMap<&'static str, Vec<Option<Number>>>>,
}

impl<'a> RowJson<'a> {
    fn new(stats: &Stats<'_>, row: &'a StatsRow) -> Self {
        let names = stats.keys.iter().map(|key| key.name());
        let timeline_of = |buckets: TimeBuckets| {
            let steps_of = |counter: Counter| {
                let at = |index: usize| number(row.timeline.get(&index)?, counter);
                (counter.name(), (0..buckets.count()).map(at).collect())
            };
            shown_counters().map(steps_of).collect()
        };
        Self {
            values: names.zip(row.values.iter().map(Option::as_deref)).collect(),
            counters: counter_fields(&row.totals),
            from: row.span.map(|span| rfc3339(span.from)),
            to: row.span.map(|span| rfc3339(span.to)),
            timeline: stats.buckets.map(timeline_of),
        }
    }
}
