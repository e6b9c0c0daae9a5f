//! The flags that say where container runtimes keep their files.

use crate::host::RuntimeDirs;
use std::path::PathBuf;

// The flags for `RuntimeDirs`. This is no doc comment, because clap would print it.
#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Where container names come from")]
pub struct RuntimeDirArgs {
    /// Where the host's / is mounted, when nsrecord itself runs in a container
    #[arg(long, value_name = "DIR")]
    host_root: Option<PathBuf>,
    /// Docker's data-root, besides /var/lib/docker and the one in daemon.json. All of these are
    /// repeatable
    #[arg(long, value_name = "DIR")]
    docker_root: Vec<PathBuf>,
    /// Podman's graph root, besides /var/lib/containers/storage
    #[arg(long, value_name = "DIR")]
    podman_root: Vec<PathBuf>,
    /// containerd's state folder, besides /run/containerd and those of k3s, k0s and MicroK8s
    #[arg(long, value_name = "DIR")]
    containerd_root: Vec<PathBuf>,
    /// CRI-O's run root, besides /run/containers/storage
    #[arg(long, value_name = "DIR")]
    crio_root: Vec<PathBuf>,
    /// runc's --root, besides /run/runc
    #[arg(long, value_name = "DIR")]
    runc_root: Vec<PathBuf>,
    /// The folder that holds the kubelet's `containers` and `pods` logs, besides /var/log
    #[arg(long, value_name = "DIR")]
    kubelet_log_root: Vec<PathBuf>,
}

impl From<RuntimeDirArgs> for RuntimeDirs {
    fn from(args: RuntimeDirArgs) -> Self {
        Self {
            host_root: args.host_root,
            docker: args.docker_root,
            podman: args.podman_root,
            containerd: args.containerd_root,
            crio: args.crio_root,
            runc: args.runc_root,
            kubelet_logs: args.kubelet_log_root,
        }
    }
}
