//! What `-e` accepts.

use super::pmu;
use super::tracefs::Tracefs;
use crate::error::{Error, Result};
use crate::format::entries::{EventInfo, call_graph};
use crate::text;
use std::path::Path;

const HARDWARE: u32 = 0;
const CACHE: u32 = 3;
const RAW: u32 = 4;
const DEFAULT_FREQUENCY: u64 = 99;
/// The kernel's timer fires no faster, so a shorter period would give each sample the wrong weight.
const SHORTEST_CLOCK_PERIOD: u64 = 10_000;
const MOST_EVENTS: usize = 4096;

/// By config, with `|` between spellings.
const SOFTWARE_EVENTS: [&str; 12] = [
    "cpu-clock",
    "task-clock",
    "page-faults|faults",
    "context-switches|cs",
    "cpu-migrations|migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "dummy",
    "bpf-output",
    "cgroup-switches",
];
const HARDWARE_EVENTS: [&str; 10] = [
    "cycles|cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches|branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend|idle-cycles-frontend",
    "stalled-cycles-backend|idle-cycles-backend",
    "ref-cycles",
];
const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];
const CACHE_OPERATIONS: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

/// How a sample's stack is taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallGraph {
    /// Only the sampled instruction.
    None,
    /// The kernel follows frame pointers.
    #[default]
    FramePointer,
    /// The kernel copies this many bytes of the stack, and the recorder unwinds them. They are never stored.
    Dwarf(u32),
}

