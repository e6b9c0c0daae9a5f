//! The command line. [`main`] parses the arguments, runs one command and returns its exit status.
//!
//! Each command has a file with its clap arguments and a method `run`. The groups of flags that
//! commands share are in `sampling`, `runtime_dirs`, `input` and `filters`. No other module uses
//! clap.

mod check;
mod child;
mod containers;
mod diff;
mod dump;
#[cfg(feature = "export")]
mod export;
mod filters;
mod info;
mod input;
mod list;
mod logger;
mod manuals;
mod no_match;
mod record;
mod report;
mod runtime_dirs;
mod sampling;
mod signals;
mod stats;
mod status;
mod stdout;
mod systemd;
mod times;
#[cfg(feature = "top")]
mod top;
mod why;

use crate::error::{ErrorKind, Result};
use clap::{Parser, Subcommand};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  nsrecord -a -o out.bin               Record the whole host until Ctrl-C
  nsrecord -G system.slice -F 999      Record a cgroup and its descendants
  nsrecord -a -e kmem:kmalloc -- make  Record a tracepoint while a command runs
  nsrecord why web --time 14:02,14:05  Say what slowed a container then
  nsrecord report --time 14:02,14:03   Show who used the CPU in that minute
  nsrecord report --container web -g   Show one container's functions with their callers
  nsrecord diff time=14:00 time=14:10  Show what changed between two minutes
  nsrecord export -o incident.html     Write one page for a colleague's browser
  nsrecord export -o incident.bin --container web --time 14:02
                                       Cut one container's minute out for a ticket

The word `record` is optional. `nsrecord record --help` lists its options.";

/// A flight recorder for Linux hosts that run containers
#[derive(Parser)]
#[command(name = "nsrecord", version, after_help = EXAMPLES)]
#[command(max_term_width = 110, args_override_self = true)]
struct Args {
    /// Also print debug messages, such as the errors that nsrecord works around
    #[arg(short = 'v', long, global = true, display_order = 900)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Record samples with their cgroups, namespaces and stacks
    Record(Box<record::RecordArgs>),
    /// Show where the samples fell, as one table for each event
    Report(report::ReportArgs),
    /// Say what slowed a workload: throttling, a neighbour, a lock, the disk, memory or an OOM kill
    Why(why::WhyArgs),
    /// Compare two windows, images, containers, hosts or recordings
    Diff(Box<diff::DiffArgs>),
    /// Show each workload's CPU use, throttling, pressure, memory and I/O
    Stats(stats::StatsArgs),
    /// Print every record in time order
    #[command(visible_alias = "script")]
    Dump(dump::DumpArgs),
    /// Show a recording's host, events, time span, losses, gaps and damage
    Info(info::InfoArgs),
    /// List the containers of a recording, or find whose a namespace or a cgroup id is
    #[command(visible_alias = "ps")]
    Containers(containers::ContainersArgs),
    /// Write a page for a browser, a cut for a ticket, or another tool's format
    #[cfg(feature = "export")]
    Export(export::ExportArgs),
    /// Watch workloads, their processes and their functions live
    #[cfg(feature = "top")]
    Top(Box<top::TopArgs>),
    /// List the events that can be recorded on this host
    List(list::ListArgs),
    /// Say what this host allows, and how to mend what it does not
    Check(check::CheckArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manuals { folder: PathBuf },
}

impl Command {
    fn run(self) -> Result<ExitCode> {
        match self {
            Self::Record(args) => args.run(),
            Self::Report(args) => args.run(),
            Self::Why(args) => args.run(),
            Self::Diff(args) => args.run(),
            Self::Stats(args) => args.run(),
            Self::Dump(args) => args.run(),
            Self::Info(args) => args.run(),
            Self::Containers(args) => args.run(),
            #[cfg(feature = "export")]
            Self::Export(args) => args.run(),
            #[cfg(feature = "top")]
            Self::Top(args) => args.run(),
            Self::List(args) => args.run(),
            Self::Check(args) => args.run(),
            Self::Completions { shell } => manuals::print_completions(shell),
            Self::Manuals { folder } => manuals::write_manuals(&folder),
        }
    }
}

/// Returns `args` with the command `record` inserted, if a flag of that command stands in its
/// place.
fn with_default_command(mut args: Vec<OsString>) -> Vec<OsString> {
    let is_any_of = |arg: &OsString, flags: &[&str]| flags.iter().any(|flag| arg == flag);
    let first = args.iter().skip(1).find(|arg| !is_any_of(arg, &["-v", "--verbose"]));
    if first.is_some_and(|first| {
        first.as_encoded_bytes().starts_with(b"-")
            && !is_any_of(first, &["-h", "--help", "-V", "--version"])
    }) {
        args.insert(1, "record".into());
    }
    args
}

/// Runs the program with the process's arguments.
pub fn main() -> ExitCode {
    let args = Args::parse_from(with_default_command(std::env::args_os().collect()));
    logger::install(args.verbose);
    match args.command.run() {
        Ok(status) => status,
        Err(error) if error.kind() == ErrorKind::OutputClosed => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error}");
            ExitCode::from(if error.kind() == ErrorKind::Usage { 2 } else { 1 })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    fn parse(line: &str) -> Args {
        Args::try_parse_from(with_default_command(line.split(' ').map(OsString::from).collect()))
            .unwrap()
    }

    #[test]
    fn no_two_flags_of_a_command_clash() {
        Args::command().debug_assert();
    }

    #[test]
    fn record_is_the_default_command_and_verbose_goes_anywhere() {
        for line in ["nsrecord -v -a", "nsrecord -a -v", "nsrecord -av", "nsrecord -v -- report"] {
            let args = parse(line);
            assert!(args.verbose && matches!(args.command, Command::Record(_)), "{line}");
        }
        for line in ["nsrecord -v report", "nsrecord report --verbose"] {
            let args = parse(line);
            assert!(args.verbose && matches!(args.command, Command::Report(_)), "{line}");
        }
    }

    #[test]
    fn a_recorded_commands_own_flags_are_left_to_it() {
        assert!(!parse("nsrecord -- grep -v x").verbose);
        assert!(!parse("nsrecord record grep -v x").verbose);
    }
}
