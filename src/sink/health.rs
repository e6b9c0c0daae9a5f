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
    /// What a store takes of its disk.
    pub store_bytes: u64,
    pub store_files: u64,
    /// Whether the last write failed.
    pub is_failing: bool,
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

/// Sums the samples of the cgroups that matter, however many come and go.
#[derive(Default)]
pub struct BusyCgroups(foldhash::HashMap<String, u64>);

impl BusyCgroups {
    /// Gives the busiest so far, most first.
    pub fn add(&mut self, counts: impl Iterator<Item = (String, u64)>) -> Vec<(String, u64)> {
        const SHOWN: usize = 5;
        const KEPT: usize = 500;
        counts.for_each(|(name, count)| *self.0.entry(name).or_default() += count);
        let mut ranked: Vec<(&String, u64)> =
            self.0.iter().map(|(name, count)| (name, *count)).collect();
        ranked.sort_unstable_by(|a, b| (b.1, a.0).cmp(&(a.1, b.0)));
        let busiest =
            ranked.iter().take(SHOWN).map(|&(name, count)| (name.clone(), count)).collect();
        if let Some(&(_, least)) = ranked.get(KEPT / 2).filter(|_| ranked.len() > KEPT) {
            self.0.retain(|_, count| *count > least);
        }
        busiest
    }
}
