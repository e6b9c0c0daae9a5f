//! [`Filter`], which says which samples a query wants: by [`TimeWindow`], event, CPU and task.

use super::patterns::{matches_name, matches_pattern};
use super::{Key, KeyValue, NamespacePattern};
use crate::model::{CpuId, TimeSpan, UnixNs};
use crate::reader::{HostName, Idleness, Inputs, Segment, TaskOrCgroup};

/// The time from `since` up to just before `until`. The default has no limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeWindow {
    pub since: UnixNs,
    pub until: UnixNs,
}

impl Default for TimeWindow {
    fn default() -> Self {
        Self { since: UnixNs::MIN, until: UnixNs::MAX }
    }
}

impl TimeWindow {
    /// Returns whether it has a start or an end.
    pub fn is_bounded(self) -> bool {
        self != Self::default()
    }

    /// Returns whether `time` is inside it.
    #[inline]
    pub fn contains(self, time: UnixNs) -> bool {
        self.since <= time && time < self.until
    }

    /// Returns whether a part of `span` is inside it.
    pub fn overlaps(self, span: TimeSpan<UnixNs>) -> bool {
        span.from < self.until && span.to >= self.since
    }

    /// Returns the part of `span` that is inside it.
    pub fn clip(self, span: TimeSpan<UnixNs>) -> Option<TimeSpan<UnixNs>> {
        let from = span.from.max(self.since);
        let to = span.to.max(span.from).min(self.until);
        self.overlaps(span).then_some(TimeSpan { from, to })
    }
}

/// The values of one flag such as `--container`. A task must match one of them.
#[derive(Clone, Debug)]
pub struct NameFilter {
    pub key: Key,
    pub patterns: Vec<String>,
}

/// A value that a key must have exactly, as when `top` opens a row.
#[derive(Clone, Debug)]
pub struct ExactValue {
    pub key: Key,
    pub value: KeyValue,
}

/// What a query takes for its samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    /// Those of the perf events.
    #[default]
    Samples,
    /// The waits that are no more idle than this, as samples of one event.
    Waits { up_to: Idleness },
}

/// The tests that a sample must all pass. Where a test has several values, any one of them will do.
///
/// The default accepts every sample.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub source: Source,
    pub window: TimeWindow,
    /// Patterns of event names.
    pub events: Vec<String>,
    pub cpus: Option<Vec<CpuId>>,
    pub names: Vec<NameFilter>,
    pub namespaces: Vec<NamespacePattern>,
    pub exact_values: Vec<ExactValue>,
}

impl Filter {
    /// Returns whether it takes waits instead of samples.
    pub fn takes_waits(&self) -> bool {
        self.source != Source::Samples
    }

    /// Returns whether it tests anything but the time.
    pub fn is_selective(&self) -> bool {
        self.has_task_filter() || self.cpus.is_some() || !self.events.is_empty()
    }

    /// Returns whether [`Self::matches`] can be false.
    pub fn has_task_filter(&self) -> bool {
        !(self.names.is_empty() && self.namespaces.is_empty() && self.exact_values.is_empty())
    }

    /// Returns whether it accepts the event with this name.
    pub fn matches_event(&self, name: &str) -> bool {
        self.events.is_empty() || self.events.iter().any(|pattern| matches_name(pattern, name))
    }

    /// Returns whether it accepts a CPU. An unknown one passes only if no CPUs were chosen.
    pub fn matches_cpu(&self, cpu: Option<CpuId>) -> bool {
        match &self.cpus {
            Some(cpus) => cpu.is_some_and(|cpu| cpus.contains(&cpu)),
            None => true,
        }
    }

    /// Returns whether it accepts a task or a cgroup. This compares strings, so callers cache it.
    pub fn matches(&self, segment: &Segment, subject: TaskOrCgroup<'_>) -> bool {
        let matches_names = |NameFilter { key, patterns }: &NameFilter| {
            patterns.iter().any(|pattern| matches_pattern(pattern, *key, segment, subject))
        };
        let matches_namespace = |pattern: &NamespacePattern| pattern.matches(segment, subject);
        let matches_exactly =
            |exact: &ExactValue| exact.key.task_value(segment, subject) == exact.value;
        self.names.iter().all(matches_names)
            && (self.namespaces.is_empty() || self.namespaces.iter().any(matches_namespace))
            && self.exact_values.iter().all(matches_exactly)
    }

    /// Returns whether `--host` accepts a host. One without a name passes only if none was chosen.
    pub fn matches_host(&self, host: &HostName) -> bool {
        let name = host.as_deref().unwrap_or_default();
        self.names.iter().filter(|names| names.key == Key::Host).all(|names| {
            !name.is_empty() && names.patterns.iter().any(|pattern| matches_name(pattern, name))
        })
    }

    /// Returns the time that `inputs` have of the hosts that it accepts, whatever its window is.
    pub fn span_of(&self, inputs: &Inputs) -> Option<TimeSpan<UnixNs>> {
        inputs.span_of_hosts(|host| self.matches_host(host))
    }

    /// Returns all of it but the time window, as flags in an order that is the same for equal
    /// filters.
    #[cfg(feature = "export")]
    pub fn canonical_string(&self) -> String {
        let mut flags = Vec::new();
        for NameFilter { key, patterns } in &self.names {
            flags.extend(patterns.iter().map(|pattern| format!("--{} {pattern}", key.name())));
        }
        flags.extend(self.namespaces.iter().map(|pattern| format!("--ns {pattern}")));
        flags.extend(self.events.iter().map(|event| format!("--event {event}")));
        flags.extend(self.cpus.iter().flatten().map(|cpu| format!("--cpu {cpu}")));
        flags.sort();
        flags.join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_includes_its_start_but_not_its_end() {
        let span = |from, to| TimeSpan::new(UnixNs(from), UnixNs(to));
        let window = TimeWindow { since: UnixNs(10), until: UnixNs(20) };
        assert!(window.contains(UnixNs(10)));
        assert!(!window.contains(UnixNs(20)));
        assert_eq!(window.clip(span(0, 10)), Some(span(10, 10)));
        assert_eq!(window.clip(span(15, 30)), Some(span(15, 20)));
        assert_eq!(window.clip(span(20, 30)), None);
    }
}
