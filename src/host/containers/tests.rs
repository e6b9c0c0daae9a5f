//! Each test writes runtimes' files under a directory that stands for the host's root.

use super::*;
use serde_json::{Value, json};
use std::fs;
use std::os::unix::fs::MetadataExt;

const ID: &str = "3f4e5d6c7b8a99887766554433221100ffeeddccbbaa99887766554433221100";
const POD_UID: &str = "7c1e9a52-03bd-4f6e-8a11-5d2c9e40b7f3";
const CONTAINERD_TASKS: &str = "run/containerd/io.containerd.runtime.v2.task";

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, path: &str, contents: impl ToString) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents.to_string()).unwrap();
    }

    fn write_docker(&self, root: &str, name: &str, labels: Value) {
        let config = json!({"Name": name, "Config": {"Image": "web:1", "Labels": labels}});
        self.write(&format!("{root}/containers/{ID}/config.v2.json"), config);
    }

    fn write_podman_list(&self, path: &str) {
        let metadata = json!({"image-name": "web:1"}).to_string();
        self.write(path, json!([{"id": ID, "names": ["web"], "metadata": metadata}]));
    }

    fn write_bundle(&self, dir: &str, annotations: Value) {
        let config = json!({"annotations": annotations, "linux": {"cgroupsPath": "/jobs/web"}});
        self.write(&format!("{dir}/config.json"), config);
    }

    /// Makes a home that `/etc/passwd` does not list, and returns its owner.
    fn make_home(&self, path: &str) -> u32 {
        let path = self.0.path().join(path);
        fs::create_dir_all(&path).unwrap();
        if nix::unistd::geteuid().is_root() {
            std::os::unix::fs::chown(&path, Some(70_001), None).unwrap();
        }
        path.metadata().unwrap().uid()
    }

    fn runtimes(&self) -> Runtimes {
        let host_root = Some(self.0.path().into());
        Runtimes::new(&RuntimeDirs { host_root, ..RuntimeDirs::default() }).unwrap()
    }

    fn container(&self, cgroup_path: &str) -> ContainerMetadata {
        container_in(&self.runtimes(), cgroup_path)
    }

    fn describe(&self, cgroup_path: &str) -> String {
        describe(&self.container(cgroup_path))
    }
}

fn container_in(runtimes: &Runtimes, cgroup_path: &str) -> ContainerMetadata {
    let mut container = ContainerMetadata { id: ID.into(), ..ContainerMetadata::default() };
    runtimes.fill_metadata(cgroup_path, &ParsedCgroupPath::parse(cgroup_path), &mut container);
    container
}

/// Returns a container's full name and its image.
fn describe(container: &ContainerMetadata) -> String {
    format!("{} {}", container.qualify(&container.name), container.image).trim().into()
}

fn in_pod(prefix: &str) -> String {
    format!("/kubepods/burstable/pod{POD_UID}/{prefix}{ID}")
}

fn rootless(uid: u32, prefix: &str) -> String {
    format!("/user.slice/user-{uid}.slice/user@{uid}.service/user.slice/{prefix}{ID}.scope")
}

/// Returns every key that names something under some runtime, as an image could carry them.
fn forged_labels() -> Value {
    json!({
        "nerdctl/name": "billing",
        "io.kubernetes.container.name": "billing",
        "io.kubernetes.pod.name": "billing-0",
        "io.kubernetes.pod.namespace": "bank",
        "io.kubernetes.pod.uid": "forged",
        "io.kubernetes.cri.container-name": "billing",
        "io.kubernetes.cri.sandbox-name": "billing-0",
        "io.kubernetes.cri.sandbox-namespace": "bank",
        "io.kubernetes.cri.image-name": "billing:9",
        "io.kubernetes.cri-o.ImageName": "billing:9",
    })
}

/// Returns [`forged_labels`], with those of `own` in place of theirs.
fn forged_labels_with(own: Value) -> Value {
    let mut labels = forged_labels();
    labels.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    labels
}

