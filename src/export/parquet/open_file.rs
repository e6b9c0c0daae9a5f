//! [`OpenFile`], a Parquet file that is being written and has no name yet.

use super::Table;
use super::columns::{self, SampleRow, Schema};
use super::counter_table::{self, IntervalRow};
use crate::error::{Error, Result, ResultExt};
use crate::export::AtomicFile;
use crate::model::Counter;
use crate::reader::Segment;
use parquet::errors::ParquetError;
use parquet::file::writer::SerializedFileWriter;
use std::path::{Path, PathBuf};

/// A row group ends when its rows and their frames together are this many, which bounds memory.
const MAX_ROW_GROUP_ITEMS: usize = 1 << 20;

/// The file for one table's rows of one segment on one day.
pub struct OpenFile {
    writer: SerializedFileWriter<AtomicFile>,
    dir: PathBuf,
    table: Table,
    schema: Schema,
    /// The rows of the next row group, of which a table has only one kind.
    rows: Vec<SampleRow>,
    intervals: Vec<IntervalRow>,
    /// The count of those rows and of the frames in their stacks.
    items: usize,
}

impl OpenFile {
    /// Starts a file in `dir`, which is created if need be.
    pub fn create(dir: PathBuf, table: Table, schema: Schema) -> Result<Self> {
        std::fs::create_dir_all(&dir).context(format_args!("cannot make {}", dir.display()))?;
        // This name is seen only in messages. The real one is known when the file is committed.
        let file = AtomicFile::create(&dir.join("new.parquet"))?;
        let writer = match table {
            Table::Samples | Table::Waits => columns::file_writer(file, table, schema),
            Table::Counters => counter_table::file_writer(file),
        };
        let writer = writer.map_err(|error| Error::new(&error).with_source(error))?;
        Ok(Self { writer, dir, table, schema, rows: Vec::new(), intervals: Vec::new(), items: 0 })
    }

    /// Adds a sample of `segment`.
    pub fn push(&mut self, segment: &Segment, row: SampleRow) -> Result<()> {
        let items = 1 + segment.frames(row.stack).count() + row.payload.len() / 8;
        self.rows.push(row);
        self.count_items(segment, items)
    }

    /// Adds counters of `segment`.
    pub fn push_interval(&mut self, segment: &Segment, row: IntervalRow) -> Result<()> {
        self.intervals.push(row);
        self.count_items(segment, Counter::ALL.len())
    }

    fn count_items(&mut self, segment: &Segment, count: usize) -> Result<()> {
        self.items += count;
        if self.items >= MAX_ROW_GROUP_ITEMS {
            self.write_row_group(segment)?;
        }
        Ok(())
    }

    /// Ends the file, and gives it the name of `range`.
    pub fn commit(mut self, segment: &Segment, file_name: &str) -> Result<()> {
        if self.items > 0 {
            self.write_row_group(segment)?;
        }
        let file = self.writer.into_inner().map_err(|error| write_error(&self.dir, error))?;
        file.commit_as(&self.dir.join(file_name))
    }

    fn write_row_group(&mut self, segment: &Segment) -> Result<()> {
        self.rows.sort_by_key(|row| row.time);
        let written = match self.table {
            Table::Counters => {
                counter_table::write_row_group(&mut self.writer, segment, &self.intervals)
            }
            table => {
                columns::write_row_group(&mut self.writer, segment, &self.rows, table, self.schema)
            }
        };
        written.map_err(|error| write_error(&self.dir, error))?;
        self.intervals.clear();
        self.rows.clear();
        self.items = 0;
        Ok(())
    }
}

/// Returns the error for a file in `dir` that could not be written.
///
/// It states only the root cause, such as a full disk. The errors around that one name a file that
/// does not exist, and a remedy for other formats.
fn write_error(dir: &Path, source: ParquetError) -> Error {
    let mut root_cause: &dyn std::error::Error = &source;
    while let Some(cause) = root_cause.source() {
        root_cause = cause;
    }
    Error::new(format!("cannot write to {}: {root_cause}", dir.display()))
        .with_remedy("Make room and export again, which goes on where this stopped.")
        .with_source(source)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn a_full_disk_is_reported_once_and_with_the_directory() {
        let mut file = AtomicFile::create(Path::new("/dev/full")).unwrap();
        let error = file.write_all(&[0; 1 << 17]).unwrap_err();
        assert_eq!(
            write_error(Path::new("out"), error.into()).message(),
            "cannot write to out: No space left on device (os error 28)"
        );
    }
}