impl CallGraph {
    /// With a size that the kernel takes: whole words, in a record of less than 64 KiB.
    pub(crate) fn checked(self) -> Result<Self> {
        const LARGEST_COPY: u32 = 65_528;
        match self {
            Self::Dwarf(bytes @ 1..=65_536) => {
                Ok(Self::Dwarf(bytes.next_multiple_of(8).min(LARGEST_COPY)))
            }
            Self::Dwarf(_) => Err(Error::usage("the copy of a stack must be from 8 bytes to 64K")
                .remedy("Write --call-graph dwarf for 32K, or like --call-graph dwarf,16K.")),
            other => Ok(other),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    Frequency(u64),
    Period(u64),
}

/// The options that apply to all events.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sampling {
    pub frequency: Option<u64>,
    pub period: Option<u64>,
    pub call_graph: CallGraph,
    pub idle: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EventSpec {
    pub name: String,
    pub perf_type: u32,
    pub config: [u64; 3],
    /// Set for every event that [`parse_events`] gives.
    pub rate: Option<Rate>,
    /// Any of `u`, `k`, `h`, `G`, `H` and up to three `p`.
    pub modifiers: String,
    pub format: String,
}

impl EventSpec {
    pub fn is_clock(&self) -> bool {
        self.perf_type == EventInfo::SOFTWARE && self.config[0] <= 1
    }

    pub fn is_hardware(&self) -> bool {
        self.perf_type != EventInfo::SOFTWARE && self.perf_type != EventInfo::TRACEPOINT
    }

    /// Whether it counts occurrences in the kernel, which frequency mode weighs wrongly when they come in bursts.
    pub fn counts_hits(&self) -> bool {
        !self.is_clock() && !self.is_hardware()
    }

    /// The weight of every sample, if it is the same for all.
    pub fn fixed_period(&self) -> Option<u64> {
        match self.rate? {
            Rate::Period(period) => Some(period),
            Rate::Frequency(hertz) => {
                self.is_clock().then_some((1_000_000_000 / hertz).max(SHORTEST_CLOCK_PERIOD))
            }
        }
    }

    pub fn info(&self, id: u32, stacks: CallGraph) -> EventInfo {
        EventInfo {
            id,
            name: self.name.clone(),
            perf_type: self.perf_type,
            perf_config: self.config[0],
            frequency: if let Some(Rate::Frequency(hertz)) = self.rate { hertz } else { 0 },
            period: self.fixed_period().unwrap_or(0),
            call_graph: match stacks {
                CallGraph::None => call_graph::NONE,
                CallGraph::FramePointer => call_graph::FRAME_POINTER,
                CallGraph::Dwarf(_) => call_graph::DWARF,
            },
            format: self.format.clone(),
        }
    }
}

/// Every event with a built-in name: the name, the type and the config.
fn named_events() -> Vec<(String, u32, u64)> {
    let mut events = Vec::new();
    for (perf_type, table) in
        [(EventInfo::SOFTWARE, &SOFTWARE_EVENTS[..]), (HARDWARE, &HARDWARE_EVENTS[..])]
    {
        for (config, names) in (0..).zip(table) {
            events.extend(names.split('|').map(|name| (name.to_owned(), perf_type, config)));
        }
    }
    for (cache, cache_name) in (0..).zip(CACHES) {
        for (operation, results) in (0..).zip(CACHE_OPERATIONS) {
            events.extend((0..).zip(results).map(|(result, name)| {
                (format!("{cache_name}-{name}"), CACHE, cache | operation << 8 | result << 16)
            }));
        }
    }
    events
}

/// The usual name of an event, or else its numbers.
pub fn event_name(perf_type: u32, config: u64) -> String {
    let known = named_events().into_iter().find(|event| (event.1, event.2) == (perf_type, config));
    known.map_or_else(
        || match perf_type {
            EventInfo::TRACEPOINT => format!("tracepoint:{config}"),
            RAW => format!("r{config:x}"),
            _ => format!("type={perf_type},config={config:#x}"),
        },
        |event| event.0,
    )
}

/// Splits at commas, except between the slashes of `pmu/a,b/`.
fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut in_terms = false;
    let separates = move |c: char| {
        in_terms ^= c == '/';
        c == ',' && !in_terms
    };
    list.split(separates).map(str::trim)
}

fn are_modifiers(text: &str) -> bool {
    text.chars().all(|c| "ukhGHp".contains(c)) && text.matches('p').count() <= 3
}

/// Resolves lists of events, in their order and without repeats. `devices` is sysfs's folder of PMUs.
pub fn parse_events(
    lists: &[String],
    sampling: &Sampling,
    devices: &Path,
) -> Result<Vec<EventSpec>> {
    let mut events: Vec<EventSpec> = Vec::new();
    let mut tracefs = None;
    let default = ["cpu-clock".to_owned()];
    for text in
        if lists.is_empty() { &default } else { lists }.iter().flat_map(|list| split_list(list))
    {
        for event in parse_one(text, devices, &mut tracefs)? {
            if !events.iter().any(|other| other.name == event.name) {
                events.push(event);
            }
        }
    }
    if events.len() > MOST_EVENTS {
        return Err(Error::usage(format!(
            "{} events are too many; the limit is {MOST_EVENTS}",
            events.len()
        )));
    }
    // Beside a clock or a counter, -F is for that one, and tracepoints keep every hit.
    let only_hits = events.iter().all(EventSpec::counts_hits);
    for event in &mut events {
        let (frequency, period) =
            (sampling.frequency.map(Rate::Frequency), sampling.period.map(Rate::Period));
        let rate = if event.counts_hits() {
            period.or(frequency.filter(|_| only_hits)).unwrap_or(Rate::Period(1))
        } else {
            frequency.or(period).unwrap_or(Rate::Frequency(DEFAULT_FREQUENCY))
        };
        event.rate = Some(match event.rate.unwrap_or(rate) {
            Rate::Frequency(0) | Rate::Period(0) => {
                return Err(Error::usage(format!(
                    "the frequency or period of {} is zero",
                    event.name
                )));
            }
            Rate::Period(period) if event.is_clock() => {
                Rate::Period(period.max(SHORTEST_CLOCK_PERIOD))
            }
            rate => rate,
        });
    }
    Ok(events)
}

fn parse_one(text: &str, devices: &Path, tracefs: &mut Option<Tracefs>) -> Result<Vec<EventSpec>> {
    let malformed = || {
        Error::usage(format!("'{text}' is not an event")).remedy(
            "Write it like cpu-clock, cycles:u, r01c2, cpu/event=0x3c/ or sched:sched_switch.",
        )
    };
    let (base, terms, modifiers) = match text.split('/').collect::<Vec<_>>()[..] {
        [base, terms, modifiers] => (base, Some(terms), modifiers.trim_start_matches(':')),
        [whole] => whole
            .rsplit_once(':')
            .filter(|(_, tail)| are_modifiers(tail))
            .map_or((whole, None, ""), |(base, tail)| (base, None, tail)),
        _ => return Err(malformed()),
    };
    if base.is_empty() || !are_modifiers(modifiers) {
        return Err(malformed());
    }
    let mut spec =
        EventSpec { name: text.into(), modifiers: modifiers.into(), ..EventSpec::default() };
    let mut pmu_terms = Vec::new();
    for term in terms.into_iter().flat_map(|terms| terms.split(',')).filter(|term| !term.is_empty())
    {
        match term.split_once('=') {
            Some(("period", value)) => {
                spec.rate = Some(Rate::Period(text::parse_number(value).ok_or_else(malformed)?))
            }
            Some(("freq", value)) => {
                spec.rate = Some(Rate::Frequency(text::parse_number(value).ok_or_else(malformed)?))
            }
            Some(("name", value)) => spec.name = value.into(),
            _ => pmu_terms.push(term),
        }
    }
    let raw = base
        .strip_prefix('r')
        .and_then(|digits| u64::from_str_radix(digits, 16).ok())
        .map(|config| (RAW, config));
    let built_in = named_events()
        .into_iter()
        .find(|(name, ..)| name == base)
        .map(|(_, perf_type, config)| (perf_type, config));
    match (built_in.or(raw), base.split_once(':')) {
        (Some((perf_type, config)), _) if pmu_terms.is_empty() => {
            (spec.perf_type, spec.config[0]) = (perf_type, config)
        }
        (None, Some((groups, names))) if pmu_terms.is_empty() => {
            let tracefs = match tracefs {
                Some(tracefs) => tracefs,
                None => tracefs.insert(Tracefs::open()?),
            };
            let mut events = Vec::new();
            for name in tracefs.names(groups, names) {
                events.extend(tracefs.load(name)?.map(|point| {
                    let name = spec.name.replacen(base, &point.name, 1);
                    EventSpec {
                        name,
                        perf_type: EventInfo::TRACEPOINT,
                        config: [point.id, 0, 0],
                        format: point.format,
                        ..spec.clone()
                    }
                }));
            }
            return if events.is_empty() { Err(unknown_event(base)) } else { Ok(events) };
        }
        _ if terms.is_some() => {
            (spec.perf_type, spec.config) = pmu::resolve(devices, base, &pmu_terms)?
        }
        _ => return Err(unknown_event(base)),
    }
    Ok(vec![spec])
}

fn unknown_event(name: &str) -> Error {
    let mut known: Vec<String> = named_events().into_iter().map(|(name, ..)| name).collect();
    known.extend(Tracefs::open().map(|tracefs| tracefs.names("*", "*")).unwrap_or_default());
    Error::usage(format!("unknown event '{name}'")).remedy(
        match text::nearest(name, known.iter().map(String::as_str))[..] {
            [] => "Try cpu-clock, a hardware event such as cycles, or a tracepoint such as sched:sched_switch.".into(),
            ref nearest => format!("The nearest names are: {}.", nearest.join(", ")),
        },
    )
}