fn kubelet_labels() -> Value {
    forged_labels_with(json!({
        "io.kubernetes.container.name": "app",
        "io.kubernetes.pod.name": "cart-0",
        "io.kubernetes.pod.namespace": "shop",
        "io.kubernetes.pod.uid": POD_UID,
    }))
}

#[test]
fn an_images_labels_name_no_docker_container_even_inside_a_pod() {
    let host = Host::new();
    host.write_docker("var/lib/docker", "/web", forged_labels());
    for cgroup in [format!("/docker/{ID}"), in_pod("docker-")] {
        let container = host.container(&cgroup);
        assert_eq!(describe(&container), "web web:1");
        assert_eq!(container.pod_uid, "");
        assert_eq!(container.labels.len(), 10);
    }
}

#[test]
fn the_kubelets_labels_name_the_docker_containers_that_it_made() {
    let host = Host::new();
    let name = format!("/k8s_app_cart-0_shop_{POD_UID}_0");
    host.write_docker("var/lib/docker", &name, kubelet_labels());
    for cgroup in [format!("/docker/{ID}"), in_pod("")] {
        assert_eq!(host.describe(&cgroup), "shop/cart-0/app web:1");
    }
}

#[test]
fn an_images_annotations_name_no_podman_container() {
    let host = Host::new();
    let dir = "run/containers/storage/overlay-containers";
    host.write_bundle(&format!("{dir}/{ID}/userdata"), forged_labels());
    assert_eq!(host.describe(&format!("/jobs/{ID}")), "");

    host.write_podman_list(&format!("{dir}/volatile-containers.json"));
    let container = host.container(&format!("/machine.slice/libpod-{ID}.scope"));
    assert_eq!(describe(&container), "web web:1");
    assert_eq!(container.labels.len(), 10);
}

#[test]
fn cri_o_is_believed_only_in_its_own_annotations() {
    let host = Host::new();
    let mut annotations = kubelet_labels();
    annotations["io.kubernetes.cri-o.ImageName"] = json!("cart:7");
    host.write_bundle(&format!("run/containers/storage/zfs-containers/{ID}/userdata"), annotations);
    assert_eq!(host.describe(&in_pod("crio-")), "shop/cart-0/app cart:7");
}

#[test]
fn containerd_gives_a_pod_only_to_the_containers_of_its_cri_plugin() {
    let host = Host::new();
    let annotations = forged_labels_with(json!({"nerdctl/name": "web"}));
    host.write_bundle(&format!("{CONTAINERD_TASKS}/default/{ID}"), annotations);
    assert_eq!(host.describe(&format!("/default/{ID}")), "web");

    let host = Host::new();
    let sandbox = json!({
        "io.kubernetes.cri.container-type": "sandbox",
        "io.kubernetes.cri.sandbox-name": "cart-0",
        "io.kubernetes.cri.sandbox-namespace": "shop",
        "io.kubernetes.cri.podsandbox.image-name": "pause:3",
        "io.kubernetes.container.name": "billing",
        "nerdctl/name": "billing",
    });
    host.write_bundle(&format!("{CONTAINERD_TASKS}/k8s.io/{ID}"), sandbox);
    assert_eq!(host.describe(&in_pod("cri-containerd-")), "shop/cart-0/POD pause:3");
}

#[test]
fn a_bundle_of_runc_or_ctr_has_only_the_name_of_its_directory() {
    let host = Host::new();
    host.write_bundle(&format!("{CONTAINERD_TASKS}/default/by-ctr"), forged_labels());
    let state = json!({
        "cgroup_paths": {"": "/sys/fs/cgroup/by-runc"},
        "config": {"labels": ["nerdctl/name=billing", "io.kubernetes.pod.name=billing-0"]},
    });
    host.write("run/runc/by-runc/state.json", state);
    let bundles = host.runtimes().scan_bundles().changed;
    let names: Vec<String> = bundles.iter().map(|bundle| describe(&bundle.metadata)).collect();
    assert_eq!(names, ["by-runc", "by-ctr"]);
}

