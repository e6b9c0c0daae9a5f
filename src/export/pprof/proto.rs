//! The messages of pprof's `profile.proto`, with the fields that the export uses and their names
//! there. A string is always an index into the profile's string table.
//!
//! A protobuf message is its fields one after the other, in any order. So a `Profile` need not be
//! in memory as a whole: it is written as a sequence of [`ProfilePart`]s with one field each.

use prost::{Message, Oneof};

/// A `Profile` that has a single [`ProfileField`].
#[derive(Clone, PartialEq, Message)]
pub struct ProfilePart {
    #[prost(oneof = "ProfileField", tags = "1, 2, 3, 4, 5, 6, 9, 10, 11, 12, 13, 14")]
    pub field: Option<ProfileField>,
}

/// One field of a `Profile`, or one element of a field that is a list.
#[derive(Clone, PartialEq, Oneof)]
pub enum ProfileField {
    /// The meaning of the next of each sample's values.
    #[prost(message, tag = "1")]
    SampleType(ValueType),
    #[prost(message, tag = "2")]
    Sample(Sample),
    #[prost(message, tag = "3")]
    Mapping(Mapping),
    #[prost(message, tag = "4")]
    Location(Location),
    #[prost(message, tag = "5")]
    Function(Function),
    /// The next entry of the string table, whose first must be empty.
    #[prost(string, tag = "6")]
    StringTable(String),
    #[prost(int64, tag = "9")]
    TimeNanos(i64),
    #[prost(uint64, tag = "10")]
    DurationNanos(u64),
    #[prost(message, tag = "11")]
    PeriodType(ValueType),
    #[prost(uint64, tag = "12")]
    Period(u64),
    #[prost(uint64, tag = "13")]
    Comment(u64),
    #[prost(uint64, tag = "14")]
    DefaultSampleType(u64),
}

/// What a value measures, such as `cpu`, and its unit, such as `nanoseconds`.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct ValueType {
    #[prost(uint64, tag = "1")]
    pub r#type: u64,
    #[prost(uint64, tag = "2")]
    pub unit: u64,
}

/// The values of all samples that share a stack and their labels.
#[derive(Clone, PartialEq, Message)]
pub struct Sample {
    /// The innermost frame comes first.
    #[prost(uint64, repeated, tag = "1")]
    pub location_id: Vec<u64>,
    /// One for each sample type.
    #[prost(uint64, repeated, tag = "2")]
    pub value: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    pub label: Vec<Label>,
}

/// A named string on a sample, which pprof calls a tag on its command line.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Label {
    #[prost(uint64, tag = "1")]
    pub key: u64,
    #[prost(uint64, tag = "2")]
    pub str: u64,
}

/// A binary in an address space.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Mapping {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "3")]
    pub memory_limit: u64,
    #[prost(uint64, tag = "5")]
    pub filename: u64,
    #[prost(uint64, tag = "6")]
    pub build_id: u64,
    /// If it is set, pprof does not look for function names itself.
    #[prost(bool, tag = "7")]
    pub has_functions: bool,
}

/// An instruction.
#[derive(Clone, PartialEq, Message)]
pub struct Location {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// Zero if it is in no known mapping.
    #[prost(uint64, tag = "2")]
    pub mapping_id: u64,
    #[prost(uint64, tag = "3")]
    pub address: u64,
    /// The inlined functions from the innermost on, and then the function that holds them.
    #[prost(message, repeated, tag = "4")]
    pub line: Vec<Line>,
}

/// A function that is active at an instruction, and its line there.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct Line {
    #[prost(uint64, tag = "1")]
    pub function_id: u64,
    /// Zero if it is unknown.
    #[prost(uint64, tag = "2")]
    pub line: u64,
}

/// A function's name and source file.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Function {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub name: u64,
    #[prost(uint64, tag = "4")]
    pub filename: u64,
}
