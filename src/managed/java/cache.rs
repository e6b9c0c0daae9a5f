//! The blobs and methods that have been read from one VM, and for which samples they hold.
//!
//! The VM frees both and reuses their addresses. So an entry holds only for samples from before it
//! was last seen to be unchanged, and from after its predecessor was.

use super::blobs::{Blob, BlobKind};
use super::methods::Method;
use super::structs::Layout;
use crate::managed::Memory;
use crate::managed::ProcessMemory;
use crate::managed::memory::{Gathered, Region};
use crate::model::{MissingCause, MonotonicNs};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// Entries that were used within this time are checked together, which saves a wakeup for each.
const RECENT: Duration = Duration::from_secs(3);
/// For how long the VM counts as reusing the space of hot code, after a check has shown that. It
/// holds for the samples that are waiting then. A VM that keeps doing so shows it at each check.
const REUSE_MEMORY: Duration = Duration::from_millis(200);
/// After the process has gone, an entry holds for this long after it was last seen.
const LAST_SAMPLES: Duration = Duration::from_secs(3);
/// Nothing is added to a cache of this size before some of it has been evicted.
const MAX_BYTES: usize = 64 << 20;
/// The same for the caches of all VMs together.
const MAX_TOTAL_BYTES: usize = 160 << 20;
const MAX_ABSENT: usize = 4096;

/// The sum of all caches' sizes.
static TOTAL_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Some regions of memory that tell one object from any later one at its address.
#[derive(Default)]
pub struct Fingerprint {
    regions: Vec<Region>,
    contents: Vec<u8>,
}

impl Fingerprint {
    /// Adds a region with its contents.
    pub fn add(&mut self, region: Region, contents: &[u8]) {
        self.regions.push(region);
        self.contents.extend(contents);
    }

    /// Reads a region, and adds it.
    pub fn read(&mut self, memory: &dyn Memory, region: Region) -> Option<Vec<u8>> {
        let contents = memory.bytes(region.address, 0, region.size)?;
        self.add(region, &contents);
        Some(contents)
    }

    /// Returns whether the memory has the same contents now.
    pub fn still_holds(&self, memory: &dyn Memory) -> bool {
        self.matches(&memory.gather(&self.regions), 0)
    }

    /// Returns whether the regions of `gathered` from `first` on have its contents.
    fn matches(&self, gathered: &Gathered, first: usize) -> bool {
        let parts = (first..first + self.regions.len()).map(|index| gathered.get(index));
        parts.flatten().flatten().eq(&self.contents)
    }
}

/// When an object was at its address.
struct Presence {
    fingerprint: Fingerprint,
    first_seen: MonotonicNs,
    last_seen: MonotonicNs,
    /// When it was found to be gone.
    gone_by: Option<MonotonicNs>,
    /// The time of the last sample that needed it.
    last_used: MonotonicNs,
    /// Whether it has taken the place of another, which earlier samples may have been in.
    has_predecessor: bool,
}

struct Entry<T> {
    value: Arc<T>,
    presence: Presence,
}

/// The reason why a walk cannot have a blob or a method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    /// A worker must read the process first.
    NotRead,
    Refused(MissingCause),
}

/// What is known of one VM's code.
#[derive(Default)]
pub struct Cache {
    /// By their first addresses.
    blobs: BTreeMap<u64, Entry<Blob>>,
    methods: HashMap<u64, Entry<Method>>,
    /// When no blob or method was found at each of these addresses.
    absent: HashMap<u64, MonotonicNs>,
    last_check: MonotonicNs,
    /// Until when the VM counts as freeing code that has just run.
    reuses_code_until: MonotonicNs,
    /// The same for methods, which it frees when it unloads their classes.
    reuses_methods_until: MonotonicNs,
    /// Why the process can no longer be read.
    failure: Option<MissingCause>,
    heap_bytes: usize,
}

/// The process's memory, for a walk by a worker.
#[derive(Clone, Copy)]
pub struct Live<'a> {
    pub memory: &'a ProcessMemory,
    /// A time from before any of its reads.
    pub now: MonotonicNs,
}

