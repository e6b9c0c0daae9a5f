//! `nsrecord report`: one table for each event.

use super::grid::{Align, Grid, shorten, sparkline, write_csv};
use super::times::rfc3339;
use super::{Style, TableFormat, Zone, cells, missing, titles, tree, write_json};
use crate::error::{Error, Result};
use crate::query::{Buckets, EventTable, Findings, Key, Row};
use crate::text;
use serde_json::{Map, Value, json};
use std::io::Write;

/// What `-s` asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Columns {
    pub keys: Vec<Key>,
    pub samples: bool,
    pub period: bool,
    /// Whether rows have totals that include what their code called, and call trees.
    pub totals: bool,
    pub trees: bool,
}

impl Columns {
    pub fn parse(lists: &[String]) -> Result<Self> {
        let mut columns = Self::default();
        for name in lists
            .iter()
            .flat_map(|list| list.split(','))
            .map(str::trim)
            .filter(|name| !name.is_empty())
        {
            match name {
                "sample" | "samples" => columns.samples = true,
                "period" => columns.period = true,
                "overhead" => {}
                _ => match name.parse()? {
                    key if columns.keys.contains(&key) => {}
                    key => columns.keys.push(key),
                },
            }
        }
        if columns.keys.contains(&Key::Sym) && !columns.keys.contains(&Key::Address) {
            columns.keys.push(Key::Address);
        }
        if columns == Self::default() {
            Err(Error::usage("-s needs at least one key"))
        } else {
            Ok(columns)
        }
    }
}

pub struct Report<'a> {
    pub columns: &'a Columns,
    pub findings: &'a Findings,
    pub tables: &'a [EventTable],
    pub buckets: Option<Buckets>,
    pub zone: &'a Zone,
}

pub fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 * 100.0 / whole as f64 }
}

