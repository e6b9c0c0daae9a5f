//! The options that say what to sample and how.

use crate::agent::RecordOptions;
use crate::host::DataRoots;
use crate::ring::{self, CallGraph, Sampling};
use crate::text;

#[derive(Clone, Debug)]
pub struct CpuList(pub Vec<u32>);

pub fn parse_cpus(list: &str) -> Result<CpuList, String> {
    text::parse_cpu_list(list).map(CpuList)
}

fn parse_call_graph(mode: &str) -> Result<CallGraph, String> {
    match mode.split_once(',').unwrap_or((mode, "32K")) {
        ("none" | "no", _) if !mode.contains(',') => Ok(CallGraph::None),
        ("fp", _) if !mode.contains(',') => Ok(CallGraph::FramePointer),
        ("dwarf", size) => {
            Ok(CallGraph::Dwarf(text::parse_size(size)?.try_into().unwrap_or(u32::MAX)))
        }
        _ => Err("write none, fp, dwarf or dwarf,BYTES".into()),
    }
}

/// As in perf, a bare number counts pages.
fn parse_ring_size(size: &str) -> Result<usize, String> {
    let bytes = size.parse::<u64>().map_or_else(
        |_| text::parse_size(size),
        |pages| Ok(pages.saturating_mul(ring::page_size() as u64)),
    )?;
    if bytes == 0 { Err("a ring cannot be empty".into()) } else { Ok(bytes as usize) }
}

/// What to sample and how. `top` shares these.
#[derive(clap::Args, Debug)]
pub struct SamplingArguments {
    /// Sample the whole host
    #[arg(short = 'a', long = "all-cpus")]
    all: bool,
    /// Sample only these CPUs, such as 0,2-3
    #[arg(short = 'C', value_name = "LIST", value_parser = parse_cpus)]
    cpus: Option<CpuList>,
    /// Sample only this cgroup and its descendants, by its path from the hierarchy's root. Repeatable
    #[arg(short = 'G', value_name = "PATH")]
    cgroups: Vec<String>,
    /// Sample only these processes, with their threads and children
    #[arg(short = 'p', value_name = "PID", value_delimiter = ',', conflicts_with_all = ["all", "cgroups"], value_parser = clap::value_parser!(u32).range(1..1 << 31))]
    pids: Vec<u32>,
    /// Software, hardware or raw events, pmu/terms/ or group:tracepoint with globs; :u and :k narrow them [default: cpu-clock]
    #[arg(short = 'e', value_name = "EVENT")]
    events: Vec<String>,
    /// Samples a second for clocks and counters [default: 99]
    #[arg(short = 'F', long = "freq", value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..1 << 40))]
    frequency: Option<u64>,
    /// One sample in N occurrences [default: every hit of a tracepoint]
    #[arg(short = 'c', long = "count", value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 63))]
    period: Option<u64>,
    /// How stacks are taken: none, fp, or dwarf[,BYTES] for code without frame pointers, which copies 32K [default: fp]
    #[arg(long, value_name = "MODE", value_parser = parse_call_graph)]
    call_graph: Option<CallGraph>,
    /// Take stacks, which is the default
    #[arg(short = 'g')]
    stacks: bool,
    /// Keep the idle task's cpu-clock samples
    #[arg(long)]
    idle: bool,
    /// The size of each CPU's sample ring, in pages or like 4M
    #[arg(short = 'm', long = "mmap-pages", value_name = "PAGES|SIZE", value_parser = parse_ring_size)]
    ring_size: Option<usize>,
    /// The name under which this host is recorded [default: its hostname]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    #[command(flatten)]
    roots: DataRoots,
}

impl SamplingArguments {
    pub fn has_target(&self) -> bool {
        self.all || self.cpus.is_some() || !self.cgroups.is_empty() || !self.pids.is_empty()
    }

    pub fn options(self) -> RecordOptions {
        let sampling = Sampling {
            frequency: self.frequency,
            period: self.period,
            call_graph: self.call_graph.unwrap_or_default(),
            idle: self.idle,
        };
        RecordOptions {
            events: self.events,
            sampling,
            cpus: self.cpus.map(|list| list.0),
            cgroups: self.cgroups,
            pids: self.pids,
            ring_size: self.ring_size,
            roots: self.roots,
            host_name: self.hostname,
            ..RecordOptions::default()
        }
    }
}
