//! [`CodeCopier`], which copies stacks with their binaries, functions and lines into a new segment.
//!
//! Binaries that look alike become one, so that the stacks of many segments share their frames. But
//! a path without a build id, or JIT code, can have other functions at the same offsets later on. So
//! each location goes to a [`BinaryVersion`] that says the same about it as its own segment does,
//! and a further version is defined where none does. No location gains a name or changes it.

use crate::format::records::{
    BinaryDetails, BinaryKind, LineError, LoadSegment, RuntimeCode, SymbolError,
};
use crate::format::{
    BinaryId, BinaryKey, Encoder, Function, Location, LocationId, OffsetSource, SourceFrame,
    StackId, UnnamedCode,
};
use crate::model::{Pid, StackEnd};
use crate::reader::{IdCache, Segment};
use foldhash::HashMap;
use foldhash::fast::FixedState;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

/// How many of a binary's latest versions are tried for a location.
const MAX_TRIED_VERSIONS: usize = 4;

/// All that a segment says about a binary, but for its functions and lines.
#[derive(Clone, PartialEq, Eq, Hash)]
struct BinaryDescription {
    kind: BinaryKind,
    path: Vec<u8>,
    build_id: Vec<u8>,
    loads: Vec<LoadSegment>,
    /// Why its locations without a name have none.
    error: SymbolError,
    line_error: Option<LineError>,
    has_late_names: bool,
    is_runtime_code: bool,
    jit_process: Option<Pid>,
}

impl BinaryDescription {
    fn of(source: &Segment, id: BinaryId) -> Option<Self> {
        let dictionary = source.dictionary();
        let binary = source.binary(id)?;
        let details = dictionary.binary_details.get(&id).cloned().unwrap_or_default();
        Some(Self {
            kind: binary.kind,
            path: binary.path.clone(),
            build_id: details.build_id,
            loads: details.loads,
            error: details.error,
            line_error: dictionary.sources.error(id),
            has_late_names: details.has_late_names,
            is_runtime_code: dictionary.runtime_code.contains(&id),
            jit_process: dictionary.unnamed.process(id),
        })
    }
}

/// What a range of a binary is known to be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CodeKind {
    Function {
        name_hash: u64,
    },
    UnnamedFunction,
    /// One offset that is in no known function.
    Unknown,
}

/// A range of a binary, by its start.
#[derive(Clone, Copy, PartialEq, Eq)]
struct CodeRange {
    end: u64,
    kind: CodeKind,
}

/// One binary of the copy. Its ranges do not overlap.
#[derive(Default)]
struct BinaryVersion {
    id: BinaryId,
    ranges: BTreeMap<u64, CodeRange>,
    /// The hash of the source frames of each offset that is a location.
    line_hashes: HashMap<u64, u64>,
}

impl BinaryVersion {
    /// Returns whether it has exactly this range, or nothing that overlaps it.
    fn agrees_with(&self, start: u64, range: CodeRange) -> bool {
        match self.ranges.range(..range.end).next_back() {
            Some((&known_start, &known)) if known.end > start => {
                (known_start, known) == (start, range)
            }
            _ => true,
        }
    }
}

/// The definitions of one binary that wait for the next seal.
#[derive(Default)]
struct Pending {
    functions: Vec<Function>,
    unnamed: Vec<Range<u64>>,
    lines: Vec<OffsetSource>,
}

/// The copier of the stacks of one new segment.
#[derive(Default)]
pub struct CodeCopier {
    /// Each description, with its versions.
    binaries: Vec<(BinaryDescription, Vec<BinaryVersion>)>,
    binary_indices: HashMap<BinaryDescription, usize>,
    version_count: u64,
    pending: BTreeMap<BinaryId, Pending>,

    // The rest is valid for the current source only.
    /// The position in `binaries`, by the binary and the reason of a location that has no name.
    source_binaries: HashMap<(BinaryId, Option<SymbolError>), Option<usize>>,
    locations: IdCache<LocationId, LocationId>,
    stacks: IdCache<StackId, StackId>,
}

impl CodeCopier {
    /// Makes `source` the segment that all further calls pass.
    pub fn begin_source(&mut self, source: &Segment) {
        self.source_binaries.clear();
        self.locations.reset(source);
        self.stacks.reset(source);
    }

    /// Copies a stack as it is stored, with both its native and its managed frames.
    pub fn stack(&mut self, source: &Segment, id: StackId, encoder: &mut Encoder) -> StackId {
        let dictionary = source.dictionary();
        let mut new = Vec::new();
        let mut current = id;
        let mut copy = loop {
            let Some(node) = dictionary.stored_stack(current) else {
                let cause =
                    new.last().and_then(|(outermost, _)| dictionary.truncations.get(outermost));
                break match cause {
                    Some(&cause) => StackId::outside(StackEnd::Truncated(cause)),
                    // A stack that damage has taken becomes one whose frames are missing.
                    None => current.min(StackId::LAST_EMPTY),
                };
            };
            if let Some(copy) = self.stacks.get(source, current) {
                break copy;
            }
            new.push((current, node.location));
            current = node.caller;
        };
        for (stack, location) in new.into_iter().rev() {
            let location = self.locations.get(source, location).unwrap_or_else(|| {
                let copy = self.copy_location(source, location, encoder);
                self.locations.insert(source, location, copy);
                copy
            });
            copy = encoder.stack(copy, location);
            self.stacks.insert(source, stack, copy);
        }
        copy
    }

