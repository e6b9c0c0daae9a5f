//! The output of `nsrecord dump`: one line for each record.
//!
//! A [`TimedRecord`] has ids of its segment. `fields` looks those up, and gives the record's
//! [`Fields`]. JSON is those fields serialized, and `text` prints them as `name=value`.

mod fields;
mod text;

use super::losses::known_name;
use super::times::rfc3339;
use super::{Zone, json};
use crate::model::MonotonicNs;
use crate::query::{Record, TimedRecord};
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
    /// It is there only if the records of several hosts are mixed.
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<Option<&'a str>>,
    #[serde(flatten)]
    fields: Fields<'a>,
}

/// Returns the host that a record's line must name, if `with_host`. A segment's has it anyway.
fn host_field<'a>(
    segment: &'a Segment,
    record: &TimedRecord,
    with_host: bool,
) -> Option<Option<&'a str>> {
    (with_host && !matches!(record.record, Record::Segment)).then(|| known_name(segment.host()))
}

/// Writes a record as one line of JSON.
pub fn write_json(
    out: &mut dyn Write,
    segment: &Segment,
    record: &TimedRecord,
    with_host: bool,
) -> io::Result<()> {
    let fields = Fields::new(segment, record);
    let line = RecordJson {
        type_name: fields.type_name(),
        time: rfc3339(record.time.to_unix(record.wall_offset)),
        monotonic_ns: record.time,
        host: host_field(segment, record, with_host),
        fields,
    };
    json::write_line(out, &line)
}

/// Writes a record as one line of text. A sample's stack follows, with a line for each frame.
pub fn write_text(
    out: &mut dyn Write,
    segment: &Segment,
    record: &TimedRecord,
    with_host: bool,
    zone: &Zone,
) -> io::Result<()> {
    let time = zone.format(record.time.to_unix(record.wall_offset), "%F %T.%9f");
    text::write(out, &time, &Fields::new(segment, record), host_field(segment, record, with_host))
}
