//! `nsrecord check`: what this host allows.
//!
//! Each answer comes from trying, because versions and capability bits do not tell what a security
//! module or a sandbox forbids.

use super::RecordOptions;
use super::setup::Setup;
use crate::error::{Error, Result};
use crate::events::{self, CallGraph, Sampling};
use crate::host::{CgroupSource, Hierarchy, PidDir, Procfs, RuntimeDirs, Runtimes};
use crate::model::Pid;
use crate::observers::{Controllers, ObserverOptions, Observers, Scope, probe_oom_kills};
use crate::symbols::KernelSymbols;
use crate::sys;
use crate::util::units;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// How many processes are tried to learn whether others can be read.
const MAX_PROBED_PROCESSES: usize = 20;

/// The outcome of a [`Check`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Recording works, with less.
    Limited,
    /// No recording can start.
    Failed,
}

impl Verdict {
    /// Returns its word in the output.
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Limited => "limited",
            Self::Failed => "failed",
        }
    }
}

/// One thing that was tried, with its outcome. The fields are those of the JSON output.
#[derive(Debug, serde::Serialize)]
pub struct Check {
    /// What was tried, in one word.
    pub check: &'static str,
    pub status: Verdict,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Check {
    fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, status: Verdict::Ok, detail: detail.into(), remedy: None }
    }

    fn limited(check: &'static str, detail: impl Into<String>, remedy: &str) -> Self {
        Self { check, status: Verdict::Limited, detail: detail.into(), remedy: Some(remedy.into()) }
    }

    fn from_error(check: &'static str, status: Verdict, error: &Error) -> Self {
        Self {
            check,
            status,
            detail: error.message().into(),
            remedy: error.remedy().map(String::from),
        }
    }

    /// Returns a check that is ok with `detail`, or limited by the error in `result`.
    fn from_result<T>(check: &'static str, result: Result<T>, detail: &str) -> Self {
        match result {
            Ok(_) => Self::ok(check, detail),
            Err(error) => Self::from_error(check, Verdict::Limited, &error),
        }
    }
}

/// Tries what a recording needs. The first check says whether one can start at all.
pub fn check_host(runtime_dirs: &RuntimeDirs) -> Vec<Check> {
    let mut checks = check_recording(runtime_dirs);
    let tracepoint =
        events::parse_events(&["sched:sched_switch".into()], &Sampling::default(), Path::new("/"));
    checks.push(Check::from_result("tracepoints", tracepoint, "their formats can be read"));

    let procfs = Procfs::new(runtime_dirs.host_root());
    let pids = other_users_pids(&procfs);
    let dirs: Vec<PidDir> = pids
        .iter()
        .filter_map(|pid| procfs.try_pid_dir(pid.leader()))
        .take(MAX_PROBED_PROCESSES)
        .collect();
    checks.extend([
        check_processes(&dirs),
        check_binaries(&dirs),
        check_kernel_symbols(),
        check_priority(),
        check_runtimes(runtime_dirs),
    ]);
    checks
}

/// Opens the events of a recording, and returns the checks that need them.
fn check_recording(runtime_dirs: &RuntimeDirs) -> Vec<Check> {
    // This asks for the largest rings that any default does.
    let options = RecordOptions { runtime_dirs: runtime_dirs.clone(), ..RecordOptions::default() }
        .call_graph(CallGraph::Dwarf(32 << 10));
    let setup = match Setup::open(&options) {
        Ok((setup, _cpus)) => setup,
        Err(error) => return vec![Check::from_error("recording", Verdict::Failed, &error)],
    };
    let header = setup.run_header(&options).segment_header;
    let detail = format!(
        "Linux {}, CPUs {}, kernel.perf_event_paranoid={}",
        header.kernel,
        units::cpu_list(&header.cpus),
        sys::sysctl("perf_event_paranoid").unwrap_or(2)
    );
    let mut checks = vec![Check::ok("recording", detail)];
    for notice in setup.notices().iter().filter(|notice| !notice.is_usual()) {
        checks.push(Check::limited("view", notice.cause(), notice.remedy()));
    }
    checks.push(check_cgroups(setup.hierarchy()));
    checks.push(if setup.counts_lost() {
        Check::ok("losses", "counted exactly for each event")
    } else {
        Check::limited(
            "losses",
            "counted for each ring, not for each event",
            "Linux 6.0 counts them for each event.",
        )
    });
    let cycles = Setup::open(&RecordOptions::default().event("cycles"));
    checks.push(Check::from_result("counters", cycles, "cycles can be sampled"));
    checks.extend(check_observers(&setup.scope()));
    checks
}

