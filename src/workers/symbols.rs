//! Reading symbols and unwind tables on workers, so that a slow file holds up the writer only for
//! as long as it chooses to wait.

use crate::binaries::BinaryRegistry;
use crate::symbols::{SymbolRequest, SymbolResponse, Symbolizer};
use crate::sys::{self, clock};
use crate::unwind::{ElfLoader, LoadPurpose, Prerequisite, UnwindTables};
use crate::util::{
    Dropped, Job, PoolConfig, QueueKey, QueueReceiver, QueueSender, WorkerPool, byte_queue,
};
use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded};
use std::sync::Arc;
use std::time::{Duration, Instant};

const POOL: PoolConfig = PoolConfig {
    thread_name: "nsr-symbols",
    raises_priority: false,
    spawn_after: Duration::from_millis(100),
    // A large table can take seconds on a busy host, and a dropped request is never made again.
    hang_timeout: Duration::from_secs(60),
};
const MAX_RESPONSE_BYTES: usize = 64 << 20;
/// How often the pinned files are checked for having been deleted.
const DELETION_CHECK_INTERVAL: Duration = Duration::from_millis(2500);
/// Requests that have been open for this long are not waited for again.
const STALE_REQUEST_AGE: Duration = Duration::from_secs(10);

/// The means to wait for some jobs that were submitted together, with one wakeup for all of them.
#[derive(Clone)]
pub struct BatchHandle {
    /// Each job holds a sender and never sends, so this disconnects when the last job has ended.
    done: Receiver<()>,
    submitted: Instant,
}

impl BatchHandle {
    /// Returns whether all its jobs have ended or been dropped.
    pub fn is_done(&self) -> bool {
        self.done.try_recv() == Err(TryRecvError::Disconnected)
    }

    /// Returns whether it is neither done, nor so old that it may never be.
    pub fn is_worth_waiting_for(&self) -> bool {
        !self.is_done() && self.submitted.elapsed() < STALE_REQUEST_AGE
    }

    /// Returns a channel that becomes ready when [`Self::is_done`] becomes true.
    pub fn done(&self) -> &Receiver<()> {
        &self.done
    }
}

/// Jobs that are being put together for one [`BatchHandle`].
pub(super) struct Batch {
    jobs: Vec<Job>,
    running: Sender<()>,
    done: Receiver<()>,
}

impl Batch {
    /// Creates a batch without jobs.
    pub fn new() -> Self {
        let (running, done) = bounded(0);
        Self { jobs: Vec::new(), running, done }
    }

    /// Adds a job.
    pub fn add(&mut self, queue_key: QueueKey, work: impl FnOnce() + Send + 'static) {
        let running = self.running.clone();
        self.jobs.push(Job::with_key(queue_key, move || {
            work();
            drop(running);
        }));
    }

    /// Starts its jobs.
    pub fn submit(self, pool: &WorkerPool) -> BatchHandle {
        drop(self.running);
        pool.submit(self.jobs);
        BatchHandle { done: self.done, submitted: Instant::now() }
    }
}

/// The writer's handle of the workers that read binaries.
pub struct SymbolWorkers {
    registry: Arc<BinaryRegistry>,
    symbolizer: Arc<Symbolizer>,
    unwind_tables: Arc<UnwindTables>,
    elf_loader: Arc<ElfLoader>,
    pool: WorkerPool,
    response_sender: QueueSender<SymbolResponse>,
    responses: QueueReceiver<SymbolResponse>,
    last_deletion_check: Instant,
    /// The batches of symbol requests that may still be open.
    open_batches: Vec<BatchHandle>,
}

impl SymbolWorkers {
    /// Creates workers that load unwind tables into `unwind_tables`, and fill in `elf_loader`.
    pub fn new(
        registry: Arc<BinaryRegistry>,
        unwind_tables: Arc<UnwindTables>,
        elf_loader: Arc<ElfLoader>,
    ) -> Self {
        let (response_sender, responses) = byte_queue(MAX_RESPONSE_BYTES, Dropped::WorkerResult);
        Self {
            symbolizer: Arc::new(Symbolizer::new(registry.clone())),
            registry,
            unwind_tables,
            elf_loader,
            last_deletion_check: Instant::now(),
            pool: WorkerPool::new(POOL),
            response_sender,
            responses,
            open_batches: Vec::new(),
        }
    }

