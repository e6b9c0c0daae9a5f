//! From the text after `-e` to open perf events.
//!
//! 1. [`parse_events`] turns names into [`EventSpec`]s, with the help of sysfs and tracefs.
//! 2. An [`EventPlan`] adds what the kernel is found to support, and the [`SampleFormat`] of each
//!    event. It is the same for all CPUs, but for those whose PMU lacks an event.
//! 3. [`attr`] builds each `perf_event_attr`, and [`PerfEvent`] is one open event.
//!    [`describe_open_error`] explains a refusal.
//!
//! [`SampleFormat`]: crate::records::SampleFormat

pub mod attr;
mod builtin;
mod errors;
mod list;
mod open;
mod plan;
mod pmu;
mod pmu_support;
mod spec;
#[cfg(test)]
mod tests;
mod tracefs;

pub use attr::SIDEBAND_FORMAT;
pub use builtin::event_name;
pub use errors::{describe_file_limit, describe_open_error};
pub use list::list_available;
pub use open::{PerfEvent, Target};
pub use plan::EventPlan;
pub use pmu::core_pmus;
pub use spec::{CallGraph, EventSpec, Rate, Sampling, parse_events};
pub use tracefs::Tracefs;
