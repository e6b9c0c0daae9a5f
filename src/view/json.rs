//! Writing a JSON document as one line.

use crate::util::text;
use serde::Serialize;
use std::io::{self, Write};

/// Writes `document` and a newline.
///
/// serde_json escapes only the first 32 control characters. JSON is often read in a terminal, so
/// this also escapes the other [unsafe](text::is_unsafe_char) ones.
pub fn write_line(out: &mut dyn Write, document: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_string(document)?;
    let mut written = 0;
    for (offset, c) in json.char_indices().filter(|&(_, c)| text::is_unsafe_char(c)) {
        write!(out, "{}\\u{:04x}", &json[written..offset], u32::from(c))?;
        written = offset + c.len_utf8();
    }
    writeln!(out, "{}", &json[written..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_that_control_a_terminal_are_escaped_and_others_are_not() {
        let mut out = Vec::new();
        write_line(&mut out, &"\x1b\u{9b}é\u{202e}!").unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), "\"\\u001b\\u009bé\\u202e!\"\n");
    }
}
