//! Parsing the times that people type after `--since` and `--until`.
//!
//! A [`TimeParser`] knows the reader's zone, the present time and the time that the recording
//! covers. So a bare `14:02` means that time on the recording's day, and not today.

use crate::error::{Error, Result};
use crate::model::{TimeSpan, UnixNs};
use crate::query::TimeWindow;
use crate::util::units;
use jiff::ToSpan;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use std::time::Duration;

/// A time of day that is earlier than `--since` means the next day. Beyond this length of the
/// window that gets a warning, since the two ends may just be in the wrong order.
const MAX_USUAL_OVERNIGHT_WINDOW: Duration = Duration::from_secs(12 * 3600);
/// From this length on, the two ends are taken to be in the wrong order.
const REFUSED_OVERNIGHT_WINDOW: Duration = Duration::from_secs(22 * 3600);

/// The result of [`TimeParser::parse_window`].
pub struct ParsedWindow {
    pub window: TimeWindow,
    /// One for each time that could have meant more than one day.
    pub warnings: Vec<String>,
}

/// A parser for the two ends of one time window.
pub struct TimeParser {
    /// The zone of a time that names none.
    zone: TimeZone,
    now: UnixNs,
    /// The time that the recording covers.
    recorded: Option<TimeSpan<UnixNs>>,
    warnings: Vec<String>,
}

impl TimeParser {
    /// Creates a parser for a recording that covers the time `recorded`.
    pub fn new(zone: TimeZone, now: UnixNs, recorded: Option<TimeSpan<UnixNs>>) -> Self {
        Self { zone, now, recorded, warnings: Vec::new() }
    }

    /// Returns the window between two times. One that is not given leaves that end open.
    pub fn parse_window(
        mut self,
        since: Option<&str>,
        until: Option<&str>,
    ) -> Result<ParsedWindow> {
        let since = since.map(|text| self.parse_time(text.trim(), None)).transpose()?;
        let until = until.map(|text| self.parse_time(text.trim(), since)).transpose()?;
        let window =
            TimeWindow { since: since.unwrap_or(UnixNs::MIN), until: until.unwrap_or(UnixNs::MAX) };
        if window.until <= window.since {
            return Err(Error::usage("--until is not after --since").with_remedy(
                "The window ends just before --until: one minute is --since 14:02 --until 14:03.",
            ));
        }
        Ok(ParsedWindow { window, warnings: self.warnings })
    }

    /// Parses one time. A time of day without a date is the first such time from `since` on.
    fn parse_time(&mut self, text: &str, since: Option<UnixNs>) -> Result<UnixNs> {
        if let Some(epoch) = text.strip_prefix('@') {
            return parse_epoch(epoch).ok_or_else(|| not_a_time(text));
        }
        if text == "now" {
            return Ok(self.now);
        }
        if let Some(age) = text.strip_suffix("ago").or(text.strip_prefix('-')) {
            return Ok(self.now - units::parse_duration(age).map_err(|_| not_a_time(text))?);
        }

        let (civil_text, zone) = split_zone(text).unwrap_or((text, self.zone.clone()));
        let civil = match (parse_time_of_day(civil_text), since) {
            (Some(time), Some(since)) => {
                self.day_after(since, time, &zone, text)?.to_datetime(time)
            }
            (Some(time), None) => self.day_in_recording(time, &zone, text).to_datetime(time),
            (None, _) => {
                self.parse_day_and_time(civil_text, &zone).ok_or_else(|| not_a_time(text))?
            }
        };
        self.to_instant(civil, &zone)
    }

    /// Returns the first day on which `time` is not before `since`. `text` is how the user wrote
    /// it.
    fn day_after(
        &mut self,
        since: UnixNs,
        time: Time,
        zone: &TimeZone,
        text: &str,
    ) -> Result<Date> {
        let day = date_at(since, zone);
        if instant_on(day, time, zone) >= since {
            return Ok(day);
        }
        let next_day = day.tomorrow().unwrap_or(day);
        let length = instant_on(next_day, time, zone).since(since);
        if length >= REFUSED_OVERNIGHT_WINDOW {
            return Err(Error::usage("--until is not after --since").with_remedy(format!(
                "Put the earlier time first. For the next day, add the date: '{next_day} {text}'."
            )));
        }
        if length > MAX_USUAL_OVERNIGHT_WINDOW {
            let warning =
                format!("{text} is before the window's start, so it was taken on {next_day}");
            self.warnings.push(warning);
        }
        Ok(next_day)
    }

