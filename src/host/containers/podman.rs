//! Podman: the lists of containers/storage, `GRAPH_ROOT/DRIVER-containers/containers.json`.

use super::Runtime;
use super::files::{HostRoot, RuntimeDir, with_defaults};
use super::labels::fill;
use crate::model::ContainerMetadata;
use serde::Deserialize;
use std::path::PathBuf;

const DEFAULT_GRAPH_ROOTS: [&str; 1] = ["/var/lib/containers/storage"];
const DRIVER_DIRS: [&str; 3] = ["overlay-containers", "vfs-containers", "btrfs-containers"];
const ROOTLESS_CONTAINERS_DIR: &str = ".local/share/containers/storage/overlay-containers";
/// Containers that were started with `--rm` are in the first.
const LIST_FILES: [&str; 2] = ["volatile-containers.json", "containers.json"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListEntry {
    id: String,
    names: Vec<String>,
    /// An [`EntryMetadata`], as JSON in a string.
    metadata: String,
}

#[derive(Deserialize)]
struct EntryMetadata {
    #[serde(rename = "image-name")]
    image: String,
}

/// The reader of Podman's files.
pub struct Podman {
    graph_roots: Vec<PathBuf>,
}

impl Podman {
    /// Creates a reader that tries `given_roots` and the usual graph root.
    pub fn new(given_roots: &[PathBuf]) -> Self {
        Self { graph_roots: with_defaults(given_roots, &DEFAULT_GRAPH_ROOTS) }
    }
}

fn find_entry(dir: &RuntimeDir, id: &str) -> Option<ListEntry> {
    let lists = LIST_FILES.into_iter().filter_map(|file| dir.read_json::<Vec<ListEntry>>(file));
    lists.flatten().find(|entry| entry.id == id)
}

impl Runtime for Podman {
    fn name(&self) -> &'static str {
        "podman"
    }

    fn title(&self) -> &'static str {
        "Podman"
    }

    fn is_present(&self, host: &HostRoot) -> bool {
        host.dirs(&self.graph_roots, DRIVER_DIRS[0]).next().is_some()
    }

    fn fill_by_id(
        &self,
        host: &HostRoot,
        cgroup_path: &str,
        container: &mut ContainerMetadata,
    ) -> bool {
        let system_dirs =
            DRIVER_DIRS.into_iter().flat_map(|name| host.dirs(&self.graph_roots, name));
        let mut dirs = system_dirs.chain(host.dir_in_home(cgroup_path, ROOTLESS_CONTAINERS_DIR));
        let Some(entry) = dirs.find_map(|dir| find_entry(&dir, &container.id)) else {
            return false;
        };
        let Some(name) = entry.names.first() else { return false };
        fill(&mut container.name, name);
        if let Ok(metadata) = serde_json::from_str::<EntryMetadata>(&entry.metadata) {
            fill(&mut container.image, &metadata.image);
        }
        true
    }
}
