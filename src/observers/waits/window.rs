//! From the scheduler's events in one window to the waits that began in it, with their weights.
//!
//! A wait's *age* is the time since it began. In a window of the length W, once in a period P, the
//! age `a` of a wait is seen with the chance (W - a) / P. So each instant of an age below W / 2
//! counts P / (W - a) times. Greater ages are counted at the window's end only: a wait that is that
//! old by then counts P. Those that are older than the window are left to the census.

use crate::model::{CpuId, MonotonicNs, TaskInCgroup, Tid, TimeSpan, WaitState};
use crate::util::Random;
use foldhash::{HashMap, HashSet};
use std::time::Duration;

/// A record in the rings of one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordId {
    pub ring: u32,
    pub index: u32,
}

/// Something that the scheduler did.
#[derive(Clone, Copy, Debug)]
pub enum SchedulerAction {
    Switch {
        previous: Tid,
        /// What `previous` waits for from now on, or `None` if it has exited.
        state: Option<WaitState>,
        /// The record with its stack, if it has one.
        record: Option<RecordId>,
        next: Tid,
    },
    /// A thread was woken or created. It was last on `cpu`.
    Wake {
        tid: Tid,
        cpu: CpuId,
        is_by_interrupt: bool,
    },
    Migrate {
        tid: Tid,
        cpu: CpuId,
    },
    /// Nothing happened, and a clock shows who is running.
    Tick,
}

/// A [`SchedulerAction`] with where and when it happened.
#[derive(Clone, Copy, Debug)]
pub struct SchedulerEvent {
    pub time: MonotonicNs,
    pub cpu: CpuId,
    /// The thread that was running on that CPU.
    pub current: TaskInCgroup,
    pub action: SchedulerAction,
}

/// What runs on a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Idle,
    Thread(Tid),
}

impl Holder {
    fn of(tid: Tid) -> Self {
        if tid == Tid::ZERO { Self::Idle } else { Self::Thread(tid) }
    }
}

/// A wait, or a part of one, with the time that it stands for.
#[derive(Clone, Copy, Debug)]
pub struct TracedWait {
    pub tid: Tid,
    pub start: MonotonicNs,
    pub state: WaitState,
    pub weight: Duration,
    pub record: Option<RecordId>,
    /// For a runnable thread, what ran on its CPU at a random instant of the wait.
    pub holder: Option<Holder>,
    pub waker: Option<TaskInCgroup>,
    /// For a runnable thread, the wait from which it was woken in this window.
    pub woken_from: Option<Wakeup>,
}

/// The end of a blocked thread's wait.
#[derive(Clone, Copy, Debug)]
pub struct Wakeup {
    pub state: WaitState,
    pub waker: Option<TaskInCgroup>,
}

/// A wait that has begun in the window and has not ended yet.
struct OpenWait {
    start: MonotonicNs,
    state: WaitState,
    record: Option<RecordId>,
    /// For a runnable thread, each CPU on which it was queued, with the time from which on.
    cpus: Vec<(MonotonicNs, CpuId)>,
    woken_from: Option<Wakeup>,
}

impl OpenWait {
    fn is_runnable(&self) -> bool {
        self.state == WaitState::RUNNABLE || self.state == WaitState::THROTTLED
    }
}

/// Returns the value of the last entry that is not after `time`.
fn value_at<T: Copy>(entries: &[(MonotonicNs, T)], time: MonotonicNs) -> Option<T> {
    Some(entries[..entries.partition_point(|&(since, _)| since <= time)].last()?.1)
}

/// What one window has shown.
pub struct Window {
    span: TimeSpan<MonotonicNs>,
    period: Duration,
    /// For each CPU, its holders with the times from which on.
    holders: HashMap<CpuId, Vec<(MonotonicNs, Holder)>>,
    identities: HashMap<Tid, TaskInCgroup>,
    /// The threads that ran or were woken in it.
    seen: HashSet<Tid>,
    waits: Vec<TracedWait>,
}

