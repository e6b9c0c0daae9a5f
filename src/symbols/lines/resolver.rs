//! [`LineResolver`], which answers the recorder's requests for lines within budgets of memory and
//! CPU time. This runs on workers, and may hang.

use super::budget::CpuBudget;
use super::{DwarfLimits, FoundLines, LineTables, StopCheck, has_dwarf, has_lines};
use crate::binaries::{CacheKey, Elf, HeapSize, OpenBinary, OpenFile, PinnedBinary};
use crate::format::records::{LineError, LoadSegment};
use crate::format::{OffsetSource, SourceFrame};
use crate::model::MonotonicNs;
use crate::symbols::SegmentBinary;
use crate::symbols::debug_link::find_debug_file;
use crate::sys::{self, clock};
use crate::util::{lock, text};
use foldhash::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// The memory of all binaries' tables and answers, beside those that are in use.
const CACHE_BUDGET_BYTES: usize = 96 << 20;
/// What an entry of the cache counts as beside its contents, which bounds their number.
const ENTRY_OVERHEAD_BYTES: usize = 8 << 10;
/// One binary's answers are forgotten when they take more than this.
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// About what an answer takes beside its frames.
const ANSWER_OVERHEAD_BYTES: usize = 64;
/// By how much the recorder's memory may grow during one lookup.
const MAX_GROWTH_BYTES: usize = 160 << 20;
const TABLES_IDLE_TIME: Duration = Duration::from_secs(30);
/// It is longer than a segment, so that the next one finds the answers.
const ANSWERS_IDLE_TIME: Duration = Duration::from_secs(15 * 60);
const TOTAL_CPU: CpuBudget = CpuBudget::new(Duration::from_secs(10), 2);
const CPU_PER_BINARY: CpuBudget = CpuBudget::new(Duration::from_secs(5), 1);
/// How often a lookup measures its CPU time and the recorder's memory.
const MEASURE_INTERVAL: Duration = Duration::from_millis(2);

/// A request for the lines at some offsets of a binary.
#[derive(Debug)]
pub struct LineRequest {
    pub target: SegmentBinary,
    /// The lookup stops when this has gone, so that it does not keep a container's files.
    pub pin: Weak<PinnedBinary>,
    /// The binary's path in its container.
    pub path: Box<[u8]>,
    pub offsets: Vec<u64>,
    /// No sample at those offsets is older than this.
    pub since: MonotonicNs,
}

/// The answer to a [`LineRequest`].
#[derive(Debug)]
pub struct LineResponse {
    pub target: SegmentBinary,
    /// `None` if the binary has no debug information, or is no longer the one that was sampled.
    pub answer: Option<LineAnswer>,
}

/// What has been found for a [`LineRequest`].
#[derive(Debug, Default)]
pub struct LineAnswer {
    pub sources: Vec<OffsetSource>,
    /// Why some offsets will never have their lines.
    pub error: LineError,
    /// The offsets that there was no time for, which may be requested again.
    pub deferred_offsets: Vec<u64>,
}

impl LineAnswer {
    /// Returns the answer to a request that was not started.
    pub fn deferred(offsets: Vec<u64>) -> Self {
        Self { deferred_offsets: offsets, ..Self::default() }
    }

    /// Returns about how many bytes it points to.
    pub fn heap_bytes(&self) -> usize {
        let frames: usize = self.sources.iter().map(|source| size_of_val(&*source.frames)).sum();
        frames + size_of_val(&*self.sources) + size_of_val(&*self.deferred_offsets)
    }
}

/// The file that has a binary's lines.
struct LineSource {
    elf: Arc<Elf>,
    file: Arc<OpenFile>,
    key: CacheKey,
}

/// What is known of one [`LineSource`].
struct CacheEntry {
    tables: Option<LineTables>,
    /// The frames at the offsets that have been looked up. They are empty where there are none.
    answers: HashMap<u64, Arc<[SourceFrame]>>,
    answer_bytes: usize,
    /// By how much the recorder's memory has grown while the tables were parsed.
    measured_bytes: usize,
    /// The result of [`Self::estimate_size`] when it was last changed.
    size: usize,
    cpu: CpuBudget,
    /// Whether a lookup took too much memory. No other is then tried until the entry expires.
    is_too_large: bool,
    last_used: MonotonicNs,
}

impl CacheEntry {
    fn new() -> Self {
        Self {
            tables: None,
            answers: HashMap::default(),
            answer_bytes: 0,
            measured_bytes: 0,
            size: 0,
            cpu: CPU_PER_BINARY,
            is_too_large: false,
            last_used: MonotonicNs::ZERO,
        }
    }

