//! Thinning: writing a recording again with long steps of time, and with few stacks for each.
//!
//! The `collector` reads each source segment into one `part` for each step. The `output` has a few
//! stacks of each part drawn (`draw`), joins the parts to a `step`, and writes that as one chunk.
//! [`FileThinner`] does so for a store, and reads the result back before anything is removed.

mod collector;
mod draw;
mod output;
mod part;
mod step;

use crate::error::{Error, Result};
use crate::format::{SegmentId, SegmentRange};
use crate::query::{self, Filter, SampleRef, Visitor};
use crate::reader::{FrameView, Inputs, ScanSummary, Segment};
use crate::store::{ThinJob, Thinned, Thinner};
use collector::PartCollector;
use foldhash::HashMap;
use output::ThinnedOutput;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The [`Thinner`] of a store's files.
pub struct FileThinner;

/// Returns for each segment the longest run of consecutive whole segments that it is of.
fn source_ranges(inputs: &Inputs) -> HashMap<SegmentId, SegmentRange> {
    let mut runs: Vec<(SegmentRange, Vec<SegmentId>)> = Vec::new();
    for segment in inputs.segments() {
        let own = segment.sources();
        match runs.last_mut() {
            Some((run, ids))
                if own.last == run.last || own.first.0 == run.last.0.wrapping_add(1) =>
            {
                run.last = own.last;
                ids.push(segment.id);
            }
            _ => runs.push((own, vec![segment.id])),
        }
    }
    runs.into_iter().flat_map(|(run, ids)| ids.into_iter().map(move |id| (id, run))).collect()
}

/// Returns `inputs` as one thinned recording, with the summary of what it stands for.
fn thin(inputs: &Inputs, job: &ThinJob) -> Result<(Vec<u8>, ScanSummary)> {
    let seed = inputs.segments().next().map_or(0, |segment| segment.id.0);
    let output = ThinnedOutput::new(job.draws_per_step, seed);
    let mut collector = PartCollector::new(output, job.step, source_ranges(inputs));
    let summary = query::scan(inputs, &Filter::default(), &mut collector)?;
    Ok((collector.output.finish(), summary))
}

/// A [`Visitor`] that has everything decoded, and keeps nothing.
struct Verifier;

impl Visitor for Verifier {
    const WANTS_WAITS: bool = true;

    fn on_sample(&mut self, _: &Segment, _: &SampleRef<'_>) -> Result<()> {
        Ok(())
    }
}

/// Fails unless a reader finds the counts of `original` in `bytes`. Returns them.
fn verify(bytes: Vec<u8>, original: &ScanSummary) -> Result<Arc<Vec<u8>>> {
    let bytes = Arc::new(bytes);
    let mut inputs = Inputs::default();
    inputs.add_reader("the thinned file".into(), bytes.clone())?;
    let copy = query::scan(&inputs, &Filter::default(), &mut Verifier)?;
    let counts = |summary: &ScanSummary| (summary.samples(), summary.lost_samples());
    if !copy.damage.is_empty() || counts(&copy) != counts(original) {
        return Err(Error::new("the thinned copy does not read as the original does"));
    }
    Ok(bytes)
}

impl Thinner for FileThinner {
    fn thin(&self, job: &ThinJob) -> Result<Thinned> {
        let is_of_first_release = |path: &PathBuf| {
            let inputs = Inputs::open(std::slice::from_ref(path));
            inputs.is_ok_and(|inputs| inputs.segments().any(|it| it.is_of_first_release))
        };
        // Each file of the first release has its own time to go.
        let first_old = job.paths.iter().position(is_of_first_release);
        let file_count = first_old.unwrap_or(job.paths.len()).max(1);
        let mut inputs = Inputs::open(&job.paths[..file_count])?;
        inputs.set_frame_view(FrameView::Copying);
        let (bytes, summary) = thin(&inputs, job)?;
        if let Some(damage) = summary.damage.first() {
            return Err(Error::new(format!("{} is damaged", damage.file_name)));
        }
        let bytes = verify(bytes, &summary)?;
        Ok(Thinned { bytes, file_count, is_of_first_release: first_old == Some(0) })
    }

    fn stands_for(&self, thinned: &Path, source: &Path) -> bool {
        let open = |paths: &[&Path]| Inputs::open(&Vec::from_iter(paths.iter().map(PathBuf::from)));
        let (Ok(both), Ok(source)) = (open(&[thinned, source]), open(&[source])) else {
            return false;
        };
        let superseded = both.superseded_segments();
        source.segments().all(|segment| superseded.contains(&segment.id))
    }
}
