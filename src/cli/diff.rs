//! `nsrecord diff`: compares two windows, images, containers, hosts or files.

use super::filters::FilterArgs;
use super::input::{InputArgs, QueryContext, check_wait_keys};
use super::no_match;
use super::report::rows_that_fit;
use super::stdout::{TableFormat, TableFormatArgs, with_stdout};
use crate::error::{Error, Result};
use crate::query::diff::{self, Side};
use crate::query::{Grouping, Key, SortKeys, StackDetail};
use crate::reader::{Idleness, Inputs};
use crate::symbols::DebugNeeds;
use crate::view::Style;
use crate::view::diff::Diff;
use clap::{CommandFactory, Parser};
use std::path::Path;
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  nsrecord diff --container cart image=shop/cart:1.0 image=shop/cart:1.1
  nsrecord diff time=14:00,14:05 time=14:05,14:10
  nsrecord diff old.bin new.bin -o change.svg

A side's cores are its CPU time over the time in which it existed. The filters apply to both sides.
`nsrecord report --help` lists the sort keys.";

/// The flags of `nsrecord diff`.
#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct DiffArgs {
    /// What to compare with: a recording, or FILTER=VALUE with the name of any filter
    base: String,
    /// What may have changed, in the same form
    new: String,
    /// The keys to group by, with commas
    #[arg(short = 's', long = "sort", value_name = "KEYS", default_value = "sym")]
    #[arg(default_value_if("waits", "true", "state,sym"))]
    keys: Vec<String>,
    /// Compare where threads waited, instead of where they ran
    #[arg(long, visible_alias = "off-cpu")]
    waits: bool,
    /// Also compare the threads that waited for work
    #[arg(long, requires = "waits")]
    idle: bool,
    /// Compare each function's total, which includes what it called
    #[arg(long)]
    children: bool,
    /// Show at most this many rows, or with 0 all [default: as many as fit a terminal]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Draw a flame graph of the new side, red where it grew and blue where it shrank
    #[cfg(feature = "export")]
    #[arg(short = 'o', long = "output", value_name = "FILE.svg")]
    flame_graph: Option<std::path::PathBuf>,
    #[command(flatten)]
    output: TableFormatArgs,
    #[command(flatten)]
    input: InputArgs,
}

/// The one filter of a side, for clap to parse.
#[derive(Parser)]
struct SideArgs {
    #[command(flatten)]
    filters: FilterArgs,
}

/// Returns the filter that a side spells, or `None` if it is a path.
fn parse_side(side: &str) -> Result<Option<FilterArgs>> {
    let Some((name, value)) = side.split_once('=').filter(|_| !Path::new(side).exists()) else {
        return Ok(None);
    };
    let name = name.trim().to_lowercase();
    let command = SideArgs::command();
    let known: Vec<&str> = command.get_arguments().filter_map(|flag| flag.get_long()).collect();
    if !known.contains(&&*name) {
        return Err(Error::usage(format!("'{side}' is no recording, and '{name}' is no filter"))
            .with_remedy(format!("The filters are: {}.", known.join(", "))));
    }
    match SideArgs::try_parse_from(["diff".into(), format!("--{name}={value}")]) {
        Ok(parsed) => Ok(Some(parsed.filters)),
        Err(error) => {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            Err(Error::usage(format!("'{side}' is no valid side: {}", cause.unwrap_or_default())))
        }
    }
}

