//! Names from the host as text: decoding them, making them safe to show, and matching them.

use std::borrow::Cow;

/// Returns `bytes` as a string, with `\xNN` for each byte that is not UTF-8.
pub fn from_bytes(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            text.push_str(&format!("\\x{byte:02x}"));
        }
    }
    text.into()
}

/// Returns whether `c` could control a terminal, reorder its text or break an XML parser.
pub fn is_unsafe_char(c: char) -> bool {
    let is_bidi_or_separator = matches!(
        c,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    c.is_control() || is_bidi_or_separator || matches!(c, '\u{fffe}' | '\u{ffff}')
}

/// Returns `text` with an escape in place of each [unsafe](is_unsafe_char) character.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe_char) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if !is_unsafe_char(c) {
            escaped.push(c);
        } else if c.is_ascii() {
            escaped.push_str(&format!("\\x{:02x}", u32::from(c)));
        } else {
            escaped.extend(c.escape_unicode());
        }
    }
    escaped.into()
}

/// Returns `bytes` as lowercase hexadecimal digits.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns the value of one lowercase hexadecimal digit, which the caller has checked.
#[inline]
pub fn hex_digit_value(digit: u8) -> u8 {
    (digit & 15) + 9 * (digit >> 6)
}

/// Returns `bytes` up to the first NUL, or all of them if there is none.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Returns a path from the kernel without the ` (deleted)` that marks an unlinked file.
pub fn strip_deleted(path: &[u8]) -> &[u8] {
    path.strip_suffix(b" (deleted)").unwrap_or(path)
}

/// Returns whether `text` matches `pattern`, in which `*`, `?` and `[a-z]` are special.
pub fn glob_matches(pattern: &str, text: &str) -> bool {
    glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(text))
}

/// Returns up to three of `known` that are spelled most like `wanted`, the nearest first.
pub fn nearest<'a>(wanted: &str, known: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    // A tracepoint is also found without its group.
    let distance = |name: &str| {
        let last_part = name.rsplit(':').next().unwrap_or(name);
        strsim::damerau_levenshtein(wanted, name)
            .min(strsim::damerau_levenshtein(wanted, last_part))
    };
    let max_distance = wanted.len().div_ceil(2);
    let mut names: Vec<&str> =
        known.into_iter().filter(|name| distance(name) <= max_distance).collect();
    names.sort_by_cached_key(|&name| (distance(name), name));
    names.truncate(3);
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        assert_eq!(from_bytes(b"a\xffb"), "a\\xffb");
        assert_eq!(printable("\x1b[2J\u{9b}\u{202e}é\n"), "\\x1b[2J\\u{9b}\\u{202e}é\\x0a");
    }
}
