//! `nsrecord report`: adds the samples up by some keys, and prints one table for each event.

use super::input::{InputArgs, QueryContext, check_wait_keys};
use super::stdout::{TableFormat, with_stdout};
use crate::error::{Error, Result};
use crate::model::{TimeSpan, UnixNs, WaitState};
use crate::query::{
    self, Aggregated, BusyWaits, Grouping, Key, RowOptions, StackDetail, TimeBuckets, TimeWindow,
};
use crate::reader::FrameView;
use crate::reader::Idleness;
use crate::symbols::DebugNeeds;
use crate::view::Style;
use crate::view::report::{self, Columns, Report};
use std::process::ExitCode;

/// The limits of the length of a sparkline. Between them, it takes a third of the terminal.
const MIN_TIMELINE_BUCKETS: usize = 10;
const MAX_TIMELINE_BUCKETS: usize = 60;

/// The flags of `nsrecord report`.
#[derive(clap::Args, Debug)]
#[command(after_help = keys_help())]
pub struct ReportArgs {
    /// The keys to group by, with commas
    #[arg(short = 's', long = "sort", value_name = "KEYS", default_value = "workload,comm,sym")]
    #[arg(default_value_if("waits", "true", "workload,comm,state,sym"))]
    keys: Vec<String>,
    /// Show where threads waited, instead of where they ran. This also sorts by state
    #[arg(long, visible_alias = "off-cpu")]
    waits: bool,
    #[arg(long, value_enum, default_value = "text")]
    format: TableFormat,
    /// Add the column of sample counts, as the key `sample` does
    #[arg(short = 'n', long)]
    show_nr_samples: bool,
    /// Give each row a sparkline, and the time of its peak
    #[arg(long)]
    timeline: bool,
    /// Add each function's total, which includes what it called
    #[arg(long, conflicts_with = "timeline", overrides_with = "no_children")]
    children: bool,
    /// Show only each function's own share, which is the default
    #[arg(long)]
    no_children: bool,
    /// Show who called each row's function and what it called. This implies --children
    #[arg(short = 'g', long, conflicts_with = "timeline")]
    call_graph: bool,
    /// Always on; accepted as in perf
    #[arg(long)]
    stdio: bool,
    /// Show an interpreter's own frames too, beside those of Python, Java and JavaScript
    #[arg(long)]
    native: bool,
    #[command(flatten)]
    input: InputArgs,
}

