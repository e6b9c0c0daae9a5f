//! The commands that read recordings.

use crate::error::Result;
use crate::query::{self, Findings, Inputs, Key, Tabulator, Visitor};
use crate::view::dump::{DumpFormat, Dumper};
use crate::view::info::Survey;
use crate::view::report::{Columns, Report};
use crate::view::{self, Style, TableFormat, Zone};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const DEFAULT_FILE: &str = "out.bin";
const DEFAULT_STORE: &str = "/var/lib/nsrecord";

#[derive(clap::Args, Debug)]
pub struct InputArguments {
    /// A recording, a store's folder or - for standard input. Repeatable [default: out.bin, else /var/lib/nsrecord]
    #[arg(short = 'i', long = "input", value_name = "PATH")]
    inputs: Vec<PathBuf>,
}

/// Open inputs.
pub struct Reading {
    pub inputs: Inputs,
    pub zone: Zone,
}

impl InputArguments {
    pub fn open(mut self) -> Result<Reading> {
        if self.inputs.is_empty() {
            let uses_store = !Path::new(DEFAULT_FILE).exists() && Path::new(DEFAULT_STORE).exists();
            self.inputs.push(if uses_store { DEFAULT_STORE } else { DEFAULT_FILE }.into());
        }
        Ok(Reading { inputs: Inputs::open(&self.inputs)?, zone: Zone::local() })
    }
}

impl Reading {
    /// Runs a pass, and warns of damage.
    pub fn scan(&self, visitor: &mut impl Visitor) -> Result<Findings> {
        let findings = query::scan(&self.inputs, visitor)?;
        view::damage_warnings(&findings).iter().for_each(|warning| log::warn!("{warning}"));
        // A store always has an open file, and has a gap for each crash.
        for input in
            self.inputs.files.iter().filter(|input| input.store.is_none() && findings.unfinished.contains(&input.name))
        {
            log::warn!("{}", view::unfinished_warning(&input.name));
        }
        Ok(findings)
    }

    /// For output that has no place of its own for losses and gaps.
    pub fn warn_of_missing(&self, findings: &Findings) {
        view::missing_lines(findings, &self.zone, 3).iter().for_each(|line| log::warn!("{line}"));
    }
}

pub fn with_stdout(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<ExitCode> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    write(&mut out)?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn keys_help() -> String {
    let keys = Key::ALL
        .iter()
        .map(|key| (key.name(), key.meaning()))
        .chain([("sample", "Adds the column of sample counts"), ("period", "Adds the column of summed periods")]);
    format!("Sort keys:{}", keys.map(|(name, meaning)| format!("\n  {name:<14}{meaning}")).collect::<String>())
}

#[derive(clap::Args, Debug)]
#[command(after_help = keys_help())]
pub struct ReportArguments {
    /// The keys to group by, with commas
    #[arg(short = 's', long = "sort", value_name = "KEYS", default_value = "cgroup,comm,dso")]
    keys: Vec<String>,
    #[arg(long, value_enum, default_value = "text")]
    format: TableFormat,
    /// Add the column of sample counts, as the key `sample` does
    #[arg(short = 'n', long)]
    show_nr_samples: bool,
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
        let reading = self.input.open()?;
        let mut tabulator = Tabulator::new(&columns.keys);
        let findings = reading.scan(&mut tabulator)?;
        if self.format == TableFormat::Csv {
            reading.warn_of_missing(&findings);
        }
        let tables = tabulator.finish(findings.events.len());
        with_stdout(|out| {
            Report { columns: &columns, findings: &findings, tables: &tables, zone: &reading.zone }.write(
                out,
                self.format,
                Style::of_stdout(),
            )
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
                .scan(&mut Dumper::new(out, self.format, &reading.zone))
                .map(|findings| reading.warn_of_missing(&findings))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum InfoFormat {
    Text,
    Json,
}

#[derive(clap::Args, Debug)]
pub struct InfoArguments {
    /// Exit with status 1 if a file is damaged or cut
    #[arg(long)]
    verify: bool,
    #[arg(long, value_enum, default_value = "text")]
    format: InfoFormat,
    #[command(flatten)]
    input: InputArguments,
}

impl InfoArguments {
    pub fn run(self) -> Result<ExitCode> {
        let reading = self.input.open()?;
        let mut survey = Survey::default();
        let findings = reading.scan(&mut survey)?;
        with_stdout(|out| {
            if self.format == InfoFormat::Json {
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
