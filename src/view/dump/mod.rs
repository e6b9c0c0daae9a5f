//! The output of `nsrecord dump`: one line for each record.
//!
//! A [`TimedRecord`] has ids of its segment. `fields` looks those up, and gives the record's
//! [`Fields`]. JSON is those fields serialized, and `text` prints them as `name=value`.

mod fields;
mod text;

use super::times::rfc3339;
use super::{Zone, json};
use crate::model::MonotonicNs;
use crate::query::TimedRecord;
use crate::reader::Segment;
use fields::Fields;
use serde::Serialize;
use std::io::{self, Write};

/// One line of `dump --format jsonl`.
#[derive(Serialize)]
struct RecordJson<'a> {
    #[serde(rename = "type")]
    type_name: &'static str,
    time: String,
    monotonic_ns: MonotonicNs,
    #[serde(flatten)]
    fields: Fields<'a>,
}

/// Writes a record as one line of JSON.
pub fn write_json(out: &mut dyn Write, segment: &Segment, record: &TimedRecord) -> io::Result<()> {
    let fields = Fields::new(segment, record);
    let time = rfc3339(record.time.to_unix(record.wall_offset));
    let type_name = fields.type_name();
    json::write_line(out, &RecordJson { type_name, time, monotonic_ns: record.time, fields })
}

/// Writes a record as one line of text. A sample's stack follows, with a line for each frame.
pub fn write_text(
    out: &mut dyn Write,
    segment: &Segment,
    record: &TimedRecord,
    zone: &Zone,
) -> io::Result<()> {
    let time = zone.format(record.time.to_unix(record.wall_offset), "%F %T.%9f");
    text::write(out, &time, &Fields::new(segment, record))
}
