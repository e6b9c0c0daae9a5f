//! Times for people and for programs.

use jiff::Timestamp;
use jiff::tz::TimeZone;

fn timestamp(nanos: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanos.into()).unwrap_or(Timestamp::UNIX_EPOCH)
}

/// RFC 3339 in UTC, with all nine digits.
pub fn rfc3339(nanos: i64) -> String {
    format!("{:.9}", timestamp(nanos))
}

/// The reader's time zone.
#[derive(Clone, Debug)]
pub struct Zone(pub TimeZone);

impl Zone {
    pub fn local() -> Self {
        Self(TimeZone::system())
    }

    pub fn format(&self, nanos: i64, pattern: &str) -> String {
        timestamp(nanos).to_zoned(self.0.clone()).strftime(pattern).to_string()
    }

    /// Both ends to the second, with the date once if it is the same.
    pub fn span(&self, (from, to): (i64, i64)) -> String {
        let same_day = self.format(from, "%F") == self.format(to, "%F");
        let same_zone = self.format(from, "%Z") == self.format(to, "%Z");
        format!(
            "{} to {}",
            self.format(from, if same_zone { "%F %T" } else { "%F %T %Z" }),
            self.format(to, if same_day { "%T %Z" } else { "%F %T %Z" })
        )
    }
}
