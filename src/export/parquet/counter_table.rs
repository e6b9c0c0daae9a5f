//! The Parquet table of counters: one row for each cgroup and interval.

use super::columns::{RowGroup, new_file_writer};
use crate::format::CgroupId;
use crate::model::{Counter, CounterUnit, TimeSpan, UnixNs};
use crate::query::Key;
use crate::query::stats::Totals;
use crate::reader::{Segment, TaskOrCgroup};
use crate::view::stats::shown_counters;
use parquet::data_type::{BoolType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::writer::SerializedFileWriter;
use std::io::Write;

const FIXED_COLUMNS: &str = "
    required int64 time (TIMESTAMP(MICROS,true));
    required int64 time_ns;
    optional double seconds;
    optional boolean is_workload;
";

/// A cgroup's counters for an interval, with an id of its segment.
#[derive(Clone, Copy)]
pub struct IntervalRow {
    pub span: TimeSpan<UnixNs>,
    pub cgroup: CgroupId,
    pub totals: Totals,
}

fn column_keys() -> impl Iterator<Item = Key> {
    Key::ALL.iter().copied().filter(|&key| key.is_cgroup_key() && key != Key::Host)
}

/// Starts a Parquet file with the schema of counters.
pub fn file_writer<W: Write + Send>(out: W) -> Result<SerializedFileWriter<W>> {
    let mut columns = String::from(FIXED_COLUMNS);
    for key in column_keys() {
        columns += &format!("optional binary {} (STRING);", key.name());
    }
    for counter in shown_counters() {
        let kind = if counter.unit() == CounterUnit::Thousandth { "double" } else { "int64" };
        columns += &format!("optional {kind} {};", counter.name());
    }
    new_file_writer(out, &format!("message counters {{ {columns} }}"))
}

/// Returns whether a cgroup is the outermost of a container, a unit or a job. No two such cgroups
/// of one workload include each other, so their rows can be added up.
fn is_workload(segment: &Segment, id: CgroupId) -> bool {
    let workload_of = |id| segment.labels(TaskOrCgroup::Cgroup(id)).workload.clone();
    let parent = segment.cgroup(id).map(|cgroup| cgroup.parent).unwrap_or_default();
    workload_of(id) != segment.cgroup_path(id) && workload_of(id) != workload_of(parent)
}

/// Appends `rows`, which are of `segment`, to `file` as one row group.
pub fn write_row_group<W: Write + Send>(
    file: &mut SerializedFileWriter<W>,
    segment: &Segment,
    rows: &[IntervalRow],
) -> Result<()> {
    let mut group = RowGroup::new(file, segment, rows)?;
    group.write_required_numbers(|row| row.span.to.0.div_euclid(1000))?;
    group.write_required_numbers(|row| row.span.to.0)?;
    let seconds = rows.iter().map(|row| Some(row.span.duration().as_secs_f64()));
    group.write_optional::<DoubleType>(seconds)?;
    group.write_optional::<BoolType>(
        rows.iter().map(|row| Some(is_workload(segment, row.cgroup))),
    )?;
    for key in column_keys() {
        group.write_texts(
            |row| row.cgroup,
            |id| key.task_value(segment, TaskOrCgroup::Cgroup(id)),
        )?;
    }
    for counter in shown_counters() {
        write_counter(&mut group, rows, counter)?;
    }
    group.close()
}

fn write_counter<W: Write + Send>(
    group: &mut RowGroup<'_, W, IntervalRow>,
    rows: &[IntervalRow],
    counter: Counter,
) -> Result<()> {
    let values = rows.iter().map(|row| row.totals.get(counter));
    match counter.unit() {
        CounterUnit::Thousandth => group.write_optional::<DoubleType>(values),
        _ => group.write_optional::<Int64Type>(values.map(|value| Some(value? as i64))),
    }
}
