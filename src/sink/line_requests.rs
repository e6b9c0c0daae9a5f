//! The addresses of a segment whose source lines are yet to be found.
//!
//! Unlike names, lines differ within a function. So every new offset of a file is requested, until
//! a response says that the file has no debug information. Offsets that a worker had no time for
//! are requested again, for as long as the file is pinned.

use crate::binaries::PinnedBinary;
use crate::format::records::LineError;
use crate::format::{BinaryId, Encoder, SegmentId};
use crate::model::MonotonicNs;
use crate::symbols::{LineAnswer, LineRequest, SegmentBinary, SymbolSource};
use foldhash::{HashMap, HashSet};
use std::sync::{Arc, Weak};

/// Once a binary has been read, it gets few new offsets. These gather for this many ticks, since a
/// request costs far more than an offset.
const TICKS_PER_REQUEST: u32 = 4;

/// What has been requested and received for one binary of the segment.
struct BinaryLineState {
    pin: Weak<PinnedBinary>,
    path: Box<[u8]>,
    /// The offsets for its next request.
    queued: Vec<u64>,
    /// No sample at the offsets that have no answer yet is older than this.
    since: MonotonicNs,
    open_requests: u32,
    /// Whether its last request was answered in full.
    is_up_to_date: bool,
    /// The reason that was last written.
    error: LineError,
}

/// The requests of one tick.
#[derive(Default)]
pub struct LineRequests {
    pub requests: Vec<LineRequest>,
    /// The binaries that have new offsets. A request does not keep its binary pinned, so these
    /// must be held for a moment, in case their processes have ended.
    pub pins: Vec<Arc<PinnedBinary>>,
}

/// The state of the search for lines, for all binaries of the current segment.
#[derive(Default)]
pub struct PendingLines {
    binaries: HashMap<BinaryId, BinaryLineState>,
    without_lines: HashSet<BinaryId>,
    new_pins: Vec<Arc<PinnedBinary>>,
    skipped_ticks: u32,
}

impl PendingLines {
    /// Forgets the previous segment's binaries.
    pub fn begin_segment(&mut self) {
        *self = Self::default();
    }

    /// Queues new offsets of a binary, unless it cannot have lines.
    pub fn add(
        &mut self,
        id: BinaryId,
        source: &SymbolSource,
        offsets: &[u64],
        since: MonotonicNs,
    ) {
        let SymbolSource::Image { image, pin_result: Some(Ok(pin)) } = source else { return };
        if self.without_lines.contains(&id) {
            return;
        }
        let state = self.binaries.entry(id).or_insert_with(|| BinaryLineState {
            pin: Weak::new(),
            path: image.path.clone(),
            queued: Vec::new(),
            since,
            open_requests: 0,
            is_up_to_date: false,
            error: LineError::NONE,
        });
        state.pin = Arc::downgrade(pin);
        state.since = if state.queued.is_empty() && state.open_requests == 0 {
            since
        } else {
            state.since.min(since)
        };
        state.queued.extend(offsets);
        self.new_pins.push(pin.clone());
    }

    /// Returns a request for each binary that has queued offsets and is still pinned, unless all of
    /// them can wait for a later tick.
    pub fn take_requests(&mut self, segment: SegmentId, ends_segment: bool) -> LineRequests {
        let can_wait =
            self.binaries.values().all(|state| state.queued.is_empty() || state.is_up_to_date)
                && self.new_pins.iter().all(|pin| !pin.costs_the_host());
        self.skipped_ticks += 1;
        if can_wait && !ends_segment && self.skipped_ticks < TICKS_PER_REQUEST {
            return LineRequests::default();
        }
        self.skipped_ticks = 0;
        let mut requests = Vec::new();
        for (&binary, state) in &mut self.binaries {
            if !state.queued.is_empty() && state.pin.strong_count() > 0 {
                state.open_requests += 1;
                requests.push(LineRequest {
                    target: SegmentBinary { segment, binary },
                    pin: state.pin.clone(),
                    path: state.path.clone(),
                    offsets: std::mem::take(&mut state.queued),
                    since: state.since,
                });
            }
        }
        LineRequests { requests, pins: std::mem::take(&mut self.new_pins) }
    }

    /// Writes the answer to a request about `binary` of the current segment.
    pub fn apply_response(
        &mut self,
        encoder: &mut Encoder,
        binary: BinaryId,
        answer: Option<LineAnswer>,
    ) {
        let Some(LineAnswer { sources, error, deferred_offsets }) = answer else {
            self.binaries.remove(&binary);
            self.without_lines.insert(binary);
            return;
        };
        let Some(state) = self.binaries.get_mut(&binary) else { return };
        state.open_requests = state.open_requests.saturating_sub(1);
        state.is_up_to_date = deferred_offsets.is_empty();
        state.queued.extend(deferred_offsets);
        let is_new_error = error != LineError::NONE && error != state.error;
        if is_new_error {
            state.error = error;
        }
        if is_new_error || !sources.is_empty() {
            encoder.define_lines(binary, &sources, error);
        }
    }

    /// Writes, for each binary with offsets that have no answer, that it was not read in time.
    pub fn mark_timed_out(&mut self, encoder: &mut Encoder) {
        for (binary, state) in self.binaries.drain() {
            let is_unfinished = state.open_requests > 0 || !state.queued.is_empty();
            if is_unfinished && state.error == LineError::NONE {
                encoder.define_lines(binary, &[], LineError::NOT_IN_TIME);
            }
        }
    }
}
