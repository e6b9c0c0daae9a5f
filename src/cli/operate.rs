//! The commands for setting a host up: `check`, and the completions and manual pages that packages ship.

use super::read::{ReportFormat, with_stdout};
use crate::agent::{Verdict, check_host};
use crate::error::{Context, Result};
use crate::host::DataRoots;
use crate::text;
use clap::CommandFactory;
use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Args, Debug)]
pub struct CheckArguments {
    #[arg(long, value_enum, default_value = "text")]
    format: ReportFormat,
    #[command(flatten)]
    roots: DataRoots,
}

impl CheckArguments {
    pub fn run(self) -> Result<ExitCode> {
        let checks = check_host(self.roots);
        with_stdout(|out| {
            if self.format == ReportFormat::Json {
                return Ok(writeln!(out, "{}", serde_json::json!({"checks": checks}))?);
            }
            for check in &checks {
                let status = format!("{:?}", check.status).to_lowercase();
                writeln!(out, "{status:<9}{:<13}{}", check.check, text::printable(&check.detail))?;
                check.remedy.iter().try_for_each(|remedy| writeln!(out, "{:22}{remedy}", ""))?;
            }
            Ok(())
        })?;
        Ok(if checks.iter().any(|check| check.status == Verdict::Failed) {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        })
    }
}

pub fn completions(shell: clap_complete::Shell) -> Result<ExitCode> {
    // The generator panics at a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Arguments::command(), "nsrecord", &mut script);
    with_stdout(|out| Ok(out.write_all(&script)?))
}

pub fn manuals(folder: &Path) -> Result<ExitCode> {
    clap_mangen::generate_to(super::Arguments::command().disable_help_subcommand(true), folder)
        .context(format_args!("cannot write to {}", folder.display()))
        .map(|()| ExitCode::SUCCESS)
}
