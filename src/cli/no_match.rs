//! The warning for a filter that matches nothing. It lists what the recording does hold.

use super::input::QueryContext;
use crate::error::Result;
use crate::model::UnixNs;
use crate::query::{
    self, Aggregated, Filter, Grouping, Key, RowOptions, SampleRef, StackDetail, Visitor,
};
use crate::reader::{Segment, TaskOrCgroup};
use crate::util::{text, units};
use indexmap::IndexSet;

const MAX_LISTED_VALUES: usize = 12;

/// Returns `complaint`, the time that the recording spans, and the values that it has for each key
/// that the filter tests and for `extra_key`. That takes a second scan, with only the time window.
pub fn explain(context: &QueryContext, complaint: &str, extra_key: Option<Key>) -> Result<String> {
    let QueryContext { inputs, filter, zone } = context;
    let keys = tested_keys(filter, extra_key);
    let window_only = Filter { source: filter.source, window: filter.window, ..Filter::default() };
    let Aggregated { profile, summary } =
        query::aggregate(inputs, &window_only, Grouping::new(&keys, StackDetail::Leaf))?;

    let mut lines = vec![match inputs.span() {
        Some(span) => format!("{complaint}. The recording spans {}.", zone.format_span(span)),
        None => format!("{complaint}. The recording is empty."),
    }];
    if filter.window.is_bounded() {
        let since = match filter.window.since {
            UnixNs::MIN => "its start".into(),
            time => zone.format(time, "%F %T %Z"),
        };
        let until = match filter.window.until {
            UnixNs::MAX => "its end".into(),
            time => zone.format(time, "%F %T %Z"),
        };
        let samples = units::counted(summary.samples(), "sample");
        lines.push(format!("From {since} to {until} it holds {samples}."));
    }
    if summary.samples() > 0 {
        if !filter.events.is_empty() {
            let names = summary.events.iter().map(|event| &*event.name);
            lines.push(format!("event: {}", list_distinct(names)));
        }
        let tables = query::tabulate(&profile, RowOptions::default());
        for (index, key) in keys.iter().enumerate() {
            let rows = tables.iter().flat_map(|table| &table.rows);
            let values = rows.filter_map(|row| row.values[index].as_deref());
            lines.push(format!("{}: {}", key.name(), list_distinct(values)));
        }
    }
    if keys.contains(&Key::Container) && summary.samples() > 0 && extra_key.is_none() {
        lines.push("For a unit or a cgroup, use --workload.".into());
    }
    if !filter.labels.is_empty() {
        lines.push("`nsrecord containers NAME` shows a container's labels.".into());
    }
    Ok(lines.join("\n"))
}

/// Returns the keys whose values `filter` tests, and `extra_key`.
fn tested_keys(filter: &Filter, extra_key: Option<Key>) -> Vec<Key> {
    let mut keys: Vec<Key> =
        filter.names.iter().chain(&filter.frames).map(|names| names.key).collect();
    if !filter.labels.is_empty() {
        keys.push(Key::Container);
    }
    keys.extend(extra_key);
    if filter.cpus.is_some() {
        keys.push(Key::Cpu);
    }
    if !filter.namespaces.is_empty() {
        keys.push(Key::Namespaces);
    }
    keys.dedup();
    keys
}

/// Returns the first few distinct `values` with commas between them, and how many more there are.
pub fn list_distinct<'a>(values: impl Iterator<Item = &'a str>) -> String {
    let distinct: IndexSet<&str> = values.collect();
    if distinct.is_empty() {
        return "none".into();
    }
    let listed: Vec<_> =
        distinct.iter().take(MAX_LISTED_VALUES).map(|value| text::printable(value)).collect();
    match distinct.len() - listed.len() {
        0 => listed.join(", "),
        unlisted => format!("{} and {unlisted} more", listed.join(", ")),
    }
}

/// A [`Visitor`] that notes whether a filter accepts any task or cgroup.
struct MatchFinder<'a> {
    filter: &'a Filter,
    has_match: bool,
}

impl Visitor for MatchFinder<'_> {
    const WANTS_SAMPLES: bool = false;

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        let tasks = segment.contexts().iter().map(TaskOrCgroup::Task);
        let cgroups = segment.cgroups().iter().map(|cgroup| TaskOrCgroup::Cgroup(cgroup.id));
        self.has_match |= tasks.chain(cgroups).any(|subject| self.filter.matches(segment, subject));
        Ok(())
    }

    fn on_sample(&mut self, _: &Segment, _: &SampleRef<'_>) -> Result<()> {
        Ok(())
    }
}

/// Returns whether the filter accepts any workload in its window, even one without samples.
#[cfg_attr(not(feature = "export"), expect(dead_code))]
pub fn has_matching_workload(context: &QueryContext) -> Result<bool> {
    let mut finder = MatchFinder { filter: &context.filter, has_match: false };
    query::scan(&context.inputs, &context.filter, &mut finder)?;
    Ok(finder.has_match)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_each_value_once_and_counts_those_that_it_leaves_out() {
        assert_eq!(list_distinct(std::iter::empty()), "none");
        assert_eq!(list_distinct("b a b".split(' ')), "b, a");
        let many = list_distinct("a b c d e f g h i j k l m n a".split(' '));
        assert!(many.ends_with("k, l and 2 more"), "{many}");
    }
}
