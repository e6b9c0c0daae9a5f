//! What `nsrecord top` shows, and what its keys do. It runs the same query as `report`, once a second.

use super::grid::{Align, Grid, shorten, sparkline};
use super::{ABSENT, Zone, cells, missing, titles};
use crate::clock::SECOND;
use crate::error::Result;
use crate::query::{self, Buckets, Filter, Findings, Inputs, Key, Row, Tabulator, Value, Window};
use crate::text;

pub const HISTORY_SECONDS: usize = 60;
/// Rows are ranked by this many of the last seconds.
const RECENT_SECONDS: usize = 3;
const LEVELS: [(&str, &[Key]); 3] = [
    ("workloads", &[Key::Workload]),
    ("processes", &[Key::Pid, Key::Comm]),
    ("functions", &[Key::Sym, Key::Address, Key::Dso]),
];
const FUNCTIONS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Move(isize),
    /// From a workload to its processes, and from a process to its functions.
    Descend,
    /// Straight to the selected row's functions.
    Functions,
    Ascend,
    Pause,
}

#[derive(Default)]
pub struct Top {
    filter: Filter,
    level: usize,
    /// The levels above, each with the values of the row that was chosen there.
    trail: Vec<(usize, Vec<Value>)>,
    /// The cursor stays on its row while the ranking changes. Until it is moved, it stays at the top.
    selected: Option<Vec<Value>>,
    /// The end of the window while paused.
    paused_at: Option<i64>,
    end: i64,
    rows: Vec<Row>,
    findings: Findings,
}

fn recent(row: &Row) -> u64 {
    row.timeline.iter().rev().take(RECENT_SECONDS).sum()
}

impl Top {
    pub fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    pub fn is_paused(&self) -> bool {
        self.paused_at.is_some()
    }

    /// Shows the last minute of `inputs`.
    pub fn refresh(&mut self, inputs: &Inputs) -> Result<()> {
        self.end = self
            .paused_at
            .unwrap_or(inputs.span().map_or(0, |span| span.1).min(self.filter.window.until));
        let buckets = Buckets {
            start: self.end - (HISTORY_SECONDS as u64 * SECOND) as i64,
            step: SECOND,
            count: HISTORY_SECONDS,
        };
        let exact = self
            .trail
            .iter()
            .flat_map(|(level, values)| {
                LEVELS[*level].1.iter().copied().zip(values.iter().cloned())
            })
            .collect();
        let filter = Filter {
            window: Window { since: buckets.start.max(self.filter.window.since), until: self.end },
            exact,
            ..self.filter.clone()
        };
        let mut tabulator = Tabulator::new(LEVELS[self.level].1, Some(buckets));
        self.findings = query::scan(inputs, &filter, &mut tabulator)?;
        self.rows = tabulator
            .finish(self.findings.events.len())
            .into_iter()
            .next()
            .map(|table| table.rows)
            .unwrap_or_default();
        self.rows.sort_by_key(|row| std::cmp::Reverse(recent(row)));
        Ok(())
    }

    fn cursor(&self) -> usize {
        self.rows.iter().position(|row| Some(&row.values) == self.selected.as_ref()).unwrap_or(0)
    }

    /// Gives whether the rows must be refreshed.
    pub fn act(&mut self, action: Action) -> bool {
        match action {
            Action::Move(by) => {
                let to =
                    self.cursor().saturating_add_signed(by).min(self.rows.len().saturating_sub(1));
                self.selected = self.rows.get(to).map(|row| row.values.clone());
                return false;
            }
            Action::Descend | Action::Functions => {
                let Some(row) = self.rows.get(self.cursor()).filter(|_| self.level < FUNCTIONS)
                else {
                    return false;
                };
                self.trail.push((self.level, row.values.clone()));
                (self.level, self.selected) =
                    (if action == Action::Descend { self.level + 1 } else { FUNCTIONS }, None);
            }
            Action::Ascend => {
                let Some((level, values)) = self.trail.pop() else { return false };
                (self.level, self.selected) = (level, Some(values));
            }
            Action::Pause => self.paused_at = self.paused_at.xor(Some(self.end)),
        }
        true
    }

    fn grid(&self, rows: &[Row], width: usize) -> Grid {
        let is_clock = self.findings.events.first().is_none_or(|event| event.is_clock);
        let seconds = (self.findings.duration() as f64 / 1e9).max(0.001);
        let rate = |period: u64, seconds: f64| {
            if is_clock {
                format!("{:.2}", period as f64 / 1e9 / seconds)
            } else {
                format!("{:.0}", period as f64 / seconds)
            }
        };
        let marks = (width / 3).min(HISTORY_SECONDS);
        let mut grid = Grid::default();
        grid.column(if is_clock { "cores" } else { "per s" }, Align::Right);
        grid.column("1 min", Align::Right);
        grid.column(format!("last {marks} s"), Align::Fixed);
        titles(LEVELS[self.level].1).for_each(|key| grid.column(key.name(), Align::Left));
        let highest = self.rows.iter().flat_map(|row| &row.timeline).copied().max().unwrap_or(0);
        for row in rows {
            let numbers = [
                rate(recent(row), seconds.min(RECENT_SECONDS as f64)),
                rate(row.period, seconds),
                sparkline(&row.timeline[HISTORY_SECONDS - marks..], highest),
            ];
            grid.row(numbers.into_iter().chain(cells(LEVELS[self.level].1, &row.values)));
        }
        grid
    }

    /// The screen's lines, each with whether it stands out.
    pub fn lines(&self, zone: &Zone, width: usize, height: usize) -> Vec<(String, bool)> {
        let event = self.findings.events.first().map_or("waiting for samples", |event| &event.name);
        let state = if self.is_paused() { "  PAUSED" } else { "" };
        let trail: String = self
            .trail
            .iter()
            .map(|(_, values)| {
                values
                    .iter()
                    .map(|value| value.as_deref().unwrap_or(ABSENT))
                    .collect::<Vec<_>>()
                    .join(" ")
                    + " > "
            })
            .collect();
        let mut lines = vec![
            format!(
                "nsrecord top  {}  {event}  {} lost{state}",
                zone.format(self.end, "%T"),
                text::count(self.findings.lost_samples())
            ),
            format!("{trail}{}", LEVELS[self.level].0),
        ];
        lines.extend(missing::lines(&self.findings, zone, 1).into_iter().take(2));
        let mut lines: Vec<(String, bool)> =
            lines.into_iter().map(|line| (text::printable(&line).into_owned(), false)).collect();
        let (room, cursor) = (height.saturating_sub(lines.len() + 2).max(1), self.cursor());
        let first = cursor.saturating_sub(room - 1);
        let grid = self
            .grid(&self.rows[first.min(self.rows.len())..self.rows.len().min(first + room)], width);
        let marked = |(index, line): (usize, String)| {
            let is_selected = index == cursor - first + 1;
            (format!("{}{line}", if is_selected { ">" } else { " " }), is_selected)
        };
        lines.extend(grid.lines(Some(width.saturating_sub(1))).enumerate().map(marked));
        lines.resize(height.saturating_sub(1), Default::default());
        lines.push((
            "q quit  ↑↓ select  Enter open  f functions  Esc back  Space pause".into(),
            false,
        ));
        lines.into_iter().map(|(line, stands_out)| (shorten(&line, width), stands_out)).collect()
    }
}
