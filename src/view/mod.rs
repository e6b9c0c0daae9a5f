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
mod tree;

use crate::query::{Key, Value};

pub use grid::Style;
#[cfg(feature = "export")]
pub use missing::stacks_hint;
pub use missing::{damage_warnings, lines as missing_lines, loss_line, unfinished_warning};
pub use times::Zone;

/// What text views show for a value that is unknown or does not apply.
const ABSENT: &str = "-";

/// The titles of the keys' columns in a text view, where an address stands in the column of the name that it lacks.
fn titles(keys: &[Key]) -> impl Iterator<Item = Key> {
    keys.iter().copied().filter(|&key| key != Key::Address || !keys.contains(&Key::Sym))
}

/// A row's cells under those [`titles`].
fn cells(keys: &[Key], values: &[Value]) -> Vec<String> {
    let value = |key: Key| values[keys.iter().position(|&other| other == key)?].as_deref();
    let shown = |key: Key| value(key).or_else(|| value(Key::Address).filter(|_| key == Key::Sym));
    titles(keys).map(|key| shown(key).unwrap_or(ABSENT).to_owned()).collect()
}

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
