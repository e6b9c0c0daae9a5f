//! `nsrecord list`: prints the events that `-e` takes on this host, as `perf list` does.

use super::stdout::with_stdout;
use crate::error::Result;
use crate::events;
use crate::util::text;
use std::process::ExitCode;

/// The flags of `nsrecord list`.
#[derive(clap::Args, Debug)]
pub struct ListArgs {
    /// Only the events that have this text in their name or their kind, or that match it as a glob
    #[arg(value_name = "PATTERN")]
    patterns: Vec<String>,
}

impl ListArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let mut events = events::list_available();
        events.retain(|event| {
            let name = event.name.to_lowercase();
            let is_match = |pattern: String| {
                name.contains(&pattern)
                    || event.kind == pattern
                    || text::glob_matches(&pattern, &name)
            };
            self.patterns.is_empty()
                || self.patterns.iter().map(|it| it.to_lowercase()).any(is_match)
        });
        with_stdout(|out| {
            for event in &events {
                writeln!(out, "{:<50} {}", text::printable(&event.name), event.kind)?;
            }
            Ok(())
        })?;
        if events.is_empty() {
            log::warn!("no event matches");
        }
        log::info!("these are events for -e; `nsrecord containers` lists a recording's containers");
        Ok(ExitCode::SUCCESS)
    }
}
