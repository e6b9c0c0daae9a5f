//! HotSpot's frames, which are found in a sample's copy of the stack: the [`Jvm`].
//!
//! - `structs` reads the tables in which the VM describes its own types, into a `Layout`.
//! - `blobs` and `methods` read compiled code and methods, and `cache` keeps them while they last.
//! - `walk` steps from frame to frame, and checks each step.
//!
//! The writer walks with what is in the cache. Where that lacks something, or is older than the
//! sample, a worker does the same walk on the process's memory, and the writer tries again.

mod blobs;
mod cache;
mod methods;
mod prologue;
mod stream;
mod structs;
mod walk;

pub use walk::{JavaCaller, JavaStart, JavaWalk};

use super::{ProcessMemory, RuntimeBinary};
use crate::binaries::ImageRef;
use crate::model::{Language, MissingCause, MissingFrames, MonotonicNs, Pid};
use crate::sys::clock;
use crate::track::Mapping;
use crate::util::lock;
use cache::{Cache, Source};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use structs::Layout;
use walk::Walker;

/// How far the recorder has got with a VM.
enum State {
    New,
    /// It is tried again for samples after this time, since its library may not have been pinned.
    Refused(MissingFrames, MonotonicNs),
    Attached {
        layout: Box<Layout>,
        cache: Cache,
    },
}

/// One Java virtual machine.
pub struct Jvm {
    pid: Pid,
    state: Mutex<State>,
}

/// A walk for a worker to do, so that the cache gets all that it needs.
pub struct JvmRequest {
    pub jvm: Arc<Jvm>,
    /// The mapping of the VM's own code.
    pub library: Mapping<ImageRef>,
    pub start: JavaStart,
    pub stack: Vec<u8>,
}

impl std::fmt::Debug for JvmRequest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the Java frames of process {}", self.jvm.pid)
    }
}

fn missing(cause: MissingCause) -> MissingFrames {
    MissingFrames::new(Language::Java, cause)
}

impl Jvm {
    /// Creates it for a process. This reads nothing.
    pub fn new(pid: Pid) -> Self {
        Self { pid, state: Mutex::new(State::New) }
    }

    /// Returns its process.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Walks a copy of a stack without reading the process, and never waits. Returns `None` if a
    /// [`JvmRequest`] must be run first.
    pub fn walk(&self, start: JavaStart, stack: &[u8]) -> Option<Result<JavaWalk, MissingFrames>> {
        let Ok(mut state) = self.state.try_lock() else {
            return Some(Err(missing(MissingCause::STALLED)));
        };
        match &mut *state {
            State::Refused(missing, until) if start.time < *until => Some(Err(*missing)),
            State::New | State::Refused(..) => None,
            State::Attached { layout, cache } => {
                let source = Source { layout, cache, live: None, sample_time: start.time };
                Walker::new(source, start, stack).run().map(|walk| walk.map_err(missing))
            }
        }
    }

    /// Returns about how many bytes it keeps, or zero while a worker is using it.
    pub fn heap_bytes(&self) -> usize {
        match self.state.try_lock().as_deref() {
            Ok(State::Attached { cache, .. }) => cache.heap_bytes(),
            _ => 0,
        }
    }

    /// Forgets what no sample has needed since `time`, unless a worker is using it.
    pub fn evict_unused(&self, time: MonotonicNs) {
        if let Ok(State::Attached { cache, .. }) = self.state.try_lock().as_deref_mut() {
            cache.evict_unused(time);
        }
    }
}

impl JvmRequest {
    /// Reads the process. This can hang, so it is for workers.
    pub fn run(&self) {
        let memory = ProcessMemory::new(self.jvm.pid.leader());
        let mut state = lock(&self.jvm.state);
        if let State::New | State::Refused(..) = *state {
            *state = match self.read_layout(&memory) {
                Ok(layout) => State::Attached { layout: layout.into(), cache: Cache::default() },
                Err(refusal) => {
                    let refusal = memory.failure().map_or(refusal, missing);
                    let is_lasting = refusal.cause == MissingCause::UNSUPPORTED;
                    let pause = Duration::from_secs(if is_lasting { 600 } else { 1 });
                    State::Refused(refusal, self.start.time + pause)
                }
            };
        }
        if let State::Attached { layout, cache } = &mut *state {
            let now = clock::now();
            cache.check_recent(&memory, self.start.time, now);
            let live = Some(cache::Live { memory: &memory, now });
            let source = Source { layout, cache, live, sample_time: self.start.time };
            Walker::new(source, self.start, &self.stack).run();
            cache.set_failure(memory.failure());
        }
    }

    fn read_layout(&self, memory: &ProcessMemory) -> Result<Layout, MissingFrames> {
        let Mapping { start, end, offset, ref image } = self.library;
        let open = image.pinned_binary().and_then(|pinned| pinned.open(self.start.time).ok());
        let open = open.ok_or(missing(MissingCause::GONE))?;
        let binary = RuntimeBinary::new(&image.path, &open.file, &open.elf, start..end, offset);
        Layout::read(binary.as_ref(), memory)
    }
}
