//! [`Filter`], which says which samples a query wants: by [`TimeWindow`], event, CPU and task.

use super::patterns::{matches_name, matches_pattern};
use super::{Key, KeyValue, LabelPattern, NamespacePattern};
use crate::error::{Error, Result};
use crate::format::{LocationId, StackId};
use crate::model::{CpuId, TimeSpan, UnixNs};
use crate::reader::{HostName, Idleness, Inputs, Segment, TaskOrCgroup, own_frame};

use std::time::Duration;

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
    pub labels: Vec<LabelPattern>,
    pub namespaces: Vec<NamespacePattern>,
    /// Patterns for the frame keys of the code that ran.
    pub frames: Vec<NameFilter>,
    pub exact_values: Vec<ExactValue>,
}

impl Filter {
    /// Makes it accept only what `other` accepts too. It fails if both have a list of which one
    /// value is enough, and which cannot be joined.
    pub fn narrow_to(&mut self, other: Self) -> Result<()> {
        let has_both = (!self.events.is_empty() && !other.events.is_empty())
            || (!self.namespaces.is_empty() && !other.namespaces.is_empty())
            || (self.cpus.is_some() && other.cpus.is_some());
        if has_both {
            return Err(Error::usage("a side's cpu, event or ns cannot be given as a flag too"));
        }
        self.window.since = self.window.since.max(other.window.since);
        self.window.until = self.window.until.min(other.window.until);
        self.events.extend(other.events);
        self.cpus = self.cpus.take().or(other.cpus);
        self.names.extend(other.names);
        self.labels.extend(other.labels);
        self.namespaces.extend(other.namespaces);
        self.frames.extend(other.frames);
        Ok(())
    }

    /// Returns the filter for all tasks of the hosts that it accepts, in another window.
    pub fn of_whole_hosts(&self, window: TimeWindow) -> Self {
        let hosts = self.names.iter().filter(|names| names.key == Key::Host);
        Self { window, names: hosts.cloned().collect(), ..Self::default() }
    }

    /// Returns whether it takes either all samples of an event in a workload, or none.
    pub fn takes_whole_workloads(&self) -> bool {
        let keys =
            self.names.iter().map(|it| it.key).chain(self.exact_values.iter().map(|it| it.key));
        keys.into_iter().all(Key::joins_workloads)
            && self.namespaces.is_empty()
            && self.cpus.is_none()
            && self.frames.is_empty()
    }

    /// Returns the longest step of the thinned data that its hosts have in `span`, or else zero.
    pub fn resolution(&self, inputs: &Inputs, span: TimeSpan<UnixNs>) -> Duration {
        let thinned = inputs.segments().filter(|segment| segment.thinning.is_some());
        let in_span = thinned.filter(|it| it.span.from < span.to && span.from < it.span.to);
        in_span
            .filter(|it| self.matches_host(&it.host))
            .map(|it| it.step())
            .max()
            .unwrap_or_default()
    }

    /// Returns `window` with each end that is in a thinned step moved out to that step's edge.
    pub fn widen_to_steps(&self, inputs: &Inputs, window: TimeWindow) -> TimeWindow {
        let step_at = |time: UnixNs| self.resolution(inputs, TimeSpan::at(time));
        TimeWindow {
            since: window.since.round_down_to(step_at(window.since)),
            until: window.until.round_up_to(step_at(window.until)),
        }
    }

    /// Returns whether it takes waits instead of samples.
    pub fn takes_waits(&self) -> bool {
        self.source != Source::Samples
    }

    /// Returns whether it tests anything but the time.
    pub fn is_selective(&self) -> bool {
        self.has_task_filter() || self.has_sample_filter()
    }

    /// Returns whether it tests what only samples have, and no counter: a CPU, an event or a frame.
    pub fn has_sample_filter(&self) -> bool {
        self.cpus.is_some() || !self.events.is_empty() || !self.frames.is_empty()
    }

    /// Returns whether [`Self::matches`] can be false.
    pub fn has_task_filter(&self) -> bool {
        !(self.names.is_empty()
            && self.labels.is_empty()
            && self.namespaces.is_empty()
            && self.exact_values.is_empty())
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
            && LabelPattern::all_match(&self.labels, segment, subject)
            && (self.namespaces.is_empty() || self.namespaces.iter().any(matches_namespace))
            && self.exact_values.iter().all(matches_exactly)
    }

    /// Returns whether it accepts the code at `location`. Callers cache this too.
    pub fn matches_frame(&self, segment: &Segment, location: LocationId) -> bool {
        self.frames.iter().all(|NameFilter { key, patterns }| {
            let address =
                || Key::Address.frame_value(segment, location).filter(|_| *key == Key::Sym);
            let name = key.frame_value(segment, location).or_else(address);
            name.is_some_and(|name| patterns.iter().any(|pattern| matches_name(pattern, &name)))
        })
    }

    /// Returns whether it accepts the function in which a thread with this stack waits.
    pub fn matches_wait_stack(&self, segment: &Segment, stack: StackId) -> bool {
        self.frames.is_empty() || self.matches_frame(segment, own_frame(segment, stack))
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
        for NameFilter { key, patterns } in self.names.iter().chain(&self.frames) {
            flags.extend(patterns.iter().map(|pattern| format!("--{} {pattern}", key.name())));
        }
        flags.extend(self.labels.iter().map(|pattern| format!("--label {pattern}")));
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
