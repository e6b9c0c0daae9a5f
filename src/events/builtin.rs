//! The events that perf knows by name: software, hardware and cache events.

use perf_event_open_sys::bindings::{
    PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE, PERF_TYPE_RAW, PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT,
};

/// The software events, indexed by config, with `|` between the spellings of one.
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

/// The generic hardware events, in the same form.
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

/// The caches, indexed by the first byte of a cache event's config.
const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];

/// What a cache event counts, indexed by the second and then the third byte of its config.
const CACHE_OPERATIONS: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

/// One spelling of an event, with the `type` and `config` of its attributes.
pub struct BuiltinEvent {
    pub name: String,
    pub perf_type: u32,
    pub config: u64,
}

/// Returns every built-in event under each of its spellings, the usual one first.
pub fn all() -> Vec<BuiltinEvent> {
    let mut events = Vec::new();
    let mut add_table = |perf_type: u32, table: &[&str]| {
        for (config, spellings) in (0..).zip(table) {
            for name in spellings.split('|') {
                events.push(BuiltinEvent { name: name.into(), perf_type, config });
            }
        }
    };
    add_table(PERF_TYPE_SOFTWARE, &SOFTWARE_EVENTS);
    add_table(PERF_TYPE_HARDWARE, &HARDWARE_EVENTS);
    for (cache, cache_name) in (0..).zip(CACHES) {
        for (operation, results) in (0..).zip(CACHE_OPERATIONS) {
            for (result, result_name) in (0..).zip(results) {
                events.push(BuiltinEvent {
                    name: format!("{cache_name}-{result_name}"),
                    perf_type: PERF_TYPE_HW_CACHE,
                    config: cache | operation << 8 | result << 16,
                });
            }
        }
    }
    events
}

/// Returns the built-in event with this name, or the raw event that `r01c2` spells.
pub fn find(name: &str) -> Option<BuiltinEvent> {
    all().into_iter().find(|event| event.name == name).or_else(|| {
        let config = u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?;
        Some(BuiltinEvent { name: name.into(), perf_type: PERF_TYPE_RAW, config })
    })
}

/// Returns all spellings of the built-in event `name`, or none if there is no such event.
pub fn spellings_of(name: &str) -> Vec<String> {
    let Some(BuiltinEvent { perf_type, config, .. }) = find(name) else { return Vec::new() };
    let is_same = |event: &BuiltinEvent| event.perf_type == perf_type && event.config == config;
    all().into_iter().filter(is_same).map(|event| event.name).collect()
}

/// Returns the usual name of the event with this type and config, or else one made of its numbers.
pub fn event_name(perf_type: u32, config: u64) -> String {
    let builtin =
        all().into_iter().find(|event| event.perf_type == perf_type && event.config == config);
    match (builtin, perf_type) {
        (Some(event), _) => event.name,
        (None, PERF_TYPE_TRACEPOINT) => format!("tracepoint:{config}"),
        (None, PERF_TYPE_RAW) => format!("r{config:x}"),
        (None, _) => format!("type={perf_type},config={config:#x}"),
    }
}
