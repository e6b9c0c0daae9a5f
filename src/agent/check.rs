//! `nsrecord check`: what this host allows. Each answer comes from trying, not from versions or capability bits.

use super::RecordOptions;
use super::setup::Setup;
use crate::error::Error;
use crate::host::{DataRoots, Proc, Runtimes};
use crate::ring::{self, CallGraph, Sampling};
use crate::symbols::KernelNames;
use crate::{sys, text};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Recording works, with less.
    Limited,
    Failed,
}

#[derive(Debug, serde::Serialize)]
pub struct Check {
    pub check: &'static str,
    pub status: Verdict,
    pub detail: String,
    pub remedy: Option<String>,
}

fn verdict(check: &'static str, outcome: Result<String, Error>) -> Check {
    match outcome.map_err(Error::into_parts) {
        Ok(detail) => Check { check, status: Verdict::Ok, detail, remedy: None },
        Err((detail, remedy)) => Check { check, status: Verdict::Limited, detail, remedy },
    }
}

fn either(holds: bool, good: &str, bad: &str, remedy: &str) -> Result<String, Error> {
    if holds { Ok(good.into()) } else { Err(Error::new(bad).remedy(remedy)) }
}

/// Some processes with code of their own, and if possible other users', since those need more privilege.
fn strangers(proc: &Proc) -> Vec<u32> {
    let is_user_process = |pid: &u32| {
        *pid != std::process::id()
            && std::fs::read(proc.path(&format!("{pid}/statm")))
                .is_ok_and(|sizes| !sizes.starts_with(b"0 "))
    };
    let is_ours = |pid: &u32| {
        std::fs::metadata(proc.path(&pid.to_string()))
            .is_ok_and(|status| status.uid() == nix::unistd::geteuid().as_raw())
    };
    let (ours, others): (Vec<u32>, Vec<u32>) =
        proc.pids().into_iter().filter(is_user_process).partition(is_ours);
    // A single one may be closed for reasons of its own.
    if others.len() > 1 { others } else { [others, ours, vec![std::process::id()]].concat() }
}

fn processes(proc: &Proc) -> [Check; 2] {
    let folders: Vec<_> =
        strangers(proc).into_iter().filter_map(|pid| proc.folder(pid).ok()).take(20).collect();
    let sees_namespaces = folders.iter().any(|folder| sys::pin_at(folder, "ns/mnt").is_ok());
    let pins_binary = folders.iter().any(|folder| {
        let mut pinned = false;
        let _ = Proc::each_mapping(folder, |line| {
            pinned =
                pinned || sys::pin_at(folder, &Proc::mapped_file(line.start, line.end)).is_ok();
        });
        pinned
    });
    [
        verdict(
            "processes",
            either(
                sees_namespaces,
                "other processes' namespaces and roots can be read",
                "other processes are closed, so those older than a recording have no namespaces or functions",
                "Run as root, or add CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH.",
            ),
        ),
        verdict(
            "binaries",
            either(
                pins_binary,
                "mapped binaries can be opened, also deleted ones and those of containers",
                "/proc/PID/map_files is closed, so deleted binaries and those on overlayfs may have no names",
                "Run as root, or add CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH and CAP_CHECKPOINT_RESTORE.",
            ),
        ),
    ]
}

fn cgroups(setup: &Setup) -> Result<String, Error> {
    match (setup.hierarchy.is_v1, setup.hierarchy.ids_may_be_useless) {
        (true, _) => {
            Ok("v1: containers come from the perf_event hierarchy, and host services from /proc"
                .into())
        }
        (false, false) => Ok("v2".into()),
        (false, true) => Err(Error::new(
            "v2 without a controller, so the kernel may give no ids and /proc stands in",
        )
        .remedy("Enable one: echo +pids >/sys/fs/cgroup/cgroup.subtree_control")),
    }
}

/// Tries what a recording needs. The first check says whether one can start at all.
pub fn check_host(roots: DataRoots) -> Vec<Check> {
    // The largest rings that any default asks for.
    let sampling = Sampling { call_graph: CallGraph::Dwarf(32 << 10), ..Sampling::default() };
    let options = RecordOptions { roots: roots.clone(), sampling, ..RecordOptions::default() };
    let opened = Setup::open(&options).map(|(setup, _)| setup);
    let recording = opened.as_ref().map_err(Error::clone).map(|setup| {
        let paranoid = ring::sysctl("perf_event_paranoid").unwrap_or(2);
        format!(
            "Linux {}, CPUs {}, kernel.perf_event_paranoid={paranoid}",
            setup.origin.kernel,
            text::cpu_list(&setup.origin.cpus)
        )
    });
    let status = if opened.is_ok() { Verdict::Ok } else { Verdict::Failed };
    let mut checks = vec![Check { status, ..verdict("recording", recording) }];
    if let Ok(setup) = &opened {
        for notice in &setup.origin.notices {
            let (cause, remedy) =
                notice.split_once("; ").unwrap_or((notice, "Mount the host's /proc."));
            checks.push(verdict("view", Err(Error::new(cause).remedy(remedy))));
        }
        checks.push(verdict("cgroups", cgroups(setup)));
        checks.push(verdict(
            "losses",
            either(
                setup.plan.counts_lost,
                "counted exactly for each event",
                "counted for each ring, not for each event",
                "Linux 6.0 counts them for each event.",
            ),
        ));
        let counters = Setup::open(&RecordOptions::default().event("cycles"))
            .map(|_| "cycles can be sampled".into());
        checks.push(verdict("counters", counters));
    }
    let tracepoint =
        ring::parse_events(&["sched:sched_switch".into()], &Sampling::default(), Path::new("/"));
    checks.push(verdict("tracepoints", tracepoint.map(|_| "their formats can be read".into())));
    checks.extend(processes(&Proc::new(roots.host_root.as_deref().unwrap_or(Path::new("/")))));
    checks.push(verdict(
        "kernel",
        either(
            KernelNames::default().text().is_ok(),
            "its functions have names",
            "/proc/kallsyms hides addresses, so the kernel's functions have no names",
            "Run as root or add CAP_SYSLOG, and keep kernel.kptr_restrict below 2.",
        ),
    ));
    checks.push(verdict(
        "priority",
        either(
            std::thread::spawn(sys::raise_thread_priority).join().unwrap_or(false),
            "readers run ahead of ordinary tasks",
            "readers cannot raise their priority, so a busy host may lose samples",
            "Add CAP_SYS_NICE, or set LimitNICE=-15.",
        ),
    ));
    let found =
        Runtimes::new(roots).map(|runtimes| runtimes.present().join(", ")).unwrap_or_default();
    checks.push(verdict(
        "names",
        either(
            !found.is_empty(),
            &format!("from the files of {found}"),
            "no runtime's files were found, so containers would show by id",
            "Run as root. If a runtime keeps them elsewhere, say where: --docker-root, --containerd-root, --host-root.",
        ),
    ));
    checks
}
