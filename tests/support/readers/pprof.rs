//! Reads a pprof profile. The messages are those of pprof's `profile.proto`.

use prost::Message;
use std::io::Read;

#[derive(Message)]
pub struct Profile {
    #[prost(message, repeated, tag = "1")]
    pub sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    pub sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    pub mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    pub location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    pub function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    pub string_table: Vec<String>,
    #[prost(int64, tag = "9")]
    pub time_nanos: i64,
    #[prost(int64, tag = "10")]
    pub duration_nanos: i64,
    #[prost(message, optional, tag = "11")]
    pub period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    pub period: i64,
    #[prost(int64, repeated, tag = "13")]
    pub comment: Vec<i64>,
    #[prost(int64, tag = "14")]
    pub default_sample_type: i64,
}

#[derive(Message)]
pub struct ValueType {
    #[prost(int64, tag = "1")]
    pub kind: i64,
    #[prost(int64, tag = "2")]
    pub unit: i64,
}

#[derive(Message)]
pub struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    pub location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    pub value: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    pub label: Vec<Label>,
}

#[derive(Message)]
pub struct Label {
    #[prost(int64, tag = "1")]
    pub key: i64,
    #[prost(int64, tag = "2")]
    pub text: i64,
}

#[derive(Message)]
pub struct Mapping {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub memory_start: u64,
    #[prost(uint64, tag = "3")]
    pub memory_limit: u64,
    #[prost(uint64, tag = "4")]
    pub file_offset: u64,
    #[prost(int64, tag = "5")]
    pub filename: i64,
    #[prost(int64, tag = "6")]
    pub build_id: i64,
    #[prost(bool, tag = "7")]
    pub has_functions: bool,
}

#[derive(Message)]
pub struct Location {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub mapping_id: u64,
    #[prost(uint64, tag = "3")]
    pub address: u64,
    #[prost(message, repeated, tag = "4")]
    pub line: Vec<Line>,
}

#[derive(Message)]
pub struct Line {
    #[prost(uint64, tag = "1")]
    pub function_id: u64,
}

#[derive(Message)]
pub struct Function {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(int64, tag = "2")]
    pub name: i64,
}

/// A location with its ids looked up.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame {
    pub function: Option<String>,
    pub file: String,
    pub build_id: String,
    pub file_offset: u64,
}

/// Returns the one item whose id is `id`, which must not be 0.
fn by_id<T>(items: &[T], id: u64, id_of: fn(&T) -> u64) -> &T {
    let matching: Vec<&T> = items.iter().filter(|item| id_of(item) == id).collect();
    assert!(id != 0 && matching.len() == 1, "{} definitions of the id {id}", matching.len());
    matching[0]
}

/// Returns whether the id of each item is its position, counted from 1.
fn ids_count_up<T>(items: &[T], id_of: fn(&T) -> u64) -> bool {
    items.iter().map(id_of).eq(1..=items.len() as u64)
}

impl Profile {
    /// Decodes a profile that is compressed with gzip.
    pub fn read(file: &[u8]) -> Self {
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
        let profile = Self::decode(&*bytes).unwrap();
        assert_eq!(profile.string(0), "", "pprof requires that the first string is empty");
        assert!(ids_count_up(&profile.mapping, |mapping| mapping.id), "Parca requires it");
        assert!(ids_count_up(&profile.function, |function| function.id), "Parca requires it");
        assert!(ids_count_up(&profile.location, |location| location.id), "Parca requires it");
        profile
    }

    pub fn string(&self, index: i64) -> &str {
        &self.string_table[index as usize]
    }

    /// Returns a value's type as `KIND/UNIT`.
    pub fn type_name(&self, value_type: &ValueType) -> String {
        format!("{}/{}", self.string(value_type.kind), self.string(value_type.unit))
    }

    /// Returns a sample's labels as `KEY=VALUE`, sorted.
    pub fn labels(&self, sample: &Sample) -> Vec<String> {
        let pair =
            |label: &Label| format!("{}={}", self.string(label.key), self.string(label.text));
        let mut labels: Vec<String> = sample.label.iter().map(pair).collect();
        labels.sort();
        labels
    }

    /// Returns a sample's frames, innermost first.
    pub fn frames(&self, sample: &Sample) -> Vec<Frame> {
        sample.location_id.iter().map(|&id| self.frame(id)).collect()
    }

    fn frame(&self, location_id: u64) -> Frame {
        let location = by_id(&self.location, location_id, |location| location.id);
        let mapping = by_id(&self.mapping, location.mapping_id, |mapping| mapping.id);
        assert!(mapping.has_functions, "pprof must not look for names itself");
        assert!((mapping.memory_start..mapping.memory_limit).contains(&location.address));
        let function = location
            .line
            .first()
            .map(|line| by_id(&self.function, line.function_id, |function| function.id));
        Frame {
            function: function.map(|function| self.string(function.name).into()),
            file: self.string(mapping.filename).into(),
            build_id: self.string(mapping.build_id).into(),
            file_offset: location.address - mapping.memory_start + mapping.file_offset,
        }
    }
}
