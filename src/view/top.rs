//! The screen of `nsrecord top`: [`render`] draws a [`TopQuery`] with ratatui.

use super::key_columns::KeyColumns;
use super::stats::{percent, size, throttled_share};
use super::table::{shorten, sparkline};
use super::{ABSENT, Zone, losses};
use crate::model::Counter;
use crate::query::stats::StatsRow;
use crate::query::top::{HISTORY_STEPS, Level, Playback, TopQuery};
use crate::query::{ReportRow, SortKeys};
use crate::reader::EventIndex;
use crate::util::{text, units};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::Line;
use ratatui::widgets::{Block, Clear, Padding, Paragraph, Row, Table, TableState};
use unicode_width::UnicodeWidthStr;

const KEY_LINE: &str = "q quit  ? help  ↑↓ select  Enter open  Esc back  ←→ time  Space pause";
const HELP: [&str; 14] = [
    "↑ ↓        Select a row",
    "Enter      Open a workload or a process",
    "f          Go straight to its functions",
    "Esc        Go back",
    "← →        Go 3 s back or on; with Shift, a minute",
    "[ ]        Go an hour back or on",
    "z          Go to the present, and follow it",
    "Space      Pause, or play",
    "q          Quit",
    "",
    "cores      CPUs kept busy in the last 3 s",
    "avg        The same over the minute that is shown",
    "throttled  Share of periods at the CPU limit",
    "psi        Share of time under pressure",
];
/// How many lines about losses and gaps may take the place of rows.
const MAX_LOSS_LINES: usize = 2;
/// The widths of a screen from which on it has columns for counters, and for all kinds of pressure.
const MIN_WIDTH_FOR_COUNTERS: u16 = 72;
const MIN_WIDTH_FOR_ALL_PRESSURES: u16 = 100;
const COLUMN_SPACING: u16 = 2;
const PRESSURES: [(Counter, &str); 3] =
    [(Counter::CpuPressure, "cpu"), (Counter::MemoryPressure, "mem"), (Counter::IoPressure, "io")];

/// What is on the screen beside the query's results.
#[derive(Default)]
pub struct ScreenState {
    pub shows_help: bool,
    pub has_color: bool,
    /// The first row that is visible.
    scroll: usize,
}

/// Draws the screen: a heading, as many rows as fit, and the keys.
pub fn render(frame: &mut Frame<'_>, query: &TopQuery, zone: &Zone, state: &mut ScreenState) {
    let lines = heading(query, zone);
    let heights =
        [Constraint::Length(lines.len() as u16), Constraint::Fill(1), Constraint::Length(1)];
    let [heading_area, table_area, keys_area] = Layout::vertical(heights).areas(frame.area());
    let lines: Vec<Line<'_>> = lines.iter().map(|line| text::printable(line).into()).collect();
    frame.render_widget(Paragraph::new(lines), heading_area);
    render_table(frame, query, table_area, state);
    frame.render_widget(Line::from(KEY_LINE), keys_area);
    if state.shows_help {
        let width = HELP.iter().map(|line| line.width()).max().unwrap_or(0) as u16 + 4;
        let area = frame
            .area()
            .centered(Constraint::Length(width), Constraint::Length(HELP.len() as u16 + 2));
        let block = Block::bordered().title(" Help ").padding(Padding::horizontal(1));
        frame.render_widget(Clear, area);
        frame.render_widget(Paragraph::new(HELP.join("\n")).block(block), area);
    }
}

/// Returns the lines above the table: the status, the host, the opened rows, and any losses.
fn heading(query: &TopQuery, zone: &Zone) -> Vec<String> {
    let summary = query.summary();
    let (time_pattern, playback) = match query.playback() {
        Playback::Following => ("%T", ""),
        Playback::Paused => ("%F %T", "  PAUSED"),
        Playback::Playing => ("%F %T", "  REPLAY"),
    };
    let time = zone.format(query.end(), time_pattern);
    let event = summary.events.first().map_or("no samples", |event| &event.name);
    let lost = units::count(summary.lost_samples());
    let status = format!("nsrecord top  {time}  {event}  {lost} lost{playback}");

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

    let mut lines = vec![status];
    lines.extend(query.host().map(host_line));
    lines.push(path);
    let max_gaps = 1;
    lines.extend(losses::lines(summary, zone, max_gaps).into_iter().take(MAX_LOSS_LINES));
    lines
}

