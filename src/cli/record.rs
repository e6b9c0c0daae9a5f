//! `nsrecord [record]`: starts a recording, waits for whatever ends it, and prints a summary.

use super::child::Child;
use super::logger;
use super::no_match::list_distinct;
use super::sampling::SamplingArgs;
use super::signals::stop_signals;
use super::status::{self, StatusLine};
use super::systemd::ServiceManager;
use crate::agent::{MetricsFile, RecordOptions, Recorder};
use crate::error::{Error, Result, ResultExt};
use crate::events::describe_file_limit;
use crate::host::{self, RuntimeDirs};
use crate::model::{MonotonicNs, Pid};
use crate::query;
use crate::rewrite::FileThinner;
use crate::sink::FileOutput;
use crate::store::{Retention, StoreWriter};
use crate::sys::{self, clock};
use crate::util::units;
use nix::errno::Errno;
use nix::sys::signalfd::SignalFd;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

/// The arguments of `nsrecord record`.
#[derive(clap::Args, Debug)]
// perf's long names for these flags are added here, because in `top` they are those of filters.
#[command(mut_arg("cpus", |flag| flag.long("cpu")))]
#[command(mut_arg("cgroups", |flag| flag.long("cgroup")))]
#[command(mut_arg("pids", |flag| flag.long("pid")))]
#[command(mut_arg("events", |flag| flag.long("event")))]
pub struct RecordArgs {
    /// Sample only this running container, by its name, a glob or a prefix of its id. Repeatable
    #[arg(long, value_name = "NAME", conflicts_with = "pids")]
    container: Vec<String>,
    /// Stop after this long, such as 30s, instead of at SIGINT or SIGTERM
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    duration: Option<Duration>,
    /// The file to write, or - for standard output. An existing file becomes FILE.old
    #[arg(short = 'o', long, value_name = "FILE", default_value = "out.bin")]
    output: PathBuf,
    /// Record into a store: a folder whose files rotate and expire
    #[arg(long, value_name = "DIR", conflicts_with = "output", help_heading = "Store")]
    dir: Option<PathBuf>,
    /// Start a new file this often, and at an eighth of --max-size
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration, default_value = "5m")]
    #[arg(requires = "dir", help_heading = "Store")]
    rotate: Duration,
    /// Thin the oldest files, and at last remove them, to stay within this size
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, default_value = "1G")]
    #[arg(requires = "dir", help_heading = "Store")]
    max_size: u64,
    /// Remove files whose last data is older than this
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration, default_value = "7d")]
    #[arg(requires = "dir", help_heading = "Store")]
    max_age: Duration,
    /// Keep all samples whole: a full store only removes its oldest files
    #[arg(long, requires = "dir", help_heading = "Store")]
    no_thinning: bool,
    /// Keep the recorder's metrics in this file, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    metrics_file: Option<PathBuf>,
    /// Print only warnings and errors
    #[arg(short = 'q', long)]
    quiet: bool,
    /// Always on; accepted as in perf
    #[arg(long)]
    namespaces: bool,
    /// Always on; accepted as in perf
    #[arg(long)]
    all_cgroups: bool,
    /// Act as on a kernel before 6.0, whose events do not count their losses
    #[arg(long, hide = true)]
    without_lost_counters: bool,
    /// A command to run. It is what is sampled, unless -a, -C, -G or -p is given; then it only sets
    /// how long
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    sampling: SamplingArgs,
}

/// What has ended a recording.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StopReason {
    /// The command, or the last process of `-p`, has exited.
    ProcessesExited,
    /// A signal, the end of `--duration`, or a failure.
    Other,
}

/// The main thread's part while a recording runs: what it waits for, and whom it keeps informed.
struct Monitor {
    began: MonotonicNs,
    deadline: MonotonicNs,
    signals: SignalFd,
    /// The pidfds of the processes that have yet to exit.
    processes: Vec<OwnedFd>,
    status_line: Option<StatusLine>,
    service_manager: Option<ServiceManager>,
}

impl Monitor {
    /// Returns when the recording should end, and reports its progress until then.
    fn wait(&mut self, recorder: &Recorder) -> StopReason {
        loop {
            let now = clock::now();
            let mut wake_at = self.deadline;
            if let Some(status_line) = &self.status_line {
                status_line.draw(&recorder.stats(), now.since(self.began));
                wake_at = wake_at.min(now + StatusLine::INTERVAL);
            }
            if let Some(manager) = &mut self.service_manager {
                manager.report(&recorder.stats());
                wake_at = wake_at.min(now + manager.report_interval());
            }
            let fds = [Some(self.signals.as_fd()), self.processes.last().map(AsFd::as_fd)];
            let wakeup = recorder.failure_waker().wait(fds, wake_at);
            let [has_signal, has_exited] = wakeup.readable;
            if wakeup.was_woken || has_signal || clock::now() >= self.deadline {
                return StopReason::Other;
            }
            if has_exited {
                self.processes.pop();
                if self.processes.is_empty() {
                    return StopReason::ProcessesExited;
                }
            }
        }
    }
}

/// Returns a pidfd for each of `pids` that has not been reaped.
fn open_pidfds(pids: &[Pid]) -> Result<Vec<OwnedFd>> {
    let mut pidfds = Vec::new();
    for &pid in pids {
        match sys::pidfd(pid) {
            Err(Errno::ESRCH) => {}
            Err(errno @ (Errno::EMFILE | Errno::ENFILE)) => {
                return Err(describe_file_limit(errno, &format!("process {pid}")));
            }
            result => pidfds.push(result.context(format_args!("cannot wait for process {pid}"))?),
        }
    }
    Ok(pidfds)
}

