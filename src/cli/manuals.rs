//! `nsrecord completions` and `nsrecord manuals`: the files that packages ship, made from the
//! flags.

use super::Args;
use super::stdout::with_stdout;
use crate::error::{Result, ResultExt};
use clap::CommandFactory;
use std::path::Path;
use std::process::ExitCode;

/// Prints the completion script for `shell`.
pub fn print_completions(shell: clap_complete::Shell) -> Result<ExitCode> {
    // The generator panics at a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "nsrecord", &mut script);
    with_stdout(|out| Ok(out.write_all(&script)?))?;
    Ok(ExitCode::SUCCESS)
}

/// Writes one manual page for each command into `dir`.
pub fn write_manuals(dir: &Path) -> Result<ExitCode> {
    let command = Args::command().disable_help_subcommand(true);
    clap_mangen::generate_to(command, dir)
        .context(format_args!("cannot write to {}", dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
