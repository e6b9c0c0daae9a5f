//! What all reading commands share: their inputs and their filters.

use super::sampling::{CpuList, parse_cpus};
use crate::clock;
use crate::convert::import;
use crate::error::{Error, Result};
use crate::query::{
    self, Calendar, Filter, Findings, Inputs, Key, NamespacePattern, Tabulator, Visitor,
};
use crate::symbols::DebugFolders;
use crate::text;
use crate::view::{self, Zone};
use std::path::{Path, PathBuf};

const DEFAULT_FILE: &str = "out.bin";
const DEFAULT_STORE: &str = "/var/lib/nsrecord";

#[derive(clap::Args, Debug)]
pub struct InputArguments {
    /// A recording, a store's folder, a perf.data or - for standard input. Repeatable [default: out.bin, else /var/lib/nsrecord]
    #[arg(short = 'i', long = "input", value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// A folder with unstripped binaries or debug files, which name what the recording could not, by build id. Repeatable
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    /// From this time on: 14:02, '2026-12-25 14:02:30', RFC 3339, 'tuesday 14:02', @EPOCH, '10m ago' or -10m
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = "Filters")]
    since: Option<String>,
    /// Up to just before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = "Filters")]
    until: Option<String>,
    /// Both ends at once, such as 14:02,14:03
    #[arg(long, value_name = "SINCE,UNTIL", allow_hyphen_values = true, conflicts_with_all = ["since", "until"], help_heading = "Filters")]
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

/// Open inputs, and what is wanted of them.
pub struct Reading {
    pub inputs: Inputs,
    pub filter: Filter,
    pub zone: Zone,
}

impl InputArguments {
    pub fn open(mut self) -> Result<Reading> {
        if self.paths.is_empty() {
            let uses_store = !Path::new(DEFAULT_FILE).exists() && Path::new(DEFAULT_STORE).exists();
            self.paths.push(if uses_store { DEFAULT_STORE } else { DEFAULT_FILE }.into());
        }
        let inputs = Inputs::open(&self.paths, import::convert)?;
        self.with_inputs(inputs)
    }

    pub fn with_inputs(self, mut inputs: Inputs) -> Result<Reading> {
        if !self.debug_dir.is_empty() {
            inputs.debug_folders = Some(DebugFolders::new(self.debug_dir)?.into());
        }
        let (since, until) = match &self.time {
            Some(both) => both
                .split_once(',')
                .map(|(since, until)| (Some(since), Some(until)))
                .ok_or_else(|| Error::usage("--time needs both ends, such as 14:02,14:03"))?,
            None => (self.since.as_deref(), self.until.as_deref()),
        };
        let is_given = |end: &&str| self.time.is_none() || !end.is_empty();
        let zone = Zone::local();
        let calendar = Calendar {
            zone: zone.0.clone(),
            now: clock::now() as i64 + clock::wall_offset(),
            span: inputs.span(),
        };
        let (window, notes) = calendar.window(since.filter(is_given), until.filter(is_given))?;
        notes.iter().for_each(|note| log::warn!("{note}"));
        let pids = self.pid.iter().map(u32::to_string).collect();
        let names = [
            (Key::Container, self.container),
            (Key::Pod, self.pod),
            (Key::Cgroup, self.cgroup),
            (Key::Unit, self.unit),
            (Key::Workload, self.workload),
            (Key::Image, self.image),
            (Key::Host, self.host),
            (Key::Comm, self.comm),
            (Key::Pid, pids),
        ];
        let names = names.into_iter().filter(|(_, patterns)| !patterns.is_empty()).collect();
        let cpus =
            (!self.cpu.is_empty()).then(|| self.cpu.into_iter().flat_map(|list| list.0).collect());
        Ok(Reading {
            inputs,
            filter: Filter {
                window,
                events: self.event,
                cpus,
                names,
                namespaces: self.ns,
                exact: Vec::new(),
            },
            zone,
        })
    }
}

impl Reading {
    /// Runs a pass, and warns as [`Self::warn_of`] does.
    pub fn scan(&self, visitor: &mut impl Visitor) -> Result<Findings> {
        let findings = query::scan(&self.inputs, &self.filter, visitor)?;
        self.warn_of(&findings).map(|()| findings)
    }

