//! CRI-O: `RUN_ROOT/overlay-containers/ID/userdata/config.json`, an OCI bundle.

use super::Runtime;
use super::containerd::OciConfig;
use super::files::{HostRoot, with_defaults};
use super::labels::apply_labels;
use crate::model::ContainerMetadata;
use std::path::PathBuf;

const DEFAULT_RUN_ROOTS: [&str; 1] = ["/run/containers/storage"];
const CONTAINERS_DIR: &str = "overlay-containers";

/// The reader of CRI-O's files.
pub struct Crio {
    run_roots: Vec<PathBuf>,
}

impl Crio {
    /// Creates a reader that tries `given_roots` and the usual run root.
    pub fn new(given_roots: &[PathBuf]) -> Self {
        Self { run_roots: with_defaults(given_roots, &DEFAULT_RUN_ROOTS) }
    }
}

impl Runtime for Crio {
    fn name(&self) -> &'static str {
        "cri-o"
    }

    fn title(&self) -> &'static str {
        "CRI-O"
    }

    fn is_present(&self, host: &HostRoot) -> bool {
        host.dirs(&self.run_roots, CONTAINERS_DIR).next().is_some()
    }

    fn fill_by_id(
        &self,
        host: &HostRoot,
        _cgroup_path: &str,
        container: &mut ContainerMetadata,
    ) -> bool {
        let path = format!("{}/userdata/config.json", container.id);
        let mut dirs = host.dirs(&self.run_roots, CONTAINERS_DIR);
        let Some(config) = dirs.find_map(|dir| dir.read_json::<OciConfig>(&path)) else {
            return false;
        };
        apply_labels(container, config.annotations.unwrap_or_default());
        true
    }
}
