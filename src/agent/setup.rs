//! Everything that can refuse a recording, done before any output is touched.

use super::RecordOptions;
use super::notice::Notice;
use super::open_files::{self, EventFiles, FILES_FOR_SETUP, FILES_FOR_THREADS};
use super::ring_sizes::RingSizing;
use crate::error::{Error, ErrorKind, Result, ResultExt};
use crate::events::{self, EventPlan, EventSpec, Sampling};
use crate::format::records::SegmentHeader;
use crate::format::{RunId, SegmentId};
use crate::host::{self, Hierarchy, OpenCgroup, Procfs};
use crate::model::{CpuId, Pid, is_at_or_below};
use crate::observers::Scope;
use crate::pipeline::{AttributorConfig, TargetFilter};
use crate::ring::{CpuEvents, OpenCpu, OpenError, RecordTarget, RingSizes};
use crate::sink::RunHeader;
use crate::sys::{self, clock};
use crate::util::{self, text, units};
use nix::sys::resource::{Resource, getrlimit};
use std::path::Path;
use std::sync::Arc;

const PMU_DIR: &str = "/sys/bus/event_source/devices";
/// A clock with a period below this, in nanoseconds, counts as a frequent event.
const FREQUENT_CLOCK_PERIOD_NS: u64 = 500_000;
/// How often the events are opened for processes that keep starting threads meanwhile.
const MAX_ATTACH_ATTEMPTS: u32 = 5;

/// What has been found out about the host, and how each CPU's events are opened.
pub struct Setup {
    procfs: Arc<Procfs>,
    hierarchy: Arc<Hierarchy>,
    plan: Arc<EventPlan>,
    /// The target as the kernel is given it.
    target: RecordTarget,
    /// The target as the user has named it.
    filter: TargetFilter,
    sizing: RingSizing,
    /// The sizes that fit the limit on locked memory.
    sizes: RingSizes,
    online_cpus: Vec<CpuId>,
    notices: Vec<Notice>,
}

impl Setup {
    /// Checks `options`, and opens the events and rings of all online CPUs.
    pub fn open(options: &RecordOptions) -> Result<(Self, Vec<OpenCpu>)> {
        raise_resource_limits();
        open_files::require_spare(FILES_FOR_SETUP)?;
        let online_cpus = host::online_cpus()?;
        let plan = plan_events(options, &online_cpus)?;
        let procfs = Arc::new(Procfs::new(options.runtime_dirs.host_root()));
        let hierarchy = Arc::new(Hierarchy::find(&procfs));
        let (target, filter) = if options.pids.is_empty() {
            open_cgroups(&options.cgroups, &hierarchy)?
        } else {
            find_processes(options, &procfs)?
        };
        let sizing = RingSizing {
            requested_bytes: options.ring_bytes,
            call_graph: plan.sampling.call_graph,
            has_frequent_event: plan.events.iter().any(|event| {
                !event.spec.is_clock() || event.spec.fixed_period() < Some(FREQUENT_CLOCK_PERIOD_NS)
            }),
            hertz: (plan.events.iter().filter_map(|event| event.spec.fixed_period()))
                .map(|period_ns| (1_000_000_000 / period_ns.max(1)) as usize)
                .sum(),
            cpu_count: online_cpus.len(),
            page_bytes: sys::page_size(),
        };
        let preferred_sizes = sizing.preferred()?;
        let mut notices = visibility_notices(&procfs, &hierarchy);
        notices.extend(event_notices(&plan, &filter));
        let mut setup = Self {
            notices,
            procfs,
            hierarchy,
            plan: Arc::new(plan),
            target,
            filter,
            sizing,
            sizes: preferred_sizes,
            online_cpus,
        };
        let cpus = setup.attach().map_err(|error| setup.event_files().explain(error))?;
        setup.require_spare_files()?;
        if setup.sizes.samples < preferred_sizes.samples {
            setup.notices.push(Notice::SmallRings { bytes: setup.sizes.samples });
        }
        Ok((setup, cpus))
    }

    /// Fails unless there are descriptors left for the threads and the output.
    pub fn require_spare_files(&self) -> Result<()> {
        open_files::require_spare(FILES_FOR_THREADS + self.online_cpus.len())
            .map_err(|error| self.event_files().explain(error))
    }

