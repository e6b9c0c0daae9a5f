//! The flags that say what to sample and how. `record` and `top` share them.

use super::runtime_dirs::RuntimeDirArgs;
use crate::agent::RecordOptions;
use crate::events::{CallGraph, Sampling};
use crate::model::{CpuId, Pid};
use crate::observers::{MAX_STATS_INTERVAL, ObserverOptions};
use crate::sys;
use crate::util::units;
use std::time::Duration;

/// The CPUs in one flag's value. A bare `Vec` would make clap expect one value for each.
#[derive(Clone, Debug)]
pub struct CpuList(pub Vec<CpuId>);

/// Parses a list such as `0,2-3`.
pub fn parse_cpus(list: &str) -> Result<CpuList, String> {
    units::parse_cpu_list(list).map(CpuList)
}

fn parse_call_graph(mode: &str) -> Result<CallGraph, String> {
    let mode = mode.trim().to_lowercase();
    match mode.as_str() {
        "none" | "no" => Ok(CallGraph::None),
        "fp" => Ok(CallGraph::FramePointer),
        "dwarf" => Ok(CallGraph::Dwarf(32 << 10)),
        _ => {
            let size = mode.strip_prefix("dwarf,").ok_or("write none, fp, dwarf or dwarf,BYTES")?;
            // A size that is too large is refused later, with the limit.
            Ok(CallGraph::Dwarf(units::parse_size(size)?.try_into().unwrap_or(u32::MAX)))
        }
    }
}

/// Parses a size into bytes. As in perf, a bare number counts pages.
fn parse_ring_size(size: &str) -> Result<usize, String> {
    let bytes = match size.parse::<u64>() {
        Ok(pages) => pages.saturating_mul(sys::page_size() as u64),
        Err(_) => units::parse_size(size)?,
    };
    if bytes == 0 { Err("a ring cannot be empty".into()) } else { Ok(bytes as usize) }
}

/// The value of `--stats`, which is `None` for `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct StatsInterval(Option<Duration>);

fn parse_stats_interval(text: &str) -> Result<StatsInterval, String> {
    const MIN_INTERVAL: Duration = Duration::from_millis(100);
    if ["off", "none", "no", "0"].contains(&text.trim().to_lowercase().as_str()) {
        return Ok(StatsInterval(None));
    }
    match units::parse_duration(text)? {
        interval if (MIN_INTERVAL..=MAX_STATS_INTERVAL).contains(&interval) => {
            Ok(StatsInterval(Some(interval)))
        }
        _ => Err("write off, or a time from 100ms to 5m".into()),
    }
}

/// The flags that become [`RecordOptions`].
#[derive(clap::Args, Debug)]
pub struct SamplingArgs {
    /// Sample the whole host
    #[arg(short = 'a', long = "all-cpus")]
    all: bool,
    /// Sample only these CPUs, such as 0,2-3
    #[arg(short = 'C', value_name = "LIST", value_parser = parse_cpus)]
    cpus: Option<CpuList>,
    /// Sample only this cgroup and its descendants, by its path from the hierarchy's root.
    /// Repeatable
    #[arg(short = 'G', value_name = "PATH")]
    cgroups: Vec<String>,
    /// Sample only these processes, with their threads and children
    #[arg(short = 'p', value_name = "PID", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u32).range(1..1 << 31))]
    #[arg(conflicts_with_all = ["all", "cgroups"])]
    pids: Vec<u32>,
    /// Software, hardware or raw events, pmu/terms/ or group:tracepoint with globs; :u and :k
    /// narrow them [default: cpu-clock]
    #[arg(short = 'e', value_name = "EVENT")]
    events: Vec<String>,
    /// Samples a second for clocks and counters [default: 99]
    #[arg(short = 'F', long = "freq", value_name = "HZ")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..1 << 40))]
    frequency: Option<u64>,
    /// One sample in N occurrences [default: every hit of a tracepoint]
    #[arg(short = 'c', long = "count", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..1 << 63))]
    period: Option<u64>,
    /// How stacks are taken: none, fp, or dwarf[,BYTES] for code without frame pointers, which
    /// copies 32K [default: fp]
    #[arg(long, value_name = "MODE", value_parser = parse_call_graph)]
    call_graph: Option<CallGraph>,
    /// Take stacks, which is the default
    #[arg(short = 'g')]
    stacks: bool,
    /// Keep the idle task's cpu-clock samples, which include the interrupts on idle CPUs
    #[arg(long)]
    idle: bool,
    /// How often to read each cgroup's counters, or off for neither counters nor OOM kills
    /// [default: 10s]
    #[arg(long, value_name = "INTERVAL|off", value_parser = parse_stats_interval)]
    stats: Option<StatsInterval>,
    /// Also record where threads wait, and for whom. This copies stacks, as dwarf does
    #[arg(long, visible_alias = "off-cpu", overrides_with = "no_waits")]
    waits: bool,
    /// Undo an earlier --waits, such as the service's
    #[arg(long)]
    no_waits: bool,
    /// With --call-graph dwarf, do not read the functions of Python, Java and JavaScript
    #[arg(long)]
    no_runtime_frames: bool,
    /// The size of each CPU's sample ring, in pages or like 4M
    #[arg(short = 'm', long = "mmap-pages", value_name = "PAGES|SIZE")]
    #[arg(value_parser = parse_ring_size)]
    ring_size: Option<usize>,
    /// The name under which this host is recorded [default: its hostname]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    #[command(flatten)]
    runtime_dirs: RuntimeDirArgs,
}

impl SamplingArgs {
    /// Returns whether a flag says what to sample.
    pub fn has_target(&self) -> bool {
        self.all || self.cpus.is_some() || !self.cgroups.is_empty() || !self.pids.is_empty()
    }

    /// Sets the interval of the counters, unless `--stats` has.
    #[cfg(feature = "top")]
    pub fn with_default_stats(self, interval: Duration) -> Self {
        Self { stats: self.stats.or(Some(StatsInterval(Some(interval)))), ..self }
    }

    /// Returns the options that the flags stand for.
    pub fn options(self) -> RecordOptions {
        let default_interval = ObserverOptions::default().stats_interval;
        RecordOptions {
            events: self.events,
            sampling: Sampling {
                frequency: self.frequency,
                period: self.period,
                call_graph: self.call_graph.unwrap_or_default(),
                includes_idle: self.idle,
            },
            cpus: self.cpus.map(|list| list.0),
            cgroups: self.cgroups,
            pids: self.pids.into_iter().map(Pid).collect(),
            observers: ObserverOptions {
                stats_interval: self.stats.map_or(default_interval, |interval| interval.0),
                waits: self.waits,
                runtime_frames: !self.no_runtime_frames,
            },
            ring_bytes: self.ring_size,
            runtime_dirs: self.runtime_dirs.into(),
            host_name: self.hostname,
            ..RecordOptions::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_graph_modes_are_spelled_as_in_perf() {
        assert_eq!(parse_call_graph("no"), Ok(CallGraph::None));
        assert_eq!(parse_call_graph("dwarf"), Ok(CallGraph::Dwarf(32_768)));
        assert_eq!(parse_call_graph("dwarf,8K"), Ok(CallGraph::Dwarf(8192)));
        for wrong in ["lbr", "fp,8K", "dwarf,", "dwarf8K"] {
            assert!(parse_call_graph(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_ring_size_without_a_unit_counts_pages() {
        assert_eq!(parse_ring_size("8"), Ok(8 * sys::page_size()));
        assert_eq!(parse_ring_size("4M"), Ok(4 << 20));
        assert!(parse_ring_size("0").is_err());
    }
}
