//! Taking names from a container's labels or annotations, and choosing the labels to store.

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

/// Fills in the names that Kubernetes and nerdctl put in `labels`, and keeps the harmless labels.
pub fn apply_labels(container: &mut ContainerMetadata, labels: Labels) {
    let first =
        |keys: &[&str]| keys.iter().find_map(|&key| labels.get(key)).map_or("", String::as_str);
    fill(&mut container.pod, first(&["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"]));
    fill(
        &mut container.pod_namespace,
        first(&["io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"]),
    );
    fill(
        &mut container.pod_uid,
        first(&["io.kubernetes.cri.sandbox-uid", "io.kubernetes.pod.uid"]),
    );
    fill(
        &mut container.name,
        first(&[
            "io.kubernetes.cri.container-name",
            "io.kubernetes.container.name",
            "nerdctl/name",
        ]),
    );
    if first(&["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"])
        == "sandbox"
    {
        fill(&mut container.name, SANDBOX_NAME);
    }
    fill(
        &mut container.image,
        first(&["io.kubernetes.cri.image-name", "io.kubernetes.cri-o.ImageName"]),
    );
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
        apply_labels(&mut container, labels.map(|[key, value]| (key.into(), value.into())).into());
        let kept: Vec<_> =
            container.labels.iter().map(|label| [&label.key, &label.value]).collect();
        assert_eq!(kept, [["env", "prod"], ["tier", "front"]]);
    }
}
