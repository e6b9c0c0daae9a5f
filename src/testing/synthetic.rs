//! Records as the kernel would write them.

use crate::records::{Header, Layout, bytes_of, context, field, kind, misc, pair};

/// What the recorder asks for with one clock event and frame-pointer stacks.
pub const LAYOUT: Layout = Layout {
    fields: field::IP | field::TID | field::TIME | field::CALLCHAIN | field::CGROUP,
    read_format: 0,
    branch_type: 0,
    user_registers: 0,
    interrupt_registers: 0,
    trailer: false,
    period: 10_101_010,
};

/// A sample in user code. `stack` is innermost first.
pub fn sample(time: u64, pid: u32, cgroup: u64, stack: &[u64]) -> Vec<u8> {
    let head = [stack[0], pair(pid, pid), time, stack.len() as u64 + 1, context::USER];
    Header::wrap(
        kind::SAMPLE,
        misc::USER,
        &bytes_of(head.into_iter().chain(stack.iter().copied()).chain([cgroup])),
    )
}

fn sideband(
    kind: u32,
    misc: u16,
    (time, actor): (u64, u32),
    fields: &[u64],
    text: Option<&str>,
) -> Vec<u8> {
    let mut body = bytes_of(fields.iter().copied());
    body.extend(text.into_iter().flat_map(|text| text.bytes().chain([0])));
    body.resize(body.len().next_multiple_of(8), 0);
    body.extend(bytes_of([pair(actor, actor), time]));
    Header::wrap(kind, misc, &body)
}

pub fn fork(time: u64, pid: u32, parent: u32) -> Vec<u8> {
    sideband(kind::FORK, 0, (time, parent), &[pair(pid, parent), pair(pid, parent), time], None)
}

pub fn exit(time: u64, pid: u32) -> Vec<u8> {
    sideband(kind::EXIT, 0, (time, pid), &[pair(pid, 1), pair(pid, 1), time], None)
}

pub fn exec(time: u64, pid: u32, comm: &str) -> Vec<u8> {
    sideband(kind::COMM, misc::COMM_EXEC, (time, pid), &[pair(pid, pid)], Some(comm))
}

pub fn map(time: u64, pid: u32, start: u64, size: u64, path: &str) -> Vec<u8> {
    sideband(
        kind::MMAP2,
        misc::USER,
        (time, pid),
        &[pair(pid, pid), start, size, 0, pair(8, 1), 42, 0, pair(5, 2)],
        Some(path),
    )
}

pub fn cgroup(time: u64, id: u64, path: &str) -> Vec<u8> {
    sideband(kind::CGROUP, 0, (time, 1), &[id], Some(path))
}

/// `actor` is the parent after a fork, and the task itself after a move.
pub fn namespaces(time: u64, pid: u32, actor: u32, inodes: &[u64]) -> Vec<u8> {
    let fields: Vec<u64> = [pair(pid, pid), inodes.len() as u64]
        .into_iter()
        .chain(inodes.iter().flat_map(|&inode| [4, inode]))
        .collect();
    sideband(kind::NAMESPACES, 0, (time, actor), &fields, None)
}

/// A seeded source of numbers.
pub struct Rng(pub u64);

impl Rng {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) % limit
    }
}

/// A host with this many of each thing, all equally busy.
#[derive(Clone, Copy, Debug)]
pub struct SyntheticHost {
    pub processes: u32,
    pub cgroups: u64,
    pub stacks: u64,
}

impl SyntheticHost {
    pub const TYPICAL: Self = Self { processes: 100, cgroups: 20, stacks: 2000 };
    /// Above `pid_max`, so that no process of the real host is ever looked at.
    const FIRST_PID: u32 = 5_000_000;
    const CODE: u64 = 0x40_0000;

    /// The records that bring its cgroups and processes about.
    pub fn setup(self, time: u64) -> Vec<Vec<u8>> {
        let cgroups = (0..self.cgroups).map(|index| {
            cgroup(time, (1 << 40) + index, &format!("/system.slice/unit-{index}.service"))
        });
        let process = |pid: u32| {
            [
                fork(time, pid, 1),
                namespaces(time, pid, 1, &[1, 2, 3, 4, 5, 6, 7]),
                exec(time, pid, &format!("app-{}", pid % 50)),
                map(time, pid, Self::CODE, 1 << 28, "/usr/bin/app"),
            ]
        };
        cgroups
            .chain((Self::FIRST_PID..Self::FIRST_PID + self.processes).flat_map(process))
            .collect()
    }

    pub fn sample(self, time: u64, rng: &mut Rng) -> Vec<u8> {
        let (process, stack) = (rng.below(self.processes.into()), rng.below(self.stacks));
        let frames: [u64; 10] = std::array::from_fn(|depth| {
            Self::CODE + (stack >> (2 * depth)) * 160 + depth as u64 * 16
        });
        sample(time, Self::FIRST_PID + process as u32, (1 << 40) + process % self.cgroups, &frames)
    }
}
