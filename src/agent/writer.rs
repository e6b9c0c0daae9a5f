//! The writer thread, which drives the [`Pipeline`] with real messages, workers and time.

use super::SharedStats;
use super::writer_channel::WriterInbox;
use super::writer_services::{Workers, WriterServices};
use crate::binaries::{BinaryRegistry, Vdso};
use crate::error::Result;
use crate::format::records::CallGraphKind;
use crate::host::{Hierarchy, Procfs, Runtimes};
use crate::observers::ObserverPort;
use crate::pipeline::{AttributorConfig, Pipeline, REORDER_WINDOW, Stages};
use crate::ring::TickGrid;
use crate::sink::{IoThread, Output, RunHeader};
use crate::sys::{self, Waker, clock};
use crate::unwind::{ElfLoader, UnwindTables, Unwinder};
use crate::workers::{Host, HostScanner, LineWorkers, LiveTarget, Prefetcher, SymbolWorkers};
use std::sync::Arc;

/// With more events than this waiting, the readers are asked to flush before their tick.
const MAX_WAITING_EVENTS: usize = 8192;
/// About what an event takes in memory, with what it points to.
const EVENT_BYTES: usize = 200;
/// One thread unwinds the samples of this many CPUs, at up to about 4,000 Hz.
const CPUS_PER_UNWINDER: usize = 32;
const MAX_UNWINDERS: usize = 8;

/// All that a [`Writer`] is made of, other than its inbox.
pub struct WriterConfig {
    pub run: RunHeader,
    pub attribution: AttributorConfig,
    pub ticks: TickGrid,
    pub procfs: Arc<Procfs>,
    pub hierarchy: Arc<Hierarchy>,
    pub runtimes: Runtimes,
    pub observers: Option<ObserverPort>,
    pub output: Box<dyn Output>,
    pub stats: Arc<SharedStats>,
    /// Woken when the output has failed for good.
    pub failure_waker: Arc<Waker>,
}

/// The pipeline with its services. [`Writer::run`] is the body of the writer thread.
pub struct Writer {
    pipeline: Pipeline,
    services: WriterServices,
}

impl Writer {
    /// Starts the I/O thread and the cgroup watcher, and connects them and the workers to a
    /// pipeline.
    pub fn new(inbox: WriterInbox, config: WriterConfig) -> Result<Self> {
        let WriterConfig {
            run,
            attribution,
            ticks,
            procfs,
            hierarchy,
            runtimes,
            observers,
            output,
            stats,
            failure_waker,
        } = config;

        let rotation = output.rotation();
        let run = RunHeader { store_limits: output.store_limits(), ..run };
        let output_stats = stats.clone();
        let io_thread = IoThread::start(output, move |output| {
            output_stats.publish_output(output);
            if output.failure.is_some() {
                failure_waker.wake();
            }
        })?;

        let target = LiveTarget::new(attribution.target.clone(), procfs.clone(), hierarchy.clone());
        let host = Host {
            registry: Arc::new(BinaryRegistry::new(procfs.clone())),
            procfs,
            target: Arc::new(target),
        };
        let unwind_tables = Arc::new(UnwindTables::default());
        let elf_loader = Arc::new(ElfLoader::default());
        let reads_runtime_frames =
            observers.as_ref().is_some_and(ObserverPort::reads_runtime_frames);
        let (scanner, scan_results) = HostScanner::start(host.clone(), hierarchy, runtimes)?;
        let workers = Workers {
            symbols: SymbolWorkers::new(
                host.registry.clone(),
                unwind_tables.clone(),
                elf_loader.clone(),
            ),
            lines: LineWorkers::new(),
            prefetcher: Prefetcher::new(host, scanner.clone()),
            scanner,
            scan_results,
            observers,
            io_thread,
        };

        let copies_stacks = run.observing.has_waits
            || run.events.iter().any(|event| event.call_graph == CallGraphKind::DWARF);
        let vdso = if copies_stacks { Vdso::get() } else { None };
        let services = WriterServices::new(inbox, workers, stats, attribution.cgroup_source);
        let mut unwinder = Unwinder::new(unwind_tables, vdso).with_elf_loader(elf_loader);
        if reads_runtime_frames {
            let clock_events = run.events.iter().filter(|event| event.is_clock());
            unwinder = unwinder.with_runtimes(clock_events.map(|event| event.id).collect());
        }
        let thread_count =
            run.segment_header.cpus.len().div_ceil(CPUS_PER_UNWINDER).min(MAX_UNWINDERS);
        if thread_count > 1
            && run.events.iter().any(|event| event.call_graph == CallGraphKind::DWARF)
        {
            unwinder = unwinder.with_threads(thread_count);
        }
        let stages = Stages::new(run, attribution, unwinder);
        Ok(Self { pipeline: Pipeline::new(stages, ticks, rotation), services })
    }

    /// Returns the scanner whose results it takes.
    pub fn scanner(&self) -> Arc<HostScanner> {
        self.services.scanner().clone()
    }

    /// Runs until it has been told to stop or all senders are gone, and all is written.
    pub fn run(mut self) -> Result<()> {
        sys::raise_thread_priority();
        while self.pipeline.stop_time().is_none() {
            let wake_at = self.pipeline.next_flush(clock::now());
            if !self.services.await_messages(wake_at) {
                break;
            }
            self.pass_inputs();
            if self.pipeline.stop_time().is_none() {
                self.pipeline.advance(clock::now(), &mut self.services);
                // More may have arrived while the pipeline waited for workers.
                self.pass_inputs();
                self.flush_readers_if_full();
            }
        }
        self.finish()
    }

    /// Gives the pipeline all that has been received.
    fn pass_inputs(&mut self) {
        for input in self.services.take_inputs() {
            self.pipeline.on_input(input);
        }
        self.services.set_cgroup_source(self.pipeline.cgroup_source());
    }

    /// When much is waiting, asks the sources that hold it up for a watermark before their tick.
    fn flush_readers_if_full(&mut self) {
        let waiting_events = self.pipeline.waiting_events();
        let budget = self.services.budget();
        budget.set_writer_bytes(waiting_events * EVENT_BYTES);
        if budget.should_flush() || waiting_events > MAX_WAITING_EVENTS {
            self.pipeline.request_flush(clock::now(), |source| self.services.wake(source));
        }
    }

    fn finish(mut self) -> Result<()> {
        let stop_time = self.pipeline.stop_time().unwrap_or_else(clock::now);
        // The workers get a moment for the last records, and then for the last samples' cgroups.
        self.services.await_prefetch(REORDER_WINDOW);
        self.drain();
        self.services.resolve_last_cgroups(self.pipeline.take_lookups());
        self.drain();
        let stats = self.pipeline.finish(stop_time, &mut self.services);
        self.services.finish(stats)
    }

    fn drain(&mut self) {
        self.pass_inputs();
        self.pipeline.drain(clock::now(), &mut self.services);
    }
}