    /// Parses a day, which may be followed by a time of day. Without one it means midnight.
    fn parse_day_and_time(&self, text: &str, zone: &TimeZone) -> Option<DateTime> {
        if let Some((day, time)) = text.rsplit_once([' ', 'T', 't'])
            && let Some(time) = parse_time_of_day(time)
        {
            return Some(self.parse_day(day, zone)?.to_datetime(time));
        }
        Some(self.parse_day(text, zone)?.to_datetime(Time::midnight()))
    }

    /// Parses `2026-12-25`, `today`, `yesterday`, or a weekday such as `tue` or `last tuesday`.
    fn parse_day(&self, text: &str, zone: &TimeZone) -> Option<Date> {
        const MIN_WEEKDAY_LETTERS: usize = 3;
        let today = date_at(self.now, zone);
        let text = text.trim().to_lowercase();
        match text.as_str() {
            "today" => return Some(today),
            "yesterday" => return today.yesterday().ok(),
            _ => {}
        }
        if text.len() == "YYYY-MM-DD".len() && text.starts_with(|c: char| c.is_ascii_digit()) {
            return text.parse().ok();
        }
        // A bare weekday may be today, but "last" rules that out.
        let weekday = text.strip_prefix("last ").unwrap_or(&text);
        let latest = if text.starts_with("last ") { today.yesterday().ok()? } else { today };
        if weekday.len() < MIN_WEEKDAY_LETTERS {
            return None;
        }
        let is_that_weekday =
            |day: &Date| day.strftime("%A").to_string().to_lowercase().starts_with(weekday);
        latest.series(-1.day()).take(7).find(is_that_weekday)
    }

    /// Returns the last day on which `time` is in the recording, or else the day on which it comes
    /// nearest. `text` is how the user wrote it.
    fn day_in_recording(&mut self, time: Time, zone: &TimeZone, text: &str) -> Date {
        let recorded = self.recorded.unwrap_or(TimeSpan::at(self.now));
        let distance_from_recording = |day: &Date| {
            let instant = instant_on(*day, time, zone);
            instant.since(recorded.to).max(recorded.from.since(instant))
        };
        // These go from the day after the recording's last to the second before it.
        let last_day = date_at(recorded.to, zone);
        let days: Vec<Date> =
            last_day.tomorrow().unwrap_or(last_day).series(-1.day()).take(4).collect();
        let chosen = days.iter().copied().min_by_key(distance_from_recording).unwrap_or(last_day);
        if days.iter().filter(|day| distance_from_recording(day).is_zero()).count() > 1 {
            self.warnings.push(format!(
                "{text} is in the recording on more than one day, so the last was taken. For \
                 another, add the date: '{chosen} {text}'"
            ));
        }
        chosen
    }

    /// Returns the instant at which the clocks in `zone` show `civil`.
    ///
    /// It fails if a change of daylight saving time skips that, or repeats it and the recording
    /// does not tell which is meant.
    fn to_instant(&self, civil: DateTime, zone: &TimeZone) -> Result<UnixNs> {
        let shown = civil.strftime("%F %T");
        match zone.to_ambiguous_timestamp(civil).offset() {
            AmbiguousOffset::Unambiguous { offset } => Ok(instant_at(civil, offset)),
            AmbiguousOffset::Gap { .. } => Err(Error::usage(format!(
                "{shown} does not exist here, because the clocks went forward over it"
            ))
            .with_remedy("Give a time before or after the change, or one with a zone.")),
            AmbiguousOffset::Fold { before, after } => self
                .choose_by_recording(instant_at(civil, before), instant_at(civil, after))
                .ok_or_else(|| {
                    let message =
                        format!("{shown} is ambiguous, because the clocks went back over it");
                    Error::usage(message).with_remedy(format!(
                        "Write {} for the first time or {} for the second.",
                        format_with_offset(civil, before),
                        format_with_offset(civil, after)
                    ))
                }),
        }
    }

