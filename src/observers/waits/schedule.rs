//! Choosing which silent threads the census reads in each window: the [`Schedule`].
//!
//! Each thread goes through *rounds*. A round of `k` windows has one reading, in a window that is
//! drawn at its start, and that reading counts `k` times. This is unbiased however `k` is chosen,
//! as long as that depends only on the past. It is chosen so that each cgroup gets a fair share of
//! the budget, and threads that ran lately get most of it.

use super::PERIOD;
use super::shares::{Demand, fair_level};
use crate::model::{CgroupKey, MonotonicNs, Pid, TaskId, TaskInCgroup, Tid};
use crate::util::Dropped;
use crate::util::Random;
use foldhash::{HashMap, HashSet};
use std::collections::BTreeSet;
use std::time::Duration;

/// How many threads are read for each CPU and second, of those that ran lately and of the rest.
const ACTIVE_READINGS_PER_CPU_SECOND: f64 = 12.0;
const IDLE_READINGS_PER_CPU_SECOND: f64 = 2.0;
/// The times since it last ran up to which a thread is [`Activity::Hot`] and [`Activity::Warm`].
const HOT_TIME: Duration = Duration::from_secs(3);
const WARM_TIME: Duration = Duration::from_secs(30);
/// The claim of a cgroup's hot threads, where that of its warm ones is 1.
const HOT_CLAIM: f64 = 4.0;
const MAX_THREADS: usize = 500_000;

/// How long ago a thread is known to have run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Activity {
    Hot,
    Warm,
    Idle,
}

/// The threads that have one share of the budget together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Group {
    cgroup: CgroupKey,
    activity: Activity,
}

/// What the census has found out about a thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastReading {
    pub time: MonotonicNs,
    /// How often the thread had been put on a CPU by then.
    pub run_count: u64,
}

/// A thread that the census is to read.
#[derive(Clone, Copy, Debug)]
pub struct SilentThread {
    pub thread: TaskInCgroup,
    /// When its cgroup was last confirmed.
    pub cgroup_time: MonotonicNs,
    /// How many windows the reading counts for.
    pub windows: u32,
    pub last_active: MonotonicNs,
    pub last_reading: Option<LastReading>,
    /// It is set for a thread that was not silent, whose time in a run queue the trace has.
    pub counts_only_if_blocked: bool,
}

/// The census's report on one thread.
#[derive(Clone, Copy, Debug)]
pub enum Feedback {
    /// It has exited, or left the target.
    Gone(Tid),
    /// Its waits are not recorded, since it is the kernel's.
    Ignored(Tid),
    Read {
        thread: TaskInCgroup,
        cgroup_time: MonotonicNs,
        reading: Option<LastReading>,
    },
}

/// A thread's current round.
#[derive(Clone, Copy)]
struct Round {
    group: Group,
    windows: u32,
    /// The window of its reading, until that has come.
    due: Option<u64>,
    /// The first window after it.
    end: u64,
}

struct Thread {
    pid: Pid,
    cgroup: CgroupKey,
    cgroup_time: MonotonicNs,
    last_active: MonotonicNs,
    last_reading: Option<LastReading>,
    is_ignored: bool,
    round: Option<Round>,
    /// The window in which it is in the agenda.
    next_step: u64,
}

/// All known threads, and when each is read next.
pub struct Schedule {
    threads: HashMap<Tid, Thread>,
    group_sizes: HashMap<Group, u32>,
    /// Each thread that is not ignored, by the window of its next reading or round.
    agenda: BTreeSet<(u64, Tid)>,
    /// The number of the next window.
    window: u64,
    cpus: f64,
    /// The share of the active threads that have lately been silent when they were due.
    silent_share: f64,
    random: Random,
}

impl Schedule {
    /// Creates an empty schedule, with the budget for a host of `cpus`.
    pub fn new(cpus: f64, random: Random) -> Self {
        let (threads, group_sizes, agenda) = Default::default();
        Self { threads, group_sizes, agenda, window: 0, cpus, silent_share: 1.0, random }
    }

    /// Adds a thread, or updates its cgroup. `cgroup_time` is when it was in that for certain.
    pub fn upsert(
        &mut self,
        TaskInCgroup { task, cgroup }: TaskInCgroup,
        cgroup_time: MonotonicNs,
    ) {
        if let Some(thread) = self.threads.get_mut(&task.tid) {
            if task.pid != Pid::NONE {
                thread.pid = task.pid;
            }
            if cgroup_time >= thread.cgroup_time {
                thread.cgroup = cgroup;
                thread.cgroup_time = cgroup_time;
            }
        } else if self.threads.len() >= MAX_THREADS {
            Dropped::WaitingThread.add(1);
        } else {
            let thread = Thread {
                pid: task.pid,
                cgroup,
                cgroup_time,
                last_active: MonotonicNs::ZERO,
                last_reading: None,
                is_ignored: false,
                round: None,
                next_step: self.window,
            };
            self.threads.insert(task.tid, thread);
            self.agenda.insert((self.window, task.tid));
        }
    }

