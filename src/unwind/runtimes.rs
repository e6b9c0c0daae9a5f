//! Which runtimes each process has, and the readings of their frames that wait for their samples.

use super::{Blocked, Prerequisite};
use crate::attributed::AttributedSample;
use crate::binaries::ImageRef;
use crate::managed::{JavaStart, JavaWalk, Jvm, JvmRequest, language_of_file};
use crate::model::{
    AddressSpaceId, EventId, Language, MissingCause, MissingFrames, MonotonicNs, PromptReading,
    TaskId, Tid,
};
use crate::track::{AddressSpace, Mapping};
use crate::util::lock;
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A process's mappings are searched for runtimes at most this often.
const SEARCH_INTERVAL: Duration = Duration::from_millis(100);
/// What no sample has needed for this long is forgotten, and beyond the budget, for the second.
const LIFETIME: Duration = Duration::from_secs(120);
const SHORT_LIFETIME: Duration = Duration::from_secs(3);
const JAVA_BUDGET_BYTES: usize = 48 << 20;
const EVICTION_INTERVAL: Duration = Duration::from_secs(5);
/// The trigger fires at most this long before its sample is taken, in the same interrupt.
const MAX_TRIGGER_LEAD: Duration = Duration::from_millis(5);
const MAX_WAITING_BYTES: usize = 64 << 20;
const MAX_UNREAD_THREADS: usize = 256;

/// A process's Java virtual machine.
pub struct JavaProcess {
    jvm: Arc<Jvm>,
    library: Mapping<ImageRef>,
    /// The time and the stack pointer of the last walk that a worker was asked for.
    last_request: (MonotonicNs, u64),
}

/// The runtimes of one address space.
#[derive(Default)]
pub struct ProcessRuntimes {
    pub java: Option<JavaProcess>,
    /// The language that needs the prompt read, if it has one.
    pub prompt_language: Option<Language>,
    mapping_count: usize,
    next_search: MonotonicNs,
    last_used: MonotonicNs,
}

/// The readings whose samples are yet to be unwound.
#[derive(Default)]
pub struct PendingReadings {
    /// The events whose samples have a trigger.
    clock_events: Vec<EventId>,
    has_no_trigger: bool,
    readings: BTreeMap<(Tid, MonotonicNs), PromptReading>,
    byte_count: usize,
    /// The threads that have had samples without readings since the last tick.
    unread: Mutex<HashSet<TaskId>>,
}

/// What the unwinder knows about runtimes.
pub struct Runtimes {
    pub processes: RuntimesByProcess,
    pub pending: PendingReadings,
}

/// The runtimes of the address spaces that were sampled lately.
#[derive(Default)]
pub struct RuntimesByProcess {
    entries: HashMap<AddressSpaceId, ProcessRuntimes>,
    next_eviction: MonotonicNs,
}

impl JavaProcess {
    /// Walks the Java frames from `start` on. It fails if a worker must read the process first.
    pub fn walk(
        &mut self,
        start: JavaStart,
        stack: &[u8],
    ) -> Result<Result<JavaWalk, MissingFrames>, Blocked> {
        if let Some(walk) = self.jvm.walk(start, stack) {
            return Ok(walk);
        }
        let request = (start.time, start.frame.sp);
        let has_open_request = Arc::strong_count(&self.jvm) > 1;
        if std::mem::replace(&mut self.last_request, request) == request || has_open_request {
            return Ok(Err(MissingFrames::new(Language::Java, MissingCause::STALLED)));
        }
        let (jvm, library) = (self.jvm.clone(), self.library.clone());
        let request = JvmRequest { jvm, library, start, stack: stack.into() };
        Err(Blocked::Needs(Prerequisite::JavaFrames(Box::new(request))))
    }
}

