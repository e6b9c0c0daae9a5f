//! The cgroup hierarchy that owns `perf_event`, whose ids samples carry. Ids of other hierarchies collide with them.

use super::Proc;
use crate::error::{Error, Result};
use crate::track::ROOT_CGROUP;
use crate::{sys, text};
use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{Mode, fstatat};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const FOLDER: OFlag = OFlag::O_RDONLY.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

/// A mount of the hierarchy.
struct Mount {
    folder: OwnedFd,
    /// The path of its top from the hierarchy's root, which is empty for the root itself.
    prefix: Vec<u8>,
}

pub struct Hierarchy {
    /// Absent if no mount shows where it is in the hierarchy.
    mount: Option<Mount>,
    pub is_v1: bool,
    /// Whether samples may say "root" for tasks that a service manager has put in cgroups.
    pub ids_may_be_useless: bool,
}

/// Undoes mountinfo's `\040`.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let code = part
            .get(..3)
            .and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        path.push(code.unwrap_or(b'\\'));
        path.extend(&part[if code.is_some() { 3 } else { 0 }..]);
    }
    path
}

/// The top and the mount point of each mount of the hierarchy.
fn mounts_in(mountinfo: &[u8], is_v1: bool) -> impl Iterator<Item = (Vec<u8>, PathBuf)> {
    mountinfo.split(|&byte| byte == b'\n').filter_map(move |line| {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let [filesystem, _, options] =
            fields[fields.iter().position(|&field| field == b"-")? + 1..]
        else {
            return None;
        };
        let owns = if is_v1 {
            filesystem == b"cgroup"
                && options.split(|&byte| byte == b',').any(|option| option == b"perf_event")
        } else {
            filesystem == b"cgroup2"
        };
        owns.then_some((
            unescape(fields.get(3)?),
            OsStr::from_bytes(&unescape(fields.get(4)?)).into(),
        ))
    })
}

impl Hierarchy {
    pub fn find(proc: &Proc) -> Self {
        let read = |name: &str| fs::read(proc.path(name)).unwrap_or_default();
        let own = String::from_utf8_lossy(&read("self/cgroup")).into_owned();
        let v1_controllers: Vec<&str> = own
            .lines()
            .filter_map(|line| line.split(':').nth(1))
            .flat_map(|list| list.split(','))
            .filter(|name| !name.is_empty())
            .collect();
        let is_v1 = v1_controllers.contains(&"perf_event");
        let in_initial_namespace = fs::read_link(proc.path("self/ns/cgroup"))
            .map_or(true, |link| link == Path::new("cgroup:[4026531835]"));
        // From inside a container, the mounts of the host's init may still show the whole hierarchy.
        let mut mounts = Vec::new();
        for (process, root) in [("self", PathBuf::from("/")), ("1", proc.path("1/root"))] {
            for (top, point) in mounts_in(&read(&format!("{process}/mountinfo")), is_v1) {
                let Ok(folder) = File::open(root.join(point.strip_prefix("/").unwrap_or(&point)))
                else {
                    continue;
                };
                match sys::cgroup_id(&folder, "") {
                    Ok(ROOT_CGROUP) => {
                        mounts.push(Mount { folder: folder.into(), prefix: Vec::new() })
                    }
                    // In a cgroup namespace the top is relative to a cgroup whose own path nothing reveals.
                    Ok(_) if in_initial_namespace && top != b"/" => {
                        mounts.push(Mount { folder: folder.into(), prefix: top })
                    }
                    _ => {}
                }
            }
        }
        let mount = mounts.into_iter().min_by_key(|mount| mount.prefix.len());
        // On v2, Linux 6.1 and 6.12 give cgroups ids only once a controller is enabled at the root, or bound to v1.
        let no_controller = |mount: &Mount| {
            fs::read(sys::fd_path(&mount.folder).join("cgroup.subtree_control"))
                .is_ok_and(|list| list.trim_ascii().is_empty())
        };
        let ids_may_be_useless = in_initial_namespace
            && (is_v1
                || (v1_controllers.iter().all(|name| name.starts_with("name="))
                    && mount.as_ref().is_some_and(no_controller)));
        Self { mount, is_v1, ids_may_be_useless }
    }

    pub fn is_all_visible(&self) -> bool {
        self.mount.as_ref().is_some_and(|mount| mount.prefix.is_empty())
    }

