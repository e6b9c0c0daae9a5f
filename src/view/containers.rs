//! The output of `nsrecord containers`: [`ContainerRun`]s as text, a [`ContainersJson`] or CSV.

use super::losses::SummaryJson;
use super::stats::{memory_use, percent, size, throttled_share};
use super::table::{ColumnKind, Table};
use super::times::rfc3339;
use super::{ABSENT, Style, Zone, csv, json};
use crate::model::{Counter, UnixNs};
use crate::query::ContainerRun;
use crate::reader::ScanSummary;
use crate::util::{text, units};
use indexmap::IndexMap;
use serde::Serialize;
use std::collections::BTreeSet;
use std::io::{self, Write};

const NAMESPACES_PER_LINE: usize = 4;

/// The digits of an id that `docker ps` shows.
const SHORT_ID_DIGITS: usize = 12;

/// Writes one line for each container, as `docker ps -a` does. A column that none has is left out.
pub fn write_table(
    out: &mut dyn Write,
    runs: &[ContainerRun],
    zone: &Zone,
    style: Style,
) -> io::Result<()> {
    let Some(first) = runs.first() else { return Ok(()) };
    let has_several_hosts = runs.iter().any(|run| run.host != first.host);
    let times = runs.iter().flat_map(|run| run.started.into_iter().chain(run.ended));
    let days: BTreeSet<String> = times.map(|time| zone.format(time, "%F")).collect();
    let pattern = if days.len() == 1 && style.is_terminal() { "%T" } else { "%F %T" };
    let cells_of = |run: &ContainerRun| {
        let id = run.names.container_id.as_deref();
        [
            id.map(|id| format!("{id:.SHORT_ID_DIGITS$}")),
            run.names.container.as_deref().map(String::from),
            run.names.image.as_deref().map(String::from),
            has_several_hosts.then(|| run.host.clone()),
            run.started.map(|time| zone.format(time, pattern)),
            run.ended.map(|time| zone.format(time, pattern)),
            Some(status(run)),
            run.totals.get(Counter::CpuTime).map(units::rounded),
            size(&run.totals, Counter::MemoryPeak),
            Some(run.samples.to_string()),
        ]
    };
    let columns = [
        ("id", ColumnKind::FixedText),
        ("container", ColumnKind::Text),
        ("image", ColumnKind::Text),
        ("host", ColumnKind::Text),
        ("started", ColumnKind::FixedText),
        ("ended", ColumnKind::FixedText),
        ("status", ColumnKind::FixedText),
        ("cpu s", ColumnKind::Number),
        ("peak memory", ColumnKind::Number),
        ("samples", ColumnKind::Number),
    ];
    let rows: Vec<_> = runs.iter().map(cells_of).collect();
    let shown: Vec<usize> =
        (0..columns.len()).filter(|&index| rows.iter().any(|row| row[index].is_some())).collect();
    let mut table = Table::default();
    for &index in &shown {
        let (title, kind) = columns[index];
        table.add_column(title, kind);
    }
    table.set_optional(&["samples", "peak memory", "id", "cpu s"]);
    for row in &rows {
        table.add_row(shown.iter().map(|&index| row[index].as_deref().unwrap_or(ABSENT)));
    }
    if let Some(day) = days.first().filter(|_| pattern == "%T") {
        writeln!(out, "# Times are on {day}")?;
    }
    table.write(out, style)
}

/// Returns how a container was at the recording's end, in Docker's words.
fn status(run: &ContainerRun) -> String {
    let state = match (run.exit_status, run.ended, run.kernel_cgroup_id) {
        (Some(status), ..) => format!("Exited ({status})"),
        (None, Some(_), _) => "Exited".into(),
        (None, None, Some(_)) => "Up".into(),
        // Only a container that has a cgroup of its own has a known lifetime.
        (None, None, None) => ABSENT.into(),
    };
    if whole(run, Counter::OomKills) > Some(0) { state + ", OOM" } else { state }
}

/// Writes a few lines for each container, with all that is known of it.
pub fn write_details(
    out: &mut dyn Write,
    runs: &[ContainerRun],
    zone: &Zone,
    style: Style,
) -> io::Result<()> {
    for (index, run) in runs.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        render_details(run, zone).write(out, style)?;
    }
    Ok(())
}

