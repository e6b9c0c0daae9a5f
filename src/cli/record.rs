//! `nsrecord [record]`.

use super::child::Child;
use crate::agent::{RecordOptions, Recorder};
use crate::clock::{self, SECOND};
use crate::error::{Context, Error, Result};
use crate::host::DataRoots;
use crate::ring::{self, CallGraph, Sampling};
use crate::sink::{FileOutput, Totals};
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

#[derive(Clone, Debug)]
pub struct CpuList(pub Vec<u32>);

pub fn parse_cpus(list: &str) -> Result<CpuList, String> {
    text::parse_cpu_list(list).map(CpuList)
}

fn parse_call_graph(mode: &str) -> Result<CallGraph, String> {
    match mode.split_once(',').unwrap_or((mode, "32K")) {
        ("none" | "no", _) if !mode.contains(',') => Ok(CallGraph::None),
        ("fp", _) if !mode.contains(',') => Ok(CallGraph::FramePointer),
        ("dwarf", size) => Ok(CallGraph::Dwarf(text::parse_size(size)?.try_into().unwrap_or(u32::MAX))),
        _ => Err("write none, fp, dwarf or dwarf,BYTES".into()),
    }
}

/// As in perf, a bare number counts pages.
fn parse_ring_size(size: &str) -> Result<usize, String> {
    let bytes = size
        .parse::<u64>()
        .map_or_else(|_| text::parse_size(size), |pages| Ok(pages.saturating_mul(ring::page_size() as u64)))?;
    if bytes == 0 { Err("a ring cannot be empty".into()) } else { Ok(bytes as usize) }
}

/// What to sample and how. `top` shares these.
#[derive(clap::Args, Debug)]
pub struct SamplingArguments {
    /// Sample the whole host
    #[arg(short = 'a', long = "all-cpus")]
    all: bool,
    /// Sample only these CPUs, such as 0,2-3
    #[arg(short = 'C', value_name = "LIST", value_parser = parse_cpus)]
    cpus: Option<CpuList>,
    /// Sample only this cgroup and its descendants, by its path from the hierarchy's root. Repeatable
    #[arg(short = 'G', value_name = "PATH")]
    cgroups: Vec<String>,
    /// Sample only these processes, with their threads and children
    #[arg(short = 'p', value_name = "PID", value_delimiter = ',', conflicts_with_all = ["all", "cgroups"], value_parser = clap::value_parser!(u32).range(1..1 << 31))]
    pids: Vec<u32>,
    /// Software, hardware or raw events, pmu/terms/ or group:tracepoint with globs; :u and :k narrow them [default: cpu-clock]
    #[arg(short = 'e', value_name = "EVENT")]
    events: Vec<String>,
    /// Samples a second for clocks and counters [default: 99]
    #[arg(short = 'F', long = "freq", value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..1 << 40))]
    frequency: Option<u64>,
    /// One sample in N occurrences [default: every hit of a tracepoint]
    #[arg(short = 'c', long = "count", value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 63))]
    period: Option<u64>,
    /// How stacks are taken: none, fp, or dwarf[,BYTES] for code without frame pointers, which copies 32K [default: fp]
    #[arg(long, value_name = "MODE", value_parser = parse_call_graph)]
    call_graph: Option<CallGraph>,
    /// Take stacks, which is the default
    #[arg(short = 'g')]
    stacks: bool,
    /// Keep the idle task's cpu-clock samples
    #[arg(long)]
    idle: bool,
    /// The size of each CPU's sample ring, in pages or like 4M
    #[arg(short = 'm', long = "mmap-pages", value_name = "PAGES|SIZE", value_parser = parse_ring_size)]
    ring_size: Option<usize>,
    /// The name under which this host is recorded [default: its hostname]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    #[command(flatten)]
    roots: DataRoots,
}

impl SamplingArguments {
    fn has_target(&self) -> bool {
        self.all || self.cpus.is_some() || !self.cgroups.is_empty() || !self.pids.is_empty()
    }

    pub fn options(self) -> RecordOptions {
        let sampling = Sampling {
            frequency: self.frequency,
            period: self.period,
            call_graph: self.call_graph.unwrap_or_default(),
            idle: self.idle,
        };
        RecordOptions {
            events: self.events,
            sampling,
            cpus: self.cpus.map(|list| list.0),
            cgroups: self.cgroups,
            pids: self.pids,
            ring_size: self.ring_size,
            roots: self.roots,
            host_name: self.hostname,
            ..RecordOptions::default()
        }
    }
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
    let mut signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM].iter().chain(more).copied());
    // Under nohup, a hangup must stay ignored.
    if !sys::is_ignored(Signal::SIGHUP) {
        signals.add(Signal::SIGHUP);
    }
    // With SIGXFSZ blocked, a limit on file size is an error like any other.
    (signals | Signal::SIGXFSZ)
        .thread_block()
        .and_then(|()| SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK))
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
        let to_stdout = self.output == Path::new("-");
        let mut child = self
            .command
            .split_first()
            .map(|(program, arguments)| Child::hold(program, arguments, to_stdout))
            .transpose()?;
        let signals = stop_signals(&[])?;
        let mut options =
            RecordOptions { without_lost_counters: self.without_lost_counters, ..self.sampling.options() };
        let awaited = child.as_ref().map_or_else(|| options.pids.clone(), |child| vec![child.pid()]);
        if !has_target {
            (options.pids, options.from_exec) = (awaited.clone(), true);
        }
        let exits: Vec<OwnedFd> = awaited.into_iter().filter_map(|pid| sys::pidfd(pid).ok()).collect();
        let mut recorder = Recorder::start(&options, |_| Ok(Box::new(FileOutput::create(&self.output)?)))?;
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
        let all_exited = wait(&recorder, &signals, exits, (began, end));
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
        summarize(
            &recorder.totals(),
            elapsed,
            &if to_stdout { "standard output".into() } else { self.output.display().to_string() },
        );
        SHOWS_STATUS_LINE.store(false, Relaxed);
        outcome.map(|()| status.into())
    }
}

/// Waits for whatever ends the recording. Gives whether that was the exit of the last awaited process.
fn wait(recorder: &Recorder, signals: &SignalFd, mut exits: Vec<OwnedFd>, (began, end): (u64, u64)) -> bool {
    loop {
        let now = clock::now();
        if shows_status_line() {
            let line =
                format!("Recording for {} s: {}. Ctrl-C stops.", (now - began) / SECOND, counts(&recorder.totals()));
            let width = terminal_size::terminal_size_of(io::stderr()).map_or(80, |(width, _)| usize::from(width.0));
            let _ = write!(io::stderr(), "\r{line:.0$}\x1b[K", width.saturating_sub(1));
        }
        let deadline = if shows_status_line() { end.min(now + SECOND) } else { end };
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
    let busiest = totals
        .busiest
        .iter()
        .map(|(name, count)| format!("\n{:5.1}%  {}", *count as f64 * 100.0 / all as f64, text::printable(name)));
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
