//! The output of `nsrecord diff`: [`DiffTable`]s as text, JSON or CSV.

use super::key_columns::KeyColumns;
use super::losses::{self, EventCountsJson, SummaryJson};
use super::table::{ColumnKind, Table};
use super::{ABSENT, Style, Zone, csv, json};
use crate::query::SortKeys;
use crate::query::diff::{DiffRow, DiffTable, Side};
use crate::reader::EventSummary;
use crate::util::{text, units};
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Value;
use std::io::{self, Write};

const SIDE_TITLES: [&str; 2] = ["base", "new"];

/// The comparison of two sides, with what is needed to show it.
pub struct Diff<'a> {
    pub keys: &'a SortKeys,
    /// The base, and then the new side.
    pub sides: [&'a Side; 2],
    /// How the user has written them.
    pub labels: [&'a str; 2],
    pub tables: &'a [DiffTable],
    pub max_rows: Option<usize>,
}

/// Returns what turns an event's rates into cores, threads or occurrences a second.
fn rate_scale(event: &EventSummary) -> f64 {
    if event.counts_time() { 1.0 } else { 1e9 }
}

impl<'a> Diff<'a> {
    fn event(&self, table: &DiffTable) -> &'a EventSummary {
        &self.sides[1].summary.events[table.events[1].as_usize()]
    }

    fn shown_rows(&self, table: &'a DiffTable) -> &'a [DiffRow] {
        &table.rows[..self.max_rows.unwrap_or(usize::MAX).min(table.rows.len())]
    }

    /// Writes it for people to read.
    pub fn write_text(&self, out: &mut dyn Write, zone: &Zone, style: Style) -> io::Result<()> {
        for (index, side) in self.sides.iter().enumerate() {
            let (title, label) = (SIDE_TITLES[index], text::printable(self.labels[index]));
            let length = units::duration(side.duration());
            let samples = units::counted(side.summary.samples(), "sample");
            writeln!(out, "# {title:<4}  {label}: {length}, {samples}")?;
            for line in losses::lines(&side.summary, zone, losses::MAX_LISTED_GAPS) {
                writeln!(out, "{}", style.warning(&format!("#       {line}")))?;
            }
        }
        for table in self.tables {
            let event = self.event(table);
            let unit = match event {
                EventSummary { is_clock: true, .. } => "in cores",
                EventSummary { is_waits: true, .. } => "in waiting threads",
                _ => "a second",
            };
            let name = text::printable(&event.name);
            writeln!(out, "\n# {name}, {unit}. ~ marks a change that sampling noise explains")?;
            self.table(table).write(out, style)?;
        }
        Ok(())
    }

    fn table(&self, diff: &'a DiffTable) -> Table {
        let rows = self.shown_rows(diff);
        let scale = rate_scale(self.event(diff));
        let has_workloads = rows.iter().any(|row| row.main_workload != rows[0].main_workload);
        let key_columns = KeyColumns::new(self.keys);
        let mut table = Table::default();
        for title in ["base", "new", "delta", "change"] {
            table.add_column(title, ColumnKind::Number);
        }
        key_columns.add_to(&mut table);
        if has_workloads {
            table.add_column("mostly in", ColumnKind::Text);
        }
        let numbers = |row: &DiffRow| {
            let change = match (row.base.rate, row.new.rate) {
                _ if !row.is_significant => "~".into(),
                (0.0, _) => "new".into(),
                (_, 0.0) => "gone".into(),
                (base, _) => format!("{:+.0}%", 100.0 * row.delta() / base),
            };
            let [base, new] = [row.base, row.new].map(|side| format!("{:.3}", side.rate * scale));
            vec![
                base,
                new,
                format!("{:+.3}", row.delta() * scale).replace("-0.000", "+0.000"),
                change,
            ]
        };
        for row in rows {
            let workload = row.main_workload.as_deref().unwrap_or(ABSENT).to_owned();
            let names = key_columns.cells(&row.values).into_iter();
            table.add_row(
                numbers(row).into_iter().chain(names).chain(has_workloads.then_some(workload)),
            );
        }
        let omitted = &diff.rows[rows.len()..];
        if !omitted.is_empty() {
            let count = units::counted(omitted.len() as u64, "more row");
            let marked = omitted.iter().filter(|row| row.is_significant).count();
            let label = format!("… {count}, {marked} beyond noise; --limit 0 shows all");
            table.add_footer(vec![String::new(); 4], label);
        }
        table.add_footer(numbers(&diff.total), "total".into());
        table
    }

    fn rows_json(&self, table: &'a DiffTable) -> Vec<RowJson<'a>> {
        let to_json = |row: &'a DiffRow| RowJson {
            values: self.keys.titles().zip(row.values.iter().map(Option::as_deref)).collect(),
            numbers: NumbersJson::new(row, table, self.event(table)),
        };
        self.shown_rows(table).iter().map(to_json).collect()
    }

    /// Writes it as one line of JSON.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let side = |index: usize| SideJson {
            side: self.labels[index],
            existed_seconds: units::seconds(self.sides[index].duration()),
            summary: SummaryJson::new(&self.sides[index].summary),
        };
        let events = self.tables.iter().map(|table| EventJson {
            counts: EventCountsJson::new(self.event(table)),
            rows: self.rows_json(table),
            total: NumbersJson::new(&table.total, table, self.event(table)),
        });
        let summary = SummaryJson::new(&self.sides[1].summary);
        json::write_line(
            out,
            &DiffJson { events: events.collect(), base: side(0), new: side(1), summary },
        )
    }

    /// Writes a line of titles, and then the rows of all events.
    pub fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let fields = |numbers: &NumbersJson| match serde_json::to_value(numbers) {
            Ok(Value::Object(fields)) => fields,
            _ => unreachable!("a struct of numbers is an object"),
        };
        let titles = fields(&NumbersJson::default());
        let titles = self.keys.titles().chain(titles.keys().map(String::as_str));
        csv::write_line(out, ["event"].into_iter().chain(titles))?;
        for table in self.tables {
            for row in self.rows_json(table) {
                let names = row.values.values().map(|name| name.unwrap_or_default());
                let numbers = fields(&row.numbers).into_values().map(|value| match value {
                    Value::Null => String::new(),
                    value => value.to_string(),
                });
                csv::write_names_and_numbers(
                    out,
                    [&*self.event(table).name].into_iter().chain(names),
                    numbers,
                )?;
            }
        }
        Ok(())
    }
}