    /// The mount that shows `path`, and the path within it.
    fn locate<'a>(&self, path: &'a [u8]) -> Option<(&OwnedFd, &'a OsStr)> {
        let mount = self.mount.as_ref()?;
        let relative = match path.strip_prefix(&mount.prefix[..])? {
            b"" | b"/" => b".",
            rest => rest.strip_prefix(b"/")?,
        };
        Some((&mount.folder, OsStr::from_bytes(relative)))
    }

    /// Visits every cgroup's id and path, parents first.
    pub fn walk(&self, mut visit: impl FnMut(u64, &[u8])) {
        let mut waiting: Vec<Vec<u8>> =
            self.mount.iter().map(|mount| mount.prefix.clone()).collect();
        while let Some(path) = waiting.pop() {
            let Some((mount, relative)) = self.locate(&path) else { continue };
            let Ok(id) = sys::cgroup_id(mount, relative) else { continue };
            visit(id, if path.is_empty() { b"/" } else { &path });
            // Most cgroups are leaves, and their link count says so for less than a listing costs.
            if fstatat(mount, relative, AtFlags::empty()).is_ok_and(|status| status.st_nlink == 2) {
                continue;
            }
            let Ok(mut entries) = Dir::openat(mount, relative, FOLDER, Mode::empty()) else {
                continue;
            };
            for entry in entries
                .iter()
                .map_while(Result::ok)
                .filter(|entry| entry.file_type() == Some(Type::Directory))
            {
                let name = entry.file_name().to_bytes();
                waiting.extend(
                    (name != b"." && name != b"..").then(|| [&path, &b"/"[..], name].concat()),
                );
            }
        }
    }

    pub fn id_at(&self, path: &[u8]) -> Option<u64> {
        self.locate(path).and_then(|(mount, relative)| sys::cgroup_id(mount, relative).ok())
    }

    /// A process of a container, in its top cgroup or in the leaf that its runtime or its init adds.
    pub fn resident(&self, path: &[u8]) -> Option<u32> {
        let (mount, relative) = self.locate(path)?;
        ["", "container", "payload", "init.scope", "payload/init.scope"].into_iter().find_map(
            |leaf| {
                let procs = File::from(
                    openat(
                        mount,
                        &Path::new(relative).join(leaf).join("cgroup.procs"),
                        OFlag::O_RDONLY | OFlag::O_CLOEXEC,
                        Mode::empty(),
                    )
                    .ok()?,
                );
                BufReader::new(procs).lines().next()?.ok()?.parse().ok()
            },
        )
    }

    /// Whether it is certain that the cgroup is gone.
    pub fn is_removed(&self, id: u64, path: &[u8]) -> bool {
        let Some((mount, relative)) = self.locate(path) else { return false };
        // A path that leads elsewhere may have been cut by the kernel, or renamed on v1, so the handle decides.
        sys::cgroup_id(mount, relative) != Ok(id) && sys::open_cgroup(mount, id).is_err()
    }

    /// The path of a live cgroup, for when its record was lost.
    pub fn path_of(&self, id: u64) -> Option<Vec<u8>> {
        let mount = self.mount.as_ref()?;
        let top = fs::read_link(sys::fd_path(&mount.folder)).ok()?;
        let found = fs::read_link(sys::fd_path(&sys::open_cgroup(&mount.folder, id).ok()?)).ok()?;
        let path = [&mount.prefix, &b"/"[..], found.strip_prefix(top).ok()?.as_os_str().as_bytes()]
            .concat();
        (self.id_at(&path) == Some(id)).then_some(path)
    }

    /// Opens the cgroup that a user named, from the hierarchy's root or as a path in a mount. Gives its path too.
    pub fn open(&self, name: &str) -> Result<(OwnedFd, Vec<u8>)> {
        let version =
            if self.is_v1 { "the v1 perf_event hierarchy" } else { "the cgroup v2 hierarchy" };
        let Some(mount) = &self.mount else {
            return Err(Error::new(format!("cannot find the cgroup '{name}', because no mount shows {version}"))
                .remedy(
                    "Mount it. In a container, use the host's cgroup namespace or mount the host's /sys/fs/cgroup.",
                ));
        };
        let top = fs::read_link(sys::fd_path(&mount.folder)).unwrap_or_default();
        let within = Path::new(name).strip_prefix(&top).map_or(name.into(), |rest| {
            format!("{}/{}", text::from_bytes(&mount.prefix), rest.display())
        });
        let parts: Vec<&str> = within.split('/').filter(|part| !["", "."].contains(part)).collect();
        let path = format!("/{}", parts.join("/"));
        let opened = self
            .locate(path.as_bytes())
            .filter(|_| !parts.contains(&".."))
            .map_or(Err(Errno::ENOENT), |(mount, relative)| {
                openat(mount, relative, FOLDER, Mode::empty())
            });
        opened.map(|folder| (folder, path.clone().into_bytes())).map_err(|errno| {
            let mut known = Vec::new();
            self.walk(|_, path| known.push(text::from_bytes(path).into_owned()));
            Error::new(format!("cannot open the cgroup {path} in {version} at {}: {}", top.display(), errno.desc()))
                .remedy(match text::nearest(&path, known.iter().map(String::as_str))[..] {
                    [] => "Give its path from that hierarchy's root. It must exist before the recording starts.".into(),
                    ref nearest => format!("The nearest paths are: {}.", nearest.join(", ")),
                })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hierarchy_that_owns_perf_event_counts() {
        let mountinfo = b"1 0 0:30 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
            2 0 0:31 /a\\040b /my\\040cgroups rw shared:7 - cgroup cgroup rw,net_cls,perf_event\n\
            3 0 0:32 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        assert_eq!(
            mounts_in(mountinfo, true).collect::<Vec<_>>(),
            [(b"/a b".to_vec(), "/my cgroups".into())]
        );
        assert_eq!(
            mounts_in(mountinfo, false).collect::<Vec<_>>(),
            [(b"/".to_vec(), "/sys/fs/cgroup/unified".into())]
        );
    }
}
