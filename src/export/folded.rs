//! Folded stacks, the input of flame graph tools: `ROOT;OUTER;INNER WEIGHT` for each stack.
//!
//! A [`Folding`] makes them of a [`Profile`]. [`write_folded`] is the export.

use super::Query;
use crate::error::Result;
use crate::query::{
    Aggregator, Entry, Grouping, Key, NodeIndex, Profile, SampleRef, StackDetail, TaskIndex,
    Visitor,
};
use crate::reader::{EventIndex, ScanSummary, Segment};
use crate::util::text;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Arc;

/// At this [size](Aggregator::size), the stacks so far are written and forgotten, which bounds
/// memory. A stack can then have several lines, which readers of the format add up.
const MAX_PROFILE_SIZE: usize = 1 << 20;

/// Writes one line for each stack: the values of the keys `roots`, the functions from the outermost
/// to the innermost, and a weight.
///
/// The weight is the count of samples. For an event whose samples differ in their periods it is the
/// sum of those, so that each line has the share that `report` gives it.
pub fn write_folded(query: Query<'_>, roots: &[Key], out: &mut dyn Write) -> Result<ScanSummary> {
    let grouping = Grouping::new(roots, StackDetail::Functions);
    let mut writer = FoldedWriter {
        query,
        out,
        events: Vec::new(),
        layout: None,
        aggregator: Aggregator::new(grouping.clone()),
        grouping,
    };
    let summary = query.scan(&mut writer)?;
    let layout = writer.layout.take().unwrap_or_else(|| Layout::of(&summary));
    writer.flush(&layout)?;
    Ok(summary)
}

/// What all lines of an export must agree on, and only the summary of all samples tells.
struct Layout {
    has_several_events: bool,
    events_by_period: BTreeSet<Arc<str>>,
}

impl Layout {
    fn of(summary: &ScanSummary) -> Self {
        let varying = summary.events.iter().filter(|event| event.has_unequal_samples());
        Self {
            has_several_events: summary.events.len() > 1,
            events_by_period: varying.map(|event| event.name.clone()).collect(),
        }
    }
}

/// A [`Visitor`] that adds samples up, and writes their lines whenever there are many.
struct FoldedWriter<'a> {
    query: Query<'a>,
    out: &'a mut dyn Write,
    /// The names of the events that have had samples, by [`EventIndex`]. Others are empty.
    events: Vec<Arc<str>>,
    /// It is known before the end only if lines have had to be written.
    layout: Option<Layout>,
    grouping: Grouping,
    aggregator: Aggregator,
}

impl FoldedWriter<'_> {
    fn flush(&mut self, layout: &Layout) -> Result<()> {
        let empty = Aggregator::new(self.grouping.clone());
        let full = std::mem::replace(&mut self.aggregator, empty);
        let profile = full.finish(self.events.clone());
        let is_by_period: Vec<bool> =
            self.events.iter().map(|name| layout.events_by_period.contains(name)).collect();
        let weigh = |entry: &Entry| {
            if is_by_period[entry.key.event.as_usize()] {
                entry.weight.period
            } else {
                entry.weight.samples
            }
        };
        let folding = Folding::new(&profile, layout.has_several_events, weigh);
        for line in folding.lines(0) {
            writeln!(self.out, "{line}")?;
        }
        Ok(())
    }
}

impl Visitor for FoldedWriter<'_> {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.aggregator.begin_segment(segment)
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        if self.aggregator.size() > MAX_PROFILE_SIZE {
            let layout = match self.layout.take() {
                Some(layout) => layout,
                None => Layout::of(&self.query.summarize()?),
            };
            self.flush(&layout)?;
            self.layout = Some(layout);
            self.aggregator.begin_segment(segment)?;
        }
        let index = sample.event_index.as_usize();
        if self.events.len() <= index {
            self.events.resize(index + 1, Arc::default());
        }
        if self.events[index].is_empty() {
            self.events[index] = segment.event_name(sample.event);
        }
        self.aggregator.on_sample(segment, sample)
    }
}

