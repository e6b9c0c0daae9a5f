//! `nsrecord containers`: who ran when, and whose a namespace or a cgroup id is.

use super::grid::{Align, Grid, write_csv};
use super::times::rfc3339;
use super::{ABSENT, Style, TableFormat, Zone, missing, write_json};
use crate::error::Result;
use crate::format::entries::{Context, Namespace};
use crate::query::{
    self, Filter, Findings, Hit, Identity, Key, NamespacePattern, Segment, Visitor,
};
use foldhash::HashMap;
use serde_json::{Map, Value, json};
use std::io::Write;
use std::rc::Rc;

/// One run of a container. A restart gets a new cgroup, and so a new entry.
#[derive(Default)]
struct Entry {
    identity: Rc<Identity>,
    host: String,
    cgroup: query::Value,
    kernel_id: Option<u64>,
    labels: Vec<(String, String)>,
    started: Option<i64>,
    ended: Option<i64>,
    /// Kinds and labels of the set that has most namespaces of its own. A runtime passes through others as it starts one.
    namespaces: Vec<(String, String)>,
    own_namespaces: usize,
    samples: u64,
    is_wanted: bool,
}

pub struct Census<'a> {
    filter: &'a Filter,
    /// Names, ids, inodes and cgroup ids, of which a container must have one.
    asked: &'a [String],
    entries: Vec<Entry>,
    /// By boot, container id and cgroup id.
    places: HashMap<(String, query::Value, Option<u64>), usize>,
    /// The entry of each of the segment's contexts.
    of_context: Vec<Option<usize>>,
}

impl<'a> Census<'a> {
    pub fn new(filter: &'a Filter, asked: &'a [String]) -> Self {
        Self {
            filter,
            asked,
            entries: Vec::new(),
            places: HashMap::default(),
            of_context: Vec::new(),
        }
    }

    fn is_asked(&self, segment: &Segment, context: &Context) -> bool {
        let has_inode = |pattern: NamespacePattern| {
            segment
                .namespaces(context.namespaces)
                .iter()
                .any(|member| pattern.matches(member.kind, member.inode, segment.ordinal(member)))
        };
        let answers = |word: &String| {
            [Key::Container, Key::Pod, Key::Cgroup]
                .into_iter()
                .any(|key| query::names(word, key, segment, context))
                || word.parse().is_ok_and(has_inode)
        };
        (self.asked.is_empty() || self.asked.iter().any(answers))
            && self.filter.wants_context(segment, context)
    }

    fn enter(&mut self, segment: &Segment, context: &Context) -> Option<usize> {
        let identity =
            Some(segment.identity(context)).filter(|identity| identity.container.is_some())?;
        let top = segment.dictionary.cgroups.get(identity.top);
        let kernel_id = top.map(|cgroup| cgroup.kernel_id).filter(|&id| id != 0);
        let index = *self
            .places
            .entry((segment.origin.boot_id.clone(), identity.container_id.clone(), kernel_id))
            .or_insert(self.entries.len());
        if index == self.entries.len() {
            self.entries.push(Entry {
                host: segment.origin.host.clone(),
                cgroup: segment.cgroup_path(top.map_or(context.cgroup, |top| top.id)),
                kernel_id,
                ..Entry::default()
            });
        }
        let entry = &mut self.entries[index];
        entry.started =
            entry.started.or(top.and_then(|cgroup| cgroup.created).map(|time| segment.wall(time)));
        entry.ended = entry.ended.or(segment
            .dictionary
            .removals
            .get(&identity.top)
            .map(|&time| segment.wall(time)));
        if let Some(container) =
            segment.dictionary.containers.get(&identity.top).filter(|_| entry.labels.is_empty())
        {
            entry.labels = container.labels.clone();
        }
        entry.identity = identity;
        Some(index)
    }

    fn listed(&self) -> Vec<&Entry> {
        let lived_then = |entry: &&Entry| {
            self.filter
                .window
                .clip((entry.started.unwrap_or(i64::MIN), entry.ended.unwrap_or(i64::MAX)))
                .is_some()
        };
        let mut entries: Vec<&Entry> =
            self.entries.iter().filter(|entry| entry.is_wanted).filter(lived_then).collect();
        entries.sort_by_key(|entry| (entry.started, &entry.identity.container));
        entries
    }

    pub fn is_empty(&self) -> bool {
        self.listed().is_empty()
    }

    pub fn write(
        &self,
        out: &mut dyn Write,
        format: TableFormat,
        findings: &Findings,
        zone: &Zone,
        style: Style,
    ) -> Result<()> {
        let entries = self.listed();
        match format {
            TableFormat::Json => {
                let mut document = Map::from_iter([(
                    "containers".to_owned(),
                    entries.iter().map(|entry| Value::from(entry.fields())).collect(),
                )]);
                document.extend(missing::json(findings));
                write_json(out, &document)?;
            }
            TableFormat::Csv => {
                write_csv(out, Entry::default().fields().keys())?;
                entries.iter().try_for_each(|entry| {
                    write_csv(out, entry.fields().values().map(|value| plain(value, "")))
                })?;
            }
            TableFormat::Text => {
                for (index, entry) in entries.iter().enumerate() {
                    write!(out, "{}", if index == 0 { "" } else { "\n" })?;
                    entry.card(zone).write(out, style)?;
                }
            }
        }
        Ok(())
    }
}