/// Where one walk gets its blobs and methods from.
pub struct Source<'a> {
    pub layout: &'a Layout,
    pub cache: &'a mut Cache,
    /// `None` for a walk by the writer.
    pub live: Option<Live<'a>>,
    pub sample_time: MonotonicNs,
}

impl Presence {
    fn new(fingerprint: Fingerprint, now: MonotonicNs, has_predecessor: bool) -> Self {
        Self {
            fingerprint,
            first_seen: now,
            last_seen: now,
            gone_by: None,
            last_used: now,
            has_predecessor,
        }
    }

    /// Notes what a check at `now` has found.
    fn set_checked(&mut self, is_unchanged: bool, now: MonotonicNs) {
        if is_unchanged {
            self.last_seen = now;
        } else {
            self.gone_by = Some(now);
        }
    }

    /// Returns whether the object was there at the sample's `time`, or `None` if it was gone by then.
    fn verdict(
        &mut self,
        time: MonotonicNs,
        live: Option<Live<'_>>,
        failure: Option<MissingCause>,
    ) -> Option<Result<(), Unavailable>> {
        if let Some(live) = live.filter(|_| self.last_seen < time && self.gone_by.is_none()) {
            let is_unchanged = self.fingerprint.still_holds(live.memory);
            if live.memory.failure().is_none() {
                self.set_checked(is_unchanged, live.now);
            }
        }
        self.last_used = time;
        let changed = Unavailable::Refused(MissingCause::CHANGED);
        Some(match (self.gone_by, failure) {
            _ if self.has_predecessor && time < self.first_seen => Err(changed),
            _ if time <= self.last_seen => Ok(()),
            (Some(gone_by), _) if time < gone_by => Err(changed),
            (Some(_), _) => return None,
            (None, Some(MissingCause::GONE)) if time < self.last_seen + LAST_SAMPLES => Ok(()),
            (None, Some(cause)) => Err(Unavailable::Refused(cause)),
            (None, None) => Err(Unavailable::NotRead),
        })
    }
}

/// Checks those `entries` that were used lately. Returns whether more than a tenth of those that
/// had just run at their last check have been freed since.
fn check_together<'a>(
    entries: impl Iterator<Item = &'a mut Presence>,
    memory: &ProcessMemory,
    sample_time: MonotonicNs,
    now: MonotonicNs,
) -> bool {
    let is_recent =
        |it: &&mut Presence| it.gone_by.is_none() && sample_time < it.last_used + RECENT;
    let recent: Vec<&mut Presence> = entries.filter(is_recent).collect();
    let regions = recent.iter().flat_map(|presence| &presence.fingerprint.regions);
    let gathered = (memory as &dyn Memory).gather(&regions.copied().collect::<Vec<_>>());
    if memory.failure().is_some() {
        return false;
    }
    let mut first = 0;
    let (mut hot_count, mut freed_hot_count) = (0, 0);
    for presence in recent {
        let is_unchanged = presence.fingerprint.matches(&gathered, first);
        first += presence.fingerprint.regions.len();
        if presence.last_seen.since(presence.last_used) < RECENT / 2 {
            hot_count += 1;
            freed_hot_count += u32::from(!is_unchanged);
        }
        presence.set_checked(is_unchanged, now);
    }
    if freed_hot_count > 0 {
        log::debug!(
            "a JVM has freed {freed_hot_count} of {hot_count} blobs or methods that had just run"
        );
    }
    freed_hot_count * 10 > hot_count
}

impl Cache {
    /// Checks all entries that were used lately, unless that was done after `sample_time`.
    pub fn check_recent(
        &mut self,
        memory: &ProcessMemory,
        sample_time: MonotonicNs,
        now: MonotonicNs,
    ) {
        if self.last_check >= sample_time {
            return;
        }
        self.last_check = now;
        let blobs = self.blobs.values_mut().map(|entry| &mut entry.presence);
        if check_together(blobs, memory, sample_time, now) {
            self.reuses_code_until = now + REUSE_MEMORY;
        }
        let methods = self.methods.values_mut().map(|entry| &mut entry.presence);
        if check_together(methods, memory, sample_time, now) {
            self.reuses_methods_until = now + REUSE_MEMORY;
        }
    }