    /// Moves the offsets that have been looked up before from `offsets` to the result.
    fn take_known(&self, offsets: &mut Vec<u64>) -> Vec<OffsetSource> {
        let mut known = Vec::new();
        offsets.retain(|&offset| {
            let Some(frames) = self.answers.get(&offset) else { return true };
            if !frames.is_empty() {
                known.push(OffsetSource { offset, frames: frames.clone() });
            }
            false
        });
        known
    }

    /// Remembers what a lookup of `offsets` has found.
    fn remember(&mut self, offsets: &[u64], found: &FoundLines) {
        if self.answer_bytes > MAX_ANSWER_BYTES {
            self.answers = HashMap::default();
            self.answer_bytes = 0;
        }
        if found.error == LineError::NONE {
            self.answers.extend(offsets.iter().map(|&offset| (offset, Arc::default())));
            self.answer_bytes +=
                offsets.len().saturating_sub(found.sources.len()) * ANSWER_OVERHEAD_BYTES;
        }
        for source in &found.sources {
            self.answers.insert(source.offset, source.frames.clone());
            self.answer_bytes += ANSWER_OVERHEAD_BYTES + size_of_val(&*source.frames);
        }
    }

    fn drop_tables(&mut self) -> Option<LineTables> {
        self.measured_bytes = 0;
        let tables = self.tables.take();
        self.size = self.estimate_size();
        tables
    }

    fn estimate_size(&self) -> usize {
        let tables = self.tables.as_ref().map_or(0, LineTables::heap_size);
        ENTRY_OVERHEAD_BYTES + self.answer_bytes + tables.max(self.measured_bytes)
    }
}

/// What one lookup has used, and may use.
struct Usage {
    total_cpu: Arc<Mutex<CpuBudget>>,
    binary_cpu: CpuBudget,
    cpu_time: Duration,
    measured_at: MonotonicNs,
    memory_at_start: usize,
    growth_bytes: usize,
}

impl Usage {
    /// Measures the CPU time and the memory, and fails if either is used up.
    fn measure(&mut self, now: MonotonicNs) -> Result<(), LineError> {
        let cpu_time = clock::thread_cpu_time();
        let spent = cpu_time.saturating_sub(self.cpu_time);
        self.cpu_time = cpu_time;
        self.measured_at = now;
        self.growth_bytes = sys::resident_bytes().saturating_sub(self.memory_at_start);
        let has_time = lock(&self.total_cpu).spend(spent, now) & self.binary_cpu.spend(spent, now);
        if self.growth_bytes > MAX_GROWTH_BYTES {
            return Err(LineError::TOO_LARGE);
        }
        if has_time { Ok(()) } else { Err(LineError::NOT_IN_TIME) }
    }
}

/// The lines of all binaries that are in use. Workers share it.
pub struct LineResolver {
    /// An entry is taken out while it is in use.
    cache: Mutex<HashMap<CacheKey, CacheEntry>>,
    cpu: Arc<Mutex<CpuBudget>>,
}

impl Default for LineResolver {
    fn default() -> Self {
        Self { cache: Mutex::default(), cpu: Arc::new(Mutex::new(TOTAL_CPU)) }
    }
}

impl LineResolver {
    /// Returns the lines at the requested offsets, or `None` if the binary can have none.
    pub fn resolve(&self, request: LineRequest) -> Option<LineAnswer> {
        let LineRequest { target, pin, path, mut offsets, since } = request;
        let Some(binary) = pin.upgrade() else { return Some(LineAnswer::deferred(offsets)) };
        let open = binary.open(since).ok()?;
        let loads = open.elf.loads.clone();
        let source = self.find_source(&binary, open, &path, target)?;
        drop(binary);

        let mut entry = lock(&self.cache).remove(&source.key).unwrap_or_else(CacheEntry::new);
        let known = entry.take_known(&mut offsets);
        let mut found = FoundLines::default();
        if entry.is_too_large {
            found.error = LineError::TOO_LARGE;
        } else {
            entry.last_used = clock::now();
            if !offsets.is_empty() {
                let pin = pin.clone();
                let is_wanted = move || pin.strong_count() > 0;
                found = self.look_up(&mut entry, &source, &loads, &offsets, is_wanted);
            }
        }
        let is_same_as_pinned =
            || pin.upgrade().is_some_and(|pin| pin.check_unchanged(&source.file, since).is_ok());
        if source.file.has_changed_since_open() && !is_same_as_pinned() {
            return None;
        }
        let FoundLines { mut sources, error } = found;
        sources.extend(known);
        sources.sort_unstable_by_key(|source| source.offset);
        let mut answer = LineAnswer { sources, error, deferred_offsets: Vec::new() };
        if error == LineError::NOT_IN_TIME {
            offsets.retain(|offset| !entry.answers.contains_key(offset));
            answer = LineAnswer { sources: answer.sources, ..LineAnswer::deferred(offsets) };
        }
        self.put_back(source.key, entry);
        Some(answer)
    }

