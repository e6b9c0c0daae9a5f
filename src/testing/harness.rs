//! The real writer with its workers and disk thread, fed by any number of readers on rings in memory.

use super::stages::transcriber;
use super::synthetic::LAYOUT;
use crate::clock;
use crate::error::Result;
use crate::host::{DataRoots, Hierarchy, Proc, Runtimes};
use crate::ring::{Control, Drainer, Kick, MappedRing, Pools, Producer, SampleFormats};
use crate::sink::{
    Disk, FileOutput, Health, Intake, Message, Scout, Symbolizer, Writer, WriterSetup,
};
use crossbeam_channel::Sender;
use nix::time::{ClockId, clock_gettime};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

pub use crate::clock::now;

const RING_SIZE: usize = 1 << 20;

/// One CPU: the kernel's ends of its rings, and its reader.
pub struct Cpu {
    pub samples: Producer,
    pub sideband: Producer,
    drainer: Drainer<Message>,
    kick: Arc<Kick>,
    control: Arc<Control>,
    tick: u64,
}

impl Cpu {
    /// Sleeps as a reader does, until `deadline` at most. Then `fill` writes what is older than the time that it
    /// is given, and the rings are drained.
    pub fn turn(&mut self, deadline: u64, fill: impl FnOnce(&mut Producer, u64)) {
        let (kicked, []) = self.kick.wait([], deadline.min(self.tick));
        let time = clock::now();
        fill(&mut self.samples, time);
        self.drainer.drain();
        if kicked || time >= self.tick {
            self.drainer.deliver(time);
            if kicked {
                self.drainer.wake_writer();
            }
            self.tick = self.control.next_tick(time);
        }
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        self.drainer.drain();
        self.drainer.deliver(u64::MAX);
    }
}

pub struct PipelineHarness {
    to_writer: Sender<Message>,
    health: Arc<Health>,
    writer: JoinHandle<Result<Duration>>,
}

pub struct Outcome {
    pub written: u64,
    pub lost: u64,
    pub bytes: u64,
    pub writer_cpu: Duration,
}

impl PipelineHarness {
    pub fn start(cpus: u32, path: &Path) -> Result<(Self, Vec<Cpu>)> {
        let proc = Arc::new(Proc::new(Path::new("/")));
        let (scout, mailbox) = Scout::start(
            proc.clone(),
            Hierarchy::find(&proc).into(),
            Runtimes::new(DataRoots::default())?,
        )?;
        let (health, control) = (Arc::<Health>::default(), Arc::<Control>::default());
        let (pools, (to_writer, inbox)) = (
            Arc::new(Pools::for_rings(cpus as usize, RING_SIZE).map_err(std::io::Error::from)?),
            crossbeam_channel::unbounded(),
        );
        let cpu = |lane: u32| -> std::io::Result<Cpu> {
            let ((sample_ring, samples), (sideband_ring, sideband)) =
                (MappedRing::in_memory(RING_SIZE)?, MappedRing::in_memory(RING_SIZE)?);
            let (kick, formats) =
                (Arc::new(Kick::new()?), SampleFormats::new(vec![LAYOUT], Vec::new()));
            let _ = to_writer.send(Message::Lane { lane, since: clock::now(), kick: kick.clone() });
            let drainer = Drainer::new(
                lane,
                [sample_ring, sideband_ring],
                formats,
                pools.clone(),
                to_writer.clone(),
            );
            Ok(Cpu { samples, sideband, drainer, kick, control: control.clone(), tick: 0 })
        };
        let cpus = (0..cpus).map(cpu).collect::<std::io::Result<_>>()?;
        let _ = to_writer.send(Message::Start { time: clock::now() });
        let io = WriterSetup {
            inbox,
            mailbox,
            symbolizer: Symbolizer::new(scout.library.clone()),
            intake: Intake::new(scout),
            disk: Disk::start(Box::new(FileOutput::create(path)?), health.clone(), || ())?,
            pools,
            control,
            health: health.clone(),
            placement_is_provisional: false,
        };
        let writer = std::thread::spawn(move || {
            crate::sys::raise_thread_priority();
            Writer::new(io, transcriber("rig")).run()?;
            Ok(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)
                .map_or(Duration::ZERO, Duration::from))
        });
        Ok((Self { to_writer, health, writer }, cpus))
    }

    /// The CPUs must have been dropped.
    pub fn stop(self) -> Result<Outcome> {
        let _ = self.to_writer.send(Message::Stop { time: clock::now() });
        let writer_cpu = self.writer.join().expect("the writer does not panic")?;
        let totals = self.health.totals();
        Ok(Outcome {
            written: totals.samples,
            lost: totals.lost_samples(),
            bytes: totals.bytes,
            writer_cpu,
        })
    }
}
