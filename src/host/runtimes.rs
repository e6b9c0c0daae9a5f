//! Reads containers' names from their runtimes' files. No daemon is asked.
//!
//! These files also hold environments and arguments, so only the naming fields are ever parsed out of them.

use crate::format::entries::Container;
use crate::sys::{self, Status};
use crate::track::{Class, is_engine_id};
use foldhash::HashMap;
use nix::dir::Dir;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

const LARGEST_FILE: u64 = 4 << 20;
const MOST_FOLDER_ENTRIES: usize = 20_000;
const LONGEST_TEXT: usize = 512;
const MOST_LABELS: usize = 64;
const LONGEST_LABEL: usize = 256;
/// Kubernetes' name for the container that holds a pod's namespaces.
const SANDBOX: &str = "POD";

type Labels = BTreeMap<String, String>;

/// Where the runtimes keep their files, beyond their usual places. Paths are as the host sees them.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Where container names come from")]
pub struct DataRoots {
    /// Where the host's / is mounted, when nsrecord itself runs in a container
    #[arg(long, value_name = "DIR")]
    pub host_root: Option<PathBuf>,
    /// Docker's data-root, besides /var/lib/docker and the one in daemon.json. All of these are repeatable
    #[arg(long, value_name = "DIR")]
    pub docker_root: Vec<PathBuf>,
    /// Podman's graph root, besides /var/lib/containers/storage
    #[arg(long, value_name = "DIR")]
    pub podman_root: Vec<PathBuf>,
    /// containerd's state folder, besides /run/containerd and those of k3s, k0s and MicroK8s
    #[arg(long, value_name = "DIR")]
    pub containerd_root: Vec<PathBuf>,
    /// CRI-O's run root, besides /run/containers/storage
    #[arg(long, value_name = "DIR")]
    pub crio_root: Vec<PathBuf>,
    /// runc's --root, besides /run/runc
    #[arg(long, value_name = "DIR")]
    pub runc_root: Vec<PathBuf>,
    /// The folder that holds the kubelet's `containers` and `pods` logs, besides /var/log
    #[arg(long, value_name = "DIR")]
    pub kubelet_log_root: Vec<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerFile {
    name: String,
    #[serde(default)]
    config: DockerConfig,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct DockerConfig {
    image: String,
    labels: Option<Labels>,
}

#[derive(Deserialize)]
struct DockerDaemon {
    #[serde(rename = "data-root")]
    data_root: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StorageEntry {
    id: String,
    names: Vec<String>,
    /// JSON in a string.
    metadata: String,
}

#[derive(Deserialize)]
struct StorageMetadata {
    #[serde(rename = "image-name")]
    image: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OciConfig {
    annotations: Option<Labels>,
    linux: OciLinux,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OciLinux {
    cgroups_path: String,
}

#[derive(Deserialize)]
struct RuncState {
    cgroup_paths: Labels,
    #[serde(default)]
    config: RuncConfig,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RuncConfig {
    labels: Option<Vec<String>>,
}

/// A container of plain `ctr` or `runc`, whose cgroup's path does not give it away.
#[derive(Clone, Debug)]
pub struct Bundle {
    pub cgroup: String,
    pub container: Container,
    /// When its file was written, in Unix time.
    pub written: i64,
}

/// A file that a symbolic link cannot lead out of `folder` from.
fn read_json<T: DeserializeOwned>(folder: impl AsFd, file: impl AsRef<Path>) -> Option<T> {
    serde_json::from_slice(
        &sys::read_bounded(
            sys::open_regular(sys::pin_beneath(folder, file).ok()?).ok()?,
            LARGEST_FILE,
        )
        .ok()?,
    )
    .ok()
}

fn names_in(folder: impl AsFd) -> Vec<String> {
    let Ok(mut entries) = Dir::openat(
        folder,
        ".",
        OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
        Mode::empty(),
    ) else {
        return Vec::new();
    };
    let names = entries
        .iter()
        .map_while(Result::ok)
        .filter_map(|entry| entry.file_name().to_str().ok().map(String::from));
    names.filter(|name| !name.starts_with('.')).take(MOST_FOLDER_ENTRIES).collect()
}

fn fill(field: &mut String, value: &str) {
    if field.is_empty() {
        field.push_str(&value[..value.floor_char_boundary(LONGEST_TEXT)]);
    }
}

/// Takes the names that labels or annotations give, and keeps those that cannot hold an environment or arguments.
fn apply_labels(container: &mut Container, labels: Labels) {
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
        fill(&mut container.name, SANDBOX);
    }
    fill(
        &mut container.image,
        first(&["io.kubernetes.cri.image-name", "io.kubernetes.cri-o.ImageName"]),
    );
    let is_safe = |(key, value): &(String, String)| {
        let words = key.to_ascii_lowercase();
        let risky = [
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
        key.len() + value.len() <= LONGEST_LABEL
            && !value.starts_with(['{', '['])
            && (words.rsplit(['.', '/']).next() == Some("env") && !value.contains('=')
                || !words.split(['.', '/', '-', '_']).any(|word| risky.contains(&word)))
    };
    if container.labels.is_empty() {
        container.labels = labels.into_iter().filter(is_safe).take(MOST_LABELS).collect();
    }
}

/// systemd's `slice:prefix:name` as a path.
fn expand_cgroup(spec: &str) -> String {
    let [slice, prefix, name] = spec.split(':').collect::<Vec<_>>()[..] else { return spec.into() };
    let slice = if slice.is_empty() { "system" } else { slice.trim_end_matches(".slice") };
    let ends =
        slice.match_indices('-').map(|(at, _)| at).chain([slice.len()]).filter(|_| slice != "-");
    format!(
        "{}/{prefix}-{name}.scope",
        ends.map(|end| format!("/{}.slice", &slice[..end])).collect::<String>()
    )
}

/// The cgroup in `perf_event`'s hierarchy, out of runc's folders for each controller.
fn runc_cgroup(paths: &Labels) -> Option<String> {
    let below_mounts = paths.get("perf_event").or(paths.get(""))?.strip_prefix("/sys/fs/cgroup")?;
    Some(if paths.len() == 1 {
        below_mounts.into()
    } else {
        format!("/{}", below_mounts.get(1..)?.split_once('/')?.1)
    })
}

pub struct Runtimes {
    host: OwnedFd,
    roots: DataRoots,
    /// The bundles' files that have been read.
    seen: HashMap<PathBuf, Status>,
    /// Whether the last scan found a bundle's folder without its file.
    pub has_unwritten_bundle: bool,
}

impl Runtimes {
    pub fn new(mut roots: DataRoots) -> std::io::Result<Self> {
        let host = sys::pin(roots.host_root.as_deref().unwrap_or(Path::new("/")))?;
        let paths = |paths: &[&str]| paths.iter().map(PathBuf::from).collect::<Vec<_>>();
        roots.docker_root.extend(
            read_json(&host, "etc/docker/daemon.json").map(|daemon: DockerDaemon| daemon.data_root),
        );
        roots
            .docker_root
            .extend(paths(&["/var/lib/docker", "/var/snap/docker/common/var-lib-docker"]));
        roots.podman_root.extend(paths(&["/var/lib/containers/storage"]));
        roots.containerd_root.extend(paths(&[
            "/run/containerd",
            "/run/k3s/containerd",
            "/run/k0s/containerd",
            "/var/snap/microk8s/common/run/containerd",
        ]));
        roots.crio_root.extend(paths(&["/run/containers/storage"]));
        roots.runc_root.extend(paths(&["/run/runc"]));
        roots.kubelet_log_root.extend(paths(&["/var/log"]));
        Ok(Self { host, roots, seen: HashMap::default(), has_unwritten_bundle: false })
    }

    /// Those of `roots` that have the folder `within`, with that folder.
    fn folders<'a>(
        &'a self,
        roots: &'a [PathBuf],
        within: &'a str,
    ) -> impl Iterator<Item = (PathBuf, OwnedFd)> + 'a {
        roots.iter().map(move |root| root.join(within)).filter_map(|path| {
            sys::pin_beneath(&self.host, &path).ok().map(|folder| (path, folder))
        })
    }

    /// The runtimes whose folders can be read.
    pub fn present(&self) -> Vec<&'static str> {
        let roots = &self.roots;
        let places = [
            ("Docker", &roots.docker_root, "containers"),
            ("Podman", &roots.podman_root, "overlay-containers"),
            ("containerd", &roots.containerd_root, "io.containerd.runtime.v2.task"),
            ("CRI-O", &roots.crio_root, "overlay-containers"),
            ("runc", &roots.runc_root, ""),
            ("the kubelet", &roots.kubelet_log_root, "pods"),
        ];
        places
            .into_iter()
            .filter(|(_, roots, within)| self.folders(roots, within).next().is_some())
            .map(|place| place.0)
            .collect()
    }

    /// A rootless user's own files are read with that user's home as the root, so they cannot point at anyone else's.
    fn in_home(&self, cgroup: &str, within: &str) -> Option<OwnedFd> {
        let uid = cgroup
            .split('/')
            .find_map(|folder| folder.strip_prefix("user-")?.strip_suffix(".slice"))?;
        let users = String::from_utf8(
            sys::read_bounded(
                sys::open_regular(sys::pin_beneath(&self.host, "etc/passwd").ok()?).ok()?,
                LARGEST_FILE,
            )
            .ok()?,
        )
        .ok()?;
        let home = users
            .lines()
            .map(|line| line.split(':').collect::<Vec<_>>())
            .find(|fields| fields.get(2) == Some(&uid))?
            .get(5)?
            .to_string();
        sys::pin_beneath(sys::pin_beneath(&self.host, home).ok()?, within).ok()
    }

    /// Adds what the files now say to `container`, whose id the cgroup's path gave. Gives whether nothing is missing.
    pub fn complete(&self, cgroup: &str, class: &Class, container: &mut Container) -> bool {
        if !is_engine_id(&container.id) {
            return true;
        }
        type Source = fn(&Runtimes, &str, &mut Container) -> Option<()>;
        let sources: [(&str, Source); 4] = [
            ("docker", Self::docker),
            ("podman", Self::podman),
            ("containerd", Self::containerd),
            ("cri-o", Self::crio),
        ];
        let mut candidates = sources
            .into_iter()
            .filter(|(runtime, _)| class.runtime.is_none_or(|known| known == *runtime));
        let found = candidates.find(|(_, source)| source(self, cgroup, container).is_some());
        found.into_iter().for_each(|(runtime, _)| fill(&mut container.runtime, runtime));
        // A container that an engine runs inside a pod is in that pod's cgroup, but is not the kubelet's.
        let Some(uid) = class
            .pod_uid
            .as_ref()
            .filter(|_| container.name.is_empty() || !container.pod.is_empty())
        else {
            return found.is_some();
        };
        if container.pod.is_empty() || container.name.is_empty() {
            self.log_link(uid, container).or_else(|| self.pod_folder(uid, container));
        }
        !container.pod.is_empty() && !container.name.is_empty()
    }

    fn docker(&self, cgroup: &str, container: &mut Container) -> Option<()> {
        let folders = self
            .folders(&self.roots.docker_root, "containers")
            .map(|(_, folder)| folder)
            .chain(self.in_home(cgroup, ".local/share/docker/containers"));
        let file: DockerFile = folders
            .into_iter()
            .find_map(|folder| read_json(folder, format!("{}/config.v2.json", container.id)))?;
        apply_labels(container, file.config.labels.unwrap_or_default());
        fill(&mut container.name, file.name.trim_start_matches('/'));
        fill(&mut container.image, &file.config.image);
        Some(())
    }

    fn podman(&self, cgroup: &str, container: &mut Container) -> Option<()> {
        let mut folders = self
            .folders(&self.roots.podman_root, "overlay-containers")
            .chain(self.folders(&self.roots.podman_root, "vfs-containers"))
            .chain(self.folders(&self.roots.podman_root, "btrfs-containers"))
            .map(|(_, folder)| folder)
            .chain(self.in_home(cgroup, ".local/share/containers/storage/overlay-containers"));
        let entry = folders.find_map(|folder| {
            let mut lists = ["volatile-containers.json", "containers.json"]
                .into_iter()
                .filter_map(|file| read_json::<Vec<StorageEntry>>(&folder, file));
            lists.find_map(|list| list.into_iter().find(|entry| entry.id == container.id))
        })?;
        fill(&mut container.name, entry.names.first()?);
        fill(
            &mut container.image,
            &serde_json::from_str::<StorageMetadata>(&entry.metadata)
                .map(|metadata| metadata.image)
                .unwrap_or_default(),
        );
        Some(())
    }

    /// The folder of tasks of each of containerd's namespaces.
    fn task_folders(&self) -> impl Iterator<Item = (PathBuf, OwnedFd)> {
        self.folders(&self.roots.containerd_root, "io.containerd.runtime.v2.task").flat_map(
            |(path, tasks)| {
                names_in(&tasks).into_iter().filter_map(move |namespace| {
                    Some((path.join(&namespace), sys::pin_beneath(&tasks, namespace).ok()?))
                })
            },
        )
    }

    fn containerd(&self, _: &str, container: &mut Container) -> Option<()> {
        let config: OciConfig = self
            .task_folders()
            .find_map(|(_, tasks)| read_json(tasks, format!("{}/config.json", container.id)))?;
        apply_labels(container, config.annotations.unwrap_or_default());
        Some(())
    }

    fn crio(&self, _: &str, container: &mut Container) -> Option<()> {
        let config: OciConfig =
            self.folders(&self.roots.crio_root, "overlay-containers").find_map(|(_, folder)| {
                read_json(folder, format!("{}/userdata/config.json", container.id))
            })?;
        apply_labels(container, config.annotations.unwrap_or_default());
        Some(())
    }

    /// `POD_NAMESPACE_CONTAINER-ID.log`, which the kubelet makes only after the container has started.
    fn log_link(&self, uid: &str, container: &mut Container) -> Option<()> {
        const LONGEST_NAME: usize = 255;
        let is_ours = |folder: &OwnedFd, link: &str| -> Option<String> {
            let (names, id) = link.strip_suffix(".log")?.rsplit_once('-')?;
            // A long name is cut in the id. What is left of that counts if it is long, or the link leads to this pod.
            let leads_here = || {
                nix::fcntl::readlinkat(folder, link)
                    .is_ok_and(|target| target.to_string_lossy().contains(&format!("_{uid}/")))
            };
            let is_cut = link.len() == LONGEST_NAME
                && container.id.starts_with(id)
                && (id.len() >= 12 || (id.len() >= 4 && leads_here()));
            (id == container.id || is_cut).then(|| names.into())
        };
        let names =
            self.folders(&self.roots.kubelet_log_root, "containers").find_map(|(_, folder)| {
                names_in(&folder).iter().find_map(|link| is_ours(&folder, link))
            })?;
        let [pod, namespace, name] = names.split('_').collect::<Vec<_>>()[..] else { return None };
        fill(&mut container.pod, pod);
        fill(&mut container.pod_namespace, namespace);
        fill(&mut container.name, name);
        Some(())
    }

    /// `NAMESPACE_POD_UID`, which says nothing of the container.
    fn pod_folder(&self, uid: &str, container: &mut Container) -> Option<()> {
        let mut folders =
            self.folders(&self.roots.kubelet_log_root, "pods").flat_map(|(_, pods)| names_in(pods));
        let folder = folders.find(|name| name.rsplit('_').next() == Some(uid))?;
        let [namespace, pod, _] = folder.split('_').collect::<Vec<_>>()[..] else { return None };
        fill(&mut container.pod, pod);
        fill(&mut container.pod_namespace, namespace);
        Some(())
    }

    /// The bundles whose files are new or changed since the last call.
    pub fn new_bundles(&mut self) -> Vec<Bundle> {
        let (mut seen, mut bundles, mut has_unwritten) = (HashMap::default(), Vec::new(), false);
        let runc = self
            .folders(&self.roots.runc_root, "")
            .map(|(path, folder)| ("runc", "state.json", path, folder));
        for (runtime, file_name, path, folder) in runc.chain(
            self.task_folders().map(|(path, folder)| ("containerd", "config.json", path, folder)),
        ) {
            // An engine's id is in its cgroup's path, and is looked up from there.
            for name in names_in(&folder).into_iter().filter(|name| !is_engine_id(name)) {
                let file = format!("{name}/{file_name}");
                let Ok(status) = sys::pin_beneath(&folder, &file)
                    .and_then(|pinned| sys::cached_status(pinned, ""))
                else {
                    has_unwritten = true;
                    continue;
                };
                seen.insert(path.join(&file), status);
                if self.seen.get(&path.join(&file)) == Some(&status) {
                    continue;
                }
                let contents = if runtime == "runc" {
                    read_json(&folder, &file).and_then(|state: RuncState| {
                        let pairs = state
                            .config
                            .labels
                            .iter()
                            .flatten()
                            .filter_map(|label| label.split_once('='));
                        Some((
                            runc_cgroup(&state.cgroup_paths)?,
                            pairs.map(|(key, value)| (key.into(), value.into())).collect(),
                        ))
                    })
                } else {
                    read_json(&folder, &file).map(|config: OciConfig| {
                        (
                            expand_cgroup(&config.linux.cgroups_path),
                            config.annotations.unwrap_or_default(),
                        )
                    })
                };
                let Some((cgroup, labels)) = contents.filter(|(cgroup, _)| cgroup.len() > 1) else {
                    continue;
                };
                let mut container =
                    Container { runtime: runtime.into(), id: name.clone(), ..Container::default() };
                apply_labels(&mut container, labels);
                fill(&mut container.name, &name);
                bundles.push(Bundle { cgroup, container, written: status.modified });
            }
        }
        (self.seen, self.has_unwritten_bundle) = (seen, has_unwritten);
        bundles
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroups_are_found_in_each_spelling() {
        assert_eq!(expand_cgroup("/default/web"), "/default/web");
        assert_eq!(expand_cgroup("a-b.slice:runc:web"), "/a.slice/a-b.slice/runc-web.scope");
        assert_eq!(expand_cgroup(":ctr:web"), "/system.slice/ctr-web.scope");
        let paths = |pairs: &[(&str, &str)]| {
            runc_cgroup(
                &pairs
                    .iter()
                    .map(|&(key, path)| (key.into(), format!("/sys/fs/cgroup{path}")))
                    .collect(),
            )
            .unwrap()
        };
        assert_eq!(paths(&[("", "/unified/web")]), "/unified/web");
        assert_eq!(paths(&[("", "/unified/web"), ("cpu", "/cpu/other")]), "/web");
        assert_eq!(paths(&[("", "/unified/other"), ("perf_event", "/perf_event/web")]), "/web");
    }

    #[test]
    fn labels_that_could_hold_an_environment_or_arguments_are_dropped() {
        let labels = [
            ("tier", "front"),
            ("env", "prod"),
            ("com.example.env", "KEY=1"),
            ("io.x.Command", "run --key"),
            ("db_password", "x"),
            ("last-applied", "{\"env\":1}"),
            ("long", &"x".repeat(300)),
        ];
        let mut container = Container::default();
        apply_labels(
            &mut container,
            labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
        );
        assert_eq!(
            container.labels,
            [("env".into(), "prod".into()), ("tier".into(), "front".into())]
        );
    }
}
