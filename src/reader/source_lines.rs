//! The source lines and inlined functions of a segment's locations, as text.
//!
//! [`add_from_debug_files`] adds those that the recorder did not store.

use crate::format::records::{BinaryKind, SymbolError};
use crate::format::{BinaryId, Dictionary, Location, SourceFrame, SourceName};
use crate::symbols::{DebugDirs, demangle};
use crate::util::text;
use foldhash::HashMap;
use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

/// The name of an inlined function that the debug information does not name.
const UNNAMED_FUNCTION: &str = "[inlined]";

/// A place in the source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourcePosition {
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

impl SourcePosition {
    /// Returns `FILE:LINE`, if both are known.
    pub fn file_and_line(&self) -> Option<Arc<str>> {
        Some(format!("{}:{}", self.file.as_ref()?, self.line?).into())
    }
}

/// An inlined function, and the place in it that an address is at.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InlinedFrame {
    pub name: Arc<str>,
    pub position: SourcePosition,
}

/// All that debug information says of one location. Without any, it is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LocationSource {
    /// The innermost comes first.
    pub inlined: Vec<InlinedFrame>,
    /// The place in the function that holds them, which is the call of the outermost if any.
    pub outer: SourcePosition,
}

impl LocationSource {
    /// Returns the place of the instruction itself.
    pub fn innermost(&self) -> &SourcePosition {
        self.inlined.first().map_or(&self.outer, |frame| &frame.position)
    }
}

/// The text of the names in one [`Dictionary`], by the addresses of their bytes there.
#[derive(Default)]
pub struct SourceTextCache {
    functions: RefCell<HashMap<usize, Arc<str>>>,
    files: RefCell<HashMap<usize, Arc<str>>>,
}

impl SourceTextCache {
    /// Returns the source of a location.
    pub fn source_at(&self, dictionary: &Dictionary, location: Location) -> LocationSource {
        let frames = dictionary.sources.frames_at(location).unwrap_or_default();
        let Some((outer, inlined)) = frames.split_last() else { return LocationSource::default() };
        if has_changed(dictionary, location) {
            return LocationSource::default();
        }
        let position_of = |frame: &SourceFrame| SourcePosition {
            file: cached(&self.files, &frame.file, |path| text::from_bytes(path).into_owned()),
            line: (frame.line != 0).then_some(frame.line),
        };
        let inlined = inlined.iter().map(|frame| InlinedFrame {
            name: cached(&self.functions, &frame.function, demangle)
                .unwrap_or_else(|| UNNAMED_FUNCTION.into()),
            position: position_of(frame),
        });
        LocationSource { inlined: inlined.collect(), outer: position_of(outer) }
    }
}

fn cached(
    cache: &RefCell<HashMap<usize, Arc<str>>>,
    name: &Option<SourceName>,
    to_text: impl FnOnce(&[u8]) -> String,
) -> Option<Arc<str>> {
    let name = name.as_ref()?;
    let mut cache = cache.borrow_mut();
    Some(cache.entry(name.as_ptr().addr()).or_insert_with(|| to_text(name).into()).clone())
}

/// Returns whether other code may have run at a location, so that it must have no lines either.
fn has_changed(dictionary: &Dictionary, location: Location) -> bool {
    dictionary.function_at(location) == Err(SymbolError::CHANGED)
}

/// Adds the lines that `dictionary` lacks and that a file in `debug_dirs` has.
pub fn add_from_debug_files(dictionary: &mut Dictionary, debug_dirs: &DebugDirs) {
    #[derive(Default)]
    struct Missing {
        offsets: Vec<u64>,
        has_stored_lines: bool,
    }
    let mut missing_by_binary: HashMap<BinaryId, Missing> = HashMap::default();
    for &location in dictionary.locations.entries() {
        let missing = missing_by_binary.entry(location.binary).or_default();
        if dictionary.sources.has(location) {
            missing.has_stored_lines = true;
        } else if !has_changed(dictionary, location) {
            missing.offsets.push(location.offset);
        }
    }
    for (id, Missing { offsets, has_stored_lines }) in missing_by_binary {
        let Some(binary) = dictionary.binaries.get(id) else { continue };
        let Some(details) = dictionary.binary_details.get(&id) else { continue };
        // No other file knows more than the one that the recorder has read.
        let is_complete = has_stored_lines && dictionary.sources.error(id).is_none();
        if binary.kind != BinaryKind::FILE || is_complete || offsets.is_empty() {
            continue;
        }
        // Only an imported perf.data relies on the reader's own binaries.
        let local_path = (details.error == SymbolError::NO_BINARY)
            .then(|| Path::new(OsStr::from_bytes(&binary.path)));
        for source in debug_dirs.find_lines(details, local_path, &offsets) {
            dictionary.sources.add(id, source);
        }
    }
}
