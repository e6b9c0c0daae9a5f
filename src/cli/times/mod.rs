//! Turning the times of `--since`, `--until` and `--time` into a window.
//!
//! `formats` says what a text spells. A [`TimeParser`] adds the reader's zone, the present time and
//! the time that the recording covers. So a bare `14:02` means that time on the recording's day.

mod formats;
#[cfg(test)]
mod tests;

use crate::error::{Error, Result};
use crate::model::{TimeSpan, UnixNs};
use crate::query::TimeWindow;
use formats::{CivilTime, TimeLength, WrittenDay, WrittenTime, WrittenZone, not_a_time};
use jiff::ToSpan;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use std::time::Duration;

/// An end whose time of day is before the start is on the next day, if the window is then no
/// longer than this.
const MAX_PLAIN_OVERNIGHT_WINDOW: Duration = Duration::from_secs(12 * 3600);
/// The same, with a warning, if the recording goes on through that midnight.
const MAX_RECORDED_OVERNIGHT_WINDOW: Duration = Duration::from_secs(18 * 3600);

/// The hours east of UTC of abbreviations that have one usual meaning, and are no zone's name.
const ABBREVIATIONS: [(&str, i8); 19] = [
    ("CET", 1),
    ("CEST", 2),
    ("EET", 2),
    ("EEST", 3),
    ("WEST", 1),
    ("MSK", 3),
    ("EST", -5),
    ("EDT", -4),
    ("CDT", -5),
    ("MDT", -6),
    ("PST", -8),
    ("PDT", -7),
    ("HKT", 8),
    ("JST", 9),
    ("KST", 9),
    ("AEST", 10),
    ("AEDT", 11),
    ("NZST", 12),
    ("NZDT", 13),
];

