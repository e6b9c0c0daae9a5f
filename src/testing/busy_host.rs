//! A synthetic host whose CPUs are all busy, with containers, varied stacks, counters and waits.
//!
//! [`BusyHost`] encodes its chunks as a recorder would. [`BusyStore`] writes them through the real
//! store, on a clock of its own.

use super::stages::run_header;
use super::synthetic::Rng;
use crate::format::records::{BinaryKind, Cgroup, Observing, OomKill, TaskContext};
use crate::format::{
    BinaryId, BinaryKey, CgroupId, ContextId, ContextKey, CounterRow, EncodedChunks, EncodedSample,
    EncodedWait, Encoder, Function, Location, SegmentId, StackId, WaitContext,
};
use crate::model::{
    Cause, CgroupKey, ContainerMetadata, Counter, CpuId, EventId, Gap, Loss, MonotonicNs, Pid,
    StackEnd, TaskVersion, TimeSpan, WaitState, WallOffset,
};
use crate::rewrite::FileThinner;
use crate::sink::{Output, RunHeader};
use crate::store::{Retention, StoreWriter};
use foldhash::HashSet;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

const SECOND: u64 = 1_000_000_000;
/// The host has been up for this many seconds when the recording starts.
const UPTIME: u64 = 1000;
const PROGRAMS: u64 = 40;
const FUNCTIONS_PER_PROGRAM: u64 = 1500;
const FUNCTION_BYTES: u64 = 0x400;
const THREADS_PER_CONTAINER: u64 = 8;
/// A job starts this often, which is 2,000 times a day, and lives for two minutes.
const JOB_INTERVAL: u64 = 43;
const JOB_LIFE: u64 = 120;
const STATS_INTERVAL: u64 = 10;
/// The number of `rebuild_index`, which no other function calls.
const PLANTED_FUNCTION: u64 = FUNCTIONS_PER_PROGRAM;

/// What is planted in a [`BusyHost`]. Times are seconds from its start.
#[derive(Clone, Copy, Debug)]
pub struct Incidents {
    /// For an hour from then on, `rebuild_index` and its callees take half a core in `app-1`.
    pub slow_hour: u64,
    /// In this second `app-2` takes all CPUs. A sample is lost, a CPU has a gap, and `app-3` has an
    /// OOM kill.
    pub spike: u64,
}

/// The source of the chunks.
pub struct BusyHost {
    cpus: u64,
    containers: u64,
    incidents: Incidents,
    run: RunHeader,
    encoder: Encoder,
    rng: Rng,
    /// The seconds from the start.
    now: u64,
    last_stats: u64,
    is_segment_open: bool,
    named: HashSet<(BinaryId, u64)>,
    new_functions: BTreeMap<BinaryId, Vec<Function>>,
    /// The nanoseconds of CPU that each container has had since its last counters.
    uncounted: BTreeMap<u64, u64>,
    /// The same for the whole recording, by the container's number.
    cpu_times: BTreeMap<u64, u64>,
}

fn monotonic(seconds: u64) -> MonotonicNs {
    MonotonicNs((UPTIME + seconds) * SECOND)
}

/// Returns a number that depends on all bits of `value`.
fn mix(value: u64) -> u64 {
    Rng(value.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1).below(1 << 48)
}

fn function_name(program: u64, number: u64) -> String {
    const WORDS: [&str; 16] = [
        "parse", "request", "buffer", "encode", "table", "lookup", "stream", "flush", "header",
        "index", "merge", "session", "token", "alloc", "frame", "queue",
    ];
    let word = |position: u64| WORDS[(mix(program << 32 | number) >> (4 * position)) as usize % 16];
    match number {
        0 => "main".into(),
        PLANTED_FUNCTION => "rebuild_index".into(),
        _ => format!("{}::{}{number}::{}_{}", word(0), word(1), word(2), word(3)),
    }
}

impl BusyHost {
    /// Creates a host whose recording starts at `start`, in seconds of Unix time.
    pub fn new(cpus: u64, containers: u64, start: u64, incidents: Incidents) -> Self {
        let mut run = run_header("big", WallOffset(((start - UPTIME) * SECOND) as i64));
        run.first_segment = SegmentId(start);
        run.events[0].frequency = 49;
        run.segment_header.cpus = (0..cpus as u32).map(CpuId).collect();
        run.observing = Observing { stats_interval_ns: STATS_INTERVAL * SECOND, has_waits: true };
        let mut encoder = Encoder::default();
        encoder.set_wall_offset(run.wall_offset);
        Self {
            cpus,
            containers,
            incidents,
            run,
            encoder,
            rng: Rng(16),
            now: 0,
            last_stats: 0,
            is_segment_open: false,
            named: HashSet::default(),
            new_functions: BTreeMap::new(),
            uncounted: BTreeMap::new(),
            cpu_times: BTreeMap::new(),
        }
    }

