//! `nsrecord dump`: prints every record, in time order within each segment.

use super::input::InputArgs;
use super::stdout::with_stdout;
use crate::error::Result;
use crate::query::{self, InTimeOrder, TimedRecord};
use crate::reader::Segment;
use crate::view::dump;
use std::process::ExitCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum DumpFormat {
    Text,
    Jsonl,
}

/// The flags of `nsrecord dump`.
#[derive(clap::Args, Debug)]
pub struct DumpArgs {
    #[arg(long, value_enum, default_value = "text")]
    format: DumpFormat,
    #[command(flatten)]
    input: InputArgs,
}

impl DumpArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let context = self.input.open()?;
        with_stdout(|out| {
            let print = |segment: &Segment, record: &TimedRecord| {
                match self.format {
                    DumpFormat::Text => dump::write_text(out, segment, record, &context.zone)?,
                    DumpFormat::Jsonl => dump::write_json(out, segment, record)?,
                }
                Ok(())
            };
            let mut visitor = InTimeOrder::new(&context.filter, print);
            let summary = query::scan(&context.inputs, &context.filter, &mut visitor)?;
            context.warn_of_damage_or_no_match(&summary)?;
            context.warn_of_losses(&summary);
            Ok(())
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
