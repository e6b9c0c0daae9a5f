//! `perf_event_open`: the attributes that nsrecord asks for, and what a refusal means.

use super::{CallGraph, EventSpec, Rate, Sampling};
use crate::error::Error;
use crate::format::entries::EventInfo;
use crate::records::{Layout, field};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use perf_event_open_sys::{bindings, bindings::perf_event_attr, ioctls, perf_event_open};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;

pub const SIDEBAND_LAYOUT: Layout = Layout {
    fields: field::TID | field::TIME,
    read_format: 0,
    branch_type: 0,
    user_registers: 0,
    interrupt_registers: 0,
    trailer: true,
    period: 0,
};

/// The user registers that unwinding needs: x29, the link register, sp and pc.
#[cfg(target_arch = "aarch64")]
pub const STACK_REGISTERS: u64 = 0b1111 << 29;
/// The user registers that unwinding needs: the general ones and ip, since any of them can hold a frame's base.
#[cfg(not(target_arch = "aarch64"))]
pub const STACK_REGISTERS: u64 = 0xff_01ff;

/// Whom an event watches.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Everyone,
    Cgroup(BorrowedFd<'a>),
    Thread(u32),
}

/// An open event.
#[derive(Debug)]
pub struct PerfEvent(OwnedFd);

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub time_enabled: u64,
    /// Zero before Linux 6.0.
    pub lost: u64,
}