    /// Sets why the process cannot be read, if it cannot.
    pub fn set_failure(&mut self, failure: Option<MissingCause>) {
        self.failure = failure;
    }

    /// Forgets what no sample has needed since `time`.
    pub fn evict_unused(&mut self, time: MonotonicNs) {
        self.blobs.retain(|_, entry| entry.presence.last_used >= time);
        self.methods.retain(|_, entry| entry.presence.last_used >= time);
        self.absent.retain(|_, checked| *checked >= time);
        let blobs = self.blobs.values().map(|entry| entry.value.heap_bytes());
        let heap_bytes =
            blobs.chain(self.methods.values().map(|entry| entry.value.heap_bytes())).sum();
        self.set_heap_bytes(heap_bytes);
    }

    /// Returns about how many bytes it keeps.
    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes
    }

    fn set_heap_bytes(&mut self, heap_bytes: usize) {
        TOTAL_BYTES.fetch_add(heap_bytes, Relaxed);
        TOTAL_BYTES.fetch_sub(std::mem::replace(&mut self.heap_bytes, heap_bytes), Relaxed);
    }

    /// Removes the blobs that overlap `blob`, and returns whether any had been seen lately.
    fn remove_predecessors(&mut self, blob: &Blob, now: MonotonicNs) -> bool {
        let below = self.blobs.range(..blob.addresses.end).rev();
        let overlapping =
            below.take_while(|(_, entry)| entry.value.addresses.end > blob.addresses.start);
        let starts: Vec<u64> = overlapping.map(|(&start, _)| start).collect();
        let removed = starts.iter().filter_map(|start| self.blobs.remove(start));
        removed.filter(|entry| now < entry.presence.last_seen + RECENT).count() > 0
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.set_heap_bytes(0);
    }
}

