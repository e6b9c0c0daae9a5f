//! The times that people type after `--since` and `--until`.

use super::Window;
use crate::error::{Error, Result};
use crate::text;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{Timestamp, ToSpan};

/// What a time is read against.
pub struct Calendar {
    pub zone: TimeZone,
    pub now: i64,
    /// The recording's span, which picks the day for a bare time of day.
    pub span: Option<(i64, i64)>,
}

fn nanos(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

fn date_at(time: i64, zone: &TimeZone) -> Date {
    zone.to_datetime(Timestamp::from_nanosecond(time.into()).unwrap_or_default()).date()
}

fn parse_epoch(text: &str) -> Option<i64> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let fraction: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    i64::try_from(seconds.parse::<u64>().ok()?)
        .ok()?
        .checked_mul(1_000_000_000)?
        .checked_add(fraction.into())
}

fn parse_time_of_day(text: &str) -> Option<Time> {
    let padding = if text.find(':')? == 1 { "0" } else { "" };
    text.bytes()
        .all(|byte| byte.is_ascii_digit() || b":.".contains(&byte))
        .then(|| format!("{padding}{text}").parse().ok())?
}

/// Splits off a zone at the end: `Z`, `+02:00`, ` UTC` or ` Europe/Berlin`.
fn split_zone(text: &str) -> (&str, Option<TimeZone>) {
    let parse = |zone: &str| DateTimeParser::new().parse_time_zone(zone).ok();
    let Some(colon) = text.find(':') else { return (text, None) };
    let Some(at) = text[colon..]
        .find(|c: char| !c.is_ascii_digit() && c != ':' && c != '.')
        .map(|at| colon + at)
    else {
        return (text, None);
    };
    match text[at..].trim() {
        "Z" | "z" => (&text[..at], Some(TimeZone::UTC)),
        zone => parse(zone).map_or((text, None), |zone| (&text[..at], Some(zone))),
    }
}

impl Calendar {
    /// Gives the window, and notes on what was ambiguous.
    pub fn window(
        &self,
        since: Option<&str>,
        until: Option<&str>,
    ) -> Result<(Window, Vec<String>)> {
        let (mut window, mut notes) = (Window::default(), Vec::new());
        if let Some(text) = since {
            window.since = self.parse(text.trim(), None, &mut notes)?;
        }
        if let Some(text) = until {
            window.until = self.parse(text.trim(), since.map(|_| window.since), &mut notes)?;
        }
        if window.until <= window.since {
            return Err(Error::usage("--until is not after --since").remedy(
                "The window ends just before --until: one minute is --since 14:02 --until 14:03.",
            ));
        }
        Ok((window, notes))
    }

    fn parse(&self, text: &str, after: Option<i64>, notes: &mut Vec<String>) -> Result<i64> {
        let wrong = || {
            Error::usage(format!("'{text}' is not a time")).remedy("Write it like 14:02, 14:02:30, '2026-12-25 14:02:30', 2026-12-25T14:02:30+01:00, 'tuesday 14:02', @1798207350, '10m ago' or -10m.")
        };
        if let Some(epoch) = text.strip_prefix('@') {
            return parse_epoch(epoch).ok_or_else(wrong);
        }
        if let Some(length) =
            text.strip_suffix("ago").or(text.strip_prefix('-')).or((text == "now").then_some("0"))
        {
            return Ok(
                self.now - text::parse_duration(length).map_err(|_| wrong())?.as_nanos() as i64
            );
        }
        let (civil, zone) = split_zone(text);
        let zone = zone.as_ref().unwrap_or(&self.zone);
        if let Some(time) = parse_time_of_day(civil) {
            return self
                .instant(self.choose_day(time, zone, after, text, notes).to_datetime(time), zone);
        }
        let (day, time) = civil
            .rsplit_once([' ', 'T', 't'])
            .and_then(|(day, time)| Some((day, parse_time_of_day(time)?)))
            .unwrap_or((civil, Time::midnight()));
        self.instant(self.parse_day(day.trim(), zone).ok_or_else(wrong)?.to_datetime(time), zone)
    }

    fn parse_day(&self, text: &str, zone: &TimeZone) -> Option<Date> {
        let (today, text) = (date_at(self.now, zone), text.to_lowercase());
        let (weekday, skip) =
            text.strip_prefix("last ").map_or((&*text, 0), |weekday| (weekday, 1));
        match &*text {
            "today" => Some(today),
            "yesterday" => today.yesterday().ok(),
            _ if text.len() == 10 && text.starts_with(|c: char| c.is_ascii_digit()) => {
                text.parse().ok()
            }
            _ => today.series(-1.day()).skip(skip).take(7).find(|day| {
                weekday.len() >= 3
                    && day.strftime("%A").to_string().to_lowercase().starts_with(weekday)
            }),
        }
    }

    /// The day of a bare time: the first after `--since`, else the last in the recording, else the nearest to it.
    fn choose_day(
        &self,
        time: Time,
        zone: &TimeZone,
        after: Option<i64>,
        text: &str,
        notes: &mut Vec<String>,
    ) -> Date {
        let on =
            |day: Date| zone.to_ambiguous_timestamp(day.to_datetime(time)).later().map_or(0, nanos);
        if let Some(after) = after {
            let day = date_at(after, zone);
            return if on(day) >= after { day } else { day.tomorrow().unwrap_or(day) };
        }
        let (first, last) = self.span.unwrap_or((self.now, self.now));
        let last_day = date_at(last, zone);
        let days = || last_day.tomorrow().unwrap_or(last_day).series(-1.day()).take(4);
        let distance =
            |day: &Date| on(*day).saturating_sub(last).max(first.saturating_sub(on(*day))).max(0);
        let chosen = days().min_by_key(distance).unwrap_or(last_day);
        if days().filter(|day| distance(day) == 0).count() > 1 {
            notes.push(format!("{text} is in the recording on more than one day, so the last was taken. For another, add the date: '{chosen} {text}'"));
        }
        chosen
    }

