//! What all reading commands share: the flags for inputs and filters, and the warnings about them.
//!
//! [`InputArgs::open`] turns the flags into a [`QueryContext`].

use super::filters::FilterArgs;
use super::no_match;
use crate::error::{Error, Result};
use crate::query::{Filter, Key, Source};
use crate::reader::{Idleness, Inputs, ScanSummary};
use crate::symbols::DebugDirs;
use crate::view::{Zone, losses};
use std::path::{Path, PathBuf};

const DEFAULT_FILE: &str = "out.bin";
const DEFAULT_STORE: &str = "/var/lib/nsrecord";

/// The flags that say which files to read, and which of their samples.
#[derive(clap::Args, Debug)]
pub struct InputArgs {
    /// A recording, a store's folder, a perf.data or - for standard input. Repeatable [default:
    /// out.bin, else /var/lib/nsrecord]
    #[arg(short = 'i', long = "input", visible_alias = "dir", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// A folder with unstripped binaries or debug files, which give the names and source lines
    /// that the recording lacks, by build id. Repeatable
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    #[command(flatten)]
    pub filters: FilterArgs,
}

// Recordings as plain arguments. This is no doc comment, because clap would print it.
#[derive(clap::Args, Debug)]
pub struct RecordingArgs {
    /// Recordings to read, as with -i
    #[arg(value_name = "RECORDING")]
    recordings: Vec<PathBuf>,
}

/// Returns the file or the store that is read when none is named.
pub fn default_path() -> PathBuf {
    let uses_store = !Path::new(DEFAULT_FILE).exists() && Path::new(DEFAULT_STORE).exists();
    if uses_store { DEFAULT_STORE } else { DEFAULT_FILE }.into()
}

/// Returns whether an argument that could be a workload's name is a recording's path instead.
fn is_recording_path(argument: &str) -> bool {
    let path = Path::new(argument);
    let has_extension = argument.ends_with(".bin") || argument.ends_with(".data");
    let is_store = || crate::store::list_recordings(path).is_ok_and(|files| !files.is_empty());
    argument == "-" || (has_extension && path.exists()) || is_store()
}

impl InputArgs {
    /// Adds the recordings that were given as plain arguments.
    pub fn and(mut self, plain: RecordingArgs) -> Self {
        self.paths.extend(plain.recordings);
        self
    }

    /// Moves those of a command's plain `arguments` that are recordings to its inputs.
    pub fn take_recordings(&mut self, arguments: &mut Vec<String>) {
        self.paths.extend(arguments.extract_if(.., |it| is_recording_path(it)).map(PathBuf::from));
    }

    /// Returns the paths that were given, without a default.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Opens the files that were given, or else the default file or store.
    pub fn open(&self) -> Result<QueryContext> {
        let inputs = match &self.paths[..] {
            [] => Inputs::open(&[default_path()])?,
            paths => Inputs::open(paths)?,
        };
        self.with_inputs(inputs)
    }

    /// Applies the flags other than `-i` to inputs that are open already.
    pub fn with_inputs(&self, mut inputs: Inputs) -> Result<QueryContext> {
        if !self.debug_dir.is_empty() {
            inputs.set_debug_dirs(DebugDirs::new(self.debug_dir.clone())?);
        }
        inputs.set_shows_progress(true);
        let zone = Zone::local();
        let filter = self.filters.to_filter(&inputs, &zone)?;
        Ok(QueryContext { inputs, filter, zone })
    }
}

/// What a reading command works with: the open inputs, the filter, and the reader's time zone.
pub struct QueryContext {
    pub inputs: Inputs,
    pub filter: Filter,
    pub zone: Zone,
}

impl QueryContext {
    /// Makes the filter take the waits that are no more idle than `up_to`, instead of samples.
    pub fn take_waits(&mut self, up_to: Idleness) -> Result<()> {
        if self.filter.cpus.is_some() {
            return Err(Error::usage("a wait belongs to no CPU").with_remedy("Leave out --cpu."));
        }
        self.filter.source = Source::Waits { up_to };
        Ok(())
    }

    /// Fails if the filter has CPUs, events or functions, which the command's `results` lack.
    pub fn refuse_sample_filters(&self, results: &str) -> Result<()> {
        if !self.filter.frames.is_empty() {
            return Err(Error::usage(format!("{results} belong to no function and to no binary"))
                .with_remedy("Leave out --sym and --dso."));
        }
        if self.filter.cpus.is_some() || !self.filter.events.is_empty() {
            return Err(Error::usage(format!("{results} belong to no CPU and to no event"))
                .with_remedy("Leave out --cpu and --event."));
        }
        Ok(())
    }

    /// Warns of damage, and explains it if filters were given and no sample matched them.
    pub fn warn_of_damage_or_no_match(&self, summary: &ScanSummary) -> Result<()> {
        self.warn_of_damage(summary);
        let has_filter = self.filter.is_selective() || self.filter.window.is_bounded();
        if self.filter.takes_waits()
            && summary.events.is_empty()
            && summary.segments > 0
            && self.filter.events.is_empty()
        {
            log::warn!("this recording has no waits; record with --waits");
        } else if has_filter && summary.samples() == 0 {
            log::warn!("{}", no_match::explain(self, "no sample matches", None)?);
        }
        Ok(())
    }

    /// Warns of files that are damaged or unfinished.
    pub fn warn_of_damage(&self, summary: &ScanSummary) {
        for warning in losses::damage_warnings(summary) {
            log::warn!("{warning}");
        }
        for input in self.inputs.files() {
            // A store always has an open file, and shows each crash as a gap.
            if !input.is_in_store() && summary.unfinished_files.contains(&input.name) {
                log::warn!("{}", losses::unfinished_warning(&input.name));
            }
        }
    }

    /// Warns of losses, gaps and notices. This is for output that has no place of its own for them.
    pub fn warn_of_losses(&self, summary: &ScanSummary) {
        for warning in losses::warnings(summary, &self.zone) {
            log::warn!("{warning}");
        }
    }
}

/// Fails if one of `keys` is for waits, unless the command `has_waits`.
pub fn check_wait_keys(keys: &[Key], has_waits: bool) -> Result<()> {
    match keys.iter().find(|key| key.is_wait_key() && !has_waits) {
        Some(key) => Err(Error::usage(format!("only waits have the key '{}'", key.name()))
            .with_remedy("Add --waits.")),
        None => Ok(()),
    }
}
