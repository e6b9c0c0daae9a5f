//! Unwinding on several threads, ahead of the writer.
//!
//! A sample's mappings are known for certain only when the writer has applied all records before it.
//! But they seldom change. So many samples are unwound at once with the mappings that their processes
//! have now, and the writer takes a result only if the sample turns out to have those very mappings.
//! It unwinds any other sample itself. All samples of one process go to one thread, which so has that
//! process's runtimes to itself.

use super::runtimes::{PendingReadings, ProcessRuntimes, Runtimes};
use super::unwinder::{FrameFinder, SampleRuntimes};
use super::{Blocked, Prerequisite, Stack};
use crate::attributed::{AttributedRun, AttributedSample};
use crate::binaries::ImageRef;
use crate::error::ResultExt;
use crate::model::{AddressSpaceId, CpuId, EventId, MonotonicNs, StackEnd, Tid};
use crate::track::Maps;
use crate::util::lock;
use foldhash::HashMap;
use std::sync::Mutex;

/// What tells a sample from all others.
#[derive(PartialEq, Eq, Hash)]
struct SampleId {
    time: MonotonicNs,
    cpu: Option<CpuId>,
    tid: Tid,
    event: EventId,
}

impl SampleId {
    fn of(sample: &AttributedSample<'_>) -> Self {
        let tid = sample.attribution.task.id.tid;
        Self { time: sample.time, cpu: sample.cpu, tid, event: sample.event }
    }
}

/// A sample's frames, with what they were found by.
struct Unwound {
    address_space: AddressSpaceId,
    maps: Maps<ImageRef>,
    stack: Stack,
}

/// The samples of one process.
struct Job<'a> {
    runs: Vec<&'a AttributedRun>,
    runtimes: Option<&'a mut ProcessRuntimes>,
}

/// What one thread has done.
#[derive(Default)]
struct Outcome {
    stacks: Vec<(SampleId, Unwound)>,
    needs: Vec<Prerequisite>,
}

/// The results that the writer has not taken yet, and the state of each thread.
#[derive(Default)]
pub struct AheadUnwinder {
    finders: Vec<FrameFinder>,
    results: HashMap<SampleId, Unwound>,
}

impl Job<'_> {
    /// Unwinds its samples, up to the first that needs something loaded.
    fn run(
        mut self,
        finder: &mut FrameFinder,
        pending: Option<&PendingReadings>,
        out: &mut Outcome,
    ) {
        for sample in self.runs.iter().flat_map(|run| run.samples()) {
            let Some(space) = &sample.attribution.address_space else { continue };
            let runtimes = self.runtimes.as_deref_mut().zip(pending);
            let runtimes = runtimes.map(|(process, pending)| SampleRuntimes { process, pending });
            let mut stack = Stack::default();
            match finder.find(&sample, None, runtimes, &mut stack) {
                Ok(()) => {
                    let unwound =
                        Unwound { address_space: space.id, maps: space.maps.clone(), stack };
                    out.stacks.push((SampleId::of(&sample), unwound));
                }
                Err(Blocked::Needs(needs)) => return out.needs.push(needs),
                Err(Blocked::TableLoading) => {}
            }
        }
    }
}

impl AheadUnwinder {
    /// Creates one with a thread for each of `finders`.
    pub fn new(finders: Vec<FrameFinder>) -> Self {
        Self { finders, results: HashMap::default() }
    }

    /// Returns whether it has any threads.
    pub fn is_enabled(&self) -> bool {
        !self.finders.is_empty()
    }

    /// Replaces its results with those for `runs`, and returns what the caller must have loaded.
    pub fn unwind(
        &mut self,
        runs: &[AttributedRun],
        mut runtimes: Option<&mut Runtimes>,
    ) -> Vec<Prerequisite> {
        let mut jobs: HashMap<AddressSpaceId, Job<'_>> = HashMap::default();
        for run in runs {
            let Some(space) = &run.attribution().address_space else { continue };
            if let Some((runtimes, sample)) = runtimes.as_deref_mut().zip(run.samples().next()) {
                runtimes.processes.get(&sample, space);
            }
            jobs.entry(space.id).or_insert(Job { runs: Vec::new(), runtimes: None }).runs.push(run);
        }
        let pending = runtimes.map(|Runtimes { processes, pending }| {
            for (id, process) in processes.iter_mut() {
                if let Some(job) = jobs.get_mut(&id) {
                    job.runtimes = Some(process);
                }
            }
            &*pending
        });
        let mut jobs = Vec::from_iter(jobs.into_values());
        // The largest go first, so that all threads end at about one time.
        jobs.sort_by_key(|job| job.runs.len());
        let outcome = run_on_threads(&mut self.finders, Mutex::new(jobs), pending);

        // A prerequisite is asked for only once, so another thread may have gone without it.
        let is_sure = |(_, Unwound { stack, .. }): &(SampleId, Unwound)| {
            let is_whole = stack.end == StackEnd::Complete && !stack.user.is_empty();
            outcome.needs.is_empty() || (is_whole && stack.managed.missing.is_none())
        };
        self.results.clear();
        self.results.extend(outcome.stacks.into_iter().filter(is_sure));
        outcome.needs
    }

    /// Removes and returns the frames of `sample`, if they were found with the mappings that it has.
    #[inline]
    pub fn take(&mut self, sample: &AttributedSample<'_>) -> Option<Stack> {
        if self.results.is_empty() {
            return None;
        }
        let unwound = self.results.remove(&SampleId::of(sample))?;
        let space = sample.attribution.address_space.as_ref()?;
        (space.id == unwound.address_space && space.maps.is_same_as(&unwound.maps))
            .then_some(unwound.stack)
    }

    /// Drops the results that were not taken, which keep their mappings' files open.
    pub fn clear(&mut self) {
        self.results.clear();
    }
}

/// Runs `jobs`, on the calling thread with the first of `finders` and on a new one for each other.
fn run_on_threads(
    finders: &mut [FrameFinder],
    jobs: Mutex<Vec<Job<'_>>>,
    pending: Option<&PendingReadings>,
) -> Outcome {
    let sum = Mutex::new(Outcome::default());
    let next_job = || lock(&jobs).pop();
    let work = |finder: &mut FrameFinder| {
        let mut outcome = Outcome::default();
        while let Some(job) = next_job() {
            job.run(finder, pending, &mut outcome);
        }
        let mut sum = lock(&sum);
        sum.stacks.append(&mut outcome.stacks);
        sum.needs.append(&mut outcome.needs);
    };
    let helper_count = lock(&jobs).len().saturating_sub(1);
    if let Some((own, others)) = finders.split_first_mut() {
        std::thread::scope(|scope| {
            for finder in others.iter_mut().take(helper_count) {
                let builder = std::thread::Builder::new().name("nsr-unwind".into());
                builder.spawn_scoped(scope, || work(finder)).ok_or_debug("cannot start a thread");
            }
            work(own);
        });
    }
    std::mem::take(&mut lock(&sum))
}
