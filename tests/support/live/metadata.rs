//! Files like those in which container runtimes describe their containers.

use crate::common::TestDir;
use serde_json::json;

/// Returns a container id of 64 hexadecimal digits. Each `seed` has its own first digits.
pub fn container_id(seed: u32) -> String {
    format!("{:08x}", seed.wrapping_add(1).wrapping_mul(0x9e37_79b9)).repeat(8)
}

/// Writes Docker's description of a container, for a recorder that has `--host-root host`.
///
/// The arguments and the environment hold `hunter2`, which no recording may contain.
pub fn write_docker_config(dir: &TestDir, id: &str, name: &str) {
    let config = json!({
        "Name": format!("/{name}"),
        "Args": ["--key=hunter2"],
        "Config": {"Image": "shop/web:1.4", "Env": ["KEY=hunter2"], "Labels": {"tier": "front"}},
    });
    dir.write(&format!("host/var/lib/docker/containers/{id}/config.v2.json"), config.to_string());
}