fn plain(value: &Value, absent: &str) -> String {
    match value {
        Value::Null => absent.into(),
        Value::String(text) => text.clone(),
        Value::Object(pairs) => pairs
            .iter()
            .map(|(name, value)| format!("{name}={}", plain(value, absent)))
            .collect::<Vec<_>>()
            .join(" "),
        other => other.to_string(),
    }
}

impl Entry {
    fn fields(&self) -> Map<String, Value> {
        let pairs = |pairs: &[(String, String)]| {
            pairs.iter().map(|(name, value)| (name.clone(), json!(value))).collect::<Map<_, _>>()
        };
        let Identity {
            container, container_id, image, runtime, pod, pod_uid, pod_namespace, ..
        } = &*self.identity;
        let fields = json!({
            "container": container, "container_id": container_id, "image": image, "runtime": runtime, "pod": pod, "pod_uid": pod_uid, "namespace": pod_namespace,
            "host": self.host, "started": self.started.map(rfc3339), "ended": self.ended.map(rfc3339), "cgroup": self.cgroup, "kernel_cgroup_id": self.kernel_id,
            "namespaces": pairs(&self.namespaces), "labels": pairs(&self.labels), "samples": self.samples,
        });
        if let Value::Object(fields) = fields { fields } else { Map::new() }
    }

    /// A few lines for each container, since one line of all this would fit no terminal.
    fn card(&self, zone: &Zone) -> Grid {
        let fields = self.fields();
        let field = |name: &str| plain(&fields[name], ABSENT);
        let at = |time: Option<i64>, otherwise: &str| {
            time.map_or_else(|| otherwise.into(), |time| zone.format(time, "%F %T"))
        };
        let mut grid = Grid::default();
        grid.column("container", Align::Fixed);
        grid.column(crate::text::printable(&field("container")), Align::Left);
        let mut line = |title: &str, text: String| grid.row([title.into(), text]);
        line(
            "id",
            format!("{} ({})", field("container_id"), plain(&fields["runtime"], "runtime unknown")),
        );
        self.identity.image.iter().for_each(|image| line("image", image.to_string()));
        self.identity.pod_uid.iter().for_each(|uid| {
            line("pod", format!("{}/{} ({uid})", field("namespace"), field("pod")))
        });
        if self.kernel_id.is_some() {
            line(
                "lifetime",
                format!(
                    "{} to {}",
                    at(self.started, "before the recording"),
                    at(self.ended, "after the recording")
                ),
            );
        }
        line(
            "cgroup",
            field("cgroup") + &self.kernel_id.map_or_else(String::new, |id| format!(" (id {id})")),
        );
        for (index, members) in self.namespaces.chunks(4).enumerate() {
            line(
                if index == 0 { "namespaces" } else { "" },
                members
                    .iter()
                    .map(|(kind, label)| format!("{kind}:{label}"))
                    .collect::<Vec<_>>()
                    .join(" "),
            );
        }
        line("samples", field("samples"));
        grid
    }
}

impl Visitor for Census<'_> {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        // A cgroup stands for a context without a task, so that a container is listed even if none of it was sampled.
        for cgroup in segment.dictionary.cgroups.items() {
            let context = Context { cgroup: cgroup.id, ..Context::default() };
            if let Some(index) = self.enter(segment, &context) {
                self.entries[index].is_wanted |= self.is_asked(segment, &context);
            }
        }
        let contexts = segment.dictionary.contexts.items();
        self.of_context = contexts.iter().map(|context| self.enter(segment, context)).collect();
        let placed: Vec<(&Context, usize)> = contexts
            .iter()
            .zip(&self.of_context)
            .filter_map(|(context, index)| Some((context, (*index)?)))
            .collect();
        for &(context, index) in &placed {
            let (entry, own) =
                (&mut self.entries[index], segment.own_namespaces(context.namespaces).count());
            if own >= entry.own_namespaces && !segment.namespaces(context.namespaces).is_empty() {
                entry.own_namespaces = own;
                entry.namespaces = segment
                    .namespaces(context.namespaces)
                    .iter()
                    .map(|member| {
                        (Namespace::kind_name(member.kind), segment.namespace_label(member))
                    })
                    .collect();
            }
        }
        for (context, index) in placed {
            let is_inside = self.entries[index].own_namespaces == 0
                || segment.own_namespaces(context.namespaces).count() * 2
                    > self.entries[index].own_namespaces;
            self.entries[index].is_wanted |= is_inside && self.is_asked(segment, context);
        }
        Ok(())
    }

    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()> {
        if let Some(index) =
            segment.dictionary.contexts.index(hit.row.context).and_then(|at| self.of_context[at])
        {
            self.entries[index].samples += 1;
        }
        Ok(())
    }
}
