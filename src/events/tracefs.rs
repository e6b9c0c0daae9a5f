//! Finding tracepoints, whether or not tracefs is mounted.

use crate::error::{Result, ResultExt};
use crate::sys;
use crate::util::text;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

/// What is needed to open a tracepoint and to decode its payloads.
pub struct Tracepoint {
    pub id: u64,
    /// The text of its `format` file.
    pub format: String,
}

/// The `events` directory of the host's tracefs, or of a private mount of it.
pub struct Tracefs {
    events_dir: PathBuf,
    _private_mount: Option<OwnedFd>,
}

impl Tracefs {
    /// Opens `/sys/kernel/tracing`, or else mounts a tracefs that no other process sees.
    pub fn open() -> Result<Self> {
        // The path under debugfs is left alone, because looking at it mounts something.
        let mounted = Path::new("/sys/kernel/tracing/events");
        if fs::read_dir(mounted).ok_or_debug("cannot list /sys/kernel/tracing/events").is_some() {
            return Ok(Self { events_dir: mounted.into(), _private_mount: None });
        }
        let mount = sys::mount_detached(c"tracefs")
            .context("cannot read tracepoints from /sys/kernel/tracing, nor from a private tracefs")
            .map_err(|error| {
                error.with_remedy(
                    "Run as root. Or mount tracefs there, and give nsrecord CAP_DAC_READ_SEARCH.",
                )
            })?;
        Ok(Self { events_dir: sys::fd_path(&mount).join("events"), _private_mount: Some(mount) })
    }

    /// Returns every `group:name` that matches `pattern`, which has a glob on each side of a colon.
    pub fn matching_names(&self, pattern: &str) -> Vec<String> {
        let Some((group_pattern, name_pattern)) = pattern.split_once(':') else {
            return Vec::new();
        };
        let mut names = Vec::new();
        for group in matching_subdirs(&self.events_dir, group_pattern) {
            for name in matching_subdirs(&self.events_dir.join(&group), name_pattern) {
                names.push(format!("{group}:{name}"));
            }
        }
        names
    }

    /// Reads the tracepoint `group:name`. Returns `None` for ftrace's internal events, which have
    /// no id and cannot be recorded.
    pub fn load(&self, name: &str) -> Result<Option<Tracepoint>> {
        let dir = self.events_dir.join(name.replacen(':', "/", 1));
        if !dir.join("id").exists() {
            return Ok(None);
        }
        let read = |file: &str| {
            fs::read_to_string(dir.join(file))
                .context(format_args!("cannot read the {file} of {name}"))
        };
        let id =
            read("id")?.trim().parse().context(format_args!("cannot read the id of {name}"))?;
        Ok(Some(Tracepoint { id, format: read("format")? }))
    }
}

/// Returns the sorted names of the directories in `dir` that match a glob.
fn matching_subdirs(dir: &Path, pattern: &str) -> Vec<String> {
    let Some(entries) =
        fs::read_dir(dir).ok_or_debug(format_args!("cannot list {}", dir.display()))
    else {
        return Vec::new();
    };
    let mut names: Vec<String> = entries
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| text::glob_matches(pattern, name))
        .collect();
    names.sort();
    names
}
