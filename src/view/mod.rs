//! What the reading commands print.

pub mod containers;
pub mod dump;
mod grid;
pub mod info;
mod missing;
pub mod report;
mod times;
#[cfg(feature = "top")]
pub mod top;

pub use grid::Style;
pub use missing::{damage_warnings, lines as missing_lines, loss_line, unfinished_warning};
pub use times::Zone;

/// What text views show for a value that is unknown or does not apply.
const ABSENT: &str = "-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TableFormat {
    Text,
    Json,
    Csv,
}

fn write_json(out: &mut dyn std::io::Write, value: &impl serde::Serialize) -> std::io::Result<()> {
    // serde_json escapes only the first 32 control characters, and JSON is often read in a terminal.
    let json = serde_json::to_string(value)?;
    let mut rest = json.as_str();
    while let Some((at, c)) = rest.char_indices().find(|(_, c)| crate::text::steers_terminal(*c)) {
        write!(out, "{}\\u{:04x}", &rest[..at], c as u32)?;
        rest = &rest[at + c.len_utf8()..];
    }
    writeln!(out, "{rest}")
}
