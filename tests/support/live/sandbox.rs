//! Runs real container runtimes without leaving anything on the host.

use super::{Cgroup, Process, unique_name};
use crate::common::{Output, TestDir};
use serde_json::json;

/// The command `podman`, with its storage in the test's directory and no use of systemd.
pub const PODMAN: &str = "podman --root $PWD/data --runtime runc --cgroup-manager cgroupfs \
                          --events-backend none --storage-driver overlay";

/// Private mount and network namespaces for container runtimes, with a cgroup for their processes.
///
/// Its directory has a container root `root` that holds `/workload`, and the same as `image.tar`.
pub struct RuntimeSandbox {
    /// The process that keeps the namespaces alive.
    anchor: Process,
    pub cgroup: Cgroup,
    pub dir: TestDir,
}

impl RuntimeSandbox {
    pub fn new() -> Self {
        let dir = TestDir::new();
        let cgroup = Cgroup::new();
        dir.run(
            "mkdir -p root/{proc,dev,sys,tmp}
             cp $(which workload) root
             tar -cf image.tar -C root .",
        );
        dir.write(
            "anchor",
            "for dir in /run /opt /etc/docker /etc/cni /var/lib /dev/shm; do
                 [ ! -d $dir ] || mount -t tmpfs none $dir
             done
             exec workload pause",
        );
        let anchor = dir.spawn_until_pause("unshare -mn bash -e anchor");
        Self { anchor, cgroup, dir }
    }

    /// Returns the command that runs `script` in the sandbox's namespaces and cgroup.
    fn command(&self, script: &str) -> String {
        let script_name = unique_name();
        self.dir.write(&script_name, script);
        let join_cgroup = format!("workload join {} run", self.cgroup.child("daemons"));
        let join_namespaces = format!("nsenter -t {} -m -n env -C $PWD", self.anchor.pid());
        format!("{join_cgroup} {join_namespaces} bash -eo pipefail {script_name}")
    }

    /// Runs `script` in the sandbox and returns its output, whatever its exit status is.
    pub fn try_run(&self, script: &str) -> Output {
        self.dir.try_run(&self.command(script))
    }

    /// Runs `script` in the sandbox, asserts that it succeeds, and returns its output.
    #[track_caller]
    pub fn run(&self, script: &str) -> Output {
        self.try_run(script).assert_success()
    }

    /// Starts `script` in the sandbox, in the background.
    pub fn spawn(&self, script: &str) -> Process {
        self.dir.spawn(&self.command(script))
    }

    /// Writes a bundle that runs `command` in the directory `root`, and returns the runc command
    /// that starts it. runc keeps its state in `$PWD/runc`.
    pub fn runc_command(&self, name: &str, root: &str, command: &str) -> String {
        let args: Vec<&str> = command.split(' ').collect();
        let namespaces = ["pid", "ipc", "uts", "mount", "cgroup"].map(|kind| json!({"type": kind}));
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": self.dir.path(root)},
            "process": {"args": args, "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            ],
            "linux": {
                "cgroupsPath": format!("{}/{}", self.cgroup.path, unique_name()),
                "namespaces": namespaces,
            },
        });
        self.dir.write(&format!("bundles/{name}/config.json"), config.to_string());
        format!("runc --root $PWD/runc run -b bundles/{name} {name}")
    }
}

impl TestDir {
    /// Runs `nsrecord args` as `nobody`, with an empty /proc and /sys, as on another machine.
    #[track_caller]
    pub fn read_isolated(&self, args: &str) -> Output {
        self.write(
            "isolated",
            r#"cp $(which nsrecord) .
               chmod a+rx . *
               mount -t tmpfs none /proc
               mount -t tmpfs none /sys
               setpriv --reuid=65534 ./nsrecord "$@""#,
        );
        self.run(&format!("unshare -m bash -e isolated {args}"))
    }
}
