//! The formats of `maps`, `stat`, `status` and `cgroup`. Paths and comms in them can be any bytes.

use crate::model::{CpuId, MonotonicNs, Pid};
use crate::records::{FileId, RawMapping};
use crate::sys::clock;
use crate::util::text;
use nix::unistd::{SysconfVar, sysconf};

/// `PF_KTHREAD`.
const KERNEL_THREAD_FLAG: u64 = 0x0020_0000;
/// `PF_FORKNOEXEC`.
const FORKED_WITHOUT_EXEC_FLAG: u64 = 0x40;
/// The longest comm in a record. A kernel thread's name in /proc can be longer.
const MAX_COMM_BYTES: usize = 15;

/// Parses a line of `maps`, and returns it if it is executable.
pub fn executable_mapping(line: &[u8]) -> Option<RawMapping<'_>> {
    let permissions = line.split(|&byte| byte == b' ').nth(1)?;
    if permissions.get(2) == Some(&b'x') { mapping(line) } else { None }
}

/// Parses a line of `maps`.
pub fn mapping(line: &[u8]) -> Option<RawMapping<'_>> {
    let mut fields = line.strip_suffix(b"\n").unwrap_or(line).splitn(6, |&byte| byte == b' ');
    let range = fields.next()?;
    let _permissions = fields.next()?;
    let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
    let mut next_text = || str::from_utf8(fields.next()?).ok();
    let offset = next_text()?;
    let (major, minor) = next_text()?.split_once(':')?;
    let inode = next_text()?.parse().ok()?;
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    Some(RawMapping {
        start: hex(start)?,
        end: hex(end)?,
        offset: hex(offset)?,
        file: FileId { major: hex(major)? as u32, minor: hex(minor)? as u32, inode },
        path: fields.next().unwrap_or_default().trim_ascii_start(),
    })
}

/// How the scheduler has a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadStatus {
    /// It runs, or could.
    Runnable,
    Uninterruptible,
    /// It sleeps, or has been stopped.
    Interruptible,
}

/// The fields of `stat` that the recorder uses.
#[derive(Debug, PartialEq, Eq)]
pub struct Stat {
    pub comm: Box<[u8]>,
    /// Whether the task has exited. Other threads of its process may still run.
    pub is_zombie: bool,
    pub parent_pid: Pid,
    pub is_kernel_thread: bool,
    /// Whether it still runs the program that it was forked from.
    pub is_forked_without_exec: bool,
    pub thread_count: u64,
    pub status: ThreadStatus,
    /// The CPU on which it runs, is queued, or ran last.
    pub cpu: CpuId,
    /// The wait status of one that has exited. It is zero for a reader without the privilege.
    pub exit_code: Option<i32>,
    started_ticks: u64,
}

impl Stat {
    /// Parses the file. A comm can hold spaces and brackets, so the last bracket ends it.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let comm_start = bytes.iter().position(|&byte| byte == b'(')? + 1;
        let comm_end = bytes.iter().rposition(|&byte| byte == b')')?;
        let comm = bytes.get(comm_start..comm_end)?;
        let rest = str::from_utf8(&bytes[comm_end + 1..]).ok()?;
        let fields: Vec<&str> = rest.split_ascii_whitespace().collect();
        // The numbers are those of proc_pid_stat(5), where the state is field 3.
        let field = |number: usize| fields.get(number - 3).copied();
        let number = |number: usize| field(number)?.parse::<u64>().ok();
        Some(Self {
            comm: comm[..comm.len().min(MAX_COMM_BYTES)].into(),
            is_zombie: matches!(field(3)?, "Z" | "X"),
            parent_pid: Pid(number(4)? as u32),
            is_kernel_thread: number(9)? & KERNEL_THREAD_FLAG != 0,
            is_forked_without_exec: number(9)? & FORKED_WITHOUT_EXEC_FLAG != 0,
            thread_count: number(20)?,
            status: match field(3)? {
                "R" => ThreadStatus::Runnable,
                "D" => ThreadStatus::Uninterruptible,
                _ => ThreadStatus::Interruptible,
            },
            cpu: CpuId(number(39).unwrap_or(0) as u32),
            exit_code: field(52).and_then(|code| code.parse().ok()),
            started_ticks: number(22)?,
        })
    }

    /// Returns when the process started. A suspend of the host makes it seem later.
    pub fn started(&self) -> MonotonicNs {
        let ticks_per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100) as u64;
        clock::from_boottime(self.started_ticks * (1_000_000_000 / ticks_per_second))
    }
}

