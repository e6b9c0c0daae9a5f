//! [`TopQuery`], the query of `nsrecord top`, and how the user's [`Action`]s change it.
//!
//! It is the query of `report --timeline` over the last minute, run once a second. The user moves
//! through three [`Level`]s, and each row that is opened becomes a filter for the next level.

use super::filter::ExactValue;
use super::stats::StatsRow;
use super::{
    Filter, Grouping, Key, KeyValue, ReportRow, RowOptions, StackDetail, TimeBuckets, TimeWindow,
    aggregate_with_counters, tabulate,
};
use crate::error::Result;
use crate::model::UnixNs;
use crate::reader::{Inputs, ScanSummary};
use std::cmp::Reverse;
use std::time::Duration;

/// How far back the query goes. Each row's timeline has one bucket for each of these seconds.
pub const HISTORY_SECONDS: usize = 60;
/// Rows are ranked by this many of the last seconds.
pub const RECENT_SECONDS: usize = 3;

/// What the rows stand for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    #[default]
    Workloads,
    Processes,
    Functions,
}

impl Level {
    /// Returns the keys that its rows are grouped by.
    pub fn keys(self) -> &'static [Key] {
        match self {
            Self::Workloads => &[Key::Workload],
            Self::Processes => &[Key::Pid, Key::Comm],
            Self::Functions => &[Key::Sym, Key::Address, Key::Dso],
        }
    }
}

/// What a key press asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Moves the cursor down by this many rows, or up if it is negative.
    Move(isize),
    /// Opens the row at the cursor: a workload shows its processes, and a process its functions.
    Open,
    /// Opens the row at the cursor, and goes straight to its functions.
    OpenFunctions,
    /// Returns to the row that was opened last.
    Back,
    TogglePause,
}

/// A row that the user has opened.
pub struct Breadcrumb {
    pub level: Level,
    /// The row's value for each of the level's keys.
    pub values: Vec<KeyValue>,
}

/// Where the user is in `top`, and the rows that were last found for that place.
#[derive(Default)]
pub struct TopQuery {
    /// The filter from the command line.
    filter: Filter,
    level: Level,
    /// The rows that led to this level, outermost first.
    breadcrumbs: Vec<Breadcrumb>,
    /// The values of the row at the cursor, so that the cursor follows it when the ranking changes.
    /// Until the cursor is moved this is `None`, and the cursor stays at the top.
    selected: Option<Vec<KeyValue>>,
    is_paused: bool,
    /// The end of the minute that is shown.
    end: UnixNs,
    /// The rows of the first event.
    rows: Vec<ReportRow>,
    /// The counters of the workloads in that minute.
    counters: Vec<StatsRow>,
    summary: ScanSummary,
}

/// Returns a row's period in the last [`RECENT_SECONDS`].
pub fn recent_period(row: &ReportRow) -> u64 {
    row.timeline.iter().rev().take(RECENT_SECONDS).sum()
}

impl TopQuery {
    /// Creates it at the level of workloads. It has no rows before [`Self::refresh`].
    pub fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// Runs the query on the last minute of `inputs`, or while paused, on the same minute again.
    pub fn refresh(&mut self, inputs: &Inputs) -> Result<()> {
        if !self.is_paused {
            let inputs_end = self.filter.span_of(inputs).map_or(UnixNs(0), |span| span.to);
            self.end = inputs_end.min(self.filter.window.until);
        }
        let start = self.end - Duration::from_secs(HISTORY_SECONDS as u64);
        let filter = Filter {
            window: TimeWindow { since: start.max(self.filter.window.since), until: self.end },
            exact_values: self.opened_values(),
            ..self.filter.clone()
        };
        let grouping = Grouping {
            buckets: Some(TimeBuckets::new(start, Duration::from_secs(1), HISTORY_SECONDS)),
            ..Grouping::new(self.level.keys(), StackDetail::Leaf)
        };
        let (aggregated, counters) = aggregate_with_counters(inputs, &filter, grouping)?;
        self.counters = counters;
        let tables = tabulate(&aggregated.profile, RowOptions::default());
        self.rows = tables.into_iter().next().unwrap_or_default().rows;
        self.rows.sort_by_key(|row| Reverse(recent_period(row)));
        self.summary = aggregated.summary;
        Ok(())
    }

    /// Returns the values that a task must have to be in all the rows that were opened.
    fn opened_values(&self) -> Vec<ExactValue> {
        let mut exact_values = Vec::new();
        for Breadcrumb { level, values } in &self.breadcrumbs {
            for (&key, value) in level.keys().iter().zip(values) {
                exact_values.push(ExactValue { key, value: value.clone() });
            }
        }
        exact_values
    }

    /// Carries out an action, and returns whether the rows need a [`Self::refresh`].
    pub fn apply(&mut self, action: Action) -> bool {
        match action {
            Action::Move(distance) => {
                let last = self.rows.len().saturating_sub(1);
                let cursor = self.cursor().saturating_add_signed(distance).min(last);
                self.selected = self.rows.get(cursor).map(|row| row.values.clone());
                false
            }
            Action::Open if self.level == Level::Workloads => self.open(Level::Processes),
            Action::Open | Action::OpenFunctions => self.open(Level::Functions),
            Action::Back => {
                let Some(breadcrumb) = self.breadcrumbs.pop() else { return false };
                self.level = breadcrumb.level;
                self.selected = Some(breadcrumb.values);
                true
            }
            Action::TogglePause => {
                self.is_paused = !self.is_paused;
                true
            }
        }
    }

    /// Opens the row at the cursor at `level`. Returns false if there is nothing to open.
    fn open(&mut self, level: Level) -> bool {
        let Some(row) = self.rows.get(self.cursor()) else { return false };
        if self.level == Level::Functions {
            return false;
        }
        self.breadcrumbs.push(Breadcrumb { level: self.level, values: row.values.clone() });
        self.level = level;
        self.selected = None;
        true
    }

    /// Returns the position of the cursor in [`Self::rows`].
    pub fn cursor(&self) -> usize {
        self.rows.iter().position(|row| Some(&row.values) == self.selected.as_ref()).unwrap_or(0)
    }

    /// Returns the rows, the busiest in the last [`RECENT_SECONDS`] first.
    pub fn rows(&self) -> &[ReportRow] {
        &self.rows
    }

    /// Returns the counters of the minute, by workload. The first may be the host's.
    pub fn counters(&self) -> &[StatsRow] {
        &self.counters
    }

    /// Returns what the rows stand for.
    pub fn level(&self) -> Level {
        self.level
    }

    /// Returns the rows that led to this level, outermost first.
    pub fn breadcrumbs(&self) -> &[Breadcrumb] {
        &self.breadcrumbs
    }

    /// Returns whether the minute that is shown stands still.
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Returns the end of the minute that is shown.
    pub fn end(&self) -> UnixNs {
        self.end
    }

    /// Returns the events, losses and gaps of that minute.
    pub fn summary(&self) -> &ScanSummary {
        &self.summary
    }
}
