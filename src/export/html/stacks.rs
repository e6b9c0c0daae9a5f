//! One event in the page: its exact [`Timeline`] by workload, and its [`Stacks`] by step.
//!
//! The stacks are bounded in two ways. Of too many samples, some are drawn by weight. And in too
//! large a tree, a rare stack keeps only its outer frames and its own function.

use super::shown_name;
use super::workloads::{WORKLOAD_KEYS, Workloads, workload_id};
use crate::error::Result;
use crate::export::Query;
use crate::format::{ContextId, EncodedSample};
use crate::model::{TimeSpan, nanos};
use crate::query::why::WorkloadId;
use crate::query::{
    Aggregator, FrameIndex, Grouping, Key, Profile, ReportRow, RowOptions, SampleRef, StackDetail,
    TimeBuckets, Visitor, tabulate,
};
use crate::reader::{
    EventIndex, EventSummary, IdCache, ScanSummary, Segment, SpanSet, TaskOrCgroup,
};
use crate::util::units;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use std::collections::BTreeMap;

/// The nanoseconds in one unit of weight, for an event that counts time.
const TIME_UNIT_NS: u64 = 10_000;
/// The frame that stands for the frames that a rare stack has lost.
const RARE_MARKER: &str = "[rare stacks]";

/// How large the stacks of one event may be.
#[derive(Clone, Copy)]
pub struct StackLimits {
    pub draws: usize,
    pub nodes: usize,
}

impl StackLimits {
    /// Returns limits that are `divisor` times lower.
    pub fn divided_by(self, divisor: usize) -> Self {
        Self { draws: self.draws.div_ceil(divisor), nodes: self.nodes.div_ceil(divisor) }
    }
}

/// One event, as the page has it. `page/types.d.ts` explains the fields.
#[derive(Serialize)]
pub struct Stacks {
    event: String,
    unit: &'static str,
    scale: f64,
    recorded_seconds: Vec<f64>,
    series: Vec<Vec<u64>>,
    sample_weights: Vec<f64>,
    names: Vec<String>,
    name_binaries: Vec<u32>,
    binaries: Vec<String>,
    callers: Vec<u32>,
    frames: Vec<u32>,
    steps: Vec<Vec<u64>>,
    notes: Vec<String>,
}

/// The samples of a query by workload and step.
pub struct Timeline {
    pub summary: ScanSummary,
    buckets: TimeBuckets,
    /// The event that is shown: the first clock, or else the first that has samples.
    event: Option<EventIndex>,
    /// The busiest comes first.
    rows: IndexMap<WorkloadId, ReportRow>,
}

impl Timeline {
    /// Reads all samples of `query`.
    pub fn scan(query: Query<'_>, buckets: TimeBuckets) -> Result<Self> {
        let grouping =
            Grouping { buckets: Some(buckets), ..Grouping::new(&WORKLOAD_KEYS, StackDetail::Leaf) };
        let aggregated = crate::query::aggregate(query.inputs, query.filter, grouping)?;
        let events = &aggregated.summary.events;
        let sampled = (0..events.len()).filter(|&index| events[index].samples > 0);
        let event = sampled.min_by_key(|&index| !events[index].is_clock);
        let mut tables = tabulate(&aggregated.profile, RowOptions::default());
        let rows = event.map(|index| tables.swap_remove(index).rows).unwrap_or_default();
        Ok(Self {
            summary: aggregated.summary,
            buckets,
            event: event.map(|index| EventIndex(index as u32)),
            rows: rows.into_iter().map(|row| (workload_id(&row.values), row)).collect(),
        })
    }

    /// Returns its workloads, the busiest first.
    pub fn workloads(&self) -> impl Iterator<Item = &WorkloadId> {
        self.rows.keys()
    }

