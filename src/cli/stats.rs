//! `nsrecord stats`: adds up each workload's counters.

use super::input::InputArgs;
use super::no_match;
use super::report::timeline_buckets;
use super::stdout::{TableFormat, with_stdout};
use crate::error::{Error, Result};
use crate::query::stats::StatsCollector;
use crate::query::{self, Key};
use crate::view::Style;
use crate::view::stats::Stats;
use std::process::ExitCode;

/// The flags of `nsrecord stats`.
#[derive(clap::Args, Debug)]
pub struct StatsArgs {
    /// The keys to group by, with commas: workload, container, container_id, image, runtime, pod,
    /// pod_uid, namespace, unit, cgroup or host
    #[arg(short = 's', long = "sort", value_name = "KEYS", default_value = "workload")]
    #[arg(value_delimiter = ',')]
    keys: Vec<String>,
    /// Show each counter over time
    #[arg(long)]
    timeline: bool,
    #[arg(long, value_enum, default_value = "text")]
    format: TableFormat,
    #[command(flatten)]
    input: InputArgs,
}

impl StatsArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let keys = parse_keys(&self.keys)?;
        let context = self.input.open()?;
        context.refuse_cpus_and_events("counters")?;
        let style = Style::of_stdout();
        let buckets = self.timeline.then(|| timeline_buckets(&context, style));
        let mut collector = StatsCollector::new(&context.filter, &keys, buckets);
        let summary = query::scan(&context.inputs, &context.filter, &mut collector)?;
        let has_counters = collector.has_counters();
        let rows = collector.finish();
        context.warn_of_damage(&summary);
        if !has_counters && summary.segments > 0 {
            log::warn!(
                "this recording has no counters: it was made with --stats off, by the first \
                 release, or by perf"
            );
        } else if rows.is_empty() {
            log::warn!("{}", no_match::explain(&context, "no counters match", None)?);
        }
        if self.format == TableFormat::Csv {
            context.warn_of_losses(&summary);
        }
        let stats = Stats { keys: &keys, rows: &rows, buckets, summary: &summary };
        with_stdout(|out| match self.format {
            TableFormat::Text => Ok(stats.write_text(out, &context.zone, style)?),
            TableFormat::Json => Ok(stats.write_json(out)?),
            TableFormat::Csv => Ok(stats.write_csv(out)?),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Parses the values of `-s`, and fails unless each is the same for all tasks of a cgroup.
fn parse_keys(names: &[String]) -> Result<Vec<Key>> {
    let mut keys = Vec::new();
    for name in names.iter().map(|name| name.trim()).filter(|name| !name.is_empty()) {
        let key: Key = name.parse()?;
        if !key.is_cgroup_key() {
            return Err(Error::usage(format!("counters are kept for cgroups, not by '{name}'"))
                .with_remedy("Give -s keys such as workload, pod, image, cgroup or host."));
        }
        if !keys.contains(&key) {
            keys.push(key);
        }
    }
    if keys.is_empty() { Err(Error::usage("-s needs at least one key")) } else { Ok(keys) }
}
