//! Builds records as the kernel would write them.
//!
//! Each function returns one whole record. [`SyntheticHost`] returns those of many processes, with
//! samples that a seeded [`Rng`] chooses.

use crate::records::{
    Header, SampleFields, SampleFormat, bytes_of, callchain_marker, kind, misc, pack_u32s,
};

/// The sample fields that the recorder asks for with one clock event and frame-pointer stacks.
pub const FORMAT: SampleFormat = SampleFormat {
    fields: SampleFields::IP
        .union(SampleFields::TID)
        .union(SampleFields::TIME)
        .union(SampleFields::CALLCHAIN)
        .union(SampleFields::CGROUP),
    read_format: 0,
    branch_sample_type: 0,
    regs_user: 0,
    regs_intr: 0,
    sample_id_all: false,
    period: 10_101_010,
    max_stack: crate::records::DEFAULT_MAX_STACK,
};

/// Returns a sample in user code, in [`FORMAT`]. `stack` is innermost first.
pub fn sample(time: u64, pid: u32, cgroup: u64, stack: &[u64]) -> Vec<u8> {
    let chain_length = stack.len() as u64 + 1;
    let head = [stack[0], pack_u32s(pid, pid), time, chain_length, callchain_marker::USER];
    let words = head.into_iter().chain(stack.iter().copied()).chain([cgroup]);
    Header::wrap(kind::SAMPLE, misc::USER, &bytes_of(words))
}

/// The same as [`FORMAT`], with a copy of the user stack.
pub const FORMAT_WITH_COPIES: SampleFormat = SampleFormat {
    fields: FORMAT.fields.union(SampleFields::REGS_USER).union(SampleFields::STACK_USER),
    regs_user: crate::events::attr::UNWIND_REGS_MASK,
    ..FORMAT
};

/// Returns a sample in [`FORMAT_WITH_COPIES`] that has the calling thread's stack, below `depth` more
/// frames. It is said to be of the process `pid`.
pub fn sample_of_own_stack(pid: u32, cgroup: u64, depth: usize) -> Vec<u8> {
    const COPY_BYTES: usize = 32 << 10;
    const ABI_64: u64 = 2;
    let mut capture = crate::unwind::capture::capture_at_depth(depth);
    let copied_bytes = capture.stack.len().min(COPY_BYTES);
    capture.stack.resize(COPY_BYTES, 0);
    let body = [
        bytes_of([capture.libgcc_frames[0], pack_u32s(pid, pid), 0, 0, ABI_64]),
        capture.regs,
        bytes_of([COPY_BYTES as u64]),
        capture.stack,
        bytes_of([copied_bytes as u64, cgroup]),
    ];
    Header::wrap(kind::SAMPLE, misc::USER, &body.concat())
}

/// The fields with which every record other than a sample ends.
struct Trailer {
    /// The process that was running when the kernel wrote the record.
    pid: u32,
    time: u64,
}

/// Returns a record of `words`, then `text` if there is any, and then `trailer`.
fn sideband(kind: u32, misc: u16, words: &[u64], text: Option<&str>, trailer: Trailer) -> Vec<u8> {
    let mut body = bytes_of(words.iter().copied());
    if let Some(text) = text {
        body.extend(text.bytes());
        body.push(0);
        body.resize(body.len().next_multiple_of(8), 0);
    }
    body.extend(bytes_of([pack_u32s(trailer.pid, trailer.pid), trailer.time]));
    Header::wrap(kind, misc, &body)
}

/// Returns the record of `parent` forking the process `pid`.
pub fn fork(time: u64, pid: u32, parent: u32) -> Vec<u8> {
    let words = [pack_u32s(pid, parent), pack_u32s(pid, parent), time];
    sideband(kind::FORK, 0, &words, None, Trailer { pid: parent, time })
}

/// Returns the record of the exit of the process `pid`, whose parent is init.
pub fn exit(time: u64, pid: u32) -> Vec<u8> {
    sideband(
        kind::EXIT,
        0,
        &[pack_u32s(pid, 1), pack_u32s(pid, 1), time],
        None,
        Trailer { pid, time },
    )
}

