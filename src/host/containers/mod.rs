//! Containers' names, from their runtimes' files. No daemon is asked.
//!
//! Each runtime has a file here that implements [`Runtime`], and [`Runtimes`] tries them in turn.
//! A container is found in one of two ways:
//!
//! - An engine such as Docker puts the container's id in the path of its cgroup, and
//!   [`Runtimes::fill_metadata`] looks that id up.
//! - Plain `runc` and `ctr` use any path. Their [`Bundle`]s are listed instead, and each names its
//!   cgroup.
//!
//! The [`ContainerResolver`] decides when to try either, because the files come and go quickly.
//! They also hold environments and arguments, so only the fields with names are ever parsed.
//!
//! # Adding a runtime
//!
//! 1. Teach [`ParsedCgroupPath`] its cgroups' names, in `ENGINE_PREFIXES` or a `match_` function of
//!    `model/cgroup_path.rs`, and add examples to `tests/cgroup-paths.tsv`. That alone makes
//!    reports show its containers by id.
//! 2. Implement [`Runtime`] in a new file, and add it to the list in [`Runtimes::new`]. Its
//!    `fill_by_id` is called only for ids of 64 hex digits; for other ids, implement `bundles`.
//! 3. If its directory can be moved, add a field to [`RuntimeDirs`] and a flag to
//!    `cli/runtime_dirs.rs`.
//! 4. List it in `docs/containers.md`.

mod containerd;
mod crio;
mod docker;
mod files;
mod homes;
mod kubelet;
mod labels;
mod podman;
mod resolver;
mod runc;
mod running;
mod storage;
#[cfg(test)]
mod tests;

pub use resolver::{BUNDLE_WATCH_PERIOD, ContainerResolver, Resolved};
pub use running::running_containers;

use crate::model::{ContainerMetadata, ParsedCgroupPath, UnixNs, is_engine_id};
use crate::sys::FileStat;
use files::{HostRoot, RuntimeDir};
use foldhash::HashMap;
use labels::{Labels, fill, store_labels};
use std::io;
use std::path::{Path, PathBuf};

/// The directories in which runtimes keep their files, beside the usual ones.
///
/// The paths are as the host sees them.
#[derive(Clone, Debug, Default)]
pub struct RuntimeDirs {
    /// Where the host's `/` is mounted, if the recorder runs in a container.
    pub host_root: Option<PathBuf>,
    pub docker: Vec<PathBuf>,
    pub podman: Vec<PathBuf>,
    pub containerd: Vec<PathBuf>,
    pub crio: Vec<PathBuf>,
    pub runc: Vec<PathBuf>,
    pub kubelet_logs: Vec<PathBuf>,
}

impl RuntimeDirs {
    /// Returns the directory under which the recorder finds the host's files.
    pub fn host_root(&self) -> &Path {
        self.host_root.as_deref().unwrap_or(Path::new("/"))
    }
}

/// The cgroup of a container that is looked up. Unlike its labels, no image can choose it.
#[derive(Clone, Copy)]
struct ContainerCgroup<'a> {
    path: &'a str,
    parsed: &'a ParsedCgroupPath,
}

/// A reader of one container runtime's files.
trait Runtime: Send {
    /// Returns its name in recordings, which is also the one that [`ParsedCgroupPath`] uses.
    fn name(&self) -> &'static str;

    /// Returns its name as its makers spell it.
    fn title(&self) -> &'static str;

    /// Returns whether its directory exists on the host.
    fn is_present(&self, host: &HostRoot) -> bool;

    /// Fills in the container with the id `container.id`, and returns whether it was found.
    fn fill_by_id(
        &self,
        _host: &HostRoot,
        _cgroup: ContainerCgroup<'_>,
        _container: &mut ContainerMetadata,
    ) -> bool {
        false
    }

    /// Returns the exit status of the container with this id, if that has ended.
    fn exit_status(&self, _host: &HostRoot, _id: &str) -> Option<u8> {
        None
    }

    /// Returns its bundles, if it can run a container in a cgroup that does not have its id.
    fn bundles(&self) -> Option<&dyn BundleSource> {
        None
    }
}

/// The directories, one for each container, in which a runtime describes what it runs.
trait BundleSource {
    /// Returns the directories that hold the bundles.
    fn parent_dirs(&self, host: &HostRoot) -> Vec<RuntimeDir>;

    /// Returns the name of the file in each bundle that has its cgroup and its labels.
    fn file_name(&self) -> &'static str;

    /// Reads that file, which is at the relative path `file` in `dir`.
    fn read(&self, dir: &RuntimeDir, file: &str) -> Option<BundleFile>;
}

/// The fields of a bundle's file that are used.
struct BundleFile {
    cgroup_path: String,
    labels: Labels,
}

/// A container of plain `runc` or `ctr`, with the cgroup that its runtime says it has.
#[derive(Clone, Debug)]
pub struct Bundle {
    pub cgroup_path: String,
    pub metadata: ContainerMetadata,
    /// When its file was written.
    pub written: UnixNs,
}

