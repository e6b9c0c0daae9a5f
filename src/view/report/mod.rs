//! The output of `nsrecord report`: a [`Report`] has one table for each event.
//!
//! `text` renders it for people, and `data` as JSON and CSV.

mod data;
mod text;

pub use data::{write_csv, write_json};
pub use text::write_text;

use crate::query::{EventTable, Key, ReportRow, RowOptions, TimeBuckets};
use crate::reader::{EventIndex, EventSummary, ScanSummary};

/// The columns that `-s` asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Columns {
    pub keys: Vec<Key>,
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
}

/// One event of a report, with its rows.
#[derive(Clone, Copy)]
struct Section<'a> {
    event: &'a EventSummary,
    table: &'a EventTable,
    index: EventIndex,
    summary: &'a ScanSummary,
}

impl<'a> Report<'a> {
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
