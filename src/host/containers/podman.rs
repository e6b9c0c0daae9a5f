//! Podman: the lists of containers/storage, `ROOT/DRIVER-containers/containers.json`.
//!
//! Its labels are only in its database, which cannot be read without taking Podman's lock. So the
//! annotations in a container's bundle are stored in their place.

use super::containerd::OciConfig;
use super::files::{HostRoot, RuntimeDir};
use super::labels::{fill, store_labels};
use super::{ContainerCgroup, Runtime, homes, storage};
use crate::model::ContainerMetadata;
use serde::Deserialize;
use std::path::PathBuf;

/// The first has the containers that were started with `--rm`. With `transient_store` it has all,
/// and is in the run root.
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
    given_roots: Vec<PathBuf>,
}

impl Podman {
    /// Creates a reader that tries `given_roots` and those of containers/storage.
    pub fn new(given_roots: &[PathBuf]) -> Self {
        Self { given_roots: given_roots.into() }
    }
}

fn find_entry(dir: &RuntimeDir, id: &str) -> Option<ListEntry> {
    let lists = LIST_FILES.into_iter().filter_map(|file| dir.read_json::<Vec<ListEntry>>(file));
    lists.flatten().find(|entry| entry.id == id)
}

/// Fills in the container if one of `dirs` lists it, and returns whether one does.
fn fill_from(dirs: &[RuntimeDir], container: &mut ContainerMetadata) -> bool {
    let Some(entry) = dirs.iter().find_map(|dir| find_entry(dir, &container.id)) else {
        return false;
    };
    let Some(name) = entry.names.first() else { return false };
    fill(&mut container.name, name);
    if let Ok(metadata) = serde_json::from_str::<EntryMetadata>(&entry.metadata) {
        fill(&mut container.image, &metadata.image);
    }
    let bundle = format!("{}/userdata/config.json", container.id);
    if let Some(config) = dirs.iter().find_map(|dir| dir.read_json::<OciConfig>(&bundle)) {
        store_labels(container, config.annotations.unwrap_or_default());
    }
    true
}

impl Runtime for Podman {
    fn name(&self) -> &'static str {
        "podman"
    }

    fn title(&self) -> &'static str {
        "Podman"
    }

    fn is_present(&self, host: &HostRoot) -> bool {
        !storage::graph_dirs(host, &self.given_roots).is_empty()
    }

    fn exit_status(&self, host: &HostRoot, id: &str) -> Option<u8> {
        // conmon writes it.
        host.root().read_text(&format!("run/libpod/exits/{id}"))?.trim().parse().ok()
    }

    fn fill_by_id(
        &self,
        host: &HostRoot,
        cgroup: ContainerCgroup<'_>,
        container: &mut ContainerMetadata,
    ) -> bool {
        let mut system_dirs = storage::graph_dirs(host, &self.given_roots);
        system_dirs.extend(storage::run_dirs(host, &[]));
        fill_from(&system_dirs, container)
            || homes::slice_owner(cgroup.path)
                .is_some_and(|uid| fill_from(&storage::rootless_dirs(host, uid), container))
    }
}
