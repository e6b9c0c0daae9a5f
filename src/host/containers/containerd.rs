//! containerd: `STATE/io.containerd.runtime.v2.task/NAMESPACE/ID/config.json`, an OCI bundle.

use super::files::{HostRoot, RuntimeDir, with_defaults};
use super::labels::{self, Labels, PodKeys, fill, store_labels};
use super::{BundleFile, BundleSource, ContainerCgroup, Runtime};
use crate::model::ContainerMetadata;
use serde::Deserialize;
use std::path::PathBuf;

const DEFAULT_STATE_DIRS: [&str; 4] = [
    "/run/containerd",
    "/run/k3s/containerd",
    "/run/k0s/containerd",
    "/var/snap/microk8s/common/run/containerd",
];
const TASKS_DIR: &str = "io.containerd.runtime.v2.task";
/// The namespace of containerd in which its CRI plugin keeps the kubelet's containers.
const CRI_NAMESPACE: &str = "k8s.io";

/// The fields that are used of an OCI bundle's `config.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OciConfig {
    pub annotations: Option<Labels>,
    linux: OciLinux,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OciLinux {
    cgroups_path: String,
}

/// Returns the path of a bundle's `cgroupsPath`, which for systemd is `SLICE:PREFIX:NAME`.
fn expand_cgroups_path(cgroups_path: &str) -> String {
    let parts: Vec<&str> = cgroups_path.split(':').collect();
    let [slice, prefix, name] = parts[..] else { return cgroups_path.into() };
    let slice = if slice.is_empty() { "system" } else { slice.trim_end_matches(".slice") };
    // The slice `a-b` is inside the slice `a`, and `-` is the root.
    let mut path = String::new();
    if slice != "-" {
        for end in slice.match_indices('-').map(|(index, _)| index).chain([slice.len()]) {
            path += &format!("/{}.slice", &slice[..end]);
        }
    }
    format!("{path}/{prefix}-{name}.scope")
}

/// The reader of containerd's files.
pub struct Containerd {
    state_dirs: Vec<PathBuf>,
}

impl Containerd {
    /// Creates a reader that tries `given_dirs` and the usual state directories.
    pub fn new(given_dirs: &[PathBuf]) -> Self {
        Self { state_dirs: with_defaults(given_dirs, &DEFAULT_STATE_DIRS) }
    }
}

impl Runtime for Containerd {
    fn name(&self) -> &'static str {
        "containerd"
    }

    fn title(&self) -> &'static str {
        "containerd"
    }

    fn is_present(&self, host: &HostRoot) -> bool {
        host.dirs(&self.state_dirs, TASKS_DIR).next().is_some()
    }

    fn fill_by_id(
        &self,
        host: &HostRoot,
        _cgroup: ContainerCgroup<'_>,
        container: &mut ContainerMetadata,
    ) -> bool {
        let path = format!("{}/{}", container.id, self.file_name());
        for namespace in self.parent_dirs(host) {
            let Some(BundleFile { labels, .. }) = self.read(&namespace, &path) else { continue };
            let value = |key: &str| labels::value(&labels, key);
            if namespace.path().ends_with(CRI_NAMESPACE) {
                let is_sandbox = value("io.kubernetes.cri.container-type") == "sandbox";
                PodKeys::CONTAINERD.fill(container, &labels, is_sandbox);
                fill(&mut container.image, value("io.kubernetes.cri.image-name"));
                fill(&mut container.image, value("io.kubernetes.cri.podsandbox.image-name"));
            }
            // containerd copies no label of an image to the bundle, and nerdctl overwrites this.
            if container.pod.is_empty() {
                fill(&mut container.name, value("nerdctl/name"));
            }
            store_labels(container, labels);
            return true;
        }
        false
    }

    fn bundles(&self) -> Option<&dyn BundleSource> {
        Some(self)
    }
}

impl BundleSource for Containerd {
    /// There is one for each of containerd's namespaces.
    fn parent_dirs(&self, host: &HostRoot) -> Vec<RuntimeDir> {
        let mut dirs = Vec::new();
        for tasks in host.dirs(&self.state_dirs, TASKS_DIR) {
            dirs.extend(tasks.names().into_iter().filter_map(|namespace| tasks.subdir(namespace)));
        }
        dirs
    }

    fn file_name(&self) -> &'static str {
        "config.json"
    }

    fn read(&self, dir: &RuntimeDir, file: &str) -> Option<BundleFile> {
        let config: OciConfig = dir.read_json(file)?;
        Some(BundleFile {
            cgroup_path: expand_cgroups_path(&config.linux.cgroups_path),
            labels: config.annotations.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cgroup_is_found_under_either_driver() {
        assert_eq!(expand_cgroups_path("/default/web"), "/default/web");
        assert_eq!(expand_cgroups_path("a-b.slice:runc:web"), "/a.slice/a-b.slice/runc-web.scope");
        assert_eq!(expand_cgroups_path(":ctr:web"), "/system.slice/ctr-web.scope");
        assert_eq!(expand_cgroups_path("-.slice:ctr:web"), "/ctr-web.scope");
    }
}