/// The ids from `status` that say which perf map belongs to a process.
pub struct NamespaceIds {
    /// Its pid in its own pid namespace.
    pub inner_pid: u32,
    /// The user that owns the files that it creates.
    pub fsuid: u32,
}

impl NamespaceIds {
    /// Parses `status`.
    pub fn parse(status: &[u8]) -> Option<Self> {
        let status = String::from_utf8_lossy(status);
        let last_number = |field: &str| {
            let values = status.lines().find_map(|line| line.strip_prefix(field))?;
            values.split_ascii_whitespace().last()?.parse().ok()
        };
        let inner_pid = last_number("NStgid:").or_else(|| last_number("Tgid:"))?;
        Some(Self { inner_pid, fsuid: last_number("Uid:")? })
    }
}

/// Where in its own code a blocked thread has entered the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UserPlace {
    pub sp: u64,
    pub pc: u64,
}

impl UserPlace {
    /// Parses `syscall`, which ends in these two, or says `running`.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace().rev();
        let mut next = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        let (pc, sp) = (next()?, next()?);
        (pc != 0).then_some(Self { sp, pc })
    }
}

/// The lines of a thread's `cgroup`.
pub struct Memberships(pub Vec<u8>);

impl Memberships {
    /// Returns its path in the v1 hierarchy that has `controller`, or in v2 if that is empty.
    pub fn path_in(&self, controller: &str) -> Option<&[u8]> {
        cgroup_in(&self.0, controller.as_bytes())
    }
}

/// Returns a thread's path in systemd's v1 hierarchy, or else in v2, from the lines of `cgroup`.
pub fn managed_cgroup(lines: &[u8]) -> &[u8] {
    let mut paths =
        [cgroup_in(lines, b"name=systemd"), cgroup_in(lines, b"")].into_iter().flatten();
    paths.find(|&path| path != b"/").unwrap_or(b"/")
}

/// Returns a thread's path in the v1 hierarchy that has `controller`, or in v2 if that is empty.
pub fn cgroup_in<'a>(lines: &'a [u8], controller: &[u8]) -> Option<&'a [u8]> {
    lines.split(|&byte| byte == b'\n').find_map(|line| {
        let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
        fields.next()?.split(|&byte| byte == b',').find(|&name| name == controller)?;
        fields.next().map(text::strip_deleted)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_be_any_bytes() {
        let expected = RawMapping {
            start: 0x7f00,
            end: 0x7f80,
            offset: 0x26000,
            file: FileId { major: 254, minor: 1, inode: 131 },
            path: b"/a b/\xff (deleted)",
        };
        let line = b"7f00-7f80 r-xp 00026000 fe:01 131    /a b/\xff (deleted)\n";
        assert_eq!(executable_mapping(line), Some(expected));
        assert_eq!(executable_mapping(b"7f00-7f80 rwxp 00000000 00:00 0 \n").unwrap().path, b"");
        assert_eq!(executable_mapping(b"7f00-7f80 rw-p 00000000 00:00 0 \n"), None);
    }

    #[test]
    fn a_comm_cannot_forge_other_fields() {
        let expected = Stat {
            comm: (*b"a) Z 9 (b").into(),
            is_zombie: false,
            parent_pid: Pid(3),
            is_kernel_thread: false,
            is_forked_without_exec: false,
            thread_count: 4,
            status: ThreadStatus::Interruptible,
            cpu: CpuId(0),
            exit_code: None,
            started_ticks: 555,
        };
        let line = b"7 (a) Z 9 (b) S 3 7 7 0 -1 4194560 1 0 0 0 0 0 0 0 20 0 4 0 555 0 0";
        assert_eq!(Stat::parse(line), Some(expected));
    }

    #[test]
    fn the_fallback_prefers_systemds_hierarchy() {
        assert_eq!(
            managed_cgroup(b"3:perf_event:/\n1:name=systemd:/system.slice/a:b.service\n0::/x\n"),
            b"/system.slice/a:b.service"
        );
        assert_eq!(managed_cgroup(b"1:name=systemd:/\n0::/x (deleted)\n"), b"/x");
    }
}