    /// Returns the seconds of CPU that each container has had so far.
    pub fn cpu_seconds(&self) -> BTreeMap<String, f64> {
        self.cpu_times
            .iter()
            .map(|(&number, &time)| (self.name(number), time as f64 / 1e9))
            .collect()
    }

    fn name(&self, container: u64) -> String {
        match container.checked_sub(self.containers) {
            Some(job) => format!("job-{job}"),
            None => format!("app-{container}"),
        }
    }

    /// Returns a running container. The first ones are the busiest, and a few picks are the last job.
    fn pick_container(&mut self) -> u64 {
        if self.rng.below(50) == 0 {
            return self.containers + self.now / JOB_INTERVAL;
        }
        let limit = 1 + self.rng.below(self.containers);
        self.rng.below(limit)
    }

    fn cgroup(&mut self, container: u64) -> CgroupId {
        let key = CgroupKey(container + 2);
        if let Some(id) = self.encoder.find_cgroup(key) {
            return id;
        }
        let id = format!("{:016x}", mix(container)).repeat(4);
        let path = format!("/docker-{id}.scope").into_bytes();
        let created =
            container.checked_sub(self.containers).map(|job| monotonic(job * JOB_INTERVAL));
        let (kernel_id, parent) = (Some(key.0), CgroupId::UNKNOWN);
        let cgroup = Cgroup { id: parent, parent, kernel_id, path: Some(path.clone()), created };
        let cgroup = self.encoder.define_cgroup(key, cgroup);
        let (name, image) = (self.name(container), format!("shop/p{}:1", container % PROGRAMS));
        let metadata =
            ContainerMetadata { runtime: "docker".into(), id, name, image, ..Default::default() };
        self.encoder.define_container(cgroup, &path, metadata);
        cgroup
    }

    /// Returns a thread of a container, or with `None` the container as a blocker.
    fn context(&mut self, container: u64, thread: Option<u64>) -> ContextId {
        let task = TaskVersion(container * 100 + thread.map_or(0, |thread| thread + 1));
        let key = ContextKey { task, cgroup: CgroupKey::NONE };
        self.encoder.find_context(key).unwrap_or_else(|| {
            let cgroup = self.cgroup(container);
            let mut context = TaskContext { cgroup, ..TaskContext::default() };
            if let Some(thread) = thread {
                context.pid = Some(Pid(1000 + container as u32 * 10));
                context.tid_delta = Some(thread as u32);
                context.comm = self.encoder.comm(format!("worker-{thread}").as_bytes());
            }
            self.encoder.define_context(key, context)
        })
    }

    /// Returns a walk through a program's functions, which mostly takes their first call.
    fn stack(&mut self, program: u64, depth: u64, is_planted: bool) -> StackId {
        let key = BinaryKey::Image { path_hash: program, content_hash: 0 };
        let path = [b'/', b'p', b'0' + (program / 10) as u8, b'0' + (program % 10) as u8];
        let binary = self.encoder.binary(key, BinaryKind::FILE, &path);
        let mut stack = StackId::outside(StackEnd::Complete);
        let mut function = 0;
        for level in 0..=depth {
            let site = match self.rng.below(256) {
                _ if level < 4 => u64::from(is_planted && level == 3),
                instruction if level == depth => 4 + instruction % 12,
                rare @ 0..24 => 1 + rare % 3,
                _ => 0,
            };
            let start = function * FUNCTION_BYTES;
            let mut is_new = false;
            let location = Location { binary, offset: start + site * 37 };
            let location = self.encoder.location(location, || is_new = true);
            if is_new && self.named.insert((binary, function)) {
                let name = function_name(program, function).into_bytes().into();
                self.new_functions.entry(binary).or_default().push(Function {
                    start,
                    size: FUNCTION_BYTES,
                    name,
                });
            }
            stack = self.encoder.stack(stack, location);
            function = match is_planted && level == 3 {
                true => PLANTED_FUNCTION,
                false => {
                    1 + mix(program << 32 | function << 4 | site) % (FUNCTIONS_PER_PROGRAM - 1)
                }
            };
        }
        stack
    }

