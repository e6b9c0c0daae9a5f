//! Turning a [`Profile`] into the rows of a report: [`tabulate`] gives an [`EventTable`] of
//! [`ReportRow`]s for each event.
//!
//! A row is one combination of the keys' values. Each entry of the profile counts for the row of
//! its innermost frame. With [`RowOptions::totals`], it also counts towards the total of the row of
//! every other frame of its stack, as in `perf report --children`.

use super::call_tree::{self, CallPath};
use super::keys::number_value;
use super::profile::{CodeIndex, Entry, FrameIndex, TaskIndex};
use super::{CallTreeNode, Key, KeyValue, Profile, Weight};
use crate::model::CpuId;
use crate::reader::EventIndex;
use foldhash::HashMap;
use std::cmp::Reverse;

/// A row or a function in a call tree is shown if it has at least one part in this many of its
/// event's period, which is 0.5%.
const MIN_SHARE_DIVISOR: u64 = 200;

/// What [`tabulate`] works out beside each row's own weight. Both need a profile with full stacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RowOptions {
    /// Whether totals include what a row's code called. Code that only called then has rows too.
    pub totals: bool,
    pub call_trees: bool,
}

/// The samples that have the same value for each key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReportRow {
    /// One for each key, in the order of the keys.
    pub values: Vec<KeyValue>,
    /// The samples whose innermost frame is the row's code.
    pub self_weight: Weight,
    /// The samples with the row's code anywhere in the stack. Without totals, it is `self_weight`.
    pub total_weight: Weight,
    pub callers: Vec<CallTreeNode>,
    pub callees: Vec<CallTreeNode>,
    /// The period of `self_weight` in each time bucket, if the profile has buckets.
    pub timeline: Vec<u64>,
}

/// The rows of one event, heaviest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EventTable {
    /// The sum of the periods of all the event's samples.
    pub period: u64,
    pub rows: Vec<ReportRow>,
}

impl EventTable {
    /// Returns the least period that a row needs to get call trees, and a function to be in one.
    fn min_tree_period(&self) -> u64 {
        (self.period / MIN_SHARE_DIVISOR).max(1)
    }
}

/// Returns one table for each event of `profile`, in the order of its events.
pub fn tabulate(profile: &Profile, options: RowOptions) -> Vec<EventTable> {
    let mut builder = TableBuilder {
        profile,
        options,
        tables: vec![EventTable::default(); profile.events().len()],
        row_indices: HashMap::default(),
    };
    for (index, entry) in profile.entries().iter().enumerate() {
        builder.add_entry(entry, profile.timeline(index));
    }
    if options.call_trees {
        builder.add_call_trees();
    }
    let mut tables = builder.tables;
    for table in &mut tables {
        table.rows.sort_unstable_by(|a, b| {
            (b.total_weight.period.cmp(&a.total_weight.period))
                .then(b.self_weight.period.cmp(&a.self_weight.period))
                .then(b.self_weight.samples.cmp(&a.self_weight.samples))
                .then_with(|| a.values.cmp(&b.values))
        });
    }
    tables
}

/// The indices in the profile that make up a row's values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RowKey {
    event: EventIndex,
    task: TaskIndex,
    cpu: Option<CpuId>,
    code: CodeIndex,
}

/// A row that an entry counts for.
struct RowInStack {
    key: RowKey,
    /// Whether the row's code is that of the innermost frame.
    is_leaf: bool,
    /// The position of the outermost frame that has the row's code. The innermost frame is at 0.
    depth: usize,
}

/// The paths that go into the two call trees of one row.
#[derive(Default)]
struct RowPaths {
    callers: Vec<CallPath>,
    callees: Vec<CallPath>,
}

/// The state of one call of [`tabulate`].
struct TableBuilder<'a> {
    profile: &'a Profile,
    options: RowOptions,
    tables: Vec<EventTable>,
    /// The position of each row in its event's table.
    row_indices: HashMap<RowKey, usize>,
}

