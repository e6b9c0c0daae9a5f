//! Docker: `DATA_ROOT/containers/ID/config.v2.json`.

use super::Runtime;
use super::files::{HostRoot, with_defaults};
use super::labels::{Labels, apply_labels, fill};
use crate::model::ContainerMetadata;
use serde::Deserialize;
use std::path::PathBuf;

const DEFAULT_DATA_ROOTS: [&str; 2] = ["/var/lib/docker", "/var/snap/docker/common/var-lib-docker"];
const ROOTLESS_CONTAINERS_DIR: &str = ".local/share/docker/containers";

#[derive(Deserialize)]
struct DaemonFile {
    #[serde(rename = "data-root")]
    data_root: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerFile {
    name: String,
    #[serde(default)]
    config: ContainerConfig,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ContainerConfig {
    image: String,
    labels: Option<Labels>,
}

/// The reader of Docker's files.
pub struct Docker {
    data_roots: Vec<PathBuf>,
}

impl Docker {
    /// Creates a reader that tries `given_roots`, the root in `daemon.json` and the usual ones.
    pub fn new(host: &HostRoot, given_roots: &[PathBuf]) -> Self {
        let mut data_roots = given_roots.to_vec();
        if let Some(daemon) = host.read_json::<DaemonFile>("etc/docker/daemon.json") {
            data_roots.push(daemon.data_root);
        }
        Self { data_roots: with_defaults(&data_roots, &DEFAULT_DATA_ROOTS) }
    }
}

impl Runtime for Docker {
    fn name(&self) -> &'static str {
        "docker"
    }

    fn title(&self) -> &'static str {
        "Docker"
    }

    fn is_present(&self, host: &HostRoot) -> bool {
        host.dirs(&self.data_roots, "containers").next().is_some()
    }

    fn fill_by_id(
        &self,
        host: &HostRoot,
        cgroup_path: &str,
        container: &mut ContainerMetadata,
    ) -> bool {
        let rootless_dir = host.dir_in_home(cgroup_path, ROOTLESS_CONTAINERS_DIR);
        let mut dirs = host.dirs(&self.data_roots, "containers").chain(rootless_dir);
        let path = format!("{}/config.v2.json", container.id);
        let Some(file) = dirs.find_map(|dir| dir.read_json::<ContainerFile>(&path)) else {
            return false;
        };
        apply_labels(container, file.config.labels.unwrap_or_default());
        fill(&mut container.name, file.name.trim_start_matches('/'));
        fill(&mut container.image, &file.config.image);
        true
    }
}
