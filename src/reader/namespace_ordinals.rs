//! [`NamespaceOrdinals`], the `#N` of each namespace in the inputs, whatever a query selects.
//!
//! In a host's first run, an ordinal follows from the recorder's own count. In a later run it
//! depends on all earlier segments of that host. Those are read for it when a query first shows or
//! tests a namespace of such a run, which most queries never do.

use super::Input;
use super::inode_reuse::InodeReuse;
use super::outline::{PartialDecoder, SegmentOutline};
use crate::error::{Result, ResultExt};
use crate::format::records::{NamespaceSetBlock, Record, SegmentHeader};
use crate::format::{Dictionary, RunId, Scanner};
use crate::model::{MonotonicNs, Namespace};
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use std::sync::{Arc, Mutex, PoisonError};

/// A segment, with the position of its file among the inputs.
struct SegmentInFile {
    input: usize,
    outline: SegmentOutline,
}

/// The segments of one host, and the ordinals in them once they have been read.
#[derive(Default)]
struct HostHistory {
    /// The runs are in the order of their starts, and so are the segments of each.
    runs: IndexMap<RunId, Vec<SegmentInFile>>,
    inode_reuse: Mutex<Option<InodeReuse>>,
}

/// The numbering of the namespaces in some inputs.
pub struct NamespaceOrdinals {
    files: Vec<Input>,
    hosts: HashMap<Arc<str>, HostHistory>,
}

impl NamespaceOrdinals {
    /// Creates it without reading any file.
    pub fn new(files: &[Input]) -> Self {
        let mut segments = Vec::new();
        for (input, file) in files.iter().enumerate() {
            let outlines = file.segments.iter().cloned();
            segments.extend(outlines.map(|outline| SegmentInFile { input, outline }));
        }
        segments.sort_by_key(|segment| segment.outline.span.from);
        let mut hosts: HashMap<Arc<str>, HostHistory> = HashMap::default();
        for segment in segments {
            if let Some(host) = segment.outline.host.clone() {
                let runs = &mut hosts.entry(host).or_default().runs;
                runs.entry(segment.outline.run).or_default().push(segment);
            }
        }
        Self { files: files.into(), hosts }
    }

    /// Returns whether it was made of all the runs that `files` have.
    #[cfg(feature = "top")]
    pub fn has_runs_of(&self, files: &[Input]) -> bool {
        files.iter().flat_map(|file| file.segments.iter()).all(|segment| {
            let Some(host) = &segment.host else { return true };
            self.hosts.get(host).is_some_and(|history| history.runs.contains_key(&segment.run))
        })
    }

    /// Returns the ordinal of each namespace in the definitions of a segment that ends at `end`.
    pub fn of_segment(
        &self,
        header: &SegmentHeader,
        dictionary: &Dictionary,
        end: MonotonicNs,
    ) -> HashMap<Namespace, u32> {
        // Without its header, nothing ties a segment to others.
        let history = self.hosts.get(header.host.as_str()).filter(|_| !header.is_missing());
        match history {
            Some(history) if history.runs.get_index_of(&header.run) != Some(0) => {
                let mut reuse = history.inode_reuse.lock().unwrap_or_else(PoisonError::into_inner);
                let reuse = reuse.get_or_insert_with(|| self.read_history(history));
                number_namespaces(reuse, header, dictionary, end)
            }
            _ => number_namespaces(&mut InodeReuse::default(), header, dictionary, end),
        }
    }

    /// Numbers the namespaces in all segments of a host.
    fn read_history(&self, history: &HostHistory) -> InodeReuse {
        let mut reuse = InodeReuse::default();
        let mut decoder = PartialDecoder::default();
        for segment in history.runs.values().flatten() {
            // A scan that needs the samples of such a file fails with the same error.
            self.read_segment(segment, &mut decoder, &mut reuse)
                .ok_or_debug("cannot number the namespaces of a segment");
        }
        reuse
    }

    fn read_segment(
        &self,
        segment: &SegmentInFile,
        decoder: &mut PartialDecoder,
        reuse: &mut InodeReuse,
    ) -> Result<()> {
        let Some(file) = self.files[segment.input].open()? else { return Ok(()) };
        let mut scanner = Scanner::within(&*file, segment.outline.bytes.clone());
        let Some(index) = scanner.next_segment()? else { return Ok(()) };
        let kinds = [SegmentHeader::KIND, NamespaceSetBlock::KIND];
        let dictionary = decoder.decode(&*file, index.chunks(), &kinds)?;
        if let Some(header) = &dictionary.header {
            number_namespaces(reuse, header, &dictionary, index.last().span.to);
        }
        Ok(())
    }
}

/// Passes the namespaces of a segment to `reuse`, oldest first, and returns their ordinals.
fn number_namespaces(
    reuse: &mut InodeReuse,
    header: &SegmentHeader,
    dictionary: &Dictionary,
    end: MonotonicNs,
) -> HashMap<Namespace, u32> {
    let members = dictionary.namespace_sets.entries().iter().flat_map(|set| &set.members);
    let mut oldest_first = Vec::from_iter(members.collect::<HashSet<&Namespace>>());
    oldest_first.sort_unstable_by_key(|namespace| (namespace.generation, namespace.found_since));
    let with_ordinal = |namespace: &Namespace| (*namespace, reuse.ordinal(header, namespace, end));
    oldest_first.into_iter().map(with_ordinal).collect()
}
