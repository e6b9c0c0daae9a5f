//! A container's first process, whose exit status is the container's.

use crate::host::{Hierarchy, PidDir, Procfs};
use crate::model::Pid;
use crate::sys;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// How many of a cgroup's processes are tried. The kernel lists the oldest first.
const MAX_CANDIDATES: usize = 4;

/// A process that has the pid 1 in its own pid namespace.
pub struct InitProcess {
    pidfd: OwnedFd,
    dir: PidDir,
}

/// Returns a status of `wait` as shells give it.
fn shell_status(wait_status: i32) -> u8 {
    if libc::WIFSIGNALED(wait_status) {
        128 | libc::WTERMSIG(wait_status) as u8
    } else {
        libc::WEXITSTATUS(wait_status) as u8
    }
}

impl InitProcess {
    /// Finds it in the cgroup at `path`. One that was started from within that cgroup is a sandbox
    /// in the container, and does not count.
    pub fn find(path: &[u8], hierarchy: &Hierarchy, procfs: &Procfs) -> Option<Self> {
        let list = BufReader::new(hierarchy.open_file(path, "cgroup.procs").ok()?);
        let pids = list.lines().take(MAX_CANDIDATES).map_while(|line| line.ok()?.parse().ok());
        pids.map(Pid).filter(|&pid| pid != Pid(1)).find_map(|pid| {
            let dir = procfs.try_pid_dir(pid.leader())?;
            if dir.namespace_ids()?.inner_pid != 1 {
                return None;
            }
            let pidfd = sys::pidfd(pid).ok()?;
            // This also shows that the pid was still the directory's when the pidfd was opened.
            let parent = procfs.try_pid_dir(dir.stat()?.parent_pid.leader())?;
            (hierarchy.cgroup_of(&parent).as_deref() != Some(path)).then_some(Self { pidfd, dir })
        })
    }

    /// Returns its status, after it has exited. Before Linux 6.15, only until it is reaped.
    pub fn exit_status(&self) -> Option<u8> {
        let of_zombie =
            self.dir.stat().filter(|stat| stat.is_zombie).and_then(|stat| stat.exit_code);
        of_zombie.or_else(|| sys::exit_code_of_reaped(&self.pidfd)).map(shell_status)
    }
}

/// The descriptor becomes readable when the process has exited.
impl AsFd for InitProcess {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}
