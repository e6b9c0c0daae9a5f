//! Helpers for the tests and benchmarks that record the running kernel. Most need root.
//!
//! A test makes a [`Cgroup`], starts the recorder as a [`Process`], runs the workload with known
//! counts, stops the recorder and compares. [`RuntimeSandbox`] runs container runtimes, and
//! `TestDir::run_in_vm` boots another kernel. Whatever a helper creates, it removes when it is
//! dropped.

mod cgroup;
mod code;
mod metadata;
mod process;
mod python;
mod recorder;
mod sandbox;
mod stacks;
mod symbols;
pub mod truth;
mod vm;
pub mod waits;
mod workload;

pub use cgroup::{Cgroup, perf_event_hierarchy};
pub use code::{CodeLab, LIBRARY_IDS, Naming, PROGRAM_IDS};
pub use metadata::{container_id, write_docker_config};
pub use process::{Process, unique_name, wait_until};
pub use recorder::{MARKER_EXIT_TRACEPOINT, MARKER_TRACEPOINT, unix_nanos};
pub use sandbox::{PODMAN, RuntimeSandbox};
pub use stacks::{
    NO_FRAME_POINTERS, Stacks, UNWOUND_STEPS, assert_unwound, passes_through, samples_where, share,
};
pub use symbols::{assert_named, assert_no_wrong_name, assert_unnamed};
pub use workload::{GO_BUILD, workload_path};
