//! Parsing the text after `-e` into [`EventSpec`]s, and choosing the rate of each.

use super::tracefs::Tracefs;
use super::{builtin, pmu};
use crate::error::{Error, Result};
use crate::format::records::{CallGraphKind, EventInfo, is_clock_event};
use crate::model::{CpuId, EventId};
use crate::util::{text, units};
use perf_event_open_sys::bindings::{PERF_TYPE_RAW, PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT};
use std::path::Path;

const DEFAULT_EVENT: &str = "cpu-clock";
const DEFAULT_FREQUENCY_HZ: u64 = 99;
/// The kernel's timer fires no faster, so a shorter period would give each sample a wrong weight.
const MIN_CLOCK_PERIOD_NS: u64 = 10_000;
const MAX_EVENTS: usize = 4096;

/// How a sample's stack is taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallGraph {
    /// Only the sampled instruction.
    None,
    /// The kernel follows frame pointers.
    #[default]
    FramePointer,
    /// The kernel copies this many bytes of the stack, and the recorder unwinds them. They are
    /// never stored.
    Dwarf(u32),
}

impl CallGraph {
    /// Returns it with a size that the kernel takes: whole words, in a record of less than 64 KiB.
    pub(crate) fn checked(self) -> Result<Self> {
        const MAX_COPY_BYTES: u32 = 65_528;
        match self {
            Self::Dwarf(bytes @ 1..=65_536) => {
                Ok(Self::Dwarf(bytes.next_multiple_of(8).min(MAX_COPY_BYTES)))
            }
            Self::Dwarf(_) => Err(Error::usage("the copy of a stack must be from 8 bytes to 64K")
                .with_remedy("Write --call-graph dwarf for 32K, or like --call-graph dwarf,16K.")),
            other => Ok(other),
        }
    }

    /// Returns how many bytes of the stack each sample copies, if any.
    pub(crate) fn stack_copy_bytes(self) -> Option<u32> {
        match self {
            Self::Dwarf(bytes) => Some(bytes),
            Self::None | Self::FramePointer => None,
        }
    }
}

/// How often an event is sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// This many times a second.
    Frequency(u64),
    /// Once in this many occurrences, which for a clock are nanoseconds.
    Period(u64),
}

/// The options that apply to all events of a recording.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sampling {
    /// `-F`.
    pub frequency: Option<u64>,
    /// `-c`.
    pub period: Option<u64>,
    pub call_graph: CallGraph,
    /// `--idle`: whether clocks also sample the idle task.
    pub includes_idle: bool,
}

/// One event that the user asked for, resolved to the kernel's numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EventSpec {
    pub name: String,
    pub perf_type: u32,
    /// `config`, `config1` and `config2`.
    pub config: [u64; 3],
    /// Set in every event that [`parse_events`] returns.
    pub rate: Option<Rate>,
    /// Any of `u`, `k`, `h`, `G` and `H`, and up to three `p`, as in perf.
    pub modifiers: String,
    /// The text of a tracepoint's `format` file.
    pub tracepoint_format: String,
    /// The CPUs of its PMU, if that names them, as on a hybrid host.
    pub pmu_cpus: Option<Vec<CpuId>>,
}

impl EventSpec {
    /// Returns whether it is `cpu-clock` or `task-clock`.
    pub fn is_clock(&self) -> bool {
        is_clock_event(self.perf_type, self.config[0])
    }

    /// Returns whether it is a tracepoint.
    pub fn is_tracepoint(&self) -> bool {
        self.perf_type == PERF_TYPE_TRACEPOINT
    }

    /// Returns whether it needs a PMU.
    pub fn is_hardware(&self) -> bool {
        self.perf_type != PERF_TYPE_SOFTWARE && !self.is_tracepoint()
    }

    /// Returns whether its PMU is on `cpu`, as far as sysfs says.
    pub fn pmu_covers(&self, cpu: CpuId) -> bool {
        self.pmu_cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu))
    }

    /// Returns whether its modifiers leave out user or kernel code.
    pub fn is_narrowed(&self) -> bool {
        let has = |modifier: char| self.modifiers.contains(modifier);
        (has('u') || has('k') || has('h')) && !(has('u') && has('k'))
    }

    /// Returns whether it counts occurrences in the kernel, as page faults and tracepoints do.
    ///
    /// Frequency mode weighs such events wrongly when they come in bursts.
    pub fn is_occurrence_event(&self) -> bool {
        !self.is_clock() && !self.is_hardware()
    }

    /// Returns the period of every sample, if it is the same for all.
    pub fn fixed_period(&self) -> Option<u64> {
        match self.rate? {
            Rate::Period(period) => Some(period),
            Rate::Frequency(hertz) if self.is_clock() => {
                Some((1_000_000_000 / hertz).max(MIN_CLOCK_PERIOD_NS))
            }
            Rate::Frequency(_) => None,
        }
    }

    /// Returns what a recording says about the event.
    pub fn to_info(&self, id: EventId, call_graph: CallGraph) -> EventInfo {
        EventInfo {
            id,
            name: self.name.clone(),
            perf_type: self.perf_type,
            perf_config: self.config[0],
            frequency: if let Some(Rate::Frequency(hertz)) = self.rate { hertz } else { 0 },
            period: self.fixed_period().unwrap_or(0),
            call_graph: match call_graph {
                CallGraph::None => CallGraphKind::NONE,
                CallGraph::FramePointer => CallGraphKind::FRAME_POINTER,
                CallGraph::Dwarf(_) => CallGraphKind::DWARF,
            },
            format: self.tracepoint_format.clone(),
        }
    }
}

