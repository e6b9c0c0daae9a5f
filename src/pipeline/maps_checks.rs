//! Choosing the processes whose mappings are compared with /proc.
//!
//! The kernel reports no `munmap`, so the tracker would keep an unloaded library, and with it the
//! pin of its file, for as long as its process lives. Reading every process's `maps` all the time
//! would cost too much. So those come first whose pins could cost the host something.

use crate::binaries::{ImageRef, PinnedBinary};
use crate::model::{MonotonicNs, Pid};
use crate::sink::SampledMapping;
use crate::symbols::SegmentBinary;
use crate::track::{Maps, Process, Tracker};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

/// The least time from one round of checks to the next.
const ROUND_INTERVAL: Duration = Duration::from_secs(4);
/// For how long after it has mapped a file a process is in every round.
const RECENT: Duration = Duration::from_secs(15);
/// Any other process whose pins cost nothing is in one round of this many.
const QUIET_ROUNDS: u32 = 64;
const MAX_CHECKS_PER_TICK: usize = 32;

/// A request to find out which of a process's mappings have gone.
#[derive(Debug)]
pub struct MapsCheck {
    pub pid: Pid,
    /// What the tracker has.
    pub maps: Maps<ImageRef>,
    /// If there are any, only these need to be there still. Samples have just been named by them.
    pub sampled: Vec<SampledMapping>,
}

/// Anonymous code that /proc has shown at `time`, in the place of a sampled part of a file.
///
/// If no record has reported it by then, `mremap` has put it there, and the samples may be its own.
#[derive(Debug)]
pub struct MovedCode {
    pub time: MonotonicNs,
    pub pid: Pid,
    pub address: u64,
    pub binary: SegmentBinary,
    /// The offsets of the binary that it covers.
    pub offsets: Range<u64>,
}

impl MovedCode {
    /// Returns whether `tracker` still has a file there.
    pub fn is_unreported(&self, tracker: &Tracker<ImageRef>) -> bool {
        let mapping = tracker
            .process(self.pid)
            .and_then(|process| process.address_space.maps.find(self.address));
        mapping.is_some_and(|mapping| mapping.image.file_id().is_some())
    }
}

/// The state of the rounds of checks.
#[derive(Default)]
pub struct MapsChecks {
    /// When each process last mapped a file, if that was lately.
    last_mapped: HashMap<Pid, MonotonicNs>,
    /// The rest of the current round.
    queue: VecDeque<Pid>,
    round: u32,
    round_start: MonotonicNs,
}

fn pinned_binaries(process: &Process<ImageRef>) -> impl Iterator<Item = &PinnedBinary> {
    process.address_space.maps.iter().filter_map(|mapping| mapping.image.pinned_binary())
}

impl MapsChecks {
    /// Notes that a process has mapped a file.
    pub fn on_file_mapped(&mut self, pid: Pid, time: MonotonicNs) {
        self.last_mapped.insert(pid, time);
    }

    /// Returns the checks for the tick at `time`: one for each process in `sampled`, and the next
    /// few of the round.
    pub fn take_due(
        &mut self,
        tracker: &Tracker<ImageRef>,
        sampled: Vec<SampledMapping>,
        time: MonotonicNs,
    ) -> Vec<MapsCheck> {
        self.last_mapped.retain(|&pid, mapped| {
            *mapped + RECENT > time
                && tracker.process(pid).is_some_and(|process| process.live_threads > 0)
        });
        if self.queue.is_empty() && time >= self.round_start + ROUND_INTERVAL {
            self.start_round(tracker, time);
        }
        let mut by_process: HashMap<Pid, Vec<SampledMapping>> = HashMap::default();
        for mapping in sampled {
            if tracker.is_running(mapping.pid, mapping.address_space) {
                by_process.entry(mapping.pid).or_default().push(mapping);
            }
        }
        let of_round = self.queue.drain(..self.queue.len().min(MAX_CHECKS_PER_TICK));
        let to_check = |(pid, sampled): (Pid, Vec<SampledMapping>)| {
            let maps = tracker.process(pid)?.address_space.maps.clone();
            Some(MapsCheck { pid, maps, sampled })
        };
        by_process
            .into_iter()
            .chain(of_round.map(|pid| (pid, Vec::new())))
            .filter_map(to_check)
            .collect()
    }

    fn start_round(&mut self, tracker: &Tracker<ImageRef>, time: MonotonicNs) {
        self.round = (self.round + 1) % QUIET_ROUNDS;
        self.round_start = time;
        for (pid, process) in tracker.live_processes() {
            let is_due = self.last_mapped.contains_key(&pid) || pid.0 % QUIET_ROUNDS == self.round;
            if pinned_binaries(process).any(PinnedBinary::costs_the_host) {
                self.queue.push_front(pid);
            } else if is_due && pinned_binaries(process).next().is_some() {
                self.queue.push_back(pid);
            }
        }
    }
}
