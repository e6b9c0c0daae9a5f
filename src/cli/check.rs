//! `nsrecord check`: prints what this host allows.

use super::runtime_dirs::RuntimeDirArgs;
use super::stdout::{TextOrJson, with_stdout};
use crate::agent::{Check, Verdict, check_host};
use crate::error::Result;
use crate::util::text;
use std::io::{self, Write};
use std::process::ExitCode;

/// The arguments of `nsrecord check`.
#[derive(clap::Args, Debug)]
pub struct CheckArgs {
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
    #[command(flatten)]
    runtime_dirs: RuntimeDirArgs,
}

/// The JSON document of `nsrecord check`.
#[derive(serde::Serialize)]
struct CheckDocument<'a> {
    checks: &'a [Check],
}

fn write_json(out: &mut dyn Write, checks: &[Check]) -> io::Result<()> {
    serde_json::to_writer(&mut *out, &CheckDocument { checks })?;
    writeln!(out)
}

fn write_text(out: &mut dyn Write, checks: &[Check]) -> io::Result<()> {
    for Check { check, status, detail, remedy } in checks {
        writeln!(out, "{:<9}{check:<13}{}", status.label(), text::printable(detail))?;
        if let Some(remedy) = remedy {
            writeln!(out, "{:22}{remedy}", "")?;
        }
    }
    Ok(())
}

impl CheckArgs {
    /// Runs the checks. The exit status is 1 if no recording can start.
    pub fn run(self) -> Result<ExitCode> {
        let checks = check_host(&self.runtime_dirs.into());
        with_stdout(|out| match self.format {
            TextOrJson::Text => Ok(write_text(out, &checks)?),
            TextOrJson::Json => Ok(write_json(out, &checks)?),
        })?;
        let has_failed = checks.iter().any(|check| check.status == Verdict::Failed);
        Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
