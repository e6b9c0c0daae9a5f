//! What the kernel's functions in a stack say about a wait, and where those functions are.

use crate::error::{Error, Result, ResultExt};
use crate::host::{Procfs, ThreadStatus};
use crate::model::WaitState;
use crate::symbols::for_each_kallsyms_line;
use foldhash::quality::FixedState;
use std::hash::BuildHasher;
use std::io::Read;
use std::ops::{ControlFlow, Range};

/// System calls, and the functions below them that remain in a stack after tail calls.
const LOCK_FUNCTIONS: &str = "futex futex_waitv futex_wait do_futex futex_lock_pi \
    futex_wait_multiple flock fcntl fcntl_setlk locks_lock_inode_wait semop semtimedop \
    do_semtimedop __do_semtimedop";
const IO_FUNCTIONS: &str = "read write readv writev pread64 pwrite64 vfs_read vfs_write \
    recv recvfrom recvmsg recvmmsg send sendto sendmsg sendmmsg accept accept4 connect sendfile64 \
    splice poll ppoll select pselect6 do_select do_restart_poll epoll_wait epoll_pwait \
    epoll_pwait2 do_epoll_wait ep_poll io_uring_enter io_getevents do_io_getevents msgrcv msgsnd \
    do_msgrcv mq_timedreceive fifo_open";
/// Since Linux 6.18 a thread is throttled by this work, on its way back to user mode.
const THROTTLE_WORK: &str = "throttle_cfs_rq_work";
/// What runs that work. The thread mostly leaves its CPU there.
const TASK_WORK: &str = "task_work_run";
const BUCKET_BITS: u32 = 14;
const TRACEPOINT_PREFIX: &str = "perf_trace_";

/// Returns the state of a thread that has left its CPU below the function `name`, if that tells.
fn state_below(name: &str) -> Option<WaitState> {
    // The compiler adds suffixes such as `.isra.0`, and each architecture has its own prefixes.
    let name = name.split('.').next()?;
    let name = name.rsplit_once("sys_").map_or(name, |(_, call)| call);
    let is_in = |list: &str| list.split(' ').any(|known| known == name);
    if name == THROTTLE_WORK || name == TASK_WORK {
        Some(WaitState::THROTTLED)
    } else if is_in(LOCK_FUNCTIONS) {
        Some(WaitState::LOCK)
    } else {
        is_in(IO_FUNCTIONS).then_some(WaitState::IO)
    }
}

/// A function whose presence in a stack tells a state.
struct TellingFunction {
    addresses: Range<u64>,
    state: WaitState,
}

/// A function's address, by the hash of its name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NamedAddress {
    name_hash: u64,
    address: u64,
}

/// The kernel's functions, as far as waits need them.
#[derive(Default)]
pub struct KernelFunctions {
    /// By address.
    telling: Vec<TellingFunction>,
    /// The scheduler's own functions, which `/proc/PID/stack` leaves out.
    hidden: Vec<Range<u64>>,
    /// Sorted.
    addresses: Vec<NamedAddress>,
    /// For each [`bucket_of`] a hash, and for one more, where it starts in `addresses`.
    bucket_starts: Vec<u32>,
    tells_throttling: bool,
}

fn hash(name: &[u8]) -> u64 {
    FixedState::default().hash_one(name)
}

/// Returns the top bits of a hash. A search of the whole list would miss the cache at each step.
fn bucket_of(name_hash: u64) -> usize {
    (name_hash >> (u64::BITS - BUCKET_BITS)) as usize
}

impl KernelFunctions {
    /// Reads `/proc/kallsyms`. It fails if that hides the addresses.
    pub fn read(procfs: &Procfs) -> Result<Self> {
        let file = std::fs::File::open(procfs.path("kallsyms"));
        let functions = Self::parse(file.context("cannot open /proc/kallsyms")?);
        if functions.telling.is_empty() {
            return Err(Error::new("/proc/kallsyms hides the addresses that tell a lock from I/O")
                .with_remedy("Add CAP_SYSLOG, and keep kernel.kptr_restrict below 2."));
        }
        Ok(functions)
    }

