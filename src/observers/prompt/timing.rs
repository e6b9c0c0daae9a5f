//! When a read is too late, by its [`Deadline`], and when its thread must pause, by its [`Allowance`].

use crate::model::MonotonicNs;
use std::time::Duration;

/// Together with the witness, this has let no wrong frame pass in any trial.
const DEADLINE: Duration = Duration::from_micros(300);
/// On a slow or emulated machine, the deadline is the time of this many reads instead, for a
/// thread that is shown to have stayed on its CPU.
const READS_PER_DEADLINE: u32 = 150;
const MAX_DEADLINE: Duration = Duration::from_millis(20);
/// A longer delay before the reader got its CPU is not that of one system call.
const MAX_KERNEL_DELAY: Duration = Duration::from_millis(5);
/// A thread may be busy for [`BUSY_TIME`] of each [`PERIOD`].
const PERIOD: Duration = Duration::from_millis(100);
const BUSY_TIME: Duration = Duration::from_millis(30);

/// How long after a sample its thread's frames may be copied.
pub struct Deadline {
    length: Duration,
    /// Whether the reader displaces any ordinary thread from the sampled CPU.
    displaces_others: bool,
}

impl Deadline {
    /// Creates it for a machine on which the smallest read takes `fastest_read`.
    pub fn new(fastest_read: Duration, displaces_others: bool) -> Self {
        let longest = if displaces_others { MAX_DEADLINE } else { DEADLINE };
        let length = (fastest_read * READS_PER_DEADLINE).clamp(DEADLINE, longest);
        Self { length, displaces_others }
    }

    /// Returns the earliest time at which a thread that was sampled at `time` may have moved on.
    ///
    /// A kernel that is not preemptible finishes a system call first. But the thread does not
    /// return from that while a reader that was asleep waits for its CPU.
    pub fn start(
        &self,
        time: MonotonicNs,
        is_in_kernel: bool,
        slept_at: MonotonicNs,
        woke_at: MonotonicNs,
    ) -> MonotonicNs {
        let was_held = self.displaces_others
            && is_in_kernel
            && (slept_at..woke_at).contains(&time)
            && woke_at.since(time) < MAX_KERNEL_DELAY;
        if was_held { woke_at } else { time }
    }

    /// Returns whether `now` is so long after `start` that another CPU may have taken the thread.
    pub fn needs_proof(start: MonotonicNs, now: MonotonicNs) -> bool {
        now.since(start) > DEADLINE
    }

    /// Returns whether `now` is too long after `start`.
    pub fn has_passed(&self, start: MonotonicNs, now: MonotonicNs) -> bool {
        now.since(start) > self.length
    }
}

/// The time that a thread has been busy in the current period.
#[derive(Default)]
pub struct Allowance {
    period_start: MonotonicNs,
    busy: Duration,
}

impl Allowance {
    /// Counts the time from `from` to `to`, and returns until when the thread must pause, if at all.
    pub fn spend(&mut self, from: MonotonicNs, to: MonotonicNs) -> Option<MonotonicNs> {
        if from >= self.period_start + PERIOD {
            *self = Self { period_start: from, busy: Duration::ZERO };
        }
        self.busy += to.since(from);
        (self.busy > BUSY_TIME).then(|| (self.period_start + PERIOD).max(to + BUSY_TIME))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn micros(count: u64) -> MonotonicNs {
        MonotonicNs::ZERO + Duration::from_micros(count)
    }

    #[test]
    fn only_a_thread_that_was_held_in_the_kernel_gets_more_time() {
        let deadline = Deadline::new(Duration::from_micros(1), true);
        assert_eq!(deadline.start(micros(100), true, micros(0), micros(900)), micros(900));
        assert_eq!(deadline.start(micros(100), false, micros(0), micros(900)), micros(100));
        assert_eq!(deadline.start(micros(100), true, micros(150), micros(900)), micros(100));
        assert_eq!(deadline.start(micros(100), true, micros(0), micros(9000)), micros(100));
        let ordinary = Deadline::new(Duration::from_micros(1), false);
        assert_eq!(ordinary.start(micros(100), true, micros(0), micros(900)), micros(100));
        assert!(!deadline.has_passed(micros(100), micros(400)));
        assert!(deadline.has_passed(micros(100), micros(401)));
    }

    #[test]
    fn a_thread_that_never_runs_out_of_work_gets_a_third_of_its_cpu() {
        let mut allowance = Allowance::default();
        let (mut now, mut busy_micros) = (micros(1_000_000), 0);
        while now < micros(11_000_000) {
            let end = now + Duration::from_micros(700);
            busy_micros += 700;
            now = allowance.spend(now, end).unwrap_or(end);
        }
        assert!((2_900_000..3_200_000).contains(&busy_micros), "{busy_micros}");
    }
}