    /// Forgets a thread.
    pub fn remove(&mut self, tid: Tid) {
        self.ignore(tid);
        self.threads.remove(&tid);
    }

    /// Forgets the threads that are not in `alive`.
    pub fn retain(&mut self, alive: &HashSet<Tid>) {
        let gone: Vec<Tid> =
            self.threads.keys().copied().filter(|it| !alive.contains(it)).collect();
        for tid in gone {
            self.remove(tid);
        }
    }

    /// Leaves a thread's waits out from now on. It can still be a blocker.
    pub fn ignore(&mut self, tid: Tid) {
        self.end_round(tid);
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.is_ignored = true;
            self.agenda.remove(&(thread.next_step, tid));
        }
    }

    /// Returns whether a thread's waits are recorded.
    pub fn is_observed(&self, tid: Tid) -> bool {
        self.threads.get(&tid).is_some_and(|thread| !thread.is_ignored)
    }

    /// Returns a known thread with its cgroup.
    pub fn identity(&self, tid: Tid) -> Option<TaskInCgroup> {
        let thread = self.threads.get(&tid)?;
        Some(TaskInCgroup { task: TaskId { pid: thread.pid, tid }, cgroup: thread.cgroup })
    }

    /// Notes that a trace has shown a thread at `time`. One that was not hot gets a new round.
    pub fn mark_active(&mut self, tid: Tid, time: MonotonicNs) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        thread.last_active = time;
        // Cutting a round short is fair here, as the trace does not know when its reading is due.
        if thread.round.is_some_and(|round| round.group.activity != Activity::Hot) {
            self.end_round(tid);
            self.plan(tid, self.window);
        }
    }

    /// Takes a report of the census.
    pub fn apply_feedback(&mut self, feedback: Feedback) {
        match feedback {
            Feedback::Gone(tid) => self.remove(tid),
            Feedback::Ignored(tid) => self.ignore(tid),
            Feedback::Read { thread: identity, cgroup_time, reading } => {
                let Some(thread) = self.threads.get_mut(&identity.task.tid) else { return };
                if let (Some(earlier), Some(later)) = (thread.last_reading, reading)
                    && earlier.run_count != later.run_count
                {
                    thread.last_active = thread.last_active.max(earlier.time);
                }
                thread.last_reading = reading;
                self.upsert(identity, cgroup_time);
            }
        }
    }

    /// Returns the threads to read for the next window, which has ended at `now`.
    pub fn next_window(
        &mut self,
        now: MonotonicNs,
        has_seen: impl Fn(Tid) -> bool,
    ) -> Vec<SilentThread> {
        let window = self.window;
        self.window += 1;
        let later = self.agenda.split_off(&(window + 1, Tid::ZERO));
        let tids: Vec<Tid> =
            std::mem::replace(&mut self.agenda, later).into_iter().map(|(_, tid)| tid).collect();
        self.begin_rounds(&tids, window, now);

        let mut silent = Vec::new();
        for tid in tids {
            let Some(thread) = self.threads.get_mut(&tid) else { continue };
            let Some(round) = &mut thread.round else { continue };
            if round.due.take_if(|due| *due == window).is_some() {
                let is_silent = !has_seen(tid);
                if round.group.activity != Activity::Idle {
                    self.silent_share += 0.01 * (f64::from(is_silent) - self.silent_share);
                }
                silent.extend(is_silent.then_some(SilentThread {
                    counts_only_if_blocked: false,
                    thread: TaskInCgroup {
                        task: TaskId { pid: thread.pid, tid },
                        cgroup: thread.cgroup,
                    },
                    cgroup_time: thread.cgroup_time,
                    windows: round.windows,
                    last_active: thread.last_active,
                    last_reading: thread.last_reading,
                }));
            }
            let next_step = round.due.unwrap_or(round.end);
            self.plan(tid, next_step);
        }
        // Those that ran lately are the likeliest to wake up before they are read.
        silent.sort_unstable_by_key(|thread| std::cmp::Reverse(thread.last_active));
        silent
    }

    /// Begins a round for each of `tids` that has none, or whose round has ended.
    fn begin_rounds(&mut self, tids: &[Tid], window: u64, now: MonotonicNs) {
        let mut starters = Vec::new();
        for &tid in tids {
            let Some(thread) = self.threads.get(&tid) else { continue };
            if thread.round.is_some_and(|round| round.end > window) {
                continue;
            }
            let activity = match now.since(thread.last_active) {
                _ if thread.last_active == MonotonicNs::ZERO => Activity::Idle,
                time if time < HOT_TIME => Activity::Hot,
                time if time < WARM_TIME => Activity::Warm,
                _ => Activity::Idle,
            };
            let group = Group { cgroup: thread.cgroup, activity };
            self.end_round(tid);
            *self.group_sizes.entry(group).or_default() += 1;
            starters.push((tid, group));
        }

        let cpu_seconds = self.cpus * PERIOD.as_secs_f64();
        let active_budget = ACTIVE_READINGS_PER_CPU_SECOND / self.silent_share.max(0.25);
        let active_level = self.level(false, active_budget * cpu_seconds);
        let idle_level = self.level(true, IDLE_READINGS_PER_CPU_SECOND * cpu_seconds);
        for (tid, group) in starters {
            let level = if group.activity == Activity::Idle { idle_level } else { active_level };
            let size = f64::from(self.group_sizes[&group]);
            let windows = (size / (claim_of(group) * level)).round().max(1.0) as u32;
            let due = window + (self.random.fraction() * f64::from(windows)) as u64;
            if let Some(thread) = self.threads.get_mut(&tid) {
                let end = window + u64::from(windows);
                thread.round = Some(Round { group, windows, due: Some(due), end });
            }
        }
    }

    /// Returns how many readings a window has for each claim of the idle or of the other groups.
    fn level(&self, is_idle: bool, budget: f64) -> f64 {
        let groups = self.group_sizes.iter();
        let demands = groups
            .filter(|(group, _)| (group.activity == Activity::Idle) == is_idle)
            .map(|(&group, &size)| Demand { amount: size.into(), claim: claim_of(group) });
        fair_level(demands.collect(), budget)
    }

    fn end_round(&mut self, tid: Tid) {
        let Some(round) = self.threads.get_mut(&tid).and_then(|thread| thread.round.take()) else {
            return;
        };
        match self.group_sizes.get_mut(&round.group) {
            Some(size @ 2..) => *size -= 1,
            _ => drop(self.group_sizes.remove(&round.group)),
        }
    }

    /// Moves a thread to `window` in the agenda.
    fn plan(&mut self, tid: Tid, window: u64) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            self.agenda.remove(&(thread.next_step, tid));
            thread.next_step = window;
            self.agenda.insert((window, tid));
        }
    }
}

