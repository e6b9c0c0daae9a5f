//! The directories that Parquet files go into: `date=2026-12-25/host=NAME`, as Hive lays them out.

use crate::model::UnixNs;
use jiff::Timestamp;
use std::path::{Path, PathBuf};

const DAY_SECONDS: i64 = 86_400;
/// With `host=` in front, this is the longest name that a directory can have.
const MAX_HOST_BYTES: usize = 250;

/// A date in UTC, as the days since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UtcDay(i64);

impl UtcDay {
    /// Returns the day that `time` is on.
    pub fn of(time: UnixNs) -> Self {
        Self(time.0.div_euclid(DAY_SECONDS * 1_000_000_000))
    }

    /// Parses `date=YYYY-MM-DD`.
    pub fn from_dir_name(name: &str) -> Option<Self> {
        let midnight: Timestamp = format!("{}T00:00Z", name.strip_prefix("date=")?).parse().ok()?;
        Some(Self(midnight.as_second() / DAY_SECONDS))
    }

    fn dir_name(self) -> String {
        let midnight = Timestamp::from_second(self.0 * DAY_SECONDS).unwrap_or_default();
        midnight.strftime("date=%F").to_string()
    }
}

/// Returns the relative directory for a host's samples of one day.
///
/// The host's name is escaped as Hive does it, so that no name can lead out of the directory.
pub fn partition_dir(day: UtcDay, host: &str) -> PathBuf {
    let host = if host.is_empty() { "unknown" } else { host };
    let mut escaped = String::new();
    for byte in host.bytes() {
        if byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
            escaped.push(byte.into());
        } else {
            escaped += &format!("%{byte:02X}");
        }
    }
    escaped.truncate(MAX_HOST_BYTES);
    Path::new(&day.dir_name()).join(format!("host={escaped}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_name_cannot_leave_its_directory() {
        let day = UtcDay::of(UnixNs(-1));
        assert_eq!(partition_dir(day, "../a b"), Path::new("date=1969-12-31/host=..%2Fa%20b"));
        assert_eq!(UtcDay::from_dir_name("date=1969-12-31"), Some(day));
    }
}
