//! The cgroup hierarchy that owns the `perf_event` controller.
//!
//! Samples carry ids of this hierarchy. Those of other hierarchies collide with them, so no other
//! is ever read by id. The others are read by path, for their counters.

use super::mountinfo::{CgroupMount, cgroup_mounts};
use crate::error::{Error, ErrorKind, Result, ResultExt};
use crate::host::Procfs;
use crate::model::{CgroupKey, Pid};
use crate::sys;
use crate::util::text;
use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{Mode, fstatat};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const DIR_FLAGS: OFlag = OFlag::O_RDONLY.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);
/// The link to the host's cgroup namespace, whose inode is fixed.
const INITIAL_CGROUP_NAMESPACE: &str = "cgroup:[4026531835]";

/// Where the cgroup of a sample comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CgroupSource {
    /// The id in the sample.
    #[default]
    Kernel,
    /// The id in the sample, and `/proc/PID/cgroup` where that is the root's. On cgroup v1, systemd
    /// leaves its services in the root of the `perf_event` hierarchy.
    Procfs,
    /// Like [`Self::Procfs`], until the kernel reports any other cgroup. On v2, Linux 6.1 and 6.12
    /// give every sample the root's id until a controller is enabled there or bound to v1.
    ProcfsUntilKernelId,
}

impl CgroupSource {
    /// Returns whether threads' cgroups must be read from /proc.
    pub fn reads_procfs(self) -> bool {
        self != Self::Kernel
    }
}

/// A cgroup that a user has named, opened for `perf_event_open`.
pub struct OpenCgroup {
    pub dir: OwnedFd,
    /// Its path from the root of the hierarchy.
    pub path: Vec<u8>,
}

/// An open mount of the hierarchy.
struct Mount {
    dir: OwnedFd,
    /// The path of the cgroup that is mounted, which is empty for the root.
    prefix: Vec<u8>,
}

impl Mount {
    /// Returns the relative path in this mount of the cgroup at `path`, if the mount shows it.
    fn relative<'a>(&self, path: &'a [u8]) -> Option<&'a Path> {
        let relative = match path.strip_prefix(&self.prefix[..])? {
            b"" | b"/" => b".",
            rest => rest.strip_prefix(b"/")?,
        };
        Some(Path::new(OsStr::from_bytes(relative)))
    }

    fn mount_point(&self) -> io::Result<PathBuf> {
        fs::read_link(sys::fd_path(&self.dir))
    }

    fn has_no_controller(&self) -> bool {
        let enabled = fs::read(sys::fd_path(&self.dir).join("cgroup.subtree_control"));
        enabled.is_ok_and(|list| list.trim_ascii().is_empty())
    }

    /// Returns the names of the child cgroups of the one at a relative path.
    fn children(&self, relative: &Path) -> Vec<Vec<u8>> {
        // Most cgroups are leaves, and their link count says so for less than a listing costs.
        if fstatat(&self.dir, relative, AtFlags::empty()).is_ok_and(|stat| stat.st_nlink == 2) {
            return Vec::new();
        }
        let listing = Dir::openat(&self.dir, relative, DIR_FLAGS, Mode::empty());
        let Some(mut listing) = listing.ok_or_debug("cannot list a cgroup") else {
            return Vec::new();
        };
        listing
            .iter()
            .map_while(Result::ok)
            .filter(|entry| entry.file_type() == Some(Type::Directory))
            .map(|entry| entry.file_name().to_bytes().to_vec())
            .filter(|name| name != b"." && name != b"..")
            .collect()
    }
}

/// The hierarchy whose ids samples carry. Its methods take paths from its root.
pub struct Hierarchy {
    /// `None` if there is no mount whose place in the hierarchy is known.
    mount: Option<Mount>,
    is_v1: bool,
    /// Whether the paths in /proc start at its root, which they do not in a cgroup namespace.
    in_initial_namespace: bool,
    cgroup_source: CgroupSource,
}

fn read_proc_file(procfs: &Procfs, name: &str) -> Vec<u8> {
    fs::read(procfs.path(name))
        .ok_or_debug(format_args!("cannot read /proc/{name}"))
        .unwrap_or_default()
}

fn is_in_initial_namespace(procfs: &Procfs) -> bool {
    fs::read_link(procfs.path("self/ns/cgroup"))
        .map_or(true, |link| link == Path::new(INITIAL_CGROUP_NAMESPACE))
}

