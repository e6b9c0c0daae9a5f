//! [`FirstPass`], what a perf.data must say before its first sample: the host and the events.

use super::header::PerfHeader;
use crate::error::{Error, Result};
use crate::export::Query;
use crate::format::records::{BinaryDetails, EventInfo, KERNEL_PATH};
use crate::query::Filter;
use crate::reader::Segment;
use std::collections::BTreeSet;

/// How many hosts and kernels the error names if there is more than one.
const MAX_LISTED_SYSTEMS: usize = 4;

/// The result of scanning the definitions of all segments that will be exported.
pub struct FirstPass {
    pub header: PerfHeader,
    /// The details of the kernel, from the first segment that knows where its code is.
    pub kernel: Option<BinaryDetails>,
}

impl FirstPass {
    /// Scans the definitions. It fails unless they have one host, one kernel and some event.
    pub fn run(query: Query<'_>) -> Result<Self> {
        let mut systems = BTreeSet::new();
        let mut first_segment = None;
        let mut events = Vec::new();
        let mut kernel = None;
        query.scan_definitions(|segment| {
            let origin = segment.header();
            if origin.is_missing() {
                return;
            }
            if systems.len() < MAX_LISTED_SYSTEMS {
                systems.insert(format!("{} with Linux {}", origin.host, origin.kernel));
            }
            first_segment.get_or_insert_with(|| PerfHeader {
                origin: origin.clone(),
                wall_offset: segment.wall_offset(),
                events: Vec::new(),
            });
            add_events(&mut events, segment, query.filter);
            if kernel.is_none() {
                kernel = kernel_details(segment).cloned();
            }
        })?;

        if systems.len() > 1 {
            let systems = Vec::from_iter(systems).join(", ");
            let message =
                format!("a perf.data holds one host and one kernel, and this has {systems}");
            return Err(Error::usage(message)
                .with_remedy("Choose one with --host, or with --since and --until."));
        }
        match first_segment {
            Some(header) if !events.is_empty() => {
                Ok(Self { header: PerfHeader { events, ..header }, kernel })
            }
            _ => Err(Error::new("no event of the recording matches, and a perf.data needs one")
                .with_remedy("`nsrecord info` lists its events and its time span.")),
        }
    }
}

/// Adds those of a segment's events that are new and pass `filter`.
///
/// An event has call chains in the perf.data if it has stacks in any segment.
fn add_events(events: &mut Vec<EventInfo>, segment: &Segment, filter: &Filter) {
    for event in segment.events().iter().filter(|event| filter.matches_event(&event.name)) {
        match events.iter_mut().find(|known| known.name == event.name) {
            Some(known) => known.call_graph = known.call_graph.max(event.call_graph),
            None => events.push(event.clone()),
        }
    }
}

/// Returns the details of a segment's kernel, if they say where its code is.
fn kernel_details(segment: &Segment) -> Option<&BinaryDetails> {
    let kernel = segment.binaries().iter().find(|binary| binary.path == KERNEL_PATH)?;
    segment.binary_details(kernel.id).filter(|details| !details.loads.is_empty())
}