    /// Reads the same samples again, and returns their stacks, unless there are none.
    pub fn draw_stacks(
        &self,
        query: Query<'_>,
        workloads: &Workloads,
        limits: StackLimits,
    ) -> Result<Option<Stacks>> {
        let Some(event_index) = self.event else { return Ok(None) };
        let event = &self.summary.events[event_index.as_usize()];
        let unit = if event.counts_time() { TIME_UNIT_NS } else { 1 };
        let mut sums = vec![Vec::new(); workloads.list().len()];
        for (id, row) in &self.rows {
            sums[workloads.index_of(id)].push(row);
        }
        let sums: Vec<ReportRow> = sums.iter().map(|rows| ReportRow::sum(rows)).collect();
        let quanta = choose_quanta(&sums, limits.draws);

        let keys = [Key::Host, Key::Workload, Key::State, Key::Dso];
        let mut drawer = Drawer {
            event: event.name.clone(),
            buckets: self.buckets,
            workloads,
            undrawn: quanta.iter().map(|quantum| quantum / 2).collect(),
            quanta: &quanta,
            aggregator: Aggregator::new(Grouping::new(&keys, StackDetail::Functions)),
            draws: Vec::new(),
            context_workloads: IdCache::default(),
            is_shown_event: Vec::new(),
        };
        let summary = query.scan(&mut drawer)?;
        let profile = drawer.aggregator.finish_scan(summary).profile;
        let mut tree = Tree::new(&profile, workloads);
        let mut nodes: Vec<u32> =
            drawer.draws.iter().map(|draw| tree.entry_nodes[draw.entry]).collect();
        let shortened = tree.prune(&mut nodes, limits.nodes);

        let mut steps = vec![BTreeMap::<u32, u64>::new(); self.buckets.count()];
        for (draw, node) in drawer.draws.iter().zip(nodes) {
            let weight = steps[draw.step].entry(node).or_default();
            *weight = weight.saturating_add(draw.period);
        }
        let in_units = |period: u64| period.saturating_add(unit / 2) / unit;
        let encode_step = |weights: BTreeMap<u32, u64>| {
            let mut previous = 0;
            let pair = |(node, period)| {
                [u64::from(node - std::mem::replace(&mut previous, node)), in_units(period)]
            };
            weights.into_iter().flat_map(pair).collect()
        };
        let sample_weight = |(sum, &quantum): (&ReportRow, &u64)| {
            let mean = sum.self_weight.period / sum.self_weight.samples.max(1);
            mean.max(quantum) as f64 / unit as f64
        };
        Ok(Some(Stacks {
            event: shown_name(&event.name),
            unit: unit_name(event),
            scale: if event.counts_time() { unit as f64 / 1e9 } else { 1.0 },
            recorded_seconds: self.recorded_seconds(event_index),
            series: sums
                .iter()
                .map(|sum| sum.timeline.iter().copied().map(in_units).collect())
                .collect(),
            sample_weights: sums.iter().zip(&quanta).map(sample_weight).collect(),
            names: tree.names.iter().map(|name| name.text.clone()).collect(),
            name_binaries: tree.names.iter().map(|name| name.binary).collect(),
            binaries: tree.binaries.into_iter().collect(),
            callers: (0..)
                .zip(&tree.nodes)
                .map(|(index, node)| index - node.caller.unwrap_or(index))
                .collect(),
            frames: tree
                .nodes
                .iter()
                .map(|node| 2 * node.name + u32::from(node.counts_for_caller))
                .collect(),
            steps: steps.into_iter().map(encode_step).collect(),
            notes: self.notes(event, drawer.draws.len() as u64, shortened),
        }))
    }

    /// Returns the seconds of each step in which an event was recorded.
    fn recorded_seconds(&self, event: EventIndex) -> Vec<f64> {
        let hosts = self.summary.hosts.values().filter_map(|host| host.events.get(&event));
        let recorded: SpanSet = hosts.flat_map(SpanSet::iter).collect();
        let mut seconds = vec![0.0; self.buckets.count()];
        for (index, part) in recorded.iter().flat_map(|span: TimeSpan<_>| self.buckets.split(span))
        {
            seconds[index] += nanos(part.duration()) as f64 / 1e9;
        }
        seconds
    }

    /// Returns the sentences on what the page leaves out of an event.
    fn notes(&self, event: &EventSummary, draws: u64, shortened: u64) -> Vec<String> {
        let mut notes = Vec::new();
        let noun = if event.is_waits { "wait" } else { "sample" };
        if draws < event.samples {
            notes.push(format!(
                "To fit the page, its stacks are {} of the {}, drawn by weight. The timeline has all.",
                units::count(draws),
                units::counted(event.samples, noun)
            ));
        }
        if shortened > 0 {
            notes.push(format!(
                "To fit the page, {RARE_MARKER} stands for some callers in {:.1}% of the {noun}s, so \
                 those callers' totals are too low.",
                units::percent(shortened, draws)
            ));
        }
        if event.is_waits {
            notes.push("Waits are estimates. Threads that waited for work are left out.".into());
        }
        if self.summary.events.iter().filter(|event| event.samples > 0).count() > 1 {
            let name = shown_name(&event.name);
            notes.push(format!("The page has only the event {name}. --event chooses another."));
        }
        notes
    }
}

