//! A thread pool for jobs that may never return, as a read of a FUSE or NFS file may not.
//!
//! A [`WorkerPool`] has one thread until that thread is stuck, and then starts another. Jobs that
//! can hang together, such as those on one filesystem, share a [`QueueKey`] and run one at a time.
//! So a filesystem that hangs takes one thread, and delays only its own jobs.

use super::lock;
use crate::error::ResultExt;
use crate::sys;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

const MAX_THREADS: usize = 16;
const MAX_QUEUED_JOBS: usize = 1 << 16;

/// What a job can hang on. Jobs with equal keys run one at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QueueKey {
    /// The filesystem with this device number.
    Device { major: u32, minor: u32 },
    /// The process with this pid, or a file that only it has.
    Process(u32),
    /// Anything else, by a name of the caller's choice.
    Named(&'static str),
}

/// A piece of work for a [`WorkerPool`]. A job that the pool refuses is dropped without being run.
pub struct Job {
    queue_key: Option<QueueKey>,
    is_background: bool,
    work: Box<dyn FnOnce() + Send>,
}

impl Job {
    /// Creates a job that may run beside any other.
    pub fn new(work: impl FnOnce() + Send + 'static) -> Self {
        Self { queue_key: None, is_background: false, work: Box::new(work) }
    }

    /// Creates a job that never runs beside another with the same key.
    pub fn with_key(queue_key: QueueKey, work: impl FnOnce() + Send + 'static) -> Self {
        Self { queue_key: Some(queue_key), ..Self::new(work) }
    }

    /// Makes it wait for as long as there are other jobs that can run.
    pub fn move_to_background(&mut self) {
        self.is_background = true;
    }
}

/// The name, priority and timeouts of a [`WorkerPool`].
#[derive(Clone, Copy, Debug)]
pub struct PoolConfig {
    pub thread_name: &'static str,
    /// Whether its threads run ahead of ordinary tasks.
    pub raises_priority: bool,
    /// How long all threads must have been in their jobs before another thread is started.
    pub spawn_after: Duration,
    /// How long a job may run before it counts as hung, and queued jobs with its key are dropped.
    pub hang_timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct RunningJob {
    queue_key: Option<QueueKey>,
    started: Instant,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    running: Vec<RunningJob>,
    thread_count: usize,
    is_closed: bool,
}

impl State {
    /// Returns the index of the next job: the first whose key is not in use, and of those in the
    /// background only if there is no other.
    fn first_runnable(&self) -> Option<usize> {
        let can_run = |job: &Job| {
            job.queue_key.is_none()
                || self.running.iter().all(|running| running.queue_key != job.queue_key)
        };
        let in_foreground = self.queue.iter().position(|job| !job.is_background && can_run(job));
        in_foreground.or_else(|| self.queue.iter().position(can_run))
    }

    /// Removes and returns the jobs beyond the queue's limit, and those behind a hung job.
    fn take_refused(&mut self, hang_timeout: Duration) -> VecDeque<Job> {
        let mut refused = self.queue.split_off(self.queue.len().min(MAX_QUEUED_JOBS));
        let hung_keys: Vec<QueueKey> = self
            .running
            .iter()
            .filter(|running| running.started.elapsed() > hang_timeout)
            .filter_map(|running| running.queue_key)
            .collect();
        if !hung_keys.is_empty() {
            for job in std::mem::take(&mut self.queue) {
                if job.queue_key.is_some_and(|key| hung_keys.contains(&key)) {
                    refused.push_back(job);
                } else {
                    self.queue.push_back(job);
                }
            }
        }
        refused
    }

    fn all_threads_are_stuck(&self, spawn_after: Duration) -> bool {
        self.running.len() == self.thread_count
            && self.running.iter().all(|running| running.started.elapsed() > spawn_after)
    }
}

struct Shared {
    config: PoolConfig,
    state: Mutex<State>,
    has_work: Condvar,
}

impl Shared {
    /// Runs jobs until the pool is dropped, or until another thread is idle too.
    fn run_worker(&self) {
        if self.config.raises_priority {
            sys::raise_thread_priority();
        } else {
            sys::reset_thread_priority();
        }
        let mut state = lock(&self.state);
        while !state.is_closed {
            let Some(job) = state.first_runnable().and_then(|index| state.queue.remove(index))
            else {
                let idle_threads = state.thread_count - state.running.len();
                if idle_threads > 1 {
                    break;
                }
                state = self.has_work.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let running = RunningJob { queue_key: job.queue_key, started: Instant::now() };
            state.running.push(running);
            drop(state);
            // A parser that panics on a hostile file costs only that job.
            if catch_unwind(AssertUnwindSafe(job.work)).is_err() {
                log::debug!("a job of {} panicked", self.config.thread_name);
            }
            state = lock(&self.state);
            if let Some(index) = state.running.iter().position(|other| *other == running) {
                state.running.swap_remove(index);
            }
        }
        state.thread_count -= 1;
    }
}

/// A pool of threads that grows only while its jobs hang.
///
/// Its threads are never joined, because one may be stuck for good.
pub struct WorkerPool(Arc<Shared>);

impl WorkerPool {
    /// Creates a pool. Its first thread starts with its first job.
    pub fn new(config: PoolConfig) -> Self {
        Self(Arc::new(Shared { config, state: Mutex::default(), has_work: Condvar::new() }))
    }

