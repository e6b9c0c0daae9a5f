//! A profile for pprof, with function names, and with labels for containers and pods.
//!
//! [`PprofWriter`] makes a [`Profile`](crate::query::Profile) of each segment, and the
//! [`PprofEncoder`] appends it to the file. pprof adds up equal samples when it loads a file, so
//! memory need not grow with the length of the recording.

mod encoder;
mod main_binary;
mod proto;

use super::Query;
use crate::error::Result;
use crate::format::{ContextId, StackId};
use crate::model::EventId;
use crate::query::{Aggregator, Grouping, Key, SampleRef, StackDetail, Visitor, Weight};
use crate::reader::{EventIndex, ScanSummary, Segment};
use crate::view::{Zone, losses};
use encoder::PprofEncoder;
use foldhash::HashMap;
use main_binary::BinaryCounter;
use std::io::Write;
use std::sync::Arc;

/// The keys whose values become the labels of each sample.
const LABEL_KEYS: [Key; 12] = [
    Key::Cgroup,
    Key::Container,
    Key::Pod,
    Key::PodNamespace,
    Key::Comm,
    Key::Workload,
    Key::Image,
    Key::Unit,
    Key::Host,
    Key::State,
    Key::Blocker,
    Key::Waker,
];
/// Beyond this many distinct samples, they are written before their segment ends.
const MAX_PENDING_SAMPLES: usize = 1 << 20;

/// Writes a gzipped `profile.proto`.
///
/// Its values are `samples` and `cpu` for the first clock event, and then the periods of each other
/// event under that event's name.
pub fn write_pprof(query: Query<'_>, zone: &Zone, out: &mut dyn Write) -> Result<ScanSummary> {
    let mut binaries = BinaryCounter::default();
    let mut events = crate::query::scan(query.inputs, query.filter, &mut binaries)?.events;
    events.sort_by_key(|event| !event.is_clock);
    let mut writer = PprofWriter {
        encoder: PprofEncoder::new(out, &events),
        events: events.into_iter().map(|event| event.name).collect(),
        weights: HashMap::default(),
    };
    if let Some(binary) = binaries.hottest() {
        writer.encoder.mapping(&binary);
    }
    let summary = query.scan(&mut writer)?;
    writer.encoder.finish(&summary, &losses::lines(&summary, zone, losses::MAX_LISTED_GAPS))?;
    Ok(summary)
}

/// The ids in a segment that one sample of pprof's stands for. Those are written in this order,
/// which puts samples with the same labels together, so that they compress well.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct SampleIds {
    context: ContextId,
    event: EventId,
    stack: StackId,
}

/// A [`Visitor`] that adds up the samples of each segment, and then encodes them.
struct PprofWriter<'a> {
    encoder: PprofEncoder<'a>,
    /// The names of the events, in the order of their values in the file.
    events: Vec<Arc<str>>,
    /// The samples of the current segment that have not been written.
    weights: HashMap<SampleIds, Weight>,
}

impl PprofWriter<'_> {
    fn write_pending(&mut self, segment: &Segment) -> Result<()> {
        let mut weights: Vec<_> = self.weights.drain().collect();
        weights.sort_unstable_by_key(|&(ids, _)| ids);

        let mut aggregator = Aggregator::new(Grouping::new(&LABEL_KEYS, StackDetail::Locations));
        aggregator.begin_segment(segment)?;
        let mut event_indices = HashMap::default();
        for (SampleIds { context, event, stack }, weight) in weights {
            let index =
                event_indices.entry(event).or_insert_with(|| self.find_event(segment, event));
            if let Some(index) = *index {
                aggregator.append_entry(segment, index, context, stack, weight);
            }
        }
        Ok(self.encoder.add_profile(&aggregator.finish(self.events.clone()))?)
    }

    /// Returns an event's position in the file, which every event that the filter accepts has.
    fn find_event(&self, segment: &Segment, id: EventId) -> Option<EventIndex> {
        let name = segment.event_name(id);
        let index = self.events.iter().position(|known| *known == name)?;
        Some(EventIndex(index as u32))
    }
}

impl Visitor for PprofWriter<'_> {
    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let encoded = sample.encoded;
        let ids = SampleIds { context: encoded.context, event: sample.event, stack: encoded.stack };
        *self.weights.entry(ids).or_default() += sample.weight();
        if self.weights.len() > MAX_PENDING_SAMPLES {
            self.write_pending(segment)?;
        }
        Ok(())
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.write_pending(segment)
    }
}