fn unit_name(event: &EventSummary) -> &'static str {
    match event {
        EventSummary { is_clock: true, .. } => "cores",
        EventSummary { is_waits: true, .. } => "threads",
        _ => "a second",
    }
}

/// Returns for each workload the period that one draw stands for, or zero if all its samples are
/// kept. Draws go by the square root of the samples, so that a small workload keeps its detail.
fn choose_quanta(workloads: &[ReportRow], max_draws: usize) -> Vec<u64> {
    let root = |row: &ReportRow| (row.self_weight.samples as f64).sqrt();
    let mut smallest_first: Vec<usize> = (0..workloads.len()).collect();
    smallest_first.sort_by_key(|&index| workloads[index].self_weight.samples);
    let mut roots: f64 = workloads.iter().map(root).sum();
    let mut draws_left = max_draws as f64;
    let mut quanta = vec![0; workloads.len()];
    for index in smallest_first {
        let row = &workloads[index];
        let draws = (draws_left * root(row) / roots.max(1.0)).max(1.0);
        if draws.round() < row.self_weight.samples as f64 {
            quanta[index] = (row.self_weight.period as f64 / draws).ceil() as u64;
        }
        draws_left -= draws.min(row.self_weight.samples as f64);
        roots -= root(row);
    }
    quanta
}

/// A sample that was drawn.
struct Draw {
    /// Its position among the profile's entries.
    entry: usize,
    step: usize,
    period: u64,
}

/// A [`Visitor`] that draws a sample each time that its workload's period passes a further quantum.
struct Drawer<'a> {
    event: std::sync::Arc<str>,
    buckets: TimeBuckets,
    workloads: &'a Workloads,
    quanta: &'a [u64],
    /// For each workload, the period since its last draw.
    undrawn: Vec<u64>,
    aggregator: Aggregator,
    draws: Vec<Draw>,
    context_workloads: IdCache<ContextId, usize>,
    /// By [`EventIndex`], once it is known.
    is_shown_event: Vec<Option<bool>>,
}

impl Visitor for Drawer<'_> {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.context_workloads.reset(segment);
        self.aggregator.begin_segment(segment)
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let event = sample.event_index.as_usize();
        self.is_shown_event.resize(self.is_shown_event.len().max(event + 1), None);
        if !*self.is_shown_event[event]
            .get_or_insert_with(|| segment.event_name(sample.event) == self.event)
        {
            return Ok(());
        }
        let context = sample.encoded.context;
        let workload = self.context_workloads.get_or_insert_with(segment, context, || {
            let task = TaskOrCgroup::Task(segment.context(context));
            self.workloads
                .index_of(&workload_id(&WORKLOAD_KEYS.map(|key| key.task_value(segment, task))))
        });
        let (quantum, undrawn) = (self.quanta[workload], &mut self.undrawn[workload]);
        let mut period = sample.encoded.period;
        if period < quantum {
            *undrawn = undrawn.saturating_add(period);
            if *undrawn < quantum {
                return Ok(());
            }
            *undrawn -= quantum;
            period = quantum;
        }
        let drawn = SampleRef { encoded: EncodedSample { period, ..sample.encoded }, ..*sample };
        let entry = self.aggregator.add(segment, &drawn);
        self.draws.push(Draw { entry, step: self.buckets.index_of(sample.wall_time), period });
        Ok(())
    }
}

/// What a frame is called, with the position of its binary's name.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Name {
    text: String,
    binary: u32,
}

/// A stack in the page. A workload's own node has no caller.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Node {
    caller: Option<u32>,
    name: u32,
    counts_for_caller: bool,
}

/// The stacks of the page. Its first nodes and names are the workloads, and callers come first.
struct Tree {
    nodes: IndexSet<Node, RandomState>,
    names: IndexSet<Name, RandomState>,
    /// The first is empty, for a frame that is in none.
    binaries: IndexSet<String>,
    /// The node of each of the profile's entries.
    entry_nodes: Vec<u32>,
}

