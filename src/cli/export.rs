//! `nsrecord export`: writes the selected samples as a page, as a cut or in another tool's format.

use super::input::{InputArgs, QueryContext, RecordingArgs, check_wait_keys};
use crate::error::{Error, Result};
use crate::export::{self, AtomicFile, Query};
use crate::query::{Key, SortKeys};
use crate::reader::{FrameView, Idleness, ScanSummary};
use crate::symbols::DebugNeeds;
use crate::util::units;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum ExportFormat {
    /// .html: one page with findings, a timeline and a flame graph, for any browser
    Html,
    /// .bin: a cut, which is a recording of only what the filters select
    #[value(aliases = ["cut", "bin"])]
    Nsrecord,
    /// .folded: one line for each stack, with its count of samples, or its period if periods differ
    Folded,
    /// .svg: an interactive flame graph
    #[value(alias = "svg")]
    Flamegraph,
    /// .pb.gz: a compressed profile for pprof, with names and labels
    Pprof,
    /// .data: a perf.data, for perf report and perf script
    Perf,
    /// One row for each sample, in a folder by date and host. Exporting again adds only what is new
    Parquet,
}

impl ExportFormat {
    /// Returns the format that the end of a file's name stands for.
    fn of_path(path: &Path) -> Result<Self> {
        let name = path.to_string_lossy().to_lowercase();
        let endings = [
            (".html", Self::Html),
            (".htm", Self::Html),
            (".bin", Self::Nsrecord),
            (".svg", Self::Flamegraph),
            (".pb.gz", Self::Pprof),
            (".pprof", Self::Pprof),
            (".folded", Self::Folded),
            (".data", Self::Perf),
        ];
        let known = endings.into_iter().find(|(ending, _)| name.ends_with(ending));
        known.map(|(_, format)| format).ok_or_else(|| {
            Error::usage(format!("the name '{}' tells no format", path.display())).with_remedy(
                "End it in .html, .bin, .svg, .pb.gz, .folded or .data, or give --format.",
            )
        })
    }
}

/// The flags of `nsrecord export`.
#[derive(clap::Args, Debug)]
pub struct ExportArgs {
    /// What to write [default: by the end of the name after -o]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<ExportFormat>,
    /// The file to write, - for standard output, or Parquet's folder
    #[arg(short = 'o', long, value_name = "PATH")]
    output: PathBuf,
    /// The sort keys whose values are the roots of folded stacks and flame graphs
    #[arg(
        short = 's',
        long = "sort",
        value_name = "KEYS",
        value_delimiter = ',',
        default_value = "workload,comm"
    )]
    #[arg(default_value_if("waits", "true", "workload,comm,state"))]
    roots: Vec<String>,
    /// Write where threads waited, instead of where they ran. This also roots stacks at the state
    #[arg(long, visible_alias = "off-cpu")]
    waits: bool,
    /// Also draw the threads that waited for work, which a flame graph of waits leaves out
    #[arg(long, requires = "waits")]
    idle: bool,
    /// Show an interpreter's own frames too, beside those of Python, Java and JavaScript
    #[arg(long)]
    native: bool,
    #[command(flatten)]
    recordings: RecordingArgs,
    #[command(flatten)]
    input: InputArgs,
}

