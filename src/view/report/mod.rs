//! The output of `nsrecord report`: a [`Report`] has one table for each event.
//!
//! `text` renders it for people, and `data` as JSON and CSV.

mod data;
mod text;

pub(super) use data::TimeAxisJson;
pub use data::{write_csv, write_json};
pub use text::write_text;

use crate::query::{BusyWaits, EventTable, ReportRow, RowOptions, SortKeys, TimeBuckets, Weight};
use crate::reader::{EventIndex, EventSummary, ScanSummary};

/// The columns that `-s` asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Columns {
    pub keys: SortKeys,
    /// Whether text has the column of sample counts. JSON and CSV always do.
    pub samples: bool,
    /// Whether text has the column of summed periods. JSON and CSV always do.
    pub period: bool,
}

/// The rows of a query, with what is needed to show them.
pub struct Report<'a> {
    pub columns: &'a Columns,
    /// What the rows were made with.
    pub options: RowOptions,
    /// The time axis of the rows' timelines, if they have any.
    pub buckets: Option<TimeBuckets>,
    pub summary: &'a ScanSummary,
    /// One for each event of the summary.
    pub tables: &'a [EventTable],
    /// It is there for a report of waits only.
    pub busy_waits: Option<&'a BusyWaits>,
    /// Whether the user has set the limit that rows were omitted for.
    pub has_own_limit: bool,
    /// Whether even a terminal gets whole call trees.
    pub shows_all: bool,
    /// Whether a terminal gets each row's callees, and not its callers.
    pub is_top_down: bool,
}

/// One event of a report, with its rows.
#[derive(Clone, Copy)]
struct Section<'a> {
    event: &'a EventSummary,
    table: &'a EventTable,
    index: EventIndex,
    summary: &'a ScanSummary,
}

/// Returns a period of nanoseconds in seconds.
fn seconds(period: u64) -> f64 {
    period as f64 / 1e9
}

/// Returns two standard deviations of an estimate of waiting, in seconds. It takes the waits for
/// independent and of equal weight. They are drawn more evenly than that, so it is mostly too high.
fn error_seconds(weight: Weight) -> f64 {
    (2.0 * seconds(weight.period) / (weight.samples.max(1) as f64).sqrt() * 1000.0).round() / 1000.0
}

impl<'a> Report<'a> {
    /// Returns the part of a row's own waits that is idle, or a sleep.
    fn idle_period(&self, row: &ReportRow) -> u64 {
        let busy = self.busy_waits.map_or(0, |busy| busy.of_row(&row.values));
        row.self_weight.period.saturating_sub(busy)
    }

    fn sections(&self) -> impl Iterator<Item = Section<'a>> {
        let summary = self.summary;
        (0..).zip(&summary.events).zip(self.tables).map(move |((index, event), table)| Section {
            event,
            table,
            index: EventIndex(index),
            summary,
        })
    }
}

impl Section<'_> {
    /// Returns `period` as a percentage of the event's.
    fn percent(self, period: u64) -> f64 {
        crate::util::units::percent(period, self.table.period)
    }

    /// Returns whether its periods are CPU time, and some time was recorded to divide them by.
    fn has_cores(self) -> bool {
        let mut hosts = self.summary.hosts.keys();
        self.event.is_clock && hosts.any(|host| self.summary.rate(host, self.index, 0).is_some())
    }

    /// Returns how many CPUs a row of a clock event kept busy, on average over the recorded time.
    fn cores(self, row: &ReportRow) -> Option<f64> {
        if self.has_cores() { row.rate(self.summary, self.index) } else { None }
    }
}
