//! `nsrecord why`: says what hurt a workload, or any on the host.

use super::input::InputArgs;
use super::no_match;
use super::stdout::{TableFormat, with_stdout};
use crate::error::{Error, Result};
use crate::query::why;
use crate::symbols::DebugNeeds;
use crate::util::text;
use crate::view::Style;
use crate::view::why::Why;
use std::process::ExitCode;

/// The flags of `nsrecord why`.
#[derive(clap::Args, Debug)]
pub struct WhyArgs {
    /// A workload, a container, a pod or a unit, by name or glob [default: all]
    #[arg(id = "asked", value_name = "WORKLOAD")]
    names: Vec<String>,
    #[arg(long, value_enum, default_value = "text")]
    format: TableFormat,
    #[command(flatten)]
    input: InputArgs,
}

impl WhyArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let paths = self.input.paths().iter();
        let input_paths: Vec<String> = paths.map(|path| path.display().to_string()).collect();
        let mut context = self.input.open()?;
        if context.filter.cpus.is_some() || !context.filter.events.is_empty() {
            return Err(Error::usage("findings belong to no CPU and to no event")
                .with_remedy("Leave out --cpu and --event."));
        }
        context.inputs.set_debug_needs(DebugNeeds::Names)?;
        let diagnosis = why::diagnose(&context.inputs, &context.filter, &self.names)?;
        context.warn_of_damage(&diagnosis.summary);
        if diagnosis.subjects.is_empty() {
            let mut warning = no_match::explain(&context, "no workload matches", None)?;
            let known = || diagnosis.known_workloads.iter().map(|name| &**name);
            if let Some(name) = self.names.first().filter(|_| known().next().is_some()) {
                let by_likeness = text::nearest(name, known()).into_iter().chain(known());
                warning += &format!("\nworkload: {}", no_match::list_distinct(by_likeness));
            }
            log::warn!("{warning}");
        }
        if self.format == TableFormat::Csv {
            context.warn_of_losses(&diagnosis.summary);
        }
        let view = Why {
            diagnosis: &diagnosis,
            is_about_some: !self.names.is_empty() || context.filter.has_task_filter(),
            input_paths: &input_paths,
            zone: &context.zone,
        };
        with_stdout(|out| match self.format {
            TableFormat::Text if diagnosis.subjects.is_empty() => Ok(()),
            TableFormat::Text => Ok(view.write_text(out, Style::of_stdout())?),
            TableFormat::Json => Ok(view.write_json(out)?),
            TableFormat::Csv => Ok(view.write_csv(out)?),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
