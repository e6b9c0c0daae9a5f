//! Calls that concern processes, threads and the kernel's settings.

use super::own_new_fd;
use crate::error::ResultExt;
use crate::model::{CpuId, Pid, Tid};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::{SysconfVar, gettid, sysconf};
use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

const RAISED_NICE: i32 = -15;

/// Returns the size of a page in bytes.
pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as usize)
}

/// Returns an address in the stack that this process started with, or zero if none is known.
pub fn initial_stack_address() -> u64 {
    // SAFETY: the call takes no pointer, and its result is used only as a number.
    unsafe { libc::getauxval(libc::AT_RANDOM) }
}

/// Returns the value of the sysctl `kernel.NAME`, if it can be read and is a number.
pub fn sysctl(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

/// Returns the id of an open namespace that is never reused, or `None` before Linux 6.18.
pub fn namespace_id(namespace: impl AsFd) -> Option<u64> {
    const NS_GET_ID: u32 = 0x8008_b70d;
    let mut id = 0_u64;
    // SAFETY: the request writes one u64, and `id` is one.
    let result = unsafe { libc::ioctl(namespace.as_fd().as_raw_fd(), NS_GET_ID as _, &raw mut id) };
    (result == 0).then_some(id)
}

/// Returns a descriptor that becomes readable when the process has exited.
pub fn pidfd(pid: Pid) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and the result is a new descriptor.
    unsafe { own_new_fd(libc::syscall(libc::SYS_pidfd_open, pid.0, 0)) }
}

/// Returns the wait status of a process that has been reaped, or `None` before Linux 6.15.
pub fn exit_code_of_reaped(pidfd: impl AsFd) -> Option<i32> {
    /// The first version of `struct pidfd_info`.
    #[repr(C)]
    #[derive(Default)]
    struct Info {
        mask: u64,
        cgroup_id: u64,
        ids: [u32; 11],
        exit_code: i32,
    }
    const PIDFD_GET_INFO: u32 = 0xc040_ff0b;
    const PIDFD_INFO_EXIT: u64 = 1 << 3;
    let mut info = Info { mask: PIDFD_INFO_EXIT, ..Info::default() };
    // SAFETY: the request has the size of `Info`, and the kernel reads and writes no more.
    let result =
        unsafe { libc::ioctl(pidfd.as_fd().as_raw_fd(), PIDFD_GET_INFO as _, &raw mut info) };
    (result == 0 && info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code)
}

/// Appends up to `max_bytes` of a thread's memory from `address` on, as far as that is mapped.
pub fn append_memory(tid: Tid, address: u64, max_bytes: usize, out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + max_bytes, 0);
    let size = copy_memory(tid, [(address, max_bytes)], &mut out[start..]);
    out.truncate(start + size.unwrap_or(0));
}

/// Copies ranges of a thread's memory, each an address and a size, to `buffer`. It stops at the
/// first byte that is not mapped, and returns how many it has copied.
pub fn copy_memory(
    tid: Tid,
    ranges: impl IntoIterator<Item = (u64, usize)>,
    buffer: &mut [u8],
) -> nix::Result<usize> {
    let to_remote = |(address, len): (u64, usize)| RemoteIoVec { base: address as usize, len };
    let remote: Vec<RemoteIoVec> = ranges.into_iter().map(to_remote).collect();
    let thread = nix::unistd::Pid::from_raw(tid.0 as i32);
    process_vm_readv(thread, &mut [IoSliceMut::new(buffer)], &remote)
}

/// Tries to make the calling thread run only on `cpu`, and returns whether it does now.
pub fn pin_thread(cpu: CpuId) -> bool {
    let mut cpus = CpuSet::new();
    let this_thread = nix::unistd::Pid::from_raw(0);
    cpus.set(cpu.0 as usize).and_then(|()| sched_setaffinity(this_thread, &cpus)).is_ok()
}

