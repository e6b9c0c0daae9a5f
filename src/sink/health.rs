//! How the recording is going, for the status line, the summary and the service manager.

use crate::error::Error;
use crate::format::entries::Cause;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// Those that have reached the output.
    pub samples: u64,
    pub bytes: u64,
    pub lost: BTreeMap<Cause, u64>,
    /// In nanoseconds, summed over CPUs.
    pub gaps: BTreeMap<Cause, u64>,
    /// Cgroups and their samples, most first.
    pub busiest: Vec<(String, u64)>,
    /// The time up to which the writer has dealt with all records.
    pub progress: u64,
    pub reader_queue_bytes: usize,
    pub disk_queue_bytes: usize,
    /// How many places in code have been looked up, and how many of them have a name.
    pub addresses: u64,
    pub named_addresses: u64,
    /// What ended the recording.
    pub failure: Option<Error>,
}

impl Totals {
    pub fn lost_samples(&self) -> u64 {
        self.lost.iter().filter(|(cause, _)| cause.loses_samples()).map(|(_, count)| count).sum()
    }
}

/// Shared by the writer, the disk thread and whoever watches. Nobody holds it across I/O.
#[derive(Debug, Default)]
pub struct Health(Mutex<Totals>);

impl Health {
    pub fn totals(&self) -> MutexGuard<'_, Totals> {
        crate::sys::lock(&self.0)
    }
}