impl Tree {
    /// Creates the tree of a profile whose keys are the host, the workload, the state and the binary.
    fn new(profile: &Profile, workloads: &Workloads) -> Self {
        let mut tree = Self {
            nodes: IndexSet::default(),
            names: IndexSet::default(),
            binaries: IndexSet::from([String::new()]),
            entry_nodes: Vec::new(),
        };
        for (index, workload) in (0..).zip(workloads.list()) {
            // Workloads whose names are cut to the same text stay apart.
            tree.names.insert(Name { text: workload.name.clone(), binary: u32::MAX - index });
            tree.nodes.insert(Node { caller: None, name: index, counts_for_caller: false });
        }
        let mut frame_names: HashMap<FrameIndex, u32> = HashMap::default();
        for entry in profile.entries() {
            let values = profile.task_values(entry.key.task);
            let mut node = workloads.index_of(&workload_id(values)) as u32;
            if let Some(state) = &values[2] {
                let name = tree.name(&format!("[{state}]"), "");
                node = tree.node(node, name, false);
            }
            let frames: Vec<FrameIndex> = profile.frames_of(entry.key.stack).collect();
            for &index in frames.iter().rev() {
                let frame = profile.frame(index);
                let name = *frame_names.entry(index).or_insert_with(|| {
                    let binary = profile.code_values(frame.code)[3].as_deref();
                    tree.name(
                        frame.name.as_deref().unwrap_or("[unknown]"),
                        binary.unwrap_or_default(),
                    )
                });
                node = tree.node(node, name, frame.counts_for_caller);
            }
            tree.entry_nodes.push(node);
        }
        tree
    }

    fn name(&mut self, text: &str, binary: &str) -> u32 {
        let binary = self.binaries.insert_full(shown_name(binary)).0 as u32;
        self.names.insert_full(Name { text: shown_name(text), binary }).0 as u32
    }

    fn node(&mut self, caller: u32, name: u32, counts_for_caller: bool) -> u32 {
        self.nodes.insert_full(Node { caller: Some(caller), name, counts_for_caller }).0 as u32
    }

    /// Shortens the rarest of the `drawn` stacks, if the tree has more than `max_nodes`. Returns how
    /// many it has shortened.
    fn prune(&mut self, drawn: &mut [u32], max_nodes: usize) -> u64 {
        if self.nodes.len() <= max_nodes {
            return 0;
        }
        let old = std::mem::take(&mut self.nodes);
        let mut counts = vec![0_u32; old.len()];
        for &node in &*drawn {
            counts[node as usize] += 1;
        }
        for (index, node) in old.iter().enumerate().rev() {
            if let Some(caller) = node.caller {
                counts[caller as usize] += counts[index];
            }
        }
        // The other half is for the functions of the shortened stacks.
        let mut sorted = counts.clone();
        let max_rare_count = *sorted.select_nth_unstable_by(max_nodes / 2, |a, b| b.cmp(a)).1;

        // For each old node: the new one of its innermost kept caller, and whether that is itself.
        let mut kept: Vec<(u32, bool)> = Vec::with_capacity(old.len());
        for (node, count) in old.iter().zip(counts) {
            kept.push(match node.caller.map(|caller| kept[caller as usize].0) {
                Some(caller) if count <= max_rare_count => (caller, false),
                caller => (self.nodes.insert_full(Node { caller, ..*node }).0 as u32, true),
            });
        }
        let marker = self.name(RARE_MARKER, "");
        let mut shortened = 0;
        for stack in drawn {
            let mut own = *stack as usize;
            while let (Node { counts_for_caller: true, caller: Some(caller), .. }, false) =
                (old[own], kept[own].1)
            {
                own = caller as usize;
            }
            let (mut node, is_whole) = kept[own];
            if !is_whole {
                if old[own].caller.is_some_and(|caller| !kept[caller as usize].1) {
                    node = self.node(node, marker, false);
                    shortened += 1;
                }
                node = self.node(node, old[own].name, false);
            }
            *stack = node;
        }
        self.forget_unused_names();
        shortened
    }

    fn forget_unused_names(&mut self) {
        let old = std::mem::take(&mut self.names);
        let rename = |node: &Node| Node {
            name: self.names.insert_full(old[node.name as usize].clone()).0 as u32,
            ..*node
        };
        self.nodes = self.nodes.iter().map(rename).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::query::Weight;

    #[test]
    fn small_workloads_keep_all_samples_and_large_ones_share_the_rest() {
        let row = |samples| ReportRow {
            self_weight: Weight { samples, period: 10 * samples },
            ..Default::default()
        };
        assert_eq!(choose_quanta(&[row(90), row(10), row(0)], 100), [0, 0, 0]);
        assert_eq!(choose_quanta(&[row(40_000), row(1), row(10_000)], 901), [667, 0, 334]);
    }
}