impl TableBuilder<'_> {
    fn add_entry(&mut self, entry: &Entry, timeline: &[u64]) {
        let table = &mut self.tables[entry.key.event.as_usize()];
        table.period = table.period.saturating_add(entry.weight.period);
        for RowInStack { key, is_leaf, .. } in self.rows_of(entry) {
            let row = self.row_mut(key);
            row.total_weight += entry.weight;
            if is_leaf {
                row.self_weight += entry.weight;
                for (sum, &period) in row.timeline.iter_mut().zip(timeline) {
                    *sum = sum.saturating_add(period);
                }
            }
        }
    }

    /// Returns the rows that an entry counts for. Each comes once, however often its code recurs.
    fn rows_of(&self, entry: &Entry) -> Vec<RowInStack> {
        let mut codes =
            self.profile.frames_of(entry.key.stack).map(|frame| self.profile.frame(frame).code);
        let leaf_code = codes.next().unwrap_or(CodeIndex::UNKNOWN);
        let row_at = |depth: usize, code: CodeIndex| RowInStack {
            key: RowKey { event: entry.key.event, task: entry.key.task, cpu: entry.key.cpu, code },
            is_leaf: code == leaf_code,
            depth,
        };
        let mut rows = vec![row_at(0, leaf_code)];
        if self.options.totals {
            for (depth, code) in (1..).zip(codes) {
                if code == leaf_code || code != CodeIndex::UNKNOWN {
                    rows.push(row_at(depth, code));
                }
            }
            rows.sort_unstable_by_key(|row| (row.key.code, Reverse(row.depth)));
            rows.dedup_by_key(|row| row.key.code);
        }
        rows
    }

    /// Returns the row with this key, which has no weight if it is new.
    fn row_mut(&mut self, key: RowKey) -> &mut ReportRow {
        let rows = &mut self.tables[key.event.as_usize()].rows;
        let index = *self.row_indices.entry(key).or_insert_with(|| {
            rows.push(ReportRow {
                values: row_values(self.profile, key),
                timeline: vec![0; self.profile.grouping().bucket_count()],
                ..ReportRow::default()
            });
            rows.len() - 1
        });
        &mut rows[index]
    }

    /// Gives call trees to the rows that are heavy enough. All entries must have been added.
    fn add_call_trees(&mut self) {
        let mut paths_by_row: HashMap<RowKey, RowPaths> = HashMap::default();
        for entry in self.profile.entries() {
            let table = &self.tables[entry.key.event.as_usize()];
            let frames: Vec<FrameIndex> = self.profile.frames_of(entry.key.stack).collect();
            for RowInStack { key, depth, .. } in self.rows_of(entry) {
                let row = &table.rows[self.row_indices[&key]];
                if row.total_weight.period >= table.min_tree_period() {
                    let paths = paths_by_row.entry(key).or_default();
                    self.add_paths(paths, &frames, depth, entry.weight);
                }
            }
        }
        for (key, paths) in paths_by_row {
            let min_period = self.tables[key.event.as_usize()].min_tree_period();
            let callers = call_tree::build(self.profile, paths.callers, min_period);
            let callees = call_tree::build(self.profile, paths.callees, min_period);
            let row = self.row_mut(key);
            row.callers = callers;
            row.callees = callees;
        }
    }

    /// Splits a stack, whose `frames` are innermost first, at the row's own frame at `depth`.
    fn add_paths(&self, paths: &mut RowPaths, frames: &[FrameIndex], depth: usize, weight: Weight) {
        // A row that names no code, such as a container's, calls the whole stack.
        let mut inner_frames = frames;
        if self.profile.grouping().has_frame_key() {
            let outer_frames = frames.get(depth + 1..).unwrap_or_default();
            paths.callers.push(CallPath { frames: outer_frames.into(), weight });
            inner_frames = &frames[..depth];
        }
        if !inner_frames.is_empty() {
            let outermost_first = inner_frames.iter().rev().copied().collect();
            paths.callees.push(CallPath { frames: outermost_first, weight });
        }
    }
}

/// Returns a row's value for each key, from its task, its CPU and its code.
fn row_values(profile: &Profile, row: RowKey) -> Vec<KeyValue> {
    let value = |(index, &key): (usize, &Key)| {
        if key == Key::Cpu {
            number_value(row.cpu)
        } else if key.is_frame_key() {
            profile.code_values(row.code)[index].clone()
        } else {
            profile.task_values(row.task)[index].clone()
        }
    };
    profile.grouping().keys.iter().enumerate().map(value).collect()
}
