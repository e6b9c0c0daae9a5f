//! What all reading commands share: the flags for inputs and filters, and the warnings about them.
//!
//! [`InputArgs::open`] turns the flags into a [`QueryContext`].

use super::no_match;
use super::sampling::{CpuList, parse_cpus};
use super::time_range::TimeParser;
use crate::error::{Error, Result};
use crate::model::{CpuId, TimeSpan, UnixNs};
use crate::query::{Filter, Key, NameFilter, NamespacePattern, Source, TimeWindow};
use crate::reader::{Idleness, Inputs, ScanSummary};
use crate::symbols::DebugDirs;
use crate::sys::clock;
use crate::view::{Zone, losses};
use std::path::{Path, PathBuf};

const DEFAULT_FILE: &str = "out.bin";
const DEFAULT_STORE: &str = "/var/lib/nsrecord";

/// The flags that say which files to read, and which of their samples.
#[derive(clap::Args, Debug)]
pub struct InputArgs {
    /// A recording, a store's folder, a perf.data or - for standard input. Repeatable [default:
    /// out.bin, else /var/lib/nsrecord]
    #[arg(short = 'i', long = "input", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// A folder with unstripped binaries or debug files, which give the names and source lines
    /// that the recording lacks, by build id. Repeatable
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    /// From this time on: 14:02, '2026-12-25 14:02:30', RFC 3339, 'tuesday 14:02', @EPOCH, '10m
    /// ago' or -10m
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = "Filters")]
    since: Option<String>,
    /// Up to just before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = "Filters")]
    until: Option<String>,
    /// Both ends at once, such as 14:02,14:03
    #[arg(
        long,
        value_name = "SINCE,UNTIL",
        allow_hyphen_values = true,
        conflicts_with_all = ["since", "until"],
        help_heading = "Filters"
    )]
    time: Option<String>,
    /// A container's name or a prefix of its id. Every name filter takes globs, and is repeatable
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    container: Vec<String>,
    /// A pod's name, NAMESPACE/NAME or a prefix of its uid
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    pod: Vec<String>,
    /// A cgroup with its descendants, by path or by the kernel's id
    #[arg(long, value_name = "PATH", help_heading = "Filters")]
    cgroup: Vec<String>,
    /// A systemd unit
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    unit: Vec<String>,
    /// A workload, as the sort key shows it
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    workload: Vec<String>,
    /// An image, with or without its tag
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    image: Vec<String>,
    /// A host's name
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    host: Vec<String>,
    /// A namespace, such as net:4026531840
    #[arg(long, value_name = "KIND:INODE", help_heading = "Filters")]
    ns: Vec<NamespacePattern>,
    /// A thread's command name
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    comm: Vec<String>,
    /// Processes, by their ids on the host
    #[arg(long, value_name = "PID", value_delimiter = ',', help_heading = "Filters")]
    pid: Vec<u32>,
    /// CPUs, such as 0,2-3
    #[arg(long, value_name = "LIST", value_parser = parse_cpus, help_heading = "Filters")]
    cpu: Vec<CpuList>,
    /// An event's name
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    event: Vec<String>,
}

impl InputArgs {
    /// Returns the paths of `-i`, without a default.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Opens the files of `-i`, or else the default file or store.
    pub fn open(self) -> Result<QueryContext> {
        let inputs = if self.paths.is_empty() {
            let uses_store = !Path::new(DEFAULT_FILE).exists() && Path::new(DEFAULT_STORE).exists();
            Inputs::open(&[if uses_store { DEFAULT_STORE } else { DEFAULT_FILE }.into()])?
        } else {
            Inputs::open(&self.paths)?
        };
        self.with_inputs(inputs)
    }

    /// Applies the flags other than `-i` to inputs that are open already.
    pub fn with_inputs(self, mut inputs: Inputs) -> Result<QueryContext> {
        if !self.debug_dir.is_empty() {
            inputs.set_debug_dirs(DebugDirs::new(self.debug_dir.clone())?);
        }
        let zone = Zone::local();
        let mut filter = self.filter_without_window();
        filter.window = self.parse_window(filter.span_of(&inputs), &zone)?;
        Ok(QueryContext { inputs, filter, zone })
    }

