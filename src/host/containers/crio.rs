//! CRI-O: `RUN_ROOT/DRIVER-containers/ID/userdata/config.json`, an OCI bundle.

use super::containerd::OciConfig;
use super::files::{HostRoot, RuntimeDir};
use super::labels::{self, Labels, PodKeys, fill, store_labels};
use super::{ContainerCgroup, Runtime, storage};
use crate::model::ContainerMetadata;
use std::path::PathBuf;

/// Where its daemon keeps its socket and its containers' exit statuses.
const DAEMON_DIR: &str = "/run/crio";

/// The reader of CRI-O's files.
pub struct Crio {
    given_roots: Vec<PathBuf>,
}

impl Crio {
    /// Creates a reader that tries `given_roots` and the run root of containers/storage.
    pub fn new(given_roots: &[PathBuf]) -> Self {
        Self { given_roots: given_roots.into() }
    }
}

/// Returns the annotations of the bundle `id`, unless it is Podman's, which shares the directory.
fn read_annotations(dir: &RuntimeDir, id: &str) -> Option<Labels> {
    let config: OciConfig = dir.read_json(&format!("{id}/userdata/config.json"))?;
    let annotations = config.annotations.unwrap_or_default();
    (labels::value(&annotations, "io.container.manager") != "libpod").then_some(annotations)
}

impl Runtime for Crio {
    fn name(&self) -> &'static str {
        "cri-o"
    }

    fn title(&self) -> &'static str {
        "CRI-O"
    }

    fn is_present(&self, host: &HostRoot) -> bool {
        let has_bundle =
            |dir: &RuntimeDir| dir.names().iter().any(|id| read_annotations(dir, id).is_some());
        let dirs = storage::run_dirs(host, &self.given_roots);
        let has_daemon = host.root().subdir(DAEMON_DIR).is_some();
        (has_daemon && !dirs.is_empty()) || dirs.iter().any(has_bundle)
    }

    fn exit_status(&self, host: &HostRoot, id: &str) -> Option<u8> {
        // conmon writes it.
        host.root().read_text(&format!("run/crio/exits/{id}"))?.trim().parse().ok()
    }

    fn fill_by_id(
        &self,
        host: &HostRoot,
        cgroup: ContainerCgroup<'_>,
        container: &mut ContainerMetadata,
    ) -> bool {
        // Elsewhere the bundle can be Podman's, with annotations from the image.
        if cgroup.parsed.runtime != Some(self.name()) && cgroup.parsed.pod_uid.is_none() {
            return false;
        }
        let dirs = storage::run_dirs(host, &self.given_roots);
        let Some(annotations) = dirs.iter().find_map(|dir| read_annotations(dir, &container.id))
        else {
            return false;
        };
        let is_sandbox =
            labels::value(&annotations, "io.kubernetes.cri-o.ContainerType") == "sandbox";
        PodKeys::KUBELET.fill(container, &annotations, is_sandbox);
        fill(&mut container.image, labels::value(&annotations, "io.kubernetes.cri-o.ImageName"));
        store_labels(container, annotations);
        true
    }
}