    fn instant(&self, civil: DateTime, zone: &TimeZone) -> Result<i64> {
        let at = |offset: Offset| offset.to_timestamp(civil).map_or(i64::MAX, nanos);
        let shown = civil.strftime("%F %T");
        match zone.to_ambiguous_timestamp(civil).offset() {
            AmbiguousOffset::Unambiguous { offset } => Ok(at(offset)),
            AmbiguousOffset::Gap { .. } => Err(Error::usage(format!(
                "{shown} does not exist here, because the clocks went forward over it"
            ))
            .remedy("Give a time before or after the change, or one with a zone.")),
            AmbiguousOffset::Fold { before, after } => {
                // The two readings are an hour apart, so one that is within a quarter of that of the recording is meant.
                let margin = (at(after) - at(before)) / 4;
                let is_near = |offset: Offset| {
                    self.span.is_some_and(|(first, last)| {
                        (first.saturating_sub(margin)..=last.saturating_add(margin))
                            .contains(&at(offset))
                    })
                };
                if is_near(before) != is_near(after) {
                    return Ok(at(if is_near(before) { before } else { after }));
                }
                let spelled = |offset: Offset| {
                    civil.to_zoned(TimeZone::fixed(offset)).map_or_else(
                        |_| String::new(),
                        |time| time.strftime("%FT%T%:z").to_string(),
                    )
                };
                Err(Error::usage(format!(
                    "{shown} is ambiguous, because the clocks went back over it"
                ))
                .remedy(format!(
                    "Write {} for the first time or {} for the second.",
                    spelled(before),
                    spelled(after)
                )))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

    fn utc(text: &str) -> i64 {
        nanos(format!("2026-{text}Z").parse().unwrap())
    }

    fn window(
        span: [&str; 2],
        since: &str,
        until: Option<&str>,
    ) -> Result<(i64, i64, usize), String> {
        let calendar = Calendar {
            zone: TimeZone::posix(BERLIN).unwrap(),
            now: utc("12-25T13:12:30"),
            span: Some((utc(span[0]), utc(span[1]))),
        };
        calendar
            .window(Some(since), until)
            .map(|(window, notes)| (window.since, window.until, notes.len()))
            .map_err(|error| error.to_string())
    }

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
        for text in spellings {
            assert_eq!(
                window(["12-25T13:00:00", "12-25T13:05:00"], text, None),
                Ok((utc("12-25T13:02:30"), i64::MAX, 0)),
                "{text}"
            );
        }
        let since =
            |text| window(["12-25T13:00:00", "12-25T13:05:00"], text, None).map(|window| window.0);
        assert_eq!(
            [since("last tuesday 14:02"), since("yesterday"), since("@1798203750.5")],
            [Ok(utc("12-22T13:02:00")), Ok(utc("12-23T23:00:00")), Ok(utc("12-25T13:02:30.5"))]
        );
        for text in [
            "",
            "25:00",
            "14",
            "1402",
            "14:02 Mars/Olympus",
            "01/02/2026",
            "@",
            "@-1",
            "soon ago",
            "é:é",
        ] {
            assert!(since(text).unwrap_err().contains("is not a time"), "{text}");
        }
    }

    #[test]
    fn a_bare_time_is_on_the_recordings_day_even_across_midnight() {
        let night = ["12-20T22:50:00", "12-20T23:10:00"];
        assert_eq!(
            window(night, "23:59", Some("00:01")),
            Ok((utc("12-20T22:59:00"), utc("12-20T23:01:00"), 0))
        );
        assert_eq!(window(night, "00:05", None).unwrap().0, utc("12-20T23:05:00"));
        assert_eq!(window(night, "23:00", None).unwrap().0, utc("12-20T22:00:00"));
        assert_eq!(
            window(["12-18T00:00:00", "12-22T10:00:00"], "14:02", Some("14:03")),
            Ok((utc("12-21T13:02:00"), utc("12-21T13:03:00"), 1))
        );
        assert!(window(night, "23:59", Some("23:59")).unwrap_err().contains("not after"));
    }

    #[test]
    fn daylight_saving_changes_are_never_guessed() {
        let fold = window(["10-25T00:00:00", "10-25T02:00:00"], "02:30", None).unwrap_err();
        assert!(
            fold.contains("2026-10-25T02:30:00+02:00")
                && fold.contains("2026-10-25T02:30:00+01:00"),
            "{fold}"
        );
        assert_eq!(
            window(["10-25T01:20:00", "10-25T01:40:00"], "02:30", None).unwrap().0,
            utc("10-25T01:30:00")
        );
        assert_eq!(
            window(["10-24T23:00:00", "10-25T03:00:00"], "01:30", Some("03:30")),
            Ok((utc("10-24T23:30:00"), utc("10-25T02:30:00"), 0))
        );
        assert!(
            window(["03-29T00:00:00", "03-29T02:00:00"], "02:30", None)
                .unwrap_err()
                .contains("does not exist")
        );
    }
}