    /// Queues one job that may run beside any other.
    pub fn run(&self, work: impl FnOnce() + Send + 'static) {
        self.submit([Job::new(work)]);
    }

    /// Starts another thread if all are stuck while jobs wait.
    ///
    /// The pool has no timer, so its owner must call this, or [`Self::submit`], now and then.
    pub fn replace_stuck_workers(&self) {
        self.submit([]);
    }

    /// Queues `jobs` at the cost of one wakeup, and replaces threads that are stuck.
    pub fn submit(&self, jobs: impl IntoIterator<Item = Job>) {
        let config = &self.0.config;
        let mut state = lock(&self.0.state);
        state.queue.extend(jobs);
        let refused = state.take_refused(config.hang_timeout);
        let has_work = state.first_runnable().is_some();
        if has_work
            && state.all_threads_are_stuck(config.spawn_after)
            && state.thread_count < MAX_THREADS
        {
            let shared = self.0.clone();
            let thread = super::spawn(config.thread_name, move || shared.run_worker());
            if thread.ok_or_debug(config.thread_name).is_some() {
                state.thread_count += 1;
            }
        }
        drop(state);
        if has_work {
            self.0.has_work.notify_one();
        }
        if !refused.is_empty() {
            super::Dropped::Job.add(refused.len());
            log::debug!(
                "{} is stuck or full, and dropped {} jobs",
                config.thread_name,
                refused.len()
            );
        }
    }

    /// Returns how many jobs are queued, or running and not yet counted as hung.
    pub fn backlog(&self) -> usize {
        let state = lock(&self.0.state);
        let is_alive = |job: &&RunningJob| job.started.elapsed() <= self.0.config.hang_timeout;
        state.queue.len() + state.running.iter().filter(is_alive).count()
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.is_closed = true;
        let queued = std::mem::take(&mut state.queue);
        // Dropping a job can close files, so it must not happen under the lock.
        drop(state);
        drop(queued);
        self.0.has_work.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crossbeam_channel::unbounded;

    #[test]
    fn a_hung_key_costs_one_thread_and_only_its_own_jobs() {
        const HUNG: QueueKey = QueueKey::Named("hung");
        let pool = WorkerPool::new(PoolConfig {
            thread_name: "test",
            raises_priority: false,
            spawn_after: Duration::ZERO,
            hang_timeout: Duration::from_secs(2),
        });
        let (release_tx, release_rx) = unbounded::<()>();
        let (done_tx, done_rx) = unbounded();
        for _ in 0..100 {
            let release_rx = release_rx.clone();
            pool.submit([Job::with_key(HUNG, move || release_rx.iter().for_each(drop))]);
        }
        pool.run(|| panic!("hostile file"));
        pool.submit([Job::with_key(QueueKey::Named("healthy"), move || done_tx.send(()).unwrap())]);

        let has_run = (0..4000).any(|_| {
            pool.replace_stuck_workers();
            done_rx.recv_timeout(Duration::from_millis(5)).is_ok()
        });
        assert!(has_run);
        let running = lock(&pool.0.state).running.clone();
        assert_eq!(running.iter().filter(|job| job.queue_key == Some(HUNG)).count(), 1);
        drop(release_tx);
    }

    #[test]
    fn a_background_job_runs_only_when_no_other_can() {
        let key = QueueKey::Named("busy");
        let mut background = Job::new(|| {});
        background.move_to_background();
        let mut state = State::default();
        state.queue.extend([background, Job::with_key(key, || {})]);
        assert_eq!(state.first_runnable(), Some(1));
        state.running.push(RunningJob { queue_key: Some(key), started: Instant::now() });
        assert_eq!(state.first_runnable(), Some(0));
    }
}
