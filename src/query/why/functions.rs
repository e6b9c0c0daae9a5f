//! Finding the functions that ran during each finding, by the samples of the clock.

use super::{Finding, FunctionShare, Harm, WorkloadId};
use crate::error::Result;
use crate::format::{ContextId, SegmentIndex};
use crate::model::EventId;
use crate::query::{Detail, Filter, JoinableVisitor, SampleRef, Visitor, scan_in_parallel};
use crate::reader::{EventIndex, IdCache, Inputs, ScanSummary, Segment, own_function};
use foldhash::HashMap;
use std::sync::Arc;

const MAX_FUNCTIONS: usize = 3;
/// A function with a smaller share is left out, unless it is the first.
const MIN_SHARE: f64 = 0.1;

/// Gives its functions to each of `findings` that has none yet, and keeps only the main ones of
/// all. Returns the summary of the scan with `filter`.
pub fn add(inputs: &Inputs, filter: &Filter, findings: &mut [Finding]) -> Result<ScanSummary> {
    let mut counter = FunctionCounter {
        counts: vec![HashMap::default(); findings.len()],
        findings,
        by_workload: HashMap::default(),
        lists: Vec::new(),
        context_lists: IdCache::default(),
        clock: None,
    };
    for (index, finding) in counter.findings.iter().enumerate() {
        let name = match &finding.harm {
            Harm::Neighbour { blocker, .. } => blocker,
            Harm::Throttled { .. } | Harm::CpuSpike { .. } | Harm::CpuShortage { .. } => {
                &finding.workload.name
            }
            Harm::Memory if finding.functions.is_empty() => &finding.workload.name,
            _ => continue,
        };
        let id = WorkloadId { name: name.clone(), ..finding.workload.clone() };
        let list = *counter.by_workload.entry(id).or_insert(counter.lists.len());
        counter.lists.resize(counter.by_workload.len(), Vec::new());
        counter.lists[list].push(index);
    }
    let new_counter = || FunctionCounter {
        counts: counter.counts.clone(),
        by_workload: counter.by_workload.clone(),
        lists: counter.lists.clone(),
        context_lists: IdCache::default(),
        ..counter
    };
    let (counter, summary) = scan_in_parallel(inputs, filter, new_counter)?;

    for (counts, finding) in counter.counts.into_iter().zip(findings) {
        let total: u64 = counts.values().sum();
        let to_share = |(name, count)| FunctionShare { name, share: count as f64 / total as f64 };
        let functions = &mut finding.functions;
        functions.extend(counts.into_iter().map(to_share));
        functions.sort_by(|a, b| b.share.total_cmp(&a.share).then_with(|| a.name.cmp(&b.name)));
        let large_count = functions.iter().filter(|function| function.share >= MIN_SHARE).count();
        functions.truncate(large_count.clamp(1, MAX_FUNCTIONS));
    }
    Ok(summary)
}

/// A [`Visitor`] that counts the samples of each finding by function.
struct FunctionCounter<'a> {
    findings: &'a [Finding],
    /// One for each finding.
    counts: Vec<HashMap<Arc<str>, u64>>,
    /// For each workload whose samples are wanted, a list of the findings that want them.
    by_workload: HashMap<WorkloadId, usize>,
    lists: Vec<Vec<usize>>,
    context_lists: IdCache<ContextId, Option<usize>>,
    clock: Option<EventId>,
}

impl JoinableVisitor for FunctionCounter<'_> {
    fn join(&mut self, later: Self, _: &[EventIndex]) {
        for (sums, counts) in self.counts.iter_mut().zip(later.counts) {
            for (name, count) in counts {
                *sums.entry(name).or_default() += count;
            }
        }
    }
}

impl Visitor for FunctionCounter<'_> {
    fn detail(&self, index: &SegmentIndex) -> Detail {
        let span = index.wall_span();
        let is_wanted =
            self.lists.iter().flatten().any(|&it| self.findings[it].span.overlaps(span));
        if is_wanted { Detail::Stacks } else { Detail::Tasks }
    }

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.context_lists.reset(segment);
        self.clock = segment.events().iter().find(|event| event.is_clock()).map(|event| event.id);
        Ok(())
    }

    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        let context = sample.encoded.context;
        let list = self.context_lists.get_or_insert_with(segment, context, || {
            let name = segment.workload_of(context)?;
            self.by_workload.get(&WorkloadId { host: segment.host().clone(), name }).copied()
        });
        let Some(list) = list.filter(|_| Some(sample.event) == self.clock) else { return Ok(()) };
        for &index in &self.lists[list] {
            let span = self.findings[index].span;
            if (span.from..=span.to).contains(&sample.wall_time) {
                let name = own_function(segment, sample.encoded.stack);
                *self.counts[index].entry(name).or_default() += sample.count;
            }
        }
        Ok(())
    }
}
