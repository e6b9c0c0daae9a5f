//! The real [`Services`] of the pipeline: the writer's inbox, its workers and the I/O thread.
//!
//! All of the writer's waiting happens here. While it waits for workers it goes on receiving,
//! because a new container's files must be pinned at once. What it receives is kept as [`Input`]s
//! until the pipeline can take them.

use super::SharedStats;
use super::stats::QueueBytes;
use super::writer_channel::{WriterInbox, WriterMessage};
use crate::error::Result;
use crate::format::EncodedChunks;
use crate::host::CgroupSource;
use crate::model::{Cause, MonotonicNs};
use crate::observers::ObserverPort;
use crate::pipeline::{Input, Lookup, PipelineStats, Services, Tick};
use crate::records::SampleBatch;
use crate::ring::{QueueBudget, ReaderMessage, WatermarkSource};
use crate::sink::{FailedWrite, IoThread, LineRequests};
use crate::symbols::{LineResponse, SymbolRequest, SymbolResponse};
use crate::sys::Waker;
use crate::track::{TimedEvent, TrackerEvent};
use crate::unwind::{LoadPurpose, Prerequisite};
use crate::util::QueueReceiver;
use crate::workers::{BatchHandle, HostScanner, LineWorkers, Prefetcher, SymbolWorkers};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most messages that are received before the pipeline gets its turn.
const MAX_MESSAGES_AT_ONCE: usize = 4096;
/// How often a wait for workers checks whether they are stuck.
const STUCK_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// The other threads that the writer gives work to.
pub struct Workers {
    pub prefetcher: Prefetcher,
    pub scanner: Arc<HostScanner>,
    pub scan_results: QueueReceiver<Input>,
    pub observers: Option<ObserverPort>,
    pub symbols: SymbolWorkers,
    pub lines: LineWorkers,
    pub io_thread: IoThread,
}

/// The writer's connections to all other threads.
pub struct WriterServices {
    inbox: WriterInbox,
    workers: Workers,
    stats: Arc<SharedStats>,
    /// What has been received, and not yet given to the pipeline.
    inputs: Vec<Input>,
    source_wakers: HashMap<WatermarkSource, Arc<Waker>>,
    cgroup_source: CgroupSource,
    /// Whether sideband records have been lost since the host was last scanned.
    needs_rescan: bool,
    has_stopped: bool,
}

impl WriterServices {
    /// Creates the services of a writer that has received nothing yet.
    pub fn new(
        inbox: WriterInbox,
        workers: Workers,
        stats: Arc<SharedStats>,
        cgroup_source: CgroupSource,
    ) -> Self {
        Self {
            inbox,
            workers,
            stats,
            inputs: Vec::new(),
            source_wakers: HashMap::default(),
            cgroup_source,
            needs_rescan: false,
            has_stopped: false,
        }
    }

    /// Returns the scanner.
    pub fn scanner(&self) -> &Arc<HostScanner> {
        &self.workers.scanner
    }

    /// Returns the budget of the readers' queue.
    pub fn budget(&self) -> &QueueBudget {
        &self.inbox.budget
    }

    /// Sets whether workers read threads' cgroups from /proc from now on.
    pub fn set_cgroup_source(&mut self, cgroup_source: CgroupSource) {
        self.cgroup_source = cgroup_source;
    }

    /// Makes a source send a watermark now.
    pub fn wake(&self, source: WatermarkSource) {
        if let Some(waker) = self.source_wakers.get(&source) {
            waker.wake();
        }
    }

    /// Sleeps, and then receives all messages. Returns false if there will never be another.
    ///
    /// The sleep lasts until `deadline` or an urgent message. Without one, any message ends it.
    pub fn await_messages(&mut self, deadline: Option<MonotonicNs>) -> bool {
        match deadline {
            Some(deadline) if self.inbox.messages.is_empty() => {
                self.inbox.waker.wait([], deadline);
            }
            Some(_) => {}
            None => match self.inbox.messages.recv() {
                Ok(message) => self.receive(message),
                Err(_) => return false,
            },
        }
        for _ in 0..MAX_MESSAGES_AT_ONCE {
            let Ok(message) = self.inbox.messages.try_recv() else { break };
            self.receive(message);
        }
        true
    }