/// Returns the host's latest CPU use, memory and pressure, as far as they are known.
fn host_line(host: &StatsRow) -> String {
    let totals = &host.totals;
    let mut parts = vec![String::from("host")];
    if let Some(seconds) = totals.get(Counter::CpuTime) {
        let cpus = totals.get(Counter::CpuLimit).map(|cpus| format!(" of {cpus:.0}"));
        parts.push(format!("{:.2}{} cores", seconds / host.seconds(), cpus.unwrap_or_default()));
    }
    if let Some(memory) = size(totals, Counter::Memory) {
        let limit = size(totals, Counter::MemoryLimit).map(|limit| format!(" of {limit}"));
        parts.push(memory + &limit.unwrap_or_default());
    }
    let known = |(counter, name)| Some(format!(" {name} {}", pressure(host, counter)?));
    let pressures: String = PRESSURES.into_iter().filter_map(known).collect();
    parts.extend((!pressures.is_empty()).then(|| format!("psi{pressures}")));
    parts.join("  ")
}

fn pressure(row: &StatsRow, counter: Counter) -> Option<String> {
    Some(percent(row.totals.get(counter)? / row.seconds()))
}

/// A column of numbers or sparklines, with a cell for each visible row.
struct Column {
    title: String,
    cells: Vec<String>,
}

/// Returns the columns that stand before the keys.
fn weight_columns(query: &TopQuery, rows: &[ReportRow], width: u16) -> Vec<Column> {
    let is_clock = query.summary().events.first().is_none_or(|event| event.is_clock);
    let format_rate =
        |rate: f64| if is_clock { format!("{rate:.2}") } else { format!("{:.0}", rate * 1e9) };
    let mut columns = Vec::new();
    let mut add = |title: &str, cell: &dyn Fn(&ReportRow) -> Option<String>| {
        let cells = rows.iter().map(|row| cell(row).unwrap_or(ABSENT.into())).collect();
        columns.push(Column { title: title.into(), cells });
    };
    add(if is_clock { "cores" } else { "per s" }, &|row| Some(format_rate(query.recent_rate(row))));
    add("avg", &|row| row.rate(query.summary(), EventIndex(0)).map(format_rate));

    // All sparklines have the same scale.
    let steps = usize::from(width / 5).min(HISTORY_STEPS);
    let highest = query.rows().iter().map(ReportRow::highest_step).max().unwrap_or(0);
    let title = match query.step().as_secs() * steps as u64 {
        seconds @ ..120 => format!("last {seconds} s"),
        seconds => format!("last {} min", seconds / 60),
    };
    add(&title, &|row| Some(sparkline(&row.timeline[HISTORY_STEPS - steps..], highest)));

    if query.level() == Level::Workloads && query.has_counters() && width >= MIN_WIDTH_FOR_COUNTERS
    {
        add("throttled", &|row| throttled_share(&query.counters_of(row)?.totals).map(percent));
        let count = if width >= MIN_WIDTH_FOR_ALL_PRESSURES { PRESSURES.len() } else { 1 };
        for &(counter, name) in &PRESSURES[..count] {
            add(&format!("{name} psi"), &|row| pressure(query.counters_of(row)?, counter));
        }
        add("memory", &|row| size(&query.counters_of(row)?.totals, Counter::Memory));
    }
    columns
}

