//! The addresses of a segment whose functions are yet to be named.
//!
//! When a sample hits an offset of a binary for the first time, [`PendingSymbols`] queues it. Once
//! a second the queue becomes [`SymbolRequest`]s for the workers, and their responses are written
//! to the segment. No name can be added to a segment that has ended.

use super::jitdump_epochs::JitdumpEpochs;
use super::line_requests::PendingLines;
use crate::binaries::{ImageKind, ImageRef, PinResult};
use crate::format::records::{BinaryDetails, BinaryKind, SymbolError};
use crate::format::{BinaryId, BinaryKey, Encoder, Location, LocationId};
use crate::model::{AddressSpaceId, MonotonicNs, Pid};
use crate::symbols::{
    Inheritance, JitCode, JitdumpCode, ResolvedSymbols, SegmentBinary, SymbolRequest, SymbolSource,
};
use crate::track::{AddressSpace, Tracker};
use crate::unwind::Prerequisite;
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// The least time for which JIT code keeps one binary. A new binary makes all stacks of its process
/// new, so code that keeps changing must not get one each second.
const MIN_JIT_EPOCH: Duration = Duration::from_secs(5);
/// The length of a forked child's first epoch. A file's time cannot prove that the child's first
/// lines were written before its first samples, and only that epoch then loses their names.
const FIRST_CHILD_EPOCH: Duration = Duration::from_millis(25);

/// How many offsets have been looked up since the recording began, and how many have a name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SymbolCounts {
    pub offsets: u64,
    pub named_offsets: u64,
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
    /// The address space of JIT code that a jitdump describes.
    dumped_in: Option<AddressSpaceId>,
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
    /// When the first epoch ends, if the process has inherited JIT code and that is still to come.
    first_epoch_end: Option<MonotonicNs>,
    /// Whether code has been replaced in this epoch.
    has_changed: bool,
    /// Its binary in this segment and epoch, once it has been sampled in both.
    binary: Option<BinaryId>,
    /// What chooses the epochs instead, if the program has a jitdump.
    jitdump: Option<JitdumpEpochs>,
}

impl JitState {
    /// Creates it for the program of the process `pid`, which was sampled in `image` at `time`.
    fn new(pid: Pid, space: &AddressSpace<ImageRef>, image: &ImageRef, time: MonotonicNs) -> Self {
        let mut images = space.inherited_jit.iter().chain([image]);
        let location = images.find_map(|image| image.perf_map_of(pid)).cloned();
        let inheritance = match space.exec_time {
            Some(_) => Inheritance::None,
            None if space.has_ancestor_with_stale_lines => Inheritance::Unnamed,
            None => Inheritance::Named { is_fork_recorded: space.has_inherited_anonymous_code },
        };
        Self {
            code: JitCode::new(pid, location, space.replaced_anonymous_code_at, inheritance).into(),
            epoch: 0,
            epoch_start: MonotonicNs::ZERO,
            first_epoch_end: space.has_inherited_anonymous_code.then(|| time + FIRST_CHILD_EPOCH),
            has_changed: false,
            binary: None,
            jitdump: None,
        }
    }

    /// Returns the binary for a sample at `time`. It fails if the jitdump must be read first.
    fn binary_at(
        &mut self,
        encoder: &mut Encoder,
        space: &AddressSpace<ImageRef>,
        path: &[u8],
        time: MonotonicNs,
    ) -> Result<BinaryId, Prerequisite> {
        if let Some(image) = &space.jitdump
            && self
                .jitdump
                .as_ref()
                .is_none_or(|known| known.dump.image().file_id() != image.file_id())
        {
            let dump =
                JitdumpCode::new(image.clone(), self.code.clone(), space.exec_time.is_some());
            self.jitdump = Some(JitdumpEpochs::new(dump));
        }
        if self.first_epoch_end.take_if(|end| *end <= time).is_some() {
            self.binary = None;
        }
        let new_binary = || {
            self.epoch += 1;
            let key = BinaryKey::Jit { address_space: space.id, epoch: self.epoch };
            let id = encoder.binary(key, BinaryKind::JIT, path);
            encoder.define_jit_process(id, self.code.pid());
            id
        };
        let id = match self.jitdump.as_mut().filter(|epochs| !epochs.dump.uses_perf_map()) {
            Some(epochs) if epochs.dump.claim_reading(time) => {
                return Err(Prerequisite::Jitdump { dump: epochs.dump.clone(), time });
            }
            Some(epochs) => epochs.binary_at(time, new_binary),
            None => self.binary.unwrap_or_else(new_binary),
        };
        self.binary = Some(id);
        Ok(id)
    }

