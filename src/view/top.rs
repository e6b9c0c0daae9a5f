//! The screen of `nsrecord top`: [`render`] turns a [`TopQuery`] into [`ScreenLine`]s.

use super::stats::{percent, size, throttled_share};
use super::table::{ColumnKind, Table, shorten, sparkline};
use super::{ABSENT, Zone, key_columns, losses};
use crate::model::Counter;
use crate::query::ReportRow;
use crate::query::stats::StatsRow;
use crate::query::top::{HISTORY_SECONDS, Level, RECENT_SECONDS, TopQuery, recent_period};
use crate::reader::EventIndex;
use crate::util::{text, units};

const KEY_HELP: &str = "q quit  ↑↓ select  Enter open  f functions  Esc back  Space pause";
/// How many lines about losses and gaps may take the place of rows.
const MAX_LOSS_LINES: usize = 2;

/// The size of a terminal, in cells.
#[derive(Clone, Copy, Debug)]
pub struct ScreenSize {
    pub width: usize,
    pub height: usize,
}

/// One line of the screen.
#[derive(Clone, Debug, Default)]
pub struct ScreenLine {
    pub text: String,
    /// Whether the cursor is on it.
    pub is_selected: bool,
}

impl ScreenLine {
    fn plain(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_selected: false }
    }
}

/// Returns the lines that fill the screen: a heading, as many rows as fit, and the keys.
pub fn render(query: &TopQuery, zone: &Zone, size: ScreenSize) -> Vec<ScreenLine> {
    let heading = heading(query, zone);
    let mut lines: Vec<ScreenLine> =
        heading.iter().map(|line| ScreenLine::plain(text::printable(line))).collect();

    // The titles and the keys take one line each. The rows scroll just enough to show the cursor.
    let max_rows = size.height.saturating_sub(lines.len() + 2).max(1);
    let cursor = query.cursor();
    let first_row = cursor.saturating_sub(max_rows - 1);
    let visible_rows = &query.rows()[first_row..query.rows().len().min(first_row + max_rows)];
    let table = table(query, visible_rows, size.width);
    let cursor_line = 1 + cursor - first_row;
    for (index, line) in table.lines(Some(size.width.saturating_sub(1))).enumerate() {
        let is_selected = index == cursor_line;
        let margin = if is_selected { '>' } else { ' ' };
        lines.push(ScreenLine { text: format!("{margin}{line}"), is_selected });
    }

    lines.resize(size.height.saturating_sub(1), ScreenLine::default());
    lines.push(ScreenLine::plain(KEY_HELP));
    for line in &mut lines {
        line.text = shorten(&line.text, size.width);
    }
    lines
}

/// Returns the lines above the table: the status, the rows that were opened, and any losses.
fn heading(query: &TopQuery, zone: &Zone) -> Vec<String> {
    let summary = query.summary();
    let time = zone.format(query.end(), "%T");
    let event = summary.events.first().map_or("waiting for samples", |event| &event.name);
    let lost = units::count(summary.lost_samples());
    let paused = if query.is_paused() { "  PAUSED" } else { "" };
    let status = format!("nsrecord top  {time}  {event}  {lost} lost{paused}");

    let mut path = String::new();
    for breadcrumb in query.breadcrumbs() {
        let values: Vec<&str> =
            breadcrumb.values.iter().map(|value| value.as_deref().unwrap_or(ABSENT)).collect();
        path += &values.join(" ");
        path += " > ";
    }
    path += match query.level() {
        Level::Workloads => "workloads",
        Level::Processes => "processes",
        Level::Functions => "functions",
    };

    let mut lines = vec![status, path];
    let max_gaps = 1;
    lines.extend(losses::lines(summary, zone, max_gaps).into_iter().take(MAX_LOSS_LINES));
    lines
}

/// Returns the table of `rows`, each with its recent rate, its rate over the minute, and a
/// sparkline. All sparklines have the same scale.
fn table(query: &TopQuery, rows: &[ReportRow], screen_width: usize) -> Table {
    let is_clock = query.summary().events.first().is_none_or(|event| event.is_clock);
    let format_rate = |period_per_second: f64| {
        if is_clock {
            format!("{:.2}", period_per_second / 1e9)
        } else {
            format!("{period_per_second:.0}")
        }
    };
    let recorded_seconds = units::seconds(query.summary().duration()).max(0.001);
    let recent_seconds = recorded_seconds.min(RECENT_SECONDS as f64);
    let shown_seconds = (screen_width / 3).min(HISTORY_SECONDS);
    let highest = query.rows().iter().flat_map(|row| &row.timeline).copied().max().unwrap_or(0);
    let keys = query.level().keys();

    let mut table = Table::default();
    table.add_column(if is_clock { "cores" } else { "per s" }, ColumnKind::Number);
    table.add_column("1 min", ColumnKind::Number);
    table.add_column(format!("last {shown_seconds} s"), ColumnKind::FixedText);
    let has_counters = query.level() == Level::Workloads && !query.counters().is_empty();
    for title in ["throttled", "cpu psi", "memory"].into_iter().filter(|_| has_counters) {
        table.add_column(title, ColumnKind::Number);
    }
    key_columns::add_columns(&mut table, keys);
    for row in rows {
        let mut cells = vec![
            format_rate(recent_period(row) as f64 / recent_seconds),
            format_rate(row.rate(query.summary(), EventIndex(0)).unwrap_or(0.0) * 1e9),
            sparkline(&row.timeline[HISTORY_SECONDS - shown_seconds..], highest),
        ];
        if has_counters {
            let mut counters = query.counters().iter();
            let counters = counters.find(|it| !it.is_host && it.values == row.values);
            let known = counters.map(counter_cells).unwrap_or_default();
            cells.extend(known.map(|cell| cell.unwrap_or(ABSENT.into())));
        }
        cells.extend(key_columns::cells(keys, &row.values));
        table.add_row(cells);
    }
    table
}

/// Returns a workload's throttling and CPU pressure over the minute, and its latest memory.
fn counter_cells(row: &StatsRow) -> [Option<String>; 3] {
    let seconds = row.seconds();
    [
        throttled_share(&row.totals).map(percent),
        row.totals.get(Counter::CpuPressure).map(|pressure| percent(pressure / seconds)),
        size(&row.totals, Counter::Memory),
    ]
}
