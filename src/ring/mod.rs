//! Event specs, opening events, the rings and the reader threads.

mod cpu_events;
mod drain;
mod mapped;
mod open;
mod pmu;
mod protocol;
mod reader;
mod spec;
#[cfg(test)]
mod tests;
mod tracefs;

pub use cpu_events::{CpuEvents, OpenError, Plan, RingSizes, Scope};
pub use drain::{Delivery, Drainer, Pools, SampleFormats};
pub use mapped::{MappedRing, Producer, page_size};
pub use open::{SIDEBAND_LAYOUT, STACK_REGISTERS, explain, sysctl};
pub use protocol::Ring;
pub use reader::{Control, Kick, Phase, run as run_reader};
pub use spec::{CallGraph, EventSpec, Rate, Sampling, event_name, parse_events};
