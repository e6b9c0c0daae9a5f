//! `nsrecord dump`: prints every record, in time order.

use super::input::{InputArgs, RecordingArgs};
use super::stdout::with_stdout;
use crate::error::Result;
use crate::query::{self, TimedRecord};
use crate::reader::Segment;
use crate::symbols::DebugNeeds;
use crate::view::dump;
use std::io::Write;
use std::process::ExitCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum DumpFormat {
    Text,
    #[value(aliases = ["json", "ndjson"])]
    Jsonl,
}

/// The flags of `nsrecord dump`.
#[derive(clap::Args, Debug)]
pub struct DumpArgs {
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    #[arg(default_value_if("json", "true", "jsonl"))]
    format: DumpFormat,
    /// The same as --format jsonl
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    recordings: RecordingArgs,
    #[command(flatten)]
    input: InputArgs,
}

impl DumpArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let mut context = self.input.and(self.recordings).open()?;
        context.inputs.set_debug_needs(DebugNeeds::Lines)?;
        let with_host = context.inputs.has_several_hosts(|host| context.filter.matches_host(host));
        let render = |out: &mut dyn Write, segment: &Segment, record: &TimedRecord| match self
            .format
        {
            DumpFormat::Text => dump::write_text(out, segment, record, with_host, &context.zone),
            DumpFormat::Jsonl => dump::write_json(out, segment, record, with_host),
        };
        with_stdout(|out| {
            let summary =
                query::write_in_time_order(&context.inputs, &context.filter, render, out)?;
            context.warn_of_damage_or_no_match(&summary)?;
            context.warn_of_losses(&summary);
            Ok(())
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
