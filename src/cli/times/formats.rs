//! The spellings of a time, as people type them or paste them from a log: [`parse`] returns the
//! [`WrittenTime`] that a text stands for. It knows neither the present time nor the reader's zone.
//!
//! To accept another log's times, add a line to [`LAYOUTS`].

use crate::error::{Error, Result};
use crate::model::UnixNs;
use crate::util::units;
use jiff::civil::{Date, Time, Weekday};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;
use std::time::Duration;

/// Patterns for `strptime`, in which `{}` stands for each of [`TIMES_OF_DAY`]. A zone and the commas
/// after words have been taken out, and months and weekdays have three letters.
const LAYOUTS: &[&str] = &[
    "{}",
    "%Y-%m-%dT{}",    // RFC 3339
    "%Y-%m-%d {}",    // Python's logging, Go's time.Time, PostgreSQL, Grafana
    "%a %Y-%m-%d {}", // systemctl
    "%Y/%m/%d {}",    // Go's log, nginx's error log
    "%b %d {}",       // journalctl, syslog
    "%a %b %d {} %Y", // date, git
    "%a %d %b {} %Y", // date in Britain
    "%a %b %d {}",
    "%a %d %b %Y {}", // HTTP, date -R, date in the United States
    "%d/%b/%Y:{}",    // The access logs of nginx and Apache
    "%d/%b/%Y {}",    // Python's http.server, Django
    "%d-%b-%Y {}",    // Tomcat, PHP
    "%d %b %Y {}",    // Redis
    "%d %b {}",
    "%b %d %Y {}",   // Datadog
    "%b %d %Y @ {}", // Kibana
    "i%m%d {}",      // klog, as the kubelet has it, with the letter of each level
    "w%m%d {}",
    "e%m%d {}",
    "f%m%d {}",
    "%d.%m.%Y {}",
    "%a {}",
    "{} %a",
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%b %d %Y",
    "%d %b %Y",
    "%b %d",
    "%d %b",
    "%a",
];

/// Patterns for a time of day, each with the seconds that its last part counts.
const TIMES_OF_DAY: [(&str, u64); 9] = [
    ("%H:%M:%S%.f", 1),
    ("%H:%M:%S,%f", 1),
    ("%H:%M", 60),
    ("%I:%M:%S%.f%p", 1),
    ("%I:%M:%S%.f %p", 1),
    ("%I:%M%p", 60),
    ("%I:%M %p", 60),
    ("%I%p", 3600),
    ("%I %p", 3600),
];

const MONTHS_AND_WEEKDAYS: [&str; 19] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
    "monday",
    "tuesday",
    "wednesday",
    "thursday",
    "friday",
    "saturday",
    "sunday",
];

/// No time is spelled at more length.
const MAX_TEXT_BYTES: usize = 200;
/// A bare number with fewer digits is no time since 1970.
const MIN_EPOCH_DIGITS: usize = 9;

/// A time as it was written.
#[derive(Clone, Debug)]
pub enum WrittenTime {
    Epoch(UnixNs),
    /// This long before the present time.
    Ago(Duration),
    /// This long after the window's start.
    AfterStart(Duration),
    Civil(CivilTime),
}

/// A time on a clock and a calendar.
#[derive(Clone, Debug)]
pub struct CivilTime {
    pub day: WrittenDay,
    pub time: Time,
    pub zone: WrittenZone,
    /// What its last part counts: `14:02` is a minute long.
    pub length: TimeLength,
}

/// How much time a [`CivilTime`] names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeLength {
    Seconds(u64),
    Day,
}

/// The day of a [`CivilTime`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WrittenDay {
    Missing,
    Date(Date),
    WithoutYear {
        month: i8,
        day: i8,
    },
    DaysAgo(i8),
    /// The latest day with this name. With `is_last`, that is not today.
    Weekday {
        weekday: Weekday,
        is_last: bool,
    },
}

/// The zone of a [`CivilTime`].
#[derive(Clone, Debug, Default)]
pub enum WrittenZone {
    #[default]
    Missing,
    Known(TimeZone),
    /// Capital letters such as `CET`, which only the reader's own zone may be able to explain.
    Abbreviation(String),
}

