//! Everything that can refuse a recording, done before any output is touched.

use super::RecordOptions;
use crate::error::{Error, Result};
use crate::format::entries::{EventInfo, Origin};
use crate::host::{self, Hierarchy, Proc};
use crate::ring::{
    self, CallGraph, CpuEvents, MappedRing, OpenError, Plan, RingSizes, Sampling, Scope,
};
use crate::sink::Transcriber;
use crate::{sys, text};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::path::Path;
use std::sync::Arc;

pub type OpenCpu = (CpuEvents, MappedRing, MappedRing);

/// The host, and how its events are opened.
pub struct Setup {
    pub proc: Arc<Proc>,
    pub hierarchy: Arc<Hierarchy>,
    pub plan: Arc<Plan>,
    pub scope: Scope,
    pub sizes: RingSizes,
    pub origin: Origin,
    pub pids: Vec<u32>,
    cgroup_paths: Vec<Vec<u8>>,
}

impl Setup {
    pub fn open(options: &RecordOptions) -> Result<(Self, Vec<OpenCpu>)> {
        for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK] {
            let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
        }
        let online = host::online_cpus(Path::new("/sys"))?;
        if let Some(cpu) = options.cpus.iter().flatten().find(|cpu| !online.contains(cpu)) {
            return Err(Error::usage(format!("CPU {cpu} is not online"))
                .remedy(format!("Choose from {}.", text::cpu_list(&online))));
        }
        let sampling =
            Sampling { call_graph: options.sampling.call_graph.checked()?, ..options.sampling };
        let events = ring::parse_events(
            &options.events,
            &sampling,
            Path::new("/sys/bus/event_source/devices"),
        )?;
        let mut plan = Plan::new(events, sampling, options.cpus.clone(), online[0])?;
        plan.counts_lost &= !options.without_lost_counters;
        let host_root = options.roots.host_root.as_deref().unwrap_or(Path::new("/"));
        let proc = Arc::new(Proc::new(host_root));
        let hierarchy = Arc::new(Hierarchy::find(&proc));
        proc.set_reads_cgroups(hierarchy.ids_may_be_useless);
        let (scope, cgroup_paths) = choose_scope(options, &proc, &hierarchy)?;
        let sizes = ring_sizes(options, &plan, online.len())?;
        let origin = describe(
            options,
            &proc,
            &hierarchy,
            &cgroup_paths,
            online.iter().copied().filter(|&cpu| plan.samples_cpu(cpu)).collect(),
        );
        let mut setup = Self {
            proc,
            hierarchy,
            plan: Arc::new(plan),
            scope,
            sizes,
            origin,
            pids: options.pids.clone(),
            cgroup_paths,
        };
        let cpus = setup.attach(&online, options.ring_size.is_none())?;
        if setup.sizes.samples < sizes.samples {
            setup.origin.notices.push(format!("the limit on locked memory leaves {} for each CPU's samples, so bursts may be lost; CAP_IPC_LOCK lifts it", text::size(setup.sizes.samples as u64)));
        }
        Ok((setup, cpus))
    }

    /// A thread that starts while its parent's events are being opened may inherit all, some or none of them.
    /// Opening more for it could count it twice, so everything is opened again.
    fn attach(&mut self, online: &[u32], may_shrink: bool) -> Result<Vec<OpenCpu>> {
        let mut attempts_left = 5;
        loop {
            let cpus = self.open_cpus(online, may_shrink)?;
            let Scope::Threads { tids, from_exec: false } = &mut self.scope else {
                return Ok(cpus);
            };
            let before = std::mem::replace(tids, self.proc.family_threads(&self.pids));
            let new = tids.iter().filter(|tid| before.binary_search(tid).is_err()).count();
            attempts_left -= 1;
            if new > 0 && attempts_left == 0 {
                self.origin.notices.push(format!(
                    "{} started while the recorder attached, and may be missing; -G misses none",
                    text::counted(new as u64, "thread")
                ));
            }
            if new == 0 || attempts_left == 0 {
                return Ok(cpus);
            }
        }
    }

    pub fn smallest_sizes(&self) -> RingSizes {
        RingSizes {
            samples: smallest_ring(self.plan.sampling.call_graph),
            sideband: (32 << 10).max(ring::page_size()),
        }
    }

    /// All CPUs get rings of one size, since those opened first would otherwise use up the limit.
    fn open_cpus(&mut self, online: &[u32], may_shrink: bool) -> Result<Vec<OpenCpu>> {
        let RingSizes { samples: smallest, sideband: smallest_sideband } = self.smallest_sizes();
        loop {
            let opened = online
                .iter()
                .map(|&cpu| CpuEvents::open(&self.plan, &self.scope, cpu, self.sizes))
                .filter(|outcome| !matches!(outcome, Err(OpenError::Offline)));
            let RingSizes { samples, sideband } = self.sizes;
            self.sizes = match opened.collect() {
                Ok(cpus) => return Ok(cpus),
                Err(OpenError::Other(error)) => return Err(error),
                Err(_)
                    if sideband > smallest_sideband
                        && (sideband >= samples || !may_shrink || samples <= smallest) =>
                {
                    RingSizes { samples, sideband: sideband / 2 }
                }
                Err(_) if may_shrink && samples > smallest => {
                    RingSizes { samples: samples / 2, sideband }
                }
                Err(_) => {
                    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |limits| limits.0);
                    let cause = format!(
                        "rings of {} for each of {} CPUs pass the limit on locked memory (RLIMIT_MEMLOCK, {})",
                        text::size((samples + sideband) as u64),
                        online.len(),
                        text::size(limit)
                    );
                    return Err(Error::new(cause).remedy("Give nsrecord CAP_IPC_LOCK, raise `ulimit -l` or kernel.perf_event_mlock_kb, or ask for less with -m."));
                }
            };
        }
    }

    pub fn transcriber_factory(&self) -> impl FnOnce() -> Transcriber + Send + use<> {
        let events: Vec<EventInfo> = (0..)
            .zip(&self.plan.events)
            .map(|(id, event)| event.info(id, self.plan.sampling.call_graph))
            .collect();
        let scope = (!matches!(self.scope, Scope::Host)).then(|| self.cgroup_paths.clone());
        let (origin, pids, sees_idle, uses_placement) = (
            self.origin.clone(),
            self.pids.clone(),
            self.proc.sees_all_tasks,
            self.hierarchy.ids_may_be_useless,
        );
        move || {
            let mut transcriber = Transcriber::new(origin, events, scope, pids, sees_idle);
            transcriber.uses_placement = uses_placement;
            transcriber
        }
    }
}

