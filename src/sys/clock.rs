//! The clock that the kernel puts in its records, and how it relates to the wall clock.

use crate::model::{MonotonicNs, UnixNs, WallOffset};
use nix::time::{ClockId, clock_getres, clock_gettime};
use std::sync::LazyLock;
use std::time::Duration;

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// The nanoseconds that this process's time namespace adds to its clocks. Records ignore them.
struct NamespaceOffsets {
    monotonic: i64,
    boottime: i64,
}

static OFFSETS: LazyLock<NamespaceOffsets> = LazyLock::new(|| {
    // A kernel without time namespaces has no such file.
    let lines = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    NamespaceOffsets {
        monotonic: namespace_offset(&lines, "monotonic"),
        boottime: namespace_offset(&lines, "boottime"),
    }
});

/// Returns the nanoseconds that the `lines` of a `timens_offsets` add to `clock`.
pub fn namespace_offset(lines: &str, clock: &str) -> i64 {
    lines.lines().find_map(|line| parse_offset(line, clock)).unwrap_or(0)
}

/// Parses `CLOCK SECONDS NANOSECONDS`, if the line is about `clock`.
fn parse_offset(line: &str, clock: &str) -> Option<i64> {
    let mut fields = line.strip_prefix(clock)?.split_whitespace();
    let seconds: i64 = fields.next()?.parse().ok()?;
    let nanos: i64 = fields.next()?.parse().ok()?;
    seconds.checked_mul(NANOS_PER_SECOND)?.checked_add(nanos)
}

fn read_nanos(clock: ClockId) -> i64 {
    clock_gettime(clock).map_or(0, |time| time.tv_sec() * NANOS_PER_SECOND + time.tv_nsec())
}

/// Returns the host's `CLOCK_MONOTONIC`, whatever time namespace this process is in.
pub fn now() -> MonotonicNs {
    MonotonicNs((read_nanos(ClockId::CLOCK_MONOTONIC) - OFFSETS.monotonic) as u64)
}

/// Returns the CPU time that the calling thread has used.
pub fn thread_cpu_time() -> Duration {
    Duration::from_nanos(read_nanos(ClockId::CLOCK_THREAD_CPUTIME_ID) as u64)
}

/// Returns the time on the wall clock.
pub fn unix_now() -> UnixNs {
    UnixNs(read_nanos(ClockId::CLOCK_REALTIME))
}

/// Returns the present distance between [`now`] and the wall clock.
pub fn wall_offset() -> WallOffset {
    // The thread can be preempted between two readings, so the quickest of a few attempts counts.
    let mut shortest = Duration::MAX;
    let mut offset = WallOffset::default();
    for _ in 0..4 {
        let before = now();
        let wall = unix_now();
        let after = now();
        if after.since(before) < shortest {
            shortest = after.since(before);
            offset = WallOffset(wall.0 - before.0.midpoint(after.0) as i64);
        }
    }
    offset
}

/// Returns the host's time for a reading of `CLOCK_BOOTTIME` in this process's time namespace.
///
/// /proc gives the starts of processes on that clock. A suspend makes the result too late.
pub fn from_boottime(nanos: u64) -> MonotonicNs {
    MonotonicNs(nanos.saturating_add_signed(-OFFSETS.boottime))
}

/// Returns what turns a result of [`from_boottime`] into Unix time, also after a suspend.
pub fn boot_wall_offset() -> WallOffset {
    WallOffset(unix_now().0 - (read_nanos(ClockId::CLOCK_BOOTTIME) - OFFSETS.boottime))
}

/// Returns the latest time at which a file can have been changed that has `stamp` as that time.
///
/// Filesystems read a clock that advances only at each tick of the kernel, and some keep only whole
/// seconds. A stamp in the future comes from another host's clock, and says only "before now".
pub fn latest_time_of_file_stamp(stamp: UnixNs) -> MonotonicNs {
    /// FAT keeps even seconds.
    const WHOLE_SECONDS_ERROR: Duration = Duration::from_secs(2);
    // The tick that updates the clock can itself be late, so two are allowed for.
    static TICK_ERROR: LazyLock<Duration> = LazyLock::new(|| {
        2 * clock_getres(ClockId::CLOCK_REALTIME_COARSE)
            .map_or(Duration::from_millis(10), Duration::from)
    });
    let time = stamp.to_monotonic(wall_offset());
    let now = now();
    if time > now + *TICK_ERROR {
        now + *TICK_ERROR
    } else if stamp.0 % NANOS_PER_SECOND == 0 && time > MonotonicNs::ZERO {
        time + WHOLE_SECONDS_ERROR
    } else {
        time + *TICK_ERROR
    }
}