    /// Removes and returns what has been received, followed by the workers' and observers' results.
    pub fn take_inputs(&mut self) -> impl Iterator<Item = Input> {
        let first_result = self.inputs.len();
        self.inputs.extend(self.workers.scan_results.try_iter());
        if let Some(observers) = &mut self.workers.observers {
            observers.report(&self.inputs[first_result..]);
            observers.take_inputs(&mut self.inputs);
        }
        self.inputs.drain(..)
    }

    /// Waits until the reads for all received records are done, or for `timeout`.
    pub fn await_prefetch(&self, timeout: Duration) {
        self.workers.prefetcher.wait_idle(timeout);
    }

    /// Makes those of the last `lookups` that concern cgroups, and waits a moment for them.
    ///
    /// What /proc says about a task would come too late for any sample.
    pub fn resolve_last_cgroups(&self, mut lookups: Vec<Lookup>) {
        lookups.retain(|lookup| !matches!(lookup, Lookup::Process(_) | Lookup::ThreadCgroup(_)));
        self.workers.scanner.submit_lookups(lookups, self.cgroup_source);
        self.workers.scanner.flush_watcher();
    }

    /// Waits until all is written, and publishes the final counts.
    pub fn finish(self, mut stats: PipelineStats) -> Result<()> {
        self.publish(stats.clone());
        for failed in self.workers.io_thread.finish()? {
            stats.missing.add_lost(Cause::DISK, failed.stats.sample_count());
        }
        self.stats.publish_writer(stats, QueueBytes::default());
        Ok(())
    }

    fn publish(&self, stats: PipelineStats) {
        let queues = QueueBytes {
            writer: self.inbox.budget.queued_bytes(),
            output: self.workers.io_thread.queued_bytes(),
        };
        self.stats.publish_writer(stats, queues);
    }

    fn receive(&mut self, message: WriterMessage) {
        let input = match message {
            WriterMessage::Reader(message) => return self.receive_from_reader(message),
            WriterMessage::NewSource { source, since, waker } => {
                self.source_wakers.insert(source, waker);
                Input::NewSource { source, since }
            }
            WriterMessage::WallClockSet { time, wall_offset } => {
                Input::Event(TimedEvent::new(time, TrackerEvent::WallClockSet(wall_offset)))
            }
            WriterMessage::Start(time) => Input::Start(time),
            WriterMessage::Stop(time) => {
                self.has_stopped = true;
                Input::Stop(time)
            }
        };
        self.inputs.push(input);
    }

    fn receive_from_reader(&mut self, message: ReaderMessage) {
        let input = match message {
            ReaderMessage::Sideband(batch) => {
                let first_new = self.inputs.len();
                self.workers.prefetcher.receive(&batch, self.cgroup_source, &mut self.inputs);
                if let Some(observers) = &mut self.workers.observers {
                    observers.report(&self.inputs[first_new..]);
                }
                self.inbox.budget.remove_batch(batch.size());
                self.inbox.pool.put_sideband(batch);
                return;
            }
            ReaderMessage::Samples { cpu, batch } => Input::Samples { cpu, batch },
            ReaderMessage::Watermark { source, time } => Input::Watermark { source, time },
            ReaderMessage::Loss(loss) => Input::Loss(loss),
            ReaderMessage::Gap(gap) => Input::Gap(gap),
            ReaderMessage::SidebandLost(span) => {
                self.needs_rescan = true;
                Input::SidebandLost(span)
            }
        };
        self.inputs.push(input);
    }

