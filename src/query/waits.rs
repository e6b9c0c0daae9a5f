//! Putting the rows of a report of waits in an order in which idle threads do not bury the rest.

use super::{
    EventTable, Filter, Grouping, KeyValue, RowOptions, Source, StackDetail, aggregate, tabulate,
};
use crate::error::Result;
use crate::reader::{Idleness, Inputs};
use foldhash::HashMap;
use std::cmp::Reverse;

/// The nanoseconds of a report's waits that are neither idle nor sleeps.
#[derive(Default)]
pub struct BusyWaits {
    pub total: u64,
    /// For each row by its values: its own, and those with what it called.
    by_row: HashMap<Vec<KeyValue>, (u64, u64)>,
}

impl BusyWaits {
    /// Scans `inputs` for those of the report that `filter`, `grouping` and `options` give.
    pub fn scan(
        inputs: &Inputs,
        filter: &Filter,
        grouping: &Grouping,
        options: RowOptions,
    ) -> Result<Self> {
        let filter = Filter { source: Source::Waits { up_to: Idleness::Busy }, ..filter.clone() };
        let detail = if options.totals { grouping.stack_detail } else { StackDetail::Leaf };
        let grouping = Grouping { stack_detail: detail, buckets: None, ..grouping.clone() };
        let profile = aggregate(inputs, &filter, grouping)?.profile;
        let options = RowOptions { call_trees: false, ..options };
        let table = tabulate(&profile, options).into_iter().next().unwrap_or_default();
        let rows = table.rows.into_iter();
        let by_row =
            rows.map(|row| (row.values, (row.self_weight.period, row.total_weight.period)));
        Ok(Self { total: table.period, by_row: by_row.collect() })
    }

    /// Returns a row's own part of them.
    pub fn of_row(&self, values: &[KeyValue]) -> u64 {
        self.by_row.get(values).map_or(0, |&(own, _)| own)
    }

    /// Sorts the rows of `table` by them, with or without what they called. Rows without any keep
    /// their order, after the others.
    pub fn sort(&self, table: &mut EventTable, by_own: bool) {
        table.rows.sort_by_cached_key(|row| {
            let key = |&(own, total): &(u64, u64)| if by_own { (own, total) } else { (total, own) };
            Reverse(self.by_row.get(&row.values).map(key))
        });
    }
}
