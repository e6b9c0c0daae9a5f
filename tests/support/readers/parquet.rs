//! Reads Parquet files, with the `parquet` crate's reader of rows.

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::{Map, Value};
use std::fs::File;
use std::path::Path;

fn open(path: &Path) -> SerializedFileReader<File> {
    SerializedFileReader::new(File::open(path).unwrap()).unwrap()
}

/// Returns a file's schema, in Parquet's own notation.
pub fn schema(path: &Path) -> String {
    let mut text = Vec::new();
    parquet::schema::printer::print_schema(
        &mut text,
        open(path).metadata().file_metadata().schema(),
    );
    String::from_utf8(text).unwrap()
}

fn to_json(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Long(number) | Field::TimestampMicros(number) => (*number).into(),
        Field::Str(text) => text.as_str().into(),
        Field::ListInternal(list) => list.elements().iter().map(to_json).collect(),
        other => panic!("no column should have a value like {other:?}"),
    }
}

/// Returns a file's rows as JSON objects. A timestamp is a number of microseconds.
pub fn rows(path: &Path) -> Vec<Value> {
    let mut rows = Vec::new();
    for row in open(path) {
        let mut object = Map::new();
        for (name, field) in row.unwrap().get_column_iter() {
            object.insert(name.clone(), to_json(field));
        }
        rows.push(object.into());
    }
    rows
}
