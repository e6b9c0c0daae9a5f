//! `nsrecord report`: one table for each event.

use super::grid::{Align, Grid, write_csv};
use super::{ABSENT, Style, TableFormat, Zone, missing, write_json};
use crate::error::{Error, Result};
use crate::query::{EventTable, Findings, Key, Row};
use crate::text;
use serde_json::{Map, Value, json};
use std::io::Write;

/// What `-s` asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Columns {
    pub keys: Vec<Key>,
    pub samples: bool,
    pub period: bool,
}

impl Columns {
    pub fn parse(lists: &[String]) -> Result<Self> {
        let mut columns = Self::default();
        for name in lists.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty()) {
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
        if columns == Self::default() { Err(Error::usage("-s needs at least one key")) } else { Ok(columns) }
    }
}

pub struct Report<'a> {
    pub columns: &'a Columns,
    pub findings: &'a Findings,
    pub tables: &'a [EventTable],
    pub zone: &'a Zone,
}

fn percent(part: u64, whole: u64) -> f64 {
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
            writeln!(out, "# {} ({})", self.zone.span(span), text::duration(self.findings.duration()))?;
        }
        for line in missing::lines(self.findings, self.zone, 3) {
            writeln!(out, "{}", style.warning(&format!("# {line}")))?;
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
            if !table.rows.is_empty() {
                self.grid(table).write(out, style)?;
            }
        }
        Ok(())
    }

    fn grid(&self, table: &EventTable) -> Grid {
        type Cell<'a> = Box<dyn Fn(&Row) -> String + 'a>;
        let numbers: [(bool, &str, Cell<'_>); 3] = [
            (true, "overhead", Box::new(|row| format!("{:.2}%", percent(row.period, table.period)))),
            (self.columns.samples, "samples", Box::new(|row| row.samples.to_string())),
            (self.columns.period, "period", Box::new(|row| row.period.to_string())),
        ];
        let numbers: Vec<_> = numbers.into_iter().filter(|(shown, ..)| *shown).collect();
        let mut grid = Grid::default();
        numbers.iter().for_each(|(_, title, _)| grid.column(*title, Align::Right));
        self.columns.keys.iter().for_each(|key| grid.column(key.name(), Align::Left));
        for row in &table.rows {
            let values = row.values.iter().map(|value| value.as_deref().unwrap_or(ABSENT).to_owned());
            grid.row(numbers.iter().map(|(.., cell)| cell(row)).chain(values));
        }
        grid
    }

    /// A row's numbers, by their names in JSON and CSV.
    fn numbers(&self, row: &Row, table: &EventTable) -> Vec<(&'static str, Value)> {
        vec![
            ("samples", row.samples.into()),
            ("period", row.period.into()),
            ("percent", percent(row.period, table.period).into()),
        ]
    }

    fn json(&self, out: &mut dyn Write) -> Result<()> {
        let events = self.findings.events.iter().zip(self.tables).map(|(event, table)| {
            let rows = table.rows.iter().map(|row| {
                let values = self.columns.keys.iter().zip(&row.values).map(|(key, value)| (key.name(), json!(value)));
                values.chain(self.numbers(row, table)).map(|(name, value)| (name.to_owned(), value)).collect::<Map<_, _>>()
            });
            let mut fields = json!({"event": event.name, "samples": event.samples, "lost": event.lost_samples(), "losses": missing::losses_json(&event.lost)});
            fields["rows"] = rows.collect();
            fields
        });
        let mut document = Map::from_iter([("events".to_owned(), events.collect())]);
        document.extend(missing::json(self.findings));
        Ok(write_json(out, &document)?)
    }

    fn csv(&self, out: &mut dyn Write) -> Result<()> {
        let titles = self.numbers(&Row::default(), &EventTable::default()).into_iter().map(|(name, _)| name);
        write_csv(out, ["event"].into_iter().chain(self.columns.keys.iter().map(|key| key.name())).chain(titles))?;
        for (event, table) in self.findings.events.iter().zip(self.tables) {
            for row in &table.rows {
                let values = row.values.iter().map(|value| value.as_deref().unwrap_or_default().to_owned());
                let numbers = self
                    .numbers(row, table)
                    .into_iter()
                    .map(|(_, number)| if number.is_null() { String::new() } else { number.to_string() });
                write_csv(out, [event.name.to_string()].into_iter().chain(values).chain(numbers))?;
            }
        }
        Ok(())
    }
}
