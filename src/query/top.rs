//! [`TopQuery`], the query of `nsrecord top`, and how the user's [`Action`]s change it.
//!
//! It is the query of `report --timeline` over the last minute, run once a second. The user moves
//! through three [`Level`]s, and each row that is opened becomes a filter for the next level.

use super::filter::ExactValue;
use super::stats::{StatsCollector, StatsRow};
use super::{
    Filter, Grouping, Key, KeyValue, ReportRow, RowOptions, StackDetail, TimeBuckets, TimeWindow,
    aggregate_with_counters, scan, tabulate,
};
use crate::error::Result;
use crate::model::{TimeSpan, UnixNs, nanos};
use crate::reader::{Inputs, ScanSummary};
use std::cmp::Reverse;
use std::time::Duration;

/// How many steps each row's timeline has. A step is a second, unless the data is coarser.
pub const HISTORY_STEPS: usize = 60;
/// Rows are ranked by this much of the latest time, or by one step if that is longer.
pub const RECENT_TIME: Duration = Duration::from_secs(3);
/// The host's counters are those of this much of the latest time.
const HOST_TIME: Duration = Duration::from_secs(10);

/// How the time that is shown moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Playback {
    /// It is the end of the recording.
    #[default]
    Following,
    Paused,
    /// It moves on by a step at each [`Action::Tick`], until it reaches the end.
    Playing,
}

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
    /// Pauses at an earlier or a later time.
    Earlier(Duration),
    Later(Duration),
    /// Goes to the end of the recording, and stays there.
    Follow,
    /// A second has passed.
    Tick,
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
    playback: Playback,
    step: Duration,
    /// The end of the minute that is shown.
    end: UnixNs,
    /// The rows of the first event.
    rows: Vec<ReportRow>,
    /// The counters of the workloads in that minute.
    counters: Vec<StatsRow>,
    host: Option<StatsRow>,
    summary: ScanSummary,
}

impl TopQuery {
    /// Creates it at the level of workloads. It has no rows before [`Self::refresh`].
    ///
    /// If the filter's window has a start, it is paused there, and can go back beyond it.
    pub fn new(mut filter: Filter) -> Self {
        let since = std::mem::replace(&mut filter.window.since, UnixNs::MIN);
        let playback = if since == UnixNs::MIN { Playback::Following } else { Playback::Paused };
        Self { filter, playback, end: since + RECENT_TIME, ..Self::default() }
    }

    /// Runs the query on the minute of `inputs` that is to be shown.
    pub fn refresh(&mut self, inputs: &Inputs) -> Result<()> {
        let recorded = self.filter.span_of(inputs).unwrap_or_default();
        let last = recorded.to.min(self.filter.window.until);
        if self.playback == Playback::Playing && self.end >= last {
            self.playback = Playback::Following;
        }
        self.end = match self.playback {
            Playback::Following => last,
            _ => self.end.max(recorded.from + RECENT_TIME).min(last),
        };
        let last_instant = TimeSpan::new(self.end - Duration::from_nanos(1), self.end);
        let resolution = self.filter.resolution(inputs, last_instant);
        self.step = resolution.max(Duration::from_secs(1));
        self.end = self.end.round_up_to(resolution);
        let start = self.end - self.step * HISTORY_STEPS as u32;
        let filter = Filter {
            window: TimeWindow { since: start, until: self.end },
            exact_values: self.opened_values(),
            ..self.filter.clone()
        };
        let grouping = Grouping {
            buckets: Some(TimeBuckets::new(start, self.step, HISTORY_STEPS)),
            ..Grouping::new(self.level.keys(), StackDetail::Leaf)
        };
        let (aggregated, counters) = aggregate_with_counters(inputs, &filter, grouping)?;
        self.counters = counters;
        let tables = tabulate(&aggregated.profile, RowOptions::default());
        let mut rows = tables.into_iter().next().unwrap_or_default().rows;
        rows.sort_by_key(|row| Reverse(self.recent_period(row)));
        self.rows = rows;
        self.summary = aggregated.summary;
        self.host = self.read_host(inputs)?;
        Ok(())
    }

    /// Returns the latest counters of the whole host, whatever tasks the filter selects.
    fn read_host(&self, inputs: &Inputs) -> Result<Option<StatsRow>> {
        let length =
            HOST_TIME.max(self.step).max(self.summary.stats_interval.unwrap_or_default() * 2);
        let filter =
            self.filter.of_whole_hosts(TimeWindow { since: self.end - length, until: self.end });
        let mut collector = StatsCollector::new(&filter, &[Key::Workload], None);
        scan(inputs, &filter, &mut collector)?;
        Ok(collector.finish().into_iter().find(|row| row.is_host))
    }

    fn recent_steps(&self) -> u32 {
        (RECENT_TIME.div_duration_f64(self.step) as u32).max(1)
    }

    fn recent_period(&self, row: &ReportRow) -> u64 {
        row.timeline.iter().rev().take(self.recent_steps() as usize).sum()
    }

    /// Returns a row's period for each nanosecond of the [`RECENT_TIME`].
    pub fn recent_rate(&self, row: &ReportRow) -> f64 {
        let length = self.summary.duration().min(self.step * self.recent_steps());
        self.recent_period(row) as f64 / nanos(length).max(1) as f64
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
                let is_paused = self.playback == Playback::Paused;
                self.playback = if is_paused { Playback::Playing } else { Playback::Paused };
                true
            }
            Action::Earlier(length) => self.pause_at(self.end - length.max(self.step)),
            Action::Later(length) => self.pause_at(self.end + length.max(self.step)),
            Action::Follow => {
                self.playback = Playback::Following;
                true
            }
            Action::Tick if self.playback == Playback::Playing => {
                self.end = self.end + self.step;
                true
            }
            Action::Tick => self.playback == Playback::Following,
        }
    }

    fn pause_at(&mut self, end: UnixNs) -> bool {
        self.playback = Playback::Paused;
        self.end = end;
        true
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

    /// Returns the rows, the busiest in the [`RECENT_TIME`] first.
    pub fn rows(&self) -> &[ReportRow] {
        &self.rows
    }

    /// Returns whether any workload has counters in the minute.
    pub fn has_counters(&self) -> bool {
        !self.counters.is_empty()
    }

    /// Returns the counters of a row's workload in the minute.
    pub fn counters_of(&self, row: &ReportRow) -> Option<&StatsRow> {
        self.counters.iter().find(|it| !it.is_host && it.values == row.values)
    }

    /// Returns the host's latest counters.
    pub fn host(&self) -> Option<&StatsRow> {
        self.host.as_ref()
    }

    /// Returns the length of a step of the rows' timelines.
    pub fn step(&self) -> Duration {
        self.step
    }

    /// Returns what the rows stand for.
    pub fn level(&self) -> Level {
        self.level
    }

    /// Returns the rows that led to this level, outermost first.
    pub fn breadcrumbs(&self) -> &[Breadcrumb] {
        &self.breadcrumbs
    }

    /// Returns how the minute that is shown moves.
    pub fn playback(&self) -> Playback {
        self.playback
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
