//! What the kernel leaves unsampled without writing any record of it.
//!
//! Both kinds show only in what reading an event returns, so a reader compares that now and then.

use std::time::Duration;

/// Less than this can come from reading two events one after the other.
const MIN_UNSCHEDULED_TIME: Duration = Duration::from_millis(2);
/// Each task that is still running may owe one sample, so a shortfall counts only from this many
/// samples, and from this share of those that were due.
const MIN_MISSED_SAMPLES: u64 = 5;
const MIN_MISSED_PERCENT: u64 = 5;

/// The time in which one hardware event had no counter on one CPU.
///
/// With more events than counters, the kernel gives them turns. The NMI watchdog and other programs
/// take counters too.
#[derive(Debug, Default)]
pub struct UnscheduledTime {
    reported: Duration,
}

impl UnscheduledTime {
    /// Returns the time that has not been reported yet. The event has had a counter for `running`
    /// of the time `wanted`, both since it was opened.
    pub fn take(&mut self, wanted: Duration, running: Duration) -> Duration {
        let unreported = wanted.saturating_sub(running).saturating_sub(self.reported);
        if unreported < MIN_UNSCHEDULED_TIME {
            return Duration::ZERO;
        }
        self.reported += unreported;
        unreported
    }
}

/// What a clock that follows tasks has done on one CPU since it was last read.
#[derive(Clone, Copy, Debug)]
pub struct ClockProgress {
    /// The nanoseconds that it has counted.
    pub counted_ns: u64,
    /// The samples that the kernel has taken, whether or not they fitted in the ring.
    pub taken: u64,
    /// At least as many as the tasks that it has begun to count.
    pub task_count: u64,
}

/// The samples that one clock owes on all CPUs, where it follows tasks.
///
/// Each task gets a clock of its own on each CPU, whose first sample is a whole period away. So a
/// task that runs for less has none, although the clock counts its time.
#[derive(Debug, Default)]
pub struct MissedSamples {
    counted_ns: u64,
    taken: u64,
    task_count: u64,
    reported: u64,
}

impl MissedSamples {
    /// Adds one CPU's progress, and returns how many samples are missing and not reported yet.
    pub fn add(&mut self, progress: ClockProgress, period_ns: u64) -> u64 {
        self.counted_ns = self.counted_ns.saturating_add(progress.counted_ns);
        self.taken += progress.taken;
        self.task_count += progress.task_count;
        let due = self.counted_ns / period_ns;
        // A timer also misses periods while a hypervisor has the CPU, which is not this cause.
        let missed = due.saturating_sub(self.taken).min(self.task_count);
        if missed < MIN_MISSED_SAMPLES || missed.saturating_mul(100 / MIN_MISSED_PERCENT) < due {
            return 0;
        }
        let unreported = missed.saturating_sub(self.reported);
        self.reported += unreported;
        unreported
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_without_a_counter_is_reported_once_and_adds_up() {
        let mut time = UnscheduledTime::default();
        let readings = [[1000, 1000], [2000, 1500], [3000, 2499], [4000, 3498], [5000, 3498]];
        let reported = readings.map(|[wanted, running]| {
            time.take(Duration::from_millis(wanted), Duration::from_millis(running)).as_millis()
        });
        assert_eq!(reported, [0, 500, 0, 2, 1000]);
    }

    const PERIOD_NS: u64 = 10_000_000;

    fn progress(millis: u64, taken: u64, task_count: u64) -> ClockProgress {
        ClockProgress { counted_ns: millis * 1_000_000, taken, task_count }
    }

    #[test]
    fn the_periods_of_short_tasks_are_reported_once() {
        let mut missed = MissedSamples::default();
        let steps = [progress(1000, 10, 900), progress(0, 0, 0), progress(500, 20, 600)];
        assert_eq!(steps.map(|step| missed.add(step, PERIOD_NS)), [90, 0, 30]);
    }

    #[test]
    fn less_than_a_period_on_each_of_many_cpus_adds_up() {
        let mut missed = MissedSamples::default();
        assert_eq!((0..256).map(|_| missed.add(progress(5, 0, 5), PERIOD_NS)).sum::<u64>(), 128);
    }

    #[test]
    fn long_tasks_miss_nothing_even_if_their_timer_is_late() {
        assert_eq!(MissedSamples::default().add(progress(10_000, 800, 3), PERIOD_NS), 0);
        assert_eq!(MissedSamples::default().add(progress(8200, 800, 50), PERIOD_NS), 0);
    }
}
