//! Telling which event wrote a sample in a ring that several events share.

use crate::model::EventId;
use crate::records::{Cursor, RawSample, SampleFormat};

/// The `PERF_SAMPLE_IDENTIFIER` of one open event, and which of the recording's events it is.
#[derive(Clone, Copy, Debug)]
pub struct Identifier {
    pub identifier: u64,
    pub event: EventId,
}

/// A decoder of the samples in one CPU's ring, whichever event wrote them.
#[derive(Clone, Debug)]
pub struct SampleDecoder {
    /// Indexed by [`EventId`].
    formats: Vec<SampleFormat>,
    /// Sorted by identifier.
    identifiers: Vec<Identifier>,
}

impl SampleDecoder {
    /// Creates a decoder. If there are several formats, each must have the field `IDENTIFIER`.
    pub fn new(formats: Vec<SampleFormat>, mut identifiers: Vec<Identifier>) -> Self {
        identifiers.sort_unstable_by_key(|entry| entry.identifier);
        Self { formats, identifiers }
    }

    /// Returns how many events the recording has.
    pub fn event_count(&self) -> usize {
        self.formats.len()
    }

    /// Returns the recording's event, if it has only one.
    #[inline]
    pub fn only_event(&self) -> Option<EventId> {
        (self.formats.len() == 1).then_some(EventId(0))
    }

    /// Returns the event that wrote the sample with this body, and the decoded sample.
    #[inline]
    pub fn decode<'a>(&self, body: &'a [u8]) -> Option<(EventId, RawSample<'a>)> {
        let event = self.only_event().or_else(|| {
            let identifier = Cursor::new(body).u64()?;
            let index =
                self.identifiers.binary_search_by_key(&identifier, |entry| entry.identifier);
            Some(self.identifiers[index.ok()?].event)
        })?;
        Some((event, self.formats[event.0 as usize].decode_sample(body)?))
    }
}