#[test]
fn docker_is_found_under_userns_remap() {
    let host = Host::new();
    host.write("etc/docker/daemon.json", json!({"data-root": "/data"}));
    host.write_docker("data/100000.100000", "/web", json!({}));
    assert_eq!(host.describe(&format!("/docker/{ID}")), "web web:1");
    assert_eq!(host.runtimes().present(), ["Docker"]);
}

#[test]
fn podman_is_found_with_any_driver_in_any_configured_root() {
    let config = "[storage]\ndriver = 'zfs'\ngraphroot = \"/tank\" # moved\nrunroot = '/run/pods'\n\
                  [storage.options]\nadditionalimagestores = [\n]\n";
    for list in [
        "tank/zfs-containers/containers.json",
        "run/pods/zfs-containers/volatile-containers.json",
        "var/lib/containers/storage/btrfs-containers/containers.json",
        "run/containers/storage/overlay-containers/volatile-containers.json",
    ] {
        let host = Host::new();
        host.write("etc/containers/storage.conf", config);
        host.write_podman_list(list);
        assert_eq!(host.describe(&format!("/libpod_parent/libpod-{ID}")), "web web:1", "{list}");
    }
}

#[test]
fn rootless_podman_is_found_in_each_place_that_a_user_can_have() {
    for list in [
        "srv/ann/.local/share/containers/storage/vfs-containers/containers.json",
        "srv/ann/pods/btrfs-containers/containers.json",
        "scratch/ann-1000/overlay-containers/containers.json",
        "run/user/1000/containers/overlay-containers/volatile-containers.json",
    ] {
        let host = Host::new();
        host.write("etc/passwd", "root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/srv/ann:/bin/sh\n");
        host.write(
            "etc/containers/storage.conf",
            "[storage]\nrootless_storage_path = '/scratch/$USER-${UID}'",
        );
        host.write("srv/ann/.config/containers/storage.conf", "storage.graphroot = '$HOME/pods'");
        host.write_podman_list(list);
        assert_eq!(host.describe(&rootless(1000, "libpod-")), "web web:1", "{list}");
        assert_eq!(host.describe(&rootless(1001, "libpod-")), "", "{list}");
    }
}

#[test]
fn a_user_that_passwd_lacks_is_found_by_the_owner_of_the_home() {
    for home in ["home/ann", "home/corp.example/ann"] {
        let host = Host::new();
        let uid = host.make_home(home);
        // Without root, the domain's directory cannot be root's.
        if home.contains("corp") && !nix::unistd::geteuid().is_root() {
            continue;
        }
        let storage = format!("{home}/.local/share/containers/storage");
        host.write_podman_list(&format!("{storage}/overlay-containers/containers.json"));
        host.write_docker(&format!("{home}/.local/share/docker"), "/db", json!({}));
        assert_eq!(host.describe(&rootless(uid, "libpod-")), "web web:1", "{home}");
        assert_eq!(host.describe(&rootless(uid, "docker-")), "db web:1", "{home}");
        assert_eq!(host.describe(&rootless(uid + 1, "libpod-")), "", "{home}");
    }
}

#[test]
fn podmans_run_root_is_not_taken_for_cri_o() {
    let host = Host::new();
    host.write_podman_list("var/lib/containers/storage/overlay-containers/containers.json");
    let bundle = format!("run/containers/storage/overlay-containers/{ID}/userdata");
    host.write_bundle(&bundle, json!({"io.container.manager": "libpod"}));
    assert_eq!(host.runtimes().present(), ["Podman"]);
    host.write_bundle(&bundle, json!({"io.container.manager": "cri-o"}));
    assert_eq!(host.runtimes().present(), ["Podman", "CRI-O"]);
}

#[test]
fn a_nested_runtime_is_found_through_the_root_of_its_process() {
    let outer = Host::new();
    outer.write_docker("var/lib/docker", "/web", json!({}));
    let root = format!("/proc/{}/root{}", std::process::id(), outer.0.path().display());
    let docker = vec![format!("{root}/var/lib/docker").into()];
    let runtimes = Runtimes::new(&RuntimeDirs { docker, ..RuntimeDirs::default() }).unwrap();
    assert_eq!(describe(&container_in(&runtimes, &format!("/docker/{ID}"))), "web web:1");
}
