//! Shortcuts for the reading commands, and sample counts taken from their JSON.
//!
//! `keys` is a list of sort keys with commas, as `report -s` takes it. `args` are more arguments
//! for the command, such as `-i store`. Without `-i`, a command reads `out.bin`.

use super::TestDir;
use serde_json::Value;
use std::collections::BTreeMap;

/// Numbers of samples by row label. See [`row_label`].
pub type Counts = BTreeMap<String, u64>;

impl TestDir {
    /// Returns the JSON document of `nsrecord report`.
    #[track_caller]
    pub fn report(&self, args: &str) -> Value {
        self.run(&format!("nsrecord report --format json {args}")).json()
    }

    /// Returns the JSON document of `nsrecord info`.
    #[track_caller]
    pub fn info(&self, args: &str) -> Value {
        self.run(&format!("nsrecord info --format json {args}")).json()
    }

    /// Returns the entries that `nsrecord containers` lists.
    #[track_caller]
    pub fn containers(&self, args: &str) -> Vec<Value> {
        let document = self.run(&format!("nsrecord containers --format json {args}")).json();
        array(&document["containers"]).to_vec()
    }

    /// Returns the records of `nsrecord dump`.
    #[track_caller]
    pub fn dump(&self, args: &str) -> Vec<Value> {
        self.run(&format!("nsrecord dump --format jsonl {args}")).json_lines()
    }

    /// Returns the records of `nsrecord dump` that are samples.
    #[track_caller]
    pub fn dump_samples(&self, args: &str) -> Vec<Value> {
        self.dump(args).into_iter().filter(|record| record["type"] == "sample").collect()
    }

    /// Returns the rows of the first event in `nsrecord report -s keys`.
    #[track_caller]
    pub fn rows(&self, keys: &str, args: &str) -> Counts {
        event_rows(&self.report(&format!("-s {keys} {args}"))["events"][0], keys)
    }
}

/// Returns the items of a JSON array, and panics on any other value.
#[track_caller]
pub fn array(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("not an array: {value}"))
}

/// Returns an unsigned JSON integer, and panics on any other value.
#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("not an unsigned integer: {value}"))
}

/// Returns the text of the fields `keys` of `row`, joined by `|`. A null is `-`.
pub fn row_label(row: &Value, keys: &str) -> String {
    let values: Vec<&str> = keys.split(',').map(|key| row[key].as_str().unwrap_or("-")).collect();
    values.join("|")
}

/// Returns the sum of the field `samples` for each label. An object without that field counts as 1.
pub fn count_by<'a>(objects: impl IntoIterator<Item = &'a Value>, keys: &str) -> Counts {
    let mut counts = Counts::new();
    for object in objects {
        let samples = object["samples"].as_u64().unwrap_or(1);
        *counts.entry(row_label(object, keys)).or_default() += samples;
    }
    counts
}

/// Returns the rows of one event in a report's JSON. An absent event has none.
pub fn event_rows(event: &Value, keys: &str) -> Counts {
    count_by(event["rows"].as_array().into_iter().flatten(), keys)
}

/// Returns the [`Counts`] that have these labels and numbers.
pub fn counts<L: ToString>(rows: impl IntoIterator<Item = (L, u64)>) -> Counts {
    rows.into_iter().map(|(label, count)| (label.to_string(), count)).collect()
}
