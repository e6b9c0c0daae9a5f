//! When a chunk, a segment or a file ends. The recorder and the import of perf.data share this.
//!
//! A chunk is sealed about once a second, or sooner if it is full. Each time, the [`SealPolicy`]
//! returns a [`Boundary`], which says whether the segment or the file ends with it.

use super::Rotation;
use crate::format::Encoder;
use crate::model::MonotonicNs;
use std::time::Duration;

/// The time from one chunk to the next while there is something to write.
const CHUNK_INTERVAL: Duration = Duration::from_secs(1);
/// The longest time between chunks, so that an idle host can be told from an outage.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
/// The age at which a segment ends. Reading any part of one needs all its definitions.
const MAX_SEGMENT_AGE: Duration = Duration::from_secs(300);

/// The largest unit that ends at a seal. Each includes the smaller ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    Chunk,
    Segment,
    File,
}

/// How full the current chunk and segment are.
#[derive(Clone, Copy, Debug, Default)]
pub struct FillLevel {
    /// About how many bytes wait to be sealed, before compression.
    pub unsealed_bytes: usize,
    /// Whether anything waits to be sealed. Losses and gaps do not count as bytes.
    pub has_unsealed: bool,
    pub is_segment_full: bool,
}

/// The ages and sizes of the current chunk, segment and file, with the rules that end them.
#[derive(Debug)]
pub struct SealPolicy {
    rotation: Option<Rotation>,
    chunk_start: MonotonicNs,
    segment_start: MonotonicNs,
    file_start: MonotonicNs,
    file_bytes: u64,
}

impl SealPolicy {
    /// Creates the policy of a recording whose first file starts at `time`.
    pub fn new(rotation: Option<Rotation>, time: MonotonicNs) -> Self {
        Self { rotation, chunk_start: time, segment_start: time, file_start: time, file_bytes: 0 }
    }

    /// Returns when the last chunk was sealed or the segment began, whichever is later.
    pub fn chunk_start(&self) -> MonotonicNs {
        self.chunk_start
    }

    /// Returns whether nothing has been sealed for the current file, so that it is yet to be made.
    pub fn is_file_empty(&self) -> bool {
        self.file_bytes == 0
    }

    /// Returns the time at which the current file must end, if files rotate.
    pub fn file_deadline(&self) -> Option<MonotonicNs> {
        Some(self.file_start + self.rotation?.max_age)
    }

    /// Returns whether the chunk must be sealed at once because of its size or its segment's.
    #[inline]
    pub fn is_full(&self, fill: FillLevel) -> bool {
        let max_file_bytes = self.rotation.map_or(u64::MAX, |rotation| rotation.max_bytes);
        let max_chunk_bytes = max_file_bytes.min(Encoder::CHUNK_BYTES as u64);
        fill.unsealed_bytes as u64 >= max_chunk_bytes || fill.is_segment_full
    }

    /// Returns whether a chunk is sealed at the recorder's tick at `time`.
    pub fn is_due_at_tick(&self, time: MonotonicNs, fill: FillLevel) -> bool {
        fill.has_unsealed || time >= self.chunk_start + HEARTBEAT_INTERVAL || self.ends_file(time)
    }

    /// Returns whether the chunk is a second old at `time`. This is for a caller without ticks.
    pub fn is_due_by_age(&self, time: MonotonicNs) -> bool {
        time >= self.chunk_start + CHUNK_INTERVAL
    }

    /// Returns what ends if a chunk is sealed at `time`.
    pub fn boundary(&self, time: MonotonicNs, fill: FillLevel) -> Boundary {
        if self.ends_file(time) {
            Boundary::File
        } else if fill.is_segment_full || time >= self.segment_start + MAX_SEGMENT_AGE {
            Boundary::Segment
        } else {
            Boundary::Chunk
        }
    }

    /// Notes that `bytes` were sealed at `time`.
    pub fn on_sealed(&mut self, time: MonotonicNs, bytes: usize) {
        self.chunk_start = time;
        self.file_bytes += bytes as u64;
    }

    /// Notes that a segment began at `time`, in the current file.
    pub fn on_new_segment(&mut self, time: MonotonicNs) {
        self.chunk_start = time;
        self.segment_start = time;
    }

    /// Notes that a file began at `time`, and with it a segment.
    pub fn on_new_file(&mut self, time: MonotonicNs) {
        *self = Self::new(self.rotation, time);
    }

    fn ends_file(&self, time: MonotonicNs) -> bool {
        self.rotation.is_some_and(|rotation| {
            time.since(self.file_start) >= rotation.max_age || self.file_bytes >= rotation.max_bytes
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMPTY: FillLevel =
        FillLevel { unsealed_bytes: 0, has_unsealed: false, is_segment_full: false };
    const ROTATION: Rotation = Rotation { max_age: Duration::from_secs(60), max_bytes: 5000 };

    fn at(seconds: u64) -> MonotonicNs {
        MonotonicNs::ZERO + Duration::from_secs(seconds)
    }

    fn holding(unsealed_bytes: usize) -> FillLevel {
        FillLevel { unsealed_bytes, has_unsealed: true, is_segment_full: false }
    }

    #[test]
    fn an_idle_host_gets_a_chunk_every_ten_seconds_and_a_busy_one_at_every_tick() {
        let mut policy = SealPolicy::new(None, at(100));
        assert!(policy.is_due_at_tick(at(101), holding(8)));
        assert!(!policy.is_due_at_tick(at(109), EMPTY));
        assert!(policy.is_due_at_tick(at(110), EMPTY));
        policy.on_sealed(at(110), 64);
        assert!(!policy.is_due_at_tick(at(119), EMPTY));
    }

    #[test]
    fn a_segment_ends_when_it_is_full_or_five_minutes_old() {
        let mut policy = SealPolicy::new(None, at(100));
        let full = FillLevel { is_segment_full: true, ..EMPTY };
        assert!(policy.is_full(full));
        assert_eq!(policy.boundary(at(101), full), Boundary::Segment);
        assert_eq!(policy.boundary(at(399), EMPTY), Boundary::Chunk);
        assert_eq!(policy.boundary(at(400), EMPTY), Boundary::Segment);
        policy.on_new_segment(at(400));
        assert_eq!(policy.boundary(at(401), EMPTY), Boundary::Chunk);
        assert_eq!(policy.file_deadline(), None);
    }

    #[test]
    fn a_file_ends_at_its_age_or_its_size_and_a_new_segment_resets_neither() {
        let mut policy = SealPolicy::new(Some(ROTATION), at(100));
        policy.on_sealed(at(101), 4999);
        policy.on_new_segment(at(101));
        assert_eq!(policy.file_deadline(), Some(at(160)));
        assert_eq!(policy.boundary(at(159), EMPTY), Boundary::Chunk);
        assert_eq!(policy.boundary(at(160), EMPTY), Boundary::File);
        policy.on_sealed(at(102), 1);
        assert!(policy.is_due_at_tick(at(103), EMPTY));
        assert_eq!(policy.boundary(at(103), EMPTY), Boundary::File);
        policy.on_new_file(at(103));
        assert!(policy.is_file_empty());
        assert_eq!(policy.file_deadline(), Some(at(163)));
    }

    #[test]
    fn a_chunk_is_never_much_larger_than_a_file_may_be() {
        assert!(SealPolicy::new(Some(ROTATION), at(0)).is_full(holding(5000)));
        let one_file = SealPolicy::new(None, at(0));
        assert!(!one_file.is_full(holding(Encoder::CHUNK_BYTES - 1)));
        assert!(one_file.is_full(holding(Encoder::CHUNK_BYTES)));
    }
}