    /// Copies a binary, for a mapping of it.
    pub fn binary(&mut self, source: &Segment, id: BinaryId, encoder: &mut Encoder) -> BinaryId {
        let Some(index) = self.describe(source, id, None) else { return BinaryId::UNKNOWN };
        if self.binaries[index].1.is_empty() {
            self.add_version(index, encoder);
        }
        self.binaries[index].1[0].id
    }

    /// Defines the functions and lines of the locations that have been copied since the last call.
    pub fn define_pending(&mut self, encoder: &mut Encoder) {
        for (binary, mut pending) in std::mem::take(&mut self.pending) {
            encoder.define_functions(binary, pending.functions);
            pending.unnamed.sort_unstable_by_key(|range| range.start);
            encoder.define_unnamed_functions(binary, pending.unnamed);
            if !pending.lines.is_empty() {
                pending.lines.sort_unstable_by_key(|source| source.offset);
                encoder.define_lines(binary, &pending.lines, LineError::NONE);
            }
        }
    }

    fn copy_location(
        &mut self,
        source: &Segment,
        id: LocationId,
        encoder: &mut Encoder,
    ) -> LocationId {
        let Some(location) = source.location(id) else { return LocationId::UNKNOWN };
        let offset = location.offset;
        let dictionary = source.dictionary();
        let function = source.function_index(id).map(|index| dictionary.functions.get(index));
        let Some(index) = self.describe(source, location.binary, function.err()) else {
            return encoder.location(Location { binary: BinaryId::UNKNOWN, offset }, || {});
        };

        let hasher = FixedState::default();
        let (start, size, kind) = match (function, dictionary.unnamed.find(location)) {
            (Ok(Function { start, size, name }), _) => {
                (*start, *size, CodeKind::Function { name_hash: hasher.hash_one(name) })
            }
            (Err(_), Some(UnnamedCode::Function { start, size })) => {
                (start, size, CodeKind::UnnamedFunction)
            }
            (Err(_), _) => (offset, 1, CodeKind::Unknown),
        };
        let range = CodeRange { end: start.saturating_add(size), kind };
        let frames: Option<Vec<SourceFrame>> = dictionary.sources.frames_at(location);
        let line_hash = hasher.hash_one(&frames);

        let versions = &self.binaries[index].1;
        let agreeing = (0..versions.len()).rev().take(MAX_TRIED_VERSIONS).find(|&position| {
            let version = &versions[position];
            version.agrees_with(start, range)
                && version.line_hashes.get(&offset).is_none_or(|&known| known == line_hash)
        });
        let position = agreeing.unwrap_or_else(|| self.add_version(index, encoder));
        let version = &mut self.binaries[index].1[position];
        if version.line_hashes.insert(offset, line_hash).is_none() {
            let pending = self.pending.entry(version.id).or_default();
            pending
                .lines
                .extend(frames.map(|frames| OffsetSource { offset, frames: frames.into() }));
            if version.ranges.insert(start, range).is_none() {
                pending.functions.extend(function.ok().cloned());
                pending
                    .unnamed
                    .extend((kind == CodeKind::UnnamedFunction).then_some(start..range.end));
            }
        }
        encoder.location(Location { binary: version.id, offset }, || {})
    }

    /// Returns the position in `binaries` for a binary's locations that lack a name for `error`, or
    /// for those that have one.
    fn describe(
        &mut self,
        source: &Segment,
        id: BinaryId,
        error: Option<SymbolError>,
    ) -> Option<usize> {
        *self.source_binaries.entry((id, error)).or_insert_with(|| {
            let mut description = BinaryDescription::of(source, id)?;
            description.error = error.unwrap_or(description.error);
            Some(*self.binary_indices.entry(description).or_insert_with_key(|description| {
                self.binaries.push((description.clone(), Vec::new()));
                self.binaries.len() - 1
            }))
        })
    }

    /// Defines a further version of the binary at `index`, and returns its position among them.
    fn add_version(&mut self, index: usize, encoder: &mut Encoder) -> usize {
        let (description, versions) = &mut self.binaries[index];
        self.version_count += 1;
        let key = BinaryKey::Image { path_hash: 0, content_hash: self.version_count };
        let id = encoder.binary(key, description.kind, &description.path);
        encoder.define(&BinaryDetails {
            binary: id,
            build_id: description.build_id.clone(),
            loads: description.loads.clone(),
            error: description.error,
            has_late_names: description.has_late_names,
        });
        if description.is_runtime_code {
            encoder.define(&RuntimeCode { binary: id });
        }
        if let Some(pid) = description.jit_process {
            encoder.define_jit_process(id, pid);
        }
        if let Some(error) = description.line_error {
            encoder.define_lines(id, &[], error);
        }
        versions.push(BinaryVersion { id, ..BinaryVersion::default() });
        versions.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_takes_no_range_that_would_rename_a_part_of_another() {
        let function = |end, name_hash| CodeRange { end, kind: CodeKind::Function { name_hash } };
        let unknown = |end| CodeRange { end, kind: CodeKind::Unknown };
        let ranges = BTreeMap::from([(10, function(20, 1)), (25, unknown(26))]);
        let version = BinaryVersion { ranges, ..BinaryVersion::default() };
        assert!(version.agrees_with(10, function(20, 1)));
        assert!(version.agrees_with(20, function(25, 2)));
        assert!(!version.agrees_with(10, function(20, 2)));
        assert!(!version.agrees_with(20, function(30, 2)));
        assert!(!version.agrees_with(19, unknown(20)));
    }
}
