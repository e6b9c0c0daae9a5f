//! Points in time on the kernel's clock and on the wall clock. Lengths of time are [`Duration`]s.

use serde::{Deserialize, Serialize};
use std::ops::{Add, Sub};
use std::time::Duration;

/// Returns `duration` in nanoseconds, or `u64::MAX` if it is longer than that.
#[inline]
pub fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// A time on the recorded host's `CLOCK_MONOTONIC`, in nanoseconds. The kernel's records carry it.
///
/// Adding and subtracting a [`Duration`] saturates, because a file can hold any number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct MonotonicNs(pub u64);

impl MonotonicNs {
    /// The start of the clock.
    pub const ZERO: Self = Self(0);
    /// A time that is never reached.
    pub const MAX: Self = Self(u64::MAX);

    /// Returns the time from `earlier` to this one, or zero if `earlier` is later.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// Returns the first whole multiple of `step` that is not before this time.
    pub fn round_up_to(self, step: Duration) -> Self {
        Self(self.0.checked_next_multiple_of(nanos(step)).unwrap_or(u64::MAX))
    }

    /// Returns the same instant on the wall clock.
    #[inline]
    pub fn to_unix(self, offset: WallOffset) -> UnixNs {
        UnixNs((self.0 as i64).wrapping_add(offset.0))
    }
}

impl Add<Duration> for MonotonicNs {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for MonotonicNs {
    type Output = Self;

    #[inline]
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

/// A time on the wall clock, in nanoseconds since 1970. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UnixNs(pub i64);

impl UnixNs {
    /// A time before all others.
    pub const MIN: Self = Self(i64::MIN);
    /// A time after all others.
    pub const MAX: Self = Self(i64::MAX);

    /// Returns the time from `earlier` to this one, or zero if `earlier` is later.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    /// Returns the same instant on the kernel's clock, or zero if it is before the boot.
    pub fn to_monotonic(self, offset: WallOffset) -> MonotonicNs {
        MonotonicNs(self.0.saturating_sub(offset.0).max(0) as u64)
    }

    /// Converts from jiff's type, clamping a time that does not fit.
    pub fn from_timestamp(time: jiff::Timestamp) -> Self {
        Self(time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64)
    }

    /// Converts to jiff's type, whose range includes every value of this one.
    pub fn to_timestamp(self) -> jiff::Timestamp {
        jiff::Timestamp::from_nanosecond(self.0.into()).unwrap_or_default()
    }
}

impl UnixNs {
    /// Returns the last multiple of `step` that is not after it. A step of zero changes nothing.
    pub fn round_down_to(self, step: Duration) -> Self {
        let step_ns = i64::try_from(nanos(step)).unwrap_or(i64::MAX);
        Self(self.0.saturating_sub(self.0.checked_rem_euclid(step_ns).unwrap_or(0)))
    }

    /// Returns the first multiple of `step` that is not before it.
    pub fn round_up_to(self, step: Duration) -> Self {
        let down = self.round_down_to(step);
        if down == self { self } else { down + step }
    }
}

impl Add<Duration> for UnixNs {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add_unsigned(nanos(duration)))
    }
}

impl Sub<Duration> for UnixNs {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub_unsigned(nanos(duration)))
    }
}

/// The nanoseconds that turn a [`MonotonicNs`] into a [`UnixNs`] when they are added.
///
/// It changes only when the wall clock is set or the host suspends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WallOffset(pub i64);

/// The time from one instant to another, on either clock. Both ends belong to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeSpan<T> {
    pub from: T,
    pub to: T,
}

impl<T: Copy + Ord> TimeSpan<T> {
    /// Creates the span from `from` to `to`.
    #[inline]
    pub fn new(from: T, to: T) -> Self {
        Self { from, to }
    }

    /// Creates the span of one instant.
    #[inline]
    pub fn at(time: T) -> Self {
        Self { from: time, to: time }
    }

    /// Returns the shortest span that includes both.
    #[inline]
    pub fn union(self, other: Self) -> Self {
        Self { from: self.from.min(other.from), to: self.to.max(other.to) }
    }

    /// Returns whether the two have an instant in common.
    pub fn overlaps(self, other: Self) -> bool {
        self.from <= other.to && other.from <= self.to
    }
}

impl TimeSpan<MonotonicNs> {
    /// Returns the time halfway through it.
    pub fn middle(self) -> MonotonicNs {
        self.from + self.duration() / 2
    }

    /// Returns its length, which is zero if it ends before it starts.
    pub fn duration(self) -> Duration {
        self.to.since(self.from)
    }

    /// Returns the same span on the wall clock.
    pub fn to_unix(self, offset: WallOffset) -> TimeSpan<UnixNs> {
        TimeSpan::new(self.from.to_unix(offset), self.to.to_unix(offset))
    }
}

impl TimeSpan<UnixNs> {
    /// The span whose union with any other is that other one.
    pub const EMPTY: Self = Self { from: UnixNs::MAX, to: UnixNs::MIN };

    /// Returns the distance between its ends.
    pub fn duration(self) -> Duration {
        Duration::from_nanos(self.to.0.abs_diff(self.from.0))
    }
}
