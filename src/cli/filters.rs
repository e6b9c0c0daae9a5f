//! [`FilterArgs`], the flags that say which samples a reading command takes.

use super::sampling::{CpuList, parse_cpus};
use super::times::TimeParser;
use crate::error::Result;
use crate::model::CpuId;
use crate::query::{Filter, Key, LabelPattern, NameFilter, NamespacePattern, TimeWindow};
use crate::reader::Inputs;
use crate::sys::clock;
use crate::view::Zone;

// This is no doc comment, because clap would print it.
#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// From this time on: 14:02, 3:01pm, 'tuesday 14:02', 10m (ago), seconds since 1970, or a
    /// time pasted from a log
    #[arg(long, alias = "from", value_name = "TIME", allow_hyphen_values = true)]
    since: Option<String>,
    /// Up to just before this time, or for a length such as +30s
    #[arg(long, alias = "to", value_name = "TIME", allow_hyphen_values = true)]
    until: Option<String>,
    /// Both ends at once, such as 14:02,14:05 or 14:02,+30s. By itself, 14:02 is that minute
    #[arg(long, value_name = "SINCE[,UNTIL]", allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["since", "until"])]
    time: Option<String>,
    /// A container's name or a prefix of its id. Every name filter takes globs, and is repeatable
    #[arg(long, value_name = "NAME")]
    container: Vec<String>,
    /// A pod's name, NAMESPACE/NAME or a prefix of its uid
    #[arg(long, value_name = "NAME")]
    pod: Vec<String>,
    /// A Kubernetes namespace
    #[arg(long, value_name = "NAME")]
    namespace: Vec<String>,
    /// A container's label, or with only a key, any value of it. Different keys must all match
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<LabelPattern>,
    /// A cgroup with its descendants, by path or by the kernel's id
    #[arg(long, value_name = "PATH")]
    cgroup: Vec<String>,
    /// A systemd unit
    #[arg(long, value_name = "NAME")]
    unit: Vec<String>,
    /// A workload, as the sort key shows it
    #[arg(long, value_name = "NAME")]
    workload: Vec<String>,
    /// An image, with or without its registry and its tag
    #[arg(long, value_name = "NAME")]
    image: Vec<String>,
    /// A host's name
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// A Linux namespace, such as net:4026531840
    #[arg(long, value_name = "KIND:INODE")]
    ns: Vec<NamespacePattern>,
    /// A thread's command name
    #[arg(long, alias = "comms", value_name = "NAME")]
    comm: Vec<String>,
    /// Processes, by their ids on the host
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// The function that ran, as the sort key shows it
    #[arg(long, aliases = ["symbol", "symbols"], value_name = "NAME")]
    sym: Vec<String>,
    /// The file name of the binary that ran
    #[arg(long, alias = "dsos", value_name = "NAME")]
    dso: Vec<String>,
    /// CPUs, such as 0,2-3
    #[arg(long, value_name = "LIST", value_parser = parse_cpus)]
    cpu: Vec<CpuList>,
    /// An event's name
    #[arg(long, value_name = "NAME")]
    event: Vec<String>,
}

impl FilterArgs {
    /// Returns whether `--since` or `--time` was given.
    #[cfg(feature = "top")]
    pub fn has_start(&self) -> bool {
        self.since.is_some() || self.time.is_some()
    }

    /// Returns the filter for `inputs`, and warns if its window is ambiguous.
    pub fn to_filter(&self, inputs: &Inputs, zone: &Zone) -> Result<Filter> {
        let filter = self.without_window();
        let parser = TimeParser::new(zone.0.clone(), clock::unix_now(), filter.span_of(inputs));
        let parsed = match &self.time {
            Some(range) => parser.parse_range(range)?,
            None => parser.parse_window(self.since.as_deref(), self.until.as_deref())?,
        };
        for warning in parsed.warnings {
            log::warn!("{warning}");
        }
        Ok(Filter { window: filter.widen_to_steps(inputs, parsed.window), ..filter })
    }

    fn without_window(&self) -> Filter {
        let given = |lists: &[(Key, &Vec<String>)]| -> Vec<NameFilter> {
            let lists = lists.iter().filter(|(_, patterns)| !patterns.is_empty());
            let trimmed = |list: &[String]| list.iter().map(|it| it.trim().into()).collect();
            lists.map(|&(key, list)| NameFilter { key, patterns: trimmed(list) }).collect()
        };
        let cpus: Vec<CpuId> = self.cpu.iter().flat_map(|list| list.0.clone()).collect();
        Filter {
            window: TimeWindow::default(),
            events: self.event.clone(),
            cpus: (!cpus.is_empty()).then_some(cpus),
            names: given(&[
                (Key::Container, &self.container),
                (Key::Pod, &self.pod),
                (Key::PodNamespace, &self.namespace),
                (Key::Cgroup, &self.cgroup),
                (Key::Unit, &self.unit),
                (Key::Workload, &self.workload),
                (Key::Image, &self.image),
                (Key::Host, &self.host),
                (Key::Comm, &self.comm),
                (Key::Pid, &self.pid.iter().map(u32::to_string).collect()),
            ]),
            frames: given(&[(Key::Sym, &self.sym), (Key::Dso, &self.dso)]),
            labels: self.label.clone(),
            namespaces: self.ns.clone(),
            ..Filter::default()
        }
    }
}