/// Returns a table of two columns, with the container's name in the line of titles.
fn render_details(run: &ContainerRun, zone: &Zone) -> Table {
    let names = &*run.names;
    let mut table = Table::default();
    table.add_column("container", ColumnKind::FixedText);
    let name = names.container.as_deref().unwrap_or(ABSENT);
    table.add_column(text::printable(name), ColumnKind::Text);

    let id = names.container_id.as_deref().unwrap_or(ABSENT);
    let runtime = names.runtime.as_deref().unwrap_or("runtime unknown");
    table.add_row(["id", &format!("{id} ({runtime})")]);
    if let Some(image) = &names.image {
        table.add_row(["image", image]);
    }
    if let Some(uid) = &names.pod_uid {
        let namespace = names.pod_namespace.as_deref().unwrap_or(ABSENT);
        let pod = names.pod.as_deref().unwrap_or(ABSENT);
        table.add_row(["pod", &format!("{namespace}/{pod} ({uid})")]);
    }
    let cgroup = run.cgroup_path.as_deref().unwrap_or(ABSENT);
    // Only a container that has a cgroup of its own has a known lifetime.
    if let Some(cgroup_id) = run.kernel_cgroup_id {
        let format = |time: UnixNs| zone.format(time, "%F %T");
        let started = run.started.map_or("before the recording".into(), format);
        let ended = run.ended.map_or("after the recording".into(), format);
        table.add_row(["lifetime", &format!("{started} to {ended}")]);
        table.add_row(["cgroup", &format!("{cgroup} (id {cgroup_id})")]);
    } else {
        table.add_row(["cgroup", cgroup]);
    }
    for (index, namespaces) in run.namespaces.chunks(NAMESPACES_PER_LINE).enumerate() {
        let words: Vec<String> = namespaces
            .iter()
            .map(|namespace| format!("{}:{}", namespace.kind, namespace.label))
            .collect();
        table.add_row([if index == 0 { "namespaces" } else { "" }, &words.join(" ")]);
    }
    for (index, label) in run.labels.iter().enumerate() {
        let title = if index == 0 { "labels" } else { "" };
        table.add_row([title, &format!("{}={}", label.key, label.value)]);
    }
    table.add_row(["samples", &run.samples.to_string()]);
    if let Some(seconds) = run.totals.get(Counter::CpuTime) {
        let limit =
            run.totals.get(Counter::CpuLimit).map(|cores| format!(", limit {cores:.2} cores"));
        let throttled = throttled_share(&run.totals)
            .map(|share| format!(", throttled in {} of periods", percent(share)));
        table.add_row([
            "cpu",
            &format!(
                "{seconds:.1} s{}{}",
                limit.unwrap_or_default(),
                throttled.unwrap_or_default()
            ),
        ]);
    }
    if let Some(memory) = memory_use(&run.totals) {
        table.add_row(["memory", &memory]);
    }
    if let Some(kills @ 1..) = whole(run, Counter::OomKills) {
        table.add_row(["oom kills", &kills.to_string()]);
    }
    if let Some(status) = run.exit_status {
        table.add_row(["exit status", &status.to_string()]);
    }
    table
}

/// Returns one of a container's counters as a whole number.
fn whole(run: &ContainerRun, counter: Counter) -> Option<u64> {
    Some(run.totals.rounded(counter)? as u64)
}

/// The document of `containers --format json`.
#[derive(Serialize)]
struct ContainersJson<'a> {
    containers: Vec<ContainerJson<'a>>,
    #[serde(flatten)]
    summary: SummaryJson<'a>,
}

/// One run of a container. CSV has the same fields as its columns.
#[derive(Serialize)]
struct ContainerJson<'a> {
    container: Option<&'a str>,
    container_id: Option<&'a str>,
    image: Option<&'a str>,
    runtime: Option<&'a str>,
    pod: Option<&'a str>,
    pod_uid: Option<&'a str>,
    /// The pod's Kubernetes namespace.
    namespace: Option<&'a str>,
    host: &'a str,
    started: Option<String>,
    ended: Option<String>,
    cgroup: Option<&'a str>,
    kernel_cgroup_id: Option<u64>,
    /// The inodes of its Linux namespaces, by their kinds.
    namespaces: IndexMap<String, &'a str>,
    labels: IndexMap<String, &'a str>,
    samples: u64,
    exit_status: Option<u8>,
    oom_kills: Option<u64>,
    cpu_seconds: Option<f64>,
    throttled_seconds: Option<f64>,
    memory_peak_bytes: Option<u64>,
}