    /// Returns the host's /proc.
    pub fn procfs(&self) -> &Arc<Procfs> {
        &self.procfs
    }

    /// Returns the cgroup hierarchy whose ids samples carry.
    pub fn hierarchy(&self) -> &Arc<Hierarchy> {
        &self.hierarchy
    }

    /// Returns whether each event counts its own lost records.
    pub fn counts_lost(&self) -> bool {
        self.plan.counts_lost
    }

    /// Returns the size of each CPU's sample ring in bytes.
    pub fn sample_ring_bytes(&self) -> usize {
        self.sizes.samples
    }

    /// Returns what the recording will not be able to see.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Returns the processes that are followed, of which there are none for the host or a cgroup.
    pub fn pids(&self) -> &[Pid] {
        self.filter.pids()
    }

    /// Adds something that the recording will not be able to see.
    pub fn add_notice(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    /// Returns the host and the target, for the observers.
    pub fn scope(&self) -> Scope {
        Scope {
            procfs: self.procfs.clone(),
            hierarchy: self.hierarchy.clone(),
            target: self.target.clone(),
            filter: self.filter.clone(),
            call_graph: self.plan.sampling.call_graph,
            cpus: self.plan.cpus.clone(),
        }
    }

    /// Returns the settings for attributing this recording's samples.
    pub fn attributor_config(&self) -> AttributorConfig {
        AttributorConfig {
            target: self.filter.clone(),
            cgroup_source: self.hierarchy.cgroup_source(),
            is_pid_zero_idle: self.procfs.in_root_pid_ns(),
            attributes_reaped_tasks: true,
        }
    }

    /// Returns the header of a new run with these events on this host.
    pub fn run_header(&self, options: &RecordOptions) -> RunHeader {
        let uname = nix::sys::utsname::uname().ok_or_debug("cannot read the kernel's name");
        let [node_name, kernel, machine] = uname
            .map(|names| {
                [names.nodename(), names.release(), names.machine()]
                    .map(|name| name.display().to_string())
            })
            .unwrap_or_default();
        let host_root = options.runtime_dirs.host_root.as_ref();
        let name_in_host_root = host_root.and_then(|root| read_line(&root.join("etc/hostname")));
        let segment_header = SegmentHeader {
            run: RunId(util::random()),
            boot_id: read_line(&self.procfs.path("sys/kernel/random/boot_id")).unwrap_or_default(),
            host: options.host_name.clone().or(name_in_host_root).unwrap_or(node_name),
            kernel,
            machine,
            writer: concat!("nsrecord ", env!("CARGO_PKG_VERSION")).into(),
            target: describe_target(&self.filter),
            cpus: self
                .online_cpus
                .iter()
                .copied()
                .filter(|&cpu| self.plan.samples_cpu(cpu))
                .collect(),
            host_namespaces: self.procfs.host_namespaces(),
            has_wall_clock: true,
            notices: self.notices.iter().map(Notice::to_string).collect(),
        };
        RunHeader {
            segment_header,
            events: self.plan.event_infos(),
            observing: Default::default(),
            store_limits: None,
            first_segment: SegmentId(util::random()),
            wall_offset: clock::wall_offset(),
        }
    }

    /// Opens a CPU that has come online since the start, with the smallest rings if need be.
    pub fn open_new_cpu(&mut self, cpu: CpuId) -> Result<OpenCpu, OpenError> {
        if let RecordTarget::Threads { .. } = self.target {
            let tids = self.procfs.descendant_tids(self.filter.pids());
            self.target = RecordTarget::Threads { tids, from_exec: false };
        }
        let open = |sizes: RingSizes| CpuEvents::open(&self.plan, &self.target, cpu, sizes);
        open(self.sizes).or_else(|_| open(self.sizing.smallest()))
    }

    /// Opens all CPUs, again and again until no thread of the target has started meanwhile.
    ///
    /// A thread that starts while its parent's events are being opened may inherit all, some or
    /// none of them. Opening more for it could count it twice, so everything is opened again.
    fn attach(&mut self) -> Result<Vec<OpenCpu>> {
        let mut attempt = 1;
        loop {
            let cpus = self.open_all_cpus()?;
            let RecordTarget::Threads { tids, from_exec: false } = &mut self.target else {
                return Ok(cpus);
            };
            let current_tids = self.procfs.descendant_tids(self.filter.pids());
            let count = current_tids.iter().filter(|tid| tids.binary_search(tid).is_err()).count();
            *tids = current_tids;
            if count == 0 {
                return Ok(cpus);
            }
            if attempt == MAX_ATTACH_ATTEMPTS {
                self.notices.push(Notice::ThreadsMayBeMissed { count });
                return Ok(cpus);
            }
            attempt += 1;
        }
    }

    /// Opens all CPUs with the largest rings that fit. They all get one size, since those that are
    /// opened first would otherwise use up the limit.
    fn open_all_cpus(&mut self) -> Result<Vec<OpenCpu>> {
        loop {
            let opened: Result<Vec<OpenCpu>, OpenError> = self
                .online_cpus
                .iter()
                .map(|&cpu| CpuEvents::open(&self.plan, &self.target, cpu, self.sizes))
                .filter(|result| !matches!(result, Err(OpenError::Offline)))
                .collect();
            match opened {
                Ok(cpus) => return Ok(cpus),
                Err(OpenError::Other(error)) => return Err(error),
                Err(_) => {
                    self.sizes =
                        self.sizing.shrink(self.sizes).ok_or_else(|| self.locked_memory_error())?
                }
            }
        }
    }

    fn event_files(&self) -> EventFiles {
        EventFiles {
            cpu_count: self.online_cpus.len(),
            event_count: self.plan.events.len(),
            target_count: match &self.target {
                RecordTarget::Host => 1,
                RecordTarget::Cgroups(dirs) => dirs.len(),
                RecordTarget::Threads { tids, .. } => tids.len(),
            },
            follows_threads: matches!(self.target, RecordTarget::Threads { .. }),
        }
    }

    fn locked_memory_error(&self) -> Error {
        let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _hard)| soft);
        let cause = format!(
            "rings of {} for each of {} CPUs pass the limit on locked memory (RLIMIT_MEMLOCK, {})",
            units::size((self.sizes.samples + self.sizes.sideband) as u64),
            self.online_cpus.len(),
            units::size(limit)
        );
        Error::new(cause).with_remedy(
            "Give nsrecord CAP_IPC_LOCK, raise `ulimit -l` or kernel.perf_event_mlock_kb, or ask \
             for less with -m.",
        )
    }
}