impl ExportArgs {
    /// Runs the command.
    pub fn run(self) -> Result<ExitCode> {
        let format = self.format.map_or_else(|| ExportFormat::of_path(&self.output), Ok)?;
        let roots = parse_roots(&self.roots)?;
        check_wait_keys(&roots, self.waits)?;
        let mut context = self.input.and(self.recordings).open()?;
        // An export shows its own.
        context.inputs.set_shows_progress(false);
        context.inputs.set_frame_view(match format {
            // It has only addresses.
            ExportFormat::Perf => FrameView::Native,
            ExportFormat::Nsrecord => FrameView::Copying,
            _ if self.native => FrameView::Both,
            _ => FrameView::Managed,
        });
        match format {
            _ if !self.waits => {}
            ExportFormat::Perf => {
                return Err(Error::usage("a perf.data cannot hold waits")
                    .with_remedy("Export them as folded, flamegraph, pprof or parquet."));
            }
            // These always have both samples and waits.
            ExportFormat::Parquet | ExportFormat::Nsrecord | ExportFormat::Html => {}
            ExportFormat::Flamegraph if !self.idle => context.take_waits(Idleness::Sleep)?,
            _ => context.take_waits(Idleness::Idle)?,
        }
        refuse_to_overwrite_input(&context, &self.output)?;
        match format {
            ExportFormat::Folded
            | ExportFormat::Flamegraph
            | ExportFormat::Pprof
            | ExportFormat::Html
            | ExportFormat::Nsrecord => {
                context.inputs.set_debug_needs(DebugNeeds::Lines)?;
            }
            ExportFormat::Parquet => context.inputs.set_debug_needs(DebugNeeds::Names)?,
            // It has no room for the names of a file's functions.
            ExportFormat::Perf => {}
        }

        let query = Query { inputs: &context.inputs, filter: &context.filter };
        let zone = &context.zone;
        let export = FileExport { context: &context, format, path: &self.output };
        match format {
            ExportFormat::Html => {
                export.run(|out| export::write_html(query, zone, self.waits, out))?
            }
            ExportFormat::Nsrecord => {
                export.run(|out| crate::rewrite::write_cut(query.inputs, query.filter, out))?
            }
            ExportFormat::Folded => export.run(|out| export::write_folded(query, &roots, out))?,
            ExportFormat::Flamegraph => {
                export.run(|out| export::write_flame_graph(query, &roots, zone, out))?
            }
            ExportFormat::Pprof => export.run(|out| export::write_pprof(query, zone, out))?,
            ExportFormat::Perf => export.run(|out| export::write_perf(query, out))?,
            ExportFormat::Parquet => export_parquet(&context, query, &self.output)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Parses the values of `-s`, and fails unless each describes a task.
fn parse_roots(names: &[String]) -> Result<Vec<Key>> {
    let roots = SortKeys::parse(names)?.to_vec();
    if let Some(key) = roots.iter().find(|key| !key.can_be_root()) {
        return Err(Error::usage(format!("stacks cannot be rooted at '{}'", key.name()))
            .with_remedy("Give -s keys of the task, such as workload, pod, comm or pid."));
    }
    Ok(roots)
}

/// Fails if `output` is one of the files that are read.
pub fn refuse_to_overwrite_input(context: &QueryContext, output: &Path) -> Result<()> {
    // An output that does not exist yet is no input.
    let Ok(target) = output.canonicalize() else { return Ok(()) };
    for input in context.inputs.files() {
        if Path::new(&input.name).canonicalize().is_ok_and(|path| path == target) {
            return Err(Error::usage(format!("{} is one of the inputs", output.display()))
                .with_remedy("Give -o another path."));
        }
    }
    Ok(())
}

/// An export in one of the formats that are a single file.
struct FileExport<'a> {
    context: &'a QueryContext,
    format: ExportFormat,
    path: &'a Path,
}

impl FileExport<'_> {
    /// Creates the file, has `write` fill it, and tells the user what it holds and lacks.
    fn run(self, write: impl FnOnce(&mut AtomicFile) -> Result<ScanSummary>) -> Result<()> {
        let mut file = AtomicFile::create(self.path)?;
        if file.is_terminal() && self.format != ExportFormat::Folded {
            return Err(Error::usage("this format is not for a terminal")
                .with_remedy("Redirect standard output, or give -o a file."));
        }
        let summary = write(&mut file)?;
        self.context.warn_of_damage_or_no_match(&summary)?;
        self.context.warn_of_losses(&summary);
        if self.format == ExportFormat::Flamegraph && summary.samples() == 0 {
            return Err(Error::new("there are no samples to draw"));
        }
        if matches!(self.format, ExportFormat::Html | ExportFormat::Nsrecord) {
            if summary.span().is_none() {
                return Err(Error::new(
                    "nothing was recorded in that time, so there is nothing to write",
                ));
            }
            if summary.samples() == 0 && !super::no_match::has_matching_workload(self.context)? {
                return Err(Error::new("no workload matches, so there is nothing to write"));
            }
        }
        if let Some(hint) = summary.events.iter().find_map(crate::view::stacks_hint) {
            log::warn!("{hint}");
        }
        for hint in summary.events.iter().flat_map(crate::view::runtime_hints) {
            log::warn!("{hint}");
        }
        let is_stream = file.is_stream();
        file.commit()?;
        if !is_stream {
            let samples = units::counted(summary.samples(), "sample");
            log::info!("exported {samples} to {}", self.path.display());
        }
        Ok(())
    }
}

fn export_parquet(context: &QueryContext, query: Query<'_>, dir: &Path) -> Result<()> {
    let export::ParquetOutcome { summary, added_rows, added_waits, added_counters } =
        export::write_parquet(query, dir)?;
    // Segments that the directory has already are not read, which is not a filter's fault.
    if summary.segments > 0 && context.filter.is_selective() {
        context.warn_of_damage_or_no_match(&summary)?;
    } else {
        context.warn_of_damage(&summary);
    }
    context.warn_of_losses(&summary);
    log::info!("added {} to {}", units::counted(added_rows, "sample"), dir.display());
    if added_waits + added_counters > 0 {
        let waits = units::counted(added_waits, "wait");
        log::info!("added {waits} and {} of counters", units::counted(added_counters, "row"));
    }
    Ok(())
}
