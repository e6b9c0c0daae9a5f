//! [`ContainerList`], the query of `nsrecord containers`: one [`ContainerRun`] for each container.

use super::patterns::matches_pattern;
use super::stats::Totals;
use super::{Detail, Filter, Key, NamespacePattern, SampleRef, Visitor};
use crate::error::Result;
use crate::format::records::TaskContext;
use crate::format::{CgroupId, ChunkHeader, ContextId, Observations, SegmentIndex};
use crate::model::{Label, MonotonicNs, NamespaceKind, TimeSpan, UnixNs};
use crate::reader::{IdCache, Segment, TaskOrCgroup, WorkloadLabels};
use foldhash::HashMap;
use std::sync::Arc;

/// One of a container's namespaces.
#[derive(Clone, Debug)]
pub struct ContainerNamespace {
    pub kind: NamespaceKind,
    /// Its inode, with `#N` if other namespaces had that before.
    pub label: String,
}

/// One run of a container. A restart gets a new cgroup, and so is another run.
#[derive(Default)]
pub struct ContainerRun {
    /// Its names, as the latest segment has them.
    pub names: Arc<WorkloadLabels>,
    pub host: String,
    pub cgroup_path: Option<Arc<str>>,
    pub kernel_cgroup_id: Option<u64>,
    /// The labels and annotations that its runtime's files gave it.
    pub labels: Vec<Label>,
    /// `None` if it is older than the recording.
    pub started: Option<UnixNs>,
    /// `None` if it outlived the recording.
    pub ended: Option<UnixNs>,
    /// The namespaces of its task that shares the fewest with the host. The runtime's own process
    /// passes through other sets while it starts the container.
    pub namespaces: Vec<ContainerNamespace>,
    pub samples: u64,
    /// Its exit code, or 128 and the number of the signal that killed it.
    pub exit_status: Option<u8>,
    /// Its counters, from the intervals that end in the window.
    pub totals: Totals,
    /// The kills in it that the tracepoint has reported.
    kill_count: u64,
    /// How many of `namespaces` are not the host's.
    own_namespace_count: usize,
    /// Whether its cgroup or one of its tasks has matched the query.
    is_selected: bool,
}

impl ContainerRun {
    /// Takes the namespaces of `task` as the container's, unless another task had more of its own.
    fn update_namespaces(&mut self, segment: &Segment, task: &TaskContext) {
        let namespaces = segment.namespaces(task.namespaces);
        let own_count = segment.own_namespaces(task.namespaces).count();
        if namespaces.is_empty() || own_count < self.own_namespace_count {
            return;
        }
        self.own_namespace_count = own_count;
        self.namespaces.clear();
        for namespace in namespaces {
            let label = segment.namespace_label(namespace);
            self.namespaces.push(ContainerNamespace { kind: namespace.kind, label });
        }
    }

    /// Returns whether a task in its cgroup is also in most of its namespaces.
    ///
    /// The runtime's own process is not, and must not make the host's namespaces match.
    fn has_entered(&self, segment: &Segment, task: &TaskContext) -> bool {
        self.own_namespace_count == 0
            || segment.own_namespaces(task.namespaces).count() * 2 > self.own_namespace_count
    }
}

/// What is the same for one run of a container in all segments.
#[derive(PartialEq, Eq, Hash)]
struct RunKey {
    boot_id: String,
    container_id: Option<Arc<str>>,
    kernel_cgroup_id: Option<u64>,
}

/// A [`Visitor`] that lists the containers in a recording, and counts their samples.
pub struct ContainerList<'a> {
    filter: &'a Filter,
    /// Names, ids, namespace inodes and cgroup ids. If there are any, a container must match one.
    patterns: &'a [String],
    runs: Vec<ContainerRun>,
    run_indices: HashMap<RunKey, usize>,
    /// The position in `runs` for each context of the current segment that is in a container.
    context_runs: IdCache<ContextId, usize>,
    /// The same for each cgroup that is the root of a container.
    root_runs: HashMap<CgroupId, usize>,
}

impl<'a> ContainerList<'a> {
    /// Creates it for a scan with `filter`.
    pub fn new(filter: &'a Filter, patterns: &'a [String]) -> Self {
        Self {
            filter,
            patterns,
            runs: Vec::new(),
            run_indices: HashMap::default(),
            context_runs: IdCache::default(),
            root_runs: HashMap::default(),
        }
    }

    /// Returns the runs that match the query and overlap its time window, oldest first.
    pub fn finish(self) -> Vec<ContainerRun> {
        let mut runs = self.runs;
        runs.retain(|run| {
            let started = run.started.unwrap_or(UnixNs::MIN);
            let ended = run.ended.unwrap_or(UnixNs::MAX);
            run.is_selected && self.filter.window.overlaps(TimeSpan::new(started, ended))
        });
        for run in &mut runs {
            run.totals.ensure_kills(run.kill_count);
        }
        runs.sort_by_key(|run| (run.started, run.names.container.clone()));
        runs
    }

