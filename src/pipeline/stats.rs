//! The pipeline's counts, for the status line, the summary, the metrics and the watchdog.

use crate::model::{Cause, CgroupKey, Gap, MonotonicNs};
use crate::sink::SymbolCounts;
use crate::track::Cgroups;
use crate::util::text;
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::time::Duration;

/// How many cgroups a summary lists.
const BUSIEST_COUNT: usize = 5;
/// With more names than this, the less busy half is forgotten.
const MAX_NAMES: usize = 500;

/// A container's name or a cgroup's path, with the number of its samples.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupSamples {
    pub name: String,
    pub samples: u64,
}

/// The sums of a recording's losses and gaps, by cause.
#[derive(Clone, Debug, Default)]
pub struct MissingTotals {
    pub lost: BTreeMap<Cause, u64>,
    /// Summed over CPUs.
    pub gaps: BTreeMap<Cause, Duration>,
}

impl MissingTotals {
    /// Counts `count` samples or records that were lost for `cause`.
    pub fn add_lost(&mut self, cause: Cause, count: u64) {
        *self.lost.entry(cause).or_default() += count;
    }

    /// Counts a gap.
    pub fn add_gap(&mut self, gap: &Gap) {
        *self.gaps.entry(gap.cause).or_default() += gap.span.duration();
    }

    /// Returns the number of samples that were taken and not written.
    pub fn lost_samples(&self) -> u64 {
        self.lost.iter().filter(|(cause, _)| cause.loses_samples()).map(|(_, count)| count).sum()
    }
}

/// The pipeline's counts since the recording began.
#[derive(Clone, Debug, Default)]
pub struct PipelineStats {
    /// The time before which all records have been processed.
    pub processed_until: MonotonicNs,
    pub missing: MissingTotals,
    pub symbols: SymbolCounts,
    /// The cgroups with the most samples, most first.
    pub busiest: Vec<CgroupSamples>,
}

/// The counts of samples of the busiest cgroups, in bounded memory however many come and go.
#[derive(Default)]
pub struct BusiestCgroups {
    /// The counts since the last ranking.
    by_key: HashMap<CgroupKey, u64>,
    by_name: HashMap<String, u64>,
}

/// Returns the name of a cgroup's container, or else its path, or else its key.
fn display_name(key: CgroupKey, cgroups: &Cgroups) -> String {
    if let Some(cgroup) = cgroups.get(key) {
        if let Some(container) = &cgroup.container
            && !container.name.is_empty()
        {
            return container.qualify(&container.name);
        }
        if let Some(path) = &cgroup.path {
            return text::from_bytes(path).into_owned();
        }
    }
    format!("[cgroup {key}]")
}

impl BusiestCgroups {
    /// Counts samples of a cgroup.
    #[inline]
    pub fn add(&mut self, key: CgroupKey, samples: usize) {
        *self.by_key.entry(key).or_default() += samples as u64;
    }

    /// Names the recent counts by `cgroups`, and returns the busiest so far, most first.
    pub fn rank(&mut self, cgroups: &Cgroups) -> Vec<CgroupSamples> {
        for (key, samples) in self.by_key.drain() {
            *self.by_name.entry(display_name(key, cgroups)).or_default() += samples;
        }
        let mut ranked: Vec<(&String, &u64)> = self.by_name.iter().collect();
        ranked.sort_unstable_by_key(|&(name, samples)| (std::cmp::Reverse(samples), name));
        let top = ranked.iter().take(BUSIEST_COUNT);
        let busiest =
            top.map(|&(name, &samples)| CgroupSamples { name: name.clone(), samples }).collect();
        if ranked.len() > MAX_NAMES {
            let (_, &median) = ranked[MAX_NAMES / 2];
            self.by_name.retain(|_, samples| *samples > median);
        }
        busiest
    }
}
