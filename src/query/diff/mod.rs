//! Comparing two sets of samples: the query of `diff`.
//!
//! Each [`Side`] is a profile with the time in which its workloads existed. [`compare`] makes a
//! [`DiffTable`] of two, and `significance` says which of its rows sampling noise does not explain.

mod side;
mod significance;

pub use side::Side;

use super::{Key, KeyValue, RowOptions, Weight, tabulate};
use crate::reader::EventIndex;
use indexmap::IndexMap;
use significance::Measurement;

/// A row's part of one side.
#[derive(Clone, Copy, Debug, Default)]
pub struct SideWeight {
    pub weight: Weight,
    /// Its period for each nanosecond of the side. For a clock, that is a number of CPUs.
    pub rate: f64,
}

/// The samples of both sides that have the same value for each key.
#[derive(Clone, Debug, Default)]
pub struct DiffRow {
    pub values: Vec<KeyValue>,
    pub base: SideWeight,
    pub new: SideWeight,
    /// Whether its change is more than sampling noise explains.
    pub is_significant: bool,
    /// The workload in which it changed most, unless the workload is one of the keys.
    pub main_workload: KeyValue,
}

impl DiffRow {
    /// Returns how far its rate rose.
    pub fn delta(&self) -> f64 {
        self.new.rate - self.base.rate
    }
}

/// The rows of one event that both sides have, the largest change first.
pub struct DiffTable {
    /// The event's position in the summary of each side.
    pub events: [EventIndex; 2],
    pub rows: Vec<DiffRow>,
    /// The row of all samples.
    pub total: DiffRow,
}

/// Returns a table for each event that both sides have. They must have been made with the same keys,
/// of which the first `key_count` tell rows apart. A further key must be the workload.
pub fn compare(sides: [&Side; 2], key_count: usize, has_totals: bool) -> Vec<DiffTable> {
    debug_assert!(
        sides[0].profile.grouping().keys[key_count..].iter().all(|&it| it == Key::Workload)
    );
    let options = RowOptions { totals: has_totals, ..RowOptions::default() };
    let tables = sides.map(|side| tabulate(&side.profile, options));
    let mut diff_tables = Vec::new();
    for (new_event, name) in (0..).map(EventIndex).zip(sides[1].profile.events()) {
        let Some(base_event) = sides[0].profile.events().iter().position(|it| it == name) else {
            continue;
        };
        let events = [EventIndex(base_event as u32), new_event];
        let mut parts: IndexMap<&[KeyValue], DiffRow> = IndexMap::new();
        let mut total = DiffRow::default();
        for index in 0..2 {
            let (side, event) = (sides[index], events[index]);
            for row in &tables[index][event.as_usize()].rows {
                let own = SideWeight { weight: row.self_weight, rate: side.rate_of(row, event) };
                total.add(index, own);
                let weight = row.total_weight;
                let rate = weight.period as f64 / side.time_of(own, event);
                parts.entry(&row.values).or_default().add(index, SideWeight { weight, rate });
            }
        }
        let mut rows = join_workloads(parts, key_count);
        mark_significant(&mut rows, sides, events);
        mark_significant(std::slice::from_mut(&mut total), sides, events);
        rows.sort_by(|a, b| {
            b.delta().abs().total_cmp(&a.delta().abs()).then_with(|| a.values.cmp(&b.values))
        });
        diff_tables.push(DiffTable { events, rows, total });
    }
    diff_tables
}

impl DiffRow {
    /// Adds to its base if `side` is 0, and else to its new part.
    fn add(&mut self, side: usize, part: SideWeight) {
        let sum = if side == 0 { &mut self.base } else { &mut self.new };
        sum.weight += part.weight;
        sum.rate += part.rate;
    }
}

/// Adds up the `parts` that have the same first `key_count` values.
fn join_workloads(parts: IndexMap<&[KeyValue], DiffRow>, key_count: usize) -> Vec<DiffRow> {
    let mut groups: IndexMap<&[KeyValue], Vec<(KeyValue, DiffRow)>> = IndexMap::new();
    for (values, part) in parts {
        let (values, workload) = values.split_at(key_count);
        groups.entry(values).or_default().push((workload.first().cloned().flatten(), part));
    }
    let join = |(values, parts): (&[KeyValue], Vec<(KeyValue, DiffRow)>)| {
        let mut row = DiffRow { values: values.into(), ..DiffRow::default() };
        for (_, part) in &parts {
            row.add(0, part.base);
            row.add(1, part.new);
        }
        let change = |part: &DiffRow| part.delta() * row.delta().signum();
        let main = parts.iter().max_by(|a, b| change(&a.1).total_cmp(&change(&b.1)));
        DiffRow { main_workload: main.and_then(|(workload, _)| workload.clone()), ..row }
    };
    groups.into_iter().map(join).collect()
}

fn mark_significant(rows: &mut [DiffRow], sides: [&Side; 2], events: [EventIndex; 2]) {
    let level = significance::NoiseLevel::for_rows(
        rows.iter().map(|row| row.base.weight.samples + row.new.weight.samples),
    );
    for row in rows {
        let parts = [row.base, row.new];
        let measure = |index: usize| {
            let (side, event, part) = (sides[index], events[index], parts[index]);
            Measurement {
                period: part.weight.period as f64,
                time: side.time_of(part, event),
                sample_period: side.sample_period(part.weight, parts[1 - index].weight, event),
            }
        };
        row.is_significant = level.is_exceeded(measure(0), measure(1));
    }
}
