//! `nsrecord export`.

use super::input::InputArguments;
use crate::convert::export::{self, Selection, Staged};
use crate::error::{Error, Result};
use crate::query::Key;
use crate::{text, view};
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// One line for each stack, with its count of samples
    Folded,
    /// An interactive SVG
    Flamegraph,
    /// A compressed profile for pprof, with names and labels
    Pprof,
    /// A perf.data, for perf report and perf script
    Perf,
    /// One row for each sample, in a folder by date and host. Exporting again adds only what is new
    Parquet,
}

#[derive(clap::Args, Debug)]
pub struct ExportArguments {
    #[arg(long, value_enum)]
    format: Format,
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
    roots: Vec<String>,
    #[command(flatten)]
    input: InputArguments,
}

impl ExportArguments {
    pub fn run(self) -> Result<ExitCode> {
        let roots = self
            .roots
            .iter()
            .filter(|name| !name.is_empty())
            .map(|name| name.parse())
            .collect::<Result<Vec<Key>>>()?;
        if let Some(key) = roots.iter().find(|key| key.is_of_code() || **key == Key::Cpu) {
            return Err(Error::usage(format!("stacks cannot be rooted at '{}'", key.name()))
                .remedy("Give -s keys of the task, such as workload, pod, comm or pid."));
        }
        let reading = self.input.open()?;
        reading.refuse_to_overwrite(&self.output)?;
        let selection = Selection { inputs: &reading.inputs, filter: &reading.filter };
        if self.format == Format::Parquet {
            let (findings, added) = export::write_parquet(selection, &self.output)?;
            if findings.segments > 0 && reading.filter.is_selective() {
                reading.warn_of(&findings)?;
            } else {
                reading.warn_of_damage(&findings);
            }
            reading.warn_of_missing(&findings);
            log::info!("added {} to {}", text::counted(added, "sample"), self.output.display());
            return Ok(ExitCode::SUCCESS);
        }
        let mut file = Staged::create(&self.output)?;
        if file.out.get_ref().is_terminal() && self.format != Format::Folded {
            return Err(Error::usage("this format is not for a terminal")
                .remedy("Redirect standard output, or give -o a file."));
        }
        let findings = match self.format {
            Format::Pprof => export::write_pprof(selection, &reading.zone, &mut file)?,
            Format::Perf => export::write_perf(selection, &mut file)?,
            Format::Flamegraph => {
                export::write_flame_graph(selection, &roots, &reading.zone, &mut file)?
            }
            _ => export::write_folded(selection, &roots, &mut file)?,
        };
        reading.warn_of(&findings)?;
        reading.warn_of_missing(&findings);
        if self.format == Format::Flamegraph && findings.samples() == 0 {
            return Err(Error::new("there are no samples to draw"));
        }
        findings
            .events
            .iter()
            .filter_map(view::stacks_hint)
            .take(1)
            .for_each(|hint| log::warn!("{hint}"));
        let is_stream = file.is_stream();
        file.commit()?;
        if !is_stream {
            log::info!(
                "exported {} to {}",
                text::counted(findings.samples(), "sample"),
                self.output.display()
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}