impl ReportArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let columns = parse_columns(&self.keys)?;
        let columns = Columns { samples: columns.samples || self.show_nr_samples, ..columns };
        check_wait_keys(&columns.keys, self.waits)?;
        let mut options = RowOptions {
            tree_base: None,
            totals: self.children || (self.call_graph && !self.no_children),
            call_trees: self.call_graph,
        };
        if options.call_trees && self.format == TableFormat::Csv {
            return Err(Error::usage("CSV cannot hold a call tree")
                .with_remedy("Use --format json, or `export --format folded`."));
        }

        let mut context = self.input.open()?;
        if self.native {
            context.inputs.set_frame_view(FrameView::Both);
        }
        if self.waits {
            context.take_waits(Idleness::Idle)?;
        }
        let style = Style::of_stdout();
        let buckets = self.timeline.then(|| timeline_buckets(&context, style));
        let needs_stacks = options.totals || options.call_trees;
        if needs_stacks || columns.keys.iter().any(|key| key.is_source_key()) {
            context.inputs.set_debug_needs(DebugNeeds::Lines)?;
        } else if columns.keys.contains(&Key::Address) {
            context.inputs.set_debug_needs(DebugNeeds::Names)?;
        }
        let stack_detail = if needs_stacks { StackDetail::Functions } else { StackDetail::Leaf };
        let grouping = Grouping { keys: columns.keys.clone(), stack_detail, buckets };
        let scan_busy = || BusyWaits::scan(&context.inputs, &context.filter, &grouping, options);
        let busy_waits = self.waits.then(scan_busy).transpose()?;
        options.tree_base = busy_waits.as_ref().map(|busy| busy.total).filter(|&total| total > 0);
        let (Aggregated { profile, summary }, _) =
            query::aggregate_with_counters(&context.inputs, &context.filter, grouping)?;
        context.warn_of_damage_or_no_match(&summary)?;
        if self.format == TableFormat::Csv {
            context.warn_of_losses(&summary);
        }

        let mut tables = query::tabulate(&profile, options);
        if let (Some(busy), Some(table)) = (&busy_waits, tables.first_mut()) {
            busy.sort(table);
        }
        drop(profile);
        let report = Report {
            columns: &columns,
            options,
            buckets,
            summary: &summary,
            tables: &tables,
            busy_waits: busy_waits.as_ref(),
        };
        with_stdout(|out| match self.format {
            TableFormat::Text => Ok(report::write_text(out, &report, &context.zone, style)?),
            TableFormat::Json => Ok(report::write_json(out, &report)?),
            TableFormat::Csv => Ok(report::write_csv(out, &report)?),
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Returns the list of sort keys at the end of `--help`.
fn keys_help() -> String {
    let line = |name: &str, meaning: &str| format!("\n  {name:<14}{meaning}");
    let mut help = String::from("Sort keys:");
    for key in Key::ALL {
        help += &line(key.name(), key.meaning());
    }
    help += &line("sample", "Adds the column of sample counts");
    help += &line("period", "Adds the column of summed periods");
    help += "\n\nWhat a thread waits for in each state:";
    for state in (WaitState::RUNNABLE.0..=WaitState::SLEEP.0).map(WaitState) {
        help += &line(state.label(), state.describe());
    }
    help
}

/// Parses the values of `-s`, each of which is a list with commas.
fn parse_columns(lists: &[String]) -> Result<Columns> {
    let mut keys = Vec::new();
    let mut samples = false;
    let mut period = false;
    for name in lists.iter().flat_map(|list| list.split(',')).map(str::trim) {
        match name {
            "sample" | "samples" => samples = true,
            "period" => period = true,
            // perf takes `overhead` as a key. Here that column is always shown.
            "overhead" | "" => {}
            _ => {
                let key: Key = name.parse()?;
                if !keys.contains(&key) {
                    keys.push(key);
                }
            }
        }
    }
    if keys.is_empty() && !samples && !period {
        return Err(Error::usage("-s needs at least one key"));
    }
    // Without the address, all code that has no name would be one row.
    if keys.contains(&Key::Sym) && !keys.contains(&Key::Address) {
        keys.push(Key::Address);
    }
    Ok(Columns { keys, samples, period })
}

/// Returns the time axis for `--timeline`. If nothing was recorded in the window, it has one step,
/// at an end of the window.
pub fn timeline_buckets(context: &QueryContext, style: Style) -> TimeBuckets {
    let window = context.filter.window;
    let recorded = context.filter.span_of(&context.inputs).and_then(|span| window.clip(span));
    let span = recorded.unwrap_or(TimeSpan::at(match window {
        TimeWindow { since: UnixNs::MIN, until: UnixNs::MAX } => UnixNs(0),
        TimeWindow { since: UnixNs::MIN, until } => until,
        TimeWindow { since, .. } => since,
    }));
    let max_count = match style.width {
        Some(width) => (width / 3).clamp(MIN_TIMELINE_BUCKETS, MAX_TIMELINE_BUCKETS),
        None => MAX_TIMELINE_BUCKETS,
    };
    TimeBuckets::covering(span, max_count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sort_keys_come_once_and_sym_brings_the_address() {
        let columns = parse_columns(&["overhead, sym,,comm".into(), "sym,period".into()]).unwrap();
        let keys = vec![Key::Sym, Key::Comm, Key::Address];
        assert_eq!(columns, Columns { keys, samples: false, period: true });
        assert!(parse_columns(&["overhead".into()]).is_err());
    }
}
