//! The recorder's own writer, workers and I/O thread, fed by any number of rings in memory.

use super::stages::{attributor_config, run_header};
use super::synthetic::{FORMAT, FORMAT_WITH_COPIES};
use crate::agent::{SharedStats, Writer, WriterConfig, WriterMessage, writer_channel};
use crate::error::{Result, ResultExt};
use crate::format::records::CallGraphKind;
use crate::host::{Hierarchy, Procfs, RuntimeDirs, Runtimes};
use crate::model::{CpuId, MonotonicNs};
use crate::records::SampleFormat;
use crate::ring::{
    CpuRings, Drainer, Producer, SampleDecoder, TickGrid, WatermarkSource, WriterLink,
};
use crate::sink::FileOutput;
use crate::sys::{Waker, clock};
use crate::util;
use nix::time::{ClockId, clock_gettime};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

const RING_BYTES: usize = 1 << 20;

/// Returns the time on the clock of the kernel's records.
pub fn now() -> u64 {
    clock::now().0
}

/// One CPU: the kernel's ends of its rings, and its reader. Dropping it sends its last records.
pub struct Cpu {
    pub samples: Producer,
    pub sideband: Producer,
    drainer: Drainer<WriterMessage>,
    waker: Arc<Waker>,
    ticks: TickGrid,
    next_tick: MonotonicNs,
}

impl Cpu {
    fn new(
        cpu: CpuId,
        format: SampleFormat,
        link: WriterLink<WriterMessage>,
        ticks: TickGrid,
    ) -> nix::Result<Self> {
        let (samples, sample_ring) = Producer::with_ring(RING_BYTES)?;
        let (sideband, sideband_ring) =
            Producer::with_ring(if cpu.0 == 0 { RING_BYTES } else { RING_BYTES / 4 })?;
        let waker = Arc::new(Waker::new()?);
        let source = WatermarkSource::Reader(cpu);
        link.send(WriterMessage::NewSource { source, since: clock::now(), waker: waker.clone() });
        let rings = CpuRings { samples: sample_ring, sideband: sideband_ring };
        let drainer = Drainer::new(cpu, rings, SampleDecoder::new(vec![format], Vec::new()), link);
        Ok(Self { samples, sideband, drainer, waker, ticks, next_tick: MonotonicNs::ZERO })
    }

    /// Sleeps as a reader does, until `deadline` at most, and then drains the rings.
    ///
    /// In between, `fill` must write the samples that are older than the time that it is given.
    pub fn turn(&mut self, deadline: u64, fill: impl FnOnce(&mut Producer, u64)) {
        let was_woken = self.waker.wait([], self.next_tick.min(MonotonicNs(deadline))).was_woken;
        let time = clock::now();
        fill(&mut self.samples, time.0);
        self.drainer.drain();
        if was_woken || time >= self.next_tick {
            self.drainer.flush(time);
            if was_woken {
                self.drainer.sender().wake_writer();
            }
            self.next_tick = self.ticks.next_after(time);
        }
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        self.drainer.drain();
        self.drainer.flush(MonotonicNs::MAX);
    }
}

/// A running writer thread that records into a file.
pub struct PipelineHarness {
    link: WriterLink<WriterMessage>,
    stats: Arc<SharedStats>,
    /// The thread returns its CPU time.
    writer: JoinHandle<Result<Duration>>,
}

/// The counts of a finished [`PipelineHarness`].
pub struct Outcome {
    /// The samples that were written.
    pub written: u64,
    /// The samples that were dropped.
    pub lost: u64,
    pub bytes: u64,
    pub writer_cpu: Duration,
}

impl PipelineHarness {
    /// Starts to record into `path`, and returns the harness with `cpu_count` CPUs to feed it.
    pub fn start(cpu_count: u32, path: &Path) -> Result<(Self, Vec<Cpu>)> {
        Self::start_with(cpu_count, path, false)
    }

    /// Does the same, for samples in [`FORMAT_WITH_COPIES`] if `has_copies`.
    pub fn start_with(cpu_count: u32, path: &Path, has_copies: bool) -> Result<(Self, Vec<Cpu>)> {
        let format = if has_copies { FORMAT_WITH_COPIES } else { FORMAT };
        let mut run = run_header("rig", clock::wall_offset());
        run.segment_header.cpus = (0..cpu_count).map(CpuId).collect();
        if has_copies {
            run.events[0].call_graph = CallGraphKind::DWARF;
        }
        let (link, inbox) =
            writer_channel(cpu_count as usize, RING_BYTES).context("cannot make a channel")?;
        let ticks = TickGrid::new(clock::now());
        let mut cpus = Vec::new();
        for cpu in (0..cpu_count).map(CpuId) {
            cpus.push(
                Cpu::new(cpu, format, link.clone(), ticks).context("cannot make a CPU's rings")?,
            );
        }
        link.send(WriterMessage::Start(clock::now()));

        let procfs = Arc::new(Procfs::new(Path::new("/")));
        let stats = Arc::new(SharedStats::new(clock::now()));
        let config = WriterConfig {
            run,
            attribution: attributor_config(),
            ticks,
            hierarchy: Arc::new(Hierarchy::find(&procfs)),
            procfs,
            runtimes: Runtimes::new(&RuntimeDirs::default())?,
            observers: None,
            output: Box::new(FileOutput::create(path)?),
            stats: stats.clone(),
            failure_waker: Arc::new(Waker::new().context("cannot make a waker")?),
        };
        let writer = Writer::new(inbox, config)?;
        let writer = util::spawn("nsr-writer", move || {
            writer.run()?;
            clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)
                .map(Duration::from)
                .context("cannot read the writer's CPU time")
        })?;
        Ok((Self { link, stats, writer }, cpus))
    }

    /// Ends the recording. The CPUs must have been dropped.
    pub fn stop(self) -> Result<Outcome> {
        self.link.send_now(WriterMessage::Stop(clock::now()));
        let writer_cpu = self.writer.join().expect("the writer does not panic")?;
        let stats = self.stats.snapshot();
        Ok(Outcome {
            written: stats.output.samples,
            lost: stats.pipeline.missing.lost_samples(),
            bytes: stats.output.bytes,
            writer_cpu,
        })
    }
}