/// What the samples of one line have in common. Lines are in the order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LineKey {
    event: EventIndex,
    task: TaskIndex,
    stack: NodeIndex,
}

/// A profile, with how its entries become lines.
pub struct Folding<'a, W> {
    profile: &'a Profile,
    /// Whether each line starts with its event. The weights of different events must not add up.
    has_event_roots: bool,
    weigh: W,
    /// For each node, the weight in it and in its callees.
    weights_below: Vec<u64>,
    /// For each frame, its name as a line has it.
    frame_names: Vec<String>,
}

impl<'a, W: Fn(&Entry) -> u64> Folding<'a, W> {
    /// Creates it. `weigh` returns what an entry adds to its line.
    pub fn new(profile: &'a Profile, has_event_roots: bool, weigh: W) -> Self {
        let weights_below = profile.sums_below_nodes(&weigh);
        let frame_names = profile.frames().iter().map(|frame| escape_known(&frame.name)).collect();
        Self { profile, has_event_roots, weigh, weights_below, frame_names }
    }

    /// Returns the weight of all lines.
    pub fn total_weight(&self) -> u64 {
        self.weights_below[NodeIndex::ROOT.0 as usize]
    }

    /// Returns the lines. A frame with less than `min_weight` in it and in its callees is left out,
    /// and that weight counts for its caller.
    pub fn lines(&self, min_weight: u64) -> impl Iterator<Item = String> {
        self.stacks(min_weight).map(|(stack, weight)| format!("{stack} {weight}"))
    }

    /// Returns the same as [`Self::lines`], with each weight apart.
    pub fn stacks(&self, min_weight: u64) -> impl Iterator<Item = (String, u64)> {
        let mut weights: BTreeMap<LineKey, u64> = BTreeMap::new();
        for entry in self.profile.entries() {
            let mut stack = entry.key.stack;
            while stack != NodeIndex::ROOT && self.weights_below[stack.0 as usize] < min_weight {
                stack = self.profile.caller_of(stack);
            }
            let key = LineKey { event: entry.key.event, task: entry.key.task, stack };
            let weight = weights.entry(key).or_default();
            *weight = weight.saturating_add((self.weigh)(entry));
        }
        weights.into_iter().map(|(key, weight)| (self.fold(&key), weight))
    }

    /// Returns the part of a line before its weight.
    fn fold(&self, key: &LineKey) -> String {
        let profile = self.profile;
        let mut roots = Vec::new();
        if self.has_event_roots {
            roots.push(escape(&profile.events()[key.event.as_usize()]));
        }
        roots.extend(profile.task_values(key.task).iter().map(escape_known));

        let mut names: Vec<&str> = roots.iter().map(String::as_str).collect();
        let frames = profile.frames_of(key.stack);
        names.extend(frames.map(|frame| self.frame_names[frame.0 as usize].as_str()));
        names[roots.len()..].reverse();
        names.join(";")
    }
}

/// Returns a name as [`escape`] does, or `[unknown]` if there is none.
fn escape_known(name: &Option<Arc<str>>) -> String {
    escape(name.as_deref().unwrap_or("[unknown]"))
}

/// Returns `name` so that no reader of the format takes a part of it for a separator, a count or
/// a comment.
fn escape(name: &str) -> String {
    let mut name = text::printable(name).replace(';', ":");
    if let Some(space) = name.rfind(' ')
        && name[space + 1..].bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
    {
        name.replace_range(space..=space, "_");
    }
    if name.is_empty() || name.starts_with(['#', ' ']) {
        name.insert(0, '_');
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_reads_as_a_separator_a_count_or_a_comment() {
        let names = ["a;b", "worker 12", "Web Content", "#x", "", "a\nb"];
        assert_eq!(names.map(escape), ["a:b", "worker_12", "Web Content", "_#x", "_", "a\\x0ab"]);
    }
}