    /// Returns whether a task or a cgroup matches both the filter and one of the patterns.
    fn matches(&self, segment: &Segment, subject: TaskOrCgroup<'_>) -> bool {
        let is_match = |pattern: &String| {
            let keys = [Key::Container, Key::Pod, Key::Cgroup];
            keys.into_iter().any(|key| matches_pattern(pattern, key, segment, subject))
                || pattern
                    .parse::<NamespacePattern>()
                    .is_ok_and(|namespace| namespace.matches(segment, subject))
        };
        (self.patterns.is_empty() || self.patterns.iter().any(is_match))
            && self.filter.matches(segment, subject)
    }

    /// Adds or updates the run that a task or a cgroup belongs to, and returns its position.
    /// Returns `None` for one that is in no container.
    fn upsert_run(&mut self, segment: &Segment, subject: TaskOrCgroup<'_>) -> Option<usize> {
        let names = segment.labels(subject);
        names.container.as_ref()?;
        let root = names.root_cgroup.and_then(|id| segment.cgroup(id));
        let kernel_cgroup_id = root.and_then(|root| root.kernel_id);
        let key = RunKey {
            boot_id: segment.header().boot_id.clone(),
            container_id: names.container_id.clone(),
            kernel_cgroup_id,
        };
        let index = *self.run_indices.entry(key).or_insert_with(|| {
            self.runs.push(ContainerRun {
                host: segment.header().host.clone(),
                cgroup_path: segment.cgroup_path(root.map_or(subject.cgroup(), |root| root.id)),
                kernel_cgroup_id,
                ..ContainerRun::default()
            });
            self.runs.len() - 1
        });

        let run = &mut self.runs[index];
        run.names = names;
        if let Some(root) = root {
            let to_unix = |time| segment.to_unix(time);
            run.started = run.started.or(root.created.map(to_unix));
            run.ended = run.ended.or(segment.removal_time(root.id).map(to_unix));
            if run.labels.is_empty()
                && let Some(metadata) = segment.container(root.id)
            {
                run.labels = metadata.labels.clone();
            }
        }
        Some(index)
    }
}

impl Visitor for ContainerList<'_> {
    fn detail(&self, _: &SegmentIndex) -> Detail {
        Detail::Tasks
    }

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        // Going by cgroups lists a container even if none of its tasks was sampled.
        self.root_runs.clear();
        for cgroup in segment.cgroups() {
            let subject = TaskOrCgroup::Cgroup(cgroup.id);
            if let Some(index) = self.upsert_run(segment, subject) {
                self.runs[index].is_selected |= self.matches(segment, subject);
                let run = &mut self.runs[index];
                // The first process may be one level down, as in Podman's `container`.
                if run.names.root_cgroup == Some(cgroup.id) {
                    self.root_runs.insert(cgroup.id, index);
                    run.exit_status = segment.exit_status(cgroup.id).or(run.exit_status);
                } else if run.names.root_cgroup == Some(cgroup.parent) {
                    run.exit_status = run.exit_status.or(segment.exit_status(cgroup.id));
                }
            }
        }
        self.context_runs.reset(segment);
        for task in segment.contexts() {
            if let Some(index) = self.upsert_run(segment, TaskOrCgroup::Task(task)) {
                self.context_runs.insert(segment, task.id, index);
                self.runs[index].update_namespaces(segment, task);
            }
        }
        // Only now is it known which namespaces are each container's.
        for task in segment.contexts() {
            if let Some(index) = self.context_runs.get(segment, task.id)
                && self.runs[index].has_entered(segment, task)
                && self.matches(segment, TaskOrCgroup::Task(task))
            {
                self.runs[index].is_selected = true;
            }
        }
        Ok(())
    }

    fn on_observations(
        &mut self,
        segment: &Segment,
        header: &ChunkHeader,
        observations: &Observations,
    ) -> Result<()> {
        let is_in_window =
            |time: MonotonicNs| self.filter.window.contains(time.to_unix(header.wall_offset));
        for row in observations.counters.iter().filter(|row| is_in_window(row.span.to)) {
            if let Some(&index) = self.root_runs.get(&row.cgroup) {
                self.runs[index].totals.add_interval(&row.counters, 1.0, true);
            }
        }
        for kill in observations.oom_kills.iter().filter(|kill| is_in_window(kill.time)) {
            if let Some(index) = self.context_runs.get(segment, kill.victim) {
                self.runs[index].kill_count += 1;
            }
        }
        Ok(())
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        if let Some(index) = self.context_runs.get(segment, sample.encoded.context) {
            self.runs[index].samples += sample.count;
        }
        Ok(())
    }
}