/// Returns the record of an exec, after which the process has the name `comm`.
pub fn exec(time: u64, pid: u32, comm: &str) -> Vec<u8> {
    sideband(kind::COMM, misc::COMM_EXEC, &[pack_u32s(pid, pid)], Some(comm), Trailer { pid, time })
}

/// Returns the record of an executable mapping of the first `size` bytes of the file at `path`.
pub fn map(time: u64, pid: u32, start: u64, size: u64, path: &str) -> Vec<u8> {
    let offset = 0;
    let device = pack_u32s(8, 1);
    let inode = 42;
    let generation = 0;
    let mode = pack_u32s((libc::PROT_READ | libc::PROT_EXEC) as u32, libc::MAP_PRIVATE as u32);
    let words = [pack_u32s(pid, pid), start, size, offset, device, inode, generation, mode];
    sideband(kind::MMAP2, misc::USER, &words, Some(path), Trailer { pid, time })
}

/// Returns the record of a new cgroup.
pub fn cgroup(time: u64, id: u64, path: &str) -> Vec<u8> {
    sideband(kind::CGROUP, 0, &[id], Some(path), Trailer { pid: 1, time })
}

/// Returns the record of the namespaces of `pid`, whose `inodes` are in the kernel's order.
///
/// `running_pid` is the parent after a fork, and `pid` itself after `unshare` or `setns`.
pub fn namespaces(time: u64, pid: u32, running_pid: u32, inodes: &[u64]) -> Vec<u8> {
    const DEVICE: u64 = 4;
    let mut words = vec![pack_u32s(pid, pid), inodes.len() as u64];
    for &inode in inodes {
        words.extend([DEVICE, inode]);
    }
    sideband(kind::NAMESPACES, 0, &words, None, Trailer { pid: running_pid, time })
}

/// A linear congruential generator of random numbers. Its field is the seed.
pub struct Rng(pub u64);

impl Rng {
    /// Returns a number below `limit`, which must be at most 2³².
    pub fn below(&mut self, limit: u64) -> u64 {
        const MULTIPLIER: u64 = 6_364_136_223_846_793_005;
        const INCREMENT: u64 = 1_442_695_040_888_963_407;
        self.0 = self.0.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT);
        (self.0 >> 32) % limit
    }
}

/// A host with these numbers of processes, cgroups and distinct stacks, all equally busy.
#[derive(Clone, Copy, Debug)]
pub struct SyntheticHost {
    pub processes: u32,
    pub cgroups: u64,
    pub stacks: u64,
}

impl SyntheticHost {
    pub const TYPICAL: Self = Self { processes: 100, cgroups: 20, stacks: 2000 };
    /// This is above `pid_max`, so that no process of the real host is ever looked at.
    const FIRST_PID: u32 = 5_000_000;
    const FIRST_CGROUP_ID: u64 = 1 << 40;
    const CODE_START: u64 = 0x40_0000;

    /// Returns the records that create its cgroups and start its processes.
    pub fn setup(self, time: u64) -> Vec<Vec<u8>> {
        let mut records = Vec::new();
        for index in 0..self.cgroups {
            let path = format!("/system.slice/unit-{index}.service");
            records.push(cgroup(time, Self::FIRST_CGROUP_ID + index, &path));
        }
        for pid in Self::FIRST_PID..Self::FIRST_PID + self.processes {
            records.push(fork(time, pid, 1));
            records.push(namespaces(time, pid, 1, &[1, 2, 3, 4, 5, 6, 7]));
            records.push(exec(time, pid, &format!("app-{}", pid % 50)));
            records.push(map(time, pid, Self::CODE_START, 1 << 28, "/usr/bin/app"));
        }
        records
    }

    /// Returns a sample of a random process with a random stack of ten frames.
    pub fn sample(self, time: u64, rng: &mut Rng) -> Vec<u8> {
        let process = rng.below(self.processes.into());
        let stack = rng.below(self.stacks);
        // Each function has four callees, so stacks share their outer frames as real ones do.
        let frames: [u64; 10] = std::array::from_fn(|depth| {
            Self::CODE_START + (stack >> (2 * depth)) * 160 + depth as u64 * 16
        });
        let pid = Self::FIRST_PID + process as u32;
        sample(time, pid, Self::FIRST_CGROUP_ID + process % self.cgroups, &frames)
    }
}
