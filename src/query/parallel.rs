//! [`scan_in_parallel`], which reads parts of the inputs on all cores and joins the results in order.

use super::scan::{PartialScan, Scan};
use super::{Filter, Visitor};
use crate::error::Result;
use crate::reader::{EventIndex, Inputs, PlannedSegment, ScanSummary};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Each thread holds one segment's definitions, so more of them would cost much memory.
const MAX_THREADS: usize = 32;
/// Parts differ in their costs. With this many for each thread, all threads end at about one time.
const PARTS_PER_THREAD: u64 = 4;
/// A smaller part is not worth joining.
const MIN_PART_BYTES: u64 = 2 << 20;

/// A [`Visitor`] of which several can each read a part of the inputs.
pub trait JoinableVisitor: Visitor + Send {
    /// Adds what another has found in later segments. `events` has the index here for each
    /// [`EventIndex`] there.
    fn join(&mut self, later: Self, events: &[EventIndex]);
}

/// Returns consecutive parts of `plan` that each have at least `min_bytes`, but for the last.
fn split(plan: &[PlannedSegment], min_bytes: u64) -> Vec<&[PlannedSegment]> {
    let mut bytes = 0;
    let ends_part = |segment: &PlannedSegment| {
        bytes += segment.size();
        bytes >= min_bytes && std::mem::take(&mut bytes) > 0
    };
    plan.split_inclusive(ends_part).collect()
}

/// Does what [`scan`](super::scan()) does, with visitors from `new_visitor`, and returns their sum.
pub fn scan_in_parallel<V: JoinableVisitor>(
    inputs: &Inputs,
    filter: &Filter,
    new_visitor: impl Fn() -> V + Sync,
) -> Result<(V, ScanSummary)> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    scan_in_parts(inputs, filter, new_visitor, threads, MIN_PART_BYTES)
}

pub(super) fn scan_in_parts<V: JoinableVisitor>(
    inputs: &Inputs,
    filter: &Filter,
    new_visitor: impl Fn() -> V + Sync,
    threads: usize,
    min_part_bytes: u64,
) -> Result<(V, ScanSummary)> {
    let mut scan = Scan::for_visitor::<V>(inputs, filter);
    let plan = scan.plan()?;
    let progress = inputs.start_progress(&plan);
    let total_bytes: u64 = plan.iter().map(PlannedSegment::size).sum();
    let parts = split(&plan, min_part_bytes.max(total_bytes / (threads as u64 * PARTS_PER_THREAD)));
    let mut sum = new_visitor();
    if threads == 1 || parts.len() <= 1 {
        scan.read_segments(&plan, &mut sum, &progress)?;
        return Ok((sum, scan.finish()));
    }

    let next_part = AtomicUsize::new(0);
    let read_part = |part: &[PlannedSegment]| -> Result<(V, PartialScan<'_>)> {
        let mut scan = Scan::for_visitor::<V>(inputs, filter);
        let mut visitor = new_visitor();
        scan.read_segments(part, &mut visitor, &progress)?;
        Ok((visitor, scan.into_partial()))
    };
    std::thread::scope(|scope| -> Result<()> {
        let (sender, results) = crossbeam_channel::bounded(0);
        for _ in 0..threads.min(parts.len()) {
            let (sender, next_part, parts, read_part) =
                (sender.clone(), &next_part, &parts, &read_part);
            scope.spawn(move || {
                loop {
                    let index = next_part.fetch_add(1, Relaxed);
                    let Some(part) = parts.get(index) else { return };
                    if sender.send((index, read_part(part))).is_err() {
                        return;
                    }
                }
            });
        }
        drop(sender);
        let mut waiting = BTreeMap::new();
        let mut joined_count = 0;
        for (index, result) in results {
            waiting.insert(index, result?);
            while let Some((visitor, partial)) = waiting.remove(&joined_count) {
                sum.join(visitor, &scan.join(partial));
                joined_count += 1;
            }
        }
        Ok(())
    })?;
    Ok((sum, scan.finish()))
}