/// The document of `diff --format json`. It is that of `report` for the new side, with more fields.
#[derive(Serialize)]
struct DiffJson<'a> {
    events: Vec<EventJson<'a>>,
    base: SideJson<'a>,
    new: SideJson<'a>,
    #[serde(flatten)]
    summary: SummaryJson<'a>,
}

#[derive(Serialize)]
struct SideJson<'a> {
    side: &'a str,
    existed_seconds: f64,
    #[serde(flatten)]
    summary: SummaryJson<'a>,
}

#[derive(Serialize)]
struct EventJson<'a> {
    #[serde(flatten)]
    counts: EventCountsJson<'a>,
    rows: Vec<RowJson<'a>>,
    total: NumbersJson,
}

#[derive(Serialize)]
struct RowJson<'a> {
    #[serde(flatten)]
    values: IndexMap<&'a str, Option<&'a str>>,
    #[serde(flatten)]
    numbers: NumbersJson,
}

/// The fields of a row beside its keys. Cores are null for an event that counts no time, and for
/// waits they are threads.
#[derive(Default, Serialize)]
struct NumbersJson {
    samples: u64,
    period: u64,
    percent: f64,
    cores: Option<f64>,
    base_cores: Option<f64>,
    new_cores: Option<f64>,
    delta_cores: Option<f64>,
    significant: bool,
    base_samples: u64,
    base_period: u64,
    /// The period for each second.
    base_rate: f64,
    new_rate: f64,
    /// The new side's waiting time, for waits only.
    seconds: Option<f64>,
}

impl NumbersJson {
    fn new(row: &DiffRow, table: &DiffTable, event: &EventSummary) -> Self {
        let cores = |rate: f64| event.counts_time().then_some(rate);
        Self {
            samples: row.new.weight.samples,
            period: row.new.weight.period,
            percent: units::percent(row.new.weight.period, table.total.new.weight.period),
            cores: cores(row.new.rate),
            base_cores: cores(row.base.rate),
            new_cores: cores(row.new.rate),
            delta_cores: cores(row.delta()),
            significant: row.is_significant,
            base_samples: row.base.weight.samples,
            base_period: row.base.weight.period,
            base_rate: row.base.rate * 1e9,
            new_rate: row.new.rate * 1e9,
            seconds: event.is_waits.then(|| row.new.weight.period as f64 / 1e9),
        }
    }
}