impl Report<'_> {
    pub fn write(&self, out: &mut dyn Write, format: TableFormat, style: Style) -> Result<()> {
        match format {
            TableFormat::Text => self.text(out, style),
            TableFormat::Json => self.json(out),
            TableFormat::Csv => self.csv(out),
        }
    }

    fn text(&self, out: &mut dyn Write, style: Style) -> Result<()> {
        if let Some(span) = self.findings.span() {
            writeln!(
                out,
                "# {} ({})",
                self.zone.span(span),
                text::duration(self.findings.duration())
            )?;
        }
        for line in missing::lines(self.findings, self.zone, 3) {
            writeln!(out, "{}", style.warning(&format!("# {line}")))?;
        }
        if let Some(buckets) = self.buckets {
            writeln!(
                out,
                "# Each mark is {} from {}, and each row has its own scale",
                text::duration(buckets.step),
                self.moment(buckets, 0)
            )?;
        }
        // With a glob of tracepoints, most are silent.
        let shows_silent = self.tables.len() <= 8;
        for (event, table) in self
            .findings
            .events
            .iter()
            .zip(self.tables)
            .filter(|(event, _)| shows_silent || event.samples + event.lost_samples() > 0)
        {
            writeln!(
                out,
                "\n# {}: {}, {} lost",
                text::printable(&event.name),
                text::counted(event.samples, "sample"),
                text::count(event.lost_samples())
            )?;
            missing::stacks_hint(event)
                .into_iter()
                .try_for_each(|hint| writeln!(out, "# {hint}"))?;
            if !table.rows.is_empty() {
                self.table(out, table, event.is_clock, style)?;
            }
        }
        Ok(())
    }

    fn table(
        &self,
        out: &mut dyn Write,
        table: &EventTable,
        is_clock: bool,
        style: Style,
    ) -> Result<()> {
        let grid = self.grid(table, is_clock);
        let mut lines = grid.lines(style.width);
        writeln!(out, "{}", style.bold(&lines.next().unwrap_or_default()))?;
        for (line, row) in lines.zip(&table.rows) {
            let mut below = Vec::new();
            for (title, branches) in [("called by", &row.callers), ("calls", &row.callees)] {
                below.extend((!branches.is_empty()).then(|| format!("          {title}")));
                tree::draw(branches, None, table.period, "          ", &mut below);
            }
            writeln!(out, "{}", if below.is_empty() { line } else { style.bold(&line) })?;
            below.iter().try_for_each(|line| {
                writeln!(out, "{}", shorten(line, style.width.unwrap_or(usize::MAX)))
            })?;
        }
        Ok(())
    }

    /// The start of a bucket, as `--since` takes it.
    fn moment(&self, buckets: Buckets, index: usize) -> String {
        let spans_days = self.zone.format(buckets.start, "%F")
            != self.zone.format(buckets.start_of(buckets.count - 1), "%F");
        let pattern = format!(
            "{}%T{}",
            if spans_days { "%F " } else { "" },
            if buckets.step < 1_000_000_000 { ".%2f" } else { "" }
        );
        self.zone.format(buckets.start_of(index), &pattern)
    }

    /// How many CPUs a row of a clock event kept busy, on average over the recorded time.
    fn cores(&self, row: &Row) -> f64 {
        row.period as f64 / self.findings.duration().max(1) as f64
    }

    fn grid(&self, table: &EventTable, is_clock: bool) -> Grid {
        type Cell<'a> = Box<dyn Fn(&Row) -> String + 'a>;
        let highest = |row: &Row| row.timeline.iter().copied().max().unwrap_or(0);
        let peak = |row: &Row| {
            self.buckets
                .zip(row.timeline.iter().position(|&value| value == highest(row)))
                .map(|(buckets, index)| self.moment(buckets, index))
        };
        let numbers: [(bool, &str, Align, Cell<'_>); 7] = [
            (
                self.columns.totals,
                "total",
                Align::Right,
                Box::new(|row| format!("{:.2}%", percent(row.total.1, table.period))),
            ),
            (
                true,
                if self.columns.totals { "self" } else { "overhead" },
                Align::Right,
                Box::new(|row| format!("{:.2}%", percent(row.period, table.period))),
            ),
            (
                is_clock && self.findings.duration() > 0,
                "cores",
                Align::Right,
                Box::new(|row| format!("{:.3}", self.cores(row))),
            ),
            (
                self.columns.samples,
                "samples",
                Align::Right,
                Box::new(|row| row.samples.to_string()),
            ),
            (self.columns.period, "period", Align::Right, Box::new(|row| row.period.to_string())),
            (
                self.buckets.is_some(),
                "timeline",
                Align::Fixed,
                Box::new(|row| sparkline(&row.timeline, highest(row))),
            ),
            (
                self.buckets.is_some(),
                "peak",
                Align::Fixed,
                Box::new(|row| peak(row).unwrap_or_default()),
            ),
        ];
        let numbers: Vec<_> = numbers.into_iter().filter(|(shown, ..)| *shown).collect();
        let mut grid = Grid::default();
        numbers.iter().for_each(|(_, title, align, _)| grid.column(*title, *align));
        titles(&self.columns.keys).for_each(|key| grid.column(key.name(), Align::Left));
        for row in &table.rows {
            let values = cells(&self.columns.keys, &row.values);
            grid.row(numbers.iter().map(|(.., cell)| cell(row)).chain(values));
        }
        grid
    }

    /// A row's numbers, by their names in JSON and CSV.
    fn numbers(&self, row: &Row, table: &EventTable, is_clock: bool) -> Vec<(&'static str, Value)> {
        let mut numbers = vec![
            ("samples", json!(row.samples)),
            ("period", json!(row.period)),
            ("percent", json!(percent(row.period, table.period))),
            ("cores", json!((is_clock && self.findings.duration() > 0).then(|| self.cores(row)))),
        ];
        if self.columns.totals {
            let (samples, period) = row.total;
            let totals = [json!(samples), json!(period), json!(percent(period, table.period))];
            numbers
                .extend(["total_samples", "total_period", "total_percent"].into_iter().zip(totals));
        }
        numbers.extend(self.buckets.map(|_| ("timeline", json!(row.timeline))));
        numbers
    }

    fn json(&self, out: &mut dyn Write) -> Result<()> {
        let events = self.findings.events.iter().zip(self.tables).map(|(event, table)| {
            let rows = table.rows.iter().map(|row| {
                let values = self
                    .columns
                    .keys
                    .iter()
                    .zip(&row.values)
                    .map(|(key, value)| (key.name(), json!(value)));
                let trees = [("callers", &row.callers), ("callees", &row.callees)]
                    .into_iter()
                    .filter(|_| self.columns.trees);
                let fields = values.chain(self.numbers(row, table, event.is_clock));
                let fields =
                    fields.chain(trees.map(|(name, branches)| (name, tree::json(branches))));
                fields.map(|(name, value)| (name.to_owned(), value)).collect::<Map<_, _>>()
            });
            let mut fields = missing::event_json(event);
            fields["rows"] = rows.collect();
            fields
        });
        let mut document = Map::from_iter([("events".to_owned(), events.collect())]);
        document.extend(self.buckets.map(|buckets| {
            (
                "timeline".to_owned(),
                json!({"start": rfc3339(buckets.start), "step_seconds": buckets.step as f64 / 1e9}),
            )
        }));
        document.extend(missing::json(self.findings));
        Ok(write_json(out, &document)?)
    }

    fn csv(&self, out: &mut dyn Write) -> Result<()> {
        let titles = self
            .numbers(&Row::default(), &EventTable::default(), false)
            .into_iter()
            .map(|(name, _)| name);
        write_csv(
            out,
            ["event"]
                .into_iter()
                .chain(self.columns.keys.iter().map(|key| key.name()))
                .chain(titles),
        )?;
        for (event, table) in self.findings.events.iter().zip(self.tables) {
            for row in &table.rows {
                let values =
                    row.values.iter().map(|value| value.as_deref().unwrap_or_default().to_owned());
                let numbers =
                    self.numbers(row, table, event.is_clock).into_iter().map(|(_, number)| {
                        if number.is_null() { String::new() } else { number.to_string() }
                    });
                write_csv(out, [event.name.to_string()].into_iter().chain(values).chain(numbers))?;
            }
        }
        Ok(())
    }
}
