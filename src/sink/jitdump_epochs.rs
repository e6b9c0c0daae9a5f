//! Choosing the binary for a sample in JIT code that a jitdump describes.
//!
//! A location has one name. So when code that has been sampled is replaced, later samples go to a
//! new binary. The time of one such binary is an *epoch*.

use crate::format::BinaryId;
use crate::model::{MonotonicNs, TimeSpan};
use crate::symbols::{AddressSamples, CodeChange, JitdumpCode, JitdumpRequest};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// A new binary makes all stacks of its process new. So after this many in a segment, an epoch
/// lasts for at least [`MIN_EPOCH`], and code that is replaced within it has no name.
const MAX_BRIEF_EPOCHS: usize = 128;
const MIN_EPOCH: Duration = Duration::from_secs(5);
const MAX_PENDING_CHANGES: usize = 1 << 17;

struct Epoch {
    start: MonotonicNs,
    binary: BinaryId,
    /// The times of the first and the last sample at each address.
    sampled: BTreeMap<u64, TimeSpan<MonotonicNs>>,
}

/// The epochs of one program in the current segment.
pub struct JitdumpEpochs {
    pub dump: Arc<JitdumpCode>,
    /// Oldest first.
    epochs: Vec<Epoch>,
    /// Those that no sample has reached yet.
    changes: VecDeque<CodeChange>,
    /// When the next epoch starts, if sampled code has been replaced in the last.
    next_start: Option<MonotonicNs>,
}

impl JitdumpEpochs {
    /// Creates it without any epoch.
    pub fn new(dump: JitdumpCode) -> Self {
        Self { dump: dump.into(), epochs: Vec::new(), changes: VecDeque::new(), next_start: None }
    }

    /// Forgets the previous segment's binaries.
    pub fn begin_segment(&mut self) {
        self.epochs.clear();
        self.next_start = None;
    }

    /// Returns the binary for a sample at `time`. `new_binary` is called if an epoch begins.
    pub fn binary_at(
        &mut self,
        time: MonotonicNs,
        new_binary: impl FnOnce() -> BinaryId,
    ) -> BinaryId {
        let room = MAX_PENDING_CHANGES - self.changes.len();
        self.changes.extend(self.dump.take_changes().into_iter().take(room));
        while let Some(change) = self.changes.pop_front_if(|change| change.time <= time) {
            let Some(last) = self.epochs.last() else { continue };
            if last.sampled.range(change.addresses).any(|(_, span)| span.from < change.time) {
                self.next_start = self.next_start.max(Some(change.time));
            }
        }
        let may_begin = self.epochs.len() < MAX_BRIEF_EPOCHS
            || self.epochs.last().is_some_and(|last| last.start + MIN_EPOCH <= time);
        if self.epochs.is_empty() || (may_begin && self.next_start.is_some()) {
            let start = self.next_start.take().unwrap_or_default();
            self.epochs.push(Epoch { start, binary: new_binary(), sampled: BTreeMap::new() });
        }
        // The samples of different CPUs are not in the order of their times.
        let epoch = self.epochs.iter().rfind(|epoch| epoch.start <= time);
        epoch.unwrap_or(&self.epochs[0]).binary
    }

    /// Notes a sample at `time` with a frame at `address` of `binary`.
    pub fn add_sample(&mut self, binary: BinaryId, address: u64, time: MonotonicNs) {
        if let Some(epoch) = self.epochs.iter_mut().rfind(|epoch| epoch.binary == binary) {
            let span = epoch.sampled.entry(address).or_insert(TimeSpan::at(time));
            *span = span.union(TimeSpan::at(time));
        }
    }

    /// Returns the binaries of all epochs.
    pub fn binaries(&self) -> impl Iterator<Item = BinaryId> {
        self.epochs.iter().map(|epoch| epoch.binary)
    }

    /// Returns the request about one of its binaries.
    pub fn request(&self, binary: BinaryId, is_last: bool) -> JitdumpRequest {
        let epoch = self.epochs.iter().rfind(|epoch| epoch.binary == binary);
        let sampled = epoch.iter().flat_map(|epoch| &epoch.sampled);
        let samples = sampled.map(|(&address, &span)| AddressSamples { address, span }).collect();
        JitdumpRequest { dump: self.dump.clone(), samples, is_last }
    }
}
