//! The unwind tables that are in memory. The writer looks them up, and workers load them.
//!
//! A binary's [`UnwindTable`] is loaded when a stack first passes through it. Its
//! [`InferredRules`] cost more, and are loaded only when a frame is in code that the table lacks.

use super::frame_sizes::FrameSizes;
use super::inference::InferredRules;
use super::rule::UnwindRule;
use super::{Blocked, Prerequisite, UnwindTable};
use crate::binaries::{Cache, Cached, HeapSize, OpenBinary, PinnedBinary};
use crate::format::records::SymbolError;
use crate::model::{MonotonicNs, Truncation};
use crate::util::lock;
use foldhash::HashMap;
use gimli::UnwindContext;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

const TABLE_BUDGET_BYTES: usize = 128 << 20;
const INFERRED_BUDGET_BYTES: usize = 32 << 20;
/// How long after a load was requested it is requested again. The pool may have dropped the job.
const RETRY_AFTER: Duration = Duration::from_secs(90);
/// The same after a load has failed for lack of descriptors.
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// The two things that can be loaded of a binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableKind {
    Stored,
    Inferred,
}

enum State<T> {
    /// A load was requested, and is not requested again before this time.
    Loading(MonotonicNs),
    /// The cache owns the table, and may have evicted it.
    Cached(Weak<Cached<T>>),
    Unreadable,
}

struct Entry<T> {
    /// The entry is removed when this binary is no longer pinned.
    binary: Weak<PinnedBinary>,
    state: State<T>,
}

/// The tables of one kind, or the state of loading them.
struct Tables<T> {
    kind: TableKind,
    cache: Cache<T>,
    /// By the binaries' content hashes.
    entries: Mutex<HashMap<u64, Entry<T>>>,
}

impl<T: HeapSize> Tables<T> {
    fn new(kind: TableKind, budget_bytes: usize) -> Self {
        Self { kind, cache: Cache::new(budget_bytes), entries: Mutex::default() }
    }

    /// Returns a binary's table, or `None` if it cannot be read.
    fn get(
        &self,
        binary: &Arc<PinnedBinary>,
        now: MonotonicNs,
    ) -> Result<Option<Arc<Cached<T>>>, Blocked> {
        let mut entries = lock(&self.entries);
        match entries.get(&binary.content_hash()).map(|entry| &entry.state) {
            Some(State::Unreadable) => return Ok(None),
            Some(State::Loading(retry_at)) if now < *retry_at => return Err(Blocked::TableLoading),
            Some(State::Cached(table)) if let Some(table) = table.upgrade() => {
                return Ok(Some(table));
            }
            _ => {}
        }
        let entry =
            Entry { binary: Arc::downgrade(binary), state: State::Loading(now + RETRY_AFTER) };
        entries.insert(binary.content_hash(), entry);
        Err(Blocked::Needs(Prerequisite::UnwindTable {
            binary: binary.clone(),
            kind: self.kind,
            since: now,
        }))
    }

    fn load(
        &self,
        binary: &Arc<PinnedBinary>,
        since: MonotonicNs,
        parse: impl FnOnce(&OpenBinary) -> T,
    ) {
        let state = match binary.open(since) {
            Ok(open) => State::Cached(Arc::downgrade(
                &self.cache.get_or_load(open.cache_key.clone(), || parse(&open)),
            )),
            Err(SymbolError::TOO_MANY) => State::Loading(since + RETRY_AFTER_FAILURE),
            Err(error) => {
                log::debug!("cannot read an unwind table: {}", error.describe());
                State::Unreadable
            }
        };
        lock(&self.entries)
            .insert(binary.content_hash(), Entry { binary: Arc::downgrade(binary), state });
    }

    fn evict_idle(&self, now: MonotonicNs) -> bool {
        lock(&self.entries).retain(|_, entry| entry.binary.strong_count() > 0);
        self.cache.evict_idle(now)
    }
}

/// The tables of each binary that stacks have passed through.
pub struct UnwindTables {
    stored: Tables<UnwindTable>,
    inferred: Tables<InferredRules>,
    pub(super) frame_sizes: FrameSizes,
}

impl Default for UnwindTables {
    fn default() -> Self {
        Self {
            stored: Tables::new(TableKind::Stored, TABLE_BUDGET_BYTES),
            inferred: Tables::new(TableKind::Inferred, INFERRED_BUDGET_BYTES),
            frame_sizes: FrameSizes::default(),
        }
    }
}

impl UnwindTables {
    /// Returns the rule for the instruction at an offset of a binary. It does no I/O.
    pub(super) fn rule_at(
        &self,
        binary: &Arc<PinnedBinary>,
        offset: u64,
        now: MonotonicNs,
        context: &mut UnwindContext<usize>,
    ) -> Result<UnwindRule, Blocked> {
        const NO_RULE: UnwindRule = UnwindRule::Missing(Truncation::NO_UNWIND_RULE);
        let Some(table) = self.stored.get(binary, now)? else {
            return Ok(UnwindRule::Missing(Truncation::UNREADABLE_BINARY));
        };
        let table = table.get(now);
        let Some(address) = table.address_of(offset) else { return Ok(NO_RULE) };
        if let Some(rule) = table.rule_at(address, context) {
            return Ok(rule);
        }
        let inferred =
            self.inferred.get(binary, now)?.and_then(|rules| rules.get(now).rule_at(address));
        Ok(inferred.map_or(NO_RULE, UnwindRule::Inferred))
    }

    /// Loads a table of a binary, for samples from `since` on. This may hang, so it is for workers.
    pub fn load(&self, binary: &Arc<PinnedBinary>, kind: TableKind, since: MonotonicNs) {
        let read_stored = |open: &OpenBinary| UnwindTable::load(&open.elf, &open.file);
        match kind {
            TableKind::Stored => self.stored.load(binary, since, read_stored),
            TableKind::Inferred => self.inferred.load(binary, since, |open| {
                let stored =
                    self.stored.cache.get_or_load(open.cache_key.clone(), || read_stored(open));
                InferredRules::load(&open.elf, &open.file, stored.get(since))
            }),
        }
    }

    /// Finds the size of the frame at an offset of a binary. This may hang, so it is for workers.
    pub fn load_frame_size(&self, binary: &Arc<PinnedBinary>, offset: u64, since: MonotonicNs) {
        let Ok(open) = binary.open(since) else { return };
        let read = || UnwindTable::load(&open.elf, &open.file);
        let table = self.stored.cache.get_or_load(open.cache_key.clone(), read);
        self.frame_sizes.load(binary, &open, table.get(since), offset);
    }

    /// Evicts the tables that have been idle, and returns whether there were any.
    pub fn evict_idle(&self, now: MonotonicNs) -> bool {
        self.stored.evict_idle(now) | self.inferred.evict_idle(now)
    }
}