    /// Returns the one of two instants that is in or near the recording, unless both or none are.
    fn choose_by_recording(&self, first: UnixNs, second: UnixNs) -> Option<UnixNs> {
        // The two are usually an hour apart, and then "near" is within a quarter of an hour.
        let margin: Duration = second.since(first) / 4;
        let recorded = self.recorded?;
        let near_recording = recorded.from - margin..=recorded.to + margin;
        match (near_recording.contains(&first), near_recording.contains(&second)) {
            (true, false) => Some(first),
            (false, true) => Some(second),
            _ => None,
        }
    }
}

fn not_a_time(text: &str) -> Error {
    Error::usage(format!("'{text}' is not a time")).with_remedy(
        "Write it like 14:02, 14:02:30, '2026-12-25 14:02:30', 2026-12-25T14:02:30+01:00, \
         'tuesday 14:02', @1798207350, '10m ago' or -10m.",
    )
}

/// Parses seconds since 1970, which may have a fraction.
fn parse_epoch(text: &str) -> Option<UnixNs> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds = i64::try_from(seconds.parse::<u64>().ok()?).ok()?;
    // The fraction is cut or padded to nine digits.
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(UnixNs(seconds.checked_mul(1_000_000_000)?.checked_add(nanos.into())?))
}

/// Parses `9:05`, `14:02`, `14:02:30` or `14:02:30.5`.
fn parse_time_of_day(text: &str) -> Option<Time> {
    if !text.chars().all(is_time_of_day_char) {
        return None;
    }
    let hour_digits = text.find(':')?;
    let padding = if hour_digits == 1 { "0" } else { "" };
    format!("{padding}{text}").parse().ok()
}

fn is_time_of_day_char(c: char) -> bool {
    c.is_ascii_digit() || c == ':' || c == '.'
}

/// Returns the text before a zone and that zone, if a time of day is followed by one such as `Z`,
/// `+02:00`, ` UTC` or ` Europe/Berlin`.
fn split_zone(text: &str) -> Option<(&str, TimeZone)> {
    let colon = text.find(':')?;
    let zone_start = colon + text[colon..].find(|c| !is_time_of_day_char(c))?;
    let zone = match text[zone_start..].trim() {
        "Z" | "z" => TimeZone::UTC,
        name => DateTimeParser::new().parse_time_zone(name).ok()?,
    };
    Some((&text[..zone_start], zone))
}

fn date_at(time: UnixNs, zone: &TimeZone) -> Date {
    zone.to_datetime(time.to_timestamp()).date()
}

/// Returns the instant of `time` on `day`, or the later one if there are two.
fn instant_on(day: Date, time: Time, zone: &TimeZone) -> UnixNs {
    let later = zone.to_ambiguous_timestamp(day.to_datetime(time)).later();
    later.map_or(UnixNs(0), UnixNs::from_timestamp)
}

fn instant_at(civil: DateTime, offset: Offset) -> UnixNs {
    offset.to_timestamp(civil).map_or(UnixNs::MAX, UnixNs::from_timestamp)
}