    /// Returns the window of `--time`, or of `--since` and `--until`, and warns if it is ambiguous.
    fn parse_window(&self, recorded: Option<TimeSpan<UnixNs>>, zone: &Zone) -> Result<TimeWindow> {
        let mut since = self.since.as_deref();
        let mut until = self.until.as_deref();
        if let Some(both) = &self.time {
            let Some((start, end)) = both.split_once(',') else {
                return Err(Error::usage("--time needs both ends, such as 14:02,14:03"));
            };
            // As in perf, an end that is left empty is open.
            since = (!start.is_empty()).then_some(start);
            until = (!end.is_empty()).then_some(end);
        }
        let parser = TimeParser::new(zone.0.clone(), clock::unix_now(), recorded);
        let parsed = parser.parse_window(since, until)?;
        for warning in parsed.warnings {
            log::warn!("{warning}");
        }
        Ok(parsed.window)
    }

    fn filter_without_window(&self) -> Filter {
        let mut names = vec![
            NameFilter { key: Key::Container, patterns: self.container.clone() },
            NameFilter { key: Key::Pod, patterns: self.pod.clone() },
            NameFilter { key: Key::Cgroup, patterns: self.cgroup.clone() },
            NameFilter { key: Key::Unit, patterns: self.unit.clone() },
            NameFilter { key: Key::Workload, patterns: self.workload.clone() },
            NameFilter { key: Key::Image, patterns: self.image.clone() },
            NameFilter { key: Key::Host, patterns: self.host.clone() },
            NameFilter { key: Key::Comm, patterns: self.comm.clone() },
            NameFilter { key: Key::Pid, patterns: self.pid.iter().map(u32::to_string).collect() },
        ];
        names.retain(|filter| !filter.patterns.is_empty());
        let cpus: Vec<CpuId> = self.cpu.iter().flat_map(|list| list.0.clone()).collect();
        Filter {
            source: Source::Samples,
            window: TimeWindow::default(),
            events: self.event.clone(),
            cpus: (!cpus.is_empty()).then_some(cpus),
            names,
            namespaces: self.ns.clone(),
            exact_values: Vec::new(),
        }
    }
}

/// What a reading command works with: the open inputs, the filter, and the reader's time zone.
pub struct QueryContext {
    pub inputs: Inputs,
    pub filter: Filter,
    pub zone: Zone,
}

impl QueryContext {
    /// Makes the filter take the waits that are no more idle than `up_to`, instead of samples.
    pub fn take_waits(&mut self, up_to: Idleness) -> Result<()> {
        if self.filter.cpus.is_some() {
            return Err(Error::usage("a wait belongs to no CPU").with_remedy("Leave out --cpu."));
        }
        self.filter.source = Source::Waits { up_to };
        Ok(())
    }

    /// Fails if the filter has CPUs or events, which the command's `results` do not have.
    pub fn refuse_cpus_and_events(&self, results: &str) -> Result<()> {
        if self.filter.cpus.is_some() || !self.filter.events.is_empty() {
            return Err(Error::usage(format!("{results} belong to no CPU and to no event"))
                .with_remedy("Leave out --cpu and --event."));
        }
        Ok(())
    }

    /// Warns of damage, and explains it if filters were given and no sample matched them.
    pub fn warn_of_damage_or_no_match(&self, summary: &ScanSummary) -> Result<()> {
        self.warn_of_damage(summary);
        let has_filter = self.filter.is_selective() || self.filter.window.is_bounded();
        if self.filter.takes_waits()
            && summary.events.is_empty()
            && summary.segments > 0
            && self.filter.events.is_empty()
        {
            log::warn!("this recording has no waits; record with --waits");
        } else if has_filter && summary.samples() == 0 {
            log::warn!("{}", no_match::explain(self, "no sample matches", None)?);
        }
        Ok(())
    }

    /// Warns of files that are damaged or unfinished.
    pub fn warn_of_damage(&self, summary: &ScanSummary) {
        for warning in losses::damage_warnings(summary) {
            log::warn!("{warning}");
        }
        for input in self.inputs.files() {
            // A store always has an open file, and shows each crash as a gap.
            if !input.is_in_store() && summary.unfinished_files.contains(&input.name) {
                log::warn!("{}", losses::unfinished_warning(&input.name));
            }
        }
    }

    /// Warns of losses, gaps and notices. This is for output that has no place of its own for them.
    pub fn warn_of_losses(&self, summary: &ScanSummary) {
        for warning in losses::warnings(summary, &self.zone) {
            log::warn!("{warning}");
        }
    }
}

/// Fails if one of `keys` is for waits, unless the command `has_waits`.
pub fn check_wait_keys(keys: &[Key], has_waits: bool) -> Result<()> {
    match keys.iter().find(|key| key.is_wait_key() && !has_waits) {
        Some(key) => Err(Error::usage(format!("only waits have the key '{}'", key.name()))
            .with_remedy("Add --waits.")),
        None => Ok(()),
    }
}
