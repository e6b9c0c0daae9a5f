//! The kubelet's log directories, whose names give a pod's names under any runtime.

use super::files::{HostRoot, RuntimeDir, with_defaults};
use super::labels::fill;
use crate::model::ContainerMetadata;
use std::path::PathBuf;

const DEFAULT_LOG_ROOTS: [&str; 1] = ["/var/log"];
/// The kubelet cuts the name of a link to this length, which shortens the id at its end.
const MAX_LINK_NAME_BYTES: usize = 255;

/// The reader of the kubelet's log directories.
pub struct Kubelet {
    log_roots: Vec<PathBuf>,
}

/// Returns the part before the id of `POD_NAMESPACE_CONTAINER-ID.log`, if it is this container's.
fn names_in_link<'a>(dir: &RuntimeDir, link: &'a str, id: &str, pod_uid: &str) -> Option<&'a str> {
    let (names, link_id) = link.strip_suffix(".log")?.rsplit_once('-')?;
    // What is left of a cut id counts if it is long, or if the link leads to this pod.
    let leads_to_pod =
        || dir.link_target(link).is_some_and(|target| target.contains(&format!("_{pod_uid}/")));
    let is_cut_id = link.len() == MAX_LINK_NAME_BYTES
        && id.starts_with(link_id)
        && (link_id.len() >= 12 || (link_id.len() >= 4 && leads_to_pod()));
    (link_id == id || is_cut_id).then_some(names)
}

/// Splits a name at its underscores, if it has exactly two.
fn split_in_three(name: &str) -> Option<[&str; 3]> {
    name.split('_').collect::<Vec<_>>().try_into().ok()
}

impl Kubelet {
    /// Creates a reader that tries `given_roots` and `/var/log`.
    pub fn new(given_roots: &[PathBuf]) -> Self {
        Self { log_roots: with_defaults(given_roots, &DEFAULT_LOG_ROOTS) }
    }

    /// Returns whether a kubelet has made its directories on the host.
    pub fn is_present(&self, host: &HostRoot) -> bool {
        host.dirs(&self.log_roots, "pods").next().is_some()
    }

    /// Fills in the names of a container in the pod `pod_uid`, or at least those of the pod.
    pub fn fill(&self, host: &HostRoot, pod_uid: &str, container: &mut ContainerMetadata) {
        // The link is made only after the container has started.
        if let Some(names) = self.find_link(host, &container.id, pod_uid)
            && let Some([pod, namespace, name]) = split_in_three(&names)
        {
            fill(&mut container.pod, pod);
            fill(&mut container.pod_namespace, namespace);
            fill(&mut container.name, name);
        } else if let Some(dir_name) = self.find_pod_dir(host, pod_uid)
            && let Some([namespace, pod, _uid]) = split_in_three(&dir_name)
        {
            fill(&mut container.pod, pod);
            fill(&mut container.pod_namespace, namespace);
        }
    }

    /// Returns `POD_NAMESPACE_CONTAINER` from the container's link in `containers`.
    fn find_link(&self, host: &HostRoot, id: &str, pod_uid: &str) -> Option<String> {
        host.dirs(&self.log_roots, "containers").find_map(|dir| {
            dir.names()
                .iter()
                .find_map(|link| names_in_link(&dir, link, id, pod_uid))
                .map(String::from)
        })
    }

    /// Returns the name of the pod's directory in `pods`, which is `NAMESPACE_POD_UID`.
    fn find_pod_dir(&self, host: &HostRoot, pod_uid: &str) -> Option<String> {
        let mut names = host.dirs(&self.log_roots, "pods").flat_map(|pods| pods.names());
        names.find(|name| name.rsplit('_').next() == Some(pod_uid))
    }
}