fn choose_scope(
    options: &RecordOptions,
    proc: &Proc,
    hierarchy: &Hierarchy,
) -> Result<(Scope, Vec<Vec<u8>>)> {
    if !options.pids.is_empty() {
        if !options.cgroups.is_empty() {
            return Err(Error::usage("a recording follows either cgroups or processes, not both"));
        }
        if let Some(pid) =
            options.pids.iter().find(|&&pid| proc.matches_records && proc.folder(pid).is_err())
        {
            return Err(Error::new(format!("there is no process {pid}"))
                .remedy("Give the pid as the host sees it, not as its container does."));
        }
        return Ok((
            Scope::Threads {
                tids: proc.family_threads(&options.pids),
                from_exec: options.from_exec,
            },
            Vec::new(),
        ));
    }
    let mut cgroups =
        options.cgroups.iter().map(|name| hierarchy.open(name)).collect::<Result<Vec<_>>>()?;
    // A cgroup below another would be sampled twice.
    cgroups.sort_by_key(|(_, path)| path.len());
    let (mut folders, mut paths) = (Vec::new(), Vec::<Vec<u8>>::new());
    for (folder, path) in cgroups {
        if !paths.iter().any(|top| text::is_at_or_below(&path, top)) {
            folders.push(folder);
            paths.push(path);
        }
    }
    Ok((if paths.is_empty() { Scope::Host } else { Scope::Cgroups(folders.into()) }, paths))
}

