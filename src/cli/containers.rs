//! `nsrecord containers`: lists which containers ran when, or finds the one that has some id.

use super::input::InputArgs;
use super::no_match;
use super::stdout::{TableFormat, TableFormatArgs, with_stdout};
use crate::error::Result;
use crate::query::{self, ContainerList, Key};
use crate::view::{Style, containers};
use std::process::ExitCode;

/// A container that has been restarted more often than this gets a table too.
const MAX_DETAILED_RUNS: usize = 3;

/// The flags of `nsrecord containers`.
#[derive(clap::Args, Debug)]
pub struct ContainersArgs {
    /// Only those with one of these names, id prefixes, namespace inodes (4026532301,
    /// net:4026532301) or cgroup ids (5120, 7/0xf00000d0), in detail. A recording can stand here too
    // The id shows in the completion script for zsh.
    #[arg(id = "asked", value_name = "WHAT")]
    patterns: Vec<String>,
    /// Always on; accepted as in docker ps
    #[arg(short = 'a', long)]
    all: bool,
    #[command(flatten)]
    output: TableFormatArgs,
    #[command(flatten)]
    input: InputArgs,
}

impl ContainersArgs {
    /// Runs the command.
    pub fn run(mut self) -> Result<ExitCode> {
        self.input.take_recordings(&mut self.patterns);
        let context = self.input.open()?;
        let mut list = ContainerList::new(&context.filter, &self.patterns);
        let summary = query::scan(&context.inputs, &context.filter, &mut list)?;
        let runs = list.finish();
        context.warn_of_damage(&summary);
        if runs.is_empty() {
            let complaint = "no container matches";
            log::warn!("{}", no_match::explain(&context, complaint, Some(Key::Container))?);
        }
        context.warn_of_losses(&summary);
        let is_about_one = (!self.patterns.is_empty() || context.filter.has_task_filter())
            && runs.len() <= MAX_DETAILED_RUNS
            && runs.iter().all(|run| run.names.container == runs[0].names.container);
        let style = Style::of_stdout();
        with_stdout(|out| match self.output.format {
            TableFormat::Text if is_about_one => {
                Ok(containers::write_details(out, &runs, &context.zone, style)?)
            }
            TableFormat::Text => Ok(containers::write_table(out, &runs, &context.zone, style)?),
            TableFormat::Json => Ok(containers::write_json(out, &runs, &summary)?),
            TableFormat::Csv => Ok(containers::write_csv(out, &runs)?),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
