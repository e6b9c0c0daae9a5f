//! `nsrecord [record]`.

use super::child::Child;
use super::sampling::SamplingArguments;
use super::service::ServiceManager;
use crate::agent::{MetricsFile, RecordOptions, Recorder};
use crate::clock::{self, SECOND};
use crate::error::{Context, Error, Result};
use crate::sink::{FileOutput, Retention, Store, Totals};
use crate::{sys, text};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

static SHOWS_STATUS_LINE: AtomicBool = AtomicBool::new(false);

pub fn shows_status_line() -> bool {
    SHOWS_STATUS_LINE.load(Relaxed)
}

/// perf's long names are added here, because in `top` they are the filters'.
#[derive(clap::Args, Debug)]
#[command(mut_arg("cpus", |flag| flag.long("cpu")), mut_arg("cgroups", |flag| flag.long("cgroup")), mut_arg("pids", |flag| flag.long("pid")), mut_arg("events", |flag| flag.long("event")))]
pub struct RecordArguments {
    /// Stop after this long, such as 30s, instead of at SIGINT or SIGTERM
    #[arg(long, value_name = "TIME", value_parser = text::parse_duration)]
    duration: Option<Duration>,
    /// The file to write, or - for standard output. An existing file becomes FILE.old
    #[arg(short = 'o', long, value_name = "FILE", default_value = "out.bin")]
    output: PathBuf,
    /// Record into a store: a folder whose files rotate and expire
    #[arg(long, value_name = "DIR", conflicts_with = "output", help_heading = "Store")]
    dir: Option<PathBuf>,
    /// Start a new file this often, and at an eighth of --max-size
    #[arg(long, value_name = "TIME", value_parser = text::parse_duration, default_value = "5m", requires = "dir", help_heading = "Store")]
    rotate: Duration,
    /// Remove the oldest files to stay within this size
    #[arg(long, value_name = "SIZE", value_parser = text::parse_size, default_value = "1G", requires = "dir", help_heading = "Store")]
    max_size: u64,
    /// Remove files whose last data is older than this
    #[arg(long, value_name = "TIME", value_parser = text::parse_duration, default_value = "7d", requires = "dir", help_heading = "Store")]
    max_age: Duration,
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
    /// A command to run. It is what is sampled, unless -a, -C, -G or -p is given; then it only sets how long
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    sampling: SamplingArguments,
}

/// Blocks the signals that end a recording, for this thread and those that it starts, and gives them as a descriptor.
pub fn stop_signals(more: &[Signal]) -> Result<SignalFd> {
    let mut signals =
        SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM].iter().chain(more).copied());
    // Under nohup, a hangup must stay ignored.
    if !sys::is_ignored(Signal::SIGHUP) {
        signals.add(Signal::SIGHUP);
    }
    // With SIGXFSZ blocked, a limit on file size is an error like any other.
    (signals | Signal::SIGXFSZ)
        .thread_block()
        .and_then(|()| {
            SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
        })
        .context("cannot catch signals")
}

