//! The files in `/proc/PID`.

use super::parse::{self, Memberships, NamespaceIds, Stat, UserPlace};
use crate::error::ResultExt;
use crate::model::{Pid, Tid};
use crate::records::RawMapping;
use crate::sys;
use nix::dir::Dir;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The directory of a process or thread in /proc.
///
/// It keeps leading to that task, even after another has been given the same number.
pub struct PidDir(OwnedFd);

/// A thread's `schedstat`, which can be read again and again.
pub struct RunCounter(File);

impl RunCounter {
    /// Reads how often the thread has been put on a CPU.
    pub fn read(&self) -> Option<u64> {
        let mut buffer = [0; 96];
        let size = self.0.read_at(&mut buffer, 0).ok()?;
        str::from_utf8(&buffer[..size]).ok()?.split_ascii_whitespace().nth(2)?.parse().ok()
    }
}

/// Opens the file `name` in `dir` for reading.
pub(super) fn open_in(dir: impl AsFd, name: &str) -> io::Result<File> {
    Ok(openat(dir, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

/// Returns the names in the directory `name` of `dir` that are numbers.
pub(super) fn numbered_entries(dir: impl AsFd, name: &str) -> Vec<u32> {
    let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    let Some(mut entries) =
        Dir::openat(dir, name, flags, Mode::empty()).ok_or_debug("cannot list tasks")
    else {
        return Vec::new();
    };
    let entries = entries.iter().map_while(Result::ok);
    entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect()
}

impl PidDir {
    /// Opens the directory at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        sys::pin(path).map(Self)
    }

    /// Returns the name of the link to the file that is mapped at exactly this range.
    pub fn map_files_link(start: u64, end: u64) -> String {
        format!("map_files/{start:x}-{end:x}")
    }

    /// Returns the tids of the process's threads.
    pub fn tids(&self) -> Vec<Tid> {
        numbered_entries(self, "task").into_iter().map(Tid).collect()
    }

    /// Opens the directory of one of the process's threads.
    pub fn open_thread(&self, tid: Tid) -> Option<Self> {
        sys::pin_at(self, &format!("task/{tid}"))
            .ok_or_debug(format_args!("cannot open thread {tid}"))
            .map(Self)
    }

    /// Reads `stat`.
    pub fn stat(&self) -> Option<Stat> {
        Stat::parse(self.read_small("stat", &mut [0; 1024])?)
    }

    /// Reads the thread's command name.
    pub fn comm(&self) -> Option<Box<[u8]>> {
        let mut buffer = [0; 64];
        let line = self.read_small("comm", &mut buffer)?;
        Some(line.strip_suffix(b"\n").unwrap_or(line).into())
    }

    /// Reads the pid of the thread's process.
    pub fn process_id(&self) -> Option<Pid> {
        let mut buffer = [0; 512];
        let mut lines = self.read_small("status", &mut buffer)?.split(|&byte| byte == b'\n');
        let digits = lines.find_map(|line| line.strip_prefix(b"Tgid:"))?;
        str::from_utf8(digits).ok()?.trim().parse().ok().map(Pid)
    }

    /// Reads the pid that the process has in its own namespace, and the user that it makes files
    /// as.
    pub fn namespace_ids(&self) -> Option<NamespaceIds> {
        NamespaceIds::parse(&self.read_bounded("status", 1 << 20)?)
    }

    /// Reads the path of the thread's cgroup, in the hierarchy that the service manager uses.
    pub fn cgroup_path(&self) -> Option<Box<[u8]>> {
        Some(parse::managed_cgroup(&self.read_bounded("cgroup", 1 << 16)?).into())
    }

    /// Reads the path of the thread's cgroup in the v1 hierarchy of `controller`, or for "" in v2.
    pub fn cgroup_path_in(&self, controller: &str) -> Option<Box<[u8]>> {
        parse::cgroup_in(&self.read_bounded("cgroup", 1 << 16)?, controller.as_bytes())
            .map(Box::from)
    }

    /// Reads the thread's cgroups in all hierarchies.
    pub fn memberships(&self) -> Option<Memberships> {
        self.read_bounded("cgroup", 1 << 16).map(Memberships)
    }

    /// Opens the count of the thread's turns on a CPU, if the kernel keeps one.
    pub fn run_counter(&self) -> Option<RunCounter> {
        open_in(self, "schedstat").ok().map(RunCounter)
    }

    /// Reads where the thread has entered the kernel, if it is blocked.
    pub fn blocked_at(&self) -> Option<UserPlace> {
        UserPlace::parse(self.read_small("syscall", &mut [0; 256])?)
    }

    /// Visits the name of each function in the thread's kernel stack, innermost first.
    pub fn for_each_kernel_frame(&self, mut visit: impl FnMut(&[u8])) {
        let mut buffer = [0; 4096];
        let lines = self.read_small("stack", &mut buffer).unwrap_or_default();
        // Each line is like `[<0>] do_nanosleep+0x6c/0x140`.
        for line in lines.split(|&byte| byte == b'\n') {
            if let Some(name) = line.split(|byte| b" +".contains(byte)).nth(1) {
                visit(name);
            }
        }
    }

    /// Opens the thread's mount namespace.
    pub fn open_mount_namespace(&self) -> io::Result<File> {
        open_in(self, "ns/mnt")
    }

    /// Returns whether the mount with this id is the root of the thread's mount namespace.
    pub fn has_root_mount(&self, mount_id: u64) -> bool {
        // After a `chroot`, the link shows the path from the namespace's root.
        sys::cached_stat(self, "root").is_ok_and(|root| root.mount_id == mount_id)
            && nix::fcntl::readlinkat(self, "root").is_ok_and(|path| path == "/")
    }

    /// Visits the process's executable mappings. None is kept, so a huge process costs no memory.
    pub fn for_each_mapping(&self, visit: impl FnMut(RawMapping<'_>)) -> io::Result<()> {
        self.visit_maps(parse::executable_mapping, visit)
    }

    /// Does what [`Self::for_each_mapping`] does, for those that are not executable too.
    pub fn for_each_mapping_of_any_kind(
        &self,
        visit: impl FnMut(RawMapping<'_>),
    ) -> io::Result<()> {
        self.visit_maps(parse::mapping, visit)
    }

    /// Opens the process's memory for reading, with addresses as offsets.
    pub fn open_memory(&self) -> io::Result<File> {
        open_in(self, "mem")
    }

    /// Reads the auxiliary vector, which an exec makes and a fork copies.
    pub fn auxiliary_vector(&self) -> Option<Vec<u8>> {
        self.read_bounded("auxv", 4096)
    }

    /// Reads the nanoseconds that the process's time namespace adds to `CLOCK_MONOTONIC`.
    pub fn monotonic_offset(&self) -> i64 {
        let lines = self.read_bounded("timens_offsets", 4096).unwrap_or_default();
        sys::clock::namespace_offset(&String::from_utf8_lossy(&lines), "monotonic")
    }

    fn visit_maps(
        &self,
        parse: fn(&[u8]) -> Option<RawMapping<'_>>,
        mut visit: impl FnMut(RawMapping<'_>),
    ) -> io::Result<()> {
        let mut lines = BufReader::new(open_in(self, "maps")?);
        let mut line = Vec::new();
        while lines.read_until(b'\n', &mut line)? > 0 {
            if let Some(mapping) = parse(&line) {
                visit(mapping);
            }
            line.clear();
        }
        Ok(())
    }

    /// Reads a file that is so small that the kernel returns all of it at once.
    fn read_small<'a>(&self, name: &str, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let size = open_in(self, name)
            .and_then(|mut file| file.read(buffer))
            .ok_or_debug(format_args!("cannot read a task's {name}"))?;
        Some(&buffer[..size])
    }

    fn read_bounded(&self, name: &str, max_bytes: u64) -> Option<Vec<u8>> {
        open_in(self, name)
            .and_then(|file| sys::read_bounded(file, max_bytes))
            .ok_or_debug(format_args!("cannot read a task's {name}"))
    }
}

impl AsFd for PidDir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
