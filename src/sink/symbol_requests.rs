//! The addresses of a segment whose functions are yet to be named.
//!
//! When a sample hits an offset of a binary for the first time, [`PendingSymbols`] queues it. Once
//! a second the queue becomes [`SymbolRequest`]s for the workers, and their responses are written
//! to the segment. No name can be added to a segment that has ended.

use crate::binaries::{ImageKind, ImageRef, PinResult};
use crate::format::records::{BinaryDetails, BinaryKind, SymbolError};
use crate::format::{BinaryId, BinaryKey, Encoder, Location, LocationId};
use crate::model::{AddressSpaceId, MonotonicNs, Pid};
use crate::symbols::{JitCode, ResolvedSymbols, SegmentBinary, SymbolRequest, SymbolSource};
use crate::track::Tracker;
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// The least time for which JIT code keeps one binary. A new binary makes all stacks of its process
/// new, so code that keeps changing must not get one each second.
const MIN_JIT_EPOCH: Duration = Duration::from_secs(5);

/// How many offsets have been looked up since the recording began, and how many have a name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SymbolCounts {
    pub offsets: u64,
    pub named_offsets: u64,
}

/// A process between two execs.
#[derive(Clone, Copy)]
pub struct ProcessRef {
    pub pid: Pid,
    pub address_space: AddressSpaceId,
    /// See [`AddressSpace`](crate::track::AddressSpace).
    pub replaced_anonymous_code_at: Option<MonotonicNs>,
}

/// The binary that an image is in the segment, with what a request for its symbols needs.
pub struct BinaryRef<'a> {
    pub id: BinaryId,
    image: &'a ImageRef,
    pin_result: Option<&'a PinResult>,
    /// The time of the sample that has hit it.
    time: MonotonicNs,
    /// Whether a later sample in the same image may get another binary, which has names.
    pub is_unproven: bool,
}

/// The offsets of one binary that have not been requested yet.
struct QueuedOffsets {
    source: SymbolSource,
    offsets: Vec<u64>,
    /// The time of the oldest sample in the binary since the last request.
    since: MonotonicNs,
}

/// What has been requested and received for one binary of the segment.
#[derive(Default)]
struct BinarySymbolState {
    /// The ranges of the functions that the segment has, sorted. JIT code has none, as it changes.
    named_ranges: Vec<Range<u64>>,
    /// The details that were last written.
    details: Option<BinaryDetails>,
    open_requests: u32,
}

impl BinarySymbolState {
    fn has_name_at(&self, offset: u64) -> bool {
        let count = self.named_ranges.partition_point(|range| range.start <= offset);
        self.named_ranges[..count].last().is_some_and(|range| offset < range.end)
    }

    /// Writes `details` if they are news. A failed reading does not undo what an earlier one found.
    fn update_details(&mut self, encoder: &mut Encoder, mut details: BinaryDetails) {
        if details.build_id.is_empty()
            && let Some(earlier) = &self.details
        {
            details = BinaryDetails {
                error: details.error,
                has_late_names: details.has_late_names || earlier.has_late_names,
                ..earlier.clone()
            };
        }
        if self.details.as_ref() != Some(&details) {
            encoder.define(&details);
            self.details = Some(details);
        }
    }
}

/// The JIT code of one process. After some of it is replaced, later samples go to a new binary.
/// The time of one such binary is an *epoch*.
struct JitState {
    code: Arc<JitCode>,
    epoch: u64,
    epoch_start: MonotonicNs,
    /// Whether code has been replaced in this epoch.
    has_changed: bool,
    /// Its binary in this segment and epoch, once it has been sampled in both.
    binary: Option<BinaryId>,
}

impl JitState {
    /// Returns an entry for the queue that has no offsets, and so only reads the perf map again.
    fn empty_queue_entry(&self) -> QueuedOffsets {
        QueuedOffsets {
            source: SymbolSource::Jit(self.code.clone()),
            offsets: Vec::new(),
            since: MonotonicNs::MAX,
        }
    }

    fn on_response(&mut self, has_code_changed: bool, time: MonotonicNs) {
        self.has_changed |= has_code_changed;
        if self.has_changed && self.epoch_start + MIN_JIT_EPOCH <= time {
            self.epoch += 1;
            self.epoch_start = time;
            self.has_changed = false;
            self.binary = None;
        }
    }
}

/// The state of symbolization for all binaries of the current segment.
#[derive(Default)]
pub struct PendingSymbols {
    /// Each entry keeps its binary pinned, so it is removed when its request is made.
    queued: HashMap<BinaryId, QueuedOffsets>,
    binaries: HashMap<BinaryId, BinarySymbolState>,
    jits: HashMap<AddressSpaceId, JitState>,
    counts: SymbolCounts,
    has_new_modules: bool,
}

impl PendingSymbols {
    /// Forgets the previous segment's binaries.
    pub fn begin_segment(&mut self) {
        self.queued.clear();
        self.binaries.clear();
        for jit in self.jits.values_mut() {
            jit.binary = None;
        }
    }

