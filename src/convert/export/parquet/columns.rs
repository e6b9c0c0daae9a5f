//! The schema, and how a group of samples becomes its columns.

use crate::query::{Key, Segment, Value};
use foldhash::HashMap;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::data_type::{ByteArray, ByteArrayType, DataType, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use std::io::Write;

/// A sample, with ids of its segment.
#[derive(Clone, Copy)]
pub struct SampleRow {
    pub wall: i64,
    pub period: u64,
    pub event: u32,
    pub cpu: Option<u32>,
    pub context: u32,
    pub stack: u32,
}

/// `host` is a folder, and engines refuse a column that is in the files as well.
fn keys() -> impl Iterator<Item = Key> {
    Key::ALL.iter().copied().filter(|&key| key != Key::Host)
}

fn is_number(key: Key) -> bool {
    matches!(key, Key::Cpu | Key::Pid | Key::Tid)
}

pub fn writer<W: Write + Send>(out: W) -> Result<SerializedFileWriter<W>> {
    let column = |key: Key| {
        if is_number(key) {
            format!("optional int64 {};", key.name())
        } else {
            format!("optional binary {} (STRING);", key.name())
        }
    };
    // Spark reads no timestamp finer than microseconds.
    let schema = format!(
        "message sample {{
            required int64 time (TIMESTAMP(MICROS,true)); required int64 time_ns; required binary event (STRING); required int64 period;
            required group stack (LIST) {{ repeated group list {{ required binary element (STRING); }} }} {} }}",
        keys().map(column).collect::<String>()
    );
    let mut properties =
        WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()));
    for time in ["time", "time_ns"] {
        properties = properties
            .set_column_dictionary_enabled(time.into(), false)
            .set_column_encoding(time.into(), Encoding::DELTA_BINARY_PACKED);
    }
    SerializedFileWriter::new(
        out,
        parquet::schema::parser::parse_message_type(&schema)?.into(),
        properties.build().into(),
    )
}

struct Group<'a, W: Write + Send>(SerializedRowGroupWriter<'a, W>);

impl<W: Write + Send> Group<'_, W> {
    fn column<T: DataType>(
        &mut self,
        values: &[T::T],
        present: Option<&[i16]>,
        continues: Option<&[i16]>,
    ) -> Result<()> {
        let mut column = self
            .0
            .next_column()?
            .ok_or_else(|| ParquetError::General("the schema lacks a column".into()))?;
        column.typed::<T>().write_batch(values, present, continues)?;
        column.close()
    }

    fn optional<T: DataType>(&mut self, values: impl Iterator<Item = Option<T::T>>) -> Result<()> {
        let mut present = Vec::new();
        let values: Vec<T::T> =
            values.inspect(|value| present.push(value.is_some().into())).flatten().collect();
        self.column::<T>(&values, Some(&present), None)
    }
}

/// Works out the text of each id once.
fn cached(text: impl Fn(u32) -> Value) -> impl FnMut(u32) -> Option<ByteArray> {
    let mut known: HashMap<u32, Option<ByteArray>> = HashMap::default();
    move |id| known.entry(id).or_insert_with(|| text(id).map(|text| (*text).into())).clone()
}

pub fn write_group<W: Write + Send>(
    file: &mut SerializedFileWriter<W>,
    segment: &Segment,
    rows: &[SampleRow],
) -> Result<()> {
    let mut group = Group(file.next_row_group()?);
    let numbers = |number: fn(&SampleRow) -> i64| rows.iter().map(number).collect::<Vec<_>>();
    group.column::<Int64Type>(&numbers(|row| row.wall.div_euclid(1000)), None, None)?;
    group.column::<Int64Type>(&numbers(|row| row.wall), None, None)?;
    let events: Vec<ByteArray> = rows
        .iter()
        .map(|row| row.event)
        .filter_map(cached(|id| Some(segment.event_name(id))))
        .collect();
    group.column::<ByteArrayType>(&events, None, None)?;
    group.column::<Int64Type>(
        &numbers(|row| row.period.try_into().unwrap_or(i64::MAX)),
        None,
        None,
    )?;

    let (mut names, mut present, mut continues) = (Vec::new(), Vec::new(), Vec::new());
    let mut name_of = cached(|location| Some(segment.frame_name(location)));
    for row in rows {
        let before = names.len();
        names.extend(segment.frames(row.stack).filter_map(&mut name_of));
        let depth = names.len() - before;
        present.extend(std::iter::repeat_n(i16::from(depth > 0), depth.max(1)));
        continues.extend((0..depth.max(1)).map(|place| i16::from(place > 0)));
    }
    group.column::<ByteArrayType>(&names, Some(&present), Some(&continues))?;
    drop(names);

    for key in keys() {
        let number = |row: &SampleRow| match key {
            Key::Cpu => row.cpu,
            Key::Pid => segment.context(row.context).pid,
            _ => segment.context(row.context).tid(),
        };
        if is_number(key) {
            group.optional::<Int64Type>(rows.iter().map(|row| number(row).map(i64::from)))?;
        } else if key.is_of_code() {
            let text =
                cached(|location| key.of_sample(segment, segment.context(0), None, location));
            group.optional::<ByteArrayType>(
                rows.iter().map(|row| segment.leaf(row.stack)).map(text),
            )?;
        } else {
            let text = cached(|context| key.of_sample(segment, segment.context(context), None, 0));
            group.optional::<ByteArrayType>(rows.iter().map(|row| row.context).map(text))?;
        }
    }
    group.0.close().map(drop)
}