/// Returns the mount that shows most of the hierarchy.
fn find_widest_mount(
    procfs: &Procfs,
    controller: &str,
    in_initial_namespace: bool,
) -> Option<Mount> {
    let mut mounts = Vec::new();
    // From inside a container, the mounts of the host's init may still show the whole hierarchy.
    for (process, root) in [("self", PathBuf::from("/")), ("1", procfs.path("1/root"))] {
        let mountinfo = read_proc_file(procfs, &format!("{process}/mountinfo"));
        for CgroupMount { cgroup_path, mount_point } in cgroup_mounts(&mountinfo, controller) {
            let path = root.join(mount_point.strip_prefix("/").unwrap_or(&mount_point));
            let Some(dir) =
                File::open(&path).ok_or_debug(format_args!("cannot open {}", path.display()))
            else {
                continue;
            };
            match sys::cgroup_id(&dir, "") {
                Ok(CgroupKey::ROOT) => mounts.push(Mount { dir: dir.into(), prefix: Vec::new() }),
                // In a cgroup namespace, the path is relative to a cgroup that nothing reveals.
                Ok(_) if in_initial_namespace && cgroup_path != b"/" => {
                    mounts.push(Mount { dir: dir.into(), prefix: cgroup_path });
                }
                _ => {}
            }
        }
    }
    mounts.into_iter().min_by_key(|mount| mount.prefix.len())
}

impl Hierarchy {
    /// Finds the hierarchy by the mounts and the cgroups of this process.
    pub fn find(procfs: &Procfs) -> Self {
        let own_cgroups = read_proc_file(procfs, "self/cgroup");
        let own_cgroups = String::from_utf8_lossy(&own_cgroups);
        let v1_controllers: Vec<&str> = own_cgroups
            .lines()
            .filter_map(|line| line.split(':').nth(1))
            .flat_map(|list| list.split(','))
            .filter(|name| !name.is_empty() && !name.starts_with("name="))
            .collect();
        let is_v1 = v1_controllers.contains(&"perf_event");
        let in_initial_namespace = is_in_initial_namespace(procfs);
        let controller = if is_v1 { "perf_event" } else { "" };
        let mount = find_widest_mount(procfs, controller, in_initial_namespace);
        let cgroup_source = if !in_initial_namespace {
            // The paths in /proc would be relative to the namespace.
            CgroupSource::Kernel
        } else if is_v1 {
            CgroupSource::Procfs
        } else if v1_controllers.is_empty() && mount.as_ref().is_some_and(Mount::has_no_controller)
        {
            CgroupSource::ProcfsUntilKernelId
        } else {
            CgroupSource::Kernel
        };
        Self { mount, is_v1, in_initial_namespace, cgroup_source }
    }

    /// Finds the v1 hierarchy of a controller, or for "" that of v2, if it is mounted.
    pub fn of_controller(procfs: &Procfs, controller: &str) -> Option<Self> {
        let in_initial_namespace = is_in_initial_namespace(procfs);
        Some(Self {
            mount: Some(find_widest_mount(procfs, controller, in_initial_namespace)?),
            is_v1: !controller.is_empty(),
            in_initial_namespace,
            cgroup_source: CgroupSource::Procfs,
        })
    }

