//! Taking names from a container's labels or annotations, and choosing the labels to store.
//!
//! Runtimes copy an image's labels to its containers, so anybody can choose them. A key therefore
//! names a container only under the runtime that itself overwrites that key, and only if something
//! that no image controls shows that it has: the cgroup, the name or the directory.

use crate::model::{ContainerMetadata, Label};
use std::collections::BTreeMap;

const MAX_NAME_BYTES: usize = 512;
const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 256;
/// Kubernetes' name for the container that holds a pod's namespaces.
const SANDBOX_NAME: &str = "POD";

/// A label with one of these words in its key may hold an environment, arguments or a secret.
const SENSITIVE_WORDS: [&str; 11] = [
    "env",
    "environ",
    "cmd",
    "command",
    "createcommand",
    "args",
    "argv",
    "entrypoint",
    "password",
    "secret",
    "token",
];

/// A container's labels or annotations, by key.
pub type Labels = BTreeMap<String, String>;

/// Sets `field` to `value`, cut to a limit, unless it is set already. So the first source wins.
pub fn fill(field: &mut String, value: &str) {
    if field.is_empty() {
        field.push_str(&value[..value.floor_char_boundary(MAX_NAME_BYTES)]);
    }
}

/// Returns the value of the label `key`, which is empty if there is none.
pub fn value<'a>(labels: &'a Labels, key: &str) -> &'a str {
    labels.get(key).map_or("", String::as_str)
}

/// The keys under which one runtime writes the names of a pod's container.
pub struct PodKeys {
    pub container: &'static str,
    pub pod: &'static str,
    pub namespace: &'static str,
    pub uid: &'static str,
}

impl PodKeys {
    /// The kubelet's labels, which Docker and CRI-O pass on.
    pub const KUBELET: Self = Self {
        container: "io.kubernetes.container.name",
        pod: "io.kubernetes.pod.name",
        namespace: "io.kubernetes.pod.namespace",
        uid: "io.kubernetes.pod.uid",
    };
    /// The annotations of containerd's CRI plugin.
    pub const CONTAINERD: Self = Self {
        container: "io.kubernetes.cri.container-name",
        pod: "io.kubernetes.cri.sandbox-name",
        namespace: "io.kubernetes.cri.sandbox-namespace",
        uid: "io.kubernetes.cri.sandbox-uid",
    };

    /// Fills in the names. The caller must know that Kubernetes has made the container.
    pub fn fill(&self, container: &mut ContainerMetadata, labels: &Labels, is_sandbox: bool) {
        let name = if is_sandbox { SANDBOX_NAME } else { value(labels, self.container) };
        fill(&mut container.name, name);
        fill(&mut container.pod, value(labels, self.pod));
        fill(&mut container.pod_namespace, value(labels, self.namespace));
        fill(&mut container.pod_uid, value(labels, self.uid));
    }
}

/// Keeps the harmless ones of `labels`, unless the container has its labels. They name nothing.
pub fn store_labels(container: &mut ContainerMetadata, labels: Labels) {
    if container.labels.is_empty() {
        let labels = labels.into_iter().map(|(key, value)| Label { key, value });
        container.labels = labels.filter(is_safe_to_store).take(MAX_LABELS).collect();
    }
}

fn is_safe_to_store(Label { key, value }: &Label) -> bool {
    let is_json = value.starts_with(['{', '[']);
    if is_json || key.len() + value.len() > MAX_LABEL_BYTES {
        return false;
    }
    let key = key.to_ascii_lowercase();
    // `env=prod` is a common label, and names a deployment.
    let names_deployment = key.rsplit(['.', '/']).next() == Some("env") && !value.contains('=');
    names_deployment || !key.split(['.', '/', '-', '_']).any(|word| SENSITIVE_WORDS.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_that_could_hold_an_environment_or_arguments_are_dropped() {
        let labels = [
            ["tier", "front"],
            ["env", "prod"],
            ["com.example.env", "KEY=1"],
            ["io.x.Command", "run --key"],
            ["db_password", "x"],
            ["last-applied", "{\"env\":1}"],
            ["long", &"x".repeat(300)],
        ];
        let mut container = ContainerMetadata::default();
        store_labels(&mut container, labels.map(|[key, value]| (key.into(), value.into())).into());
        let kept: Vec<_> =
            container.labels.iter().map(|label| [&label.key, &label.value]).collect();
        assert_eq!(kept, [["env", "prod"], ["tier", "front"]]);
    }
}