    /// Warns of damage, and says so if the filters match no sample.
    pub fn warn_of(&self, findings: &Findings) -> Result<()> {
        self.warn_of_damage(findings);
        if findings.samples() == 0
            && (self.filter.is_selective() || self.filter.window != query::Window::default())
        {
            self.explain_no_match("no sample matches", None)?;
        }
        Ok(())
    }

    #[cfg(feature = "export")]
    pub fn refuse_to_overwrite(&self, output: &Path) -> Result<()> {
        let target = output.canonicalize().ok();
        if target.is_some()
            && self
                .inputs
                .files
                .iter()
                .any(|input| Path::new(&input.name).canonicalize().ok() == target)
        {
            return Err(Error::usage(format!("{} is one of the inputs", output.display()))
                .remedy("Give -o another path."));
        }
        Ok(())
    }

    pub fn warn_of_damage(&self, findings: &Findings) {
        view::damage_warnings(findings).iter().for_each(|warning| log::warn!("{warning}"));
        // A store always has an open file, and has a gap for each crash.
        for input in self
            .inputs
            .files
            .iter()
            .filter(|input| input.store.is_none() && findings.unfinished.contains(&input.name))
        {
            log::warn!("{}", view::unfinished_warning(&input.name));
        }
    }

    /// For output that has no place of its own for losses and gaps.
    pub fn warn_of_missing(&self, findings: &Findings) {
        view::missing_lines(findings, &self.zone, 3)
            .iter()
            .for_each(|line| log::warn!("{}", line.trim_start_matches("Note: ")));
    }

    /// Says what the recording does hold, of each kind of thing that was asked for.
    pub fn explain_no_match(&self, complaint: &str, also: Option<Key>) -> Result<()> {
        const SHOWN: usize = 12;
        let Filter { window, events, cpus, names, namespaces, .. } = &self.filter;
        let others =
            [also, cpus.as_ref().map(|_| Key::Cpu), namespaces.first().map(|_| Key::Namespaces)];
        let mut keys: Vec<Key> =
            names.iter().map(|(key, _)| *key).chain(others.into_iter().flatten()).collect();
        keys.dedup();
        let mut tabulator = Tabulator::new(&keys, None);
        let findings = query::scan(
            &self.inputs,
            &Filter { window: *window, ..Filter::default() },
            &mut tabulator,
        )?;
        let tables = tabulator.finish(findings.events.len());
        let list = |values: Vec<&str>| {
            let mut seen = std::collections::HashSet::new();
            let distinct: Vec<_> = values
                .into_iter()
                .filter(|value| seen.insert(*value))
                .map(text::printable)
                .collect();
            let more = distinct
                .len()
                .checked_sub(SHOWN + 1)
                .map_or_else(String::new, |more| format!(" and {} more", more + 1));
            if distinct.is_empty() {
                "none".into()
            } else {
                distinct[..distinct.len().min(SHOWN)].join(", ") + &more
            }
        };
        let mut lines = vec![format!(
            "{complaint}. The recording {}.",
            self.inputs
                .span()
                .map_or("is empty".into(), |span| format!("spans {}", self.zone.span(span)))
        )];
        if *window != query::Window::default() {
            let end = |time: i64, open: i64, otherwise: &str| {
                if time == open { otherwise.into() } else { self.zone.format(time, "%F %T %Z") }
            };
            lines.push(format!(
                "From {} to {} it holds {}.",
                end(window.since, i64::MIN, "its start"),
                end(window.until, i64::MAX, "its end"),
                text::counted(findings.samples(), "sample")
            ));
        }
        if findings.samples() > 0 {
            lines.extend(events.first().map(|_| {
                format!(
                    "event: {}",
                    list(findings.events.iter().map(|event| &*event.name).collect())
                )
            }));
            let rows = || tables.iter().flat_map(|table| &table.rows);
            lines.extend(keys.iter().enumerate().map(|(place, key)| {
                format!(
                    "{}: {}",
                    key.name(),
                    list(rows().filter_map(|row| row.values[place].as_deref()).collect())
                )
            }));
        }
        log::warn!("{}", lines.join("\n"));
        Ok(())
    }
}