    /// Opens one of the files of the cgroup at `path` for reading.
    pub fn open_file(&self, path: &[u8], name: &str) -> io::Result<File> {
        let mount = self.mount.as_ref().ok_or(Errno::ENOENT)?;
        let relative = mount.relative(path).ok_or(Errno::ENOENT)?.join(name);
        Ok(openat(&mount.dir, &relative, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    /// Returns whether it is a cgroup v1 hierarchy.
    pub fn is_v1(&self) -> bool {
        self.is_v1
    }

    /// Returns where samples' cgroups must come from when a recording starts.
    pub fn cgroup_source(&self) -> CgroupSource {
        self.cgroup_source
    }

    /// Returns the path of the cgroup that a thread is in, if /proc can tell.
    pub fn cgroup_of(&self, thread: &crate::host::PidDir) -> Option<Box<[u8]>> {
        let controller = if self.is_v1 { "perf_event" } else { "" };
        self.in_initial_namespace.then(|| thread.cgroup_path_in(controller))?
    }

    /// Returns whether a mount shows all of it.
    pub fn is_all_visible(&self) -> bool {
        self.mount.as_ref().is_some_and(|mount| mount.prefix.is_empty())
    }

    /// Visits the key and the path of every visible cgroup, each before its children.
    pub fn walk(&self, visit: impl FnMut(CgroupKey, &[u8])) {
        if let Some(mount) = &self.mount {
            self.walk_from(&mount.prefix, visit);
        }
    }

    /// Like [`Self::walk`], for the cgroup at `root` and its descendants.
    pub fn walk_from(&self, root: &[u8], mut visit: impl FnMut(CgroupKey, &[u8])) {
        let Some(mount) = &self.mount else { return };
        let mut unvisited = vec![root.strip_suffix(b"/").unwrap_or(root).to_vec()];
        while let Some(path) = unvisited.pop() {
            let Some(relative) = mount.relative(&path) else { continue };
            let Ok(key) = sys::cgroup_id(&mount.dir, relative) else { continue };
            visit(key, if path.is_empty() { b"/" } else { &path });
            for name in mount.children(relative) {
                unvisited.push([&path[..], b"/", &name].concat());
            }
        }
    }

    /// Returns the key of the cgroup that is at `path` now.
    pub fn key_at(&self, path: &[u8]) -> Option<CgroupKey> {
        let mount = self.mount.as_ref()?;
        sys::cgroup_id(&mount.dir, mount.relative(path)?).ok()
    }

    /// Returns a process of the container whose root cgroup is at `path`.
    pub fn member_pid(&self, path: &[u8]) -> Option<Pid> {
        /// The child cgroups in which runtimes and init systems put a container's processes.
        const LEAVES: [&str; 5] = ["", "container", "payload", "init.scope", "payload/init.scope"];
        let mount = self.mount.as_ref()?;
        let relative = mount.relative(path)?;
        LEAVES.into_iter().find_map(|leaf| {
            let list_path = relative.join(leaf).join("cgroup.procs");
            let list =
                openat(&mount.dir, &list_path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty());
            let first_line = BufReader::new(File::from(list.ok()?)).lines().next()?.ok()?;
            first_line.parse().ok().map(Pid)
        })
    }

    /// Returns whether it is certain that the cgroup `key`, which was at `path`, has been removed.
    pub fn is_removed(&self, key: CgroupKey, path: &[u8]) -> bool {
        let Some(mount) = self.mount.as_ref().filter(|mount| mount.relative(path).is_some()) else {
            return false;
        };
        // The kernel may have cut the path, or on v1 it may have been renamed. So if it leads
        // elsewhere, the file handle decides.
        self.key_at(path) != Some(key) && sys::open_cgroup_by_id(&mount.dir, key).is_err()
    }

    /// Returns the path of a live cgroup. This is for one whose CGROUP record was lost.
    pub fn path_of(&self, key: CgroupKey) -> Option<Vec<u8>> {
        let mount = self.mount.as_ref()?;
        let dir = sys::open_cgroup_by_id(&mount.dir, key)
            .ok_or_debug(format_args!("cannot open cgroup {key}"))?;
        let full_path = fs::read_link(sys::fd_path(&dir)).ok()?;
        let relative = full_path.strip_prefix(mount.mount_point().ok()?).ok()?;
        let path = [&mount.prefix[..], b"/", relative.as_os_str().as_bytes()].concat();
        (self.key_at(&path) == Some(key)).then_some(path)
    }

    /// Opens the cgroup that a user has named, by its path from the root or by its directory.
    pub fn open(&self, name: &str) -> Result<OpenCgroup> {
        let hierarchy =
            if self.is_v1 { "the v1 perf_event hierarchy" } else { "the cgroup v2 hierarchy" };
        let Some(mount) = &self.mount else {
            let cause =
                format!("cannot find the cgroup '{name}', because no mount shows {hierarchy}");
            return Err(Error::of_kind(ErrorKind::NotFound, cause).with_remedy(
                "Mount it. In a container, use the host's cgroup namespace or mount the host's \
                 /sys/fs/cgroup.",
            ));
        };
        let mount_point = mount.mount_point().unwrap_or_default();
        let from_root = match Path::new(name).strip_prefix(&mount_point) {
            Ok(rest) => format!("{}/{}", text::from_bytes(&mount.prefix), rest.display()),
            Err(_) => name.into(),
        };
        let components: Vec<&str> =
            from_root.split('/').filter(|part| !["", "."].contains(part)).collect();
        let path = format!("/{}", components.join("/"));
        let opened = match mount.relative(path.as_bytes()) {
            Some(relative) if !components.contains(&"..") => {
                openat(&mount.dir, relative, DIR_FLAGS, Mode::empty())
            }
            _ => Err(Errno::ENOENT),
        };
        match opened {
            Ok(dir) => Ok(OpenCgroup { dir, path: path.into_bytes() }),
            Err(errno) => Err(Error::new(format!(
                "cannot open the cgroup {path} in {hierarchy} at {}: {}",
                mount_point.display(),
                errno.desc()
            ))
            .with_remedy(self.suggest_paths(&path))
            .with_source(io::Error::from(errno))),
        }
    }

    fn suggest_paths(&self, wrong_path: &str) -> String {
        let mut known = Vec::new();
        self.walk(|_, path| known.push(text::from_bytes(path).into_owned()));
        let nearest = text::nearest(wrong_path, known.iter().map(String::as_str));
        if nearest.is_empty() {
            "Give its path from that hierarchy's root. It must exist before the recording starts."
                .into()
        } else {
            format!("The nearest paths are: {}.", nearest.join(", "))
        }
    }
}