/// Makes the calling thread get its CPU as soon after a wakeup as is allowed, and returns whether
/// that is by the lowest real-time priority.
///
/// That comes only with a limit on how long any such thread of the process may run without
/// sleeping. Else the thread asks for a short slice, which has much the same effect from Linux 6.12.
pub fn make_thread_prompt() -> bool {
    const MAX_RUN_MICROS: u64 = 1_000_000;
    const SLICE_NANOS: u64 = 100_000;
    let has_limit = getrlimit(Resource::RLIMIT_RTTIME).and_then(|(soft, hard)| {
        setrlimit(Resource::RLIMIT_RTTIME, soft.min(MAX_RUN_MICROS), hard)
    });
    let set_policy = |policy: i32, sched_priority: u32, sched_nice: i32, sched_runtime: u64| {
        let attr = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_policy: policy as u32,
            sched_flags: 0,
            sched_nice,
            sched_priority,
            sched_runtime,
            sched_deadline: 0,
            sched_period: 0,
        };
        // SAFETY: the call reads one `sched_attr`, of the size that it states.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0) == 0 }
    };
    let is_real_time = has_limit.is_ok() && set_policy(libc::SCHED_FIFO, 1, 0, 0);
    if !is_real_time {
        log::debug!("cannot run in real time: {}", std::io::Error::last_os_error());
        let nice = if raise_thread_priority() { RAISED_NICE } else { 0 };
        set_policy(libc::SCHED_OTHER, 0, nice, SLICE_NANOS);
    }
    is_real_time
}

/// Tries to make the calling thread run ahead of ordinary tasks, and returns whether it does now.
///
/// This is for threads that lose data when they are late.
pub fn raise_thread_priority() -> bool {
    let tid = gettid().as_raw() as libc::id_t;
    // SAFETY: neither call takes a pointer.
    let is_raised = unsafe {
        libc::getpriority(libc::PRIO_PROCESS, tid) <= RAISED_NICE
            || libc::setpriority(libc::PRIO_PROCESS, tid, RAISED_NICE) == 0
    };
    if !is_raised {
        log::debug!("cannot raise a thread's priority: {}", std::io::Error::last_os_error());
    }
    is_raised
}

/// Sets the calling thread's priority to that of the main thread, whichever thread started it.
pub fn reset_thread_priority() {
    let tid = gettid().as_raw() as libc::id_t;
    // SAFETY: neither call takes a pointer.
    unsafe {
        let nice = libc::getpriority(libc::PRIO_PROCESS, std::process::id());
        libc::setpriority(libc::PRIO_PROCESS, tid, nice);
    }
}

/// Makes the calling thread give way to ordinary tasks. It still gets a quarter of a CPU that it
/// shares with one.
pub fn lower_thread_priority() {
    raise_nice_to(5);
}

/// Makes the calling thread take only what other tasks leave of a CPU, or about 1.5% of it.
pub fn set_lowest_thread_priority() {
    raise_nice_to(19);
}

fn raise_nice_to(nice: i32) {
    let tid = gettid().as_raw() as libc::id_t;
    // SAFETY: neither call takes a pointer.
    unsafe {
        if libc::getpriority(libc::PRIO_PROCESS, tid) < nice {
            libc::setpriority(libc::PRIO_PROCESS, tid, nice);
        }
    }
}

/// Raises the soft limit on `resource` to the hard one, and returns the limit that then holds.
pub fn raise_limit(resource: Resource) -> u64 {
    let raised = getrlimit(resource).and_then(|(_soft, hard)| setrlimit(resource, hard, hard));
    raised.ok_or_debug(format_args!("cannot raise {resource:?}"));
    getrlimit(resource).map_or(0, |(soft, _hard)| soft)
}

/// Returns how much of this process's own memory is resident, or zero if /proc does not say.
pub fn resident_bytes() -> usize {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = |index: usize| statm.split(' ').nth(index)?.parse::<usize>().ok();
    // The second number is all resident pages, and the third those of files.
    pages(1).unwrap_or(0).saturating_sub(pages(2).unwrap_or(0)) * page_size()
}

/// Returns whether this process ignores `signal`, as it does SIGHUP under `nohup`.
pub fn is_signal_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and with no new action the call only writes the
    // old one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes large blocks go back to the kernel when they are freed. glibc otherwise raises that size
/// with each one, and the tables that are read once then stay in each thread's arena.
pub fn unmap_large_blocks_when_freed() {
    // SAFETY: the call takes no pointer, and any thread may make it.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10)
    };
}

/// Returns freed memory to the kernel. glibc otherwise keeps the most that was ever in use.
pub fn release_free_memory() {
    // SAFETY: the call takes no pointer, and any thread may make it.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Gives the calling thread a table of descriptors of its own, which is empty. It needs Linux 5.9.
///
/// # Safety
/// The calling thread never again uses or drops a descriptor that it did not open afterwards.
pub unsafe fn start_empty_fd_table() -> nix::Result<()> {
    // SAFETY: the call takes no pointer, and closes nothing for other threads.
    let result =
        unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    nix::errno::Errno::result(result).map(drop)
}
