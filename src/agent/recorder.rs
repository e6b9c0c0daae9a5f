//! A recording in progress: the [`Recorder`], which starts all threads and joins them at the end.

use super::notice::Notice;
use super::setup::Setup;
use super::supervisor::{StopSignal, Supervisor, new_waker};
use super::writer::{Writer, WriterConfig};
use super::writer_channel::writer_channel;
use super::{RecordOptions, RecorderStats, SharedStats};
use crate::error::{Error, Result, ResultExt};
use crate::events::describe_open_error;
use crate::host::Runtimes;
use crate::model::Pid;
use crate::observers::{Observers, RunningObservers};
use crate::ring::{ReaderControl, TickGrid};
use crate::sink::{Output, RunHeader};
use crate::sys::{Waker, clock};
use crate::util;
use std::sync::Arc;
use std::thread::JoinHandle;

/// The counts of a finished recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The samples that were written.
    pub samples: u64,
    /// The samples that were taken but not written. The recording says when, where and why.
    pub lost: u64,
    /// The size of what was written, in bytes.
    pub bytes: u64,
}

/// The threads that are joined at the end. The supervisor joins the readers.
#[derive(Debug)]
struct Threads {
    supervisor: JoinHandle<Result<()>>,
    writer: JoinHandle<Result<()>>,
    observers: RunningObservers,
}

/// A recording in progress, from [`RecordOptions::start`]. Dropping it stops it.
#[derive(Debug)]
pub struct Recorder {
    stats: Arc<SharedStats>,
    stop_signal: Arc<StopSignal>,
    failure_waker: Arc<Waker>,
    notices: Vec<Notice>,
    pids: Vec<Pid>,
    /// `None` once it has been stopped.
    threads: Option<Threads>,
}

/// A guard that wakes its waker when its thread ends, even by a panic.
struct WakeOnDrop(Arc<Waker>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake();
    }
}

/// Starts a thread without which the recording cannot go on, and whose end wakes `failure_waker`.
fn spawn_essential(
    name: &str,
    failure_waker: &Arc<Waker>,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<JoinHandle<Result<()>>> {
    let guard = WakeOnDrop(failure_waker.clone());
    util::spawn(name, move || {
        let _guard = guard;
        work()
    })
}

fn crash_error() -> Error {
    Error::new("a thread of the recorder crashed, which is a bug")
        .with_remedy("What was written before can be read.")
}

impl Recorder {
    /// Starts a recording, and returns once sampling has begun.
    ///
    /// `open_output` is called only after the kernel has accepted all events.
    pub(crate) fn start(
        options: &RecordOptions,
        open_output: impl FnOnce(&Arc<SharedStats>) -> Result<Box<dyn Output>>,
    ) -> Result<Self> {
        let began = clock::now();
        let runtimes = Runtimes::new(&options.runtime_dirs)
            .context("cannot open the folder given as --host-root")?;
        let (mut setup, cpus) = Setup::open(options)?;
        let stats = Arc::new(SharedStats::new(began));
        let stop_signal = Arc::new(StopSignal::new()?);
        let failure_waker = new_waker()?;
        let (link, inbox) = writer_channel(cpus.len(), setup.sample_ring_bytes())
            .map_err(|errno| describe_open_error(errno, None))?;

        let observers = Observers::open(&setup.scope(), options.observers);
        // Their failure, or a part that they go without, may be for lack of descriptors.
        setup.require_spare_files()?;
        let (observers, observer_port) = observers?;
        if let Some(error) = observers.waits_error() {
            setup.add_notice(Notice::NoWaits { reason: error.message().into() });
        }

        let ticks = TickGrid::new(clock::now());
        let run = RunHeader { observing: observers.observing(), ..setup.run_header(options) };
        let attribution = setup.attributor_config();
        let cgroup_source = attribution.cgroup_source;
        let procfs = setup.procfs().clone();
        let hierarchy = setup.hierarchy().clone();
        let notices = setup.notices().to_vec();
        let pids = setup.pids().to_vec();
        let mut supervisor =
            Supervisor::new(setup, ReaderControl::new(ticks), link, run.wall_offset);

        let start_readers_and_writer = || {
            for cpu in cpus {
                supervisor.add_reader(cpu, began)?;
            }
            let config = WriterConfig {
                run,
                attribution,
                ticks,
                procfs,
                hierarchy,
                runtimes,
                observers: Some(observer_port),
                output: open_output(&stats)?,
                stats: stats.clone(),
                failure_waker: failure_waker.clone(),
            };
            let writer = Writer::new(inbox, config)?;
            let scanner = writer.scanner();
            let thread = spawn_essential("nsr-writer", &failure_waker, move || writer.run())?;
            // The kernel replays nothing. So sideband records flow first, then the host is scanned,
            // and only then does sampling begin.
            scanner.scan_blocking(cgroup_source);
            Ok((thread, observers.start()?))
        };
        let (writer, observers) = match start_readers_and_writer() {
            Ok(threads) => threads,
            Err(error) => {
                supervisor.stop();
                return Err(error);
            }
        };

        supervisor.begin_sampling(&stop_signal);
        let supervisor_stop_signal = stop_signal.clone();
        let supervisor = spawn_essential("nsr-supervisor", &failure_waker, move || {
            let result = supervisor.run(&supervisor_stop_signal);
            let has_no_reader_panicked = supervisor.stop();
            result?;
            if has_no_reader_panicked { Ok(()) } else { Err(crash_error()) }
        })?;
        Ok(Self {
            stats,
            stop_signal,
            failure_waker,
            notices,
            pids,
            threads: Some(Threads { supervisor, writer, observers }),
        })
    }

    /// Stops sampling, writes what is left and closes the file.
    ///
    /// After an error, such as a full disk, what was written before it can still be read.
    pub fn stop(mut self) -> Result<Summary> {
        self.finish()?;
        let RecorderStats { pipeline, output, .. } = self.stats();
        Ok(Summary {
            samples: output.samples,
            lost: pipeline.missing.lost_samples(),
            bytes: output.bytes,
        })
    }

    /// Returns the waker that is woken when the recording cannot go on.
    pub(crate) fn failure_waker(&self) -> &Waker {
        &self.failure_waker
    }

    /// Returns whether the recording has failed since the last call.
    #[cfg(feature = "top")]
    pub(crate) fn has_failed(&self) -> bool {
        self.failure_waker.wait([], crate::model::MonotonicNs::ZERO).was_woken
    }

    /// Returns what the recording cannot see on this host.
    pub(crate) fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Returns the processes that it follows. The id of a thread has become that of its process.
    pub(crate) fn pids(&self) -> &[Pid] {
        &self.pids
    }

    /// Returns the counts so far.
    pub(crate) fn stats(&self) -> RecorderStats {
        self.stats.snapshot()
    }

    /// Like [`Self::stop`], and keeps the counts for [`Self::stats`]. A second call does nothing.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let Some(Threads { supervisor, writer, mut observers }) = self.threads.take() else {
            return Ok(());
        };
        observers.stop();
        self.stop_signal.set();
        let supervisor_result = supervisor.join().unwrap_or_else(|_| Err(crash_error()));
        writer.join().unwrap_or_else(|_| Err(crash_error()))?;
        observers.join();
        supervisor_result?;
        self.stats().output.failure.map_or(Ok(()), Err)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.finish().ok_or_debug("a recording that was dropped has failed");
    }
}
