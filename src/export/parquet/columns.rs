//! The Parquet schema, and how [`SampleRow`]s become the columns of one row group.
//!
//! Parquet stores only the values that are present. For each row, or each element of a list, a
//! *definition level* of 1 says that there is a value, and a *repetition level* of 1 says that it
//! continues the list of the one before.

use super::Table;
use crate::format::{ContextId, StackId, WAITS_EVENT};
use crate::model::{CpuId, EventId, UnixNs};
use crate::query::{Key, KeyValue};
use crate::reader::{Idleness, Segment, TaskOrCgroup, WaitPlace, own_frame};
use foldhash::HashMap;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;
use std::hash::Hash;
use std::io::Write;

/// The columns before those of the keys. There are two times, because Spark reads no timestamp that
/// is finer than microseconds.
const FIXED_COLUMNS: &str = "
    required int64 time (TIMESTAMP(MICROS,true));
    required int64 time_ns;
    required binary event (STRING);
    required int64 period;
    required group stack (LIST) { repeated group list { required binary element (STRING); } }
";

/// A sample that waits to be written, with ids of its segment.
pub struct SampleRow {
    pub time: UnixNs,
    pub period: u64,
    pub event: EventId,
    pub cpu: Option<CpuId>,
    pub context: ContextId,
    pub stack: StackId,
    /// How many samples it stands for.
    pub count: u64,
    /// A tracepoint's raw data.
    pub payload: Box<[u8]>,
}

/// The set of columns of a directory. Query engines want all of its files to have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schema {
    /// That of the first release.
    First,
    /// It adds the [`LATER_KEYS`], a tracepoint's `fields` and the count of `samples`.
    Second,
}

const LATER_KEYS: [Key; 3] = [Key::SrcFile, Key::SrcLine, Key::Parent];

/// Returns the keys that have a column. The host is in the name of the directory, and query engines
/// refuse a column that is in both places.
fn column_keys(table: Table, schema: Schema) -> impl Iterator<Item = Key> {
    let fits =
        move |key: Key| if table == Table::Waits { key != Key::Cpu } else { !key.is_wait_key() };
    Key::ALL
        .iter()
        .copied()
        .filter(move |&key| key != Key::Host && key != Key::Field && fits(key))
        .filter(move |key| schema == Schema::Second || !LATER_KEYS.contains(key))
}

/// Starts a Parquet file with the schema of samples or of waits.
pub fn file_writer<W: Write + Send>(
    out: W,
    table: Table,
    schema: Schema,
) -> Result<SerializedFileWriter<W>> {
    let mut columns = String::from(FIXED_COLUMNS);
    for key in column_keys(table, schema) {
        columns += &match key {
            Key::Cpu | Key::Pid | Key::Tid => format!("optional int64 {};", key.name()),
            _ => format!("optional binary {} (STRING);", key.name()),
        };
    }
    if table == Table::Waits {
        columns += "optional double seconds; optional boolean idle;";
    }
    if schema == Schema::Second {
        columns += "optional binary fields (STRING); required int64 samples;";
    }
    new_file_writer(out, &format!("message sample {{ {columns} }}"))
}

/// Starts a Parquet file with `schema`, which has the columns `time` and `time_ns`.
pub fn new_file_writer<W: Write + Send>(out: W, schema: &str) -> Result<SerializedFileWriter<W>> {
    let schema = parse_message_type(schema)?;

    let mut properties =
        WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()));
    // Times rise and do not repeat, so their differences are small and a dictionary is of no use.
    for time_column in ["time", "time_ns"] {
        properties = properties
            .set_column_dictionary_enabled(time_column.into(), false)
            .set_column_encoding(time_column.into(), Encoding::DELTA_BINARY_PACKED);
    }
    SerializedFileWriter::new(out, schema.into(), properties.build().into())
}

/// Appends `rows`, which are samples of `segment`, to `file` as one row group.
pub fn write_row_group<W: Write + Send>(
    file: &mut SerializedFileWriter<W>,
    segment: &Segment,
    rows: &[SampleRow],
    table: Table,
    schema: Schema,
) -> Result<()> {
    let mut group = RowGroup::new(file, segment, rows)?;
    group.write_required_numbers(|row| row.time.0.div_euclid(1000))?;
    group.write_required_numbers(|row| row.time.0)?;
    group.write_events()?;
    group.write_required_numbers(|row| row.period.try_into().unwrap_or(i64::MAX))?;
    group.write_stacks()?;
    for key in column_keys(table, schema) {
        group.write_key(key)?;
    }
    if table == Table::Waits {
        group.write_optional::<DoubleType>(rows.iter().map(|row| Some(row.period as f64 / 1e9)))?;
        let mut places = HashMap::default();
        group.write_optional::<BoolType>(rows.iter().map(|row| {
            let place =
                places.entry(row.stack).or_insert_with(|| WaitPlace::of(segment, row.stack));
            Some(place.idleness(segment.wait(row.context)?) != Idleness::Busy)
        }))?;
    }
    if schema == Schema::Second {
        group.write_optional::<ByteArrayType>(rows.iter().map(|row| {
            let fields = segment.tracepoint_fields(row.event, &row.payload)?;
            Some(serde_json::to_vec(&fields).ok()?.into())
        }))?;
        group.write_required_numbers(|row| row.count.try_into().unwrap_or(i64::MAX))?;
    }
    group.close()
}