impl Window {
    /// Analyzes `events`, which are in time order. Those outside `span` only tell who was running.
    pub fn analyze(
        events: &[SchedulerEvent],
        span: TimeSpan<MonotonicNs>,
        period: Duration,
        random: &mut Random,
    ) -> Self {
        let (holders, identities, seen) = Default::default();
        let mut window = Self { span, period, holders, identities, seen, waits: Vec::new() };
        for event in events {
            window.add_holder(event);
        }
        let mut running: HashSet<Tid> = HashSet::default();
        for holders in window.holders.values() {
            if let Some(Holder::Thread(tid)) = value_at(holders, span.from) {
                running.insert(tid);
            }
        }
        window.seen.extend(&running);

        let mut open: HashMap<Tid, OpenWait> = HashMap::default();
        let in_span = |event: &&SchedulerEvent| span.from < event.time && event.time <= span.to;
        for &SchedulerEvent { time, cpu, current, action } in events.iter().filter(in_span) {
            match action {
                SchedulerAction::Switch { previous, state, record, next } => {
                    window.seen.extend([previous, next]);
                    running.remove(&previous);
                    running.insert(next);
                    if let Some(wait) = open.remove(&next) {
                        window.add_wait(next, &wait, Some(time), None, random);
                    }
                    // If it seems to wait already, the record of its switch onto the CPU was lost.
                    open.remove(&previous);
                    if let Some(state) = state.filter(|_| previous != Tid::ZERO) {
                        let cpus = vec![(time, cpu)];
                        let wait = OpenWait { start: time, state, record, cpus, woken_from: None };
                        open.insert(previous, wait);
                    }
                }
                // A thread can be woken before it has left its CPU.
                SchedulerAction::Wake { tid, .. }
                    if running.contains(&tid)
                        || open.get(&tid).is_some_and(OpenWait::is_runnable) => {}
                SchedulerAction::Wake { tid, cpu, is_by_interrupt } => {
                    window.seen.insert(tid);
                    let blocked = open.remove(&tid);
                    // An interrupt has the ids of whatever it has interrupted.
                    let waker =
                        (!is_by_interrupt && current.task.tid != Tid::ZERO).then_some(current);
                    if let Some(wait) = &blocked {
                        window.add_wait(tid, wait, Some(time), waker, random);
                    }
                    let wait = OpenWait {
                        start: time,
                        state: WaitState::RUNNABLE,
                        woken_from: blocked.as_ref().map(|it| Wakeup { state: it.state, waker }),
                        record: blocked.and_then(|wait| wait.record),
                        cpus: vec![(time, cpu)],
                    };
                    open.insert(tid, wait);
                }
                SchedulerAction::Migrate { tid, cpu } => {
                    if let Some(wait) = open.get_mut(&tid) {
                        wait.cpus.push((time, cpu));
                    }
                }
                SchedulerAction::Tick => {}
            }
        }
        for (tid, wait) in open {
            window.add_wait(tid, &wait, None, None, random);
        }
        window.seen.remove(&Tid::ZERO);
        window
    }

    fn add_holder(&mut self, event: &SchedulerEvent) {
        // A thread that is exiting has no ids in a sample, but has them in a switch's own fields.
        let (current, next) = match event.action {
            SchedulerAction::Switch { previous, next, .. } => (previous, Some(next)),
            _ => (event.current.task.tid, None),
        };
        if current == event.current.task.tid && current != Tid::NONE {
            self.identities.insert(current, event.current);
        }
        let holders = self.holders.entry(event.cpu).or_default();
        if holders.is_empty() && current != Tid::NONE {
            holders.push((MonotonicNs::ZERO, Holder::of(current)));
        }
        holders.extend(next.map(|next| (event.time, Holder::of(next))));
    }

    /// Adds a wait that has ended at `end`, or else is still open at the end of the window.
    fn add_wait(
        &mut self,
        tid: Tid,
        wait: &OpenWait,
        end: Option<MonotonicNs>,
        waker: Option<TaskInCgroup>,
        random: &mut Random,
    ) {
        let length = self.span.duration();
        let age = end.unwrap_or(self.span.to).since(wait.start);
        let young_part = age.min(length / 2);
        let young_weight = -(1.0 - young_part.div_duration_f64(length)).ln();
        let young = (young_weight, wait.start + young_part.mul_f64(random.fraction()));
        let old = (end.is_none() && age > young_part).then_some((1.0, self.span.to));
        for (periods, instant) in std::iter::once(young).chain(old) {
            let cpu = value_at(&wait.cpus, instant).filter(|_| wait.is_runnable());
            self.waits.push(TracedWait {
                tid,
                start: wait.start,
                state: wait.state,
                weight: self.period.mul_f64(periods),
                record: wait.record,
                holder: cpu.and_then(|cpu| value_at(self.holders.get(&cpu)?, instant)),
                waker,
                woken_from: wait.woken_from,
            });
        }
    }

    /// Returns the waits that began in it.
    pub fn waits(&self) -> &[TracedWait] {
        &self.waits
    }

    /// Returns whether a thread ran or was woken in it.
    pub fn has_seen(&self, tid: Tid) -> bool {
        self.seen.contains(&tid)
    }

    /// Returns the threads that ran or were woken in it.
    pub fn seen(&self) -> impl Iterator<Item = Tid> {
        self.seen.iter().copied()
    }

