//! A second decoder of recordings, written from `docs/format.md` alone.
//!
//! It proves that the page is enough to read what nsrecord writes, so it must share no code with
//! the library. It is stricter than a reader may be: it panics on damage, on an unknown kind of
//! record and on bytes that the page does not explain.
//!
//! [`decode`] returns records as JSON, with the field names of `nsrecord dump --format jsonl`, and
//! [`assert_matches_dump`] compares the two.

mod chunks;
mod compare;
mod definitions;
mod input;
mod observations;
mod source_lines;
mod timeline;

pub use compare::assert_matches_dump;

use definitions::Definitions;
use input::Input;
use serde_json::Value;
use std::collections::BTreeSet;

/// The kinds of record that the page lists.
pub const ALL_RECORD_KINDS: [u64; 17] =
    [2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 32, 34, 36, 38];

/// The contents of a recording.
#[derive(Default)]
pub struct Contents {
    /// The types of `dump`, and also `event`, `container` and `binary`. Times are nanoseconds.
    pub records: Vec<Value>,
    /// The kinds of record that the file has, by their numbers on the page.
    pub record_kinds: BTreeSet<u64>,
}

impl Contents {
    /// Returns the records whose `type` is `name`.
    pub fn of_type(&self, name: &str) -> Vec<&Value> {
        self.records.iter().filter(|record| record["type"] == name).collect()
    }
}

/// Decodes an undamaged recording.
pub fn decode(file: &[u8]) -> Contents {
    let mut contents = Contents::default();
    for mut segment in chunks::segments(file) {
        // A name can come later than the samples that need it, so all definitions go first.
        segment.chunks.sort_by_key(|chunk| chunk.kind);
        let mut definitions = Definitions::default();
        for chunk in &segment.chunks {
            let mut payload = Input::new(&chunk.payload);
            while !payload.is_empty() {
                let kind = payload.varint();
                let mut body = payload.sized();
                if chunk.kind == chunks::DEFINITIONS {
                    definitions.decode(kind, &mut body);
                } else {
                    contents.records.extend(timeline::decode(kind, &mut body, chunk, &definitions));
                }
                assert!(body.is_empty(), "a record of kind {kind} has more than the page says");
                contents.record_kinds.insert(kind);
            }
        }
        contents.records.extend(definitions.records(segment.id));
    }
    contents
}