/// A row group that is being written. Each `write_` method adds the next column of the schema.
pub struct RowGroup<'a, W: Write + Send, R> {
    writer: SerializedRowGroupWriter<'a, W>,
    segment: &'a Segment,
    rows: &'a [R],
}

impl<W: Write + Send> RowGroup<'_, W, SampleRow> {
    fn write_events(&mut self) -> Result<()> {
        let name_of = cached(|event| Some(self.segment.event_name(event)));
        let names: Vec<ByteArray> =
            self.rows.iter().map(|row| row.event).filter_map(name_of).collect();
        self.write_column::<ByteArrayType>(&names, None, None)
    }

    /// Writes each stack as a list of names, innermost first.
    fn write_stacks(&mut self) -> Result<()> {
        let segment = self.segment;
        let mut name_of = cached(|location| Some(segment.frame_name(location)));
        let mut names = Vec::new();
        let mut def_levels = Vec::new();
        let mut rep_levels = Vec::new();
        for row in self.rows {
            let first_name = names.len();
            names.extend(segment.frames(row.stack).filter_map(&mut name_of));
            let depth = names.len() - first_name;
            // An empty list has one pair of levels too.
            def_levels.push(i16::from(depth > 0));
            rep_levels.push(0);
            for _ in 1..depth {
                def_levels.push(1);
                rep_levels.push(1);
            }
        }
        self.write_column::<ByteArrayType>(&names, Some(&def_levels), Some(&rep_levels))
    }

    fn write_key(&mut self, key: Key) -> Result<()> {
        let segment = self.segment;
        let rows = self.rows.iter();
        let tasks = self.rows.iter().map(|row| segment.context(row.context));
        match key {
            Key::Cpu => self.write_optional::<Int64Type>(rows.map(|row| Some(row.cpu?.0.into()))),
            Key::Pid => {
                self.write_optional::<Int64Type>(tasks.map(|task| Some(task.pid?.0.into())))
            }
            Key::Tid => {
                self.write_optional::<Int64Type>(tasks.map(|task| Some(task.tid()?.0.into())))
            }
            _ if key.is_frame_key() => {
                let leaf_of = |row: &SampleRow| match row.event {
                    WAITS_EVENT => own_frame(segment, row.stack),
                    _ => segment.leaf(row.stack),
                };
                self.write_texts(leaf_of, |location| key.frame_value(segment, location))
            }
            _ => self.write_texts(
                |row| row.context,
                |context| key.task_value(segment, TaskOrCgroup::Task(segment.context(context))),
            ),
        }
    }
}

impl<'a, W: Write + Send, R> RowGroup<'a, W, R> {
    /// Starts the next row group of `file`, for `rows` of `segment`.
    pub fn new(
        file: &'a mut SerializedFileWriter<W>,
        segment: &'a Segment,
        rows: &'a [R],
    ) -> Result<Self> {
        Ok(Self { writer: file.next_row_group()?, segment, rows })
    }

    /// Ends it, after its last column.
    pub fn close(self) -> Result<()> {
        self.writer.close().map(drop)
    }

    /// Writes a column that has a number for each row.
    pub fn write_required_numbers(&mut self, number: impl Fn(&R) -> i64) -> Result<()> {
        let values: Vec<i64> = self.rows.iter().map(number).collect();
        self.write_column::<Int64Type>(&values, None, None)
    }

    /// Writes a column of optional strings. `text_of` is called once for each distinct id.
    pub fn write_texts<I: Copy + Eq + Hash>(
        &mut self,
        id_of: impl Fn(&R) -> I,
        text_of: impl Fn(I) -> KeyValue,
    ) -> Result<()> {
        self.write_optional::<ByteArrayType>(self.rows.iter().map(id_of).map(cached(text_of)))
    }

    /// Writes a column that has one optional value for each row.
    pub fn write_optional<T: DataType>(
        &mut self,
        values: impl Iterator<Item = Option<T::T>>,
    ) -> Result<()> {
        let mut present_values = Vec::new();
        let mut def_levels = Vec::new();
        for value in values {
            def_levels.push(i16::from(value.is_some()));
            present_values.extend(value);
        }
        self.write_column::<T>(&present_values, Some(&def_levels), None)
    }

    fn write_column<T: DataType>(
        &mut self,
        values: &[T::T],
        def_levels: Option<&[i16]>,
        rep_levels: Option<&[i16]>,
    ) -> Result<()> {
        let Some(mut column) = self.writer.next_column()? else {
            return Err(ParquetError::General("the schema lacks a column".into()));
        };
        column.typed::<T>().write_batch(values, def_levels, rep_levels)?;
        column.close()
    }
}

/// Returns a function that gives the result of `text_of` as bytes, and calls it once for each id.
fn cached<I: Copy + Eq + Hash>(
    text_of: impl Fn(I) -> KeyValue,
) -> impl FnMut(I) -> Option<ByteArray> {
    let mut known: HashMap<I, Option<ByteArray>> = HashMap::default();
    move |id| known.entry(id).or_insert_with(|| Some(ByteArray::from(&*text_of(id)?))).clone()
}
