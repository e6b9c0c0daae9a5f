//! What /proc says about processes and threads.

use crate::clock::{self, SECOND};
use crate::format::entries::Namespace;
use crate::records::{FileId, Link};
use crate::sys;
use crate::track::{Facts, Mapping, ProcessSnapshot, Sighting, ThreadSnapshot};
use nix::dir::Dir;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
const KERNEL_THREAD_FLAG: u64 = 0x0020_0000;
const LONGEST_COMM: usize = 15;
const FOLDER: OFlag = OFlag::O_PATH.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

/// An executable line of `/proc/PID/maps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapsLine<'a> {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub file: FileId,
    pub path: &'a [u8],
}

impl<'a> MapsLine<'a> {
    /// Paths are any bytes, so only the fields before them are read as text.
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.strip_suffix(b"\n").unwrap_or(line).splitn(6, |&byte| byte == b' ');
        let range = fields.next()?;
        fields.next().filter(|permissions| permissions.get(2) == Some(&b'x'))?;
        let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
        let mut text = || str::from_utf8(fields.next()?).ok();
        let (offset, (major, minor), inode) = (text()?, text()?.split_once(':')?, text()?);
        let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
        let file = FileId {
            major: hex(major)? as u32,
            minor: hex(minor)? as u32,
            inode: inode.parse().ok()?,
        };
        Some(Self {
            start: hex(start)?,
            end: hex(end)?,
            offset: hex(offset)?,
            file,
            path: fields.next().unwrap_or_default().trim_ascii_start(),
        })
    }
}

/// The fields of `/proc/PID/stat` that matter here.
#[derive(Debug, PartialEq, Eq)]
pub struct Stat {
    comm: Box<[u8]>,
    is_dead: bool,
    pub parent_pid: u32,
    is_kernel_thread: bool,
    threads: u64,
    started_ticks: u64,
}

impl Stat {
    /// A comm can hold spaces and brackets, so the other fields count from the last bracket.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (open, close) = (
            bytes.iter().position(|&byte| byte == b'(')?,
            bytes.iter().rposition(|&byte| byte == b')')?,
        );
        let comm = bytes.get(open + 1..close)?;
        let fields: Vec<&str> =
            str::from_utf8(&bytes[close + 1..]).ok()?.split_ascii_whitespace().take(20).collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            comm: comm[..comm.len().min(LONGEST_COMM)].into(),
            is_dead: matches!(*fields.first()?, "Z" | "X"),
            parent_pid: number(1)? as u32,
            is_kernel_thread: number(6)? & KERNEL_THREAD_FLAG != 0,
            threads: number(17)?,
            started_ticks: number(19)?,
        })
    }
}