fn smallest_ring(call_graph: CallGraph) -> usize {
    let largest_sample =
        if let CallGraph::Dwarf(bytes) = call_graph { bytes as usize + 2048 } else { 0 };
    largest_sample.next_power_of_two().max(ring::page_size())
}

fn ring_sizes(options: &RecordOptions, plan: &Plan, cpus: usize) -> Result<RingSizes> {
    const LARGEST: usize = 1 << 30;
    let smallest = smallest_ring(plan.sampling.call_graph);
    // In a storm of tracepoints, 64 KiB lost 3% of the samples, 512 KiB 0.1% and 4 MiB none.
    let is_heavy = smallest > ring::page_size()
        || plan
            .events
            .iter()
            .any(|event| !event.is_clock() || event.fixed_period() < Some(500_000));
    let samples = match options.ring_size {
        Some(size) if size > LARGEST => {
            return Err(Error::usage(format!(
                "a ring of {} is too large; the limit is {}",
                text::size(size as u64),
                text::size(LARGEST as u64)
            )));
        }
        Some(size) if size.next_power_of_two() < smallest && smallest > ring::page_size() => {
            return Err(Error::usage(format!(
                "a ring of {} cannot hold one copy of a stack",
                text::size(size as u64)
            ))
            .remedy(format!("Give -m at least {}.", text::size(smallest as u64))));
        }
        Some(size) => size.next_power_of_two().max(smallest),
        None if is_heavy => 4 << 20,
        None => 1 << 20,
    };
    Ok(RingSizes { samples, sideband: if cpus <= 8 { 2 << 20 } else { 512 << 10 } })
}

fn describe(
    options: &RecordOptions,
    proc: &Proc,
    hierarchy: &Hierarchy,
    cgroups: &[Vec<u8>],
    cpus: Vec<u32>,
) -> Origin {
    let names = nix::sys::utsname::uname().ok();
    let name = |field: fn(&nix::sys::utsname::UtsName) -> &std::ffi::OsStr| {
        names.as_ref().map_or_else(String::new, |names| field(names).to_string_lossy().into_owned())
    };
    let line_of =
        |path: &Path| std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
    let host_file =
        options.roots.host_root.as_ref().and_then(|root| line_of(&root.join("etc/hostname")));
    let target = match (&options.pids[..], cgroups) {
        ([], []) => "the whole host".into(),
        ([], paths) => {
            format!(
                "cgroup {}",
                paths.iter().map(|path| text::from_bytes(path)).collect::<Vec<_>>().join(", ")
            )
        }
        (pids, _) => {
            format!("process {}", pids.iter().map(u32::to_string).collect::<Vec<_>>().join(", "))
        }
    };
    let notices = [
        (
            !proc.sees_all_tasks,
            "the recorder is inside a pid namespace, so tasks outside it have only their cgroup; run it in the host's (--pid=host)",
        ),
        (
            !proc.matches_records,
            "/proc is not that of the recorder's pid namespace, so tasks older than the recording have no command, namespaces or functions",
        ),
        (
            !hierarchy.is_all_visible(),
            "no mount shows the whole cgroup hierarchy, so cgroups older than the recording may have no path; in a container, mount the host's /sys/fs/cgroup",
        ),
    ];
    Origin {
        run: sys::random(),
        boot_id: line_of(&proc.path("sys/kernel/random/boot_id")).unwrap_or_default(),
        host: options
            .host_name
            .clone()
            .or(host_file)
            .unwrap_or_else(|| name(|names| names.nodename())),
        kernel: name(|names| names.release()),
        machine: name(|names| names.machine()),
        writer: concat!("nsrecord ", env!("CARGO_PKG_VERSION")).into(),
        target,
        cpus,
        host_namespaces: proc.host_namespaces(),
        has_wall_clock: true,
        notices: notices
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, notice)| notice.into())
            .collect(),
    }
}