    /// Returns the binary itself if it has lines, and else its debug file in its own container.
    fn find_source(
        &self,
        binary: &PinnedBinary,
        open: OpenBinary,
        path: &[u8],
        target: SegmentBinary,
    ) -> Option<LineSource> {
        let OpenBinary { file, elf, cache_key } = open;
        if has_lines(&elf) {
            return Some(LineSource { elf, file: Arc::new(file), key: cache_key });
        }
        let path = binary.path_in_root(text::strip_deleted(path));
        let debug =
            binary.search_root(target.segment, |root| find_debug_file(root, path, &elf, &file))?;
        // It is only as trustworthy as its container, so no other container shares its answers.
        let key = CacheKey::new(&[], debug.file.file.stat(), binary.content_hash());
        let was_checked = lock(&self.cache).contains_key(&key);
        if !has_dwarf(&debug.file.elf) || !(was_checked || debug.has_right_checksum()) {
            return None;
        }
        Some(LineSource { elf: Arc::new(debug.file.elf), file: Arc::new(debug.file.file), key })
    }

    fn look_up(
        &self,
        entry: &mut CacheEntry,
        source: &LineSource,
        loads: &[LoadSegment],
        offsets: &[u64],
        is_wanted: impl Fn() -> bool + Send + 'static,
    ) -> FoundLines {
        let now = clock::now();
        if !entry.cpu.spend(Duration::ZERO, now) || !lock(&self.cpu).spend(Duration::ZERO, now) {
            return FoundLines { sources: Vec::new(), error: LineError::NOT_IN_TIME };
        }
        let usage = Arc::new(Mutex::new(Usage {
            total_cpu: self.cpu.clone(),
            binary_cpu: entry.cpu,
            cpu_time: clock::thread_cpu_time(),
            measured_at: now,
            memory_at_start: sys::resident_bytes(),
            growth_bytes: 0,
        }));
        let check = stop_check(usage.clone(), is_wanted);
        let tables = entry.tables.get_or_insert_with(|| LineTables::new(DwarfLimits::RECORDING));
        let found = tables.find(&source.elf, source.file.clone(), loads, offsets, check);

        let mut usage = lock(&usage);
        entry.is_too_large = usage.growth_bytes > MAX_GROWTH_BYTES;
        // The lookup is over, so this only counts what it has used.
        _ = usage.measure(clock::now());
        entry.cpu = usage.binary_cpu;
        entry.measured_bytes += usage.growth_bytes;
        entry.remember(offsets, &found);
        if entry.is_too_large || entry.estimate_size() > MAX_GROWTH_BYTES {
            entry.drop_tables();
            sys::release_free_memory();
        }
        found
    }

    /// Returns an entry to the cache. Over the budget, the entries that were used least recently
    /// lose their tables, and then their answers.
    fn put_back(&self, key: CacheKey, mut entry: CacheEntry) {
        entry.size = entry.estimate_size();
        let mut evicted_tables = Vec::new();
        let mut cache = lock(&self.cache);
        let mut total_bytes: usize = cache.values().map(|other| other.size).sum();
        while total_bytes > CACHE_BUDGET_BYTES {
            let oldest =
                cache.iter_mut().min_by_key(|(_, other)| (other.tables.is_none(), other.last_used));
            let Some((key, oldest)) = oldest else { break };
            total_bytes -= oldest.size;
            if let Some(tables) = oldest.drop_tables() {
                total_bytes += oldest.size;
                evicted_tables.push(tables);
            } else {
                let key = key.clone();
                cache.remove(&key);
            }
        }
        cache.insert(key, entry);
        drop(cache);
        if !evicted_tables.is_empty() {
            drop(evicted_tables);
            sys::release_free_memory();
        }
    }

    /// Frees the tables and the answers that have been idle.
    pub fn evict_idle(&self, now: MonotonicNs) {
        let mut evicted_tables = Vec::new();
        lock(&self.cache).retain(|_, entry| {
            if entry.last_used + TABLES_IDLE_TIME < now {
                evicted_tables.extend(entry.drop_tables());
            }
            now < entry.last_used + ANSWERS_IDLE_TIME
        });
        if !evicted_tables.is_empty() {
            drop(evicted_tables);
            sys::release_free_memory();
        }
    }
}

/// Returns the check that stops a lookup when it is not wanted, or has used up a budget.
fn stop_check(
    usage: Arc<Mutex<Usage>>,
    is_wanted: impl Fn() -> bool + Send + 'static,
) -> StopCheck {
    Box::new(move || {
        let mut usage = lock(&usage);
        let now = clock::now();
        if now < usage.measured_at + MEASURE_INTERVAL {
            return Ok(());
        }
        usage.measure(now)?;
        if is_wanted() { Ok(()) } else { Err(LineError::NOT_IN_TIME) }
    })
}