    /// Returns the epochs of its jitdump, if its names come from one.
    fn dumped(&self) -> Option<&JitdumpEpochs> {
        self.jitdump.as_ref().filter(|epochs| !epochs.dump.uses_perf_map())
    }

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
            jit.jitdump.iter_mut().for_each(JitdumpEpochs::begin_segment);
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
        BinaryRef {
            id,
            image,
            pin_result: state.pin_result,
            time,
            is_unproven: state.is_unproven,
            dumped_in: None,
        }
    }

    /// Returns the binary of any image that the process `pid` has mapped, and defines it if it is
    /// new. It fails if a jitdump must be read first.
    #[inline]
    pub fn user_binary<'a>(
        &mut self,
        encoder: &mut Encoder,
        image: &'a ImageRef,
        pid: Pid,
        space: &AddressSpace<ImageRef>,
        time: MonotonicNs,
    ) -> Result<BinaryRef<'a>, Prerequisite> {
        let ImageKind::Jit { pid: mapped_by, .. } = image.kind else {
            return Ok(Self::binary(encoder, image, time));
        };
        let jit =
            self.jits.entry(space.id).or_insert_with(|| JitState::new(pid, space, image, time));
        if mapped_by != pid {
            jit.code.on_inherited_sample();
        }
        let id = jit.binary_at(encoder, space, &image.path, time)?;
        // Even without new offsets its map is read again, to learn whether known ones have changed.
        let queued = self.queued.entry(id).or_insert_with(|| jit.empty_queue_entry());
        queued.since = queued.since.min(time);
        // With a jitdump, the time of each sample counts.
        let dumped_in = jit.dumped().map(|_| space.id);
        Ok(BinaryRef {
            id,
            image,
            pin_result: None,
            time,
            is_unproven: dumped_in.is_some(),
            dumped_in,
        })
    }

    /// Returns the id of the location at `offset` in `binary`, and queues the offset if it is new.
    #[inline]
    pub fn location(
        &mut self,
        encoder: &mut Encoder,
        binary: &BinaryRef<'_>,
        offset: u64,
    ) -> LocationId {
        if let Some(address_space) = binary.dumped_in
            && let Some(JitState { jitdump: Some(epochs), .. }) = self.jits.get_mut(&address_space)
        {
            epochs.add_sample(binary.id, offset, binary.time);
        }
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

    /// Passes the queued offsets on to `lines`. They stay in the queue.
    pub fn copy_queue_to(&self, lines: &mut PendingLines) {
        for (&binary, queued) in &self.queued {
            lines.add(binary, &queued.source, &queued.offsets, queued.since);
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
            let is_last = ends_segment || !is_running;
            if let Some(binary) = jit.binary.filter(|_| is_last) {
                self.queued.entry(binary).or_insert_with(|| jit.empty_queue_entry());
            }
            if let Some(epochs) = jit.dumped() {
                for binary in epochs.binaries() {
                    if is_last || self.queued.contains_key(&binary) {
                        let queued =
                            self.queued.entry(binary).or_insert_with(|| jit.empty_queue_entry());
                        queued.source = SymbolSource::Jitdump(epochs.request(binary, is_last));
                    }
                }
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
            if !offsets.is_empty() || !matches!(source, SymbolSource::Image { .. }) {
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
        encoder.define_unnamed_functions(binary, symbols.unnamed);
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