    fn add_sample(&mut self, cpu: u64, time: MonotonicNs, period: u64) {
        let second = time.0 / SECOND - UPTIME;
        let slow_hour = self.incidents.slow_hour..self.incidents.slow_hour + 3600;
        let is_planted =
            cpu == 0 && slow_hour.contains(&second) && (time.0 / period).is_multiple_of(2);
        let container = match is_planted {
            true => 1,
            false if second == self.incidents.spike => 2,
            false => self.pick_container(),
        };
        let thread = self.rng.below(THREADS_PER_CONTAINER);
        let context = self.context(container, Some(thread));
        let depth = 12 + self.rng.below(4) * 4;
        let stack = self.stack(container % PROGRAMS, depth, is_planted);
        let sample = EncodedSample { time, context, stack, period, payload: &[] };
        self.encoder.add_sample(EventId::default(), Some(CpuId(cpu as u32)), &sample);
        *self.uncounted.entry(container).or_default() += period;
        *self.cpu_times.entry(container).or_default() += period;
    }

    fn add_wait(&mut self, time: MonotonicNs, weight: Duration) {
        let container = self.rng.below(self.containers);
        let thread = self.rng.below(THREADS_PER_CONTAINER);
        let task = self.context(container, Some(thread));
        let states = [WaitState::RUNNABLE, WaitState::IO, WaitState::LOCK, WaitState::LOCK];
        let state = states[self.rng.below(4) as usize];
        let neighbour = self.rng.below(self.containers);
        let is_long = state == WaitState::LOCK;
        let blocker = match state {
            WaitState::RUNNABLE => self.context(neighbour, None),
            _ => ContextId::default(),
        };
        let context = WaitContext { task, state, is_long, blocker, waker: ContextId::default() };
        let context = self.encoder.wait_context(context);
        let stack = self.stack(container % PROGRAMS, 9, false);
        let weight = if is_long { weight * 100 } else { weight };
        self.encoder.add_wait(EncodedWait { time, context, stack, weight, count: 1 });
    }

    fn add_counters(&mut self) {
        for (container, time) in std::mem::take(&mut self.uncounted) {
            let values = [
                (Counter::CpuTime, time / 1_000_000),
                (Counter::CpuPressure, self.rng.below(100)),
                (Counter::MemoryPressure, 0),
                (Counter::IoPressure, self.rng.below(5)),
                (Counter::Memory, 50_000 + self.rng.below(5000)),
                (Counter::MemoryPeak, 60_000),
                (Counter::OomKills, 0),
                (Counter::IoWritten, self.rng.below(2000)),
                (Counter::Pids, THREADS_PER_CONTAINER),
            ];
            let span = TimeSpan::new(monotonic(self.last_stats), monotonic(self.now));
            let row = CounterRow {
                cgroup: self.cgroup(container),
                span,
                counters: values.into_iter().collect(),
            };
            self.encoder.add_counters(span.to, row);
        }
        self.uncounted.extend((0..self.containers).map(|container| (container, 0)));
        self.last_stats = self.now;
    }

    fn add_spike_incidents(&mut self) {
        let span =
            TimeSpan::new(monotonic(self.incidents.spike), monotonic(self.incidents.spike + 1));
        let (cpu, event) = (Some(CpuId(0)), Some(EventId::default()));
        self.encoder.add_loss(Loss { span, cause: Cause::RING, cpu, event, count: 1 });
        self.encoder.add_gap(Gap { span, cause: Cause::THROTTLED, cpu });
        let victim = self.context(3, Some(0));
        let stack = self.stack(3, 8, false);
        self.encoder.add_oom_kill(OomKill {
            time: span.middle(),
            victim,
            allocator: victim,
            stack,
        });
    }

