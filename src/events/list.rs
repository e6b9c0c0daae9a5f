//! The events that this host offers by name.

use super::{Tracefs, builtin};
use perf_event_open_sys::bindings::PERF_TYPE_SOFTWARE;

const PMU_DIR: &str = "/sys/bus/event_source/devices";

/// An event that `-e` takes.
pub struct AvailableEvent {
    pub name: String,
    /// `software`, `hardware` or `tracepoint`.
    pub kind: &'static str,
}

/// Returns the built-in events and the tracepoints. Without a PMU it leaves out those of hardware.
pub fn list_available() -> Vec<AvailableEvent> {
    let pmus = std::fs::read_dir(PMU_DIR).into_iter().flatten().flatten();
    let has_core_pmu =
        pmus.map(|pmu| pmu.path()).any(|pmu| pmu.ends_with("cpu") || pmu.join("cpus").exists());
    let mut builtin = builtin::all();
    builtin.dedup_by_key(|event| (event.perf_type, event.config));
    let mut events = Vec::new();
    for event in builtin {
        if event.perf_type == PERF_TYPE_SOFTWARE {
            events.push(AvailableEvent { name: event.name, kind: "software" });
        } else if has_core_pmu {
            events.push(AvailableEvent { name: event.name, kind: "hardware" });
        }
    }
    match Tracefs::open() {
        Ok(tracefs) => {
            let names = tracefs.matching_names("*:*").into_iter();
            events.extend(names.map(|name| AvailableEvent { name, kind: "tracepoint" }));
        }
        Err(error) => log::warn!("the tracepoints are not listed: {error}"),
    }
    events
}
