//! Writing CSV that is safe to open in a spreadsheet or a terminal.

use crate::util::text;
use std::io::{self, Write};

/// Writes `cells` as one line.
pub fn write_line(
    out: &mut dyn Write,
    cells: impl IntoIterator<Item = impl AsRef<str>>,
) -> io::Result<()> {
    let cells: Vec<String> = cells.into_iter().map(|cell| escape(cell.as_ref())).collect();
    writeln!(out, "{}", cells.join(","))
}

/// Writes `names` and then `numbers` as one line. The minus of a number starts no formula.
pub fn write_names_and_numbers<'a>(
    out: &mut dyn Write,
    names: impl Iterator<Item = &'a str>,
    numbers: impl Iterator<Item = String>,
) -> io::Result<()> {
    let cells: Vec<String> = names.map(escape).chain(numbers).collect();
    writeln!(out, "{}", cells.join(","))
}

/// Returns the cell for an optional value, which is empty for `None`.
pub fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Returns the cell for a fraction, with the same digits as in JSON, such as `1.0` or `1e-7`.
pub fn fraction(value: f64) -> String {
    optional(serde_json::Number::from_f64(value))
}

fn escape(cell: &str) -> String {
    // A spreadsheet would run a name that starts like a formula.
    let guard = if cell.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    let cell = format!("{guard}{}", text::printable(cell));
    if cell.contains([',', '"', ';']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn csv_cells_stay_text() {
        let mut out = Vec::new();
        write_line(&mut out, ["=cmd()", "a,\"b\"", "x\ny", "plain"]).unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), "'=cmd(),\"a,\"\"b\"\"\",x\\x0ay,plain\n");
    }
}
