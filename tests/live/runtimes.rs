//! Containers of real runtimes, on daemons that the tests start.

use crate::support::*;
use serde_json::{Value, json};

crate::tests![Kernel;
    runc_names_from_before_and_after_the_start: "runc",
    containerd_names_from_before_and_after_the_start: "containerd" "ctr",
    docker_names_from_before_and_after_the_start: "dockerd" "docker",
    podman_names_from_before_and_after_the_start: "podman",
    ten_brief_containers_are_named_in_a_file_read_elsewhere: "runc" "setpriv",
];

/// Mount and network namespaces in which daemons leave nothing on the host, with a root holding `/workload`.
pub struct Lab {
    holder: Running,
    pub top: Cgroup,
    pub scene: Scene,
}

impl Lab {
    pub fn new() -> Self {
        let (scene, top) = (Scene::new(), Cgroup::new());
        scene.sh("mkdir -p root/{proc,dev,sys,tmp}; cp $(which workload) root; tar -cf image.tar -C root .").ok();
        scene.write("hold", "for folder in /run /opt /etc/docker /etc/cni /var/lib /dev/shm; do [ ! -d $folder ] || mount -t tmpfs none $folder; done; exec workload pause");
        let mut holder = scene.spawn("unshare -mn bash -e hold");
        holder.await_line("paused");
        Self { holder, top, scene }
    }

    fn enter(&self, script: &str) -> String {
        let name = unique_name();
        self.scene.write(&name, script);
        format!(
            "workload join {} run nsenter -t {} -m -n env -C $PWD bash -eo pipefail {name}",
            self.top.child("daemons"),
            self.holder.pid()
        )
    }

    pub fn sh(&self, script: &str) -> Outcome {
        self.scene.sh(&self.enter(script))
    }

    pub fn spawn(&self, script: &str) -> Running {
        self.scene.spawn(&self.enter(script))
    }

    /// Writes a bundle for runc, and gives the command that runs it.
    pub fn runc(&self, name: &str, root: &str, arguments: &str) -> String {
        let namespaces = ["pid", "ipc", "uts", "mount", "cgroup"].map(|kind| json!({"type": kind}));
        let config = json!({
            "ociVersion": "1.0.2", "root": {"path": self.scene.path(root)},
            "process": {"args": arguments.split(' ').collect::<Vec<_>>(), "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}],
            "linux": {"cgroupsPath": format!("{}/{}", self.top.path, unique_name()), "namespaces": namespaces},
        });
        self.scene.write(&format!("bundles/{name}/config.json"), config.to_string());
        format!("runc --root $PWD/runc run -b bundles/{name} {name}")
    }

    /// `run` gives the command for a container with a name and the workload's steps.
    fn names_both(
        &self,
        roots: &str,
        runtime: &str,
        image: &str,
        run: impl Fn(&str, &str) -> String,
    ) {
        let mut older = self.spawn(&run("older", "pause fire 11"));
        older.await_line("paused");
        let recorder = self.scene.record(&format!("-a -e {RARE} {roots}"));
        let newer = self.sh(&run("newer", "fire 22")).json_lines();
        older.resume();
        let older: Value = serde_json::from_str(&older.await_line("{")).unwrap();
        recorder.stop();
        assert_eq!(
            self.scene.rows("container,runtime,image", ""),
            counts([
                (format!("older|{runtime}|{image}"), 11),
                (format!("newer|{runtime}|{image}"), 22)
            ])
        );
        for (name, seen) in [("older", &older), ("newer", &newer[0])] {
            let listed = self
                .scene
                .sh(&format!(
                    "nsrecord containers pid:{} --format json",
                    seen["pidns"].as_str().unwrap()
                ))
                .json();
            assert_eq!(
                (
                    listed["containers"].as_array().unwrap().len(),
                    &listed["containers"][0]["container"]
                ),
                (1, &json!(name)),
                "{listed}"
            );
            assert_eq!(listed["containers"][0]["started"].is_string(), name == "newer");
        }
    }
}

fn runc_names_from_before_and_after_the_start() {
    let lab = Lab::new();
    lab.names_both("--runc-root $PWD/runc", "runc", "-", |name, steps| {
        lab.runc(name, "root", &format!("/workload {steps}"))
    });
}

fn containerd_names_from_before_and_after_the_start() {
    let lab = Lab::new();
    lab.scene.write(
        "containerd.toml",
        "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n",
    );
    let _daemon =
        lab.spawn("exec containerd -c containerd.toml --root $PWD/data --state $PWD/state >containerd.log 2>&1");
    wait_until("containerd is up", || lab.sh("ctr --connect-timeout 1s version").status == 0);
    lab.names_both("--containerd-root $PWD/state", "containerd", "-", |name, steps| {
        format!(
            "ctr run --rm --cgroup {}/{name} --rootfs $PWD/root {name} /workload {steps}",
            lab.top.path
        )
    });
}

fn docker_names_from_before_and_after_the_start() {
    let lab = Lab::new();
    let flags = "--bridge none --iptables=false --ip-forward=false --ip-masq=false --exec-opt native.cgroupdriver=cgroupfs";
    let _daemon = lab.spawn(&format!(
        "exec dockerd --data-root $PWD/data --cgroup-parent {}/docker {flags} >dockerd.log 2>&1",
        lab.top.path
    ));
    let docker = "docker -H unix:///run/docker.sock";
    wait_until("Docker is up", || {
        lab.sh(&format!("{docker} import image.tar shop/web:1.4")).status == 0
    });
    lab.names_both("--docker-root $PWD/data", "docker", "shop/web:1.4", |name, steps| {
        format!("{docker} run -i --rm --network none --name {name} shop/web:1.4 /workload {steps}")
    });
}

fn podman_names_from_before_and_after_the_start() {
    let lab = Lab::new();
    let podman = "podman --root $PWD/data --runtime runc --cgroup-manager cgroupfs --events-backend none --storage-driver overlay";
    lab.sh(&format!("{podman} import -q image.tar localhost/web:1.4")).ok();
    let flags = format!(
        "-i --rm --network none --pull never --ulimit nofile=1024 --ulimit nproc=1024 --cgroup-parent {}/libpod_parent",
        lab.top.path
    );
    lab.names_both("--podman-root $PWD/data", "podman", "localhost/web:1.4", |name, steps| {
        format!("{podman} run {flags} --name {name} localhost/web:1.4 /workload {steps}")
    });
}

fn ten_brief_containers_are_named_in_a_file_read_elsewhere() {
    let lab = Lab::new();
    let recorder = lab.scene.record(&format!("-a -e {RARE} --runc-root $PWD/runc"));
    lab.sh(&(0..10)
        .map(|index| {
            lab.runc(
                &format!("job-{index}"),
                "root",
                &format!("/workload storm {} burn 50", 100 + index),
            ) + "\n"
        })
        .collect::<String>())
        .ok();
    recorder.stop();
    let elsewhere = Scene::new();
    std::fs::copy(lab.scene.path("out.bin"), elsewhere.path("copy.bin")).unwrap();
    drop(lab);
    elsewhere.write("read", "cp $(which nsrecord) .; chmod a+rx . *; mount -t tmpfs none /proc; mount -t tmpfs none /sys; setpriv --reuid=65534 ./nsrecord report -i copy.bin -s container --format json");
    let report = elsewhere.sh("unshare -m bash -e read").json();
    assert_eq!(
        rows_of(&report["events"][0], "container"),
        counts((0..10).map(|index| (format!("job-{index}"), 100 + index)))
    );
}
