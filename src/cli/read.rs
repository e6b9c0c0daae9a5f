//! The commands that read recordings.

use super::input::InputArguments;
use crate::error::{Error, Result};
use crate::query::{self, Buckets, Frames, Key, Profile, Tabulator};
use crate::view::containers::Census;
use crate::view::dump::{DumpFormat, Dumper};
use crate::view::info::Survey;
use crate::view::report::{Columns, Report};
use crate::view::{Style, TableFormat};
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

pub fn with_stdout(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<ExitCode> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    write(&mut out)?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn keys_help() -> String {
    let keys = Key::ALL.iter().map(|key| (key.name(), key.meaning())).chain([
        ("sample", "Adds the column of sample counts"),
        ("period", "Adds the column of summed periods"),
    ]);
    format!(
        "Sort keys:{}",
        keys.map(|(name, meaning)| format!("\n  {name:<14}{meaning}")).collect::<String>()
    )
}

#[derive(clap::Args, Debug)]
#[command(after_help = keys_help())]
pub struct ReportArguments {
    /// The keys to group by, with commas
    #[arg(short = 's', long = "sort", value_name = "KEYS", default_value = "workload,comm,sym")]
    keys: Vec<String>,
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
    #[arg(short = 'g', long = "call-graph", conflicts_with = "timeline")]
    trees: bool,
    /// Always on; accepted as in perf
    #[arg(long)]
    stdio: bool,
    #[command(flatten)]
    input: InputArguments,
}

impl ReportArguments {
    pub fn run(self) -> Result<ExitCode> {
        let mut columns = Columns::parse(&self.keys)?;
        columns.samples |= self.show_nr_samples;
        (columns.totals, columns.trees) =
            (self.children || (self.trees && !self.no_children), self.trees);
        if self.trees && self.format == TableFormat::Csv {
            return Err(Error::usage("CSV cannot hold a call tree")
                .remedy("Use --format json, or `export --format folded`."));
        }
        let reading = self.input.open()?;
        let style = Style::of_stdout();
        let span = reading
            .inputs
            .span()
            .and_then(|span| reading.filter.window.clip(span))
            .filter(|_| self.timeline);
        let buckets = span.map(|span| {
            Buckets::over(span, style.width.map_or(60, |width| (width / 3).clamp(10, 60)))
        });
        let (tables, findings) = if columns.totals || columns.trees {
            let mut profile = Profile::new(&columns.keys, Frames::ByAddress);
            let findings = reading.scan(&mut profile)?;
            profile.warn_of_overflow();
            (profile.finish(findings.events.len(), columns.totals, columns.trees), findings)
        } else {
            let mut tabulator = Tabulator::new(&columns.keys, buckets);
            let findings = reading.scan(&mut tabulator)?;
            (tabulator.finish(findings.events.len()), findings)
        };
        if self.format == TableFormat::Csv {
            reading.warn_of_missing(&findings);
        }
        with_stdout(|out| {
            Report {
                columns: &columns,
                findings: &findings,
                tables: &tables,
                buckets,
                zone: &reading.zone,
            }
            .write(out, self.format, style)
        })
    }
}

#[derive(clap::Args, Debug)]
pub struct DumpArguments {
    #[arg(long, value_enum, default_value = "text")]
    format: DumpFormat,
    #[command(flatten)]
    input: InputArguments,
}

impl DumpArguments {
    pub fn run(self) -> Result<ExitCode> {
        let reading = self.input.open()?;
        with_stdout(|out| {
            reading
                .scan(&mut Dumper::new(out, self.format, &reading.filter, &reading.zone))
                .map(|findings| reading.warn_of_missing(&findings))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ReportFormat {
    Text,
    Json,
}

#[derive(clap::Args, Debug)]
pub struct InfoArguments {
    /// Exit with status 1 if a file is damaged or cut
    #[arg(long)]
    verify: bool,
    #[arg(long, value_enum, default_value = "text")]
    format: ReportFormat,
    #[command(flatten)]
    input: InputArguments,
}

impl InfoArguments {
    pub fn run(self) -> Result<ExitCode> {
        let reading = self.input.open()?;
        let mut survey = Survey::default();
        let findings = reading.scan(&mut survey)?;
        with_stdout(|out| {
            if self.format == ReportFormat::Json {
                survey.json(out, &findings)
            } else {
                survey.text(out, &findings, &reading.zone)
            }
        })?;
        Ok(if self.verify && !(findings.damage.is_empty() && findings.torn.is_empty()) {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        })
    }
}

#[derive(clap::Args, Debug)]
pub struct ContainersArguments {
    /// Only those with one of these names, id prefixes, namespace inodes (4026532301, net:4026532301) or cgroup ids (5120, 7/0xf00000d0)
    #[arg(value_name = "WHAT")]
    asked: Vec<String>,
    #[arg(long, value_enum, default_value = "text")]
    format: TableFormat,
    #[command(flatten)]
    input: InputArguments,
}

impl ContainersArguments {
    pub fn run(self) -> Result<ExitCode> {
        let reading = self.input.open()?;
        let mut census = Census::new(&reading.filter, &self.asked);
        let findings = query::scan(&reading.inputs, &reading.filter, &mut census)?;
        reading.warn_of_damage(&findings);
        if census.is_empty() {
            reading.explain_no_match("no container matches", Some(Key::Container))?;
        }
        reading.warn_of_missing(&findings);
        with_stdout(|out| {
            census.write(out, self.format, &findings, &reading.zone, Style::of_stdout())
        })
    }
}