impl PerfEvent {
    pub fn open(mut attr: perf_event_attr, subject: Subject<'_>, cpu: u32) -> nix::Result<Self> {
        let (pid, flags) = match subject {
            Subject::Everyone => (-1, 0),
            Subject::Cgroup(folder) => (folder.as_raw_fd(), bindings::PERF_FLAG_PID_CGROUP),
            Subject::Thread(tid) => (tid as i32, 0),
        };
        // SAFETY: `attr` is a whole struct with its size set, and outlives the call.
        let fd = Errno::result(unsafe {
            perf_event_open(
                &mut attr,
                pid,
                cpu as i32,
                -1,
                (flags | bindings::PERF_FLAG_FD_CLOEXEC).into(),
            )
        })?;
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub fn set_enabled(&self, enabled: bool) -> nix::Result<()> {
        let request = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: the descriptor is an open event, and neither request takes a pointer.
        Errno::result(unsafe { request(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Sends its records to the ring that `owner` has mapped.
    pub fn write_to(&self, owner: &Self) -> nix::Result<()> {
        // SAFETY: both descriptors are open events, and the request takes no pointer.
        Errno::result(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), owner.0.as_raw_fd()) })
            .map(drop)
    }

    pub fn id(&self) -> nix::Result<u64> {
        let mut id = 0;
        // SAFETY: the request writes one u64, and `id` is one.
        Errno::result(unsafe { ioctls::ID(self.0.as_raw_fd(), &mut id) }).map(|_| id)
    }

    pub fn counts(&self) -> Counts {
        let mut words = [[0; 8]; 3];
        let _ = nix::unistd::read(&self.0, words.as_flattened_mut());
        Counts { time_enabled: u64::from_ne_bytes(words[1]), lost: u64::from_ne_bytes(words[2]) }
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A disabled event that counts nothing.
pub fn dummy_attr(count_lost: bool) -> perf_event_attr {
    // With the default size of zero the kernel would stop reading before `clockid`, and stamp wall time.
    let mut attr = perf_event_attr {
        size: size_of::<perf_event_attr>() as u32,
        type_: EventInfo::SOFTWARE,
        config: bindings::PERF_COUNT_SW_DUMMY.into(),
        ..perf_event_attr::default()
    };
    attr.read_format = u64::from(
        bindings::PERF_FORMAT_TOTAL_TIME_ENABLED
            | if count_lost { bindings::PERF_FORMAT_LOST } else { 0 },
    );
    attr.set_disabled(1);
    // The only kind of clock that PMUs driven by NMI accept.
    attr.set_use_clockid(1);
    attr.clockid = libc::CLOCK_MONOTONIC;
    attr
}

/// Owns a ring and writes nothing, so the ring outlives the events that an offline CPU loses.
pub fn owner_attr(wake_at_bytes: usize) -> perf_event_attr {
    let mut attr = dummy_attr(false);
    attr.set_watermark(1);
    attr.__bindgen_anon_2.wakeup_watermark = wake_at_bytes as u32;
    attr
}

pub fn sideband_attr(count_lost: bool) -> perf_event_attr {
    let mut attr = dummy_attr(count_lost);
    attr.sample_type = SIDEBAND_LAYOUT.fields;
    attr.set_sample_id_all(1);
    // `namespaces` and `cgroup` deliver nothing without a bit such as `task`, nor `mmap2` without `mmap`.
    // `build_id` stays off: on Linux 5.12 it corrupted the records of other profilers.
    attr.set_task(1);
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_mmap(1);
    attr.set_mmap2(1);
    attr.set_namespaces(1);
    attr.set_cgroup(1);
    attr.set_ksymbol(1);
    attr
}

/// `identified` is for a ring that several events share.
pub fn sample_layout(event: &EventSpec, sampling: &Sampling, identified: bool) -> Layout {
    let when = |wanted: bool, fields: u64| if wanted { fields } else { 0 };
    let copies_stack = matches!(sampling.call_graph, CallGraph::Dwarf(_));
    let fields = field::IP | field::TID | field::TIME | field::CGROUP
        | when(identified, field::IDENTIFIER)
        // On a tracepoint, asking for the period would turn a fixed period into one sample a hit.
        | when(event.fixed_period().is_none(), field::PERIOD)
        | when(sampling.call_graph != CallGraph::None, field::CALLCHAIN)
        | when(event.perf_type == EventInfo::TRACEPOINT, field::RAW)
        | when(copies_stack, field::REGS_USER | field::STACK_USER);
    Layout {
        fields,
        user_registers: when(copies_stack, STACK_REGISTERS),
        period: event.fixed_period().unwrap_or(1),
        ..Layout::default()
    }
}

pub fn sample_attr(
    event: &EventSpec,
    sampling: &Sampling,
    layout: &Layout,
    count_lost: bool,
) -> perf_event_attr {
    let mut attr = dummy_attr(count_lost);
    (attr.type_, attr.config) = (event.perf_type, event.config[0]);
    attr.__bindgen_anon_3.config1 = event.config[1];
    attr.__bindgen_anon_4.config2 = event.config[2];
    if let Some(Rate::Frequency(amount) | Rate::Period(amount)) = event.rate {
        attr.__bindgen_anon_1.sample_period = amount;
        attr.set_freq(matches!(event.rate, Some(Rate::Frequency(_))).into());
    }
    (attr.sample_type, attr.sample_regs_user) = (layout.fields, layout.user_registers);
    if let CallGraph::Dwarf(bytes) = sampling.call_graph {
        attr.sample_stack_user = bytes;
    }
    let excludes = |level: char, group: &str| {
        u64::from(
            event.modifiers.contains(|c| group.contains(c)) && !event.modifiers.contains(level),
        )
    };
    attr.set_exclude_user(excludes('u', "ukh"));
    attr.set_exclude_kernel(excludes('k', "ukh"));
    attr.set_exclude_hv(excludes('h', "ukh"));
    attr.set_exclude_host(excludes('H', "GH"));
    attr.set_exclude_guest(excludes('G', "GH"));
    attr.set_precise_ip(event.modifiers.matches('p').count() as u64);
    attr.set_exclude_idle((event.is_clock() && !sampling.idle).into());
    attr
}

pub fn sysctl(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

fn has_capability(number: u32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    effective.unwrap_or(0) >> number & 1 != 0
}

/// The cause and remedy of a refusal. `event` is absent for the events that nsrecord opens for itself.
pub fn explain(errno: Errno, event: Option<&EventSpec>) -> Error {
    let name = event.map_or("perf events", |event| &event.name);
    let failed = |cause: &str| Error::new(format!("cannot open {name}: {cause}"));
    let fastest = sysctl("perf_event_max_sample_rate").unwrap_or(i64::MAX) as u64;
    match (errno, event) {
        (Errno::EACCES | Errno::EPERM, _) => explain_denial(name),
        (Errno::EMFILE | Errno::ENFILE, _) => failed(&format!("the limit on open files (RLIMIT_NOFILE, {}) is reached", getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |limits| limits.0)))
            .remedy("Each CPU needs 4 files and one for each event. Raise it with `ulimit -n` or LimitNOFILE=, or record fewer events."),
        (Errno::ENOSYS, _) => failed("this kernel or sandbox has no perf_event_open").remedy("Use a kernel with CONFIG_PERF_EVENTS, outside gVisor and seccomp filters."),
        (Errno::EINVAL | Errno::E2BIG, None) => {
            let release = nix::sys::utsname::uname().map(|names| names.release().to_string_lossy().into_owned()).unwrap_or_default();
            failed(&format!("Linux {release} does not report cgroups to perf events")).remedy("nsrecord needs Linux 5.7 or later, with CONFIG_CGROUP_PERF.")
        }
        (Errno::EINVAL, Some(EventSpec { rate: Some(Rate::Frequency(hertz)), .. })) if *hertz > fastest => {
            failed(&format!("{hertz} Hz is above kernel.perf_event_max_sample_rate ({fastest})")).remedy("Lower -F, or raise that sysctl.")
        }
        (Errno::ENOENT | Errno::EOPNOTSUPP | Errno::ENODEV | Errno::ENXIO, Some(event)) if event.is_hardware() => {
            failed("this host has no hardware counter that can sample it, as is usual in virtual machines").remedy("Use -e cpu-clock, which is the default and needs no hardware.")
        }
        (Errno::EINVAL, Some(event)) if event.is_hardware() => failed("its PMU refuses these settings, or cannot sample").remedy("Check the terms and modifiers, or use -e cpu-clock."),
        _ => failed(errno.desc()).remedy("Run `nsrecord check` to see what this host allows."),
    }
}

fn explain_denial(name: &str) -> Error {
    let level = sysctl("perf_event_paranoid").unwrap_or(2);
    let denied = |cause: &str| Error::new(format!("not allowed to open {name}: {cause}"));
    match (has_capability(CAP_SYS_ADMIN), has_capability(CAP_PERFMON)) {
        (false, _) if level >= 3 => denied(&format!("at kernel.perf_event_paranoid={level} the kernel demands CAP_SYS_ADMIN"))
            .remedy("Run as root (sudo nsrecord ...). Or set `sysctl kernel.perf_event_paranoid=2`, where CAP_PERFMON is enough."),
        (false, false) => denied(&format!("namespace records need CAP_PERFMON, whatever kernel.perf_event_paranoid is (here {level})")).remedy("Run as root (sudo nsrecord ...), or give nsrecord CAP_PERFMON."),
        _ => denied("the capabilities are there, so a user namespace, a seccomp filter, a security module or the event itself forbids it")
            .remedy("Run in the host's user namespace, and allow perf_event_open in the container's or the unit's profile."),
    }
}