fn claim_of(group: Group) -> f64 {
    if group.activity == Activity::Hot { HOT_CLAIM } else { 1.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalling_thread_keeps_its_share_among_thousands_of_idle_ones_within_the_budget() {
        let mut schedule = Schedule::new(2.0, Random::with_seed(1));
        for tid in 1..=5000 {
            let task = TaskId::leader_of(Pid(tid));
            let cgroup = CgroupKey(if tid == 1 { 2 } else { 3 + u64::from(tid % 50) });
            schedule.upsert(TaskInCgroup { task, cgroup }, MonotonicNs::ZERO);
        }
        // For ten minutes, thread 1 stalls for two seconds in five.
        let mut readings = Vec::new();
        for window in 0..3000 {
            let now = MonotonicNs(1) + PERIOD * window;
            let is_running = window % 25 < 15;
            readings.extend(schedule.next_window(now, |tid| tid == Tid(1) && is_running));
            if is_running {
                schedule.mark_active(Tid(1), now);
            }
        }
        let windows_of = |is_stalling: bool| -> u32 {
            let of_kind = |it: &&SilentThread| (it.thread.task.tid == Tid(1)) == is_stalling;
            readings.iter().filter(of_kind).map(|reading| reading.windows).sum()
        };
        assert_eq!(windows_of(true), 1200);
        let idle_share = f64::from(windows_of(false)) / (4999.0 * 3000.0);
        assert!((idle_share - 1.0).abs() < 0.02, "{idle_share}");
        assert!(readings.len() < 1200 + 600 * 9, "{}", readings.len());
    }

    #[test]
    fn an_ignored_or_removed_thread_is_never_read() {
        let mut schedule = Schedule::new(2.0, Random::with_seed(1));
        for pid in [1, 2, 3].map(Pid) {
            let thread = TaskInCgroup { task: TaskId::leader_of(pid), cgroup: CgroupKey(2) };
            schedule.upsert(thread, MonotonicNs::ZERO);
        }
        schedule.next_window(MonotonicNs(1), |_| false);
        schedule.apply_feedback(Feedback::Ignored(Tid(1)));
        schedule.apply_feedback(Feedback::Gone(Tid(2)));
        schedule.mark_active(Tid(1), MonotonicNs(1));
        let readings = (0..10).flat_map(|_| schedule.next_window(MonotonicNs(2), |_| false));
        let tids: HashSet<Tid> = readings.map(|reading| reading.thread.task.tid).collect();
        assert_eq!(Vec::from_iter(tids), [Tid(3)]);
    }
}