    /// Returns the process and the cgroup of a thread, if a record has shown them.
    pub fn identity(&self, tid: Tid) -> Option<TaskInCgroup> {
        self.identities.get(&tid).copied()
    }

    /// Returns each CPU whose holder at the window's end is known, with that holder.
    pub fn last_holders(&self) -> impl Iterator<Item = (CpuId, Holder)> {
        let at_end =
            |(&cpu, holders): (&CpuId, &Vec<_>)| Some((cpu, value_at(holders, self.span.to)?));
        self.holders.iter().filter_map(at_end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CgroupKey, Pid, TaskId};

    const PERIOD: Duration = Duration::from_millis(200);

    fn event(us: u64, cpu: u32, current: u32, action: SchedulerAction) -> SchedulerEvent {
        let task = TaskId::leader_of(Pid(current));
        let current = TaskInCgroup { task, cgroup: CgroupKey(2) };
        SchedulerEvent { time: MonotonicNs(us * 1000), cpu: CpuId(cpu), current, action }
    }

    fn switch(us: u64, cpu: u32, previous: u32, state: WaitState, next: u32) -> SchedulerEvent {
        let (previous, next) = (Tid(previous), Tid(next));
        let action = SchedulerAction::Switch { previous, state: Some(state), record: None, next };
        event(us, cpu, previous.0, action)
    }

    fn wake(us: u64, waker: u32, tid: u32, is_by_interrupt: bool) -> SchedulerEvent {
        event(us, 1, waker, SchedulerAction::Wake { tid: Tid(tid), cpu: CpuId(0), is_by_interrupt })
    }

    fn analyze(events: &[SchedulerEvent], from_us: u64, to_us: u64) -> Window {
        let span = TimeSpan::new(MonotonicNs(from_us * 1000), MonotonicNs(to_us * 1000));
        Window::analyze(events, span, PERIOD, &mut Random::with_seed(from_us))
    }

    #[test]
    fn with_the_census_a_wait_of_any_length_gets_its_share_of_the_time() {
        const WINDOW_US: u64 = 10_000;
        for wait_us in [100, 2000, 5000, 7000, 10_000, 30_000, 2_000_000] {
            // The thread waits for two fifths of each cycle.
            let cycle_us = wait_us * 5 / 2;
            let mut events = Vec::new();
            for start in (0..2 + WINDOW_US / cycle_us + 2).map(|cycle| cycle * cycle_us) {
                events.push(switch(start, 0, 7, WaitState::LOCK, 0));
                events.push(wake(start + wait_us, 9, 7, false));
                events.push(switch(start + wait_us, 0, 0, WaitState::RUNNABLE, 7));
            }
            let mut total = Duration::ZERO;
            for step in 0..1000 {
                let from = cycle_us + cycle_us * step / 1000;
                let window = analyze(&events, from, from + WINDOW_US);
                total += window.waits().iter().map(|wait| wait.weight).sum();
                total += if window.has_seen(Tid(7)) { Duration::ZERO } else { PERIOD };
            }
            let share = total.div_duration_f64(PERIOD * 1000);
            assert!((share - 0.4).abs() < 0.005, "{wait_us} µs: {share}");
        }
    }

    #[test]
    fn the_blocker_is_on_the_cpu_that_the_thread_was_moved_to() {
        let window = analyze(
            &[
                switch(10, 0, 7, WaitState::IO, 0),
                wake(20, 9, 7, false),
                event(20, 1, 9, SchedulerAction::Migrate { tid: Tid(7), cpu: CpuId(1) }),
                switch(400, 1, 9, WaitState::SLEEP, 7),
            ],
            0,
            1000,
        );
        let [blocked, runnable, ..] = window.waits() else { panic!() };
        assert_eq!(blocked.waker.map(|waker| waker.task.tid), Some(Tid(9)));
        assert_eq!((blocked.holder, runnable.holder), (None, Some(Holder::Thread(Tid(9)))));
        assert_eq!(runnable.woken_from.map(|wakeup| wakeup.state), Some(WaitState::IO));
    }

    #[test]
    fn an_interrupt_is_no_waker_and_a_running_thread_does_not_wait() {
        let events =
            [switch(10, 0, 7, WaitState::DISK, 8), wake(20, 9, 8, false), wake(30, 9, 7, true)];
        let window = analyze(&events, 0, 1000);
        assert!(window.waits().iter().all(|wait| wait.tid == Tid(7) && wait.waker.is_none()));
        assert!([7, 8, 9].into_iter().all(|tid| window.has_seen(Tid(tid))));
    }
}
