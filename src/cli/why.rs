//! `nsrecord why`: says what hurt a workload, or any on the host.

use super::input::InputArgs;
use super::no_match;
use super::stdout::{TableFormat, TableFormatArgs, with_stdout};
use crate::error::Result;
use crate::query::{Key, why};
use crate::symbols::DebugNeeds;
use crate::util::text;
use crate::view::Style;
use crate::view::why::Why;
use clap::builder::NonEmptyStringValueParser;
use std::process::ExitCode;

/// The flags of `nsrecord why`.
#[derive(clap::Args, Debug)]
pub struct WhyArgs {
    /// A workload, a container, a pod or a unit, by name or glob [default: all]. A recording
    /// can stand here too
    #[arg(id = "asked", value_name = "WORKLOAD", value_parser = NonEmptyStringValueParser::new())]
    names: Vec<String>,
    #[command(flatten)]
    output: TableFormatArgs,
    #[command(flatten)]
    input: InputArgs,
}

impl WhyArgs {
    /// Runs the command.
    pub fn run(mut self) -> Result<ExitCode> {
        self.input.take_recordings(&mut self.names);
        let paths = self.input.paths().iter();
        let input_paths: Vec<String> = paths.map(|path| path.display().to_string()).collect();
        let mut context = self.input.open()?;
        context.refuse_sample_filters("findings")?;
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
        } else {
            for name in &diagnosis.unmatched_names {
                log::warn!("no workload matches '{}'", text::printable(name));
            }
        }
        if self.output.format == TableFormat::Csv {
            context.warn_of_losses(&diagnosis.summary);
        }
        let view = Why {
            diagnosis: &diagnosis,
            is_about_some: !self.names.is_empty() || context.filter.has_task_filter(),
            has_host_filter: context.filter.names.iter().any(|names| names.key == Key::Host),
            input_paths: &input_paths,
            zone: &context.zone,
        };
        with_stdout(|out| match self.output.format {
            TableFormat::Text if diagnosis.subjects.is_empty() => Ok(()),
            TableFormat::Text => Ok(view.write_text(out, Style::of_stdout())?),
            TableFormat::Json => Ok(view.write_json(out)?),
            TableFormat::Csv => Ok(view.write_csv(out)?),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
