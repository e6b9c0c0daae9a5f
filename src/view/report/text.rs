//! A [`Report`] as text: comment lines on the recording, and then a table for each event.

use super::{Report, Section, error_seconds, seconds};
use crate::query::{ReportRow, TimeBuckets};
use crate::util::{text, units};
use crate::view::table::{ColumnKind, Table, shorten, sparkline};
use crate::view::{ABSENT, Style, Zone, call_tree, key_columns, losses};
use crate::view::{runtime_hints, stacks_hint};
use std::io::{self, Write};

/// With more events than this, those without samples are left out. Of the tracepoints that a glob
/// matches, most never fire.
const MAX_EVENTS_SHOWN_EMPTY: usize = 8;
const TREE_INDENT: &str = "          ";

/// Writes `report` for people to read.
pub fn write_text(
    out: &mut dyn Write,
    report: &Report<'_>,
    zone: &Zone,
    style: Style,
) -> io::Result<()> {
    let view = TextView { report, zone, style };
    view.write_preamble(out)?;
    let shows_empty = report.tables.len() <= MAX_EVENTS_SHOWN_EMPTY;
    for section in report.sections() {
        if shows_empty || section.event.samples > 0 || section.event.lost_samples() > 0 {
            view.write_section(out, section)?;
        }
    }
    Ok(())
}

/// A column that shows a row's weight. These stand before the columns of the keys.
#[derive(Clone, Copy)]
enum WeightColumn {
    TotalPercent,
    SelfPercent,
    Cores,
    Seconds,
    Error,
    IdlePercent,
    Samples,
    Period,
    Timeline,
    Peak(TimeBuckets),
}

/// A report, with how it is to be shown.
struct TextView<'a> {
    report: &'a Report<'a>,
    zone: &'a Zone,
    style: Style,
}