impl Source<'_> {
    /// Returns the blob in which `pc` was when the sample was taken.
    pub fn blob_at(&mut self, pc: u64) -> Result<Arc<Blob>, Unavailable> {
        if !self.layout.heaps.iter().any(|heap| heap.addresses.contains(&pc)) {
            return Err(Unavailable::Refused(MissingCause::INCONSISTENT));
        }
        let Cache { blobs, failure, .. } = &mut *self.cache;
        if let Some((_, entry)) = blobs.range_mut(..=pc).next_back()
            && entry.value.addresses.contains(&pc)
            && let Some(verdict) = entry.presence.verdict(self.sample_time, self.live, *failure)
        {
            return verdict.map(|()| entry.value.clone());
        }
        let (blob, fingerprint, now) = self.read_new(pc, Blob::read)?;
        let has_predecessor = self.cache.remove_predecessors(&blob, now);
        let blob = Arc::new(blob);
        self.cache.set_heap_bytes(self.cache.heap_bytes + blob.heap_bytes());
        let presence = Presence::new(fingerprint, now, has_predecessor);
        self.cache.blobs.insert(blob.addresses.start, Entry { value: blob.clone(), presence });
        Ok(blob)
    }

    /// Returns whether `blob` may have been made only after the sample, in the place of the code that
    /// ran. Its frame need not show that.
    pub fn may_be_successor(&self, blob: &Blob) -> bool {
        let entry = self.cache.blobs.get(&blob.addresses.start);
        self.sample_time < self.cache.reuses_code_until
            && matches!(blob.kind, BlobKind::Compiled(_))
            && entry.is_none_or(|entry| self.sample_time < entry.presence.first_seen)
    }

    /// Notes that the VM frees what has just run, if `pc`, which was running, is in no blob.
    pub fn check_if_freed(&mut self, pc: u64) {
        if let Some(Live { memory, now }) = self.live
            && Blob::is_free(self.layout, memory, pc)
        {
            log::debug!("a JVM has freed code before its sample was read");
            for until in [&mut self.cache.reuses_code_until, &mut self.cache.reuses_methods_until] {
                *until = (*until).max(now + RECENT);
            }
        }
    }

    /// Returns the method that was at `address` when the sample was taken.
    pub fn method_at(&mut self, address: u64) -> Result<Arc<Method>, Unavailable> {
        let Cache { methods, failure, reuses_methods_until, .. } = &mut *self.cache;
        if let Some(entry) = methods.get_mut(&address)
            && let Some(verdict) = entry.presence.verdict(self.sample_time, self.live, *failure)
        {
            // Another may have been at its address between two checks, unless it has lasted.
            let is_young = self.sample_time < entry.presence.first_seen + RECENT;
            if verdict.is_ok() && is_young && self.sample_time < *reuses_methods_until {
                return Err(Unavailable::Refused(MissingCause::CHANGED));
            }
            return verdict.map(|()| entry.value.clone());
        }
        let (method, fingerprint, now) = self.read_new(address, Method::read)?;
        let method = Arc::new(method);
        self.cache.set_heap_bytes(self.cache.heap_bytes + method.heap_bytes());
        let may_have_predecessor = self.cache.methods.contains_key(&address)
            || self.sample_time < self.cache.reuses_methods_until;
        let presence = Presence::new(fingerprint, now, may_have_predecessor);
        self.cache.methods.insert(address, Entry { value: method.clone(), presence });
        if may_have_predecessor {
            Err(Unavailable::Refused(MissingCause::CHANGED))
        } else {
            Ok(method)
        }
    }

    /// Reads an object that the cache lacks, and returns it with the time of that.
    fn read_new<T>(
        &mut self,
        address: u64,
        read: impl FnOnce(&Layout, &dyn Memory, u64) -> Option<(T, Fingerprint)>,
    ) -> Result<(T, Fingerprint, MonotonicNs), Unavailable> {
        let inconsistent = Unavailable::Refused(MissingCause::INCONSISTENT);
        if let Some(cause) = self.cache.failure {
            return Err(Unavailable::Refused(cause));
        }
        if self.cache.absent.get(&address).is_some_and(|&checked| self.sample_time <= checked) {
            return Err(inconsistent);
        }
        if self.cache.heap_bytes > MAX_BYTES || TOTAL_BYTES.load(Relaxed) > MAX_TOTAL_BYTES {
            return Err(Unavailable::Refused(MissingCause::TOO_MANY));
        }
        let live = self.live.ok_or(Unavailable::NotRead)?;
        if let Some((object, fingerprint)) = read(self.layout, live.memory, address) {
            return Ok((object, fingerprint, live.now));
        }
        if self.cache.absent.len() >= MAX_ABSENT {
            self.cache.absent.clear();
        }
        if live.memory.failure().is_none() {
            self.cache.absent.insert(address, live.now);
        }
        Err(inconsistent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> MonotonicNs {
        MonotonicNs::ZERO + Duration::from_secs(count)
    }

    #[test]
    fn an_entry_holds_only_between_its_predecessor_and_its_last_check() {
        let changed = Some(Err(Unavailable::Refused(MissingCause::CHANGED)));
        let mut presence = Presence::new(Fingerprint::default(), seconds(10), true);
        presence.set_checked(true, seconds(12));
        assert_eq!(presence.verdict(seconds(9), None, None), changed);
        assert_eq!(presence.verdict(seconds(11), None, None), Some(Ok(())));
        assert_eq!(presence.verdict(seconds(13), None, None), Some(Err(Unavailable::NotRead)));
        presence.set_checked(false, seconds(14));
        assert_eq!(presence.verdict(seconds(12), None, None), Some(Ok(())));
        assert_eq!(presence.verdict(seconds(13), None, None), changed);
        assert_eq!(presence.verdict(seconds(15), None, None), None);
    }

    #[test]
    fn the_last_samples_of_a_process_that_has_gone_keep_their_names() {
        let gone = Some(MissingCause::GONE);
        let mut presence = Presence::new(Fingerprint::default(), seconds(10), false);
        assert_eq!(presence.verdict(seconds(11), None, gone), Some(Ok(())));
        let refused = Unavailable::Refused(MissingCause::GONE);
        assert_eq!(presence.verdict(seconds(20), None, gone), Some(Err(refused)));
    }
}