/// Returns the checks of what `stats`, `why` and `--waits` need.
fn check_observers(scope: &Scope) -> [Check; 4] {
    let controllers = Controllers::find(&scope.procfs, &scope.hierarchy);
    let stats = match controllers.missing().join(", ") {
        missing if missing.is_empty() => Check::ok("stats", "CPU limits, memory, I/O and pids"),
        missing => Check::limited(
            "stats",
            format!("no cgroup has the counters of {missing}"),
            "Enable these controllers in /sys/fs/cgroup/cgroup.subtree_control, or mount them. A \
             memory controller that is off needs cgroup_enable=memory on the kernel's command line.",
        ),
    };
    let pressure = if fs::read(scope.procfs.path("pressure/cpu")).is_err() {
        let remedy = "Boot with psi=1, on a kernel with CONFIG_PSI.";
        Check::limited("pressure", "the kernel does not measure it", remedy)
    } else if controllers.has_v2() {
        Check::ok("pressure", "for the host and for each cgroup")
    } else {
        let remedy = "Use cgroup v2, or mount it beside v1.";
        Check::limited("pressure", "only for the host, since cgroup v1 has none", remedy)
    };
    let oom = Check::from_result("oom", probe_oom_kills(scope), "kills have a victim and a stack");
    let options = ObserverOptions { stats_interval: None, waits: true, runtime_frames: false };
    let waits = match Observers::open(scope, options) {
        Ok((observers, _)) => observers.waits_error().map_or_else(
            || Check::ok("waits", "the scheduler can be traced"),
            |error| Check::from_error("waits", Verdict::Limited, error),
        ),
        Err(error) => Check::from_error("waits", Verdict::Limited, &error),
    };
    [stats, pressure, oom, waits]
}

fn check_cgroups(hierarchy: &Hierarchy) -> Check {
    if hierarchy.is_v1() {
        Check::ok(
            "cgroups",
            "v1: containers come from the perf_event hierarchy, and host services from /proc",
        )
    } else if hierarchy.cgroup_source() == CgroupSource::Kernel {
        Check::ok("cgroups", "v2")
    } else {
        Check::limited(
            "cgroups",
            "v2 without a controller, so the kernel may give no ids and /proc stands in",
            "Enable one: echo +pids >/sys/fs/cgroup/cgroup.subtree_control",
        )
    }
}

/// Returns other users' processes, since reading those takes most privilege. If there are too few
/// to judge by, this user's follow. Kernel threads are left out.
fn other_users_pids(procfs: &Procfs) -> Vec<Pid> {
    let own_pid = Pid(std::process::id());
    let own_uid = nix::unistd::geteuid().as_raw();
    let has_memory = |pid: &Pid| {
        fs::read(procfs.path(&format!("{pid}/statm"))).is_ok_and(|sizes| !sizes.starts_with(b"0 "))
    };
    let is_own_users = |pid: &Pid| {
        fs::metadata(procfs.path(&pid.to_string())).is_ok_and(|dir| dir.uid() == own_uid)
    };
    let (own_users, mut pids): (Vec<Pid>, Vec<Pid>) = procfs
        .pids()
        .into_iter()
        .filter(|pid| *pid != own_pid && has_memory(pid))
        .partition(is_own_users);
    // A single one may be closed for reasons of its own.
    if pids.len() <= 1 {
        pids.extend(own_users);
        pids.push(own_pid);
    }
    pids
}

fn check_processes(dirs: &[PidDir]) -> Check {
    if dirs.iter().any(|dir| sys::pin_at(dir, "ns/mnt").is_ok()) {
        return Check::ok("processes", "other processes' namespaces and roots can be read");
    }
    Check::limited(
        "processes",
        "other processes are closed, so those older than a recording have no namespaces or \
         functions",
        "Run as root, or add CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH.",
    )
}

fn can_pin_any_mapping(dir: &PidDir) -> bool {
    let mut can_pin = false;
    // A process whose mappings cannot be listed has none that can be pinned.
    let _ = dir.for_each_mapping(|mapping| {
        let link = PidDir::map_files_link(mapping.start, mapping.end);
        can_pin = can_pin || sys::pin_at(dir, &link).is_ok();
    });
    can_pin
}

fn check_binaries(dirs: &[PidDir]) -> Check {
    if dirs.iter().any(can_pin_any_mapping) {
        return Check::ok(
            "binaries",
            "mapped binaries can be opened, also deleted ones and those of containers",
        );
    }
    Check::limited(
        "binaries",
        "/proc/PID/map_files is closed, so deleted binaries and those on overlayfs may have no \
         names",
        "Run as root, or add CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH and CAP_CHECKPOINT_RESTORE.",
    )
}

fn check_kernel_symbols() -> Check {
    if KernelSymbols::default().text_range().is_ok() {
        return Check::ok("kernel", "its functions have names");
    }
    Check::limited(
        "kernel",
        "/proc/kallsyms hides addresses, so the kernel's functions have no names",
        "Run as root or add CAP_SYSLOG, and keep kernel.kptr_restrict below 2.",
    )
}

fn check_priority() -> Check {
    if std::thread::spawn(sys::raise_thread_priority).join().unwrap_or(false) {
        return Check::ok("priority", "readers run ahead of ordinary tasks");
    }
    Check::limited(
        "priority",
        "readers cannot raise their priority, so a busy host may lose samples",
        "Add CAP_SYS_NICE, or set LimitNICE=-15.",
    )
}

fn check_runtimes(runtime_dirs: &RuntimeDirs) -> Check {
    let present =
        Runtimes::new(runtime_dirs).map(|runtimes| runtimes.present()).unwrap_or_default();
    if !present.is_empty() {
        return Check::ok("names", format!("from the files of {}", present.join(", ")));
    }
    Check::limited(
        "names",
        "no runtime's files were found, so containers would show by id",
        "Run as root. If a runtime keeps them elsewhere, say where: --docker-root, \
         --containerd-root, --host-root.",
    )
}