impl DiffArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let mut keys = SortKeys::parse(&self.keys)?;
        keys.add_address_to_sym();
        if keys.is_empty() {
            return Err(Error::usage("-s needs at least one key"));
        }
        check_wait_keys(&keys, self.waits)?;
        let contexts = [self.open_side(&self.base)?, self.open_side(&self.new)?];
        #[cfg(feature = "export")]
        if let Some(path) = &self.flame_graph {
            return self.draw(&contexts, &keys, path);
        }

        let stack_detail = if self.children { StackDetail::Functions } else { StackDetail::Leaf };
        let mut grouping = Grouping {
            keys: keys.clone(),
            joins_jit_code: true,
            ..Grouping::new(&[], stack_detail)
        };
        grouping.keys.push(Key::Workload);
        let [base, new] = self.scan_sides(&contexts, &grouping)?;
        let tables = diff::compare([&base, &new], keys.len(), self.children);
        if tables.is_empty() {
            return Err(no_common_event());
        }
        let style = Style::of_stdout();
        let format = self.output.format;
        if format == TableFormat::Csv {
            contexts[0].warn_of_losses(&base.summary);
            contexts[1].warn_of_losses(&new.summary);
        }
        let fitting = rows_that_fit(style).filter(|_| format == TableFormat::Text);
        let view = Diff {
            keys: &keys,
            sides: [&base, &new],
            labels: [&self.base, &self.new],
            tables: &tables,
            max_rows: self.limit.or(fitting).filter(|&rows| rows > 0),
        };
        with_stdout(|out| match format {
            TableFormat::Text => Ok(view.write_text(out, &contexts[0].zone, style)?),
            TableFormat::Json => Ok(view.write_json(out)?),
            TableFormat::Csv => Ok(view.write_csv(out)?),
        })?;
        Ok(ExitCode::SUCCESS)
    }

    /// Opens the inputs of a side, with both the ordinary filters and its own.
    fn open_side(&self, side: &str) -> Result<QueryContext> {
        let mut context = match parse_side(side)? {
            None => self.input.with_inputs(Inputs::open(&[side.into()])?)?,
            Some(_)
                if self.input.paths().iter().any(|path| {
                    !path.is_file() && !path.is_dir() && (path.exists() || path == Path::new("-"))
                }) =>
            {
                return Err(Error::usage(
                    "diff reads its input twice, and a pipe can be read once",
                )
                .with_remedy("Save it to a file first."));
            }
            Some(filters) => {
                let mut context = self.input.open()?;
                let own = filters.to_filter(&context.inputs, &context.zone)?;
                context.filter.narrow_to(own)?;
                context
            }
        };
        context.inputs.set_debug_needs(DebugNeeds::Lines)?;
        if self.waits {
            context.take_waits(if self.idle { Idleness::Idle } else { Idleness::Sleep })?;
        }
        Ok(context)
    }

    /// Reads both sides, and fails if one of them never existed.
    fn scan_sides(&self, contexts: &[QueryContext; 2], grouping: &Grouping) -> Result<[Side; 2]> {
        let scan = |context: &QueryContext, label: &str| {
            let side = Side::scan(&context.inputs, &context.filter, grouping.clone())?;
            context.warn_of_damage(&side.summary);
            if self.waits && side.summary.segments > 0 && !side.summary.has_waits {
                return Err(Error::new(format!("'{label}' has no waits"))
                    .with_remedy("Record with --waits."));
            }
            if side.duration().is_zero() {
                return Err(Error::new(no_match::explain(
                    context,
                    &format!("nothing matches '{label}'"),
                    None,
                )?));
            }
            Ok(side)
        };
        Ok([scan(&contexts[0], &self.base)?, scan(&contexts[1], &self.new)?])
    }

    /// Writes the differential flame graph, whose roots are those of `keys` that describe a task.
    #[cfg(feature = "export")]
    fn draw(&self, contexts: &[QueryContext; 2], keys: &[Key], path: &Path) -> Result<ExitCode> {
        use crate::export::{AtomicFile, write_differential_flame_graph};
        if path.extension().is_some_and(|extension| !extension.eq_ignore_ascii_case("svg")) {
            return Err(Error::usage("diff draws an SVG file").with_remedy(
                "Give -o a name that ends in .svg. For a table, use --format and >.",
            ));
        }
        let roots: Vec<Key> = keys.iter().copied().filter(|key| key.can_be_root()).collect();
        let [base, new] =
            self.scan_sides(contexts, &Grouping::new(&roots, StackDetail::ByBinary))?;
        for (context, side) in contexts.iter().zip([&base, &new]) {
            super::export::refuse_to_overwrite_input(context, path)?;
            context.warn_of_losses(&side.summary);
        }
        let mut common =
            new.summary.events.iter().filter(|it| base.profile.events().contains(&it.name));
        let event = common
            .clone()
            .find(|event| event.is_clock)
            .or(common.next())
            .ok_or_else(no_common_event)?;
        let mut file = AtomicFile::create(path)?;
        write_differential_flame_graph([&base, &new], [&self.base, &self.new], event, &mut file)?;
        file.commit()?;
        log::info!("drew the change to {}", path.display());
        Ok(ExitCode::SUCCESS)
    }
}

fn no_common_event() -> Error {
    Error::new("the two sides have no event in common")
        .with_remedy("`nsrecord info` lists the events of a recording.")
}
