//! Which of a table's rows a report shows, and in which order: a [`RowSelection`].

use super::{EventTable, ReportRow};
use crate::util::units;
use std::cmp::Reverse;

/// What rows are ordered by, the highest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RowOrder {
    /// Their totals. This is the order that they come in.
    #[default]
    Total,
    /// Their own weights, without what they called.
    Own,
    /// The highest steps of their timelines.
    Peak,
}

/// The order and the limits that a user has asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowSelection {
    pub order: RowOrder,
    pub max_rows: Option<usize>,
    /// The least share of its event that a row's total must have.
    pub min_percent: f64,
    /// Whether the rows of functions that only called others are left out.
    pub omits_callers: bool,
}

impl RowSelection {
    /// Orders the rows of `table`, and moves those that pass a limit to its omitted rows.
    pub fn apply(self, table: &mut EventTable) {
        let mut rows = std::mem::take(&mut table.rows);
        match self.order {
            RowOrder::Total => {}
            RowOrder::Own => rows.sort_by_key(|row| Reverse(row.self_weight.period)),
            RowOrder::Peak => rows.sort_by_cached_key(|row| {
                Reverse((row.highest_second.map(|it| it.period), row.highest_step()))
            }),
        }
        let is_small = |row: &mut ReportRow| {
            units::percent(row.total_weight.period, table.period) < self.min_percent
                || self.omits_callers && row.self_weight.period == 0
        };
        table.omitted.extend(rows.extract_if(.., is_small));
        table.omitted.extend(rows.drain(self.max_rows.unwrap_or(usize::MAX).min(rows.len())..));
        table.rows = rows;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::query::Weight;

    #[test]
    fn a_short_spike_comes_first_by_its_peak_and_no_row_is_dropped() {
        let row = |timeline: [u64; 3]| {
            let weight = Weight { samples: 1, period: timeline.iter().sum() };
            let timeline = timeline.into();
            ReportRow { self_weight: weight, total_weight: weight, timeline, ..Default::default() }
        };
        let rows = vec![row([20, 20, 20]), row([0, 30, 0]), row([3, 3, 3]), row([0, 0, 1])];
        let mut table = EventTable { period: 100, rows: rows.clone(), omitted: Vec::new() };
        RowSelection {
            order: RowOrder::Peak,
            max_rows: Some(2),
            min_percent: 5.0,
            omits_callers: false,
        }
        .apply(&mut table);
        assert_eq!(table.rows, [rows[1].clone(), rows[0].clone()]);
        assert_eq!(table.omitted, [rows[3].clone(), rows[2].clone()]);
    }
}