/// Resolves the arguments of `-e`, and returns the events in their order and without repeats.
///
/// `pmu_dir` is sysfs's directory of PMUs.
pub fn parse_events(
    lists: &[String],
    sampling: &Sampling,
    pmu_dir: &Path,
) -> Result<Vec<EventSpec>> {
    let mut texts: Vec<&str> = lists.iter().flat_map(|list| split_list(list)).collect();
    if lists.is_empty() {
        texts.push(DEFAULT_EVENT);
    }
    let mut resolver = Resolver { pmu_dir, tracefs: None };
    let mut events: Vec<EventSpec> = Vec::new();
    for text in texts {
        for event in resolver.resolve(text)? {
            if events.iter().all(|other| other.name != event.name) {
                events.push(event);
            }
        }
    }
    if events.len() > MAX_EVENTS {
        let count = events.len();
        return Err(Error::usage(format!(
            "{count} events are too many; the limit is {MAX_EVENTS}"
        )));
    }
    let has_only_occurrences = events.iter().all(EventSpec::is_occurrence_event);
    for event in &mut events {
        event.rate = Some(choose_rate(event, sampling, has_only_occurrences)?);
    }
    Ok(events)
}

/// Returns the rate that the event's own terms, `-F`, `-c` or the defaults give it.
fn choose_rate(event: &EventSpec, sampling: &Sampling, has_only_occurrences: bool) -> Result<Rate> {
    let frequency = sampling.frequency.map(Rate::Frequency);
    let period = sampling.period.map(Rate::Period);
    let common_rate = if !event.is_occurrence_event() {
        frequency.or(period).unwrap_or(Rate::Frequency(DEFAULT_FREQUENCY_HZ))
    } else if has_only_occurrences {
        period.or(frequency).unwrap_or(Rate::Period(1))
    } else {
        // Beside a clock or a counter, -F is meant for that one, and tracepoints keep every hit.
        period.unwrap_or(Rate::Period(1))
    };
    match event.rate.unwrap_or(common_rate) {
        Rate::Frequency(0) | Rate::Period(0) => {
            Err(Error::usage(format!("the frequency or period of {} is zero", event.name)))
        }
        Rate::Period(period) if event.is_clock() => {
            Ok(Rate::Period(period.max(MIN_CLOCK_PERIOD_NS)))
        }
        rate => Ok(rate),
    }
}

/// Splits a list at its commas, except for those between the slashes of `pmu/a,b/`.
fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut in_terms = false;
    let is_separator = move |c: char| {
        in_terms ^= c == '/';
        c == ',' && !in_terms
    };
    list.split(is_separator).map(str::trim)
}

fn are_modifiers(text: &str) -> bool {
    text.chars().all(|c| "ukhGHp".contains(c)) && text.matches('p').count() <= 3
}

/// The parts of `base/terms/modifiers` or `base:modifiers`.
struct EventText<'a> {
    base: &'a str,
    terms: Option<&'a str>,
    modifiers: &'a str,
}

impl<'a> EventText<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let parts: Vec<&str> = text.split('/').collect();
        let parsed = match parts[..] {
            [base, terms, modifiers] => {
                Self { base, terms: Some(terms), modifiers: modifiers.trim_start_matches(':') }
            }
            [_] => match text.rsplit_once(':') {
                Some((base, modifiers)) if are_modifiers(modifiers) => {
                    Self { base, terms: None, modifiers }
                }
                _ => Self { base: text, terms: None, modifiers: "" },
            },
            _ => return None,
        };
        (!parsed.base.is_empty() && are_modifiers(parsed.modifiers)).then_some(parsed)
    }
}

/// The places where names are looked up. tracefs is opened only if a tracepoint is asked for.
struct Resolver<'a> {
    pmu_dir: &'a Path,
    tracefs: Option<Tracefs>,
}

