//! Turns arguments into validated settings, runs the command and gives its exit status.

mod child;
#[cfg(feature = "export")]
mod export;
mod input;
mod logger;
mod operate;
mod read;
mod record;
mod sampling;
mod service;
#[cfg(feature = "top")]
mod top;

use crate::error::{Class, Result};
use clap::{Parser, Subcommand};
use std::ffi::OsString;
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  nsrecord -a -o out.bin               Record the whole host until Ctrl-C
  nsrecord -G system.slice -F 999      Record a cgroup and its descendants
  nsrecord -a -e kmem:kmalloc -- make  Record a tracepoint while a command runs
  nsrecord report --time 14:02,14:03   Show who used the CPU in that minute
  nsrecord report --container web -g   Show one container's functions with their callers

The word `record` is optional. `nsrecord record --help` lists its options.";

/// A flight recorder for Linux hosts that run containers
#[derive(Parser)]
#[command(name = "nsrecord", version, after_help = EXAMPLES, max_term_width = 110, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Record samples with their cgroups, namespaces and stacks
    Record(Box<record::RecordArguments>),
    /// Show where the samples fell, as one table for each event
    Report(read::ReportArguments),
    /// Print every record in time order
    Dump(read::DumpArguments),
    /// Show a recording's host, events, time span, losses, gaps and damage
    Info(read::InfoArguments),
    /// List the containers of a recording, or find whose a namespace or a cgroup id is
    Containers(read::ContainersArguments),
    /// Write a recording in another tool's format
    #[cfg(feature = "export")]
    Export(export::ExportArguments),
    /// Watch workloads, their processes and their functions live
    #[cfg(feature = "top")]
    Top(Box<top::TopArguments>),
    /// Say what this host allows, and how to mend what it does not
    Check(operate::CheckArguments),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manuals { folder: std::path::PathBuf },
}

/// Puts in the `record` that may be left out.
fn with_command(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.get(1).is_some_and(|first| {
        first.as_encoded_bytes().starts_with(b"-")
            && !["-h", "--help", "-V", "--version"].iter().any(|own| first == own)
    }) {
        arguments.insert(1, "record".into());
    }
    arguments
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Record(arguments) => arguments.run(),
        Command::Report(arguments) => arguments.run(),
        Command::Dump(arguments) => arguments.run(),
        Command::Info(arguments) => arguments.run(),
        Command::Containers(arguments) => arguments.run(),
        #[cfg(feature = "export")]
        Command::Export(arguments) => arguments.run(),
        #[cfg(feature = "top")]
        Command::Top(arguments) => arguments.run(),
        Command::Check(arguments) => arguments.run(),
        Command::Completions { shell } => operate::completions(shell),
        Command::Manuals { folder } => operate::manuals(&folder),
    }
}

/// Runs the program with the process's arguments.
pub fn main() -> ExitCode {
    logger::install();
    match run(Arguments::parse_from(with_command(std::env::args_os().collect())).command) {
        Ok(status) => status,
        Err(error) if error.class() == Class::ClosedPipe => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error}");
            ExitCode::from(if error.class() == Class::Usage { 2 } else { 1 })
        }
    }
}
