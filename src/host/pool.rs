//! Workers for jobs that may never return, as a read of a FUSE or NFS file may not.
//!
//! There is one thread until it is stuck, and then another. Jobs on one filesystem share a lane and run one
//! at a time, so a filesystem that hangs takes one thread and only its own jobs.

use crate::clock;
use crate::sys;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

const MOST_THREADS: usize = 16;
const MOST_JOBS: usize = 1 << 16;

/// A lane, if it has one, and the work. A job that is refused is dropped without being run.
pub type Job = (Option<u64>, Box<dyn FnOnce() + Send>);

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    /// The lane and start of each job in progress.
    running: Vec<(Option<u64>, u64)>,
    threads: usize,
    closed: bool,
}

impl State {
    fn runnable(&self) -> Option<usize> {
        self.queue.iter().position(|(lane, _)| {
            lane.is_none() || self.running.iter().all(|(busy, _)| busy != lane)
        })
    }
}

struct Shared {
    name: &'static str,
    is_urgent: bool,
    /// How long all threads must have been in their jobs before another is started.
    patience: u64,
    /// After this long in one job, the rest of its lane is dropped.
    give_up: u64,
    state: Mutex<State>,
    work: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        sys::lock(&self.state)
    }

    fn work(&self) {
        if self.is_urgent {
            sys::raise_thread_priority();
        } else {
            sys::reset_thread_priority();
        }
        let mut state = self.lock();
        while !state.closed {
            let Some((lane, job)) = state.runnable().and_then(|at| state.queue.remove(at)) else {
                if state.threads - state.running.len() > 1 {
                    break;
                }
                state = self.work.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let entry = (lane, clock::now());
            state.running.push(entry);
            drop(state);
            // A parser that panics on a hostile file costs only that job.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job));
            state = self.lock();
            if let Some(at) = state.running.iter().position(|other| *other == entry) {
                state.running.swap_remove(at);
            }
        }
        state.threads -= 1;
    }
}

/// Its threads are never joined, since one may be stuck for good.
pub struct Pool(Arc<Shared>);

impl Pool {
    pub fn new(name: &'static str, is_urgent: bool, patience: u64, give_up: u64) -> Self {
        Self(Arc::new(Shared {
            name,
            is_urgent,
            patience,
            give_up,
            state: Mutex::default(),
            work: Condvar::new(),
        }))
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.submit([(None, Box::new(job) as Box<_>)]);
    }

    /// Adds jobs with one wakeup, and replaces threads that are stuck. Call it now and then, with no jobs if need be.
    pub fn submit(&self, jobs: impl IntoIterator<Item = Job>) {
        let now = clock::now();
        let mut state = self.0.lock();
        state.queue.extend(jobs);
        let kept = state.queue.len().min(MOST_JOBS);
        let mut refused = state.queue.split_off(kept);
        let hung: Vec<Option<u64>> = state
            .running
            .iter()
            .filter(|(lane, since)| lane.is_some() && since + self.0.give_up < now)
            .map(|job| job.0)
            .collect();
        if !hung.is_empty() {
            let (dropped, rest): (VecDeque<Job>, _) =
                state.queue.drain(..).partition(|(lane, _)| hung.contains(lane));
            refused.extend(dropped);
            state.queue = rest;
        }
        let has_work = state.runnable().is_some();
        let all_stuck = state.running.len() == state.threads
            && state.running.iter().all(|(_, since)| since + self.0.patience < now);
        if has_work && all_stuck && state.threads < MOST_THREADS {
            let shared = self.0.clone();
            state.threads += usize::from(
                std::thread::Builder::new()
                    .name(shared.name.into())
                    .spawn(move || shared.work())
                    .is_ok(),
            );
        }
        drop(state);
        if has_work {
            self.0.work.notify_one();
        }
    }

    /// How many jobs are waiting, or running and not yet thought stuck.
    pub fn backlog(&self) -> usize {
        let (state, now) = (self.0.lock(), clock::now());
        state.queue.len()
            + state.running.iter().filter(|(_, since)| since + self.0.give_up >= now).count()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.closed = true;
        let unrun = std::mem::take(&mut state.queue);
        drop((state, unrun));
        self.0.work.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crossbeam_channel::unbounded;
    use std::time::Duration;

    #[test]
    fn a_hung_lane_costs_one_thread_and_only_its_own_jobs() {
        let pool = Pool::new("test", false, 0, 2 * clock::SECOND);
        let ((release, hang), (report, done)) = (unbounded::<()>(), unbounded());
        let job = |lane, hangs| -> Job {
            let (hang, report) = (hang.clone(), report.clone());
            (
                Some(lane),
                Box::new(move || if hangs { _ = hang.recv() } else { report.send(lane).unwrap() }),
            )
        };
        pool.submit((0..100).map(|_| job(1, true)).chain([
            (None, Box::new(|| -> () { panic!("hostile file") }) as Box<_>),
            job(2, false),
        ]));
        let finished = std::iter::repeat_with(|| {
            pool.submit([]);
            done.recv_timeout(Duration::from_millis(5))
        });
        assert_eq!(finished.take(4000).flatten().next(), Some(2));
        assert_eq!(pool.0.lock().running.iter().filter(|job| job.0 == Some(1)).count(), 1);
        drop(release);
    }
}
