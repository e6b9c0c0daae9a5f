//! Tests that record the running kernel, or another one in a virtual machine. They need root.
//!
//! Each module lists its tests with [`live_tests!`], along with what they require. They run one at
//! a time, because they share the CPUs and the marker tracepoint.

#[path = "../support/common/mod.rs"]
mod common;
#[path = "../support/decoder/mod.rs"]
mod decoder;
#[path = "../support/fixtures/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the integration tests use the rest")]
mod fixtures;
#[path = "../support/live/mod.rs"]
mod live;
#[macro_use]
mod runner;

mod attribution;
mod bad_binaries;
mod changing_code;
mod containers;
mod counters;
mod daemon_set;
#[cfg(feature = "debuginfod")]
mod debuginfod;
mod deploy;
mod exports;
mod format_page;
mod host_safety;
mod hosts;
mod install;
mod jit_names;
mod losses;
mod managed_frames;
mod model;
mod monitoring;
mod native_names;
mod outputs;
mod page;
mod perf;
mod perf_data_names;
mod runtimes;
mod service;
mod source_lines;
mod stacks;
mod start;
mod store;
mod symbols;
mod targets;
mod thinning;
mod time_windows;
mod top;
mod vm;
mod waits;
mod whole_stacks;
mod why;

fn main() -> std::process::ExitCode {
    runner::run()
}
