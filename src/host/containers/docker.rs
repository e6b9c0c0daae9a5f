//! Docker: `DATA_ROOT/containers/ID/config.v2.json`.
//!
//! With `userns-remap`, the data root is a subdirectory `UID.GID` of the configured one.

use super::files::{HostRoot, RuntimeDir, with_defaults};
use super::labels::{self, Labels, PodKeys, fill, store_labels};
use super::{ContainerCgroup, Runtime, homes};
use crate::model::ContainerMetadata;
use serde::Deserialize;
use std::path::PathBuf;

const DEFAULT_DATA_ROOTS: [&str; 2] = ["/var/lib/docker", "/var/snap/docker/common/var-lib-docker"];
const ROOTLESS_DATA_ROOT: &str = ".local/share/docker";
const ROOTLESS_DAEMON_FILE: &str = ".config/docker/daemon.json";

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

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StateFile {
    state: ContainerState,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerState {
    running: bool,
    exit_code: u8,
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
        if let Some(daemon) = host.root().read_json::<DaemonFile>("etc/docker/daemon.json") {
            data_roots.push(daemon.data_root);
        }
        Self { data_roots: with_defaults(&data_roots, &DEFAULT_DATA_ROOTS) }
    }
}

/// Returns the directories of containers in a data root, with and without `userns-remap`.
fn container_dirs(root: RuntimeDir) -> Vec<RuntimeDir> {
    let is_id = |text: &str| text.parse::<u32>().is_ok();
    let mut paths = vec![String::from("containers")];
    for name in root.names() {
        if name.split_once('.').is_some_and(|(uid, gid)| is_id(uid) && is_id(gid)) {
            paths.push(format!("{name}/containers"));
        }
    }
    paths.iter().filter_map(|path| root.subdir(path)).collect()
}

/// Returns the data roots of the rootless daemon of the user `uid`.
fn rootless_roots(host: &HostRoot, uid: u32) -> Vec<RuntimeDir> {
    let mut roots = Vec::new();
    for user in homes::find_user(host, uid) {
        if let Some(daemon) = user.home.read_json::<DaemonFile>(ROOTLESS_DAEMON_FILE) {
            roots.extend(host.root().subdir(daemon.data_root));
        }
        roots.extend(user.home.subdir(ROOTLESS_DATA_ROOT));
    }
    roots
}

/// Returns whether the kubelet has made the container `name`, and so has written its own labels
/// over the image's. It names them `k8s_CONTAINER_POD_NAMESPACE_UID_ATTEMPT`.
fn is_kubelets(name: &str, labels: &Labels, cgroup: ContainerCgroup<'_>) -> bool {
    // Being in a pod's cgroup is not enough, since a Docker daemon inside a pod has its there too.
    let labelled_uid = labels::value(labels, PodKeys::KUBELET.uid);
    name.starts_with("k8s_") || cgroup.parsed.pod_uid.as_deref() == Some(labelled_uid)
}

impl Runtime for Docker {
    fn name(&self) -> &'static str {
        "docker"
    }

    fn title(&self) -> &'static str {
        "Docker"
    }

    fn is_present(&self, host: &HostRoot) -> bool {
        host.dirs(&self.data_roots, "").flat_map(container_dirs).next().is_some()
    }

    fn exit_status(&self, host: &HostRoot, id: &str) -> Option<u8> {
        let mut dirs = host.dirs(&self.data_roots, "").flat_map(container_dirs);
        let path = format!("{id}/config.v2.json");
        let state = dirs.find_map(|dir| dir.read_json::<StateFile>(&path))?.state;
        (!state.running).then_some(state.exit_code)
    }

    fn fill_by_id(
        &self,
        host: &HostRoot,
        cgroup: ContainerCgroup<'_>,
        container: &mut ContainerMetadata,
    ) -> bool {
        let owner = homes::slice_owner(cgroup.path);
        let rootless = owner.into_iter().flat_map(|uid| rootless_roots(host, uid));
        let mut dirs = host.dirs(&self.data_roots, "").chain(rootless).flat_map(container_dirs);
        let path = format!("{}/config.v2.json", container.id);
        let Some(file) = dirs.find_map(|dir| dir.read_json::<ContainerFile>(&path)) else {
            return false;
        };
        let name = file.name.trim_start_matches('/');
        let labels = file.config.labels.unwrap_or_default();
        if is_kubelets(name, &labels, cgroup) {
            PodKeys::KUBELET.fill(container, &labels, false);
        }
        store_labels(container, labels);
        fill(&mut container.name, name);
        fill(&mut container.image, &file.config.image);
        true
    }
}
