//! `nsrecord report`: adds the samples up by some keys, and prints one table for each event.

use super::input::{InputArgs, QueryContext, RecordingArgs, check_wait_keys};
use super::stdout::{TableFormat, TableFormatArgs, with_stdout};
use crate::error::{Error, Result};
use crate::model::{TimeSpan, UnixNs, WaitState};
use crate::query::{
    self, Aggregated, BusyWaits, Grouping, Key, RowOptions, RowOrder, RowSelection, SortKeys,
    StackDetail, TimeBuckets, TimeWindow,
};
use crate::reader::FrameView;
use crate::reader::Idleness;
use crate::symbols::DebugNeeds;
use crate::view::Style;
use crate::view::report::{self, Columns, Report};
use std::process::ExitCode;

/// The limits of the length of a sparkline. Between them, it takes a quarter of the terminal.
const MIN_TIMELINE_BUCKETS: usize = 10;
const MAX_TIMELINE_BUCKETS: usize = 60;

/// The lines of a terminal that are not rows: comments, titles, totals and the shell's prompt.
const LINES_BESIDE_ROWS: usize = 9;
const MIN_ROWS_ON_TERMINAL: usize = 10;
/// How many rows a terminal gets if each has a call tree.
const ROWS_WITH_TREES: usize = 8;

/// The values of `--order`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Order {
    /// Its weight over the whole window
    Total,
    /// Its highest step, which finds a short spike. This implies --timeline
    Peak,
}

fn parse_percent(text: &str) -> std::result::Result<f64, String> {
    let percent = text.trim().trim_end_matches('%').replace(',', ".").parse().ok();
    percent.filter(|it| (0.0..=100.0).contains(it)).ok_or("write a number from 0 to 100".into())
}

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
    #[command(flatten)]
    output: TableFormatArgs,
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
    /// Show at most this many rows of each event, or with 0 all [default: as many as fit a
    /// terminal, and all in a pipe]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Leave out the rows below this share of their event
    #[arg(long, value_name = "P", value_parser = parse_percent)]
    percent_limit: Option<f64>,
    /// What puts a row first
    #[arg(long, value_enum, ignore_case = true, default_value = "total")]
    order: Order,
    /// Always on; accepted as in perf
    #[arg(long)]
    stdio: bool,
    /// Show an interpreter's own frames too, beside those of Python, Java and JavaScript
    #[arg(long)]
    native: bool,
    #[command(flatten)]
    recordings: RecordingArgs,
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
        if options.call_trees && self.output.format == TableFormat::Csv {
            return Err(Error::usage("CSV cannot hold a call tree")
                .with_remedy("Use --format json, or `export --format folded`."));
        }

        if self.order == Order::Peak && (options.totals || options.call_trees) {
            return Err(Error::usage("only a row's own samples have a peak")
                .with_remedy("Leave out -g and --children, or --order peak."));
        }
        let style = Style::of_stdout();
        let selection = self.row_selection(style);

        let mut context = self.input.and(self.recordings).open()?;
        if self.native {
            context.inputs.set_frame_view(FrameView::Both);
        }
        if self.waits {
            context.take_waits(Idleness::Idle)?;
        }
        let has_timeline = self.timeline || self.order == Order::Peak;
        let buckets = has_timeline.then(|| timeline_buckets(&context, style));
        let needs_stacks = options.totals || options.call_trees;
        if needs_stacks || columns.keys.iter().any(|key| key.is_source_key()) {
            context.inputs.set_debug_needs(DebugNeeds::Lines)?;
        } else if columns.keys.contains(&Key::Address) {
            context.inputs.set_debug_needs(DebugNeeds::Names)?;
        }
        let stack_detail = if needs_stacks { StackDetail::Functions } else { StackDetail::Leaf };
        let mut grouping = Grouping {
            keys: columns.keys.clone(),
            buckets,
            counts_incomplete: self.output.format == TableFormat::Json,
            ..Grouping::new(&[], stack_detail)
        };
        // A step of thinned data would hide a spike.
        let window = TimeSpan::new(context.filter.window.since, context.filter.window.until);
        grouping.has_peaks = has_timeline
            && !self.waits
            && grouping.is_by_workload()
            && context.filter.takes_whole_workloads()
            && !context.filter.resolution(&context.inputs, window).is_zero();
        let scan_busy = || BusyWaits::scan(&context.inputs, &context.filter, &grouping, options);
        let busy_waits = self.waits.then(scan_busy).transpose()?;
        options.tree_base = busy_waits.as_ref().map(|busy| busy.total).filter(|&total| total > 0);
        let (Aggregated { profile, summary }, _) =
            query::aggregate_with_counters(&context.inputs, &context.filter, grouping)?;
        context.warn_of_damage_or_no_match(&summary)?;
        if self.output.format == TableFormat::Csv {
            context.warn_of_losses(&summary);
        }

        let mut tables = query::tabulate(&profile, options);
        for table in &mut tables {
            match &busy_waits {
                Some(busy) if selection.order != RowOrder::Peak => {
                    busy.sort(table, selection.order == RowOrder::Own);
                    RowSelection { order: RowOrder::Total, ..selection }.apply(table);
                }
                _ => selection.apply(table),
            }
        }
        drop(profile);
        let report = Report {
            columns: &columns,
            options,
            buckets,
            summary: &summary,
            tables: &tables,
            busy_waits: busy_waits.as_ref(),
            has_own_limit: self.limit.is_some() || self.percent_limit.is_some(),
            shows_all: self.limit == Some(0),
            is_top_down: self.children,
        };
        with_stdout(|out| match self.output.format {
            TableFormat::Text => Ok(report::write_text(out, &report, &context.zone, style)?),
            TableFormat::Json => Ok(report::write_json(out, &report)?),
            TableFormat::Csv => Ok(report::write_csv(out, &report)?),
        })?;
        Ok(ExitCode::SUCCESS)
    }

    /// Returns the rows to show. Text on a terminal has as many as fit, unless a flag says more.
    fn row_selection(&self, style: Style) -> RowSelection {
        let fitting = rows_that_fit(style).filter(|_| self.output.format == TableFormat::Text);
        let is_shortened =
            fitting.is_some() || (self.output.format == TableFormat::Text && self.limit > Some(0));
        let fitting = fitting.filter(|_| self.percent_limit.is_none());
        let fitting = fitting.map(|rows| if self.call_graph { ROWS_WITH_TREES } else { rows });
        let order = match self.order {
            Order::Peak => RowOrder::Peak,
            Order::Total if is_shortened && self.call_graph && !self.children => RowOrder::Own,
            Order::Total => RowOrder::Total,
        };
        RowSelection {
            order,
            max_rows: self.limit.or(fitting).filter(|&rows| rows > 0),
            min_percent: self.percent_limit.unwrap_or(0.0),
            omits_callers: order == RowOrder::Own && self.limit != Some(0),
        }
    }
}