fn open_in(folder: impl AsFd, name: &str) -> io::Result<File> {
    Ok(openat(folder, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

/// For the small files that /proc gives in one read.
fn read_in<'a>(folder: impl AsFd, name: &str, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let size = open_in(folder, name).ok()?.read(buffer).ok()?;
    Some(&buffer[..size])
}

fn numbered_entries(folder: impl AsFd, name: &str) -> Vec<u32> {
    let Ok(mut entries) = Dir::openat(
        folder,
        name,
        OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
        Mode::empty(),
    ) else {
        return Vec::new();
    };
    entries
        .iter()
        .map_while(Result::ok)
        .filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
        .collect()
}

pub struct Proc {
    root: PathBuf,
    /// Whether its pids are the ones that records carry. If not, it is never asked about a task.
    pub matches_records: bool,
    pub sees_all_tasks: bool,
    /// Set while the kernel's cgroup ids say nothing about some tasks, so that their cgroups are read here.
    reads_cgroups: AtomicBool,
    namespace_device: u64,
    nanos_per_tick: u64,
    /// Without these, the kernel builds and frees an inode for each namespace in each NAMESPACES record.
    /// That nearly doubles the cost of starting a thread.
    _host_namespaces: Vec<File>,
}

impl Proc {
    pub fn new(host_root: &Path) -> Self {
        let is_ours = |root: &PathBuf| {
            fs::read_link(root.join("self"))
                .is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()))
        };
        let root = [PathBuf::from("/proc"), host_root.join("proc")].into_iter().find(is_ours);
        let own_pid_namespace = fs::metadata("/proc/self/ns/pid").ok();
        let links =
            ["/proc/1/ns", "/proc/self/ns"].into_iter().flat_map(fs::read_dir).flatten().flatten();
        let ticks =
            nix::unistd::sysconf(nix::unistd::SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100);
        Self {
            matches_records: root.is_some(),
            root: root.unwrap_or_else(|| "/proc".into()),
            sees_all_tasks: own_pid_namespace
                .as_ref()
                .is_none_or(|link| link.ino() == INITIAL_PID_NAMESPACE),
            reads_cgroups: AtomicBool::new(false),
            namespace_device: own_pid_namespace.map_or(0, |link| link.dev()),
            nanos_per_tick: SECOND / ticks as u64,
            _host_namespaces: links.filter_map(|link| File::open(link.path()).ok()).collect(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn reads_cgroups(&self) -> bool {
        self.reads_cgroups.load(Relaxed)
    }

    pub fn set_reads_cgroups(&self, reads: bool) {
        self.reads_cgroups.store(reads, Relaxed);
    }

    /// The folder of a process or thread. It keeps leading to that one, even if the number is reused.
    pub fn folder(&self, id: u32) -> io::Result<OwnedFd> {
        if !self.matches_records {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(nix::fcntl::open(&self.root.join(id.to_string()), FOLDER, Mode::empty())?)
    }

    pub fn pids(&self) -> Vec<u32> {
        sys::pin(&self.root)
            .ok()
            .filter(|_| self.matches_records)
            .map_or_else(Vec::new, |root| numbered_entries(root, "."))
    }

    pub fn stat(folder: impl AsFd) -> Option<Stat> {
        Stat::parse(read_in(folder, "stat", &mut [0; 1024])?)
    }

    /// When the process started, on the clock of records. A suspend makes it seem later.
    pub fn started(&self, stat: &Stat) -> u64 {
        (stat.started_ticks * self.nanos_per_tick)
            .saturating_add_signed(-clock::namespace_offset("boottime"))
    }

    /// The pid that a process has in its own namespace, and the user that it makes files as.
    pub fn own_ids(folder: impl AsFd) -> Option<(u32, u32)> {
        let status = sys::read_bounded(open_in(folder, "status").ok()?, 1 << 20).ok()?;
        let status = String::from_utf8_lossy(&status);
        let last = |field: &str| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(field))?
                .split_ascii_whitespace()
                .last()?
                .parse()
                .ok()
        };
        Some((last("NStgid:").or_else(|| last("Tgid:"))?, last("Uid:")?))
    }

    /// The threads of `pids` and of all their descendants.
    pub fn family_threads(&self, pids: &[u32]) -> Vec<u32> {
        let parents: Vec<(u32, u32)> = self
            .pids()
            .into_iter()
            .filter_map(|pid| Some((pid, Self::stat(self.folder(pid).ok()?)?.parent_pid)))
            .collect();
        let (mut family, mut next) = (pids.to_vec(), 0);
        while let Some(&parent) = family.get(next) {
            let children: Vec<u32> = parents
                .iter()
                .filter(|&&(pid, its_parent)| {
                    its_parent == parent && pid != std::process::id() && !family.contains(&pid)
                })
                .map(|entry| entry.0)
                .collect();
            family.extend(children);
            next += 1;
        }
        let mut tids: Vec<u32> = family
            .into_iter()
            .flat_map(|pid| {
                self.folder(pid)
                    .map_or_else(|_| vec![pid], |folder| numbered_entries(folder, "task"))
            })
            .collect();
        tids.sort_unstable();
        tids.dedup();
        tids
    }

    /// The namespaces of the host's init, or failing that of its kernel threads or of this process.
    pub fn host_namespaces(&self) -> Vec<Namespace> {
        let candidates = [1, 2, std::process::id()]
            .into_iter()
            .filter_map(|pid| self.facts(self.folder(pid).ok()?, false));
        let seen = candidates
            .map(|facts| facts.namespaces)
            .find(|seen| !seen.is_empty())
            .unwrap_or_default();
        seen.into_iter()
            .map(|Sighting { kind, link, .. }| Namespace {
                kind,
                dev: link.dev,
                inode: link.inode,
                ..Namespace::default()
            })
            .collect()
    }

    /// `with_unique_ids` costs several times as much.
    pub fn facts(&self, thread: impl AsFd, with_unique_ids: bool) -> Option<Facts> {
        let links = openat(&thread, "ns", FOLDER, Mode::empty()).ok()?;
        let sight = |kind: u32, name: &str| -> Option<Sighting> {
            let (inode, unique) = if with_unique_ids {
                let namespace = open_in(&links, name).ok()?;
                (namespace.metadata().ok()?.ino(), sys::namespace_id(&namespace))
            } else {
                let target = nix::fcntl::readlinkat(links.as_fd(), name).ok()?;
                (target.to_str()?.split_once('[')?.1.strip_suffix(']')?.parse().ok()?, None)
            };
            Some(Sighting { kind, link: Link { dev: self.namespace_device, inode }, unique })
        };
        let kinds = (0..).zip(Namespace::KINDS).chain([(Namespace::TIME, "time")]);
        let namespaces = kinds.filter_map(|(kind, name)| sight(kind, name)).collect();
        let children_time = sight(Namespace::TIME, "time_for_children");
        let cgroup = self.cgroup(&thread);
        Some(Facts { at: clock::now(), namespaces, children_time, cgroup })
    }

    /// The thread's cgroup in the hierarchy that the service manager uses, while that is wanted.
    pub fn cgroup(&self, thread: impl AsFd) -> Option<Box<[u8]>> {
        let lines = sys::read_bounded(
            self.reads_cgroups().then(|| open_in(thread, "cgroup"))?.ok()?,
            1 << 16,
        )
        .ok()?;
        managed_cgroup(&lines).map(Box::from)
    }

    /// The link, in a process's folder, to the file that is mapped at exactly this range.
    pub fn mapped_file(start: u64, end: u64) -> String {
        format!("map_files/{start:x}-{end:x}")
    }

    /// Visits the executable mappings of a process. Lines are not kept, so a huge process costs no memory.
    pub fn each_mapping(folder: impl AsFd, mut visit: impl FnMut(MapsLine<'_>)) -> io::Result<()> {
        let (mut lines, mut line) = (BufReader::new(open_in(folder, "maps")?), Vec::new());
        while lines.read_until(b'\n', &mut line)? > 0 {
            MapsLine::parse(&line).into_iter().for_each(&mut visit);
            line.clear();
        }
        Ok(())
    }

    /// Everything about one process. `image` gets a live thread's folder with each mapping.
    pub fn snapshot<I>(
        &self,
        pid: u32,
        mut image: impl FnMut(&OwnedFd, MapsLine<'_>) -> Mapping<I>,
    ) -> Option<ProcessSnapshot<I>> {
        let mut folder = self.folder(pid).ok()?;
        let stat = Self::stat(&folder)?;
        let mut threads = Vec::new();
        if !stat.is_dead {
            threads.push(ThreadSnapshot {
                tid: pid,
                comm: stat.comm.clone(),
                facts: self.facts(&folder, false).unwrap_or_default(),
            });
        }
        for tid in if stat.threads > 1 { numbered_entries(&folder, "task") } else { Vec::new() }
            .into_iter()
            .filter(|&tid| tid != pid)
        {
            let Ok(thread) = openat(&folder, format!("task/{tid}").as_str(), FOLDER, Mode::empty())
            else {
                continue;
            };
            let comm = read_in(&thread, "comm", &mut [0; 64])
                .map(|comm| comm.strip_suffix(b"\n").unwrap_or(comm).into());
            threads.extend(comm.map(|comm| ThreadSnapshot {
                tid,
                comm,
                facts: self.facts(&thread, false).unwrap_or_default(),
            }));
        }
        // A leader that has exited shows no mappings.
        if stat.is_dead {
            folder = self.folder(threads.first()?.tid).ok()?;
        }
        let mut mappings = Vec::new();
        let is_read = stat.is_kernel_thread
            || Self::each_mapping(&folder, |line| mappings.push(image(&folder, line))).is_ok();
        let (parent_pid, started, is_kernel_thread) =
            (stat.parent_pid, self.started(&stat), stat.is_kernel_thread);
        Some(ProcessSnapshot {
            pid,
            parent_pid,
            started,
            is_kernel_thread,
            threads,
            mappings: is_read.then_some(mappings),
        })
    }
}

/// The path of systemd's v1 hierarchy in `/proc/PID/cgroup`, or else that of v2.
fn managed_cgroup(lines: &[u8]) -> Option<&[u8]> {
    let path_in = |controllers: &[u8]| {
        lines.split(|&byte| byte == b'\n').find_map(|line| {
            let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
            fields.next().filter(|&field| field == controllers).and(fields.next())
        })
    };
    let paths = [path_in(b"name=systemd"), path_in(b"")].into_iter().flatten();
    paths
        .map(|path| path.strip_suffix(b" (deleted)").unwrap_or(path))
        .find(|&path| path != b"/")
        .or(Some(b"/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_be_any_bytes() {
        let line =
            MapsLine::parse(b"7f00-7f80 r-xp 00026000 fe:01 131    /a b/\xff (deleted)\n").unwrap();
        assert_eq!(
            line,
            MapsLine {
                start: 0x7f00,
                end: 0x7f80,
                offset: 0x26000,
                file: FileId { major: 254, minor: 1, inode: 131 },
                path: b"/a b/\xff (deleted)"
            }
        );
        assert_eq!(MapsLine::parse(b"7f00-7f80 rwxp 00000000 00:00 0 \n").unwrap().path, b"");
        assert_eq!(MapsLine::parse(b"7f00-7f80 rw-p 00000000 00:00 0 \n"), None);
    }

    #[test]
    fn a_comm_cannot_forge_other_fields() {
        let stat =
            Stat::parse(b"7 (a) Z 9 (b) S 3 7 7 0 -1 4194560 1 0 0 0 0 0 0 0 20 0 4 0 555 0 0")
                .unwrap();
        assert_eq!(
            stat,
            Stat {
                comm: (*b"a) Z 9 (b").into(),
                is_dead: false,
                parent_pid: 3,
                is_kernel_thread: false,
                threads: 4,
                started_ticks: 555
            }
        );
    }

    #[test]
    fn the_fallback_prefers_systemds_hierarchy() {
        assert_eq!(
            managed_cgroup(b"3:perf_event:/\n1:name=systemd:/system.slice/a:b.service\n0::/x\n")
                .unwrap(),
            b"/system.slice/a:b.service"
        );
        assert_eq!(managed_cgroup(b"1:name=systemd:/\n0::/x (deleted)\n").unwrap(), b"/x");
    }
}
