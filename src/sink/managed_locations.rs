//! Giving managed frames their locations, and defining their functions and lines.
//!
//! Their names are known from the start, so unlike native frames they need no worker.

use crate::format::records::{BinaryKind, LineError, RuntimeCode};
use crate::format::{
    BinaryId, BinaryKey, Encoder, Function, Location, LocationId, OffsetSource, SourceFrame,
    managed,
};
use crate::model::{Language, ManagedFrame, ManagedFunction, MissingFrames};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;

/// The managed functions that one segment has.
#[derive(Default)]
pub struct ManagedLocations {
    /// Their numbers, which count from 1 across all languages.
    numbers: HashMap<(Language, Arc<ManagedFunction>), u64>,
    runtime_code: HashSet<BinaryId>,
    /// What the current stack is the first to use.
    new_functions: Vec<Function>,
    new_sources: Vec<OffsetSource>,
}

fn binary(encoder: &mut Encoder, language: Language) -> BinaryId {
    let path = language.binary_path().as_bytes();
    encoder.binary(BinaryKey::Managed(language), BinaryKind::MANAGED, path)
}

impl ManagedLocations {
    /// Returns the location of a frame. [`Self::define_new`] must follow the last of a stack.
    pub fn location(
        &mut self,
        encoder: &mut Encoder,
        language: Language,
        frame: &ManagedFrame,
    ) -> LocationId {
        let unused_number = self.numbers.len() as u64 + 1;
        let key = (language, frame.function.clone());
        let number = *self.numbers.entry(key).or_insert(unused_number);
        if number == unused_number {
            self.new_functions.push(managed::function(number, &frame.function.name));
        }
        let offset = managed::frame_offset(number, frame.line);
        let location = Location { binary: binary(encoder, language), offset };
        encoder.location(location, || {
            if let Some(file) = &frame.function.file {
                let source =
                    SourceFrame { function: None, file: Some(file.clone()), line: frame.line };
                self.new_sources.push(OffsetSource { offset, frames: [source].into() });
            }
        })
    }

    /// Defines the functions and lines that [`Self::location`] has met for the first time.
    pub fn define_new(&mut self, encoder: &mut Encoder, language: Language) {
        if !self.new_functions.is_empty() {
            let binary = binary(encoder, language);
            encoder.define_functions(binary, std::mem::take(&mut self.new_functions));
        }
        if !self.new_sources.is_empty() {
            let binary = binary(encoder, language);
            encoder.define_lines(binary, &std::mem::take(&mut self.new_sources), LineError::NONE);
        }
    }

    /// Returns the location that says why a stack lacks its managed frames.
    pub fn missing_location(encoder: &mut Encoder, missing: MissingFrames) -> LocationId {
        let binary = binary(encoder, missing.language);
        encoder.location(Location { binary, offset: managed::missing_offset(missing) }, || ())
    }

    /// Records that managed frames stand for the code of a binary.
    pub fn mark_runtime_code(&mut self, encoder: &mut Encoder, binary: BinaryId) {
        if self.runtime_code.insert(binary) {
            encoder.define(&RuntimeCode { binary });
        }
    }
}