    /// Starts `requests`. Their responses come from [`Self::take_responses`].
    pub fn submit(&mut self, requests: Vec<SymbolRequest>) -> BatchHandle {
        let mut batch = Batch::new();
        for request in requests {
            let symbolizer = self.symbolizer.clone();
            let responses = self.response_sender.clone();
            batch.add(request.source.queue_key(), move || {
                let response = symbolizer.symbolize(request);
                let heap_bytes = response.symbols.heap_bytes();
                responses.send(response, heap_bytes);
            });
        }
        let handle = batch.submit(&self.pool);
        self.open_batches.retain(BatchHandle::is_worth_waiting_for);
        self.open_batches.push(handle.clone());
        handle
    }

    /// Starts to load what a sample needs.
    pub fn load(&self, needed: Prerequisite, purpose: LoadPurpose) -> BatchHandle {
        // Samples of a Java process cannot make a request while another is open.
        let may_wait = !matches!(needed, Prerequisite::JavaFrames(_));
        let mut batch = Batch::new();
        match needed {
            Prerequisite::Pin { task, mapping } => {
                let registry = self.registry.clone();
                let filesystem = mapping.image.file_id().unwrap_or_default().queue_key();
                batch.add(filesystem, move || registry.pin_sampled_mapping(task, mapping));
            }
            Prerequisite::UnwindTable { binary, kind, since } => {
                let tables = self.unwind_tables.clone();
                batch.add(binary.queue_key(), move || tables.load(&binary, kind, since));
            }
            Prerequisite::FrameSize { binary, offset, since } => {
                let tables = self.unwind_tables.clone();
                batch.add(binary.queue_key(), move || {
                    tables.load_frame_size(&binary, offset, since)
                });
            }
            Prerequisite::Jitdump { dump, time } => {
                let registry = self.registry.clone();
                let process = QueueKey::Process(dump.code().pid().0);
                batch.add(process, move || dump.read_ahead(&registry, time));
            }
            Prerequisite::JavaFrames(request) => {
                batch.add(QueueKey::Process(request.jvm.pid().0), move || request.run());
            }
            Prerequisite::ElfLoader => {
                let symbolizer = self.symbolizer.clone();
                let elf_loader = self.elf_loader.clone();
                batch.add(QueueKey::Named("kernel"), move || {
                    elf_loader.set_code(symbolizer.exec_code())
                });
            }
        }
        if purpose == LoadPurpose::Observation && may_wait {
            batch.jobs.iter_mut().for_each(Job::move_to_background);
        }
        batch.submit(&self.pool)
    }

    /// Returns the batches of symbol requests that are worth waiting for.
    pub fn open_batches(&self) -> Vec<BatchHandle> {
        self.open_batches.clone()
    }

    /// Returns the responses that have arrived since the last call.
    pub fn take_responses(&self) -> Vec<SymbolResponse> {
        self.responses.try_iter().collect()
    }

    /// Starts another worker if all are stuck while jobs wait.
    pub fn replace_stuck_workers(&self) {
        self.pool.replace_stuck_workers();
    }

    /// Releases the files and tables that nothing uses. If any table went, or with `should_shrink`,
    /// freed memory is returned to the kernel too.
    pub fn release_unused(&mut self, should_shrink: bool) {
        let checks_deleted = self.last_deletion_check.elapsed() >= DELETION_CHECK_INTERVAL;
        if checks_deleted {
            self.last_deletion_check = Instant::now();
        }
        let unused_pins = self.registry.take_unused(checks_deleted);
        let now = clock::now();
        let evicted_symbols = self.symbolizer.evict_idle(now);
        let evicted_tables = self.unwind_tables.evict_idle(now);
        let releases_memory = evicted_symbols || evicted_tables || should_shrink;
        if unused_pins.is_none() && !releases_memory {
            return self.replace_stuck_workers();
        }
        // Both can block, so a worker does them.
        self.pool.run(move || {
            drop(unused_pins);
            if releases_memory {
                sys::release_free_memory();
            }
        });
    }
}
