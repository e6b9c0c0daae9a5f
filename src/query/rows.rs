//! Turning a [`Profile`] into the rows of a report: [`tabulate`] gives an [`EventTable`] of
//! [`ReportRow`]s for each event.
//!
//! A row is one combination of the keys' values. Each entry of the profile counts for the row of
//! its innermost frame that is not inlined. With [`RowOptions::totals`], it also counts towards the
//! total of the row of every other frame of its stack, as in `perf report --children`.

use super::call_tree::{CallTreeBuilder, CallerPath};
use super::keys::number_value;
use super::profile::{CodeIndex, Entry, NodeIndex, TaskIndex};
use super::stack_tree::{StackTree, TreePosition, depth_first_ranks};
use super::{CallTreeNode, Key, KeyValue, Profile, TimeBuckets, Weight};
use crate::model::{CpuId, UnixNs, nanos};
use crate::reader::{EventIndex, HostName, ScanSummary};
use foldhash::HashMap;
use std::time::Duration;

/// A row or a function in a call tree is shown if it has at least one part in this many of its
/// event's period, which is 0.5%.
const MIN_SHARE_DIVISOR: u64 = 200;

/// What [`tabulate`] works out beside each row's own weight. Both need a profile with full stacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RowOptions {
    /// Whether totals include what a row's code called. Code that only called then has rows too.
    pub totals: bool,
    pub call_trees: bool,
    /// The period of which a part of a call tree must have a share, if it is not the event's.
    pub tree_base: Option<u64>,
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
    /// The highest second of any one of its workloads, if the profile has peaks.
    pub highest_second: Option<Peak>,
    /// The period of `self_weight` on each host, sorted by host.
    pub host_periods: Vec<HostPeriod>,
}

/// The part of a row's own period that is from one host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPeriod {
    pub host: HostName,
    pub period: u64,
}

/// The time in which a row was highest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peak {
    pub start: UnixNs,
    pub length: Duration,
    pub period: u64,
}

impl Peak {
    /// Returns the peak of one second.
    pub fn of_second(start: UnixNs, period: u64) -> Self {
        Self { start, length: Duration::from_secs(1), period }
    }

    /// Returns its period for each nanosecond. For a clock, that is a number of CPUs.
    pub fn rate(self) -> f64 {
        self.period as f64 / nanos(self.length) as f64
    }
}

impl ReportRow {
    /// Returns a row without values or trees that has the own weights of all `rows`.
    pub fn sum(rows: &[&Self]) -> Self {
        let mut sum = Self::default();
        for row in rows {
            sum.self_weight += row.self_weight;
            sum.timeline.resize(row.timeline.len(), 0);
            sum.add_timeline(&row.timeline);
            for HostPeriod { host, period } in &row.host_periods {
                sum.add_host_period(host, *period);
            }
        }
        Self { total_weight: sum.self_weight, ..sum }
    }

    /// Returns the highest period in its timeline.
    pub fn highest_step(&self) -> u64 {
        self.timeline.iter().copied().max().unwrap_or(0)
    }

    /// Returns the first of the highest steps of its timeline, whose axis is `buckets`, or its highest
    /// second if that is higher.
    pub fn peak(&self, buckets: TimeBuckets) -> Peak {
        let period = self.highest_step();
        let index = self.timeline.iter().position(|&step| step == period).unwrap_or(0);
        let step = Peak { start: buckets.start_of(index), length: buckets.step(), period };
        self.highest_second.filter(|second| second.rate() > step.rate()).unwrap_or(step)
    }

    fn add_timeline(&mut self, timeline: &[u64]) {
        for (sum, &period) in self.timeline.iter_mut().zip(timeline) {
            *sum = sum.saturating_add(period);
        }
    }

    /// Returns its own period for each recorded nanosecond. For a clock, that is a number of CPUs.
    ///
    /// Each host's part is divided by the time in which that host recorded `event`. So a row has
    /// the same rate whichever other hosts are among the inputs, and the rates of rows add up.
    pub fn rate(&self, summary: &ScanSummary, event: EventIndex) -> Option<f64> {
        let mut rate = 0.0;
        for HostPeriod { host, period } in &self.host_periods {
            rate += summary.rate(host, event, *period)?;
        }
        Some(rate)
    }

    fn add_host_period(&mut self, host: &HostName, period: u64) {
        match self.host_periods.binary_search_by(|part| part.host.cmp(host)) {
            Ok(index) => {
                let sum = &mut self.host_periods[index].period;
                *sum = sum.saturating_add(period);
            }
            Err(index) => {
                self.host_periods.reserve_exact(1);
                self.host_periods.insert(index, HostPeriod { host: host.clone(), period });
            }
        }
    }
}

/// The rows of one event, heaviest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EventTable {
    /// The sum of the periods of all the event's samples.
    pub period: u64,
    pub rows: Vec<ReportRow>,
    /// The rows that a limit has taken out.
    pub omitted: Vec<ReportRow>,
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
        builder.add_entry(entry, profile.timeline(index), profile.peaks.get(index).copied());
    }
    if options.totals || options.call_trees {
        builder.add_stacks();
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

/// What the entries of a row have in common, beside their code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct RowGroup {
    event: EventIndex,
    task: TaskIndex,
    cpu: Option<CpuId>,
}

impl RowGroup {
    fn of(entry: &Entry) -> Self {
        Self { event: entry.key.event, task: entry.key.task, cpu: entry.key.cpu }
    }
}

