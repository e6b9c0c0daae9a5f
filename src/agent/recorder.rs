//! A recording in progress.

use super::RecordOptions;
use super::setup::Setup;
use super::supervisor::Supervisor;
use crate::error::{Context, Error, Result};
use crate::host::Runtimes;
use crate::ring::{self, Control, Kick, Pools};
use crate::sink::{Disk, Health, Intake, Output, Scout, Symbolizer, Totals, Writer, WriterSetup};
use crate::{clock, sys};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

type Thread<T> = JoinHandle<Result<T>>;

/// What a recording holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The samples that were written.
    pub samples: u64,
    /// The samples that were taken but not written. The recording says when, where and why.
    pub lost: u64,
    /// The size of what was written.
    pub bytes: u64,
}

/// A recording in progress, from [`RecordOptions::start`]. Dropping it stops it.
#[derive(Debug)]
pub struct Recorder {
    health: Arc<Health>,
    stopping: Arc<AtomicBool>,
    kick: Arc<Kick>,
    /// Kicked if the recording cannot go on.
    pub(crate) failed: Arc<Kick>,
    pub(crate) notices: Vec<String>,
    threads: Option<(Thread<bool>, Thread<()>)>,
}

/// Raises the alarm when its thread ends, however that happens.
struct Alarm(Arc<Kick>);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.kick();
    }
}

fn spawn<T: Send + 'static>(
    name: &str,
    failed: &Arc<Kick>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let alarm = Alarm(failed.clone());
    let work = move || {
        let _alarm = alarm;
        work()
    };
    std::thread::Builder::new().name(name.into()).spawn(work).context("cannot start a thread")
}

impl Recorder {
    /// `open_output` is called only once the kernel has accepted all events.
    pub(crate) fn start(
        options: &RecordOptions,
        open_output: impl FnOnce(&Arc<Health>) -> Result<Box<dyn Output>>,
    ) -> Result<Self> {
        let began = clock::now();
        let runtimes = Runtimes::new(options.roots.clone())
            .context("cannot open the folder given as --host-root")?;
        let (setup, cpus) = Setup::open(options)?;
        let new_kick = || Kick::new().map(Arc::new).map_err(|errno| ring::explain(errno, None));
        let (kick, failed) = (new_kick()?, new_kick()?);
        let (health, control, stopping) =
            (Arc::<Health>::default(), Arc::<Control>::default(), Arc::<AtomicBool>::default());
        health.totals().progress = began;
        let pools = Arc::new(
            Pools::for_rings(cpus.len(), setup.sizes.samples)
                .map_err(|errno| ring::explain(errno, None))?,
        );
        let (to_writer, inbox) = crossbeam_channel::unbounded();
        let (scout, mailbox) = Scout::start(setup.proc.clone(), setup.hierarchy.clone(), runtimes)?;
        let (transcriber, notices) = (setup.transcriber_factory(), setup.origin.notices.clone());
        let placement_is_provisional = setup.hierarchy.ids_may_be_useless && !setup.hierarchy.is_v1;

        let mut supervisor = Supervisor::new(setup, control.clone(), pools.clone(), to_writer);
        let writer =
            cpus.into_iter().try_for_each(|cpu| supervisor.add_reader(cpu, began)).and_then(|()| {
                let alarm = failed.clone();
                let disk =
                    Disk::start(open_output(&health)?, health.clone(), move || alarm.kick())?;
                let io = WriterSetup {
                    inbox,
                    mailbox,
                    intake: Intake::new(scout.clone()),
                    symbolizer: Symbolizer::new(scout.library.clone()),
                    disk,
                    pools,
                    control,
                    health: health.clone(),
                    placement_is_provisional,
                };
                spawn("nsr-writer", &failed, move || {
                    sys::raise_thread_priority();
                    Writer::new(io, transcriber()).run()
                })
            });
        let writer = match writer {
            Ok(writer) => writer,
            Err(error) => {
                supervisor.stop();
                return Err(error);
            }
        };
        // The kernel replays nothing, so records flow first, then the host is read, and then sampling starts.
        scout.scan();
        supervisor.begin_sampling(&kick);
        let (own_kick, own_stopping) = (kick.clone(), stopping.clone());
        let supervisor = spawn("nsr-supervisor", &failed, move || {
            let outcome = supervisor.run(&own_kick, &own_stopping);
            let readers_ended_well = supervisor.stop();
            outcome.map(|()| readers_ended_well)
        })?;
        Ok(Self { health, stopping, kick, failed, notices, threads: Some((supervisor, writer)) })
    }

    /// Stops sampling, writes what is left and closes the file.
    ///
    /// After an error, such as a full disk, what was written before it can still be read.
    pub fn stop(mut self) -> Result<Summary> {
        self.finish()?;
        let totals = self.totals();
        Ok(Summary { samples: totals.samples, lost: totals.lost_samples(), bytes: totals.bytes })
    }

    #[cfg(feature = "top")]
    pub(crate) fn has_failed(&self) -> bool {
        self.failed.wait([], 0).0
    }

    pub(crate) fn totals(&self) -> Totals {
        self.health.totals().clone()
    }

    pub(crate) fn finish(&mut self) -> Result<()> {
        let Some((supervisor, writer)) = self.threads.take() else { return Ok(()) };
        self.stopping.store(true, SeqCst);
        self.kick.kick();
        let crashed = || {
            Error::new("a thread of the recorder crashed, which is a bug")
                .remedy("What was written before can be read.")
        };
        let readers_ended_well = supervisor.join().unwrap_or(Ok(false));
        writer.join().map_err(|_| crashed())??;
        let readers_ended_well = readers_ended_well?;
        self.health
            .totals()
            .failure
            .take()
            .or((!readers_ended_well).then(crashed))
            .map_or(Ok(()), Err)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
