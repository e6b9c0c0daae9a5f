//! A [`Report`] as text: comment lines on the recording, and then a table for each event.
//!
//! A pipe gets every row and whole call trees. A terminal gets what fits on its screen, with one
//! line for the other rows and one for the total.

use super::{Report, Section, error_seconds, seconds};
use crate::query::{ReportRow, TimeBuckets};
use crate::util::{text, units};
use crate::view::hot_paths::{Direction, HotPaths};
use crate::view::key_columns::KeyColumns;
use crate::view::table::{ColumnKind, Table, shorten, sparkline};
use crate::view::{ABSENT, Style, Zone, call_tree, losses};
use crate::view::{runtime_hints, stacks_hint};
use std::io::{self, Write};

/// With more events than this, those without samples are left out. Of the tracepoints that a glob
/// matches, most never fire.
const MAX_EVENTS_SHOWN_EMPTY: usize = 8;
const TREE_INDENT: &str = "          ";
/// On a terminal, a row's tree has this many lines for all of its event, and at least the minimum.
const TREE_LINES_PER_EVENT: f64 = 20.0;
const MIN_TREE_LINES: usize = 2;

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
    CpuSeconds,
    Seconds,
    Error,
    IdlePercent,
    Samples,
    Period,
    Timeline,
    PeakHeight(TimeBuckets),
    PeakTime(TimeBuckets),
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
                "# These are estimates, and ± is their 95% interval. Sleeps and idle waits come last"
            )?;
        }
        for hint in stacks_hint(section.event).into_iter().chain(runtime_hints(section.event)) {
            writeln!(out, "# {hint}")?;
        }
        let rows = &section.table.rows;
        if rows.is_empty() && section.table.omitted.is_empty() {
            return Ok(());
        }
        let mut key_columns = KeyColumns::new(&self.report.columns.keys);
        if self.style.is_terminal() {
            let values: Vec<_> = rows.iter().map(|row| &row.values[..]).collect();
            if let Some(line) = key_columns.remove_constant(&values) {
                writeln!(out, "{line}")?;
            }
        }

        let table = self.table(section, &key_columns);
        let mut lines = table.lines(self.style.width);
        writeln!(out, "{}", self.style.bold(&lines.next().unwrap_or_default()))?;
        for (row, line) in rows.iter().zip(lines.by_ref()) {
            let tree_lines = self.tree_lines(row, section);
            // Among the lines of trees, the rows must stand out.
            let line = if tree_lines.is_empty() { line } else { self.style.bold(&line) };
            writeln!(out, "{line}")?;
            for tree_line in tree_lines {
                writeln!(out, "{}", shorten(&tree_line, self.style.width.unwrap_or(usize::MAX)))?;
            }
        }
        lines.try_for_each(|line| writeln!(out, "{line}"))
    }

    /// Returns the table of the rows, and after them the lines that add rows up.
    fn table(&self, section: Section<'_>, key_columns: &KeyColumns<'_>) -> Table {
        let weight_columns = self.weight_columns(section);
        let mut table = Table::default();
        for &column in &weight_columns {
            let kind = match column {
                WeightColumn::Timeline | WeightColumn::PeakTime(_) => ColumnKind::FixedText,
                _ => ColumnKind::Number,
            };
            table.add_column(self.title(column), kind);
        }
        key_columns.add_to(&mut table);
        if self.report.buckets.is_some() {
            table.set_optional(&["overhead", "cpu s", "idle"]);
        }
        let cells = |rows: &[&ReportRow]| -> Vec<String> {
            weight_columns.iter().map(|&column| self.cell(column, section, rows)).collect()
        };
        for row in &section.table.rows {
            table.add_row(cells(&[row]).into_iter().chain(key_columns.cells(&row.values)));
        }
        let omitted = Vec::from_iter(&section.table.omitted);
        if !omitted.is_empty() {
            let count = units::counted(omitted.len() as u64, "more row");
            let remedy = if self.report.has_own_limit { "" } else { "; --limit 0 shows all" };
            table.add_footer(cells(&omitted), format!("… {count}{remedy}"));
        }
        if self.style.is_terminal() {
            let all: Vec<&ReportRow> = section.table.rows.iter().chain(omitted).collect();
            table.add_footer(cells(&all), self.total_label(section));
        }
        table
    }

    /// Returns what the line of the total is called.
    fn total_label(&self, section: Section<'_>) -> String {
        let summary = self.report.summary;
        let is_of_host = |run: &&crate::format::records::SegmentHeader| !run.cpus.is_empty();
        match summary.runs.iter().rfind(is_of_host) {
            Some(run) if section.has_cores() && !summary.has_several_hosts() => {
                format!("total, on a host with {}", units::counted(run.cpus.len() as u64, "CPU"))
            }
            _ => "total".into(),
        }
    }

    fn weight_columns(&self, section: Section<'_>) -> Vec<WeightColumn> {
        let is_terminal = self.style.is_terminal();
        let mut columns = Vec::new();
        if self.report.options.totals {
            columns.push(WeightColumn::TotalPercent);
        }
        columns.push(WeightColumn::SelfPercent);
        if section.has_cores() {
            columns.push(WeightColumn::Cores);
        }
        if section.event.is_clock && is_terminal {
            columns.push(WeightColumn::CpuSeconds);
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
            columns.push(WeightColumn::Timeline);
            columns.extend(is_terminal.then_some(WeightColumn::PeakHeight(buckets)));
            columns.push(WeightColumn::PeakTime(buckets));
        }
        columns
    }

    fn title(&self, column: WeightColumn) -> &'static str {
        match column {
            WeightColumn::TotalPercent => "total",
            WeightColumn::SelfPercent if self.report.options.totals => "self",
            WeightColumn::SelfPercent => "overhead",
            WeightColumn::Cores => "cores",
            WeightColumn::CpuSeconds => "cpu s",
            WeightColumn::Seconds => "seconds",
            WeightColumn::Error => "±",
            WeightColumn::IdlePercent => "idle",
            WeightColumn::Samples => "samples",
            WeightColumn::Period => "period",
            WeightColumn::Timeline => "timeline",
            WeightColumn::PeakTime(_) if self.style.is_terminal() => "at",
            WeightColumn::PeakHeight(_) | WeightColumn::PeakTime(_) => "peak",
        }
    }

    /// Returns a column's cell for one row, or for the sum of several.
    fn cell(&self, column: WeightColumn, section: Section<'_>, rows: &[&ReportRow]) -> String {
        let sum;
        let row = match rows {
            [row] => *row,
            _ => {
                sum = ReportRow::sum(rows);
                &sum
            }
        };
        let percent = |period: u64| format!("{:.2}%", section.percent(period));
        match column {
            // The totals of different functions overlap.
            WeightColumn::TotalPercent if rows.len() > 1 => String::new(),
            WeightColumn::TotalPercent => percent(row.total_weight.period),
            WeightColumn::SelfPercent => percent(row.self_weight.period),
            WeightColumn::Cores => match section.cores(row) {
                Some(cores) if cores > 0.0 && cores < 0.0005 && self.style.is_terminal() => {
                    "<0.001".into()
                }
                cores => cores.map_or(ABSENT.into(), |cores| format!("{cores:.3}")),
            },
            WeightColumn::CpuSeconds => units::rounded(seconds(row.self_weight.period)),
            WeightColumn::Seconds => format!("{:.2}", seconds(row.total_weight.period)),
            WeightColumn::Error => format!("{:.2}", error_seconds(row.total_weight)),
            WeightColumn::IdlePercent if row.self_weight.period == 0 => ABSENT.into(),
            WeightColumn::IdlePercent => {
                let idle = rows.iter().map(|row| self.report.idle_period(row));
                let idle = idle.fold(0, u64::saturating_add);
                format!("{:.0}%", units::percent(idle, row.self_weight.period))
            }
            WeightColumn::Samples => row.self_weight.samples.to_string(),
            WeightColumn::Period => row.self_weight.period.to_string(),
            WeightColumn::Timeline => sparkline(&row.timeline, row.highest_step()),
            WeightColumn::PeakHeight(buckets) if section.event.counts_time() => {
                format!("{:.2}", row.peak(buckets).rate())
            }
            WeightColumn::PeakHeight(buckets) => {
                format!("{}/s", units::rounded(row.peak(buckets).rate() * 1e9))
            }
            WeightColumn::PeakTime(buckets) => {
                self.zone.format_in_buckets(buckets, row.peak(buckets).start)
            }
        }
    }

    /// Returns the lines of a row's call trees.
    fn tree_lines(&self, row: &ReportRow, section: Section<'_>) -> Vec<String> {
        let event_period = section.table.period;
        let mut lines = Vec::new();
        if self.style.is_terminal() && !self.report.shows_all {
            let wants_callees = self.report.is_top_down || row.callers.is_empty();
            let (direction, roots) = match wants_callees && !row.callees.is_empty() {
                true => (Direction::Callees, &row.callees),
                false => (Direction::Callers, &row.callers),
            };
            let share = section.percent(row.self_weight.period) / 100.0;
            let max_lines = ((share * TREE_LINES_PER_EVENT) as usize).max(MIN_TREE_LINES);
            let width = self.style.width.unwrap_or(usize::MAX);
            return HotPaths { direction, event_period, max_lines, width }
                .lines(roots, TREE_INDENT);
        }
        for (title, roots) in [("called by", &row.callers), ("calls", &row.callees)] {
            if !roots.is_empty() {
                lines.push(format!("{TREE_INDENT}{title}"));
                lines.extend(call_tree::lines(roots, event_period, TREE_INDENT));
            }
        }
        lines
    }
}