/// Returns the time that `text` spells.
pub fn parse(text: &str) -> Result<WrittenTime> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(not_a_time(&format!("{text:.40}…")));
    }
    // A field of logfmt has its name in front.
    let text = ["ts=", "time=", "t="]
        .iter()
        .find_map(|name| text.trim().strip_prefix(name))
        .unwrap_or(text);
    // systemctl adds `; 5min ago`, and Go the reading of its monotonic clock.
    let bare = text.split([';', '=']).next().unwrap_or(text);
    let bare = bare.strip_suffix(" m").filter(|_| bare != text).unwrap_or(bare);
    let bare = bare.trim_matches(|c: char| c.is_whitespace() || "[]()\"'".contains(c));
    if let Some(time) = parse_epoch(bare).or_else(|| parse_relative(&bare.to_lowercase())) {
        return Ok(time);
    }
    let (words, zone) = take_zone(bare).ok_or_else(|| not_a_time(text))?;
    let mut words: Vec<String> = words.iter().map(|word| normalize_word(word)).collect();
    let days_ago = take_word(&mut words, "today").then_some(0);
    let days_ago = days_ago.or(take_word(&mut words, "yesterday").then_some(1));
    let is_last = take_word(&mut words, "last");
    take_word(&mut words, "at");
    reorder_slashed_date(&mut words)?;

    let mut civil = match words.is_empty() && days_ago.is_some() {
        true => midnight(WrittenDay::Missing),
        false => parse_by_layouts(&words.join(" ")).ok_or_else(|| not_a_time(text))?,
    };
    civil.day = match (civil.day, days_ago, is_last) {
        (day, None, false) => day,
        (WrittenDay::Missing, Some(days), false) => WrittenDay::DaysAgo(days),
        (WrittenDay::Weekday { weekday, .. }, None, _) => WrittenDay::Weekday { weekday, is_last },
        _ => return Err(not_a_time(text)),
    };
    Ok(WrittenTime::Civil(CivilTime { zone, ..civil }))
}

/// Returns the error for a text that is no time.
pub fn not_a_time(text: &str) -> Error {
    Error::usage(format!("'{text}' is not a time")).with_remedy(
        "Write it like 14:02, 14:02:30, 3:01pm, '2026-12-25 14:02:30', 'tuesday 14:02', \
         1798207350, 10m or now-10m, or paste it from a log.",
    )
}

fn midnight(day: WrittenDay) -> CivilTime {
    CivilTime { day, time: Time::midnight(), zone: WrittenZone::Missing, length: TimeLength::Day }
}

/// Parses a time since 1970. Its count of digits tells seconds from milli-, micro- and nanoseconds.
fn parse_epoch(text: &str) -> Option<WrittenTime> {
    let number = text.strip_prefix('@').unwrap_or(text);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    if !is_digits(whole) || !is_digits(fraction) {
        return None;
    }
    let fraction_digits = match whole.len() {
        ..MIN_EPOCH_DIGITS if number == text => return None,
        1..=10 => 9,
        12..=13 => 6,
        15..=16 => 3,
        18..=19 => 0,
        _ => return None,
    };
    let nanos = format!("{whole}{fraction:0<fraction_digits$.fraction_digits$}");
    Some(WrittenTime::Epoch(UnixNs(nanos.parse().ok()?)))
}

/// Parses `now`, `5m`, `5m ago`, `-5m`, `now-5m`, `last 5m` and `+30s`.
fn parse_relative(text: &str) -> Option<WrittenTime> {
    let duration = |text: &str| units::parse_duration(text).ok();
    if text == "now" {
        return Some(WrittenTime::Ago(Duration::ZERO));
    }
    if let Some(length) = text.strip_prefix('+') {
        return duration(length).map(WrittenTime::AfterStart);
    }
    let after_now = text.strip_prefix("now").map_or(text, str::trim_start);
    let marked = after_now.strip_prefix('-').or(text.strip_suffix("ago"));
    // A bare number could as well be an hour.
    let has_unit = text.ends_with(|c: char| c.is_ascii_alphabetic());
    let bare = has_unit.then(|| text.strip_prefix("last ").unwrap_or(text));
    duration(marked.or(bare)?).map(WrittenTime::Ago)
}

