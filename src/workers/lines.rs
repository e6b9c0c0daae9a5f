//! Reading source lines on workers of their own, so that large debug information holds up no name.

use super::BatchHandle;
use super::symbols::Batch;
use crate::binaries::PinnedBinary;
use crate::sink::LineRequests;
use crate::symbols::{LineAnswer, LineRequest, LineResolver, LineResponse};
use crate::sys::{self, clock};
use crate::util::{Dropped, PoolConfig, QueueReceiver, QueueSender, WorkerPool, byte_queue};
use crossbeam_channel::{Receiver, Sender, bounded};
use std::sync::Arc;
use std::time::{Duration, Instant};

const POOL: PoolConfig = PoolConfig {
    thread_name: "nsr-lines",
    raises_priority: false,
    spawn_after: Duration::from_millis(200),
    hang_timeout: Duration::from_secs(60),
};
/// The most lookups at a time, which bounds their memory.
const MAX_RUNNING_LOOKUPS: usize = 3;
/// How long a lookup waits for one of those to end.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);
/// With this many jobs waiting, further requests are deferred.
const MAX_BACKLOG: usize = 4096;
const MAX_RESPONSE_BYTES: usize = 32 << 20;
/// How long a binary with new offsets stays pinned even without a mapping: until the next tick.
const PIN_GRACE: Duration = Duration::from_millis(700);
const EVICTION_INTERVAL: Duration = Duration::from_secs(10);

/// Binaries that are kept pinned for the requests that were submitted at one time.
struct HeldPins {
    _pins: Vec<Arc<PinnedBinary>>,
    since: Instant,
}

/// A limit on the lookups that run at once. Each holds one message in the channel.
struct Turns {
    taken: Sender<()>,
    given_back: Receiver<()>,
}

/// One of the [`Turns`], until it is dropped.
struct Turn<'a>(&'a Turns);

impl Turns {
    fn take(&self) -> Option<Turn<'_>> {
        self.taken.send_timeout((), TURN_TIMEOUT).ok()?;
        Some(Turn(self))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        _ = self.0.given_back.try_recv();
    }
}

/// What all jobs share.
struct Shared {
    resolver: LineResolver,
    turns: Turns,
    responses: QueueSender<LineResponse>,
}

impl Shared {
    fn run(&self, request: LineRequest) {
        sys::lower_thread_priority();
        let Some(_turn) = self.turns.take() else { return self.defer(request) };
        let target = request.target;
        self.respond(LineResponse { target, answer: self.resolver.resolve(request) });
    }

    fn defer(&self, LineRequest { target, offsets, .. }: LineRequest) {
        self.respond(LineResponse { target, answer: Some(LineAnswer::deferred(offsets)) });
    }

    fn respond(&self, response: LineResponse) {
        let heap_bytes = response.answer.as_ref().map_or(0, LineAnswer::heap_bytes);
        self.responses.send(response, heap_bytes);
    }
}

/// The writer's handle of the workers that read debug information.
pub struct LineWorkers {
    shared: Arc<Shared>,
    pool: WorkerPool,
    responses: QueueReceiver<LineResponse>,
    held_pins: Vec<HeldPins>,
    open_batches: Vec<BatchHandle>,
    last_eviction: Instant,
}

impl LineWorkers {
    /// Creates workers that have read nothing yet.
    pub fn new() -> Self {
        let (sender, responses) = byte_queue(MAX_RESPONSE_BYTES, Dropped::WorkerResult);
        let (taken, given_back) = bounded(MAX_RUNNING_LOOKUPS);
        let turns = Turns { taken, given_back };
        Self {
            shared: Arc::new(Shared {
                resolver: LineResolver::default(),
                turns,
                responses: sender,
            }),
            pool: WorkerPool::new(POOL),
            responses,
            held_pins: Vec::new(),
            open_batches: Vec::new(),
            last_eviction: Instant::now(),
        }
    }

    /// Starts `requests`. Their responses come from [`Self::take_responses`].
    pub fn submit(&mut self, LineRequests { requests, pins }: LineRequests) {
        if requests.is_empty() {
            return;
        }
        self.held_pins.push(HeldPins { _pins: pins, since: Instant::now() });
        let has_room = self.pool.backlog() < MAX_BACKLOG;
        let mut batch = Batch::new();
        for request in requests {
            let shared = self.shared.clone();
            match request.pin.upgrade() {
                Some(pin) if has_room => batch.add(pin.queue_key(), move || shared.run(request)),
                _ => shared.defer(request),
            }
        }
        self.open_batches.push(batch.submit(&self.pool));
    }

    /// Returns the batches of requests that are worth waiting for.
    pub fn open_batches(&self) -> Vec<BatchHandle> {
        self.open_batches.clone()
    }

    /// Returns the responses that have arrived since the last call.
    pub fn take_responses(&self) -> Vec<LineResponse> {
        self.responses.try_iter().collect()
    }

    /// Starts another worker if all are stuck while jobs wait.
    pub fn replace_stuck_workers(&self) {
        self.pool.replace_stuck_workers();
    }

    /// Lets go of the binaries that were kept for earlier requests, and frees idle tables.
    pub fn on_tick(&mut self) {
        self.open_batches.retain(BatchHandle::is_worth_waiting_for);
        self.held_pins.retain(|held| held.since.elapsed() < PIN_GRACE);
        if self.last_eviction.elapsed() < EVICTION_INTERVAL {
            return self.replace_stuck_workers();
        }
        self.last_eviction = Instant::now();
        let shared = self.shared.clone();
        self.pool.run(move || shared.resolver.evict_idle(clock::now()));
    }
}
