//! The cause and the remedy of each way in which `perf_event_open` can refuse.

use super::{EventSpec, Rate};
use crate::error::{Error, ErrorKind};
use crate::sys;
use crate::util::units;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use std::io;

const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;

/// Returns the error to show for `errno`. `event` is `None` for the recorder's own events.
pub fn describe_open_error(errno: Errno, event: Option<&EventSpec>) -> Error {
    let name = event.map_or("perf events", |event| &event.name);
    let is_hardware = event.is_some_and(EventSpec::is_hardware);
    let pmu_cpus = event.and_then(|event| event.pmu_cpus.as_deref());
    let frequency = match event.and_then(|event| event.rate) {
        Some(Rate::Frequency(hertz)) => hertz,
        _ => 0,
    };
    let max_frequency = sys::sysctl("perf_event_max_sample_rate").unwrap_or(i64::MAX) as u64;
    let refusal =
        |kind: ErrorKind, cause: &str| Error::of_kind(kind, format!("cannot open {name}: {cause}"));
    let failed = |cause: &str| refusal(ErrorKind::Other, cause);
    let unsupported = |cause: &str| refusal(ErrorKind::Unsupported, cause);
    let error = match errno {
        Errno::EACCES | Errno::EPERM => describe_denial(name),
        Errno::EMFILE | Errno::ENFILE => return describe_file_limit(errno, name),
        Errno::ENOSYS => unsupported("this kernel or sandbox has no perf_event_open").with_remedy(
            "Use a kernel with CONFIG_PERF_EVENTS, outside gVisor and seccomp filters.",
        ),
        Errno::EINVAL | Errno::E2BIG if event.is_none() => {
            let uname = nix::sys::utsname::uname();
            let release =
                uname.map(|names| names.release().display().to_string()).unwrap_or_default();
            unsupported(&format!("Linux {release} does not report cgroups to perf events"))
                .with_remedy("nsrecord needs Linux 5.7 or later, with CONFIG_CGROUP_PERF.")
        }
        Errno::EINVAL if frequency > max_frequency => failed(&format!(
            "{frequency} Hz is above kernel.perf_event_max_sample_rate ({max_frequency})"
        ))
        .with_remedy("Lower -F, or raise that sysctl."),
        Errno::ENOENT if pmu_cpus.is_some() => {
            let cpus = pmu_cpus.unwrap_or_default();
            let list = if cpus.is_empty() { "none".into() } else { units::cpu_list(cpus) };
            unsupported(&format!("none of the sampled CPUs can count it; its PMU has: {list}"))
                .with_remedy("Name the PMU of their kind of core, or change -C.")
        }
        Errno::ENOENT | Errno::EOPNOTSUPP | Errno::ENODEV | Errno::ENXIO if is_hardware => {
            unsupported(
                "this host has no hardware counter that can sample it, as is usual in virtual \
                 machines",
            )
            .with_remedy("Use -e cpu-clock, which is the default and needs no hardware.")
        }
        Errno::EINVAL if is_hardware => {
            unsupported("its PMU refuses these settings, or cannot sample")
                .with_remedy("Check the terms and modifiers, or use -e cpu-clock.")
        }
        _ => failed(errno.desc()).with_remedy("Run `nsrecord check` to see what this host allows."),
    };
    error.with_source(io::Error::from(errno))
}

/// Returns the error for `EMFILE` or `ENFILE` while `name` was being opened.
pub fn describe_file_limit(errno: Errno, name: &str) -> Error {
    let error = if errno == Errno::ENFILE {
        Error::new(format!("cannot open {name}: the host's limit on open files is reached"))
            .with_remedy("Raise fs.file-max.")
    } else {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _hard)| soft);
        Error::new(format!(
            "cannot open {name}: the limit on open files (RLIMIT_NOFILE, {limit}) is reached"
        ))
        .with_remedy("Raise it with `ulimit -n` or LimitNOFILE=.")
    };
    error.with_source(io::Error::from(errno))
}

fn describe_denial(name: &str) -> Error {
    let paranoid = sys::sysctl("perf_event_paranoid").unwrap_or(2);
    let denied = |cause: &str| {
        Error::of_kind(ErrorKind::PermissionDenied, format!("not allowed to open {name}: {cause}"))
    };
    let is_admin = has_capability(CAP_SYS_ADMIN);
    if !is_admin && paranoid >= 3 {
        denied(&format!(
            "at kernel.perf_event_paranoid={paranoid} the kernel demands CAP_SYS_ADMIN"
        ))
        .with_remedy(
            "Run as root (sudo nsrecord ...). Or set `sysctl kernel.perf_event_paranoid=2`, \
                 where CAP_PERFMON is enough.",
        )
    } else if !is_admin && !has_capability(CAP_PERFMON) {
        denied(&format!(
            "namespace records need CAP_PERFMON, whatever kernel.perf_event_paranoid is \
             (here {paranoid})"
        ))
        .with_remedy("Run as root (sudo nsrecord ...), or give nsrecord CAP_PERFMON.")
    } else {
        denied(
            "the capabilities are there, so a user namespace, a seccomp filter, a security module \
             or the event itself forbids it",
        )
        .with_remedy(
            "Run in the host's user namespace, and allow perf_event_open in the container's or \
             the unit's profile.",
        )
    }
}

/// Returns whether this process has the capability with this number in its effective set.
fn has_capability(number: u32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("CapEff:")).unwrap_or_default();
    u64::from_str_radix(digits.trim(), 16).is_ok_and(|effective| effective >> number & 1 != 0)
}