    /// Returns the binary of an image that is not JIT code for a sample at `time`, and defines it
    /// if it is new.
    #[inline]
    pub fn binary<'a>(
        encoder: &mut Encoder,
        image: &'a ImageRef,
        time: MonotonicNs,
    ) -> BinaryRef<'a> {
        let state = image.state_at(time);
        let id = encoder.binary(state.binary_key(), image.binary_kind(), &image.path);
        BinaryRef { id, image, pin_result: state.pin_result, time, is_unproven: state.is_unproven }
    }

    /// Returns the binary of any image that `process` has mapped, and defines it if it is new.
    #[inline]
    pub fn user_binary<'a>(
        &mut self,
        encoder: &mut Encoder,
        image: &'a ImageRef,
        process: ProcessRef,
        time: MonotonicNs,
    ) -> BinaryRef<'a> {
        let ImageKind::Jit { pid: mapped_by, perf_map } = &image.kind else {
            return Self::binary(encoder, image, time);
        };
        let ProcessRef { pid, address_space, replaced_anonymous_code_at } = process;
        let jit = self.jits.entry(address_space).or_insert_with(|| {
            let own_perf_map = perf_map.get().filter(|_| *mapped_by == pid).cloned();
            JitState {
                code: Arc::new(JitCode::new(pid, own_perf_map, replaced_anonymous_code_at)),
                epoch: 0,
                epoch_start: MonotonicNs::ZERO,
                has_changed: false,
                binary: None,
            }
        });
        let key = BinaryKey::Jit { address_space, epoch: jit.epoch };
        let id =
            *jit.binary.get_or_insert_with(|| encoder.binary(key, BinaryKind::JIT, &image.path));
        // Even without new offsets its map is read again, to learn whether known ones have changed.
        let queued = self.queued.entry(id).or_insert_with(|| jit.empty_queue_entry());
        queued.since = queued.since.min(time);
        BinaryRef { id, image, pin_result: None, time, is_unproven: false }
    }

    /// Returns the id of the location at `offset` in `binary`, and queues the offset if it is new.
    #[inline]
    pub fn location(
        &mut self,
        encoder: &mut Encoder,
        binary: &BinaryRef<'_>,
        offset: u64,
    ) -> LocationId {
        encoder.location(Location { binary: binary.id, offset }, || {
            let queued = self.queued.entry(binary.id).or_insert_with(|| QueuedOffsets {
                source: SymbolSource::Image {
                    image: binary.image.clone(),
                    pin_result: binary.pin_result.cloned(),
                },
                offsets: Vec::new(),
                since: binary.time,
            });
            queued.since = queued.since.min(binary.time);
            queued.offsets.push(offset);
        })
    }

    /// Notes that an exec has replaced an address space at `time`, or with `None`, that any may
    /// have been. What is written to its perf map from then on is not about its code.
    pub fn end_jit_code(&mut self, address_space: Option<AddressSpaceId>, time: MonotonicNs) {
        if let Some(id) = address_space {
            if let Some(jit) = self.jits.get(&id) {
                jit.code.on_exec(time);
            }
        } else {
            for jit in self.jits.values() {
                jit.code.on_exec(time);
            }
        }
    }

    /// Empties the queue, and returns the requests for the offsets that are in no known function.
    ///
    /// A perf map gets a last reading when the segment ends, or when its program has.
    pub fn take_requests(
        &mut self,
        encoder: &Encoder,
        ends_segment: bool,
        tracker: &Tracker<ImageRef>,
    ) -> Vec<SymbolRequest> {
        self.jits.retain(|&address_space, jit| {
            let is_running = tracker.is_running(jit.code.pid(), address_space);
            if let Some(binary) = jit.binary
                && (ends_segment || !is_running)
            {
                self.queued.entry(binary).or_insert_with(|| jit.empty_queue_entry());
            }
            is_running
        });
        let mut requests = Vec::new();
        for (binary, QueuedOffsets { source, mut offsets, since }) in self.queued.drain() {
            let state = self.binaries.entry(binary).or_default();
            let queued_count = offsets.len();
            offsets.retain(|&offset| !state.has_name_at(offset));
            self.counts.offsets += queued_count as u64;
            self.counts.named_offsets += (queued_count - offsets.len()) as u64;
            if !offsets.is_empty() || matches!(source, SymbolSource::Jit(_)) {
                state.open_requests += 1;
                let target = SegmentBinary { segment: encoder.segment(), binary };
                requests.push(SymbolRequest { target, source, offsets, since });
            }
        }
        requests
    }

    /// Writes the response to a request about `binary` of the current segment.
    pub fn apply_response(
        &mut self,
        encoder: &mut Encoder,
        binary: BinaryId,
        symbols: ResolvedSymbols,
        time: MonotonicNs,
    ) {
        let Some(state) = self.binaries.get_mut(&binary) else { return };
        state.open_requests = state.open_requests.saturating_sub(1);
        self.counts.named_offsets += symbols.named_offsets;
        state.update_details(encoder, BinaryDetails { binary, ..symbols.details });
        if symbols.is_cacheable && !symbols.functions.is_empty() {
            for function in &symbols.functions {
                state
                    .named_ranges
                    .push(function.start..function.start.saturating_add(function.size));
            }
            state.named_ranges.sort_by_key(|range| [range.start, range.end]);
        }
        encoder.define_functions(binary, symbols.functions);
        match self.jits.values_mut().find(|jit| jit.binary == Some(binary)) {
            Some(jit) => jit.on_response(symbols.has_code_changed, time),
            None => self.has_new_modules |= symbols.has_code_changed,
        }
    }

    /// Writes, for each binary with a request that is still open, that it was not read in time.
    pub fn mark_timed_out(&mut self, encoder: &mut Encoder) {
        for (binary, state) in self.binaries.drain() {
            if state.open_requests > 0 {
                let details = state.details.unwrap_or_default();
                encoder.define(&BinaryDetails { binary, error: SymbolError::STALLED, ..details });
            }
        }
    }

    /// Returns the counts since the recording began.
    pub fn counts(&self) -> SymbolCounts {
        self.counts
    }

    /// Returns whether a response since the last call has said that the kernel's modules changed.
    pub fn take_has_new_modules(&mut self) -> bool {
        std::mem::take(&mut self.has_new_modules)
    }
}