/// Returns the words of `text` without those that name its zone, and that zone. An offset wins
/// over a name. It returns `None` for a zone that does not exist.
fn take_zone(text: &str) -> Option<(Vec<&str>, WrittenZone)> {
    let mut words = Vec::new();
    let mut zone_words = Vec::new();
    let mut is_after_time = false;
    for word in text.split_whitespace() {
        if is_after_time && is_zone_word(word) {
            zone_words.push(word);
            continue;
        }
        let colon = word.find(':').filter(|_| !is_after_time);
        let zone_start = colon.and_then(|at| Some(at + word[at..].find(['+', '-', 'Z', 'z'])?));
        let (rest, attached) = word.split_at(zone_start.unwrap_or(word.len()));
        // RFC 9557 repeats the zone in brackets.
        zone_words.extend(attached.split('[').next().filter(|zone| !zone.is_empty()));
        words.push(rest);
        is_after_time |= colon.is_some() || word.to_lowercase().ends_with(['m']);
    }
    let Some(word) = zone_words.first() else { return Some((words, WrittenZone::Missing)) };
    let name = word.trim_matches(['(', ')']).to_uppercase();
    let offset = name.trim_start_matches("UTC").trim_start_matches("GMT");
    let zone = if offset.is_empty() || offset == "Z" {
        WrittenZone::Known(TimeZone::UTC)
    } else if offset.bytes().all(|byte| byte.is_ascii_alphabetic()) {
        WrittenZone::Abbreviation(name)
    } else {
        WrittenZone::Known(DateTimeParser::new().parse_time_zone(offset).ok()?)
    };
    Some((words, zone))
}

/// Returns whether a word after a time of day names its zone.
fn is_zone_word(word: &str) -> bool {
    let normalized = normalize_word(word);
    let is_other_word = ["am", "pm", "today", "yesterday", "last"].contains(&&*normalized)
        || is_month_or_weekday(&normalized);
    word.starts_with(|c: char| c.is_ascii_alphabetic() || "+-(".contains(c)) && !is_other_word
}

fn is_month_or_weekday(word: &str) -> bool {
    word.len() >= 3 && MONTHS_AND_WEEKDAYS.iter().any(|name| name.starts_with(word))
}

/// Returns a word as [`LAYOUTS`] expects it.
fn normalize_word(word: &str) -> String {
    let word = word.trim_end_matches(',').to_lowercase().replace(".m.", "m");
    if is_month_or_weekday(&word) {
        word[..3].into()
    } else if word.starts_with(|c: char| c.is_ascii_digit()) && word.get(10..11) == Some("t") {
        word.replacen('t', "T", 1)
    } else {
        word
    }
}

/// Removes `wanted` from `words`, and returns whether it was there.
fn take_word(words: &mut Vec<String>, wanted: &str) -> bool {
    words.iter().position(|word| word == wanted).map(|index| words.remove(index)).is_some()
}

/// Rewrites a first word such as `25/12/2026` or `12/25/2026` as `2026-12-25`. It fails if either
/// number can be the month.
fn reorder_slashed_date(words: &mut [String]) -> Result<()> {
    let Some(word) = words.first_mut() else { return Ok(()) };
    let numbers: Option<Vec<u16>> = word.split(['/', '-']).map(|it| it.parse().ok()).collect();
    let Some(&[first @ 1..=31, second @ 1..=31, year @ 1970..=9999]) = numbers.as_deref() else {
        return Ok(());
    };
    let date = |month: u16, day: u16| format!("{year}-{month:02}-{day:02}");
    if first != second && first.max(second) <= 12 {
        let message = format!("'{word}' is ambiguous, because either number can be the month");
        let remedy = format!("Write {} or {}.", date(first, second), date(second, first));
        return Err(Error::usage(message).with_remedy(remedy));
    }
    *word = date(first.min(second), first.max(second));
    Ok(())
}

fn parse_by_layouts(text: &str) -> Option<CivilTime> {
    for layout in LAYOUTS {
        for (time_of_day, seconds) in TIMES_OF_DAY {
            let Ok(parsed) = BrokenDownTime::parse(layout.replace("{}", time_of_day), text) else {
                continue;
            };
            let Some(day) = day_of(&parsed) else { continue };
            if !layout.contains("{}") {
                return Some(midnight(day));
            }
            let length = TimeLength::Seconds(seconds);
            return Some(CivilTime { time: parsed.to_time().ok()?, length, ..midnight(day) });
        }
    }
    None
}

fn day_of(parsed: &BrokenDownTime) -> Option<WrittenDay> {
    Some(match (parsed.year(), parsed.month().zip(parsed.day()), parsed.weekday()) {
        // A shorter number is some other part, as in `Dec 25 2:02`.
        (Some(..1970), ..) => return None,
        (Some(_), ..) => WrittenDay::Date(parsed.to_date().ok()?),
        (None, Some((month, day)), _) => WrittenDay::WithoutYear { month, day },
        (None, None, Some(weekday)) => WrittenDay::Weekday { weekday, is_last: false },
        (None, None, None) => WrittenDay::Missing,
    })
}
