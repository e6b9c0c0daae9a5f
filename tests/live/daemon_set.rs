//! The Kubernetes manifest, and the container that it describes.

use crate::common::*;
use crate::live::*;
use serde_json::json;

live_tests! {
    the_manifest_is_valid: [Root, Slow],
    its_container_names_its_neighbours: [Root, Program("podman"), Program("runc")],
}

const MANIFEST: &str = include_str!("../../packaging/daemonset.yaml");

fn the_manifest_is_valid() {
    let dir = TestDir::new();
    let bin = dir.pip_install("kubernetes-validate");
    dir.run(&format!("{bin}/kubernetes-validate --strict $PROJECT/packaging/daemonset.yaml"));
}

/// Returns the items of the manifest's list `key: [...]`.
fn manifest_list(key: &str) -> Vec<&'static str> {
    let (_, rest) = MANIFEST.split_once(&format!("{key}: [")).unwrap();
    let (items, _) = rest.split_once(']').unwrap();
    items.split(',').map(|item| item.trim().trim_matches('"')).collect()
}

/// Returns the command that runs the recorder under Podman as the manifest would under Kubernetes.
///
/// The arguments and capabilities are read from the manifest, so that the two cannot drift apart.
fn recorder_container_command(cgroup: &Cgroup) -> String {
    assert_contains(
        MANIFEST,
        &[
            "hostPID: true",
            "readOnlyRootFilesystem: true",
            "mountPath: /host",
            "mountPropagation: HostToContainer",
            "mountPath: /var/lib/nsrecord",
        ],
    );
    let capabilities = manifest_list("add").join(",");
    let args = manifest_list("args").join(" ").replace("$(NODE_NAME)", "node-7");
    let path = &cgroup.path;
    // With `-G`, stacks are copied only of the test's own workloads.
    format!(
        "{PODMAN} run --name agent --rm --network none --pull never \
             --ulimit nofile=4096 --ulimit nproc=1024 --cgroup-parent {path}/libpod_parent \
             --pid host --cgroupns private --read-only --cap-drop all --cap-add {capabilities} \
             --security-opt no-new-privileges --security-opt seccomp=unconfined \
             --security-opt apparmor=unconfined \
             -v /:/host:ro,rslave -v $PWD/store:/var/lib/nsrecord \
             localhost/nsrecord /usr/bin/nsrecord {args} -G {path} -F 499 --runc-root $PWD/runc"
    )
}

fn its_container_names_its_neighbours() {
    let sandbox = RuntimeSandbox::new();
    let dir = &sandbox.dir;
    sandbox.run(&format!(
        "mkdir agent store
         install -Ds $(which nsrecord) agent/usr/bin/nsrecord
         ldd $(which nsrecord) | grep -o '/[^ ]*' | xargs cp -L --parents -t agent
         tar -cC agent . | {PODMAN} import -q - localhost/nsrecord"
    ));
    let mut older =
        sandbox.spawn(&sandbox.runc_command("older", "root", "/workload pause nested 200"));
    older.wait_for_pause();
    let command = recorder_container_command(&sandbox.cgroup);
    let _recorder = sandbox.spawn(&format!("exec {command} 2>agent.log"));
    wait_until("it records", || {
        let log = dir.try_run("cat agent.log").stdout;
        assert!(!log.to_lowercase().contains("error"), "{log}");
        dir.try_run("nsrecord info -i store").status == 0
    });
    older.finish();
    sandbox.run(&sandbox.runc_command("newer", "root", "/workload nested 200"));
    sandbox.run(&format!("{PODMAN} stop agent"));

    let rows = dir.rows("host,container,sym", "-i store");
    assert!(rows["node-7|older|burn_cycles"] > 50, "{rows:?}");
    assert!(rows["node-7|newer|burn_cycles"] > 50, "{rows:?}");
    let stacks = dir.stacks("-i store --container newer");
    assert!(stacks.keys().any(|stack| passes_through(stack, &["_start", "recurse", "burn"])));
    assert_eq!(dir.info("-i store")["notices"], json!([]));
}