impl RuntimesByProcess {
    /// Returns the runtimes of the address space of `sample`.
    pub fn get(
        &mut self,
        sample: &AttributedSample<'_>,
        space: &AddressSpace<ImageRef>,
    ) -> &mut ProcessRuntimes {
        let entry = self.entries.entry(space.id).or_default();
        entry.last_used = sample.time;
        if entry.mapping_count == space.maps.len() || sample.time < entry.next_search {
            return entry;
        }
        entry.mapping_count = space.maps.len();
        entry.next_search = sample.time + SEARCH_INTERVAL;
        for mapping in space.maps.iter() {
            match language_of_file(&mapping.image.path) {
                Some(Language::Java) if entry.java.is_none() => {
                    entry.java = Some(JavaProcess {
                        jvm: Arc::new(Jvm::new(sample.attribution.task.id.pid)),
                        library: mapping.clone(),
                        last_request: (MonotonicNs::ZERO, 0),
                    });
                }
                Some(Language::Java) | None => {}
                language => entry.prompt_language = language,
            }
        }
        entry
    }

    /// Returns the runtimes of each address space.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (AddressSpaceId, &mut ProcessRuntimes)> {
        self.entries.iter_mut().map(|(&id, runtimes)| (id, runtimes))
    }

    fn evict(&mut self, time: MonotonicNs) {
        if time < self.next_eviction {
            return;
        }
        self.next_eviction = time + EVICTION_INTERVAL;
        self.entries.retain(|_, entry| {
            time < entry.last_used + if entry.java.is_some() { LIFETIME } else { SHORT_LIFETIME }
        });
        let jvms = self.entries.values().filter_map(|entry| Some(&entry.java.as_ref()?.jvm));
        let heap_bytes: usize = jvms.clone().map(|jvm| jvm.heap_bytes()).sum();
        let lifetime = if heap_bytes > JAVA_BUDGET_BYTES { SHORT_LIFETIME } else { LIFETIME };
        for jvm in jvms {
            jvm.evict_unused(time - lifetime);
        }
    }
}

impl PendingReadings {
    /// Adds readings, as far as there is room.
    pub fn add(&mut self, readings: Vec<PromptReading>) {
        for reading in readings {
            if self.byte_count < MAX_WAITING_BYTES {
                self.byte_count += reading.heap_bytes();
                self.readings.insert((reading.tid, reading.time), reading);
            }
        }
    }

    /// Sets whether the triggers have failed to open.
    pub fn set_has_no_trigger(&mut self, has_no_trigger: bool) {
        self.has_no_trigger = has_no_trigger;
    }

    /// Returns the reading that was made for `sample`, which has these registers.
    pub fn find(&self, sample: &AttributedSample<'_>, pc: u64, sp: u64) -> Option<&PromptReading> {
        let tid = sample.attribution.task.id.tid;
        let mut earlier =
            self.readings.range((tid, sample.time - MAX_TRIGGER_LEAD)..=(tid, sample.time));
        let (_, reading) =
            earlier.next_back().filter(|_| self.clock_events.contains(&sample.event))?;
        (reading.pc == pc && reading.stack_pointer == sp).then_some(reading)
    }

    /// Returns why `sample` has no reading, and asks for its thread to be read if that would help.
    pub fn explain_absence(&self, sample: &AttributedSample<'_>) -> MissingCause {
        if sample.event == crate::format::WAITS_EVENT {
            return MissingCause::LATE;
        }
        if self.has_no_trigger || !self.clock_events.contains(&sample.event) {
            return MissingCause::NO_TRIGGER;
        }
        let mut unread = lock(&self.unread);
        if unread.len() < MAX_UNREAD_THREADS {
            unread.insert(sample.attribution.task.id);
        }
        MissingCause::NOT_READ
    }

    /// Removes and returns the threads whose samples have lacked readings.
    pub fn take_unread_threads(&mut self) -> Vec<TaskId> {
        lock(&self.unread).drain().collect()
    }
}

impl Runtimes {
    /// Creates it for a recording in which the samples of `clock_events` have a trigger.
    pub fn new(clock_events: Vec<EventId>) -> Self {
        let pending = PendingReadings { clock_events, ..PendingReadings::default() };
        Self { processes: RuntimesByProcess::default(), pending }
    }

    /// Forgets what no sample from `time` on needs.
    pub fn evict(&mut self, time: MonotonicNs) {
        self.processes.evict(time);
        let pending = &mut self.pending;
        pending.readings.retain(|_, reading| reading.time + MAX_TRIGGER_LEAD >= time);
        pending.byte_count = pending.readings.values().map(PromptReading::heap_bytes).sum();
    }
}
