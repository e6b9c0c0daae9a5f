//! Times as text: in the reader's [`Zone`] for people, and as [`rfc3339`] for programs.

use crate::model::{TimeSpan, UnixNs};
use crate::query::TimeBuckets;
use jiff::tz::TimeZone;
use std::time::Duration;

/// Returns `time` in RFC 3339, in UTC and with all nine digits of the fraction.
pub fn rfc3339(time: UnixNs) -> String {
    format!("{:.9}", time.to_timestamp())
}

/// The time zone in which times are shown.
#[derive(Clone, Debug)]
pub struct Zone(pub TimeZone);

impl Zone {
    /// Returns the zone of the machine that reads, which `TZ` can override.
    pub fn local() -> Self {
        Self(TimeZone::system())
    }

    /// Returns `time` by a `strftime` pattern.
    pub fn format(&self, time: UnixNs, pattern: &str) -> String {
        time.to_timestamp().to_zoned(self.0.clone()).strftime(pattern).to_string()
    }

    /// Returns the start of the bucket at `index`, in a form that `--since` takes.
    pub fn format_bucket(&self, buckets: TimeBuckets, index: usize) -> String {
        self.format_in_buckets(buckets, buckets.start_of(index))
    }

    /// Returns a time with as much of its date and its fraction as tells `buckets` apart.
    pub fn format_in_buckets(&self, buckets: TimeBuckets, time: UnixNs) -> String {
        let date_of = |index: usize| self.format(buckets.start_of(index), "%F");
        let date = if date_of(0) == date_of(buckets.count() - 1) { "" } else { "%F " };
        let fraction = if buckets.step() < Duration::from_secs(1) { ".%2f" } else { "" };
        self.format(time, &format!("{date}%T{fraction}"))
    }

    /// Returns both ends of `span` to the second. A date or a zone that they share comes once.
    pub fn format_span(&self, TimeSpan { from, to }: TimeSpan<UnixNs>) -> String {
        let is_same = |pattern: &str| self.format(from, pattern) == self.format(to, pattern);
        let from_pattern = if is_same("%Z") { "%F %T" } else { "%F %T %Z" };
        let to_pattern = if is_same("%F") { "%T %Z" } else { "%F %T %Z" };
        format!("{} to {}", self.format(from, from_pattern), self.format(to, to_pattern))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_repeats_the_date_and_the_zone_only_where_they_change() {
        let berlin = Zone(TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap());
        let format = |from: &str, to: &str| {
            let at = |time: &str| UnixNs::from_timestamp(time.parse().unwrap());
            berlin.format_span(TimeSpan::new(at(from), at(to)))
        };
        assert_eq!(
            format("2026-12-25T22:00Z", "2026-12-25T23:00Z"),
            "2026-12-25 23:00:00 to 2026-12-26 00:00:00 CET"
        );
        assert_eq!(
            format("2026-10-25T00:30Z", "2026-10-25T01:30Z"),
            "2026-10-25 02:30:00 CEST to 02:30:00 CET"
        );
    }
}