const CSV_TITLES: [&str; 20] = [
    "container",
    "container_id",
    "image",
    "runtime",
    "pod",
    "pod_uid",
    "namespace",
    "host",
    "started",
    "ended",
    "cgroup",
    "kernel_cgroup_id",
    "namespaces",
    "labels",
    "samples",
    "exit_status",
    "oom_kills",
    "cpu_seconds",
    "throttled_seconds",
    "memory_peak_bytes",
];

impl<'a> ContainerJson<'a> {
    fn new(run: &'a ContainerRun) -> Self {
        let names = &*run.names;
        let namespaces =
            run.namespaces.iter().map(|namespace| (namespace.kind.to_string(), &*namespace.label));
        Self {
            container: names.container.as_deref(),
            container_id: names.container_id.as_deref(),
            image: names.image.as_deref(),
            runtime: names.runtime.as_deref(),
            pod: names.pod.as_deref(),
            pod_uid: names.pod_uid.as_deref(),
            namespace: names.pod_namespace.as_deref(),
            host: &run.host,
            started: run.started.map(rfc3339),
            ended: run.ended.map(rfc3339),
            cgroup: run.cgroup_path.as_deref(),
            kernel_cgroup_id: run.kernel_cgroup_id,
            namespaces: namespaces.collect(),
            labels: run.labels.iter().map(|label| (label.key.clone(), &*label.value)).collect(),
            samples: run.samples,
            exit_status: run.exit_status,
            oom_kills: whole(run, Counter::OomKills),
            cpu_seconds: run.totals.rounded(Counter::CpuTime),
            throttled_seconds: run.totals.rounded(Counter::ThrottledTime),
            memory_peak_bytes: whole(run, Counter::MemoryPeak),
        }
    }

    /// Returns its cells under [`CSV_TITLES`].
    fn csv_cells(self) -> [String; CSV_TITLES.len()] {
        [
            csv::optional(self.container),
            csv::optional(self.container_id),
            csv::optional(self.image),
            csv::optional(self.runtime),
            csv::optional(self.pod),
            csv::optional(self.pod_uid),
            csv::optional(self.namespace),
            self.host.into(),
            csv::optional(self.started),
            csv::optional(self.ended),
            csv::optional(self.cgroup),
            csv::optional(self.kernel_cgroup_id),
            assignments(&self.namespaces),
            assignments(&self.labels),
            self.samples.to_string(),
            csv::optional(self.exit_status),
            csv::optional(self.oom_kills),
            csv::optional(self.cpu_seconds.map(csv::fraction)),
            csv::optional(self.throttled_seconds.map(csv::fraction)),
            csv::optional(self.memory_peak_bytes),
        ]
    }
}

/// Returns a map as `name=value name=value`.
fn assignments(map: &IndexMap<String, &str>) -> String {
    let words: Vec<String> = map.iter().map(|(name, value)| format!("{name}={value}")).collect();
    words.join(" ")
}

/// Writes the containers as one line of JSON.
pub fn write_json(
    out: &mut dyn Write,
    runs: &[ContainerRun],
    summary: &ScanSummary,
) -> io::Result<()> {
    let containers = runs.iter().map(ContainerJson::new).collect();
    json::write_line(out, &ContainersJson { containers, summary: SummaryJson::new(summary) })
}

/// Writes a line of titles, and one line of CSV for each container.
pub fn write_csv(out: &mut dyn Write, runs: &[ContainerRun]) -> io::Result<()> {
    csv::write_line(out, CSV_TITLES)?;
    for run in runs {
        csv::write_line(out, ContainerJson::new(run).csv_cells())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_csv_columns_are_the_json_fields() {
        let json = serde_json::to_value(ContainerJson::new(&ContainerRun::default())).unwrap();
        assert!(json.as_object().unwrap().keys().eq(CSV_TITLES), "{json}");
    }
}