impl RecordArguments {
    pub fn run(self) -> Result<ExitCode> {
        let has_target = self.sampling.has_target();
        if !has_target && self.command.is_empty() {
            return Err(Error::usage("nothing says what to record")
                .remedy("Give -a for the whole host, -C CPUS, -G CGROUP, -p PID or -- COMMAND."));
        }
        if self.quiet {
            log::set_max_level(log::LevelFilter::Warn);
        }
        let retention =
            Retention { rotate: self.rotate, max_size: self.max_size, max_age: self.max_age }
                .checked()?;
        let to_stdout = self.output == Path::new("-");
        let mut child = self
            .command
            .split_first()
            .map(|(program, arguments)| Child::hold(program, arguments, to_stdout))
            .transpose()?;
        let signals = stop_signals(&[])?;
        let mut options = RecordOptions {
            without_lost_counters: self.without_lost_counters,
            ..self.sampling.options()
        };
        let awaited =
            child.as_ref().map_or_else(|| options.pids.clone(), |child| vec![child.pid()]);
        if !has_target {
            (options.pids, options.from_exec) = (awaited.clone(), true);
        }
        let exits: Vec<OwnedFd> =
            awaited.into_iter().filter_map(|pid| sys::pidfd(pid).ok()).collect();
        let mut metrics = None;
        let mut recorder = Recorder::start(&options, |health| {
            // Neither a second agent nor a wrong path for metrics may disturb what is there.
            let store = self
                .dir
                .as_ref()
                .map(|folder| Store::open(folder, retention, health.clone()))
                .transpose()?;
            metrics = self
                .metrics_file
                .map(|path| MetricsFile::start(path, health.clone()))
                .transpose()?;
            Ok(match store {
                Some(store) => Box::new(store),
                None => Box::new(FileOutput::create(&self.output)?),
            })
        })?;
        let destination = match &self.dir {
            None if to_stdout => "standard output".into(),
            folder => folder.as_ref().unwrap_or(&self.output).display().to_string(),
        };
        let mut manager = ServiceManager::ready();
        if manager.is_some() {
            log::info!("recording to {destination}");
        }
        let began = clock::now();
        recorder.notices.iter().for_each(|notice| log::warn!("{notice}"));
        // A command has the terminal to itself.
        SHOWS_STATUS_LINE.store(
            io::stderr().is_terminal()
                && child.is_none()
                && !self.quiet
                && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb"),
            Relaxed,
        );
        child.iter_mut().for_each(Child::release);

        let end = self.duration.map_or(u64::MAX / 2, |duration| began + duration.as_nanos() as u64);
        let all_exited = wait(&recorder, &signals, exits, (began, end), manager.as_mut());
        manager.into_iter().for_each(ServiceManager::stopping);
        let elapsed = clock::now() - began;
        let status = match child {
            Some(child) if all_exited => child.status(),
            Some(child) => {
                child.terminate();
                0
            }
            None => 0,
        };
        let outcome = recorder.finish();
        drop(metrics);
        summarize(&recorder.totals(), elapsed, &destination);
        SHOWS_STATUS_LINE.store(false, Relaxed);
        outcome.map(|()| status.into())
    }
}

/// Waits for whatever ends the recording. Gives whether that was the exit of the last awaited process.
fn wait(
    recorder: &Recorder,
    signals: &SignalFd,
    mut exits: Vec<OwnedFd>,
    (began, end): (u64, u64),
    mut manager: Option<&mut ServiceManager>,
) -> bool {
    loop {
        let now = clock::now();
        if shows_status_line() {
            let line = format!(
                "Recording for {} s: {}. Ctrl-C stops.",
                (now - began) / SECOND,
                counts(&recorder.totals())
            );
            let width = terminal_size::terminal_size_of(io::stderr())
                .map_or(80, |(width, _)| usize::from(width.0));
            let _ = write!(io::stderr(), "\r{line:.0$}\x1b[K", width.saturating_sub(1));
        }
        let mut deadline = if shows_status_line() { end.min(now + SECOND) } else { end };
        if let Some(manager) = &mut manager {
            let totals = recorder.totals();
            manager.report(&totals, &counts(&totals));
            deadline = deadline.min(now + manager.interval);
        }
        let (failed, [signalled, exited]) =
            recorder.failed.wait([Some(signals.as_fd()), exits.last().map(AsFd::as_fd)], deadline);
        if failed || signalled || clock::now() >= end {
            return false;
        }
        if exited && exits.pop().is_some() && exits.is_empty() {
            return true;
        }
    }
}

fn counts(totals: &Totals) -> String {
    format!(
        "{}, {} lost, {}",
        text::counted(totals.samples, "sample"),
        text::count(totals.lost_samples()),
        text::size(totals.bytes)
    )
}

fn summarize(totals: &Totals, elapsed: u64, destination: &str) {
    let all = totals.samples.max(totals.busiest.iter().map(|(_, count)| count).sum()).max(1);
    let busiest = totals.busiest.iter().map(|(name, count)| {
        format!("\n{:5.1}%  {}", *count as f64 * 100.0 / all as f64, text::printable(name))
    });
    log::info!(
        "recorded {} to {destination}: {}{}",
        text::duration(elapsed),
        counts(totals),
        busiest.collect::<String>()
    );
    for (&cause, &count) in &totals.lost {
        log::warn!("{}", crate::view::loss_line(None, cause, count));
    }
    for (cause, nanos) in &totals.gaps {
        log::warn!("Gaps of {} in all: {}", text::duration(*nanos), cause.describe());
    }
}