/// The result of [`Runtimes::scan_bundles`].
#[derive(Default)]
struct BundleScan {
    /// The bundles whose files are new or have changed since the last scan.
    changed: Vec<Bundle>,
    /// Whether a bundle's directory exists and its file does not yet.
    has_unwritten: bool,
}

/// The readers of all known runtimes' files.
pub struct Runtimes {
    host: HostRoot,
    runtimes: Vec<Box<dyn Runtime>>,
    kubelet: kubelet::Kubelet,
    /// The bundles' files as the last scan saw them.
    scanned_files: HashMap<PathBuf, FileStat>,
}

impl Runtimes {
    /// Creates the readers. It fails if the host's root cannot be opened.
    pub fn new(dirs: &RuntimeDirs) -> io::Result<Self> {
        let host = HostRoot::open(dirs.host_root())?;
        let runtimes: Vec<Box<dyn Runtime>> = vec![
            Box::new(docker::Docker::new(&host, &dirs.docker)),
            Box::new(podman::Podman::new(&dirs.podman)),
            Box::new(containerd::Containerd::new(&dirs.containerd)),
            Box::new(crio::Crio::new(&dirs.crio)),
            Box::new(runc::Runc::new(&dirs.runc)),
        ];
        let kubelet = kubelet::Kubelet::new(&dirs.kubelet_logs);
        Ok(Self { host, runtimes, kubelet, scanned_files: HashMap::default() })
    }

    /// Returns the titles of the runtimes whose directories exist.
    pub fn present(&self) -> Vec<&'static str> {
        let present = self.runtimes.iter().filter(|runtime| runtime.is_present(&self.host));
        let mut titles: Vec<&str> = present.map(|runtime| runtime.title()).collect();
        if self.kubelet.is_present(&self.host) {
            titles.push("the kubelet");
        }
        titles
    }

    /// Returns the exit status of the container with this id, if that has ended.
    fn exit_status(&self, id: &str) -> Option<u8> {
        let mut runtimes = self.runtimes.iter().filter(|_| is_engine_id(id));
        runtimes.find_map(|runtime| runtime.exit_status(&self.host, id))
    }

    /// Adds what the files say now to `container`, whose id is from its cgroup's path. Returns
    /// whether there is nothing more to look for.
    fn fill_metadata(
        &self,
        cgroup_path: &str,
        parsed: &ParsedCgroupPath,
        container: &mut ContainerMetadata,
    ) -> bool {
        if !is_engine_id(&container.id) {
            return true;
        }
        let cgroup = ContainerCgroup { path: cgroup_path, parsed };
        let mut is_found = false;
        for runtime in &self.runtimes {
            let is_possible = parsed.runtime.is_none_or(|name| name == runtime.name());
            if is_possible && runtime.fill_by_id(&self.host, cgroup, container) {
                fill(&mut container.runtime, runtime.name());
                is_found = true;
                break;
            }
        }
        // A container that an engine runs inside a pod is in that pod's cgroup, but the kubelet
        // does not know it.
        let is_nested = !container.name.is_empty() && container.pod.is_empty();
        let Some(pod_uid) = parsed.pod_uid.as_ref().filter(|_| !is_nested) else { return is_found };
        let is_named =
            |container: &ContainerMetadata| !container.pod.is_empty() && !container.name.is_empty();
        if !is_named(container) {
            self.kubelet.fill(&self.host, pod_uid, container);
        }
        is_named(container)
    }

    /// Lists all runtimes' bundles, and reads those that have changed.
    fn scan_bundles(&mut self) -> BundleScan {
        let mut scan = BundleScan::default();
        let previous_files = std::mem::take(&mut self.scanned_files);
        // Where runc and the runtime that called it both have a bundle, the later one counts.
        for runtime in self.runtimes.iter().rev() {
            let Some(source) = runtime.bundles() else { continue };
            for dir in source.parent_dirs(&self.host) {
                // An engine's container is found by the id in its cgroup's path instead.
                for name in dir.names().into_iter().filter(|name| !is_engine_id(name)) {
                    let file = format!("{name}/{}", source.file_name());
                    let Ok(stat) = dir.stat(&file) else {
                        scan.has_unwritten = true;
                        continue;
                    };
                    let path = dir.path().join(&file);
                    if previous_files.get(&path) != Some(&stat) {
                        let contents = source.read(&dir, &file);
                        scan.changed.extend(
                            contents.and_then(|file| {
                                file.into_bundle(runtime.name(), name, stat.mtime)
                            }),
                        );
                    }
                    self.scanned_files.insert(path, stat);
                }
            }
        }
        scan
    }
}

impl BundleFile {
    /// Returns the bundle `name`, unless it has no cgroup of its own.
    fn into_bundle(self, runtime: &str, name: String, written: UnixNs) -> Option<Bundle> {
        if self.cgroup_path.len() <= 1 {
            return None;
        }
        let mut metadata =
            ContainerMetadata { runtime: runtime.into(), ..ContainerMetadata::default() };
        store_labels(&mut metadata, self.labels);
        fill(&mut metadata.name, &name);
        metadata.id = name;
        Some(Bundle { cgroup_path: self.cgroup_path, metadata, written })
    }
}