    /// Waits for `batches` for at most `timeout` in all, and returns how long it has waited.
    fn wait_for(&mut self, batches: &[BatchHandle], timeout: Duration) -> Duration {
        let began = Instant::now();
        for batch in batches {
            while !batch.is_done()
                && let Some(time_left) = timeout.checked_sub(began.elapsed())
            {
                // After the stop, the channel has no senders, and would be ready at once.
                let messages = if self.has_stopped {
                    crossbeam_channel::never()
                } else {
                    self.inbox.messages.clone()
                };
                crossbeam_channel::select! {
                    recv(batch.done()) -> _ => {}
                    recv(messages) -> message => match message {
                        Ok(message) => self.receive(message),
                        Err(_) => self.has_stopped = true,
                    },
                    default(time_left.min(STUCK_CHECK_INTERVAL)) => {
                        self.workers.symbols.replace_stuck_workers();
                        self.workers.lines.replace_stuck_workers();
                    }
                }
            }
        }
        began.elapsed()
    }
}

impl Services for WriterServices {
    fn write(&mut self, chunks: EncodedChunks, starts_file: bool) {
        self.workers.io_thread.send(chunks, starts_file);
    }

    fn is_output_backed_up(&self) -> bool {
        self.workers.io_thread.is_backed_up()
    }

    fn warn_of_pause(&mut self) {
        log::warn!("the disk is not keeping up, so samples are dropped and counted until it does");
    }

    fn take_failed_write(&mut self) -> Option<FailedWrite> {
        self.workers.io_thread.take_failed_write()
    }

    fn request_symbols(&mut self, requests: Vec<SymbolRequest>, timeout: Duration) -> Duration {
        let batch = self.workers.symbols.submit(requests);
        self.wait_for(&[batch], timeout)
    }

    fn await_all_symbols(&mut self, timeout: Duration) -> Duration {
        self.wait_for(&self.workers.symbols.open_batches(), timeout)
    }

    fn take_symbols(&mut self) -> Vec<SymbolResponse> {
        self.workers.symbols.take_responses()
    }

    fn request_lines(&mut self, requests: LineRequests) {
        self.workers.lines.submit(requests);
    }

    fn await_all_lines(&mut self, timeout: Duration) -> Duration {
        self.wait_for(&self.workers.lines.open_batches(), timeout)
    }

    fn take_lines(&mut self) -> Vec<LineResponse> {
        self.workers.lines.take_responses()
    }

    fn load(&mut self, needed: Prerequisite, purpose: LoadPurpose, timeout: Duration) -> Duration {
        let batch = self.workers.symbols.load(needed, purpose);
        self.wait_for(&[batch], timeout)
    }

    fn recycle(&mut self, batch: SampleBatch) {
        self.inbox.budget.remove_batch(batch.size());
        self.inbox.pool.put_samples(batch);
    }

    fn on_tick(&mut self, tick: Tick) {
        let Tick {
            mut lookups,
            maps_checks,
            unread_threads,
            has_new_modules,
            should_shrink,
            stats,
        } = tick;
        if let Some(observers) = &mut self.workers.observers {
            observers.request_frames(unread_threads);
        }
        if should_shrink {
            self.inbox.pool.shrink();
            self.inputs.shrink_to_fit();
        }
        self.workers.lines.on_tick();
        let Workers { prefetcher, scanner, symbols, .. } = &mut self.workers;
        symbols.release_unused(should_shrink);
        if has_new_modules {
            scanner.list_kernel_code();
        }
        if self.needs_rescan && !scanner.is_scanning() {
            self.needs_rescan = false;
            // The scan finds all that the lookups ask for.
            lookups.clear();
            scanner.start_scan(self.cgroup_source);
        }
        scanner.submit_lookups(lookups, self.cgroup_source);
        scanner.submit_maps_checks(maps_checks);
        prefetcher.on_tick();
        self.publish(stats);
    }
}
