//! The directories of containers/storage, the library in which Podman and CRI-O keep containers.
//!
//! It has a *graph root* on disk and a *run root* in memory. Each has a directory
//! `DRIVER-containers`, with the lists of containers and a subdirectory for each.

use super::files::{HostRoot, RuntimeDir};
use super::homes::{self, User};
use serde::Deserialize;
use std::path::PathBuf;

/// The first of these that exists is the host's configuration.
const SYSTEM_CONFIGS: [&str; 2] =
    ["etc/containers/storage.conf", "usr/share/containers/storage.conf"];
const USER_CONFIG: &str = ".config/containers/storage.conf";
const DEFAULT_GRAPH_ROOT: &str = "/var/lib/containers/storage";
const DEFAULT_RUN_ROOT: &str = "/run/containers/storage";
const ROOTLESS_GRAPH_ROOT: &str = ".local/share/containers/storage";

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigFile {
    storage: Config,
}

/// The fields of `storage.conf` that move a root. One that is not set is empty.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    graphroot: String,
    runroot: String,
    rootless_storage_path: String,
}

impl Config {
    fn read(dir: &RuntimeDir, path: &str) -> Option<Self> {
        Some(dir.read_toml::<ConfigFile>(path)?.storage)
    }

    fn of_host(host: &HostRoot) -> Self {
        SYSTEM_CONFIGS.iter().find_map(|path| Self::read(host.root(), path)).unwrap_or_default()
    }
}

/// Returns the directories of containers in `given_roots` and in the host's graph root.
pub fn graph_dirs(host: &HostRoot, given_roots: &[PathBuf]) -> Vec<RuntimeDir> {
    system_dirs(host, given_roots, &Config::of_host(host).graphroot, DEFAULT_GRAPH_ROOT)
}

/// Returns the directories of containers in `given_roots` and in the host's run root.
pub fn run_dirs(host: &HostRoot, given_roots: &[PathBuf]) -> Vec<RuntimeDir> {
    system_dirs(host, given_roots, &Config::of_host(host).runroot, DEFAULT_RUN_ROOT)
}

/// Returns the directories of containers in the graph root and the run root of the user `uid`.
pub fn rootless_dirs(host: &HostRoot, uid: u32) -> Vec<RuntimeDir> {
    let host_config = Config::of_host(host);
    let mut roots = Vec::new();
    for user in homes::find_user(host, uid) {
        let own = Config::read(&user.home, USER_CONFIG).unwrap_or_default();
        let configured = [
            &own.graphroot,
            &own.rootless_storage_path,
            &host_config.rootless_storage_path,
            &own.runroot,
        ];
        for path in configured.into_iter().filter(|path| !path.is_empty()) {
            roots.extend(host.root().subdir(expand_variables(path, &user)));
        }
        roots.extend(user.home.subdir(ROOTLESS_GRAPH_ROOT));
    }
    let runtime_dir = host.root().subdir(format!("/run/user/{uid}"));
    roots.extend(runtime_dir.and_then(|dir| dir.subdir("containers")));
    roots.iter().flat_map(driver_dirs).collect()
}

fn system_dirs(
    host: &HostRoot,
    given_roots: &[PathBuf],
    configured_root: &str,
    default_root: &str,
) -> Vec<RuntimeDir> {
    let mut roots = given_roots.to_vec();
    if !configured_root.is_empty() && configured_root != default_root {
        roots.push(configured_root.into());
    }
    roots.push(default_root.into());
    host.dirs(&roots, "").flat_map(|root| driver_dirs(&root)).collect()
}

/// Returns each `DRIVER-containers` in a root.
fn driver_dirs(root: &RuntimeDir) -> Vec<RuntimeDir> {
    let names = root.names().into_iter().filter(|name| name.ends_with("-containers"));
    names.filter_map(|name| root.subdir(name)).collect()
}

/// Returns `path` with the usual variables of a user's environment replaced by their values.
fn expand_variables(path: &str, user: &User) -> String {
    let home = user.home.path().display().to_string();
    let variables = [
        ("XDG_DATA_HOME", format!("{home}/.local/share")),
        ("XDG_RUNTIME_DIR", format!("/run/user/{}", user.uid)),
        ("HOME", home),
        ("USER", user.name.clone()),
        ("UID", user.uid.to_string()),
    ];
    let mut path = path.to_owned();
    for (name, value) in variables {
        // A longer one cannot be opened, and must not grow with each variable.
        path.truncate(path.floor_char_boundary(libc::PATH_MAX as usize));
        path = path.replace(&format!("${{{name}}}"), &value).replace(&format!("${name}"), &value);
    }
    path
}
