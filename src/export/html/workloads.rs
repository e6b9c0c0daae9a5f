//! The workloads of the page, with their counters.

use super::shown_name;
use super::stacks::Timeline;
use crate::model::Counter;
use crate::query::stats::{StatsRow, Totals};
use crate::query::why::{Finding, Subject, WorkloadId};
use crate::query::{Key, KeyValue, TimeBuckets};
use crate::util::units;
use crate::view::Zone;
use crate::view::stats::throttled_share;
use foldhash::HashMap;
use indexmap::IndexSet;
use serde::Serialize;

/// The keys that tell workloads apart.
pub const WORKLOAD_KEYS: [Key; 2] = [Key::Host, Key::Workload];
/// The workloads beyond this many of the busiest become one.
const MAX_WORKLOADS: usize = 250;

/// The counters of a workload or of the host. Each list has a value for each step, or is empty if
/// all are zero or unknown.
#[derive(Default, Serialize)]
pub struct Counters {
    /// Percentages of the periods, and of the time.
    throttled: Vec<u32>,
    cpu_pressure: Vec<u32>,
    memory_pressure: Vec<u32>,
    io_pressure: Vec<u32>,
    memory_mib: Vec<u32>,
    memory_limit_mib: Option<u32>,
    kills: Vec<Kill>,
}

/// The OOM kills of one step.
#[derive(Serialize)]
struct Kill {
    step: usize,
    text: String,
}

impl Counters {
    fn new(row: &StatsRow, buckets: TimeBuckets, zone: &Zone) -> Self {
        const MIB: f64 = (1 << 20) as f64;
        let series = |value_of: &dyn Fn(&Totals) -> Option<f64>| {
            let at =
                |index| row.timeline.get(&index).and_then(value_of).unwrap_or(0.0).round() as u32;
            let values: Vec<u32> = (0..buckets.count()).map(at).collect();
            if values.iter().any(|&value| value > 0) { values } else { Vec::new() }
        };
        let step = buckets.step().as_secs_f64();
        let pressure =
            |counter| series(&|totals| Some(100.0 * (totals.get(counter)? / step).min(1.0)));
        let mut kills = Vec::new();
        for kill in &row.kills {
            let victim = shown_name(kill.comm.as_deref().unwrap_or("a process"));
            let text = format!("{victim} was killed at {}", zone.format(kill.time, "%T"));
            kills.push(Kill { step: buckets.index_of(kill.time), text });
        }
        // Without the tracepoint, only the counter has them.
        for (&step, totals) in row.timeline.iter().filter(|_| row.kills.is_empty() && !row.is_host)
        {
            if let Some(count @ 1..) = totals.get(Counter::OomKills).map(|count| count as u64) {
                kills.push(Kill { step, text: units::counted(count, "OOM kill") });
            }
        }
        Self {
            throttled: series(&|totals| Some(100.0 * throttled_share(totals)?)),
            cpu_pressure: pressure(Counter::CpuPressure),
            memory_pressure: pressure(Counter::MemoryPressure),
            io_pressure: pressure(Counter::IoPressure),
            memory_mib: series(&|totals| Some((totals.get(Counter::MemoryPeak)? / MIB).ceil())),
            memory_limit_mib: row
                .totals
                .get(Counter::MemoryLimit)
                .map(|it| (it / MIB).round() as u32),
            kills,
        }
    }
}

/// One workload of the page.
#[derive(Default, Serialize)]
pub struct Workload {
    pub name: String,
    image: Option<String>,
    #[serde(flatten)]
    counters: Counters,
}

/// Returns the workload that has these values for the [`WORKLOAD_KEYS`].
pub fn workload_id(values: &[KeyValue]) -> WorkloadId {
    WorkloadId { host: values[0].clone(), name: values[1].clone().unwrap_or("[unknown]".into()) }
}

/// The workloads of the page, the busiest first. If some are left out, a last one stands for those.
pub struct Workloads {
    ids: IndexSet<WorkloadId>,
    list: Vec<Workload>,
    left_out_count: usize,
    host: Option<Counters>,
}

impl Workloads {
    /// Chooses the busiest of `timelines`, and all that have a finding.
    pub fn choose(timelines: &[&Timeline], findings: &[Finding], subjects: &[Subject]) -> Self {
        let mut all: IndexSet<WorkloadId> =
            timelines.iter().flat_map(|it| it.workloads()).cloned().collect();
        let mut ids: IndexSet<WorkloadId> = all.iter().take(MAX_WORKLOADS).cloned().collect();
        ids.extend(findings.iter().map(|finding| finding.workload.clone()));
        all.extend(ids.iter().cloned());
        let has_several_hosts = ids.iter().any(|id| id.host != ids[0].host);
        let images: HashMap<&WorkloadId, &KeyValue> =
            subjects.iter().map(|it| (&it.id, &it.image)).collect();
        let describe = |id: &WorkloadId| Workload {
            name: match id.host.as_deref().filter(|_| has_several_hosts) {
                Some(host) => shown_name(&format!("{} on {host}", id.name)),
                None => shown_name(&id.name),
            },
            image: images.get(id).and_then(|image| image.as_deref()).map(shown_name),
            counters: Counters::default(),
        };
        let mut list: Vec<Workload> = ids.iter().map(describe).collect();
        let left_out_count = all.len() - ids.len();
        if left_out_count > 0 {
            list.push(Workload { name: "[other workloads]".into(), ..Workload::default() });
        }
        Self { ids, list, left_out_count, host: None }
    }

    /// Gives the workloads and the host their counters.
    pub fn add_counters(&mut self, rows: Vec<StatsRow>, buckets: TimeBuckets, zone: &Zone) {
        let has_one_host = rows.iter().filter(|row| row.is_host).count() == 1;
        for row in rows {
            if row.is_host {
                self.host = has_one_host.then(|| Counters::new(&row, buckets, zone));
            } else if let Some(index) = self.ids.get_index_of(&workload_id(&row.values)) {
                self.list[index].counters = Counters::new(&row, buckets, zone);
            }
        }
    }

    /// Returns the position of a workload, or of the one that stands for those left out.
    pub fn index_of(&self, id: &WorkloadId) -> usize {
        self.ids.get_index_of(id).unwrap_or(self.list.len().saturating_sub(1))
    }

    /// Returns them all.
    pub fn list(&self) -> &[Workload] {
        &self.list
    }

    /// Returns the counters of the whole host, if there is one and the filter has kept them.
    pub fn host(&self) -> Option<&Counters> {
        self.host.as_ref()
    }

    /// Returns the sentence on the workloads that are left out, if there are any.
    pub fn note(&self) -> Option<String> {
        let count = units::counted(self.left_out_count as u64, "lesser workload");
        (self.left_out_count > 0)
            .then(|| format!("To fit the page, [other workloads] stands for {count}."))
    }
}
