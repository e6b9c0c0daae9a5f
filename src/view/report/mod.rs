//! The output of `nsrecord report`: a [`Report`] has one table for each event.
//!
//! `text` renders it for people, and `data` as JSON and CSV.

mod data;
mod text;

pub use data::{write_csv, write_json};
pub use text::write_text;

use crate::model::nanos;
use crate::query::{EventTable, Key, ReportRow, RowOptions, TimeBuckets};
use crate::reader::{EventSummary, ScanSummary};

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
    /// The recorded nanoseconds, if the event's periods are nanoseconds too and there are any.
    clock_ns: Option<u64>,
}

impl<'a> Report<'a> {
    fn sections(&self) -> impl Iterator<Item = Section<'a>> {
        let recorded_ns = nanos(self.summary.duration());
        self.summary.events.iter().zip(self.tables).map(move |(event, table)| Section {
            event,
            table,
            clock_ns: (event.is_clock && recorded_ns > 0).then_some(recorded_ns),
        })
    }
}

impl Section<'_> {
    /// Returns `period` as a percentage of the event's.
    fn percent(self, period: u64) -> f64 {
        crate::util::units::percent(period, self.table.period)
    }

    /// Returns how many CPUs a row of a clock event kept busy, on average over the recorded time.
    fn cores(self, row: &ReportRow) -> Option<f64> {
        Some(row.self_weight.period as f64 / self.clock_ns? as f64)
    }
}
