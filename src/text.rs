//! Names from the host as text, and the spellings of sizes and durations.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::Duration;

/// `bytes` as a string, with `\xNN` for each byte that is not UTF-8.
pub fn from_bytes(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text.into()
}

/// Whether `c` could steer a terminal, reorder its text or break an XML parser.
pub fn steers_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// `text` with escapes for all such characters.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(steers_terminal) {
        return text.into();
    }
    let mut shown = String::new();
    for c in text.chars() {
        let _ = match c {
            _ if !steers_terminal(c) => shown.write_char(c),
            '\0'..='\x7f' => write!(shown, "\\x{:02x}", c as u32),
            _ => write!(shown, "{}", c.escape_unicode()),
        };
    }
    shown.into()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether `text` matches `pattern`, in which `*`, `?` and `[a-z]` are special.
pub fn glob_matches(pattern: &str, text: &str) -> bool {
    glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(text))
}

/// Up to three of `known` that are spelled most like `wanted`.
pub fn nearest<'a>(wanted: &str, known: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let mut scored: Vec<(usize, &str)> = known
        .into_iter()
        .map(|name| {
            let last_part = name.rsplit(':').next().unwrap_or(name);
            (
                strsim::damerau_levenshtein(wanted, name)
                    .min(strsim::damerau_levenshtein(wanted, last_part)),
                name,
            )
        })
        .collect();
    scored.sort_unstable();
    scored
        .into_iter()
        .take(3)
        .filter(|(distance, _)| *distance <= wanted.len().div_ceil(2))
        .map(|(_, name)| name)
        .collect()
}

/// `1234567` as `1,234,567`.
pub fn count(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// A count with its noun, which gets an `s` unless there is one.
pub fn counted(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(value), if value == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes} B"),
        power => {
            let power = power.min(4);
            let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / (1_u64 << (10 * power)) as f64)
        }
    }
}

pub fn duration(nanos: u64) -> String {
    match nanos / 1_000_000_000 {
        0 => format!("{:.1} ms", nanos as f64 / 1e6),
        1..120 => format!("{:.1} s", nanos as f64 / 1e9),
        seconds @ 120..7200 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

/// Reads a decimal number, or a hexadecimal one after `0x`.
pub fn parse_number(text: &str) -> Option<u64> {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16))
        .ok()
}

fn split_number(text: &str) -> Option<(f64, &str)> {
    let text = text.trim_start();
    let (number, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, rest.trim_start()))
}

/// Reads `512K`, `4M`, `1.5GiB` or a count of bytes. Units are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let wrong = || format!("'{text}' is not a size; write it like 512K, 4M or 1G");
    let (number, unit) = split_number(text).ok_or_else(wrong)?;
    let shift = match unit.trim_end().to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(wrong()),
    };
    Ok((number * (1_u64 << shift) as f64) as u64)
}

/// Reads `30s`, `1.5h`, `1h30m`, `10 minutes` or a count of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const CENTURY: f64 = 100.0 * 365.0 * 86400.0;
    let wrong = || format!("'{text}' is not a duration; write it like 500ms, 30s, 5m, 2h or 7d");
    let (mut rest, mut seconds) = (text.trim(), 0.0);
    loop {
        let (number, tail) = split_number(rest).ok_or_else(wrong)?;
        let (unit, tail) =
            tail.split_at(tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len()));
        seconds += number
            * match unit {
                "ms" => 0.001,
                "" if rest == text.trim() && tail.is_empty() => 1.0,
                "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
                "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
                "h" | "hr" | "hour" | "hours" => 3600.0,
                "d" | "day" | "days" => 86400.0,
                "w" | "week" | "weeks" => 7.0 * 86400.0,
                _ => return Err(wrong()),
            };
        rest = tail.trim_start();
        if rest.is_empty() {
            return if seconds <= CENTURY {
                Ok(Duration::from_secs_f64(seconds))
            } else {
                Err(wrong())
            };
        }
    }
}

/// Reads a list such as `0-2,5,7`, sorted and without repeats.
pub fn parse_cpu_list(text: &str) -> Result<Vec<u32>, String> {
    const MOST_CPUS: u32 = 1 << 16;
    let wrong = || format!("'{}' is not a list of CPUs; write it like 0,2-3", text.trim());
    let mut cpus = std::collections::BTreeSet::new();
    for part in text.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (first.trim().parse::<u32>(), last.trim().parse::<u32>()) {
            (Ok(first), Ok(last)) if first <= last && last < MOST_CPUS => cpus.extend(first..=last),
            _ => return Err(wrong()),
        }
    }
    Ok(cpus.into_iter().collect())
}

/// The reverse of [`parse_cpu_list`].
pub fn cpu_list(cpus: &[u32]) -> String {
    let range = |run: &[u32]| {
        if run.len() == 1 {
            run[0].to_string()
        } else {
            format!("{}-{}", run[0], run[run.len() - 1])
        }
    };
    cpus.chunk_by(|a, b| a.wrapping_add(1) == *b).map(range).collect::<Vec<_>>().join(",")
}

/// Whether the cgroup `path` is `top` or one of its descendants.
pub fn is_at_or_below(path: &[u8], top: &[u8]) -> bool {
    top == b"/" || path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest[0] == b'/')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        assert_eq!(from_bytes(b"a\xffb"), "a\\xffb");
        assert_eq!(printable("\x1b[2J\u{9b}\u{202e}é\n"), "\\x1b[2J\\u{9b}\\u{202e}é\\x0a");
    }

    #[test]
    fn cpu_lists_may_have_holes() {
        assert_eq!(parse_cpu_list("0-2,5,7\n").unwrap(), [0, 1, 2, 5, 7]);
        assert_eq!(
            parse_cpu_list("0-63,72-127").unwrap(),
            (0..64).chain(72..128).collect::<Vec<_>>()
        );
        for wrong in ["", "3-1", "a", "0-4000000000", "1,,2"] {
            assert!(parse_cpu_list(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn sizes_and_durations() {
        assert_eq!(parse_size("1.5GiB"), Ok(3 << 29));
        assert_eq!(parse_size("64k"), Ok(65536));
        assert!(parse_size("4 furlongs").is_err());
        assert_eq!(parse_duration("1h30m"), Ok(Duration::from_secs(5400)));
        assert_eq!(parse_duration("10 minutes"), Ok(Duration::from_secs(600)));
        assert_eq!(parse_duration("2.5"), Ok(Duration::from_millis(2500)));
        for wrong in ["", "1h30", "5x", "-1s", "99999999999999d"] {
            assert!(parse_duration(wrong).is_err(), "{wrong}");
        }
        assert_eq!((count(1234567), size(1536)), ("1,234,567".into(), "1.5 KiB".into()));
    }
}