/// Returns the cgroups of the running containers that `patterns` name. Each must name one or more.
fn find_containers(patterns: &[String], dirs: &RuntimeDirs) -> Result<Vec<String>> {
    if patterns.is_empty() {
        return Ok(Vec::new());
    }
    let running = host::running_containers(dirs)?;
    let mut paths = BTreeSet::new();
    for pattern in patterns {
        let is_match = |metadata| query::matches_container(pattern.trim(), metadata);
        let matches: Vec<_> = running.iter().filter(|it| is_match(&it.metadata)).collect();
        if matches.is_empty() {
            let names: Vec<String> =
                running.iter().map(|it| it.metadata.qualify(&it.metadata.name)).collect();
            let names = list_distinct(names.iter().map(String::as_str).filter(|it| !it.is_empty()));
            return Err(Error::new(format!("no running container matches '{pattern}'"))
                .with_remedy(format!(
                    "Running: {names}. For one that starts later, record with -a."
                )));
        }
        paths.extend(matches.into_iter().map(|container| container.cgroup_path.clone()));
    }
    Ok(paths.into_iter().collect())
}

impl RecordArgs {
    /// Records, and returns the exit status of the command if that has ended the recording.
    pub fn run(self) -> Result<ExitCode> {
        let has_target = self.sampling.has_target() || !self.container.is_empty();
        if !has_target && self.command.is_empty() {
            return Err(Error::usage("nothing says what to record").with_remedy(
                "Give -a for the whole host, --container NAME, -C CPUS, -G CGROUP, -p PID or \
                 -- COMMAND.",
            ));
        }
        if self.quiet {
            logger::set_quiet();
        }
        if self.writes_to(io::stderr()) && !(self.quiet && self.command.is_empty()) {
            return Err(Error::usage("messages on standard error would damage the recording")
                .with_remedy("Send standard error elsewhere than -o."));
        }
        let retention = Retention::new(self.rotate, self.max_size, self.max_age)?
            .with_thinning(!self.no_thinning);
        sys::unmap_large_blocks_when_freed();
        let destination = self.describe_destination();
        let mut child = match self.command.split_first() {
            Some((program, args)) => {
                Some(Child::fork_held(program, args, self.writes_to(io::stdout()))?)
            }
            None => None,
        };
        let signals = stop_signals(&[])?;
        let _log_thread = logger::LogThread::start()?;

        let mut options = RecordOptions {
            without_lost_counters: self.without_lost_counters,
            ..self.sampling.options()
        };
        options.cgroups.extend(find_containers(&self.container, &options.runtime_dirs)?);
        if let Some(child) = &child
            && !has_target
        {
            options = options.child_from_exec(child.pid());
        }

        let mut metrics = None;
        let mut recorder = Recorder::start(&options, |stats| {
            // In this order, a second recorder on a store does not replace the first one's metrics,
            // and a wrong path for metrics does not replace an old recording.
            let store =
                self.dir.map(|dir| StoreWriter::open(&dir, retention, &FileThinner)).transpose()?;
            if let Some(path) = self.metrics_file {
                metrics = Some(MetricsFile::start(path, stats.clone())?);
            }
            match store {
                Some(store) => Ok(Box::new(store)),
                None => Ok(Box::new(FileOutput::create(&self.output)?)),
            }
        })?;

        let awaited_pids = match &child {
            Some(child) => vec![child.pid()],
            None => recorder.pids().to_vec(),
        };
        let processes = open_pidfds(&awaited_pids)?;
        let service_manager = ServiceManager::notify_ready();
        if service_manager.is_some() {
            log::info!("recording to {destination}");
        }
        let began = clock::now();
        for notice in recorder.notices() {
            if notice.is_usual() {
                log::info!("note: {notice}");
            } else {
                log::warn!("{notice}");
            }
        }
        // A command has the terminal to itself.
        let status_line = if child.is_none() && !self.quiet { StatusLine::open() } else { None };
        let mut deadline = self.duration.map_or(MonotonicNs::MAX, |duration| began + duration);
        if processes.is_empty() && !awaited_pids.is_empty() {
            deadline = began;
        }
        let mut monitor =
            Monitor { began, deadline, signals, processes, status_line, service_manager };
        if let Some(child) = &mut child {
            child.release();
        }

        let stop_reason = monitor.wait(&recorder);
        if let Some(manager) = monitor.service_manager {
            manager.notify_stopping();
        }
        let elapsed = clock::now().since(began);
        let mut exit_status = 0;
        match child {
            Some(child) if stop_reason == StopReason::ProcessesExited => exit_status = child.wait(),
            Some(child) => child.terminate(),
            None => {}
        }
        let result = recorder.finish();
        drop(metrics);
        status::log_summary(&recorder.stats(), elapsed, &destination);
        result.map(|()| exit_status.into())
    }

    /// Returns whether the recording goes to the same file or pipe as `stream`.
    fn writes_to(&self, stream: impl AsFd) -> bool {
        self.dir.is_none() && FileOutput::is_shared_with(&self.output, stream)
    }

    /// Returns what messages call the place that is recorded to.
    fn describe_destination(&self) -> String {
        match &self.dir {
            Some(dir) => dir.display().to_string(),
            None if self.output == Path::new("-") => "standard output".into(),
            None => self.output.display().to_string(),
        }
    }
}