    /// Returns the chunks of the next `seconds`, in which each CPU has `samples_per_cpu` samples. They
    /// end the segment if it is full or if `ends_file`.
    pub fn next_chunks(
        &mut self,
        seconds: u64,
        samples_per_cpu: u64,
        ends_file: bool,
    ) -> EncodedChunks {
        let start = monotonic(self.now);
        if !std::mem::replace(&mut self.is_segment_open, true) {
            let RunHeader {
                segment_header, events, observing, store_limits, first_segment, ..
            } = &mut self.run;
            self.encoder.begin_segment(*first_segment, start, segment_header, events);
            first_segment.0 += 1;
            self.encoder.define(observing);
            if let Some(limits) = store_limits {
                self.encoder.define(limits);
            }
            self.named.clear();
        }
        let period = seconds * SECOND / samples_per_cpu;
        for cpu in 0..self.cpus {
            for index in 0..samples_per_cpu {
                let time = MonotonicNs(start.0 + index * period + 100 + self.rng.below(4000));
                self.add_sample(cpu, time, period);
            }
        }
        let wait_count = (self.cpus * samples_per_cpu).div_ceil(8);
        for _ in 0..wait_count {
            self.add_wait(
                start,
                Duration::from_millis(seconds * self.containers * 20 / wait_count + 1),
            );
        }
        for second in self.now..self.now + seconds {
            if second == self.incidents.spike {
                self.add_spike_incidents();
            }
            if let Some(job_start) =
                second.checked_sub(JOB_LIFE).filter(|it| it % JOB_INTERVAL == 0)
            {
                let cgroup = self.cgroup(self.containers + job_start / JOB_INTERVAL);
                self.encoder.define_cgroup_removed(cgroup, monotonic(second));
            }
        }
        for (binary, functions) in std::mem::take(&mut self.new_functions) {
            self.encoder.define_functions(binary, functions);
        }
        self.now += seconds;
        if self.now >= self.last_stats + STATS_INTERVAL {
            self.add_counters();
        }
        self.is_segment_open = !(ends_file || self.encoder.is_segment_full());
        match self.is_segment_open {
            true => self.encoder.seal(monotonic(self.now)),
            false => self.encoder.close_segment(monotonic(self.now)),
        }
    }
}

/// A store that a [`BusyHost`] is recorded into, with files of five minutes.
pub struct BusyStore {
    pub host: BusyHost,
    store: StoreWriter,
    /// The store's clock, in seconds of Unix time.
    clock: Arc<AtomicU64>,
    max_file_bytes: u64,
    /// Zero if the next chunks start a file.
    file_bytes: u64,
    /// The most that the store has taken of the disk.
    pub peak_bytes: u64,
}

impl BusyStore {
    /// Opens the store `dir` with this `--max-size`, a `--max-age` of 30 days, and thinning if `thins`.
    pub fn open(dir: &Path, mut host: BusyHost, max_bytes: u64, thins: bool) -> Self {
        let retention =
            Retention::new(Duration::from_mins(5), max_bytes, Duration::from_hours(720));
        let retention = retention.unwrap().with_thinning(thins);
        let mut store = StoreWriter::open(dir, retention, &FileThinner).unwrap();
        host.run.store_limits = store.store_limits();
        let clock =
            Arc::new(AtomicU64::new(monotonic(0).to_unix(host.run.wall_offset).0 as u64 / SECOND));
        let shared = clock.clone();
        store.set_clock(Box::new(move || {
            SystemTime::UNIX_EPOCH + Duration::from_secs(shared.load(Relaxed))
        }));
        let max_file_bytes = retention.rotation().max_bytes;
        Self { host, store, clock, max_file_bytes, file_bytes: 0, peak_bytes: 0 }
    }

    /// Records up to this second from the start, in chunks of `seconds` with `samples_per_cpu`.
    pub fn record_until(&mut self, end: u64, seconds: u64, samples_per_cpu: u64) {
        while self.host.now < end {
            let next = self.host.now + seconds;
            let ends_file =
                next.is_multiple_of(300) || next >= end || self.file_bytes >= self.max_file_bytes;
            let chunks = self.host.next_chunks(seconds, samples_per_cpu, ends_file);
            self.clock.fetch_add(seconds, Relaxed);
            // Here an hour passes in seconds, and so a job must not be left behind.
            self.store.finish_thinning();
            self.store.write(&chunks, self.file_bytes == 0).unwrap();
            self.file_bytes =
                if ends_file { 0 } else { self.file_bytes + chunks.bytes.len() as u64 };
            self.peak_bytes = self.peak_bytes.max(self.store.usage().bytes);
        }
    }

    /// Waits for the thinning that is due, and closes the store.
    pub fn finish(mut self) {
        self.store.finish().unwrap();
        self.store.finish_thinning();
    }
}