/// Returns `civil` in RFC 3339 with `offset`, such as `2026-10-25T02:30:00+02:00`.
fn format_with_offset(civil: DateTime, offset: Offset) -> String {
    let zoned = civil.to_zoned(TimeZone::fixed(offset));
    zoned.map(|time| time.strftime("%FT%T%:z").to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

    /// Returns a time in 2026, from its `MM-DDTHH:MM:SS` in UTC.
    fn utc(text: &str) -> UnixNs {
        UnixNs::from_timestamp(format!("2026-{text}Z").parse().unwrap())
    }

    fn utc_window(since: &str, until: &str) -> TimeWindow {
        TimeWindow { since: utc(since), until: utc(until) }
    }

    /// Parses a window in Berlin on Friday, 25 December, for a recording between two UTC times.
    fn parse(recorded: [&str; 2], since: &str, until: Option<&str>) -> Result<ParsedWindow> {
        let recorded = TimeSpan::new(utc(recorded[0]), utc(recorded[1]));
        TimeParser::new(TimeZone::posix(BERLIN).unwrap(), utc("12-25T13:12:30"), Some(recorded))
            .parse_window(Some(since), until)
    }

    fn parse_since(recorded: [&str; 2], since: &str) -> UnixNs {
        parse(recorded, since, None).unwrap().window.since
    }

    fn error_of(parsed: Result<ParsedWindow>) -> String {
        parsed.err().expect("it should be refused").to_string()
    }

    const NOON: [&str; 2] = ["12-25T13:00:00", "12-25T13:05:00"];

    #[test]
    fn every_spelling_means_the_same_instant() {
        let spellings = [
            "14:02:30",
            "2026-12-25 14:02:30",
            "2026-12-25T14:02:30",
            "2026-12-25T08:02:30-05:00",
            "2026-12-25t13:02:30.000z",
            "13:02:30 UTC",
            "5:02:30-08",
            "@1798203750",
            "10m ago",
            "10 minutes ago",
            "-10m",
            "today 14:02:30",
            "Fri 14:02:30",
        ];
        let expected = TimeWindow { since: utc("12-25T13:02:30"), until: UnixNs::MAX };
        for text in spellings {
            let parsed = parse(NOON, text, None).unwrap();
            assert_eq!(parsed.window, expected, "{text}");
            assert!(parsed.warnings.is_empty(), "{text}");
        }
    }

    #[test]
    fn days_count_back_from_now_and_an_epoch_may_have_a_fraction() {
        assert_eq!(parse_since(NOON, "last tuesday 14:02"), utc("12-22T13:02:00"));
        assert_eq!(parse_since(NOON, "last friday 14:02"), utc("12-18T13:02:00"));
        assert_eq!(parse_since(NOON, "yesterday"), utc("12-23T23:00:00"));
        assert_eq!(parse_since(NOON, "@1798203750.5"), utc("12-25T13:02:30.5"));
    }

    #[test]
    fn other_text_is_not_a_time() {
        let texts = ["", "25:00", "14", "1402", "14:02 Mars/Olympus", "01/02/2026"];
        for text in texts.into_iter().chain(["@", "@-1", "soon ago", "é:é"]) {
            assert!(error_of(parse(NOON, text, None)).contains("is not a time"), "{text}");
        }
    }

    #[test]
    fn a_bare_time_is_on_the_recordings_day_even_across_midnight() {
        let night = ["12-20T22:50:00", "12-20T23:10:00"];
        let parsed = parse(night, "23:59", Some("00:01")).unwrap();
        assert_eq!(parsed.window, utc_window("12-20T22:59:00", "12-20T23:01:00"));
        assert!(parsed.warnings.is_empty());
        assert_eq!(parse_since(night, "00:05"), utc("12-20T23:05:00"));
        assert_eq!(parse_since(night, "23:00"), utc("12-20T22:00:00"));
        assert!(error_of(parse(night, "23:59", Some("23:59"))).contains("not after"));

        let parsed = parse(["12-18T00:00:00", "12-22T10:00:00"], "14:02", Some("14:03")).unwrap();
        assert_eq!(parsed.window, utc_window("12-21T13:02:00", "12-21T13:03:00"));
        assert_eq!(parsed.warnings.len(), 1);
    }

    #[test]
    fn an_end_before_the_start_is_never_silently_a_whole_day_later() {
        let swapped = error_of(parse(NOON, "14:02:40", Some("14:02:30")));
        assert!(swapped.contains("not after"), "{swapped}");
        let parsed = parse(NOON, "14:02", Some("09:00")).unwrap();
        assert_eq!(parsed.window, utc_window("12-25T13:02:00", "12-26T08:00:00"));
        assert!(parsed.warnings[0].contains("taken on 2026-12-26"), "{:?}", parsed.warnings);
    }

    #[test]
    fn daylight_saving_changes_are_never_guessed() {
        let fold = error_of(parse(["10-25T00:00:00", "10-25T02:00:00"], "02:30", None));
        assert!(fold.contains("2026-10-25T02:30:00+02:00"), "{fold}");
        assert!(fold.contains("2026-10-25T02:30:00+01:00"), "{fold}");

        let second_hour = ["10-25T01:20:00", "10-25T01:40:00"];
        assert_eq!(parse_since(second_hour, "02:30"), utc("10-25T01:30:00"));

        let parsed = parse(["10-24T23:00:00", "10-25T03:00:00"], "01:30", Some("03:30")).unwrap();
        assert_eq!(parsed.window, utc_window("10-24T23:30:00", "10-25T02:30:00"));
        assert!(parsed.warnings.is_empty());

        let gap = error_of(parse(["03-29T00:00:00", "03-29T02:00:00"], "02:30", None));
        assert!(gap.contains("does not exist"), "{gap}");
    }
}
