//! `nsrecord info`: says what a recording is and what it lacks.
//!
//! It decodes every chunk in the time window, which is also what `--verify` needs.

use super::input::{InputArgs, RecordingArgs};
use super::stdout::{TextOrJson, with_stdout};
use crate::error::Result;
use crate::query::{self, SymbolCoverage};
use crate::view::info;
use std::process::ExitCode;

/// The flags of `nsrecord info`.
#[derive(clap::Args, Debug)]
pub struct InfoArgs {
    /// Exit with status 1 if a file is damaged or cut
    #[arg(long)]
    verify: bool,
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    #[arg(default_value_if("json", "true", "json"))]
    format: TextOrJson,
    /// The same as --format json
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    recordings: RecordingArgs,
    #[command(flatten)]
    input: InputArgs,
}

impl InfoArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let mut context = self.input.and(self.recordings).open()?;
        context.inputs.use_local_lines();
        let (coverage, summary) =
            query::scan_in_parallel(&context.inputs, &context.filter, SymbolCoverage::default)?;
        context.warn_of_damage_or_no_match(&summary)?;
        let reach = context.inputs.reach();
        with_stdout(|out| match self.format {
            TextOrJson::Text => {
                Ok(info::write_text(out, &summary, &coverage, reach.as_ref(), &context.zone)?)
            }
            TextOrJson::Json => Ok(info::write_json(out, &summary, &coverage, reach.as_ref())?),
        })?;
        let is_intact = summary.damage.is_empty() && summary.cut_files.is_empty();
        Ok(if self.verify && !is_intact { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
