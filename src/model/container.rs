//! A container's names, as its runtime's files give them.
//!
//! These types are written to the file as they are, so their fields must keep their order.

use serde::{Deserialize, Serialize};

/// What a runtime's files say about one container. An empty field is unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContainerMetadata {
    /// What runs it, such as `docker`.
    pub runtime: String,
    pub id: String,
    pub name: String,
    pub image: String,
    pub pod: String,
    /// The pod's Kubernetes namespace.
    pub pod_namespace: String,
    pub pod_uid: String,
    pub labels: Vec<Label>,
}

/// One of a container's labels or annotations.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label {
    pub key: String,
    pub value: String,
}

impl ContainerMetadata {
    /// Returns `NAMESPACE/POD/name` for a container in a pod, and `name` for any other.
    pub fn qualify(&self, name: &str) -> String {
        if self.pod.is_empty() {
            name.into()
        } else {
            format!("{}/{}/{name}", self.pod_namespace, self.pod)
        }
    }
}
