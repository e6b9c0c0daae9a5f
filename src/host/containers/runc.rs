//! Plain runc: `ROOT/NAME/state.json`, which exists only while the container does.

use super::files::{HostRoot, RuntimeDir, with_defaults};
use super::{BundleFile, BundleSource, Runtime};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::PathBuf;

const DEFAULT_ROOTS: [&str; 1] = ["/run/runc"];

#[derive(Deserialize)]
struct StateFile {
    /// The cgroup's directory for each v1 controller, and under an empty key for v2.
    cgroup_paths: BTreeMap<String, String>,
    #[serde(default)]
    config: StateConfig,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StateConfig {
    /// Each is `KEY=VALUE`.
    labels: Option<Vec<String>>,
}

/// Returns the path in the hierarchy of `perf_event`, given runc's directory for each controller.
fn perf_cgroup_path(dirs: &BTreeMap<String, String>) -> Option<String> {
    let below_mounts = dirs.get("perf_event").or(dirs.get(""))?.strip_prefix("/sys/fs/cgroup")?;
    let is_pure_v2 = dirs.len() == 1;
    if is_pure_v2 {
        return Some(below_mounts.into());
    }
    let (_hierarchy, path) = below_mounts.get(1..)?.split_once('/')?;
    Some(format!("/{path}"))
}

/// The reader of runc's files.
pub struct Runc {
    roots: Vec<PathBuf>,
}

impl Runc {
    /// Creates a reader that tries `given_roots` and the usual root.
    pub fn new(given_roots: &[PathBuf]) -> Self {
        Self { roots: with_defaults(given_roots, &DEFAULT_ROOTS) }
    }
}

impl Runtime for Runc {
    fn name(&self) -> &'static str {
        "runc"
    }

    fn title(&self) -> &'static str {
        "runc"
    }

    fn is_present(&self, host: &HostRoot) -> bool {
        !self.parent_dirs(host).is_empty()
    }

    fn bundles(&self) -> Option<&dyn BundleSource> {
        Some(self)
    }
}

impl BundleSource for Runc {
    fn parent_dirs(&self, host: &HostRoot) -> Vec<RuntimeDir> {
        host.dirs(&self.roots, "").collect()
    }

    fn file_name(&self) -> &'static str {
        "state.json"
    }

    fn read(&self, dir: &RuntimeDir, file: &str) -> Option<BundleFile> {
        let state: StateFile = dir.read_json(file)?;
        let labels = state.config.labels.iter().flatten().filter_map(|label| label.split_once('='));
        Some(BundleFile {
            cgroup_path: perf_cgroup_path(&state.cgroup_paths)?,
            labels: labels.map(|(key, value)| (key.into(), value.into())).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path_of(dirs: &[[&str; 2]]) -> String {
        let entry =
            |&[controller, dir]: &[&str; 2]| (controller.into(), format!("/sys/fs/cgroup{dir}"));
        perf_cgroup_path(&dirs.iter().map(entry).collect()).unwrap()
    }

    #[test]
    fn the_cgroup_is_found_on_v2_hybrid_and_v1() {
        assert_eq!(path_of(&[["", "/unified/web"]]), "/unified/web");
        assert_eq!(path_of(&[["", "/unified/web"], ["cpu", "/cpu/other"]]), "/web");
        assert_eq!(path_of(&[["", "/unified/other"], ["perf_event", "/perf_event/web"]]), "/web");
    }
}