impl Resolver<'_> {
    /// Returns the events that one name stands for, of which a glob of tracepoints has many.
    fn resolve(&mut self, text: &str) -> Result<Vec<EventSpec>> {
        let malformed = || {
            Error::usage(format!("'{text}' is not an event")).with_remedy(
                "Write it like cpu-clock, cycles:u, r01c2, cpu/event=0x3c/ or sched:sched_switch.",
            )
        };
        let number = |value: &str| units::parse_number(value).ok_or_else(malformed);
        let EventText { base, terms, modifiers } = EventText::parse(text).ok_or_else(malformed)?;
        let mut spec =
            EventSpec { name: text.into(), modifiers: modifiers.into(), ..EventSpec::default() };
        let mut pmu_terms = Vec::new();
        for term in terms.unwrap_or_default().split(',').filter(|term| !term.is_empty()) {
            match term.split_once('=') {
                Some(("period", value)) => spec.rate = Some(Rate::Period(number(value)?)),
                Some(("freq", value)) => spec.rate = Some(Rate::Frequency(number(value)?)),
                Some(("name", value)) => spec.name = value.into(),
                _ => pmu_terms.push(term),
            }
        }
        if pmu_terms.is_empty() {
            if let Some(event) = builtin::find(base) {
                spec.perf_type = event.perf_type;
                spec.config[0] = event.config;
                if event.perf_type == PERF_TYPE_RAW {
                    // Its number means something else, or nothing, on another kind of core.
                    let mut pmus = pmu::core_pmus(self.pmu_dir).into_iter();
                    let raw_pmu = pmus.find(|pmu| pmu.perf_type == PERF_TYPE_RAW);
                    spec.pmu_cpus = raw_pmu.map(|pmu| pmu.cpus);
                }
                return Ok(vec![spec]);
            }
            if base.contains(':') {
                return self.tracepoints(base, &spec);
            }
        }
        if terms.is_none() {
            return Err(unknown_event(base));
        }
        self.pmu_events(base, &pmu_terms, &spec)
    }

    /// Returns a copy of `template` for the PMU `name`. Where no PMU is called `cpu`, that stands
    /// for the PMU of each kind of core that knows the terms.
    fn pmu_events(
        &self,
        name: &str,
        terms: &[&str],
        template: &EventSpec,
    ) -> Result<Vec<EventSpec>> {
        let event_of = |pmu_name: &str, event_name: String| {
            let pmu::PmuEvent { perf_type, config, cpus } =
                pmu::resolve(self.pmu_dir, pmu_name, terms)?;
            Ok(EventSpec {
                name: event_name,
                perf_type,
                config,
                pmu_cpus: cpus,
                ..template.clone()
            })
        };
        let mut core_pmus = Vec::new();
        if name == "cpu" && !self.pmu_dir.join(name).exists() {
            core_pmus = pmu::core_pmus(self.pmu_dir);
            core_pmus.retain(|pmu| !pmu.cpus.is_empty());
        }
        let mut events = Vec::new();
        let mut first_error = None;
        for pmu in &core_pmus {
            let rest = template.name.strip_prefix("cpu/").unwrap_or(&template.name);
            match event_of(&pmu.name, format!("{}/{rest}", pmu.name)) {
                Ok(event) => events.push(event),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        match first_error {
            _ if !events.is_empty() => Ok(events),
            Some(error) => Err(error),
            None => Ok(vec![event_of(name, template.name.clone())?]),
        }
    }

    /// Returns a copy of `template` for each tracepoint that matches `GROUPS:NAMES`.
    fn tracepoints(&mut self, pattern: &str, template: &EventSpec) -> Result<Vec<EventSpec>> {
        let tracefs = match &mut self.tracefs {
            Some(tracefs) => tracefs,
            unopened => unopened.insert(Tracefs::open()?),
        };
        let mut events = Vec::new();
        for name in tracefs.matching_names(pattern) {
            let Some(tracepoint) = tracefs.load(&name)? else { continue };
            events.push(EventSpec {
                name: template.name.replacen(pattern, &name, 1),
                perf_type: PERF_TYPE_TRACEPOINT,
                config: [tracepoint.id, 0, 0],
                tracepoint_format: tracepoint.format,
                ..template.clone()
            });
        }
        if events.is_empty() { Err(unknown_event(pattern)) } else { Ok(events) }
    }
}

fn unknown_event(name: &str) -> Error {
    let mut known: Vec<String> = builtin::all().into_iter().map(|event| event.name).collect();
    if let Ok(tracefs) = Tracefs::open() {
        known.extend(tracefs.matching_names("*:*"));
    }
    let nearest = text::nearest(name, known.iter().map(String::as_str));
    let error = Error::usage(format!("unknown event '{name}'"));
    if nearest.is_empty() {
        error.with_remedy(
            "Try cpu-clock, a hardware event such as cycles, or a tracepoint such as \
             sched:sched_switch.",
        )
    } else {
        error.with_remedy(format!("The nearest names are: {}.", nearest.join(", ")))
    }
}
