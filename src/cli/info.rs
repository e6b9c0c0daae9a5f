//! `nsrecord info`: says what a recording is and what it lacks.
//!
//! It decodes every chunk in the time window, which is also what `--verify` needs.

use super::input::InputArgs;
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
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
    #[command(flatten)]
    input: InputArgs,
}

impl InfoArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let mut context = self.input.open()?;
        context.inputs.use_local_lines();
        let mut coverage = SymbolCoverage::default();
        let summary = query::scan(&context.inputs, &context.filter, &mut coverage)?;
        context.warn_of_damage_or_no_match(&summary)?;
        with_stdout(|out| match self.format {
            TextOrJson::Text => Ok(info::write_text(out, &summary, &coverage, &context.zone)?),
            TextOrJson::Json => Ok(info::write_json(out, &summary, &coverage)?),
        })?;
        let is_intact = summary.damage.is_empty() && !summary.has_cut_file;
        Ok(if self.verify && !is_intact { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