    fn parse(kallsyms: impl Read) -> Self {
        let mut functions = Self::default();
        let mut scheduler = 0..0;
        // The kernel's own symbols come in the order of their addresses, and have no sizes.
        let mut open: Option<(u64, Option<WaitState>)> = None;
        for_each_kallsyms_line(kallsyms, |line| {
            if let Some((start, state)) = open.take_if(|(start, _)| *start < line.address) {
                let addresses = start..line.address;
                match state {
                    Some(state) => functions.telling.push(TellingFunction { addresses, state }),
                    None => functions.hidden.push(addresses),
                }
            }
            if !b"tTwW".contains(&line.kind) || line.name.starts_with(b"__pfx_") {
                return ControlFlow::Continue(());
            }
            let address = line.address;
            functions.addresses.push(NamedAddress { name_hash: hash(line.name), address });
            match str::from_utf8(line.name).unwrap_or_default() {
                _ if !line.module.is_empty() || address == 0 => {}
                "__sched_text_start" => scheduler.start = address,
                "__sched_text_end" => scheduler.end = address,
                "perf_trace_sched_switch" => open = Some((address, None)),
                name if name.starts_with(TRACEPOINT_PREFIX) => {}
                name => {
                    functions.tells_throttling |= name == THROTTLE_WORK;
                    open = state_below(name).map(|state| (address, Some(state))).or(open);
                }
            }
            ControlFlow::Continue(())
        });
        functions.hidden.push(scheduler);
        functions.addresses.sort_unstable();
        functions.addresses.shrink_to_fit();
        let start_of = |bucket: usize| {
            functions.addresses.partition_point(|entry| bucket_of(entry.name_hash) < bucket) as u32
        };
        functions.bucket_starts = (0..=1 << BUCKET_BITS).map(start_of).collect();
        functions
    }

    /// Returns whether the stack of a throttled thread differs from that of a preempted one.
    pub fn tells_throttling(&self) -> bool {
        self.tells_throttling
    }

    /// Returns whether an address is in the scheduler itself, where every wait ends up.
    pub fn is_hidden(&self, address: u64) -> bool {
        self.hidden.iter().any(|range| range.contains(&address))
    }

    /// Returns the address of a function with this name.
    pub fn address_of(&self, name: &[u8]) -> Option<u64> {
        let name_hash = hash(name);
        let &[start, end] = self.bucket_starts.get(bucket_of(name_hash)..)?.first_chunk()?;
        let bucket = &self.addresses[start as usize..end as usize];
        Some(bucket.iter().find(|entry| entry.name_hash == name_hash)?.address)
    }

    /// Returns the state of a thread whose kernel stack has `pcs`, innermost first.
    ///
    /// It is `THROTTLED` for any thread that was preempted where throttled ones are.
    pub fn state_of(&self, status: ThreadStatus, pcs: impl Iterator<Item = u64>) -> WaitState {
        let mut states = pcs.filter_map(|pc| {
            let after = self.telling.partition_point(|function| function.addresses.start <= pc);
            let function = self.telling[..after].last()?;
            function.addresses.contains(&pc).then_some(function.state)
        });
        match status {
            ThreadStatus::Uninterruptible => WaitState::DISK,
            ThreadStatus::Runnable => {
                states.find(|&state| state == WaitState::THROTTLED).unwrap_or(WaitState::RUNNABLE)
            }
            ThreadStatus::Interruptible => {
                states.find(|&state| state != WaitState::THROTTLED).unwrap_or(WaitState::SLEEP)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KALLSYMS: &str = "\
        1000 T __x64_sys_futex\n1000 t __do_sys_futex\n1100 t do_sys_poll.isra.0\n\
        1200 T __x64_sys_clock_nanosleep\n1300 T task_work_run\n1400 T __arm64_sys_recvfrom\n\
        1500 T __sched_text_start\n1500 t __schedule\n1600 T __sched_text_end\n\
        9000 t xfs_log_force\t[xfs]\n";

    #[test]
    fn a_stack_tells_the_state_under_any_spelling_of_its_system_call() {
        use ThreadStatus::*;
        let functions = KernelFunctions::parse(KALLSYMS.as_bytes());
        let state = |status, pc: u64| functions.state_of(status, [0x1510, pc].into_iter()).label();
        let pcs = [0x10ff, 0x1100, 0x1210, 0x1310, 0x1410];
        assert_eq!(pcs.map(|pc| state(Interruptible, pc)), ["lock", "io", "sleep", "sleep", "io"]);
        assert_eq!([0x1010, 0x1310].map(|pc| state(Runnable, pc)), ["runnable", "throttled"]);
        assert_eq!(state(Uninterruptible, 0x1410), "disk");
        assert!(functions.is_hidden(0x1510) && !functions.is_hidden(0x1410));
        assert_eq!(functions.address_of(b"xfs_log_force"), Some(0x9000));
        assert!(!functions.tells_throttling());
    }
}