/// Raises the soft limits on open files and locked memory to the hard ones.
fn raise_resource_limits() {
    sys::raise_limit(Resource::RLIMIT_NOFILE);
    sys::raise_limit(Resource::RLIMIT_MEMLOCK);
}

fn plan_events(options: &RecordOptions, online_cpus: &[CpuId]) -> Result<EventPlan> {
    if let Some(cpu) = options.cpus.iter().flatten().find(|cpu| !online_cpus.contains(cpu)) {
        return Err(Error::usage(format!("CPU {cpu} is not online"))
            .with_remedy(format!("Choose from {}.", units::cpu_list(online_cpus))));
    }
    let sampling =
        Sampling { call_graph: options.sampling.call_graph.checked()?, ..options.sampling };
    let specs = events::parse_events(&options.events, &sampling, Path::new(PMU_DIR))?;
    let plan = EventPlan::probe(specs, sampling, options.cpus.clone(), online_cpus)?;
    Ok(if options.without_lost_counters { plan.without_lost_counters() } else { plan })
}

/// Finds the processes in `options`, with their threads and those of their descendants.
fn find_processes(
    options: &RecordOptions,
    procfs: &Procfs,
) -> Result<(RecordTarget, TargetFilter)> {
    if !options.cgroups.is_empty() {
        return Err(Error::usage("a recording follows either cgroups or processes, not both"));
    }
    let mut pids = Vec::new();
    for &id in &options.pids {
        let pid = if procfs.is_own_pid_ns() { process_of(id, procfs)? } else { id };
        if !pids.contains(&pid) {
            pids.push(pid);
        }
    }
    let tids = procfs.descendant_tids(&pids);
    Ok((
        RecordTarget::Threads { tids, from_exec: options.from_exec },
        TargetFilter::Processes(pids),
    ))
}

