//! Counts, sizes, durations and lists of CPUs: as users type them, and as reports show them.

use crate::model::{CpuId, nanos};
use std::collections::BTreeSet;
use std::time::Duration;

/// Returns `1234567` as `1,234,567`.
pub fn count(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Returns a count with its noun, such as `1 sample` or `2,000 samples`.
pub fn counted(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(value), if value == 1 { "" } else { "s" })
}

/// Returns a number with as many decimals as its size is worth: `0.25`, `12.5` or `1,250`.
pub fn rounded(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..1000.0 => format!("{value:.1}"),
        _ => count(value.round() as u64),
    }
}

/// Returns a number of bytes in the largest unit that fits, such as `1.5 KiB`.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    if power == 0 {
        return format!("{bytes} B");
    }
    let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
    format!("{:.1} {unit}", bytes as f64 / (1_u64 << (10 * power)) as f64)
}

/// Returns a duration in the units that suit its length, such as `7.2 s` or `3 min 5 s`.
pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{:.1} ms", nanos(duration) as f64 / 1e6),
        1..120 => format!("{:.1} s", seconds(duration)),
        seconds @ 120..7200 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

/// Returns a long duration in one whole unit, such as `15 min` or `30 days`.
pub fn rough_duration(length: Duration) -> String {
    match length.as_secs() {
        0..60 => duration(length),
        seconds @ 60..7200 => format!("{} min", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// Returns a duration in seconds.
///
/// `Duration::as_secs_f64` rounds twice, which shows as stray last digits in JSON.
pub fn seconds(duration: Duration) -> f64 {
    nanos(duration) as f64 / 1e9
}

/// Returns `part` as a percentage of `total`, or zero if the total is zero.
pub fn percent(part: u64, total: u64) -> f64 {
    if total == 0 { 0.0 } else { part as f64 * 100.0 / total as f64 }
}

/// Returns sorted CPUs as a list such as `0-2,5,7`.
pub fn cpu_list(cpus: &[CpuId]) -> String {
    let range = |consecutive: &[CpuId]| match consecutive {
        [first, .., last] => format!("{first}-{last}"),
        _ => consecutive[0].to_string(),
    };
    let ranges: Vec<String> = cpus.chunk_by(|a, b| a.0.wrapping_add(1) == b.0).map(range).collect();
    ranges.join(",")
}

/// Parses a decimal number, or a hexadecimal one after `0x`.
pub fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Returns the decimal fraction at the start of `text`, and the text after it and its spaces.
fn split_number(text: &str) -> Option<(f64, &str)> {
    let text = text.trim_start();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

/// Parses `512K`, `4M`, `1Gi`, `1.5GiB` or a count of bytes. Units are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let invalid = || format!("'{text}' is not a size; write it like 512K, 4M or 1G");
    let (number, unit) = split_number(text).ok_or_else(invalid)?;
    let shift = match unit.trim_end().to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "ki" | "kb" | "kib" => 10,
        "m" | "mi" | "mb" | "mib" => 20,
        "g" | "gi" | "gb" | "gib" => 30,
        "t" | "ti" | "tb" | "tib" => 40,
        _ => return Err(invalid()),
    };
    Ok((number * (1_u64 << shift) as f64) as u64)
}

/// Parses `30s`, `1.5h`, `1h30m`, `10 minutes` or a count of seconds, up to a century.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const DAY_SECONDS: f64 = 86400.0;
    const MAX_SECONDS: f64 = 100.0 * 365.0 * DAY_SECONDS;
    let invalid = || format!("'{text}' is not a duration; write it like 500ms, 30s, 5m, 2h or 7d");
    let mut rest = text.trim();
    let mut seconds = 0.0;
    loop {
        let is_first_part = rest == text.trim();
        let (number, tail) = split_number(rest).ok_or_else(invalid)?;
        let unit_end = tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len());
        let (unit, tail) = tail.split_at(unit_end);
        let unit_seconds = match unit.to_ascii_lowercase().as_str() {
            "ms" => 0.001,
            "" if is_first_part && tail.is_empty() => 1.0,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => DAY_SECONDS,
            "w" | "week" | "weeks" => 7.0 * DAY_SECONDS,
            _ => return Err(invalid()),
        };
        seconds += number * unit_seconds;
        rest = tail.trim_start();
        if rest.is_empty() {
            break;
        }
    }
    if seconds <= MAX_SECONDS { Ok(Duration::from_secs_f64(seconds)) } else { Err(invalid()) }
}

/// Parses a list of numbers such as `0-2,5,7`, and returns them sorted and without repeats.
pub fn parse_number_list(text: &str) -> Option<Vec<u32>> {
    const MAX_NUMBER: u32 = (1 << 16) - 1;
    let mut numbers = BTreeSet::new();
    for part in text.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let first: u32 = first.trim().parse().ok()?;
        let last: u32 = last.trim().parse().ok()?;
        if first > last || last > MAX_NUMBER {
            return None;
        }
        numbers.extend(first..=last);
    }
    Some(numbers.into_iter().collect())
}

/// Parses a list of CPUs such as `0-2,5,7`, and returns them sorted and without repeats.
pub fn parse_cpu_list(text: &str) -> Result<Vec<CpuId>, String> {
    match parse_number_list(text) {
        Some(numbers) => Ok(numbers.into_iter().map(CpuId).collect()),
        None => Err(format!("'{}' is not a list of CPUs; write it like 0,2-3", text.trim())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_may_have_holes() {
        assert_eq!(parse_number_list("0-2,5,7\n").unwrap(), [0, 1, 2, 5, 7]);
        let cpus = parse_cpu_list("0-63,72-127,200").unwrap();
        assert_eq!(cpus, (0..64).chain(72..128).chain([200]).map(CpuId).collect::<Vec<_>>());
        assert_eq!(cpu_list(&cpus), "0-63,72-127,200");
        for invalid in ["", "3-1", "a", "0-4000000000", "1,,2"] {
            assert!(parse_cpu_list(invalid).is_err(), "{invalid}");
        }
    }

    #[test]
    fn sizes_are_powers_of_1024() {
        assert_eq!(parse_size("1.5GiB"), Ok(3 << 29));
        assert_eq!(parse_size("1Gi"), Ok(1 << 30));
        assert_eq!(parse_size("64k"), Ok(65536));
        assert!(parse_size("4 furlongs").is_err());
        assert_eq!(size(1536), "1.5 KiB");
        assert_eq!(count(1234567), "1,234,567");
    }

    #[test]
    fn durations_add_up_their_parts() {
        assert_eq!(parse_duration("1h30m"), Ok(Duration::from_secs(5400)));
        assert_eq!(parse_duration("10 minutes"), Ok(Duration::from_secs(600)));
        assert_eq!(parse_duration("2.5"), Ok(Duration::from_millis(2500)));
        for invalid in ["", "1h30", "5x", "-1s", "99999999999999d"] {
            assert!(parse_duration(invalid).is_err(), "{invalid}");
        }
    }
}