/// The result of a [`TimeParser`].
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
        let mut instant_of =
            |text: &str, since| self.resolve(&formats::parse(text)?, text.trim(), since);
        let since = since.map(|text| instant_of(text, None)).transpose()?;
        let until = until.map(|text| instant_of(text, since)).transpose()?;
        self.finish(since.unwrap_or(UnixNs::MIN), until.unwrap_or(UnixNs::MAX))
    }

    /// Returns the window of `--time`: two times with a comma between them, or one by itself.
    pub fn parse_range(self, text: &str) -> Result<ParsedWindow> {
        // A time can have commas of its own, so every way of reading them is tried.
        let mut error = match formats::parse(text) {
            Ok(time) => return self.window_of_one(&time, text.trim()),
            Err(error) => error,
        };
        // As in perf, an end that is left empty is open.
        let unless_empty = |end: &'_ str| !end.trim().is_empty();
        let commas = text.match_indices(',').map(|(at, _)| (&text[..at], &text[at + 1..]));
        let mut splits: Vec<(&str, &str)> = commas.collect();
        splits.reverse();
        splits.extend([" to ", " - ", " – "].into_iter().find_map(|word| text.split_once(word)));
        for (start, end) in splits {
            let [since, until] = [start, end].map(|it| unless_empty(it).then_some(it));
            match since.into_iter().chain(until).find_map(|it| formats::parse(it).err()) {
                Some(wrong_end) => error = wrong_end,
                None => return self.parse_window(since, until),
            }
        }
        Err(error)
    }

    /// Returns the second, minute, hour or day that one time names, or all the time since an age.
    fn window_of_one(mut self, time: &WrittenTime, text: &str) -> Result<ParsedWindow> {
        let instant = self.resolve(time, text, None)?;
        let second = UnixNs(instant.0 - instant.0.rem_euclid(1_000_000_000));
        match time {
            WrittenTime::Ago(_) | WrittenTime::AfterStart(_) => self.finish(instant, UnixNs::MAX),
            WrittenTime::Epoch(_) => self.finish(second, second + Duration::from_secs(1)),
            WrittenTime::Civil(CivilTime { length: TimeLength::Seconds(seconds), .. }) => {
                self.finish(second, second + Duration::from_secs(*seconds))
            }
            WrittenTime::Civil(_) => {
                let day = date_at(instant, &self.zone);
                let end = instant_on(day.tomorrow().unwrap_or(day), Time::midnight(), &self.zone);
                self.finish(instant, end)
            }
        }
    }

    fn finish(self, since: UnixNs, until: UnixNs) -> Result<ParsedWindow> {
        if until <= since {
            return Err(Error::usage("--until is not after --since").with_remedy(
                "The window ends just before --until: one minute is --since 14:02 --until 14:03.",
            ));
        }
        Ok(ParsedWindow { window: TimeWindow { since, until }, warnings: self.warnings })
    }

    /// Returns the instant of a time, which the user wrote as `text`. For a window's end, `since`
    /// is its start.
    fn resolve(&mut self, time: &WrittenTime, text: &str, since: Option<UnixNs>) -> Result<UnixNs> {
        let CivilTime { day, time, zone, .. } = match (time, since) {
            (WrittenTime::Epoch(instant), _) => return Ok(*instant),
            (WrittenTime::Ago(age), _) => return Ok(self.now - *age),
            (WrittenTime::AfterStart(length), Some(since)) => return Ok(since + *length),
            (WrittenTime::AfterStart(_), None) => {
                return Err(Error::usage(format!("'{text}' counts from a start, and has none"))
                    .with_remedy("Give it as the end, as in --time 14:02,+30s."));
            }
            (WrittenTime::Civil(civil), _) => civil,
        };
        let zone = match zone {
            WrittenZone::Missing => self.zone.clone(),
            WrittenZone::Known(zone) => zone.clone(),
            WrittenZone::Abbreviation(name) => self.zone_of_abbreviation(name)?,
        };
        let date = match (*day, since) {
            (WrittenDay::Missing, Some(since)) => self.day_after(since, *time, &zone, text)?,
            (WrittenDay::Missing, None) => self.day_in_recording(*time, &zone, text),
            (day, _) => self.date_of(day, &zone).ok_or_else(|| not_a_time(text))?,
        };
        self.to_instant(date.to_datetime(*time), &zone)
    }

    /// Returns the zone that letters such as `CEST` stand for. The reader's own come first.
    fn zone_of_abbreviation(&self, name: &str) -> Result<TimeZone> {
        let in_each_season = (0..4).map(|quarter| self.now - quarter * Duration::from_hours(2190));
        for time in in_each_season {
            let own = self.zone.to_offset_info(time.to_timestamp());
            if own.abbreviation() == name {
                return Ok(TimeZone::fixed(own.offset()));
            }
        }
        let usual = ABBREVIATIONS.iter().find(|(known, _)| *known == name);
        let usual = usual.map(|&(_, hours)| TimeZone::fixed(Offset::constant(hours)));
        usual.or_else(|| TimeZone::get(name).ok()).ok_or_else(|| {
            Error::usage(format!("the zone '{name}' is ambiguous or unknown, and is not yours"))
                .with_remedy("Write its offset, such as +05:30, or its name, such as Asia/Kolkata.")
        })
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
        if length <= MAX_PLAIN_OVERNIGHT_WINDOW {
            return Ok(next_day);
        }
        let midnight = TimeSpan::at(instant_on(next_day, Time::midnight(), zone));
        let has_midnight = self.recorded.is_some_and(|recorded| recorded.overlaps(midnight));
        if length > MAX_RECORDED_OVERNIGHT_WINDOW || !has_midnight {
            return Err(Error::usage("--until is not after --since").with_remedy(format!(
                "Put the earlier time first. For the next day, add the date: '{next_day} {text}'."
            )));
        }
        let warning = format!("{text} is before the window's start, so it was taken on {next_day}");
        self.warnings.push(warning);
        Ok(next_day)
    }

    /// Returns the date of a day that was named. One without a year is in the year that brings it
    /// nearest to the recording.
    fn date_of(&self, day: WrittenDay, zone: &TimeZone) -> Option<Date> {
        let today = date_at(self.now, zone);
        match day {
            WrittenDay::Missing => None,
            WrittenDay::Date(date) => Some(date),
            WrittenDay::DaysAgo(days) => today.checked_sub(days.days()).ok(),
            WrittenDay::Weekday { weekday, is_last } => {
                let mut days = today.series(-1.day()).skip(is_last.into());
                days.find(|day| day.weekday() == weekday)
            }
            WrittenDay::WithoutYear { month, day } => {
                let last = self.recorded.map_or(today, |recorded| date_at(recorded.to, zone));
                let years = last.year() - 1..=last.year() + 1;
                let dates = years.filter_map(|year| Date::new(year, month, day).ok());
                dates.min_by_key(|date| date.duration_since(last).abs())
            }
        }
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