/// Returns the process that has the thread `id`, which need not be its leader.
fn process_of(id: Pid, procfs: &Procfs) -> Result<Pid> {
    let status = match std::fs::read(procfs.path(&format!("{id}/status"))) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
            return Err(Error::of_kind(ErrorKind::NotFound, format!("there is no process {id}"))
                .with_remedy("Give the pid as the host sees it, not as its container does."));
        }
        result => result.context(format_args!("cannot read the status of process {id}"))?,
    };
    let status = String::from_utf8_lossy(&status);
    let tgid = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
    Ok(tgid.map_or(id, Pid))
}

/// Opens the cgroups with these names. Without any, the target is the whole host.
fn open_cgroups(names: &[String], hierarchy: &Hierarchy) -> Result<(RecordTarget, TargetFilter)> {
    if names.is_empty() {
        return Ok((RecordTarget::Host, TargetFilter::Host));
    }
    let mut cgroups: Vec<OpenCgroup> =
        names.iter().map(|name| hierarchy.open(name)).collect::<Result<_>>()?;
    // One that is below another is left out, since it would be sampled twice.
    cgroups.sort_by_key(|cgroup| cgroup.path.len());
    let mut dirs = Vec::new();
    let mut paths: Vec<Vec<u8>> = Vec::new();
    for OpenCgroup { dir, path } in cgroups {
        if !paths.iter().any(|root| is_at_or_below(&path, root)) {
            dirs.push(dir);
            paths.push(path);
        }
    }
    Ok((RecordTarget::Cgroups(dirs.into()), TargetFilter::Cgroups(paths)))
}

fn visibility_notices(procfs: &Procfs, hierarchy: &Hierarchy) -> Vec<Notice> {
    let mut notices = Vec::new();
    if !procfs.in_root_pid_ns() {
        notices.push(Notice::InsidePidNamespace);
    }
    if !procfs.is_own_pid_ns() {
        notices.push(Notice::ForeignProcfs);
    }
    if !hierarchy.is_all_visible() {
        notices.push(Notice::CgroupsPartlyHidden);
    }
    notices
}

/// Returns what the planned events leave out, or sum up, where they sample `filter`.
fn event_notices(plan: &EventPlan, filter: &TargetFilter) -> Vec<Notice> {
    let mut notices = Vec::new();
    let mut clocks = plan.events.iter().map(|event| &event.spec).filter(|spec| spec.is_clock());
    match filter {
        TargetFilter::Host if !plan.sampling.includes_idle && clocks.next().is_some() => {
            notices.push(Notice::IdleInterruptsHidden)
        }
        TargetFilter::Processes(_) if clocks.any(EventSpec::is_narrowed) => {
            notices.push(Notice::ShortTasksUncounted)
        }
        _ => {}
    }
    for planned in &plan.events {
        let event = || planned.spec.name.clone();
        let cpus = &planned.support.skipped_cpus;
        if !cpus.is_empty() {
            notices.push(Notice::CpusSkipped { event: event(), cpus: cpus.clone() });
        } else if planned.spec.is_hardware() && samples_several_core_kinds(plan) {
            notices.push(Notice::CoreKindsSummed { event: event() });
        }
        if planned.support.excludes_guests {
            notices.push(Notice::GuestsExcluded { event: event() });
        }
    }
    notices
}

fn samples_several_core_kinds(plan: &EventPlan) -> bool {
    let pmus = events::core_pmus(Path::new(PMU_DIR));
    pmus.iter().filter(|pmu| pmu.cpus.iter().any(|&cpu| plan.samples_cpu(cpu))).count() > 1
}

fn describe_target(filter: &TargetFilter) -> String {
    match filter {
        TargetFilter::Host => "the whole host".into(),
        TargetFilter::Cgroups(paths) => {
            let paths: Vec<_> = paths.iter().map(|path| text::from_bytes(path)).collect();
            format!("cgroup {}", paths.join(", "))
        }
        TargetFilter::Processes(pids) => {
            let pids: Vec<String> = pids.iter().map(Pid::to_string).collect();
            format!("process {}", pids.join(", "))
        }
    }
}

/// Returns the contents of a file of one line, without the white space around them.
fn read_line(path: &Path) -> Option<String> {
    let contents = std::fs::read_to_string(path)
        .ok_or_debug(format_args!("cannot read {}", path.display()))?;
    Some(contents.trim().to_owned())
}
