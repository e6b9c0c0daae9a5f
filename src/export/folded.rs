//! Folded stacks, the input of flame graph tools: `ROOT;OUTER;INNER COUNT` for each stack.
//!
//! [`lines`] makes them of a [`Profile`]. [`write_folded`] is the export.

use super::Query;
use crate::error::Result;
use crate::query::{
    Aggregator, Grouping, Key, NodeIndex, Profile, SampleRef, StackDetail, TaskIndex, Visitor,
};
use crate::reader::{EventIndex, ScanSummary, Segment};
use crate::util::text;
use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

/// At this [size](Aggregator::size), the stacks so far are written and forgotten, which bounds
/// memory. A stack can then have several lines, which readers of the format add up.
const MAX_PROFILE_SIZE: usize = 1 << 20;

/// Writes one line for each stack: the values of the keys `roots`, the functions from the outermost
/// to the innermost, and the count of samples.
pub fn write_folded(query: Query<'_>, roots: &[Key], out: &mut dyn Write) -> Result<ScanSummary> {
    let grouping = Grouping::new(roots, StackDetail::Functions);
    let mut writer = FoldedWriter {
        out,
        events: query.scan_definitions(|_| {})?.event_names(),
        aggregator: Aggregator::new(grouping.clone()),
        grouping,
    };
    let summary = query.scan(&mut writer)?;
    writer.flush()?;
    Ok(summary)
}

/// A [`Visitor`] that adds samples up, and writes their lines whenever there are many.
struct FoldedWriter<'a> {
    out: &'a mut dyn Write,
    /// The names of all events, which must be known before the first line is written.
    events: Vec<Arc<str>>,
    grouping: Grouping,
    aggregator: Aggregator,
}

impl FoldedWriter<'_> {
    fn flush(&mut self) -> Result<()> {
        let empty = Aggregator::new(self.grouping.clone());
        let full = std::mem::replace(&mut self.aggregator, empty);
        let profile = full.finish(self.events.clone());
        for line in lines(&profile, 0) {
            writeln!(self.out, "{line}")?;
        }
        Ok(())
    }
}

impl Visitor for FoldedWriter<'_> {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        if self.aggregator.size() > MAX_PROFILE_SIZE {
            self.flush()?;
        }
        self.aggregator.begin_segment(segment)
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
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

/// Returns the lines of `profile`. A frame with fewer than `min_samples` samples in it and in its
/// callees is left out, and those samples count for its caller.
pub fn lines(profile: &Profile, min_samples: u64) -> impl Iterator<Item = String> {
    let samples_below = profile.samples_below_nodes();
    let mut counts: BTreeMap<LineKey, u64> = BTreeMap::new();
    for entry in profile.entries() {
        let mut stack = entry.key.stack;
        while stack != NodeIndex::ROOT && samples_below[stack.0 as usize] < min_samples {
            stack = profile.caller_of(stack);
        }
        let key = LineKey { event: entry.key.event, task: entry.key.task, stack };
        *counts.entry(key).or_default() += entry.weight.samples;
    }
    counts.into_iter().map(|(key, count)| format!("{} {count}", fold(profile, &key)))
}

/// Returns the part of a line before its count.
fn fold(profile: &Profile, key: &LineKey) -> String {
    let mut names: Vec<Option<&str>> = Vec::new();
    // The counts of different events must not add up, so with several, each is a root.
    if profile.events().len() > 1
        && let Some(event) = profile.events().get(key.event.as_usize())
    {
        names.push(Some(event));
    }
    names.extend(profile.task_values(key.task).iter().map(Option::as_deref));
    let first_frame = names.len();
    names.extend(profile.frames_of(key.stack).map(|frame| profile.frame(frame).name.as_deref()));
    names[first_frame..].reverse();

    let escaped: Vec<String> =
        names.into_iter().map(|name| escape(name.unwrap_or("[unknown]"))).collect();
    escaped.join(";")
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