/// Returns how many rows of a table fit on the screen, if `style` is for a terminal.
pub fn rows_that_fit(style: Style) -> Option<usize> {
    Some(style.height?.saturating_sub(LINES_BESIDE_ROWS).max(MIN_ROWS_ON_TERMINAL))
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
    let mut keys = SortKeys::default();
    let mut samples = false;
    let mut period = false;
    for name in SortKeys::split(lists) {
        match name.to_lowercase().as_str() {
            "sample" | "samples" => samples = true,
            "period" => period = true,
            // perf takes `overhead` as a key. Here that column is always shown.
            "overhead" => {}
            _ => keys.push_named(name)?,
        }
    }
    if keys.is_empty() && !samples && !period {
        return Err(Error::usage("-s needs at least one key"));
    }
    keys.add_address_to_sym();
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
        Some(width) => (width / 4).clamp(MIN_TIMELINE_BUCKETS, MAX_TIMELINE_BUCKETS),
        None => MAX_TIMELINE_BUCKETS,
    };
    TimeBuckets::covering(span, max_count, context.filter.resolution(&context.inputs, span))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sort_keys_come_once_and_sym_brings_the_address() {
        let columns = parse_columns(&["overhead, sym,,comm".into(), "sym,period".into()]).unwrap();
        let keys = [Key::Sym, Key::Comm, Key::Address][..].into();
        assert_eq!(columns, Columns { keys, samples: false, period: true });
        assert!(parse_columns(&["overhead".into()]).is_err());
    }
}