fn render_table(frame: &mut Frame<'_>, query: &TopQuery, area: Rect, state: &mut ScreenState) {
    // Only the visible rows are formatted. They scroll just enough to show the cursor.
    let (cursor, height) = (query.cursor(), usize::from(area.height).saturating_sub(1).max(1));
    state.scroll = state.scroll.clamp(cursor.saturating_sub(height - 1), cursor);
    let rows = &query.rows()[state.scroll..query.rows().len().min(state.scroll + height)];

    let columns = weight_columns(query, rows, area.width);
    let width_of = |column: &Column| {
        column.cells.iter().map(|cell| cell.width()).fold(column.title.width(), usize::max)
    };
    let mut widths: Vec<u16> = columns.iter().map(|column| width_of(column) as u16).collect();
    let keys = SortKeys::from(query.level().keys());
    let key_columns = KeyColumns::new(&keys);
    let used: u16 = widths.iter().map(|width| width + COLUMN_SPACING).sum();
    let rest = area.width.saturating_sub(used + 1);
    let key_widths = match query.level() {
        Level::Workloads => vec![rest],
        Level::Processes => vec![7, rest.saturating_sub(7 + COLUMN_SPACING)],
        Level::Functions => vec![rest - rest / 3, (rest / 3).saturating_sub(COLUMN_SPACING)],
    };
    widths.extend(&key_widths);

    let number = |cell: &String| Line::from(cell.clone()).right_aligned();
    let titles = columns
        .iter()
        .map(|column| number(&column.title))
        .chain(key_columns.titles().map(Line::from));
    let to_row = |(index, row): (usize, &ReportRow)| {
        let names = key_columns.cells(&row.values).into_iter().zip(&key_widths);
        let names =
            names.map(|(name, &width)| Line::from(shorten(&text::printable(&name), width.into())));
        Row::new(columns.iter().map(|column| number(&column.cells[index])).chain(names))
    };
    let styled = |style: Style| if state.has_color { style } else { Style::new() };
    let table = Table::new(rows.iter().enumerate().map(to_row), widths)
        .header(Row::new(titles).style(styled(Style::new().bold())))
        .column_spacing(COLUMN_SPACING)
        .highlight_symbol(">")
        .row_highlight_style(styled(Style::new().reversed()));
    let mut selection = TableState::new().with_selected(cursor - state.scroll);
    frame.render_stateful_widget(table, area, &mut selection);
}

/// Each test compares screens of the golden recording with a file in `tests/snapshots`.
/// `NSRECORD_UPDATE_TRANSCRIPTS=1` writes those anew.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::query::top::Action;
    use crate::query::{Filter, TimeWindow};
    use crate::reader::Inputs;
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use std::time::Duration;

    const TESTS_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");

    fn golden() -> Inputs {
        Inputs::open(&[format!("{TESTS_DIR}/golden/v1-waits.bin").into()]).unwrap()
    }

    fn screen(query: &TopQuery, width: u16, height: u16, shows_help: bool) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        let mut state = ScreenState { shows_help, ..ScreenState::default() };
        let zone = Zone(jiff::tz::TimeZone::UTC);
        terminal.draw(|frame| render(frame, query, &zone, &mut state)).unwrap();
        terminal.backend().to_string()
    }

    /// Returns the first screen, and the one after each of `actions`.
    fn screens(filter: Filter, actions: &[Action], width: u16) -> String {
        let inputs = golden();
        let mut query = TopQuery::new(filter);
        query.refresh(&inputs).unwrap();
        let mut screens = screen(&query, width, 12, false);
        for &action in actions {
            query.apply(action);
            query.refresh(&inputs).unwrap();
            screens += &format!("{action:?}\n{}", screen(&query, width, 12, false));
        }
        screens
    }

    fn assert_snapshot(name: &str, actual: &str) {
        let path = format!("{TESTS_DIR}/snapshots/top-{name}.txt");
        if std::env::var_os("NSRECORD_UPDATE_TRANSCRIPTS").is_some() {
            std::fs::write(&path, actual).unwrap();
        }
        assert!(std::fs::read_to_string(&path).unwrap() == actual, "{path} differs:\n{actual}");
    }

    #[test]
    fn a_workload_opens_to_its_processes_and_functions() {
        let actions = [Action::Move(1), Action::Open, Action::Open, Action::Back];
        assert_snapshot("levels", &screens(Filter::default(), &actions, 110));
    }

    #[test]
    fn a_replay_starts_at_the_window_and_steps_through_it() {
        let since = golden().span().unwrap().from;
        let filter =
            Filter { window: TimeWindow { since, ..TimeWindow::default() }, ..Filter::default() };
        let step = Duration::from_secs(3);
        let actions = [Action::Later(step), Action::Earlier(step), Action::Follow];
        assert_snapshot("replay", &screens(filter, &actions, 80));
    }

    #[test]
    fn help_covers_the_table_and_no_size_is_too_small() {
        let mut query = TopQuery::new(Filter::default());
        query.refresh(&golden()).unwrap();
        assert_snapshot("help", &screen(&query, 80, 20, true));
        for size in 1..12 {
            assert_eq!(screen(&query, size * size, size, true).lines().count(), usize::from(size));
        }
    }
}
