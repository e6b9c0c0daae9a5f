//! Finds tracepoints, whether or not tracefs is mounted.

use crate::error::{Context, Error, Result};
use crate::{sys, text};
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

pub struct Tracepoint {
    pub name: String,
    pub id: u64,
    pub format: String,
}

pub struct Tracefs {
    events: PathBuf,
    _mount: Option<OwnedFd>,
}

impl Tracefs {
    pub fn open() -> Result<Self> {
        // The path under debugfs is left alone, because looking at it mounts something.
        let mounted = Path::new("/sys/kernel/tracing/events");
        if fs::read_dir(mounted).is_ok() {
            return Ok(Self { events: mounted.into(), _mount: None });
        }
        let mount = sys::detached_mount(c"tracefs")
            .context("cannot read tracepoints from /sys/kernel/tracing, nor from a private tracefs")
            .map_err(|error| {
                error.remedy(
                    "Run as root. Or mount tracefs there, and give nsrecord CAP_DAC_READ_SEARCH.",
                )
            })?;
        Ok(Self { events: sys::fd_path(&mount).join("events"), _mount: Some(mount) })
    }

    fn folders(path: &Path) -> Vec<String> {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        let mut names: Vec<String> = entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    /// Every `group:name` that matches the two globs.
    pub fn names(&self, groups: &str, events: &str) -> Vec<String> {
        let matching = |path: &Path, pattern: &str| -> Vec<String> {
            Self::folders(path)
                .into_iter()
                .filter(|name| text::glob_matches(pattern, name))
                .collect()
        };
        let in_group = |group: String| {
            matching(&self.events.join(&group), events)
                .into_iter()
                .map(move |event| format!("{group}:{event}"))
        };
        matching(&self.events, groups).into_iter().flat_map(in_group).collect()
    }

    /// `None` for ftrace's internal events, which have no id and cannot be recorded.
    pub fn load(&self, name: String) -> Result<Option<Tracepoint>, Error> {
        let folder = self.events.join(name.replacen(':', "/", 1));
        if !folder.join("id").exists() {
            return Ok(None);
        }
        let read = |file: &str| {
            fs::read_to_string(folder.join(file))
                .context(format_args!("cannot read the {file} of {name}"))
        };
        let (id, format) = (
            read("id")?.trim().parse().context(format_args!("cannot read the id of {name}"))?,
            read("format")?,
        );
        Ok(Some(Tracepoint { name, id, format }))
    }
}
