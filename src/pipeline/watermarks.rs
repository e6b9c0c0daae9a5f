//! The time up to which all records have arrived.
//!
//! Each reader, and the supervisor, sends a *watermark*: a promise that it has sent everything
//! older than some time. Only what is older than the lowest of them can be put in order.

use crate::model::MonotonicNs;
use crate::ring::WatermarkSource;
use foldhash::HashMap;

struct SourceState {
    watermark: MonotonicNs,
    /// Whether it has been asked to flush since its last watermark.
    is_flush_requested: bool,
}

/// The last watermark of each source.
#[derive(Default)]
pub struct Watermarks {
    sources: HashMap<WatermarkSource, SourceState>,
    lowest: MonotonicNs,
}

impl Watermarks {
    /// Returns the time before which every source has sent everything.
    pub fn lowest(&self) -> MonotonicNs {
        self.lowest
    }

    /// Adds a source that has nothing older than `since`.
    pub fn add_source(&mut self, source: WatermarkSource, since: MonotonicNs) {
        self.sources.insert(source, SourceState { watermark: since, is_flush_requested: false });
        self.update_lowest();
    }

    /// Takes a watermark from a source. One that is lower than its last has no effect.
    pub fn advance(&mut self, source: WatermarkSource, time: MonotonicNs) {
        let Some(state) = self.sources.get_mut(&source) else { return };
        let was_lowest = state.watermark == self.lowest;
        state.watermark = state.watermark.max(time);
        state.is_flush_requested = false;
        if was_lowest {
            self.update_lowest();
        }
    }

    /// Calls `request` for each source that is behind `time`, unless it has yet to answer the last.
    pub fn request_flush(&mut self, time: MonotonicNs, mut request: impl FnMut(WatermarkSource)) {
        for (&source, state) in &mut self.sources {
            if state.watermark < time && !state.is_flush_requested {
                state.is_flush_requested = true;
                request(source);
            }
        }
    }

    fn update_lowest(&mut self) {
        self.lowest = self.sources.values().map(|state| state.watermark).min().unwrap_or_default();
    }
}