impl TextView<'_> {
    /// Writes the comment lines that concern all events.
    fn write_preamble(&self, out: &mut dyn Write) -> io::Result<()> {
        let summary = self.report.summary;
        losses::write_preamble(out, summary, self.zone, self.style)?;
        if let Some(buckets) = self.report.buckets
            && summary.span().is_some()
        {
            let step = units::duration(buckets.step());
            let start = self.zone.format_bucket(buckets, 0);
            writeln!(out, "# Each mark is {step} from {start}, and each row has its own scale")?;
        }
        Ok(())
    }

    fn write_section(&self, out: &mut dyn Write, section: Section<'_>) -> io::Result<()> {
        writeln!(
            out,
            "\n# {}: {}, {} lost",
            text::printable(&section.event.name),
            units::counted(section.event.samples, "sample"),
            units::count(section.event.lost_samples())
        )?;
        if section.event.is_waits {
            writeln!(
                out,
                "# These are estimates, each within its ± 19 times in 20. Sleeps and idle waits come last"
            )?;
        }
        for hint in stacks_hint(section.event).into_iter().chain(runtime_hints(section.event)) {
            writeln!(out, "# {hint}")?;
        }
        if section.table.rows.is_empty() {
            return Ok(());
        }

        let table = self.table(section);
        let mut lines = table.lines(self.style.width);
        writeln!(out, "{}", self.style.bold(&lines.next().unwrap_or_default()))?;
        for (line, row) in lines.zip(&section.table.rows) {
            let tree_lines = tree_lines(row, section.table.period);
            // Among the lines of trees, the rows must stand out.
            let line = if tree_lines.is_empty() { line } else { self.style.bold(&line) };
            writeln!(out, "{line}")?;
            for tree_line in tree_lines {
                writeln!(out, "{}", shorten(&tree_line, self.style.width.unwrap_or(usize::MAX)))?;
            }
        }
        Ok(())
    }

    fn table(&self, section: Section<'_>) -> Table {
        let keys = &self.report.columns.keys;
        let weight_columns = self.weight_columns(section);
        let mut table = Table::default();
        for &column in &weight_columns {
            let kind = match column {
                WeightColumn::Timeline | WeightColumn::Peak(_) => ColumnKind::FixedText,
                _ => ColumnKind::Number,
            };
            table.add_column(self.title(column), kind);
        }
        key_columns::add_columns(&mut table, keys);
        for row in &section.table.rows {
            let weights = weight_columns.iter().map(|&column| self.cell(column, section, row));
            table.add_row(weights.chain(key_columns::cells(keys, &row.values)));
        }
        table
    }

    fn weight_columns(&self, section: Section<'_>) -> Vec<WeightColumn> {
        let mut columns = Vec::new();
        if self.report.options.totals {
            columns.push(WeightColumn::TotalPercent);
        }
        columns.push(WeightColumn::SelfPercent);
        if section.has_cores() {
            columns.push(WeightColumn::Cores);
        }
        if section.event.is_waits {
            columns.extend([WeightColumn::Seconds, WeightColumn::Error, WeightColumn::IdlePercent]);
        }
        if self.report.columns.samples {
            columns.push(WeightColumn::Samples);
        }
        if self.report.columns.period {
            columns.push(WeightColumn::Period);
        }
        if let Some(buckets) = self.report.buckets {
            columns.extend([WeightColumn::Timeline, WeightColumn::Peak(buckets)]);
        }
        columns
    }

    fn title(&self, column: WeightColumn) -> &'static str {
        match column {
            WeightColumn::TotalPercent => "total",
            WeightColumn::SelfPercent if self.report.options.totals => "self",
            WeightColumn::SelfPercent => "overhead",
            WeightColumn::Cores => "cores",
            WeightColumn::Seconds => "seconds",
            WeightColumn::Error => "±",
            WeightColumn::IdlePercent => "idle",
            WeightColumn::Samples => "samples",
            WeightColumn::Period => "period",
            WeightColumn::Timeline => "timeline",
            WeightColumn::Peak(_) => "peak",
        }
    }

    fn cell(&self, column: WeightColumn, section: Section<'_>, row: &ReportRow) -> String {
        let percent = |period: u64| format!("{:.2}%", section.percent(period));
        let highest = row.timeline.iter().copied().max().unwrap_or(0);
        match column {
            WeightColumn::TotalPercent => percent(row.total_weight.period),
            WeightColumn::SelfPercent => percent(row.self_weight.period),
            WeightColumn::Cores => {
                section.cores(row).map_or(ABSENT.into(), |cores| format!("{cores:.3}"))
            }
            WeightColumn::Seconds => format!("{:.2}", seconds(row.total_weight.period)),
            WeightColumn::Error => format!("{:.2}", error_seconds(row.total_weight)),
            WeightColumn::IdlePercent if row.self_weight.period == 0 => ABSENT.into(),
            WeightColumn::IdlePercent => {
                format!(
                    "{:.0}%",
                    units::percent(self.report.idle_period(row), row.self_weight.period)
                )
            }
            WeightColumn::Samples => row.self_weight.samples.to_string(),
            WeightColumn::Period => row.self_weight.period.to_string(),
            WeightColumn::Timeline => sparkline(&row.timeline, highest),
            WeightColumn::Peak(buckets) => {
                let peak = row.timeline.iter().position(|&period| period == highest);
                self.zone.format_bucket(buckets, peak.unwrap_or(0))
            }
        }
    }
}

/// Returns the lines of a row's two call trees, each under its title.
fn tree_lines(row: &ReportRow, event_period: u64) -> Vec<String> {
    let mut lines = Vec::new();
    for (title, roots) in [("called by", &row.callers), ("calls", &row.callees)] {
        if !roots.is_empty() {
            lines.push(format!("{TREE_INDENT}{title}"));
            lines.extend(call_tree::lines(roots, event_period, TREE_INDENT));
        }
    }
    lines
}
