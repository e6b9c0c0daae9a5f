//! `nsrecord stats`: adds up each workload's counters.

use super::input::{InputArgs, RecordingArgs};
use super::no_match;
use super::report::timeline_buckets;
use super::stdout::{TableFormat, TableFormatArgs, with_stdout};
use crate::error::{Error, Result};
use crate::query::stats::StatsCollector;
use crate::query::{self, SortKeys};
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
    #[command(flatten)]
    output: TableFormatArgs,
    #[command(flatten)]
    recordings: RecordingArgs,
    #[command(flatten)]
    input: InputArgs,
}

impl StatsArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let keys = parse_keys(&self.keys)?;
        let context = self.input.and(self.recordings).open()?;
        context.refuse_sample_filters("counters")?;
        let style = Style::of_stdout();
        let buckets = self.timeline.then(|| timeline_buckets(&context, style));
        let new_collector = || StatsCollector::new(&context.filter, &keys, buckets);
        let (collector, summary) =
            query::scan_in_parallel(&context.inputs, &context.filter, new_collector)?;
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
        if self.output.format == TableFormat::Csv {
            context.warn_of_losses(&summary);
        }
        let stats = Stats { keys: &keys, rows: &rows, buckets, summary: &summary };
        with_stdout(|out| match self.output.format {
            TableFormat::Text => Ok(stats.write_text(out, &context.zone, style)?),
            TableFormat::Json => Ok(stats.write_json(out)?),
            TableFormat::Csv => Ok(stats.write_csv(out)?),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Parses the values of `-s`, and fails unless each is the same for all tasks of a cgroup.
fn parse_keys(names: &[String]) -> Result<SortKeys> {
    let keys = SortKeys::parse(names)?;
    if let Some(key) = keys.iter().find(|key| !key.is_cgroup_key()) {
        return Err(Error::usage(format!(
            "counters are kept for cgroups, not by '{}'",
            key.name()
        ))
        .with_remedy("Give -s keys such as workload, pod, image, cgroup or host."));
    }
    if keys.is_empty() { Err(Error::usage("-s needs at least one key")) } else { Ok(keys) }
}
