//! What the commands share that print a result: buffered standard output, and `--format`.

use crate::error::Result;
use std::io::{self, BufWriter, Write};

/// The values of `--format` for a result that is a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TableFormat {
    Text,
    Json,
    Csv,
}

// The flags that choose a `TableFormat`. This is no doc comment, because clap would print it.
#[derive(clap::Args, Debug)]
pub struct TableFormatArgs {
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    #[arg(default_value_ifs([("json", "true", "json"), ("csv", "true", "csv")]))]
    pub format: TableFormat,
    /// The same as --format json
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true)]
    csv: bool,
}

/// The values of `--format` for a result that is no table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TextOrJson {
    Text,
    Json,
}

/// Calls `write` with a buffer in front of standard output, and flushes that afterwards.
pub fn with_stdout(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    write(&mut out)?;
    Ok(out.flush()?)
}