/// The indices in the profile that make up a row's values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RowKey {
    group: RowGroup,
    code: CodeIndex,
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
    /// Counts an entry for the row of its innermost frame.
    fn add_entry(&mut self, entry: &Entry, timeline: &[u64], peak: Option<Peak>) {
        let table = &mut self.tables[entry.key.event.as_usize()];
        table.period = table.period.saturating_add(entry.weight.period);
        let host = self.profile.host(entry.key.host);
        let code = self.leaf_code(self.profile.without_inlined_leaves(entry.key.stack));
        let row = self.row_mut(RowKey { group: RowGroup::of(entry), code });
        row.self_weight += entry.weight;
        row.total_weight += entry.weight;
        row.add_host_period(host, entry.weight.period);
        row.add_timeline(timeline);
        row.highest_second = row.highest_second.into_iter().chain(peak).max_by_key(|it| it.period);
    }

    fn leaf_code(&self, stack: NodeIndex) -> CodeIndex {
        self.profile.leaf_of(stack).map_or(CodeIndex::UNKNOWN, |leaf| self.profile.frame(leaf).code)
    }

    /// Returns the row with this key, which has no weight if it is new.
    fn row_mut(&mut self, key: RowKey) -> &mut ReportRow {
        let rows = &mut self.tables[key.group.event.as_usize()].rows;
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

    /// Adds the totals and the call trees. All entries must have been added.
    fn add_stacks(&mut self) {
        let profile = self.profile;
        let ranks = depth_first_ranks(profile);
        let mut entries: Vec<&Entry> = profile.entries().iter().collect();
        entries
            .sort_unstable_by_key(|entry| (RowGroup::of(entry), ranks[entry.key.stack.0 as usize]));
        drop(ranks);

        let trees = self.options.call_trees.then(|| CallTreeBuilder::new(profile));
        for entries in entries.chunk_by(|a, b| RowGroup::of(a) == RowGroup::of(b)) {
            let group = RowGroup::of(entries[0]);
            let tree = StackTree::new(profile, entries.iter().copied());
            if self.options.totals {
                self.add_totals(group, &tree, trees.as_ref());
            }
            let Some(trees) = &trees else { continue };
            if profile.grouping().has_frame_key() {
                self.add_callers_of_leaves(group, entries, trees);
            } else {
                // A row that names no code, such as a container's, calls the whole stack.
                let min_period = self.min_tree_period(group);
                let row = self.row_mut(RowKey { group, code: CodeIndex::UNKNOWN });
                row.callees = trees.callees(&tree, &[TreePosition::ROOT], min_period);
            }
        }
    }

    /// Gives each known code in `tree` its total, and call trees if there is a builder for them.
    fn add_totals(&mut self, group: RowGroup, tree: &StackTree, trees: Option<&CallTreeBuilder>) {
        // Where code recurs in a stack, only its outermost frame counts.
        let mut outermost: HashMap<CodeIndex, Vec<TreePosition>> = HashMap::default();
        for position in tree.positions() {
            let code = self.leaf_code(tree.stack(position));
            if code != CodeIndex::UNKNOWN {
                let positions = outermost.entry(code).or_default();
                if positions.last().is_none_or(|&last| !tree.is_at_or_below(position, last)) {
                    positions.push(position);
                }
            }
        }

        let profile = self.profile;
        let min_period = self.min_tree_period(group);
        for (code, positions) in outermost {
            let row = self.row_mut(RowKey { group, code });
            row.total_weight = positions.iter().map(|&position| tree.weight(position)).sum();
            if let Some(trees) = trees
                && row.total_weight.period >= min_period
            {
                let to_path = |&position: &TreePosition| CallerPath {
                    stack: profile.caller_of(tree.stack(position)),
                    weight: tree.weight(position),
                };
                let mut paths: Vec<CallerPath> = positions.iter().map(to_path).collect();
                row.callers = trees.callers(&mut paths, min_period);
                row.callees = trees.callees(tree, &positions, min_period);
            }
        }
    }

    /// Gives callers to the rows that have no total, from the entries that end in their code.
    fn add_callers_of_leaves(
        &mut self,
        group: RowGroup,
        entries: &[&Entry],
        trees: &CallTreeBuilder,
    ) {
        let mut paths_by_code: HashMap<CodeIndex, Vec<CallerPath>> = HashMap::default();
        for entry in entries {
            let own_stack = self.profile.without_inlined_leaves(entry.key.stack);
            let code = self.leaf_code(own_stack);
            if !self.options.totals || code == CodeIndex::UNKNOWN {
                let stack = self.profile.caller_of(own_stack);
                paths_by_code
                    .entry(code)
                    .or_default()
                    .push(CallerPath { stack, weight: entry.weight });
            }
        }
        let min_period = self.min_tree_period(group);
        for (code, mut paths) in paths_by_code {
            self.row_mut(RowKey { group, code }).callers = trees.callers(&mut paths, min_period);
        }
    }

    /// Returns the least period that a row needs to get call trees, and a function to be in one.
    fn min_tree_period(&self, group: RowGroup) -> u64 {
        let base = self.options.tree_base.unwrap_or(self.tables[group.event.as_usize()].period);
        (base / MIN_SHARE_DIVISOR).max(1)
    }
}

/// Returns a row's value for each key, from its task, its CPU and its code.
fn row_values(profile: &Profile, row: RowKey) -> Vec<KeyValue> {
    let value = |(index, &key): (usize, &Key)| {
        if key == Key::Cpu {
            number_value(row.group.cpu)
        } else if key.is_frame_key() {
            profile.code_values(row.code)[index].clone()
        } else {
            profile.task_values(row.group.task)[index].clone()
        }
    };
    profile.grouping().keys.iter().enumerate().map(value).collect()
}
