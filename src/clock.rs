//! The clock that the kernel stamps records with.

use nix::time::{ClockId, clock_gettime};
use std::sync::LazyLock;

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;

/// What this process's time namespace adds to its clocks. Record timestamps ignore it.
static OFFSETS: LazyLock<String> =
    LazyLock::new(|| std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default());
static MONOTONIC_OFFSET: LazyLock<i64> = LazyLock::new(|| namespace_offset("monotonic"));

/// The offset of `clock` (`monotonic` or `boottime`) in this process's time namespace.
pub fn namespace_offset(clock: &str) -> i64 {
    let offset = |line: &str| -> Option<i64> {
        let mut parts = line.strip_prefix(clock)?.split_whitespace().map(str::parse::<i64>);
        Some(parts.next()?.ok()? * SECOND as i64 + parts.next()?.ok()?)
    };
    OFFSETS.lines().find_map(offset).unwrap_or(0)
}

fn read(clock: ClockId) -> i64 {
    clock_gettime(clock).map_or(0, |time| time.tv_sec() * SECOND as i64 + time.tv_nsec())
}

/// The host's CLOCK_MONOTONIC in nanoseconds.
pub fn now() -> u64 {
    (read(ClockId::CLOCK_MONOTONIC) - *MONOTONIC_OFFSET) as u64
}

/// What must be added to [`now`] to give Unix time. It changes only when the clock is set or the host suspends.
pub fn wall_offset() -> i64 {
    // The thread can be preempted between two readings, so the tightest of a few attempts counts.
    let attempt = |_: u8| {
        let (before, wall, after) = (now(), read(ClockId::CLOCK_REALTIME), now());
        (after - before, wall - before.midpoint(after) as i64)
    };
    (0..4).map(attempt).min().map_or(0, |(_, offset)| offset)
}

/// The Unix time from which /proc counts the starts of processes.
pub fn boot_time() -> i64 {
    read(ClockId::CLOCK_REALTIME) - (read(ClockId::CLOCK_BOOTTIME) - namespace_offset("boottime"))
}
